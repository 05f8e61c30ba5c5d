//! Time, the pairing of hosts with guests, and the merged event stream.
//!
//! A [`Machine`] is one opened file. A [`Recording`] is any number of them, with hosts and guests
//! paired. Its [`Events`] come in order of corrected time.

mod ahead;
mod correction;
mod event;
mod extract;
mod machine;
mod merge;
mod names;
mod recording;
mod stream;
mod warnings;

pub(crate) use correction::{Adjustments, NANOS_PER_SECOND, Seconds};
pub use event::Event;
pub(crate) use event::Outlook;
pub(crate) use extract::Extract;
pub use machine::Machine;
pub use merge::Events;
pub(crate) use names::repeated;
pub use recording::Recording;
pub(crate) use warnings::{PairingWarning, UnsyncedInstance};

use std::path::{Path, PathBuf};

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
