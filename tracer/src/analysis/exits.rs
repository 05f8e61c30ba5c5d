//! Why each VM left its guest, what that cost, and what the guest was doing.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use crate::base::ids::{Pid, VmIndex};
use crate::base::time::Nanos;
use crate::format::catalog::Need;
use crate::model::basis::Basis;
use crate::model::names::Reason;
use crate::model::notes::Unanswerable;
use crate::model::roles::GuestTask;
use crate::model::state::Exit;
use crate::model::stats::{Amount, Histogram, Tally, grouped};
use crate::model::subject::Subject;
use crate::model::tasks::Task;
use crate::model::{Model, Observer};

/// How many places one reason of one VM tells apart. Further ones are counted without their subject,
/// and after as many again, without their address.
const MOST_SITES: usize = 1 << 16;

/// The answer. `docs/latency.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(crate) vms: Vec<VmReport>,
    #[serde(flatten)]
    pub(crate) basis: Basis,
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
    pub(crate) programs: Option<Vec<Counted<Program>>>,
    pub(crate) tasks: Option<Vec<Counted<GuestTask>>>,
    pub(crate) sites: Vec<Counted<Site>>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Counted<T> {
    #[serde(flatten)]
    pub(crate) what: T,
    pub(crate) count: u64,
    pub(crate) on_cpu_ns: Nanos,
}

impl<T> Counted<T> {
    fn new(what: T, amount: Amount) -> Self {
        Self { what, count: amount.count, on_cpu_ns: amount.time }
    }
}

/// All tasks of one name.
#[derive(Debug, Serialize)]
pub(crate) struct Program {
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
struct Account {
    count: u64,
    on_cpu: Nanos,
    polling: Nanos,
    interrupts: Nanos,
    asleep: Nanos,
    waiting: Nanos,
    paused: Nanos,
    /// Of the whole ones.
    durations: Histogram,
    longest: Nanos,
    tasks: Tally<Task>,
    sites: Tally<(Option<Task>, Option<u64>, Option<Subject>)>,
}

/// Gathers the answer.
#[derive(Default)]
pub(crate) struct Exits {
    accounts: HashMap<(Option<VmIndex>, Reason), Account>,
}

impl Observer for Exits {
    #[inline]
    fn exit(&mut self, vm: Option<VmIndex>, exit: &Exit) {
        let account = self.accounts.entry((vm, exit.reason)).or_default();
        account.count += 1;
        account.on_cpu += exit.on_cpu;
        account.polling += exit.polling;
        account.interrupts += exit.interrupts;
        account.asleep += exit.asleep;
        account.waiting += exit.waiting;
        account.paused += exit.paused;
        account.longest = account.longest.max(exit.on_cpu);
        if exit.complete {
            account.durations.add(exit.on_cpu, 1);
        }
        exit.task.into_iter().for_each(|task| account.tasks.add(task, exit.on_cpu));
        let mut site = (exit.task, exit.address, exit.subject);
        if !account.sites.has_room_for(&site, MOST_SITES) {
            site.2 = None;
            site.1 = site.1.filter(|_| account.sites.has_room_for(&site, 2 * MOST_SITES));
        }
        account.sites.add(site, exit.on_cpu);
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

impl Exits {
    pub(crate) fn report(self, model: &Model<'_>) -> Result<Report, Unanswerable> {
        let mut basis = Basis::new(model, &[Need::EXITS, Need::ENTRIES])?;
        let any_halt = self.accounts.keys().any(|(_, reason)| reason.is_halt);
        let effect = "time off the CPU counts as time on it";
        let switches = basis.host_should_have(model, Need::SWITCHES, effect);
        let effect = "halt polling is not shown";
        let known = Known {
            switches,
            wakeups: switches && model.host().has(Need::WAKEUPS),
            polling: any_halt && basis.host_should_have(model, Need::HALT_ENDS, effect) && switches,
            interrupts: model.host().has(Need::INTERRUPTS),
        };
        basis.host_should_have(model, Need::SUBJECTS, "no MSR, port or address is named");
        basis.should_have_guests(model, "tasks and functions are not named");
        basis.guests_should_have(model, Need::SWITCHES, "its tasks may be confused");

        // Each chosen VM is listed, even if it had no exits.
        let mut vms: Vec<_> =
            model.chosen().into_iter().map(|vcpu| model.roster[vcpu].vm).collect();
        vms.dedup();
        let vms = vms.into_iter().map(|vm| {
            let rows = |halts: bool| {
                let own =
                    self.accounts.iter().filter(|(key, _)| key.0 == vm && key.1.is_halt == halts);
                let mut rows: Vec<_> =
                    own.map(|(key, account)| describe(model, vm, key.1, account, known)).collect();
                rows.sort_by_cached_key(|row| (Reverse(row.on_cpu_ns), row.reason.clone()));
                rows
            };
            let name = vm.map(|vm| model.roster.vms[vm].name.clone());
            VmReport { vm: name, exits: rows(false), halts: rows(true) }
        });
        Ok(Report { vms: vms.collect(), basis })
    }
}

fn describe(
    model: &Model<'_>,
    vm: Option<VmIndex>,
    reason: Reason,
    account: &Account,
    known: Known,
) -> ReasonReport {
    let machine = vm.and_then(|vm| model.roster.vms[vm].machine);
    let name = |task: Task| machine.map(|machine| model.machines[machine].tasks.name(task));
    let function = |address: u64| {
        let symbol = model.scope.recording.machines()[machine?].symbol(address)?;
        // Where `kptr_restrict` hid the addresses, every symbol is at 0.
        (symbol.offset != address).then(|| String::from_utf8_lossy(symbol.name).into_owned())
    };
    let tasks = account.tasks.largest_first().into_iter().map(|(task, amount)| {
        Counted::new(GuestTask { comm: name(task).unwrap_or_default(), pid: task.pid }, amount)
    });
    let tasks: Vec<_> = tasks.collect();
    let programs = grouped(&tasks, |task| &task.what.comm, |task| task.on_cpu_ns).into_iter();
    let programs = programs.map(|(time, all)| {
        let program = Program { comm: all[0].what.comm.clone(), threads: all.len() };
        Counted::new(program, Amount { time, count: all.iter().map(|task| task.count).sum() })
    });
    let sites = account.sites.largest_first().into_iter().map(|((task, at, subject), amount)| {
        let site = Site {
            comm: task.and_then(name),
            pid: task.map(|task| task.pid),
            address: at.map(|at| format!("{at:#x}")),
            function: at.and_then(function),
            subject: subject.map(|subject| subject.to_string()),
        };
        Counted::new(site, amount)
    });
    ReasonReport {
        reason: model.reasons.name(reason).into(),
        count: account.count,
        on_cpu_ns: account.on_cpu,
        median_ns: account.durations.percentile(50),
        p99_ns: account.durations.percentile(99),
        max_ns: Some(account.longest),
        polling_ns: (known.polling && reason.is_halt).then_some(account.polling),
        interrupts_ns: known.interrupts.then_some(account.interrupts),
        off_cpu_ns: known.switches.then_some(account.asleep + account.waiting),
        asleep_ns: known.wakeups.then_some(account.asleep),
        waiting_ns: known.wakeups.then_some(account.waiting),
        paused_ns: known.switches.then_some(account.paused),
        programs: machine.map(|_| programs.collect()),
        tasks: machine.map(|_| tasks),
        sites: sites.collect(),
    }
}
