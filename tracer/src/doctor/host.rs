//! The checks of this machine.

use std::path::Path;

use anyhow::Result;
use rustix::fs::Access;
use rustix::thread::CapabilitySet;

use super::CheckStatus::{Failed, Ok as Fine, Skipped, Warning};
use super::{Finding, PlannedRecording};
use crate::base::clock::Clock;
use crate::kernel::clock;
use crate::kernel::tracefs::{Instance, Journal, Tracefs};
use crate::kernel::{arch, bpf, features, system};
use crate::record::Spool;

/// With less room than this, a recording of a few seconds may not fit.
const LITTLE_ROOM: u64 = 100 << 20;

/// The findings, and the clock that a recording with guests would use, if that is known.
pub(super) fn examine(planned: &PlannedRecording<'_>) -> (Vec<Finding>, Option<Clock>) {
    let mounted = Tracefs::mounted();
    let found = mounted.as_ref().ok().and_then(Option::as_ref);
    let privileges = privileges(found);
    let tracefs = tracefs(&mounted, privileges.status == Failed);
    let usable = if tracefs.status == Fine { found.map(Tracefs::top) } else { None };
    let (clock_finding, clock) = clock(usable.as_ref(), planned.clock);
    let mut findings = vec![privileges, lockdown(), tracefs, buffer(usable.as_ref()), directory()];
    findings.extend([pids(), btf()]);
    findings.extend(super::abilities::examine());
    findings.extend([kvm(), vsock(), clock_finding]);
    if planned.guests.is_empty() {
        findings.push(super::guest::sync(clock.as_ref(), None));
    }
    (findings, clock)
}

fn privileges(tracefs: Option<&Tracefs>) -> Finding {
    const CHECK: &str = "privileges";
    let user = rustix::process::geteuid();
    let may_write = |tracefs: &Tracefs| tracefs.check_writable() != Err(rustix::io::Errno::ACCESS);
    if user.is_root() {
        Finding::new(CHECK, Fine, "root")
    } else if tracefs.is_some_and(may_write) {
        Finding::new(CHECK, Fine, format!("user {} may write to tracefs", user.as_raw()))
    } else {
        Finding::new(CHECK, Failed, format!("user {} may not use tracefs", user.as_raw()))
            .cure("Run tracer with sudo.")
    }
}

fn lockdown() -> Finding {
    const CHECK: &str = "lockdown";
    match system::lockdown().as_deref() {
        Some("confidentiality") => {
            Finding::new(CHECK, Failed, "confidentiality, which forbids tracing")
                .cure("Boot with lockdown=integrity, or without lockdown=.")
        }
        Some(mode) => Finding::new(CHECK, Fine, format!("{mode}, which allows tracing")),
        None if features::shows_lockdown() => Finding::new(CHECK, Fine, "none"),
        None => Finding::new(CHECK, Skipped, "securityfs is not mounted")
            .cure("mount -t securityfs none /sys/kernel/security"),
    }
}

fn tracefs(mounted: &Result<Option<Tracefs>>, lacks_privileges: bool) -> Finding {
    const CHECK: &str = "tracefs";
    let may_mount = system::is_capable(CapabilitySet::SYS_ADMIN);
    let mount = "mount -t tracefs none /sys/kernel/tracing";
    match mounted {
        _ if lacks_privileges => Finding::new(CHECK, Skipped, "this needs root"),
        Err(error) => Finding::new(CHECK, Failed, format!("{error:#}")),
        Ok(Some(tracefs)) => contents(tracefs),
        Ok(None) if !features::has_file_system("tracefs") => {
            Finding::new(CHECK, Failed, "this kernel has none")
                .cure("Use a kernel with CONFIG_FTRACE and CONFIG_EVENT_TRACING.")
        }
        Ok(None) if may_mount => {
            Finding::new(CHECK, Warning, "not mounted; a recording would mount it").cure(mount)
        }
        Ok(None) => Finding::new(CHECK, Failed, "not mounted, and mounting needs CAP_SYS_ADMIN")
            .cure(format!("Outside any container: {mount}")),
    }
}

fn contents(tracefs: &Tracefs) -> Finding {
    const CHECK: &str = "tracefs";
    let place = tracefs.mount_point().display();
    match (tracefs.events(), tracefs.check_writable()) {
        (Err(error), _) => Finding::new(CHECK, Failed, format!("{error:#}"))
            .cure("A lockdown or a security module may forbid it: see dmesg."),
        (_, Err(error)) => Finding::new(CHECK, Failed, format!("cannot write to {place}: {error}"))
            .cure(format!("mount -o remount,rw {place}")),
        (Ok(events), _) => Finding::new(CHECK, Fine, format!("{place}, {} events", events.len())),
    }
}

