//! Follows each request to a virtual disk, and each packet, from its guest to the host and back.
//!
//! No id crosses that boundary. With a guest's own events, a request is the guest's, and the host's
//! part is linked to it by its doorbell, its interrupt's vector, and its sector or length. Without
//! them, it is what lies between a doorbell and an interrupt.

mod block;
mod calls;
mod delays;
mod doorbells;
mod guest_disks;
mod held_servers;
mod host;
mod host_io;
mod interrupts;
mod packets;
mod request;
mod storage;
mod tails;
mod taps;
mod vm;
mod walk;

use std::collections::VecDeque;

use foldhash::HashMap;

use delays::Throttles;
pub(crate) use delays::{Delay, outside, source_of};
use held_servers::Servers;
use host::HostCpu;
pub(crate) use request::{Device, Ending, Family, Link, Request, Source, Stage, Step, TapIndex};
use storage::Storage;
pub(crate) use taps::Tap;
use vm::VmIo;
use walk::Past;

use super::engine::HostEvidence;
use crate::base::ids::{DiskId, Pid, VmIndex};
use crate::base::time::{Nanos, Ticks};
use crate::format::private::disks::Disks;
use crate::model::decode::Decoded;
use crate::model::tasks::Task;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::Event;

/// The maker of each of the VMMs' latest threads, and when it was made.
type Births = HashMap<Task, (Task, Ticks)>;

/// Which requests an analysis wants.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Wanted {
    /// Each one, until the task that waits for it runs.
    All,
    /// Those that are long enough to have been held up, as soon as the host is done with them.
    Slow,
}

impl Wanted {
    fn shortest(self) -> Nanos {
        if self == Self::Slow { delays::LONG_WAIT } else { Nanos::ZERO }
    }
}

/// An analysis hands it all events, after the engine, and takes the requests out of `done`.
pub(crate) struct Requests {
    pub(crate) done: Vec<Request>,
    wanted: Wanted,
    vms: Vec<VmIo>,
    storage: Storage,
    births: Births,
    /// The latest times that a vCPU woke a server other than by a doorbell, as when it frees a lock.
    lock_wakes: VecDeque<(Pid, Ticks)>,
    /// Since when each task that is no vCPU has waited for a CPU.
    ready: HashMap<Pid, Ticks>,
    blind_until: Ticks,
    throttles: Throttles,
    cpus: Vec<HostCpu>,
    taps: HashMap<Vec<u8>, (VmIndex, TapIndex)>,
    /// The threads that a doorbell or a packet has woken.
    servers: HashMap<Pid, VmIndex>,
    /// The threads that those have woken.
    helpers: HashMap<Pid, VmIndex>,
    /// What interrupts a VM, and is no thread of its VMM. `None` if it serves several.
    outsiders: HashMap<Source, Option<VmIndex>>,
    /// The thread of a VMM that last woke each other task, which may raise an interrupt for it.
    relays: HashMap<Pid, Task>,
    /// Takes the place of all that, in a file of `tracer watch`.
    held_servers: Servers,
}

/// What a VM's devices need to take in an event.
struct Context<'a> {
    past: Past<'a>,
    wanted: Wanted,
    done: &'a mut Vec<Request>,
}

impl Context<'_> {
    fn now(&self) -> Ticks {
        self.past.model.now
    }

    fn wants(&self, from: Ticks, to: Ticks) -> bool {
        Nanos::between(from, to) >= self.wanted.shortest()
    }
}

impl Requests {
    pub(crate) fn new(scope: &AnalysisScope<'_>, host: &HostEvidence, wanted: Wanted) -> Self {
        let (mut vms, mut taps) = (Vec::new(), HashMap::default());
        for index in VmIndex::all(scope.vcpu_table.vms.len()) {
            let settings = host.settings_of(&scope.vcpu_table, index);
            let devices = settings.map(|settings| settings.devices.clone()).unwrap_or_default();
            for (position, name) in devices.taps.iter().enumerate() {
                taps.insert(name.clone().into_bytes(), (index, TapIndex(position)));
            }
            vms.push(VmIo::new(index, devices));
        }
        let (done, births, lock_wakes, blind_until, throttles, cpus) = Default::default();
        let (ready, servers, helpers, outsiders, relays, held_servers) = Default::default();
        let storage = Storage::new(Disks::of(scope.host_file().head()));
        Self {
            done,
            wanted,
            vms,
            storage,
            births,
            lock_wakes,
            blind_until,
            throttles,
            cpus,
            taps,
            ready,
            servers,
            helpers,
            outsiders,
            relays,
            held_servers,
        }
    }

