//! Holds one guest CPU's events against the times at which its thread was in the guest.
//!
//! The thread's KVM events cut time into stretches. One that starts with `kvm_entry` is a window,
//! even if it ends with another: Linux 6.1 on AMD records no exit that takes the fast path. A guest
//! event in any other stretch is misplaced by at least its distance to the nearer end.

use crate::base::time::{Nanos, Ticks};
use crate::model::stats::Histogram;

/// How many times of one stretch are kept. Beyond that they are sampled, and the count stays exact.
const MOST_KEPT: usize = 4096;

/// What has been found for one guest.
#[derive(Clone, Debug, Default)]
pub(super) struct WindowCounts {
    pub(super) judged: u64,
    pub(super) outside: u64,
    /// Of the events outside, to the nearest window.
    pub(super) distances: Histogram,
}

/// A `kvm_entry` or a `kvm_exit`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub(super) time: Ticks,
    pub(super) enters: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct WindowChecker {
    /// How the current stretch began, unless the host has lost events since.
    start: Option<Edge>,
    events: u64,
    outside: u64,
    /// The time of every 2^`thinning`th event outside.
    kept: Vec<Ticks>,
    thinning: u32,
}

impl WindowChecker {
    #[inline]
    pub(super) fn guest_event(&mut self, time: Ticks) {
        self.events += 1;
        if self.start.is_none_or(|start| start.enters || start.time == time) {
            return;
        }
        if self.outside.is_multiple_of(1 << self.thinning) {
            self.kept.push(time);
        }
        self.outside += 1;
        if self.kept.len() == MOST_KEPT {
            self.kept = self.kept.iter().copied().step_by(2).collect();
            self.thinning += 1;
        }
    }

    #[inline]
    pub(super) fn edge(&mut self, end: Edge, windows: &mut WindowCounts) {
        if let Some(start) = self.start.filter(|start| start.enters || end.enters) {
            windows.judged += self.events;
            windows.outside += self.outside;
            for &time in &self.kept {
                let distance = Nanos::between(start.time, time).min(Nanos::between(time, end.time));
                windows.distances.add(distance, 1 << self.thinning);
            }
        }
        self.forget();
        self.start = Some(end);
    }

    /// Gives up on the current stretch, unless it is a window.
    pub(super) fn forget_if_outside(&mut self) {
        if self.start.is_some_and(|start| !start.enters) {
            self.forget();
        }
    }

    /// Gives up on the current stretch.
    pub(super) fn forget(&mut self) {
        (self.start, self.events, self.outside, self.thinning) = (None, 0, 0, 0);
        self.kept.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character is 10 ns: `[` enters, `]` exits, `g` is a guest event and `?` a loss.
    fn checker(story: &str) -> (u64, u64, Option<u64>) {
        let (mut checker, mut windows) = (WindowChecker::default(), WindowCounts::default());
        for (step, sign) in (0..).zip(story.chars()) {
            let time = Ticks(step * 10);
            match sign {
                '[' | ']' => checker.edge(Edge { time, enters: sign == '[' }, &mut windows),
                'g' => checker.guest_event(time),
                '?' => checker.forget(),
                _ => {}
            }
        }
        (windows.judged, windows.outside, windows.distances.max().map(|worst| worst.0))
    }

    #[test]
    fn only_events_between_two_kvm_events_are_judged() {
        assert_eq!(checker("g[gg]  [g]g"), (3, 0, None));
        assert_eq!(checker("]g  g [g"), (2, 2, Some(20)));
        assert_eq!(checker("[g[g]"), (2, 0, None));
        assert_eq!(checker("]g]g?g[g]"), (1, 0, None));
    }

    #[test]
    fn a_long_stretch_is_counted_exactly() {
        let (judged, outside, worst) = checker(&format!("]{}[", "g".repeat(99_999)));
        assert_eq!((judged, outside), (99_999, 99_999));
        assert!((499_500..=500_000).contains(&worst.unwrap()));
    }
}
