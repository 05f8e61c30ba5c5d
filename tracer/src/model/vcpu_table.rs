//! The VMs of a recording and their vCPUs: which host thread is which guest's CPU.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::decode::{Decoded, Decoder};
use super::tasks::{Task, Tasks};
use crate::base::ids::{Cpu, MachineIndex, Pid, VcpuId, VcpuIndex, VmIndex};
use crate::base::text::{is_same_name, path_component};
use crate::base::time::Ticks;
use crate::format::private::settings::HostSettings;
use crate::format::private::sync::SyncReport;
use crate::format::private::vms::{HostVms, aliases_of};
use crate::timeline::Recording;

/// More vCPUs than any host runs. Threads beyond these are taken for ordinary tasks.
const MOST_VCPUS: usize = 16_384;

#[derive(Clone, Debug, Default)]
pub(crate) struct KnownVm {
    /// The name to show, which is unique.
    pub(crate) name: String,
    /// The name that the file gives it, which other VMs may share.
    pub(crate) plain_name: String,
    /// What else a user may call it: its number in Proxmox, or its own name if `-A` gave it another.
    aliases: Vec<String>,
    /// The VMM's process.
    pub(crate) pid: Option<Pid>,
    /// The position of its own file among the machines.
    pub(crate) machine: Option<MachineIndex>,
    pub(crate) paused_at_start: bool,
    pub(crate) paused_at_end: bool,
    pub(crate) lacks_exits: bool,
    /// Whether the host's file lacks some of its threads, so that they were worked out.
    pub(crate) inferred: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct KnownVcpu {
    pub(crate) thread: Pid,
    /// Its position in [`VcpuTable::vms`], if the host's file says whose it is.
    pub(crate) vm: Option<VmIndex>,
    pub(crate) id: Option<VcpuId>,
    /// What its guest calls it.
    pub(crate) cpu: Option<Cpu>,
}

/// The VMs and vCPUs that the host's file lists, and the vCPU threads that its events reveal.
#[derive(Clone, Debug, Default)]
pub(crate) struct VcpuTable {
    pub(crate) vms: Vec<KnownVm>,
    vcpus: Vec<KnownVcpu>,
    by_thread: HashMap<Pid, VcpuIndex>,
    /// The vCPUs whose threads have ended.
    retired: HashMap<Task, VcpuIndex>,
    /// The VM of each other thread of a VMM, its first thread included.
    helpers: HashMap<Pid, VmIndex>,
    /// For each machine, by CPU.
    by_guest_cpu: Vec<HashMap<Cpu, VcpuIndex>>,
}

impl VcpuTable {
    pub(crate) fn new(recording: &Recording, host: MachineIndex) -> Self {
        let machines = recording.machines();
        let head = machines[host].head();
        let mut vcpu_table =
            Self { by_guest_cpu: vec![HashMap::default(); machines.len()], ..Self::default() };
        let settings = head.private::<HostSettings>().flatten().flat_map(|host| host.vms);
        let mut managed_as: HashMap<_, _> =
            settings.filter_map(|vm| Some((vm.pid, vm.managed_as?))).collect();
        for vm in head.private::<HostVms>().flatten().flat_map(|all| all.vms) {
            let position = VmIndex(vcpu_table.vms.len());
            for vcpu in &vm.vcpus {
                let Some(index) = vcpu.thread.and_then(|thread| vcpu_table.find_or_add(thread))
                else {
                    continue;
                };
                vcpu_table.vcpus[index].vm = Some(position);
                vcpu_table.set_id(index, vcpu.id);
            }

            vcpu_table
                .helpers
                .extend(vm.other_threads.iter().chain([&vm.pid]).map(|&t| (t, position)));
            vcpu_table.vms.push(KnownVm {
                aliases: aliases_of(&vm.name).chain(managed_as.remove(&vm.pid)).collect(),
                plain_name: vm.name,
                pid: Some(vm.pid),
                paused_at_start: vm.paused_at_start,
                paused_at_end: vm.paused_at_end,
                lacks_exits: vm.lacks_exits,
                ..KnownVm::default()
            });
        }
        let surveyed = vcpu_table.vms.len();
        for guest in machines[host].guests() {
            let by_thread =
                guest.vcpus.iter().find_map(|(_, t)| vcpu_table[vcpu_table.find(*t)?].vm);
            let by_name = || {
                let mut called = VmIndex::all(surveyed)
                    .filter(|&vm| vcpu_table.vms[vm].plain_name == guest.name);
                match (called.next(), called.next()) {
                    (Some(only), None) if vcpu_table.vms[only].machine.is_none() => Some(only),
                    _ => None,
                }
            };
            let vm = by_thread.or_else(by_name).unwrap_or(VmIndex(vcpu_table.vms.len()));
            vcpu_table.vms.resize_with(vcpu_table.vms.len().max(vm.get() + 1), KnownVm::default);
            let mut files = recording.guests_of(host);
            let file = files.find(|(_, file)| file.head().trace_id() == Some(guest.trace_id));
            let own = &mut vcpu_table.vms[vm];
            // A guest's name is made fit for that of a file.
            let is_its_own = own.pid.is_some_and(|pid| {
                let names = [own.plain_name.clone(), format!("{}-{pid}", own.plain_name)];
                names.iter().any(|name| *name == guest.name || path_component(name) == guest.name)
            });
            if is_its_own {
                own.aliases.push(guest.name.clone());
            } else {
                let listed = std::mem::replace(&mut own.plain_name, guest.name.clone());
                own.aliases.extend(own.pid.map(|_| listed));
            }
            vcpu_table.vms[vm].machine = file.map(|(index, _)| index);
            guest.vcpus.iter().for_each(|&(cpu, thread)| vcpu_table.assign(vm, cpu, thread));
        }
        vcpu_table.tell_apart();
        vcpu_table.infer(recording, host);
        vcpu_table
    }

