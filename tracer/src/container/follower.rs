//! Keeps an instance on a container's tasks, from a thread of its own.
//!
//! The cgroup's own listing is the truth. A [`CgroupWatch`] only says when to look at it again. It
//! starts before the first listing, so no task can cross unseen in between. A container that is
//! started again has a new cgroup, to which all this moves on.

use std::collections::BTreeSet;
use std::io::{PipeReader, PipeWriter};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{debug, info, warn};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Container;
use super::inner_pids::{InnerPids, MOST_TASKS};
use super::missed::MissedCounter;
use super::pid_list::{ListUpdate, PidList};
use super::restart::RestartSearch;
use crate::base::ids::Pid;
use crate::base::time::Timestamp;
use crate::format::private::container::{ContainerInfo, Missed};
use crate::kernel::cgroup::{CgroupWatch, task};
use crate::kernel::tracefs::{Control, Instance};

/// After a change the lists are checked again this soon, since the change may have raced with a
/// fork. The pause then doubles up to [`LONGEST_PAUSE`].
const SHORTEST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How often the pids of new members are collected.
const TICK: Duration = Duration::from_millis(100);
/// How often the cgroup of a stopped container is looked for.
const STOPPED_TICK: Duration = Duration::from_millis(20);
/// A pause is at least this many times as long as a check that found nothing, so that a huge
/// container costs a small share of a CPU.
const PAUSE_FACTOR: u32 = 50;

/// Limits an instance that traces nothing yet to the container's tasks and their descendants.
pub(crate) fn seed(container: &Container, instance: &Instance) -> Result<()> {
    PidList::for_events(instance, &container.cgroup)?;
    PidList::for_functions(instance, &container.cgroup).map(drop)
}

/// Follows a container until it is finished or dropped.
pub(crate) struct Follower {
    /// The description for the file, without the lists of tasks.
    identity: ContainerInfo,
    shared: SharedMembership,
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
        let watch = CgroupWatch::start(&container.cgroup, pid_level)?;
        let shared = SharedMembership::default();
        let mut work = FollowerThread {
            events: PidList::for_events(instance, &container.cgroup)?,
            functions: None,
            container: container.clone(),
            instance: instance.clone(),
            watch,
            pid_level,
            shared: shared.clone(),
            members: BTreeSet::new(),
            looked_up: BTreeSet::new(),
            missed_counter: MissedCounter::default(),
            has_news: false,
            clock: Timestamp(0),
            stopped: None,
        };
        if with_tracer {
            work.functions = PidList::for_functions(instance, &container.cgroup)?;
        }
        work.set_members(container.cgroup.threads()?);

