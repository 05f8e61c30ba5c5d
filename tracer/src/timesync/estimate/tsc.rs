//! The exact observations that follow from KVM's offset and ratio for a vCPU's TSC.

use super::{DriftModel, Observation, wide};
use crate::base::time::Timestamp;
use crate::kernel::kvm::GuestTsc;

impl GuestTsc {
    fn host_ticks_per_guest_tick(&self) -> f64 {
        let (ratio, fraction_bits) = self.scaling();
        (1u64 << fraction_bits) as f64 / ratio as f64
    }

    pub(crate) fn model(&self) -> DriftModel {
        let rate = self.host_ticks_per_guest_tick() - 1.0;
        DriftModel { rate, tolerance: 0.0, wander: 0.0, monotonic: false }
    }

    /// The offset at host time `host`.
    pub(crate) fn observe(&self, host: Timestamp) -> Observation {
        let time = wide(self.at(host));
        let offset = wide(host) - time;
        // Scaling rounds down, so one guest reading can stand for several of the host's.
        let scaled = self.scaling().1 != 0;
        let blur = if scaled { self.host_ticks_per_guest_tick().ceil() as i128 + 1 } else { 0 };
        Observation { time, low: offset - blur, high: offset + blur }
    }
}
