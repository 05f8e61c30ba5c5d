//! Fills in a request's time on the host, backwards from the thread that answered it.
//!
//! While that thread ran or waited for a CPU, so did the request. While it slept, the request was
//! with the disk or the thread that woke it, whose own past is walked in the same way.

use std::collections::VecDeque;

use super::Births;
use super::request::{Link, Stage, Step};
use super::storage::{HostIo, LateWorker, Storage};
use crate::analysis::engine::HostEvidence;
use crate::base::ids::{Pid, VmIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::HostModel;
use crate::model::tasks::Task;
use crate::model::threads::{ThreadSpan, ThreadState, Waker};

/// The time before this many steps of one request is unknown.
const MOST_STEPS: usize = 4096;
/// Room for the steps of most requests.
const USUAL_STEPS: usize = 16;

/// What a walk looks at.
#[derive(Clone, Copy)]
pub(super) struct Past<'a> {
    pub(super) model: &'a HostModel<'a>,
    pub(super) host: &'a HostEvidence,
    pub(super) storage: &'a Storage,
    pub(super) births: &'a Births,
    pub(super) lock_wakes: &'a VecDeque<(Pid, Ticks)>,
    /// The latest time at which the host was losing events.
    pub(super) blind_until: Ticks,
}

/// The steps of one request so far, the latest first.
pub(super) struct Walk<'a> {
    past: Past<'a>,
    vm: VmIndex,
    /// Where the steps begin.
    time: Ticks,
    steps: Vec<Step>,
    /// Whether no other request of its device was under way.
    is_alone: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(past: Past<'a>, vm: VmIndex, end: Ticks, is_alone: bool) -> Self {
        Self { past, vm, time: end, steps: Vec::with_capacity(USUAL_STEPS), is_alone }
    }

    pub(super) fn finish(mut self) -> Vec<Step> {
        self.steps.reverse();
        self.steps
    }

    /// Adds the step that goes back to `from`.
    #[inline]
    pub(super) fn step(&mut self, from: Ticks, stage: Stage, link: Link) {
        match self.steps.last_mut() {
            _ if from >= self.time => return,
            Some(next) if (next.stage, next.link) == (stage, link) => next.from = from,
            _ => self.steps.push(Step { from, to: self.time, stage, link }),
        }
        self.time = from;
    }

    /// The host's whole part, back to `from`. `last` is the thread that ended it, and `io` the
    /// request to a host disk that it took.
    pub(super) fn host_part(&mut self, from: Ticks, last: Task, io: Option<(&HostIo, Link)>) {
        let Some((io, link)) = io.filter(|_| self.past.blind_until < from) else {
            return self.server_part(from, last, Link::certain_if(self.is_alone));
        };
        // With a pool, any of its threads may be the one that this request waits for.
        let is_direct = self.is_alone || io.io.owner.thread == last;
        let own = link.max(Link::certain_if(is_direct));
        self.thread(io.done.max(from), last, own);
        self.host_io(from, io, link);
        self.thread(from, io.io.owner.thread, own);
    }

    /// The same where no request to a host disk is known.
    pub(super) fn server_part(&mut self, from: Ticks, server: Task, link: Link) {
        match self.past.blind_until >= from {
            true => self.step(from, Stage::Unknown, Link::Certain),
            false => self.thread(from, server, link),
        }
    }

    /// `link` holds for as long as the walk stays with this thread.
    fn thread(&mut self, from: Ticks, mut thread: Task, mut link: Link) {
        let Past { model, host, .. } = self.past;
        let aside = link.max(Link::certain_if(self.is_alone));
        for _ in 0..MOST_STEPS {
            if self.time <= from {
                return;
            }
            let Some(span) = host.threads.span_at(thread.pid, self.time.minus(Nanos(1))) else {
                break;
            };
            let start = span.from.max(from);
            match span.state {
                ThreadState::Running(_) => self.step(start, Stage::Work(thread), link),
                ThreadState::Waiting(cpu) => self.step(start, Stage::CpuWait(thread, cpu), link),
                ThreadState::Unknown => match self.past.births.get(&thread) {
                    Some(&(maker, born)) if born < self.time => {
                        self.step(born.max(from), Stage::Waking(thread), link);
                        (thread, link) = (maker, aside);
                    }
                    _ => self.step(start, Stage::Unknown, Link::Certain),
                },
                ThreadState::Blocked { waker, woken, .. } => {
                    let waker = waker.filter(|_| woken <= self.time);
                    self.step(woken.max(start), Stage::Waking(thread), link);
                    let is_colleague = |task: Task| {
                        model.vm_served_by(task) == Some(self.vm)
                            && model.vcpu_table.find(task.pid).is_none()
                    };
                    match waker {
                        _ if self.time <= start => {}
                        Some(Waker::Task(task)) if is_colleague(task) => {
                            (thread, link) = (task, aside);
                        }
                        _ => self.sleep(from, (thread, &span), waker, aside),
                    }
                }
            }
        }
        self.step(from, Stage::Unknown, Link::Certain);
    }

    /// Goes back through a sleep that no thread of the VMM has ended.
    fn sleep(
        &mut self,
        from: Ticks,
        (thread, span): (Task, &ThreadSpan),
        waker: Option<Waker>,
        link: Link,
    ) {
        let (Past { model, host, storage, .. }, start) = (self.past, span.from.max(from));
        let last_of = |vm, task: Task, to| {
            storage.ended_within(vm, start, to).find(|io| io.io.owner.thread == task)
        };
        if let Some(io) = last_of(Some(self.vm), thread, self.time) {
            self.step(io.done, Stage::Waking(thread), link);
            return self.host_io(from, io, link.max(Link::certain_if(io.io.queued >= from)));
        }
        let stack = host.stacks.of_sleep(thread.pid, span, model.now);
        let is_stuck = match (stack, span.state) {
            (Some(stack), _) => !host.is_event_loop(stack),
            (None, ThreadState::Blocked { woken, is_deep, .. }) => {
                is_deep || self.past.lock_wakes.contains(&(thread.pid, woken))
            }
            _ => false,
        };
        let asleep = Stage::Asleep { thread, stack, waker, is_stuck };
        // A flush waits for the kernel's thread that writes the file system's journal.
        if let Some(Waker::Task(helper)) = waker
            && !stack.is_some_and(|stack| host.is_event_loop(stack))
        {
            while let Some(io) = last_of(None, helper, self.time.minus(Nanos(1))) {
                self.step(io.done, asleep, link);
                self.host_io(start, io, link);
            }
        }
        self.step(start, asleep, link);
    }

    fn late_worker(&mut self, from: Ticks, late: &LateWorker, link: Link) {
        self.step(late.to.max(from), Stage::Work(late.thread), link);
        self.step(late.from.max(from), Stage::CpuWait(late.thread, late.cpu), link);
    }

    /// The steps of a request to a host disk, from its end back to `from` at most.
    fn host_io(&mut self, from: Ticks, done: &HostIo, link: Link) {
        let (io, disk) = (&done.io, done.io.transfer.disk);
        let link = link.max(Link::certain_if(!io.has_twin));
        let free = io.hold.map_or(io.queued, |hold| hold.until.unwrap_or(done.done));
        let (issued, issuer) = io.issued.unwrap_or((free, io.owner.thread.pid));
        // Until it sleeps, the time of a thread that goes on to issue its own request is its own.
        let has_slept = || {
            let mut spans = self.past.host.threads.spans(issuer, io.queued, issued);
            spans.any(|span| matches!(span.state, ThreadState::Blocked { .. }))
        };
        let is_direct = io.hold.is_none() && issuer == io.owner.thread.pid && !has_slept();
        let start = if is_direct { issued } else { free };
        let is_slow = self.past.storage.is_slow(done, start);
        let earliest = io.queued.max(from);
        let (on_disk, in_queue) =
            (Stage::HostDisk { disk, is_slow }, Stage::HostQueue { disk, is_slow });
        done.late_finisher.iter().for_each(|late| self.late_worker(issued.max(from), late, link));
        match &io.owner.late_issuer {
            // Of a stacked device, the part that was issued is one below it.
            Some(late) if io.issued.is_none() => {
                self.step(late.to.max(from), on_disk, link);
                self.late_worker(earliest, late, link);
                self.step(start.max(from), on_disk, link);
            }
            late => {
                self.step(issued.max(from), on_disk, link);
                late.iter().for_each(|late| self.late_worker(earliest, late, link));
                self.step(start.max(from), in_queue, link);
            }
        }
        if let Some(hold) = io.hold {
            let cgroup = hold.cgroup(done.done);
            self.step(io.queued.max(from), Stage::Limit { disk, cgroup }, link);
        }
    }
}

impl Past<'_> {
    /// When a thread that had work at `from` next went to sleep, or else `to`.
    pub(super) fn next_sleep(&self, thread: Task, from: Ticks, to: Ticks) -> Ticks {
        let mut spans = self.host.threads.spans(thread.pid, from, to);
        let is_new_sleep = |span: &ThreadSpan| {
            span.from > from && matches!(span.state, ThreadState::Blocked { .. })
        };
        spans.find(is_new_sleep).map_or(to, |sleep| sleep.from)
    }
}
