//! The VMs of a host and their threads, recorded or not.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::{Cid, Pid, VcpuId};

/// Every VM that ran on the host, in the order of their pids.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct HostVms {
    pub(crate) vms: Vec<HostVm>,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct HostVm {
    /// What its manager or its VMM calls it, or else the VMM's own name. Two VMs may share a name.
    pub(crate) name: String,
    /// The VMM's process.
    pub(crate) pid: Pid,
    pub(crate) cid: Option<Cid>,
    /// In the order of their ids.
    pub(crate) vcpus: Vec<HostVcpu>,
    /// The VMM's threads that run no vCPU, and its vhost workers even where they are the kernel's.
    pub(crate) other_threads: Vec<Pid>,
    /// Whether all its vCPUs were held outside KVM when the recording began.
    #[serde(default)]
    pub(crate) paused_at_start: bool,
    #[serde(default)]
    pub(crate) paused_at_end: bool,
    /// The recording was about other VMs, and this one's exits were left out.
    #[serde(default)]
    pub(crate) lacks_exits: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct HostVcpu {
    pub(crate) id: VcpuId,
    /// `None` if the vCPU has never run, or no source knew its thread.
    pub(crate) thread: Option<Pid>,
}

impl HostVm {
    /// Each of its threads, with whether that runs a vCPU.
    pub(crate) fn threads(&self) -> impl Iterator<Item = (Pid, bool)> {
        let vcpus = self.vcpus.iter().filter_map(|vcpu| Some((vcpu.thread?, true)));
        vcpus.chain(self.other_threads.iter().map(|&thread| (thread, false)))
    }
}

/// The other ways to write `NAMESPACE/NAME`, as KubeVirt's VMs are called: without the namespace,
/// and as its libvirt does.
pub(crate) fn aliases_of(name: &str) -> impl Iterator<Item = String> + use<> {
    let aliases = name.split_once('/').map(|(space, own)| [own.into(), format!("{space}_{own}")]);
    aliases.into_iter().flatten()
}

impl PrivateOption for HostVms {
    const ID: u16 = id::VMS;
}
