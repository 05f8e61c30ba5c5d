//! Chooses a stretch's lanes, and puts them and its wake-ups into words.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use super::chain::Link;
use super::gather::{Gathered, VcpuBar};
use super::{Arrow, Bars, Lane, Look, Paint, Scene};
use crate::analysis::engine::{Cause, Culprit};
use crate::analysis::why::Describer;
use crate::base::ids::{Cpu, MachineIndex, VcpuIndex};
use crate::base::time::Nanos;
use crate::model::HostModel;
use crate::model::roles::{GuestTask, HostTask};
use crate::model::state::StateKind;
use crate::model::tasks::Task;
use crate::model::threads::Waker;

/// How many lanes each group has. Those that matter most are kept.
const MOST_LANES: usize = 12;

/// What a lane is of.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Place {
    Request,
    Cpu(Cpu),
    Vcpu(VcpuIndex),
    Thread(MachineIndex, Task),
}

struct Layout<'a> {
    found: &'a Gathered,
    describer: &'a Describer<'a>,
    model: &'a HostModel<'a>,
    /// Those that are kept in any case.
    needed: BTreeSet<Place>,
    lanes: Vec<(Place, Lane)>,
}

pub(super) fn scene(found: Gathered, describer: &Describer<'_>) -> Scene {
    let (model, stretch) = (describer.model, &found.stretch);
    let (needed, lanes) = Default::default();
    let mut layout = Layout { found: &found, describer, model, needed, lanes };
    let links = found.chain.iter().flatten();
    let links: Vec<_> = links.filter_map(|link| Some((link, layout.ends_of(link)?))).collect();
    layout.needed.extend(links.iter().flat_map(|(_, ends)| *ends));
    layout.needed.extend(stretch.vcpu.map(Place::Vcpu));
    layout.needed.extend(stretch.task.map(|(machine, task)| Place::Thread(machine, task)));
    layout.add_request();
    layout.add_cpus();
    layout.add_vmm_threads();
    layout.add_vcpus();
    layout.add_guest_tasks();

    let position = |place| layout.lanes.iter().position(|lane| lane.0 == place);
    let arrow = |&(link, [from, to]): &(&Link, [Place; 2])| {
        let (from, to) = ((position(from)?, link.from.1), (position(to)?, link.to.1));
        Some(Arrow { from, to, text: layout.tell(link) })
    };
    let chain = links.iter().filter_map(arrow).collect();
    let lanes = layout.lanes.into_iter().map(|(_, lane)| lane).collect();
    Scene { stretch: found.stretch, lanes, chain }
}

fn plain(paint: &Paint) -> Option<Look> {
    Some((*paint, "".into()))
}

