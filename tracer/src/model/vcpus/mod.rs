//! Follows every vCPU's state through one pass over a recording.
//!
//! The host's events say where each vCPU thread is, and what each host CPU runs. A guest's events
//! say what runs inside. Just before any of this changes for a vCPU, its time is *cut*: the
//! [`Slice`] since the last cut goes to the [`Observer`]. What is learnt without being a change,
//! such as the task that a CPU had at the start, causes no cut, and so holds for the past too.

mod exit;
mod guest;
mod host;
mod limits;
mod machine;
mod track;
mod wait;

use std::cell::OnceCell;

use foldhash::HashSet;

use super::AnalysisScope;
use super::cgroups::Cgroups;
use super::coverage::{Coverage, recording_info};
use super::decode::{Decoded, Decoder, Inherits};
use super::names::{ExitReasons, Irqs};
use super::pauses::Pauses;
use super::shortcut::{Shortcut, stands_alone};
use super::state::{Exit, Slice};
use super::tasks::{Task, Tasks};
use super::vcpu_table::VcpuTable;
use crate::base::ids::{Cpu, VcpuIndex, VmIndex};
use crate::base::slot;
use crate::base::time::Ticks;
use crate::format::catalog::Need;
use crate::format::dat::limit;
use crate::format::private::tasks::HostTasks;
use crate::timeline::{self, Event, Events, OnProgress, PROGRESS_STEP};
pub(crate) use guest::VcpuCounters;
use limits::Limits;
use machine::MachineState;
use track::{VcpuPhase, VcpuTrack};

/// After the chosen range, how many events are read between two looks at whether that is enough.
const READ_ON_STEP: u64 = 64;

/// No core has more threads.
const MOST_SIBLINGS: usize = 8;

/// An analysis. All that it is told lies within the chosen time range.
pub(crate) trait Observer {
    /// Whether it wants the guests' events from after the host's last.
    const OUTLASTS_HOST: bool = false;

    /// Whether it wants all events after the range, of a large file in which no index tells how far
    /// they matter. Otherwise it gets as many as the model needs to judge the waits that the range
    /// cuts through.
    const OUTLASTS_RANGE: bool = false;

    /// Each vCPU's slices come in order, but those of a wait only when that is over.
    fn slice(&mut self, _vcpu: VcpuIndex, _slice: &Slice) {}

    /// One whole wait.
    fn wait(&mut self, _vcpu: VcpuIndex, _from: Ticks, _to: Ticks) {}

    /// One exit. `vm` is `None` if the host's file does not say whose vCPU made it.
    fn exit(&mut self, _vm: Option<VmIndex>, _exit: &Exit) {}

    /// Each event, once the model has taken it in. This includes some outside the range.
    fn event(&mut self, _model: &HostModel<'_>, _event: &Event<'_>, _fact: &Decoded<'_>) {}
}

/// Wants nothing but the model at the end.
impl Observer for () {}

/// The state of a host, its guests and their vCPUs at one moment of the pass.
pub(crate) struct HostModel<'a> {
    pub(crate) scope: &'a AnalysisScope<'a>,
    pub(crate) vcpu_table: VcpuTable,
    pub(crate) machines: Vec<MachineState<'a>>,
    pub(crate) reasons: ExitReasons,
    /// Where the chosen range and the host's events both have begun.
    pub(crate) start: Ticks,
    /// The time of the latest event, or of the host's last.
    pub(crate) now: Ticks,
    pub(crate) cgroups: Cgroups,
    /// How often a vCPU ran on another CPU than the one that it was seen to wait for.
    pub(crate) unseen_migrations: u64,
    /// What is wrong with the files. The events around it have been used.
    pub(crate) damage: Option<timeline::Error>,
    /// The threads that have collected the pages that a guest changed.
    pub(super) log_readers: HashSet<Task>,
    tracks: Vec<VcpuTrack>,
    limits: Limits,
    /// By host CPU, the other CPUs of its core. Empty unless the host uses core scheduling.
    siblings: Vec<Vec<Cpu>>,
    /// `None` if the pass reads all events from the start.
    shortcut: Option<Shortcut<'a>>,
    pauses: OnceCell<Pauses>,
    finished: bool,
}

