//! What two tracers say to each other on the control connection, once they have shown themselves.
//!
//! The module `protocol` says in which order. A note or a field that the receiver does not know is
//! skipped, and a field that is missing has its default.

use serde::{Deserialize, Serialize};

/// A short message, in JSON.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "note", rename_all = "snake_case")]
pub(crate) enum PeerNote {
    Record(RecordOptions),
    Describe,
    Accepted,
    Prepare,
    Start,
    Started,
    /// A sign of life, sent each second.
    Beat,
    /// Tracing went off in the guest.
    Fired {
        cause: String,
    },
    Stop,
    Stopped,
    Warning {
        text: String,
    },
    Error {
        text: String,
    },
    #[serde(other)]
    Unknown,
}

/// What a host wants beyond trace-cmd's flags.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct RecordOptions {
    /// Keep the events in the ring until `Close`.
    pub(crate) flight: bool,
    /// Send events with little delay, since somebody is watching.
    pub(crate) live: bool,
    /// Send `Fired` if tracing goes off.
    pub(crate) watch: bool,
    /// Arguments of `--stop-on`.
    pub(crate) stop_on: Vec<String>,
}

/// What a run of `Bulk` messages holds.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum BulkKind {
    /// `/proc/kallsyms`, as one zstd frame.
    Symbols = 1,
    /// The lines of `saved_cmdlines` that are new or have changed.
    Names = 2,
    /// A JSON array of each CPU's `stats` file.
    Stats = 3,
    /// A [`Description`], in JSON.
    Description = 4,
    /// Metadata to replace the first, because more events were enabled during the recording.
    Formats = 5,
}

impl BulkKind {
    pub(super) fn from_number(number: u32) -> Option<Self> {
        let all = [Self::Symbols, Self::Names, Self::Stats, Self::Description, Self::Formats];
        all.into_iter().find(|&kind| kind as u32 == number)
    }

    /// What to call it in a complaint about it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Symbols => "Symbols",
            Self::Names => "Names",
            Self::Stats => "Stats",
            Self::Description => "Description",
            Self::Formats => "Formats",
        }
    }

    /// The most bytes that a host takes in one run.
    pub(crate) fn limit(self) -> usize {
        match self {
            Self::Symbols | Self::Formats => 64 << 20,
            Self::Names | Self::Stats | Self::Description => 16 << 20,
        }
    }
}

/// What a machine can trace.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Description {
    /// The version of the tracer that answers.
    pub(crate) version: String,
    pub(crate) kernel: String,
    /// Each as `system:event`.
    pub(crate) events: Vec<String>,
    pub(crate) tracers: Vec<String>,
    /// The words of `trace_clock`, with the active one in brackets.
    pub(crate) clocks: Vec<String>,
    /// Why a recording would be refused now, if it would.
    pub(crate) obstacle: Option<String>,
    /// Whether the agent makes its peers prove who they are.
    pub(crate) authenticates: bool,
}
