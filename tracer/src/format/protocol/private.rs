//! What two tracers say to each other on the control connection, once they have shown themselves.
//!
//! ```text
//! host                    agent
//!   Record     ------->              or Describe, which is answered with one Bulk
//!              <-------  Accepted    the flags fit this guest; nothing has changed yet
//!   Prepare    ------->
//!              <-------  Bulk(Symbols), then the stock metadata
//!   Start      ------->
//!              <-------  Started
//!   Beat       <------>  Beat, Bulk(Names), Bulk(Stats), Fired
//!   Stop       ------->
//!              <-------  Stopped
//!   Close      ------->
//!              <-------  Bulk(Names), Bulk(Stats), Bulk(Formats), Closed
//! ```
//!
//! The agent may send `Warning` at any time, and `Error` as its last word. A note or a field that
//! the receiver does not know is skipped.

use serde::{Deserialize, Serialize};

/// A short message, in JSON.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "note", rename_all = "snake_case")]
pub(crate) enum Note {
    Record(Wishes),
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
pub(crate) struct Wishes {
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
