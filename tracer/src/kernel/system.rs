//! Plain facts about the running kernel and its tasks.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use procfs::Current;
use rustix::thread::CapabilitySet;

use crate::base::ids::{Pid, TraceId};

/// System, node, release and machine, as a file's `UNAME` option has them.
pub(crate) fn uname() -> String {
    let name = rustix::system::uname();
    [name.sysname(), name.nodename(), name.release(), name.machine()]
        .map(|part| part.to_string_lossy())
        .join(" ")
}

/// `/proc/kallsyms`, with true addresses. Empty if the kernel has none to show.
pub(crate) fn symbols() -> Vec<u8> {
    let symbols = fs::read("/proc/kallsyms").unwrap_or_default();
    let hidden = symbols
        .split(|&byte| byte == b'\n')
        .all(|line| line.iter().take_while(|&&byte| byte != b' ').all(|&digit| digit == b'0'));
    if hidden {
        log::warn!(
            "the kernel hides its symbols: set kernel.kptr_restrict to 1 to get their names"
        );
        return Vec::new();
    }
    symbols
}

/// Something that changes whenever the modules' [`symbols`] do: their names and addresses.
pub(crate) fn symbols_stamp() -> String {
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    let words = modules.lines().flat_map(|line| [line.split(' ').next(), line.split(' ').nth(5)]);
    let restriction = fs::read_to_string("/proc/sys/kernel/kptr_restrict").unwrap_or_default();
    words.flatten().chain([restriction.as_str()]).collect()
}

/// One more than the highest CPU that is plugged in, online or not.
pub(crate) fn present_cpus() -> Result<u32> {
    count_cpus("/sys/devices/system/cpu/present")
}

/// The same for the CPUs that could be plugged in.
pub(crate) fn possible_cpus() -> Result<u32> {
    count_cpus("/sys/devices/system/cpu/possible")
}

fn count_cpus(path: &str) -> Result<u32> {
    let list = fs::read_to_string(path).unwrap_or_default();
    let last = list.trim().rsplit([',', '-']).next().and_then(|last| last.parse::<u32>().ok());
    Ok(last.with_context(|| format!("cannot read {path}: is sysfs mounted?"))? + 1)
}

/// The bytes that can be had without swapping, or 0 if the kernel does not say.
pub(crate) fn available_memory() -> u64 {
    procfs::Meminfo::current().ok().and_then(|memory| memory.mem_available).unwrap_or(0)
}

/// The pid that was handed out last.
pub(crate) fn latest_pid() -> Option<Pid> {
    procfs::LoadAverage::current().ok().map(|load| Pid(load.latest_pid.cast_signed()))
}

/// Whether this task exists and has not ended.
pub(crate) fn is_alive(task: Pid) -> bool {
    let stat = procfs::process::Process::new(task.0).and_then(|process| process.stat());
    task.0 == 0 || stat.is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1)
}

pub(crate) fn this_thread() -> Pid {
    Pid(rustix::thread::gettid().as_raw_nonzero().get())
}

pub(crate) fn own_threads() -> Vec<Pid> {
    let tasks = procfs::process::Process::myself().and_then(|process| process.tasks());
    tasks.into_iter().flatten().flatten().map(|task| Pid(task.tid)).collect()
}

/// Every task there is, as lines of `saved_cmdlines`.
pub(crate) fn task_names() -> Vec<u8> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let tasks = processes.filter_map(|process| process.tasks().ok()).flatten().flatten();
    let line = |task: procfs::process::Task| {
        let name = fs::read(format!("/proc/{}/task/{}/comm", task.pid, task.tid)).ok()?;
        // The kernel shows more of a kernel thread's name here than ftrace would.
        let name = name.split(|&byte| byte == b'\n' || byte == b'\0').next()?;
        Some([format!("{} ", task.tid).as_bytes(), &name[..name.len().min(15)], b"\n"].concat())
    };
    tasks.filter_map(line).flatten().collect()
}

/// Whether our pids are the ones that ftrace, eBPF and debugfs use.
pub(crate) fn has_global_pids() -> bool {
    in_first_namespace("pid", 0xefff_fffc)
}

/// Whether we see cgroups by their whole paths.
pub(crate) fn has_global_cgroups() -> bool {
    in_first_namespace("cgroup", 0xefff_fffb)
}

/// The machine's own namespaces have fixed inode numbers. A kernel may lack a kind altogether.
fn in_first_namespace(kind: &str, inode: u64) -> bool {
    fs::metadata(format!("/proc/self/ns/{kind}")).ok().is_none_or(|own| own.ino() == inode)
}

/// The kernel's lockdown mode, unless that is `none`.
pub(crate) fn lockdown() -> Option<String> {
    let modes = fs::read_to_string("/sys/kernel/security/lockdown").ok()?;
    Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned()).filter(|mode| mode != "none")
}

pub(crate) fn new_trace_id() -> TraceId {
    use std::hash::{BuildHasher, RandomState};
    // Its keys are random, and unlike `getrandom` it does not wait in a guest that has just booted.
    TraceId(RandomState::new().hash_one(std::time::SystemTime::now()).max(1))
}

/// Lets us open as many files as we may: there are a few for each CPU of each machine.
pub(crate) fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If it stays low, opening a file says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Whether this thread has all of these capabilities.
pub(crate) fn is_capable(wanted: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|held| held.effective.contains(wanted))
}

/// Gives the kernel back what the allocator has kept of memory that was freed.
pub(crate) fn return_free_memory() {
    // SAFETY: the call has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
