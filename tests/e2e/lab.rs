//! The lab itself: what the other tests take for granted.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use xtask::lab::Lab;

use crate::harness::Case;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("scripts_and_tools", scripts_and_tools).all_kernels().clean(),
        Case::lab("stock_pair", stock_pair).full(),
        Case::lab("patching", patching).full(),
    ]
}

fn scripts_and_tools(lab: &Lab) -> Result<()> {
    let script = "echo \"it's\"; as_user id -u >&2; exit 3";
    for output in [lab.sh(script)?, lab.guest(1, script)?] {
        assert_eq!((output.status, &*output.stdout, &*output.stderr), (3, "it's\n", "1000\n"));
    }
    lab.run("spawn nap sleep 1000")?;
    assert_eq!(lab.sh("signal nap INT; await nap")?.status, 130);

    let status = lab.run("monitor 1 stop; monitor 1 info status; monitor 1 cont")?;
    assert!(status.contains("paused"), "{status}");
    lab.guest_run(1, "tracer --version; cyclictest -q -l 2; ping -c 1 fd00:1::1")?;

    lab.put("note", "text")?;
    assert_eq!(std::fs::read_to_string(lab.fetch("note")?)?, "text");
    Ok(())
}

/// Stock trace-cmd records with itself, and the KernelShark check can tell a pair from a non-pair.
fn stock_pair(lab: &Lab) -> Result<()> {
    lab.run(
        "start_agent 1 trace-cmd agent
         trace-cmd record --notimeout -C x86-tsc -e kvm -A vm1@3 -e sched sleep 1
         trace-cmd record -o other.dat -e sched true
         cp *.dat /out/",
    )?;
    assert!(lab.native.run("trace-cmd report trace-vm1.dat")?.contains("sched_switch"));
    assert!(lab.native.run("trace-cmd-3.1 report other.dat")?.contains("sched_switch"));
    // Stock finds the vCPUs' threads only now and then, but always names the guest.
    assert!(lab.native.sh("kshark-pair trace.dat trace-vm1.dat")?.stdout.contains("guest \"vm1\""));
    assert!(lab.native.kshark_pair(&["other.dat", "trace-vm1.dat"]).is_err());
    Ok(())
}

/// The host survives the switching of code that another CPU runs through, while this machine
/// preempts the emulator all the time. This is what `xtask/plugin` is for.
fn patching(lab: &Lab) -> Result<()> {
    let done = AtomicBool::new(false);
    let preempt = || {
        while !done.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_micros(200));
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(100) {}
        }
    };
    let switched = thread::scope(|scope| {
        scope.spawn(preempt);
        scope.spawn(preempt);
        let outcome = lab.run(
            "spawn load taskset -c 1 sh -c 'dd if=/dev/zero bs=1 | cat >/dev/null'
             taskset -p 4 $$ >/dev/null
             for n in $(seq 1000); do echo $((n % 2)) >/proc/sys/kernel/sched_schedstats; done
             echo $n",
        );
        done.store(true, Ordering::Relaxed);
        outcome
    })?;
    assert_eq!(switched, "1000\n");
    Ok(())
}
