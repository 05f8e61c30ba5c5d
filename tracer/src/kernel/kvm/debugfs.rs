//! KVM's directories in debugfs: `kvm/<thread that made the VM>-<fd>/vcpu<id>/`, on x86.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use super::process::process_of;
use super::{EXIT_COUNTERS, ExitCounters, KvmVcpu, Tsc, total_exits};
use crate::base::ids::{Pid, VcpuId};
use crate::kernel::bpf::FactSource;
use crate::kernel::system;

/// The directories of the VMs, by their VMM.
pub(super) struct Directories(BTreeMap<Pid, Vec<PathBuf>>);

impl Directories {
    pub(super) fn list() -> Result<Self> {
        FactSource::Debugfs.require()?;
        ensure!(system::has_global_pids(), "debugfs gives the pids of another pid namespace");
        let root = mount_point().context("debugfs is not mounted")?.join("kvm");
        let mut directories = BTreeMap::<_, Vec<_>>::new();
        for entry in
            fs::read_dir(&root).with_context(|| format!("cannot read {}", root.display()))?
        {
            let path = entry?.path();
            if let Some(vmm) = vmm_of(&path) {
                directories.entry(vmm).or_default().push(path);
            }
        }
        Ok(Self(directories))
    }

    pub(super) fn exits(&self, vmm: Pid) -> ExitCounters {
        let directories = self.0.get(&vmm).into_iter().flatten();
        total_exits(directories.map(|vm| EXIT_COUNTERS.map(|counter| value(vm, counter))))
    }

    /// In the order of their ids.
    pub(super) fn vcpus(&self, vmm: Pid) -> Vec<KvmVcpu> {
        let directories = self.0.get(&vmm).into_iter().flatten();
        let mut vcpus: Vec<_> = directories.flat_map(|vm| vcpus_in(vm)).collect();
        for vcpu in &mut vcpus {
            let is_alive = |thread: &Pid| Path::new(&format!("/proc/{vmm}/task/{thread}")).exists();
            vcpu.thread = vcpu.thread.filter(is_alive);
        }
        vcpus.sort_by_key(|vcpu| vcpu.id);
        vcpus
    }
}

/// Fails if debugfs cannot tell of VMs.
pub(crate) fn debugfs_usable() -> Result<()> {
    Directories::list().map(drop)
}

/// What debugfs says of the vCPUs of one VMM, in the order of their ids.
pub(crate) fn debugfs_vcpus(vmm: Pid) -> Result<Vec<KvmVcpu>> {
    let vcpus = Directories::list()?.vcpus(vmm);
    ensure!(!vcpus.is_empty(), "debugfs shows no vCPU of process {vmm}");
    Ok(vcpus)
}

fn mount_point() -> Option<PathBuf> {
    let usual = Path::new("/sys/kernel/debug");
    if usual.join("kvm").exists() {
        return Some(usual.to_owned());
    }
    let mounts = procfs::mounts().ok()?;
    mounts.into_iter().find(|mount| mount.fs_vfstype == "debugfs").map(|mount| mount.fs_file.into())
}

/// The thread that made a VM may have ended since, and then its vCPUs' threads tell.
fn vmm_of(vm: &Path) -> Option<Pid> {
    let maker = vm.file_name()?.to_str()?.split_once('-')?.0.parse().ok()?;
    process_of(Pid(maker)).or_else(|| vcpus_in(vm).find_map(|vcpu| process_of(vcpu.thread?)))
}

fn vcpus_in(vm: &Path) -> impl Iterator<Item = KvmVcpu> + use<> {
    fs::read_dir(vm).into_iter().flatten().flatten().filter_map(|entry| {
        let id = VcpuId(entry.file_name().to_str()?.strip_prefix("vcpu")?.parse().ok()?);
        let vcpu = entry.path();
        let thread = value(&vcpu, "pid").filter(|&tid| tid != 0).map(Pid);
        Some(KvmVcpu { id, thread, tsc: tsc(&vcpu), ..KvmVcpu::default() })
    })
}

fn tsc(vcpu: &Path) -> Option<Tsc> {
    let offset = value(vcpu, "tsc-offset")?;
    match value(vcpu, "tsc-scaling-ratio").zip(value(vcpu, "tsc-scaling-ratio-frac-bits")) {
        Some((ratio, fraction_bits)) => Some(Tsc { offset, ratio, fraction_bits }),
        None => Tsc::on_this_cpu(offset, 1),
    }
}

fn value<T: FromStr>(directory: &Path, file: &str) -> Option<T> {
    fs::read_to_string(directory.join(file)).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scaled_tsc_and_a_vcpu_that_never_ran_are_read() {
        let vm = tempfile::tempdir().unwrap();
        let vcpu = vm.path().join("vcpu300");
        fs::create_dir(&vcpu).unwrap();
        let ratio = 3_u64 << 47;
        for (file, text) in [
            ("pid", "0"),
            ("tsc-offset", "-5"),
            ("tsc-scaling-ratio", &ratio.to_string()),
            ("tsc-scaling-ratio-frac-bits", "48"),
        ] {
            fs::write(vcpu.join(file), format!("{text}\n")).unwrap();
        }
        let tsc = Tsc { offset: -5, ratio, fraction_bits: 48 };
        let expected = KvmVcpu { id: VcpuId(300), tsc: Some(tsc), ..KvmVcpu::default() };
        assert_eq!(vcpus_in(vm.path()).collect::<Vec<_>>(), [expected]);
        assert_eq!(tsc.speed(), 1.5);
    }
}
