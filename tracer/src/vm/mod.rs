//! Which VMs run on this host, what they are called, and which threads are theirs.

mod command_line;
mod libvirt;
mod platform;
mod qemu;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};

use crate::base::ids::{Cid, Pid};
use crate::base::text::{is_same_name, printable};
use crate::format::private::vms::{HostVcpu, HostVm, HostVms};
use crate::kernel::kvm::{self, MapProbes, Vmm};
pub(crate) use platform::platform;

/// A running VM.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunningVm {
    /// The VMM's process.
    pub(crate) pid: Pid,
    /// What libvirt or the VMM's command line calls it, or else the VMM's own name.
    pub(crate) name: String,
    /// The name on the command line, if libvirt has another.
    alias: Option<String>,
    pub(crate) cid: Option<Cid>,
    /// The Unix socket in which its vsock ends, if the VMM does without the host's vsock.
    pub(crate) vsock_socket: Option<PathBuf>,
}

impl RunningVm {
    /// A name that no other VM has.
    pub(crate) fn name_with_pid(&self) -> String {
        format!("{}-{}", self.name, self.pid)
    }
}

/// The error of [`find`] for a VM that cannot be reached.
#[derive(Debug, thiserror::Error)]
#[error(
    "found no vsock CID for the VM {0}. Give it a vsock device, such as QEMU's `-device \
     vhost-vsock-pci,guest-cid=3`, or give its address as name@cid:port or name@unix:PATH"
)]
pub(crate) struct NoVsock(pub(crate) RunningVm);

/// What a VMM's command line, or its manager, says of a VM.
#[derive(Clone, Debug, Default, PartialEq)]
struct VmConfig {
    name: Option<String>,
    cid: Option<Cid>,
    vsock_socket: Option<String>,
}

/// Puts names to VMs. It reads libvirt's state once, so it is for one batch of them.
#[derive(Default)]
pub(crate) struct NameResolver {
    libvirt: OnceCell<BTreeMap<Pid, VmConfig>>,
}

impl NameResolver {
    pub(crate) fn identify(&self, vmm: &Vmm) -> RunningVm {
        let process = vmm.key.process;
        let arguments = process.arguments();
        let own = command_line::config(&arguments, &|path| process.read_file(path));
        // Without arguments the process has ended, and its pid may be another VM's by now.
        let managed = self.libvirt.get_or_init(libvirt::domains).get(&process.pid);
        let managed = match managed {
            Some(config) if !arguments.is_empty() => config.clone(),
            _ => VmConfig::default(),
        };
        let mut names =
            [managed.name, own.name].into_iter().flatten().filter(|name| !name.is_empty());
        RunningVm {
            pid: process.pid,
            name: names.next().unwrap_or_else(|| vmm.comm.clone()),
            alias: names.next(),
            cid: vmm.cid.or(managed.cid).or(own.cid),
            vsock_socket: own.vsock_socket.map(|path| process.resolve(&path)),
        }
    }
}

fn identify_all(vmms: &[Vmm]) -> Vec<RunningVm> {
    let resolver = NameResolver::default();
    vmms.iter().map(|vmm| resolver.identify(vmm)).collect()
}

/// The VMs that procfs shows, in the order of their pids. This is cheap and uses no eBPF.
pub(crate) fn running() -> Vec<RunningVm> {
    identify_all(&kvm::vmms())
}

/// The VMs that a user names, each once. Fails if there is no VM at all.
pub(crate) fn named(names: &[String]) -> Result<Vec<RunningVm>> {
    let vms = running();
    let mut named = BTreeMap::new();
    for name in names {
        let vm = choose(&vms, name)?;
        named.insert(vm.pid, vm.clone());
    }
    ensure!(!vms.is_empty(), "no KVM guest is running here: run this on the guests' host");
    Ok(named.into_values().collect())
}

/// The one VM called `name`. It has a CID or a vsock socket.
pub(crate) fn find(name: &str) -> Result<RunningVm> {
    let mut vms = running();
    if !vms.iter().any(|vm| vm.name == name) {
        let mut emulated = kvm::emulators();
        emulated.retain(|vmm| vms.iter().all(|vm| vm.pid != vmm.pid()));
        vms.extend(identify_all(&emulated));
    }
    let cure = |problem| {
        let name = printable(name);
        anyhow!("{problem}. To give the address yourself, use name@cid:port, as in {name}@3:823")
    };
    let mut vm = choose(&vms, name).map_err(cure)?.clone();
    if vm.cid.is_none() && vm.vsock_socket.is_none() {
        // A device that was plugged in later is on no command line.
        let seen = MapProbes::load().and_then(|probes| probes.survey(Some(vm.pid)));
        let seen = seen.inspect_err(|error| log::debug!("{error:#}")).unwrap_or_default();
        vm.cid = seen.iter().find_map(|vmm| vmm.cid);
        if vm.cid.is_none() {
            bail!(NoVsock(vm));
        }
    }
    Ok(vm)
}

