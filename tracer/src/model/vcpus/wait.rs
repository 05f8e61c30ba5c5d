//! What a runnable vCPU waits behind: as it seems at the time, and as its end shows.

use super::track::Phase;
use super::{Model, Observer};
use crate::base::ids::{Cpu, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::pauses::Call;
use crate::model::state::{Holder, Limit, Slice, State};
use crate::model::tasks::Task;
use crate::model::throttle::{Clues, SLOWEST_WAKING};

/// In a shorter wait, what looks like a limit can be a race between two CPUs' events.
const SHORTEST_THROTTLED: Nanos = Nanos(500_000);

/// Where a limit cannot be ruled out, a CPU that idles for this long was not just slow to wake.
const LONGEST_IDLE: Nanos = Nanos::millis(20);

/// The wait that a vCPU is in.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wait {
    pub(super) clues: Clues,
    /// It is a real-time task, and its CPU has chosen a lesser one.
    pub(super) outranked: bool,
    /// Whether it was last woken by `sched_wakeup`, and not by `sched_waking`.
    pub(super) queued: bool,
    /// The switch away from it looks the same as that from a frozen task.
    pub(super) may_be_frozen: bool,
    /// Since when it waits for its present CPU.
    pub(super) here_since: Ticks,
}

impl Wait {
    pub(super) fn new(now: Ticks) -> Self {
        Self { here_since: now, ..Self::default() }
    }

    /// It goes to another CPU's queue.
    pub(super) fn move_on(&mut self, now: Ticks) {
        (self.here_since, self.outranked, self.clues.passed_over) = (now, false, None);
    }
}

/// Puts the waiting between two times down to what `change` makes of its holder.
pub(super) fn reassign(
    slices: &mut Vec<Slice>,
    (from, to): (Ticks, Ticks),
    change: impl Fn(Holder) -> Holder,
) {
    let split = |slice: Slice| {
        let state = match slice.state {
            State::Waiting { woken, behind } => State::Waiting { woken, behind: change(behind) },
            state => state,
        };
        let changed = Slice { state, ..slice }.within(from, to);
        match changed.filter(|_| state != slice.state) {
            Some(_) => [slice.within(slice.from, from), changed, slice.within(to, slice.to)],
            None => [Some(slice), None, None],
        }
    };
    *slices = slices.drain(..).flat_map(split).flatten().collect();
}

const ALWAYS: (Ticks, Ticks) = (Ticks(0), Ticks::MAX);

