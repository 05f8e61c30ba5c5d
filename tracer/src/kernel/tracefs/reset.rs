//! Returning buffers to the kernel's defaults, for good: nothing here is journalled.

use std::path::PathBuf;

use anyhow::Result;

use super::{Control, DynamicKind, Instance, Journal, NameTable, Tracefs, filters};
use crate::kernel::starvation;
use crate::plan::EventName;

/// What `tracer reset` does to one buffer.
pub(crate) struct ResetTarget {
    pub(crate) instance: Instance,
    pub(crate) remove: bool,
    pub(crate) size_kb: Option<u64>,
}

impl Instance {
    /// A setting, unless it is at the kernel's default or cannot be read.
    pub(crate) fn unless_default(&self, file: &Control) -> Result<Option<String>> {
        let default = self.default_of(file)?;
        Ok(self.setting(file).ok().filter(|value| *value != default))
    }

    fn default_of(&self, file: &Control) -> Result<String> {
        Ok(match file {
            _ if *file == Control::TRACER => "nop".into(),
            _ if *file == Control::CLOCK => "local".into(),
            _ if *file == Control::CPU_MASK => cpu_mask("-1", self.cpus()?.len()),
            _ if [Control::MAX_LATENCY, Control::GRAPH_DEPTH].contains(file) => "0".into(),
            _ => String::new(),
        })
    }

    /// Turns the tracer and all events off.
    pub(crate) fn quieten(&self) -> Result<()> {
        self.forget_start();
        self.write(&Control::TRACER, "nop")?;
        self.write(&Control::EVENTS, "")
    }

    /// Leaves only the buffer's size and the trace options as they are.
    fn reset(&self, events: &[EventName]) -> Result<()> {
        self.switch(false)?;
        self.quieten()?;
        self.remove_triggers(events);
        let mut filtered: Vec<_> = events.iter().map(Control::filter).collect();
        filtered.retain(|file| filters::has_filter(&self.path(file)));
        self.clear_filters(&filtered)?;
        for file in [&Control::FUNCTIONS, &Control::SKIPPED_FUNCTIONS] {
            for command in self.lines(file).iter().filter(|line| line.contains(':')) {
                // The count that is left of a command is no part of its name.
                let name =
                    command.split(":unlimited").next().and_then(|c| c.split(":count=").next());
                let _ = self.append(file, &format!("!{}\n", name.unwrap_or(command)));
            }
        }
        let lists = Control::PID_LISTS.into_iter().chain(Control::FUNCTION_LISTS);
        let values = [
            Control::CLOCK,
            Control::CPU_MASK,
            Control::MAX_LATENCY,
            Control::GRAPH_DEPTH,
            Control::ERROR_LOG,
        ];
        for file in lists.chain(values) {
            if self.unless_default(&file)?.is_some() {
                self.write(&file, &self.default_of(&file)?)?;
            }
        }
        self.clear()?;
        self.switch(true)
    }

    pub(super) fn clear_filters(&self, files: &[Control]) -> Result<()> {
        let paths: Vec<_> = files.iter().map(|file| self.path(file)).collect();
        filters::clear_by_system(paths.iter().map(PathBuf::as_path));
        files.iter().try_for_each(|file| self.write(file, "0"))
    }

    /// One trigger may need another's variables, and cannot go before that has.
    pub(crate) fn remove_triggers(&self, events: &[EventName]) {
        let mut left = self.triggers(events);
        loop {
            let before = left.len();
            left.retain(|(event, trigger)| {
                let name = trigger.trim_end_matches(" [active]").trim_end_matches(" [paused]");
                let name = if name.starts_with("hist:") {
                    name
                } else {
                    name.split(" if ").next().unwrap_or(name)
                };
                let name =
                    name.split(":unlimited").next().and_then(|name| name.split(":count=").next());
                self.append(&Control::trigger(event), &format!("!{}", name.unwrap_or(trigger)))
                    .is_err()
            });
            if left.is_empty() || left.len() == before {
                break;
            }
        }
        for (event, trigger) in left {
            log::warn!("cannot remove the trigger \"{trigger}\" from {event}");
        }
    }
}

impl Tracefs {
    /// Resets these buffers, the last first, and undoes what killed tracers have left. Of the
    /// dynamic events, only the `kept` kinds stay.
    pub(crate) fn reset(&self, mut targets: Vec<ResetTarget>, kept: &[DynamicKind]) -> Result<()> {
        starvation::ensure_none()?;
        Journal::recover()?;
        // The instances of a killed tracer have just gone.
        targets.retain(|target| target.instance.exists());
        let claims =
            targets.iter().map(|target| target.instance.claim()).collect::<Result<Vec<_>>>()?;
        let events = self.events()?;
        for ResetTarget { instance, remove, size_kb } in targets.iter().rev() {
            if *remove {
                instance.forget_start();
                instance.remove()?;
                continue;
            }
            instance.reset(&events)?;
            if let Some(kb) = size_kb {
                instance.write(&Control::SIZE_KB, &kb.to_string())?;
            }
        }
        drop(claims);
        // What a killed tracer left in a buffer that somebody else was using can be undone now.
        Journal::recover()?;
        self.remove_dynamic_events(kept);
        NameTable::recover(self)
    }
}

/// A mask for `tracing_cpumask`, from hex digits or `-1`. The kernel wants a comma every 32 bits.
pub(crate) fn cpu_mask(digits: &str, cpus: usize) -> String {
    let all = format!("{:x}{}", (1 << (cpus % 4)) - 1, "f".repeat(cpus / 4));
    let digits = if digits == "-1" { &all } else { digits }.trim_start_matches('0');
    let groups = digits.as_bytes().rchunks(8).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_are_grouped() {
        assert_eq!(cpu_mask("-1", 3), "7");
        assert_eq!(cpu_mask("-1", 36), "f,ffffffff");
        assert_eq!(cpu_mask("0100000001", 64), "1,00000001");
    }
}
