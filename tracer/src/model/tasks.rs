//! One machine's tasks: which is which when a pid is used again, and what each belongs to.

use std::borrow::Cow;

use foldhash::HashMap;

use super::cgroups::{CgroupIndex, Cgroups};
use super::decode::{Inherits, Leaving, SwitchSide};
use crate::base::ids::Pid;
use crate::format::bytes::{padded, until_nul};
use crate::format::private::tasks::HostTasks;
use crate::timeline::Machine;

/// The kernel's own limit, with the NUL.
const TASK_NAME: usize = 16;

/// A thread, told apart from the others that have had its pid.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Task {
    pub(crate) pid: Pid,
    /// How many had the pid earlier in the recording.
    predecessors: u32,
}

impl Task {
    pub(crate) const IDLE: Self = Self::first(Pid(0));

    /// As one number, and back.
    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.predecessors) << 32 | u64::from(self.pid.0 as u32)
    }

    #[inline]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { pid: Pid(bits as i32), predecessors: (bits >> 32) as u32 }
    }

    const fn first(pid: Pid) -> Self {
        Self { pid, predecessors: 0 }
    }
}

/// Tasks may share a core only if they have the same cookie, or none.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Cookie(usize);

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum Stage {
    /// No event has shown it yet.
    #[default]
    Unseen,
    /// It has been made, and has not run.
    Born,
    Alive,
    Dead,
}

#[derive(Clone, Debug, Default)]
struct TaskRecord {
    predecessors: u32,
    stage: Stage,
    name: Option<[u8; TASK_NAME]>,
    /// It has been switched in since it had that name, and so may have renamed itself.
    is_running: bool,
    /// The first thread of its process, if it is known to be one of several.
    process: Option<Task>,
    cgroup: Option<CgroupIndex>,
    /// The cgroup that its pid was in when the recording ended.
    last_cgroup: Option<CgroupIndex>,
    cookie: Option<Cookie>,
}

pub(crate) struct Tasks<'a> {
    machine: &'a Machine,
    /// The latest holder of each pid.
    latest: HashMap<Pid, TaskRecord>,
    earlier: HashMap<Task, TaskRecord>,
}

impl<'a> Tasks<'a> {
    pub(super) fn new(machine: &'a Machine) -> Self {
        Self { machine, latest: HashMap::default(), earlier: HashMap::default() }
    }

    /// Takes in what a host's file says. `from_the_start` is false if its oldest events are gone.
    pub(super) fn learn_stored(
        &mut self,
        stored: &HostTasks,
        cgroups: &Cgroups,
        from_the_start: bool,
    ) {
        for cgroup in &stored.cgroups {
            let index = cgroups.find(cgroup.id);
            cgroup.threads.iter().for_each(|&pid| self.entry(pid).cgroup = index);
        }
        for cgroup in &stored.cgroups {
            for &pid in &cgroup.later_threads {
                let record = self.entry(pid);
                record.last_cgroup = cgroups.find(cgroup.id);
                record.cgroup = record.cgroup.filter(|_| from_the_start).or(record.last_cgroup);
            }
        }
        for process in &stored.processes {
            self.entry(process.pid).name = Some(padded(process.name.as_bytes()));
            for &pid in process.threads.iter().chain([&process.pid]) {
                self.entry(pid).process = Some(Task::first(process.pid));
            }
        }
        for (number, threads) in stored.cookies.iter().enumerate() {
            threads.iter().for_each(|&pid| self.entry(pid).cookie = Some(Cookie(number)));
        }
    }

    #[inline]
    fn entry(&mut self, pid: Pid) -> &mut TaskRecord {
        self.latest.entry(pid).or_default()
    }

    fn record(&self, task: Task) -> Option<&TaskRecord> {
        let latest = self.latest.get(&task.pid);
        latest.filter(|record| record.predecessors == task.predecessors).or(self.earlier.get(&task))
    }

    /// The task that has this pid now.
    #[inline]
    pub(crate) fn current(&self, pid: Pid) -> Task {
        Task { pid, predecessors: self.latest.get(&pid).map_or(0, |record| record.predecessors) }
    }

    /// Whether the file's lists of threads mean this task, and not one that got its pid later.
    pub(super) fn is_first(task: Task) -> bool {
        task.predecessors == 0
    }

