//! What must show for each planted cause, and the independent source that must agree.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;
use xtask::native::Native;

use super::{ask, find, items, number};

pub(super) const MILLISECOND: u64 = 1_000_000;

pub(super) fn truth(native: &Native, name: &str) -> Result<String> {
    Ok(fs::read_to_string(native.dir().join(format!("{name}.truth")))?)
}

pub(super) fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

#[track_caller]
pub(super) fn assert_near(ours: u64, theirs: u64, percent: u64, what: &str) {
    assert!(ours.abs_diff(theirs) * 100 <= theirs * percent, "{ours} against {what}'s {theirs}");
}

/// The first vCPU of vm1 in the output of `steal`.
pub(super) fn victim(native: &Native, arguments: &str) -> Result<Value> {
    let report = ask(native, &format!("steal --vm vm1 {arguments}"))?;
    let vcpu = find(&report["vcpus"], "id", 0)?;
    let parts = ["guest_ns", "exits_ns", "asleep_ns", "steal_ns"].map(|part| number(&vcpu[part]));
    assert_near(parts.iter().sum(), number(&vcpu["total_ns"]), 10, "the whole");
    assert_eq!(vcpu["paused_ns"], 0);
    Ok(vcpu.clone())
}

pub(super) fn host_task(native: &Native) -> Result<()> {
    let (vcpu, truth) = (victim(native, "noisy.dat")?, numbers(&truth(native, "noisy")?));
    assert_eq!(vcpu["tid"], truth[0]);
    assert_eq!(vcpu["by"][0]["comm"], "cpu-hog", "{vcpu}");
    assert_near(number(&vcpu["steal_ns"]), truth[1], 10, "schedstat");
    assert_eq!(vcpu["throttled_ns"], 0);
    Ok(())
}

/// The time of the host's timer interrupts on a vCPU's thread, as stock shows them, is in its exits.
pub(super) fn host_interrupts(native: &Native, file: &str) -> Result<()> {
    let thread = format!("-{} ", victim(native, file)?["tid"]);
    let (mut micros, mut entered) = (0.0, None);
    let report = native.run(&format!("trace-cmd report -F 'local_timer_e.*' {file}"))?;
    for line in report.lines().filter(|line| line.contains(&thread)) {
        let time = line.split(": local_timer").next().and_then(|head| head.rsplit(' ').next());
        let time: f64 = time.context("no time")?.parse()?;
        if line.contains("local_timer_entry") {
            entered = Some(time);
        } else if let Some(entered) = entered.take() {
            micros += (time - entered) * 1e6;
        }
    }
    let report = ask(native, &format!("exits --vm vm1 {file}"))?;
    let rows = items(&report["vms"][0]["exits"]).chain(items(&report["vms"][0]["halts"]));
    let ours: u64 = rows.map(|row| number(&row["interrupts_ns"])).sum();
    assert!(micros > 1000.0 && ours as f64 >= 900.0 * micros, "{ours} ns against {micros} µs");
    Ok(())
}

pub(super) fn short_lived_tasks(native: &Native) -> Result<()> {
    let vcpu = victim(native, "short_lived.dat")?;
    let (program, cgroup) = (&vcpu["by_program"][0], &vcpu["by_cgroup"][0]);
    assert!(program["program"] == "cpu-hog" && program["threads"] == 30, "{vcpu}");
    assert_eq!(cgroup["cgroup"], "/build", "{vcpu}");
    let used = numbers(&truth(native, "short_lived")?)[0] * 1000;
    assert_near(number(&cgroup["ns"]), used, 15, "cpu.stat");
    Ok(())
}

pub(super) fn passing_vms(native: &Native) -> Result<()> {
    let report = ask(native, "exits passing.dat")?;
    let names: Vec<_> = items(&report["vms"]).map(|vm| vm["vm"].as_str().unwrap_or("?")).collect();
    let ["vm1", first, second, "stays"] = names[..] else { panic!("{names:?}") };
    assert!(first != second && first.starts_with("Übung-") && second.starts_with("Übung-"));
    let alone = ask(native, &format!("exits passing.dat --vm {}", second.to_lowercase()))?;
    assert_eq!(alone["vms"], serde_json::json!([report["vms"][2]]));
    assert!(items(&alone["vms"][0]["exits"]).any(|row| number(&row["count"]) >= 70), "{alone}");
    Ok(())
}

