//! Finds the clock offsets that put one guest CPU's events inside its windows.
//!
//! Each event rules out the offsets that would move it between an exit and the next entry. What
//! remains is a set of intervals, and since exits are irregular, the wrong ones soon vanish. When
//! drift empties the set, the offset so far is settled, and a new segment starts near it.
//!
//! All times are raw ticks, as `i128` so that no file can overflow them.

use std::collections::VecDeque;

/// The clocks' rates differ by at most one part in this many. NTP slews by up to half of that.
const DRIFT: i128 = 1000;

/// A search that has to follow more intervals than this is given up.
const MOST_INTERVALS: usize = 1 << 20;

/// The least and the greatest of a run of values.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Interval {
    pub(super) low: i128,
    pub(super) high: i128,
}

impl Interval {
    pub(super) fn around(middle: i128, reach: i128) -> Self {
        Self { low: middle - reach, high: middle + reach }
    }

    fn distance(self, to: i128) -> i128 {
        (self.low - to).max(to - self.high).max(0)
    }
}

/// Guest times that share one offset.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub(super) times: Interval,
    pub(super) offset: i128,
    /// How far from `offset` the windows would still allow it to be.
    pub(super) leeway: i128,
}

/// The search for one CPU.
#[derive(Clone, Debug, Default)]
pub(super) struct Fit {
    /// Each from an exit to the next entry, in order. Both ends count as inside the guest.
    gaps: VecDeque<Interval>,
    /// The offsets that fit the current segment, in rising order.
    candidates: Vec<Interval>,
    spare: Vec<Interval>,
    current: Option<Interval>,
    /// Of several intervals that fit, the one nearest to this is taken.
    favourite: i128,
    pub(super) segments: Vec<Segment>,
    /// Events that no offset within reach can place.
    pub(super) unplaced: u64,
    /// Whether any event has ruled anything out.
    pub(super) informed: bool,
    pub(super) overwhelmed: bool,
}

impl Fit {
    pub(super) fn add_gap(&mut self, gap: Interval, forget_before: i128) {
        while self.gaps.pop_front_if(|old| old.high < forget_before).is_some() {}
        if gap.low < gap.high && self.gaps.back().is_none_or(|last| last.high <= gap.low) {
            self.gaps.push_back(gap);
        }
    }

    /// Takes the next event. The gaps must be known for all offsets within `reach`.
    pub(super) fn add_event(&mut self, time: i128, reach: Interval) {
        if self.overwhelmed {
            return;
        }
        if let Some(times) = self.current {
            if self.narrow(time, reach) {
                self.current = Some(Interval { high: time.max(times.high), ..times });
                return;
            }
            self.settle();
        }
        let start = match self.segments.last() {
            Some(last) => {
                let near =
                    Interval::around(last.offset, last.leeway + (time - last.times.low) / DRIFT);
                // A step back must not put this event before the last.
                Interval { low: near.low.max(last.offset - (time - last.times.high)), ..near }
            }
            None => {
                self.favourite = reach.low.midpoint(reach.high);
                reach
            }
        };
        self.candidates = vec![start];
        if self.narrow(time, reach) {
            self.current = Some(Interval::around(time, 0));
        } else {
            self.unplaced += 1;
        }
    }

    /// Keeps the candidates that fit this event too, unless there are none.
    fn narrow(&mut self, time: i128, reach: Interval) -> bool {
        self.spare.clear();
        for candidate in &self.candidates {
            let (mut low, high) = (candidate.low.max(reach.low), candidate.high.min(reach.high));
            let first = self.gaps.partition_point(|gap| gap.high <= time + low);
            for gap in self.gaps.range(first..).take_while(|gap| gap.low < time + high) {
                if low <= gap.low - time {
                    self.spare.push(Interval { low, high: gap.low - time });
                }
                low = gap.high - time;
                self.informed = true;
            }
            if low <= high {
                self.spare.push(Interval { low, high });
            }
            self.overwhelmed |= self.spare.len() > MOST_INTERVALS;
            if self.overwhelmed {
                return true;
            }
        }
        let any = !self.spare.is_empty();
        if any {
            std::mem::swap(&mut self.candidates, &mut self.spare);
        }
        any
    }

    /// Ends the current segment.
    pub(super) fn settle(&mut self) {
        let all = &self.candidates;
        let best = all.iter().min_by_key(|candidate| candidate.distance(self.favourite));
        if let (Some(times), Some(best)) = (self.current.take(), best) {
            let offset = best.low.midpoint(best.high);
            let leeway = (offset - all[0].low).max(all[all.len() - 1].high - offset);
            self.segments.push(Segment { times, offset, leeway });
            self.favourite = offset;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A vCPU's rounds: how long it is in the guest, where in that its event lies, how long out.
    fn rounds() -> impl Strategy<Value = Vec<(i128, i128, i128)>> {
        prop::collection::vec((5_000..50_000i128, 10..90i128, 5_000..2_000_000i128), 300..600)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(4), ..Default::default()
        })]

        #[test]
        fn the_offset_is_found_through_drift(
            rounds in rounds(),
            offset in -1_500_000..1_500_000i128,
            parts_per_million in -200..200i128,
        ) {
            let (mut fit, mut events, mut now) = (Fit::default(), Vec::new(), 10_000_000);
            for (inside, percent, outside) in rounds {
                let host = now + inside * percent / 100;
                events.push((host - offset - host * parts_per_million / 1_000_000, host));
                fit.add_gap(Interval { low: now + inside, high: now + inside + outside }, 0);
                now += inside + outside;
            }
            for &(guest, _) in &events {
                fit.add_event(guest, Interval::around(0, 2_000_000));
            }
            fit.settle();
            prop_assert_eq!(fit.unplaced, 0);
            let mut previous = 0;
            for (guest, host) in events {
                let segment = fit.segments.iter().rfind(|s| s.times.low <= guest).unwrap();
                let placed = guest + segment.offset;
                prop_assert!(placed >= previous && (placed - host).abs() < 50_000);
                prop_assert!(fit.gaps.iter().all(|gap| placed <= gap.low || gap.high <= placed));
                previous = placed;
            }
        }
    }
}