/// An exact name wins over one that differs in case or in the space around it, and that over
/// `NAME-PID` or a pid.
fn choose<'a>(vms: &'a [RunningVm], name: &str) -> Result<&'a RunningVm> {
    let called = |matches: &dyn Fn(&str) -> bool| -> Vec<&RunningVm> {
        vms.iter()
            .filter(|vm| matches(&vm.name) || vm.alias.as_deref().is_some_and(matches))
            .collect()
    };
    let mut found = called(&|other| other == name);
    if found.is_empty() {
        found = called(&|other| is_same_name(name, other));
    }
    if found.is_empty() {
        let with_pid = |vm: &&RunningVm| {
            is_same_name(name, &vm.name_with_pid()) || name.trim().parse() == Ok(vm.pid.0)
        };
        found = vms.iter().filter(with_pid).collect();
    }
    let list =
        |vms: Vec<&RunningVm>| vms.iter().map(|vm| vm.to_string()).collect::<Vec<_>>().join(", ");
    let name = printable(name);
    let problem = match found[..] {
        [vm] => return Ok(vm),
        [first, ..] => {
            let example = format!("{}-{}", printable(&first.name), first.pid);
            bail!(
                "several VMs are called {name}: {}. Add the pid of one, as in {example}",
                list(found)
            )
        }
        [] if !vms.is_empty() => {
            format!("no VM is called {name}; found {}", list(vms.iter().collect()))
        }
        [] if kvm::sees_every_process() => format!("no VM is called {name}; found no VM at all"),
        [] => format!("no VM is called {name}; found none, but only root sees other users' VMs"),
    };
    bail!("{problem}")
}

impl fmt::Display for RunningVm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {}", printable(&self.name), self.pid)?;
        if let Some(cid) = self.cid {
            write!(f, ", CID {cid}")?;
        }
        f.write_str(")")
    }
}

/// Every VM with every thread, idle vCPUs included: through eBPF if that works.
pub(crate) fn survey() -> HostVms {
    match MapProbes::load().and_then(|probes| probes.survey(None)) {
        Ok(vmms) => host_vms(&vmms, &kvm::kernel_workers()),
        Err(error) => {
            log::debug!("listing the VMs without eBPF: {error:#}");
            survey_without_ebpf()
        }
    }
}

/// As [`survey`], from debugfs and procfs alone. A vCPU's thread may stay unknown.
pub(crate) fn survey_without_ebpf() -> HostVms {
    host_vms(&kvm::survey_without_ebpf(), &kvm::kernel_workers())
}

/// The same for one process, without a search for its vhost workers.
pub(crate) fn survey_process(process: Pid) -> HostVms {
    host_vms(&kvm::survey_process(process), &BTreeMap::new())
}

/// Whether all vCPUs of a VM are kept out of KVM just now.
pub(crate) fn is_paused(vm: &HostVm) -> bool {
    let mut threads = vm.vcpus.iter().filter_map(|vcpu| vcpu.thread).peekable();
    threads.peek().is_some() && threads.all(|thread| kvm::is_held(vm.pid, thread))
}

fn host_vms(vmms: &[Vmm], workers: &BTreeMap<Pid, Vec<Pid>>) -> HostVms {
    let vcpus = vmms.iter().flat_map(|vmm| vmm.vcpus.values());
    let vcpu_threads: BTreeSet<_> = vcpus.filter_map(|vcpu| vcpu.thread).collect();
    let describe = |(vmm, vm): (&Vmm, RunningVm)| {
        let mut other_threads = vmm.key.process.threads();
        other_threads.retain(|thread| !vcpu_threads.contains(thread));
        other_threads.extend(workers.get(&vm.pid).into_iter().flatten());
        let vcpus = vmm.vcpus.values().map(|vcpu| HostVcpu { id: vcpu.id, thread: vcpu.thread });
        HostVm {
            name: vm.name,
            pid: vm.pid,
            cid: vm.cid,
            vcpus: vcpus.collect(),
            other_threads,
            ..HostVm::default()
        }
    };
    HostVms { vms: vmms.iter().zip(identify_all(vmms)).map(describe).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vms() -> Vec<RunningVm> {
        let vm = |pid: i32, name: &str| RunningVm {
            pid: Pid(pid),
            name: name.into(),
            ..RunningVm::default()
        };
        let managed = RunningVm { alias: Some("old".into()), cid: Some(Cid(7)), ..vm(3, "db") };
        vec![vm(1, "web"), vm(2, "Web"), managed, vm(4, "a\nb")]
    }

    #[test]
    fn the_closest_spelling_wins() {
        let pid = |name: &str| choose(&vms(), name).unwrap().pid.0;
        assert_eq!(["web", "Web", " DB\r", "old", "web-2"].map(pid), [1, 2, 3, 3, 2]);
    }

    #[test]
    fn a_failure_lists_the_candidates_and_the_way_out() {
        let message = |name: &str| choose(&vms(), name).unwrap_err().to_string();
        assert!(
            message("WEB").starts_with("several VMs are called WEB: web (pid 1), Web (pid 2).")
        );
        assert!(message("x").contains("db (pid 3, CID 7), a\\x0ab (pid 4)"));
        assert!(find("no such VM").unwrap_err().to_string().contains("name@cid:port"));
    }
}
