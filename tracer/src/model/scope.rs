//! Chooses the files, the VMs and the times that an answer covers.

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

use super::Timebase;
use super::incident::Incident;
use super::vcpu_table::VcpuTable;
use crate::base::ids::{MachineIndex, VmIndex};
use crate::base::time::Ticks;
use crate::timeline::{Machine, Recording, Seconds};

/// One host and the guests that pair with it, timed in nanoseconds.
pub(crate) struct HostRecording {
    recording: Recording,
    host: MachineIndex,
    timebase: Timebase,
}

impl HostRecording {
    /// The user named the first `named` files, and the others were found. `hertz` is the clock's
    /// rate, if the user gave it.
    pub(crate) fn new(mut recording: Recording, named: usize, hertz: Option<u64>) -> Result<Self> {
        let host = recording.main_host();
        let host_path = recording.machines()[host].path().display().to_string();
        let (own, others): (Vec<_>, Vec<_>) = recording
            .numbered()
            .partition(|&(index, machine)| index == host || machine.host == Some(host));
        if let Some((_, other)) = others.iter().find(|(_, other)| other.given < named) {
            let other = other.path().display();
            bail!("{other} does not pair with {host_path}: leave it out, and see `tracer check`");
        }
        if !others.is_empty() {
            // A guest whose clock sync failed has been warned of, and has no place on the time line.
            let own = own.iter().map(|(_, machine)| machine.reread());
            recording = Recording::new(own.collect::<Result<_, _>>()?);
        }
        let (host, machines) = (recording.main_host(), recording.machines());
        let clock = machines[host].head().clock().unwrap_or_default();
        let timebase = Timebase::apply(&mut recording, host, hertz).with_context(|| {
            format!(
                "the clock of {host_path} is {clock}, and nothing in it says how fast that counts: \
                 give --ts2secs HZ, or record with -C mono"
            )
        })?;
        Ok(Self { recording, host, timebase })
    }

    /// The part between two times, and of the VMs that a user names, or else of all.
    pub(crate) fn scope(
        &self,
        from: Option<Seconds>,
        to: Option<Seconds>,
        vms: &[String],
    ) -> Result<AnalysisScope<'_>> {
        let mut scope = AnalysisScope::new(&self.recording, self.host, self.timebase);
        scope.from = from.map_or(scope.from, |time| time.ticks(true));
        scope.to = to.map_or(scope.to, |time| time.ticks(true));
        ensure!(scope.from < scope.to, "--to must be later than --from");
        if !scope.may_seek || from.or(to).is_none() {
            self.recording.machines().iter().for_each(Machine::read_blocks);
        }
        for wanted in vms.iter().map(|name| name.trim()) {
            let names: Vec<_> = scope.vcpu_table.vms.iter().map(|vm| vm.name.as_str()).collect();
            ensure!(
                !names.is_empty(),
                "the host's file names no VM, so --vm cannot choose one: `tracer record --kvm` \
                 stores their names"
            );
            let chosen = scope.vcpu_table.choose(wanted);
            ensure!(!chosen.is_empty(), "no VM is called {wanted}: there is {}", names.join(", "));
            ensure!(
                chosen.iter().all(|&vm| !scope.vcpu_table.vms[vm].lacks_exits),
                "the recording is about other VMs, and lacks the exits of {wanted}: name it when you \
                 record, or record all VMs, with `tracer why` alone or with `tracer record --kvm`"
            );
            scope.vms.extend(chosen);
        }
        Ok(scope)
    }
}

/// What a question is about. The recording is one host and its guests, timed in nanoseconds.
#[derive(Clone)]
pub(crate) struct AnalysisScope<'a> {
    pub(crate) recording: &'a Recording,
    pub(crate) host: MachineIndex,
    pub(crate) timebase: Timebase,
    pub(crate) vcpu_table: VcpuTable,
    pub(crate) from: Ticks,
    pub(crate) to: Ticks,
    /// Whether a pass may leave out what it does not need for that range.
    pub(crate) may_seek: bool,
    /// The chosen VMs. If it is empty, all are chosen whose exits were recorded, and the vCPUs of
    /// unknown ones.
    pub(crate) vms: Vec<VmIndex>,
    /// If `tracer watch` saved the file, which then has no events of exits.
    pub(crate) incident: Option<Incident>,
    /// If the answer is for a stranger, the names of the VMs that it must not give away.
    pub(super) hidden_names: Option<Vec<String>>,
    /// For the VMs that have a narrower range of their own.
    vm_ranges: HashMap<VmIndex, (Ticks, Ticks)>,
}

impl<'a> AnalysisScope<'a> {
    /// All of a recording.
    pub(crate) fn new(recording: &'a Recording, host: MachineIndex, timebase: Timebase) -> Self {
        let vcpu_table = VcpuTable::new(recording, host);
        Self {
            recording,
            host,
            timebase,
            vcpu_table,
            from: Ticks(0),
            to: Ticks::MAX,
            may_seek: !recording.machines().iter().all(Machine::is_small),
            vms: Vec::new(),
            incident: Incident::of(&recording.machines()[host]),
            hidden_names: None,
            vm_ranges: HashMap::default(),
        }
    }

    /// Keeps to the VMs and the times that `tracer watch` saved the file for. Nothing changes for
    /// any other file, or if other VMs have been chosen.
    pub(crate) fn narrow_to_incident(&mut self) {
        let Some(incident) = &self.incident else { return };
        let chosen =
            VmIndex::enumerate(&self.vcpu_table.vms).filter(|vm| self.includes(Some(vm.0)));
        let ranges = chosen.filter_map(|(index, vm)| Some((index, *incident.vms.get(&vm.pid?)?)));
        let ranges: HashMap<_, _> = ranges.collect();
        let whole = ranges.values().copied().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        if let Some(whole) = whole.filter(|_| self.vms.iter().all(|vm| ranges.contains_key(vm))) {
            (self.from, self.to) = whole;
            (self.vms, self.vm_ranges) = (ranges.keys().copied().collect(), ranges);
        }
    }

    #[inline]
    pub(crate) fn is_narrowed(&self) -> bool {
        !self.vm_ranges.is_empty()
    }

    pub(crate) fn range_of(&self, vm: Option<VmIndex>) -> (Ticks, Ticks) {
        vm.and_then(|vm| self.vm_ranges.get(&vm).copied()).unwrap_or((self.from, self.to))
    }

    pub(crate) fn host_file(&self) -> &'a Machine {
        &self.recording.machines()[self.host]
    }

    pub(crate) fn includes(&self, vm: Option<VmIndex>) -> bool {
        match self.vms.is_empty() {
            true => vm.is_none_or(|vm| !self.vcpu_table.vms[vm].lacks_exits),
            false => vm.is_some_and(|vm| self.vms.contains(&vm)),
        }
    }

    /// Whether a machine is the host or a chosen guest.
    pub(crate) fn includes_machine(&self, machine: MachineIndex) -> bool {
        let vm = self.vcpu_table.vm_in(machine);
        machine == self.host || vm.is_some() && self.includes(vm)
    }
}