        let (stop, stopper) = std::io::pipe()?;
        let thread = thread::Builder::new().name("container".into()).spawn(move || work.run(&stop));
        let identity = ContainerInfo {
            instance: instance.name().into(),
            id: container.id.clone(),
            name: container.name.clone(),
            cgroup: container.cgroup.path().into(),
            ..ContainerInfo::default()
        };
        let thread = thread.context("cannot start a thread to follow the container")?;
        Ok(Self { identity, shared, running: Some((stopper, thread)) })
    }

    /// What is known so far, in case of a crash. A long list of tasks may lack the newest.
    pub(crate) fn snapshot(&self) -> ContainerInfo {
        let Membership { inner_pids, missed } = &mut *self.shared.lock();
        ContainerInfo {
            tasks: inner_pids.checkpoint(),
            missed: missed.clone(),
            ..self.identity.clone()
        }
    }

    /// Stops following. The lists stay as they are.
    pub(crate) fn finish(mut self) -> ContainerInfo {
        self.stop();
        let Membership { inner_pids, missed } = &*self.shared.lock();
        ContainerInfo { tasks: inner_pids.tasks(), missed: missed.clone(), ..self.identity.clone() }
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

/// What the thread has found out for the file.
#[derive(Default)]
struct Membership {
    inner_pids: InnerPids,
    missed: Missed,
}

#[derive(Clone, Default)]
struct SharedMembership(Arc<Mutex<Membership>>);

impl SharedMembership {
    fn lock(&self) -> MutexGuard<'_, Membership> {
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

/// The state of the thread that keeps the lists.
struct FollowerThread {
    container: Container,
    instance: Instance,
    events: PidList,
    /// Only for a tracer: each write to it makes the kernel go through all its functions.
    functions: Option<PidList>,
    watch: CgroupWatch,
    pid_level: usize,
    shared: SharedMembership,
    /// As last listed, with the arrivals since.
    members: BTreeSet<Pid>,
    /// Those of them whose pids inside are known.
    looked_up: BTreeSet<Pid>,
    missed_counter: MissedCounter,
    /// Whether a task may have crossed since the last check began.
    has_news: bool,
    /// The instance's clock, from before the arrivals were last collected.
    clock: Timestamp,
    /// The search for its next cgroup, while the container has no task.
    stopped: Option<RestartSearch>,
}

impl FollowerThread {
    fn run(mut self, stop: &PipeReader) {
        // Without eBPF, only a listing finds the pids of new members.
        let longest = if self.watch.sees_pids_inside() { LONGEST_PAUSE } else { TICK };
        let (mut pause, mut checked) = (SHORTEST_PAUSE, Instant::now());
        let mut warned = false;
        loop {
            let tick = if self.stopped.is_some() { STOPPED_TICK } else { TICK };
            let limit = pause.saturating_sub(checked.elapsed()).min(tick);
            if !self.wait(stop, if self.has_news { Duration::ZERO } else { limit }) {
                break;
            }
            self.collect_news();
            if self.stopped.is_none() && !self.container.cgroup.exists() {
                self.set_members(BTreeSet::new());
            }
            if let Some(next) = self.stopped.as_mut().and_then(|s| s.successor(&self.container)) {
                self.move_on(next);
            }
            let news = std::mem::take(&mut self.has_news);
            if !news && checked.elapsed() < pause {
                continue;
            }
            let start = Instant::now();
            pause = match self.check() {
                Ok(changed) if changed || news => SHORTEST_PAUSE,
                Ok(_) => (pause * 2).min(longest).max(start.elapsed() * PAUSE_FACTOR),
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
        self.finish();
    }

    /// Lists the members for the last time, just after tracing has gone off.
    fn finish(&mut self) {
        self.collect_news();
        if let Ok(members) = self.container.cgroup.threads() {
            if let Ok(update) = self.events.compare(&members) {
                self.missed_counter.settle(&members, update, Some(&mut self.shared.lock().missed));
            }
            self.set_members(members);
        }
        if self.shared.lock().inner_pids.is_full() {
            warn!(
                "the file has the pids inside {} of its first {MOST_TASKS} tasks only",
                self.container
            );
        }
    }

    /// Follows the container in its new cgroup.
    fn move_on(&mut self, next: Container) {
        let (cgroup, pid_level) = (next.cgroup.clone(), self.pid_level);
        self.container = next;
        self.events.follow(&cgroup);
        self.functions.iter_mut().for_each(|list| list.follow(&cgroup));
        // A watch is slow to start, and the container does not wait for it.
        let started = thread::scope(|scope| {
            let starting = scope.spawn(|| CgroupWatch::start(&cgroup, pid_level));
            // An error comes again at the next check, which reports it.
            while !starting.is_finished() && self.check().is_ok() {
                thread::sleep(SHORTEST_PAUSE);
            }
            starting.join()
        });
        match started {
            Ok(Ok(watch)) => self.watch = watch,
            Ok(Err(error)) => {
                warn!("tasks that enter {} are found late: {error:#}", self.container)
            }
            // The panic has been printed.
            Err(_) => {}
        }
        self.has_news = true;
    }

    /// Waits for news, for `limit` at most. Returns false when it is time to end.
    fn wait(&self, stop: &PipeReader, limit: Duration) -> bool {
        let mut sources =
            [PollFd::new(stop, PollFlags::IN), PollFd::new(&self.watch, PollFlags::IN)];
        // An interruption only makes the wait shorter.
        let _ = poll(&mut sources, Timespec::try_from(limit).ok().as_ref());
        sources[0].revents().is_empty()
    }

    /// Corrects the lists. Returns whether one was wrong.
    fn check(&mut self) -> Result<bool> {
        let members = self.container.cgroup.threads()?;
        // `tracer set` can add a tracer to a recording.
        if self.functions.is_none() && self.instance.read(&Control::TRACER)?.trim() != "nop" {
            self.functions = PidList::for_functions(&self.instance, &self.container.cgroup)?;
        }
        let is_recording = self.instance.is_on()?;
        let update = match &mut self.functions {
            // Each write waits for every CPU, so they had better wait together.
            Some(functions) => thread::scope(|scope| {
                let other = scope.spawn(|| functions.update(&members));
                let update = self.events.update(&members)?;
                anyhow::Ok(update.and(other.join().unwrap_or(Ok(ListUpdate::default()))?))
            })?,
            None => self.events.update(&members)?,
        };
        let changed = update.wrote;
        if changed {
            debug!("{} now has {} tasks", self.container, members.len());
        }
        self.missed_counter.settle(
            &members,
            update,
            is_recording.then_some(&mut self.shared.lock().missed),
        );
        let arrivals = self.collect_news();
        self.set_members(members);
        self.members.extend(arrivals);
        Ok(changed)
    }

    /// Returns the new members.
    fn collect_news(&mut self) -> Vec<Pid> {
        let now = self.instance.now();
        let news = self.watch.news(&self.members);
        let (mut new, mut membership) = (Vec::new(), self.shared.lock());
        for (pid, inside) in news.arrivals {
            if self.members.insert(pid) {
                new.push(pid);
            }
            if let Some(inside) = inside {
                membership.inner_pids.note(pid, inside, self.clock);
                self.looked_up.insert(pid);
            }
        }
        self.missed_counter.note(new.iter().copied(), &news.crossings);
        self.has_news |= news.is_incomplete || !news.crossings.is_empty();
        if news.any_moved
            && let Some(search) = &mut self.stopped
        {
            search.note_move();
        }
        self.clock = now.unwrap_or(self.clock);
        new
    }

    /// Takes a new listing, and looks up the pids of those in it that are new.
    fn set_members(&mut self, members: BTreeSet<Pid>) {
        if members.is_empty() && self.stopped.is_none() {
            info!("the container {} has stopped", self.container);
            self.stopped = Some(RestartSearch::new());
        } else if !members.is_empty() && self.stopped.take().is_some() {
            info!("the container {} has started again", self.container);
        }
        for &pid in members.difference(&self.looked_up) {
            if let Some(&inside) = task::pids(pid).unwrap_or_default().get(self.pid_level) {
                self.shared.lock().inner_pids.note(pid, inside, self.clock);
            }
        }
        self.looked_up.clone_from(&members);
        self.members = members;
    }
}
