//! Reads the settings of the host and of its VMMs that explain stalls.

use std::fs;

use procfs::process::{MMPermissions, MMapPath};

use super::process::task_file;
use crate::base::ids::Pid;
use crate::format::private::settings::{HostSettings, ThreadJob, VmSettings, VmmThread};

/// How the names of threads begin, where a VMM or the kernel gives them any.
const NAMED_JOBS: [(ThreadJob, &[&str]); 5] = [
    (ThreadJob::VhostWorker, &["vhost-"]),
    (ThreadJob::Timer, &["kvm-pit"]),
    (ThreadJob::Migration, &["live_migration", "mig/", "multifd", "bg_snapshot", "postcopy/"]),
    (ThreadJob::Worker, &["worker", "iou-wrk"]),
    (ThreadJob::IoThread, &["IO ", "_disk", "_net", "virtio_", "v_blk", "v_net"]),
];

fn text(path: &str) -> Option<String> {
    fs::read_to_string(path).ok()
}

fn number(path: &str) -> Option<u64> {
    text(path)?.trim().parse().ok()
}

/// Without its VMs.
pub(crate) fn host_settings() -> HostSettings {
    let modes = text("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let swaps = text("/proc/swaps").unwrap_or_default();
    let page = rustix::param::page_size() as u64;
    HostSettings {
        huge_pages: modes.split(['[', ']']).nth(1).map(String::from),
        merged: number("/sys/kernel/mm/ksm/pages_sharing").map(|pages| pages * page),
        numa_balancing: number("/proc/sys/kernel/numa_balancing").map(|mode| mode != 0),
        halt_poll_ns: number("/sys/module/kvm/parameters/halt_poll_ns"),
        swap_devices: swaps
            .lines()
            .skip(1)
            .filter_map(|line| line.split(' ').next())
            .map(String::from)
            .collect(),
        vms: Vec::new(),
    }
}

fn status_field(status: &str, name: &str) -> Option<String> {
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

/// The sizes of a VMM's memory. Nothing here walks its page tables, which would stall a large VM.
pub(crate) fn memory_sizes(vmm: Pid) -> VmSettings {
    let status = task_file(vmm, vmm, "status").unwrap_or_default();
    let bytes = |name| {
        let kb = status_field(&status, name)?.trim_end_matches(" kB").parse::<u64>().ok()?;
        Some(kb << 10)
    };
    VmSettings {
        pid: vmm,
        swapped: bytes("VmSwap").unwrap_or(0),
        hugetlb: bytes("HugetlbPages").unwrap_or(0),
        ..VmSettings::default()
    }
}

/// The file behind a VMM's largest writable mapping, which is its guest's memory.
pub(crate) fn memory_file(vmm: Pid) -> Option<String> {
    let maps = procfs::process::Process::new(vmm.0).ok()?.maps().ok()?;
    let writable = maps.into_iter().filter(|map| map.perms.contains(MMPermissions::WRITE));
    match writable.max_by_key(|map| map.address.1 - map.address.0)?.pathname {
        MMapPath::Path(path) => Some(path.display().to_string()),
        _ => None,
    }
}

/// `None` if the thread has ended.
pub(crate) fn vmm_thread(vmm: Pid, thread: Pid, is_vcpu: bool) -> Option<VmmThread> {
    let status = task_file(thread, thread, "status")?;
    let name = status_field(&status, "Name")?;
    let job = match () {
        () if is_vcpu => None,
        () if thread == vmm => Some(ThreadJob::MainLoop),
        () => named_job(&name).or_else(|| has_event_loop(thread).then_some(ThreadJob::IoThread)),
    };
    Some(VmmThread { tid: thread, job, cpus: status_field(&status, "Cpus_allowed_list")? })
}

fn named_job(name: &str) -> Option<ThreadJob> {
    let is_called = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    NAMED_JOBS.iter().find(|(_, starts)| is_called(starts)).map(|&(job, _)| job)
}

/// Whether a thread waits for any of several files just now, as only I/O threads do.
fn has_event_loop(thread: Pid) -> bool {
    const WAITS: [&str; 4] = ["do_sys_poll", "ep_poll", "do_epoll_wait", "io_cqring_wait"];
    sleeping_stack(thread).iter().any(|function| WAITS.contains(&function.as_str()))
}

/// The kernel functions that a thread sleeps in, the innermost first. Empty if it is runnable.
pub(crate) fn sleeping_stack(thread: Pid) -> Vec<String> {
    let is_asleep = || super::process::stat(thread, thread).is_some_and(|stat| stat.state != 'R');
    let stack = is_asleep().then(|| task_file(thread, thread, "stack")).flatten();
    let stack = stack.filter(|_| is_asleep()).unwrap_or_default();
    let functions = stack.lines().filter_map(|line| line.split([' ', '+']).nth(1));
    functions.map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_has_its_job_and_its_cpus() {
        let vmm = Pid(std::process::id() as i32);
        let look = move || vmm_thread(vmm, Pid(rustix::thread::gettid().as_raw_pid()), false);
        let named = |name: &str| {
            std::thread::Builder::new()
                .name(name.into())
                .spawn(look)
                .unwrap()
                .join()
                .unwrap()
                .unwrap()
        };
        assert_eq!(named("mig/src/main").job, Some(ThreadJob::Migration));
        assert_eq!(named("IO iothread1").job, Some(ThreadJob::IoThread));
        assert_eq!(named("call_rcu").job, None);
        let first = vmm_thread(vmm, vmm, false).unwrap();
        assert_eq!(first.job, Some(ThreadJob::MainLoop));
        assert!(first.cpus.starts_with(|c: char| c.is_ascii_digit()), "{first:?}");
    }
}
