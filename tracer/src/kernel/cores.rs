//! Core scheduling: which tasks may share a core, and which CPUs do.

use std::collections::BTreeMap;
use std::fs;

use crate::base::ids::{Cpu, Pid};

/// The threads that have each cookie. Empty where the kernel has no core scheduling, or no use for it.
pub(crate) fn cookies(threads: impl IntoIterator<Item = Pid>) -> BTreeMap<u64, Vec<Pid>> {
    let mut cookies = BTreeMap::<_, Vec<_>>::new();
    for thread in threads {
        match cookie(thread) {
            Ok(0) => {}
            Ok(cookie) => cookies.entry(cookie).or_default().push(thread),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV)) => {
                break;
            }
            // It has ended.
            Err(_) => {}
        }
    }
    cookies
}

fn cookie(thread: Pid) -> std::io::Result<u64> {
    let mut cookie = 0u64;
    let [get, scope] = [libc::PR_SCHED_CORE_GET, libc::PR_SCHED_CORE_SCOPE_THREAD].map(i64::from);
    // SAFETY: the call writes one aligned `u64` to the address that it is given, which is one.
    let status = unsafe {
        libc::prctl(libc::PR_SCHED_CORE, get, i64::from(thread.0), scope, &raw mut cookie)
    };
    if status == 0 { Ok(cookie) } else { Err(std::io::Error::last_os_error()) }
}

/// The CPUs of each core that has several.
pub(crate) fn shared_cores() -> Vec<Vec<Cpu>> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in aya::util::online_cpus().unwrap_or_default() {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        if let Ok(siblings) = fs::read_to_string(path) {
            cores.entry(siblings).or_default().push(Cpu(cpu));
        }
    }
    cores.into_values().filter(|cpus| cpus.len() > 1).collect()
}
