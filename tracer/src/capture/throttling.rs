//! Adds events for the throttling of cgroups to a recording, where the kernel allows that.

use anyhow::Result;
use log::debug;

use super::{Capture, Purpose};
use crate::base::ids::Pid;
use crate::format::private::tasks::PROBE_SYSTEM;
use crate::kernel::cgroup::throttling_probes;
use crate::kernel::tracefs::{Control, Settings};
use crate::plan::EventName;

impl Capture {
    /// This comes before all other changes, since a probe cannot be removed until it is disabled.
    /// Returns the events.
    pub(super) fn define_throttling_probes(&mut self, purpose: Purpose) -> Vec<EventName> {
        if !self.plan.trace_throttling || purpose != Purpose::Record || self.plan.keep {
            return Vec::new();
        }
        let top = self.tracefs.top();
        let mut define = || -> Result<Vec<EventName>> {
            let mut events = Vec::new();
            for (name, definition) in throttling_probes()? {
                let event = EventName { system: PROBE_SYSTEM.into(), event: name.into() };
                if !top.has(&Control::format(&event)) {
                    let mut settings = Settings { instance: &top, journal: &mut self.journal };
                    settings.add_kprobe(&format!("{PROBE_SYSTEM}/{name}"), &definition)?;
                }
                events.push(event);
            }
            Ok(events)
        };
        define()
            .inspect_err(|error| debug!("cannot trace throttling: {error:#}"))
            .unwrap_or_default()
    }

    /// `command` is the task of `-F`.
    pub(super) fn enable_throttling_probes(&mut self, events: &[EventName], command: Option<Pid>) {
        let (Some(buffer), [_, ..]) = (self.buffers.first(), events) else { return };
        // Any task on any CPU can cause these events. With a pid or CPU filter only some would be
        // recorded, which would mislead.
        if command.is_some() || !buffer.plan.pids.is_empty() || buffer.plan.cpu_mask.is_some() {
            return;
        }
        let enable =
            |event: &EventName| buffer.instance.append(&Control::EVENTS, &format!("{event}\n"));
        let enabled = events.iter().try_for_each(enable);
        self.traces_throttling =
            enabled.inspect_err(|error| debug!("cannot trace throttling: {error:#}")).is_ok();
    }
}
