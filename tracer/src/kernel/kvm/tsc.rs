//! KVM's own relation between the host's TSC and a vCPU's.

use crate::base::time::Timestamp;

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
    pub(crate) fn at(&self, host: Timestamp) -> Timestamp {
        let scaled = (u128::from(host.0) * u128::from(self.ratio)) >> self.fraction_bits;
        Timestamp((scaled as u64).wrapping_add_signed(self.offset))
    }
}
