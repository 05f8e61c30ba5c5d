//! What the host's events change.

use super::track::{OpenExit, Phase, Track};
use super::{Model, Observer, is_plausible};
use crate::analysis::kvm::Nanos;
use crate::analysis::kvm::facts::{Fact, Kind};
use crate::analysis::kvm::roster::VcpuIndex;
use crate::analysis::kvm::state::Exit;
use crate::format::ids::{Cpu, Pid, Ticks};
use crate::timeline::Event;

/// A kernel has a few dozen timer functions.
const MOST_TIMER_FUNCTIONS: usize = 1024;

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
        if processor.task != Some(pid) {
            if processor.task.is_some() {
                self.cut_waiters(cpu, observer);
            }
            self.machines[host].processor(cpu).task = Some(pid);
        }
        let processor = self.machines[host].processor(cpu);
        if irqs != (processor.hard, processor.soft) {
            if let Some(vcpu) = self.roster.find(pid).filter(|v| self.tracks[v.get()].is_on_cpu()) {
                self.cut(vcpu, observer);
            }
            let processor = self.machines[host].processor(cpu);
            (processor.hard, processor.soft) = irqs;
        }

        match *fact {
            Fact::Entry { .. } | Fact::Exit { .. } | Fact::HaltEnd { .. } | Fact::About(_) => {
                self.kvm_event(event, fact, observer);
            }
            Fact::Switch { prev, still_runnable, next, realtime } => {
                self.switch(cpu, (prev.pid, still_runnable), (next.pid, realtime), observer);
            }
            // Like the kernel's own count, a wait begins when the thread is on a run queue.
            Fact::Wake { queued: false, .. } if self.host().decoder.has_seen(Kind::Wakeup) => {}
            Fact::Wake { pid, cpu, .. } if is_plausible(cpu) => self.wake(pid, cpu, observer),
            Fact::Migrate { pid, to } if is_plausible(to) => {
                if let Some(vcpu) =
                    self.roster.find(pid).filter(|v| self.tracks[v.get()].is_waiting())
                {
                    self.enter(vcpu, self.tracks[vcpu.get()].phase, to, observer);
                    if self.host().coverage.is_blind_on(to) {
                        self.lose_track(vcpu, observer);
                    }
                }
            }
            Fact::TimerEntry { function, .. } if self.timers.len() < MOST_TIMER_FUNCTIONS => {
                self.timers.insert(function, self.now);
            }
            _ => {}
        }
        if loses_next {
            self.go_blind(cpu, observer);
        }
    }

    #[inline]
    fn kvm_event(&mut self, event: &Event<'_>, fact: &Fact<'_>, observer: &mut impl Observer) {
        let (cpu, now) = (event.cpu(), self.now);
        let vcpu = match fact {
            // A thread of the VMM can access an MSR or a device too.
            Fact::About(_) => self.roster.find(event.pid()),
            _ => self.roster.enrol(event.pid()),
        };
        let Some(vcpu) = vcpu else { return };
        if vcpu.get() == self.tracks.len() {
            self.tracks.push(Track::new(None, false));
        }
        let track = &mut self.tracks[vcpu.get()];
        match *fact {
            Fact::Entry { id } => {
                track.signs.note_entry();
                track.presume(Phase::Host, cpu);
                self.enter(vcpu, Phase::Guest, cpu, observer);
                self.close_exit(vcpu, true, observer);
                id.into_iter().for_each(|id| self.roster.set_id(vcpu, id));
            }
            Fact::Exit { code, address } => {
                let reason = self.reasons.learn(code, event);
                track.signs.halts += u64::from(reason.is_halt);
                track.presume(Phase::Guest, cpu);
                self.enter(vcpu, Phase::Host, cpu, observer);
                self.close_exit(vcpu, false, observer);
                let so_far = Exit {
                    time: now,
                    reason,
                    address,
                    task: self.inside(vcpu).task,
                    subject: None,
                    on_cpu: Nanos::ZERO,
                    interrupts: Nanos::ZERO,
                    polling: Nanos::ZERO,
                    asleep: Nanos::ZERO,
                    waiting: Nanos::ZERO,
                    complete: false,
                };
                let before_halt = (now, Nanos::ZERO);
                self.tracks[vcpu.get()].exit =
                    Some(OpenExit { so_far, before_halt, until_sleep: None });
            }
            Fact::About(subject) => {
                // A fault that turns out to be MMIO is reported as both, in this order.
                track.exit.iter_mut().for_each(|exit| exit.so_far.subject = Some(subject));
            }
            Fact::HaltEnd { length } => self.end_halt(vcpu, cpu, length, observer),
            _ => {}
        }
    }

    /// KVM polls from the start of a halt until that ends or the thread falls asleep.
    fn end_halt(&mut self, vcpu: VcpuIndex, cpu: Cpu, length: u64, observer: &mut impl Observer) {
        self.enter(vcpu, Phase::Host, cpu, observer);
        if let Some(exit) = &mut self.tracks[vcpu.get()].exit {
            let (mark, on_cpu_at_mark) = exit.before_halt;
            let began = Ticks(self.now.0.saturating_sub(length));
            let before = on_cpu_at_mark + Nanos::between(mark, began);
            exit.so_far.polling += exit.until_sleep.take().unwrap_or(exit.so_far.on_cpu) - before;
            exit.before_halt = (self.now, exit.so_far.on_cpu);
        }
    }

    fn switch(
        &mut self,
        cpu: Cpu,
        (prev, still_runnable): (Pid, bool),
        (next, realtime): (Pid, bool),
        observer: &mut impl Observer,
    ) {
        self.cut_waiters(cpu, observer);
        if let Some(vcpu) = self.roster.find(next) {
            let track = &self.tracks[vcpu.get()];
            self.unseen_migrations += u64::from(track.is_waiting() && track.cpu != cpu);
            self.enter(vcpu, Phase::Host, cpu, observer);
        }
        if let Some(vcpu) = self.roster.find(prev) {
            self.tracks[vcpu.get()].presume(Phase::Host, cpu);
            let phase =
                if still_runnable { Phase::Waiting { woken: false } } else { Phase::Asleep };
            self.enter(vcpu, phase, cpu, observer);
            if phase == Phase::Asleep {
                if let Some(exit) = &mut self.tracks[vcpu.get()].exit {
                    exit.until_sleep.get_or_insert(exit.so_far.on_cpu);
                }
                if self.host().coverage.is_blind() {
                    self.lose_track(vcpu, observer);
                }
            } else {
                // That the vCPU itself is a real-time task explains nothing.
                self.tracks[vcpu.get()].clues.realtime = false;
            }
        }
        let processor = self.machines[self.scope.host].processor(cpu);
        (processor.task, processor.realtime) = (Some(next), realtime);
        for waiter in &processor.waiters {
            let clues = &mut self.tracks[waiter.get()].clues;
            clues.passed_over |= next == Pid(0);
            clues.realtime |= realtime;
        }
    }

    fn wake(&mut self, pid: Pid, cpu: Cpu, observer: &mut impl Observer) {
        let Some(vcpu) = self.roster.find(pid) else { return };
        if self.host().coverage.is_blind_on(cpu) {
            return self.lose_track(vcpu, observer);
        }
        let track = &mut self.tracks[vcpu.get()];
        track.presume(Phase::Asleep, cpu);
        match track.phase {
            Phase::Asleep | Phase::Unknown => {
                self.enter(vcpu, Phase::Waiting { woken: true }, cpu, observer)
            }
            phase @ Phase::Waiting { .. } => self.enter(vcpu, phase, cpu, observer),
            Phase::Guest | Phase::Host => {}
        }
    }

    /// A CPU's next events are lost. Any vCPU that is asleep may be woken there, unseen.
    #[cold]
    fn go_blind(&mut self, cpu: Cpu, observer: &mut impl Observer) {
        for vcpu in self.roster.all() {
            let track = &self.tracks[vcpu.get()];
            if track.cpu == cpu || matches!(track.phase, Phase::Asleep | Phase::Unknown) {
                self.lose_track(vcpu, observer);
            }
        }
        *self.machines[self.scope.host].processor(cpu) = Default::default();
    }
}
