//! Why each VM left its guest, what that cost, and what the guest was doing.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use super::causes::CauseShare;
use super::engine::{Cause, Engine, Piece};
use crate::base::ids::{Pid, VcpuIndex, VmIndex};
use crate::base::time::Nanos;
use crate::format::catalog::Need;
use crate::model::decode::Decoded;
use crate::model::names::ExitReason;
use crate::model::notes::Unanswerable;
use crate::model::quality::DataQuality;
use crate::model::roles::GuestTask;
use crate::model::state::{Exit, Slice, VcpuState};
use crate::model::stats::{Amount, Histogram, TimeTotals, grouped};
use crate::model::subject::ExitSubject;
use crate::model::tasks::Task;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::Event;

/// How many places one reason of one VM tells apart. Further ones are counted without their subject,
/// and after as many again, without their address.
const MOST_SITES: usize = 1 << 16;

/// The answer. `docs/json.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct ExitsReport {
    pub(crate) vms: Vec<VmReport>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
}

#[derive(Debug, Serialize)]
pub(crate) struct VmReport {
    pub(crate) vm: Option<String>,
    pub(crate) exits: Vec<ReasonReport>,
    pub(crate) halts: Vec<ReasonReport>,
}

#[derive(Debug, Serialize)]
pub(crate) struct ReasonReport {
    pub(crate) reason: String,
    pub(crate) count: u64,
    pub(crate) on_cpu_ns: Nanos,
    pub(crate) median_ns: Option<Nanos>,
    pub(crate) p99_ns: Option<Nanos>,
    pub(crate) max_ns: Option<Nanos>,
    pub(crate) polling_ns: Option<Nanos>,
    pub(crate) interrupts_ns: Option<Nanos>,
    pub(crate) off_cpu_ns: Option<Nanos>,
    pub(crate) asleep_ns: Option<Nanos>,
    pub(crate) waiting_ns: Option<Nanos>,
    pub(crate) paused_ns: Option<Nanos>,
    pub(crate) causes: Vec<CauseShare>,
    pub(crate) programs: Option<Vec<WithCost<ExitingProgram>>>,
    pub(crate) tasks: Option<Vec<WithCost<GuestTask>>>,
    pub(crate) sites: Vec<WithCost<Site>>,
}

#[derive(Debug, Serialize)]
pub(crate) struct WithCost<T> {
    #[serde(flatten)]
    pub(crate) what: T,
    pub(crate) count: u64,
    pub(crate) on_cpu_ns: Nanos,
}

impl<T> WithCost<T> {
    fn new(what: T, amount: Amount) -> Self {
        Self { what, count: amount.count, on_cpu_ns: amount.time }
    }
}

/// All tasks of one name.
#[derive(Debug, Serialize)]
pub(crate) struct ExitingProgram {
    pub(crate) comm: String,
    pub(crate) threads: usize,
}

/// One instruction of one task, and what it touched.
#[derive(Debug, Serialize)]
pub(crate) struct Site {
    pub(crate) comm: Option<String>,
    pub(crate) pid: Option<Pid>,
    /// In hexadecimal, since JSON's numbers cannot be trusted with 64 bits.
    pub(crate) address: Option<String>,
    pub(crate) function: Option<String>,
    pub(crate) subject: Option<String>,
}

#[derive(Clone, Debug, Default)]
struct ReasonTotals {
    count: u64,
    on_cpu: Nanos,
    polling: Nanos,
    interrupts: Nanos,
    asleep: Nanos,
    waiting: Nanos,
    paused: Nanos,
    /// Of the exits that lie wholly in the range.
    durations: Histogram,
    longest: Nanos,
    tasks: TimeTotals<Task>,
    sites: TimeTotals<(Option<Task>, Option<u64>, Option<ExitSubject>)>,
}

/// Gathers the answer.
pub(crate) struct ExitCosts {
    totals: HashMap<(Option<VmIndex>, ExitReason), ReasonTotals>,
    causes: CausesByReason,
    engine: Engine,
}

/// What made exits take their time, on a CPU or asleep, beyond being exits.
#[derive(Default)]
struct CausesByReason(HashMap<(Option<VmIndex>, ExitReason), TimeTotals<Cause>>);

impl CausesByReason {
    #[inline]
    fn add(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
        if let Some(blame) = piece.blame().filter(|blame| blame.cause != Cause::Exits)
            && let VcpuState::Host { exit: Some(reason), .. }
            | VcpuState::Asleep { exit: Some(reason) } = piece.slice.state
        {
            self.0
                .entry((model.vcpu_table[vcpu].vm, reason))
                .or_default()
                .add(blame.cause, piece.length());
        }
    }
}

impl Observer for ExitCosts {
    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.engine.slice(vcpu, slice);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.engine
            .event(model, event, decoded, &mut |vcpu, piece| self.causes.add(model, vcpu, piece));
    }

    #[inline]
    fn exit(&mut self, vm: Option<VmIndex>, exit: &Exit) {
        let totals = self.totals.entry((vm, exit.reason)).or_default();
        totals.count += 1;
        totals.on_cpu += exit.on_cpu;
        totals.polling += exit.polling;
        totals.interrupts += exit.interrupts;
        totals.asleep += exit.asleep;
        totals.waiting += exit.waiting;
        totals.paused += exit.paused;
        totals.longest = totals.longest.max(exit.on_cpu);
        if exit.complete {
            totals.durations.add(exit.on_cpu, 1);
        }
        if let Some(task) = exit.task {
            totals.tasks.add(task, exit.on_cpu);
        }
        let mut site = (exit.task, exit.address, exit.subject);
        if !totals.sites.has_room_for(&site, MOST_SITES) {
            site.2 = None;
            if !totals.sites.has_room_for(&site, 2 * MOST_SITES) {
                site.1 = None;
            }
        }
        totals.sites.add(site, exit.on_cpu);
    }
}

