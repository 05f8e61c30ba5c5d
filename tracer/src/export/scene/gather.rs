//! The pass that fills the lanes of some stretches.

use std::collections::{BTreeMap, BTreeSet};

use super::chain::{Chain, Link};
use super::{Bars, Paint, Scene, Stretch, layout};
use crate::analysis::engine::{Blame, Cause, Detail, Engine, Piece};
use crate::analysis::why::Describer;
use crate::base::ids::{Cpu, MachineIndex, VcpuIndex, VmIndex};
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::model::decode::Decoded;
use crate::model::names::ExitReason;
use crate::model::state::{Slice, StateKind, VcpuState, WaitCause};
use crate::model::tasks::Task;
use crate::model::threads::{ThreadLog, ThreadState};
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::{Event, NextInLane, OnProgress};

/// Further threads of one stretch get no lane.
const MOST_THREADS: usize = 1024;
/// The threads' past is taken after this many events, which is long before it is dropped.
const HARVEST_STEP: u64 = 2048;

/// How much a lane can tell apart.
#[derive(Clone, Copy, Debug)]
pub(in crate::export) enum Resolution {
    /// So many moments, at even distances.
    Columns(u64),
    /// Anything, until it has so many bars.
    Bars(usize),
}

/// What a vCPU's lane shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct VcpuBar {
    pub(super) state: StateKind,
    pub(super) exit: Option<ExitReason>,
    pub(super) blame: Option<Blame>,
}

/// The lanes of one stretch.
pub(super) struct Gathered {
    pub(super) stretch: Stretch,
    window: (Ticks, Ticks),
    resolution: Resolution,
    /// Those that get lanes. If it is empty, all chosen ones do.
    vms: Vec<Option<VmIndex>>,
    pub(super) cpus: BTreeMap<Cpu, Bars<Task>>,
    pub(super) vcpus: BTreeMap<VcpuIndex, Bars<VcpuBar>>,
    /// While a guest's task has its CPU, whether that is in the guest.
    pub(super) tasks: BTreeMap<(MachineIndex, Task), Bars<Paint>>,
    /// The states of a VMM's threads, and the waits of a guest's, each up to a time.
    pub(super) threads: BTreeMap<(MachineIndex, Task), (Bars<Paint>, Ticks)>,
    /// The host's tasks that a vCPU waited behind.
    pub(super) takers: BTreeSet<Task>,
    pub(super) chain: Option<Vec<Link>>,
    is_over: bool,
}

impl Gathered {
    fn new(first: &HostModel<'_>, stretch: Stretch, resolution: Resolution) -> Self {
        let table = &first.vcpu_table;
        let own = stretch
            .vcpu
            .map(|vcpu| table[vcpu].vm)
            .or(stretch.task.map(|task| table.vm_in(task.0)));
        let culprits = stretch.culprit.and_then(|task| first.vm_served_by(task)).map(Some);
        let (cpus, vcpus, tasks, threads, chain) = Default::default();
        Self {
            window: stretch.window(),
            resolution,
            vms: own.into_iter().chain(culprits).collect(),
            takers: stretch.culprit.into_iter().collect(),
            stretch,
            cpus,
            vcpus,
            tasks,
            threads,
            chain,
            is_over: false,
        }
    }

    pub(super) fn bars<T: Clone + PartialEq>(&self) -> Bars<T> {
        let length = Nanos::between(self.window.0, self.window.1);
        match self.resolution {
            Resolution::Columns(count) => {
                Bars::new(self.window, Nanos(length.0.div_ceil(count)), usize::MAX)
            }
            Resolution::Bars(most) => Bars::new(self.window, Nanos(1), most),
        }
    }

    #[inline]
    fn overlaps(&self, from: Ticks, to: Ticks) -> bool {
        from < self.window.1 && to > self.window.0
    }

    fn shows(&self, scope: &AnalysisScope<'_>, vm: Option<VmIndex>) -> bool {
        scope.includes(vm) && (self.vms.is_empty() || self.vms.contains(&vm))
    }

