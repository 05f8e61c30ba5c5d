//! How long guest tasks wait to run once they should, and where the worst waits went.
//!
//! A wake-up runs from the moment that its timer was due, or else from `sched_waking`, until the
//! task is switched in. It depends on one vCPU at a time: the timer's, then the one that queues the
//! task, then the one whose queue it is on. Each vCPU's latest pieces are kept, and are looked at
//! only for a wake-up that turns out to be among the worst, or that outlasts them.

mod causes;
mod report;
mod stalls;

use std::cell::OnceCell;

use foldhash::HashMap;

use super::TaskChoice;
use super::engine::{Engine, Piece, RecentPieces};
use crate::base::ids::{Cpu, MachineIndex, Pid, VcpuIndex};
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::KnownEvent;
use crate::model::decode::Decoded;
use crate::model::notes::Unanswerable;
use crate::model::state::{Pauser, Slice, VcpuState};
use crate::model::stats::{Histogram, Worst};
use crate::model::tasks::Task;
use crate::model::timers::Timers;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::{Event, NextInLane};
use causes::{DelayCause, Leg, TimeByCause};
pub(crate) use report::{LatencyReport, Wakeup};
use stalls::Stalls;

/// How many pieces of each vCPU are kept, at least. A timer that is later than they reach back has
/// the start of its delay counted as unknown.
const KEPT_PIECES: usize = 4096;

/// A wake-up with more legs than this has its earlier ones summed up.
const MOST_LEGS: usize = 16;

/// What a task's wait is counted from.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Origin {
    Timer,
    Waking,
    /// It was running, until its vCPU was paused.
    Pause,
    /// It was running, until the host held its vCPU up.
    Stall,
}

/// A wake-up that is under way.
#[derive(Clone, Debug)]
struct Pending {
    start: Ticks,
    /// The time of its first event.
    woken: Ticks,
    origin: Origin,
    /// Whether the task is on a run queue yet.
    queued: bool,
    /// The vCPUs that it has depended on, in order. The last leg has no end yet.
    legs: Vec<Leg>,
    /// The causes of the time that has already been taken out of `legs`.
    parts: TimeByCause,
}

impl Pending {
    fn new(start: Ticks, origin: Origin, woken: Ticks) -> Self {
        Self {
            start,
            woken,
            origin,
            queued: false,
            legs: Vec::new(),
            parts: TimeByCause::default(),
        }
    }

    fn move_to(&mut self, vcpu: Option<VcpuIndex>, mut now: Ticks) {
        if let Some(last) = self.legs.last_mut() {
            if last.vcpu == vcpu {
                return;
            }
            // What has been summed up already stays with the old vCPU.
            now = now.max(last.from);
            last.to = now;
        }
        self.legs.push(Leg { vcpu, from: now, to: Ticks::MAX });
    }
}

/// One of the worst wake-ups.
#[derive(Clone, Debug)]
struct FinishedWakeup {
    machine: MachineIndex,
    task: Task,
    cpu: Cpu,
    vcpu: Option<VcpuIndex>,
    start: Ticks,
    latency: Nanos,
    origin: Origin,
    /// Whether some of it lies outside the range.
    clipped: bool,
    parts: TimeByCause,
}

#[derive(Debug, Default)]
struct GuestWakeups {
    /// Whether the user asked about it, once that has been looked up.
    chosen: Option<bool>,
    timers: Timers,
    pending: HashMap<Pid, Pending>,
    /// When each task was last switched out.
    left_cpu: HashMap<Pid, Ticks>,
    latencies: HashMap<Task, Histogram>,
    /// The timer function that ends a task's sleep.
    sleep_function: OnceCell<Option<u64>>,
    /// The times that it was paused, in order.
    pauses: Vec<(Ticks, Ticks)>,
}

/// Any wake-up, as far as it lies in the range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EndedWakeup {
    pub(crate) machine: MachineIndex,
    pub(crate) task: Task,
    pub(crate) cpu: Cpu,
    pub(crate) start: Ticks,
    pub(crate) latency: Nanos,
    pub(crate) origin: Origin,
}