fn buffer(top: Option<&Instance>) -> Finding {
    const CHECK: &str = "buffer";
    match top.map(Instance::obstacle) {
        None => Finding::new(CHECK, Skipped, "this needs tracefs"),
        Some(Some(obstacle)) => Finding::new(CHECK, Failed, obstacle),
        Some(None) if Journal::any_abandoned() => {
            Finding::new(CHECK, Warning, "a killed tracer has left its settings behind")
                .cure("The next recording undoes them, and so does `tracer reset`.")
        }
        Some(None) => Finding::new(CHECK, Fine, "nobody is tracing"),
    }
}

/// A recording goes to the working directory unless `-o` says otherwise.
fn directory() -> Finding {
    const CHECK: &str = "directory";
    let elsewhere = "Record in another directory, or name one with -o.";
    let here = std::env::current_dir().unwrap_or_else(|_| ".".into());
    let place = here.display();
    let room = rustix::fs::access(&here, Access::WRITE_OK)
        .and_then(|()| rustix::fs::statvfs(&here))
        // One without a size, such as ramfs, counts no blocks at all.
        .map(|disk| (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize)));
    match (room, Spool::list(Path::new(".")).first()) {
        (Err(error), _) => {
            Finding::new(CHECK, Warning, format!("cannot write to {place}: {error}"))
                .cure(elsewhere)
        }
        (Ok(Some(room @ ..LITTLE_ROOM)), _) => {
            Finding::new(CHECK, Warning, format!("{place} has only {} MiB free", room >> 20))
                .cure(elsewhere)
        }
        (_, Some((spool, _))) => {
            Finding::new(CHECK, Warning, format!("{} is an unfinished recording", spool.display()))
                .cure("Unless it is still under way, `tracer restore` makes files of it.")
        }
        (Ok(room), None) => {
            let free = room.map(|room| format!(", {} MiB free", room >> 20));
            Finding::new(CHECK, Fine, format!("{place}{}", free.unwrap_or_default()))
        }
    }
}

fn pids() -> Finding {
    if system::has_global_pids() {
        return Finding::new("pids", Fine, "the kernel's own");
    }
    Finding::new("pids", Warning, "this is a pid namespace, whose pids are not those in a trace")
        .cure("Run tracer outside the container, or give that the host's pids (--pid=host).")
}

fn btf() -> Finding {
    match bpf::kernel_types() {
        Ok(_) => Finding::new("btf", Fine, "the kernel describes its types"),
        Err(error) => Finding::new("btf", Warning, format!("{error:#}"))
            .cure("Use a kernel with CONFIG_DEBUG_INFO_BTF and CONFIG_DEBUG_INFO_BTF_MODULES."),
    }
}

fn kvm() -> Finding {
    if features::has_driver("kvm") {
        return Finding::new("kvm", Fine, "loaded");
    }
    Finding::new("kvm", Warning, "not loaded, so only this machine itself can be traced")
        .cure(arch::NO_KVM_CURE)
}

fn vsock() -> Finding {
    if features::has_driver("vhost-vsock") {
        return Finding::new("vsock", Fine, "vhost_vsock is loaded");
    }
    Finding::new("vsock", Warning, "vhost_vsock is not loaded, so no QEMU guest has a vsock")
        .cure("modprobe vhost_vsock. Firecracker, Cloud Hypervisor and TCP do without.")
}

fn clock(top: Option<&Instance>, wanted: Option<&Clock>) -> (Finding, Option<Clock>) {
    const CHECK: &str = "clock";
    let Some(top) = top else { return (Finding::new(CHECK, Skipped, "this needs tracefs"), None) };
    let clocks = top.clocks().unwrap_or_default();
    let name = match wanted.cloned().or(clock::for_guests(&clocks)) {
        Some(name) => name,
        None => top.clock().unwrap_or_default(),
    };
    if !clocks.contains(&name) {
        let finding = Finding::new(CHECK, Failed, format!("this kernel has no clock {name}"));
        return (finding.cure(format!("Give -C one of {}.", Clock::list(&clocks))), None);
    }
    let finding = match clock::tsc_instability() {
        Some(why) if name == Clock::Tsc => Finding::new(CHECK, Warning, why).cure("Leave out -C."),
        Some(why) if wanted.is_none() => Finding::new(CHECK, Warning, format!("{name}, since {why}"))
            .cure("Recordings take -C mono by themselves, and a sync that is not exact. dmesg may say why."),
        None if name == Clock::Tsc => tsc(),
        _ => Finding::new(CHECK, Fine, name.name()),
    };
    (finding, Some(name))
}

fn tsc() -> Finding {
    const CHECK: &str = "clock";
    match clock::tsc_hz() {
        Ok(hertz) => Finding::new(CHECK, Fine, format!("x86-tsc, at {:.0} MHz", hertz / 1e6)),
        Err(error) => Finding::new(CHECK, Failed, format!("cannot tell the TSC's rate: {error:#}"))
            .cure("Record with -C mono."),
    }
}
