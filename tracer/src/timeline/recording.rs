//! Several machines' files, with hosts and guests paired.
//!
//! A pair needs its ids to agree both ways: the guest's `TIME_SHIFT` names the host, and a `GUEST`
//! option of the host names the guest.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::stream::LaneId;
use super::{Error, Events, Machine, MissingGuest, PairingWarning, find, names};
use crate::base::ids::{BufferIndex, Cpu, MachineIndex};
use crate::base::time::Ticks;
use crate::files::{Inputs, guest_path};
use crate::format::dat::GuestOption;

/// One or more trace.dat files, read together.
pub struct Recording {
    machines: Vec<Machine>,
    /// Each with the guest that it is about.
    pub(crate) pairing_warnings: Vec<(MachineIndex, PairingWarning)>,
    /// The same as sentences.
    warnings: Vec<String>,
}

impl Recording {
    /// Opens files in any order, and pairs the hosts among them with their guests.
    pub fn open<P: AsRef<Path>>(paths: impl IntoIterator<Item = P>) -> Result<Self, Error> {
        let machines = paths.into_iter().map(|path| Machine::open(path.as_ref()));
        Ok(Self::new(machines.collect::<Result<_, _>>()?))
    }

    /// The same, with the guests' files that lie beside their hosts'. Also says which are missing.
    pub(crate) fn open_with_guests(paths: &[PathBuf]) -> Result<(Self, Vec<MissingGuest>), Error> {
        let mut machines =
            paths.iter().map(|path| Machine::open(path)).collect::<Result<_, _>>()?;
        let missing = find::add_guests(&mut machines);
        Ok((Self::new(machines), missing))
    }

    pub(crate) fn new(mut machines: Vec<Machine>) -> Self {
        machines.iter_mut().enumerate().for_each(|(given, machine)| machine.given = given);
        let hosts = hosts_of(&machines);
        // A guest that was given before its host moves to just after it.
        machines.sort_by_key(|machine| match hosts[machine.given] {
            Some(host) if host > machine.given => (host, 1),
            _ => (machine.given, 0),
        });
        for host in 0..machines.len() {
            let file_of = |guest: &GuestOption| {
                let is_it = |file: &&Machine| file.head().trace_id() == Some(guest.trace_id);
                machines.iter().find(is_it).map(Machine::path)
            };
            let guests = names::guests((machines[host].head(), machines[host].path()), file_of);
            machines[host].guests = guests;
        }
        let mut pairing_warnings = Vec::new();
        for (index, host) in hosts_of(&machines).into_iter().enumerate() {
            if let Some(host) = host {
                let GuestOption { name, mut vcpus, .. } =
                    entry(&machines[host], &machines[index]).cloned().unwrap_or_default();
                vcpus.retain(|(_, thread)| thread.0 > 0);
                let guest = &mut machines[index];
                (guest.host, guest.name, guest.vcpus) = (Some(MachineIndex(host)), name, vcpus);
                for instance in guest.unsynced_instances() {
                    let warning = PairingWarning::Instance { guest: guest.path().into(), instance };
                    pairing_warnings.push((MachineIndex(index), warning));
                }
            } else if let Some(why) = mismatch(&machines, index) {
                machines[index].adjustments.no_shift = true;
                pairing_warnings.push((MachineIndex(index), why));
            }
        }
        names::tell_apart(&mut machines);
        let warnings = pairing_warnings.iter().map(|(_, warning)| warning.to_string()).collect();
        Self { machines, pairing_warnings, warnings }
    }

    /// The files, in the order given, except that a host comes before its guests.
    pub fn machines(&self) -> &[Machine] {
        &self.machines
    }

    pub(crate) fn machines_mut(&mut self) -> &mut [Machine] {
        &mut self.machines
    }

    /// One sentence for each guest that does not belong to the host beside it, and for each
    /// instance of a guest that keeps its own clock.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The machines, each after its position.
    pub(crate) fn numbered(&self) -> impl Iterator<Item = (MachineIndex, &Machine)> {
        MachineIndex::enumerate(&self.machines)
    }

