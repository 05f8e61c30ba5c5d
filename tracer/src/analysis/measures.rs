//! The vCPUs' states, and the exits, wake-ups and requests over time: what a page and a diff show
//! beside the findings.

use foldhash::HashMap;

use super::io::{CountedRequest, RowKey};
use super::latency::EndedWakeup;
use super::overview::Listener;
use crate::base::ids::{MachineIndex, VcpuIndex, VmIndex};
use crate::base::slot;
use crate::model::names::ExitReason;
use crate::model::series::Series;
use crate::model::state::{Exit, Slice, StateKind};
use crate::model::stats::{Amount, Histogram, TimeTotals};
use crate::model::{HostModel, Observer};

/// Into how many parts a recording is cut at most, to see how much a measure varies within it.
pub(crate) const PARTS: u64 = 16;

/// Each is by when it began.
#[derive(Default)]
pub(crate) struct Measures {
    /// By vCPU.
    pub(crate) states: Vec<TimeTotals<StateKind>>,
    /// Without halts, with their time on a CPU.
    pub(crate) exits: HashMap<(Option<VmIndex>, ExitReason), Series<Amount, PARTS>>,
    pub(crate) exit_lengths: HashMap<Option<VmIndex>, Histogram>,
    pub(crate) wakeups: HashMap<MachineIndex, Series<Histogram, PARTS>>,
    pub(crate) requests: HashMap<RowKey, Series<Histogram, PARTS>>,
}

impl Observer for Measures {
    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        slot(&mut self.states, vcpu.get()).add(slice.state.kind(), slice.length());
    }

    #[inline]
    fn exit(&mut self, vm: Option<VmIndex>, exit: &Exit) {
        if exit.reason.is_halt {
            return;
        }
        *self.exits.entry((vm, exit.reason)).or_default().at(exit.time) +=
            &Amount { time: exit.on_cpu, count: 1 };
        if exit.complete {
            self.exit_lengths.entry(vm).or_default().add(exit.on_cpu, 1);
        }
    }
}

impl Listener for Measures {
    #[inline]
    fn wakeup(&mut self, wakeup: &EndedWakeup) {
        self.wakeups.entry(wakeup.machine).or_default().at(wakeup.start).add(wakeup.latency, 1);
    }

    #[inline]
    fn request(
        &mut self,
        _: &HostModel<'_>,
        &CountedRequest { request, row, .. }: &CountedRequest<'_>,
    ) {
        self.requests.entry(row).or_default().at(request.start()).add(request.length(), 1);
    }
}
