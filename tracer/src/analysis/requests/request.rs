//! One request to a virtual disk, or one packet, and the steps that it took.

use serde::Serialize;

use crate::base::ids::{Cpu, DiskId, VcpuIndex, VmIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::decode::Irq;
use crate::model::io::{Operation, Transfer};
use crate::model::stacks::StackIndex;
use crate::model::tasks::Task;
use crate::model::threads::Waker;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Family {
    Disk,
    Net,
}

/// Where a device's doorbells begin, in its guest's memory or among its ports.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct DeviceAddress(pub(crate) u64);

/// The position of a tap among those of its VM.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct TapIndex(pub(super) usize);

/// A VM's device, by the side from which it is seen.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Device {
    GuestDisk(DiskId),
    Doorbell(DeviceAddress),
    Tap(TapIndex),
    /// Whatever this thread serves.
    Server(Task),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Ending {
    Answered,
    /// Its back end dealt with it, and then went to sleep without an answer that the trace shows.
    Unanswered,
    /// The recording ended first.
    Pending,
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) vm: VmIndex,
    /// The one that made it, or else that got its interrupt.
    pub(crate) vcpu: Option<VcpuIndex>,
    pub(crate) device: Device,
    pub(crate) operation: Option<Operation>,
    pub(crate) bytes: Option<u64>,
    /// On the guest's disk.
    pub(crate) sector: Option<u64>,
    /// The guest's task that made it, or that it woke.
    pub(crate) task: Option<Task>,
    /// Whether its last step goes on until that task ran.
    pub(crate) has_woken_task: bool,
    /// What the host asked of its own disk, if that is certain to have been for this request.
    pub(crate) on_host: Option<Transfer>,
    pub(crate) ending: Ending,
    /// In order, and without a gap.
    pub(crate) steps: Vec<Step>,
}

impl Request {
    pub(super) fn new(vm: VmIndex, device: Device, steps: Vec<Step>) -> Self {
        let (vcpu, operation, bytes, sector, task, has_woken_task, on_host) = Default::default();
        let ending = Ending::Answered;
        Self {
            vm,
            vcpu,
            device,
            operation,
            bytes,
            sector,
            task,
            has_woken_task,
            on_host,
            ending,
            steps,
        }
    }

    pub(crate) fn start(&self) -> Ticks {
        self.steps.first().map_or(Ticks(0), |step| step.from)
    }

    pub(crate) fn end(&self) -> Ticks {
        self.steps.last().map_or(Ticks(0), |step| step.to)
    }

    pub(crate) fn length(&self) -> Nanos {
        Nanos::between(self.start(), self.end())
    }

    /// Adds a step from where the last one ended.
    pub(super) fn go_on(&mut self, until: Ticks, stage: Stage, link: Link) {
        let from = self.end();
        if from < until && !self.steps.is_empty() {
            self.steps.push(Step { from, to: until, stage, link });
        }
    }
}

/// How a step is known to be its request's.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Link {
    Certain,
    /// It happened while the request was under way, and may have been for another.
    Statistical,
}

impl Link {
    pub(super) fn certain_if(is_certain: bool) -> Self {
        if is_certain { Self::Certain } else { Self::Statistical }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    pub(crate) stage: Stage,
    pub(crate) link: Link,
}

impl Step {
    /// Whether a thread slept for want of work. Without a stack, a short sleep may be for a lock.
    pub(crate) fn is_idle(&self) -> bool {
        const SHORTEST: Nanos = Nanos::millis(1);
        matches!(self.stage, Stage::Asleep { is_stuck: false, stack, .. }
            if stack.is_some() || self.length() >= SHORTEST)
    }

    pub(crate) fn length(&self) -> Nanos {
        Nanos::between(self.from, self.to)
    }
}

/// Where a request is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Stage {
    /// In the guest's block layer, or its card's queue.
    GuestQueue,
    Doorbell(VcpuIndex),
    /// The thread that serves it runs.
    Work(Task),
    /// That thread is being woken.
    Waking(Task),
    CpuWait(Task, Cpu),
    /// That thread sleeps, and not for any request of its own to a disk.
    Asleep {
        thread: Task,
        stack: Option<StackIndex>,
        waker: Option<Waker>,
        /// Whether the trace shows that it did not just wait for work.
        is_stuck: bool,
    },
    /// The cgroup is a position among its VM's.
    Limit {
        disk: DiskId,
        cgroup: Option<usize>,
    },
    /// Each is slow if the two together took longer than the VM's own load explains.
    HostQueue {
        disk: DiskId,
        is_slow: bool,
    },
    HostDisk {
        disk: DiskId,
        is_slow: bool,
    },
    /// With something that is no thread of the VMM, if anything shows what.
    Outside(Option<Source>),
    Interrupt(VcpuIndex),
    /// From the guest's handler, until the task that it wakes runs on this vCPU.
    Completion(VcpuIndex),
    Unknown,
}

/// What has interrupted a guest, or woken a thread of its VMM.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Source {
    Thread(Task),
    Irq(Irq),
}
