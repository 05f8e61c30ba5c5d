//! Gets a recording's times into nanoseconds.
//!
//! trace-cmd often stores TSC cycles without their rate. Some events hold a time or a duration in
//! nanoseconds, and the rate follows from those.

use foldhash::HashMap;

use super::decode::{Decoded, Decoder};
use crate::base::clock::Clock;
use crate::base::ids::{MachineIndex, Pid};
use crate::base::time::{Nanos, Ticks};
use crate::timeline::{NANOS_PER_SECOND, Recording};

/// How many events are read in search of the rate.
const MOST_EVENTS: usize = 500_000;

/// Over a shorter time, the delay of an event behind its clock reading would spoil the rate.
const SHORTEST_BASELINE: Nanos = Nanos::millis(20);

/// How the times of a recording became nanoseconds.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Timebase {
    /// They were already.
    Stored,
    /// By a rate in hertz that the user or the clock's name gave.
    Given(u64),
    /// By a rate that was worked out from the events.
    Estimated(u64),
}

impl Timebase {
    /// Makes all times of `recording` nanoseconds. Returns `None` if nothing says how.
    pub(crate) fn apply(
        recording: &mut Recording,
        host: MachineIndex,
        given: Option<u64>,
    ) -> Option<Self> {
        let machine = &recording.machines()[host];
        let timebase = match (given, machine.head().clock()) {
            (Some(hertz), _) => Self::Given(hertz),
            _ if machine.in_nanoseconds() => return Some(Self::Stored),
            // Like trace-cmd, `report` shows this clock as a plain count.
            (_, Some(Clock::Boot)) => Self::Given(NANOS_PER_SECOND),
            (_, Some(clock)) if clock.counts_cycles() => {
                Self::Estimated(estimate(recording, host)?)
            }
            _ => return None,
        };
        for machine in recording.machines_mut() {
            machine.adjustments.hertz = timebase.hertz();
        }
        Some(timebase)
    }

    /// What `report` needs as `--ts2secs` to show the same times.
    pub(crate) fn hertz(self) -> Option<u64> {
        match self {
            Self::Stored => None,
            Self::Given(hertz) | Self::Estimated(hertz) => Some(hertz),
        }
    }
}

/// Sets cycles against the host's timers, or else against its longest halt.
fn estimate(recording: &Recording, host: MachineIndex) -> Option<u64> {
    let mut decoder = Decoder::new(&recording.machines()[host]);
    let mut events = recording.events();
    let mut exits = HashMap::<Pid, Ticks>::default();
    let mut first_timer = None;
    // Each is a length of time, in nanoseconds and in cycles.
    let (mut by_timers, mut by_halt) = ((Nanos::ZERO, 0), (Nanos::ZERO, 0));
    for _ in 0..MOST_EVENTS {
        let Some(event) = events.next_until(Ticks::MAX) else { break };
        if event.machine_id() != host || !decoder.accepts(&event) {
            continue;
        }
        let cycles_since = |then: Ticks| event.time().0.saturating_sub(then.0);
        match decoder.decode(&event) {
            Decoded::TimerEntry { now, .. } if !now.is_wall_clock() => {
                let (then, time) = *first_timer.get_or_insert((now, event.time()));
                by_timers = (now.since(then), cycles_since(time));
            }
            Decoded::Exit { .. } => drop(exits.insert(event.pid(), event.time())),
            Decoded::HaltEnd { length } => {
                if let Some(exit) = exits.remove(&event.pid()) {
                    by_halt = by_halt.max((length, cycles_since(exit)));
                }
            }
            _ => {}
        }
    }
    let (nanos, cycles) =
        [by_timers, by_halt].into_iter().find(|(nanos, _)| *nanos >= SHORTEST_BASELINE)?;
    let hertz = u128::from(cycles) * u128::from(NANOS_PER_SECOND) / u128::from(nanos.0);
    u64::try_from(hertz / 1000 * 1000).ok().filter(|&hertz| hertz > 0)
}
