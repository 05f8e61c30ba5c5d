//! Looks at the host's cgroups and processes, at the start of a recording and at its end.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::ids::{CgroupId, Pid};
use crate::format::private::tasks::{HostCgroup, HostProcess, HostTasks};
use crate::kernel::cgroup::{CgroupDir, Hierarchies, task};
use crate::kernel::{cores, system};

#[derive(Clone, Default)]
pub(super) struct TaskInventory {
    pub(super) found: HostTasks,
    top: Option<CgroupDir>,
    /// Each cgroup's position, and its count of throttled periods at the start.
    at_start: BTreeMap<CgroupId, (usize, u64)>,
    processes: BTreeMap<Pid, (String, BTreeSet<Pid>)>,
    cookies: BTreeMap<u64, BTreeSet<Pid>>,
}

impl TaskInventory {
    /// In a pid namespace of its own, a recorder cannot tell which task an event is about.
    pub(super) fn start(probed: bool) -> Self {
        let mut inventory = Self::default();
        if !system::has_global_pids() {
            return inventory;
        }
        inventory.top = Hierarchies::mounted().ok().and_then(Hierarchies::with_cpu_controller);
        inventory.found.probed = probed && inventory.top.is_some();
        inventory.found.hierarchy = inventory.top.as_ref().map_or(0, CgroupDir::hierarchy);
        inventory.count_processes();
        for cgroup in inventory.top.iter().flat_map(CgroupDir::tree) {
            inventory
                .at_start
                .insert(cgroup.id(), (inventory.found.cgroups.len(), cgroup.times_throttled()));
            let threads = cgroup.own_threads().unwrap_or_default();
            inventory.found.cgroups.push(HostCgroup { threads, ..describe(&cgroup) });
        }
        inventory
    }

    pub(super) fn finish(&mut self) {
        for cgroup in self.top.iter().flat_map(CgroupDir::tree) {
            let all = &mut self.found.cgroups;
            let (position, throttled_before) =
                self.at_start.get(&cgroup.id()).copied().unwrap_or_else(|| {
                    all.push(describe(&cgroup));
                    (all.len() - 1, 0)
                });
            let known = &mut all[position];
            known.quota = cgroup.quota().or(known.quota);
            known.throttled = Some(cgroup.times_throttled() > throttled_before);
            known.later_threads = cgroup.own_threads().unwrap_or_default();
            known.later_threads.retain(|thread| known.threads.binary_search(thread).is_err());
        }
        if system::has_global_pids() {
            self.count_processes();
        }
    }

    fn count_processes(&mut self) {
        let all = task::processes().unwrap_or_default();
        for (cookie, threads) in cores::cookies(all.values().flatten().copied()) {
            self.cookies.entry(cookie).or_default().extend(threads);
        }
        for (pid, threads) in all.into_iter().filter(|(_, threads)| threads.len() > 1) {
            let Some(name) = task::name(pid) else { continue };
            let others = threads.into_iter().filter(|&thread| thread != pid);
            self.processes.entry(pid).or_insert((name, BTreeSet::new())).1.extend(others);
        }

        let list = |threads: &BTreeSet<Pid>| threads.iter().copied().collect();
        let process = |(&pid, (name, threads)): (&Pid, &(String, _))| HostProcess {
            pid,
            name: name.clone(),
            threads: list(threads),
        };
        self.found.processes = self.processes.iter().map(process).collect();
        self.found.cookies = self.cookies.values().map(list).collect();
        if !self.cookies.is_empty() {
            self.found.cores = cores::shared_cores();
        }
    }
}

fn describe(cgroup: &CgroupDir) -> HostCgroup {
    HostCgroup {
        id: cgroup.id(),
        path: cgroup.path().into(),
        quota: cgroup.quota(),
        ..HostCgroup::default()
    }
}
