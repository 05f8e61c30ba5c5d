//! What procfs says about who runs and who waits.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use procfs::FromRead;
use procfs::process::{Stat, StatFlags, Status};

use crate::base::ids::{Cpu, Pid};
use crate::base::text::printable;
use crate::kernel::cgroup::task;
use crate::kernel::system;

/// Several clock ticks.
const HOLD_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum RunState {
    /// On a CPU, or waiting for one.
    Runnable,
    /// In a wait that no signal ends.
    Blocked,
    Other,
}

/// A thread at one moment. If two readings are equal, it has hardly run in between.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct ThreadStat {
    pub(super) id: Pid,
    pub(super) name: String,
    pub(super) state: RunState,
    pub(super) cpu: Cpu,
    /// Its CPU time, in clock ticks.
    ticks: u64,
    is_real_time: bool,
    is_kernel: bool,
}

impl ThreadStat {
    pub(super) fn read(id: Pid) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{id}/task/{id}/stat")).ok()?;
        let state = match stat.state {
            'R' => RunState::Runnable,
            'D' => RunState::Blocked,
            _ => RunState::Other,
        };
        let real_time = [libc::SCHED_FIFO, libc::SCHED_RR, libc::SCHED_DEADLINE];
        Some(Self {
            id,
            name: printable(&stat.comm).into_owned(),
            state,
            cpu: Cpu(stat.processor?.try_into().ok()?),
            ticks: stat.utime + stat.stime,
            is_real_time: real_time.contains(&stat.policy?.try_into().ok()?),
            is_kernel: stat.flags & StatFlags::PF_KTHREAD.bits() != 0,
        })
    }

    /// Whether it is a real-time task that wants `cpu` now.
    pub(super) fn holds(&self, cpu: Cpu) -> bool {
        self.is_real_time && self.state == RunState::Runnable && self.cpu == cpu
    }

    /// How often it has gone to sleep.
    fn sleeps(&self) -> Option<u64> {
        Status::from_file(format!("/proc/{0}/task/{0}/status", self.id))
            .ok()?
            .voluntary_ctxt_switches
    }

    /// Whether it still wants the same CPU, and has not slept since its count was `sleeps`.
    pub(super) fn still_holds(&self, sleeps: u64) -> bool {
        Self::read(self.id).is_some_and(|now| now.holds(self.cpu)) && self.sleeps() == Some(sleeps)
    }
}

/// The threads of a process, even of one that is exiting.
pub(super) fn threads_of(process: Pid) -> Vec<ThreadStat> {
    let threads = procfs::process::Process::new(process.0).and_then(|process| process.tasks());
    threads
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|task| ThreadStat::read(Pid(task.tid)))
        .collect()
}

/// The kernel threads that want a CPU.
pub(super) fn runnable_kernel_threads() -> Vec<ThreadStat> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let tasks = processes.filter_map(|process| ThreadStat::read(Pid(process.pid)));
    tasks.filter(|task| task.is_kernel && task.state == RunState::Runnable).collect()
}

/// Whether a real-time task keeps any kernel thread waiting.
pub(super) fn any_real_time_holder() -> bool {
    let cpus: BTreeSet<_> = runnable_kernel_threads().iter().map(|task| task.cpu).collect();
    cpus.into_iter().any(|cpu| real_time_holder(cpu).is_some())
}

/// The real-time tasks that want `cpu` now.
pub(super) fn real_time_tasks(cpu: Cpu) -> Vec<ThreadStat> {
    let tasks = task::all().unwrap_or_default().into_iter().filter_map(ThreadStat::read);
    let me = system::this_thread();
    tasks.filter(|task| task.id != me && task.holds(cpu)).collect()
}

/// The real-time task that keeps running on `cpu`.
pub(super) fn real_time_holder(cpu: Cpu) -> Option<ThreadStat> {
    let wanting = real_time_tasks(cpu);
    // One that runs in short bursts is gone again, and one that is outranked gets no time.
    thread::sleep(HOLD_TIME);
    let runs = |task: &ThreadStat| {
        ThreadStat::read(task.id).is_some_and(|now| now.holds(cpu) && now.ticks > task.ticks)
    };
    wanting.into_iter().find(runs)
}

/// The real-time tasks that want a CPU all the time, each with its count of sleeps.
pub(super) fn sleepless_real_time_tasks() -> Vec<(ThreadStat, u64)> {
    let tasks = task::all().into_iter().flatten().filter_map(ThreadStat::read);
    let wanting = tasks.filter(|task| task.holds(task.cpu));
    let mut found: Vec<_> = wanting.filter_map(|task| task.sleeps().map(|n| (task, n))).collect();
    thread::sleep(HOLD_TIME);
    found.retain(|(task, sleeps)| task.still_holds(*sleeps));
    found
}