/// Gathers the answer.
pub(crate) struct Latency {
    engine: Engine,
    log: WakeupLog,
}

impl Observer for Latency {
    /// A timer that is due in the range shows only when it fires.
    const OUTLASTS_RANGE: bool = true;

    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.log.slice(vcpu, slice);
        self.engine.slice(vcpu, slice);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.engine
            .event(model, event, decoded, &mut |vcpu, piece| self.log.piece(model, vcpu, piece));
        self.log.event(model, &self.engine, (event, decoded));
        self.log.ended.clear();
    }
}

impl Latency {
    /// Explains the `how_many` worst wake-ups of `tasks`, or of all if there are none.
    pub(crate) fn new(scope: &AnalysisScope<'_>, tasks: Vec<TaskChoice>, how_many: usize) -> Self {
        Self { engine: Engine::new(scope), log: WakeupLog::new(tasks, how_many) }
    }

    pub(crate) fn report(mut self, model: &HostModel<'_>) -> Result<LatencyReport, Unanswerable> {
        self.log.finish(model, &self.engine);
        self.engine.finish(model, &mut |vcpu, piece| self.log.piece(model, vcpu, piece));
        self.log.report(model)
    }
}

/// The same without its engine. Its owner takes the wake-ups out of `ended`.
pub(super) struct WakeupLog {
    pub(super) ended: Vec<EndedWakeup>,
    tasks: Vec<TaskChoice>,
    guests: Vec<GuestWakeups>,
    histories: Vec<RecentPieces>,
    stalls: Stalls,
    /// Paused slices, kept until the next event brings the model that maps them to a guest.
    paused: Vec<(VcpuIndex, Slice, Option<Pauser>)>,
    worst: Worst<FinishedWakeup>,
}

impl WakeupLog {
    pub(super) fn new(tasks: Vec<TaskChoice>, how_many: usize) -> Self {
        let (ended, guests, histories, paused) = Default::default();
        let stalls = Stalls::new(tasks.clone(), how_many);
        Self { ended, tasks, guests, histories, stalls, paused, worst: Worst::new(how_many) }
    }