    /// Gives VMs of one name their VMM's pid, or else their position, as in `web-4711`.
    fn tell_apart(&mut self) {
        let mut counts = BTreeMap::<String, usize>::new();
        self.vms.iter().for_each(|vm| *counts.entry(vm.plain_name.clone()).or_default() += 1);
        let mut taken: BTreeSet<String> = counts.keys().cloned().collect();
        for (position, vm) in self.vms.iter_mut().enumerate() {
            let is_blank = vm.plain_name.trim().is_empty();
            vm.name = if is_blank { "unnamed".into() } else { vm.plain_name.clone() };
            if is_blank || counts[&vm.plain_name] > 1 {
                vm.name += &format!("-{}", vm.pid.map_or(position as i64, |pid| pid.0.into()));
                while !taken.insert(vm.name.clone()) {
                    vm.name += &format!("-{position}");
                }
            }
        }
    }

    fn assign(&mut self, vm: VmIndex, cpu: Cpu, thread: Pid) {
        let Some(index) = self.find_or_add(thread) else { return };
        let vcpu = &mut self.vcpus[index];
        if vcpu.cpu.is_none() {
            (vcpu.vm, vcpu.cpu) = (Some(vm), Some(cpu));
            if let Some(machine) = self.vms[vm].machine {
                self.by_guest_cpu[machine].insert(cpu, index);
            }
        }
    }

