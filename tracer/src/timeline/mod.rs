//! Finding and pairing files, correcting their times, the merged event stream, and cutting.
//!
//! A [`Machine`] is one opened file. A [`Recording`] is any number of them, with hosts and guests
//! paired. Its [`Events`] come in order of corrected time.

mod ahead;
mod attach;
mod batch;
mod buffers;
mod common;
mod convert;
mod correction;
mod event;
mod extract;
mod find;
mod machine;
mod merge;
mod names;
mod recall;
mod recording;
mod seconds;
mod seek;
mod split;
mod stream;
mod warnings;

pub(crate) use attach::Attach;
pub(crate) use batch::{Batch, Lanes};
pub(crate) use buffers::BufferChoice;
pub(crate) use convert::convert;
pub(crate) use correction::{Adjustments, NANOS_PER_SECOND};
pub use event::Event;
pub(crate) use event::NextInLane;

pub(crate) use find::by_host;
pub use machine::Machine;
pub use merge::Events;
pub(crate) use names::repeated;
pub(crate) use recall::Recall;
pub use recording::Recording;
pub(crate) use seconds::Seconds;
pub(crate) use split::{PartLength, Split};
pub(crate) use warnings::{MissingGuest, PairingWarning, UnsyncedInstance};

use std::path::{Path, PathBuf};

/// Is told how many bytes of how many have been read.
pub(crate) type OnProgress<'a> = &'a dyn Fn((u64, u64));

/// How many events are read between two reports of progress.
pub(crate) const PROGRESS_STEP: u64 = 1 << 16;

/// A file cannot be opened, or is damaged. The message says what is wrong, and at which offset.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {fault}{}", path.display(), later_faults(*more))]
pub struct Error {
    path: PathBuf,
    fault: String,
    /// How many faults were found after this one.
    more: usize,
}

impl Error {
    fn new(path: &Path, fault: impl ToString) -> Self {
        Self { path: path.into(), fault: fault.to_string(), more: 0 }
    }

    /// The file at fault.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn later_faults(count: usize) -> String {
    match count {
        0 => String::new(),
        1 => "; one more fault follows".into(),
        _ => format!("; {count} more faults follow"),
    }
}

#[cfg(test)]
mod tests;
