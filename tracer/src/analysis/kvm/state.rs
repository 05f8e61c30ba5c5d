//! What the model tells an analysis: each vCPU's time as slices, waits and exits.

use super::Nanos;
use super::facts::Irq;
use super::names::Reason;
use super::subject::Subject;
use crate::format::ids::{Pid, Ticks};

/// What a vCPU's thread is doing.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum State {
    /// The recording does not say: it has only just begun, or has lost events.
    Unknown,
    Guest,
    /// On a CPU, between an exit and the next entry. The exit may be from before the recording.
    Host {
        exit: Option<Reason>,
        irq: Option<Irq>,
    },
    Asleep {
        exit: Option<Reason>,
    },
    /// Runnable, after being woken or else preempted. This is steal.
    Waiting {
        woken: bool,
        behind: Holder,
    },
}

/// What keeps a runnable vCPU from its CPU.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Holder {
    /// If it is a vCPU of a recorded guest, `inside` is the task that runs there.
    Task {
        pid: Pid,
        inside: Option<Pid>,
    },
    /// Nothing: the CPU is still coming out of idle.
    Idle,
    /// The CPU limit of its cgroup.
    Throttled,
    Unknown,
}

/// What a CPU is running.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Activity {
    pub(crate) task: Option<Pid>,
    pub(crate) irq: Option<Irq>,
}

/// A stretch in which nothing about a vCPU changes. Its slices follow each other without a gap.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Slice {
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    pub(crate) state: State,
    /// What the guest runs on this vCPU, or would run.
    pub(crate) guest: Activity,
}

impl Slice {
    #[inline]
    pub(crate) fn length(&self) -> Nanos {
        Nanos::between(self.from, self.to)
    }

    /// Its part between two times, if it has one.
    #[inline]
    pub(crate) fn within(&self, from: Ticks, to: Ticks) -> Option<Self> {
        let (from, to) = (self.from.max(from), self.to.min(to));
        (from < to).then_some(Self { from, to, ..*self })
    }
}

/// From one `kvm_exit` to the next `kvm_entry`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exit {
    pub(crate) time: Ticks,
    pub(crate) reason: Reason,
    /// Of the guest's instruction.
    pub(crate) address: u64,
    pub(crate) task: Option<Pid>,
    pub(crate) subject: Option<Subject>,
    pub(crate) on_cpu: Nanos,
    /// The part of `on_cpu` that went into host interrupts.
    pub(crate) interrupts: Nanos,
    /// The part of `on_cpu` that went into halt polling.
    pub(crate) polling: Nanos,
    pub(crate) asleep: Nanos,
    pub(crate) waiting: Nanos,
    /// False if the end of the recording or a loss cut it short.
    pub(crate) complete: bool,
}