impl Model<'_> {
    /// What keeps a vCPU from its CPU just now. `None` if the trace has the vCPU itself there.
    #[inline]
    pub(super) fn holder(&self, vcpu: VcpuIndex) -> Option<Holder> {
        let (host, track) = (self.host(), &self.tracks[vcpu]);
        let (thread, processor) =
            (self.roster[vcpu].thread, host.processors.get(track.cpu.index())?);
        if processor.task.is_some_and(|task| task.pid == thread)
            || processor.gap.is_some_and(|ends| ends.contains(&thread))
        {
            return None;
        }
        if let Some(holder) = self.held_by_cgroup(vcpu) {
            return Some(holder);
        }
        Some(match processor.task {
            None => Holder::Unknown,
            Some(Task::IDLE) if self.is_forced_idle(vcpu) => Holder::ForcedIdle,
            Some(_) if track.wait.outranked => Holder::Throttled(Limit::RealTime),
            Some(Task::IDLE) => Holder::Idle,
            Some(task) => Holder::Task {
                task,
                cgroup: host.tasks.cgroup(task.pid),
                inside: self.roster.find(task.pid).and_then(|other| self.inside(other).task),
            },
        })
    }

    /// Whether a task that the vCPU may not share a core with runs on its core.
    fn is_forced_idle(&self, vcpu: VcpuIndex) -> bool {
        let (host, cpu) = (self.host(), self.tracks[vcpu].cpu);
        let mut tasks = self.siblings(cpu).iter().filter_map(|&other| host.activity(other).task);
        let cookie = |thread| host.tasks.cookie(thread);
        tasks.any(|task| task != Task::IDLE && cookie(task.pid) != cookie(self.roster[vcpu].thread))
    }

    /// The other CPUs of a core, if the host uses core scheduling.
    #[inline]
    fn siblings(&self, cpu: Cpu) -> &[Cpu] {
        self.siblings.get(cpu.index()).map_or(&[], Vec::as_slice)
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

    /// Cuts the vCPUs whose wait depends on what a host CPU runs.
    #[inline]
    pub(super) fn cut_core(&mut self, cpu: Cpu, observer: &mut impl Observer) {
        self.cut_waiters(cpu, observer);
        for at in 0..self.siblings(cpu).len() {
            self.cut_waiters(self.siblings(cpu)[at], observer);
        }
    }

    /// The vCPU turns up on another CPU, and nothing says since when it has waited there.
    #[cold]
    pub(super) fn forget_holders(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.cut(vcpu, observer);
        let track = &mut self.tracks[vcpu];
        reassign(&mut track.held, (track.wait.here_since, self.now), |_| Holder::Unknown);
        track.wait.clues.passed_over = None;
    }

    /// A vCPU that seemed runnable is woken, so it was frozen.
    #[cold]
    pub(super) fn thaw(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.cut(vcpu, observer);
        let track = &mut self.tracks[vcpu];
        let (exit, cpu) = (track.exit.map(|exit| exit.so_far.reason), track.cpu);
        for slice in std::mem::take(&mut track.held) {
            self.report_sleep(vcpu, Slice { state: State::Asleep { exit }, ..slice }, observer);
        }
        self.enter(vcpu, Phase::Asleep { by: None }, cpu, observer);
    }

    /// Judges the slices of a wait, and reports them.
    #[inline]
    pub(super) fn release(&mut self, vcpu: VcpuIndex, is_over: bool, observer: &mut impl Observer) {
        if !is_over {
            self.doubt_limit(vcpu);
        }
        let track = &mut self.tracks[vcpu];
        if Nanos::between(track.since, self.now) >= SHORTEST_THROTTLED {
            self.judge(vcpu, is_over);
        } else if track.realtime {
            reassign(&mut track.held, ALWAYS, |holder| match holder {
                Holder::Throttled(Limit::RealTime) => Holder::Unknown,
                other => other,
            });
        }
        let mut held = std::mem::take(&mut self.tracks[vcpu].held);
        held.drain(..).for_each(|slice| self.report(vcpu, slice, observer));
        self.tracks[vcpu].held = held;
    }

    fn judge(&mut self, vcpu: VcpuIndex, is_over: bool) {
        let realtime_refill = self.tracks[vcpu].realtime.then(|| self.last_realtime_refill());
        let possible_limit = self.unrecorded_limit(vcpu);
        let (track, now) = (&mut self.tracks[vcpu], self.now);
        let (held, Wait { clues, here_since, may_be_frozen, .. }) = (&mut track.held, track.wait);

        if !is_over && may_be_frozen && track.call == Call::Certain {
            return held.iter_mut().for_each(|slice| slice.state = State::Unknown);
        }
        // A vCPU that is woken while real-time tasks are throttled causes no switch to show that.
        if let Some(Some(refill)) = realtime_refill
            && is_over
            && Nanos::between(refill, now) <= SLOWEST_WAKING
            && Nanos::between(here_since, refill) >= SLOWEST_WAKING
        {
            reassign(held, (here_since, refill), |holder| match holder {
                Holder::Idle => Holder::Throttled(Limit::RealTime),
                Holder::Task { .. } if !clues.behind_realtime => Holder::Throttled(Limit::RealTime),
                other => other,
            });
        }
        if let Some(limit) = possible_limit
            && let Some(verdict) = track.marks.judge(held, clues, &self.limits.refills)
        {
            reassign(held, (Ticks(0), verdict.until), |holder| match holder {
                Holder::ForcedIdle => holder,
                _ => Holder::Unknown,
            });
            if let Some(from) = verdict.proven_from {
                reassign(held, (from, verdict.until), |_| Holder::Throttled(limit));
            }
        }

        // A CPU that idles by choice, or for very long, is not slow to wake.
        let idle = held.iter().filter(|slice| slice.holder() == Some(Holder::Idle));
        let idle: Nanos = idle.map(Slice::length).sum();
        let is_doubtful = possible_limit.is_some() || track.realtime;
        let since = match clues.passed_over {
            _ if is_doubtful && idle >= LONGEST_IDLE => Some(Ticks(0)),
            // After its limit is lifted, a CPU does take a moment to wake.
            Some(_) if held.iter().any(|s| matches!(s.holder(), Some(Holder::Throttled(_)))) => {
                None
            }
            passed_over => passed_over.filter(|_| idle >= SHORTEST_THROTTLED),
        };
        if let Some(since) = since {
            reassign(held, (since, now), |holder| match holder {
                Holder::Idle => Holder::Unknown,
                other => other,
            });
        }
    }
}
