//! Keeps tracer from waiting for ever on a CPU that a real-time task never leaves.
//!
//! Much of what we ask of the kernel is done by a kernel thread on each CPU in turn: resizing a
//! ring, starting or ending the function tracer or a kprobe, and the grace periods behind most
//! writes to tracefs. The caller waits for all of them, cannot be killed, and holds ftrace's locks.
//! Where the kernel keeps no time back for ordinary tasks (`sched_rt_runtime_us=-1` before Linux
//! 6.12), those threads do not run on such a CPU.
//!
//! A watchdog notices that one of our threads is stuck, and lets the starved kernel threads run for
//! a moment. It is a process of its own, because a signal would end a thread and leave the stuck one
//! behind. Where it may not boost threads, [`ensure_none`] refuses before anything is changed.

mod guard;
mod pinner;
mod tasks;
mod watchdog;

use std::collections::BTreeMap;
use std::fs;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::thread::CapabilitySet;

pub(crate) use guard::{expect_idleness, guard};
pub(crate) use pinner::CpuPinner;
pub(crate) use watchdog::watch_parent;

use super::sched::{self, CpuSet};
use super::system;
use crate::base::ids::Cpu;
use tasks::ThreadStat;

/// A kernel that keeps time back for ordinary tasks lets them run once a second.
const STARVED_AFTER: Duration = Duration::from_millis(1200);

/// Fails if a CPU is starved and the watchdog could do nothing about it.
pub(crate) fn ensure_none() -> Result<()> {
    guard();
    let Some(obstacle) = obstacle_to_boosting() else { return Ok(()) };
    let Some(&cpu) = starved_cpus().first() else { return Ok(()) };
    // A vCPU that its host keeps waiting shows no task's progress.
    let holder = tasks::real_time_holder(cpu).or_else(|| tasks::real_time_tasks(cpu).pop());
    let holder = match holder {
        Some(ThreadStat { name, id, .. }) => format!("the real-time task {name} (pid {id})"),
        None if system::has_global_pids() => return Ok(()),
        None => "a real-time task".into(),
    };
    bail!(
        "{holder} never leaves CPU {cpu}, so the kernel would wait for that CPU for ever. To get \
         round that, {obstacle}, or run `sysctl kernel.sched_rt_runtime_us=950000`"
    )
}

/// Also fails if a CPU could be starved later. This is for callers that have a good fallback.
pub(crate) fn ensure_never() -> Result<()> {
    if is_real_time_unlimited()
        && let Some(obstacle) = obstacle_to_boosting()
    {
        bail!("a real-time task could keep the kernel from removing a probe: {obstacle}");
    }
    ensure_none()
}

/// Whether real-time tasks may take all of a CPU's time, as far as the sysctls say.
fn is_real_time_unlimited() -> bool {
    let read = |name: &str| -> Option<i64> {
        fs::read_to_string(format!("/proc/sys/kernel/sched_rt_{name}_us")).ok()?.trim().parse().ok()
    };
    read("runtime")
        .zip(read("period"))
        .is_some_and(|(runtime, period)| runtime < 0 || runtime >= period)
}

/// What the user would have to do so that we can boost kernel threads, if anything.
fn obstacle_to_boosting() -> Option<&'static str> {
    if !system::has_global_pids() {
        return Some("run tracer in the host's pid namespace");
    }
    let is_capable = system::is_capable(CapabilitySet::SYS_NICE);
    // seccomp and cgroups can forbid it too, so a thread tries it on itself.
    let attempt = thread::Builder::new().spawn(|| sched::make_real_time().is_ok());
    let is_allowed = is_capable && attempt.is_ok_and(|thread| thread.join().unwrap_or(false));
    (!is_allowed).then_some("give tracer CAP_SYS_NICE and the right to real-time scheduling")
}

/// The online CPUs on which an ordinary thread does not get to run.
fn starved_cpus() -> Vec<Cpu> {
    let Ok(ours) = CpuSet::of(system::this_thread()) else { return Vec::new() };
    let (ran, runs) = mpsc::channel();
    let mut waiting = BTreeMap::new();
    for cpu in sched::online_cpus().unwrap_or_default() {
        let (tell_id, id) = mpsc::channel();
        let ran = ran.clone();
        let probe = move || {
            let _ = tell_id.send(system::this_thread());
            // A CPU that our cpuset leaves out cannot be tried.
            let _ = sched::pin(cpu);
            let _ = ran.send(cpu);
        };
        if thread::Builder::new().name("tracer-probe".into()).spawn(probe).is_ok() {
            waiting.extend(id.recv_timeout(STARVED_AFTER).map(|id| (cpu, id)));
        }
    }
    let deadline = Instant::now() + STARVED_AFTER;
    while !waiting.is_empty()
        && let Ok(cpu) = runs.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        waiting.remove(&cpu);
    }
    // A thread that cannot run cannot end either, and would keep the process from ending.
    let free = waiting.keys().fold(ours, |set, &cpu| set.without(cpu));
    for &thread in waiting.values() {
        let _ = free.apply_to(thread);
    }
    waiting.into_keys().collect()
}
