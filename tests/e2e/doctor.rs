//! `tracer doctor`: each finding, by causing it.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::process::quote;

use crate::harness::Case;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("healthy", healthy).all_kernels().clean(),
        Case::lab("host", host).clean(),
        Case::lab("guest", guest).clean(),
        Case::lab("other_agents", other_agents).full(),
        Case::lab("other_tracers", other_tracers).full(),
        Case::lab("crippled_kernel", crippled_kernel).full(),
    ]
}

/// What a recording would change.
const STATE: &str = "cd /sys/kernel/tracing; cat tracing_on current_tracer set_event trace_clock \
    buffer_size_kb kprobe_events /proc/mounts; ls instances; find /run/tracer /dev/shm 2>&1 || true";

/// What one run has found.
struct Report(Value);

impl Report {
    /// Runs `script`, which ends in a `tracer doctor`.
    fn of(lab: &Lab, script: &str) -> Result<Self> {
        Self::from_output(lab.sh(&format!("{script} --json"))?)
    }

    /// The same after `change`, in a mount namespace that ends with it.
    fn with_mounts(lab: &Lab, change: &str, launcher: &str) -> Result<Self> {
        let script = format!("set -e; {change}; {launcher} tracer doctor --json");
        Self::from_output(lab.sh(&format!("unshare -m sh -c {}", quote(&script)))?)
    }

    fn from_output(output: xtask::process::Output) -> Result<Self> {
        let report = Self(serde_json::from_str(&output.stdout).context(output.to_string())?);
        let failed = report.findings().any(|(_, finding)| finding["status"] == "failed");
        ensure!(output.status == i32::from(failed) && report.0["ready"] == !failed, "{output}");
        Ok(report)
    }

    /// Each under its name, which for a guest's is `guest/check`.
    fn findings(&self) -> impl Iterator<Item = (String, &Value)> {
        self.0["machines"].as_array().into_iter().flatten().flat_map(|machine| {
            let guest = machine["guest"].as_str().map_or(String::new(), |name| format!("{name}/"));
            let findings = machine["findings"].as_array().into_iter().flatten();
            findings.map(move |one| (guest.clone() + one["check"].as_str().unwrap_or(""), one))
        })
    }

    /// `words` are in its detail or its cure.
    fn has(&self, name: &str, status: &str, words: &str) -> Result<&Self> {
        let found = self.findings().find(|(other, _)| other == name).map(|(_, finding)| finding);
        let fits = |one: &Value| one["status"] == status && one.to_string().contains(words);
        ensure!(found.is_some_and(fits), "{name} is not {status} with \"{words}\": {}", self.0);
        Ok(self)
    }
}

fn stop_agent(lab: &Lab) -> Result<()> {
    lab.guest_run(1, "signal agent TERM; await agent || true").map(drop)
}

fn healthy(lab: &Lab) -> Result<()> {
    lab.run("mount -t securityfs none /sys/kernel/security; start_agent 1")?;
    let before = (lab.run(STATE)?, lab.guest_run(1, STATE)?);
    let report = Report::of(lab, "tracer doctor -A vm1")?;
    assert!(report.findings().all(|(_, finding)| finding["status"] == "ok"), "{}", report.0);
    report
        .has("vm1/address", "ok", "vsock CID 3, port 823")?
        .has("vm1/agent", "ok", concat!("tracer ", env!("CARGO_PKG_VERSION")))?
        .has("vm1/sync", "ok", "kvm")?;
    let text = lab.run("tracer doctor -A @3 -C mono")?;
    assert!(text.contains("Guest 3\n") && text.contains(" cpuid: "), "{text}");
    assert!(text.ends_with("Ready to record. Failed: 0, warnings: 0.\n"), "{text}");
    assert_eq!((lab.run(STATE)?, lab.guest_run(1, STATE)?), before);
    lab.run("umount /sys/kernel/security")?;
    stop_agent(lab)
}

