//! Decides what the slices of one turn were spent on.

use super::cause::SleepKind;
use super::host::{HostEvidence, TaskKind};
use super::turn::Turn;
use super::{Blame, Cause, Culprit, Detail, Piece, Spent};
use crate::base::ids::{Pid, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Need;
use crate::format::private::stacks::SleepPlace;
use crate::model::HostModel;
use crate::model::decode::Irq;
use crate::model::stacks::StackIndex;
use crate::model::state::{Slice, VcpuState, WaitCause};
use crate::model::threads::{ThreadSpan, ThreadState, Waker};

/// An exit that takes this long is slow by itself, and not for being one of many.
const SLOW_EXIT: Nanos = Nanos::millis(2);
/// A vCPU that waits for less is just being woken, and keeps no other spinning for long.
const LONG_WAIT: Nanos = Nanos::millis(1);
/// A shorter interrupt, such as a tick, counts as part of the stall that it lands in.
pub(crate) const LONG_INTERRUPT: Nanos = Nanos::millis(1);

pub(super) struct Judge<'a> {
    pub(super) model: &'a HostModel<'a>,
    pub(super) host: &'a HostEvidence,
    pub(super) vcpu: VcpuIndex,
    pub(super) turn: &'a Turn,
    /// Whether the vCPU has gone back into its guest.
    pub(super) is_over: bool,
}

/// What is known of the sleep that a slice is part of.
#[derive(Clone, Copy, Default)]
struct Sleep {
    stack: Option<StackIndex>,
    kind: Option<SleepKind>,
    waker: Option<Waker>,
}

fn lost(cause: Cause, culprit: Culprit, detail: Option<Detail>) -> Spent {
    Spent::Lost(Blame::new(cause, culprit).with(detail))
}

