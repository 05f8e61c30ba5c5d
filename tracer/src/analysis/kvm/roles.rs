//! What a host task is to the vCPU that waits for it.

use std::fmt;

use serde::Serialize;

use super::Model;
use super::coverage::circumstances;
use super::roster::VcpuIndex;
use crate::format::ids::Pid;
use crate::format::number_map::NumberMap;
use crate::format::private::container::ContainerInfo;

/// A trace does not say which tasks are the kernel's, so they are known by how their names begin.
const KERNEL_THREADS: &[&str] = &[
    "cpuhp/",
    "idle_inject/",
    "irq/",
    "irq_work/",
    "jbd2/",
    "kauditd",
    "kcompactd",
    "kdevtmpfs",
    "khugepaged",
    "khungtaskd",
    "ksmd",
    "ksoftirqd/",
    "kswapd",
    "kthreadd",
    "ktimers/",
    "kvm-",
    "kworker/",
    "migration/",
    "napi/",
    "oom_reaper",
    "rcu_",
    "rcub/",
    "rcuc/",
    "rcuog/",
    "rcuop/",
    "scsi_eh_",
    "vhost-",
    "watchdog/",
    "watchdogd",
    "xfsaild/",
];

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    SiblingVcpu,
    /// Another thread of the vCPU's own VMM.
    Vmm,
    OtherVm,
    /// A vCPU, where the file does not say whether it is of the same VM.
    Vcpu,
    Container,
    KernelThread,
    Recorder,
    Idle,
}

/// A host task.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub(crate) struct HostTask {
    pub(crate) comm: String,
    pub(crate) tid: Pid,
    pub(crate) role: Option<Role>,
    /// The VM that it belongs to.
    pub(crate) vm: Option<String>,
    pub(crate) container: Option<String>,
}

impl HostTask {
    pub(crate) fn role_text(&self) -> Option<String> {
        let or_unnamed = |name: &Option<String>| name.clone().unwrap_or_default();
        Some(match self.role? {
            Role::SiblingVcpu => "sibling vCPU".into(),
            Role::Vmm => "its own VMM".into(),
            Role::OtherVm => format!("VM {}", or_unnamed(&self.vm)),
            Role::Vcpu => "a vCPU".into(),
            Role::Container => format!("container {}", or_unnamed(&self.container)),
            Role::KernelThread => "kernel thread".into(),
            Role::Recorder => "the recorder".into(),
            Role::Idle => "CPU leaving idle".into(),
        })
    }
}

/// A task of a guest.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub(crate) struct GuestTask {
    pub(crate) comm: String,
    pub(crate) pid: Pid,
}

impl fmt::Display for GuestTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.comm, self.pid)
    }
}

/// Describes tasks, once the pass is over.
pub(crate) struct Roles<'a> {
    model: &'a Model<'a>,
    recorder: Vec<Pid>,
    /// The position of each VMM thread's VM.
    helpers: NumberMap<Pid, usize>,
    containers: Vec<ContainerInfo>,
}

impl<'a> Roles<'a> {
    pub(crate) fn new(model: &'a Model<'a>) -> Self {
        let host = &model.scope.recording.machines()[model.scope.host];
        let helpers = model.roster.vms.iter().enumerate().flat_map(|(index, vm)| {
            vm.helpers.iter().chain(&vm.pid).map(move |&thread| (thread, index))
        });
        Self {
            model,
            recorder: circumstances(host).recorder,
            helpers: helpers.collect(),
            containers: host.head().private().flatten().collect(),
        }
    }

    /// Describes `tid` as `victim` sees it.
    pub(crate) fn host_task(&self, tid: Pid, victim: VcpuIndex) -> HostTask {
        let roster = &self.model.roster;
        let comm = self.model.host().names.task(tid);
        let vcpu = roster.find(tid);
        let vm = vcpu.and_then(|vcpu| roster[vcpu].vm).or(self.helpers.get(&tid).copied());
        let container = self.containers.iter().find(|c| c.pid_inside(tid, |_| true).is_some());
        let is_recorder = match self.recorder.as_slice() {
            [] => comm == "trace-cmd",
            threads => threads.contains(&tid),
        };
        let role = match (vm, vcpu) {
            _ if tid == Pid(0) => Some(Role::Idle),
            (Some(_), Some(_)) if vm == roster[victim].vm => Some(Role::SiblingVcpu),
            (Some(_), None) if vm == roster[victim].vm => Some(Role::Vmm),
            (Some(_), _) => Some(Role::OtherVm),
            (None, Some(_)) => Some(Role::Vcpu),
            _ if is_recorder => Some(Role::Recorder),
            _ if container.is_some() => Some(Role::Container),
            _ => KERNEL_THREADS.iter().any(|k| comm.starts_with(k)).then_some(Role::KernelThread),
        };
        HostTask {
            comm,
            tid,
            role,
            vm: vm.map(|vm| roster.vms[vm].name.clone()),
            container: container.map(|c| c.name.as_ref().unwrap_or(&c.instance).clone()),
        }
    }

    /// Describes a task of the guest that `vcpu` belongs to.
    pub(crate) fn guest_task(&self, pid: Pid, vcpu: VcpuIndex) -> GuestTask {
        let comm = self.model.guest_of(vcpu).map(|guest| guest.names.task(pid));
        GuestTask { comm: comm.unwrap_or_default(), pid }
    }

    /// Describes the task that ran inside the vCPU thread `tid`.
    pub(crate) fn task_inside(&self, tid: Pid, pid: Pid) -> Option<GuestTask> {
        Some(self.guest_task(pid, self.model.roster.find(tid)?))
    }
}
