//! Sums by the time at which they occurred, in memory that does not grow with a recording's length.
//!
//! How long a recording is shows only at its end. So time is cut into cells whose length is a power
//! of two, and neighbours are joined whenever there are too many.

use std::ops::AddAssign;

use crate::base::time::{Nanos, Ticks};

/// Cells of one length that cover a stretch of time. The first and the last may reach beyond it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    from: Ticks,
    to: Ticks,
    shift: u32,
}

impl Grid {
    /// It has at most `most` cells, and at least half as many if the stretch is long enough.
    pub(crate) fn new(from: Ticks, to: Ticks, most: u64) -> Self {
        Self { from, to, shift: shift_for(from.0, to.0.max(from.0), most) }
    }

    fn first(self) -> u64 {
        self.from.0 >> self.shift
    }

    /// Each cell's part of the stretch.
    pub(crate) fn cells(self) -> impl Iterator<Item = (Ticks, Ticks)> {
        (self.first()..=self.to.0 >> self.shift).map(move |cell| {
            let start = Ticks(cell << self.shift);
            (start.max(self.from), start.plus(Nanos(1 << self.shift)).min(self.to))
        })
    }
}

fn shift_for(first: u64, last: u64, most: u64) -> u32 {
    (0..63).find(|shift| (last >> shift) - (first >> shift) < most).unwrap_or(63)
}

/// Fits any [`Grid`] of up to `MOST` cells that covers all of its times.
#[derive(Clone, Debug, Default)]
pub(crate) struct Series<T, const MOST: u64> {
    shift: u32,
    /// Those that are in use, in order.
    cells: Vec<(u64, T)>,
}

impl<T: Default + for<'a> AddAssign<&'a T>, const MOST: u64> Series<T, MOST> {
    #[inline]
    pub(crate) fn at(&mut self, time: Ticks) -> &mut T {
        let position = match self.cells.last() {
            Some(last) if last.0 == time.0 >> self.shift => self.cells.len() - 1,
            _ => self.find_or_add(time),
        };
        &mut self.cells[position].1
    }

    fn find_or_add(&mut self, time: Ticks) -> usize {
        self.make_room(time, time);
        let cell = time.0 >> self.shift;
        self.cells.binary_search_by_key(&cell, |own| own.0).unwrap_or_else(|position| {
            self.cells.insert(position, (cell, T::default()));
            position
        })
    }

    fn make_room(&mut self, from: Ticks, to: Ticks) {
        let (mut first, mut last) = (from.0 >> self.shift, to.0 >> self.shift);
        if let Some((oldest, newest)) = self.cells.first().zip(self.cells.last()) {
            (first, last) = (first.min(oldest.0), last.max(newest.0));
        }
        self.widen(shift_for(first, last, MOST));
    }

    fn widen(&mut self, doublings: u32) {
        if doublings > 0 {
            self.shift += doublings;
            self.cells.iter_mut().for_each(|cell| cell.0 >>= doublings);
            self.cells.dedup_by(|later, earlier| {
                let is_same = later.0 == earlier.0;
                if is_same {
                    earlier.1 += &later.1;
                }
                is_same
            });
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.widen(other.shift.saturating_sub(self.shift));
        for (cell, value) in &other.cells {
            *self.at(Ticks(cell << other.shift)) += value;
        }
    }

    pub(crate) fn total(&self) -> T {
        let mut total = T::default();
        self.cells.iter().for_each(|cell| total += &cell.1);
        total
    }

    /// A sum for each of the grid's cells. What lies outside goes to the nearest.
    pub(crate) fn on(&self, grid: Grid) -> Vec<T> {
        let mut sums: Vec<_> = grid.cells().map(|_| T::default()).collect();
        let last = sums.len().saturating_sub(1) as u64;
        for (cell, value) in &self.cells {
            let position = (cell << self.shift >> grid.shift).saturating_sub(grid.first());
            sums.get_mut(position.min(last) as usize).into_iter().for_each(|sum| *sum += value);
        }
        sums
    }
}

impl<const MOST: u64> Series<Nanos, MOST> {
    /// Gives each cell its part of a stretch.
    #[inline]
    pub(crate) fn spread(&mut self, mut from: Ticks, to: Ticks) {
        if from >= to {
            return;
        }
        if from.0 >> self.shift != to.0 >> self.shift {
            self.make_room(from, to);
        }
        while from < to {
            self.at(from);
            let cell_start = Ticks(from.0 >> self.shift << self.shift);
            let until = cell_start.plus(Nanos(1 << self.shift)).min(to);
            *self.at(from) += Nanos::between(from, until);
            from = until;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn each_cell_gets_what_overlaps_it(
            stretches in prop::collection::vec((0..1u64 << 30, 0..24u32), 1..200),
            start in 0..1u64 << 62,
            most in 2..=32u64,
        ) {
            let stretch = |(at, power): (u64, u32)| (Ticks(start + at), Ticks(start + at + (1 << power)));
            let stretches: Vec<_> = stretches.into_iter().map(stretch).collect();
            let mut halves: [Series<Nanos, 32>; 2] = Default::default();
            for (number, &(from, to)) in stretches.iter().enumerate() {
                halves[number % 2].spread(from, to);
            }
            let [mut series, other] = halves;
            series.merge(&other);
            prop_assert!(series.cells.len() <= 32);

            let grid = Grid::new(Ticks(start), Ticks(start + (1 << 30) + (1 << 24)), most);
            let overlap = |(from, to): (Ticks, Ticks)| {
                stretches.iter().map(|one| Nanos::between(one.0.max(from), one.1.min(to))).sum()
            };
            prop_assert_eq!(series.on(grid), grid.cells().map(overlap).collect::<Vec<Nanos>>());
            prop_assert!(grid.cells().count() as u64 <= most);
        }
    }
}
