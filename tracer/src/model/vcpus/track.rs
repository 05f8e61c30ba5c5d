//! One vCPU over time: its changes of phase, and the cuts between its slices.

use super::exit::OpenExit;
use super::wait::Wait;
use super::{HostModel, Observer, VcpuCounters};
use crate::base::ids::{Cpu, MachineIndex, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::names::ExitReason;
use crate::model::pauses::{self, Kick, Pauses};
use crate::model::state::{CpuActivity, Pauser, Slice, VcpuState};
use crate::model::throttle::ThrottleHistory;

/// No more slices of a vCPU are held back. A wait that has more is judged and reported in parts.
const MOST_HELD: usize = 8192;

/// A [`VcpuState`] without the interrupt, and without the cause of a wait.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum VcpuPhase {
    #[default]
    Unknown,
    Guest,
    Host,
    Asleep {
        by: Option<Pauser>,
    },
    Waiting {
        woken: bool,
    },
}

#[derive(Clone, Debug, Default)]
pub(super) struct VcpuTrack {
    pub(super) phase: VcpuPhase,
    /// The host CPU that it is on, or waits for.
    pub(super) cpu: Cpu,
    /// Its machine and its CPU there.
    pub(super) guest_cpu: Option<(MachineIndex, Cpu)>,
    /// None of its events has been seen or lost yet, so the first one shows its phase since the start.
    pub(super) fresh: bool,
    pub(super) realtime: bool,
    /// Where it last entered its guest, if no events have been lost since. It was not throttled there.
    pub(super) ran_on: Option<Cpu>,
    pub(super) exit: Option<OpenExit>,
    pub(super) kick: Kick,
    pub(super) wait: Wait,
    pub(super) throttle_history: ThrottleHistory,
    pub(super) counters: VcpuCounters,
    /// The slices of the current wait, whose cause shows only at its end. They are not yet clipped.
    pub(super) held: Vec<Slice>,
    /// The slices of an exit whose reason is yet to come.
    pub(super) early: Vec<Slice>,
    /// When its latest phase began.
    pub(super) since: Ticks,
    last_cut: Ticks,
    /// The waiting slices that have been reported since the last other one.
    reported_wait: Option<(Ticks, Ticks)>,
}

impl VcpuTrack {
    pub(super) fn new(guest_cpu: Option<(MachineIndex, Cpu)>, fresh: bool) -> Self {
        Self { guest_cpu, fresh, ..Self::default() }
    }

    pub(super) fn is_on_cpu(&self) -> bool {
        matches!(self.phase, VcpuPhase::Guest | VcpuPhase::Host)
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.phase, VcpuPhase::Waiting { .. })
    }

    /// If nothing was known of it, it has been in this phase from the start.
    #[inline]
    pub(super) fn presume(&mut self, phase: VcpuPhase, cpu: Cpu) {
        if self.fresh {
            (self.phase, self.cpu) = (phase, cpu);
        }
    }

    /// Whether what it did before `time` depends on events that come after `now`.
    pub(super) fn is_undecided_at(&self, time: Ticks, now: Ticks) -> bool {
        let may_become_pause = matches!(self.phase, VcpuPhase::Asleep { .. })
            && self.kick != Kick::None
            && Nanos::between(self.since, now) < pauses::SHORTEST;
        (self.is_waiting() || may_become_pause) && self.since < time
            || self.exit.is_some_and(|exit| exit.is_early && exit.so_far.time <= time)
    }
}

