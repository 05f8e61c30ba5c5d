//! A picture of one stretch: host CPUs, vCPUs and guest tasks in lanes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::svg::{Bar, COLUMNS, Drawing, Group, Paint};
use crate::analysis::latency::Wakeup;
use crate::base::ids::{Cpu, MachineIndex, VcpuIndex};
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::model::decode::Decoded;
use crate::model::roles::{GuestTask, Roles};
use crate::model::state::{Slice, VcpuState, WaitCause};
use crate::model::tasks::Task;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::{Event, NextInLane, Seconds};

/// How many lanes each group has. Those that matter most are kept.
const MOST_LANES: usize = 12;

const fn paint(meaning: &'static str, fill: &'static str, dark: bool) -> Paint {
    Paint { meaning, fill, dark }
}

const VCPU_THREAD: Paint = paint("a vCPU's thread", "#2f6fb3", true);
const TAKER: Paint = paint("a task that a vCPU waits for", "#c8372d", true);
const OTHER_TASK: Paint = paint("another task", "#9aa5b1", false);
const IN_GUEST: Paint = paint("in the guest", "#1b8a6b", true);
const IN_EXIT: Paint = paint("in an exit", "#f0b429", false);
const ASLEEP: Paint = paint("asleep", "#e4e8ec", false);
const STEAL: Paint = paint("waiting for a CPU (steal)", "#c8372d", true);
const THROTTLED: Paint = paint("throttled", "#7b4fb5", true);
const PAUSED: Paint = paint("paused", "#4a5560", true);
const RUNNING: Paint = paint("running", "#1b8a6b", true);
const STALLED: Paint = paint("running, but its vCPU is not", "#b5e0d2", false);
const LATE: Paint = paint("should be running", "#f6c9c4", false);

/// What a lane shows in each run of columns.
#[derive(Clone, Debug)]
struct PictureLane<T>(Vec<(u32, u32, T)>);

impl<T> Default for PictureLane<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy + PartialEq> PictureLane<T> {
    fn add(&mut self, (from, to): (u32, u32), what: T) {
        match self.0.last_mut() {
            Some(last) if last.1 == from && last.2 == what => last.1 = to,
            _ if from < to => self.0.push((from, to, what)),
            _ => {}
        }
    }

    /// How many columns show something that `counts`.
    fn width(&self, counts: impl Fn(T) -> bool) -> u32 {
        self.0.iter().filter(|run| counts(run.2)).map(|run| run.1 - run.0).sum()
    }

    fn bars(&self, look: impl Fn(T) -> Option<(Paint, String)>) -> Vec<Bar> {
        let bar = |&(from, to, what): &(u32, u32, T)| {
            look(what).map(|(paint, text)| Bar { columns: (from, to), paint, text })
        };
        self.0.iter().filter_map(bar).collect()
    }
}

#[derive(Clone, Debug, Default)]
struct HostCpu {
    /// Its task since a time, unless events have been lost.
    running: Option<(Task, Ticks)>,
    has_events: bool,
    lane: PictureLane<Task>,
}

/// Gathers the lanes for the range of a [`AnalysisScope`].
pub(crate) struct Picture<'a> {
    scope: &'a AnalysisScope<'a>,
    cpus: Vec<HostCpu>,
    vcpus: BTreeMap<VcpuIndex, PictureLane<VcpuState>>,
    /// By machine and task: whether the task's vCPU was in the guest.
    tasks: BTreeMap<(MachineIndex, Task), PictureLane<bool>>,
    takers: BTreeSet<Task>,
}

