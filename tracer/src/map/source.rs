//! Where the map's facts come from: eBPF as far as it works, and polling for the rest.

use anyhow::{Result, bail};
use log::{debug, warn};

use crate::base::ids::Pid;
use crate::kernel::kvm::{self, MapProbes, Notice, VmWatch, Vmm};
use crate::kernel::{bpf, features};

pub(super) struct VmSource {
    probes: Option<MapProbes>,
    watch: Option<VmWatch>,
    wants_notices: bool,
    /// How many of the modules that the probes read were loaded when the probes were.
    modules: usize,
    /// Why there are no probes or no notices.
    failure: Option<String>,
}

impl VmSource {
    pub(super) fn for_surveys() -> Self {
        Self::open_or_warn(false)
    }

    pub(super) fn with_notices() -> Self {
        Self::open_or_warn(true)
    }

    fn open_or_warn(wants_notices: bool) -> Self {
        let source = Self::open(wants_notices);
        if let Some(reason) = &source.failure
            && !source.misses_vms()
        {
            let verb = if wants_notices { "polling" } else { "reading" };
            let way = match source.probes {
                Some(_) => "for changes",
                None if kvm::sees_every_process() => "procfs and debugfs without eBPF",
                None => "procfs without eBPF, which shows only this user's VMs",
            };
            warn!("{verb} {way}: {reason}");
        }
        source
    }

    /// As good a source as can be had.
    fn open(wants_notices: bool) -> Self {
        let modules = MapProbes::modules_present();
        let mut source = Self { probes: None, watch: None, wants_notices, modules, failure: None };
        let outcome = MapProbes::load().and_then(|probes| {
            let probes = source.probes.insert(probes);
            if wants_notices {
                source.watch = Some(probes.watch()?);
            }
            Ok(())
        });
        source.failure = outcome.err().map(|reason| format!("{reason:#}"));
        source
    }

    /// A source that sees more than this one, if a module has been loaded since this one was
    /// opened. `vhost_vsock` often comes only with the first VM that uses it.
    pub(super) fn renewed(&mut self) -> Option<Self> {
        let modules = MapProbes::modules_present();
        if modules <= std::mem::replace(&mut self.modules, modules) {
            return None;
        }
        let source = Self::open(self.wants_notices);
        if source.probes.is_some() && (source.watch.is_some() || self.watch.is_none()) {
            return Some(source);
        }
        debug!("still no new eBPF: {}", source.failure.unwrap_or_default());
        None
    }

    /// Whether there may be VMs that we are meant to see and cannot. A process that is given the
    /// right to eBPF, as the service is, is there to map the whole host and not its user's VMs.
    fn misses_vms(&self) -> bool {
        self.probes.is_none()
            && !kvm::sees_every_process()
            && bpf::is_permitted()
            && features::has_driver("kvm")
    }

    pub(super) fn has_probes(&self) -> bool {
        self.probes.is_some()
    }

    pub(super) fn ignore_tsc(&mut self) {
        self.watch.iter_mut().for_each(VmWatch::ignore_tsc);
    }

    pub(super) fn name(&self) -> &'static str {
        if self.probes.is_some() { "ebpf" } else { "procfs" }
    }

    /// `None` if changes have to be polled for.
    pub(super) fn watch(&self) -> Option<&VmWatch> {
        self.watch.as_ref()
    }

    /// Whether a survey of one process costs less than a whole one.
    pub(super) fn can_survey_one(&self) -> bool {
        self.probes.as_ref().is_some_and(MapProbes::can_survey_one)
    }

    /// The VMs of one process, or all.
    pub(super) fn survey(&self, only: Option<Pid>) -> Result<Vec<Vmm>> {
        // If a module has just come, the next renewal may bring the probes.
        if self.misses_vms() && MapProbes::modules_present() <= self.modules {
            // The reason may have changed since the start, as when KVM was not loaded then.
            let reason = MapProbes::load().err().map(|reason| format!("{reason:#}"));
            bail!(
                "cannot see this host's VMs: {}. Without eBPF, tracer needs root, or \
                 CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
                reason.or(self.failure.clone()).unwrap_or_default()
            );
        }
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
        self.watch.as_mut().map(VmWatch::notices).unwrap_or_default()
    }
}
