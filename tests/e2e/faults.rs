//! Things break, and all that had arrived is kept.

use anyhow::{Result, ensure};
use xtask::lab::Lab;

use crate::harness::Case;
use crate::support::{CTRL_C, MARK, STATE, begin, end, expect, states, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("guests_die", guests_die).guests(2).full(),
        Case::lab("recorder_killed", recorder_killed).full(),
        Case::lab("host_troubles", host_troubles),
        Case::lab("guests_freeze", guests_freeze).guests(2).full(),
        Case::lab("links_and_cpus", links_and_cpus).full(),
        Case::lab("soak", soak).full(),
    ]
}

/// Guest `n` says its last words on a quiet CPU. They have a second to reach the host, and in
/// the lab as long again for the shell.
fn last_words(n: u8) -> String {
    format!("in_guest {n} '{MARK} last words'; sleep 2")
}

/// A guest's file has its last words, and pairs with the host's through a map and a sync.
fn assert_kept(lab: &Lab, guest: &str) -> Result<()> {
    let files = ["trace.dat", &format!("trace-{guest}.dat")];
    assert!(stock_report(lab, &files)?.contains("tracing_mark_write: last words"), "{guest}");
    lab.native.kshark_pair(&files)?;
    let check = lab.native.sh(&format!("tracer check --json {}", files.join(" ")))?;
    let guests = serde_json::from_str::<serde_json::Value>(&check.stdout)?["guests"].take();
    let found = guests.as_array().into_iter().flatten().find(|found| found["name"] == guest);
    ensure!(found.is_some_and(|found| found["judged"] != 0 && found["outside"] == 0), "{check}");
    Ok(())
}

fn guests_die(lab: &Lab) -> Result<()> {
    let before = states(lab, &[1])?;
    lab.run("start_agent 1; start_agent 2")?;
    begin(lab, "-A vm1 -A vm2")?;
    let script = format!(
        "{}; in_guest 1 signal agent KILL; wait_for grep -q 'vm1 failed' recorder.log
         {}; kill -9 $(cat /run/vm2.pid); wait_for grep -q 'vm2 failed' recorder.log
         {MARK} the host goes on; {CTRL_C}",
        last_words(1),
        last_words(2)
    );
    expect(&end(lab, &script)?, 3, &["s into the recording", "incomplete"])?;
    assert_kept(lab, "vm1")?;
    assert_kept(lab, "vm2")?;
    assert!(stock_report(lab, &["trace.dat"])?.contains("the host goes on"));

    // The next agent undoes what the killed one left.
    lab.run("start_agent 1")?;
    assert_eq!(states(lab, &[1])?, before);
    begin(lab, "--flight -A vm1")?;
    let output = end(lab, &format!("{MARK} in flight; kill -9 $(cat /run/vm1.pid)"))?;
    expect(&output, 3, &["stopped by: the loss of vm1"])?;
    assert!(stock_report(lab, &["trace.dat", "trace-vm1.dat"])?.contains("in flight"));
    assert!(before.starts_with(&lab.run(STATE)?));
    Ok(())
}

fn guests_freeze(lab: &Lab) -> Result<()> {
    let before = states(lab, &[1, 2])?;
    lab.run("start_agent 1; start_agent 2")?;
    begin(lab, "-A vm1 -e sched_switch")?;
    let script = format!(
        "in_guest 1 '{MARK} before'; monitor 1 stop; sleep 3; monitor 1 cont; in_guest 1 '{MARK} after'; {CTRL_C}"
    );
    expect(&end(lab, &script)?, 0, &[])?;
    assert_eq!(stock_report(lab, &["trace-vm1.dat"])?.matches("tracing_mark_write").count(), 2);

    // One is frozen, and the other panics without a word.
    begin(lab, "--timeout 5 -A vm1 -A vm2")?;
    let panic =
        "sysctl -w kernel.panic=0; spawn crash sh -c \"sleep 1; echo c >/proc/sysrq-trigger\"";
    let script = format!(
        "{}; monitor 1 stop; {}; in_guest 2 '{panic}'; wait_for grep -q 'Kernel panic' vm2.log; {CTRL_C}",
        last_words(1),
        last_words(2)
    );
    expect(&end(lab, &script)?, 3, &["vm1 failed", "vm2 failed", "silent for 5 s"])?;
    assert_kept(lab, "vm1")?;
    assert_kept(lab, "vm2")?;
    lab.run("kill -9 $(cat /run/vm2.pid); monitor 1 cont; in_guest 1 wait_for grep -q warning agent.log; tracer record -A vm1 true")?;
    assert!(before.starts_with(&states(lab, &[1])?));
    Ok(())
}

