//! What the model tells an analysis: each vCPU's time as slices, waits and exits.

use serde::Serialize;

use super::cgroups::CgroupIndex;
use super::decode::Irq;
use super::names::ExitReason;
use super::subject::ExitSubject;
use super::tasks::Task;
use crate::base::ids::VcpuIndex;
use crate::base::time::{Nanos, Ticks};

/// What a vCPU's thread is doing.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum VcpuState {
    /// The recording does not say: it has only just begun, has lost events, or contradicts itself.
    Unknown,
    Guest,
    /// On a CPU, between an exit and the next entry. The exit may be from before the recording.
    Host {
        exit: Option<ExitReason>,
        irq: Option<Irq>,
    },
    Asleep {
        exit: Option<ExitReason>,
    },
    /// Held on purpose. A trace does not tell a VMM's monitor or API from a freezer.
    Paused {
        by: Option<Pauser>,
    },
    /// Runnable, after being woken or else preempted. This is steal.
    Waiting {
        woken: bool,
        behind: WaitCause,
    },
}

/// A state without its details.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum StateKind {
    Guest,
    Exit,
    Asleep,
    Paused,
    Steal,
    Unknown,
}

impl StateKind {
    /// Without KVM's events, the first two cannot be told apart.
    pub(crate) fn name(self, has_kvm: bool) -> &'static str {
        match self {
            Self::Guest | Self::Exit if !has_kvm => "running",
            Self::Guest => "guest",
            Self::Exit => "exit",
            Self::Asleep => "asleep",
            Self::Paused => "paused",
            Self::Steal => "steal",
            Self::Unknown => "unknown",
        }
    }
}

impl VcpuState {
    #[inline]
    pub(crate) fn kind(self) -> StateKind {
        match self {
            Self::Unknown => StateKind::Unknown,
            Self::Guest => StateKind::Guest,
            Self::Host { .. } => StateKind::Exit,
            Self::Asleep { .. } => StateKind::Asleep,
            Self::Paused { .. } => StateKind::Paused,
            Self::Waiting { .. } => StateKind::Steal,
        }
    }

    /// The reason of the exit that it is in, or sleeps in.
    #[inline]
    pub(crate) fn exit(self) -> Option<ExitReason> {
        match self {
            Self::Host { exit, .. } | Self::Asleep { exit } => exit,
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pauser {
    Signal,
    Debugger,
}

/// What keeps a runnable vCPU from its CPU.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum WaitCause {
    /// If it is a vCPU of a recorded guest, `inside` is the task that runs there.
    Task {
        task: Task,
        cgroup: Option<CgroupIndex>,
        inside: Option<Task>,
    },
    /// Nothing: the CPU is still coming out of idle.
    Idle,
    /// Core scheduling keeps the CPU idle, for a task on another thread of its core.
    ForcedIdle,
    Throttled(Limit),
    Unknown,
}

/// A limit on the CPU time of a vCPU's thread.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Limit {
    /// That of its cgroup or one above it, which the file may not name.
    Cgroup(Option<CgroupIndex>),
    /// The share of a CPU that the kernel keeps from real-time tasks, or a deadline task's runtime.
    RealTime,
}

/// What a CPU is running.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct CpuActivity {
    pub(crate) task: Option<Task>,
    pub(crate) irq: Option<Irq>,
}

/// A stretch in which nothing about a vCPU changes. Its slices follow each other without a gap.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Slice {
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    pub(crate) state: VcpuState,
    /// What the guest runs on this vCPU, or would run.
    pub(crate) guest: CpuActivity,
    /// If it waits for a CPU that has no task, the device's or soft interrupt that this is busy with.
    pub(crate) idle_irq: Option<Irq>,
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

    /// What it waits behind, if it is part of a wait.
    pub(super) fn wait_cause(&self) -> Option<WaitCause> {
        match self.state {
            VcpuState::Waiting { behind, .. } => Some(behind),
            _ => None,
        }
    }
}

/// From leaving the guest to the next `kvm_entry`. Its times are those within the chosen range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exit {
    pub(crate) vcpu: VcpuIndex,
    pub(crate) time: Ticks,
    pub(crate) reason: ExitReason,
    /// Of the guest's instruction.
    pub(crate) address: Option<u64>,
    pub(crate) task: Option<Task>,
    pub(crate) subject: Option<ExitSubject>,
    pub(crate) on_cpu: Nanos,
    /// The part of `on_cpu` that went into host interrupts.
    pub(crate) interrupts: Nanos,
    /// The part of `on_cpu` that went into halt polling.
    pub(crate) polling: Nanos,
    pub(crate) asleep: Nanos,
    pub(crate) waiting: Nanos,
    pub(crate) paused: Nanos,
    /// False if the range, the end of the recording or a loss cut it short.
    pub(crate) complete: bool,
}

impl Exit {
    #[inline]
    pub(super) fn new(vcpu: VcpuIndex, time: Ticks, task: Option<Task>) -> Self {
        Self {
            vcpu,
            time,
            reason: ExitReason::UNTRACED,
            address: None,
            task,
            subject: None,
            on_cpu: Nanos::ZERO,
            interrupts: Nanos::ZERO,
            polling: Nanos::ZERO,
            asleep: Nanos::ZERO,
            waiting: Nanos::ZERO,
            paused: Nanos::ZERO,
            complete: false,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, slice: &Slice) {
        match slice.state {
            VcpuState::Host { irq, .. } => {
                self.on_cpu += slice.length();
                if irq.is_some() {
                    self.interrupts += slice.length();
                }
            }
            VcpuState::Asleep { .. } => self.asleep += slice.length(),
            VcpuState::Waiting { .. } => self.waiting += slice.length(),
            VcpuState::Paused { .. } => self.paused += slice.length(),
            VcpuState::Unknown | VcpuState::Guest => {}
        }
    }
}
