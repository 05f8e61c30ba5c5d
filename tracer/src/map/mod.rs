//! The continuous map: which host thread is which vCPU of which VM.
//!
//! A *survey* reads the whole truth from the kernel. *Notices* from probes on rare events keep the
//! map true between surveys, so nothing runs while guests merely enter and exit.

mod event;
mod follow;
mod http;
mod metrics;
mod rates;
mod source;
mod state;
mod view;

use anyhow::Result;

use crate::kernel::kvm::MonoTime;

pub(crate) use event::{MapEvent, MapEventKind};
pub(crate) use follow::follow;
pub(crate) use http::{listen, parse_address};
pub(crate) use rates::{Rates, SortKey, VmRates, rates, sort};
pub(crate) use view::{TscView, View};

use source::VmSource;
use state::Map;

/// Looks at the whole host, each time that it is asked to.
pub(crate) struct HostScanner {
    source: VmSource,
    map: Map,
}

impl HostScanner {
    /// Warns if it has to do without eBPF.
    pub(crate) fn new() -> Self {
        Self { source: VmSource::for_surveys(), map: Map::default() }
    }

    pub(crate) fn view(&mut self) -> Result<View> {
        if let Some(better) = self.source.renewed() {
            self.source = better;
        }
        self.map.reconcile(None, self.source.survey(None)?, MonoTime::now());
        self.map.take_events();
        Ok(View::of(&self.map, self.source.name()))
    }
}
