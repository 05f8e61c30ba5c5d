//! How a guest's `TIME_SHIFT` was found, and how far it can be trusted.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::Cpu;
use crate::base::time::Timestamp;

/// Where the offsets came from.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Method {
    /// KVM's own TSC offset and ratio.
    Kvm,
    /// The exits that marked `cpuid` instructions caused.
    Cpuid,
    /// Packets and doorbells, stamped inside both kernels.
    Vsock,
    /// Message round trips.
    Ptp,
    /// Not measured: `check --repair` derived them from the recorded `kvm_entry` to `kvm_exit`
    /// windows, which therefore cannot vouch for them.
    Derived,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kvm => "kvm",
            Self::Cpuid => "cpuid",
            Self::Vsock => "vsock",
            Self::Ptp => "ptp",
            Self::Derived => "derived",
        })
    }
}

/// The option in a guest's file.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct SyncReport {
    pub(crate) method: Method,
    /// The largest error of a corrected time, over all CPUs and all times outside `unsynced`. It is
    /// in nanoseconds on every clock.
    pub(crate) bound_ns: u64,
    /// The same for each guest CPU. One that was offline throughout has none.
    pub(crate) cpu_bounds_ns: Vec<Option<u64>>,
    pub(crate) rounds: u64,
    /// How often the clock paused or jumped, on the CPU where it did so most.
    pub(crate) jumps: u32,
    pub(crate) unsynced: Vec<Unsynced>,
}

impl PrivateOption for SyncReport {
    const ID: u16 = id::SYNC;
}

/// Times of one guest CPU for which no bound holds.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Unsynced {
    pub(crate) cpu: Cpu,
    /// The first such time, on the guest's raw clock.
    pub(crate) from: Timestamp,
    /// The last.
    pub(crate) to: Timestamp,
    pub(crate) cause: Cause,
}

/// Why a span is unsynced.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// The guest's clock passed through these times twice.
    BackwardJump,
    /// The clock paused or jumped somewhere in the span.
    UnplacedJump,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BackwardJump => "the guest's clock jumped backward",
            Self::UnplacedJump => "the guest's clock paused or jumped at an unknown moment",
        })
    }
}