fn recorder_killed(lab: &Lab) -> Result<()> {
    let before = states(lab, &[1])?;
    lab.run(&format!(
        "start_agent 1
         spawn recorder tracer record -A vm1 sh -c 'echo $$ >command.pid; exec sleep 1000'
         wait_for test -s command.pid; {}; signal recorder KILL; await recorder || true
         wait_for test ! -e /proc/$(cat command.pid)/exe; test -z \"$(pidof tracer)\"",
        last_words(1)
    ))?;
    assert!(!before.starts_with(&lab.run(STATE)?), "there is nothing to undo");
    // The next run finds the spool and the journal, and the agent is ready for it.
    expect(&lab.sh("tracer record -A vm1 true")?, 0, &["tracer restore trace.dat.spool"])?;
    assert_eq!(states(lab, &[1])?, before);
    expect(&lab.sh("tracer restore")?, 0, &["the recorder was killed", "2 of 2"])?;
    assert_kept(lab, "vm1")?;
    assert_eq!(
        lab.run("ls -d trace*")?,
        "trace-vm1.dat\ntrace-vm1.dat.old\ntrace.dat\ntrace.dat.old\n"
    );

    begin(lab, "-C mono -b 3000 -e sched -B side -e irq")?;
    end(lab, "signal recorder KILL")?;
    lab.run("tracer reset")?;
    assert_eq!(states(lab, &[1])?, before);

    // A flight recording is in its rings alone. Saving one of them must not cost the other.
    begin(lab, "--flight -e sched_process_exec -B side -e sched_process_exit")?;
    end(lab, "echo aside >/sys/kernel/tracing/instances/side/trace_marker; signal recorder KILL")?;
    expect(&lab.sh("tracer extract -o top.dat")?, 0, &["instance side still holds events"])?;
    lab.run("tracer extract -a -t -o rest.dat; tracer report rest.dat | grep -q aside")?;
    assert_eq!(states(lab, &[1])?, before);
    Ok(())
}

/// Rings that overrun, and other users of ftrace.
fn host_troubles(lab: &Lab) -> Result<()> {
    let before = lab.run(STATE)?;
    let busy = "dd if=/dev/zero of=/dev/null bs=1";

    let overrun =
        format!("sh -c 'kill -STOP $PPID; taskset -c 1 {busy} count=3000; kill -CONT $PPID'");
    let output =
        lab.sh(&format!("tracer record --fail-on-loss -b 16 -e raw_syscalls {overrun}"))?;
    expect(&output, 4, &["CPU 1 lost", "larger -b"])?;
    assert!(stock_report(lab, &["trace.dat"])?.contains("EVENTS DROPPED"));
    let stats = lab
        .native
        .run("trace-cmd report --stat trace.dat | grep -A2 'CPU: 1' | sed -n 's/^overrun: //p'")?;
    expect(&output, 4, &[&format!("CPU 1 lost {stats}")])?;

    begin(lab, "-e sched_switch")?;
    let pid = lab.run("cat /run/recorder.pid")?;
    for other in ["record -o second.dat -e irq true", "start -e irq", "reset", "extract"] {
        expect(
            &lab.sh(&format!("tracer {other}"))?,
            1,
            &[&format!("another tracer (pid {})", pid.trim())],
        )?;
    }
    lab.run("tracer record -o second.dat -B mine -e irq true")?;
    expect(&end(lab, &format!("{MARK} unharmed; {CTRL_C}"))?, 0, &[])?;
    assert!(stock_report(lab, &["trace.dat"])?.contains("unharmed"));
    assert_eq!(lab.run(STATE)?, before);

    lab.run(&format!("echo irq:* >/sys/kernel/tracing/set_event; {MARK} by hand"))?;
    expect(&lab.sh("tracer record -e sched true")?, 1, &["somebody has enabled irq:", "-B NAME"])?;
    expect(&lab.sh("grep 'by hand' /sys/kernel/tracing/trace")?, 0, &[])
}

