//! The answer about wake-ups. `docs/latency.md` describes the fields.

use std::cmp::Reverse;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::causes::Cause;
use super::{Finished, Latency, Task};
use crate::analysis::kvm::basis::{self, Basis};
use crate::analysis::kvm::roles::{GuestTask, HostTask, Roles};
use crate::analysis::kvm::{Model, Nanos};
use crate::format::ids::{Cpu, Pid, Ticks};
use crate::timeline::Seconds;

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(crate) tasks: Vec<TaskReport>,
    pub(crate) worst: Vec<Wakeup>,
    #[serde(flatten)]
    pub(crate) basis: Basis,
}

#[derive(Debug, Serialize)]
pub(crate) struct TaskReport {
    pub(crate) vm: String,
    #[serde(flatten)]
    pub(crate) task: GuestTask,
    pub(crate) count: u64,
    pub(crate) median_ns: Nanos,
    pub(crate) p99_ns: Nanos,
    pub(crate) max_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub(crate) struct Wakeup {
    pub(crate) vm: String,
    #[serde(flatten)]
    pub(crate) task: GuestTask,
    pub(crate) cpu: Cpu,
    pub(crate) timer: bool,
    pub(crate) start_ns: Ticks,
    pub(crate) end_ns: Ticks,
    pub(crate) latency_ns: Nanos,
    pub(crate) parts: Vec<Part>,
    pub(crate) command: String,
    /// The position of its machine.
    #[serde(skip)]
    pub(crate) machine: usize,
}

impl Wakeup {
    pub(crate) fn headline(&self) -> String {
        let Self { vm, task, cpu, latency_ns: latency, .. } = self;
        let start = if self.timer { "its timer was due" } else { "it was woken" };
        format!("{task} ran on CPU {cpu} of {vm}, {latency} after {start}")
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Part {
    #[serde(flatten)]
    pub(crate) blame: Blame,
    pub(crate) ns: Nanos,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub(crate) enum Blame {
    GuestTask(GuestTask),
    GuestInterrupt {
        name: String,
    },
    GuestIdle,
    Exit {
        reason: Option<String>,
    },
    HostInterrupt {
        name: String,
    },
    HostTask {
        #[serde(flatten)]
        task: HostTask,
        inside: Option<GuestTask>,
    },
    Throttled,
    SlowToWake,
    Unknown,
}

impl Part {
    /// Whose doing it is.
    pub(crate) fn side(&self) -> &'static str {
        match self.blame {
            Blame::GuestTask(_) | Blame::GuestInterrupt { .. } | Blame::GuestIdle => "guest",
            Blame::Unknown => "-",
            _ => "host",
        }
    }

    pub(crate) fn text(&self) -> String {
        match &self.blame {
            Blame::GuestTask(task) => format!("behind {task}"),
            Blame::GuestInterrupt { name } | Blame::HostInterrupt { name } => {
                format!("interrupt: {name}")
            }
            Blame::GuestIdle => "leaving its idle task".into(),
            Blame::Exit { reason } => format!("exit: {}", reason.as_deref().unwrap_or("unknown")),
            Blame::HostTask { task, inside } => {
                let inside = inside.as_ref().map(|task| format!("running {task}"));
                let about: Vec<_> = task.role_text().into_iter().chain(inside).collect();
                let about = if about.is_empty() {
                    String::new()
                } else {
                    format!(" ({})", about.join(", "))
                };
                format!("vCPU preempted by {}-{}{about}", task.comm, task.tid)
            }
            Blame::Throttled => "vCPU throttled by its cgroup's CPU limit".into(),
            Blame::SlowToWake => "vCPU asleep and slow to wake".into(),
            Blame::Unknown => "unknown".into(),
        }
    }
}

impl Latency {
    pub(crate) fn report(self, model: &Model<'_>) -> Result<Report> {
        let mut basis = Basis::new(model, &[])?;
        require_guests(model)?;
        basis.guests_should_have(model, basis::SWITCHES, "it has no wake-ups to show");
        basis.guests_should_have(model, basis::WAKEUPS, "it has no wake-ups to show");
        let or_else = "a timer's wake-up starts when it fired, not when it was due";
        basis.guests_should_have(model, basis::TIMER_STARTS, or_else);
        basis.guests_should_have(model, basis::TIMERS, or_else);
        basis.guests_should_have(model, basis::INTERRUPTS, "its interrupts count as their tasks");
        let or_else = "time in the guest cannot be explained";
        let has_kvm = basis.host_should_have(model, basis::ENTRIES, or_else)
            && basis.host_should_have(model, basis::EXITS, or_else);
        basis.host_should_have(model, basis::SWITCHES, "a preempted vCPU seems to be in an exit");
        basis.host_should_have(
            model,
            basis::WAKEUPS,
            "a vCPU that waits after a halt seems asleep",
        );
        basis.host_should_have(model, basis::INTERRUPTS, "its interrupts count as exits");
        basis.should_have_migrations(model);

        let mut tasks = Vec::new();
        for (machine, guest) in self.guests.iter().enumerate() {
            tasks.extend(guest.latencies.iter().map(|(&pid, latencies)| TaskReport {
                vm: vm_name(model, machine),
                task: guest_task(model, machine, pid),
                count: latencies.count(),
                median_ns: latencies.percentile(50).unwrap_or_default(),
                p99_ns: latencies.percentile(99).unwrap_or_default(),
                max_ns: latencies.max().unwrap_or_default(),
            }));
        }
        tasks.sort_by_cached_key(|row| (Reverse(row.max_ns), row.vm.clone(), row.task.pid));
        let longest = tasks.first().map_or(Nanos::ZERO, |row| row.max_ns);
        let unfinished = self.longest_unfinished(model);
        if let Some((waited, machine, pid)) = unfinished.filter(|found| found.0 > longest) {
            let (task, vm) = (guest_task(model, machine, pid), vm_name(model, machine));
            basis
                .note(format!("At the end, {task} in {vm} had waited {waited} and still not run."));
        } else if tasks.is_empty() && !self.tasks.is_empty() {
            let name = |task: &Task| match task {
                Task::Pid(pid) => format!("with pid {pid}"),
                Task::Name(name) => format!("named {name}"),
            };
            let names: Vec<_> = self.tasks.iter().map(name).collect();
            bail!(
                "no guest task {} was woken: without --task, all that were are listed",
                names.join(" or ")
            );
        }
        let roles = Roles::new(model);
        let worst = self.worst.iter().map(|one| describe(model, &roles, one, has_kvm)).collect();
        Ok(Report { tasks, worst, basis })
    }

    /// A wake-up that has not ended has no latency, and yet may be the worst of all.
    fn longest_unfinished(&self, model: &Model<'_>) -> Option<(Nanos, usize, Pid)> {
        let all = self.guests.iter().enumerate().flat_map(|(machine, guest)| {
            let state = &model.machines[machine];
            let end = state.coverage.last.min(model.now);
            let wanted = guest.pending.iter().filter(move |&(&pid, pending)| {
                pending.start >= model.start
                    && Task::any(&self.tasks, pid, state.names.task(pid).as_bytes())
            });
            wanted.map(move |(&pid, pending)| (Nanos::between(pending.start, end), machine, pid))
        });
        all.max()
    }
}

/// Fails unless a chosen guest has the events that a wake-up consists of.
fn require_guests(model: &Model<'_>) -> Result<()> {
    let scope = model.scope;
    let mut guests: Vec<_> = scope.recording.guests_of(scope.host).collect();
    guests.retain(|(index, _)| scope.includes_machine(*index));
    let path = scope.recording.machines()[scope.host].path().display();
    ensure!(
        !guests.is_empty(),
        "wake-ups are in a guest's file, and there is none beside {path}: record with `tracer \
         record -A GUEST`"
    );
    let serves = |index: usize| {
        [basis::SWITCHES, basis::WAKEUPS].iter().all(|event| event.is_in(&model.machines[index]))
    };
    ensure!(
        guests.iter().any(|(index, _)| serves(*index)),
        "{} lacks sched:sched_switch or sched:sched_waking events in this time: `tracer record -A \
         GUEST` records all that is needed when it is given no -e",
        guests[0].1.path().display()
    );
    Ok(())
}

fn vm_name(model: &Model<'_>, machine: usize) -> String {
    model.scope.recording.machines()[machine].name().into()
}

fn guest_task(model: &Model<'_>, machine: usize, pid: Pid) -> GuestTask {
    GuestTask { comm: model.machines[machine].names.task(pid), pid }
}

fn describe(model: &Model<'_>, roles: &Roles<'_>, wakeup: &Finished, has_kvm: bool) -> Wakeup {
    let &Finished { machine, pid, cpu, vcpu, start, latency, by_timer, .. } = wakeup;
    let blame = |cause: Cause| {
        Some(match cause {
            Cause::GuestTask(pid) => Blame::GuestTask(guest_task(model, machine, pid)),
            Cause::GuestIrq(irq) => {
                Blame::GuestInterrupt { name: model.machines[machine].names.irq(irq).into() }
            }
            Cause::GuestIdle => Blame::GuestIdle,
            Cause::Exit(_) if !has_kvm => return None,
            Cause::Exit(reason) => {
                Blame::Exit { reason: reason.map(|reason| model.reasons.name(reason).into()) }
            }
            Cause::HostIrq(irq) => {
                Blame::HostInterrupt { name: model.host().names.irq(irq).into() }
            }
            Cause::HostTask { pid, inside } => Blame::HostTask {
                task: roles.host_task(pid, vcpu?),
                inside: inside.and_then(|task| roles.task_inside(pid, task)),
            },
            Cause::Throttled => Blame::Throttled,
            Cause::SlowToWake => Blame::SlowToWake,
            Cause::Unknown => return None,
        })
    };
    let causes = wakeup.parts.0.iter().flatten();
    let mut parts: Vec<_> =
        causes.filter_map(|(&cause, &ns)| Some(Part { blame: blame(cause)?, ns })).collect();
    let unknown = latency - parts.iter().map(|part| part.ns).sum();
    parts.extend((unknown > Nanos::ZERO).then_some(Part { blame: Blame::Unknown, ns: unknown }));
    parts.sort_by_cached_key(|part| (Reverse(part.ns), part.text()));
    let end = Ticks(start.0 + latency.0);
    Wakeup {
        vm: vm_name(model, machine),
        task: guest_task(model, machine, pid),
        cpu,
        timer: by_timer,
        start_ns: start,
        end_ns: end,
        latency_ns: latency,
        parts,
        command: command(model, machine, start, end),
        machine,
    }
}

/// The command that prints a stretch of the host and one guest.
fn command(model: &Model<'_>, guest: usize, from: Ticks, to: Ticks) -> String {
    let scope = model.scope;
    let file = |machine: usize| {
        let path = scope.recording.machines()[machine].path().to_string_lossy();
        shlex::try_quote(&path).map_or_else(|_| path.to_string(), |word| word.into_owned())
    };
    let rate = scope.timebase.hertz().map(|hertz| format!(" --ts2secs {hertz}"));
    let micros = |time: u64| Seconds::from_nanos(Ticks(time)).to_micros();
    format!(
        "tracer report{} --from {} --to {} -i {} -i {}",
        rate.unwrap_or_default(),
        micros(from.0),
        micros(to.0.saturating_add(1000)),
        file(scope.host),
        file(guest)
    )
}
