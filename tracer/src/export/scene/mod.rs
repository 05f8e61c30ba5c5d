//! A stretch of time in lanes: host CPUs, a VMM's threads, vCPUs and guest tasks.
//!
//! A [`Stretch`] says what to show. One pass gathers any number of them, and each becomes a
//! [`Scene`], which an SVG picture or a page draws.

mod bars;
mod chain;
mod gather;
mod layout;
mod stretch;

use std::rc::Rc;

use serde::Serialize;

pub(super) use bars::Bars;
pub(super) use gather::{Resolution, gather};
pub(super) use stretch::Stretch;

use crate::base::time::Ticks;

/// What a bar stands for.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Paint {
    VcpuThread,
    VmmThread,
    Taker,
    OtherTask,
    InGuest,
    InExit,
    HeldUp,
    Steal,
    Throttled,
    Paused,
    Running,
    Stalled,
    Waiting,
    Late,
    Asleep,
    Step,
    SlowStep,
}

impl Paint {
    pub(super) fn meaning(self) -> &'static str {
        match self {
            Self::VcpuThread => "a vCPU's thread",
            Self::VmmThread => "a thread of the VMM",
            Self::Taker => "a task that was in the way",
            Self::OtherTask => "another task",
            Self::InGuest => "in the guest",
            Self::InExit => "in an exit",
            Self::HeldUp => "held up in the host",
            Self::Steal => "waiting for a CPU (steal)",
            Self::Throttled => "throttled",
            Self::Paused => "paused",
            Self::Running => "running",
            Self::Stalled => "running, but its vCPU is not",
            Self::Waiting => "ready to run",
            Self::Late => "should be running",
            Self::Asleep => "asleep",
            Self::Step => "a step",
            Self::SlowStep => "a step that was held up",
        }
    }
}

/// A bar's colour and its words, which may be empty.
pub(super) type Look = (Paint, Rc<str>);

pub(super) struct Lane {
    pub(super) group: Rc<str>,
    pub(super) name: String,
    /// Each is drawn over those before it.
    pub(super) layers: Vec<Bars<Look>>,
}

/// A wake-up, from its waker until the woken one ran. Each end is a lane's position and a time.
pub(super) struct Arrow {
    pub(super) from: (usize, Ticks),
    pub(super) to: (usize, Ticks),
    pub(super) text: String,
}

pub(super) struct Scene {
    pub(super) stretch: Stretch,
    /// Those of a group follow each other.
    pub(super) lanes: Vec<Lane>,
    /// In order.
    pub(super) chain: Vec<Arrow>,
}

impl Scene {
    /// Coarsens the busiest lanes until all have no more than about `most` bars together.
    pub(super) fn thin_out(&mut self, most: usize) {
        loop {
            let layers = || self.lanes.iter().flat_map(|lane| &lane.layers);
            let is_enough = layers().map(Bars::len).sum::<usize>() <= most;
            let layers = self.lanes.iter_mut().flat_map(|lane| &mut lane.layers);
            match layers.max_by_key(|bars| bars.len()) {
                Some(busiest) if !is_enough && busiest.len() > 2 => busiest.coarsen(),
                _ => return,
            }
        }
    }
}