impl Observer for Picture<'_> {
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        let columns = self.columns(slice.from, slice.to);
        let vcpu_table = &self.scope.vcpu_table;
        let is_known = vcpu.get() < vcpu_table.len();
        if columns.0 == columns.1 || is_known && !self.scope.includes(vcpu_table[vcpu].vm) {
            return;
        }
        let state = match slice.state {
            VcpuState::Host { exit, .. } => VcpuState::Host { exit, irq: None },
            VcpuState::Waiting { behind: WaitCause::Task { task, .. }, .. } => {
                self.takers.insert(task);
                let behind = WaitCause::Task { task, cgroup: None, inside: None };
                VcpuState::Waiting { woken: false, behind }
            }
            state => state,
        };
        self.vcpus.entry(vcpu).or_default().add(columns, state);
        if let Some(task) = slice.guest.task.filter(|&task| task != Task::IDLE)
            && is_known
            && let Some((machine, _)) = vcpu_table.guest_cpu(vcpu)
            && state != VcpuState::Unknown
        {
            self.tasks.entry((machine, task)).or_default().add(columns, state == VcpuState::Guest);
        }
    }

    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, _: &Decoded<'_>) {
        if event.machine_id() != self.scope.host || !model.host().decoder.accepts(event) {
            return;
        }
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
}

impl<'a> Picture<'a> {
    pub(crate) fn new(scope: &'a AnalysisScope<'a>) -> Self {
        let (cpus, vcpus, tasks, takers) = Default::default();
        Self { scope, cpus, vcpus, tasks, takers }
    }

    /// The columns whose middles lie between two times.
    fn columns(&self, from: Ticks, to: Ticks) -> (u32, u32) {
        let length = Nanos::between(self.scope.from, self.scope.to).0.max(1) as f64;
        let column = |time| {
            let share = Nanos::between(self.scope.from, time).0 as f64 / length;
            (share.min(1.0) * f64::from(COLUMNS)).round() as u32
        };
        (column(from), column(to))
    }

    fn end_turn(&mut self, cpu: Cpu, now: Ticks) {
        if let Some((task, since)) = self.cpus[cpu.index()].running {
            let columns = self.columns(since, now);
            self.cpus[cpu.index()].lane.add(columns, task);
        }
    }

    /// Returns the SVG. With a wake-up, it is about that.
    pub(crate) fn draw(mut self, model: &HostModel<'_>, wakeup: Option<&Wakeup>) -> String {
        (0..self.cpus.len() as u32).for_each(|cpu| self.end_turn(Cpu(cpu), model.now));
        let mut groups = vec![
            self.host_lanes(model),
            self.vcpu_lanes(model, wakeup),
            self.task_lanes(model, wakeup),
        ];
        groups.retain(|group| !group.lanes.is_empty());
        let (from, to) = (self.scope.from, self.scope.to);
        let zero = wakeup.map_or(from, |wakeup| wakeup.start_ns);
        let mut drawing = Drawing {
            title: format!("{} of a KVM host and its guests", Nanos::between(from, to)),
            subtitle: format!("The axis counts from {}.", Seconds::from_nanos(zero).to_micros()),
            from,
            to,
            zero,
            marks: Vec::new(),
            groups,
        };
        if let Some(wakeup) = wakeup {
            drawing.title = wakeup.headline();
            if let Some(part) = wakeup.parts.first() {
                drawing.subtitle =
                    format!("Largest part, {}: {}. {}", part.ns, part.text(), drawing.subtitle);
            }
            let start = match wakeup {
                Wakeup { running: true, .. } => "paused",
                Wakeup { timer: true, .. } => "timer due",
                _ => "woken",
            };
            drawing.marks = vec![(wakeup.start_ns, start), (wakeup.end_ns, "runs")];
        }
        drawing.render()
    }

    fn host_lanes(&self, model: &HostModel<'_>) -> Group {
        let tasks = &model.host().tasks;
        let vcpu =
            |task| model.vcpu_table.run_by(task, tasks).filter(|v| self.vcpus.contains_key(v));
        let look = |task: Task| match vcpu(task) {
            _ if task == Task::IDLE => None,
            Some(vcpu) => Some((VCPU_THREAD, model.vcpu_table.label(vcpu))),
            None => {
                let paint = if self.takers.contains(&task) { TAKER } else { OTHER_TASK };
                Some((paint, format!("{}-{}", tasks.name(task), task.pid)))
            }
        };
        let lanes =
            self.cpus.iter().enumerate().filter(|(_, cpu)| cpu.has_events).map(|(number, cpu)| {
                let weight = 4 * cpu.lane.width(|task| self.takers.contains(&task))
                    + cpu.lane.width(|task| vcpu(task).is_some());
                (weight, format!("CPU {number}"), cpu.lane.bars(look))
            });
        group("Host CPUs", lanes.collect())
    }

