//! Where each vCPU's time went, and who took the part that it spent waiting.

use foldhash::HashMap;
use serde::Serialize;

use crate::base::ids::{Cpu, Pid, VcpuId, VcpuIndex};
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Need;
use crate::model::basis::Basis;
use crate::model::cgroups::CgroupIndex;
use crate::model::notes::{AnswerNote, Unanswerable};
use crate::model::roles::{CpuLimit, GuestTask, HostTask, Role, Roles};
use crate::model::state::{Holder, Limit, Slice, State};
use crate::model::stats::{Amount, Tally, grouped};
use crate::model::tasks::Task;
use crate::model::{Model, Observer};

/// The answer. `docs/latency.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(crate) vcpus: Vec<VcpuReport>,
    #[serde(flatten)]
    pub(crate) basis: Basis,
}

#[derive(Debug, Serialize)]
pub(crate) struct VcpuReport {
    #[serde(skip)]
    pub(crate) label: String,
    pub(crate) vm: Option<String>,
    pub(crate) id: Option<VcpuId>,
    pub(crate) cpu: Option<Cpu>,
    pub(crate) tid: Pid,
    pub(crate) total_ns: Nanos,
    /// Without KVM's events, only the sum of this and the next is known.
    pub(crate) guest_ns: Option<Nanos>,
    pub(crate) exits_ns: Option<Nanos>,
    pub(crate) running_ns: Nanos,
    pub(crate) asleep_ns: Nanos,
    pub(crate) paused_ns: Nanos,
    pub(crate) steal_ns: Nanos,
    pub(crate) unknown_ns: Nanos,
    pub(crate) preempted_ns: Nanos,
    pub(crate) woken_ns: Option<Nanos>,
    pub(crate) throttled_ns: Nanos,
    pub(crate) unattributed_ns: Nanos,
    pub(crate) waits: u64,
    pub(crate) worst_ns: Option<Nanos>,
    pub(crate) worst_at_ns: Option<Ticks>,
    pub(crate) limits: Vec<Throttling>,
    pub(crate) by_program: Vec<Program>,
    pub(crate) by_cgroup: Option<Vec<CgroupShare>>,
    pub(crate) by: Vec<Taker>,
    pub(crate) suffered: Option<Vec<Share>>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Throttling {
    #[serde(flatten)]
    pub(crate) limit: CpuLimit,
    pub(crate) ns: Nanos,
}

/// All takers that run one program, and are the same thing to the vCPU.
#[derive(Debug, Serialize)]
pub(crate) struct Program {
    pub(crate) program: String,
    pub(crate) role: Option<Role>,
    pub(crate) vm: Option<String>,
    pub(crate) container: Option<String>,
    pub(crate) threads: usize,
    pub(crate) ns: Nanos,
    /// If they are vCPUs of a recorded guest, what ran there.
    pub(crate) inside: Vec<GuestProgram>,
    #[serde(skip)]
    pub(crate) role_text: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct GuestProgram {
    pub(crate) comm: String,
    pub(crate) ns: Nanos,
}

#[derive(Debug, Serialize)]
pub(crate) struct CgroupShare {
    pub(crate) cgroup: Option<String>,
    pub(crate) ns: Nanos,
}

#[derive(Debug, Serialize)]
pub(crate) struct Taker {
    #[serde(flatten)]
    pub(crate) task: HostTask,
    pub(crate) ns: Nanos,
    /// If it is a vCPU of a recorded guest, what ran there.
    pub(crate) inside: Vec<Share>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Share {
    #[serde(flatten)]
    pub(crate) task: GuestTask,
    pub(crate) ns: Nanos,
}

#[derive(Clone, Debug, Default)]
struct Account {
    guest: Nanos,
    host: Nanos,
    asleep: Nanos,
    paused: Nanos,
    preempted: Nanos,
    woken: Nanos,
    forced_idle: Nanos,
    waits: u64,
    worst: Option<(Nanos, Ticks)>,
    limits: Tally<Limit>,
    takers: Tally<Task>,
    cgroups: Tally<Option<CgroupIndex>>,
    inside_takers: Tally<(Task, Task)>,
    sufferers: Tally<Task>,
    /// Steal while the guest was idle. It delays the task that runs next, if one does before the
    /// vCPU halts again.
    unclaimed: Nanos,
    has_run_since: bool,
}

impl Account {
    fn charge(&mut self, slice: &Slice, woken: bool, behind: Holder) {
        let length = slice.length();
        *(if woken { &mut self.woken } else { &mut self.preempted }) += length;
        match behind {
            Holder::Task { task, cgroup, inside } => {
                self.takers.add(task, length);
                self.cgroups.add(cgroup, length);
                inside
                    .into_iter()
                    .for_each(|inside| self.inside_takers.add((task, inside), length));
            }
            Holder::Idle => self.takers.add(Task::IDLE, length),
            Holder::ForcedIdle => self.forced_idle += length,
            Holder::Throttled(limit) => self.limits.add(limit, length),
            Holder::Unknown => {}
        }
        match slice.guest.task {
            Some(Task::IDLE) => {
                (self.unclaimed, self.has_run_since) = (self.unclaimed + length, false);
            }
            Some(task) => self.sufferers.add(task, length),
            None => {}
        }
    }

