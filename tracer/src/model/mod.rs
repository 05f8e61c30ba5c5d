//! What each thread, CPU and vCPU of a KVM host and its guests did, and when.
//!
//! [`facts`] reads events, the [`roster`] knows which thread is which vCPU, and the [`Model`] turns
//! both into each vCPU's [`state`] over time, which it hands to an analysis as it goes.

pub(crate) mod basis;
pub(crate) mod cgroups;
pub(crate) mod coverage;
pub(crate) mod facts;
#[cfg(test)]
pub(crate) mod fixture;
pub(crate) mod names;
pub(crate) mod notes;
mod pauses;
pub(crate) mod roles;
pub(crate) mod roster;
pub(crate) mod state;
pub(crate) mod stats;
pub(crate) mod subject;
pub(crate) mod tasks;
mod throttle;
mod timebase;
mod vcpus;

pub(crate) use timebase::Timebase;
pub(crate) use vcpus::{Model, Observer};

use crate::base::ids::{MachineIndex, VmIndex};
use crate::base::time::Ticks;
use crate::timeline::{Machine, Recording};
use roster::Roster;

/// Is told how many bytes of how many have been read.
pub(crate) type Progress<'a> = &'a dyn Fn((u64, u64));

/// How many events are read between two reports of progress.
pub(crate) const PROGRESS_STEP: u64 = 1 << 16;

/// What a question is about. The recording is one host and its guests, timed in nanoseconds.
#[derive(Clone)]
pub(crate) struct Scope<'a> {
    pub(crate) recording: &'a Recording,
    pub(crate) host: MachineIndex,
    pub(crate) timebase: Timebase,
    pub(crate) roster: Roster,
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    /// The chosen VMs. If it is empty, all are chosen, and the vCPUs of unknown ones.
    pub(crate) vms: Vec<VmIndex>,
}

impl<'a> Scope<'a> {
    /// All of a recording.
    pub(crate) fn new(recording: &'a Recording, host: MachineIndex, timebase: Timebase) -> Self {
        let roster = Roster::new(recording, host);
        Self { recording, host, timebase, roster, from: Ticks(0), to: Ticks::MAX, vms: Vec::new() }
    }

    pub(crate) fn host_file(&self) -> &'a Machine {
        &self.recording.machines()[self.host]
    }

    pub(crate) fn includes(&self, vm: Option<VmIndex>) -> bool {
        self.vms.is_empty() || vm.is_some_and(|vm| self.vms.contains(&vm))
    }

    /// Whether a machine is the host or a chosen guest.
    pub(crate) fn includes_machine(&self, machine: MachineIndex) -> bool {
        let vm = self.roster.vm_in(machine);
        machine == self.host || vm.is_some() && self.includes(vm)
    }
}
