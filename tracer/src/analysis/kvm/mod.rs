//! What the analyses of a KVM host and its guests share.

pub(crate) mod coverage;
pub(crate) mod facts;
mod nanos;
pub(crate) mod roster;
pub(crate) mod stats;
mod timebase;

pub(crate) use nanos::{Nanos, percent};
pub(crate) use timebase::Timebase;

/// Is told how many bytes of how many have been read.
pub(crate) type Progress<'a> = &'a dyn Fn((u64, u64));

/// How many events are read between two reports of progress.
pub(crate) const PROGRESS_STEP: u64 = 1 << 16;
