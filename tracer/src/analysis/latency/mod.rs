//! How long guest tasks wait to run once they should, and where the worst waits went.
//!
//! A wake-up runs from the moment that its timer was due, or else from `sched_waking`, until the
//! task is switched in. It depends on one vCPU at a time: the timer's, then the one that queues the
//! task, then the one whose queue it is on. Each vCPU's latest slices are kept, and are looked at
//! only for a wake-up that turns out to be among the worst, or that outlasts them.

mod causes;
mod report;
mod timers;

use std::str::FromStr;

use super::kvm::facts::{Fact, Kind};
use super::kvm::roster::VcpuIndex;
use super::kvm::state::Slice;
use super::kvm::stats::Histogram;
use super::kvm::{Model, Nanos, Observer};
use super::slot;
use crate::format::ids::{Cpu, Pid, Ticks};
use crate::format::number_map::NumberMap;
use crate::timeline::{Event, Outlook};
use causes::{History, Leg, Parts};
pub(crate) use report::{Report, Wakeup};
use timers::Timers;

/// How many slices of each vCPU are kept, at least. A timer that is later than they reach back has
/// the start of its delay counted as unknown.
const KEPT_SLICES: usize = 4096;

/// A wake-up with more legs than this has its earlier ones summed up.
const MOST_LEGS: usize = 16;

/// The tasks that a user asked about.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum Task {
    Pid(Pid),
    Name(String),
}

impl Task {
    /// Whether a task is one of `wanted`. If none is named, all are wanted.
    fn any(wanted: &[Self], pid: Pid, comm: &[u8]) -> bool {
        wanted.is_empty() || wanted.iter().any(|task| task.matches(pid, comm))
    }

    fn matches(&self, pid: Pid, comm: &[u8]) -> bool {
        /// The kernel keeps this much of a name.
        const KEPT: usize = 15;
        match self {
            Self::Pid(wanted) => *wanted == pid,
            Self::Name(name) => {
                let name = name.as_bytes();
                comm.eq_ignore_ascii_case(&name[..name.len().min(KEPT)])
            }
        }
    }
}

impl FromStr for Task {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("give a task's name or pid, as its guest knows it"),
            text => {
                Ok(text.parse().map_or_else(|_| Self::Name(text.into()), |pid| Self::Pid(Pid(pid))))
            }
        }
    }
}

/// A wake-up that is under way.
#[derive(Clone, Debug)]
struct Pending {
    start: Ticks,
    /// The time of its first event.
    woken: Ticks,
    by_timer: bool,
    /// Whether the task is on a run queue yet.
    queued: bool,
    /// The last has no end yet.
    legs: Vec<Leg>,
    /// What has been cut from the legs.
    parts: Parts,
}

impl Pending {
    fn move_to(&mut self, vcpu: Option<VcpuIndex>, mut now: Ticks) {
        if let Some(last) = self.legs.last_mut() {
            if last.vcpu == vcpu {
                return;
            }
            // What has been summed up already stays with the old vCPU.
            now = now.max(last.from);
            last.to = now;
        }
        self.legs.push(Leg { vcpu, from: now, to: Ticks(u64::MAX) });
    }
}

/// One of the worst wake-ups.
#[derive(Clone, Debug)]
struct Finished {
    machine: usize,
    pid: Pid,
    cpu: Cpu,
    vcpu: Option<VcpuIndex>,
    start: Ticks,
    latency: Nanos,
    by_timer: bool,
    parts: Parts,
}

#[derive(Debug, Default)]
struct Guest {
    /// Whether the user asked about it, once that has been looked up.
    chosen: Option<bool>,
    timers: Timers,
    pending: NumberMap<Pid, Pending>,
    /// When each task was last switched out.
    left_cpu: NumberMap<Pid, Ticks>,
    latencies: NumberMap<Pid, Histogram>,
}

/// Gathers the answer.
pub(crate) struct Latency {
    tasks: Vec<Task>,
    how_many: usize,
    guests: Vec<Guest>,
    histories: Vec<History>,
    /// In falling order of latency.
    worst: Vec<Finished>,
}