    fn vcpu_lanes(&self, model: &HostModel<'_>, wakeup: Option<&Wakeup>) -> Group {
        let roles = Roles::new(model);
        let lane = |vcpu: VcpuIndex| {
            let look = |state| match state {
                VcpuState::Unknown => None,
                VcpuState::Guest => Some((IN_GUEST, String::new())),
                VcpuState::Host { exit, .. } => {
                    Some((IN_EXIT, exit.map_or("", |exit| model.reasons.name(exit)).into()))
                }
                VcpuState::Asleep { .. } => Some((ASLEEP, String::new())),
                VcpuState::Paused { .. } => Some((PAUSED, String::new())),
                VcpuState::Waiting { behind: WaitCause::Task { task, .. }, .. } => {
                    let task = roles.host_task(task, vcpu);
                    let role = task.about().map(|role| format!(" ({role})"));
                    Some((STEAL, format!("waits for {task}{}", role.unwrap_or_default())))
                }
                VcpuState::Waiting { behind: WaitCause::Throttled(limit), .. } => {
                    Some((THROTTLED, roles.limit(limit).to_string()))
                }
                VcpuState::Waiting {
                    behind: WaitCause::Idle | WaitCause::ForcedIdle | WaitCause::Unknown,
                    ..
                } => Some((STEAL, String::new())),
            };
            let lane = self.vcpus.get(&vcpu)?;
            let is_subject = wakeup
                .is_some_and(|w| model.vcpu_table.guest_cpu(vcpu) == Some((w.machine, w.cpu)));
            let awake =
                lane.width(|state| !matches!(state, VcpuState::Asleep { .. } | VcpuState::Unknown));
            Some((
                if is_subject { u32::MAX } else { awake },
                model.vcpu_table.label(vcpu),
                lane.bars(look),
            ))
        };
        group("vCPUs", model.chosen().into_iter().filter_map(lane).collect())
    }

    fn task_lanes(&mut self, model: &HostModel<'_>, wakeup: Option<&Wakeup>) -> Group {
        let subject = wakeup.map(|wakeup| (wakeup.machine, wakeup.subject));
        if let Some(subject) = subject {
            self.tasks.entry(subject).or_default();
        }
        let lanes = self.tasks.iter().map(|(&(machine, task), lane)| {
            let guest = model.vcpu_table.name_of(machine).unwrap_or_default();
            let name = format!("{guest}: {}", GuestTask::new(&model.machines[machine].tasks, task));
            let mut bars =
                lane.bars(|runs| Some((if runs { RUNNING } else { STALLED }, String::new())));
            let Some(wakeup) = wakeup.filter(|_| subject == Some((machine, task))) else {
                return (lane.width(|_| true), name, bars);
            };
            let columns = self.columns(wakeup.start_ns, wakeup.end_ns);
            bars.insert(
                0,
                Bar { columns, paint: LATE, text: format!("{} late", wakeup.latency_ns) },
            );
            (u32::MAX, name, bars)
        });
        group("Guest tasks", lanes.collect())
    }
}

/// Keeps the lanes of the greatest weight, in their order.
fn group(title: &str, lanes: Vec<(u32, String, Vec<Bar>)>) -> Group {
    let all = lanes.len();
    let mut lanes: Vec<_> = lanes.into_iter().enumerate().collect();
    lanes.sort_by_key(|(_, lane)| Reverse(lane.0));
    lanes.truncate(MOST_LANES);
    lanes.sort_by_key(|(position, _)| *position);
    Group {
        title: if all > MOST_LANES {
            format!("{title} ({MOST_LANES} of {all})")
        } else {
            title.into()
        },
        lanes: lanes.into_iter().map(|(_, (_, name, bars))| (name, bars)).collect(),
    }
}