impl Judge<'_> {
    /// Gives `out` the pieces of `slices`, in order.
    #[inline]
    pub(super) fn cut(&self, slices: impl Iterator<Item = Slice>, out: &mut impl FnMut(&Piece)) {
        let memory = self.turn.memory_cause(self.host.faults);
        let (mut handling, lacks_exits) = (None, self.model.scope.incident.is_some());
        for slice in slices {
            let spent = match slice.state {
                VcpuState::Host { .. } if lacks_exits => Spent::Guest,
                VcpuState::Asleep { .. } if lacks_exits => self.asleep_by_place(&slice),
                // Nor has such a file the interrupts, which may have kept an idle CPU busy.
                VcpuState::Waiting { behind: WaitCause::Idle, .. } if lacks_exits => {
                    lost(Cause::Unknown, Culprit::None, None)
                }
                VcpuState::Guest => self.in_guest(&slice),
                VcpuState::Host { irq: Some(irq), .. }
                    if memory.is_none() || slice.length() >= LONG_INTERRUPT =>
                {
                    self.in_interrupt(&slice, irq)
                }
                VcpuState::Host { .. } => *handling.get_or_insert_with(|| self.handling(memory)),
                VcpuState::Asleep { .. } => self.asleep(&slice, memory),
                VcpuState::Waiting { behind, .. } => self.waiting(&slice, behind),
                VcpuState::Paused { by } => {
                    let is_frozen = || self.sleep(&slice).kind == Some(SleepKind::Frozen);
                    let culprit =
                        by.map(Culprit::Pauser).or_else(|| is_frozen().then_some(Culprit::Freezer));
                    lost(Cause::Paused, culprit.unwrap_or(Culprit::None), None)
                }
                VcpuState::Unknown => self.unseen(),
            };
            self.refine(Piece { slice, spent }, out);
        }
    }

    fn thread(&self) -> Pid {
        self.model.vcpu_table[self.vcpu].thread
    }

    /// Takes out of a piece what its own state does not show.
    #[inline]
    fn refine(&self, piece: Piece, out: &mut impl FnMut(&Piece)) {
        let (Slice { from, to, .. }, exit) = (piece.slice, &self.turn.exit);
        let is_ordinary = match piece.spent {
            Spent::Guest | Spent::Idle => true,
            Spent::Lost(blame) => blame.cause == Cause::Exits,
            Spent::Unseen => false,
        };
        let fault = self.turn.async_faults.iter().find(|fault| fault.from < to && from < fault.to);
        if let Some(fault) = fault.filter(|_| is_ordinary) {
            out(&Piece {
                spent: lost(fault.cause, Culprit::None, Some(Detail::AsyncFault)),
                ..piece
            });
        } else if let Some(holder) = exit.freed_by.filter(|_| piece.spent == Spent::Idle) {
            let blame = Blame::new(Cause::LockHolder, Culprit::Vcpu(holder));
            let spans = self.host.threads.spans(self.model.vcpu_table[holder].thread, from, to);
            let waits = spans.filter(is_long_wait).map(|span| (span.from, span.to));
            split(piece, waits, blame, out);
        } else if let Some((handler, start, end)) =
            exit.nmi.filter(|_| is_ordinary && piece.spent != Spent::Idle)
        {
            split(
                piece,
                [(start, end)].into_iter(),
                Blame::new(Cause::Interrupt, Culprit::Nmi(handler)),
                out,
            );
        } else if let (Spent::Unseen, Some(incident)) = (piece.spent, &self.model.scope.incident) {
            let stalls = incident.stalls_of(self.thread()).iter().copied();
            split(piece, stalls, Blame::new(Cause::Unknown, Culprit::None), out);
        } else {
            out(&piece);
        }
    }

    #[inline]
    fn in_guest(&self, slice: &Slice) -> Spent {
        let spins =
            self.turn.was_spinning && self.turn.exit.reason.is_some_and(|reason| reason.is_spin);
        spins.then(|| self.spinning_at(slice.from)).flatten().unwrap_or(Spent::Guest)
    }

    /// A vCPU that spins while another of its VM has long been kept from its CPU waits for that one.
    #[cold]
    fn spinning_at(&self, time: Ticks) -> Option<Spent> {
        let table = &self.model.vcpu_table;
        let mut siblings = table.vcpus_of(table[self.vcpu].vm?).filter(|&other| other != self.vcpu);
        let holder = siblings.find(|&other| {
            let span = self.host.threads.span_at(table[other].thread, time);
            span.is_some_and(|span| is_long_wait(&span.clipped(Ticks(0), self.model.now)))
        })?;
        Some(lost(Cause::LockHolder, Culprit::Vcpu(holder), None))
    }

    fn in_interrupt(&self, slice: &Slice, irq: Irq) -> Spent {
        let first = self.turn.exit.interrupt.filter(|first| first.culprit == Culprit::HostIrq(irq));
        // A halted vCPU that polls loses nothing to a short interrupt.
        if self.turn.is_in_halt(slice) {
            return Spent::Idle;
        }
        Spent::Lost(first.unwrap_or(Blame::new(Cause::Interrupt, Culprit::HostIrq(irq))))
    }

    /// For all of the exit's time on a CPU.
    #[inline]
    fn handling(&self, memory: Option<Cause>) -> Spent {
        let (turn, exit) = (self.turn, &self.turn.exit);
        let culprit = turn.exit_culprit();
        let is_slow = || turn.handling_time() >= SLOW_EXIT;
        match (memory, exit.reason) {
            (Some(cause), _) if turn.halts.is_empty() => lost(cause, Culprit::None, None),
            (_, Some(reason)) if reason.is_halt => Spent::Idle,
            _ if !turn.halts.is_empty() && exit.subject.is_none() => Spent::Idle,
            // Without KVM's events, a vCPU's time on a CPU is all taken for the guest's.
            (_, None) => Spent::Guest,
            _ if exit.in_vmm_since.is_some() && (is_slow() || self.has_slept_long_in_vmm()) => {
                lost(Cause::VmmSlow, culprit, None)
            }
            _ if matches!(culprit, Culprit::Exit(kind) if kind.is_fault) => lost(
                memory.unwrap_or(Cause::Unknown),
                memory.map_or(culprit, |_| Culprit::None),
                None,
            ),
            _ if exit.in_vmm_since.is_some() => lost(Cause::Exits, culprit, None),
            (_, Some(reason))
                if reason.is_interrupt || exit.interrupt.is_some() && !reason.is_traced() =>
            {
                Spent::Lost(exit.interrupt.unwrap_or(Blame::new(Cause::Interrupt, Culprit::None)))
            }
            // With no switches in the file, a long exit may as well have been a wait for the CPU.
            _ if is_slow() && exit.nmi.is_none() => lost(Cause::Unknown, culprit, None),
            (_, Some(reason)) => {
                let spinning = reason.is_spin.then(|| self.spinning_at(turn.slices.last()?.from));
                spinning.flatten().unwrap_or(lost(Cause::Exits, culprit, None))
            }
        }
    }

    fn has_slept_long_in_vmm(&self) -> bool {
        let sleeps =
            self.turn.slices.iter().filter(|slice| matches!(slice.state, VcpuState::Asleep { .. }));
        sleeps.filter(|slice| slice.length() >= SLOW_EXIT).any(|slice| {
            matches!(self.asleep(slice, None), Spent::Lost(blame) if blame.cause == Cause::VmmSlow)
        })
    }

    fn sleep(&self, slice: &Slice) -> Sleep {
        match self.host.threads.span_at(self.thread(), slice.from) {
            Some(span @ ThreadSpan { state: ThreadState::Blocked { waker, .. }, .. }) => {
                Sleep { waker, ..self.stack_of(&span) }
            }
            _ => Sleep::default(),
        }
    }

    fn stack_of(&self, span: &ThreadSpan) -> Sleep {
        let stack = self.host.stacks.of_sleep(self.thread(), span, self.model.now);
        Sleep { stack, kind: stack.map(|stack| self.host.sleep_kinds[stack.get()]), waker: None }
    }

    fn asleep_by_place(&self, slice: &Slice) -> Spent {
        match self.sleep(slice).stack.and_then(|stack| self.host.stacks.place(stack)) {
            None => Spent::Unseen,
            Some(SleepPlace::Halt) => Spent::Idle,
            Some(place) => {
                Judge { turn: &Turn::of_sleep(place, slice.from), ..*self }.asleep(slice, None)
            }
        }
    }

    fn asleep(&self, slice: &Slice, memory: Option<Cause>) -> Spent {
        let (turn, exit) = (self.turn, &self.turn.exit);
        if turn.is_in_halt(slice) {
            return Spent::Idle;
        }
        let sleep = self.sleep(slice);
        let detail = sleep.stack.map(Detail::Slept);
        let waker = match sleep.waker {
            Some(Waker::Task(task)) => Some(task),
            _ => None,
        };
        let memory_loss = |cause| {
            let handler = waker.filter(|_| cause == Cause::Userfault);
            lost(cause, handler.map_or(Culprit::None, Culprit::HostTask), detail)
        };
        match sleep.kind {
            Some(SleepKind::Halt) => return Spent::Idle,
            Some(SleepKind::Proves(Cause::Exits)) => {
                return lost(Cause::Exits, Culprit::SplitLock, detail);
            }
            Some(SleepKind::MovedPage) if exit.in_vmm_since.is_none() => {
                let cause = waker.map(|mover| self.host.reason_to_move(self.model, mover));
                return memory_loss(cause.unwrap_or(Cause::Unknown));
            }
            // The VMM may sleep on a file or a page of its own.
            Some(SleepKind::Proves(cause))
                if exit.in_vmm_since.is_none() || cause <= Cause::Reclaim =>
            {
                return memory_loss(cause);
            }
            _ => {}
        }
        // A guest that had halted wants to run only if its vCPU goes straight back in.
        if exit.reason.is_none_or(|reason| reason.is_halt) {
            let halts_again = turn.halts.last().is_some_and(|last| last.1 > slice.to);
            let waits_in_vmm =
                exit.in_vmm_since.is_some() && !exit.is_kicked && exit.reason.is_some();
            if halts_again
                || waits_in_vmm
                || !self.is_over
                || !self.model.host().has(Need::HALT_ENDS)
            {
                let is_halted = exit.reason.is_some() || !turn.halts.is_empty();
                return if is_halted { Spent::Idle } else { Spent::Unseen };
            }
        }
        let is_in_vmm = exit.in_vmm_since.is_some_and(|since| since <= slice.from)
            || sleep.kind == Some(SleepKind::Futex);
        let vm = self.model.vcpu_table[self.vcpu].vm;
        let colleague = waker.filter(|&task| vm.is_some() && self.model.vm_served_by(task) == vm);
        match (memory, colleague) {
            (Some(cause), _) if !is_in_vmm => memory_loss(cause),
            (_, Some(waker)) if is_in_vmm => {
                let (holder, state) = self.host.holder(self.model, waker, (slice.from, slice.to));
                lost(Cause::VmmLock, Culprit::HostTask(holder), state.map(Detail::Holder))
            }
            _ if sleep.kind == Some(SleepKind::Futex) && sleep.waker.is_none() => {
                lost(Cause::VmmLock, Culprit::None, detail)
            }
            // Of a VMM whose threads the file does not list, any task may be one.
            _ if is_in_vmm && waker.is_some() && !self.model.lists_threads_of(self.vcpu) => {
                lost(Cause::Unknown, turn.exit_culprit(), detail)
            }
            _ if is_in_vmm => lost(Cause::VmmSlow, turn.exit_culprit(), detail),
            _ if exit.reason.is_none() => Spent::Unseen,
            _ => lost(Cause::Unknown, turn.exit_culprit(), detail),
        }
    }

    #[inline]
    fn waiting(&self, slice: &Slice, behind: WaitCause) -> Spent {
        match behind {
            WaitCause::Task { task, inside, .. } => {
                let cause = match self.host.kind_of(self.model, task) {
                    TaskKind::OfVm(vm) if Some(vm) == self.model.vcpu_table[self.vcpu].vm => {
                        Cause::OwnVm
                    }
                    TaskKind::OfVm(_) => Cause::OtherVm,
                    // Nothing says whether it is of the same VM.
                    TaskKind::Vcpu => Cause::Unknown,
                    TaskKind::InterruptThread => Cause::Interrupt,
                    TaskKind::Other => Cause::HostTask,
                };
                lost(cause, Culprit::HostTask(task), inside.map(Detail::Inside))
            }
            WaitCause::Idle => match slice.idle_irq {
                Some(irq) => lost(Cause::Interrupt, Culprit::HostIrq(irq), None),
                None => lost(Cause::Wakeup, Culprit::None, None),
            },
            WaitCause::ForcedIdle => lost(Cause::HostTask, Culprit::ForcedIdle, None),
            WaitCause::Throttled(limit) => lost(Cause::CpuLimit, Culprit::Limit(limit), None),
            WaitCause::Unknown => lost(Cause::Unknown, Culprit::None, None),
        }
    }

    /// A thread without any event has slept throughout, if it slept at the start.
    #[cold]
    fn unseen(&self) -> Spent {
        if !self.host.threads.is_silent(self.thread()) || !self.model.host().has(Need::SWITCHES) {
            return Spent::Unseen;
        }
        if self.model.scope.incident.as_ref().is_some_and(|one| one.ran_throughout(self.thread())) {
            return Spent::Guest;
        }
        let sleep = self.stack_of(&ThreadSpan {
            from: Ticks(0),
            to: Ticks::MAX,
            state: ThreadState::Unknown,
        });
        match sleep.kind {
            Some(SleepKind::Halt) => Spent::Idle,
            Some(SleepKind::MovedPage) => {
                lost(Cause::Unknown, Culprit::None, sleep.stack.map(Detail::Slept))
            }
            Some(SleepKind::Proves(cause)) => {
                lost(cause, Culprit::None, sleep.stack.map(Detail::Slept))
            }
            _ => Spent::Unseen,
        }
    }
}

fn is_long_wait(span: &ThreadSpan) -> bool {
    matches!(span.state, ThreadState::Waiting(_)) && span.length() >= LONG_WAIT
}

/// Gives `out` a piece, with its parts within `times`, which are in order, put down to `blame`.
fn split(
    piece: Piece,
    times: impl Iterator<Item = (Ticks, Ticks)>,
    blame: Blame,
    out: &mut impl FnMut(&Piece),
) {
    let mut done = piece.slice.from;
    for (from, to) in times {
        let Some(part) = piece.within(from.max(done), to) else { continue };
        piece.within(done, from).iter().for_each(&mut *out);
        out(&Piece { spent: Spent::Lost(blame), ..part });
        done = part.slice.to;
    }
    piece.within(done, Ticks::MAX).iter().for_each(out);
}
