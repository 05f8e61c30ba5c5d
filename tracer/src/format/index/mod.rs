//! What an analysis needs of a file's past, so that it can begin in the middle.
//!
//! Most state is renewed all the time, and a short lead-in brings it. The [`Index`] has the rest:
//! rare events with a lasting effect, and where each thing last happened before it fell silent.
//! `docs/formats.md` says how it is stored.

mod build;
mod scan;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use build::IndexBuilder;
pub(crate) use scan::{ChunkNotes, Scanner};

use super::page::Lost;
use crate::base::ids::{Cpu, Pid};
use crate::base::time::Timestamp;

const VERSION: u8 = 1;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Index {
    /// The time of the first event, and of the last.
    pub(crate) span: (Timestamp, Timestamp),
    /// No shorter silence is listed. It is in the clock's own unit.
    pub(crate) shortest_silence: u64,
    /// By CPU, then by time.
    pub(crate) landmarks: Vec<Landmark>,
    pub(crate) silences: Vec<Silence>,
    /// The stored size of each compressed chunk, which spares a reader one read for each.
    pub(crate) chunk_sizes: BTreeMap<Cpu, Vec<u32>>,
}

/// A copy of an event whose effect lasts, such as the birth of a task.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Landmark {
    pub(crate) cpu: Cpu,
    pub(crate) time: Timestamp,
    pub(crate) lost: Option<Lost>,
    pub(crate) payload: Vec<u8>,
}

/// Something that has a state. Those with a number are known by a hash of their address or sector.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) enum Subject {
    Thread(Pid),
    /// The latest exit of the vCPU that this thread runs.
    Exit(Pid),
    /// One that an interrupt has started. Any other is part of its thread's last events.
    Timer(u32),
    Request(u32),
    AsyncFault(u32),
}

/// A long time without an event that changes a subject.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Silence {
    pub(crate) subject: Subject,
    /// The CPU and the time of the event before it.
    pub(crate) cpu: Cpu,
    pub(crate) from: Timestamp,
    /// `None` if it lasts to the end.
    pub(crate) to: Option<Timestamp>,
    /// Whether the subject waits for something, and does not just rest.
    pub(crate) is_waiting: bool,
}

impl Index {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![VERSION]).expect("an index is plain data")
    }

    /// `None` if it is damaged, or of a later version. A reader can do without it.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let body = bytes.strip_prefix(&[VERSION]).filter(|body| body.len() <= build::MOST_BYTES)?;
        postcard::from_bytes(body).ok()
    }
}
