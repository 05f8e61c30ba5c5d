//! Keeps one of an instance's pid lists equal to a cgroup's threads.
//!
//! The kernel does most of it: it adds the child of a listed task, and drops a task that is freed.
//! The rest is awkward.
//!
//! - A write builds a copy of the list and swaps it in, so a fork or an exit during the write is
//!   lost. The list is therefore read back and compared, never remembered. Such a child goes
//!   untraced until then, and is counted: ftrace has no way to change a list in place.
//! - A pid can be taken off only by emptying the list, and an empty list traces everyone. So all
//!   the outsiders first go on the opposite list, of tasks not to trace, which follows forks too.
//!   That keeps them out while the list is empty, and the members are traced all along.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::base::ids::Pid;
use crate::kernel::cgroup::CgroupDir;
use crate::kernel::cgroup::task::{self, Liveness};
use crate::kernel::tracefs::{Control, Instance};

/// The kernel's `PID_MAX_LIMIT`, which no task has. It keeps a list from being empty.
const NOBODY: Pid = Pid(4 << 20);
const IDLE: Pid = Pid(0);
/// The kernel drops a dead task's pid within moments. One that lasts this long was missed, and
/// must go before another task gets it.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// How often to go through the machine's tasks in the hope of finding no new outsider.
const FENCE_ROUNDS: usize = 10;

/// The files of one kind of list.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
struct ListFiles {
    traced: &'static Control,
    untraced: &'static Control,
    follow_forks: &'static Control,
}

const EVENTS: ListFiles = ListFiles {
    traced: &Control::EVENT_PIDS,
    untraced: &Control::HIDDEN_EVENT_PIDS,
    follow_forks: &Control::EVENT_FORK,
};

const FUNCTIONS: ListFiles = ListFiles {
    traced: &Control::FUNCTION_PIDS,
    untraced: &Control::HIDDEN_FUNCTION_PIDS,
    follow_forks: &Control::FUNCTION_FORK,
};

/// What an update has found and done.
#[derive(Default)]
pub(super) struct ListUpdate {
    /// The tasks that were on the list before it.
    pub(super) listed: BTreeSet<Pid>,
    /// The members that had run without being traced.
    pub(super) late: BTreeSet<Pid>,
    pub(super) wrote: bool,
}

impl ListUpdate {
    /// Joins the updates of two lists.
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            listed: &self.listed & &other.listed,
            late: &self.late | &other.late,
            wrote: self.wrote || other.wrote,
        }
    }
}

pub(super) struct PidList {
    kind: ListFiles,
    instance: Instance,
    cgroup: CgroupDir,
    /// Listed pids that no task has, and when that was first seen.
    vacant: BTreeMap<Pid, Instant>,
    /// Whether the outsiders are still on the opposite list, after a failure.
    fenced: bool,
}

impl PidList {
    /// Fills the list for events, in an instance that traces none yet.
    pub(super) fn for_events(instance: &Instance, cgroup: &CgroupDir) -> Result<Self> {
        Self::fill(EVENTS, instance, cgroup)
    }

    /// Fills the list for functions, if the kernel can trace them.
    pub(super) fn for_functions(instance: &Instance, cgroup: &CgroupDir) -> Result<Option<Self>> {
        if !instance.has(FUNCTIONS.traced) {
            return Ok(None);
        }
        Self::fill(FUNCTIONS, instance, cgroup).map(Some)
    }

    fn fill(kind: ListFiles, instance: &Instance, cgroup: &CgroupDir) -> Result<Self> {
        let (instance, cgroup) = (instance.clone(), cgroup.clone());
        let list = Self { kind, instance, cgroup, vacant: BTreeMap::new(), fenced: false };
        list.instance.write(kind.follow_forks, "1")?;
        list.replace(BTreeSet::new())?;
        Ok(list)
    }

    /// Moves on to a restarted container's cgroup.
    pub(super) fn follow(&mut self, cgroup: &CgroupDir) {
        self.cgroup = cgroup.clone();
    }

