//! Where each vCPU's time went, and who took the part that it spent waiting.

use anyhow::Result;
use serde::Serialize;

use super::kvm::basis::{self, Basis};
use super::kvm::roles::{GuestTask, HostTask, Roles};
use super::kvm::roster::VcpuIndex;
use super::kvm::state::{Holder, Slice, State};
use super::kvm::stats::Tally;
use super::kvm::{Model, Nanos, Observer};
use super::slot;
use crate::format::ids::{Cpu, Pid, Ticks, VcpuId};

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
    pub(crate) steal_ns: Nanos,
    pub(crate) unknown_ns: Nanos,
    pub(crate) preempted_ns: Nanos,
    pub(crate) woken_ns: Option<Nanos>,
    pub(crate) throttled_ns: Nanos,
    pub(crate) unattributed_ns: Nanos,
    pub(crate) waits: u64,
    pub(crate) worst_ns: Option<Nanos>,
    pub(crate) worst_at_ns: Option<Ticks>,
    pub(crate) by: Vec<Taker>,
    pub(crate) suffered: Option<Vec<Share>>,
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
    preempted: Nanos,
    woken: Nanos,
    throttled: Nanos,
    waits: u64,
    worst: Option<(Nanos, Ticks)>,
    takers: Tally<Pid>,
    inside_takers: Tally<(Pid, Pid)>,
    sufferers: Tally<Pid>,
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
            Holder::Task { pid, inside } => {
                self.takers.add(pid, length);
                inside.into_iter().for_each(|task| self.inside_takers.add((pid, task), length));
            }
            Holder::Idle => self.takers.add(Pid(0), length),
            Holder::Throttled => self.throttled += length,
            Holder::Unknown => {}
        }
        match slice.guest.task {
            Some(Pid(0)) => (self.unclaimed, self.has_run_since) = (self.unclaimed + length, false),
            Some(task) => self.sufferers.add(task, length),
            None => {}
        }
    }

    fn claim(&mut self, task: Pid) {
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
            State::Unknown => {}
            State::Guest => {
                account.guest += slice.length();
                account.has_run_since = true;
                if let Some(task @ Pid(1..)) = slice.guest.task {
                    account.claim(task);
                }
            }
            State::Host { exit, .. } => {
                account.host += slice.length();
                if account.has_run_since && exit.is_some_and(|reason| reason.is_halt) {
                    account.claim(Pid(0));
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
    pub(crate) fn report(mut self, model: &Model<'_>) -> Result<Report> {
        let mut needed = vec![basis::SWITCHES];
        needed.extend((model.roster.len() == 0).then_some(basis::ENTRIES));
        let mut basis = Basis::new(model, &needed)?;
        let or_else = "time in the guest cannot be told from time in exits";
        let has_kvm = basis.host_should_have(model, basis::ENTRIES, or_else)
            && basis.host_should_have(model, basis::EXITS, or_else);
        let or_else = "waits after a wake-up count as sleep, and the steal is too low";
        let has_wakeups = basis.host_should_have(model, basis::WAKEUPS, or_else);
        let or_else = "throttling by a cgroup shows only where it left the CPU idle";
        basis.host_should_have(model, basis::TIMERS, or_else);
        basis.should_have_migrations(model);
        basis.should_have_guests(model, "the tasks inside are not named");
        basis.guests_should_have(model, basis::SWITCHES, "its tasks may be confused");

        let roles = Roles::new(model);
        let total = Nanos::between(model.start, model.now);
        let describe = |vcpu: VcpuIndex| {
            let account = slot(&mut self.accounts, vcpu.get());
            account.claim(Pid(0));
            let by = takers(account, vcpu, &roles);
            let sufferers = account.sufferers.largest_first().into_iter();
            let suffered = sufferers
                .map(|(pid, amount)| Share { task: roles.guest_task(pid, vcpu), ns: amount.time });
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
                steal_ns: steal,
                unknown_ns: total - running - account.asleep - steal,
                preempted_ns: account.preempted,
                woken_ns: has_wakeups.then_some(account.woken),
                throttled_ns: account.throttled,
                unattributed_ns: steal - account.throttled - by.iter().map(|by| by.ns).sum(),
                waits: account.waits,
                worst_ns: account.worst.map(|worst| worst.0),
                worst_at_ns: account.worst.map(|worst| worst.1),
                by,
                suffered: model.guest_of(vcpu).map(|_| suffered.collect()),
            }
        };
        let vcpus: Vec<_> = model.chosen().into_iter().map(describe).collect();
        if vcpus.iter().any(|vcpu| vcpu.unknown_ns == total) {
            basis.note("A vCPU that is unknown throughout had no events: most likely it slept.");
        }
        Ok(Report { vcpus, basis })
    }
}

fn takers(account: &Account, victim: VcpuIndex, roles: &Roles<'_>) -> Vec<Taker> {
    let inside = account.inside_takers.largest_first();
    let describe = |tid: Pid, ns: Nanos| {
        let own = inside.iter().filter(|((thread, _), _)| *thread == tid);
        let shares = own.filter_map(|&((_, pid), amount)| {
            Some(Share { task: roles.task_inside(tid, pid)?, ns: amount.time })
        });
        Taker { task: roles.host_task(tid, victim), ns, inside: shares.collect() }
    };
    account.takers.largest_first().into_iter().map(|(tid, sum)| describe(tid, sum.time)).collect()
}