    /// trace-cmd often fails to find a guest's threads. If just one guest lacks any, and the
    /// threads that nobody claims can only be its own, they are given to it in order of their ids.
    fn infer(&mut self, recording: &Recording, host: MachineIndex) {
        let cpus = |machine: MachineIndex| recording.machines()[machine].cpus() as usize;
        // Where `tracer` found some of the threads, the other CPUs were offline.
        let is_ours = |m: MachineIndex| {
            recording.machines()[m].head().private::<SyncReport>().next().is_some()
        };
        let lacks =
            |&m: &MachineIndex| self.by_guest_cpu[m].len() < if is_ours(m) { 1 } else { cpus(m) };
        let with_files =
            VmIndex::enumerate(&self.vms).filter_map(|(at, vm)| Some((at, vm.machine?)));
        let lacking: Vec<_> = with_files.filter(|(_, machine)| lacks(machine)).collect();
        let [(vm, machine)] = lacking[..] else { return };

        let mut threads = BTreeMap::new();
        let mut decoder = Decoder::new(&recording.machines()[host]);
        let mut events = recording.events();
        while let Some(event) = events.next_until(Ticks::MAX) {
            if event.machine_id() == host
                && decoder.accepts(&event)
                && let Decoded::Entry { id: Some(id) } = decoder.decode(&event)
                && self.find(event.pid()).and_then(|v| self[v].vm).is_none_or(|owner| owner == vm)
                && (*threads.entry(id).or_insert(event.pid()) != event.pid()
                    || threads.len() > cpus(machine))
            {
                return;
            }
        }
        // With a vCPU that never ran, only dense ids tell which CPUs the others are.
        let complete = threads.len() == cpus(machine);
        if complete || threads.keys().all(|id| (id.0 as usize) < cpus(machine)) {
            for (rank, (id, thread)) in (0..).zip(threads) {
                let cpu = Cpu(if complete { rank } else { id.0 });
                if self.vcpu_at(machine, cpu).is_none()
                    && self.find(thread).is_none_or(|known| self[known].cpu.is_none())
                {
                    self.assign(vm, cpu, thread);
                    self.vms[vm].inferred = true;
                }
            }
        }
    }

    /// The vCPU that `thread` runs, which is added if it is new.
    #[inline]
    pub(crate) fn find_or_add(&mut self, thread: Pid) -> Option<VcpuIndex> {
        if let Some(known) = self.find(thread) {
            return Some(known);
        }
        if thread.0 <= 0 || self.vcpus.len() >= MOST_VCPUS {
            return None;
        }
        let index = VcpuIndex(self.vcpus.len() as u32);
        self.vcpus.push(KnownVcpu { thread, vm: None, id: None, cpu: None });
        self.by_thread.insert(thread, index);
        Some(index)
    }

    /// Gives a vCPU that the file does not list to the VM whose VMM has its thread.
    pub(super) fn find_vm(&mut self, vcpu: VcpuIndex, thread: Task, process: Option<Task>) {
        self.vcpus[vcpu].vm = self.vm_helped_by(thread, process);
    }

    /// The VM that a thread of `process` works for, without being a vCPU that the file lists.
    pub(super) fn vm_helped_by(&self, thread: Task, process: Option<Task>) -> Option<VmIndex> {
        let listed = |task: Task| self.helpers.get(&task.pid).filter(|_| Tasks::is_first(task));
        listed(thread).or_else(|| listed(process?)).copied()
    }

    /// The VM that the file lists a thread for, as a vCPU or not.
    pub(super) fn vm_of_thread(&self, thread: Pid) -> Option<VmIndex> {
        self.find(thread).and_then(|vcpu| self[vcpu].vm).or(self.helpers.get(&thread).copied())
    }

    /// A vCPU's thread has ended, so its pid may become another task's.
    pub(super) fn retire(&mut self, vcpu: VcpuIndex, thread: Task) {
        self.by_thread.remove(&thread.pid);
        self.retired.insert(thread, vcpu);
    }

    /// The vCPU that a task runs, or ran.
    pub(crate) fn run_by(&self, task: Task, tasks: &Tasks<'_>) -> Option<VcpuIndex> {
        let living = || self.find(task.pid).filter(|_| tasks.current(task.pid) == task);
        self.retired.get(&task).copied().or_else(living)
    }

