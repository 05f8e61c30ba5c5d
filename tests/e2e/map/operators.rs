//! The metrics, the service and `tracer top`.

use std::fs::File;

use anyhow::{Context, Result};
use xtask::lab::Lab;
use xtask::process::capture;

use super::follow::Follower;
use super::{MOUNT_DEBUGFS, Tiny, UNMOUNT_DEBUGFS};
use crate::support::expect;

const SCRAPE: &str = "wget -qO page http://127.0.0.1:9823/metrics; cat page";
const UNIT: &str = include_str!("../../../tracer/systemd/tracer-map.service");

/// The value of the first series whose line starts with `start`.
pub(crate) fn sample(page: &str, start: &str) -> Result<f64> {
    let line = page.lines().find(|line| line.starts_with(start));
    let line = line.with_context(|| format!("no {start} in:\n{page}"))?;
    Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
}

pub(super) fn metrics(lab: &Lab) -> Result<()> {
    lab.run(UNMOUNT_DEBUGFS)?;
    let follower = Follower::start(lab, "", "--metrics 9823")?;
    assert!(lab.sh("wget -qO- http://10.0.1.1:9823/metrics")?.stderr.contains("refused"));
    let name = r#""$(printf 'a"}\\\n\033b')""#;
    let tiny = Tiny::start(lab, "tiny", &format!("-name {name} vm vcpus=1 storm=0:800 run=0"))?;
    let page = lab.run(SCRAPE)?;
    lab.run(MOUNT_DEBUGFS)?;
    let file = File::open(lab.fetch("page")?)?;
    capture(xtask::debian::promtool()?.args(["check", "metrics"]).stdin(file))?;

    let labels = format!(r#"{{vm="a\"}}\\\n\\x1bb",pid="{}""#, tiny.pid);
    let of_tiny =
        |family: &str, rest: &str| sample(&page, &format!("tracer_{family}{labels}{rest}"));
    let exits = lab.run(&format!("cat /sys/kernel/debug/kvm/{}-*/exits", tiny.pid))?;
    assert_eq!(of_tiny("vcpu_exits_total", ",vcpu=\"0\"")?, exits.trim().parse::<f64>()?);
    assert_eq!(of_tiny("vm_kind_exits_total", ",kind=\"halt\"")?, 102.0);
    let thread = tiny.thread(0)?;
    let times = lab.run(&format!("cat /proc/{thread}/schedstat"))?;
    for (family, nanoseconds) in ["run", "wait"].into_iter().zip(times.split(' ')) {
        let rest = format!(",vcpu=\"0\",tid=\"{thread}\"");
        let seconds = of_tiny(&format!("vcpu_{family}_seconds_total"), &rest)?;
        assert_eq!((seconds * 1e9).round(), nanoseconds.parse::<f64>()?);
    }
    assert_eq!(sample(&page, "tracer_vms ")?, 2.0);
    assert_eq!(sample(&page, "tracer_dropped_events_total ")?, 0.0);

    tiny.kill()?;
    follower.expect(1, "vm_stopped")?;
    let page = lab.run(SCRAPE)?;
    assert!(!page.contains(&labels) && page.contains("tracer_vm_info{vm=\"vm1\""), "{page}");
    follower.stop()
}

fn setting(key: &str) -> &'static str {
    UNIT.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("")
}

/// Runs what follows as a user with the unit's capabilities, but for the one named.
fn launcher(without: &str) -> String {
    let kept = setting("AmbientCapabilities=").split(' ').filter(|&name| name != without);
    let list: String = kept.map(|name| format!(",+{}", name[4..].to_lowercase())).collect();
    format!(
        "/usr/local/bin/setpriv --reuid 1000 --regid 1000 --clear-groups --no-new-privs \
         --bounding-set -all{list} --inh-caps -all{list} --ambient-caps -all{list}"
    )
}

/// The unit's command works as a user with the unit's capabilities, and with none fewer.
pub(super) fn service(lab: &Lab) -> Result<()> {
    assert_eq!(setting("AmbientCapabilities="), setting("CapabilityBoundingSet="));
    let all: Vec<_> = setting("AmbientCapabilities=").split(' ').collect();
    let (_, options) = setting("ExecStart=").split_once("tracer map ").context("no command")?;
    let options = options.replace("--follow --json", "");

    // Debian's own level keeps all but CAP_SYS_ADMIN from the rings.
    for level in [3, 2] {
        lab.run(&format!("sysctl -w kernel.perf_event_paranoid={level}"))?;
        let follower = Follower::start(lab, &launcher(""), &options)?;
        let tiny = Tiny::start(lab, "tiny", "-name new vm cid=77 vcpus=1")?;
        follower.expect(1, "vcpu_mapped.*\"new\".*\"cid\":77")?;
        let (page, said) = (lab.run(SCRAPE)?, follower.messages()?);
        assert!(sample(&page, "tracer_vcpu_run_seconds_total{vm=\"vm1\"")? > 0.0);
        assert!(sample(&page, "tracer_vcpu_exits_total{vm=\"vm1\"")? > 0.0);
        let polls = sample(&page, "tracer_polling ")? == 1.0;
        assert_eq!(polls, said.contains("perf_event_paranoid"), "{said}");
        assert!(level > 2 || !polls, "{said}");
        tiny.kill().and(follower.stop())?;
    }
    for name in &all {
        let said = lab.run(&format!("{} tracer map 2>&1", launcher(name)))?;
        assert!(said.contains("without eBPF"), "{name} is not needed");
    }
    lab.run("sysctl -w kernel.perf_event_paranoid=3").map(drop)
}