/// Which optional events the host has.
#[derive(Clone, Copy)]
struct Known {
    switches: bool,
    wakeups: bool,
    polling: bool,
    interrupts: bool,
}

impl ExitCosts {
    pub(crate) fn new(scope: &AnalysisScope<'_>) -> Self {
        Self {
            totals: HashMap::default(),
            causes: CausesByReason::default(),
            engine: Engine::new(scope),
        }
    }

    pub(crate) fn report(mut self, model: &HostModel<'_>) -> Result<ExitsReport, Unanswerable> {
        self.engine.finish(model, &mut |vcpu, piece| self.causes.add(model, vcpu, piece));
        let mut quality = DataQuality::new(model, &[Need::EXITS, Need::ENTRIES])?;
        let any_halt = self.totals.keys().any(|(_, reason)| reason.is_halt);
        let effect = "time off the CPU counts as time on it";
        let switches = quality.host_should_have(model, Need::SWITCHES, effect);
        let effect = "halt polling is not shown";
        let known = Known {
            switches,
            wakeups: switches && model.host().has(Need::WAKEUPS),
            polling: any_halt
                && quality.host_should_have(model, Need::HALT_ENDS, effect)
                && switches,
            interrupts: model.host().has(Need::INTERRUPTS),
        };
        quality.host_should_have(model, Need::SUBJECTS, "no MSR, port or address is named");
        quality.should_have_guests(model, "tasks and functions are not named");
        quality.guests_should_have(model, Need::SWITCHES, "its tasks may be confused");

        // Each chosen VM is listed, even if it had no exits.
        let mut vms: Vec<_> =
            model.chosen().into_iter().map(|vcpu| model.vcpu_table[vcpu].vm).collect();
        vms.dedup();
        let vms = vms.into_iter().map(|vm| {
            let rows = |halts: bool| {
                let own =
                    self.totals.iter().filter(|(key, _)| key.0 == vm && key.1.is_halt == halts);
                let row = |(key, totals): (&(_, ExitReason), _)| ReasonReport {
                    causes: self.causes.0.get(key).map(CauseShare::all).unwrap_or_default(),
                    ..describe(model, vm, key.1, totals, known)
                };
                let mut rows: Vec<_> = own.map(row).collect();
                rows.sort_by_cached_key(|row| (Reverse(row.on_cpu_ns), row.reason.clone()));
                rows
            };
            let name = vm.map(|vm| model.vcpu_table.vms[vm].name.clone());
            VmReport { vm: name, exits: rows(false), halts: rows(true) }
        });
        Ok(ExitsReport { vms: vms.collect(), quality })
    }
}

fn describe(
    model: &HostModel<'_>,
    vm: Option<VmIndex>,
    reason: ExitReason,
    totals: &ReasonTotals,
    known: Known,
) -> ReasonReport {
    let machine = vm.and_then(|vm| model.vcpu_table.vms[vm].machine);
    let name = |task: Task| machine.map(|machine| model.machines[machine].tasks.name(task));
    let function = |address: u64| model.scope.recording.machines()[machine?].function_at(address);
    let tasks = totals.tasks.largest_first().into_iter().map(|(task, amount)| {
        WithCost::new(GuestTask { comm: name(task).unwrap_or_default(), pid: task.pid }, amount)
    });
    let tasks: Vec<_> = tasks.collect();
    let programs = grouped(&tasks, |task| &task.what.comm, |task| task.on_cpu_ns).into_iter();
    let programs = programs.map(|(time, all)| {
        let program = ExitingProgram { comm: all[0].what.comm.clone(), threads: all.len() };
        WithCost::new(program, Amount { time, count: all.iter().map(|task| task.count).sum() })
    });
    let sites = totals.sites.largest_first().into_iter().map(|((task, at, subject), amount)| {
        let site = Site {
            comm: task.and_then(name),
            pid: task.map(|task| task.pid),
            address: at.map(|at| format!("{at:#x}")),
            function: at.and_then(function),
            subject: subject.map(|subject| subject.to_string()),
        };
        WithCost::new(site, amount)
    });
    ReasonReport {
        reason: model.reasons.name(reason).into(),
        count: totals.count,
        on_cpu_ns: totals.on_cpu,
        median_ns: totals.durations.percentile(50),
        p99_ns: totals.durations.percentile(99),
        max_ns: Some(totals.longest),
        polling_ns: (known.polling && reason.is_halt).then_some(totals.polling),
        interrupts_ns: known.interrupts.then_some(totals.interrupts),
        off_cpu_ns: known.switches.then_some(totals.asleep + totals.waiting),
        asleep_ns: known.wakeups.then_some(totals.asleep),
        waiting_ns: known.wakeups.then_some(totals.waiting),
        paused_ns: known.switches.then_some(totals.paused),
        causes: Vec::new(),
        programs: machine.map(|_| programs.collect()),
        tasks: machine.map(|_| tasks),
        sites: sites.collect(),
    }
}
