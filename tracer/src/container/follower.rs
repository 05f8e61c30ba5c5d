//! Keeps an instance on a container's tasks, from a thread of its own.
//!
//! The cgroup's own listing is the truth. A [`Watch`] only says when to look at it again. It
//! starts before the first listing, so no task can cross unseen in between.

use std::collections::BTreeSet;
use std::io::{PipeReader, PipeWriter};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{debug, info, warn};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Container;
use super::pid_list::PidList;
use super::roster::{MOST_TASKS, Roster};
use crate::format::ids::{Pid, Ticks};
use crate::format::private::container::ContainerInfo;
use crate::kernel::cgroup::{Watch, task};
use crate::kernel::tracefs::Instance;

/// After a change the lists are checked again this soon, since the change may have raced with a
/// fork. The pause then doubles up to [`LONGEST_PAUSE`].
const SHORTEST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How often the pids of new members are collected.
const TICK: Duration = Duration::from_millis(100);
/// A pause is at least this many times as long as a check that found nothing, so that a huge
/// container costs a small share of a CPU.
const THRIFT: u32 = 50;

/// Limits an instance that traces nothing yet to the container's tasks and their descendants.
pub(crate) fn seed(container: &Container, instance: &Instance) -> Result<()> {
    PidList::for_events(instance, &container.cgroup)?;
    PidList::for_functions(instance, &container.cgroup).map(drop)
}