    /// Holds the list against a fresh listing of the cgroup, and changes nothing.
    pub(super) fn compare(&self, members: &BTreeSet<Pid>) -> Result<ListUpdate> {
        let listed = self.read(self.kind.traced)?;
        // A child is in its cgroup a moment before ftrace lists it, but does not run until then.
        let is_running = |pid: &Pid| task::has_run(*pid) && task::state(*pid) == Liveness::Alive;
        let mut late: BTreeSet<_> =
            members.difference(&listed).copied().filter(is_running).collect();
        if !late.is_empty() {
            late = &late - &self.read(self.kind.traced)?;
            late.retain(|&pid| task::state(pid) != Liveness::Gone);
        }
        Ok(ListUpdate { listed, late, wrote: false })
    }

    /// Mends the list, given a fresh listing of the cgroup.
    pub(super) fn update(&mut self, members: &BTreeSet<Pid>) -> Result<ListUpdate> {
        let mut update = self.add_missing(members)?;
        if !self.fenced && !self.has_outsider(&update.listed - members)? {
            return Ok(update);
        }
        self.fenced = true;
        let exiting = self.fence()?;
        update.late.extend(self.add_missing(&self.cgroup.threads()?)?.late);
        update.late.extend(self.replace(exiting)?);
        // These have entered since they were fenced off.
        update.late.extend(&self.cgroup.threads()? & &self.read(self.kind.untraced)?);
        self.instance.write(self.kind.untraced, "")?;
        self.fenced = false;
        self.vacant.clear();
        Ok(ListUpdate { wrote: true, ..update })
    }

    fn add_missing(&self, members: &BTreeSet<Pid>) -> Result<ListUpdate> {
        let update = self.compare(members)?;
        let wrote = self.add(self.kind.traced, update.late.iter(), &[Liveness::Alive])?;
        Ok(ListUpdate { wrote, ..update })
    }

