//! Adds our own events to a recording, where the kernel allows that: for the throttling of cgroups,
//! for their limits on I/O, for page faults, for writes to taps, and for interrupts on arm64.

use anyhow::{Result, anyhow};
use log::debug;

use super::{Capture, Purpose};
use crate::base::ids::Pid;
use crate::format::private::tasks::PROBE_SYSTEM;
use crate::kernel::arch;
use crate::kernel::cgroup::throttling_probes;
use crate::kernel::disks::limit_probe;
use crate::kernel::faults::fault_probes;
use crate::kernel::kvm::{interrupt_probe, tap_probe};
use crate::kernel::tracefs::{Control, Kprobe, Settings};
use crate::plan::{Detail, EventName};

/// The events that have been defined, and are not yet enabled.
#[derive(Default)]
pub(super) struct DefinedProbes {
    /// Both of them, or none.
    throttling: Vec<EventName>,
    /// Each with its filter.
    others: Vec<(EventName, Option<&'static str>)>,
}

impl Capture {
    /// This comes before all other changes, since a probe cannot be removed until it is disabled.
    pub(super) fn define_probes(&mut self, purpose: Purpose) -> DefinedProbes {
        let mut defined = DefinedProbes::default();
        if self.plan.detail == Detail::Events || purpose != Purpose::Record || self.plan.keep {
            return defined;
        }
        let both =
            throttling_probes().and_then(|both| both.iter().map(|one| self.define(one)).collect());
        match both {
            Ok(events) => defined.throttling = events,
            Err(error) => debug!("cannot trace throttling: {error:#}"),
        }
        let mut probes = Vec::new();
        if self.plan.detail >= Detail::Io {
            let probe = limit_probe().inspect_err(|error| debug!("cannot trace io.max: {error:#}"));
            probes.extend(probe);
        }
        if matches!(self.plan.detail, Detail::Io | Detail::Causes) && !arch::TRACES_INTERRUPTS {
            let probe = interrupt_probe();
            probes.extend(probe.inspect_err(|error| debug!("cannot trace interrupts: {error:#}")));
        }
        if self.plan.detail >= Detail::Stalls {
            let all = fault_probes(self.plan.detail == Detail::Stalls);
            probes.extend(
                all.inspect_err(|error| debug!("cannot trace faults: {error:#}"))
                    .unwrap_or_default(),
            );
        }
        if self.plan.detail == Detail::Stalls {
            probes.push(tap_probe());
        }
        for probe in probes {
            match self.define(&probe) {
                Ok(event) => defined.others.push((event, probe.filter)),
                Err(error) => debug!("cannot trace {}: {error:#}", probe.event),
            }
        }
        defined
    }

    fn define(&mut self, probe: &Kprobe) -> Result<EventName> {
        // Beside other recordings, nothing is shared: whoever ends first would have to leave it.
        let system = match self.plan.detail {
            Detail::Stalls | Detail::Causes => format!("{PROBE_SYSTEM}_{}", std::process::id()),
            _ => PROBE_SYSTEM.into(),
        };
        let (top, name) = (self.tracefs.top(), format!("{system}/{}", probe.event));
        let event = EventName { system, event: probe.event.into() };
        let mut outcome = Err(anyhow!("no function is named"));
        if top.has(&Control::format(&event)) {
            outcome = Ok(());
        }
        let mut settings = Settings { instance: &top, journal: &mut self.journal };
        for function in probe.functions {
            outcome = outcome
                .or_else(|_| settings.add_kprobe(&name, &format!("{function} {}", probe.fields)));
        }
        outcome.map(|()| event)
    }

    /// `command` is the task of `-F`.
    pub(super) fn enable_probes(&mut self, defined: &DefinedProbes, command: Option<Pid>) {
        let Some(buffer) = self.buffers.first() else { return };
        // Any task on any CPU can cause these events. With a pid or CPU filter only some would be
        // recorded, which would mislead.
        if command.is_some() || !buffer.plan.pids.is_empty() || buffer.plan.cpu_mask.is_some() {
            return;
        }
        let instance = &buffer.instance;
        let enable = |event: &EventName, filter: Option<&str>| {
            let filtered =
                filter.map_or(Ok(()), |filter| instance.write(&Control::filter(event), filter));
            let enabled =
                filtered.and_then(|()| instance.append(&Control::EVENTS, &format!("{event}\n")));
            enabled.inspect_err(|error| debug!("cannot trace {event}: {error:#}")).is_ok()
        };
        self.traces_throttling = !defined.throttling.is_empty()
            && defined.throttling.iter().all(|event| enable(event, None));
        for (event, filter) in &defined.others {
            enable(event, *filter);
        }
    }
}
