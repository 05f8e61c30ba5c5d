//! Turns the delays of a VM's requests into time that it lost.
//!
//! The vCPU that made a request waits for it, whether it halts or goes on with another task. A
//! moment counts once, however many requests wait, and not if that vCPU is stalled anyway.

use std::collections::VecDeque;

use super::losses::Losses;
use crate::analysis::engine::{Blame, Cause, Engine, Piece, Spent};
use crate::analysis::requests::{Delay, Device, Family, Request, Requests};
use crate::base::ids::{Pid, VcpuIndex, VmIndex};
use crate::base::keep_latest;
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::model::HostModel;
use crate::model::state::{CpuActivity, Slice, VcpuState};
use crate::model::tasks::Task;

/// How many stretches of time are kept of each vCPU and VM, and how many delays.
const KEPT: usize = 4096;
/// A request has ended a task's sleep only if the host was done with it this shortly before.
const LAST_STEPS: Nanos = Nanos::millis(10);

/// Stretches of time that are in order, and do not touch.
#[derive(Debug, Default)]
struct Stretches(VecDeque<(Ticks, Ticks)>);

impl Stretches {
    /// The positions of those that a stretch overlaps or touches.
    fn around(&self, from: Ticks, to: Ticks) -> std::ops::Range<usize> {
        self.0.partition_point(|one| one.1 < from)..self.0.partition_point(|one| one.0 <= to)
    }

    fn add(&mut self, from: Ticks, to: Ticks) {
        let around = self.around(from, to);
        let position = around.start;
        let joined = self.0.drain(around).fold((from, to), |a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.0.insert(position, joined);
        if self.0.len() > KEPT {
            self.0.pop_front();
        }
    }

    /// The parts of a stretch that lie outside these.
    fn gaps(&self, mut from: Ticks, to: Ticks) -> Vec<(Ticks, Ticks)> {
        let taken = self.0.range(self.around(from, to)).copied().chain([(to, to)]);
        let gaps = taken.map(|(start, end)| (std::mem::replace(&mut from, end), start));
        gaps.filter(|(start, end)| start < end).collect()
    }
}

#[derive(Clone, Copy, Debug)]
struct Held {
    vm: VmIndex,
    vcpu: VcpuIndex,
    device: Device,
    task: Option<Task>,
    /// That of its request.
    end: Ticks,
    /// When that became known.
    noted: Ticks,
    delay: Delay,
}

impl Held {
    fn piece(&self, (from, to): (Ticks, Ticks), blame: Blame) -> Piece {
        let (state, guest) =
            (VcpuState::Asleep { exit: None }, CpuActivity { task: self.task, irq: None });
        Piece { slice: Slice { from, to, state, guest, idle_irq: None }, spent: Spent::Lost(blame) }
    }
}

#[derive(Debug, Default)]
pub(super) struct IoLosses {
    pub(super) losses: Losses,
    /// By vCPU, when it was stalled for another cause.
    stalled: Vec<Stretches>,
    /// By VM, what has been counted.
    counted: Vec<Stretches>,
    /// Those of devices that have not shown yet whether they are disks or network cards.
    undecided: Vec<(Held, (Ticks, Ticks))>,
    /// The latest, to explain a task's sleep with.
    recent: VecDeque<Held>,
}

fn is_stall(piece: &Piece) -> bool {
    piece.blame().is_some_and(|blame| !blame.cause.is_ordinary() && blame.cause != Cause::Unknown)
}

impl IoLosses {
    #[inline]
    pub(super) fn note(&mut self, vcpu: VcpuIndex, piece: &Piece) {
        if is_stall(piece) {
            slot(&mut self.stalled, vcpu.get()).add(piece.slice.from, piece.slice.to);
        }
    }

