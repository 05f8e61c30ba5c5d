//! Divides the time of a wake-up among its causes.

use foldhash::HashMap;

use crate::analysis::engine::{Cause, Detail, Piece};
use crate::base::ids::VcpuIndex;
use crate::base::time::{Nanos, Ticks};
use crate::model::decode::Irq;
use crate::model::names::ExitReason;
use crate::model::state::{Limit, Pauser, VcpuState, WaitCause};
use crate::model::tasks::Task;

/// Why a task was not running at some moment.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum DelayCause {
    GuestTask(Task),
    GuestIrq(Irq),
    /// The guest is still on its way out of its idle task.
    GuestIdle,
    /// With what made it take its time, if the engine knows more than that it was an exit.
    Exit(Option<ExitReason>, Option<Cause>),
    HostIrq(Irq),
    HostTask {
        task: Task,
        inside: Option<Task>,
        id: Cause,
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

impl DelayCause {
    fn of(piece: &Piece) -> Self {
        let slice = &piece.slice;
        // Another task's fault does not delay this one.
        let cause = piece
            .blame()
            .filter(|blame| blame.detail != Detail::AsyncFault)
            .map(|blame| blame.cause);
        match (slice.state, slice.guest.irq, slice.guest.task) {
            (VcpuState::Guest, Some(irq), _) => Self::GuestIrq(irq),
            (VcpuState::Guest, None, Some(Task::IDLE)) => Self::GuestIdle,
            (VcpuState::Guest, None, Some(task)) => Self::GuestTask(task),
            (VcpuState::Guest | VcpuState::Unknown | VcpuState::Asleep { exit: None }, ..) => {
                Self::Unknown
            }
            (VcpuState::Host { irq: Some(irq), .. }, ..) => Self::HostIrq(irq),
            (VcpuState::Host { exit: Some(reason), .. }, ..) if reason.is_halt => Self::SlowToWake,
            (VcpuState::Asleep { exit: Some(reason) }, ..) if reason.is_halt => Self::Halted,
            (VcpuState::Host { exit, .. } | VcpuState::Asleep { exit }, ..) => Self::Exit(
                exit,
                cause.filter(|cause| {
                    !matches!(cause, Cause::Exits | Cause::Unknown | Cause::Interrupt)
                }),
            ),
            (VcpuState::Paused { by }, ..) => Self::Paused(by),
            (VcpuState::Waiting { behind, .. }, ..) => match behind {
                WaitCause::Task { task, inside, .. } => {
                    Self::HostTask { task, inside, id: cause.unwrap_or(Cause::HostTask) }
                }
                WaitCause::Idle => Self::SlowToWake,
                WaitCause::ForcedIdle => Self::ForcedIdle,
                WaitCause::Throttled(limit) => Self::Throttled(limit),
                WaitCause::Unknown => Self::Unknown,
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
pub(super) struct TimeByCause(pub(super) Option<HashMap<DelayCause, Nanos>>);

impl TimeByCause {
    /// Adds what `pieces`, which are in order, say about a leg.
    pub(super) fn add(&mut self, leg: Leg, pieces: impl Iterator<Item = Piece>) {
        let pieces = pieces.take_while(|piece| piece.slice.from < leg.to);
        for piece in pieces.filter_map(|piece| piece.within(leg.from, leg.to)) {
            self.charge(DelayCause::of(&piece), piece.length());
        }
    }

    pub(super) fn charge(&mut self, cause: DelayCause, time: Nanos) {
        if time > Nanos::ZERO {
            *self.0.get_or_insert_default().entry(cause).or_default() += time;
        }
    }
}
