//! Finds throttling by a cgroup's CPU limit in a file that has no events for it.
//!
//! Throttling ends when the cgroup's `sched_cfs_period_timer` refills its quota, but every limited
//! cgroup has such a timer, and the event does not say whose it is. So a timer proves nothing by
//! itself. The proof is a CPU that chose to idle while the vCPU was runnable, and stopped idling
//! for a timer that can only be the vCPU's own. Where a wait merely looks throttled, neither a limit
//! nor the task that ran is to blame.

use foldhash::HashMap;

use super::state::{Slice, WaitCause};
use crate::base::time::{Nanos, Ticks};

/// A CPU does not take this long to come out of idle.
pub(super) const SLOWEST_WAKING: Nanos = Nanos::millis(2);

/// A task does not keep a CPU from an equal for this long, even with a tick of 100 Hz. So a vCPU
/// whose quota has been refilled runs within this time.
const LONGEST_TURN: Nanos = Nanos::millis(15);

/// The bound on `suspicion`, so that a few waits of the other kind reverse it.
const MEMORY: i8 = 3;

/// More limited cgroups than a host has. A table that has grown to this size starts afresh.
const MOST_TIMERS: usize = 1 << 14;

/// What was noticed during one wait.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WaitEvidence {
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
pub(super) struct SuspectedThrottling {
    pub(super) until: Ticks,
    /// From when on that part is proven to be throttled.
    pub(super) proven_from: Option<Ticks>,
}

/// What the waits of one vCPU have shown so far.
#[derive(Clone, Debug, Default)]
pub(super) struct ThrottleHistory {
    /// The timer of its own cgroup.
    own: Option<u64>,
    /// The timers that may have ended its last idle wait.
    suspects: Vec<u64>,
    /// Goes up for each long wait that ends with a refill, and down for each that does not.
    suspicion: i8,
}

impl ThrottleHistory {
    /// Judges the wait that consists of `slices`.
    pub(super) fn judge(
        &mut self,
        slices: &[Slice],
        evidence: WaitEvidence,
        refills: &Refills,
    ) -> Option<SuspectedThrottling> {
        let (start, end) = (slices.first()?.from, slices.last()?.to);
        let fired = refills.since(start);
        let idle = || slices.iter().filter(|slice| slice.wait_cause() == Some(WaitCause::Idle));
        let idle_until = idle().next_back().map_or(start, |slice| slice.to);
        let may_have_ended = |refill: &&Refill| {
            Nanos::between(refill.at, end) <= LONGEST_TURN
                && Nanos::between(refill.at, idle_until) <= SLOWEST_WAKING
        };
        let own = fired.iter().find(|refill| Some(refill.timer) == self.own);

        if let Some(passed_over) = evidence.passed_over {
            let ending = || fired.iter().filter(may_have_ended).filter(|r| r.at > passed_over);
            let mut likely = ending().filter(|refill| match self.own {
                Some(own) => refill.timer == own,
                None => self.suspects.contains(&refill.timer) || fired.len() == 1 && refill.once,
            });
            let proof = match (likely.next(), likely.next()) {
                (Some(&only), None) => Some(only),
                _ => None,
            };
            self.suspects = ending().map(|refill| refill.timer).collect();
            if let Some(refill) = proof {
                self.own = Some(refill.timer);
            }
            let unproven = ending().next_back().map(|refill| refill.at);
            return Some(match proof {
                Some(refill) => {
                    SuspectedThrottling { until: refill.at, proven_from: Some(passed_over) }
                }
                None => SuspectedThrottling {
                    until: idle_until.max(unproven.unwrap_or(start)),
                    proven_from: None,
                },
            });
        }
        // A vCPU that is woken while it is throttled finds its CPU idle already.
        if idle().map(Slice::length).sum::<Nanos>() >= SLOWEST_WAKING
            && let Some(refill) = own.filter(may_have_ended)
        {
            return Some(SuspectedThrottling {
                until: refill.at,
                proven_from: idle().next().map(|s| s.from),
            });
        }
        let ending = fired.iter().filter(may_have_ended).rfind(|refill| refill.once);
        let is_long = !evidence.behind_realtime && longest_turn(slices) >= LONGEST_TURN;
        if is_long {
            let vote = if ending.is_some() { 1 } else { -1 };
            self.suspicion = (self.suspicion + vote).clamp(-MEMORY, MEMORY);
        }
        let suspect = if self.suspicion > 0 { own.or(ending).or(fired.last()) } else { own };
        suspect.map(|refill| SuspectedThrottling { until: refill.at, proven_from: None })
    }
}

/// The most time that any one task had.
fn longest_turn(slices: &[Slice]) -> Nanos {
    if slices.iter().map(Slice::length).sum::<Nanos>() < LONGEST_TURN {
        return Nanos::ZERO;
    }
    let turn = |slice: &Slice| match slice.wait_cause()? {
        WaitCause::Task { task, .. } => Some((task, slice.length())),
        _ => None,
    };
    let mut turns: Vec<_> = slices.iter().filter_map(turn).collect();
    turns.sort_unstable();
    let totals = turns.chunk_by(|a, b| a.0 == b.0).map(|own| own.iter().map(|turn| turn.1).sum());
    totals.max().unwrap_or_default()
}