    pub(super) fn take(
        &mut self,
        (model, engine): (&HostModel<'_>, &Engine),
        requests: &Requests,
        request: &Request,
    ) {
        let &Request { vm, device, task, .. } = request;
        let Some(vcpu) = request.vcpu.or_else(|| model.vcpu_table.vcpus_of(vm).next()) else {
            return;
        };
        let mut delays = Vec::new();
        for step in &request.steps {
            requests
                .delays((model, &engine.host), (request, step), &mut |delay| delays.push(delay));
        }
        // Only a guest's own events prove that a request waits for what the host does not show.
        let is_proven = matches!(device, Device::GuestDisk(_));
        delays.retain(|delay| is_proven || delay.blame(Family::Disk).cause != Cause::Unknown);
        if delays.is_empty() {
            return;
        }
        engine.unsettled(model, vcpu).iter().for_each(|piece| self.note(vcpu, piece));
        for delay in delays {
            let held = Held { vm, vcpu, device, task, end: request.end(), noted: model.now, delay };
            keep_latest(&mut self.recent, held, KEPT);
            self.count(model, requests, &held);
        }
    }

    fn count(&mut self, model: &HostModel<'_>, requests: &Requests, held: &Held) {
        let (start, end) = model.scope.range_of(Some(held.vm));
        let (from, to) = (held.delay.from.max(model.start).max(start), held.delay.to.min(end));
        if from >= to {
            return;
        }
        for (from, to) in slot(&mut self.stalled, held.vcpu.get()).gaps(from, to) {
            match requests.family(held.vm, held.device) {
                Some(family) => self.add(held, (from, to), held.delay.blame(family)),
                None if self.undecided.len() < KEPT => self.undecided.push((*held, (from, to))),
                None => {}
            }
        }
    }

    fn add(&mut self, held: &Held, (from, to): (Ticks, Ticks), blame: Blame) {
        let counted = slot(&mut self.counted, held.vm.get());
        for gap in counted.gaps(from, to) {
            self.losses.add(held.vcpu, &held.piece(gap, blame), blame);
        }
        counted.add(from, to);
    }

    pub(super) fn finish(mut self, requests: &Requests) -> Losses {
        for (held, times) in std::mem::take(&mut self.undecided) {
            if let Some(family) = requests.family(held.vm, held.device) {
                self.add(&held, times, held.delay.blame(family));
            } else if requests.was_called(held.device) {
                let blame = Blame { cause: Cause::Unknown, ..held.delay.blame(Family::Disk) };
                self.add(&held, times, blame);
            }
        }
        self.losses
    }

    /// The parts of a task's sleep, between two times, in which the request that ended it was held
    /// up. Its interrupt was due at `woken`, and may show the `family` of its device.
    pub(super) fn within_sleep(
        &self,
        requests: &Requests,
        (vm, pid, family): (VmIndex, Pid, Option<Family>),
        (from, to): (Ticks, Ticks),
        woken: Ticks,
    ) -> Vec<(VcpuIndex, Piece)> {
        let earliest = woken.minus(LAST_STEPS);
        let late = self.recent.range(self.recent.partition_point(|held| held.noted < earliest)..);
        let late = late.filter(|held| held.end >= earliest);
        let own = late.filter(|held| held.vm == vm && held.delay.from < woken).filter_map(|held| {
            let own_family = requests.family(vm, held.device)?;
            let is_its = match (held.device, held.task) {
                (Device::GuestDisk(_), Some(task)) => task.pid == pid,
                (_, task) => task.is_none_or(|task| task.pid == pid) && family == Some(own_family),
            };
            is_its.then_some((held, own_family))
        });
        let (mut counted, mut pieces) = (Stretches::default(), Vec::new());
        for (held, family) in own {
            let (from, to) = (held.delay.from.max(from), held.delay.to.min(to));
            if from < to {
                let gaps = counted.gaps(from, to).into_iter();
                pieces
                    .extend(gaps.map(|gap| (held.vcpu, held.piece(gap, held.delay.blame(family)))));
                counted.add(from, to);
            }
        }
        pieces.sort_by_key(|(_, piece)| piece.slice.from);
        pieces
    }
}
