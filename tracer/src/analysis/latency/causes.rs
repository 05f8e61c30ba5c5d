//! Divides the time of a wake-up among its causes.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::base::ids::VcpuIndex;
use crate::base::time::{Nanos, Ticks};
use crate::model::facts::Irq;
use crate::model::names::Reason;
use crate::model::state::{Holder, Limit, Pauser, Slice, State};
use crate::model::tasks::Task;

/// Why a task was not running at some moment.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Cause {
    GuestTask(Task),
    GuestIrq(Irq),
    /// The guest is still on its way out of its idle task.
    GuestIdle,
    Exit(Option<Reason>),
    HostIrq(Irq),
    HostTask {
        task: Task,
        inside: Option<Task>,
    },
    ForcedIdle,
    Throttled(Limit),
    Paused(Option<Pauser>),
    /// The vCPU's thread is still asleep in a halt.
    Halted,
    /// It is coming out of its halt, or its host CPU is coming out of idle.
    SlowToWake,
    Unknown,
}

impl Cause {
    fn of(slice: &Slice) -> Self {
        match (slice.state, slice.guest.irq, slice.guest.task) {
            (State::Guest, Some(irq), _) => Self::GuestIrq(irq),
            (State::Guest, None, Some(Task::IDLE)) => Self::GuestIdle,
            (State::Guest, None, Some(task)) => Self::GuestTask(task),
            (State::Guest | State::Unknown | State::Asleep { exit: None }, ..) => Self::Unknown,
            (State::Host { irq: Some(irq), .. }, ..) => Self::HostIrq(irq),
            (State::Host { exit: Some(reason), .. }, ..) if reason.is_halt => Self::SlowToWake,
            (State::Asleep { exit: Some(reason) }, ..) if reason.is_halt => Self::Halted,
            (State::Host { exit, .. } | State::Asleep { exit }, ..) => Self::Exit(exit),
            (State::Paused { by }, ..) => Self::Paused(by),
            (State::Waiting { behind, .. }, ..) => match behind {
                Holder::Task { task, inside, .. } => Self::HostTask { task, inside },
                Holder::Idle => Self::SlowToWake,
                Holder::ForcedIdle => Self::ForcedIdle,
                Holder::Throttled(limit) => Self::Throttled(limit),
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
pub(super) struct Parts(pub(super) Option<HashMap<Cause, Nanos>>);

impl Parts {
    /// Adds what `slices`, which are in order, say about a leg.
    pub(super) fn add(&mut self, leg: Leg, slices: impl Iterator<Item = Slice>) {
        let slices = slices.take_while(|slice| slice.from < leg.to);
        for slice in slices.filter_map(|slice| slice.within(leg.from, leg.to)) {
            self.charge(Cause::of(&slice), slice.length());
        }
    }

    pub(super) fn charge(&mut self, cause: Cause, time: Nanos) {
        if time > Nanos::ZERO {
            *self.0.get_or_insert_default().entry(cause).or_default() += time;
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
