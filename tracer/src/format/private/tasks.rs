//! What decides when a host's tasks may run: their cgroups, processes and core scheduling.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::{CgroupId, Cpu, Pid};

/// The system of the events that a recorder adds to the kernel's own. `tracer why` appends its pid.
pub(crate) const PROBE_SYSTEM: &str = "tracer";
/// A cgroup has run out of its quota on one CPU. Each cgroup below it gets this event too.
pub(crate) const THROTTLED: &str = "cgroup_throttled";
/// The end of that.
pub(crate) const UNTHROTTLED: &str = "cgroup_unthrottled";

/// In the file of a host whose VMs were recorded.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct HostTasks {
    /// Whether [`THROTTLED`] and [`UNTHROTTLED`] were recorded.
    pub(crate) probed: bool,
    /// The hierarchy that has the CPU controller, as `/proc/self/cgroup` numbers it.
    pub(crate) hierarchy: u32,
    /// Its cgroups, parents first.
    pub(crate) cgroups: Vec<HostCgroup>,
    /// Those that have several threads.
    pub(crate) processes: Vec<HostProcess>,
    /// The threads that share each cookie of core scheduling.
    pub(crate) cookies: Vec<Vec<Pid>>,
    /// If there are cookies, the CPUs that share each core.
    pub(crate) cores: Vec<Vec<Cpu>>,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct HostCgroup {
    pub(crate) id: CgroupId,
    pub(crate) path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quota: Option<Quota>,
    /// By its own counter, whether it was throttled. `None` until the recording has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) throttled: Option<bool>,
    /// Its own threads at the start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) threads: Vec<Pid>,
    /// The others that it had at the end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) later_threads: Vec<Pid>,
}

/// A CPU limit, as in `cpu.max`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Quota {
    pub(crate) quota_us: u64,
    pub(crate) period_us: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct HostProcess {
    pub(crate) pid: Pid,
    /// The name of its first thread.
    pub(crate) name: String,
    /// The others.
    pub(crate) threads: Vec<Pid>,
}

impl PrivateOption for HostTasks {
    const ID: u16 = id::TASKS;
}
