//! Our own trace.dat options, which stock readers skip and stock `convert` copies.
//!
//! A payload is `tracer\0`, one version byte, and a JSON document. It holds no file offsets, so it
//! stays true in a converted file. A field may be added without a new version, if it has a default.

pub(crate) mod container;
pub(crate) mod disks;
pub(crate) mod incident;
pub(crate) mod recording;
pub(crate) mod settings;
pub(crate) mod stacks;
pub(crate) mod sync;
pub(crate) mod tasks;
pub(crate) mod vms;
pub(crate) mod wall_clock;

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &[u8] = b"tracer\0";

/// Option ids, far above trace-cmd's own, which are handed out in order from 0.
pub(crate) mod id {
    /// In a guest's file: the sync method and its error bounds.
    pub(crate) const SYNC: u16 = 0x7401;
    /// One for each container's instance.
    pub(crate) const CONTAINER: u16 = 0x7402;
    /// In a host's file: the VMs of that host and their threads.
    pub(crate) const VMS: u16 = 0x7403;
    /// Beside that: the cgroups and processes of the host's tasks.
    pub(crate) const TASKS: u16 = 0x7408;
    /// And the settings of the host and its VMs.
    pub(crate) const SETTINGS: u16 = 0x7409;
    /// And the stacks of the VMMs' sleeping threads.
    pub(crate) const STACKS: u16 = 0x740a;
    /// The names of the block devices.
    pub(crate) const DISKS: u16 = 0x740b;
    /// What `tracer watch` saved a host's file for.
    pub(crate) const INCIDENT: u16 = 0x740c;
    /// The time of day of a host's recording.
    pub(crate) const WALL_CLOCK: u16 = 0x740d;
    /// How the recording went.
    pub(crate) const RECORDING: u16 = 0x7404;
}

/// The name and the JSON of an option that is ours, whatever its version.
pub(crate) fn describe(id: u16, payload: &[u8]) -> Option<(&'static str, &[u8])> {
    let name = match id {
        id::SYNC => "tracer SYNC",
        id::CONTAINER => "tracer CONTAINER",
        id::VMS => "tracer VMS",
        id::TASKS => "tracer TASKS",
        id::SETTINGS => "tracer SETTINGS",
        id::STACKS => "tracer STACKS",
        id::DISKS => "tracer DISKS",
        id::INCIDENT => "tracer INCIDENT",
        id::WALL_CLOCK => "tracer WALL_CLOCK",
        id::RECORDING => "tracer RECORDING",
        _ => "tracer",
    };
    Some((name, payload.strip_prefix(MAGIC)?.get(1..)?))
}

/// Why an option that is ours cannot be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("option {id:#x} has version {found}, and this tracer knows {known}: upgrade tracer")]
    TooNew { id: u16, found: u8, known: u8 },
    #[error("option {id:#x} is damaged: {source}")]
    Damaged { id: u16, source: serde_json::Error },
}

/// A value that is stored as a private option.
pub(crate) trait PrivateOption: Serialize + DeserializeOwned {
    const ID: u16;
    const VERSION: u8 = 1;

    fn to_payload(&self) -> Vec<u8> {
        let mut payload = [MAGIC, &[Self::VERSION]].concat();
        serde_json::to_writer(&mut payload, self).expect("private options are plain data");
        payload
    }

    /// Returns `None` for another option, including somebody else's use of the same id.
    fn from_payload(id: u16, payload: &[u8]) -> Option<Result<Self, Error>> {
        if id != Self::ID {
            return None;
        }
        let (&found, json) = payload.strip_prefix(MAGIC)?.split_first()?;
        if found > Self::VERSION {
            let known = Self::VERSION;
            return Some(Err(Error::TooNew { id, found, known }));
        }
        Some(serde_json::from_slice(json).map_err(|source| Error::Damaged { id, source }))
    }
}
