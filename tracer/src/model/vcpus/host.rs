//! What the host's events change.

use super::track::{Phase, Track};
use super::{Model, Observer, is_plausible};
use crate::base::ids::{Cpu, Pid, VcpuIndex};
use crate::format::catalog::KnownEvent;
use crate::model::facts::{Fact, Leaving, Side};
use crate::model::pauses::Call;
use crate::model::state::Pauser;
use crate::model::tasks::Task;
use crate::timeline::Event;

impl Model<'_> {
    #[inline]
    pub(super) fn host_event(
        &mut self,
        event: &Event<'_>,
        fact: &Fact<'_>,
        loses_next: bool,
        observer: &mut impl Observer,
    ) {
        let (host, cpu, pid) = (self.scope.host, event.cpu(), event.pid());
        let processor = self.machines[host].processor(cpu);
        let irqs = processor.irqs_after(event, fact);
        if processor.task.is_none_or(|task| task.pid != pid) {
            if processor.task.is_some() || processor.gap.is_some() {
                self.cut_core(cpu, observer);
            }
            let task = self.machines[host].tasks.current(pid);
            let processor = self.machines[host].processor(cpu);
            (processor.task, processor.gap) = (Some(task), None);
        }
        let processor = self.machines[host].processor(cpu);
        if irqs != (processor.hard, processor.soft) {
            if let Some(vcpu) = self.roster.find(pid).filter(|&v| self.tracks[v].is_on_cpu()) {
                self.leave_guest(vcpu, observer);
                self.cut(vcpu, observer);
            }
            let processor = self.machines[host].processor(cpu);
            (processor.hard, processor.soft) = irqs;
        }

        let mut runs = pid;
        match *fact {
            Fact::Entry { .. }
            | Fact::Exit { .. }
            | Fact::HaltEnd { .. }
            | Fact::UserspaceExit { .. }
            | Fact::About(_) => self.kvm_event(event, fact, observer),
            Fact::Switch { prev, leaving, next } => {
                self.switch(cpu, (prev, leaving), next, observer);
                runs = next.pid;
            }
            Fact::Wake { pid, cpu, queued, realtime, is_new } if is_plausible(cpu) => {
                // Like the kernel's own count, a wait begins when the thread is on a run queue.
                if (queued || !self.host().decoder.has_seen(KnownEvent::Wakeup))
                    && let Some(vcpu) = self.roster.find(pid)
                {
                    self.tracks[vcpu].realtime = realtime;
                    self.tracks[vcpu].fresh &= !is_new;
                    self.wake(vcpu, cpu, queued, observer);
                }
            }
            Fact::Birth { pid, .. } => {
                self.roster.find(pid).into_iter().for_each(|vcpu| self.lose_track(vcpu, observer));
            }
            Fact::Migrate { pid, to } if is_plausible(to) => self.migrate(pid, to, observer),
            Fact::Attach { .. } | Fact::NewCgroup(_) | Fact::Throttle { .. } => {
                self.cgroup_event(fact, observer);
            }
            Fact::TimerEntry { timer, function, .. } => self.timer_fired(timer, function),
            _ => {}
        }
        if loses_next {
            self.go_blind(cpu, observer);
        } else if let Some(next) = self.host().shows_other_task(event, runs) {
            self.open_gap(cpu, pid, next, observer);
        }
        if self.host().coverage.is_blind() != self.limits.blind {
            self.change_sight(observer);
        }
    }

    #[inline]
    fn kvm_event(&mut self, event: &Event<'_>, fact: &Fact<'_>, observer: &mut impl Observer) {
        let (cpu, thread) = (event.cpu(), event.pid());
        let vcpu = match fact {
            // A thread of the VMM can access an MSR or a device too.
            Fact::About(_) => self.roster.find(thread),
            _ => self.roster.enrol(thread),
        };
        let Some(vcpu) = vcpu else { return };
        if vcpu.get() == self.tracks.len() {
            let tasks = &self.machines[self.scope.host].tasks;
            let task = tasks.current(thread);
            self.roster.find_vm(vcpu, task, tasks.process(task));
            self.tracks.push(Track::new(None, false));
        }
        self.confirm_running(vcpu, observer);
        match *fact {
            Fact::Entry { id } => {
                let track = &mut self.tracks[vcpu];
                track.signs.note_entry();
                track.ran_on = Some(cpu).filter(|_| !self.limits.blind);
                track.presume(Phase::Host, cpu);
                self.enter(vcpu, Phase::Guest, cpu, observer);
                self.close_exit(vcpu, true, observer);
                id.into_iter().for_each(|id| self.roster.set_id(vcpu, id));
            }
            Fact::Exit { code, address } => {
                let reason = self.reasons.learn(code, event);
                self.take_exit(vcpu, cpu, reason, address, observer);
            }
            Fact::About(subject) => {
                self.leave_guest(vcpu, observer);
                // A fault that turns out to be MMIO is reported as both, in this order.
                let exit = &mut self.tracks[vcpu].exit;
                exit.iter_mut().for_each(|exit| exit.so_far.subject = Some(subject));
            }
            Fact::HaltEnd { length } => self.end_halt(vcpu, cpu, length, observer),
            Fact::UserspaceExit { called_out } => {
                self.leave_guest(vcpu, observer);
                self.enter(vcpu, Phase::Host, cpu, observer);
                self.tracks[vcpu].call = if called_out { Call::Certain } else { Call::None };
            }
            _ => {}
        }
    }

    /// A vCPU runs. If it was thought to wait or sleep, a switch to it is missing.
    #[inline]
    fn confirm_running(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        if matches!(self.tracks[vcpu].phase, Phase::Asleep { .. } | Phase::Waiting { .. }) {
            self.retract(vcpu, observer);
        }
    }

    fn switch(
        &mut self,
        cpu: Cpu,
        (prev, leaving): (Side<'_>, Leaving),
        next: Side<'_>,
        observer: &mut impl Observer,
    ) {
        self.cut_core(cpu, observer);
        if let Some(vcpu) = self.roster.find(next.pid) {
            self.switch_in(vcpu, cpu, observer);
        }
        if let Some(vcpu) = self.roster.find(prev.pid) {
            self.tracks[vcpu].realtime = prev.realtime;
            self.switch_out(vcpu, cpu, leaving, observer);
        }
        let host = &mut self.machines[self.scope.host];
        let task = host.tasks.switch(prev, leaving, next);
        let processor = host.processor(cpu);
        (processor.task, processor.realtime) = (Some(task), next.realtime);
        for &waiter in &processor.waiters {
            let track = &mut self.tracks[waiter];
            if task == Task::IDLE {
                track.wait.clues.passed_over.get_or_insert(self.now);
            }
            track.wait.clues.behind_realtime |= next.realtime;
            // Nothing but a limit lets a lesser task go before a real-time one.
            track.wait.outranked = track.realtime && !next.realtime;
        }
    }

    fn switch_in(&mut self, vcpu: VcpuIndex, cpu: Cpu, observer: &mut impl Observer) {
        let track = &self.tracks[vcpu];
        match track.phase {
            Phase::Waiting { .. } if track.cpu != cpu => {
                self.unseen_migrations += 1;
                self.forget_holders(vcpu, observer);
            }
            // Its wake-up is missing, so some of this sleep was a wait.
            Phase::Asleep { .. } if self.host().decoder.has_seen(KnownEvent::Wakeup) => {
                self.retract(vcpu, observer);
            }
            _ => {}
        }
        self.enter(vcpu, Phase::Host, cpu, observer);
    }

    fn switch_out(
        &mut self,
        vcpu: VcpuIndex,
        cpu: Cpu,
        leaving: Leaving,
        observer: &mut impl Observer,
    ) {
        self.confirm_running(vcpu, observer);
        self.tracks[vcpu].presume(Phase::Host, cpu);
        self.leave_guest(vcpu, observer);
        let by = match leaving {
            Leaving::Preempted | Leaving::Yielded => {
                self.enter(vcpu, Phase::Waiting { woken: false }, cpu, observer);
                let wait = &mut self.tracks[vcpu].wait;
                // That the vCPU itself is a real-time task explains nothing.
                wait.clues.behind_realtime = false;
                wait.may_be_frozen = leaving == Leaving::Yielded;
                return;
            }
            Leaving::Dead => {
                self.lose_track(vcpu, observer);
                let task = self.host().tasks.current(self.roster[vcpu].thread);
                return self.roster.retire(vcpu, task);
            }
            Leaving::Asleep { .. } => None,
            Leaving::Stopped => Some(Pauser::Signal),
            Leaving::Traced => Some(Pauser::Debugger),
        };
        self.enter(vcpu, Phase::Asleep { by }, cpu, observer);
        if let Some(exit) = &mut self.tracks[vcpu].exit {
            exit.until_sleep.get_or_insert(exit.so_far.on_cpu);
        }
        if self.host().coverage.is_blind() {
            self.lose_track(vcpu, observer);
        }
    }

    fn wake(&mut self, vcpu: VcpuIndex, cpu: Cpu, queued: bool, observer: &mut impl Observer) {
        if self.host().coverage.is_blind_on(cpu) {
            return self.lose_track(vcpu, observer);
        }
        let track = &mut self.tracks[vcpu];
        track.presume(Phase::Asleep { by: None }, cpu);
        match track.phase {
            Phase::Guest | Phase::Host => return,
            Phase::Asleep { .. } | Phase::Unknown => {}
            // It has run and slept again since it was woken, unseen.
            Phase::Waiting { woken: true } if track.wait.queued == queued => {
                self.retract(vcpu, observer);
            }
            Phase::Waiting { woken: false } if track.wait.may_be_frozen => {
                self.thaw(vcpu, observer)
            }
            phase @ Phase::Waiting { .. } => {
                track.wait.queued = queued;
                return self.enter(vcpu, phase, cpu, observer);
            }
        }
        self.enter(vcpu, Phase::Waiting { woken: true }, cpu, observer);
        self.tracks[vcpu].wait.queued = queued;
    }

    fn migrate(&mut self, thread: Pid, to: Cpu, observer: &mut impl Observer) {
        if let Some(vcpu) = self.roster.find(thread).filter(|&v| self.tracks[v].is_waiting()) {
            self.enter(vcpu, self.tracks[vcpu].phase, to, observer);
            if self.host().coverage.is_blind_on(to) {
                self.lose_track(vcpu, observer);
            }
        }
    }

    /// A CPU's next event is of the task `next`, with no switch to it. Until then, it is not known
    /// what runs there. `last` is the task of this event.
    #[cold]
    fn open_gap(&mut self, cpu: Cpu, last: Pid, next: Pid, observer: &mut impl Observer) {
        self.cut_core(cpu, observer);
        let processor = self.machines[self.scope.host].processor(cpu);
        let runs = processor.task.take().map_or(last, |task| task.pid);
        processor.gap = Some([runs, next]);
        // A task that has just been switched out can have some more events, and nothing is missing.
        if let Some(vcpu) = self.roster.find(runs).filter(|_| next != last)
            && self.tracks[vcpu].is_on_cpu()
        {
            self.lose_track(vcpu, observer);
        }
    }

    /// A CPU's next events are lost. Any vCPU that is asleep may be woken there, unseen.
    #[cold]
    fn go_blind(&mut self, cpu: Cpu, observer: &mut impl Observer) {
        for vcpu in self.roster.all() {
            let track = &self.tracks[vcpu];
            if track.cpu == cpu || matches!(track.phase, Phase::Asleep { .. } | Phase::Unknown) {
                self.lose_track(vcpu, observer);
            }
        }
        self.cut_core(cpu, observer);
        *self.machines[self.scope.host].processor(cpu) = Default::default();
    }
}
