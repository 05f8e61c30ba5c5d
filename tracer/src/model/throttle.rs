//! Finds throttling by a cgroup's CPU limit in a file that has no events for it.
//!
//! Throttling ends when the cgroup's `sched_cfs_period_timer` refills its quota, but every limited
//! cgroup has such a timer, and the event does not say whose it is. So a timer proves nothing by
//! itself. The proof is a CPU that chose to idle while the vCPU was runnable, and stopped idling
//! for a timer that can only be the vCPU's own. Where a wait merely looks throttled, neither a limit
//! nor the task that ran is to blame.

use foldhash::HashMap;

use super::state::{Holder, Slice};
use crate::base::time::{Nanos, Ticks};

/// A CPU does not take this long to come out of idle.
pub(super) const SLOWEST_WAKING: Nanos = Nanos::millis(2);

/// A task does not keep a CPU from an equal for this long, even with a tick of 100 Hz. So a vCPU
/// whose quota has been refilled runs within this time.
const LONGEST_TURN: Nanos = Nanos::millis(15);

/// How many waits it takes to turn the suspicion of a vCPU around.
const MEMORY: i8 = 3;

/// More limited cgroups than a host has. A table that has grown to this size starts afresh.
const MOST_TIMERS: usize = 1 << 14;

/// What was noticed during one wait.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Clues {
    /// When its CPU first chose to go idle.
    pub(super) passed_over: Option<Ticks>,
    /// A real-time task ran, which explains any wait.
    pub(super) behind_realtime: bool,
}

/// The last two times that each period timer fired, by its address.
#[derive(Debug, Default)]
pub(super) struct Refills(HashMap<u64, (Ticks, Ticks)>);

impl Refills {
    pub(super) fn add(&mut self, timer: u64, time: Ticks) {
        if self.0.len() >= MOST_TIMERS {
            self.0.clear();
        }
        let (before, last) = self.0.entry(timer).or_default();
        *before = std::mem::replace(last, time);
    }

    fn since(&self, time: Ticks) -> Vec<Refill> {
        let fired = self.0.iter().filter(|(_, (_, last))| *last > time);
        let mut fired: Vec<_> = fired
            .map(|(&timer, &(before, at))| Refill { at, timer, once: before <= time })
            .collect();
        fired.sort_unstable();
        fired
    }
}

/// The last time that one timer fired during a wait.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
struct Refill {
    at: Ticks,
    timer: u64,
    /// It did not fire earlier in the wait.
    once: bool,
}

/// The first part of a wait, which cannot be put down to the tasks that ran.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    pub(super) until: Ticks,
    /// From when on that part is proven to be throttled.
    pub(super) proven_from: Option<Ticks>,
}

/// What the waits of one vCPU have shown so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Marks {
    /// The timer of its own cgroup.
    own: Option<u64>,
    /// The timers that may have ended its last idle wait.
    suspects: Vec<u64>,
    /// Above zero, its long waits tend to end with a refill.
    suspicion: i8,
}

impl Marks {
    /// Judges the wait that consists of `slices`.
    pub(super) fn judge(
        &mut self,
        slices: &[Slice],
        clues: Clues,
        refills: &Refills,
    ) -> Option<Verdict> {
        let (start, end) = (slices.first()?.from, slices.last()?.to);
        let fired = refills.since(start);
        let idle = || slices.iter().filter(|slice| slice.holder() == Some(Holder::Idle));
        let idle_until = idle().next_back().map_or(start, |slice| slice.to);
        let may_have_ended = |refill: &&Refill| {
            Nanos::between(refill.at, end) <= LONGEST_TURN
                && Nanos::between(refill.at, idle_until) <= SLOWEST_WAKING
        };
        let own = fired.iter().find(|refill| Some(refill.timer) == self.own);

        if let Some(passed_over) = clues.passed_over {
            let ending = || fired.iter().filter(may_have_ended).filter(|r| r.at > passed_over);
            let mut likely = ending().filter(|refill| match self.own {
                Some(own) => refill.timer == own,
                None => self.suspects.contains(&refill.timer) || fired.len() == 1 && refill.once,
            });
            let proof = likely.next().filter(|_| likely.next().is_none()).copied();
            self.suspects = ending().map(|refill| refill.timer).collect();
            self.own = proof.map(|refill| refill.timer).or(self.own);
            let unproven = self.suspects.first().and(ending().next_back()).map(|r| r.at);
            return Some(match proof {
                Some(refill) => Verdict { until: refill.at, proven_from: Some(passed_over) },
                None => {
                    Verdict { until: idle_until.max(unproven.unwrap_or(start)), proven_from: None }
                }
            });
        }
        // A vCPU that is woken while it is throttled finds its CPU idle already.
        if idle().map(Slice::length).sum::<Nanos>() >= SLOWEST_WAKING
            && let Some(refill) = own.filter(may_have_ended)
        {
            return Some(Verdict { until: refill.at, proven_from: idle().next().map(|s| s.from) });
        }
        let ending = fired.iter().filter(may_have_ended).rfind(|refill| refill.once);
        let is_long = !clues.behind_realtime && longest_turn(slices) >= LONGEST_TURN;
        if is_long {
            let vote = if ending.is_some() { 1 } else { -1 };
            self.suspicion = (self.suspicion + vote).clamp(-MEMORY, MEMORY);
        }
        let suspect = own.or(ending.or(fired.last()).filter(|_| self.suspicion > 0));
        suspect.map(|refill| Verdict { until: refill.at, proven_from: None })
    }
}

/// The most time that any one task had.
fn longest_turn(slices: &[Slice]) -> Nanos {
    if slices.iter().map(Slice::length).sum::<Nanos>() < LONGEST_TURN {
        return Nanos::ZERO;
    }
    let turn = |slice: &Slice| match slice.holder()? {
        Holder::Task { task, .. } => Some((task, slice.length())),
        _ => None,
    };
    let mut turns: Vec<_> = slices.iter().filter_map(turn).collect();
    turns.sort_unstable();
    let totals = turns.chunk_by(|a, b| a.0 == b.0).map(|own| own.iter().map(|turn| turn.1).sum());
    totals.max().unwrap_or_default()
}
