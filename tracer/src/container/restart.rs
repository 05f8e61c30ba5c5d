//! Looks for the cgroup that a stopped container gets when it is started again.

use std::time::{Duration, Instant};

use super::{Container, running};

/// A search of all containers is repeated after this many times the time that it took. The smaller
/// factor holds for [`EAGER_FOR`] after any task has changed its cgroup, as one does at a start.
const EAGER_FACTOR: u32 = 4;
const IDLE_FACTOR: u32 = 100;
const EAGER_FOR: Duration = Duration::from_secs(5);
const LEAST_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct RestartSearch {
    last_move: Instant,
    last_search: Instant,
    cost: Duration,
}

impl RestartSearch {
    pub(super) fn new() -> Self {
        Self { last_move: Instant::now(), last_search: Instant::now(), cost: Duration::ZERO }
    }

    pub(super) fn note_move(&mut self) {
        self.last_move = Instant::now();
    }

    /// The new cgroup at the old one's path, as with Docker and systemd, or else a running
    /// container with the same id or name, as with Kubernetes.
    pub(super) fn successor(&mut self, stopped: &Container) -> Option<Container> {
        if let Some(cgroup) = stopped.cgroup.successor() {
            return Some(Container { cgroup, ..stopped.clone() });
        }
        let factor = if self.last_move.elapsed() < EAGER_FOR { EAGER_FACTOR } else { IDLE_FACTOR };
        if self.last_search.elapsed() < LEAST_PAUSE.max(self.cost * factor) {
            return None;
        }
        let start = Instant::now();
        let found = running().unwrap_or_default().into_iter().find(|other| {
            let has_name = stopped.name.is_some() && other.name == stopped.name;
            let is_same = other.id == stopped.id || (has_name && other.runtime == stopped.runtime);
            is_same && other.cgroup.path() != stopped.cgroup.path()
        });
        (self.last_search, self.cost) = (Instant::now(), start.elapsed());
        found
    }
}
