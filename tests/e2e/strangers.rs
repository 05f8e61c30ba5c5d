//! Peers that fail in the middle of the handshake, lie, or have no business to connect.
//!
//! Most of these have an agent on the host's own loopback interface, behind `scripted-peer`.

use anyhow::{Result, ensure};
use xtask::lab::Lab;
use xtask::process::Output;

use crate::harness::Case;
use crate::support::{CTRL_C, MARK, STATE, begin, end, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("lies", lies),
        Case::lab("admission", admission),
        Case::lab("handshake_stages", handshake_stages).full(),
    ]
}

/// Without the symbols, which take most of the time.
const LOCAL_AGENT: &str = "head -100 /proc/kallsyms >symbols; mount --bind symbols /proc/kallsyms
    spawn agent tracer agent -N 127.0.0.1 --no-auth; wait-listening 823";

/// Records through a peer that commits `fault` at `stage`, with 400 MiB of memory for data.
fn record_through(lab: &Lab, stage: &str, fault: &str) -> Result<Output> {
    lab.run(&format!("rm -f trace*; spawn peer scripted-peer 900 823 {stage} {fault}; wait_for grep -q listening peer.log"))?;
    let output = lab.sh("ulimit -d 409600
         tracer record --timeout 4 --tsync none -C mono -B host -e sched_switch \
             -A peer@127.0.0.1:900 -e sched_switch sleep 0.2")?;
    lab.run("await peer || { cat peer.log; false; }")?;
    Ok(output)
}

fn assert_unharmed(lab: &Lab, before: &str) -> Result<()> {
    lab.run("tracer record -B host -e sched_switch -A 127.0.0.1 -e sched_switch -C mono true")?;
    assert_eq!(lab.run(STATE)?, before);
    Ok(())
}

fn lies(lab: &Lab) -> Result<()> {
    let before = lab.run(STATE)?;
    lab.run(LOCAL_AGENT)?;
    for (stage, fault, complaint) in [
        ("response", "huge", "outside the protocol's 12 to 8192"),
        ("response", "many-cpus", "4000 CPUs, and the limit is 1024"),
        ("response", "false-count", "announces 4294967295 CPUs"),
        ("response", "bad-port", "bad data port"),
        ("accepted", "escape", "\\x1b[2Jgone"),
        ("symbols", "endless-symbols", "over the limit of 64 MiB"),
        ("metadata", "endless-metadata", "over the limit of 64 MiB"),
        ("metadata", "bomb", "4294967295"),
    ] {
        expect(&record_through(lab, stage, fault)?, 1, &["peer: ", complaint])?;
        assert_eq!(lab.run("ls | grep ^trace || true")?, "", "{fault}");
    }
    assert_unharmed(lab, &before)
}

fn handshake_stages(lab: &Lab) -> Result<()> {
    let before = lab.run(STATE)?;
    lab.run(LOCAL_AGENT)?;
    for fault in ["cut", "freeze"] {
        for stage in ["response", "accepted", "symbols", "metadata", "metadata-end", "started"] {
            expect(&record_through(lab, stage, fault)?, 1, &["peer: "])?;
            assert_eq!(lab.run("ls | grep ^trace || true")?, "", "{fault} at {stage}");
        }
        for stage in ["stopped", "closed"] {
            expect(&record_through(lab, stage, fault)?, 3, &["peer failed"])?;
            assert!(stock_report(lab, &["trace.dat", "trace-peer.dat"])?.contains("sched_switch"));
        }
    }
    lab.run("spawn peer scripted-peer 900 823 never cut; wait_for grep -q listening peer.log")?;
    begin(lab, "-C mono -B host -e sched_switch -A peer@127.0.0.1:900 -e sched_switch")?;
    let cut = format!(
        "{MARK} last words; sleep 2; signal peer KILL; wait_for grep -q failed recorder.log; {CTRL_C}"
    );
    expect(&end(lab, &cut)?, 3, &["peer failed", "the connection was closed"])?;
    assert!(stock_report(lab, &["trace.dat", "trace-peer.dat"])?.contains("last words"));

    expect(&record_through(lab, "accepted", "chatter")?, 1, &["no progress for 24 s"])?;
    assert_unharmed(lab, &before)
}

fn admission(lab: &Lab) -> Result<()> {
    let in_log = |text: &str| lab.guest_run(1, &format!("wait_for grep -q -e '{text}' agent.log"));
    let restart = |flags: &str| {
        lab.run(&format!(
            "in_guest 1 'signal agent TERM; await agent'; start_agent 1 tracer agent {flags}"
        ))
    };
    lab.run("start_agent 1 tracer agent --host-cid 9")?;
    expect(&lab.sh("tracer list -A vm1")?, 1, &[])?;
    in_log("refused vsock CID 2")?;

    restart("-N 10.0.1.1 --no-auth")?;
    lab.guest(1, "nc 127.0.0.1 823 </dev/null")?;
    in_log("refused 127.0.0.1")?;
    // A request with these arguments, on a connection that then stays open.
    let request = |name: &str, words: &[&str]| {
        let list =
            [&(words.len() as u32).to_be_bytes()[..], words.join("\0").as_bytes(), b"\0"].concat();
        let header = [36 + list.len() as u32, 6, 16, 0, 0, 0, 1, 0, list.len() as u32];
        lab.put(name, [header.map(u32::to_be_bytes).as_flattened(), &list].concat())?;
        lab.run(&format!(
            "spawn {name} sh -c 'exec socat -u OPEN:{name},ignoreeof TCP:10.0.1.2:823'"
        ))
    };
    request("command", &["-e", "sched", "touch", "/tmp/ran"])?;
    in_log("no command is run here")?;
    request("file", &["-e", "sched", "-o", "/tmp/ran"])?;
    in_log("an agent does not take -o")?;
    request("waiting", &["-e", "sched_process_exec"])?;
    // Its data ports are open now. Each refuses a stranger, as the control port has.
    lab.guest_run(
        1,
        "ports() { netstat -ltn | awk -F '[ :]+' '/^tcp/ && $5 > 1000 { print $5 }'; }
         both() { [ $(ports | wc -l) = 2 ]; }; wait_for both
         for port in $(ports); do spawn stranger$port nc 127.0.0.1 $port; done
         all() { [ $(grep -c 'refused 127' agent.log) = 3 ]; }; wait_for all; test ! -e ran",
    )?;
    lab.run("signal waiting TERM; spawn idle socat -u TCP:10.0.1.2:823 -")?;
    expect(&lab.sh("tracer list -A 10.0.1.2 -e sched_switch")?, 0, &["sched:sched_switch"])?;

    lab.run("echo correct horse battery >right; echo correct horse staple >wrong")?;
    lab.guest_run(1, "printf 'correct horse battery\\r\\n' >key")?;
    restart("-N 10.0.1.1 --key-file key")?;
    for flags in ["", "--key-file wrong"] {
        expect(&lab.sh(&format!("tracer record -A vm@10.0.1.2 {flags} true"))?, 1, &["key"])?;
    }
    let output = lab.sh("tracer record -A vm@10.0.1.2 --key-file right sleep 0.5")?;
    expect(&output, 0, &["2 of 2"])?;
    ensure!(stock_report(lab, &["trace-vm.dat"])?.contains("sched_switch"));
    Ok(())
}
