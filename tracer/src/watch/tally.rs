//! Counts what has become of the cases.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use log::warn;

use super::triage::Skip;
use crate::kernel::kvm::VmKey;

/// The least time between two warnings of one kind.
const QUIET: Duration = Duration::from_secs(60);

impl Skip {
    pub(super) const ALL: [Self; 5] =
        [Self::Rate, Self::Repeat, Self::Busy, Self::Disk, Self::Harmless];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Repeat => "repeat",
            Self::Busy => "busy",
            Self::Disk => "disk",
            Self::Harmless => "harmless",
        }
    }

    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Rate => "there are more in a minute than --max-rate allows",
            Self::Repeat => "a VM has stalled without a break since its last one",
            Self::Busy => "they come faster than they can be saved",
            Self::Disk => "they cannot be written",
            Self::Harmless => "no guest waited",
        }
    }
}

#[derive(Default)]
pub(super) struct Counts {
    /// The files that the saver has yet to finish.
    pub(super) unsaved: usize,
    pub(super) saved: u64,
    /// By VM and main cause, for the VMs that are still there.
    pub(super) incidents: BTreeMap<(VmKey, String), u64>,
    pub(super) skipped: BTreeMap<Skip, u64>,
    /// How many of those came after the last incident that was saved.
    pub(super) newly_skipped: u64,
    pub(super) disk_bytes: u64,
    warned: BTreeMap<Skip, Instant>,
}

/// Shared by the watcher and the saver.
#[derive(Clone, Default)]
pub(super) struct Tally(Arc<Mutex<Counts>>);

impl Tally {
    pub(super) fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn skip(&self, skip: Skip, reason: &str) {
        let mut counts = self.counts();
        let count = counts.skipped.entry(skip).or_default();
        *count += 1;
        let count = *count;
        if skip == Skip::Harmless {
            return;
        }
        counts.newly_skipped += 1;
        if counts.warned.get(&skip).is_none_or(|warned| warned.elapsed() >= QUIET) {
            counts.warned.insert(skip, Instant::now());
            drop(counts);
            warn!("skipping incidents, {count} so far: {reason}");
        }
    }
}