    fn claim(&mut self, task: Task) {
        if self.unclaimed > Nanos::ZERO {
            self.sufferers.add(task, std::mem::take(&mut self.unclaimed));
        }
    }
}

/// Gathers the answer.
#[derive(Default)]
pub(crate) struct Steal {
    accounts: Vec<Account>,
}

impl Observer for Steal {
    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        let account = slot(&mut self.accounts, vcpu.get());
        match slice.state {
            State::Unknown => account.unclaimed = Nanos::ZERO,
            State::Paused { .. } => account.paused += slice.length(),
            State::Guest => {
                account.guest += slice.length();
                account.has_run_since = true;
                if let Some(task) = slice.guest.task.filter(|&task| task != Task::IDLE) {
                    account.claim(task);
                }
            }
            State::Host { exit, .. } => {
                account.host += slice.length();
                if account.has_run_since && exit.is_some_and(|reason| reason.is_halt) {
                    account.unclaimed = Nanos::ZERO;
                }
            }
            State::Asleep { .. } => account.asleep += slice.length(),
            State::Waiting { woken, behind } => account.charge(slice, woken, behind),
        }
    }

    fn wait(&mut self, vcpu: VcpuIndex, from: Ticks, to: Ticks) {
        let account = slot(&mut self.accounts, vcpu.get());
        account.waits += 1;
        account.worst = account.worst.max(Some((Nanos::between(from, to), from)));
    }
}

impl Steal {
    pub(crate) fn report(mut self, model: &Model<'_>) -> Result<Report, Unanswerable> {
        let mut needed = vec![Need::SWITCHES];
        if model.roster.len() == 0 {
            needed.push(Need::ENTRIES);
        }
        let mut basis = Basis::new(model, &needed)?;
        let effect = "time in the guest cannot be told from time in exits";
        let has_kvm = basis.host_should_have(model, Need::ENTRIES, effect)
            && basis.host_should_have(model, Need::EXITS, effect);
        let effect = "waits after a wake-up count as sleep, and the steal is too low";
        let has_wakeups = basis.host_should_have(model, Need::WAKEUPS, effect);
        basis.should_have_throttling(model);
        basis.should_have_migrations(model);
        basis.should_have_guests(model, "the tasks inside are not named");
        basis.guests_should_have(model, Need::SWITCHES, "its tasks may be confused");

        let roles = Roles::new(model);
        let total = Nanos::between(model.start, model.end());
        let describe = |vcpu: VcpuIndex| {
            let account = slot(&mut self.accounts, vcpu.get());
            let by = takers(account, vcpu, &roles);
            let sufferers = account.sufferers.largest_first().into_iter();
            let suffered = sufferers.filter_map(|(task, amount)| {
                Some(Share { task: roles.guest_task(task, vcpu)?, ns: amount.time })
            });
            let limits = account.limits.largest_first().into_iter();
            let limits: Vec<_> = limits
                .map(|(limit, amount)| Throttling { limit: roles.limit(limit), ns: amount.time })
                .collect();
            let throttled = limits.iter().map(|limit| limit.ns).sum();
            let (running, steal) =
                (account.guest + account.host, account.preempted + account.woken);
            let own = model.roster[vcpu];
            VcpuReport {
                label: model.roster.label(vcpu),
                vm: model.roster.vm_of(vcpu).map(|vm| vm.name.clone()),
                id: own.id,
                cpu: own.cpu,
                tid: own.thread,
                total_ns: total,
                guest_ns: has_kvm.then_some(account.guest),
                exits_ns: has_kvm.then_some(account.host),
                running_ns: running,
                asleep_ns: account.asleep,
                paused_ns: account.paused,
                steal_ns: steal,
                unknown_ns: total - running - account.asleep - account.paused - steal,
                preempted_ns: account.preempted,
                woken_ns: has_wakeups.then_some(account.woken),
                throttled_ns: throttled,
                unattributed_ns: steal - throttled - by.iter().map(|by| by.ns).sum(),
                waits: account.waits,
                worst_ns: account.worst.map(|worst| worst.0),
                worst_at_ns: account.worst.map(|worst| worst.1),
                limits,
                by_program: programs(&by),
                by_cgroup: model.cgroups.are_known().then(|| cgroups(account, model)),
                by,
                suffered: model.guest_of(vcpu).map(|_| suffered.collect()),
            }
        };
        let vcpus: Vec<_> = model.chosen().into_iter().map(describe).collect();
        if vcpus.iter().any(|vcpu| vcpu.unknown_ns == total) {
            basis.notes.push(AnswerNote::SilentVcpu);
        }
        Ok(Report { vcpus, basis })
    }
}

fn takers(account: &Account, victim: VcpuIndex, roles: &Roles<'_>) -> Vec<Taker> {
    let mut inside = HashMap::<Task, Vec<Share>>::default();
    for ((thread, task), amount) in account.inside_takers.largest_first() {
        let share = roles.task_inside(thread, task).map(|task| Share { task, ns: amount.time });
        inside.entry(thread).or_default().extend(share);
    }
    let describe = |(task, amount): (Task, Amount)| Taker {
        task: roles.host_task(task, victim),
        ns: amount.time,
        inside: inside.remove(&task).unwrap_or_default(),
    };
    let mut takers: Vec<_> = account.takers.largest_first().into_iter().map(describe).collect();
    if account.forced_idle > Nanos::ZERO {
        let (task, ns) = (roles.forced_idle(victim), account.forced_idle);
        let rank = takers.partition_point(|other| other.ns >= ns);
        takers.insert(rank, Taker { task, ns, inside: Vec::new() });
    }
    takers
}

fn programs(takers: &[Taker]) -> Vec<Program> {
    let describe = |(ns, threads): (Nanos, Vec<&Taker>)| {
        let inside = threads.iter().flat_map(|thread| &thread.inside);
        let inside = grouped(inside, |share| &share.task.comm, |share| share.ns).into_iter();
        let task = &threads[0].task;
        Program {
            program: task.program.clone(),
            role: task.role,
            vm: task.vm.clone(),
            container: task.container.clone(),
            threads: threads.len(),
            ns,
            inside: inside
                .map(|(ns, all)| GuestProgram { comm: all[0].task.comm.clone(), ns })
                .collect(),
            role_text: task.role_text(),
        }
    };
    grouped(takers, |taker| taker.task.kin(), |taker| taker.ns).into_iter().map(describe).collect()
}

/// A cgroup that is removed and made again counts as one.
fn cgroups(account: &Account, model: &Model<'_>) -> Vec<CgroupShare> {
    let all = account.cgroups.largest_first().into_iter();
    let all = all.map(|(cgroup, sum)| (cgroup.map(|known| &model.cgroups[known].path), sum.time));
    let paths = grouped(all, |share| share.0, |share| share.1).into_iter();
    paths.map(|(ns, same)| CgroupShare { cgroup: same[0].0.cloned(), ns }).collect()
}
