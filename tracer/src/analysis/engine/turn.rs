//! One turn of a vCPU: its time in the guest, and the exit after that, up to its next entry.
//!
//! What an exit was for shows only as it goes on, so a turn's slices are judged when it is over. In
//! a file without exits, a turn lasts until the vCPU next gets a CPU.

use super::cause::Marks;
use super::{Blame, Cause, Culprit, ExitKind};
use crate::base::ids::VcpuIndex;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Mark;
use crate::format::private::stacks::SleepPlace;
use crate::model::decode::Decoded;
use crate::model::names::ExitReason;
use crate::model::state::{Slice, VcpuState};
use crate::model::subject::ExitSubject;

/// KVM itself has no more of a vCPU's faults under way.
const MOST_ASYNC_FAULTS: usize = 64;
/// A turn with more halts keeps the latest.
const MOST_HALTS: usize = 1024;

/// Which of its fault probes, and which settings, a file has.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FaultEvidence {
    /// Without these two, a new page may be for a copy, and a fault in swap for a moved page.
    pub(super) sees_copies: bool,
    pub(super) sees_moves: bool,
    pub(super) has_merged_pages: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct AsyncFault {
    address: u64,
    pub(super) cause: Cause,
    pub(super) from: Ticks,
    pub(super) to: Ticks,
}

/// What the events of a turn's exit have shown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ExitFacts {
    marks: Marks,
    pub(super) reason: Option<ExitReason>,
    pub(super) subject: Option<ExitSubject>,
    /// When KVM first returned to the VMM.
    pub(super) in_vmm_since: Option<Ticks>,
    pub(super) is_kicked: bool,
    /// The first of the host's interrupts.
    pub(super) interrupt: Option<Blame>,
    /// The latest NMI: its handler, its start and its end.
    pub(super) nmi: Option<(u64, Ticks, Ticks)>,
    /// The vCPU that has freed a spinlock for it.
    pub(super) freed_by: Option<VcpuIndex>,
}

#[derive(Debug, Default)]
pub(super) struct Turn {
    pub(super) slices: Vec<Slice>,
    pub(super) exit: ExitFacts,
    pub(super) halts: Vec<(Ticks, Ticks)>,
    /// These three last beyond the turn. Whether the last one ended as the guest spun:
    pub(super) was_spinning: bool,
    /// The page of the latest fault, and the marks that explain that.
    last_fault: Option<(ExitSubject, Marks)>,
    pub(super) async_faults: Vec<AsyncFault>,
}

impl Turn {
    /// The exit that a sleep in this place shows, which began at `from`.
    pub(super) fn of_sleep(place: SleepPlace, from: Ticks) -> Self {
        let subject = match place {
            SleepPlace::Port { number, write } => Some(ExitSubject::Port { number, write }),
            SleepPlace::Mmio { address, write } => Some(ExitSubject::Mmio { address, write }),
            _ => None,
        };
        let exit = ExitFacts {
            reason: Some(ExitReason::UNRECORDED),
            subject,
            in_vmm_since: (place != SleepPlace::Kvm).then_some(from),
            is_kicked: place == SleepPlace::Kicked,
            ..ExitFacts::default()
        };
        Self { exit, ..Self::default() }
    }

    /// Another fault begins, and no exit has shown that the last one is over.
    pub(super) fn forget_marks(&mut self) {
        self.exit.marks = Marks::default();
    }

    #[inline]
    pub(super) fn add(&mut self, slice: &Slice) {
        if let VcpuState::Host { exit, .. } | VcpuState::Asleep { exit } = slice.state {
            self.exit.reason = self.exit.reason.or(exit);
        }
        self.slices.push(*slice);
    }

