//! What is caught, and what it is called.

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::plants::{self, Plant};

use super::{
    KINDS, Planted, begin, end, expect_incident, metric, millis, names, objects, play, prepare,
    told,
};
use crate::support::{expect, states, stock_report};

/// Each kind in turn, 2 s apart, after a quiet time.
pub(super) fn causes(lab: &Lab) -> Result<()> {
    prepare(lab)?;
    let before = states(lab, &[])?;
    begin(lab, "")?;
    let kinds = KINDS.join(" ");
    let planted =
        play(lab, &format!("sleep 3; for kind in {kinds}; do stall $kind; sleep 2; done"))?;
    for cause in ["ready", "limit", "vmm", "paused", "backend"] {
        let pid = lab.run("cat /run/vm1.pid")?;
        let series = format!("vm=\"vm1\",pid=\"{}\",cause=\"{cause}\"", pid.trim());
        ensure!(metric(lab, &format!("tracer_vm_lost_seconds_total{{{series}"))? > 0.1, "{cause}");
    }
    let all = end(lab)?;
    assert_eq!(states(lab, &[])?, before);
    let mut others = all.clone();
    for stall in Planted::all(&planted)? {
        let incident = stall.claim(&mut others)?;
        let (measured, found) =
            (millis(&incident["stall_ns"]), millis(&incident["findings"][0]["ns"]));
        ensure!(measured > 150.0 && found > 0.7 * measured, "{incident:#}");
    }
    ensure!(others.is_empty(), "nothing was planted for {:#}", Value::from(others));

    let file = all[0]["file"].as_str().unwrap_or_default();
    lab.run(&format!("cp {file} first.dat"))?;
    assert!(stock_report(lab, &["first.dat"])?.contains("sched_switch:         culprit:"));
    let again: Value = serde_json::from_str(&lab.run(&format!("tracer why --json -i {file}"))?)?;
    assert_eq!(again["findings"], all[0]["findings"]);
    assert_eq!(lab.run("find saved -perm /077")?, "");

    let listed =
        |flags: &str| objects(&lab.run(&format!("tracer incidents --dir saved --json {flags}"))?);
    assert_eq!(listed("")?, all);
    assert_eq!(listed("--vm small")?, all[5..8]);
    assert_eq!(listed("--vm vm1 --cause vm.paused")?, all[3..5]);
    assert_eq!(listed("--cause cpu --since 1h")?, all[..3]);
    assert_eq!(listed("--until 1h")?, all[..0]);
    Ok(())
}

/// Runs a plant of `plants.sh` under the watch. Gives its truth in milliseconds, and the incident.
fn under_watch(lab: &Lab, name: &str, script: &str) -> Result<(f64, Value)> {
    begin(lab, "")?;
    let truth: f64 = play(lab, &format!("{script}; sleep 2"))?.trim().parse()?;
    let (plant, all) = (Plant::named(name)?, end(lab)?);
    let is_fair = |one: &Value| {
        names(one, &plant)
            || plant.side_effects.iter().any(|&cause| one["findings"][0]["cause"] == cause)
    };
    match all.iter().find(|incident| names(incident, &plant)) {
        Some(incident) if all.iter().all(is_fair) => Ok((truth / 1e6, incident.clone())),
        _ => anyhow::bail!("{name} gave {:#}", Value::from(all)),
    }
}

/// Each of these is many short sleeps, which are one stall only together.
pub(super) fn memory(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    play(lab, "settle; MS=1000; swap_disk_prepare")?;
    let (truth, incident) = under_watch(lab, "swap_disk", "swap_disk_run")?;
    let found = millis(&incident["findings"][0]["ns"]);
    ensure!((0.7 * truth..1.1 * truth).contains(&found), "truly {truth} ms: {incident:#}");
    play(lab, "swapoff /dev/sda; memory_limit_prepare")?;
    under_watch(lab, "memory_limit", "MS=1500; memory_limit_run").map(drop)
}

/// The main loop and a vhost worker each wait for a CPU, with a guest waiting for them and without.
pub(super) fn backends(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    play(lab, "settle; starved_main_loop_prepare; add_net 1; timed ping 10.1.1.1 20 0")?;
    for (name, thread, work) in [
        ("starved_main_loop", "$(cat /run/vm1.pid)", "disk /dev/vda 1000000"),
        ("starved_vhost", "$(vhost_workers | tail -n 1)", "ping 10.1.1.1 1000000 2000"),
    ] {
        let script = format!(
            "thread={thread}; in_guest 1 'spawn work lab-work {work}'; taskset -p 4 $thread >/dev/null; sleep 0.5
             gain \"cut -d' ' -f2 /proc/$thread/schedstat\" hog 2
             taskset -p 1 $thread >/dev/null; in_guest 1 'signal work KILL'"
        );
        let (truth, incident) = under_watch(lab, name, &script)?;
        let found = millis(&incident["findings"][0]["ns"]);
        ensure!((0.7 * truth..1.1 * truth).contains(&found), "truly {truth} ms: {incident:#}");
    }

    begin(lab, "")?;
    play(
        lab,
        "taskset -p 4 $(cat /run/vm1.pid); hog 2 & sleep 0.1; monitor 1 info status; wait; sleep 3",
    )?;
    assert_eq!(metric(lab, "tracer_incidents_skipped_total{reason=\"harmless\"")?, 1.0);
    assert_eq!(end(lab)?, [] as [Value; 0]);
    Ok(())
}

