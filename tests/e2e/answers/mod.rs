//! `check`, `steal`, `exits`, `latency` and `export`: planted causes must be found.
//!
//! The lab only records. All reading is done on this machine.

mod causes;
mod export;
mod holds;
mod stock;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::native::Native;

use crate::harness::Case;
use crate::support::{states, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("planted_causes", planted_causes).guests(2),
        Case::lab("throttling", throttling).all_kernels(),
        Case::lab("real_time_limit", real_time_limit).all_kernels().full(),
        Case::lab("pauses", pauses).all_kernels().full(),
        Case::lab("passing_tasks_and_vms", passing_tasks_and_vms).all_kernels().full(),
        Case::lab("readers_hide_only_themselves", readers_hide_only_themselves).all_kernels(),
        Case::lab("stock_pairs", stock_pairs).full(),
        Case::lab("late_wakeup", late_wakeup).all_kernels().full(),
    ]
}

/// Runs a script that has the functions of `plant.sh`.
fn plant(lab: &Lab, script: &str) -> Result<()> {
    lab.put("/tmp/plant.sh", include_str!("plant.sh"))?;
    lab.run(&format!(". /tmp/plant.sh; pin 1; {script}")).map(drop)
}

fn planted_causes(lab: &Lab) -> Result<()> {
    plant(lab, "pin 2; start_agent 1; start_agent 2; noisy; neighbour; blocked; outranked")?;
    read_planted(&lab.native)
}

fn read_planted(native: &Native) -> Result<()> {
    causes::host_task(native)?;
    causes::second_vm(native)?;
    causes::cpuid_loop(native, "neighbour.dat")?;
    stock::spoiled_pairs(native)?;
    stock::unpaired_guest(native)?;
    export::perfetto(native)?;
    export::picture(native)?;
    export::redaction(native)?;
    bad_input(native)
}

fn throttling(lab: &Lab) -> Result<()> {
    let before = states(lab, &[])?;
    plant(lab, "throttled; unlimited")?;
    assert_eq!(states(lab, &[])?, before);
    holds::own_limit(&lab.native)?;
    holds::strangers_limit(&lab.native)?;
    causes::host_interrupts(&lab.native, "unlimited.dat")
}

fn real_time_limit(lab: &Lab) -> Result<()> {
    plant(lab, "realtime")?;
    holds::real_time_limit(&lab.native)
}

fn pauses(lab: &Lab) -> Result<()> {
    plant(lab, "start_agent 1; paused; frozen")?;
    holds::pauses(&lab.native)
}

fn passing_tasks_and_vms(lab: &Lab) -> Result<()> {
    plant(lab, "short_lived; passing")?;
    causes::short_lived_tasks(&lab.native)?;
    causes::passing_vms(&lab.native)
}

/// The readers are kept busy, so that interrupts land on them and they follow each other.
fn readers_hide_only_themselves(lab: &Lab) -> Result<()> {
    let filters = "cat /sys/kernel/tracing/events/raw_syscalls/*/filter /sys/kernel/tracing/events/rcu/*/filter";
    let before = lab.run(filters)?;
    lab.run(
        "taskset -c 0 tracer record -e sched:sched_switch -e raw_syscalls -e rcu:rcu_utilization \
             -f 'common_pid > 0' -b 200 sh -c 'echo 30000 15000 | event-storm'",
    )?;
    assert_eq!(lab.run(filters)?, before);
    let report = stock_report(lab, &["trace.dat"])?;
    let by_readers = || report.lines().filter(|line| line.trim_start().starts_with("tracer-cpu"));
    assert!(
        by_readers().any(|line| line.contains("scheduler-tick")),
        "no interrupt landed on a reader"
    );
    assert_eq!(
        by_readers().find(|line| line.contains(" sys_e") || line.contains("context switch")),
        None
    );
    assert!(report.contains("sys_enter") && !report.contains("EVENTS DROPPED"));
    assert!(!report.lines().any(|line| line.contains("<idle>-0") && line.contains("rcu_util")));

    let mut running = BTreeMap::new();
    for line in lab.native.run("trace-cmd report -R -F sched_switch trace.dat")?.lines() {
        let field =
            |name| line.split_once(name).and_then(|(_, rest)| rest.split([' ', ']']).next());
        if let (Some(cpu), Some(prev), Some(next)) =
            (field(" ["), field("prev_pid="), field("next_pid="))
        {
            let last = running.insert(cpu.to_owned(), next.to_owned());
            assert!(last.is_none_or(|last| last == prev), "a switch is missing before {line}");
        }
    }
    assert!(!running.is_empty());
    Ok(())
}