    /// Takes in an event of the vCPU's own thread.
    #[inline]
    pub(super) fn take(&mut self, decoded: &Decoded<'_>, now: Ticks, evidence: FaultEvidence) {
        let exit = &mut self.exit;
        match *decoded {
            Decoded::About(subject) => exit.subject = Some(subject),
            Decoded::UserspaceExit { kicked } => {
                exit.in_vmm_since.get_or_insert(now);
                exit.is_kicked |= kicked;
                // The VMM may now reset the vCPU, which ends its faults without an event.
                if kicked {
                    self.async_faults.iter_mut().for_each(|fault| fault.to = fault.to.min(now));
                }
            }
            Decoded::HaltEnd { length } => {
                if self.halts.len() >= MOST_HALTS {
                    self.halts.drain(..MOST_HALTS / 2);
                }
                self.halts.push((now.minus(length), now));
            }
            // The VMM's own faults and allocations say nothing about the guest's memory.
            Decoded::Marked(mark) if exit.in_vmm_since.is_none() || mark == Mark::LogFull => {
                exit.marks.add(mark);
            }
            Decoded::Nmi { handler, length } => {
                let from = exit.nmi.map_or(now.minus(length), |(_, from, _)| from);
                exit.nmi = Some((handler, from, now));
            }
            Decoded::AsyncFault { address, is_over: false } => {
                let cause = self.memory_cause(evidence).filter(|&cause| {
                    matches!(
                        cause,
                        Cause::Swap
                            | Cause::File
                            | Cause::Userfault
                            | Cause::MemoryLimit
                            | Cause::Reclaim
                    )
                });
                if self.async_faults.len() < MOST_ASYNC_FAULTS {
                    let cause = cause.unwrap_or(Cause::Unknown);
                    self.async_faults.push(AsyncFault {
                        address,
                        cause,
                        from: now,
                        to: Ticks::MAX,
                    });
                }
            }
            Decoded::AsyncFault { address, is_over: true } => {
                let own = self.async_faults.iter_mut().filter(|fault| fault.address == address);
                own.for_each(|fault| fault.to = fault.to.min(now));
            }
            _ => {}
        }
    }

    /// KVM drops a fault during which the host has changed the page, and the guest faults there
    /// again. That second fault has the cause of the first.
    #[inline]
    fn marks(&self) -> Marks {
        let is_retry = |(page, _): &(ExitSubject, Marks)| {
            self.exit.marks.is_empty() && self.exit.subject == Some(*page)
        };
        self.last_fault.filter(is_retry).map_or(self.exit.marks, |(_, marks)| marks)
    }

    /// The cause that the exit's marks prove.
    #[inline]
    pub(super) fn memory_cause(&self, evidence: FaultEvidence) -> Option<Cause> {
        let mut marks = self.marks();
        if marks.is_empty() {
            return None;
        }
        if marks.has(Mark::PageMoves) || !evidence.sees_moves {
            marks.remove(Mark::Swap);
        }
        // KSM also replaces empty pages with the shared one of zeros, which a guest hardly ever
        // maps in any other way: it writes to a page before it reads it.
        if marks.has(Mark::WroteMergeableZeros) {
            marks.add(if evidence.has_merged_pages {
                Mark::WroteMergeable
            } else {
                Mark::WroteZeros
            });
        }
        // A page that is only made writable again was not merged. One that is copied is not new.
        let is_copy = marks.has(Mark::WroteMergeable) || marks.has(Mark::WroteOther);
        if !marks.has(Mark::NewPage) || !evidence.has_merged_pages {
            marks.remove(Mark::WroteMergeable);
        }
        if is_copy || !evidence.sees_copies {
            marks.remove(Mark::NewPage);
        }
        // KVM also logs what it writes to the guest's memory by itself, in any exit.
        if !matches!(self.exit.subject, Some(ExitSubject::Page { .. })) || is_copy {
            marks.remove(Mark::Logged);
        }
        marks.cause()
    }

    #[inline]
    pub(super) fn exit_culprit(&self) -> Culprit {
        let ExitFacts { reason, subject, in_vmm_since, is_kicked, .. } = self.exit;
        let is_fault = matches!(subject, Some(ExitSubject::Page { .. }));
        let reason = if is_kicked && subject.is_none() { Some(ExitReason::KICKED) } else { reason };
        reason.map_or(Culprit::None, |reason| {
            let subject = subject.filter(|_| !is_fault);
            Culprit::Exit(ExitKind {
                reason,
                subject,
                is_fault,
                reaches_vmm: in_vmm_since.is_some(),
            })
        })
    }

    /// Whether any of the turn's halts covers the middle of a slice.
    #[inline]
    pub(super) fn is_in_halt(&self, slice: &Slice) -> bool {
        let middle = Ticks(slice.from.0.midpoint(slice.to.0));
        self.halts.iter().any(|&(from, to)| from <= middle && middle < to)
    }

    /// The exit's time on a CPU, without the host's interrupts.
    #[inline]
    pub(super) fn handling_time(&self) -> Nanos {
        let is_handling = |slice: &&Slice| matches!(slice.state, VcpuState::Host { irq: None, .. });
        self.slices.iter().filter(is_handling).map(Slice::length).sum()
    }

    /// Begins the next turn.
    #[inline]
    pub(super) fn restart(&mut self, now: Ticks) {
        if let Some(reason) = self.exit.reason.filter(|reason| !reason.is_interrupt) {
            self.was_spinning = reason.is_spin;
        }
        if let Some(page @ ExitSubject::Page { .. }) = self.exit.subject {
            self.last_fault = Some((page, self.exit.marks));
        }
        self.exit = ExitFacts::default();
        self.halts.clear();
        self.async_faults.retain(|fault| fault.to > now);
    }
}
