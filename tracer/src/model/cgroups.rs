//! The host's cgroups, and which of them are throttled on which CPU.

use std::iter::successors;

use foldhash::HashMap;

use super::decode::NamedCgroup;
use super::state::Limit;
use crate::base::ids::{CgroupId, Cpu};
use crate::format::private::tasks::{HostTasks, Quota};

/// Tasks in further cgroups have an unknown one.
const MOST_CGROUPS: usize = 1 << 20;
/// A cgroup's ancestors are followed this far.
const DEEPEST: usize = 64;

/// The position of a cgroup in [`Cgroups`].
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct CgroupIndex(u32);

#[derive(Debug)]
pub(crate) struct CgroupNode {
    pub(crate) path: String,
    /// The latest that it is known to have had.
    pub(crate) quota: Option<Quota>,
    id: CgroupId,
    parent: Option<CgroupIndex>,
    /// Whether it was throttled during the recording, by its own counter.
    counted: Option<bool>,
}

#[derive(Debug, Default)]
pub(crate) struct Cgroups {
    /// Whether the file has an event for each start and end of throttling.
    pub(super) probed: bool,
    hierarchy: Option<u32>,
    all: Vec<CgroupNode>,
    by_id: HashMap<CgroupId, CgroupIndex>,
    by_path: HashMap<String, CgroupIndex>,
    /// How many of a cgroup and its ancestors are throttled on a CPU, if any are.
    throttled: HashMap<(CgroupId, Cpu), u32>,
}

impl Cgroups {
    pub(super) fn new(stored: &HostTasks) -> Self {
        let hierarchy = if stored.cgroups.is_empty() { None } else { Some(stored.hierarchy) };
        let mut cgroups = Self { probed: stored.probed, hierarchy, ..Self::default() };
        for cgroup in &stored.cgroups {
            if let Some(index) = cgroups.add(cgroup.id, cgroup.path.clone()) {
                let added = &mut cgroups.all[index.0 as usize];
                (added.quota, added.counted) = (cgroup.quota, cgroup.throttled);
            }
        }
        cgroups
    }

    fn add(&mut self, id: CgroupId, path: String) -> Option<CgroupIndex> {
        if self.all.len() >= MOST_CGROUPS {
            return None;
        }
        let index = CgroupIndex(self.all.len() as u32);
        let parent = match path.rsplit_once('/') {
            None | Some(("", "")) => None,
            Some(("", _)) => self.by_path.get("/").copied(),
            Some((above, _)) => self.by_path.get(above).copied(),
        };
        self.by_id.insert(id, index);
        self.by_path.insert(path.clone(), index);
        self.all.push(CgroupNode { path, quota: None, id, parent, counted: None });
        Some(index)
    }

    /// Whether an event is about the hierarchy that has the CPU controller.
    pub(super) fn is_ours(&self, named: NamedCgroup<'_>) -> bool {
        self.hierarchy == Some(named.hierarchy)
    }

    /// The cgroup that an event names, which is added if it is new.
    pub(super) fn learn(&mut self, named: NamedCgroup<'_>) -> Option<CgroupIndex> {
        let path = || String::from_utf8_lossy(named.path).into_owned();
        self.find(named.id).or_else(|| self.add(named.id, path()))
    }

    pub(super) fn find(&self, id: CgroupId) -> Option<CgroupIndex> {
        self.by_id.get(&id).copied()
    }

    pub(crate) fn are_known(&self) -> bool {
        self.hierarchy.is_some()
    }

    /// A cgroup and its ancestors, from the bottom up.
    fn chain(&self, cgroup: CgroupIndex) -> impl Iterator<Item = CgroupIndex> {
        successors(Some(cgroup), |&below| self[below].parent).take(DEEPEST)
    }

    pub(super) fn is_within(&self, cgroup: CgroupIndex, id: CgroupId) -> bool {
        self.chain(cgroup).any(|above| self[above].id == id)
    }

    /// Takes in a start or an end. Returns false for an end whose start was not seen.
    pub(super) fn throttle(&mut self, on: bool, id: CgroupId, cpu: Cpu) -> bool {
        let count = self.throttled.remove(&(id, cpu)).unwrap_or(0);
        let now = if on { count.saturating_add(1) } else { count.saturating_sub(1) };
        if now > 0 {
            self.throttled.insert((id, cpu), now);
        }
        on || count > 0
    }

    pub(super) fn learn_quota(&mut self, id: CgroupId, quota: Quota) {
        if let Some(index) = self.find(id) {
            self.all[index.0 as usize].quota = Some(quota);
        }
    }

    /// After lost events, nothing is known to be throttled.
    pub(super) fn forget_throttling(&mut self) {
        self.throttled.clear();
    }

    #[inline]
    pub(super) fn any_is_throttled(&self) -> bool {
        !self.throttled.is_empty()
    }

    /// The limit that keeps a cgroup's tasks off a CPU now. The cgroups below a throttled one count
    /// as throttled too, so it is the topmost.
    pub(super) fn limit(&self, cgroup: CgroupIndex, cpu: Cpu) -> Option<Limit> {
        let throttled = |&above: &CgroupIndex| self.throttled.contains_key(&(self[above].id, cpu));
        let topmost = self.chain(cgroup).filter(throttled).last()?;
        Some(Limit::Cgroup(Some(topmost).filter(|&top| self[top].quota.is_some())))
    }

    /// Whether a cgroup or one above it is known to have had a limit.
    pub(super) fn is_limited(&self, cgroup: CgroupIndex) -> bool {
        self.chain(cgroup).any(|above| self[above].quota.is_some())
    }

    /// For a file without events of throttling: the limit that a task may have been held to, as far
    /// as the counters say. `None` rules any out.
    pub(super) fn possible_limit(&self, cgroup: Option<CgroupIndex>) -> Option<Limit> {
        let Some(cgroup) = cgroup else { return Some(Limit::Cgroup(None)) };
        let mut suspects = self.chain(cgroup).filter(|&above| self[above].counted != Some(false));
        let first = suspects.next()?;
        let is_sure = self[first].counted.is_some() && suspects.next().is_none();
        Some(Limit::Cgroup(is_sure.then_some(first)))
    }
}

impl std::ops::Index<CgroupIndex> for Cgroups {
    type Output = CgroupNode;

    fn index(&self, cgroup: CgroupIndex) -> &CgroupNode {
        &self.all[cgroup.0 as usize]
    }
}
