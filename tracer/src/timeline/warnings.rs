//! What can be amiss between the files of a recording.

use std::path::PathBuf;

use super::Error;
use crate::base::clock::Clock;
use crate::base::ids::TraceId;
use crate::base::notes::coded;

coded! {
    /// Why a guest's times, or some of them, are not corrected to its host's clock.
    #[derive(Clone, Debug, PartialEq)]
    enum PairingWarning {
        NoTimeShift { guest: PathBuf, host: PathBuf }: "sync_failed" => (
            "{} is a guest of {}, but has no TIME_SHIFT: its clock sync failed, so its times stay \
             uncorrected",
            guest.display(), host.display()
        ),
        OtherHost { guest: PathBuf, host: PathBuf, wanted: TraceId, found: Option<TraceId> }:
            "names_other_host" => (
            "{} is not a guest of {}: its TIME_SHIFT names host id {:#x}, and that file's id is {}, \
             so its times stay uncorrected",
            guest.display(), host.display(), wanted.0, shown(*found)
        ),
        NotListed { guest: PathBuf, host: PathBuf, id: Option<TraceId> }: "not_named_by_host" => (
            "{} is not a guest of {}: no GUEST option there names its guest id {}, so its times \
             stay uncorrected",
            guest.display(), host.display(), shown(*id)
        ),
        Instance { guest: PathBuf, instance: UnsyncedInstance }: "instance_unsynced" => (
            "{}: {instance}", guest.display()
        ),
    }
}

coded! {
    /// Why a guest that a host names was not found beside it.
    enum MissingGuest {
        NoFile { name: String, file: PathBuf }: "guest_file_missing" => (
            "going on without guest {name}: there is no {}", file.display()
        ),
        OtherRecording { name: String, file: PathBuf, found: TraceId, wanted: TraceId }:
            "guest_file_unrelated" => (
            "going on without guest {name}: {} is from another recording: its guest id is {:#x}, \
             and the host names {:#x}",
            file.display(), found.0, wanted.0
        ),
        Damaged { name: String, error: Error }: "guest_file_damaged" => (
            "going on without guest {name}: {} is damaged or unreadable", error.path().display()
        ),
    }
}

/// An instance of a guest that has events, on another clock than the one that was synced.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UnsyncedInstance {
    pub(crate) name: String,
    pub(crate) clock: Clock,
    pub(crate) synced: Clock,
}

impl std::fmt::Display for UnsyncedInstance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, clock, synced } = self;
        write!(
            f,
            "its instance {name} has the clock {clock}, but only {synced} was synced with the host, \
             so those events have no place on the time line: give all buffers one clock (-C)"
        )
    }
}

fn shown(id: Option<TraceId>) -> String {
    match id {
        Some(id) => format!("{:#x}", id.0),
        None => "none".into(),
    }
}
