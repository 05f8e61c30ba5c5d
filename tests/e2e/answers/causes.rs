//! What must show for each planted cause, and the independent source that must agree.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;

use anyhow::{Context, Result};
use regex::Regex;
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

/// When `cpu-hog` had a CPU of the machine in `file`, as stock trace-cmd shows it.
fn hog_runs(native: &Native, name: &str, file: &str) -> Result<Vec<Range<u64>>> {
    let report = native.run(&format!("trace-cmd report -t -R -i {name}.dat -i {name}-vm1.dat"))?;
    let switch = Regex::new(&format!(
        r"(?m)^ *{file}: .* \[(\d+)\].* (\d+)\.(\d{{9}}): sched_switch: +prev_comm=(.*) prev_pid=(\d+)"
    ))?;
    // It has this name only from its `exec` on.
    let switches: Vec<_> = switch.captures_iter(&report).collect();
    let hogs: Vec<_> = switches.iter().filter(|it| &it[4] == "cpu-hog").map(|it| &it[5]).collect();
    let (mut runs, mut latest) = (Vec::new(), HashMap::new());
    for switch in &switches {
        let time: u64 = [&switch[2], &switch[3]].concat().parse()?;
        let since = latest.insert(&switch[1], time).unwrap_or(time);
        if hogs.contains(&&switch[5]) {
            runs.push(since..time);
        }
    }
    Ok(runs)
}

/// Every wake-up of cyclictest that `cpu-hog` ran through is put down to it, as a part of this
/// `kind`, and none gives it more time than it had. It ran on the machine in `file`.
fn planted_wakeups(native: &Native, name: &str, file: &str, kind: &str) -> Result<()> {
    let report = ask(native, &format!("latency {name}.dat --task cyclictest --worst 100"))?;
    let text = truth(native, name)?;
    let (_, max) = text.rsplit_once("Max:").with_context(|| format!("cyclictest said {text}"))?;
    let wakeups = || items(&report["worst"]).filter(|it| it["cpu"] == 1 && it["timer"] == true);
    let worst = wakeups().next().context("no timer woke it")?;
    // Its figure includes the way back from the kernel.
    assert!(number(&worst["latency_ns"]) <= numbers(max)[0] * 1000 + MILLISECOND, "{text}{worst}");

    let runs = hog_runs(native, name, file)?;
    let mut delayed = Vec::new();
    for wakeup in wakeups() {
        let (start, end) = (number(&wakeup["start_ns"]), number(&wakeup["end_ns"]));
        let had: u64 =
            runs.iter().map(|run| run.end.min(end).saturating_sub(run.start.max(start))).sum();
        let parts = || items(&wakeup["parts"]);
        assert_eq!(parts().map(|part| number(&part["ns"])).sum::<u64>(), wakeup["latency_ns"]);
        let blamed: u64 =
            parts().filter(|it| it["comm"] == "cpu-hog").map(|it| number(&it["ns"])).sum();
        assert!(blamed <= had + 1000, "cpu-hog had {had} ns of {wakeup}");
        // It spins for 50 ms, and the timer may have been set just before, for 4 ms.
        if had >= 45 * MILLISECOND {
            let first =
                parts().find(|part| part["comm"].is_string()).context("no task is named")?;
            assert_eq!([&first["comm"], &first["kind"]], ["cpu-hog", kind], "{wakeup}");
            // Interrupts and exits take the rest.
            assert!(blamed >= had / 2, "cpu-hog had {had} ns of {wakeup}");
            assert!(find(&wakeup["parts"], "kind", "unknown").is_err(), "{wakeup}");
            delayed.push(wakeup);
        }
    }
    let wakeup =
        delayed.first().with_context(|| format!("no wake-up lies in {runs:?}: {report}"))?;
    let stretch = native.run(wakeup["command"].as_str().context("no command")?)?;
    let switch = format!("==> cyclictest:{}", wakeup["pid"]);
    assert!(stretch.contains(&switch) && stretch.contains("cpu-hog"), "{stretch}");
    Ok(())
}

pub(super) fn blocked_by_the_host(native: &Native) -> Result<()> {
    planted_wakeups(native, "blocked", "blocked.dat", "host_task")
}

pub(super) fn outranked_in_the_guest(native: &Native) -> Result<()> {
    planted_wakeups(native, "outranked", "outranked-vm1.dat", "guest_task")
}
