//! Which times one machine's events cover, and where some are missing.
//!
//! The kernel marks a loss on the event after it. An analysis has to know before, so a lane counts
//! as blind from the event before the mark.

use super::facts::Decoder;
use crate::format::dat::FileOption;
use crate::format::ids::{Cpu, Ticks};
use crate::format::private;
use crate::format::private::recording::Recording as Circumstances;
use crate::format::private::vms::HostVms;
use crate::timeline::{Event, Events, Machine, Outlook};

/// Follows one machine through a pass.
#[derive(Clone, Debug, Default)]
pub(crate) struct Coverage {
    /// The time of its first event.
    pub(crate) first: Option<Ticks>,
    /// The time of its latest event so far.
    pub(crate) last: Ticks,
    lanes_left: usize,
    /// The CPU of each lane that is blind.
    blind: Vec<Cpu>,
    lost: u64,
    /// Those lost before a lane's first event, as when a full buffer is overwritten.
    lost_at_start: u64,
}

impl Coverage {
    /// `events` must be at its start.
    pub(crate) fn new(events: &Events<'_>, machine: usize, decoder: &Decoder) -> Self {
        let mut coverage = Self::default();
        let own = |event: &Event<'_>| event.machine_index() == machine && decoder.accepts(event);
        for event in events.upcoming().filter(own) {
            coverage.first = Some(coverage.first.map_or(event.time(), |t| t.min(event.time())));
            coverage.lanes_left += 1;
            coverage.blind.extend(event.lost().map(|_| event.cpu()));
            coverage.lost_at_start = coverage.lost_at_start.saturating_add(lost_before(&event));
        }
        coverage
    }

    /// Takes each event that the decoder accepts. Returns whether its CPU loses events after it.
    #[inline]
    pub(crate) fn pass(&mut self, event: &Event<'_>) -> bool {
        self.last = self.last.max(event.time());
        if event.lost().is_some() {
            self.lost = self.lost.saturating_add(lost_before(event));
            if let Some(at) = self.blind.iter().position(|&cpu| cpu == event.cpu()) {
                self.blind.swap_remove(at);
            }
        }
        let outlook = event.outlook();
        match outlook {
            Outlook::More => {}
            Outlook::Loss => self.blind.push(event.cpu()),
            Outlook::End => self.lanes_left = self.lanes_left.saturating_sub(1),
        }
        outlook == Outlook::Loss
    }

    /// Whether some CPU's events are missing just now.
    #[inline]
    pub(crate) fn is_blind(&self) -> bool {
        !self.blind.is_empty()
    }

    #[inline]
    pub(crate) fn is_blind_on(&self, cpu: Cpu) -> bool {
        self.blind.contains(&cpu)
    }

    /// Whether the machine has no more events.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.lanes_left == 0
    }

    /// How many events are missing, at least. The old ones that a flight recording overwrote on
    /// purpose do not count.
    pub(crate) fn lost(&self, machine: &Machine) -> u64 {
        if circumstances(machine).newest_only {
            return self.lost.saturating_sub(self.lost_at_start);
        }
        self.lost.max(counted_by_kernel(machine))
    }
}

fn lost_before(event: &Event<'_>) -> u64 {
    event.lost().map_or(0, |lost| lost.count.unwrap_or(1))
}

/// What the recorder noted about how it went. A stock file says nothing.
pub(crate) fn circumstances(machine: &Machine) -> Circumstances {
    machine.head().private().flatten().next().unwrap_or_default()
}

/// Why the VMs or the circumstances that a file stores cannot be read, as when it is too new.
pub(crate) fn unreadable_options(machine: &Machine) -> impl Iterator<Item = private::Error> {
    let vms = machine.head().private::<HostVms>().find_map(Result::err);
    vms.into_iter().chain(machine.head().private::<Circumstances>().find_map(Result::err))
}

/// The losses in the top-level buffer's statistics. Events that a full buffer refused leave no mark.
fn counted_by_kernel(machine: &Machine) -> u64 {
    let stats = machine.head().options.iter().filter_map(|option| match option {
        FileOption::CpuStat(text) => Some(text),
        _ => None,
    });
    let lines = stats.flat_map(|text| text.lines()).take_while(|line| !line.starts_with("Buffer:"));
    let counts = lines.filter_map(|line| match line.split_once(':')? {
        ("overrun" | "commit overrun" | "dropped events", count) => count.trim().parse().ok(),
        _ => None,
    });
    counts.fold(0, u64::saturating_add)
}
