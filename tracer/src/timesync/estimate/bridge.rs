//! Carries eBPF's `CLOCK_MONOTONIC` stamps over to a trace clock that eBPF cannot read.
//!
//! A stamp becomes a range, and whoever uses it takes the end that keeps their constraint true.
//! That is how the error of this conversion gets into the bound.

use super::{STEERED_WANDER, wide};
use crate::base::time::{Anchor, Bracket, Timestamp};

/// The relation of two clocks of one machine. It is tightest between its two anchors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bridge(pub(crate) Anchor, pub(crate) Anchor);

impl Bridge {
    /// What the trace clock can have read when `CLOCK_MONOTONIC` read `mono`.
    pub(crate) fn convert(&self, mono: u64) -> Bracket {
        let Self(a, b) = self;
        let is_mono = |anchor: &Anchor| anchor.clock.from.0 == anchor.mono;
        if is_mono(a) && is_mono(b) {
            return Bracket { from: Timestamp(mono), to: Timestamp(mono) };
        }
        let share =
            (i128::from(mono) - i128::from(a.mono)) as f64 / (b.mono - a.mono).max(1) as f64;
        let half = |clock: Bracket| (wide(clock.to) - wide(clock.from)) as f64 / 2.0;
        let span = (wide(b.clock.from) - wide(a.clock.from)) as f64 + half(b.clock) - half(a.clock);
        let middle = half(a.clock) + share * span;
        let distance = share.abs().min((1.0 - share).abs()) * span.abs();
        let error = (1.0 - share).abs() * half(a.clock)
            + share.abs() * half(b.clock)
            + 2.0 * STEERED_WANDER * distance;
        let at = |ticks: f64| Timestamp(a.clock.from.0.saturating_add_signed(ticks as i64));
        Bracket { from: at((middle - error).floor()), to: at((middle + error).ceil()) }
    }

    /// A bracket that surely contains the stamps `from` and `to`.
    pub(crate) fn around(&self, from: u64, to: u64) -> Bracket {
        Bracket { from: self.convert(from).from, to: self.convert(to).to }
    }

    /// A bracket that the stamps `from` and `to` surely contain. Its ends may have crossed.
    pub(crate) fn within(&self, from: u64, to: u64) -> Bracket {
        Bracket { from: self.convert(from).to, to: self.convert(to).from }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::clock::Clock;
    use crate::kernel::clock::Reader;

    #[test]
    fn a_monotonic_stamp_converts_to_where_the_clock_was() {
        let mut mono = Reader::open(&Clock::Mono).unwrap();
        for clock in [Clock::Mono, Clock::MonoRaw, Clock::Boot, Clock::Tsc] {
            let mut reader = Reader::open(&clock).unwrap();
            let first = reader.anchor().unwrap();
            let (truth, stamp) = reader.around(|| mono.now().unwrap().0).unwrap();
            let converted = Bridge(first, reader.anchor().unwrap()).convert(stamp);
            assert!(converted.from <= truth.to && truth.from <= converted.to, "{clock}");
        }
    }

    #[test]
    fn the_true_reading_is_in_range_between_the_anchors_and_beyond() {
        let cycles = |mono: u64| (1 << 55) + mono * 12 / 5;
        let anchor = |mono: u64, early: u64, late: u64| Anchor {
            mono,
            clock: Bracket {
                from: Timestamp(cycles(mono) - early),
                to: Timestamp(cycles(mono) + late),
            },
        };
        let bridge = Bridge(anchor(5_000_000, 0, 300), anchor(6_000_000, 200, 0));
        for mono in (0..9_000_000).step_by(125_000) {
            let range = bridge.convert(mono);
            assert!((range.from.0..=range.to.0).contains(&cycles(mono)), "{mono}");
        }
        let middle = bridge.convert(5_500_000);
        assert!(middle.to.0 - middle.from.0 < 400);
    }
}
