//! Where the map's facts come from: eBPF as far as it works, and polling for the rest.

use anyhow::Result;
use log::{debug, warn};

use crate::format::ids::Pid;
use crate::kernel::kvm::{self, Notice, Probes, Vmm, Watch};

pub(super) struct Source {
    probes: Option<Probes>,
    watch: Option<Watch>,
    wants_notices: bool,
    /// How many of the modules that the probes read were loaded when the probes were.
    modules: usize,
}

impl Source {
    pub(super) fn for_surveys() -> Self {
        Self::open_or_warn(false)
    }

    pub(super) fn with_notices() -> Self {
        Self::open_or_warn(true)
    }

    fn open_or_warn(wants_notices: bool) -> Self {
        let (source, outcome) = Self::open(wants_notices);
        if let Err(reason) = outcome {
            let verb = if wants_notices { "polling" } else { "reading" };
            let way = match source.probes {
                Some(_) => "for changes",
                None if kvm::sees_every_process() => "procfs and debugfs without eBPF",
                None => "procfs without eBPF, which shows only this user's VMs",
            };
            warn!("{verb} {way}: {reason:#}");
        }
        source
    }

    /// As good a source as can be had, and the reason if it is not the best.
    fn open(wants_notices: bool) -> (Self, Result<()>) {
        let modules = Probes::modules_present();
        let mut source = Self { probes: None, watch: None, wants_notices, modules };
        let outcome = Probes::load().and_then(|probes| {
            let probes = source.probes.insert(probes);
            source.watch = wants_notices.then(|| probes.watch()).transpose()?;
            Ok(())
        });
        (source, outcome)
    }

    /// A source that sees more than this one, if a module has been loaded since this one was
    /// opened. `vhost_vsock` often comes only with the first VM that uses it.
    pub(super) fn renewed(&mut self) -> Option<Self> {
        let modules = Probes::modules_present();
        if modules <= std::mem::replace(&mut self.modules, modules) {
            return None;
        }
        let (source, outcome) = Self::open(self.wants_notices);
        outcome.inspect_err(|reason| debug!("still no new eBPF: {reason:#}")).ok()?;
        Some(source)
    }

    pub(super) fn name(&self) -> &'static str {
        if self.probes.is_some() { "ebpf" } else { "procfs" }
    }

    /// `None` if changes have to be polled for.
    pub(super) fn watch(&self) -> Option<&Watch> {
        self.watch.as_ref()
    }

    /// The VMs of one process, or all.
    pub(super) fn survey(&self, only: Option<Pid>) -> Result<Vec<Vmm>> {
        let Some(probes) = &self.probes else {
            let mut vmms = kvm::survey_without_ebpf();
            vmms.retain(|vmm| only.is_none_or(|pid| pid == vmm.pid()));
            return Ok(vmms);
        };
        probes.survey(only)
    }

    pub(super) fn notices(&mut self) -> Vec<Notice> {
        if let Some(probes) = &mut self.probes {
            probes.flush_log();
        }
        self.watch.as_mut().map(Watch::notices).unwrap_or_default()
    }
}