fn host(lab: &Lab) -> Result<()> {
    Report::of(lab, "as_user tracer doctor")?
        .has("privileges", "failed", "sudo")?
        .has("lockdown", "skipped", "mount -t securityfs")?
        .has("tracefs", "skipped", "root")?
        .has("ebpf", "warning", "CAP_BPF")?;

    let unmount = "umount /sys/kernel/tracing; umount -l /sys/kernel/debug";
    Report::with_mounts(lab, &format!("{unmount}; mount -t tmpfs none /sys/kernel/btf"), "")?
        .has("tracefs", "warning", "mount -t tracefs")?
        .has("btf", "warning", "CONFIG_DEBUG_INFO_BTF")?;
    let confined = "/usr/local/bin/setpriv --bounding-set -sys_admin,-bpf";
    Report::with_mounts(lab, unmount, confined)?.has("tracefs", "failed", "CAP_SYS_ADMIN")?;
    let without = format!("{unmount}; mount --bind /dev/null /proc/filesystems");
    Report::with_mounts(lab, &without, confined)?.has("tracefs", "failed", "CONFIG_FTRACE")?;
    let read_only = "mount -o remount,bind,ro /sys/kernel/tracing
        mount -t tmpfs -o ro none /mnt; cd /mnt";
    Report::with_mounts(lab, read_only, confined)?.has("tracefs", "failed", "remount,rw")?.has(
        "directory",
        "warning",
        "cannot write to /mnt",
    )?;
    let contained = "/usr/local/bin/unshare -p -f --mount-proc";
    Report::with_mounts(lab, "mount -t tmpfs -o size=5M none /mnt; cd /mnt", contained)?
        .has("directory", "warning", "only 5 MiB")?
        .has("pids", "warning", "--pid=host")?;

    Report::of(lab, "TRACER_DISABLE=ebpf,ftrace tracer doctor -C mono")?
        .has("sync", "warning", "ptp")?;
    Report::of(lab, "TRACER_DISABLE=ebpf tracer doctor -C nope")?
        .has("clock", "failed", "x86-tsc")?;
    Ok(())
}

fn guest(lab: &Lab) -> Result<()> {
    lab.run("spawn tiny tiny-vm -name bare vm vcpu=0; wait_for grep -q ready tiny.log")?;
    Report::of(lab, "tracer doctor -A vm1 -A bare -A vm7 -A lost@99")?
        .has("vm1/agent", "failed", "start `tracer agent`")?
        .has("bare/address", "failed", "-device vhost-vsock-pci,guest-cid=4")?
        .has("bare/address", "failed", "<vsock model='virtio'>")?
        .has("vm7/address", "failed", "vm1 (pid")?
        .has("lost/agent", "failed", "99")?;
    lab.run("signal tiny KILL; start_agent 1")?;

    let switch = "/sys/kernel/tracing/events/sched/sched_process_exec/enable";
    lab.guest_run(1, &format!("echo 1 >{switch}"))?;
    Report::of(lab, &format!("echo 1 >{switch}; tracer doctor -A vm1"))?
        .has("buffer", "failed", "sched:sched_process_exec")?
        .has("vm1/buffer", "failed", "tracer reset")?;
    let undo = format!("echo 0 >{switch}; echo >/sys/kernel/tracing/trace");
    lab.run(&undo).and(lab.guest_run(1, &undo))?;
    stop_agent(lab)
}

