//! What procfs says of tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result};
use procfs::FromRead;
use procfs::process::{Stat, StatFlags};

use super::subdirectories;
use crate::base::ids::Pid;

/// A task's stage of life. One that is exiting has left its cgroup's lists but still has events.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Liveness {
    Alive,
    Exiting,
    Gone,
}

pub(crate) fn state(pid: Pid) -> Liveness {
    match stat(pid) {
        Some(stat) if stat.flags & StatFlags::PF_EXITING.bits() == 0 => Liveness::Alive,
        Some(_) => Liveness::Exiting,
        None => Liveness::Gone,
    }
}

/// False for a task that is still being forked, or waits for its first turn on a CPU. True where
/// the kernel keeps no such count.
pub(crate) fn has_run(pid: Pid) -> bool {
    let is_zero = |path: &str| fs::read(path).is_ok_and(|text| text.ends_with(b" 0\n"));
    !is_zero(&format!("/proc/{pid}/task/{pid}/schedstat")) || is_zero("/proc/thread-self/schedstat")
}

/// When the task was born, in clock ticks since the boot.
pub(crate) fn birth(pid: Pid) -> Option<u64> {
    Some(stat(pid)?.starttime)
}

/// This is the thread's own file. `/proc/PID/stat` would add up all the threads of its process.
fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/task/{pid}/stat")).ok()
}

/// The task's pid in each namespace that it is in, from the machine's inwards.
pub(crate) fn pids(pid: Pid) -> Option<Vec<Pid>> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let Some(line) = status.lines().find_map(|line| line.strip_prefix("NSpid:")) else {
        return Some(vec![pid]);
    };
    line.split_whitespace().map(|number| number.parse().ok().map(Pid)).collect()
}

/// The name of a task.
pub(crate) fn name(pid: Pid) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/task/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into_owned())
}

/// Every thread of the machine.
pub(crate) fn all() -> Result<BTreeSet<Pid>> {
    Ok(processes()?.into_values().flatten().collect())
}

/// Every process of the machine, with its threads.
pub(crate) fn processes() -> Result<BTreeMap<Pid, Vec<Pid>>> {
    let mut processes = BTreeMap::new();
    for entry in fs::read_dir("/proc").context("cannot list /proc")?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            let tasks = entry.path().join("task");
            let threads = subdirectories(&tasks).filter_map(|name| name.parse().ok()).map(Pid);
            processes.insert(Pid(pid), threads.collect());
        }
    }
    Ok(processes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_alive_then_exiting_then_gone() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let pid = Pid(child.id() as i32);
        assert_eq!((state(pid), pids(pid).unwrap()[0]), (Liveness::Alive, pid));
        assert!(all().unwrap().contains(&pid));
        child.kill().unwrap();
        while state(pid) == Liveness::Alive {
            std::thread::yield_now();
        }
        assert_eq!(state(pid), Liveness::Exiting);
        child.wait().unwrap();
        assert_eq!(state(pid), Liveness::Gone);
    }
}
