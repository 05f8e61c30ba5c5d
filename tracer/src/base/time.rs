//! Points in time, and lengths of time.
//!
//! Each machine stamps its events with a [`Timestamp`] of its own clock. Reading corrects those to
//! [`Ticks`] on one time line for all machines. [`Nanos`] is the time between two such points.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use serde::Serialize;

use super::ids::id;

id! {
    /// A point on a recording's time line, which for a guest's event is its host's clock. The unit
    /// is nanoseconds, unless the clock counts cycles at an unknown rate, or only counts events.
    Ticks(u64)
}
id! {
    /// A reading of one machine's trace clock, as its kernel stores it and in that clock's unit.
    Timestamp(u64)
}
id! {
    /// A reading of the clock that a kernel's timer runs on, in nanoseconds.
    Ktime(u64)
}

impl Ticks {
    /// No event is later.
    pub(crate) const MAX: Self = Self(u64::MAX);

    /// A later time, on a clock that counts nanoseconds. It saturates.
    #[inline]
    pub(crate) fn plus(self, length: Nanos) -> Self {
        Self(self.0.saturating_add(length.0))
    }

    /// An earlier one.
    #[inline]
    pub(crate) fn minus(self, length: Nanos) -> Self {
        Self(self.0.saturating_sub(length.0))
    }
}

impl Ktime {
    /// Whether it counts from 1970, and not from the boot.
    #[inline]
    pub(crate) fn is_wall_clock(self) -> bool {
        self.0 >= 1 << 59
    }

    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The start and the end of something, on one clock.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Bracket {
    pub(crate) from: Timestamp,
    pub(crate) to: Timestamp,
}

impl Bracket {
    pub(crate) fn at(time: Timestamp) -> Self {
        Self { from: time, to: time }
    }

    pub(crate) fn width(self) -> u64 {
        self.to.0.wrapping_sub(self.from.0)
    }
}

/// `CLOCK_MONOTONIC` read `mono` within this bracket of the trace clock.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Anchor {
    pub(crate) mono: u64,
    pub(crate) clock: Bracket,
}

impl Anchor {
    fn middle(&self) -> u64 {
        self.clock.from.0.midpoint(self.clock.to.0)
    }

    /// Interpolates between the anchors around a time. One before the first is before the recording.
    pub(crate) fn on_trace_clock(anchors: &[Self], mono: u64) -> Timestamp {
        let time = interpolate(anchors, mono, |anchor| (anchor.mono, anchor.middle()));
        Timestamp(time.unwrap_or(u64::from(mono != 0)))
    }

    /// The reverse. `None` for a time before the first anchor.
    pub(crate) fn on_monotonic_clock(anchors: &[Self], time: Timestamp) -> Option<u64> {
        interpolate(anchors, time.0, |anchor| (anchor.middle(), anchor.mono))
    }
}

/// `point` gives an anchor's reading of the clock of `time`, and that of the other.
fn interpolate(anchors: &[Anchor], time: u64, point: fn(&Anchor) -> (u64, u64)) -> Option<u64> {
    let after = anchors.partition_point(|anchor| point(anchor).0 <= time);
    let before = point(&anchors[after.checked_sub(1)?]);
    let Some(after) = anchors.get(after).map(point) else { return Some(before.1) };
    let passed = u128::from(after.1.saturating_sub(before.1));
    Some(before.1 + (passed * u128::from(time - before.0) / u128::from(after.0 - before.0)) as u64)
}

/// A duration. Its arithmetic saturates, since a file may hold any times at all.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(transparent)]
pub(crate) struct Nanos(pub(crate) u64);

impl Nanos {
    pub(crate) const ZERO: Self = Self(0);

    pub(crate) const fn millis(count: u64) -> Self {
        Self(count * 1_000_000)
    }

    /// From one time to a later one, on a clock that counts nanoseconds.
    #[inline]
    pub(crate) fn between(from: Ticks, to: Ticks) -> Self {
        Self(to.0.saturating_sub(from.0))
    }
}

impl Add for Nanos {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Nanos {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Nanos {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl AddAssign<&Self> for Nanos {
    #[inline]
    fn add_assign(&mut self, other: &Self) {
        *self += *other;
    }
}

impl Sum for Nanos {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::ZERO, Add::add)
    }
}

/// Three significant digits, and a unit.
impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, size) = match self.0 {
            0 => return f.write_str("0"),
            1..1000 => return write!(f, "{} ns", self.0),
            1000..999_500 => ("µs", 1e3),
            999_500..999_500_000 => ("ms", 1e6),
            _ => ("s", 1e9),
        };
        let value = self.0 as f64 / size;
        let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
        write!(f, "{value:.decimals$} {unit}")
    }
}

/// `part` as a percentage of `whole`. It is 0% or 100% only if that is exact.
pub(crate) fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        _ if part == 0 => "0%".into(),
        _ if part >= whole => "100%".into(),
        ..0.1 => "<0.1%".into(),
        share => format!("{:.1}%", share.min(99.9)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_three_digits() {
        let shown = [0, 999, 1000, 9_996, 50_240_000, 999_600, 1_234_000_000_000];
        assert_eq!(
            shown.map(|count| Nanos(count).to_string()),
            ["0", "999 ns", "1.00 µs", "10.0 µs", "50.2 ms", "1.00 ms", "1234 s"]
        );
    }

    #[test]
    fn a_share_is_never_rounded_to_all_or_nothing() {
        let shares = [0, 1, 50_000, 99_999, 100_000].map(|part| percent(part, 100_000));
        assert_eq!(shares, ["0%", "<0.1%", "50.0%", "99.9%", "100%"]);
    }
}