    /// Takes in a context switch. Returns the task that runs next.
    #[inline]
    pub(super) fn switch(
        &mut self,
        prev: SwitchSide<'_>,
        leaving: Leaving,
        next: SwitchSide<'_>,
    ) -> Task {
        if prev.pid != Pid(0) {
            let record = self.entry(prev.pid);
            (record.name, record.is_running) = (Some(padded(prev.name)), false);
            record.stage = if leaving == Leaving::Dead { Stage::Dead } else { Stage::Alive };
        }
        if next.pid == Pid(0) {
            return Task::IDLE;
        }
        let mut record = self.entry(next.pid);
        if record.stage == Stage::Dead {
            record = self.begin_task(next.pid);
        }
        (record.name, record.is_running, record.stage) =
            (Some(padded(next.name)), true, Stage::Alive);
        Task { pid: next.pid, predecessors: record.predecessors }
    }

    /// A task that is exiting shows as dead whenever it sleeps. Unlike a new task, it is then woken.
    #[inline]
    pub(super) fn wake(&mut self, pid: Pid) {
        if let Some(record) = self.latest.get_mut(&pid).filter(|record| record.stage == Stage::Dead)
        {
            record.stage = Stage::Alive;
        }
    }

    /// Takes in an event that reports a new task. There may be several for one task.
    pub(super) fn birth(&mut self, pid: Pid, parent: Pid, inherits: Inherits) {
        if pid == Pid(0) {
            return;
        }
        let (maker, parent) = (self.current(parent), self.entry(parent).clone());
        let process = inherits.process.then(|| parent.process.unwrap_or(maker));
        let record = match self.entry(pid).stage {
            Stage::Born => self.entry(pid),
            _ => self.begin_task(pid),
        };
        record.process = process.or(record.process);
        record.cookie = record.cookie.or(parent.cookie);
        if inherits.cgroup {
            record.cgroup = parent.cgroup.or(record.cgroup);
        }
        if process.is_some() {
            self.entry(maker.pid).process = process;
        }
    }

    #[cold]
    fn begin_task(&mut self, pid: Pid) -> &mut TaskRecord {
        let record = self.latest.entry(pid).or_default();
        if record.stage != Stage::Unseen {
            let (predecessors, cgroup) = (record.predecessors, record.last_cgroup);
            let next = TaskRecord {
                predecessors: predecessors + 1,
                cgroup,
                last_cgroup: cgroup,
                ..TaskRecord::default()
            };
            self.earlier.insert(Task { pid, predecessors }, std::mem::replace(record, next));
        }
        record.stage = Stage::Born;
        record
    }

    /// The event names just the first thread when a whole process moves, and also when that thread
    /// moves alone. So where the others end up is sure only for those that were with it.
    pub(super) fn attach(&mut self, pid: Pid, to: Option<CgroupIndex>) {
        let (task, record) = (self.current(pid), self.entry(pid));
        let from = std::mem::replace(&mut record.cgroup, to);
        if record.process == Some(task) {
            let others = self.latest.iter_mut().filter(|(other, _)| **other != pid);
            for (_, other) in others.filter(|(_, other)| other.process == Some(task)) {
                other.cgroup = match other.last_cgroup {
                    _ if other.cgroup == from => to,
                    last => last.or(other.cgroup),
                };
            }
        }
    }

    #[inline]
    pub(super) fn cgroup(&self, pid: Pid) -> Option<CgroupIndex> {
        self.latest.get(&pid)?.cgroup
    }

    pub(super) fn cookie(&self, pid: Pid) -> Option<Cookie> {
        self.latest.get(&pid)?.cookie
    }

    /// The cgroup that a task was in last.
    pub(super) fn last_cgroup(&self, task: Task) -> Option<CgroupIndex> {
        self.record(task)?.cgroup
    }

    /// The first thread of a task's process, if it is known to have several.
    pub(crate) fn process(&self, task: Task) -> Option<Task> {
        self.record(task)?.process
    }

    /// The name that the task had when it last left a CPU, or else in the file's table.
    pub(crate) fn name(&self, task: Task) -> String {
        self.borrowed_name(task).into()
    }

    pub(crate) fn borrowed_name(&self, task: Task) -> Cow<'_, str> {
        let stored = self.machine.task_name(task.pid).filter(|_| self.current(task.pid) == task);
        let name = match self.record(task) {
            Some(TaskRecord { name: Some(name), is_running, .. })
                if !is_running || stored.is_none() =>
            {
                until_nul(name)
            }
            _ => stored.unwrap_or(b"<...>"),
        };
        String::from_utf8_lossy(name)
    }

    /// The name of its process, or else its own.
    pub(crate) fn program(&self, task: Task) -> String {
        self.name(self.process(task).unwrap_or(task))
    }
}
