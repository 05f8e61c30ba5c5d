//! What procfs shows of a VMM's threads.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::process::{numbered, process_of, stat, task_file};
use crate::base::ids::{Cpu, Pid};
use crate::kernel::bpf::FactSource;

const KVM_RUN: u32 = 0xae80;
const PF_USER_WORKER: u32 = 0x0000_4000;
const PF_KTHREAD: u32 = 0x0020_0000;

/// How a thread has fared with the scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SchedStats {
    pub(crate) last_cpu: Option<Cpu>,
    /// Its time on a CPU.
    pub(crate) run: Option<Duration>,
    /// Its time ready to run but without a CPU.
    pub(crate) wait: Option<Duration>,
}

/// `None` if `process` has no such thread any more.
pub(crate) fn activity(process: Pid, thread: Pid) -> Option<SchedStats> {
    let last_cpu = stat(process, thread)?.processor.map(|cpu| Cpu(cpu as u32));
    let times = task_file(process, thread, "schedstat").unwrap_or_default();
    let mut times = times.split(' ').map(|time| time.parse().ok().map(Duration::from_nanos));
    Some(SchedStats { last_cpu, run: times.next().flatten(), wait: times.next().flatten() })
}

/// The threads that their VMM has named as vCPUs, in the order of the numbers in those names.
/// Such a number is the VMM's index for a CPU, which is not KVM's id if the ids have gaps.
pub(crate) fn named_vcpu_threads(vmm: Pid) -> Result<Vec<(Cpu, Pid)>> {
    FactSource::Names.require()?;
    let mut named = BTreeMap::new();
    for thread in numbered(format!("/proc/{vmm}/task")) {
        if let Some(index) = task_file(vmm, thread, "comm").and_then(|name| vcpu_index(&name)) {
            // A thread that a vCPU's thread has started bears its name, and comes later.
            named.entry(index).or_insert(thread);
        }
    }
    Ok(named.into_iter().collect())
}

/// Reads the names that QEMU, Firecracker, crosvm, kvmtool and Cloud Hypervisor give.
fn vcpu_index(name: &str) -> Option<Cpu> {
    const SHAPES: [(&str, &str); 5] =
        [("CPU ", "/KVM"), ("fc_vcpu ", ""), ("crosvm_vcpu", ""), ("kvm-vcpu-", ""), ("vcpu", "")];
    SHAPES.iter().find_map(|(before, after)| {
        name.trim_end().strip_prefix(before)?.strip_suffix(after)?.parse().ok().map(Cpu)
    })
}

/// The file of the vCPU that `thread` is asleep in, as the thread of an idle vCPU is.
pub(super) fn file_being_run(vmm: Pid, thread: Pid) -> Option<u32> {
    let call = task_file(vmm, thread, "syscall")?;
    let mut words = call.split(' ');
    let is_ioctl = words.next()?.parse() == Ok(libc::SYS_ioctl);
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (file, request) = (argument()? as u32, argument()? as u32);
    // A worker that the kernel started during that call shows the same registers for ever.
    let is_worker = || stat(vmm, thread).is_none_or(|stat| stat.flags & PF_USER_WORKER != 0);
    (is_ioctl && request == KVM_RUN && !is_worker()).then_some(file)
}

/// Whether a vCPU's thread is stopped, frozen, or asleep outside KVM.
pub(crate) fn is_held(vmm: Pid, thread: Pid) -> bool {
    const FREEZERS: [&str; 3] = ["__refrigerator", "do_freezer_trap", "get_signal"];
    let is_frozen = || {
        let function = task_file(vmm, thread, "wchan").unwrap_or_default();
        FREEZERS.iter().any(|freezer| function.starts_with(freezer))
    };
    let is_in_another_call = || {
        let call = task_file(vmm, thread, "syscall").unwrap_or_default();
        let number = call.split(' ').next().and_then(|number| number.parse().ok());
        number.is_some_and(|number: libc::c_long| number >= 0 && number != libc::SYS_ioctl)
    };
    match stat(vmm, thread).map(|stat| stat.state) {
        Some('T' | 't') => true,
        Some('S') => is_in_another_call() || is_frozen(),
        Some('D' | 'R') => is_frozen(),
        _ => false,
    }
}

/// The VMM that a vhost worker serves. Since Linux 6.4 a worker is one of the VMM's threads.
/// Before, it is a kernel thread, named after the thread that made it.
pub(crate) fn vmm_of_worker(worker: Pid) -> Option<Pid> {
    vmm_of_kernel_worker(worker).or_else(|| process_of(worker))
}

fn vmm_of_kernel_worker(worker: Pid) -> Option<Pid> {
    let name = task_file(worker, worker, "comm")?;
    let maker =
        name.strip_prefix("vhost-").or(name.strip_prefix("kvm-pit/"))?.trim_end().parse().ok()?;
    (stat(worker, worker)?.flags & PF_KTHREAD != 0).then(|| process_of(Pid(maker)))?
}

/// The vhost workers and timer threads that are the kernel's, by the VMM that they serve.
pub(crate) fn kernel_workers() -> BTreeMap<Pid, Vec<Pid>> {
    let mut workers = BTreeMap::<_, Vec<_>>::new();
    for worker in numbered("/proc") {
        if let Some(vmm) = vmm_of_kernel_worker(worker) {
            workers.entry(vmm).or_default().push(worker);
        }
    }
    workers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_vmm_s_thread_names_are_known() {
        for name in ["CPU 300/KVM\n", "fc_vcpu 300", "vcpu300", "crosvm_vcpu300", "kvm-vcpu-300"] {
            assert_eq!(vcpu_index(name), Some(Cpu(300)), "{name}");
        }
        for name in ["CPU 0/TCG", "vcpu", "qemu-system-x86", "vhost-12"] {
            assert_eq!(vcpu_index(name), None, "{name}");
        }
    }
}
