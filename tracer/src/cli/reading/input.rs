//! Opens the files that a subcommand is given.

use std::path::PathBuf;

use anyhow::Result;
use log::warn;

use crate::timeline::Recording;

/// The file that is read when none is named.
pub(in crate::cli) const DEFAULT_FILE: &str = "trace.dat";

/// Opens `paths`, or `trace.dat` if there are none, and with `find_guests` also their guests' files.
/// Warns of guests that are missing or do not pair.
pub(in crate::cli) fn open(paths: &[PathBuf], find_guests: bool) -> Result<Recording> {
    let default = [PathBuf::from(DEFAULT_FILE)];
    let paths = if paths.is_empty() { &default } else { paths };
    let recording = if find_guests {
        let (recording, missing) = Recording::open_with_guests(paths)?;
        missing.iter().for_each(|guest| warn!("{guest}"));
        recording
    } else {
        Recording::open(paths)?
    };
    recording.warnings().iter().for_each(|warning| warn!("{warning}"));
    Ok(recording)
}