fn links_and_cpus(lab: &Lab) -> Result<()> {
    let before = states(lab, &[1])?;
    lab.run("start_agent 1 tracer agent --timeout 8")?;
    let online = "/sys/devices/system/cpu/cpu1/online";
    let switch = |state: u8| format!("echo {state} >{online}; in_guest 1 'echo {state} >{online}'");
    let mark = format!("taskset -c 1 sh -c \"{MARK} on one\"");
    lab.run(&switch(0))?;
    begin(lab, "-e sched_switch -A vm1 -e sched_switch")?;
    let script = format!(
        "{0}; {mark}; in_guest 1 '{mark}'; {1}; {0}; {mark}; in_guest 1 '{mark}'; {CTRL_C}",
        switch(1),
        switch(0)
    );
    expect(&end(lab, &script)?, 0, &[])?;
    assert_eq!(stock_report(lab, &["trace.dat", "trace-vm1.dat"])?.matches("on one").count(), 4);

    // A host that reads nothing for a while is a slow link.
    let busy = "taskset -c 1 dd if=/dev/zero of=/dev/null bs=1 count=20000";
    begin(lab, "--fail-on-loss -e sched_waking -A vm1 -b 16 -e raw_syscalls")?;
    let output = end(
        lab,
        &format!("signal recorder STOP; in_guest 1 {busy}; signal recorder CONT; {CTRL_C}"),
    )?;
    expect(&output, 4, &["CPU 1 lost"])?;
    assert!(stock_report(lab, &["trace-vm1.dat"])?.contains("EVENTS DROPPED"));

    // One that stays silent is given up.
    begin(lab, "-A vm1")?;
    lab.run("signal recorder STOP; in_guest 1 wait_for grep -q silent agent.log")?;
    assert!(before.ends_with(&lab.guest_run(1, STATE)?));
    expect(
        &end(
            lab,
            &format!("signal recorder CONT; wait_for grep -q failed recorder.log; {CTRL_C}"),
        )?,
        3,
        &["vm1 failed"],
    )?;
    lab.run("tracer record -A vm1 true")?;
    assert_eq!(states(lab, &[1])?, before);
    Ok(())
}

fn soak(lab: &Lab) -> Result<()> {
    lab.set_timeout(std::time::Duration::from_secs(1800));
    // Symbols are most of a short recording's work, and the same each time.
    let few_symbols = "head -100 /proc/kallsyms >symbols; mount --bind symbols /proc/kallsyms";
    lab.run(&format!("{few_symbols}; in_guest 1 '{few_symbols}'; start_agent 1"))?;
    let record = |times: u32| {
        lab.run(&format!("for _ in $(seq {times}); do tracer record -q -e kvm_hypercall -A vm1@3 -e sched_process_exec true; done"))
    };
    let usage = || -> Result<Vec<u64>> {
        let script = "cd /proc/$(cat /run/agent.pid); sleep 2
            awk '/RssAnon/ { print $2 }' status; ls fd | wc -l; ls /sys/kernel/tracing/instances /run/tracer | wc -l";
        lab.guest_run(1, script)?.lines().map(|line| Ok(line.trim().parse()?)).collect()
    };
    record(20)?;
    let early = usage()?;
    record(180)?;
    let late = usage()?;
    ensure!(late[0] <= early[0] + 512 && late[1..] == early[1..], "{early:?} grew to {late:?}");
    assert_eq!(
        lab.guest_run(1, "grep -c finished agent.log; grep warning agent.log || true")?,
        "200\n"
    );
    Ok(())
}