    /// The VMs that a user means: by a name or a pid, or by anything that a table prints for one.
    pub(crate) fn choose(&self, typed: &str) -> Vec<VmIndex> {
        let is_shown_as = |name: &str| {
            let ends = typed.split_once('…');
            is_same_name(typed, name)
                || ends.is_some_and(|(start, end)| name.starts_with(start) && name.ends_with(end))
        };
        let is_called = |vm: &KnownVm| {
            let with_pid = vm.pid.map(|pid| format!("{}-{pid}", vm.plain_name));
            let names = [&vm.name, &vm.plain_name].into_iter().chain(&with_pid);
            names.chain(&vm.aliases).any(|name| is_shown_as(name))
        };
        // The first test that any VM passes decides.
        let tests: [&dyn Fn(&KnownVm) -> bool; 4] = [
            &|vm| vm.name == typed || vm.plain_name == typed,
            &|vm| vm.aliases.iter().any(|alias| alias == typed),
            &|vm| vm.pid.is_some_and(|pid| typed.parse() == Ok(pid.0)),
            &is_called,
        ];
        for test in tests {
            let found: Vec<_> =
                VmIndex::all(self.vms.len()).filter(|&vm| test(&self.vms[vm])).collect();
            if !found.is_empty() {
                return found;
            }
        }
        let vcpus = self.all().filter(|&vcpu| is_shown_as(&self.label(vcpu)));
        vcpus.filter_map(|vcpu| self[vcpu].vm).collect()
    }

    /// The VM whose file a machine is.
    pub(crate) fn vm_in(&self, machine: MachineIndex) -> Option<VmIndex> {
        self.vms.iter().position(|vm| vm.machine == Some(machine)).map(VmIndex)
    }

    /// The name of that VM.
    pub(crate) fn name_of(&self, machine: MachineIndex) -> Option<&str> {
        self.vm_in(machine).map(|vm| self.vms[vm].name.as_str())
    }

    #[inline]
    pub(crate) fn set_id(&mut self, vcpu: VcpuIndex, id: VcpuId) {
        self.vcpus[vcpu].id = Some(id);
    }

    #[inline]
    pub(crate) fn find(&self, thread: Pid) -> Option<VcpuIndex> {
        self.by_thread.get(&thread).copied()
    }

    #[inline]
    pub(crate) fn vcpu_at(&self, machine: MachineIndex, cpu: Cpu) -> Option<VcpuIndex> {
        self.by_guest_cpu[machine].get(&cpu).copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.vcpus.len()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = VcpuIndex> + use<> {
        VcpuIndex::all(self.vcpus.len())
    }

    pub(crate) fn vcpus_of(&self, vm: VmIndex) -> impl Iterator<Item = VcpuIndex> {
        self.all().filter(move |&vcpu| self[vcpu].vm == Some(vm))
    }

    /// The machine and the CPU that a vCPU is, if its guest's file is here.
    pub(crate) fn guest_cpu(&self, vcpu: VcpuIndex) -> Option<(MachineIndex, Cpu)> {
        self.vm_of(vcpu)?.machine.zip(self[vcpu].cpu)
    }

    /// `web/0`, or the thread's id for a vCPU of an unknown VM.
    pub(crate) fn label(&self, vcpu: VcpuIndex) -> String {
        let KnownVcpu { thread, id, cpu, .. } = self[vcpu];
        let number = id.map(|id| id.0).or(cpu.map(|cpu| cpu.0));
        match self.vm_of(vcpu).zip(number) {
            Some((vm, number)) => format!("{}/{number}", vm.name),
            None => format!("thread {thread}"),
        }
    }

    pub(crate) fn vm_of(&self, vcpu: VcpuIndex) -> Option<&KnownVm> {
        self[vcpu].vm.map(|vm| &self.vms[vm])
    }

    /// All vCPUs by VM and id, with those of unknown VMs last.
    pub(crate) fn in_order(&self) -> Vec<VcpuIndex> {
        let mut all: Vec<_> = self.all().collect();
        all.sort_by_key(|&index| {
            let KnownVcpu { thread, vm, id, cpu } = self[index];
            (vm.is_none(), vm, vm.and(id.map(|id| id.0).or(cpu.map(|cpu| cpu.0))), thread)
        });
        all
    }
}

impl std::ops::Index<VcpuIndex> for VcpuTable {
    type Output = KnownVcpu;

    #[inline]
    fn index(&self, vcpu: VcpuIndex) -> &KnownVcpu {
        &self.vcpus[vcpu]
    }
}