impl<'a> HostModel<'a> {
    /// Makes the pass, and returns the state at its end.
    pub(crate) fn run<O: Observer>(
        scope: &'a AnalysisScope<'a>,
        observer: &mut O,
        progress: OnProgress<'_>,
    ) -> Self {
        let shortcut = Shortcut::find(scope).and_then(|it| Some((it.events(scope, |_| true)?, it)));
        let (events, shortcut) = shortcut.unzip();
        let events = events.unwrap_or_else(|| scope.recording.events());
        let machines = scope.recording.numbered().map(|(index, machine)| {
            let decoder = Decoder::new(machine);
            let mut coverage = Coverage::new(&events, index, &decoder);
            if index == scope.host {
                coverage.find_tail(machine, &decoder, 1.0);
            }
            let (tasks, irqs) = (Tasks::new(machine), Irqs::default());
            let indexed_kinds = shortcut.iter().flat_map(|it| it.kinds(index, machine)).collect();
            let (file, cpu_states) = (machine, Vec::new());
            MachineState { decoder, coverage, tasks, irqs, file, cpu_states, indexed_kinds }
        });
        let mut model = Self::new(scope, machines.collect());
        model.shortcut = shortcut;
        std::thread::scope(|threads| {
            // The other thread ends when this is dropped.
            let mut events = events;
            events.read_ahead(threads);
            model.read(&mut events, observer, progress);
            if !model.finished {
                model.finish(observer);
            }
            model.damage = events.finish().err();
        });
        model
    }

    fn read<O: Observer>(
        &mut self,
        events: &mut Events<'_>,
        observer: &mut O,
        progress: OnProgress<'_>,
    ) {
        let start = self.shortcut.as_ref().map_or(Ticks(0), |it| it.start);
        let reads_all = O::OUTLASTS_RANGE || !self.scope.may_seek;
        let unaided = if reads_all { Ticks::MAX } else { self.scope.to };
        let enough = self.shortcut.as_ref().and_then(|it| it.end).unwrap_or(unaided);
        for count in 0u64.. {
            if count.is_multiple_of(PROGRESS_STEP) {
                progress(events.progress());
            }
            if self.host().coverage.is_over() && !self.finished {
                self.finish(observer);
                if !O::OUTLASTS_HOST {
                    break;
                }
            }
            if self.now > enough && count.is_multiple_of(READ_ON_STEP) && !self.is_undecided() {
                break;
            }
            let Some(event) = events.next_until(Ticks::MAX) else { break };
            let decoded = self.take(&event, start, observer);
            observer.event(self, &event, &decoded);
        }
    }

    /// Whether what a chosen vCPU did in the range depends on events that are yet to come.
    fn is_undecided(&self) -> bool {
        VcpuIndex::enumerate(&self.tracks).any(|(vcpu, track)| {
            track.is_undecided_at(self.scope.to, self.now)
                && self.scope.includes(self.vcpu_table[vcpu].vm)
        })
    }

    fn new(scope: &'a AnalysisScope<'a>, mut machines: Vec<MachineState<'a>>) -> Self {
        let vcpu_table = scope.vcpu_table.clone();
        let host = &mut machines[scope.host];
        let stored: HostTasks = host.file.head().private().flatten().next().unwrap_or_default();
        let cgroups = Cgroups::new(&stored);
        let is_overwritten = host.coverage.is_blind() && recording_info(host.file).newest_only;
        host.tasks.learn_stored(&stored, &cgroups, !is_overwritten);
        let mut siblings: Vec<Vec<Cpu>> = Vec::new();
        for core in stored.cores.iter().filter(|core| core.len() <= MOST_SIBLINGS) {
            let cpus = || core.iter().copied().filter(|&cpu| is_plausible(cpu));
            for cpu in cpus() {
                *slot(&mut siblings, cpu.index()) = cpus().filter(|&other| other != cpu).collect();
            }
        }

        let host = &machines[scope.host].coverage;
        let start = host.first.unwrap_or_default().max(scope.from);
        let track = |vcpu| VcpuTrack::new(vcpu_table.guest_cpu(vcpu), !host.is_blind());
        Self {
            tracks: vcpu_table.all().map(track).collect(),
            scope,
            vcpu_table,
            machines,
            reasons: ExitReasons::default(),
            start,
            now: Ticks(0),
            unseen_migrations: 0,
            damage: None,
            log_readers: HashSet::default(),
            cgroups,
            limits: Limits::default(),
            siblings,
            shortcut: None,
            pauses: OnceCell::new(),
            finished: false,
        }
    }

