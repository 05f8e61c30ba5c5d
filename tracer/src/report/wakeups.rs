//! trace-cmd's `-w`: the time from a task's wake-up until it runs.

use foldhash::HashMap;

use crate::base::ids::Pid;
use crate::base::time::{Nanos, Ticks};
use crate::format::event::Format;
use crate::format::print::out::Out;
use crate::timeline::{Event, Machine};

/// Priorities from here on are not real-time. A deadline task has -1.
const FIRST_ORDINARY_PRIORITY: i64 = 100;

/// The wake-ups of one machine.
#[derive(Default)]
pub(super) struct Wakeups {
    /// The ids of the events that wake a task, and of the one that runs it.
    waking: Vec<u16>,
    switch: Option<u16>,
    waiting: HashMap<Pid, Ticks>,
    all: Option<Figures>,
    real_time: Option<Figures>,
}

/// The extremes each have a latency and the time at which it ended.
struct Figures {
    count: u64,
    total: Nanos,
    longest: (Nanos, Ticks),
    shortest: (Nanos, Ticks),
}

impl Wakeups {
    pub(super) fn new(machine: &Machine) -> Self {
        let id = |name| machine.find_format("sched", name).map(|format: &Format| format.id);
        let waking = ["sched_wakeup", "sched_wakeup_new"].into_iter().filter_map(id).collect();
        Self { waking, switch: id("sched_switch"), ..Self::default() }
    }

    /// Appends the latency, if this event ends one.
    pub(super) fn note(&mut self, event: &Event<'_>, out: &mut Vec<u8>) {
        let read = |name| event.format()?.field(name)?.integer(event.payload());
        let pid = |name| read(name).map(|pid| Pid(pid as i32));
        if event.lost().is_some() {
            // The switch that ended a wait may be among the lost events.
            self.waiting.clear();
        }
        if self.switch == Some(event.id())
            && let Some(leaving) = pid("prev_pid")
        {
            // A task that was woken while it still ran has not waited.
            self.waiting.remove(&leaving);
        }
        if self.waking.contains(&event.id()) && read("success") != Some(0) {
            self.waiting.extend(pid("pid").map(|pid| (pid, event.time())));
        } else if self.switch == Some(event.id())
            && let Some(woken) = pid("next_pid").and_then(|pid| self.waiting.remove(&pid))
        {
            let latency = Nanos(event.time().0.wrapping_sub(woken.0));
            out.put(format!(" Latency: {}", micros(latency)));
            Figures::add(&mut self.all, latency, event.time());
            if read("next_prio").is_some_and(|priority| priority < FIRST_ORDINARY_PRIORITY) {
                Figures::add(&mut self.real_time, latency, event.time());
            }
        }
    }

    /// `title` is the machine, if there are several.
    pub(super) fn summary(&self, title: Option<&Machine>, out: &mut Vec<u8>) {
        let Some(all) = &self.all else { return };
        if let Some(machine) = title {
            out.put(format!("\n{}:", machine.path().display()));
        }
        all.write(out);
        if let Some(real_time) = &self.real_time {
            out.put("RT task timings:\n");
            real_time.write(out);
        }
    }
}

impl Figures {
    fn add(figures: &mut Option<Self>, latency: Nanos, end: Ticks) {
        let first = Self {
            count: 0,
            total: Nanos::ZERO,
            longest: (Nanos::ZERO, Ticks(0)),
            shortest: (latency, end),
        };
        let figures = figures.get_or_insert(first);
        figures.count += 1;
        figures.total = Nanos(figures.total.0.wrapping_add(latency.0));
        if latency > figures.longest.0 {
            figures.longest = (latency, end);
        }
        if latency < figures.shortest.0 {
            figures.shortest = (latency, end);
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        let average = Nanos(self.total.0 / self.count);
        out.put(format!("\nAverage wakeup latency: {}\n", micros(average)));
        for (name, (latency, end)) in [("Maximum", self.longest), ("Minimum", self.shortest)] {
            let end = end.0.wrapping_add(500) / 1000;
            let (latency, seconds, fraction) = (micros(latency), end / 1_000_000, end % 1_000_000);
            out.put(format!("{name} Latency: {latency} at timestamp: {seconds}.{fraction:06}\n"));
        }
        out.push(b'\n');
    }
}

fn micros(Nanos(nanos): Nanos) -> String {
    format!("{}.{:03} usecs", nanos / 1000, nanos % 1000)
}