impl Layout<'_> {
    /// Keeps the lanes of the greatest weight, in their order. `draw` gives a name and layers.
    fn add_group(
        &mut self,
        title: &str,
        places: Vec<(Place, Nanos)>,
        draw: impl Fn(&Self, Place) -> (String, Vec<Bars<Look>>),
    ) {
        let all = places.len();
        let mut places: Vec<_> = places.into_iter().enumerate().collect();
        places.sort_by_key(|(_, (place, weight))| Reverse((self.needed.contains(place), *weight)));
        places.truncate(MOST_LANES);
        places.sort_by_key(|(position, _)| *position);
        let group: Rc<str> = if all > MOST_LANES {
            format!("{title} ({MOST_LANES} of {all})").into()
        } else {
            title.into()
        };
        for (_, (place, _)) in places {
            let (name, layers) = draw(self, place);
            self.lanes.push((place, Lane { group: group.clone(), name, layers }));
        }
    }

    fn add_request(&mut self) {
        let (stretch, mut bars) = (&self.found.stretch, self.found.bars());
        let mut from = stretch.start;
        for (length, look) in &stretch.steps {
            bars.add(from, from.plus(*length), look.clone());
            from = from.plus(*length);
        }
        let places = Vec::from_iter(stretch.steps.first().map(|_| (Place::Request, Nanos::ZERO)));
        self.add_group("Request", places, |_, _| ("its steps".into(), vec![bars.clone()]));
    }

    /// As the stretch's own vCPU sees it.
    fn host_task(&self, task: Task) -> Option<HostTask> {
        let shown = self.found.stretch.vcpu.or(self.found.vcpus.keys().next().copied());
        let vcpu = shown.or(self.model.vcpu_table.all().next())?;
        Some(self.describer.roles.host_task(task, vcpu))
    }

    fn name(&self, machine: MachineIndex, task: Task) -> String {
        let is_host = machine == self.model.scope.host;
        match self.host_task(task).filter(|_| is_host) {
            Some(task) => task.to_string(),
            // Without any vCPU, nothing says whose it is.
            None if is_host && self.model.scope.is_redacted() => task.pid.to_string(),
            None => GuestTask::new(&self.model.machines[machine].tasks, task).to_string(),
        }
    }

    /// A host task's own lane, if it has one.
    fn lane_of(&self, task: Task) -> Option<Place> {
        let (host, vcpu) =
            (self.model.scope.host, self.model.vcpu_table.run_by(task, &self.model.host().tasks));
        let vcpu = vcpu.filter(|vcpu| self.found.vcpus.contains_key(vcpu)).map(Place::Vcpu);
        vcpu.or(self.found.threads.contains_key(&(host, task)).then_some(Place::Thread(host, task)))
    }

    fn add_cpus(&mut self) {
        let found = self.found;
        let weigh = |bars: &Bars<Task>| {
            let taken = bars.time(|task| found.takers.contains(task)).0.saturating_mul(4);
            Nanos(taken) + bars.time(|&task| self.lane_of(task).is_some())
        };
        let places = found.cpus.iter().map(|(&cpu, bars)| (Place::Cpu(cpu), weigh(bars))).collect();
        self.add_group("Host CPUs", places, |layout, place| {
            let Place::Cpu(cpu) = place else { return Default::default() };
            let look = |&task: &Task| {
                let paint = match layout.lane_of(task) {
                    _ if task == Task::IDLE => return None,
                    _ if found.stretch.culprit == Some(task) => Paint::Taker,
                    Some(Place::Vcpu(_)) => Paint::VcpuThread,
                    Some(_) => Paint::VmmThread,
                    None if found.takers.contains(&task) => Paint::Taker,
                    None => Paint::OtherTask,
                };
                Some((paint, layout.name(layout.model.scope.host, task).into()))
            };
            (format!("CPU {cpu}"), vec![found.cpus[&cpu].filter_map(look)])
        });
    }

    fn add_vmm_threads(&mut self) {
        let (found, host) = (self.found, self.model.scope.host);
        let own = found.threads.iter().filter(|(key, _)| key.0 == host);
        let awake = |bars: &Bars<Paint>| bars.time(|&paint| paint != Paint::Asleep);
        let places =
            own.map(|(key, (bars, _))| (Place::Thread(host, key.1), awake(bars))).collect();
        self.add_group("VMM threads", places, |layout, place| {
            let Place::Thread(_, task) = place else { return Default::default() };
            let named = layout.host_task(task).map(|task| {
                let job =
                    task.job_text().map_or(task.to_string(), |job| format!("{job} {}", task.tid));
                format!("{}: {job}", task.vm.unwrap_or_default())
            });
            (named.unwrap_or_default(), vec![found.threads[&(host, task)].0.filter_map(plain)])
        });
    }

    fn add_vcpus(&mut self) {
        let found = self.found;
        let awake = |vcpu| {
            let awake = found
                .vcpus
                .get(&vcpu)?
                .time(|bar| bar.state != StateKind::Asleep || bar.blame.is_some());
            Some((Place::Vcpu(vcpu), awake))
        };
        let places = self.model.chosen().into_iter().filter_map(awake).collect();
        self.add_group("vCPUs", places, |layout, place| {
            let Place::Vcpu(vcpu) = place else { return Default::default() };
            let bars = found.vcpus[&vcpu].filter_map(|bar| Some(layout.vcpu_look(vcpu, bar)));
            (layout.model.vcpu_table.label(vcpu), vec![bars])
        });
    }

    fn vcpu_look(&self, vcpu: VcpuIndex, bar: &VcpuBar) -> Look {
        let paint = match (bar.state, bar.blame.map(|blame| blame.cause)) {
            (StateKind::Paused, _) | (_, Some(Cause::Paused)) => Paint::Paused,
            (_, Some(Cause::CpuLimit)) => Paint::Throttled,
            (StateKind::Steal, _) => Paint::Steal,
            (_, Some(cause)) if !cause.is_ordinary() => Paint::HeldUp,
            (StateKind::Exit, _) if self.model.sees_exits() => Paint::InExit,
            (StateKind::Guest, _) if self.model.sees_exits() => Paint::InGuest,
            (StateKind::Guest | StateKind::Exit, _) => Paint::Running,
            (StateKind::Asleep | StateKind::Unknown, _) => Paint::Asleep,
        };
        let text = match bar.blame {
            Some(blame) => match (blame.culprit, blame.cause.words()) {
                (Culprit::HostTask(task), _) if paint == Paint::Steal => {
                    format!("waits for {}", self.describer.host_task(task, vcpu))
                }
                (culprit, words) => {
                    let named = self.describer.culprit(vcpu, blame.cause, culprit).in_short();
                    named.map_or(words.into(), |culprit| format!("{words}: {culprit}"))
                }
            },
            None => bar
                .exit
                .filter(|_| paint == Paint::InExit)
                .map_or("", |exit| self.model.reasons.name(exit))
                .into(),
        };
        (paint, text.into())
    }

    fn add_guest_tasks(&mut self) {
        let (found, stretch) = (self.found, &self.found.stretch);
        let time = |bars: &Bars<Paint>| bars.time(|_| true);
        let waits = |key| found.threads.get(&key).map(|(bars, _)| bars);
        let all = found.tasks.keys().chain(found.threads.keys()).chain(&stretch.task);
        let all: BTreeSet<_> = all.filter(|key| key.0 != self.model.scope.host).copied().collect();
        let weigh = |key: (_, _)| {
            (
                Place::Thread(key.0, key.1),
                found.tasks.get(&key).into_iter().chain(waits(key)).map(time).sum(),
            )
        };
        let places = all.into_iter().map(weigh);
        let places =
            places.filter(|(place, time)| *time > Nanos::ZERO || self.needed.contains(place));
        self.add_group("Guest tasks", places.collect(), |layout, place| {
            let Place::Thread(machine, task) = place else { return Default::default() };
            let key = (machine, task);
            let below = if stretch.is_late && stretch.task == Some(key) {
                let (mut late, length) = (found.bars(), Nanos::between(stretch.start, stretch.end));
                late.add(
                    stretch.start,
                    stretch.end,
                    (Paint::Late, format!("{length} late").into()),
                );
                Some(late)
            } else {
                waits(key).map(|bars| bars.filter_map(plain))
            };
            let above = found.tasks.get(&key).map(|bars| bars.filter_map(plain));
            let guest = layout.model.vcpu_table.name_of(machine).unwrap_or_default();
            (
                format!("{guest}: {}", layout.name(machine, task)),
                below.into_iter().chain(above).collect(),
            )
        });
    }

    /// A host task without a lane is on that of its CPU, and so is an interrupt.
    fn ends_of(&self, link: &Link) -> Option<[Place; 2]> {
        let is_host = link.machine == self.model.scope.host;
        let of_cpu = |cpu: Option<Cpu>| match is_host {
            true => cpu.map(Place::Cpu),
            false => self.model.vcpu_table.vcpu_at(link.machine, cpu?).map(Place::Vcpu),
        };
        let of_task = |task, cpu| match is_host {
            true => self.lane_of(task).or(of_cpu(cpu)),
            false => Some(Place::Thread(link.machine, task)),
        };
        let from = match link.waker {
            Waker::Task(task) => of_task(task, link.from.0),
            Waker::Interrupt { cpu, .. } => of_cpu(Some(cpu)),
        };
        Some([from?, of_task(link.task, link.to.0)?])
    }

    fn tell(&self, link: &Link) -> String {
        let side = if link.machine == self.model.scope.host { "host" } else { "guest" };
        let waker = match link.waker {
            Waker::Task(task) => self.name(link.machine, task),
            Waker::Interrupt { irq: Some(irq), .. } => {
                self.model.machines[link.machine].irqs.name(irq).into()
            }
            Waker::Interrupt { irq: None, .. } => "an interrupt".into(),
        };
        let later = link
            .to
            .0
            .map(|_| format!(", which ran {} later", Nanos::between(link.from.1, link.to.1)));
        format!(
            "In the {side}, {waker} woke {}{}",
            self.name(link.machine, link.task),
            later.unwrap_or_default()
        )
    }
}
