//! What the engine makes of a vCPU's time.

use super::Cause;
use crate::base::ids::{DiskId, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::decode::Irq;
use crate::model::names::ExitReason;
use crate::model::roles::is_interrupt_name;
use crate::model::stacks::StackIndex;
use crate::model::state::{Limit, Pauser, Slice};
use crate::model::subject::ExitSubject;
use crate::model::tasks::{Task, Tasks};

/// A slice, or a part of one, and what its time was for. A vCPU's pieces add up to the whole.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Piece {
    pub(crate) slice: Slice,
    pub(crate) spent: Spent,
}

impl Piece {
    /// Its part between two times, if it has one.
    #[inline]
    pub(crate) fn within(&self, from: Ticks, to: Ticks) -> Option<Self> {
        Some(Self { slice: self.slice.within(from, to)?, ..*self })
    }

    #[inline]
    pub(crate) fn length(&self) -> Nanos {
        self.slice.length()
    }

    #[inline]
    pub(crate) fn blame(&self) -> Option<Blame> {
        match self.spent {
            Spent::Lost(blame) => Some(blame),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Spent {
    /// On the guest's own work.
    Guest,
    /// The guest had nothing to do.
    Idle,
    Lost(Blame),
    /// The recording does not even show whether the guest wanted to run.
    Unseen,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Blame {
    pub(crate) cause: Cause,
    pub(crate) culprit: Culprit,
    pub(crate) detail: Detail,
}

impl Blame {
    #[inline]
    pub(crate) fn new(cause: Cause, culprit: Culprit) -> Self {
        Self { cause, culprit, detail: Detail::None }
    }

    /// For a guest's task that keeps another from its CPU.
    pub(crate) fn on_guest_task(tasks: &Tasks<'_>, task: Task) -> Self {
        let is_interrupt = is_interrupt_name(&tasks.borrowed_name(task));
        let cause = if is_interrupt { Cause::GuestInterrupt } else { Cause::GuestTask };
        Self::new(cause, Culprit::GuestTask(task))
    }

    #[inline]
    pub(crate) fn with(self, detail: Option<Detail>) -> Self {
        Self { detail: detail.unwrap_or(Detail::None), ..self }
    }
}

/// Who or what a loss is put down to. Each has a finding of its own.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Culprit {
    None,
    HostTask(Task),
    /// Core scheduling keeps the CPU idle.
    ForcedIdle,
    Limit(Limit),
    HostIrq(Irq),
    /// By the address of its handler.
    Nmi(u64),
    Pauser(Pauser),
    Freezer,
    Exit(ExitKind),
    SplitLock,
    Vcpu(VcpuIndex),
    GuestTask(Task),
    GuestIrq(Irq),
    HostDisk(DiskId),
    /// The cgroup is a position among those that the VM's I/O has to pass.
    IoLimit {
        disk: DiskId,
        cgroup: Option<usize>,
    },
    /// What a request went to, beyond the threads of its VMM: a task, or a device's interrupt.
    OutsideTask(Task),
    OutsideIrq(Irq),
    /// The same where nothing shows what.
    Outside,
}

/// Exits that are alike.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct ExitKind {
    pub(crate) reason: ExitReason,
    /// Never a page, of which there are too many.
    pub(crate) subject: Option<ExitSubject>,
    pub(crate) is_fault: bool,
    pub(crate) reaches_vmm: bool,
}

/// More evidence, which differs among the pieces of one finding.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Detail {
    None,
    /// The vCPU's thread slept there.
    Slept(StackIndex),
    /// The guest went on, or halted, while the host fetched a page for one of its tasks.
    AsyncFault,
    /// The culprit is a vCPU, in which this task ran.
    Inside(Task),
    /// This task sent the interrupt.
    SentBy(Task),
    /// What the thread did that the vCPU waited for.
    Holder(HolderState),
    /// This guest task was kept waiting.
    Waiter(Task),
    /// This thread serves the device, and was kept from running.
    Backend(Task),
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum HolderState {
    Running,
    WaitingBehind(Task),
    Asleep(Option<StackIndex>),
}