/// Follows a container until it is finished or dropped.
pub(crate) struct Follower {
    /// All but the tasks.
    identity: ContainerInfo,
    roster: Shared,
    /// Closing the pipe ends the thread.
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Follower {
    /// Limits an instance that traces nothing yet to the container's tasks, and keeps it so.
    /// `with_tracer` says that the instance is to have a tracer, such as that of functions.
    pub(crate) fn start(
        container: &Container,
        instance: &Instance,
        with_tracer: bool,
    ) -> Result<Self> {
        let pid_level = pid_level(&container.cgroup.threads()?);
        let watch = Watch::start(&container.cgroup, pid_level)?;
        let roster = Shared::default();
        let mut work = Work {
            events: PidList::for_events(instance, &container.cgroup)?,
            functions: None,
            container: container.clone(),
            instance: instance.clone(),
            watch,
            pid_level,
            roster: roster.clone(),
            members: BTreeSet::new(),
            clock: Ticks(0),
            stopped: false,
        };
        if with_tracer {
            work.functions = PidList::for_functions(instance, &container.cgroup)?;
        }
        work.enrol(container.cgroup.threads()?);

        let (stop, stopper) = std::io::pipe()?;
        let thread = thread::Builder::new().name("container".into()).spawn(move || work.run(&stop));
        let identity = ContainerInfo {
            instance: instance.name().into(),
            id: container.id.clone(),
            name: container.name.clone(),
            cgroup: container.cgroup.path().into(),
            tasks: Vec::new(),
        };
        let thread = thread.context("cannot start a thread to follow the container")?;
        Ok(Self { identity, roster, running: Some((stopper, thread)) })
    }

    /// What is known so far, in case of a crash. A long list of tasks may lack the newest.
    pub(crate) fn snapshot(&self) -> ContainerInfo {
        ContainerInfo { tasks: self.roster.lock().checkpoint(), ..self.identity.clone() }
    }

    /// Stops following. The lists stay as they are.
    pub(crate) fn finish(mut self) -> ContainerInfo {
        self.stop();
        ContainerInfo { tasks: self.roster.lock().tasks(), ..self.identity.clone() }
    }

    fn stop(&mut self) {
        if let Some((stopper, thread)) = self.running.take() {
            drop(stopper);
            // A panic has been printed already, and the recording is still worth having.
            let _ = thread.join();
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.stop();
    }
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Roster>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Roster> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The depth of the container's pid namespace: that of its oldest task. Others may have come from
/// the host, or have made namespaces of their own.
fn pid_level(members: &BTreeSet<Pid>) -> usize {
    // Unless the pids have wrapped around, the oldest is among the lowest.
    let oldest = members.iter().take(64).filter_map(|&pid| Some((task::birth(pid)?, pid))).min();
    oldest.and_then(|(_, pid)| task::pids(pid)).map_or(0, |pids| pids.len().saturating_sub(1))
}

/// The thread's side.
struct Work {
    container: Container,
    instance: Instance,
    events: PidList,
    /// Only for a tracer: each write to it makes the kernel go through all its functions.
    functions: Option<PidList>,
    watch: Watch,
    pid_level: usize,
    roster: Shared,
    /// As last listed, with the arrivals since.
    members: BTreeSet<Pid>,
    /// The instance's clock, from before the arrivals were last collected.
    clock: Ticks,
    stopped: bool,
}

impl Work {
    fn run(mut self, stop: &PipeReader) {
        // Without eBPF, only a listing finds the pids of new members.
        let longest = if self.watch.sees_arrivals() { LONGEST_PAUSE } else { TICK };
        let (mut pause, mut checked) = (SHORTEST_PAUSE, Instant::now());
        let mut warned = false;
        while self.wait(stop, pause.saturating_sub(checked.elapsed()).min(TICK)) {
            self.collect_arrivals();
            let news = self.watch.has_news(|pid| self.members.contains(&pid));
            if !news && checked.elapsed() < pause {
                continue;
            }
            let start = Instant::now();
            pause = match self.check() {
                Ok(changed) if changed || news => SHORTEST_PAUSE,
                Ok(_) => (pause * 2).min(longest).max(start.elapsed() * THRIFT),
                Err(error) => {
                    if !std::mem::replace(&mut warned, true) {
                        warn!(
                            "the list of {}'s tasks may be out of date: {error:#}",
                            self.container
                        );
                    }
                    LONGEST_PAUSE
                }
            };
            checked = Instant::now();
        }
        self.collect_arrivals();
        if let Ok(members) = self.container.cgroup.threads() {
            self.enrol(members);
        }
        if self.roster.lock().is_full() {
            warn!(
                "the file has the pids inside {} of its first {MOST_TASKS} tasks only",
                self.container
            );
        }
    }

    /// Waits for news, for `limit` at most. Returns false when it is time to end.
    fn wait(&self, stop: &PipeReader, limit: Duration) -> bool {
        let mut sources =
            [PollFd::new(stop, PollFlags::IN), PollFd::new(&self.watch, PollFlags::IN)];
        // An interruption only makes the wait shorter.
        let _ = poll(&mut sources, Timespec::try_from(limit).ok().as_ref());
        sources[0].revents().is_empty()
    }

    /// Mends the lists. Returns whether one was wrong.
    fn check(&mut self) -> Result<bool> {
        let members = self.container.cgroup.threads()?;
        // `tracer set` can add a tracer to a recording.
        if self.functions.is_none() && self.instance.read("current_tracer")?.trim() != "nop" {
            self.functions = PidList::for_functions(&self.instance, &self.container.cgroup)?;
        }
        let changed = match &mut self.functions {
            // Each write waits for every CPU, so they had better wait together.
            Some(functions) => thread::scope(|scope| {
                let other = scope.spawn(|| functions.update(&members));
                let changed = self.events.update(&members)?;
                anyhow::Ok(changed | other.join().unwrap_or(Ok(false))?)
            })?,
            None => self.events.update(&members)?,
        };
        if changed {
            debug!("{} now has {} tasks", self.container, members.len());
        }
        self.collect_arrivals();
        self.enrol(members);
        Ok(changed)
    }

    fn collect_arrivals(&mut self) {
        let now = self.read_clock();
        let mut roster = self.roster.lock();
        for (pid, inside) in self.watch.arrivals() {
            self.members.insert(pid);
            if let Some(inside) = inside {
                roster.note(pid, inside, self.clock);
            }
        }
        self.clock = now.unwrap_or(self.clock);
    }

    /// Takes a new listing, and looks up the pids of those in it that are new.
    fn enrol(&mut self, members: BTreeSet<Pid>) {
        if members.is_empty() && !std::mem::replace(&mut self.stopped, true) {
            info!("the container {} has stopped", self.container);
        }
        for &pid in members.difference(&self.members) {
            if let Some(&inside) = task::pids(pid).unwrap_or_default().get(self.pid_level) {
                self.roster.lock().note(pid, inside, self.clock);
            }
        }
        self.members = members;
    }

    /// Clocks that count nanoseconds are shown as seconds with six decimals, others as they are.
    fn read_clock(&self) -> Option<Ticks> {
        let stats = self.instance.read("per_cpu/cpu0/stats").ok()?;
        let now = stats.lines().find_map(|line| line.strip_prefix("now ts:"))?.trim();
        let scale = if now.contains('.') { 1000 } else { 1 };
        now.replace('.', "").parse::<u64>().ok()?.checked_mul(scale).map(Ticks)
    }
}
