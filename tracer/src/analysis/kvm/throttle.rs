//! Tells waiting for a cgroup's CPU limit from waiting for another task.
//!
//! No tracepoint reports throttling, so it is recognised by its marks. It ends when the timer
//! `sched_cfs_period_timer` refills the quota. And while it lasts the scheduler passes the vCPU
//! over: the CPU idles, or one ordinary task keeps it for longer than a fair share. The first is
//! proof. The second also happens to a vCPU of low weight, while some other cgroup's timer may fire
//! by chance; so it counts only as long as most such waits end right after the timer.

use super::Nanos;
use super::state::{Holder, Slice, State};
use crate::format::ids::Ticks;

/// No shorter wait is looked into.
pub(super) const SHORTEST: Nanos = Nanos(500_000);

/// A CPU does not take this long to come out of idle.
const SLOWEST_WAKING: Nanos = Nanos::millis(2);

/// A task does not keep a CPU from an equal for this long, even with a tick of 100 Hz. So a vCPU
/// whose quota has been refilled runs within this time.
const LONGEST_TURN: Nanos = Nanos::millis(15);

/// How many waits it takes to turn the verdict on a vCPU around.
const MEMORY: i8 = 3;

/// What was noticed during one wait.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Clues {
    /// Its CPU chose to go idle.
    pub(super) passed_over: bool,
    /// A real-time task ran, which explains any wait.
    pub(super) realtime: bool,
}

/// What is known of the period timers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refill {
    /// The last time that one fired during the wait.
    At(Ticks),
    None,
    /// They were not recorded, or the wait is not over.
    Unknown,
}

/// The running verdict on one vCPU: above zero, it is held to a limit.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Throttle(i8);

impl Throttle {
    /// Until when the wait that consists of `slices` was throttled, if it was.
    pub(super) fn until(
        &mut self,
        slices: &[Slice],
        clues: Clues,
        refill: Refill,
    ) -> Option<Ticks> {
        let end = slices.last()?.to;
        let is_idle = |slice: &&Slice| holder(slice) == Holder::Idle;
        let last_idle = slices.iter().rfind(is_idle).filter(|_| clues.passed_over).map(|s| s.to);
        let at = match refill {
            Refill::At(at) => Some(at),
            // Another CPU's unused quota, or a change of the limit, can end throttling too.
            Refill::None if self.0 > 0 && clues.passed_over => return last_idle,
            Refill::None => None,
            Refill::Unknown => return last_idle,
        };
        let released = at.filter(|&at| Nanos::between(at, end) <= LONGEST_TURN);
        let before = |slice: &Slice| slice.within(Ticks(0), at?).map(|part| part.length());
        let idle: Nanos = slices.iter().filter(is_idle).filter_map(before).sum();
        if at.is_some() && clues.passed_over || released.is_some() && idle >= SLOWEST_WAKING {
            self.0 = MEMORY;
            return at;
        }
        if clues.realtime {
            return None;
        }
        if longest_turn(slices) >= LONGEST_TURN {
            self.0 = (self.0 + if released.is_some() { 1 } else { -1 }).clamp(-MEMORY, MEMORY);
        }
        at.filter(|_| self.0 > 0)
    }
}

fn holder(slice: &Slice) -> Holder {
    match slice.state {
        State::Waiting { behind: Holder::Task { pid, .. }, .. } => {
            Holder::Task { pid, inside: None }
        }
        State::Waiting { behind, .. } => behind,
        _ => Holder::Unknown,
    }
}

/// The most time that any one task had.
fn longest_turn(slices: &[Slice]) -> Nanos {
    if slices.iter().map(Slice::length).sum::<Nanos>() < LONGEST_TURN {
        return Nanos::ZERO;
    }
    let mut turns: Vec<_> = slices.iter().map(|slice| (holder(slice), slice.length())).collect();
    turns.retain(|(holder, _)| matches!(holder, Holder::Task { .. }));
    turns.sort_unstable();
    let totals = turns.chunk_by(|a, b| a.0 == b.0).map(|own| own.iter().map(|turn| turn.1).sum());
    totals.max().unwrap_or_default()
}
