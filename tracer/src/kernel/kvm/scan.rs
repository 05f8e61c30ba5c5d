//! Finds VMs without eBPF: a VMM is a process with a file named `kvm-vm` or `kvm-vcpu:<id>`.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::CapabilitySet;

use super::debugfs::Directories;
use super::process::{Process, number, numbered, stat};
use super::threads::{file_being_run, named_vcpu_threads};
use super::{KvmVcpu, VmKey, VmObject, Vmm};
use crate::base::ids::{Pid, VcpuId};
use crate::kernel::bpf::FactSource;
use crate::kernel::system::is_capable;

/// A process's KVM files by descriptor: a vCPU's id, or `None` for the VM itself.
type KvmFiles = BTreeMap<u32, Option<VcpuId>>;

/// Whether procfs shows us the files of other users' processes.
pub(crate) fn sees_every_process() -> bool {
    // CAP_SYS_PTRACE reads the links, and either of the others lists their directory.
    is_capable(CapabilitySet::SYS_PTRACE)
        && (is_capable(CapabilitySet::DAC_READ_SEARCH) || is_capable(CapabilitySet::DAC_OVERRIDE))
}

/// The VMMs in the order of their pids, with the ids of their vCPUs and no more.
pub(crate) fn vmms() -> Vec<Vmm> {
    holders().into_iter().map(|(vmm, _)| vmm).collect()
}

/// The VMMs, with all that debugfs and their threads tell.
pub(crate) fn survey_without_ebpf() -> Vec<Vmm> {
    complete(holders())
}

/// The same for one process that has just created a VM, and may not hold its file yet.
pub(crate) fn survey_process(process: Pid) -> Vec<Vmm> {
    let files = kvm_files(process);
    complete(Vec::from_iter(describe(process, &files).map(|vmm| (vmm, files))))
}

fn complete(holders: Vec<(Vmm, KvmFiles)>) -> Vec<Vmm> {
    let debugfs = Directories::list().inspect_err(|error| log::trace!("{error:#}")).ok();
    let complete = |(mut vmm, files): (Vmm, KvmFiles)| {
        if let Some(debugfs) = &debugfs {
            vmm.vcpus.extend(debugfs.vcpus(vmm.pid()).into_iter().map(|vcpu| (vcpu.id, vcpu)));
            vmm.exits = debugfs.exits(vmm.pid());
        }
        if FactSource::Names.enabled() {
            map_sleeping_threads(&mut vmm, &files);
            map_named_threads(&mut vmm);
        }
        vmm
    };
    holders.into_iter().map(complete).collect()
}

/// The ids of the vCPUs that a process holds. One that is no VMM has none.
pub(crate) fn vcpu_ids(process: Pid) -> Vec<VcpuId> {
    kvm_files(process).into_values().flatten().collect()
}

/// The QEMU processes, whether they use KVM or not.
pub(crate) fn emulators() -> Vec<Vmm> {
    let processes = numbered("/proc").into_iter().filter_map(|pid| describe(pid, &KvmFiles::new()));
    processes.filter(|vmm| vmm.comm.starts_with("qemu-system") || vmm.comm == "qemu-kvm").collect()
}

fn holders() -> Vec<(Vmm, KvmFiles)> {
    let all = numbered("/proc").into_iter().map(|pid| (pid, kvm_files(pid)));
    let holders: BTreeMap<_, _> = all.filter(|(_, files)| !files.is_empty()).collect();
    // A child with just its parent's files has inherited them, and cannot use them.
    let inherited = |pid: Pid, files: &KvmFiles| {
        stat(pid, pid).is_some_and(|stat| holders.get(&Pid(stat.ppid)) == Some(files))
    };
    let owners = holders.iter().filter(|&(&pid, files)| !inherited(pid, files));
    owners.filter_map(|(&pid, files)| Some((describe(pid, files)?, files.clone()))).collect()
}

fn describe(pid: Pid, files: &KvmFiles) -> Option<Vmm> {
    let stat = stat(pid, pid)?;
    let mut vmm = Vmm::new(VmKey { process: Process::of(&stat), object: VmObject(0) }, stat.comm);
    vmm.vcpus =
        files.values().flatten().map(|&id| (id, KvmVcpu { id, ..KvmVcpu::default() })).collect();
    Some(vmm)
}

fn kvm_files(pid: Pid) -> KvmFiles {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let kvm_file = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        let id = match target.to_str()?.strip_prefix("anon_inode:kvm-")? {
            "vm" => None,
            other => Some(VcpuId(other.strip_prefix("vcpu:")?.parse().ok()?)),
        };
        Some((number(&entry.file_name())?, id))
    };
    entries.filter_map(kvm_file).collect()
}

fn is_mapped(vmm: &Vmm) -> bool {
    vmm.vcpus.values().all(|vcpu| vcpu.thread.is_some())
}

fn map_sleeping_threads(vmm: &mut Vmm, files: &KvmFiles) {
    if is_mapped(vmm) {
        return;
    }
    for thread in vmm.key.process.threads() {
        let id = file_being_run(vmm.pid(), thread).and_then(|file| *files.get(&file)?);
        if let Some(vcpu) = id.and_then(|id| vmm.vcpus.get_mut(&id)) {
            vcpu.thread = Some(thread);
        }
    }
}

/// VMMs number their CPUs in the order of KVM's ids, so with a thread for each the two pair up.
fn map_named_threads(vmm: &mut Vmm) {
    if is_mapped(vmm) {
        return;
    }
    let named = named_vcpu_threads(vmm.pid()).unwrap_or_default();
    if named.len() == vmm.vcpus.len() {
        for (vcpu, (_, thread)) in vmm.vcpus.values_mut().zip(named) {
            vcpu.thread.get_or_insert(thread);
        }
    }
}
