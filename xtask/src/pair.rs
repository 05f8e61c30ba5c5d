//! What stock trace-cmd reads in a host's file and its guest's, and the truth to hold that to.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use crate::lab::Lab;
use crate::native::Native;

/// A vCPU, as KVM's debugfs shows it.
#[derive(Clone, Copy, Debug)]
pub struct Truth {
    /// The host thread that runs it.
    pub thread: i64,
    /// The host's TSC minus the guest's.
    pub offset: i64,
}

/// The vCPUs of guest `n`, in the order of their ids.
pub fn truth(lab: &Lab, n: u8) -> Result<Vec<Truth>> {
    let listing = lab.run(&format!(
        "cd /sys/kernel/debug/kvm/$(cat /run/vm{n}.pid)-*
         for id in $(ls -d vcpu* | cut -c 5- | sort -n); do
           echo $(cat vcpu$id/pid vcpu$id/tsc-offset)
         done"
    ))?;
    let vcpu = |line: &str| match numbers(line)[..] {
        [thread, offset] => Some(Truth { thread, offset: -offset }),
        _ => None,
    };
    listing.lines().map(|line| vcpu(line).with_context(|| format!("debugfs says {line}"))).collect()
}

/// The numbers that a line starts with.
fn numbers(line: &str) -> Vec<i64> {
    let before_legend = line.split('[').next().unwrap_or_default();
    before_legend.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

/// The offsets in the `TIME_SHIFT` of `file`, for each guest CPU.
pub fn offsets(native: &Native, file: &str) -> Result<Vec<Vec<i64>>> {
    let dump = native.run(&format!("trace-cmd dump --options -i {file}"))?;
    let firsts = |legend: &'static str| {
        let lines = dump.lines().filter(move |line| line.contains(legend));
        lines.filter_map(|line| numbers(line).first().copied())
    };
    // The counts of all CPUs come before the samples of the first.
    let mut samples = firsts("[offset * scaling");
    let take = |count: i64| samples.by_ref().take(count as usize).collect();
    let cpus: Vec<Vec<i64>> = firsts("[samples count").map(take).collect();
    ensure!(!cpus.is_empty() && cpus.iter().all(|cpu| !cpu.is_empty()), "{file} is not synced");
    Ok(cpus)
}

/// The thread of each CPU of the guest `name`, from the `GUEST` option in `host`.
pub fn threads(native: &Native, host: &str, name: &str) -> Result<Vec<i64>> {
    let dump = native.run(&format!("trace-cmd dump --options -i {host}"))?;
    let is_named = |option: &&str| option.lines().any(|line| line.starts_with(&format!("{name} ")));
    let option = dump.split("[Option ").find(is_named);
    let lines = option.with_context(|| format!("{host} has no guest {name}: {dump}"))?.lines();
    let entries = lines.filter(|line| line.contains("[guest cpu"));
    Ok(entries.filter_map(|line| numbers(line).get(1).copied()).collect())
}

/// How the guest's events lie in the report that stock trace-cmd merges.
#[derive(Clone, Copy, Debug, Default)]
pub struct Windows {
    /// Those with a KVM event of their vCPU's thread on both sides.
    pub judged: usize,
    /// Those of them that come after a `kvm_exit`, and so before the next `kvm_entry`.
    pub outside: usize,
}

/// `threads` are those of the guest's CPUs. The files' names must hold no space.
pub fn windows(native: &Native, host: &str, guest: &str, threads: &[i64]) -> Result<Windows> {
    let report = native.run(&format!("trace-cmd report -t -i {host} -i {guest}"))?;
    // For each thread: whether it is in the guest, and the guest events since its last KVM event.
    let mut states: HashMap<i64, (bool, usize)> = HashMap::new();
    let mut windows = Windows::default();
    for line in report.lines() {
        let Some((file, rest)) = line.trim_start().split_once(": ") else { continue };
        let Some((task, rest)) = rest.split_once(" [") else { continue };
        let entered = rest.contains(": kvm_entry:");
        if file == guest {
            let cpu = rest.split(']').next().and_then(|cpu| cpu.parse::<usize>().ok());
            let thread = cpu.and_then(|cpu| threads.get(cpu));
            if let Some(state) = thread.and_then(|thread| states.get_mut(thread)) {
                state.1 += 1;
            }
        } else if entered || rest.contains(": kvm_exit:") {
            let thread = task.rsplit('-').next().unwrap_or_default().trim().parse()?;
            if let Some((inside, events)) = states.insert(thread, (entered, 0)) {
                windows.judged += events;
                windows.outside += if inside { 0 } else { events };
            }
        }
    }
    Ok(windows)
}

/// Put before a stock host's command, this leaves it only `ptp`: it finds no VM in debugfs.
pub const WITHOUT_KVM_SYNC: &str =
    "unshare -m sh -c 'mount -t tmpfs none /sys/kernel/debug/kvm && exec \"$@\"' sh";

/// One CPU's part of a round of sync, in ticks of the trace clock.
#[derive(Clone, Debug)]
pub struct Round {
    /// The guest's CPU.
    pub cpu: usize,
    /// As `--tsync` names it.
    pub method: String,
    /// The host's time minus the guest's.
    pub offset: i64,
    /// How far that is said to be off at most.
    pub bound: u64,
}

/// The rounds with the guest `name` that `tracer record --verbose` has `said`.
pub fn rounds(said: &str, name: &str) -> Vec<Round> {
    let round = |line: &str| {
        let (_, rest) = line.split_once(&format!("{name}: round "))?;
        let (cpu, rest) = rest.split_once("CPU ")?.1.split_once(": ")?;
        let method = rest.split([',', ' ']).next()?.to_owned();
        let (offset, rest) = rest.split_once(", offset ")?.1.split_once(" ± ")?;
        let bound = rest.split(' ').next()?.parse().ok()?;
        Some(Round { cpu: cpu.parse().ok()?, method, offset: offset.parse().ok()?, bound })
    };
    said.lines().filter_map(round).collect()
}
