//! Finds the stalls that hit a guest's task while it runs, which no wake-up shows.

use super::causes::{Leg, TimeByCause};
use super::{FinishedWakeup, Origin};
use crate::analysis::TaskChoice;
use crate::analysis::engine::{Cause, Detail, Piece};
use crate::base::ids::VcpuIndex;
use crate::base::slot;
use crate::base::time::Nanos;
use crate::model::HostModel;
use crate::model::stats::Worst;
use crate::model::tasks::Task;

/// Every exit holds up a task. Only this long counts as a stall.
const SHORTEST: Nanos = Nanos::millis(1);
/// A stall of more pieces has its earlier ones summed up.
const MOST_PIECES: usize = 64;

/// The stall that a vCPU is in.
#[derive(Debug, Default)]
struct OpenStall {
    whole: Option<Piece>,
    pieces: Vec<Piece>,
    parts: TimeByCause,
}

impl OpenStall {
    fn sum_up(&mut self, whole: &Piece) {
        let leg = Leg { vcpu: None, from: whole.slice.from, to: whole.slice.to };
        self.parts.add(leg, self.pieces.drain(..));
    }
}

pub(super) struct Stalls {
    tasks: Vec<TaskChoice>,
    /// By vCPU.
    open: Vec<OpenStall>,
    worst: Worst<FinishedWakeup>,
}

impl Stalls {
    pub(super) fn new(tasks: Vec<TaskChoice>, how_many: usize) -> Self {
        Self { tasks, open: Vec::new(), worst: Worst::new(how_many) }
    }

    #[inline]
    pub(super) fn take(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
        // A pause is listed among the wake-ups.
        let is_stall = piece.blame().is_some_and(|blame| {
            blame.cause != Cause::Paused && blame.detail != Detail::AsyncFault
        });
        if !is_stall || piece.slice.guest.task.is_none_or(|task| task == Task::IDLE) {
            return self.close(model, vcpu);
        }
        let stall = slot(&mut self.open, vcpu.get());
        let whole = stall.whole.get_or_insert(*piece);
        whole.slice.to = piece.slice.to;
        let whole = *whole;
        stall.pieces.push(*piece);
        if stall.pieces.len() >= MOST_PIECES {
            stall.sum_up(&whole);
        }
    }

    #[inline]
    fn close(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex) {
        let Some(stall) = self.open.get_mut(vcpu.get()) else { return };
        let Some(whole) = stall.whole.take() else { return };
        if whole.length() >= SHORTEST
            && self.worst.has_room_for(whole.length())
            && let Some(((machine, cpu), task)) =
                model.vcpu_table.guest_cpu(vcpu).zip(whole.slice.guest.task)
            && model.scope.includes_machine(machine)
            && TaskChoice::any(
                &self.tasks,
                task.pid,
                model.machines[machine].tasks.name(task).as_bytes(),
            )
        {
            stall.sum_up(&whole);
            let finished = FinishedWakeup {
                machine,
                task,
                cpu,
                vcpu: Some(vcpu),
                start: whole.slice.from,
                latency: whole.length(),
                origin: Origin::Stall,
                clipped: whole.slice.from == model.start || whole.slice.to == model.scope.to,
                parts: std::mem::take(&mut stall.parts),
            };
            self.worst.add(whole.length(), finished);
        }
        stall.pieces.clear();
        stall.parts = TimeByCause::default();
    }

    pub(super) fn finish(&mut self, model: &HostModel<'_>) -> Vec<FinishedWakeup> {
        VcpuIndex::all(self.open.len()).for_each(|vcpu| self.close(model, vcpu));
        self.worst.take()
    }
}