    fn add_piece(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
        let Slice { from, to, state, guest, .. } = piece.slice;
        if state == VcpuState::Unknown || !self.shows(model.scope, model.vcpu_table[vcpu].vm) {
            return;
        }
        if let VcpuState::Waiting { behind: WaitCause::Task { task, .. }, .. } = state {
            self.takers.insert(task);
        }
        let blame = piece.blame().filter(|blame| blame.cause != Cause::Exits);
        let blame = blame.map(|blame| Blame { detail: Detail::None, ..blame });
        let (bar, fresh) =
            (VcpuBar { state: state.kind(), exit: state.exit(), blame }, self.bars());
        self.vcpus.entry(vcpu).or_insert(fresh).add(from, to, bar);
        if let Some(task) = guest.task.filter(|&task| task != Task::IDLE)
            && let Some((machine, _)) = model.vcpu_table.guest_cpu(vcpu)
            && (self.tasks.len() < MOST_THREADS || self.tasks.contains_key(&(machine, task)))
        {
            let (paint, fresh) = (
                if state == VcpuState::Guest { Paint::Running } else { Paint::Stalled },
                self.bars(),
            );
            self.tasks.entry((machine, task)).or_insert(fresh).add(from, to, paint);
        }
    }

    /// Takes what the logs have on its threads up to now.
    fn harvest(&mut self, model: &HostModel<'_>, logs: &[ThreadLog]) {
        let until = model.now.min(self.window.1);
        for (machine, log) in MachineIndex::enumerate(logs) {
            let is_host = machine == model.scope.host;
            for task in log.followed().map(|pid| model.machines[machine].tasks.current(pid)) {
                let vm = match is_host {
                    true if model.vcpu_table.find(task.pid).is_some() => None,
                    true => model.vm_served_by(task),
                    false => model.vcpu_table.vm_in(machine),
                };
                let has_room = self.threads.len() < MOST_THREADS
                    || self.threads.contains_key(&(machine, task));
                if vm.is_none() || !self.shows(model.scope, vm) || !has_room {
                    continue;
                }
                let fresh = (self.bars(), self.window.0);
                let (bars, since) = self.threads.entry((machine, task)).or_insert(fresh);
                for span in
                    log.spans(task.pid, *since, until).map(|span| span.clipped(*since, until))
                {
                    let paint = match span.state {
                        ThreadState::Waiting(_) => Paint::Waiting,
                        ThreadState::Running(_) if is_host => Paint::Running,
                        ThreadState::Blocked { .. } if is_host => Paint::Asleep,
                        _ => continue,
                    };
                    bars.add(span.from, span.to, paint);
                }
                *since = until;
            }
        }
    }

    /// The chains behind the culprit, and behind those whose running ends the stretch.
    fn find_chain(&mut self, model: &HostModel<'_>, logs: &[ThreadLog]) {
        let Stretch { vcpu, task, culprit, start, end, .. } = self.stretch;
        let (chain, length) =
            (Chain { model, logs, window: self.window }, Nanos::between(start, end));
        let behind = |root| chain.behind(root, end.plus(Nanos(1)));
        let on_host = |task| (model.scope.host, task);
        let ends_it = |links: &Vec<Link>| {
            links.first().is_some_and(|last| last.to.1 >= end.minus(Nanos(length.0 / 10)))
        };
        let took_most = |links: &Vec<Link>| {
            links
                .first()
                .is_some_and(|last| Nanos::between(last.from.1, last.to.1).0 >= length.0 / 2)
        };
        let thread = vcpu.map(|vcpu| model.host().tasks.current(model.vcpu_table[vcpu].thread));
        let own = task.into_iter().chain(thread.map(on_host)).map(behind).filter(ends_it);
        let servers = self.threads.keys().filter(|key| key.0 == model.scope.host && vcpu.is_some());
        let server = servers.copied().map(behind).filter(ends_it).find(took_most);
        let mut links = Vec::new();
        for link in own.chain(server).chain(culprit.map(on_host).map(behind)).flatten() {
            links.extend((!links.contains(&link)).then_some(link));
        }
        links.sort_by_key(|link| link.from.1);
        self.chain = Some(links);
    }
}

#[derive(Clone, Debug, Default)]
struct HostCpu {
    /// Its task since a time, unless events have been lost.
    running: Option<(Task, Ticks)>,
    has_events: bool,
}

struct Gatherer {
    engine: Engine,
    all: Vec<Gathered>,
    cpus: Vec<HostCpu>,
    /// By machine. There are none while no stretch is under way.
    logs: Vec<ThreadLog>,
    /// When the next stretch begins or ends.
    next_change: Ticks,
    events: u64,
}

fn share_out(all: &mut [Gathered], model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
    for one in all.iter_mut().filter(|one| one.overlaps(piece.slice.from, piece.slice.to)) {
        one.add_piece(model, vcpu, piece);
    }
}