/// A thread of QEMU's pool sleeps for each request, on a slow disk and then under a limit.
pub(super) fn storage(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    play(
        lab,
        "settle; host_disk; own_cgroup; echo +io >/sys/fs/cgroup/cgroup.subtree_control
         DRIVE=format=raw,cache=none,aio=threads add_disk 1 /dev/sda iothread; timed disk /dev/vda 20",
    )?;
    let reads =
        "timed disk /dev/vda 3; awk '{ sum += $2 } END { printf \"%.0f\", sum }' /tmp/times";
    for (name, before, after) in [
        ("slow_disk", "disk_delay 200", "disk_delay 0"),
        ("io_limit", "echo '8:0 rbps=16384' >$(own_cgroup)/io.max", ":"),
    ] {
        let (truth, incident) = under_watch(lab, name, &format!("{before}; {reads}; {after}"))?;
        let found = millis(&incident["findings"][0]["ns"]);
        ensure!((0.7 * truth..1.1 * truth).contains(&found), "truly {truth} ms: {incident:#}");
    }
    Ok(())
}

/// A stall is told of while it lasts, once, even if it began before the watch did.
pub(super) fn endless(lab: &Lab) -> Result<()> {
    prepare(lab)?;
    lab.run("monitor 1 stop")?;
    begin(lab, "")?;
    assert_eq!(expect_incident(lab, "vm.paused")?["ended"], false);
    lab.run("sleep 6; monitor 1 cont; sleep 2")?;
    assert_eq!(told(lab)?.len(), 1);

    play(
        lab,
        "echo -1 >/proc/sys/kernel/sched_rt_runtime_us
        echo 0 >/sys/kernel/debug/sched/fair_server/cpu1/runtime
        spawn hog /usr/local/bin/taskset -c 1 chrt -f 50 $(named cpu-hog)",
    )?;
    let incident = expect_incident(lab, "cpu.host_task")?;
    ensure!(
        incident["ended"] == false && names(&incident, &Plant::named("host_task")?),
        "{incident:#}"
    );
    lab.run("signal hog KILL; sleep 2")?;

    // A VM that is told to quit pauses its vCPUs first, and that is no stall.
    lab.run("monitor 1 quit; sleep 4")?;
    let all = end(lab)?;
    ensure!(all.len() == 2, "{:#}", Value::from(all));
    Ok(())
}

/// `record` and `why` work meanwhile, a signal saves the last seconds, and `--vm` leaves others out.
pub(super) fn beside_others(lab: &Lab) -> Result<()> {
    prepare(lab)?;
    begin(lab, "--vm vm1 --threshold 200ms")?;
    expect(&lab.sh("tracer watch --dir saved")?, 1, &["another `tracer watch`"])?;
    lab.run("taskset -c 0 tracer record -e sched sleep 0.2; tracer check trace.dat")?;
    let answer = play(lab, "taskset -c 0 tracer why vm1 -- sh -c '. /opt/lab/stalls.sh; hog 1'")?;
    assert!(answer.contains("1. A host task took its CPU"), "{answer}");
    expect_incident(lab, "cpu.host_task")?;

    play(lab, "sleep 6; stall userfault; MS=100 stall signal_stop; sleep 1; signal watch USR1")?;
    let incident = expect_incident(lab, "\"trigger\":\"signal\"")?;
    let first = &incident["findings"][0];
    ensure!(first["vm"] == "vm1" && first["cause"] == "vm.paused", "{incident:#}");
    let all = end(lab)?;
    ensure!(all.len() == 2, "{:#}", Value::from(all));
    Ok(())
}

/// Each vCPU runs to its first halt while the watch is just learning of it, and then sleeps.
pub(super) fn newcomers(lab: &Lab) -> Result<()> {
    begin(lab, "")?;
    lab.run(
        "for vm in $(seq 40); do
           spawn new$vm /usr/local/bin/taskset -c 2 tiny-vm -name new$vm vm vcpus=8
           wait_for grep -q ready new$vm.log
         done
         sleep 6",
    )?;
    let all = end(lab)?;
    ensure!(all.is_empty(), "{:#}", Value::from(all));
    Ok(())
}