impl HostModel<'_> {
    #[inline]
    pub(super) fn inside(&self, vcpu: VcpuIndex) -> CpuActivity {
        let place = self.tracks[vcpu].guest_cpu;
        place.map(|(machine, cpu)| self.machines[machine].activity(cpu)).unwrap_or_default()
    }

    /// From the last cut until now.
    #[inline(always)]
    pub(super) fn open_slice(&self, vcpu: VcpuIndex) -> Option<Slice> {
        let track = &self.tracks[vcpu];
        let exit = track.exit.as_ref().map(|exit| exit.so_far.reason);
        let exit = match (track.kick, track.phase) {
            // Its halt has ended. It may be in the next one, or anywhere else.
            (Kick::Certain, _) | (Kick::Likely, VcpuPhase::Asleep { .. })
                if exit.is_none_or(|reason| reason.is_halt) =>
            {
                None
            }
            (Kick::Certain, _) => Some(ExitReason::KICKED),
            _ => exit,
        };
        (track.last_cut < self.now).then(|| Slice {
            from: track.last_cut,
            to: self.now,
            state: match track.phase {
                VcpuPhase::Unknown => VcpuState::Unknown,
                VcpuPhase::Guest => VcpuState::Guest,
                VcpuPhase::Host => {
                    VcpuState::Host { exit, irq: self.host().activity(track.cpu).irq }
                }
                VcpuPhase::Asleep { by: None } => VcpuState::Asleep { exit },
                VcpuPhase::Asleep { by } => VcpuState::Paused { by },
                VcpuPhase::Waiting { woken } => match self.wait_cause(vcpu) {
                    Some(behind) => VcpuState::Waiting { woken, behind },
                    None => VcpuState::Unknown,
                },
            },
            guest: self.inside(vcpu),
            idle_irq: track.is_waiting().then(|| self.host().idle_irq(track.cpu)).flatten(),
        })
    }

    #[inline]
    pub(super) fn cut(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        let Some(slice) = self.open_slice(vcpu) else { return };
        let track = &mut self.tracks[vcpu];
        track.last_cut = self.now;
        match track.phase {
            VcpuPhase::Waiting { .. } => {
                track.held.push(slice);
                if track.held.len() >= MOST_HELD {
                    self.release(vcpu, false, observer);
                }
            }
            VcpuPhase::Asleep { by: None } => self.report_sleep(vcpu, slice, observer),
            _ => self.report(vcpu, slice, observer),
        }
    }

    /// Reports the part of a slice that lies in the range.
    #[inline]
    pub(super) fn report(&mut self, vcpu: VcpuIndex, slice: Slice, observer: &mut impl Observer) {
        let Some(slice) = slice.within(self.start, self.scope.to) else { return };
        let track = &mut self.tracks[vcpu];
        if slice.wait_cause().is_some() {
            track.reported_wait.get_or_insert((slice.from, slice.to)).1 = slice.to;
        } else if let Some((from, to)) = track.reported_wait.take() {
            observer.wait(vcpu, from, to);
        }
        track.counters.note_slice(&slice);
        if let Some(exit) = &mut track.exit {
            exit.so_far.add(&slice);
            if exit.is_early {
                track.early.push(slice);
                if track.early.len() >= MOST_HELD {
                    self.report_early(vcpu, observer);
                }
                return;
            }
        }
        observer.slice(vcpu, &slice);
    }

    /// Reports a sleep, with the parts in which its VM was paused marked as that.
    pub(super) fn report_sleep(
        &mut self,
        vcpu: VcpuIndex,
        mut rest: Slice,
        observer: &mut impl Observer,
    ) {
        while let Some((from, to)) = self.next_pause(vcpu, rest.from).filter(|p| p.0 < rest.to) {
            let paused = Slice { state: VcpuState::Paused { by: None }, ..rest };
            for part in
                [rest.within(rest.from, from), paused.within(from, to)].into_iter().flatten()
            {
                self.report(vcpu, part, observer);
            }
            let Some(after) = rest.within(to, rest.to) else { return };
            rest = after;
        }
        self.report(vcpu, rest, observer);
    }

    /// The search for pauses takes a pass of its own, so it is made only once a sleep may be one.
    #[inline]
    fn next_pause(&self, vcpu: VcpuIndex, after: Ticks) -> Option<(Ticks, Ticks)> {
        let (vm, track) = (self.vcpu_table[vcpu].vm, &self.tracks[vcpu]);
        let may_be_paused = || {
            let sibling_was_kicked = |other: VcpuIndex| {
                let track = &self.tracks[other];
                let is_held = other == vcpu || matches!(track.phase, VcpuPhase::Asleep { .. });
                self.vcpu_table[other].vm == vm && track.kick != Kick::None && is_held
            };
            let is_plain_halt = track.kick == Kick::None
                && track.exit.is_some_and(|exit| exit.so_far.reason.is_halt);
            Nanos::between(track.since, self.now) >= pauses::SHORTEST
                && self.now > self.start
                && !is_plain_halt
                && (self.scope.incident.is_some()
                    || self
                        .vcpu_table
                        .vm_of(vcpu)
                        .is_some_and(|vm| vm.paused_at_start || vm.paused_at_end)
                    || self.vcpu_table.all().any(sibling_was_kicked))
        };
        let pauses = match self.pauses.get() {
            Some(pauses) => pauses,
            None if may_be_paused() => {
                self.pauses.get_or_init(|| Pauses::find(self.scope, self.shortcut.as_ref()))
            }
            None => return None,
        };
        pauses.after(self.vcpu_table[vcpu].thread, after).first().copied()
    }

    /// Changes the phase or the CPU of a vCPU.
    #[inline]
    pub(super) fn enter(
        &mut self,
        vcpu: VcpuIndex,
        phase: VcpuPhase,
        cpu: Cpu,
        observer: &mut impl Observer,
    ) {
        self.cut(vcpu, observer);
        let (waited, waits) =
            (self.tracks[vcpu].is_waiting(), matches!(phase, VcpuPhase::Waiting { .. }));
        if waited && !waits {
            self.release(vcpu, phase != VcpuPhase::Unknown, observer);
            if let Some((from, to)) = self.tracks[vcpu].reported_wait.take() {
                observer.wait(vcpu, from, to);
            }
        }
        let (host, track) = (&mut self.machines[self.scope.host], &mut self.tracks[vcpu]);
        if waited {
            host.cpu_state(track.cpu).waiters.retain(|&waiter| waiter != vcpu);
        }
        if waits {
            if !waited {
                track.wait = Wait::new(self.now);
            } else if track.cpu != cpu {
                track.wait.move_on(self.now);
            }
            let cpu_state = host.cpu_state(cpu);
            cpu_state.waiters.push(vcpu);
            track.wait.evidence.behind_realtime |= cpu_state.realtime;
        }
        if !(waited && waits) {
            track.since = self.now;
        }
        (track.phase, track.cpu, track.fresh) = (phase, cpu, false);
    }

    /// The trace has contradicted the wait or the sleep that a vCPU was thought to be in.
    #[cold]
    pub(super) fn retract(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        if self.tracks[vcpu].is_waiting() {
            self.cut(vcpu, observer);
            self.tracks[vcpu].held.iter_mut().for_each(|slice| slice.state = VcpuState::Unknown);
        } else {
            self.tracks[vcpu].phase = VcpuPhase::Unknown;
        }
        self.lose_track(vcpu, observer);
    }

    /// From now on, nothing is known of a vCPU.
    pub(super) fn lose_track(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.enter(vcpu, VcpuPhase::Unknown, Cpu(0), observer);
        self.close_exit(vcpu, false, observer);
    }
}
