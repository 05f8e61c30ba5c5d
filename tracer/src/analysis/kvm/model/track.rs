//! One vCPU's course: its changes of phase, and the cuts between its slices.

use super::{Model, Observer, Signs};
use crate::analysis::kvm::Nanos;
use crate::analysis::kvm::facts::Kind;
use crate::analysis::kvm::roster::VcpuIndex;
use crate::analysis::kvm::state::{Activity, Exit, Holder, Slice, State};
use crate::analysis::kvm::throttle::{self, Clues, Refill, Throttle};
use crate::format::ids::{Cpu, Pid, Ticks};

/// A wait with more slices than this is judged and reported in parts.
const MOST_HELD: usize = 8192;

const PERIOD_TIMER: &[u8] = b"sched_cfs_period_timer";

/// A [`State`] without what the CPUs add to it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Phase {
    #[default]
    Unknown,
    Guest,
    Host,
    Asleep,
    Waiting {
        woken: bool,
    },
}

#[derive(Clone, Debug, Default)]
pub(super) struct Track {
    pub(super) phase: Phase,
    /// The host CPU that it is on, or waits for.
    pub(super) cpu: Cpu,
    /// Its machine and its CPU there.
    pub(super) inside: Option<(usize, Cpu)>,
    /// No event of it has come or been lost yet, so its first tells how it has been all along.
    pub(super) fresh: bool,
    pub(super) exit: Option<OpenExit>,
    pub(super) clues: Clues,
    pub(super) signs: Signs,
    /// The slices of the current wait, whose cause shows only at its end.
    pub(super) held: Vec<Slice>,
    last_cut: Ticks,
    wait_began: Ticks,
    throttle: Throttle,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OpenExit {
    pub(super) so_far: Exit,
    /// The exit, or the end of its latest halt, with the time on CPU until then.
    pub(super) before_halt: (Ticks, Nanos),
    /// The time on CPU until it next fell asleep.
    pub(super) until_sleep: Option<Nanos>,
}

impl Track {
    pub(super) fn new(inside: Option<(usize, Cpu)>, fresh: bool) -> Self {
        Self { inside, fresh, ..Self::default() }
    }

    pub(super) fn is_on_cpu(&self) -> bool {
        matches!(self.phase, Phase::Guest | Phase::Host)
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. })
    }

    /// If nothing was known of it, it has been in this phase from the start.
    #[inline]
    pub(super) fn presume(&mut self, phase: Phase, cpu: Cpu) {
        if self.fresh {
            (self.phase, self.cpu) = (phase, cpu);
        }
    }
}