    /// The paired guests of a host, each with its position in [`Self::machines`].
    pub(crate) fn guests_of(
        &self,
        host: MachineIndex,
    ) -> impl Iterator<Item = (MachineIndex, &Machine)> {
        self.numbered().filter(move |(_, machine)| machine.host == Some(host))
    }

    /// The machine that the others are guests of, or else the first that was given.
    pub(crate) fn main_host(&self) -> MachineIndex {
        if let Some(host) = self.machines.iter().find_map(|machine| machine.host) {
            return host;
        }
        let naming_guests = self.machines.iter().position(|m| m.head().guests().next().is_some());
        MachineIndex(naming_guests.unwrap_or(0))
    }

    /// Moves all times so that the first event is at 0.
    pub(crate) fn align_to_first_event(&mut self) {
        let first = self.events().next_until(Ticks::MAX).map_or(0, |event| event.time().0);
        for machine in &mut self.machines {
            machine.adjustments.offset = machine.adjustments.offset.wrapping_sub_unsigned(first);
        }
    }

    /// What no output may replace: these files, and those of their guests.
    pub(crate) fn inputs(&self) -> Inputs {
        let mut inputs = Inputs::default();
        for machine in &self.machines {
            inputs.add(machine.path());
            for guest in machine.head().guests() {
                inputs.protect(&guest_path(machine.path(), &guest.name));
            }
        }
        inputs
    }

    /// Starts a pass over all events, in order of corrected time.
    pub fn events(&self) -> Events<'_> {
        Events::new(&self.machines)
    }

    /// The same for those within `range`. Some others may come too.
    pub(crate) fn events_within(&self, range: &RangeInclusive<Ticks>) -> Events<'_> {
        Events::within(&self.machines, |_| true, range)
    }

    /// The same for one CPU of one buffer.
    pub(crate) fn events_of(
        &self,
        machine: MachineIndex,
        buffer: BufferIndex,
        cpu: Cpu,
    ) -> Events<'_> {
        Events::of_lanes(&self.machines, |place| place == LaneId { machine, buffer, cpu })
    }
}

/// The `GUEST` option in which `host` names `guest`.
fn entry<'a>(host: &'a Machine, guest: &Machine) -> Option<&'a GuestOption> {
    host.guests().iter().find(|entry| Some(entry.trace_id) == guest.head().trace_id())
}

/// The position of each machine's host.
fn hosts_of(machines: &[Machine]) -> Vec<Option<usize>> {
    let host_of = |guest: &Machine| {
        let wanted = guest.head().time_shift()?.host;
        machines.iter().position(|host| {
            // trace-cmd stores no id of the host's own if it traced only instances there.
            let named = host.head().trace_id().is_none_or(|id| id == wanted);
            named && host.given != guest.given && entry(host, guest).is_some()
        })
    };
    machines.iter().map(host_of).collect()
}

/// Why a machine that has no host is not the guest that it seems to be, if it seems to be one.
fn mismatch(machines: &[Machine], index: usize) -> Option<PairingWarning> {
    let guest = &machines[index];
    let others = || machines.iter().filter(|other| other.given != guest.given);
    let claimant = others().find(|other| entry(other, guest).is_some());
    let (path, id) = (guest.path().into(), guest.head().trace_id());
    let Some(shift) = guest.head().time_shift() else {
        return Some(PairingWarning::NoTimeShift { guest: path, host: claimant?.path().into() });
    };
    if let Some(host) = others().find(|other| other.head().trace_id() == Some(shift.host)) {
        return Some(PairingWarning::NotListed { guest: path, host: host.path().into(), id });
    }
    let host = claimant.or_else(|| others().find(|other| other.head().time_shift().is_none()))?;
    let (wanted, found) = (shift.host, host.head().trace_id());
    Some(PairingWarning::OtherHost { guest: path, host: host.path().into(), wanted, found })
}
