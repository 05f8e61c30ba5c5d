//! From a raw timestamp to the time that is shown, by trace-cmd's steps in trace-cmd's order:
//! guest to host, cycles to nanoseconds, then constant offsets.

use crate::base::ids::Cpu;
use crate::base::time::{Ticks, Timestamp};
use crate::format::dat::{FileOption, Head, Sample, TimeShift, Tsc2Nsec};

pub(crate) const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// What the user wants done with one file's times.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Adjustments {
    /// Correct nothing.
    pub(crate) raw: bool,
    /// Ignore the `DATE` option.
    pub(crate) no_date: bool,
    /// Leave a guest's times on its own clock.
    pub(crate) no_shift: bool,
    /// The clock's rate, in place of the file's `TSC2NSEC`.
    pub(crate) hertz: Option<u64>,
    pub(crate) offset: i64,
}

/// The correction for one CPU of one buffer.
#[derive(Clone, Debug, Default)]
pub(super) struct Correction {
    /// In rising order of time.
    samples: Vec<Sample>,
    interpolate: bool,
    nanos_per_tick: Option<f64>,
    cycles: Option<Tsc2Nsec>,
    offset: i64,
}

impl Correction {
    pub(super) fn new(head: &Head, adjustments: Adjustments, cpu: Cpu) -> Self {
        if adjustments.raw {
            return Self::default();
        }
        let offsets = head.options.iter().map(|option| match option {
            FileOption::Date(micros) if !adjustments.no_date => micros.wrapping_mul(1000),
            FileOption::Offset(offset) => *offset,
            _ => 0,
        });
        let mut correction = Self {
            nanos_per_tick: adjustments.hertz.map(|hertz| NANOS_PER_SECOND as f64 / hertz as f64),
            cycles: head.tsc2nsec().filter(|scale| scale.multiplier != 0),
            offset: offsets.fold(adjustments.offset, i64::wrapping_add),
            ..Self::default()
        };
        if let Some(shift) = head.time_shift().filter(|_| !adjustments.no_shift) {
            correction.set_shift(shift, cpu);
        }
        correction
    }

    pub(super) fn set_shift(&mut self, shift: &TimeShift, cpu: Cpu) {
        self.interpolate = shift.interpolate;
        self.samples = shift.cpus.get(cpu.index()).cloned().unwrap_or_default();
        self.samples.sort_by_key(|sample| sample.time);
        self.samples.dedup_by_key(|sample| sample.time);
    }

    #[inline]
    pub(super) fn apply(&self, raw: Timestamp) -> Ticks {
        let mut time = match self.samples.as_slice() {
            [] => raw.0,
            [only] => raw.0.wrapping_add_signed(only.offset),
            _ => self.shift(raw),
        };
        if let Some(nanos_per_tick) = self.nanos_per_tick {
            time = (time as f64 * nanos_per_tick) as u64;
        } else if let Some(cycles) = self.cycles {
            time = cycles.nanoseconds(time);
        }
        Ticks(time.wrapping_add_signed(self.offset))
    }

    /// Uses the two samples around `raw`, or the nearest two. The products have 128 bits, where
    /// trace-cmd's overflow.
    fn shift(&self, raw: Timestamp) -> u64 {
        let after = self.samples.partition_point(|sample| sample.time <= raw);
        let after = after.clamp(1, self.samples.len() - 1);
        let (a, b) = (self.samples[after - 1], self.samples[after]);
        let mut offset = a.offset;
        if self.interpolate {
            let since = i128::from(raw.0.wrapping_sub(a.time.0) as i64);
            let span = i128::from(b.time.0 - a.time.0);
            let change = since * i128::from(b.offset.wrapping_sub(a.offset));
            offset = offset.wrapping_add(((change + span / 2) / span) as i64);
        }
        let scaled = (u128::from(raw.0) * u128::from(a.scaling)) >> a.fraction.min(127);
        (scaled as u64).wrapping_add_signed(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guest(interpolate: bool, samples: &[(u64, i64)], more: &[FileOption]) -> Head {
        let samples = samples.iter().map(|&(time, offset)| Sample::new(Timestamp(time), offset));
        let shift =
            TimeShift { interpolate, cpus: vec![samples.collect()], ..TimeShift::default() };
        Head { options: [&[FileOption::TimeShift(shift)], more].concat(), ..Head::default() }
    }

    fn corrected(head: &Head, raw: u64) -> u64 {
        Correction::new(head, Adjustments::default(), Cpu(0)).apply(Timestamp(raw)).0
    }

    #[test]
    fn offsets_are_interpolated_and_extrapolated() {
        let head = guest(true, &[(2000, 200), (1000, 100), (3000, 200)], &[]);
        assert_eq!([1500, 2500, 4000].map(|raw| corrected(&head, raw)), [1650, 2700, 4200]);
        let head = guest(false, &[(1000, 100), (2000, 200)], &[]);
        assert_eq!([500, 2500].map(|raw| corrected(&head, raw)), [600, 2600]);
    }

    #[test]
    fn the_shift_comes_first_and_the_offsets_last() {
        let half = FileOption::Tsc2Nsec(Tsc2Nsec { multiplier: 1, shift: 1, offset: 99 });
        let head = guest(false, &[(0, 100)], &[FileOption::Date(1), FileOption::Offset(-7), half]);
        assert_eq!(corrected(&head, 300), 200 + 1000 - 7);
    }
}
