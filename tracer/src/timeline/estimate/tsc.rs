//! KVM's own relation between the host's TSC and a vCPU's, which needs no estimating.

use super::{Model, Observation, wide};
use crate::format::ids::Ticks;

/// `guest = ((host * ratio) >> fraction_bits) + offset`, with a product of 128 bits.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct GuestTsc {
    offset: i64,
    ratio: u64,
    fraction_bits: u32,
}

impl GuestTsc {
    /// `ratio` is as KVM holds it, or 0 on a CPU that cannot scale.
    ///
    /// Intel's ratios have 48 fraction bits and AMD's 32. AMD's end below 2^40, where Intel's would
    /// slow the guest 256 times, so the value tells which it is.
    pub(crate) fn new(offset: i64, ratio: u64) -> Self {
        match ratio {
            0 | 1 | 0x1_0000_0000 | 0x1_0000_0000_0000 => {
                Self { offset, ratio: 1, fraction_bits: 0 }
            }
            _ => Self { offset, ratio, fraction_bits: if ratio >> 40 == 0 { 32 } else { 48 } },
        }
    }

    pub(crate) fn offset(&self) -> i64 {
        self.offset
    }

    /// The ratio and its fraction bits: 1 and 0 for a TSC that is not scaled.
    pub(crate) fn scaling(&self) -> (u64, u32) {
        (self.ratio, self.fraction_bits)
    }

    /// What the guest reads when the host reads `host`.
    pub(crate) fn at(&self, host: Ticks) -> Ticks {
        let scaled = (u128::from(host.0) * u128::from(self.ratio)) >> self.fraction_bits;
        Ticks((scaled as u64).wrapping_add_signed(self.offset))
    }

    fn host_ticks_per_guest_tick(&self) -> f64 {
        (1u64 << self.fraction_bits) as f64 / self.ratio as f64
    }

    pub(crate) fn model(&self) -> Model {
        let rate = self.host_ticks_per_guest_tick() - 1.0;
        Model { rate, tolerance: 0.0, wander: 0.0, monotonic: false }
    }

    /// The offset at host time `host`.
    pub(crate) fn observe(&self, host: Ticks) -> Observation {
        let time = wide(self.at(host));
        let offset = wide(host) - time;
        // Scaling rounds down, so one guest reading can stand for several of the host's.
        let scaled = self.fraction_bits != 0;
        let blur = if scaled { self.host_ticks_per_guest_tick().ceil() as i128 + 1 } else { 0 };
        Observation { time, low: offset - blur, high: offset + blur }
    }
}
