//! The size of each CPU's ring, where neither a flag nor anybody before us has chosen one.

use std::ops::RangeInclusive;

use crate::plan::MachinePlan;

/// What kernels start with, in KiB. They round it differently.
pub(super) const KERNEL_DEFAULT_KB: RangeInclusive<u64> = 1408..=1445;

/// The events a second of a busy CPU on hardware, and of one whose functions are traced.
const EVENT_RATE: u64 = 1_000_000;
const FUNCTION_RATE: u64 = 4_000_000;
const EVENT_BYTES: u64 = 50;
/// How long a reader may be kept from its ring, by the scheduler or by the disk.
const READER_DELAY_MS: u64 = 160;
/// A flight recording must still hold the stall when the last machine has heard of its trigger.
const FLIGHT_MS: u64 = 1500;
/// All rings together take at most this part of the memory that is available.
const MEMORY_SHARE: u64 = 32;

/// What the rings of one machine may take together.
#[derive(Clone, Copy, Debug)]
pub(super) struct RingBudget {
    pub(super) available_memory: u64,
    /// The bytes that can be stored when the rings are emptied.
    pub(super) room: u64,
    pub(super) rings: u64,
}

impl RingBudget {
    /// `None` if that would be no more than the kernel's default.
    pub(super) fn size_kb(self, plan: &MachinePlan, has_tracer: bool) -> Option<u64> {
        let rate = if has_tracer { FUNCTION_RATE } else { EVENT_RATE };
        let millis = if plan.is_flight { FLIGHT_MS } else { READER_DELAY_MS };
        let share = (self.available_memory / MEMORY_SHARE).min(self.room) / self.rings.max(1);
        let kb = (rate * EVENT_BYTES * millis / 1000).min(share) >> 10;
        (kb > *KERNEL_DEFAULT_KB.end()).then_some(kb)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn size_mib(gibibytes: u64, rings: u64, is_flight: bool, room: u64) -> Option<u64> {
        let budget = RingBudget { available_memory: gibibytes * GIB, room, rings };
        budget
            .size_kb(&MachinePlan { is_flight, ..MachinePlan::default() }, false)
            .map(|kb| kb >> 10)
    }

    #[test]
    fn a_ring_fits_the_rate_unless_memory_or_room_is_short() {
        assert_eq!(size_mib(512, 256, false, u64::MAX), Some(7));
        assert_eq!(size_mib(512, 8, true, u64::MAX), Some(71));
        assert_eq!(size_mib(256, 256, true, u64::MAX), Some(32));
        assert_eq!(size_mib(256, 256, true, GIB), Some(4));
        assert_eq!(size_mib(8, 256, false, u64::MAX), None);
    }
}