impl Observer for Latency {
    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        let history = slot(&mut self.histories, vcpu.get());
        history.0.push_back(*slice);
        if history.0.len() >= 2 * KEPT_SLICES {
            self.forget_old_slices(vcpu);
        }
    }

    #[inline]
    fn event(&mut self, model: &Model<'_>, event: &Event<'_>, fact: &Fact<'_>) {
        let (machine, now) = (event.machine_index(), model.now);
        if machine == model.scope.host || !model.machines[machine].decoder.accepts(event) {
            return;
        }
        let guest = slot(&mut self.guests, machine);
        if !*guest.chosen.get_or_insert_with(|| model.scope.includes_machine(machine)) {
            return;
        }
        guest.timers.take(event, fact);
        let has_wakeups = || model.machines[machine].decoder.has_seen(Kind::Wakeup);
        match *fact {
            Fact::Wake { pid, cpu, queued } => self.wake(model, event, (pid, cpu), queued),
            Fact::Migrate { pid, to } => {
                if let Some(pending) =
                    guest.pending.get_mut(&pid).filter(|p| p.queued || !has_wakeups())
                {
                    pending.move_to(model.roster.behind(machine, to), now);
                    if pending.legs.len() > MOST_LEGS {
                        let leg = pending.legs.remove(0);
                        explain(&mut pending.parts, leg, &self.histories, model);
                    }
                }
            }
            Fact::Switch { prev, next, .. } => {
                guest.left_cpu.insert(prev.pid, now);
                // It has run, though a filter hid the switch. A wake-up that is not yet queued may be its next.
                if guest
                    .pending
                    .get(&prev.pid)
                    .is_some_and(|pending| pending.queued || !has_wakeups())
                {
                    guest.pending.remove(&prev.pid);
                }
                if let Some(pending) = guest.pending.remove(&next.pid)
                    && pending.start >= model.start
                    && Task::any(&self.tasks, next.pid, next.name)
                {
                    self.finish(model, event, next.pid, pending);
                }
            }
            _ => {}
        }
        // The switch that ends a wake-up may be among the lost events.
        if event.outlook() == Outlook::Loss || event.lost().is_some() {
            let guest = &mut self.guests[machine];
            guest.pending.clear();
            guest.timers = Timers::default();
        }
    }
}

impl Latency {
    /// Explains the `how_many` worst wake-ups of `tasks`, or of all if there are none.
    pub(crate) fn new(tasks: Vec<Task>, how_many: usize) -> Self {
        Self { tasks, how_many, guests: Vec::new(), histories: Vec::new(), worst: Vec::new() }
    }

    fn wake(
        &mut self,
        model: &Model<'_>,
        event: &Event<'_>,
        (pid, target): (Pid, Cpu),
        queued: bool,
    ) {
        let (machine, now) = (event.machine_index(), model.now);
        let (state, guest) = (&model.machines[machine], &mut self.guests[machine]);
        let is_last_event = queued || !state.decoder.has_seen(Kind::Wakeup);
        if state.coverage.is_blind() || is_last_event && state.activity(target).task == Some(pid) {
            // It is woken before it has got off its CPU, or its switch might go unseen.
            guest.pending.remove(&pid);
            return;
        }
        let here = model.roster.behind(machine, event.cpu());
        let pending = guest.pending.entry(pid).or_insert_with(|| {
            let slept = guest.left_cpu.get(&pid).copied().unwrap_or_default();
            let due = guest.timers.due(event);
            let start = due.map_or(now, |due| due.max(slept).min(now));
            let legs = vec![Leg { vcpu: here, from: start, to: Ticks(u64::MAX) }];
            Pending {
                start,
                woken: now,
                by_timer: due.is_some(),
                queued: false,
                legs,
                parts: Parts::default(),
            }
        });
        if pending.queued {
            return;
        }
        if queued && pending.legs.last().is_some_and(|leg| leg.vcpu != here) {
            // The waker left it to this CPU to queue the task, and has been waiting for it since.
            pending.move_to(here, pending.woken);
        }
        if is_last_event {
            pending.move_to(model.roster.behind(machine, target), now);
        }
        pending.queued = queued;
    }

    fn finish(&mut self, model: &Model<'_>, event: &Event<'_>, pid: Pid, pending: Pending) {
        let (machine, cpu) = (event.machine_index(), event.cpu());
        let Pending { start, by_timer, legs, mut parts, .. } = pending;
        let latency = Nanos::between(start, model.now);
        self.guests[machine].latencies.entry(pid).or_default().add(latency, 1);
        let rank = self.worst.partition_point(|other| other.latency >= latency);
        if rank < self.how_many {
            legs.into_iter().for_each(|leg| explain(&mut parts, leg, &self.histories, model));
            let vcpu = model.roster.behind(machine, cpu);
            self.worst.truncate(self.how_many - 1);
            self.worst.insert(
                rank,
                Finished { machine, pid, cpu, vcpu, start, latency, by_timer, parts },
            );
        }
    }

    /// First gives each wake-up that is under way its share of them.
    #[cold]
    fn forget_old_slices(&mut self, vcpu: VcpuIndex) {
        let history = &mut self.histories[vcpu.get()];
        let horizon = history.0[KEPT_SLICES].from;
        for pending in self.guests.iter_mut().flat_map(|guest| guest.pending.values_mut()) {
            for leg in pending.legs.iter_mut().filter(|l| l.vcpu == Some(vcpu) && l.from < horizon)
            {
                let old = Leg { to: leg.to.min(horizon), ..*leg };
                pending.parts.add(old, history.since(old.from));
                leg.from = old.to;
            }
        }
        history.0.drain(..KEPT_SLICES);
    }
}

fn explain(parts: &mut Parts, leg: Leg, histories: &[History], model: &Model<'_>) {
    if let Some(vcpu) = leg.vcpu {
        let past = histories.get(vcpu.get()).into_iter().flat_map(|past| past.since(leg.from));
        parts.add(leg, past.chain(model.unreported(vcpu)));
    }
}
