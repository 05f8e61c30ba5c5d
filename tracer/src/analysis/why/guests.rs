//! Follows the tasks of the guests that were recorded, and finds the time in which a guest's own
//! work kept them from running.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::analysis::engine::{Blame, Cause, Culprit, Detail, LONG_INTERRUPT, Piece, Spent};
use crate::base::ids::{Cpu, MachineIndex, Pid, VcpuIndex};
use crate::base::keep_latest;
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::model::HostModel;
use crate::model::decode::Decoded;
use crate::model::roles::is_kernel_name;
use crate::model::tasks::Task;
use crate::model::threads::{ThreadLog, ThreadState};
use crate::model::timers::Timers;
use crate::timeline::Event;

/// More tasks that wait for one CPU are not told apart.
const MOST_WAITERS: usize = 64;
/// How many changes of a vCPU's first waiter are kept until its pieces come.
const MOST_CHANGES: usize = 1 << 16;

/// Whether a guest's task is the recorder there.
pub(super) fn is_agent(comm: &str) -> bool {
    comm.starts_with("tracer") || comm == "trace-cmd"
}

#[derive(Default)]
pub(super) struct GuestLog {
    pub(super) threads: ThreadLog,
    timers: Timers,
    /// By CPU, the tasks that wait for it and whose wait somebody would notice, the oldest first.
    waiters: Vec<Vec<Task>>,
    waits_on: HashMap<Pid, Cpu>,
}

#[derive(Default)]
pub(super) struct Guests {
    /// By machine.
    pub(super) logs: Vec<GuestLog>,
    /// By vCPU, when its first waiter changed, and to whom.
    first_waiters: Vec<VecDeque<(Ticks, Option<Task>)>>,
    /// Whether a task is the guest's own work, and the first task that was seen with its name.
    programs: HashMap<(MachineIndex, Task), Option<usize>>,
    names: HashMap<String, usize>,
}

impl Guests {
    #[inline]
    pub(super) fn take(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        let machine = event.machine_id();
        let guest = slot(&mut self.logs, machine.get());
        guest.timers.take(event, decoded);
        let due = match *decoded {
            Decoded::Wake { pid, .. } => guest.timers.due(event, pid, |_| false),
            _ => None,
        };
        guest.threads.take(model, (event, decoded), due.map(|due| due.time), |_| true);
        if event.lost().is_some() || model.machines[machine].coverage.is_blind() {
            guest.timers.lose_events();
            let waiting: Vec<_> = guest.waits_on.keys().copied().collect();
            waiting.into_iter().for_each(|pid| self.set_waiting(model, machine, pid, None));
        }
        let changed = match *decoded {
            Decoded::Switch { prev, next, .. } => [Some(prev.pid), Some(next.pid)],
            Decoded::Wake { pid, .. } | Decoded::Migrate { pid, .. } => [Some(pid), None],
            _ => return,
        };
        for pid in changed.into_iter().flatten() {
            let cpu =
                match self.logs[machine].threads.span_at(pid, model.now).map(|span| span.state) {
                    Some(ThreadState::Waiting(cpu)) => Some(cpu),
                    _ => None,
                };
            self.set_waiting(model, machine, pid, cpu);
        }
    }

    /// Tasks of one name have the same number. The kernel's threads and the agent have none.
    fn program(
        &mut self,
        model: &HostModel<'_>,
        machine: MachineIndex,
        task: Task,
    ) -> Option<usize> {
        let name = model.machines[machine].tasks.borrowed_name(task);
        if is_kernel_name(&name) || is_agent(&name) {
            return None;
        }
        let next = self.names.len();
        let known = self.names.get(&*name).copied();
        Some(known.unwrap_or_else(|| *self.names.entry(name.into()).or_insert(next)))
    }

    /// A program whose own threads take turns is simply busy.
    fn holds_up(
        &mut self,
        model: &HostModel<'_>,
        machine: MachineIndex,
        task: Task,
        waiter: Task,
    ) -> bool {
        let program = self.programs.get(&(machine, task)).copied();
        let program = program.unwrap_or_else(|| self.program(model, machine, task));
        self.programs.entry((machine, task)).or_insert(program);
        task != Task::IDLE && task != waiter && program != self.programs[&(machine, waiter)]
    }

