//! Follows the limits on the CPU time of vCPU threads.

use std::cell::OnceCell;

use foldhash::HashMap;

use super::wait::reassign;
use super::{HostModel, Observer};
use crate::base::ids::{CgroupId, Cpu, Pid, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::format::private::tasks::Quota;
use crate::model::decode::Decoded;
use crate::model::state::{Limit, WaitCause};
use crate::model::throttle::Refills;

/// A kernel has a few dozen timer functions.
const MOST_TIMER_FUNCTIONS: usize = 1024;

/// The kernel refills a quota at least this often.
const LONGEST_PERIOD: Nanos = Nanos::millis(1000);

#[derive(Debug, Default)]
pub(super) struct Limits {
    /// Some CPU is losing events, and any CPU may throttle a cgroup or end that.
    pub(super) blind: bool,
    /// When that last changed.
    since: Ticks,
    pub(super) refills: Refills,
    /// When each of the host's timer functions last ran.
    timers: HashMap<u64, Ticks>,
    /// The functions that refill the quota of a cgroup, and of real-time tasks.
    cgroup_timer: OnceCell<Option<u64>>,
    realtime_timer: OnceCell<Option<u64>>,
}

impl HostModel<'_> {
    /// Whether a cgroup's limit keeps a vCPU waiting, by the events of throttling. `None` if not.
    #[inline]
    pub(super) fn held_by_cgroup(&self, vcpu: VcpuIndex) -> Option<WaitCause> {
        let (cgroups, track) = (&self.cgroups, &self.tracks[vcpu]);
        // Real-time tasks are not held to these limits.
        if !cgroups.probed || track.realtime || !cgroups.any_is_throttled() && !self.limits.blind {
            return None;
        }
        match self.host().tasks.cgroup(self.vcpu_table[vcpu].thread) {
            None => Some(WaitCause::Unknown),
            Some(cgroup) if self.limits.blind => {
                cgroups.is_limited(cgroup).then_some(WaitCause::Unknown)
            }
            Some(cgroup) => cgroups.limit(cgroup, track.cpu).map(WaitCause::Throttled),
        }
    }

    /// The limit of a cgroup, if that holds for a thread.
    pub(crate) fn limit_over(&self, thread: Pid, cgroup: CgroupId) -> Option<Limit> {
        let own = self.host().tasks.cgroup(thread)?;
        self.cgroups.is_within(own, cgroup).then(|| Limit::Cgroup(self.cgroups.find(cgroup)))
    }

    /// The limit that may have throttled a vCPU, in a file that has no events for that.
    pub(super) fn unrecorded_limit(&self, vcpu: VcpuIndex) -> Option<Limit> {
        if self.cgroups.probed || self.tracks[vcpu].realtime {
            return None;
        }
        self.cgroups.possible_limit(self.host().tasks.cgroup(self.vcpu_table[vcpu].thread))
    }

    /// Whether a chosen vCPU may have been throttled, in a file that has no events for that.
    pub(crate) fn may_hide_throttling(&self) -> bool {
        self.chosen().into_iter().any(|vcpu| self.unrecorded_limit(vcpu).is_some())
    }

    #[inline]
    pub(super) fn timer_fired(&mut self, timer: u64, function: u64) {
        if self.limits.timers.len() < MOST_TIMER_FUNCTIONS {
            self.limits.timers.insert(function, self.now);
        }
        let find = || self.host().function("sched_cfs_period_timer");
        if !self.cgroups.probed && *self.limits.cgroup_timer.get_or_init(find) == Some(function) {
            self.limits.refills.add(timer, self.now);
        }
    }

    pub(super) fn last_realtime_refill(&self) -> Option<Ticks> {
        let find = || self.host().function("sched_rt_period_timer");
        let function = self.limits.realtime_timer.get_or_init(find).as_ref()?;
        self.limits.timers.get(function).copied()
    }

    pub(super) fn cgroup_event(&mut self, decoded: &Decoded<'_>, observer: &mut impl Observer) {
        match *decoded {
            Decoded::NewCgroup(named) if self.cgroups.is_ours(named) => {
                self.cgroups.learn(named);
            }
            Decoded::Attach { pid, to } if self.cgroups.is_ours(to) => {
                self.cut_all_waiters(observer);
                self.machines[self.scope.host].tasks.attach(pid, self.cgroups.learn(to));
            }
            Decoded::Throttle { on, cgroup, cpu, quota } if super::is_plausible(cpu) => {
                self.cut_waiters(cpu, observer);
                if let Some(quota) = quota {
                    self.cgroups.learn_quota(cgroup, quota);
                }
                if !self.limits.blind && !self.cgroups.throttle(on, cgroup, cpu) {
                    self.was_throttled(cgroup, cpu, quota);
                }
            }
            _ => {}
        }
    }

    /// A cgroup has been throttled since before the recording, or since a loss. The kernel lifts
    /// that from the bottom up, so the last one with a quota is the cause.
    #[cold]
    fn was_throttled(&mut self, id: CgroupId, cpu: Cpu, quota: Option<Quota>) {
        let host = &self.machines[self.scope.host];
        let limiting = self.cgroups.find(id).filter(|_| quota.is_some());
        for &vcpu in host.cpu_states.get(cpu.index()).into_iter().flat_map(|cpu| &cpu.waiters) {
            let track = &mut self.tracks[vcpu];
            let cgroup = host.tasks.cgroup(self.vcpu_table[vcpu].thread);
            if !track.realtime && cgroup.is_some_and(|own| self.cgroups.is_within(own, id)) {
                let from = track.wait.here_since.max(self.limits.since);
                reassign(&mut track.held, (from, self.now), |cause| match cause {
                    WaitCause::Throttled(_) if limiting.is_none() => cause,
                    _ => WaitCause::Throttled(Limit::Cgroup(limiting)),
                });
            }
        }
    }

    /// Marks a wait as unknown if a limit may have caused it. Throttling that began before the
    /// recording shows only when it ends, and the end of this wait will not be seen.
    #[cold]
    pub(super) fn doubt_limit(&mut self, vcpu: VcpuIndex) {
        let cgroup = self.host().tasks.cgroup(self.vcpu_table[vcpu].thread);
        let track = &mut self.tracks[vcpu];
        if self.cgroups.probed
            && track.ran_on != Some(track.cpu)
            && cgroup.is_some_and(|cgroup| self.cgroups.is_limited(cgroup))
        {
            let until = self.limits.since.plus(LONGEST_PERIOD);
            reassign(&mut track.held, (self.limits.since, until), |cause| match cause {
                WaitCause::Throttled(_) => cause,
                _ => WaitCause::Unknown,
            });
        }
    }

    /// The host has begun to lose events, or has stopped.
    #[cold]
    pub(super) fn toggle_blindness(&mut self, observer: &mut impl Observer) {
        self.cut_all_waiters(observer);
        for vcpu in self.vcpu_table.all() {
            self.doubt_limit(vcpu);
            self.tracks[vcpu].ran_on = None;
        }
        self.cgroups.forget_throttling();
        (self.limits.blind, self.limits.since) = (!self.limits.blind, self.now);
    }

    fn cut_all_waiters(&mut self, observer: &mut impl Observer) {
        (0..self.host().cpu_states.len() as u32)
            .for_each(|cpu| self.cut_waiters(Cpu(cpu), observer));
    }
}