pub(super) fn second_vm(native: &Native) -> Result<()> {
    let vcpu = victim(native, "neighbour.dat")?;
    let taker = &vcpu["by"][0];
    assert_eq!([&taker["role"], &taker["vm"]], ["other_vm", "vm2"], "{vcpu}");
    assert_eq!(taker["inside"][0]["comm"], "cpu-hog", "{taker}");
    assert_eq!(taker["inside"][0]["pid"], numbers(&truth(native, "neighbour")?)[0]);
    assert_eq!(vcpu["suffered"][0]["comm"], "cpu-hog", "{vcpu}");
    Ok(())
}

/// The C library runs `cpuid` too when a program starts, but at other addresses.
pub(super) fn cpuid_loop(native: &Native, file: &str) -> Result<()> {
    let report = ask(native, &format!("exits {file}"))?;
    let vm = find(&report["vms"], "vm", "vm1")?;
    let cpuid = find(&vm["exits"], "reason", "cpuid")?;
    assert_eq!(find(&cpuid["sites"], "count", 1000)?["comm"], "cpuid-loop");
    assert!(
        find(&vm["exits"], "reason", "hlt").is_err() && find(&vm["halts"], "reason", "hlt").is_ok()
    );
    let msr = find(&vm["exits"], "reason", "msr")?;
    let deadline = find(&msr["sites"], "subject", "write MSR 0x6e0 TSC_DEADLINE")?;
    assert!(deadline["function"].is_string(), "{deadline}");

    let by_stock = native.run(&format!("trace-cmd report {file} | grep -ci 'kvm_exit:.*cpuid'"))?;
    let of_each = items(&report["vms"]).filter_map(|vm| find(&vm["exits"], "reason", "cpuid").ok());
    assert_eq!(of_each.map(|row| number(&row["count"])).sum::<u64>(), numbers(&by_stock)[0]);
    Ok(())
}

/// The wake-up of cyclictest in which `cpu-hog` has its largest part, and that part.
///
/// It is the worst one unless the emulated machine itself stalled for longer. Either way,
/// cyclictest's own maximum must bear out the worst.
fn planted_wakeup(native: &Native, name: &str) -> Result<(Value, Value)> {
    let report = ask(native, &format!("latency {name}.dat --task cyclictest --worst 20"))?;
    let text = truth(native, name)?;
    let (_, max) = text.rsplit_once("Max:").with_context(|| format!("cyclictest said {text}"))?;
    let wakeups = || items(&report["worst"]).filter(|wakeup| wakeup["cpu"] == 1);
    let worst = wakeups().find(|wakeup| wakeup["timer"] == true).context("no timer woke it")?;
    // Its figure includes the way back from the kernel.
    assert!(number(&worst["latency_ns"]) <= numbers(max)[0] * 1000 + MILLISECOND, "{text}{worst}");

    let blamed =
        wakeups().filter_map(|one| Some((one, find(&one["parts"], "comm", "cpu-hog").ok()?)));
    let (wakeup, blame) = blamed
        .max_by_key(|(_, part)| number(&part["ns"]))
        .with_context(|| format!("cpu-hog is not blamed: {report}"))?;
    let parts = || items(&wakeup["parts"]);
    assert_eq!(parts().map(|part| number(&part["ns"])).sum::<u64>(), wakeup["latency_ns"]);
    assert!(find(&wakeup["parts"], "kind", "unknown").is_err(), "{wakeup}");
    assert_eq!(wakeup["timer"], true);
    assert_eq!(parts().find(|part| part["comm"].is_string()), Some(blame), "{wakeup}");
    // The timer may have been set just before, for 4 ms.
    assert!(number(&wakeup["latency_ns"]) >= 46 * MILLISECOND, "{wakeup}");

    let stretch = native.run(wakeup["command"].as_str().context("no command")?)?;
    let switch = format!("==> cyclictest:{}", wakeup["pid"]);
    assert!(stretch.contains(&switch) && stretch.contains("cpu-hog"), "{stretch}");
    Ok((wakeup.clone(), blame.clone()))
}

pub(super) fn blocked_by_the_host(native: &Native) -> Result<()> {
    let (wakeup, blame) = planted_wakeup(native, "blocked")?;
    assert_eq!(blame["kind"], "host_task", "{wakeup}");
    assert!(number(&blame["ns"]) >= 45 * MILLISECOND, "{wakeup}");
    Ok(())
}

pub(super) fn outranked_in_the_guest(native: &Native) -> Result<()> {
    let (wakeup, blame) = planted_wakeup(native, "outranked")?;
    assert_eq!(blame["kind"], "guest_task", "{wakeup}");
    Ok(())
}
