//! Whom an agent serves: root on the host, whoever controls the VMM's socket, or the key's holder.

use anyhow::{Result, ensure};
use xtask::lab::Lab;

use crate::harness::Case;
use crate::support::{expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("only_root", only_root).all_kernels().clean(),
        Case::lab("key_on_vsock", key_on_vsock).full().clean(),
        Case::lab("session_ports", session_ports).full().clean(),
        Case::lab("hybrid", hybrid).full(),
    ]
}

const STOP_AGENT: &str = "signal agent TERM; await agent";
const LIST: &str = "tracer list -e sched_switch";
const LISTED: &[&str] = &["sched:sched_switch"];

fn assert_logged(lab: &Lab, n: u8, pattern: &str) -> Result<()> {
    lab.guest_run(n, &format!("wait_for grep -q -e '{pattern}' agent.log")).map(drop)
}

/// Gives the host the files `key` and `wrong`, and guest `n` an agent with the first.
fn start_keyed_agent(lab: &Lab, n: u8) -> Result<()> {
    lab.run(&format!(
        "echo a-key-of-some-length >key; echo another-key-of-some-length >wrong
         in_guest {n} 'echo a-key-of-some-length >key'; start_agent {n} tracer agent --key-file key"
    ))
    .map(drop)
}

/// Records with `flags`, and finds events of both CPUs of `vmN` in its file.
fn assert_records(lab: &Lab, n: u8, flags: &str) -> Result<()> {
    expect(&lab.sh(&format!("tracer record --timeout 60 {flags} sleep 0.3"))?, 0, &["2 of 2"])?;
    assert_has_both_cpus(lab, n)
}

fn assert_has_both_cpus(lab: &Lab, n: u8) -> Result<()> {
    let report = stock_report(lab, &[&format!("trace-vm{n}.dat")])?;
    ensure!(report.contains("[000]") && report.contains("[001]"), "{report}");
    Ok(())
}

fn only_root(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1")?;
    let refusal = ["the agent refuses this host", "as root", "--key-file", "--no-auth"];
    expect(&lab.sh(&format!("as_user {LIST} -A 3"))?, 1, &refusal)?;
    assert_logged(lab, 1, "has not proved.*--no-auth")?;
    expect(&lab.sh("as_user tracer doctor -A 3")?, 1, &refusal[..1])?;
    expect(&lab.sh(&format!("{LIST} -A vm1"))?, 0, LISTED)?;
    expect(&lab.sh("tracer doctor -A vm1")?, 0, &["only for root"])?;

    let stock = lab.sh("trace-cmd record -o stock.dat -A vm1@3 -e sched_switch true")?;
    ensure!(stock.status != 0, "{stock}");
    assert_logged(lab, 1, "trace-cmd cannot prove.*--no-auth")?;
    lab.guest_run(1, &format!("if grep recording agent.log; then false; fi; {STOP_AGENT}"))?;

    expect(&lab.guest(1, "tracer agent -N 10.0.1.1")?, 1, &["TCP needs a key", "--no-auth"])?;
    lab.run("start_agent 1 tracer agent --no-auth")?;
    expect(&lab.sh(&format!("as_user {LIST} -A 3"))?, 0, LISTED)?;
    expect(&lab.sh("tracer doctor -A vm1")?, 0, &["every user of this host"])?;

    // A key for one guest is insisted on. One for several is not, on vsock.
    lab.run("echo a-key-of-some-length >key")?;
    expect(&lab.sh(&format!("{LIST} -A 3 --key-file key"))?, 1, &["did not accept the key"])?;
    let shared = lab.sh("tracer doctor -A vm1 -A again@3 --key-file key")?;
    expect(&shared, 0, &["trying without", "every user of this host"])?;
    lab.guest_run(1, STOP_AGENT).map(drop)
}

fn key_on_vsock(lab: &Lab) -> Result<()> {
    start_keyed_agent(lab, 1)?;
    expect(&lab.sh("tracer record -A vm1 true")?, 1, &["refuses this host", "--key-file"])?;
    expect(&lab.sh("tracer record -A vm1 --key-file wrong true")?, 1, &["accept the key"])?;
    expect(&lab.sh(&format!("as_user {LIST} -A 3 --key-file key"))?, 0, LISTED)?;
    // This method counts the packets of the sync connection, which the tunnel must leave whole.
    assert_records(lab, 1, "--tsync vsock --key-file key -A vm1")?;
    lab.guest_run(1, STOP_AGENT).map(drop)
}

/// The recorder is stopped just before it connects to the sync port, and a user gets there first.
/// The data ports are the next two.
fn session_ports(lab: &Lab) -> Result<()> {
    lab.run(
        r#"start_agent 1
        spawn recorder strace -o calls -e trace=connect \
          -e inject=connect:error=ETIMEDOUT:signal=STOP:when=2 \
          sh -c 'echo $$ >/run/stopped.pid; exec tracer record --timeout 120 -A vm1@3 sleep 0.3'
        wait_for grep -q 'stopped by SIGSTOP' calls
        sync=$(($(sed -n 's/.*svm_port=\(0x[0-9a-f]*\).*INJECTED.*/\1/p' calls)))
        user='/usr/local/bin/setpriv --reuid 1000 --regid 1000 --clear-groups'
        for port in $sync $((sync + 1)) $((sync + 2)); do
          spawn silent$port $user socat -lf /dev/null -u VSOCK-CONNECT:3:$port -
          head -c 32 /dev/zero | $user socat -t 60 - VSOCK-CONNECT:3:$port >>taken
        done
        in_guest 1 'all() { [ $(grep -c "not the host that began" agent.log) = 3 ]; }; wait_for all'
        signal stopped CONT; await recorder || { cat recorder.log; false; }
        grep -q '2 of 2' recorder.log
        for port in $sync $((sync + 1)) $((sync + 2)); do
          await silent$port; cat silent$port.log >>taken
        done
        test ! -s taken"#,
    )?;
    assert_has_both_cpus(lab, 1)?;
    lab.guest_run(1, STOP_AGENT).map(drop)
}

fn hybrid(lab: &Lab) -> Result<()> {
    const GUEST: &str = "-A vm2@unix:/run/vm2.vsock";
    lab.run("start_hybrid_guest 2; start_agent 2")?;
    assert_records(lab, 2, GUEST)?;
    assert_eq!(lab.run("ls /run | grep vsock_ || true")?, "");

    // Reaching the socket is not enough: its directory has to be the user's too.
    lab.run("chmod 666 /run/vm2.vsock; chmod 755 /run")?;
    expect(&lab.sh(&format!("as_user {LIST} {GUEST}"))?, 1, &["refuses this host", "--no-auth"])?;
    expect(&lab.sh(&format!("chown 1000 /run; as_user {LIST} {GUEST}"))?, 0, LISTED)?;

    lab.guest_run(2, STOP_AGENT)?;
    start_keyed_agent(lab, 2)?;
    expect(&lab.sh(&format!("{LIST} {GUEST}"))?, 1, &["refuses this host", "--key-file"])?;
    assert_records(lab, 2, &format!("{GUEST} --key-file key"))
}
