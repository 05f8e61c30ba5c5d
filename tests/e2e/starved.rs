//! The clock sync of a guest in which a real-time task never leaves a CPU.

use anyhow::Result;
use serde_json::Value;
use xtask::lab::{Kernel, Lab};
use xtask::pair;

use crate::harness::Case;
use crate::support::{CTRL_C, STATE, begin, end, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("from_the_start", from_the_start).all_kernels().full(),
        Case::lab("meanwhile", meanwhile).kernels(&[Kernel::V6_12, Kernel::V6_1]).full(),
    ]
}

const EVENTS: &str = "-e kvm:kvm_entry -e kvm:kvm_exit -A vm1 -e irq_vectors:local_timer_entry";

/// Sets the guest up as real-time guests are: no limit, and the devices' interrupts on CPU 0. Its
/// buffer gets its size now, which is another test's matter.
fn make_real_time(lab: &Lab) -> Result<()> {
    lab.guest_run(
        1,
        &format!(
            "{STATE}; sysctl -qw kernel.sched_rt_runtime_us=-1
             server=/sys/kernel/debug/sched/fair_server/cpu1/runtime
             [ ! -e $server ] || echo 0 >$server
             for irq in /proc/irq/*/smp_affinity; do echo 1 >$irq || true; done 2>/dev/null"
        ),
    )
    .map(drop)
}

fn starve(lab: &Lab) -> Result<()> {
    let hog = "spawn hog /usr/local/bin/taskset -c 1 chrt -f 99 cpu-hog
               wait_for grep -q cpu-hog /proc/$(cat /run/hog.pid)/comm";
    lab.guest_run(1, hog).map(drop)
}

/// Both CPUs have their true threads, and events that lie in those threads' windows.
fn assert_synced(lab: &Lab) -> Result<()> {
    let report = stock_report(lab, &["trace-vm1.dat"])?;
    assert!(report.contains("[000]") && report.contains("[001]"), "{report}");
    lab.run("cp trace.dat /out/")?;
    let threads: Vec<_> = pair::truth(lab, 1)?.iter().map(|vcpu| vcpu.thread).collect();
    assert_eq!(pair::threads(&lab.native, "trace.dat", "vm1")?, threads);
    let windows = pair::windows(&lab.native, "trace.dat", "trace-vm1.dat", &threads)?;
    assert!(windows.judged > 20 && windows.outside == 0, "{windows:?}");
    let check: Value = serde_json::from_str(&lab.native.run("tracer check --json trace.dat")?)?;
    assert_eq!(check["guests"][0]["outside"], 0, "{check}");
    Ok(())
}

fn from_the_start(lab: &Lab) -> Result<()> {
    make_real_time(lab)?;
    lab.run("start_agent 1")?;
    starve(lab)?;
    for (clock, sync) in [("x86-tsc", "kvm exact"), ("mono", "cpuid within")] {
        let said = lab.sh(&format!("tracer record --timeout 30 -C {clock} {EVENTS} sleep 1"))?;
        expect(&said, 0, &["2 of 2 vCPUs mapped", sync])?;
        assert!(!said.stderr.contains("no bound"), "{said}");
        assert_synced(lab)?;
    }
    // Nothing says that the two CPUs' TSCs agree.
    let said = lab.sh(&format!("tracer record --timeout 30 --tsync cpuid {EVENTS} true"))?;
    expect(&said, 0, &["2 of 2 vCPUs mapped", "cpuid within", "no bound on CPU 1"])?;
    lab.guest_run(1, "signal agent TERM; await agent; signal hog 0").map(drop)
}

/// The task comes while the agent's thread is pinned to its CPU, and goes again.
fn meanwhile(lab: &Lab) -> Result<()> {
    let await_rounds = |cpu: u8| {
        let rounds = format!("$(grep -c 'CPU {cpu}: cpuid,' recorder.log)");
        lab.run(&format!(
            "goal=$(({rounds} + 3)); reached() {{ [ {rounds} -ge $goal ]; }}; wait_for reached"
        ))
    };
    make_real_time(lab)?;
    lab.run("start_agent 1")?;
    begin(lab, &format!("--verbose --timeout 30 --tsync-interval 500 -C mono {EVENTS}"))?;
    starve(lab)?;
    await_rounds(0)?;
    lab.guest_run(1, "signal hog KILL; await hog || true")?;
    await_rounds(1)?;
    starve(lab)?;
    let said = end(lab, CTRL_C)?;
    expect(&said, 0, &["2 of 2 vCPUs mapped", "cpuid within"])?;
    assert!(!said.stdout.contains("no last round"), "{said}");
    assert_synced(lab)
}
