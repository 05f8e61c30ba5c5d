//! Machines with a CPU that a real-time task never leaves.

use anyhow::Result;
use xtask::lab::{Kernel, Lab};

use crate::harness::Case;
use crate::support::{CTRL_C, STATE, begin, end, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("host", host).all_kernels().full(),
        Case::lab("guest", guest).kernels(&[Kernel::V6_1]),
    ]
}

/// `starve CPU` has a real-time task take all of that CPU. `policies` prints the policy of each
/// kernel thread that is not an ordinary one.
const REAL_TIME: &str = r#"
starve() {
  sysctl -qw kernel.sched_rt_runtime_us=-1
  server=/sys/kernel/debug/sched/fair_server/cpu$1/runtime
  [ ! -e $server ] || echo 0 >$server
  spawn hog /usr/local/bin/taskset -c $1 chrt -f 99 cpu-hog
  wait_for grep -q cpu-hog /proc/$(cat /run/hog.pid)/comm
}
policies() { cat /proc/[0-9]*/stat 2>/dev/null | awk '$4 == 2 && $41 != 0 { print $2, $40, $41 }'; }
"#;

/// Runs tracer, and gives up on it if it hangs: no signal would end it.
fn tracer(launcher: &str, arguments: &str) -> String {
    format!(
        "spawn run {launcher} tracer {arguments}
         await run && status=0 || status=$?; cat run.log
         [ $status != 124 ] || {{
           echo 'tracer {arguments} hangs:'; cd /proc/$(cat /run/run.pid)/task; cat */stat */stack
         }}
         (exit $status)"
    )
}

fn host(lab: &Lab) -> Result<()> {
    let run = |script: &str| lab.run(&format!("{REAL_TIME}\n{script}"));
    let policies = run("signal vm1 KILL; policies; starve 2")?;

    // This changes nothing, so the first recording below is still the buffer's first use.
    let powerless = "/usr/local/bin/setpriv --bounding-set -sys_nice";
    for arguments in ["record -e sched_switch true", "reset", "doctor"] {
        let refusal = lab.sh(&tracer(powerless, arguments))?;
        expect(&refusal, 1, &["cpu-hog", "never leaves CPU 2", "CAP_SYS_NICE"])?;
    }

    let said = run(&tracer("", "record -e irq_vectors:local_timer_entry sleep 0.5"))?;
    assert!(said.contains("cpu-hog") && said.contains("off CPU 2"), "{said}");
    let report = stock_report(lab, &["trace.dat"])?;
    assert!(report.lines().any(|line| line.contains("[002]") && line.contains("local_timer")));

    let state = run(STATE)?;
    run("start_container web /web sleep 1000")?;
    for arguments in [
        "record -b 3000 -e sched_switch -B more -b 200 -e irq --container web -e sched true",
        "record -p function -l do_sys_openat2 true",
        "record --kvm true",
        "start -B left -e sched_switch",
        "extract -B left",
        "reset -B left -b 100",
        "reset -B left -d",
        // This attaches kprobes, and removes them.
        "doctor",
    ] {
        run(&tracer("", arguments))?;
    }
    assert_eq!(run(STATE)?, state);

    // It is killed in the middle of the wait. Whatever comes next needs ftrace's locks.
    run("spawn run tracer start -B killed -b 3000 -e sched_switch
         wait_for grep -qs ring_buffer_resize /proc/$(cat /run/run.pid)/stack
         signal run KILL; await run || [ $? = 137 ]")?;
    run(&tracer("", "reset"))?;
    assert_eq!(run(STATE)?, state);

    // The task comes only after the set-up, and finds our threads on its CPU.
    run("signal hog KILL; await hog || true")?;
    begin(lab, "-b 3000 -e sched_switch")?;
    run("taskset -a -p -c 2 $(cat /run/recorder.pid); starve 2
         taskset -a -p -c 0-2 $(cat /run/recorder.pid)")?;
    expect(&end(lab, CTRL_C)?, 0, &["host: trace.dat"])?;
    assert_eq!(run(STATE)?, state);
    assert_eq!(run("signal hog 0; policies")?, policies);
    run("gone() { ! grep -qs tracer-watchdog /proc/[0-9]*/comm; }; wait_for gone").map(drop)
}

fn guest(lab: &Lab) -> Result<()> {
    let run = |script: &str| lab.guest_run(1, &format!("{REAL_TIME}\n{script}"));
    lab.run("start_agent 1")?;
    // The guest's devices do their work on the CPU of their interrupt.
    let policies =
        run("for irq in /proc/irq/*/smp_affinity; do echo 1 >$irq || true; done 2>/dev/null
                        policies; starve 1")?;
    lab.run(&tracer("", "record -A vm1 -b 3000 -e irq_vectors:local_timer_entry sleep 1"))?;
    let report = stock_report(lab, &["trace-vm1.dat"])?;
    assert!(report.lines().any(|line| line.contains("[001]") && line.contains("local_timer")));
    assert_eq!(run("signal hog 0; policies")?, policies);
    Ok(())
}
