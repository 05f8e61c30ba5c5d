//! Keeps the readers' own work out of the trace, which it would otherwise feed.
//!
//! The kernel's list of pids to leave out would also hide the interrupts that land on a reader, and
//! the switches between two of them. So this takes filters, and leaves out only what a reader does
//! itself, and only of the events that no analysis needs.

use std::collections::BTreeMap;

use anyhow::Result;

use super::apply::lines;
use crate::base::ids::Pid;
use crate::format::event::{IN_HARD_IRQ, IN_SOFT_IRQ};
use crate::format::private::tasks::PROBE_SYSTEM;
use crate::kernel::tracefs::{Control, Instance, Settings};
use crate::plan::EventName;

/// These say what each CPU is doing. A reader causes a few of them each time it wakes, and no more.
const NEVER_HIDDEN: [&str; 9] =
    ["cgroup", "ftrace", "irq", "irq_vectors", "kvm", "sched", "task", "timer", PROBE_SYSTEM];

/// What a filter file holds when there is no filter.
const NO_FILTER: &str = "0";

/// The files that hide the readers, each with what it held before.
#[derive(Default)]
pub(super) struct Hidden(Vec<(Instance, Control, String)>);

impl Hidden {
    pub(super) fn hide(
        &mut self,
        mut settings: Settings<'_>,
        readers: &[Pid],
        has_tracer: bool,
    ) -> Result<()> {
        let (Some(first), Some(last)) = (readers.iter().min(), readers.iter().max()) else {
            return Ok(());
        };
        // A list of each reader would not fit a filter on a large host.
        let others = format!(
            "common_pid < {first} || common_pid > {last} || common_flags & {} || !(COMM ~ \"tracer-*\")",
            IN_HARD_IRQ | IN_SOFT_IRQ
        );
        let instance = settings.instance;
        let mut systems = BTreeMap::<String, Vec<EventName>>::new();
        for event in instance.enabled_events()? {
            if !NEVER_HIDDEN.contains(&event.system.as_str()) {
                systems.entry(event.system.clone()).or_default().push(event);
            }
        }
        for (system, events) in systems {
            for file in filter_files(instance, &system, &events)? {
                let old = instance.setting(&file)?;
                let new = if old == NO_FILTER {
                    others.clone()
                } else {
                    format!("({old}) && ({others})")
                };
                match settings.set_filter(&file, &new) {
                    Ok(()) => self.0.push((instance.clone(), file, old)),
                    // The user's own filter may leave no room. Then the readers show.
                    Err(_) => instance.write(&file, &old)?,
                }
            }
        }
        let file = Control::HIDDEN_FUNCTION_PIDS;
        if has_tracer {
            settings.set_if_present(&file, &lines(readers))?;
            self.0.push((instance.clone(), file, String::new()));
        }
        Ok(())
    }

    /// For a machine that stays set up: the readers' pids will be somebody else's.
    pub(super) fn undo(&mut self) {
        for (instance, file, old) in self.0.drain(..) {
            let _ = instance.write(&file, &old);
        }
    }
}

/// Clearing a filter waits for every CPU, so one for the whole system is far quicker than one for
/// each event. But it replaces those that any of its events have.
fn filter_files(instance: &Instance, system: &str, enabled: &[EventName]) -> Result<Vec<Control>> {
    let is_filtered = |event: &EventName| {
        instance.setting(&Control::filter(event)).is_ok_and(|old| old != NO_FILTER)
    };
    if enabled.len() > 1 && !instance.events_of(system)?.iter().any(is_filtered) {
        return Ok(vec![Control::system_filter(system)]);
    }
    Ok(enabled.iter().map(Control::filter).collect())
}