    /// Some of the events before `whole_from` are left out.
    #[inline]
    fn take<'e>(
        &mut self,
        event: &Event<'e>,
        whole_from: Ticks,
        observer: &mut impl Observer,
    ) -> Decoded<'e> {
        let index = event.machine_id();
        let machine = &mut self.machines[index];
        if !machine.decoder.accepts(event) || !is_plausible(event.cpu()) {
            return Decoded::Other;
        }
        let loses_next = machine.coverage.pass(event);
        let mut decoded = machine.decoder.decode(event);
        if event.time() < whole_from && !stands_alone(&decoded) {
            decoded = Decoded::Other;
        }
        match decoded {
            Decoded::Birth { pid, inherits } => machine.tasks.birth(pid, event.pid(), inherits),
            Decoded::Wake { pid, is_new: true, .. } => {
                machine.tasks.birth(pid, event.pid(), Inherits::default());
            }
            Decoded::Wake { pid, .. } => machine.tasks.wake(pid),
            Decoded::IrqEntry { irq, device } => machine.irqs.learn(irq, device, event),
            _ => {}
        }
        if !self.finished {
            self.now = self.now.max(event.time());
            if index == self.scope.host {
                self.host_event(event, &decoded, loses_next, observer);
            } else {
                self.guest_event(event, &decoded, loses_next, observer);
            }
        }
        decoded
    }

    fn finish(&mut self, observer: &mut impl Observer) {
        for vcpu in self.vcpu_table.all() {
            // A vCPU without a single event may have been paused throughout.
            if self.vcpu_table.vm_of(vcpu).is_some_and(|vm| vm.paused_at_start || vm.paused_at_end)
            {
                self.tracks[vcpu].presume(VcpuPhase::Asleep { by: None }, Cpu(0));
            }
            self.lose_track(vcpu, observer);
        }
        self.finished = true;
    }

    #[cfg(test)]
    pub(crate) fn has_shortcut(&self) -> bool {
        self.shortcut.is_some()
    }

    /// Whether the host's events are over. Guests may have more.
    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.finished
    }

    /// After the pass, where the chosen range or the host's events have ended.
    #[inline]
    pub(crate) fn end(&self) -> Ticks {
        self.now.min(self.scope.to)
    }

    #[inline]
    pub(crate) fn host(&self) -> &MachineState<'a> {
        &self.machines[self.scope.host]
    }

    /// The machine that a vCPU belongs to, if its file is here and its CPU is known.
    pub(crate) fn guest_of(&self, vcpu: VcpuIndex) -> Option<&MachineState<'a>> {
        self.vcpu_table.guest_cpu(vcpu).map(|(machine, _)| &self.machines[machine])
    }

    /// The VM that a host task works for, as a vCPU or as another thread of its VMM.
    #[inline]
    pub(crate) fn vm_served_by(&self, task: Task) -> Option<VmIndex> {
        let (table, tasks) = (&self.vcpu_table, &self.host().tasks);
        let as_vcpu = table.run_by(task, tasks).and_then(|vcpu| table[vcpu].vm);
        as_vcpu.or_else(|| table.vm_helped_by(task, tasks.process(task)))
    }

    /// Whether time in a guest can be told from time in exits.
    pub(crate) fn sees_exits(&self) -> bool {
        self.host().has(Need::ENTRIES) && self.host().has(Need::EXITS)
    }

    /// Whether the file says which threads the VMM of a vCPU has.
    pub(crate) fn lists_threads_of(&self, vcpu: VcpuIndex) -> bool {
        self.vcpu_table.vm_of(vcpu).is_some_and(|vm| vm.pid.is_some())
    }

    pub(crate) fn counters(&self, vcpu: VcpuIndex) -> &VcpuCounters {
        &self.tracks[vcpu].counters
    }

    /// The slices of a vCPU up to now that the observer has not been given yet.
    pub(crate) fn unreported(&self, vcpu: VcpuIndex) -> impl Iterator<Item = Slice> {
        let track = &self.tracks[vcpu];
        let all = track.early.iter().chain(&track.held).copied().chain(self.open_slice(vcpu));
        all.filter_map(|slice| slice.within(self.start, self.scope.to))
    }

    /// The vCPUs that the user asked about, in the order in which to show them.
    pub(crate) fn chosen(&self) -> Vec<VcpuIndex> {
        let mut vcpus = self.vcpu_table.in_order();
        vcpus.retain(|&vcpu| self.scope.includes(self.vcpu_table[vcpu].vm));
        vcpus
    }
}

#[inline]
fn is_plausible(cpu: Cpu) -> bool {
    u64::from(cpu.0) < limit::CPUS
}
