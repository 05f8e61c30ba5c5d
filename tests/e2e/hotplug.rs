//! CPUs that are plugged in, or come online, during a recording.

use anyhow::Result;
use xtask::lab::Lab;
use xtask::pair;

use crate::harness::Case;
use crate::support::{CTRL_C, MARK, begin, end, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("vcpus", vcpus).all_kernels().full(),
        Case::lab("host_cpu", host_cpu).all_kernels().full(),
    ]
}

/// Has a task on `cpu` write a marker.
fn mark(cpu: u8, text: &str) -> String {
    format!("taskset -c {cpu} sh -c \"{MARK} {text}\"")
}

/// Gives vm2 its CPU `cpu`, and writes a marker there.
fn plug(cpu: u8) -> String {
    let online = format!("/sys/devices/system/cpu/cpu{cpu}/online");
    format!(
        "monitor 2 device_add host-x86_64-cpu,socket-id={cpu},core-id=0,thread-id=0
         in_guest 2 'wait_for test -e {online}; echo 1 >{online}; {}'",
        mark(cpu, "plugged in")
    )
}

fn has_mark(report: &str, cpu: u8, text: &str) -> bool {
    report.lines().any(|line| line.contains(&format!("[{cpu:03}]")) && line.contains(text))
}

fn vcpus(lab: &Lab) -> Result<()> {
    lab.run("start_guest 2 1,sockets=8,maxcpus=8; start_agent 2 tracer agent --no-auth")?;
    for (cpu, flags, sync) in [
        (1, "", "clock sync kvm exact"),
        (2, "--flight -b 8000 -C mono", "clock sync cpuid"),
        (3, "--tsync none", "no clock sync"),
    ] {
        let host = "-e kvm:kvm_entry -e kvm:kvm_exit";
        begin(lab, &format!("--timeout 60 {flags} {host} -A vm2 -e sched_switch"))?;
        let said = end(lab, &format!("{}; {CTRL_C}", plug(cpu)))?;
        expect(&said, 0, &[&format!("{0} of {0} vCPUs mapped", cpu + 1), sync])?;
        assert!(has_mark(&stock_report(lab, &["trace-vm2.dat"])?, cpu, "plugged in"), "{flags}");
        lab.run("cp trace.dat /out/")?;
        let threads: Vec<_> = pair::truth(lab, 2)?.iter().map(|vcpu| vcpu.thread).collect();
        assert_eq!(pair::threads(&lab.native, "trace.dat", "vm2")?, threads);
        if cpu < 3 {
            let windows = pair::windows(&lab.native, "trace.dat", "trace-vm2.dat", &threads)?;
            assert!(windows.judged > 20 && windows.outside == 0, "{flags}: {windows:?}");
        }
    }

    // To a recorder in that machine, it is a host's CPU that has never been online.
    let record = |flags: &str, script: &str| {
        lab.run(&format!(
            "in_guest 2 'rm -f go; spawn own tracer record {flags} -e sched_process_exec \
               marker touch on await go; wait_for rm on 2>/dev/null'
             {script}
             in_guest 2 'touch go; await own; tracer report'"
        ))
    };
    assert!(has_mark(&record("", &plug(4))?, 4, "plugged in"));
    assert!(!record("-M 1", &plug(5))?.contains("plugged in"));
    let again = format!("in_guest 2 '{}'", mark(5, "unmasked"));
    assert!(has_mark(&record("", &again)?, 5, "unmasked"));

    // A stock host cannot take a CPU's data that it has not been told of at the start.
    lab.put("work", format!(". /opt/lab/helpers.sh; {}", plug(6)))?;
    lab.run(
        "trace-cmd record --notimeout -C x86-tsc -e kvm_hypercall -A vm2@4 -e sched_switch sh work",
    )?;
    lab.guest_run(2, "wait_for grep -q '[1-9][0-9]* events are lost' agent.log").map(drop)
}

fn host_cpu(lab: &Lab) -> Result<()> {
    let switch = |state: u8| format!("echo {state} >/sys/devices/system/cpu/cpu2/online");
    let vcpus_on = |cpu: u8| format!("taskset -a -p -c {cpu} $(cat /run/vm1.pid)");
    lab.run(&format!("start_agent 1; {}; {}; {}", vcpus_on(1), mark(2, "stale"), switch(0)))?;
    begin(lab, "--verbose --timeout 60 --tsync cpuid -e sched_process_exec -A vm1")?;
    // The sync's marks come through eBPF's ring of the CPU that the vCPU is on.
    let rounds = "$(grep -c 'CPU 1: cpuid,' recorder.log)";
    let more_rounds = format!(
        "{}; {}; goal=$(({rounds} + 3)); reached() {{ [ {rounds} -ge $goal ]; }}; wait_for reached",
        switch(1),
        vcpus_on(2)
    );
    lab.run(&more_rounds)?;
    lab.run(&format!("{}; {}; {more_rounds}", vcpus_on(1), switch(0)))?;
    expect(&end(lab, &format!("{}; {CTRL_C}", mark(2, "fresh")))?, 0, &[])?;
    let report = stock_report(lab, &["trace.dat"])?;
    assert!(has_mark(&report, 2, "fresh") && !report.contains("stale"), "{report}");
    Ok(())
}