    fn of_vm<'a>(
        &'a mut self,
        (model, host): (&'a HostModel<'a>, &'a HostEvidence),
        vm: VmIndex,
    ) -> (&'a mut VmIo, Context<'a>) {
        let (storage, births, blind_until) = (&self.storage, &self.births, self.blind_until);
        let past = Past { model, host, storage, births, lock_wakes: &self.lock_wakes, blind_until };
        (&mut self.vms[vm], Context { past, wanted: self.wanted, done: &mut self.done })
    }

    #[inline]
    pub(crate) fn event(
        &mut self,
        model: &HostModel<'_>,
        host: &HostEvidence,
        (event, decoded): (&Event<'_>, &Decoded<'_>),
    ) {
        let machine = event.machine_id();
        let is_blind = model.machines[machine].coverage.is_blind() || event.lost().is_some();
        if model.scope.incident.is_some() {
            if machine == model.scope.host && self.wanted == Wanted::Slow {
                match is_blind {
                    true => self.throttles = Throttles::default(),
                    false => self.held_server_event((model, host), event, decoded),
                }
            }
        } else if machine == model.scope.host {
            match is_blind {
                true => self.lose_host_events(model.now),
                false => self.host_event((model, host), event, decoded),
            }
        } else if let Some(vcpu) = model.vcpu_table.vcpu_at(machine, event.cpu())
            && let Some(vm) = model.vcpu_table[vcpu].vm
            && !model.host().coverage.is_over()
        {
            let (own, mut context) = self.of_vm((model, host), vm);
            match is_blind {
                true => own.lose_guest_events(&mut context),
                false => own.guest_event(&mut context, vcpu, event, decoded),
            }
        }
    }

    #[cold]
    fn lose_host_events(&mut self, now: Ticks) {
        self.blind_until = now;
        // Nothing is taken in for as long as this goes on.
        if !std::mem::take(&mut self.cpus).is_empty() {
            self.ready.clear();
            self.storage.forget_open_requests();
            self.throttles = Throttles::default();
            self.vms.iter_mut().for_each(VmIo::lose_host_events);
        }
    }

    /// Ends the requests that are still under way.
    pub(crate) fn finish(&mut self, model: &HostModel<'_>, host: &HostEvidence) {
        if model.scope.incident.is_some() && self.wanted == Wanted::Slow {
            self.finish_held_servers((model, host));
        }
        for vm in VmIndex::all(self.vms.len()) {
            let (own, mut context) = self.of_vm((model, host), vm);
            own.finish(&mut context);
        }
    }

    /// `None` until the trace has shown what a device is, and for any other kind.
    pub(crate) fn family(&self, vm: VmIndex, device: Device) -> Option<Family> {
        match device {
            Device::GuestDisk(_) => Some(Family::Disk),
            Device::Tap(_) => Some(Family::Net),
            Device::Doorbell(address) => self.vms[vm].doorbells.family(address),
            Device::Server(thread) => self.held_servers.get(&thread)?.family(),
        }
    }

    /// Whether a guest is known to have waited for a device whose family has never shown.
    pub(crate) fn was_called(&self, device: Device) -> bool {
        let Device::Server(thread) = device else { return false };
        self.held_servers.get(&thread).is_some_and(|server| server.was_called())
    }

    /// The host's disk that a device was seen to use.
    pub(crate) fn host_disk(&self, vm: VmIndex, device: Device) -> Option<DiskId> {
        match device {
            Device::GuestDisk(disk) => self.vms[vm].disks.host_disk(disk),
            Device::Doorbell(address) => self.vms[vm].doorbells.host_disk(address),
            Device::Tap(_) | Device::Server(_) => None,
        }
    }

    pub(crate) fn tap(&self, vm: VmIndex, tap: TapIndex) -> &Tap {
        &self.vms[vm].packets.taps[tap.0]
    }

    pub(crate) fn taps(&self, vm: VmIndex) -> impl Iterator<Item = (TapIndex, &Tap)> {
        (0..).map(TapIndex).zip(&self.vms[vm].packets.taps)
    }
}
