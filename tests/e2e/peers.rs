//! Either side swapped for stock trace-cmd.

use anyhow::{Result, ensure};
use xtask::lab::Lab;

use crate::harness::Case;
use crate::support::{MARK, STATE, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("stock_agent", stock_agent),
        Case::lab("stock_host", stock_host),
        Case::lab("stock_agents", stock_agents).full(),
        Case::lab("stock_hosts", stock_hosts).full(),
    ]
}

/// A version of trace-cmd, a clock, whether it is over TCP, and a file version. With `x86-tsc` the
/// sync is `kvm`, and otherwise `ptp`. Each pair of values meets in some row.
type Row = (&'static str, &'static str, bool, u8);

const QUICK: Row = ("trace-cmd", "x86-tsc", false, 7);
const MORE: [Row; 4] = [
    ("trace-cmd", "mono", true, 6),
    ("trace-cmd-3.1", "x86-tsc", false, 6),
    ("trace-cmd-3.1", "mono", false, 7),
    ("trace-cmd-3.1", "x86-tsc", true, 7),
];

/// Records with a marker in the guest, and checks the files. Returns the recorder's messages.
fn record(lab: &Lab, recorder: &str, agent: &str, (_, clock, tcp, version): Row) -> Result<String> {
    // trace-cmd takes an address for a name unless it has a port.
    let (client, guest) = if tcp { ("-N 10.0.1.1", "10.0.1.2:823") } else { ("", "vm1@3") };
    let file = if tcp { "trace-10.0.1.2.dat" } else { "trace-vm1.dat" };
    let version = format!("--file-version {version}");
    lab.put("work", format!(". /opt/lab/helpers.sh; in_guest 1 '{MARK} from the guest'"))?;
    let output = lab.sh(&format!(
        "set -e; rm -f trace*; start_agent 1 {agent} {client}
         {recorder} record -C {clock} {version} -e kvm_entry -e kvm_exit -A {guest} {version} -e sched sh work
         in_guest 1 'signal agent TERM; await agent || true'"
    ))?;
    expect(&output, 0, &[])?;
    let report = stock_report(lab, &["trace.dat", file])?;
    ensure!(report.contains("from the guest") && report.contains("kvm_exit"), "{output}");
    let dump = lab.native.run(&format!("trace-cmd dump --summary --options -i {file}"))?;
    ensure!(
        dump.contains(&format!("{}\t[Version]", &version[15..])) && dump.contains("TimeShift"),
        "{dump}"
    );
    let ours = lab.native.sh(&format!("tracer report trace.dat {file} >/dev/null"))?;
    ensure!(ours.status == 0 && ours.stderr.is_empty(), "{ours}");
    Ok(output.stdout + &output.stderr)
}

fn with_stock_agent(lab: &Lab, row: Row) -> Result<()> {
    let messages = record(lab, "tracer", &format!("{} agent", row.0), row)?;
    let sync = if row.1 == "x86-tsc" { "kvm exact" } else { "ptp within" };
    let summary = format!("2 of 2 vCPUs mapped by ebpf, clock sync {sync}");
    ensure!(messages.contains(&summary) && !messages.contains("so trying"), "{row:?}: {messages}");
    // It would complain of anything private.
    let log = lab.guest_run(1, "cat agent.log")?;
    ensure!(!log.contains("unexpected") && !log.contains("nvalid"), "{log}");
    Ok(())
}

fn with_stock_host(lab: &Lab, row: Row) -> Result<()> {
    let before = lab.guest_run(1, STATE)?;
    let messages = record(lab, &format!("knowing_vm1 {}", row.0), "tracer agent --no-auth", row)?;
    let method = if row.1 == "x86-tsc" && !row.2 { "kvm" } else { "ptp" };
    ensure!(
        messages.contains(&format!("Negotiated {method}")) && !messages.contains("unexpected"),
        "{row:?}: {messages}"
    );
    assert_eq!(lab.guest_run(1, STATE)?, before);
    Ok(())
}

fn stock_agent(lab: &Lab) -> Result<()> {
    with_stock_agent(lab, QUICK)?;
    lab.run("start_agent 1 trace-cmd agent")?;
    expect(&lab.sh("tracer record -A vm1 -e nonesuch true")?, 1, &["trace-cmd's agent hung up"])
}

fn stock_agents(lab: &Lab) -> Result<()> {
    MORE.into_iter().try_for_each(|row| with_stock_agent(lab, row))
}

/// It finds FIFOs, and offers them.
fn stock_host(lab: &Lab) -> Result<()> {
    lab.run(
        "mkdir -p /var/lib/trace-cmd/virt/vm1; cd /var/lib/trace-cmd/virt/vm1
         mkfifo trace-pipe-cpu0.out trace-pipe-cpu1.out
         spawn fifos sh -c 'exec sleep 1000 3<>trace-pipe-cpu0.out 4<>trace-pipe-cpu1.out'",
    )?;
    with_stock_host(lab, ("trace-cmd", "mono", false, 7))
}

fn stock_hosts(lab: &Lab) -> Result<()> {
    [QUICK].into_iter().chain(MORE).try_for_each(|row| with_stock_host(lab, row))
}
