//! The one engine that says where a vCPU's time went.
//!
//! The model cuts that time by state. Here each slice gets a [`Cause`]: a wait from whoever had the
//! CPU, an exit from the marks that its events left, and a sleep from its stack or its waker. The
//! result is a [`Piece`]. Without evidence the cause is [`Cause::Unknown`].

mod cause;
mod host;
mod judge;
mod piece;
mod turn;

use std::collections::VecDeque;

pub(crate) use cause::Cause;
pub(crate) use host::{HostEvidence, LONGEST_CHAIN};
use judge::Judge;
pub(crate) use judge::LONG_INTERRUPT;
pub(crate) use piece::{Blame, Culprit, Detail, ExitKind, HolderState, Piece, Spent};
use turn::Turn;

use crate::base::ids::{Pid, VcpuIndex};
use crate::base::slot;
use crate::base::time::Ticks;
use crate::format::catalog::Mark;
use crate::model::decode::{Decoded, Irq};
use crate::model::state::{Slice, VcpuState};
use crate::model::tasks::Task;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::Event;

/// A turn with more slices is judged in parts.
const MOST_SLICES: usize = 4096;

/// An analysis hands it all slices and events, and gets each vCPU's pieces in order.
pub(crate) struct Engine {
    pub(crate) host: HostEvidence,
    turns: Vec<Turn>,
    /// The vCPUs whose turns have ended without an entry, or have grown too long.
    due: Vec<VcpuIndex>,
    /// By host CPU, the task that has sent it an IPI since it last took one.
    senders: Vec<Option<Task>>,
}

impl Engine {
    pub(crate) fn new(scope: &AnalysisScope<'_>) -> Self {
        Self {
            host: HostEvidence::new(scope),
            turns: Vec::new(),
            due: Vec::new(),
            senders: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        let turn = slot(&mut self.turns, vcpu.get());
        turn.add(slice);
        if slice.state == VcpuState::Unknown || turn.slices.len() == MOST_SLICES {
            self.due.push(vcpu);
        }
    }

    #[inline]
    pub(crate) fn event(
        &mut self,
        model: &HostModel<'_>,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        while let Some(vcpu) = self.due.pop() {
            self.settle_early(model, vcpu, out);
        }
        if event.machine_id() != model.scope.host {
            return;
        }
        let own = || model.vcpu_table.find(event.pid());
        let is_of_a_vmm = |pid: Pid| {
            model.vcpu_table.find(pid).is_some()
                || model.vm_served_by(model.host().tasks.current(pid)).is_some()
        };
        self.host.threads.take(model, (event, decoded), None, is_of_a_vmm);
        if let Decoded::Marked(Mark::Compaction) = decoded {
            self.host.compactions.insert(event.pid(), model.now);
        }
        if model.scope.incident.is_some() {
            self.mark_off_turns(model, event, decoded, out);
        }
        match *decoded {
            Decoded::Entry { .. } => {
                let Some(vcpu) = own() else { return };
                if vcpu.get() >= self.turns.len() {
                    self.host.threads.follow(event.pid());
                }
                self.settle(model, vcpu, true, out);
                self.turns[vcpu].restart(model.now);
            }
            Decoded::About(_)
            | Decoded::UserspaceExit { .. }
            | Decoded::HaltEnd { .. }
            | Decoded::Marked(_)
            | Decoded::Nmi { .. }
            | Decoded::AsyncFault { .. } => {
                if let Some(vcpu) = own() {
                    slot(&mut self.turns, vcpu.get()).take(decoded, model.now, self.host.faults);
                }
            }
            Decoded::IpiSent { to } if to.index() < model.scope.host_file().cpus() as usize => {
                let is_by_task = !event.is_in_interrupt();
                *slot(&mut self.senders, to.index()) =
                    is_by_task.then(|| model.host().tasks.current(event.pid()));
            }
            Decoded::IrqEntry { irq: irq @ (Irq::Device(_) | Irq::Vector(_)), .. } => {
                let sender = self.senders.get_mut(event.cpu().index());
                let sender =
                    sender.filter(|_| model.host().irqs.is_ipi(irq)).and_then(Option::take);
                if let Some(vcpu) = own() {
                    let blame = Blame::new(Cause::Interrupt, Culprit::HostIrq(irq))
                        .with(sender.map(Detail::SentBy));
                    slot(&mut self.turns, vcpu.get()).exit.interrupt.get_or_insert(blame);
                }
            }
            Decoded::LockKick { target } => {
                let Some((kicker, vm)) =
                    own().and_then(|own| Some((own, model.vcpu_table[own].vm?)))
                else {
                    return;
                };
                let mut siblings = model.vcpu_table.vcpus_of(vm);
                if let Some(waiter) =
                    siblings.find(|&vcpu| model.vcpu_table[vcpu].id == Some(target))
                {
                    slot(&mut self.turns, waiter.get()).exit.freed_by = Some(kicker);
                }
            }
            _ => {}
        }
    }

