//! When the timer that wakes a guest's task was due, on the common time line.
//!
//! A VMM may stop its guest's clock during a pause. A timer then fires on time by that clock, and
//! late by the host's.

use foldhash::HashMap;

use crate::base::ids::Pid;
use crate::base::slot;
use crate::base::time::{Ktime, Nanos, Ticks};
use crate::format::event::{IN_HARD_IRQ, IN_SOFT_IRQ};
use crate::model::decode::{Decoded, Irq};
use crate::timeline::Event;

/// Cancelled timers stay in the table, so one that has grown to this size starts afresh.
const MOST_TIMERS: usize = 1 << 16;

/// A clock that seems to lose less than this in a pause has kept running.
const SHORTEST_STOP: Nanos = Nanos::millis(5);

/// When a timer was due.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Due {
    /// By the guest's clock.
    pub(crate) time: Ticks,
    /// How long that clock was stopped while the timer ran.
    pub(crate) stopped: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
struct CpuTimers {
    /// When the hard interrupt began that it is in.
    interrupted: Option<Ticks>,
    /// What to add to a reading of the timers' clock to get the time, by the latest timer.
    offset: Option<i128>,
    due: Option<Due>,
}

#[derive(Clone, Copy, Debug)]
struct Started {
    time: Ticks,
    /// On its own clock, its slack included.
    expires: Ktime,
    function: u64,
}

/// One guest's timers.
#[derive(Debug, Default)]
pub(crate) struct Timers {
    started: HashMap<u64, Started>,
    /// The timer that each task started last, since it was last woken.
    of_task: HashMap<Pid, u64>,
    cpus: Vec<CpuTimers>,
    /// As a CPU's, by the latest timer of any CPU that is not on the wall clock.
    offset: Option<i128>,
    /// The pauses since that timer.
    pauses: Vec<(Ticks, Ticks)>,
    /// Each time that the clock was stopped, with the total length of all stops up to that one.
    stops: Vec<(Ticks, Nanos)>,
}

impl Timers {
    #[inline]
    pub(crate) fn take(&mut self, event: &Event<'_>, decoded: &Decoded<'_>) {
        let cpu = slot(&mut self.cpus, event.cpu().index());
        match *decoded {
            Decoded::TimerStart { timer, expires, function } => {
                if self.started.len() >= MOST_TIMERS {
                    self.started.clear();
                }
                self.started.insert(timer, Started { time: event.time(), expires, function });
                if event.flags() & (IN_HARD_IRQ | IN_SOFT_IRQ) == 0 {
                    self.of_task.insert(event.pid(), timer);
                }
            }
            Decoded::TimerEntry { timer, now, .. } => {
                // The kernel read `now` between the interrupt's start and this event. If the vCPU
                // was held up in between, only the earlier timers tell on which side.
                let latest = i128::from(event.time().0);
                let earliest = cpu.interrupted.map_or(latest, |time| latest.min(time.0.into()));
                let expected = cpu.offset.map_or(latest, |offset| i128::from(now.0) + offset);
                let read_at = expected.clamp(earliest, latest);
                cpu.offset = Some(read_at - i128::from(now.0));
                if !now.is_wall_clock() {
                    self.read_clock(Ticks(read_at as u64), now);
                }
                let due = self.started.remove(&timer).map(|started| {
                    let late = now.since(started.expires);
                    self.due_at(started, Ticks(read_at as u64).minus(late))
                });
                self.cpus[event.cpu().index()].due = due;
            }
            Decoded::IrqEntry { irq: Irq::Device(_) | Irq::Vector(_), .. } => {
                (cpu.interrupted, cpu.due) = (Some(event.time()), None);
            }
            Decoded::IrqExit { .. } | Decoded::Switch { .. } => {
                (cpu.interrupted, cpu.due) = (None, None)
            }
            Decoded::TimerExit => cpu.due = None,
            _ => {}
        }
    }

    /// One of the guest's vCPUs was paused.
    pub(crate) fn pause(&mut self, from: Ticks, to: Ticks) {
        match self.pauses.last_mut().filter(|last| last.0 <= to && from <= last.1) {
            Some(last) => *last = (last.0.min(from), last.1.max(to)),
            None => self.pauses.push((from, to)),
        }
    }

    /// The guest's clock showed `reading` at `time`.
    #[inline]
    fn read_clock(&mut self, time: Ticks, reading: Ktime) {
        let offset = i128::from(time.0) - i128::from(reading.0);
        let before = self.offset.replace(offset);
        if let Some(&(began, _)) = self.pauses.first().filter(|first| first.0 < time) {
            let paused = self.pauses.drain(..).map(|(from, to)| Nanos::between(from, to)).sum();
            let lost = before.and_then(|before| u64::try_from(offset - before).ok());
            let lost = Nanos(lost.unwrap_or(0)).min(paused);
            if lost >= SHORTEST_STOP {
                self.stops.push((began, self.stopped_before(Ticks::MAX) + lost));
            }
        }
    }

    fn stopped_before(&self, time: Ticks) -> Nanos {
        let stops = &self.stops[..self.stops.partition_point(|stop| stop.0 < time)];
        stops.last().map_or(Nanos::ZERO, |stop| stop.1)
    }

    #[inline]
    fn due_at(&self, started: Started, time: Ticks) -> Due {
        let stopped = self.stopped_before(Ticks::MAX) - self.stopped_before(started.time);
        let time = time.max(started.time);
        Due { time, stopped: stopped.min(Nanos::between(started.time, time)) }
    }

    /// When the timer was due that makes this event wake `pid`, if one does. `is_sleep` says
    /// whether a timer's function is the one that ends a task's sleep.
    #[inline]
    pub(crate) fn due(
        &mut self,
        event: &Event<'_>,
        pid: Pid,
        is_sleep: impl FnOnce(u64) -> bool,
    ) -> Option<Due> {
        let (own, cpu) = (self.of_task.remove(&pid), self.cpus.get(event.cpu().index())?);
        if cpu.due.is_some() || cpu.interrupted.is_some() || event.flags() & IN_HARD_IRQ == 0 {
            return cpu.due.filter(|_| event.flags() & (IN_HARD_IRQ | IN_SOFT_IRQ) != 0);
        }
        // The interrupt itself was not recorded, as when it lands on a task that a filter hides.
        let started = *self.started.get(&own?)?;
        let time = Ticks(u64::try_from(i128::from(started.expires.0) + self.offset?).ok()?);
        (time <= event.time() && is_sleep(started.function)).then(|| self.due_at(started, time))
    }

    /// Forgets what lost events may have changed.
    pub(crate) fn lose_events(&mut self) {
        (self.started, self.of_task, self.cpus) = Default::default();
    }
}
