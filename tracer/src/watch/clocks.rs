//! Converts recent times between eBPF's clock and the recording's.

use std::time::Duration;

use anyhow::Result;

use crate::base::clock::Clock;
use crate::base::time::{Anchor, Timestamp};
use crate::format::private::wall_clock::WallClock;
use crate::kernel::clock;
use crate::kernel::kvm::MonoTime;

/// The longest threshold, and then some.
const KEPT_FOR: Duration = Duration::from_secs(90);

pub(super) struct Clocks {
    reader: clock::Reader,
    anchors: Vec<Anchor>,
}

impl Clocks {
    pub(super) fn new(clock: &Clock) -> Result<Self> {
        let mut clocks = Self { reader: clock::Reader::open(clock)?, anchors: Vec::new() };
        clocks.now().map(|_| clocks)
    }

    /// Only times up to the latest of these can be converted.
    pub(super) fn now(&mut self) -> Result<MonoTime> {
        let anchor = self.reader.anchor()?;
        let now = MonoTime::from_nanoseconds(anchor.mono);
        let oldest = now.minus(KEPT_FOR).nanoseconds();
        self.anchors.drain(..self.anchors.partition_point(|anchor| anchor.mono < oldest));
        self.anchors.push(anchor);
        Ok(now)
    }

    pub(super) fn on_trace_clock(&self, time: MonoTime) -> Timestamp {
        Anchor::on_trace_clock(&self.anchors, time.nanoseconds())
    }

    pub(super) fn wall_clock(&self, time: MonoTime) -> WallClock {
        let unix_ns = time.on_wall_clock().as_nanos() as u64;
        WallClock { clock: self.on_trace_clock(time), unix_ns }
    }

    pub(super) fn on_monotonic_clock(&self, time: Timestamp) -> Option<MonoTime> {
        Anchor::on_monotonic_clock(&self.anchors, time).map(MonoTime::from_nanoseconds)
    }
}