    #[inline]
    pub(super) fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        if let VcpuState::Paused { by } = slice.state {
            self.paused.push((vcpu, *slice, by));
        }
    }

    #[inline]
    pub(super) fn piece(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
        if self.worst.keeps_any() {
            self.stalls.take(model, vcpu, piece);
            let history = slot(&mut self.histories, vcpu.get());
            history.0.push_back(*piece);
            if history.0.len() >= 2 * KEPT_PIECES {
                self.forget_old_pieces(vcpu);
            }
        }
    }

    /// To be called after the engine has had the event.
    #[inline]
    pub(super) fn event(
        &mut self,
        model: &HostModel<'_>,
        engine: &Engine,
        (event, decoded): (&Event<'_>, &Decoded<'_>),
    ) {
        let (machine, now) = (event.machine_id(), model.now);
        if !self.paused.is_empty() {
            self.take_pauses(model, engine);
        }
        if machine == model.scope.host || !model.machines[machine].decoder.accepts(event) {
            return;
        }
        let guest = slot(&mut self.guests, machine.get());
        if !*guest.chosen.get_or_insert_with(|| model.scope.includes_machine(machine)) {
            return;
        }
        guest.timers.take(event, decoded);
        let has_wakeups = || model.machines[machine].decoder.has_seen(KnownEvent::Wakeup);
        match *decoded {
            Decoded::Wake { pid, cpu, queued, .. } => self.wake(model, event, (pid, cpu), queued),
            Decoded::Migrate { pid, to } => {
                if let Some(pending) = guest.pending.get_mut(&pid)
                    && (pending.queued || !has_wakeups())
                {
                    pending.move_to(model.vcpu_table.vcpu_at(machine, to), now);
                    if pending.legs.len() > MOST_LEGS {
                        let leg = pending.legs.remove(0);
                        explain(&mut pending.parts, leg, &self.histories, (engine, model));
                    }
                }
            }
            Decoded::Switch { prev, next, .. } => {
                guest.left_cpu.insert(prev.pid, now);
                // It has run, though a filter hid the switch to it. A wake-up that is not yet queued
                // may be its next one, and stays.
                if guest
                    .pending
                    .get(&prev.pid)
                    .is_some_and(|pending| pending.queued || !has_wakeups())
                {
                    guest.pending.remove(&prev.pid);
                }
                if let Some(pending) = guest.pending.remove(&next.pid)
                    && TaskChoice::any(&self.tasks, next.pid, next.name)
                {
                    let task = model.machines[machine].tasks.current(next.pid);
                    self.count((engine, model), (machine, event.cpu()), task, pending, now);
                }
            }
            _ => {}
        }
        // A task that turns up without a switch to it has waited for an unknown time.
        if let Some(next) = model.machines[machine].turns_up_on(event.cpu()) {
            self.guests[machine].pending.remove(&next);
        }
        // The switch that ends a wake-up may be among the lost events.
        if event.next_in_lane() == NextInLane::Loss || event.lost().is_some() {
            let guest = &mut self.guests[machine];
            guest.pending.clear();
            guest.timers.lose_events();
        }
    }

    /// To be called at the end of the pass, before the engine is finished.
    pub(super) fn finish(&mut self, model: &HostModel<'_>, engine: &Engine) {
        self.take_pauses(model, engine);
        self.finish_outlasting(model, engine);
    }

    /// A task that is running when its vCPU is paused is as late as one that is woken then.
    #[cold]
    fn take_pauses(&mut self, model: &HostModel<'_>, engine: &Engine) {
        for (vcpu, slice, by) in std::mem::take(&mut self.paused) {
            let Some((machine, cpu)) = model.vcpu_table.guest_cpu(vcpu) else { continue };
            let guest = slot(&mut self.guests, machine.get());
            guest.timers.pause(slice.from, slice.to);
            match guest.pauses.last_mut().filter(|last| last.0 <= slice.to && slice.from <= last.1)
            {
                Some(last) => *last = (last.0.min(slice.from), last.1.max(slice.to)),
                None => guest.pauses.push((slice.from, slice.to)),
            }
            let name = |task: Task| model.machines[machine].tasks.name(task);
            if let Some(task) = slice.guest.task.filter(|&task| task != Task::IDLE)
                && model.scope.includes_machine(machine)
                && TaskChoice::any(&self.tasks, task.pid, name(task).as_bytes())
            {
                let mut pending = Pending::new(slice.from, Origin::Pause, slice.from);
                pending.parts.charge(DelayCause::Paused(by), slice.length());
                self.count((engine, model), (machine, cpu), task, pending, slice.to);
            }
        }
    }

    fn wake(
        &mut self,
        model: &HostModel<'_>,
        event: &Event<'_>,
        (pid, target): (Pid, Cpu),
        queued: bool,
    ) {
        let (machine, now) = (event.machine_id(), model.now);
        let (state, guest) = (&model.machines[machine], &mut self.guests[machine]);
        let is_last_event = queued || !state.decoder.has_seen(KnownEvent::Wakeup);
        let is_sleep = |function| {
            let known = guest.sleep_function.get_or_init(|| state.function("hrtimer_wakeup"));
            known.is_none_or(|known| known == function)
        };
        let due = guest.timers.due(event, pid, is_sleep);
        let runs = state.activity(target).task.is_some_and(|task| task.pid == pid);
        if state.coverage.is_blind() || is_last_event && runs {
            // It is woken before it has got off its CPU, or its switch might go unseen.
            guest.pending.remove(&pid);
            return;
        }
        // A task is woken once for each sleep. So it has run since the last time, unseen.
        if guest.pending.get(&pid).is_some_and(|pending| pending.queued || !queued) {
            guest.pending.remove(&pid);
            guest.left_cpu.remove(&pid);
        }
        let here = model.vcpu_table.vcpu_at(machine, event.cpu());
        let pending = guest.pending.entry(pid).or_insert_with(|| {
            let Some(due) = due else {
                let mut pending = Pending::new(now, Origin::Waking, now);
                pending.move_to(here, now);
                return pending;
            };
            let slept = guest.left_cpu.get(&pid).copied().unwrap_or_default();
            let by_guest = due.time.max(slept).min(now);
            let by_host = due.time.minus(due.stopped).max(slept).min(now);
            let mut pending = Pending::new(by_host, Origin::Timer, now);
            let stopped = Nanos::between(by_host.max(model.start), by_guest.min(model.scope.to));
            pending.parts.charge(DelayCause::Paused(None), stopped);
            pending.move_to(here, by_guest);
            pending
        });
        if queued && pending.legs.last().is_some_and(|leg| leg.vcpu != here) {
            // The waker left it to this CPU to queue the task, and has been waiting for it since.
            pending.move_to(here, pending.woken);
        }
        if is_last_event {
            pending.move_to(model.vcpu_table.vcpu_at(machine, target), now);
        }
        pending.queued = queued;
    }

    /// Counts the part of a wake-up that lies in the range.
    fn count(
        &mut self,
        (engine, model): (&Engine, &HostModel<'_>),
        (machine, cpu): (MachineIndex, Cpu),
        task: Task,
        pending: Pending,
        end: Ticks,
    ) {
        let Pending { origin, legs, mut parts, .. } = pending;
        let (start, clipped_end) = (pending.start.max(model.start), end.min(model.scope.to));
        let clipped = (start, clipped_end) != (pending.start, end);
        if clipped && start >= clipped_end {
            return;
        }
        let latency = Nanos::between(start, clipped_end);
        self.guests[machine].latencies.entry(task).or_default().add(latency, 1);
        self.ended.push(EndedWakeup { machine, task, cpu, start, latency, origin });
        if self.worst.has_room_for(latency) {
            for leg in legs {
                explain(
                    &mut parts,
                    Leg { to: leg.to.min(end), ..leg },
                    &self.histories,
                    (engine, model),
                );
            }
            let vcpu = model.vcpu_table.vcpu_at(machine, cpu);
            let finished =
                FinishedWakeup { machine, task, cpu, vcpu, start, latency, origin, clipped, parts };
            self.worst.add(latency, finished);
        }
    }

    /// Counts the wake-ups that `--to` cuts through, and that do not end in the recording.
    fn finish_outlasting(&mut self, model: &HostModel<'_>, engine: &Engine) {
        for machine in MachineIndex::all(self.guests.len()) {
            let (state, end) = (&model.machines[machine], model.machines[machine].coverage.last);
            if end <= model.scope.to {
                continue;
            }
            let mut all: Vec<_> = self.guests[machine].pending.drain().collect();
            all.sort_by_key(|&(pid, _)| pid);
            for (pid, pending) in all {
                let task = state.tasks.current(pid);
                let place =
                    pending.legs.last().and_then(|leg| model.vcpu_table.guest_cpu(leg.vcpu?));
                if let Some(place) = place
                    && TaskChoice::any(&self.tasks, pid, state.tasks.name(task).as_bytes())
                {
                    self.count((engine, model), place, task, pending, end.min(model.now));
                }
            }
        }
    }

    /// Drops a vCPU's oldest pieces, after adding them to the wake-ups that are under way.
    #[cold]
    fn forget_old_pieces(&mut self, vcpu: VcpuIndex) {
        let history = &mut self.histories[vcpu];
        let horizon = history.0[KEPT_PIECES].slice.from;
        for pending in self.guests.iter_mut().flat_map(|guest| guest.pending.values_mut()) {
            for leg in pending.legs.iter_mut().filter(|l| l.vcpu == Some(vcpu) && l.from < horizon)
            {
                let old = Leg { to: leg.to.min(horizon), ..*leg };
                pending.parts.add(old, history.since(old.from));
                leg.from = old.to;
            }
        }
        history.0.drain(..KEPT_PIECES);
    }
}

fn explain(
    parts: &mut TimeByCause,
    leg: Leg,
    histories: &[RecentPieces],
    (engine, model): (&Engine, &HostModel<'_>),
) {
    if let Some(vcpu) = leg.vcpu {
        let past = histories.get(vcpu.get()).into_iter().flat_map(|past| past.since(leg.from));
        parts.add(leg, past.chain(engine.unsettled(model, vcpu)));
    }
}