fn other_agents(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1 trace-cmd agent")?;
    let before = lab.guest_run(1, STATE)?;
    for (options, status, method) in [("", "ok", "kvm"), ("-C mono", "warning", "ptp")] {
        Report::of(lab, &format!("tracer doctor -A vm1 {options}"))?
            .has("vm1/agent", "warning", "trace-cmd's")?
            .has("vm1/sync", status, method)?;
    }
    assert_eq!(lab.guest_run(1, STATE)?, before);
    stop_agent(lab)?;

    lab.run("echo a-key-of-some-length >key; echo another-key-of-some-length >wrong")?;
    lab.guest_run(1, "echo a-key-of-some-length >key")?;
    lab.run("start_agent 1 tracer agent -N 10.0.1.1 --key-file key")?;
    let over_tcp =
        |options: &str| Report::of(lab, &format!("tracer doctor -A g@10.0.1.2 {options}"));
    over_tcp("--key-file key")?.has("g/address", "ok", "10.0.1.2")?.has("g/agent", "ok", "")?;
    over_tcp("--key-file wrong")?.has("g/agent", "failed", "key")?;
    over_tcp("")?.has("g/address", "warning", "not encrypted")?.has("g/agent", "failed", "key")?;
    stop_agent(lab)?;

    // A tracer of another version, on a kernel with other clocks.
    let mut program = fs::read(lab.native.tracer().get_program())?;
    let start = &env!("CARGO_PKG_VERSION").as_bytes()[..4];
    for at in 0..program.len() {
        if program[at..].starts_with(start) {
            program[at] = b'9';
        }
    }
    lab.put("/opt/lab/other", program)?;
    lab.run("chmod +x /opt/lab/other; start_agent 1 /opt/lab/other agent")?;
    lab.guest_run(1, "echo '[local] mono' >few; mount --bind few /sys/kernel/tracing/trace_clock")?;
    Report::of(lab, "tracer doctor -A vm1")?.has("vm1/agent", "warning", "tracer 9.")?.has(
        "vm1/clock",
        "failed",
        "one of local, mono",
    )?;

    lab.run(
        "monitor 1 stop
         qemu-system-x86_64 -name soft -accel tcg -S -m 16 -nodefaults -display none -daemonize \
           -device vhost-vsock-pci,guest-cid=9",
    )?;
    Report::of(lab, "tracer doctor -A vm1 -A soft --timeout 2")?
        .has("vm1/agent", "failed", "paused")?
        .has("soft/address", "warning", "-accel kvm")?;
    Ok(())
}

fn other_tracers(lab: &Lab) -> Result<()> {
    let pid = lab.run(
        "start_agent 1
         spawn record tracer record -e sched_process_exec -A vm1 -e sched_process_exec \
           sh -c 'touch started; sleep 1000'
         wait_for test -e started; cat /run/record.pid",
    )?;
    Report::of(lab, "tracer doctor -A vm1 --timeout 30")?
        .has("buffer", "failed", &format!("another tracer (pid {})", pid.trim()))?
        .has("vm1/agent", "failed", "busy")?;
    lab.run("signal record KILL; await record || true")?;
    for _ in 0..2 {
        Report::of(lab, "tracer doctor")?.has("buffer", "warning", "a killed tracer")?.has(
            "directory",
            "warning",
            "tracer restore",
        )?;
    }
    Ok(())
}

fn crippled_kernel(lab: &Lab) -> Result<()> {
    lab.run(
        "signal vm1 KILL; wait_for rmmod vhost_vsock; wait_for rmmod kvm_amd
         mount -t securityfs none /sys/kernel/security
         echo integrity >/sys/kernel/security/lockdown
         cd /sys/devices/system/clocksource/clocksource0
         echo acpi_pm >current_clocksource; wait_for grep -q acpi_pm current_clocksource",
    )?;
    Report::of(lab, "tracer doctor")?
        .has("kvm", "warning", "modprobe kvm_intel")?
        .has("vsock", "warning", "modprobe vhost_vsock")?
        .has("clock", "warning", "-C mono")?
        .has("lockdown", "ok", "integrity")?
        .has("ebpf", "ok", "")?;
    Report::of(lab, "echo confidentiality >/sys/kernel/security/lockdown; tracer doctor")?
        .has("lockdown", "failed", "lockdown=integrity")?
        .has("tracefs", "failed", "lockdown")?
        .has("ebpf", "warning", "")?;
    Ok(())
}