impl Observer for Gatherer {
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.engine.slice(vcpu, slice);
    }

    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.engine.event(model, event, decoded, &mut |vcpu, piece| {
            share_out(&mut self.all, model, vcpu, piece)
        });
        self.events += 1;
        if model.now >= self.next_change || self.events.is_multiple_of(HARVEST_STEP) {
            self.catch_up(model, false);
        }
        let machine = event.machine_id();
        if model.machines[machine].decoder.accepts(event) {
            if let Some(log) = self.logs.get_mut(machine.get()) {
                log.take(model, (event, decoded), None, |_| true);
            }
            if machine == model.scope.host && event.cpu().0 < model.scope.host_file().cpus() {
                self.follow_cpu(model, event);
            }
        }
    }
}

impl Gatherer {
    fn catch_up(&mut self, model: &HostModel<'_>, is_the_end: bool) {
        let (now, mut is_any_under_way) = (model.now, false);
        self.next_change = Ticks::MAX;
        for one in self.all.iter_mut().filter(|one| !one.is_over) {
            let (from, to) = one.window;
            if now < from {
                self.next_change = self.next_change.min(from);
                continue;
            }
            self.logs.resize_with(model.machines.len(), ThreadLog::default);
            one.harvest(model, &self.logs);
            // The margin may have enough events to push the chain out of the logs.
            let after_end = one.stretch.end.plus(Nanos(1));
            if one.chain.is_none() && (now >= after_end || is_the_end) {
                one.find_chain(model, &self.logs);
            }
            one.is_over = now >= to && one.chain.is_some();
            if !one.is_over {
                is_any_under_way = true;
                self.next_change =
                    self.next_change.min(if one.chain.is_none() { after_end } else { to });
            }
        }
        if !is_any_under_way {
            self.logs.clear();
        }
    }

    fn follow_cpu(&mut self, model: &HostModel<'_>, event: &Event<'_>) {
        let task = model.host().activity(event.cpu()).task;
        let is_gap = model.host().turns_up_on(event.cpu()).is_some();
        if task.is_none() && !is_gap && event.next_in_lane() != NextInLane::Loss {
            return;
        }
        let cpu = slot(&mut self.cpus, event.cpu().index());
        if !std::mem::replace(&mut cpu.has_events, true) && event.lost().is_none() {
            cpu.running = Some((model.host().tasks.current(event.pid()), model.start));
        }
        if cpu.running.map(|running| running.0) != task {
            self.end_turn(event.cpu(), model.now);
            self.cpus[event.cpu().index()].running = task.map(|task| (task, model.now));
        }
    }

    fn end_turn(&mut self, cpu: Cpu, now: Ticks) {
        let Some((task, since)) = self.cpus[cpu.index()].running else { return };
        for one in self.all.iter_mut().filter(|one| one.overlaps(since, now)) {
            let fresh = one.bars();
            one.cpus.entry(cpu).or_insert(fresh).add(since, now, task);
        }
    }
}

/// Makes the pass. `first` is the model of the one that found the stretches.
pub(in crate::export) fn gather(
    first: &HostModel<'_>,
    stretches: Vec<Stretch>,
    resolution: Resolution,
    progress: OnProgress<'_>,
) -> Vec<Scene> {
    let windows = stretches.iter().map(Stretch::window);
    let Some(whole) = windows.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) else {
        return Vec::new();
    };
    let mut scope = first.scope.clone();
    (scope.from, scope.to) = whole;
    let mut gatherer = Gatherer {
        engine: Engine::new(&scope),
        all: stretches.into_iter().map(|one| Gathered::new(first, one, resolution)).collect(),
        cpus: Vec::new(),
        logs: Vec::new(),
        next_change: Ticks(0),
        events: 0,
    };
    let model = HostModel::run(&scope, &mut gatherer, progress);
    gatherer.catch_up(&model, true);
    (0..gatherer.cpus.len() as u32).for_each(|cpu| gatherer.end_turn(Cpu(cpu), model.now));
    let Gatherer { mut engine, mut all, .. } = gatherer;
    engine.finish(&model, &mut |vcpu, piece| share_out(&mut all, &model, vcpu, piece));
    let describer = Describer::new(&model, &engine.host);
    all.into_iter().map(|one| layout::scene(one, &describer)).collect()
}
