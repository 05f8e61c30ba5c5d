//! Which times one machine's events cover, and where some are missing.
//!
//! The kernel marks a loss on the first event after it. An analysis has to know when the loss begins,
//! so a lane (one CPU of one buffer) counts as *blind* from the event before the mark until the mark.
//!
//! Nothing marks the events that were still in the rings when a recorder was killed. Each CPU's ring
//! is flushed on its own, so a vCPU may have run on one whose events break off before the others'.
//! The reader of a busy CPU can be any length of time behind, so nothing is known of such a CPU after
//! its last event. Only one that was quiet is taken to have stayed so, until the last second.

use std::collections::BTreeMap;

use super::decode::{Decoded, Decoder};
use crate::base::ids::{Cpu, MachineIndex, Pid};
use crate::base::time::{Nanos, Ticks};
use crate::format::dat::FileOption;
use crate::format::private;
use crate::format::private::disks::Disks;
use crate::format::private::incident::IncidentInfo;
use crate::format::private::recording::RecordingInfo;
use crate::format::private::tasks::HostTasks;
use crate::format::private::vms::HostVms;
use crate::format::private::wall_clock::WallClock;
use crate::timeline::{Event, Events, Machine, NextInLane};

/// How much a quiet CPU may lack at the end: twice the period at which a recorder flushes its rings.
const TAIL: Nanos = Nanos::millis(1000);

/// How one CPU's events end.
#[derive(Clone, Copy, Default)]
struct CpuEnding {
    last: Option<Ticks>,
    ran_vcpu: bool,
    /// Whether its last event left it running a task, or a task was sent to it after that.
    has_work: bool,
}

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
    /// The CPUs that have had their last event.
    ended: Vec<Cpu>,
    /// If the recording ended early: the time after which those CPUs may have had unrecorded events.
    tail: Option<Ticks>,
    lost: u64,
    /// Those lost before a lane's first event, as when a full buffer is overwritten.
    lost_at_start: u64,
}

impl Coverage {
    /// `events` must be at its start.
    pub(crate) fn new(events: &Events<'_>, machine: MachineIndex, decoder: &Decoder) -> Self {
        let mut coverage = Self::default();
        let own = |event: &Event<'_>| event.machine_id() == machine && decoder.accepts(event);
        for event in events.upcoming().filter(own) {
            coverage.first = Some(coverage.first.map_or(event.time(), |t| t.min(event.time())));
            coverage.lanes_left += 1;
            if event.lost().is_some() {
                coverage.blind.push(event.cpu());
            }
            coverage.lost_at_start = coverage.lost_at_start.saturating_add(lost_before(&event));
        }
        coverage
    }

    /// For a host, before the pass. If its recording ended early, this reads it once to find where.
    pub(crate) fn find_tail(&mut self, host: &Machine, decoder: &Decoder, ticks_per_nano: f64) {
        if recording_info(host).failure.is_none() {
            return;
        }
        // A decoder learns as it reads, and the caller's is for the pass to come.
        let (mut events, mut own_decoder) = (host.events(), Decoder::new(host));
        let mut endings: BTreeMap<Cpu, CpuEnding> =
            (0..host.cpus()).map(|cpu| (Cpu(cpu), CpuEnding::default())).collect();
        let (mut start, mut end) = (None, Ticks(0));
        while let Some(event) = events.next_until(Ticks::MAX) {
            if !decoder.accepts(&event) {
                continue;
            }
            start.get_or_insert(event.time());
            end = end.max(event.time());
            let own = endings.entry(event.cpu()).or_default();
            (own.last, own.has_work) = (Some(event.time()), event.pid() != Pid(0));
            match own_decoder.decode(&event) {
                Decoded::Entry { .. } | Decoded::Exit { .. } => own.ran_vcpu = true,
                Decoded::Switch { next, .. } => own.has_work = next.pid != Pid(0),
                Decoded::Wake { cpu, queued: true, .. } | Decoded::Migrate { to: cpu, .. } => {
                    endings.entry(cpu).and_modify(|target| target.has_work = true);
                }
                _ => {}
            }
        }
        let mut tail = end.0.saturating_sub((TAIL.0 as f64 * ticks_per_nano) as u64);
        for (cpu, ending) in endings {
            if ending.last.is_none() {
                self.ended.push(cpu);
            }
            if let Some(last) = ending.last.or(start)
                && (ending.ran_vcpu || ending.has_work)
            {
                tail = tail.min(last.0.saturating_sub(1));
            }
        }
        self.tail = Some(Ticks(tail));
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
        match event.next_in_lane() {
            NextInLane::More => false,
            NextInLane::Loss => {
                self.blind.push(event.cpu());
                true
            }
            NextInLane::End => {
                self.lanes_left = self.lanes_left.saturating_sub(1);
                self.ended.push(event.cpu());
                self.is_cut_off()
            }
        }
    }

