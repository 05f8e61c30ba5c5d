//! Why a runnable vCPU waits. Each slice gets a first cause as it is cut, which is revised when
//! the wait ends.

use super::track::VcpuPhase;
use super::{HostModel, Observer};
use crate::base::ids::{Cpu, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::pauses::Kick;
use crate::model::state::{Limit, Slice, VcpuState, WaitCause};
use crate::model::tasks::Task;
use crate::model::throttle::{SLOWEST_WAKING, WaitEvidence};

/// In a shorter wait, what looks like a limit can be a race between two CPUs' events.
const SHORTEST_THROTTLED: Nanos = Nanos(500_000);

/// Where a limit cannot be ruled out, a CPU that idles for this long was not just slow to wake.
const LONGEST_IDLE: Nanos = Nanos::millis(20);

/// The wait that a vCPU is in.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wait {
    pub(super) evidence: WaitEvidence,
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
        (self.here_since, self.outranked, self.evidence.passed_over) = (now, false, None);
    }
}

/// Replaces the cause of the waiting between two times with what `change` returns for it.
pub(super) fn reassign(
    slices: &mut Vec<Slice>,
    (from, to): (Ticks, Ticks),
    change: impl Fn(WaitCause) -> WaitCause,
) {
    let split = |slice: Slice| {
        let state = match slice.state {
            VcpuState::Waiting { woken, behind } => {
                VcpuState::Waiting { woken, behind: change(behind) }
            }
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

impl HostModel<'_> {
    /// What keeps a vCPU from its CPU just now. `None` if the trace has the vCPU itself there.
    #[inline]
    pub(super) fn wait_cause(&self, vcpu: VcpuIndex) -> Option<WaitCause> {
        let (host, track) = (self.host(), &self.tracks[vcpu]);
        let (thread, cpu_state) =
            (self.vcpu_table[vcpu].thread, host.cpu_states.get(track.cpu.index())?);
        if cpu_state.task.is_some_and(|task| task.pid == thread)
            || cpu_state.gap.is_some_and(|ends| ends.contains(&thread))
        {
            return None;
        }
        if let Some(cause) = self.held_by_cgroup(vcpu) {
            return Some(cause);
        }
        Some(match cpu_state.task {
            None => WaitCause::Unknown,
            Some(Task::IDLE) if self.is_forced_idle(vcpu) => WaitCause::ForcedIdle,
            Some(_) if track.wait.outranked => WaitCause::Throttled(Limit::RealTime),
            Some(Task::IDLE) => WaitCause::Idle,
            Some(task) => WaitCause::Task {
                task,
                cgroup: host.tasks.cgroup(task.pid),
                inside: self.vcpu_table.find(task.pid).and_then(|other| self.inside(other).task),
            },
        })
    }

    /// Whether a task that the vCPU may not share a core with runs on its core.
    fn is_forced_idle(&self, vcpu: VcpuIndex) -> bool {
        let (host, cpu) = (self.host(), self.tracks[vcpu].cpu);
        let mut tasks = self.siblings(cpu).iter().filter_map(|&other| host.activity(other).task);
        let cookie = |thread| host.tasks.cookie(thread);
        tasks.any(|task| {
            task != Task::IDLE && cookie(task.pid) != cookie(self.vcpu_table[vcpu].thread)
        })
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
        for at in 0..self.machines[host].cpu_state(cpu).waiters.len() {
            let vcpu = self.machines[host].cpu_state(cpu).waiters[at];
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
    pub(super) fn forget_wait_causes(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.cut(vcpu, observer);
        let track = &mut self.tracks[vcpu];
        reassign(&mut track.held, (track.wait.here_since, self.now), |_| WaitCause::Unknown);
        track.wait.evidence.passed_over = None;
    }

    /// A vCPU that seemed runnable is woken, so it was frozen.
    #[cold]
    pub(super) fn thaw(&mut self, vcpu: VcpuIndex, observer: &mut impl Observer) {
        self.cut(vcpu, observer);
        let track = &mut self.tracks[vcpu];
        let (exit, cpu) = (track.exit.map(|exit| exit.so_far.reason), track.cpu);
        for slice in std::mem::take(&mut track.held) {
            self.report_sleep(vcpu, Slice { state: VcpuState::Asleep { exit }, ..slice }, observer);
        }
        self.enter(vcpu, VcpuPhase::Asleep { by: None }, cpu, observer);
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
            reassign(&mut track.held, ALWAYS, |cause| match cause {
                WaitCause::Throttled(Limit::RealTime) => WaitCause::Unknown,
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
        let (held, Wait { evidence, here_since, may_be_frozen, .. }) =
            (&mut track.held, track.wait);

        if !is_over && may_be_frozen && track.kick == Kick::Certain {
            return held.iter_mut().for_each(|slice| slice.state = VcpuState::Unknown);
        }
        // A vCPU that is woken while real-time tasks are throttled causes no switch to show that.
        if let Some(Some(refill)) = realtime_refill
            && is_over
            && Nanos::between(refill, now) <= SLOWEST_WAKING
            && Nanos::between(here_since, refill) >= SLOWEST_WAKING
        {
            reassign(held, (here_since, refill), |cause| match cause {
                WaitCause::Idle => WaitCause::Throttled(Limit::RealTime),
                WaitCause::Task { .. } if !evidence.behind_realtime => {
                    WaitCause::Throttled(Limit::RealTime)
                }
                other => other,
            });
        }
        if let Some(limit) = possible_limit
            && let Some(suspected) =
                track.throttle_history.judge(held, evidence, &self.limits.refills)
        {
            reassign(held, (Ticks(0), suspected.until), |cause| match cause {
                WaitCause::ForcedIdle => cause,
                _ => WaitCause::Unknown,
            });
            if let Some(from) = suspected.proven_from {
                reassign(held, (from, suspected.until), |_| WaitCause::Throttled(limit));
            }
        }

        // A CPU that idles by choice, or for very long, is not slow to wake.
        let idle = held.iter().filter(|slice| slice.wait_cause() == Some(WaitCause::Idle));
        let idle: Nanos = idle.map(Slice::length).sum();
        let is_doubtful = possible_limit.is_some() || track.realtime;
        let since = match evidence.passed_over {
            _ if is_doubtful && idle >= LONGEST_IDLE => Some(Ticks(0)),
            // After its limit is lifted, a CPU does take a moment to wake.
            Some(_)
                if held.iter().any(|s| matches!(s.wait_cause(), Some(WaitCause::Throttled(_)))) =>
            {
                None
            }
            passed_over => passed_over.filter(|_| idle >= SHORTEST_THROTTLED),
        };
        if let Some(since) = since {
            reassign(held, (since, now), |cause| match cause {
                WaitCause::Idle => WaitCause::Unknown,
                other => other,
            });
        }
    }
}
