//! The pid that each member has inside its container, for the file.

use std::collections::BTreeMap;

use crate::base::ids::Pid;
use crate::base::time::Timestamp;
use crate::format::private::container::ContainerTask;

/// How many tasks are kept: some 25 MB in memory, and as much in the file.
pub(super) const MOST_TASKS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct InnerPids {
    /// The pid inside, by the machine's pid and [`ContainerTask::since`].
    tasks: BTreeMap<(Pid, Option<Timestamp>), Pid>,
    checkpoint: Vec<ContainerTask>,
}

impl InnerPids {
    /// Notes that the member `pid` is `inside`. If it has taken the pid over from another member,
    /// that was after `not_before`.
    pub(super) fn note(&mut self, pid: Pid, inside: Pid, not_before: Timestamp) {
        let since = match self.inside(pid) {
            Some(known) if known == inside => return,
            known => known.map(|_| not_before),
        };
        if !self.is_full() {
            self.tasks.insert((pid, since), inside);
        }
    }

    /// The pid inside of the last member that had `pid`.
    pub(super) fn inside(&self, pid: Pid) -> Option<Pid> {
        let mut holders = self.tasks.range((pid, None)..=(pid, Some(Timestamp(u64::MAX))));
        holders.next_back().map(|(_, &inside)| inside)
    }

    pub(super) fn is_full(&self) -> bool {
        self.tasks.len() >= MOST_TASKS
    }

    /// The tasks, as of the last time that they had grown by a hundredth. Whoever stores each
    /// change thus has little to do in a storm of forks.
    pub(super) fn checkpoint(&mut self) -> Vec<ContainerTask> {
        if self.tasks.len() - self.checkpoint.len() > self.checkpoint.len() / 100 {
            self.checkpoint = self.tasks();
        }
        self.checkpoint.clone()
    }

    pub(super) fn tasks(&self) -> Vec<ContainerTask> {
        self.tasks
            .iter()
            .map(|(&(pid, since), &inside)| ContainerTask { pid, inside, since })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_holder_of_a_pid_is_dated() {
        let mut pids = InnerPids::default();
        for (pid, inside, time) in [(9, 1, 10), (5, 2, 20), (9, 1, 30), (5, 3, 40), (5, 3, 50)] {
            pids.note(Pid(pid), Pid(inside), Timestamp(time));
        }
        let tasks: Vec<_> = pids.tasks().iter().map(|t| (t.pid.0, t.inside.0, t.since)).collect();
        assert_eq!(tasks, [(5, 2, None), (5, 3, Some(Timestamp(40))), (9, 1, None)]);
    }
}