    fn set_waiting(
        &mut self,
        model: &HostModel<'_>,
        machine: MachineIndex,
        pid: Pid,
        on: Option<Cpu>,
    ) {
        let task = model.machines[machine].tasks.current(pid);
        if on.is_some() {
            // A task can change its name, but hardly does while it waits.
            let program = self.program(model, machine, task);
            self.programs.insert((machine, task), program);
        }
        let vcpu_at = |cpu| model.vcpu_table.vcpu_at(machine, cpu);
        let on =
            on.filter(|&cpu| vcpu_at(cpu).is_some() && self.programs[&(machine, task)].is_some());
        let guest = &mut self.logs[machine];
        let before = match on {
            Some(cpu) => guest.waits_on.insert(pid, cpu),
            None => guest.waits_on.remove(&pid),
        };
        for cpu in [before, on].into_iter().flatten().filter(|_| before != on) {
            let waiters = slot(&mut guest.waiters, cpu.index());
            waiters.retain(|waiter| waiter.pid != pid);
            if Some(cpu) == on && waiters.len() < MOST_WAITERS {
                waiters.push(task);
            }
            let Some(vcpu) = vcpu_at(cpu) else { continue };
            let changes = slot(&mut self.first_waiters, vcpu.get());
            keep_latest(changes, (model.now, waiters.first().copied()), MOST_CHANGES);
        }
    }

    /// Gives `out` the parts of a piece that the guest's own work took from its tasks, each with
    /// whether it begins another stall. A vCPU's pieces must come in order.
    #[inline]
    pub(super) fn lost_within(
        &mut self,
        model: &HostModel<'_>,
        vcpu: VcpuIndex,
        piece: &Piece,
        mut out: impl FnMut(&Piece, Blame, bool),
    ) {
        let Some(task) = piece.slice.guest.task.filter(|_| piece.spent == Spent::Guest) else {
            return;
        };
        let Some((machine, _)) = model.vcpu_table.guest_cpu(vcpu) else { return };
        let changes = slot(&mut self.first_waiters, vcpu.get());
        while changes.get(1).is_some_and(|next| next.0 <= piece.slice.from) {
            changes.pop_front();
        }
        let irq = piece.slice.guest.irq;
        let in_interrupt = irq.map(|irq| Blame::new(Cause::GuestInterrupt, Culprit::GuestIrq(irq)));
        if let Some(blame) = in_interrupt.filter(|_| task != Task::IDLE) {
            // A tick is part of a wait that it lands in, as in the scheduler's own account.
            let waiter = changes.front().filter(|first| first.0 <= piece.slice.from);
            let is_tick =
                |irq| piece.length() < LONG_INTERRUPT && model.machines[machine].irqs.is_tick(irq);
            let is_part_of_wait = waiter.and_then(|first| first.1).is_some_and(|waiter| {
                irq.is_some_and(is_tick) && self.holds_up(model, machine, task, waiter)
            });
            if !is_part_of_wait {
                return out(piece, blame, false);
            }
        }
        let in_interrupt = in_interrupt.filter(|_| task == Task::IDLE);
        for at in 0..self.first_waiters[vcpu].len() {
            let changes = &self.first_waiters[vcpu];
            let ((from, waiter), to) =
                (changes[at], changes.get(at + 1).map_or(Ticks::MAX, |next| next.0));
            if from >= piece.slice.to {
                break;
            }
            let Some((waiter, part)) = waiter.zip(piece.within(from, to)) else { continue };
            let behind = || Blame::on_guest_task(&model.machines[machine].tasks, task);
            let blame =
                in_interrupt.or_else(|| self.holds_up(model, machine, task, waiter).then(behind));
            if let Some(blame) = blame {
                let is_new = Nanos::between(from, part.slice.from) == Nanos::ZERO;
                out(&part, blame.with(Some(Detail::Waiter(waiter))), is_new);
            }
        }
    }
}
