//! What a file of `tracer watch` is about, on the time line.

use foldhash::HashMap;

use crate::base::ids::Pid;
use crate::base::time::Ticks;
use crate::format::private::incident::{IncidentInfo, Stalled};
use crate::timeline::Machine;

#[derive(Clone, Debug, Default)]
pub(crate) struct Incident {
    /// By VMM, the time that it is about.
    pub(super) vms: HashMap<Pid, (Ticks, Ticks)>,
    /// By vCPU thread, in order.
    stalls: HashMap<Pid, Vec<(Ticks, Ticks)>>,
    running: Vec<Pid>,
}

impl Incident {
    pub(super) fn of(host: &Machine) -> Option<Self> {
        let stored: IncidentInfo = host.head().private().flatten().next()?;
        let on_time_line = host.time_line();
        let times = |one: &Stalled| (on_time_line(one.from), on_time_line(one.to));
        let mut stalls = HashMap::<_, Vec<_>>::default();
        stored.vcpus.iter().for_each(|one| stalls.entry(one.pid).or_default().push(times(one)));
        stalls.values_mut().for_each(|own| own.sort_unstable());
        let vms = stored.vms.iter().map(|one| (one.pid, times(one))).collect();
        Some(Self { vms, stalls, running: stored.running })
    }

    /// When eBPF found a vCPU's thread kept from running.
    pub(crate) fn stalls_of(&self, thread: Pid) -> &[(Ticks, Ticks)] {
        self.stalls.get(&thread).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn ran_throughout(&self, thread: Pid) -> bool {
        self.running.contains(&thread)
    }
}
