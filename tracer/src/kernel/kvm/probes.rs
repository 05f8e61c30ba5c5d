//! The user-space half of the `map` programs: a survey of what is there, and notices of changes.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use tracer_common::map::{ABSENT, Layout, Record, Sighting, kind};

use super::process::Process;
use super::{KvmVcpu, Tsc, VcpuSighting, VmKey, VmObject, Vmm, layout, total_exits};
use crate::base::ids::{Cid, Pid, VcpuId};
use crate::kernel::bpf::{self, BpfLink, FileIterator, Hook, Loader, Object, Rings, embedded};
use crate::kernel::{arch, system};

/// The records that the rings of all CPUs hold together. Their memory counts as ours.
const ROOM: usize = 16_000;
/// The least and the most for one CPU: 16 KiB, and 256 KiB or the start of a 1,000-vCPU VM.
const ROOM_PER_CPU: (usize, usize) = (180, 2900);

/// The probes for a VM's end are attached first, so that no VM is seen to start but not to stop.
const HOOKS: [(&str, Hook<'_>); 4] = [
    // The VMM's address space goes, even if a child of its keeps the VM's file open.
    ("map_vm_gone", Hook::Kprobe("kvm_arch_flush_shadow_all")),
    ("map_vm_gone", Hook::Kprobe("kvm_arch_destroy_vm")),
    ("map_vm_created", Hook::Kprobe("kvm_arch_init_vm")),
    match arch::VCPU_MOVES_FUNCTION {
        Some(function) => ("map_vcpu_moves", Hook::Kprobe(function)),
        None => ("map_new_thread", Hook::Kprobe("get_task_pid")),
    },
];

/// A reading of `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct MonoTime(pub(crate) Duration);

impl MonoTime {
    pub(crate) fn now() -> Self {
        Self(clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default())
    }

    pub(crate) fn from_nanoseconds(count: u64) -> Self {
        Self(Duration::from_nanos(count))
    }

    pub(crate) fn nanoseconds(self) -> u64 {
        self.0.as_nanos() as u64
    }

    pub(crate) fn plus(self, length: Duration) -> Self {
        Self(self.0 + length)
    }

    pub(crate) fn minus(self, length: Duration) -> Self {
        Self(self.0.saturating_sub(length))
    }

    /// The time since the Unix epoch, by the wall clock as it is set now.
    pub(crate) fn on_wall_clock(self) -> Duration {
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.saturating_sub(Self::now().since(self))
    }

    /// Zero if `earlier` is in fact later.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// A message about a change. It is sent just before the kernel makes that change.
#[derive(Clone, Debug)]
pub(crate) struct Notice {
    pub(crate) time: MonoTime,
    pub(crate) change: Change,
}

/// The [`Vmm`] in a change only identifies the VM. Its vCPUs are left out.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    Created(Vmm),
    Gone(VmObject),
    /// A vCPU has a new thread, or a new TSC offset and then no thread is given.
    Vcpu(Vmm, KvmVcpu),
}

/// The `map` object, in the kernel.
pub(crate) struct MapProbes {
    object: Object,
    iterator: FileIterator,
    layout: Layout,
}

impl MapProbes {
    pub(crate) fn load() -> Result<Self> {
        bpf::usable()?;
        ensure!(system::has_global_pids(), "eBPF gives the pids of another pid namespace");
        let kernel = bpf::kernel_types()?;
        let (layout, target) = (layout::look_up(&kernel)?, FileIterator::target(&kernel)?);
        drop(kernel);
        let mut object = Loader::new(embedded!("map")).global("LAYOUT", &layout).load()?;
        let iterator = FileIterator::load(&mut object, "map_survey", target)?;
        Ok(Self { object, iterator, layout })
    }

    /// How many of the modules that matter are loaded. After a rise, a new load sees more.
    pub(crate) fn modules_present() -> usize {
        let is_present = |module: &&str| Path::new("/sys/kernel/btf").join(module).exists();
        layout::MODULES.into_iter().filter(is_present).count()
    }

    /// Whether a survey of one process costs less than a whole one.
    pub(crate) fn can_survey_one(&self) -> bool {
        self.iterator.can_choose()
    }

    /// The VMs of one process or of all, complete and in the order of their keys.
    pub(crate) fn survey(&self, only: Option<Pid>) -> Result<Vec<Vmm>> {
        let mut vms = BTreeMap::new();
        let mut cids = BTreeMap::new();
        for Sighting { record, counters, vcpu: address, exit_reason } in self.iterator.run(only)? {
            if only.is_some_and(|pid| pid.0 != record.pid) {
                continue;
            }
            if record.kind == kind::VSOCK {
                // A device whose CID is not set yet holds 0.
                cids.extend((record.id != 0).then_some((Pid(record.pid), Cid(record.id))));
                continue;
            }
            let vm = vms.entry(key(&record)).or_insert_with(|| vmm(&record));
            if record.kind == kind::VCPU {
                let is_kept = |index: usize| self.layout.vcpu_counters[index] != ABSENT;
                let exits = std::array::from_fn(|index| is_kept(index).then_some(counters[index]));
                let sighting = Some(VcpuSighting { address, exit_reason: exit_reason as u32 });
                vm.vcpus.insert(VcpuId(record.id), KvmVcpu { exits, sighting, ..vcpu(&record) });
            }
        }
        for vm in vms.values_mut() {
            vm.cid = cids.get(&vm.pid()).copied();
            vm.exits = total_exits(vm.vcpus.values().map(|vcpu| vcpu.exits));
        }
        Ok(vms.into_values().collect())
    }

    /// Starts the notices. A second call fails.
    pub(crate) fn watch(&mut self) -> Result<VmWatch> {
        ensure!(arch::FIRST_ARGUMENT.is_some(), "the probes for changes are for x86-64 and arm64");
        // Some kernels have KVM's types without its code.
        ensure!(Path::new("/sys/module/kvm").exists(), "the kvm module is not loaded");
        let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
        let rings =
            self.object.rings("CHANGES", (ROOM / cpus).clamp(ROOM_PER_CPU.0, ROOM_PER_CPU.1))?;
        let links = HOOKS.iter().map(|&(program, hook)| self.object.attach(program, hook));
        let links = links.collect::<Result<_>>()?;
        let written = Hook::RawTracepoint("kvm_write_tsc_offset");
        let tsc = arch::HAS_TSC.then(|| self.object.attach("map_tsc_written", written));
        Ok(VmWatch { _links: links, tsc: tsc.transpose()?, rings, early: Vec::new() })
    }

    pub(crate) fn flush_log(&mut self) {
        self.object.flush_log();
    }
}

/// The probes at work. As a file descriptor, this polls as readable when notices arrive.
pub(crate) struct VmWatch {
    _links: Vec<BpfLink>,
    tsc: Option<BpfLink>,
    rings: Rings<Record>,
    /// Records made during the last drain. An earlier one may have been missed on another CPU.
    early: Vec<Record>,
}

impl VmWatch {
    /// The notices from before this call, in order.
    pub(crate) fn notices(&mut self) -> Vec<Notice> {
        let now = MonoTime::now();
        let mut records = self.rings.drain();
        records.append(&mut self.early);
        records.sort_by_key(|record| record.time);
        self.early = records.split_off(records.partition_point(|record| time(record) <= now));
        let notice = |record: &Record| {
            let change = match record.kind {
                kind::VM => Change::Created(vmm(record)),
                kind::VM_GONE => Change::Gone(VmObject(record.vm)),
                _ => Change::Vcpu(vmm(record), vcpu(record)),
            };
            Notice { time: time(record), change }
        };
        records.iter().map(notice).collect()
    }

    /// Ends the notices of TSC offsets.
    pub(crate) fn ignore_tsc(&mut self) {
        self.tsc = None;
    }

    /// How many notices have been lost so far.
    pub(crate) fn dropped(&self) -> Result<u64> {
        self.rings.dropped()
    }
}

impl AsFd for VmWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.rings.as_fd()
    }
}

fn time(record: &Record) -> MonoTime {
    MonoTime::from_nanoseconds(record.time)
}

fn key(record: &Record) -> VmKey {
    let started = record.started / (1_000_000_000 / procfs::ticks_per_second());
    VmKey { process: Process { pid: Pid(record.pid), started }, object: VmObject(record.vm) }
}

fn vmm(record: &Record) -> Vmm {
    let comm = record.comm.split(|&byte| byte == 0).next().unwrap_or_default();
    Vmm::new(key(record), String::from_utf8_lossy(comm).into_owned())
}

fn vcpu(record: &Record) -> KvmVcpu {
    KvmVcpu {
        id: VcpuId(record.id),
        thread: (record.tid != 0).then_some(Pid(record.tid)),
        tsc: Tsc::on_this_cpu(record.tsc_offset, record.tsc_ratio),
        ..KvmVcpu::default()
    }
}
