//! Leaves the exits of the VMs that nobody asked about out of a recording.
//!
//! A filter is run for each event, so it must be short. It names ranges of pids, which hold the other
//! VMs' vCPUs and none of the chosen VMs' threads. Their switches stay, and name them as culprits.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::Capture;
use crate::base::ids::Pid;
use crate::format::catalog::KnownEvent;
use crate::kernel::kvm::Process;
use crate::kernel::system;
use crate::kernel::tracefs::{Control, Settings};
use crate::plan::EventName;

/// With more, those that have the fewest vCPUs are recorded after all.
const MOST_RANGES: usize = 32;

/// A filter that is in force.
pub(super) struct OtherVms {
    chosen_vmms: Vec<Process>,
    /// The threads of the others' vCPUs.
    vcpus: Vec<Pid>,
    ranges: Vec<RangeInclusive<Pid>>,
}

impl Capture {
    /// Returns false if the user has had a say in KVM's events, which then stay as they are.
    pub(crate) fn leave_out(&mut self, vcpus: Vec<Pid>, chosen: &[Pid]) -> Result<bool> {
        let Some(buffer) = self.buffers.first() else { return Ok(false) };
        let mut choices = buffer.plan.events.iter().zip(&buffer.selections);
        if choices.any(|(choice, events)| !choice.optional && events.iter().any(is_of_exit))
            || self.plan.keep
            || !system::has_global_pids()
        {
            return Ok(false);
        }
        let chosen_vmms = chosen.iter().copied().filter_map(Process::with_pid).collect();
        self.other_vms = Some(OtherVms { chosen_vmms, vcpus, ranges: Vec::new() });
        self.filter_exits().map(|()| true)
    }

    /// To be called now and then. A chosen VM's new thread, which may run a vCPU, can get any pid.
    pub(crate) fn renew_filter(&mut self) -> Result<()> {
        let Some(others) = &self.other_vms else { return Ok(()) };
        let is_left_out = |thread: &Pid| others.ranges.iter().any(|range| range.contains(thread));
        if others.chosen_threads().iter().any(is_left_out) { self.filter_exits() } else { Ok(()) }
    }

    fn filter_exits(&mut self) -> Result<()> {
        let Some(others) = &mut self.other_vms else { return Ok(()) };
        let mut kept = others.chosen_threads();
        // The next threads get the pids after this one.
        kept.extend(system::latest_pid());
        others.ranges = ranges(&others.vcpus, &kept);
        let outside = |range: &RangeInclusive<Pid>| {
            format!("(common_pid < {} || common_pid > {})", range.start(), range.end())
        };
        let tests: Vec<_> = others.ranges.iter().map(outside).collect();
        let filter = if tests.is_empty() { "0".into() } else { tests.join(" && ") };
        let buffer = &self.buffers[0];
        let mut settings = Settings { instance: &buffer.instance, journal: &mut self.journal };
        let mut events = buffer.switched(true).into_iter().filter(|event| is_of_exit(event));
        events.try_for_each(|event| settings.set_filter(&Control::filter(event), &filter))
    }
}

impl OtherVms {
    fn chosen_threads(&self) -> Vec<Pid> {
        self.chosen_vmms.iter().flat_map(|vmm| vmm.threads()).collect()
    }
}

/// Whether only a vCPU's own thread has this event. Any thread can raise an interrupt.
fn is_of_exit(event: &EventName) -> bool {
    let kind = KnownEvent::find(&event.system, &event.event).map(|(kind, _)| kind);
    event.system == "kvm" && kind != Some(KnownEvent::InterruptAccepted)
}

/// The fewest ranges that hold the pids of `vcpus`, and none that is `kept`.
fn ranges(vcpus: &[Pid], kept: &[Pid]) -> Vec<RangeInclusive<Pid>> {
    let mut all: Vec<_> = kept.iter().map(|&pid| (pid, true)).collect();
    all.extend(vcpus.iter().filter(|pid| !kept.contains(pid)).map(|&pid| (pid, false)));
    all.sort_unstable();
    let mut runs: Vec<_> = all.chunk_by(|a, b| a.1 == b.1).filter(|run| !run[0].1).collect();
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    runs.iter().take(MOST_RANGES).map(|run| run[0].0..=run[run.len() - 1].0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_ends_at_each_thread_that_is_kept() {
        let pids = |all: &[i32]| all.iter().copied().map(Pid).collect::<Vec<_>>();
        let found = ranges(&pids(&[900, 5, 7, 40, 41, 300, 950]), &pids(&[20, 21, 500, 950]));
        assert_eq!(found, [Pid(40)..=Pid(300), Pid(5)..=Pid(7), Pid(900)..=Pid(900)]);
    }
}
