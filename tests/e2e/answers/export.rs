//! The exports, read by other people's parsers.

use anyhow::{Context, Result};
use serde_json::Value;
use xtask::native::Native;
use xtask::process;

use super::{ask, find, items, number};
use crate::export::python;

pub(super) fn perfetto(native: &Native) -> Result<()> {
    let written = ask(native, "export neighbour.dat")?;
    let mut decode = python()?;
    decode
        .args(["-c", include_str!("../export/decode.py")])
        .arg(native.dir().join("neighbour.pftrace"));
    let decoded: Value = serde_json::from_str(&process::capture(&mut decode)?)?;

    let files = ["neighbour.dat", "neighbour-vm1.dat", "neighbour-vm2.dat"];
    for (name, file) in ["host", "vm1", "vm2"].into_iter().zip(files) {
        let machine = find(&written["machines"], "name", name)?;
        let [first_cpu, cpus, first_pid] =
            ["first_cpu", "cpus", "first_pid"].map(|f| number(&machine[f]));
        let own = items(&decoded["cpus"])
            .filter(|cpu| (first_cpu..first_cpu + cpus).contains(&number(&cpu["cpu"])));
        let own: Vec<_> = own.collect();
        let pids = first_pid..first_pid + 10_000_000;
        assert!(
            own.iter().flat_map(|cpu| items(&cpu["pids"])).all(|pid| pids.contains(&number(pid)))
        );

        let by_stock = native.run(&format!("trace-cmd report {file}"))?;
        let count = |event: &str| by_stock.matches(&format!(" {event}: ")).count() as u64;
        let sum = |field: &str| own.iter().map(|cpu| number(&cpu[field])).sum::<u64>();
        assert_eq!([sum("switches"), sum("wakings")], ["sched_switch", "sched_waking"].map(count));
        let instants = decoded["instants"][name].as_object().context("it has no instants")?;
        assert!(
            instants.iter().all(|(event, found)| *found == count(event)),
            "{name}: {instants:?}"
        );
        let all = instants.values().map(number).sum::<u64>() + sum("switches") + sum("wakings");
        assert_eq!(all, by_stock.lines().filter(|line| line.contains("] ")).count() as u64);
    }
    assert!(decoded["names"].to_string().contains("vm2/cpu-hog"));
    assert!(decoded["arguments"]["hrtimer_expire_entry"]["function"].is_string(), "{decoded}");

    let steal = ask(native, "steal neighbour.dat")?;
    assert_eq!(items(&steal["vcpus"]).count(), 4, "{steal}");
    for vcpu in items(&steal["vcpus"]) {
        let name = format!("vCPU {}/{}", vcpu["vm"].as_str().unwrap_or_default(), vcpu["id"]);
        let time = |start: &str| -> u64 {
            let slices = decoded["slices"][&name].as_object().into_iter().flatten();
            slices.filter(|(label, _)| label.starts_with(start)).map(|(_, ns)| number(ns)).sum()
        };
        let parts = ["guest_ns", "asleep_ns", "steal_ns"].map(|part| number(&vcpu[part]));
        assert_eq!(["guest", "asleep", "steal"].map(time), parts, "{name}");
    }
    assert!(number(&decoded["slices"]["vCPU vm1/1"]["exit: cpuid"]) > 0);
    Ok(())
}

pub(super) fn picture(native: &Native) -> Result<()> {
    let texts = |file: &str| {
        let script = "import sys, xml.etree.ElementTree as xml
for text in xml.parse(sys.argv[1]).findall('{*}text'): print(text.text)";
        process::capture(python()?.args(["-c", script]).arg(native.dir().join(file)))
    };
    let wakeup = &ask(native, "export blocked.dat --svg")?["wakeup"];
    assert_eq!(wakeup, &ask(native, "latency blocked.dat")?["worst"][0]);
    let title = format!("{}-{} ran on", wakeup["comm"].as_str().unwrap_or_default(), wakeup["pid"]);
    assert!(texts("blocked.svg")?.starts_with(&title));

    ask(native, "export neighbour.dat --svg --from 0 -o whole.svg")?;
    let texts = texts("whole.svg")?;
    for label in ["CPU 1", "vm1/0", "vm2/0", "vm2: cpu-hog-", "waiting for a CPU (steal)"] {
        assert!(texts.lines().any(|line| line.starts_with(label)), "no {label} in {texts}");
    }
    Ok(())
}

/// vm2's cpu-hog has taken vm1's CPU.
pub(super) fn redaction(native: &Native) -> Result<()> {
    for flags in ["-o shown.html", "--svg --from 0 -o shown.svg"] {
        let file = &flags[flags.find("shown").unwrap_or(0)..];
        let plain =
            native.run(&format!("tracer export neighbour.dat --vm vm1 {flags} >&2; cat {file}"))?;
        assert!(
            plain.contains("vm2/0")
                && (file.ends_with("svg") || plain.contains("That vCPU ran cpu-hog"))
        );
        let redacted = native.run(&format!(
            "tracer export neighbour.dat --vm vm1 --redact {flags} >&2; cat {file}"
        ))?;
        assert!(
            redacted.contains("other-1/0")
                && !redacted.contains("vm2")
                && !redacted.contains("That vCPU ran")
        );
    }
    Ok(())
}
