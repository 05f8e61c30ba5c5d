//! When the timer that a guest CPU is running was due, on the common time line.

use crate::analysis::kvm::facts::{Fact, Irq};
use crate::analysis::slot;
use crate::format::event::{IN_HARD_IRQ, IN_SOFT_IRQ};
use crate::format::ids::Ticks;
use crate::format::number_map::NumberMap;
use crate::timeline::Event;

/// Cancelled timers stay in the table, so one that has grown to this size starts afresh.
const MOST_TIMERS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default)]
struct CpuTimers {
    /// When the hard interrupt began that it is in.
    interrupted: Option<Ticks>,
    /// What to add to a reading of the timers' clock to get the time, by the latest timer.
    offset: Option<i128>,
    due: Option<Ticks>,
}

/// One guest's timers.
#[derive(Debug, Default)]
pub(super) struct Timers {
    /// When each was started, and when on its own clock it expires, its slack included.
    started: NumberMap<u64, (Ticks, u64)>,
    cpus: Vec<CpuTimers>,
}

impl Timers {
    #[inline]
    pub(super) fn take(&mut self, event: &Event<'_>, fact: &Fact<'_>) {
        let cpu = slot(&mut self.cpus, event.cpu().index());
        match *fact {
            Fact::TimerStart { timer, expires } => {
                if self.started.len() >= MOST_TIMERS {
                    self.started.clear();
                }
                self.started.insert(timer, (event.time(), expires));
            }
            Fact::TimerEntry { timer, now, .. } => {
                // The kernel read `now` between the interrupt's start and this event. If the vCPU
                // was held up in between, only the earlier timers tell on which side.
                let latest = i128::from(event.time().0);
                let earliest = cpu.interrupted.map_or(latest, |time| latest.min(time.0.into()));
                let expected = cpu.offset.map_or(latest, |offset| i128::from(now) + offset);
                let read_at = expected.clamp(earliest, latest);
                cpu.offset = Some(read_at - i128::from(now));
                cpu.due = self.started.remove(&timer).map(|(started, expires)| {
                    Ticks((read_at as u64).saturating_sub(now.saturating_sub(expires))).max(started)
                });
            }
            Fact::IrqEntry { irq: Irq::Device(_) | Irq::Vector(_), .. } => {
                (cpu.interrupted, cpu.due) = (Some(event.time()), None);
            }
            Fact::IrqExit { .. } | Fact::Switch { .. } => (cpu.interrupted, cpu.due) = (None, None),
            Fact::TimerExit => cpu.due = None,
            _ => {}
        }
    }

    /// When the timer was due whose function caused this event, if one did.
    #[inline]
    pub(super) fn due(&self, event: &Event<'_>) -> Option<Ticks> {
        let due = self.cpus.get(event.cpu().index())?.due;
        due.filter(|_| event.flags() & (IN_HARD_IRQ | IN_SOFT_IRQ) != 0)
    }
}