fn stock_pairs(lab: &Lab) -> Result<()> {
    plant(lab, "start_agent 1 trace-cmd agent; stock kvm x86-tsc")?;
    plant(lab, "stock ptp mono")?;
    stock::pairs(&lab.native)
}

/// With no second guest, whose own load would compete with a cause of 50 ms.
fn late_wakeup(lab: &Lab) -> Result<()> {
    plant(lab, "start_agent 1; blocked; outranked")?;
    assert_eq!(ask(&lab.native, "check blocked.dat")?["good"], true);
    causes::blocked_by_the_host(&lab.native)?;
    causes::outranked_in_the_guest(&lab.native)
}

/// Each gets a message with the cause, and no file is harmed.
fn bad_input(native: &Native) -> Result<()> {
    native.run("sha256sum *.dat >sums; mkdir alone; cp blocked.dat alone/; echo text >text.dat")?;
    native.run("head -c -3000 noisy.dat >cut.dat")?;
    for (command, status, words) in [
        ("steal noisy.dat --vm web", 1, "there is vm1, vm2"),
        ("steal noisy.dat --from 2 --to 1", 1, "--to must be later"),
        ("exits noisy.dat --to 1", 1, "--to is before"),
        ("exits blocked-vm1.dat", 1, "give its host's"),
        ("latency noisy.dat", 1, "record -A"),
        ("latency blocked.dat outranked-vm1.dat", 1, "does not pair"),
        ("latency blocked.dat --task nobody", 1, "no guest task named nobody"),
        ("export blocked.dat -o blocked-vm1.dat", 1, "one of the files to read"),
        ("export blocked.dat -o /dev/full", 1, "No space left"),
        ("check blocked.dat --repair -o ./blocked.dat", 1, "one of the files to read"),
        ("check neighbour.dat --repair -o x.dat", 1, "one guest at a time"),
        ("check alone/blocked.dat", 1, "not beside the host's"),
        ("check text.dat", 2, "text.dat"),
        ("check cut.dat", 2, "cut.dat"),
        ("check blocked.dat absent.dat", 2, "No such file"),
    ] {
        let output = native.sh(&format!("tracer {command} 2>&1"))?;
        assert!(output.status == status && output.stdout.contains(words), "{command}: {output:?}");
    }
    native.run("sha256sum -c sums; test ! -e x.dat").map(drop)
}

/// The JSON of a subcommand that must succeed. Its text must fit a terminal.
pub(crate) fn ask(native: &Native, command: &str) -> Result<Value> {
    let text = native.run(&format!("tracer {command}"))?;
    let fits = |line: &str| line.chars().count() <= 100 || line.contains("tracer report");
    assert!(text.lines().all(fits), "too wide:\n{text}");
    Ok(serde_json::from_str(&native.run(&format!("tracer {command} --json"))?)?)
}

pub(crate) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The first item of a list whose `field` has this value.
pub(crate) fn find<'a>(list: &'a Value, field: &str, value: impl Into<Value>) -> Result<&'a Value> {
    let value = value.into();
    items(list)
        .find(|item| item[field] == value)
        .with_context(|| format!("no {field} {value} in {list}"))
}

#[track_caller]
pub(crate) fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}
