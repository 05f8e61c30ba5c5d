//! When a loss's stalls were, and how long: what a page, a diff or a track shows beyond the sum.

use std::cmp::Reverse;

use crate::analysis::engine::Culprit;
use crate::base::ids::VcpuIndex;
use crate::base::time::{Nanos, Ticks};
use crate::model::series::Series;
use crate::model::stats::Histogram;
use crate::model::tasks::Task;

/// Into how many cells a recording's time is cut at most.
pub(crate) const TIME_CELLS: u64 = 128;
/// How many of the longest stalls are kept.
const KEPT_STALLS: usize = 100;

/// The part of a stall that has one culprit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoggedStall {
    pub(crate) vcpu: VcpuIndex,
    pub(crate) culprit: Culprit,
    /// The guest's task that it hit.
    pub(crate) task: Option<Task>,
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    /// Less than the time between those two if it took turns with other culprits.
    pub(crate) time: Nanos,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StallLog {
    pub(crate) over_time: Series<Nanos, TIME_CELLS>,
    pub(crate) lengths: Histogram,
    /// The longest first.
    pub(crate) worst: Vec<LoggedStall>,
}

impl StallLog {
    #[inline]
    pub(super) fn add(&mut self, stall: LoggedStall) {
        self.lengths.add(stall.time, 1);
        self.keep_if_long(stall);
    }

    #[inline]
    fn keep_if_long(&mut self, stall: LoggedStall) {
        let rank = |one: &LoggedStall| (Reverse(one.time), one.from, one.vcpu);
        if self.worst.get(KEPT_STALLS - 1).is_none_or(|last| rank(&stall) < rank(last)) {
            self.worst.truncate(KEPT_STALLS - 1);
            let position = self.worst.partition_point(|other| rank(other) < rank(&stall));
            self.worst.insert(position, stall);
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.over_time.merge(&other.over_time);
        self.lengths += &other.lengths;
        other.worst.iter().for_each(|&stall| self.keep_if_long(stall));
    }
}