    /// Whether one of `suspects`, which are listed but were not members, has to come off the list.
    fn has_outsider(&mut self, suspects: BTreeSet<Pid>) -> Result<bool> {
        self.vacant.retain(|pid, _| suspects.contains(pid));
        if suspects.is_empty() {
            return Ok(false);
        }
        // Those that were born since the listing show in a new one.
        for &pid in suspects.difference(&self.cgroup.threads()?) {
            let is_outsider = match task::state(pid) {
                Liveness::Alive => true,
                Liveness::Exiting => false,
                Liveness::Gone => {
                    self.vacant.entry(pid).or_insert_with(Instant::now).elapsed() > STALE_AFTER
                }
            };
            if is_outsider {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Puts every outsider on the list of tasks not to trace. Returns the listed tasks that are
    /// exiting, which count as members though the cgroup no longer shows them.
    fn fence(&self) -> Result<BTreeSet<Pid>> {
        let untraced = self.kind.untraced;
        ensure!(self.instance.has(untraced), "a task that leaves stays traced before Linux 5.7");
        for _ in 0..FENCE_ROUNDS {
            let mut others = &task::all()? - &self.cgroup.threads()?;
            let listed = self.read(self.kind.traced)?;
            let is_exiting = |pid: &&Pid| task::state(**pid) != Liveness::Alive;
            let exiting: BTreeSet<_> =
                others.intersection(&listed).filter(is_exiting).copied().collect();
            let fenced = self.read(untraced)?;
            others = &(&others - &exiting) - &fenced;
            if fenced.is_empty() {
                self.instance.append(untraced, &lines(others.iter().chain([&IDLE])))?;
            } else if !self.add(untraced, others.iter(), &[Liveness::Alive, Liveness::Exiting])? {
                return Ok(exiting);
            }
        }
        bail!("other tasks come and go too quickly to take one off {}", self.kind.traced)
    }

    /// Makes the list the members, and those of `exiting` that are still there. Everyone that is
    /// not fenced off is traced meanwhile. Returns the members that were left out for a moment.
    fn replace(&self, mut exiting: BTreeSet<Pid>) -> Result<BTreeSet<Pid>> {
        let traced = self.kind.traced;
        // This takes a while, so the listing comes after it.
        self.instance.write(traced, "")?;
        exiting.retain(|&pid| task::state(pid) == Liveness::Exiting);
        let mut pids = &self.cgroup.threads()? | &exiting;
        if pids.is_empty() {
            pids.insert(NOBODY);
        }
        self.instance.append(traced, &lines(pids.iter()))?;
        // Those that were born during the write.
        Ok(self.add_missing(&self.cgroup.threads()?)?.late)
    }

    /// Appends those of `pids` that are in one of `states`. Returns whether there were any.
    fn add<'a>(
        &self,
        file: &Control,
        pids: impl Iterator<Item = &'a Pid>,
        states: &[Liveness],
    ) -> Result<bool> {
        let text = lines(pids.filter(|&&pid| states.contains(&task::state(pid))));
        if !text.is_empty() {
            self.instance.append(file, &text)?;
        }
        Ok(!text.is_empty())
    }

    fn read(&self, file: &Control) -> Result<BTreeSet<Pid>> {
        let text = self.instance.read(file)?;
        Ok(text
            .lines()
            .filter_map(|line| line.parse().ok())
            .map(Pid)
            .filter(|&pid| pid != NOBODY)
            .collect())
    }
}

fn lines<'a>(pids: impl Iterator<Item = &'a Pid>) -> String {
    pids.map(|pid| format!("{pid}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::tracefs::FakeTracefs;

    /// Two tasks that are alive for as long as the test.
    fn living() -> [Pid; 2] {
        [Pid(std::process::id() as i32), Pid(rustix::process::getppid().unwrap().as_raw_pid())]
    }

    #[test]
    fn an_empty_container_does_not_trace_everyone() {
        let (machine, directory) = (FakeTracefs::new(), tempfile::tempdir().unwrap());
        let list =
            PidList::for_events(&machine.top(), &CgroupDir::fake(directory.path(), &[])).unwrap();
        assert_eq!(machine.top().lines(EVENTS.traced), [NOBODY.to_string()]);
        assert_eq!(machine.top().lines(EVENTS.follow_forks), ["1"]);
        assert!(list.read(EVENTS.traced).unwrap().is_empty());
    }

    #[test]
    fn a_task_that_enters_is_added_and_counted_as_late() {
        let (machine, directory) = (FakeTracefs::new(), tempfile::tempdir().unwrap());
        let [first, second] = living();
        let cgroup = CgroupDir::fake(directory.path(), &[first]);
        let mut list = PidList::for_events(&machine.top(), &cgroup).unwrap();
        assert!(!list.update(&[first].into()).unwrap().wrote);

        CgroupDir::fake(directory.path(), &[first, second]);
        let update = list.update(&[first, second].into()).unwrap();
        assert_eq!((update.wrote, update.late), (true, [second].into()));
        assert_eq!(list.read(EVENTS.traced).unwrap(), [first, second].into());
    }

    #[test]
    fn the_list_is_never_emptied_unless_the_outsiders_can_be_kept_out() {
        let (machine, directory) = (FakeTracefs::new(), tempfile::tempdir().unwrap());
        let [first, second] = living();
        let cgroup = CgroupDir::fake(directory.path(), &[first, second]);
        let mut list = PidList::for_events(&machine.top(), &cgroup).unwrap();
        std::fs::remove_file(machine.top().path(EVENTS.untraced)).unwrap();

        CgroupDir::fake(directory.path(), &[first]);
        let error = list.update(&[first].into()).err().unwrap();
        assert!(error.to_string().contains("before Linux 5.7"), "{error}");
        assert_eq!(list.read(EVENTS.traced).unwrap(), [first, second].into());
    }
}
