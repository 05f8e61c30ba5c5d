//! Where each vCPU's time went, and who took the part that it spent waiting.

use foldhash::HashMap;
use serde::Serialize;

use super::causes::CauseShare;
use super::engine::{Cause, Engine, Piece};
use crate::base::ids::{Cpu, Pid, VcpuId, VcpuIndex};
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Need;
use crate::model::cgroups::CgroupIndex;
use crate::model::decode::Decoded;
use crate::model::notes::{AnswerNote, Unanswerable};
use crate::model::quality::DataQuality;
use crate::model::roles::{CpuLimit, GuestTask, HostTask, Role, Roles};
use crate::model::state::{Limit, Slice, VcpuState, WaitCause};
use crate::model::stats::{Amount, TimeTotals, grouped};
use crate::model::tasks::Task;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::Event;

/// The answer. `docs/json.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct StealReport {
    pub(crate) vcpus: Vec<VcpuReport>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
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
    pub(crate) causes: Vec<CauseShare>,
    pub(crate) limits: Vec<Throttling>,
    pub(crate) by_program: Vec<HostProgram>,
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
pub(crate) struct HostProgram {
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
struct VcpuTotals {
    guest: Nanos,
    host: Nanos,
    asleep: Nanos,
    paused: Nanos,
    preempted: Nanos,
    woken: Nanos,
    forced_idle: Nanos,
    waits: u64,
    worst: Option<(Nanos, Ticks)>,
    causes: TimeTotals<Cause>,
    limits: TimeTotals<Limit>,
    takers: TimeTotals<Task>,
    cgroups: TimeTotals<Option<CgroupIndex>>,
    inside_takers: TimeTotals<(Task, Task)>,
    sufferers: TimeTotals<Task>,
    /// Steal while the guest was idle. It delays the task that runs next, if one does before the
    /// vCPU halts again.
    unclaimed: Nanos,
    has_run_since: bool,
}

impl VcpuTotals {
    fn charge(&mut self, slice: &Slice, woken: bool, behind: WaitCause) {
        let length = slice.length();
        *(if woken { &mut self.woken } else { &mut self.preempted }) += length;
        match behind {
            WaitCause::Task { task, cgroup, inside } => {
                self.takers.add(task, length);
                self.cgroups.add(cgroup, length);
                if let Some(inside) = inside {
                    self.inside_takers.add((task, inside), length);
                }
            }
            WaitCause::Idle => self.takers.add(Task::IDLE, length),
            WaitCause::ForcedIdle => self.forced_idle += length,
            WaitCause::Throttled(limit) => self.limits.add(limit, length),
            WaitCause::Unknown => {}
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
pub(crate) struct Steal {
    totals: Vec<VcpuTotals>,
    engine: Engine,
}

#[inline]
fn add_cause(totals: &mut Vec<VcpuTotals>, vcpu: VcpuIndex, piece: &Piece) {
    if let Some(blame) = piece.blame() {
        slot(totals, vcpu.get()).causes.add(blame.cause, piece.length());
    }
}

impl Observer for Steal {
    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.engine.slice(vcpu, slice);
        let totals = slot(&mut self.totals, vcpu.get());
        match slice.state {
            VcpuState::Unknown => totals.unclaimed = Nanos::ZERO,
            VcpuState::Paused { .. } => totals.paused += slice.length(),
            VcpuState::Guest => {
                totals.guest += slice.length();
                totals.has_run_since = true;
                if let Some(task) = slice.guest.task.filter(|&task| task != Task::IDLE) {
                    totals.claim(task);
                }
            }
            VcpuState::Host { exit, .. } => {
                totals.host += slice.length();
                if totals.has_run_since && exit.is_some_and(|reason| reason.is_halt) {
                    totals.unclaimed = Nanos::ZERO;
                }
            }
            VcpuState::Asleep { .. } => totals.asleep += slice.length(),
            VcpuState::Waiting { woken, behind } => totals.charge(slice, woken, behind),
        }
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.engine.event(model, event, decoded, &mut |vcpu, piece| {
            add_cause(&mut self.totals, vcpu, piece)
        });
    }

    fn wait(&mut self, vcpu: VcpuIndex, from: Ticks, to: Ticks) {
        let totals = slot(&mut self.totals, vcpu.get());
        totals.waits += 1;
        totals.worst = totals.worst.max(Some((Nanos::between(from, to), from)));
    }
}

impl Steal {
    pub(crate) fn new(scope: &AnalysisScope<'_>) -> Self {
        Self { totals: Vec::new(), engine: Engine::new(scope) }
    }

    pub(crate) fn report(mut self, model: &HostModel<'_>) -> Result<StealReport, Unanswerable> {
        self.engine.finish(model, &mut |vcpu, piece| add_cause(&mut self.totals, vcpu, piece));
        let mut needed = vec![Need::SWITCHES];
        if model.vcpu_table.len() == 0 {
            needed.push(Need::ENTRIES);
        }
        let mut quality = DataQuality::new(model, &needed)?;
        let effect = "time in the guest cannot be told from time in exits";
        let has_kvm = quality.host_should_have(model, Need::ENTRIES, effect)
            && quality.host_should_have(model, Need::EXITS, effect);
        let effect = "waits after a wake-up count as sleep, and the steal is too low";
        let has_wakeups = quality.host_should_have(model, Need::WAKEUPS, effect);
        quality.should_have_throttling(model);
        quality.should_have_migrations(model);
        quality.should_have_guests(model, "the tasks inside are not named");
        quality.guests_should_have(model, Need::SWITCHES, "its tasks may be confused");

        let roles = Roles::new(model);
        let total = Nanos::between(model.start, model.end());
        let describe = |vcpu: VcpuIndex| {
            let totals = slot(&mut self.totals, vcpu.get());
            let by = takers(totals, vcpu, &roles);
            let sufferers = totals.sufferers.largest_first().into_iter();
            let suffered = sufferers.filter_map(|(task, amount)| {
                Some(Share { task: roles.guest_task(task, vcpu)?, ns: amount.time })
            });
            let limits = totals.limits.largest_first().into_iter();
            let limits: Vec<_> = limits
                .map(|(limit, amount)| Throttling { limit: roles.limit(limit), ns: amount.time })
                .collect();
            let throttled = limits.iter().map(|limit| limit.ns).sum();
            let (running, steal) = (totals.guest + totals.host, totals.preempted + totals.woken);
            let own = model.vcpu_table[vcpu];
            VcpuReport {
                label: model.vcpu_table.label(vcpu),
                vm: model.vcpu_table.vm_of(vcpu).map(|vm| vm.name.clone()),
                id: own.id,
                cpu: own.cpu,
                tid: own.thread,
                total_ns: total,
                guest_ns: has_kvm.then_some(totals.guest),
                exits_ns: has_kvm.then_some(totals.host),
                running_ns: running,
                asleep_ns: totals.asleep,
                paused_ns: totals.paused,
                steal_ns: steal,
                unknown_ns: total - running - totals.asleep - totals.paused - steal,
                preempted_ns: totals.preempted,
                woken_ns: has_wakeups.then_some(totals.woken),
                throttled_ns: throttled,
                unattributed_ns: steal - throttled - by.iter().map(|by| by.ns).sum(),
                waits: totals.waits,
                worst_ns: totals.worst.map(|worst| worst.0),
                worst_at_ns: totals.worst.map(|worst| worst.1),
                causes: CauseShare::all(&totals.causes),
                limits,
                by_program: programs(&by),
                by_cgroup: model.cgroups.are_known().then(|| cgroups(totals, model)),
                by,
                suffered: model.guest_of(vcpu).map(|_| suffered.collect()),
            }
        };
        let vcpus: Vec<_> = model.chosen().into_iter().map(describe).collect();
        if vcpus.iter().any(|vcpu| vcpu.unknown_ns == total) {
            quality.notes.push(AnswerNote::SilentVcpu);
        }
        Ok(StealReport { vcpus, quality })
    }
}

fn takers(totals: &VcpuTotals, victim: VcpuIndex, roles: &Roles<'_>) -> Vec<Taker> {
    let mut inside = HashMap::<Task, Vec<Share>>::default();
    for ((thread, task), amount) in totals.inside_takers.largest_first() {
        let share = roles.task_inside(thread, task).map(|task| Share { task, ns: amount.time });
        inside.entry(thread).or_default().extend(share);
    }
    let describe = |(task, amount): (Task, Amount)| Taker {
        task: roles.host_task(task, victim),
        ns: amount.time,
        inside: inside.remove(&task).unwrap_or_default(),
    };
    let mut takers: Vec<_> = totals.takers.largest_first().into_iter().map(describe).collect();
    if totals.forced_idle > Nanos::ZERO {
        let (task, ns) = (roles.forced_idle(victim), totals.forced_idle);
        let rank = takers.partition_point(|other| other.ns >= ns);
        takers.insert(rank, Taker { task, ns, inside: Vec::new() });
    }
    takers
}

fn programs(takers: &[Taker]) -> Vec<HostProgram> {
    let describe = |(ns, threads): (Nanos, Vec<&Taker>)| {
        let inside = threads.iter().flat_map(|thread| &thread.inside);
        let inside = grouped(inside, |share| &share.task.comm, |share| share.ns).into_iter();
        let task = &threads[0].task;
        HostProgram {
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
    grouped(takers, |taker| taker.task.culprit_key(), |taker| taker.ns)
        .into_iter()
        .map(describe)
        .collect()
}

/// A cgroup that is removed and made again counts as one.
fn cgroups(totals: &VcpuTotals, model: &HostModel<'_>) -> Vec<CgroupShare> {
    let all = totals.cgroups.largest_first().into_iter();
    let all = all.map(|(cgroup, sum)| (cgroup.map(|known| &model.cgroups[known].path), sum.time));
    let paths = grouped(all, |share| share.0, |share| share.1).into_iter();
    paths.map(|(ns, same)| CgroupShare { cgroup: same[0].0.cloned(), ns }).collect()
}