    /// Whether some CPU's events may be missing from here to the end, and from before this event.
    #[inline]
    pub(crate) fn is_cut_off(&self) -> bool {
        self.tail.is_some_and(|tail| self.last > tail) && !self.ended.is_empty()
    }

    /// Whether the recording ended early and some CPU, even a quiet one, has had its last event.
    #[inline]
    pub(crate) fn may_lack_a_cpu(&self) -> bool {
        self.tail.is_some() && !self.ended.is_empty()
    }

    /// Whether some CPU's events are missing just now.
    #[inline]
    pub(crate) fn is_blind(&self) -> bool {
        !self.blind.is_empty() || self.is_cut_off()
    }

    #[inline]
    pub(crate) fn is_blind_on(&self, cpu: Cpu) -> bool {
        self.blind.contains(&cpu) || self.is_cut_off() && self.ended.contains(&cpu)
    }

    /// Whether the machine has no more events.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.lanes_left == 0
    }

    /// How many events are missing, at least. The old ones that a flight recording overwrote on
    /// purpose do not count.
    pub(crate) fn lost(&self, machine: &Machine) -> u64 {
        if recording_info(machine).newest_only {
            return self.lost.saturating_sub(self.lost_at_start);
        }
        self.lost.max(counted_by_kernel(machine).next().unwrap_or(0))
    }
}

pub(crate) fn lost_before(event: &Event<'_>) -> u64 {
    event.lost().map_or(0, |lost| lost.count.unwrap_or(1))
}

/// What the recorder noted about how it went. A stock file says nothing.
pub(crate) fn recording_info(machine: &Machine) -> RecordingInfo {
    machine.head().private().flatten().next().unwrap_or_default()
}

/// Why the VMs or the circumstances that a file stores cannot be read, as when it is too new.
pub(crate) fn unreadable_options(machine: &Machine) -> impl Iterator<Item = private::Error> {
    let vms = machine.head().private::<HostVms>().find_map(Result::err);
    let tasks = machine.head().private::<HostTasks>().find_map(Result::err);
    vms.into_iter()
        .chain(tasks)
        .chain(machine.head().private::<IncidentInfo>().find_map(Result::err))
        .chain(machine.head().private::<WallClock>().find_map(Result::err))
        .chain(machine.head().private::<Disks>().find_map(Result::err))
        .chain(machine.head().private::<RecordingInfo>().find_map(Result::err))
}

/// The losses in the statistics of each buffer, the top-level one first. Events that a full buffer
/// refused leave no mark.
pub(crate) fn counted_by_kernel(machine: &Machine) -> impl Iterator<Item = u64> {
    let (mut earlier, mut count) = (Vec::new(), 0u64);
    for option in &machine.head().options {
        let FileOption::CpuStat(text) = option else { continue };
        for (name, value) in text.lines().filter_map(|line| line.split_once(':')) {
            match name {
                "Buffer" => earlier.push(std::mem::take(&mut count)),
                "overrun" | "commit overrun" | "dropped events" => {
                    count = count.saturating_add(value.trim().parse().unwrap_or(0));
                }
                _ => {}
            }
        }
    }
    earlier.into_iter().chain([count])
}
