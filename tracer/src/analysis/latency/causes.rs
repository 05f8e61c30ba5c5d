//! Divides the time of a wake-up among its causes.

use std::collections::VecDeque;

use crate::analysis::kvm::Nanos;
use crate::analysis::kvm::facts::Irq;
use crate::analysis::kvm::names::Reason;
use crate::analysis::kvm::roster::VcpuIndex;
use crate::analysis::kvm::state::{Holder, Slice, State};
use crate::format::ids::{Pid, Ticks};
use crate::format::number_map::NumberMap;

/// Why a task was not running at some moment.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Cause {
    GuestTask(Pid),
    GuestIrq(Irq),
    /// The guest is still on its way out of its idle task.
    GuestIdle,
    Exit(Option<Reason>),
    HostIrq(Irq),
    HostTask {
        pid: Pid,
        inside: Option<Pid>,
    },
    Throttled,
    /// The vCPU is halted, or its host CPU is coming out of idle.
    SlowToWake,
    Unknown,
}

impl Cause {
    fn of(slice: &Slice) -> Self {
        match (slice.state, slice.guest.irq, slice.guest.task) {
            (State::Guest, Some(irq), _) => Self::GuestIrq(irq),
            (State::Guest, None, Some(Pid(0))) => Self::GuestIdle,
            (State::Guest, None, Some(task)) => Self::GuestTask(task),
            (State::Guest | State::Unknown, ..) => Self::Unknown,
            (State::Host { irq: Some(irq), .. }, ..) => Self::HostIrq(irq),
            (State::Host { exit, .. } | State::Asleep { exit }, ..) => match exit {
                Some(reason) if reason.is_halt => Self::SlowToWake,
                None if slice.state == State::Asleep { exit } => Self::SlowToWake,
                _ => Self::Exit(exit),
            },
            (State::Waiting { behind, .. }, ..) => match behind {
                Holder::Task { pid, inside } => Self::HostTask { pid, inside },
                Holder::Idle => Self::SlowToWake,
                Holder::Throttled => Self::Throttled,
                Holder::Unknown => Self::Unknown,
            },
        }
    }
}

/// A time during which a wake-up depended on one vCPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Leg {
    pub(super) vcpu: Option<VcpuIndex>,
    pub(super) from: Ticks,
    pub(super) to: Ticks,
}

/// The time for each cause so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Parts(pub(super) Option<NumberMap<Cause, Nanos>>);

impl Parts {
    /// Adds what `slices`, which are in order, say about a leg.
    pub(super) fn add(&mut self, leg: Leg, slices: impl Iterator<Item = Slice>) {
        let slices = slices.take_while(|slice| slice.from < leg.to);
        for slice in slices.filter_map(|slice| slice.within(leg.from, leg.to)) {
            *self.0.get_or_insert_default().entry(Cause::of(&slice)).or_default() += slice.length();
        }
    }
}

/// The latest slices of one vCPU.
#[derive(Clone, Debug, Default)]
pub(super) struct History(pub(super) VecDeque<Slice>);

impl History {
    /// Those that end after `time`.
    pub(super) fn since(&self, time: Ticks) -> impl Iterator<Item = Slice> {
        self.0.range(self.0.partition_point(|slice| slice.to <= time)..).copied()
    }
}
