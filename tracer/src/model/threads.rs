//! The recent past of one machine's threads: when each ran, waited or was blocked, and who woke it.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::HostModel;
use super::decode::{Decoded, Irq, Leaving};
use super::tasks::Task;
use crate::base::ids::{Cpu, Pid};
use crate::base::keep_latest;
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::KnownEvent;
use crate::timeline::Event;

/// How many changes of each thread and each CPU are kept. Older time is unknown.
const KEPT_CHANGES: usize = 4096;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum ThreadState {
    Unknown,
    Running(Cpu),
    Waiting(Cpu),
    /// `cpu` is the one that it left. `waker` is known once that has begun to wake it, at `woken`.
    Blocked {
        cpu: Option<Cpu>,
        waker: Option<Waker>,
        woken: Ticks,
        /// Whether no signal would wake it, as when it waits for a disk or a lock of the kernel.
        is_deep: bool,
    },
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Waker {
    Task(Task),
    /// If it was a timer's, `due` is when that should have fired.
    Interrupt {
        irq: Option<Irq>,
        cpu: Cpu,
        due: Option<Ticks>,
    },
}

/// A stretch in which a thread's state stays the same. One that has not ended goes on for ever.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct ThreadSpan {
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    pub(crate) state: ThreadState,
}

impl ThreadSpan {
    pub(crate) fn length(&self) -> Nanos {
        Nanos::between(self.from, self.to)
    }

    /// Its part between two times, which may be empty.
    pub(crate) fn clipped(&self, from: Ticks, to: Ticks) -> Self {
        Self { from: self.from.max(from), to: self.to.min(to), ..*self }
    }
}

/// Values over time, the oldest of which are dropped.
#[derive(Debug)]
struct Changes<T>(VecDeque<(Ticks, T)>);

impl<T> Default for Changes<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Copy> Changes<T> {
    #[inline]
    fn push(&mut self, now: Ticks, value: T) {
        keep_latest(&mut self.0, (now, value), KEPT_CHANGES);
    }

    /// Each value that holds at some time from `from` until `to`, after its start and its end.
    fn during(&self, from: Ticks, to: Ticks) -> impl Iterator<Item = (Ticks, Ticks, T)> {
        // Most questions are about the last moments.
        let newest = self.0.iter().rev().take(4).position(|change| change.0 <= from);
        let begun = match newest {
            Some(back) => self.0.len() - back,
            None => self.0.partition_point(|change| change.0 <= from),
        };
        let first = begun.saturating_sub(1);
        let with_end = |at: usize| {
            (self.0[at].0, self.0.get(at + 1).map_or(Ticks::MAX, |next| next.0), self.0[at].1)
        };
        (first..self.0.len()).map(with_end).take_while(move |&(start, ..)| start < to)
    }
}

#[derive(Debug, Default)]
struct ThreadPast {
    changes: Changes<ThreadState>,
    /// Who began to wake it before it had got off its CPU.
    early_waker: Option<Waker>,
}

impl ThreadPast {
    #[inline]
    fn state(&mut self) -> Option<&mut ThreadState> {
        self.changes.0.back_mut().map(|change| &mut change.1)
    }
}

/// One machine's threads and CPUs.
#[derive(Debug, Default)]
pub(crate) struct ThreadLog {
    /// `None` for a thread that is of no interest.
    threads: HashMap<Pid, Option<ThreadPast>>,
    cpus: Vec<Changes<Option<Task>>>,
    has_lost: bool,
    is_blind: bool,
}

