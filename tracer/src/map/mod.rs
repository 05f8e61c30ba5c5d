//! The continuous map: which host thread is which vCPU of which VM.
//!
//! A *survey* reads the whole truth from the kernel. *Notices* from probes on rare events keep the
//! map true between surveys, so nothing runs while guests merely enter and exit.

mod culprits;
mod event;
mod follow;
mod http;
mod metrics;
mod rates;
mod source;
mod stalls;
mod state;
mod view;

use std::time::Duration;

use anyhow::Result;

use crate::kernel::kvm::MonoTime;
use crate::kernel::stalls::Extra;

pub(crate) use event::{MapEvent, MapEventKind};
pub(crate) use follow::{Monitor, follow};
pub(crate) use http::{listen, parse_address, serve};
pub(crate) use metrics::{MetricsText, escaped, vm_labels, with_label};
pub(crate) use rates::{Held, Rates, SortKey, VcpuRates, VmRates, rates, sort};
pub(crate) use stalls::{LOSS_NAMES, LongStall, StallMeter, VmAccount};
pub(crate) use view::{Identity, TscView, View};

use source::VmSource;
use state::Map;

/// Looks at the whole host, each time that it is asked to.
pub(crate) struct HostScanner {
    source: VmSource,
    map: Map,
    meter: Option<StallMeter>,
}

impl HostScanner {
    /// Warns if it has to do without eBPF.
    pub(crate) fn new() -> Self {
        Self { source: VmSource::for_surveys(), map: Map::default(), meter: None }
    }

    /// From now on, views say how long each vCPU has been kept from running. Warns if they cannot.
    pub(crate) fn measure_stalls(&mut self) {
        /// Short breaks do not end a stall that has lasted this long.
        const LONG: Duration = Duration::from_millis(50);

        // Without any eBPF, the user has been warned already.
        if self.source.has_probes() {
            let meter = StallMeter::start(LONG, Extra::Culprits);
            self.meter =
                meter.inspect_err(|error| log::warn!("stalls are not shown: {error:#}")).ok();
        }
    }

    pub(crate) fn view(&mut self) -> Result<View> {
        if let Some(better) = self.source.renewed() {
            self.source = better;
        }
        self.map.reconcile(None, self.source.survey(None)?, MonoTime::now());
        let has_changed = !self.map.take_events().is_empty();
        let mut view = View::of(&self.map, self.source.name());
        if let Some(meter) = &mut self.meter {
            if has_changed {
                meter.follow(&self.map, &self.source)?;
            }
            meter.look();
            view.taken = MonoTime::now();
            for vcpu in view.vms.iter_mut().flat_map(|vm| &mut vm.vcpus) {
                vcpu.stalls = vcpu.tid.and_then(|tid| meter.stalls_of(tid, vcpu.cpu));
            }
            meter.forget_culprits();
        }
        Ok(view)
    }
}