    /// Does what entries and exits would, in a file without them.
    fn mark_off_turns(
        &mut self,
        model: &HostModel<'_>,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        match *decoded {
            Decoded::Switch { next, .. } => {
                let Some(vcpu) = model.vcpu_table.find(next.pid) else { return };
                self.settle(model, vcpu, true, out);
                self.turns[vcpu].restart(model.now);
            }
            Decoded::Marked(Mark::Swap | Mark::SharedSwap | Mark::File | Mark::Userfault) => {
                let Some(vcpu) = model.vcpu_table.find(event.pid()) else { return };
                slot(&mut self.turns, vcpu.get()).forget_marks();
            }
            _ => {}
        }
    }

    /// Judges the turns that the end of the recording has cut short.
    pub(crate) fn finish(
        &mut self,
        model: &HostModel<'_>,
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        VcpuIndex::all(self.turns.len()).for_each(|vcpu| self.settle(model, vcpu, false, out));
    }

    #[inline]
    fn settle(
        &mut self,
        model: &HostModel<'_>,
        vcpu: VcpuIndex,
        is_over: bool,
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        let turn = &*slot(&mut self.turns, vcpu.get());
        let judge = Judge { model, host: &self.host, vcpu, turn, is_over };
        judge.cut(turn.slices.iter().copied(), &mut |piece| out(vcpu, piece));
        self.turns[vcpu].slices.clear();
    }

    /// What was learnt before an unknown time says nothing about the slices after it.
    #[cold]
    fn settle_early(
        &mut self,
        model: &HostModel<'_>,
        vcpu: VcpuIndex,
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        let slices = &mut self.turns[vcpu].slices;
        let unknown = slices.iter().rposition(|slice| slice.state == VcpuState::Unknown);
        let later = slices.split_off(unknown.map_or(slices.len(), |last| last + 1));
        self.settle(model, vcpu, false, out);
        if unknown.is_some() {
            self.turns[vcpu] = Turn::default();
        }
        later.iter().for_each(|slice| self.turns[vcpu].add(slice));
    }

    /// A vCPU's time between two moments. `recent` has what was handed out, by vCPU.
    pub(crate) fn pieces_within(
        &self,
        model: &HostModel<'_>,
        recent: &[RecentPieces],
        vcpu: VcpuIndex,
        (from, to): (Ticks, Ticks),
    ) -> impl Iterator<Item = Piece> {
        let recent = recent.get(vcpu.get());
        let is_settled =
            recent.and_then(|past| past.0.back()).is_some_and(|last| last.slice.to >= to);
        let unsettled = if is_settled { Vec::new() } else { self.unsettled(model, vcpu) };
        let all = recent.into_iter().flat_map(move |past| past.since(from)).chain(unsettled);
        let all = all.take_while(move |piece| piece.slice.from < to);
        all.filter_map(move |piece| piece.within(from, to))
    }

    /// The pieces of a vCPU up to now that have not been handed out yet, by what is known so far.
    pub(crate) fn unsettled(&self, model: &HostModel<'_>, vcpu: VcpuIndex) -> Vec<Piece> {
        let (fresh, mut pieces) = (Turn::default(), Vec::new());
        let turn = self.turns.get(vcpu.get()).unwrap_or(&fresh);
        let judge = Judge { model, host: &self.host, vcpu, turn, is_over: false };
        judge.cut(turn.slices.iter().copied().chain(model.unreported(vcpu)), &mut |piece| {
            pieces.push(*piece)
        });
        pieces
    }
}

/// The latest pieces of one vCPU.
#[derive(Clone, Debug, Default)]
pub(crate) struct RecentPieces(pub(crate) VecDeque<Piece>);

impl RecentPieces {
    /// Those that end after `time`.
    pub(crate) fn since(&self, time: Ticks) -> impl Iterator<Item = Piece> {
        self.0.range(self.0.partition_point(|piece| piece.slice.to <= time)..).copied()
    }
}
