//! Decides which of a request's steps on the host held it up, and who is to blame.

use std::collections::VecDeque;

use super::Requests;
use super::request::{Family, Request, Source, Stage, Step};
use crate::analysis::engine::{Blame, Cause, Culprit, Detail, HostEvidence};
use crate::base::ids::{CgroupId, Cpu};
use crate::base::keep_latest;
use crate::base::time::{Nanos, Ticks};
use crate::model::HostModel;
use crate::model::tasks::Task;
use crate::model::threads::Waker;

/// A thread that waits less for a CPU is just being woken.
pub(super) const LONG_WAIT: Nanos = Nanos::millis(1);
/// The threads of a VMM take turns, and a CPU takes a moment to wake, but not this long. Nor does a
/// healthy back end work, or wait for anything, this long without a result.
pub(super) const LONG_PAUSE: Nanos = Nanos::millis(10);
/// How many of the latest spells of throttling are kept.
const KEPT_THROTTLES: usize = 4096;

/// A time in which a request was held up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    /// A back end's cause is that for a disk, whatever it serves.
    blame: Blame,
}

impl Delay {
    pub(crate) fn blame(&self, family: Family) -> Blame {
        match (self.blame.cause, family) {
            (Cause::DiskBackend, Family::Net) => Blame { cause: Cause::NetBackend, ..self.blame },
            _ => self.blame,
        }
    }

    pub(crate) fn length(&self) -> Nanos {
        Nanos::between(self.from, self.to)
    }
}

/// When cgroups were over their CPU limits.
#[derive(Debug, Default)]
pub(super) struct Throttles(VecDeque<((CgroupId, Cpu), Ticks, Ticks)>);

impl Throttles {
    pub(super) fn change(&mut self, on: bool, place: (CgroupId, Cpu), now: Ticks) {
        let open = self.0.iter_mut().rfind(|spell| spell.0 == place);
        if let Some(spell) = open.filter(|spell| spell.2 == Ticks::MAX) {
            spell.2 = now;
        }
        if on {
            keep_latest(&mut self.0, (place, now, Ticks::MAX), KEPT_THROTTLES);
        }
    }
}

impl Requests {
    /// Gives `out` the delays within one step of a request that has just ended, in order.
    pub(crate) fn delays(
        &self,
        (model, host): (&HostModel<'_>, &HostEvidence),
        (request, step): (&Request, &Step),
        out: &mut impl FnMut(Delay),
    ) {
        let is_long = step.length() >= LONG_PAUSE;
        let is_server = |thread| self.vms[request.vm].doorbells.idle_since.contains_key(&thread);
        let backend = |thread| Blame::new(Cause::DiskBackend, Culprit::HostTask(thread));
        let blame = match step.stage {
            Stage::CpuWait(thread, cpu) if step.length() >= LONG_WAIT => {
                return self.wait_for_cpu((model, host), (request, step), (thread, cpu), out);
            }
            Stage::HostDisk { disk, is_slow: true } | Stage::HostQueue { disk, is_slow: true } => {
                Blame::new(Cause::DiskDevice, Culprit::HostDisk(disk))
            }
            Stage::Limit { disk, cgroup } => {
                Blame::new(Cause::DiskLimit, Culprit::IoLimit { disk, cgroup })
            }
            Stage::Work(thread) if self.is_busy_elsewhere(request, step, thread) => backend(thread),
            Stage::Asleep { thread, stack, waker, is_stuck } if is_long => {
                let slept = stack.map(Detail::Slept);
                match stack {
                    Some(stack) if host.waits_for_storage(stack) => {
                        Blame::new(Cause::DiskDevice, Culprit::None).with(slept)
                    }
                    Some(_) if is_stuck && is_server(thread) => backend(thread).with(slept),
                    _ if is_stuck => Blame::new(Cause::Unknown, Culprit::Outside).with(slept),
                    _ => Blame::new(Cause::Unknown, outside(model, source_of(waker))).with(slept),
                }
            }
            Stage::Outside(source) if is_long => Blame::new(Cause::Unknown, outside(model, source)),
            _ => return,
        };
        out(Delay { from: step.from, to: step.to, blame });
    }

    /// Whether a step is part of a long stretch of work in which its thread got nothing done for
    /// any device. One that serves many requests in turn is simply in use.
    fn is_busy_elsewhere(&self, request: &Request, step: &Step, thread: Task) -> bool {
        if request.length() < LONG_PAUSE {
            return false;
        }
        let middle = Ticks(step.from.0.midpoint(step.to.0));
        let own = self.vms[request.vm].outputs.iter().filter(|output| output.1 == thread);
        let (mut from, mut to) = (request.start(), request.end());
        for &(time, _) in own.rev() {
            if time <= middle {
                from = from.max(time);
                break;
            }
            to = to.min(time);
        }
        let work = request.steps.iter().filter(|other| other.stage == step.stage);
        let time = work.map(|other| Nanos::between(other.from.max(from), other.to.min(to)));
        time.sum::<Nanos>() >= LONG_PAUSE
    }

    fn wait_for_cpu(
        &self,
        (model, host): (&HostModel<'_>, &HostEvidence),
        (request, step): (&Request, &Step),
        (thread, cpu): (Task, Cpu),
        out: &mut impl FnMut(Delay),
    ) {
        let mut emit = |from: Ticks, to: Ticks, culprit| {
            let blame = Blame::new(Cause::DiskBackend, culprit).with(Some(Detail::Backend(thread)));
            if from < to {
                out(Delay { from, to, blame });
            }
        };
        let spells = self
            .throttles
            .0
            .iter()
            .filter(|((_, on), from, to)| *on == cpu && *from < step.to && step.from < *to);
        let limits = spells.filter_map(|&((cgroup, _), from, to)| {
            Some((from, to.min(step.to), Some(model.limit_over(thread.pid, cgroup)?)))
        });
        let mut done = step.from;
        for (from, to, limit) in limits.chain([(step.to, step.to, None)]) {
            for (other, start, end) in host.threads.turns_on(cpu, done, from.max(done)) {
                let is_own = other == Task::IDLE || model.vm_served_by(other) == Some(request.vm);
                match other {
                    _ if is_own && step.length() < LONG_PAUSE => {}
                    Task::IDLE if Nanos::between(start, end) < LONG_PAUSE => {}
                    Task::IDLE => emit(start, end, Culprit::None),
                    _ => emit(start, end, Culprit::HostTask(other)),
                }
            }
            limit.iter().for_each(|&limit| emit(from.max(done), to, Culprit::Limit(limit)));
            done = done.max(to);
        }
    }
}

pub(crate) fn source_of(waker: Option<Waker>) -> Option<Source> {
    match waker? {
        Waker::Task(task) => Some(Source::Thread(task)),
        Waker::Interrupt { irq, .. } => irq.map(Source::Irq),
    }
}

/// A vCPU that wakes a server has only brought it more work.
pub(crate) fn outside(model: &HostModel<'_>, source: Option<Source>) -> Culprit {
    match source {
        Some(Source::Thread(task)) if model.vcpu_table.find(task.pid).is_none() => {
            Culprit::OutsideTask(task)
        }
        Some(Source::Irq(irq)) => Culprit::OutsideIrq(irq),
        _ => Culprit::Outside,
    }
}
