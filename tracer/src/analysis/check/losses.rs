//! Counts what a machine lost in all of its buffers, those that no analysis reads included.

use crate::base::slot;
use crate::model::coverage::{counted_by_kernel, lost_before, recording_info};
use crate::timeline::{Event, Machine};

#[derive(Default)]
pub(super) struct Losses {
    /// By lane: whether it has had an event.
    started: Vec<bool>,
    /// Before a lane's first event, as when a full buffer is overwritten.
    at_start: u64,
    later: u64,
}

impl Losses {
    /// Takes every event of the machine.
    #[inline]
    pub(super) fn pass(&mut self, event: &Event<'_>) {
        let started = std::mem::replace(slot(&mut self.started, event.lane()), true);
        let count = if started { &mut self.later } else { &mut self.at_start };
        *count = count.saturating_add(lost_before(event));
    }

    /// At least so many. The old events that a flight recording overwrote on purpose do not count.
    pub(super) fn count(&self, machine: &Machine) -> u64 {
        if recording_info(machine).newest_only {
            return self.later;
        }
        let counted = counted_by_kernel(machine).fold(0, u64::saturating_add);
        self.later.saturating_add(self.at_start).max(counted)
    }
}