impl Model<'_> {
    #[inline]
    pub(super) fn inside(&self, vcpu: VcpuIndex) -> Activity {
        let place = self.tracks[vcpu.get()].inside;
        place.map(|(machine, cpu)| self.machines[machine].activity(cpu)).unwrap_or_default()
    }

    fn holder(&self, cpu: Cpu) -> Holder {
        match self.host().activity(cpu).task {
            None => Holder::Unknown,
            Some(Pid(0)) => Holder::Idle,
            Some(pid) => Holder::Task {
                pid,
                inside: self.roster.find(pid).and_then(|v| self.inside(v).task),
            },
        }
    }

    /// From the last cut until now, as far as that lies in the range.
    #[inline(always)]
    pub(super) fn open_slice(&self, vcpu: VcpuIndex) -> Option<Slice> {
        let track = &self.tracks[vcpu.get()];
        let exit = track.exit.as_ref().map(|exit| exit.so_far.reason);
        let from = track.last_cut.max(self.start);
        (from < self.now).then(|| Slice {
            from,
            to: self.now,
            state: match track.phase {
                Phase::Unknown => State::Unknown,
                Phase::Guest => State::Guest,
                Phase::Host => State::Host { exit, irq: self.host().activity(track.cpu).irq },
                Phase::Asleep => State::Asleep { exit },
                Phase::Waiting { woken } => {
                    State::Waiting { woken, behind: self.holder(track.cpu) }
                }
            },
            guest: self.inside(vcpu),
        })
    }

    #[inline]
    pub(super) fn cut(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        let slice = self.open_slice(vcpu);
        let track = &mut self.tracks[vcpu.get()];
        track.last_cut = self.now;
        let Some(slice) = slice else { return };
        if let Some(OpenExit { so_far: exit, .. }) = &mut track.exit {
            match slice.state {
                State::Host { irq, .. } => {
                    exit.on_cpu += slice.length();
                    exit.interrupts += irq.map_or(Nanos::ZERO, |_| slice.length());
                }
                State::Asleep { .. } => exit.asleep += slice.length(),
                State::Waiting { .. } => exit.waiting += slice.length(),
                State::Unknown | State::Guest => {}
            }
        }
        if !track.is_waiting() {
            track.signs.note_slice(&slice);
            return observer.slice(vcpu, &slice);
        }
        track.held.push(slice);
        if track.held.len() >= MOST_HELD {
            self.release(vcpu, false, observer);
        }
    }

    /// Cuts the vCPUs that wait for a host CPU.
    #[inline]
    pub(super) fn cut_waiters(&mut self, cpu: Cpu, observer: &mut impl Observer) {
        let host = self.scope.host;
        for at in 0..self.machines[host].processor(cpu).waiters.len() {
            let vcpu = self.machines[host].processor(cpu).waiters[at];
            self.cut(vcpu, observer);
        }
    }

    /// Changes the phase or the CPU of a vCPU.
    #[inline]
    pub(super) fn enter(
        &mut self,
        vcpu: VcpuIndex,
        phase: Phase,
        cpu: Cpu,
        observer: &mut impl Observer,
    ) {
        self.cut(vcpu, observer);
        let (host, track) = (&mut self.machines[self.scope.host], &mut self.tracks[vcpu.get()]);
        let waited = track.is_waiting();
        if waited {
            host.processor(track.cpu).waiters.retain(|&waiter| waiter != vcpu);
        }
        (track.phase, track.cpu, track.fresh) = (phase, cpu, false);
        if track.is_waiting() {
            if !waited {
                (track.wait_began, track.clues) = (self.now, Clues::default());
            }
            let processor = host.processor(cpu);
            processor.waiters.push(vcpu);
            track.clues.realtime |= processor.realtime;
        } else if waited {
            let began = track.wait_began.max(self.start);
            self.release(vcpu, phase != Phase::Unknown, observer);
            if began < self.now {
                observer.wait(vcpu, began, self.now);
            }
        }
    }

    /// Reports the slices of a wait, with the part that was throttled marked as that.
    fn release(&mut self, vcpu: VcpuIndex, is_over: bool, observer: &mut impl Observer) {
        let began = self.tracks[vcpu.get()].wait_began;
        let refill = (Nanos::between(began, self.now) >= throttle::SHORTEST)
            .then(|| if is_over { self.refill_since(began) } else { Refill::Unknown });
        let Track { held, throttle, clues, .. } = &mut self.tracks[vcpu.get()];
        let until = refill.and_then(|refill| throttle.until(held, *clues, refill));
        let until = until.unwrap_or_default();
        for slice in held.drain(..) {
            if let (Some(part), State::Waiting { woken, .. }) =
                (slice.within(Ticks(0), until), slice.state)
            {
                let state = State::Waiting { woken, behind: Holder::Throttled };
                observer.slice(vcpu, &Slice { state, ..part });
            }
            if let Some(rest) = slice.within(until, slice.to) {
                observer.slice(vcpu, &rest);
            }
        }
    }

    fn refill_since(&self, time: Ticks) -> Refill {
        if !self.host().decoder.has_seen(Kind::TimerEntry) {
            return Refill::Unknown;
        }
        let find = || {
            let mut symbols = self.scope.recording.machines()[self.scope.host].symbols()?.iter();
            symbols.find(|&(address, name)| name == PERIOD_TIMER && address != 0).map(|s| s.0)
        };
        match self.period_timer.get_or_init(find).map(|function| self.timers.get(&function)) {
            Some(Some(&fired)) if fired > time => Refill::At(fired),
            Some(_) => Refill::None,
            None => Refill::Unknown,
        }
    }

    /// Reports the open exit. The vCPU must have just been cut.
    #[inline]
    pub(super) fn close_exit(
        &mut self,
        vcpu: VcpuIndex,
        complete: bool,
        observer: &mut impl Observer,
    ) {
        if let Some(OpenExit { so_far, .. }) = self.tracks[vcpu.get()].exit.take()
            && so_far.time >= self.start
        {
            observer.exit(vcpu, &Exit { complete, ..so_far });
        }
    }

    /// From now on, nothing is known of a vCPU.
    pub(super) fn lose_track(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.enter(vcpu, Phase::Unknown, Cpu(0), observer);
        self.close_exit(vcpu, false, observer);
    }
}