/// Without eBPF the service's user sees no VM, which is not the same as there being none.
pub(super) fn service_without_btf(lab: &Lab) -> Result<()> {
    let service = launcher("");
    lab.run("mkdir btf; cp /sys/kernel/btf/vmlinux .; mount --bind btf /sys/kernel/btf")?;
    for options in ["--json", "--follow --json --metrics 9823"] {
        let output = lab.sh(&format!("timeout 60 {service} tracer map {options}"))?;
        expect(&output, 1, &["cannot see this host's VMs", "no BTF", "CAP_SYS_PTRACE"])?;
        assert_eq!(output.stdout, "");
    }
    let cured = service.replace("-all,", "-all,+sys_ptrace,+dac_read_search,");
    assert!(lab.run(&format!("{cured} tracer map"))?.contains("vm1"));

    // Some kernels describe KVM's types themselves, and then the module's BTF is not needed.
    let output = lab.sh(&format!("cp vmlinux btf/; {service} tracer map"))?;
    match output.status {
        0 => expect(&output, 0, &["vm1"])?,
        _ => expect(&output, 1, &["the kvm module has no BTF"])?,
    }
    lab.run("umount /sys/kernel/btf").map(drop)
}

/// The service starts before KVM is loaded, on a host that keeps it from attaching probes.
pub(super) fn service_before_kvm(lab: &Lab) -> Result<()> {
    let unload = "wait_for rmmod kvm_amd; rmmod kvm";
    let load = "insmod /modules/*-kvm.ko; insmod /modules/*-kvm-amd.ko";
    lab.run(&format!("signal vm1 KILL; {unload}; sysctl -w kernel.perf_event_paranoid=3"))?;
    let follower = Follower::start(lab, &launcher(""), "")?;
    lab.run(load)?;
    let tiny = Tiny::start(lab, "tiny", "-name new vm vcpus=1")?;
    follower.expect(1, "vcpu_mapped.*\"new\"")?;
    tiny.kill().and(follower.stop())?;

    // With no KVM there is truly no VM. Once it comes without BTF, nobody can tell.
    lab.run(&format!("{unload}; mkdir btf; mount --bind btf /sys/kernel/btf"))?;
    Follower::start(lab, &launcher(""), "")?;
    let output = lab.sh(&format!("{load}; await follow || {{ cat follow.log; exit 1; }}"))?;
    expect(&output, 1, &["cannot see this host's VMs"])
}

pub(super) fn top(lab: &Lab) -> Result<()> {
    let busy = Tiny::start(lab, "busy", "-name busy vm vcpu=0 spin=0")?;
    let idle = Tiny::start(lab, "idle", "-name an-idle-one vm vcpus=1")?;
    let text = lab.run("tracer top --batch --iterations 1 --sort exits")?;
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    let rates = |name: &str| -> Result<Vec<f64>> {
        let row = rows.iter().find(|row| row.first() == Some(&name)).context("a VM is missing")?;
        Ok(row[3..6].iter().map(|cell| cell.parse()).collect::<Result<_, _>>()?)
    };
    assert!(rates("busy")?[0] > 0.0 && rates("busy")?[2] > 0.0, "{text}");
    assert_eq!(rates("an-idle-one")?, [0.0; 3]);
    assert_eq!(rows.last().map(Vec::len), Some(0));
    assert_eq!(rows[rows.len() - 3][0], "an-idle-one", "{text}");
    assert!(lab.sh("tracer top")?.stderr.contains("needs a terminal"));

    // On a terminal it draws, heeds keys, and puts the screen and the modes back.
    lab.put("session", "stty rows 24 cols 80; stty -g; tracer top; echo status $?; stty -g")?;
    let screen = lab.run(
        ": >screen
         { wait_for grep -q busy screen; printf n; wait_for grep -q ▲ screen; printf q
           wait_for grep -q 'status.*' screen; wait_for test -e ended; } \
           | socat - SYSTEM:'sh session; touch ended',pty,setsid,ctty,stderr >screen
         cat screen",
    )?;
    let (modes, rest) = screen.split_once("\x1b[?1049h").context("no screen of its own")?;
    let (drawn, after) = rest.split_once("\x1b[?1049l").context("the screen is not restored")?;
    assert!(drawn.contains("EXITS/s") && drawn.contains("an-idle-one"), "{drawn:?}");
    assert!(after.contains("status 0") && after.ends_with(modes), "{modes:?} {after:?}");
    busy.kill().and(idle.kill())
}
