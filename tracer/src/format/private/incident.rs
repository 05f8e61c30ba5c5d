//! What `tracer watch` saved a file for.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::Pid;
use crate::base::time::Timestamp;

/// In the host's file. Such a file has no events of exits, and its stacks say where each vCPU slept.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct IncidentInfo {
    /// The VMs that it is about, each by its VMM's process.
    pub(crate) vms: Vec<Stalled>,
    /// The long stalls of their vCPUs as eBPF measured them, each by its thread.
    pub(crate) vcpus: Vec<Stalled>,
    /// The vCPU threads that never left their CPUs, and so have no event.
    pub(crate) running: Vec<Pid>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Stalled {
    pub(crate) pid: Pid,
    pub(crate) from: Timestamp,
    pub(crate) to: Timestamp,
}

impl PrivateOption for IncidentInfo {
    const ID: u16 = id::INCIDENT;
}
