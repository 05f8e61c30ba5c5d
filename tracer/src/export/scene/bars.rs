//! What one lane shows over time, in a bounded number of bars.

use crate::base::time::{Nanos, Ticks};

/// Times are rounded to a grain, so a grain shows what happened at its middle.
#[derive(Clone, Debug)]
pub(in crate::export) struct Bars<T> {
    window: (Ticks, Ticks),
    grain: u64,
    most: usize,
    all: Vec<(Ticks, Ticks, T)>,
}

impl<T: Clone + PartialEq> Bars<T> {
    /// The grain grows whenever there would be more than `most` bars.
    pub(super) fn new(window: (Ticks, Ticks), grain: Nanos, most: usize) -> Self {
        Self { window, grain: grain.0.max(1), most, all: Vec::new() }
    }

    /// They must come in order.
    pub(super) fn add(&mut self, from: Ticks, to: Ticks, what: T) {
        self.push(from, to, what);
        if self.all.len() > self.most {
            self.coarsen();
        }
    }

    fn push(&mut self, from: Ticks, to: Ticks, what: T) {
        let (start, end) = self.window;
        let round = |time: Ticks| {
            let since = Nanos::between(start, time).0.saturating_add(self.grain / 2);
            if time >= end { end } else { start.plus(Nanos(since - since % self.grain)).min(end) }
        };
        let (from, to) = (round(from), round(to));
        match self.all.last_mut() {
            Some(last) if last.1 == from && last.2 == what => last.1 = to.max(from),
            _ if from < to => self.all.push((from, to, what)),
            _ => {}
        }
    }

    /// Leaves no more than three quarters of the bars.
    pub(super) fn coarsen(&mut self) {
        let wanted = (self.all.len() * 3 / 4).max(1);
        while self.all.len() > wanted && self.grain < u64::MAX {
            self.grain = self.grain.saturating_mul(2);
            for (from, to, what) in std::mem::take(&mut self.all) {
                self.push(from, to, what);
            }
        }
    }

    pub(in crate::export) fn len(&self) -> usize {
        self.all.len()
    }

    pub(in crate::export) fn iter(&self) -> impl Iterator<Item = &(Ticks, Ticks, T)> {
        self.all.iter()
    }

    /// What is shorter may not show.
    pub(in crate::export) fn grain(&self) -> Nanos {
        Nanos(self.grain)
    }

    /// For how long it shows something that `counts`.
    pub(super) fn time(&self, counts: impl Fn(&T) -> bool) -> Nanos {
        self.all.iter().filter(|bar| counts(&bar.2)).map(|bar| Nanos::between(bar.0, bar.1)).sum()
    }

    pub(super) fn filter_map<U: Clone + PartialEq>(
        &self,
        mut convert: impl FnMut(&T) -> Option<U>,
    ) -> Bars<U> {
        let mut bars = Bars::new(self.window, self.grain(), self.most);
        for (from, to, what) in &self.all {
            convert(what).into_iter().for_each(|new| bars.push(*from, *to, new));
        }
        bars
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_bar_outlasts_a_million_short_ones() {
        let mut bars = Bars::new((Ticks(1000), Ticks(3_001_000)), Nanos(1), 100);
        for at in (0..3_002_000).step_by(2).filter(|at| !(1_001_000..2_001_000).contains(at)) {
            if at == 2_001_000 {
                bars.add(Ticks(1_001_000), Ticks(at), 9);
            }
            bars.add(Ticks(at), Ticks(at + 2), at / 2 % 3);
            assert!(bars.len() <= 100);
        }
        assert!(bars.time(|&what| what == 9).0.abs_diff(1_000_000) <= 2 * bars.grain().0);
        assert!(bars.grain() < Nanos(100_000) && bars.time(|_| true) == Nanos(3_000_000));
    }
}
