//! Where in the kernel the threads of a host's VMMs slept.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::Pid;
use crate::base::time::Timestamp;

/// In the file of a host that `tracer why` or `tracer watch` recorded.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct SleepStacks {
    /// Nothing is known of a shorter sleep.
    pub(crate) shortest_ns: u64,
    /// Each has its innermost frame first.
    pub(crate) stacks: Vec<Vec<StackFrame>>,
    /// By stack, in a file without the events of exits. Such a stack may have no frames.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) places: Vec<Option<SleepPlace>>,
    pub(crate) threads: Vec<ThreadStacks>,
}

/// Where a vCPU slept.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SleepPlace {
    Halt,
    /// Anywhere else within KVM.
    Kvm,
    /// The others are in its VMM: called out by a signal, or for its guest's sake.
    Kicked,
    Port {
        number: u16,
        write: bool,
    },
    Mmio {
        address: u64,
        write: bool,
    },
    Vmm,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum StackFrame {
    ReturnAddress(u64),
    /// procfs, which has the sleeps that began before the recording, gives no addresses.
    Function(String),
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct ThreadStacks {
    pub(crate) tid: Pid,
    /// In order of time: when a sleep began, and the position of its stack, if that is known. All
    /// later sleeps until the next entry had the same. The time 0 is before the recording.
    pub(crate) changes: Vec<(Timestamp, Option<u32>)>,
}

impl PrivateOption for SleepStacks {
    const ID: u16 = id::STACKS;
}
