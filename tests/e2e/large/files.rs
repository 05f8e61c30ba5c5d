//! Large files, and short stretches of them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::large_host::{CULPRIT, LargeHost, seconds};
use xtask::native::Native;
use xtask::plants;

use crate::answers::items;

const MILLISECOND: u64 = 1_000_000;

fn ask(native: &Native, command: &str) -> Result<Value> {
    Ok(serde_json::from_str(&native.run(&format!("tracer {command} --json"))?)?)
}

/// The findings are the victims' waits behind the culprit, each of this length, and no others.
fn ensure_stall_is_named(host: LargeHost, answer: &Value, nanos: u64) -> Result<()> {
    let mut waiting = BTreeMap::<_, u64>::new();
    host.victims().into_iter().for_each(|vm| *waiting.entry(vm).or_default() += 1);
    for finding in items(&answer["findings"]) {
        let vcpus = finding["vm"].as_str().and_then(|vm| waiting.remove(vm));
        let is_near = |(ns, vcpus): (u64, u64)| (ns / vcpus).abs_diff(nanos) < 3 * MILLISECOND;
        ensure!(finding["ns"].as_u64().zip(vcpus).is_some_and(is_near), "{finding}");
        ensure!(
            finding["cause"] == "cpu.host_task" && finding["culprit"]["comm"] == CULPRIT,
            "{finding}"
        );
    }
    ensure!(waiting.is_empty(), "{answer}");
    Ok(())
}

/// A stretch reads the same from our file, from trace-cmd's copy that has no index, and from version 6.
pub(super) fn stretches(native: &Native) -> Result<()> {
    let host = LargeHost { cpus: 4, vms: 4, events: 1_200_000 };
    host.write(&native.dir().join("plain.dat"))?;
    native.run(
        "tracer convert --compression zstd -i plain.dat -o ours.dat
         trace-cmd convert -i ours.dat -o stock.dat
         trace-cmd dump --sections -i ours.dat | grep -q 'tracer index'
         ! trace-cmd dump --sections -i stock.dat | grep 'tracer index'
         trace-cmd report -t ours.dat >whole
         tracer report -t ours.dat | cmp - whole
         taskset -c 0 tracer report -t ours.dat | cmp - whole",
    )?;
    ensure_stall_is_named(host, &ask(native, "why -i ours.dat")?, host.stall().count() as u64)?;

    let late_in_stall = host.stall().end - 61 * MILLISECOND;
    for file in ["ours.dat", "stock.dat", "plain.dat"] {
        let range = |from: u64, length: u64| (seconds(from), seconds(from + length));
        for from in [host.span().start - 1000, late_in_stall, host.span().end - 2 * MILLISECOND] {
            let (from, to) = range(from, MILLISECOND);
            native.run(&format!(
                "sed -E 's/.* ([0-9]+\\.[0-9]{{9}}): .*/\\1 &/' whole |
                   awk 'NR == 1 {{ print }} $1 \"\" >= \"{from:0>14}\" && $1 \"\" <= \"{to}\" && NR > 1 {{ print substr($0, 16) }}' >wanted
                 [ $(wc -l <wanted) -gt 50 ]
                 tracer report -t {file} --from {from} --to {to} | cmp - wanted
                 tracer split -i {file} -o part.dat {from} {to}; trace-cmd report -t part.dat | cmp - wanted"
            ))?;
        }

        // The waits began long before, and the sleep at the very start.
        let (from, to) = range(late_in_stall, 60 * MILLISECOND);
        let answer = ask(native, &format!("why -i {file} --from {from} --to {to}"))?;
        ensure_stall_is_named(host, &answer, 60 * MILLISECOND)?;
        let (from, to) = range(host.span().end - 10 * MILLISECOND, MILLISECOND);
        let steal = ask(native, &format!("steal {file} --from {from} --to {to}"))?;
        assert_eq!(items(&steal["vcpus"]).count(), 16);
        for vcpu in items(&steal["vcpus"]) {
            ensure!(vcpu["unknown_ns"] == 0, "{vcpu}");
            ensure!(vcpu["vm"] != host.sleeper() || vcpu["asleep_ns"] == MILLISECOND, "{vcpu}");
        }
    }

    // What is not needed is not read: damage there goes unnoticed.
    let (from, to) = (seconds(host.span().end - 10 * MILLISECOND), seconds(host.span().end));
    let commands = format!(
        "for command in report steal 'why -i'; do tracer $command ours.dat --from {from} --to {to}; done"
    );
    let before = native.run(&commands)?;
    native.run(
        "printf XXXX | dd of=ours.dat bs=1 seek=$(($(stat -c %s ours.dat) / 16)) conv=notrunc",
    )?;
    assert_eq!(native.sh("tracer steal ours.dat")?.status, 1);
    assert_eq!(native.run(&commands)?, before);
    Ok(())
}

