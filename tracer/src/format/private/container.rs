//! Which container an instance traced, and the pids that its tasks had inside.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::Pid;
use crate::base::text::printable;
use crate::base::time::Timestamp;
use crate::format::dat::Head;

/// How many digits of an id the runtimes themselves show.
pub(crate) const SHORT_ID: usize = 12;

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct ContainerInfo {
    /// The name of the instance that holds its events.
    pub(crate) instance: String,
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    /// Its path from the root of its hierarchy.
    pub(crate) cgroup: String,
    /// Sorted by `pid`, then by `since`.
    pub(crate) tasks: Vec<ContainerTask>,
    #[serde(default)]
    pub(crate) missed: Missed,
}

/// The members that ftrace may not have traced all along, by their pids in the events.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Missed {
    /// They had run before they were put on ftrace's list.
    pub(crate) late: BTreeSet<Pid>,
    /// They came while the list may have been incomplete, and were gone before it was read back.
    pub(crate) unconfirmed: BTreeSet<Pid>,
}

/// How many tasks of one container have events missing, in part or altogether.
#[derive(Debug)]
pub(crate) struct MissedTasks {
    instance: String,
    late: usize,
    unconfirmed: usize,
}

impl MissedTasks {
    /// For each of a file's containers that has missed any.
    pub(crate) fn of(head: &Head) -> Vec<Self> {
        let count = |ContainerInfo { instance, missed, .. }| Self {
            instance,
            late: missed.late.len(),
            unconfirmed: missed.unconfirmed.difference(&missed.late).count(),
        };
        head.private().flatten().map(count).filter(|missed| missed.count() > 0).collect()
    }

    /// The kernel does not count a missed task's events, so each task stands for one.
    pub(crate) fn count(&self) -> u64 {
        (self.late + self.unconfirmed) as u64
    }
}

impl fmt::Display for MissedTasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} lost events of tasks that ran before ftrace could be told of them: {} traced \
             late, up to {} not at all",
            printable(&self.instance),
            self.late,
            self.unconfirmed
        )
    }
}

/// A thread that was a member.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct ContainerTask {
    /// Its pid in the events.
    pub(crate) pid: Pid,
    /// Its pid in the container's own namespace.
    pub(crate) inside: Pid,
    /// If an earlier member had the same `pid`: an uncorrected reading of the instance's clock,
    /// from just before this one was born.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) since: Option<Timestamp>,
}

impl PrivateOption for ContainerInfo {
    const ID: u16 = id::CONTAINER;
}

impl ContainerInfo {
    /// Whether a user who says `query` may mean this container.
    pub(crate) fn answers_to(&self, query: &str) -> bool {
        let query = query.trim();
        query == self.instance
            || query.trim_matches('/') == self.cgroup.trim_matches('/')
            || self.name.as_deref().is_some_and(|name| is_named(name, query))
            || starts_id(&self.id, query)
    }

    /// The pid inside of the member that had `pid` at some moment. `has_passed` says whether an
    /// uncorrected reading of the instance's clock is from before that moment.
    pub(crate) fn pid_inside(
        &self,
        pid: Pid,
        has_passed: impl Fn(Timestamp) -> bool,
    ) -> Option<Pid> {
        let first = self.tasks.partition_point(|task| task.pid < pid);
        let holders = self.tasks[first..].iter().take_while(|task| task.pid == pid);
        Some(holders.filter(|task| task.since.is_none_or(&has_passed)).last()?.inside)
    }
}

/// Whether `query` is `name`, or the end of one of Kubernetes's `namespace/pod/container`.
pub(crate) fn is_named(name: &str, query: &str) -> bool {
    name.strip_suffix(query).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
}

/// Whether `query` is the start of `id`, in either case.
pub(crate) fn starts_id(id: &str, query: &str) -> bool {
    !query.is_empty()
        && id.get(..query.len()).is_some_and(|start| start.eq_ignore_ascii_case(query))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn web() -> ContainerInfo {
        let task = |pid, inside, since: Option<u64>| ContainerTask {
            pid: Pid(pid),
            inside: Pid(inside),
            since: since.map(Timestamp),
        };
        ContainerInfo {
            instance: "web-4f1c9be0".into(),
            id: "4f1c9be0".into(),
            name: Some("shop/front-0/web".into()),
            cgroup: "/kubepods/pod1/4f1c9be0".into(),
            tasks: vec![task(500, 1, None), task(501, 2, None), task(501, 9, Some(100))],
            missed: Missed { late: [Pid(501)].into(), unconfirmed: [Pid(502)].into() },
        }
    }

    #[test]
    fn it_survives_the_file() {
        let read = ContainerInfo::from_payload(id::CONTAINER, &web().to_payload());
        assert_eq!(read.unwrap().unwrap(), web());
    }

    #[test]
    fn it_answers_to_each_of_its_names() {
        for query in ["web", "front-0/web", "4F1", " 4f1c9be0\r", "/kubepods/pod1/4f1c9be0/"] {
            assert!(web().answers_to(query), "{query}");
        }
        for query in ["", "eb", "f1c", "/kubepods", "é"] {
            assert!(!web().answers_to(query), "{query}");
        }
    }

    #[test]
    fn a_reused_pid_belongs_to_its_holder_at_the_time() {
        let at = |pid, now| web().pid_inside(Pid(pid), |since| since.0 <= now);
        assert_eq!([at(501, 99), at(501, 100), at(502, 0)], [Some(Pid(2)), Some(Pid(9)), None]);
    }
}
