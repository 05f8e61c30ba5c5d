//! Keeps count of the members that ran while ftrace did not have them on its list.
//!
//! A task that enters the cgroup from outside is such a member until we have added it. So are its
//! children, and any child that is born during a write to the list. Those that we find alive are
//! *late*. Of those that are gone by then we cannot tell, so they are *unconfirmed*.

use std::collections::BTreeSet;

use super::pid_list::ListUpdate;
use crate::base::ids::Pid;
use crate::format::private::container::Missed;
use crate::kernel::cgroup::task::{self, Liveness};

#[derive(Default)]
pub(super) struct MissedCounter {
    /// The new members since the list was last known to be whole.
    recent: BTreeSet<Pid>,
    /// Whether something has happened since then that can leave a member off the list.
    in_doubt: bool,
}

impl MissedCounter {
    /// Takes the new members, and the tasks that have crossed the cgroup's border.
    pub(super) fn note(&mut self, arrivals: impl IntoIterator<Item = Pid>, crossings: &[Pid]) {
        self.recent.extend(arrivals);
        self.in_doubt |= crossings.iter().any(|pid| self.recent.contains(pid));
        if !self.in_doubt {
            self.recent.clear();
        }
    }

    /// Takes what the cgroup and the lists held after the last [`note`](Self::note). Adds to
    /// `missed`, if the instance was recording.
    pub(super) fn settle(
        &mut self,
        members: &BTreeSet<Pid>,
        update: ListUpdate,
        missed: Option<&mut Missed>,
    ) {
        let suspects = &(&std::mem::take(&mut self.recent) - &update.listed) - &update.late;
        // A member that had not run yet is on the list by the next time, or late.
        let is_waiting = |pid: &Pid| members.contains(pid) && task::state(*pid) == Liveness::Alive;
        let (waiting, gone): (BTreeSet<_>, BTreeSet<_>) =
            suspects.into_iter().partition(is_waiting);
        self.in_doubt = update.wrote || !waiting.is_empty();
        self.recent = waiting;
        if let Some(missed) = missed {
            missed.late.extend(update.late);
            missed.unconfirmed.extend(gone);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No task has any of these pids.
    fn pids<const N: usize>(numbers: [i32; N]) -> BTreeSet<Pid> {
        numbers.map(|number| Pid(i32::MAX - number)).into()
    }

    #[test]
    fn only_children_of_a_time_of_doubt_are_unconfirmed() {
        let (mut counter, mut missed) = (MissedCounter::default(), Missed::default());
        counter.note(pids([1, 2]), &[]);
        counter.settle(&pids([]), ListUpdate::default(), Some(&mut missed));
        assert_eq!(missed, Missed::default());

        // 3 enters and forks 4, while 5 is forked by a member.
        counter.note(pids([3, 4, 5]), &Vec::from_iter(pids([3])));
        counter.settle(
            &pids([]),
            ListUpdate { listed: pids([5]), late: pids([3]), wrote: true },
            Some(&mut missed),
        );
        // 6 was born during that write.
        counter.note(pids([6]), &[]);
        counter.settle(&pids([]), ListUpdate::default(), Some(&mut missed));
        counter.note(pids([7]), &[]);
        counter.settle(&pids([]), ListUpdate::default(), Some(&mut missed));
        assert_eq!(missed, Missed { late: pids([3]), unconfirmed: pids([4, 6]) });
    }
}
