//! One vCPU's course: its changes of phase, and the cuts between its slices.

use super::exit::OpenExit;
use super::wait::Wait;
use super::{Model, Observer, Signs};
use crate::base::ids::{Cpu, MachineIndex, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::names::Reason;
use crate::model::pauses::{self, Call, Pauses};
use crate::model::state::{Activity, Pauser, Slice, State};
use crate::model::throttle::Marks;

/// No more slices of a vCPU are held back. A wait that has more is judged and reported in parts.
const MOST_HELD: usize = 8192;

/// A [`State`] without what the CPUs add to it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Phase {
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
pub(super) struct Track {
    pub(super) phase: Phase,
    /// The host CPU that it is on, or waits for.
    pub(super) cpu: Cpu,
    /// Its machine and its CPU there.
    pub(super) inside: Option<(MachineIndex, Cpu)>,
    /// No event of it has come or been lost yet, so its first tells how it has been all along.
    pub(super) fresh: bool,
    pub(super) realtime: bool,
    /// Where it last entered its guest, if no events have been lost since. It was not throttled there.
    pub(super) ran_on: Option<Cpu>,
    pub(super) exit: Option<OpenExit>,
    pub(super) call: Call,
    pub(super) wait: Wait,
    pub(super) marks: Marks,
    pub(super) signs: Signs,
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

impl Track {
    pub(super) fn new(inside: Option<(MachineIndex, Cpu)>, fresh: bool) -> Self {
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

    /// Whether what it did before `time` depends on events that are yet to come.
    pub(super) fn is_undecided_at(&self, time: Ticks) -> bool {
        self.is_waiting() && self.since < time
            || self.exit.is_some_and(|exit| exit.is_early && exit.so_far.time <= time)
    }
}

impl Model<'_> {
    #[inline]
    pub(super) fn inside(&self, vcpu: VcpuIndex) -> Activity {
        let place = self.tracks[vcpu].inside;
        place.map(|(machine, cpu)| self.machines[machine].activity(cpu)).unwrap_or_default()
    }

    /// From the last cut until now.
    #[inline(always)]
    pub(super) fn open_slice(&self, vcpu: VcpuIndex) -> Option<Slice> {
        let track = &self.tracks[vcpu];
        let exit = track.exit.as_ref().map(|exit| exit.so_far.reason);
        let exit = match (track.call, track.phase) {
            // Its halt has ended. It may be in the next one, or anywhere else.
            (Call::Certain, _) | (Call::Likely, Phase::Asleep { .. })
                if exit.is_none_or(|reason| reason.is_halt) =>
            {
                None
            }
            (Call::Certain, _) => Some(Reason::CALLED_OUT),
            _ => exit,
        };
        (track.last_cut < self.now).then(|| Slice {
            from: track.last_cut,
            to: self.now,
            state: match track.phase {
                Phase::Unknown => State::Unknown,
                Phase::Guest => State::Guest,
                Phase::Host => State::Host { exit, irq: self.host().activity(track.cpu).irq },
                Phase::Asleep { by: None } => State::Asleep { exit },
                Phase::Asleep { by } => State::Paused { by },
                Phase::Waiting { woken } => match self.holder(vcpu) {
                    Some(behind) => State::Waiting { woken, behind },
                    None => State::Unknown,
                },
            },
            guest: self.inside(vcpu),
        })
    }

    #[inline]
    pub(super) fn cut(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        let Some(slice) = self.open_slice(vcpu) else { return };
        let track = &mut self.tracks[vcpu];
        track.last_cut = self.now;
        match track.phase {
            Phase::Waiting { .. } => {
                track.held.push(slice);
                if track.held.len() >= MOST_HELD {
                    self.release(vcpu, false, observer);
                }
            }
            Phase::Asleep { by: None } => self.report_sleep(vcpu, slice, observer),
            _ => self.report(vcpu, slice, observer),
        }
    }

    /// Reports the part of a slice that lies in the range.
    #[inline]
    pub(super) fn report(&mut self, vcpu: VcpuIndex, slice: Slice, observer: &mut impl Observer) {
        let Some(slice) = slice.within(self.start, self.scope.to) else { return };
        let track = &mut self.tracks[vcpu];
        if slice.holder().is_some() {
            track.reported_wait.get_or_insert((slice.from, slice.to)).1 = slice.to;
        } else if let Some((from, to)) = track.reported_wait.take() {
            observer.wait(vcpu, from, to);
        }
        track.signs.note_slice(&slice);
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
            let paused = Slice { state: State::Paused { by: None }, ..rest };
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
        let (vm, track) = (self.roster[vcpu].vm, &self.tracks[vcpu]);
        let may_be_paused = || {
            let sibling_was_called = |other: VcpuIndex| {
                let track = &self.tracks[other];
                let is_held = other == vcpu || matches!(track.phase, Phase::Asleep { .. });
                self.roster[other].vm == vm && track.call != Call::None && is_held
            };
            let is_plain_halt = track.call == Call::None
                && track.exit.is_some_and(|exit| exit.so_far.reason.is_halt);
            Nanos::between(track.since, self.now) >= pauses::SHORTEST
                && !is_plain_halt
                && (self
                    .roster
                    .vm_of(vcpu)
                    .is_some_and(|vm| vm.paused_at_start || vm.paused_at_end)
                    || self.roster.all().any(sibling_was_called))
        };
        let pauses = match self.pauses.get() {
            Some(pauses) => pauses,
            None if may_be_paused() => self.pauses.get_or_init(|| Pauses::find(self.scope)),
            None => return None,
        };
        pauses.after(self.roster[vcpu].thread, after).first().copied()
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
        let (waited, waits) =
            (self.tracks[vcpu].is_waiting(), matches!(phase, Phase::Waiting { .. }));
        if waited && !waits {
            self.release(vcpu, phase != Phase::Unknown, observer);
            if let Some((from, to)) = self.tracks[vcpu].reported_wait.take() {
                observer.wait(vcpu, from, to);
            }
        }
        let (host, track) = (&mut self.machines[self.scope.host], &mut self.tracks[vcpu]);
        if waited {
            host.processor(track.cpu).waiters.retain(|&waiter| waiter != vcpu);
        }
        if waits {
            if !waited {
                track.wait = Wait::new(self.now);
            } else if track.cpu != cpu {
                track.wait.move_on(self.now);
            }
            let processor = host.processor(cpu);
            processor.waiters.push(vcpu);
            track.wait.clues.behind_realtime |= processor.realtime;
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
            self.tracks[vcpu].held.iter_mut().for_each(|slice| slice.state = State::Unknown);
        } else {
            self.tracks[vcpu].phase = Phase::Unknown;
        }
        self.lose_track(vcpu, observer);
    }

    /// From now on, nothing is known of a vCPU.
    pub(super) fn lose_track(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.enter(vcpu, Phase::Unknown, Cpu(0), observer);
        self.close_exit(vcpu, false, observer);
    }
}