/// One CPU has that much, in each version of the file.
pub(super) fn over_four_gibibytes(native: &Native) -> Result<()> {
    let host = LargeHost { cpus: 2, vms: 2, events: 175_000_000 };
    host.write(&native.dir().join("plain.dat"))?;
    ensure!(native.dir().join("plain.dat").metadata()?.len() > (2 * 4400) << 20);
    let from = seconds(host.span().end - 5 * MILLISECOND);
    let tail = native.run(&format!("tracer report -t plain.dat --from {from} | tee tail"))?;
    assert_eq!(tail.lines().count(), 1 + 2 * 4 * 69);
    native.run(&format!(
        "tracer convert --compression none -i plain.dat -o large.dat; rm plain.dat
         tracer report -t large.dat --from {from} | cmp - tail
         trace-cmd report --last-event large.dat | grep -q {}
         tracer convert --compression zstd -i large.dat -o packed.dat; rm large.dat
         tracer report -t packed.dat --from {from} | cmp - tail",
        host.span().end / 1_000_000_000
    ))?;
    ensure_stall_is_named(host, &ask(native, "why -i packed.dat")?, host.stall().count() as u64)
}

/// A file with events in two buffers is read whole, which gives the truth for a copy of just one.
pub(super) fn real_stretches(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    lab.run(
        "export MS=700; . /opt/lab/plants.sh; settle; start_agent 1
         slow_disk_prepare; cpu_limit_prepare
         taskset -c 0 tracer record -o both.dat --io -b 50000 -e raw_syscalls -A vm1 \\
           -B second -e sched_process_exec sh -ec '. /opt/lab/plants.sh; echo 400000 1e12 | event-storm
           for plant in slow_disk host_task monitor_stop cpu_limit; do ${plant}_run; done
           in_guest 1 cyclictest -q -t 2 -a -i 1000 -l 1500'
         cp both*.dat /out/",
    )?;
    let native = &lab.native;
    native.run("tracer split --guests --top -i both.dat -o one.dat; tracer dump --sections one.dat | grep -q index")?;
    native.run("[ \"$(trace-cmd dump --kallsyms one.dat | cksum)\" = \"$(trace-cmd dump --kallsyms both.dat | cksum)\" ]")?;
    let whole = ask(native, "steal both.dat")?;
    let [start, end] = ["from_ns", "to_ns"].map(|field| whole[field].as_u64());
    let (start, end) = start.zip(end).context("the answer has no range")?;
    let mut compared = 0;
    for from in (start..end).step_by((end - start) as usize / 37) {
        let range = format!("--from {} --to {}", seconds(from), seconds(from + 70 * MILLISECOND));
        for (command, part, fields) in [
            ("why -i", "findings", ["cause", "culprit", "ns"]),
            ("steal", "vcpus", ["steal_ns", "asleep_ns", "unknown_ns"]),
            ("latency", "tasks", ["pid", "count", "comm"]),
        ] {
            let [truth, found] =
                ["both", "one"].map(|file| ask(native, &format!("{command} {file}.dat {range}")));
            let essence = |answer: Value| {
                let rows =
                    items(&answer[part]).map(|row| fields.map(|field| row[field].to_string()));
                rows.collect::<BTreeSet<_>>()
            };
            let truth = essence(truth?);
            assert_eq!(essence(found?), truth, "{command} {range}");
            compared += truth.len();
        }
    }
    ensure!(compared > 100, "{compared}");

    // Only what comes after this range shows that it ends in a pause.
    let why = ask(native, "why -i both.dat")?;
    let pause = items(&why["findings"]).find(|finding| finding["cause"] == "vm.paused");
    let began = pause.and_then(|pause| pause["worst_at_ns"].as_u64()).context("no pause")?;
    for file in ["both", "one"] {
        let (from, to) = (seconds(began), seconds(began + MILLISECOND));
        let steal = ask(native, &format!("steal {file}.dat --from {from} --to {to}"))?;
        ensure!(items(&steal["vcpus"]).any(|vcpu| vcpu["paused_ns"] == MILLISECOND), "{steal}");
    }
    Ok(())
}
