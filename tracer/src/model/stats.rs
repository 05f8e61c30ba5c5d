//! Summaries whose size does not grow with the number of events.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::ops::AddAssign;

use foldhash::HashMap;

use crate::base::time::Nanos;

/// Each doubling has 2^6 buckets, so a percentile is within 1% of the truth.
const PRECISION: u32 = 6;

/// A distribution of durations.
#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram {
    /// The buckets in use, in rising order, with their counts.
    buckets: Vec<(u16, u64)>,
    count: u64,
    max: Nanos,
}

impl Histogram {
    #[inline]
    pub(crate) fn add(&mut self, value: Nanos, times: u64) {
        let shift = (value.0 | 1).ilog2().saturating_sub(PRECISION);
        let bucket = ((u64::from(shift) << PRECISION) + (value.0 >> shift)) as u16;
        self.add_to(bucket, times);
        self.max = self.max.max(value);
    }

    #[inline]
    fn add_to(&mut self, bucket: u16, times: u64) {
        match self.buckets.binary_search_by_key(&bucket, |entry| entry.0) {
            Ok(at) => self.buckets[at].1 += times,
            Err(at) => self.buckets.insert(at, (bucket, times)),
        }
        self.count += times;
    }

    /// The smallest value of a bucket, and how many different ones it has.
    fn range_of(bucket: u16) -> (u64, u64) {
        let shift = (u32::from(bucket) >> PRECISION).saturating_sub(1);
        ((u64::from(bucket) - (u64::from(shift) << PRECISION)) << shift, 1 << shift)
    }

    /// For each `n` that has any, how many values are from 2^n up to 2^(n+1). 0 counts as 1.
    pub(crate) fn by_power_of_two(&self) -> BTreeMap<u32, u64> {
        let mut counts = BTreeMap::new();
        for &(bucket, count) in &self.buckets {
            *counts.entry((Self::range_of(bucket).0 | 1).ilog2()).or_default() += count;
        }
        counts
    }

    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    pub(crate) fn max(&self) -> Option<Nanos> {
        (self.count > 0).then_some(self.max)
    }

    /// The smallest value that is at least as large as `percent` percent of all.
    pub(crate) fn percentile(&self, percent: u64) -> Option<Nanos> {
        let rank = (self.count * percent).div_ceil(100);
        if rank >= self.count {
            return self.max();
        }
        let mut passed = 0;
        let &(bucket, _) = self.buckets.iter().find(|(_, count)| {
            passed += count;
            passed >= rank
        })?;
        let (low, width) = Self::range_of(bucket);
        Some(Nanos(low + width / 2).min(self.max))
    }
}

impl AddAssign<&Self> for Histogram {
    fn add_assign(&mut self, other: &Self) {
        other.buckets.iter().for_each(|&(bucket, count)| self.add_to(bucket, count));
        self.max = self.max.max(other.max);
    }
}

/// How often something happened, and how long it took in all.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Amount {
    pub(crate) time: Nanos,
    pub(crate) count: u64,
}

impl AddAssign<&Self> for Amount {
    #[inline]
    fn add_assign(&mut self, other: &Self) {
        self.time += other.time;
        self.count += other.count;
    }
}

/// An [`Amount`] for each key.
#[derive(Clone, Debug)]
pub(crate) struct TimeTotals<K>(HashMap<K, Amount>);

impl<K> Default for TimeTotals<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Copy + Hash + Ord> TimeTotals<K> {
    #[inline]
    pub(crate) fn add(&mut self, key: K, time: Nanos) {
        let amount = self.0.entry(key).or_default();
        amount.time += time;
        amount.count += 1;
    }

    /// Whether it has the key, or fewer than `most` others.
    #[inline]
    pub(crate) fn has_room_for(&self, key: &K, most: usize) -> bool {
        self.0.len() < most || self.0.contains_key(key)
    }

    pub(crate) fn largest_first(&self) -> Vec<(K, Amount)> {
        let mut all: Vec<_> = self.0.iter().map(|(&key, &amount)| (key, amount)).collect();
        all.sort_unstable_by_key(|&(key, amount)| (Reverse(amount), key));
        all
    }
}

/// The few longest of many things.
#[derive(Debug)]
pub(crate) struct Worst<T> {
    how_many: usize,
    /// In falling order. Of two that are as long, the earlier comes first.
    kept: Vec<(Nanos, T)>,
}

impl<T> Worst<T> {
    pub(crate) fn new(how_many: usize) -> Self {
        Self { how_many, kept: Vec::new() }
    }

    pub(crate) fn keeps_any(&self) -> bool {
        self.how_many > 0
    }

    #[inline]
    pub(crate) fn has_room_for(&self, length: Nanos) -> bool {
        self.kept.len() < self.how_many || self.kept.last().is_some_and(|last| last.0 < length)
    }

    pub(crate) fn add(&mut self, length: Nanos, item: T) {
        self.kept.insert(self.kept.partition_point(|other| other.0 >= length), (length, item));
        self.kept.truncate(self.how_many);
    }

    /// Takes them out, the longest first.
    pub(crate) fn take(&mut self) -> Vec<T> {
        self.kept.drain(..).map(|kept| kept.1).collect()
    }
}

/// Gathers the items that have the same key. Each group keeps their order, and the groups are in
/// falling order of their time.
pub(crate) fn grouped<T, K: Ord>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
    time: impl Fn(&T) -> Nanos,
) -> Vec<(Nanos, Vec<T>)> {
    let mut groups = BTreeMap::<K, (Nanos, Vec<T>)>::new();
    for item in items {
        let group = groups.entry(key(&item)).or_default();
        group.0 += time(&item);
        group.1.push(item);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.0));
    groups
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..Default::default() })]

        #[test]
        fn percentiles_are_within_one_percent(
            values in prop::collection::vec((any::<u64>(), 0..64u32), 1..300),
            percent in 1..=100u64,
        ) {
            let mut values: Vec<_> = values.into_iter().map(|(bits, shift)| bits >> shift).collect();
            let mut histogram = Histogram::default();
            values.iter().for_each(|&value| histogram.add(Nanos(value), 1));
            values.sort_unstable();
            let truth = values[(values.len() * percent as usize).div_ceil(100) - 1];
            prop_assert!(histogram.percentile(percent).unwrap().0.abs_diff(truth) <= truth / 100);
        }
    }
}