impl ThreadLog {
    /// Takes in an event of its machine. Only the threads that `is_wanted` accepts are followed.
    /// `due` is for a wake-up by a timer.
    #[inline]
    pub(crate) fn take(
        &mut self,
        model: &HostModel<'_>,
        (event, decoded): (&Event<'_>, &Decoded<'_>),
        due: Option<Ticks>,
        is_wanted: impl Fn(Pid) -> bool,
    ) {
        let (machine, now, here) = (&model.machines[event.machine_id()], model.now, event.cpu());
        if machine.coverage.is_blind() != self.is_blind || event.lost().is_some() {
            self.lose_events(now, machine.coverage.is_blind());
        }
        if self.is_blind {
            return;
        }
        match *decoded {
            Decoded::Switch { prev, leaving, next } => {
                slot(&mut self.cpus, here.index()).push(now, machine.activity(here).task);
                if let Some(thread) = self.thread(prev.pid, ThreadState::Running(here), &is_wanted)
                {
                    // A switch to it is missing.
                    thread
                        .state()
                        .into_iter()
                        .filter(|state| **state != ThreadState::Running(here))
                        .for_each(|state| *state = ThreadState::Unknown);
                    let waker = thread.early_waker.take();
                    let state = match leaving {
                        Leaving::Preempted | Leaving::Yielded => ThreadState::Waiting(here),
                        Leaving::Dead => ThreadState::Unknown,
                        _ => {
                            let is_deep = leaving == Leaving::Asleep { interruptible: false };
                            let woken = if waker.is_some() { now } else { Ticks::MAX };
                            ThreadState::Blocked { cpu: Some(here), waker, woken, is_deep }
                        }
                    };
                    thread.changes.push(now, state);
                }
                if let Some(thread) = self.thread(next.pid, ThreadState::Unknown, &is_wanted) {
                    thread.early_waker = None;
                    thread.changes.push(now, ThreadState::Running(here));
                }
            }
            Decoded::Wake { pid, cpu, queued, is_new, .. } => {
                let asleep = ThreadState::Blocked {
                    cpu: None,
                    waker: None,
                    woken: Ticks::MAX,
                    is_deep: false,
                };
                let before = if is_new { ThreadState::Unknown } else { asleep };
                let Some(thread) = self.thread(pid, before, &is_wanted) else { return };
                let waker = if event.is_in_interrupt() {
                    Waker::Interrupt { irq: machine.activity(here).irq, cpu: here, due }
                } else {
                    Waker::Task(machine.tasks.current(event.pid()))
                };
                let is_last_event = queued || !machine.decoder.has_seen(KnownEvent::Wakeup);
                match thread.state() {
                    Some(ThreadState::Running(_)) => {
                        thread.early_waker = Some(waker).filter(|_| !queued)
                    }
                    Some(state) => {
                        if let ThreadState::Blocked { waker: known @ None, woken, .. } = state {
                            (*known, *woken) = (Some(waker), now);
                        }
                        if is_last_event && *state != ThreadState::Waiting(cpu) {
                            thread.changes.push(now, ThreadState::Waiting(cpu));
                        }
                    }
                    None => {}
                }
            }
            Decoded::Migrate { pid, to } => {
                if let Some(Some(thread)) = self.threads.get_mut(&pid)
                    && matches!(thread.state(), Some(ThreadState::Waiting(_)))
                {
                    thread.changes.push(now, ThreadState::Waiting(to));
                }
            }
            Decoded::Birth { pid, .. } => {
                let past = is_wanted(pid).then(ThreadPast::default);
                self.threads.insert(pid, past);
                self.thread(pid, ThreadState::Unknown, &is_wanted);
            }
            // A task that runs throughout is never switched.
            Decoded::IrqEntry { .. } if !self.threads.contains_key(&event.pid()) => {
                self.thread(event.pid(), ThreadState::Running(here), &is_wanted);
            }
            _ => {}
        }
    }

    /// If this is the first that is seen of it, it has been in the state `before` from the start.
    #[inline]
    fn thread(
        &mut self,
        pid: Pid,
        before: ThreadState,
        is_wanted: impl Fn(Pid) -> bool,
    ) -> Option<&mut ThreadPast> {
        let is_followed = || pid != Pid(0) && is_wanted(pid);
        let thread =
            self.threads.entry(pid).or_insert_with(|| is_followed().then(ThreadPast::default));
        let thread = thread.as_mut()?;
        if thread.changes.0.is_empty() {
            thread
                .changes
                .push(Ticks(0), if self.has_lost { ThreadState::Unknown } else { before });
        }
        Some(thread)
    }

    /// Follows a thread from now on, though it was of no interest so far.
    pub(crate) fn follow(&mut self, pid: Pid) {
        if let Some(unwanted @ None) = self.threads.get_mut(&pid) {
            unwanted.insert(ThreadPast::default()).changes.push(Ticks(0), ThreadState::Unknown);
        }
    }

    #[cold]
    fn lose_events(&mut self, now: Ticks, is_blind: bool) {
        (self.has_lost, self.is_blind) = (true, is_blind);
        self.cpus.iter_mut().for_each(|cpu| cpu.push(now, None));
        for thread in self.threads.values_mut().flatten() {
            if thread.state().is_some_and(|state| *state != ThreadState::Unknown) {
                thread.changes.push(now, ThreadState::Unknown);
            }
        }
    }

    pub(crate) fn followed(&self) -> impl Iterator<Item = Pid> {
        self.threads.iter().filter(|(_, past)| past.is_some()).map(|(&pid, _)| pid)
    }

    /// Whether a thread has provably been neither woken nor switched so far.
    pub(crate) fn is_silent(&self, pid: Pid) -> bool {
        !self.has_lost && !self.threads.contains_key(&pid)
    }

    /// A thread's whole spans that overlap a time, in order. They may begin after `from`.
    pub(crate) fn spans(
        &self,
        pid: Pid,
        from: Ticks,
        to: Ticks,
    ) -> impl Iterator<Item = ThreadSpan> {
        let thread = self.threads.get(&pid).and_then(Option::as_ref);
        let spans = thread.into_iter().flat_map(move |thread| thread.changes.during(from, to));
        spans.map(|(from, to, state)| ThreadSpan { from, to, state })
    }

    pub(crate) fn span_at(&self, pid: Pid, time: Ticks) -> Option<ThreadSpan> {
        self.spans(pid, time, time.plus(Nanos(1))).next()
    }

    /// What a CPU ran between two times, each with its start and its end.
    pub(crate) fn turns_on(
        &self,
        cpu: Cpu,
        from: Ticks,
        to: Ticks,
    ) -> impl Iterator<Item = (Task, Ticks, Ticks)> {
        let turns =
            self.cpus.get(cpu.index()).into_iter().flat_map(move |cpu| cpu.during(from, to));
        turns.filter_map(move |(start, end, task)| Some((task?, start.max(from), end.min(to))))
    }
}
