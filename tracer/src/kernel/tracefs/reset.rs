//! Returning buffers to the kernel's defaults, for good: nothing here is journalled.

use anyhow::Result;

use super::{Instance, Tracefs};
use crate::plan::EventName;

pub(crate) const PID_LISTS: [&str; 4] =
    ["set_event_pid", "set_event_notrace_pid", "set_ftrace_pid", "set_ftrace_notrace_pid"];
pub(crate) const FUNCTION_LISTS: [&str; 4] =
    ["set_ftrace_filter", "set_ftrace_notrace", "set_graph_function", "set_graph_notrace"];

impl Instance {
    /// Turns the tracer and all events off, and empties the buffer.
    pub(crate) fn quieten(&self) -> Result<()> {
        self.write("current_tracer", "nop")?;
        self.write("set_event", "")?;
        self.clear()
    }

    /// Leaves only the buffer's size and the trace options as they are.
    pub(crate) fn reset(&self, events: &[EventName]) -> Result<()> {
        self.switch(false)?;
        self.quieten()?;
        self.remove_triggers(events);
        for (event, _) in self.filters(events) {
            self.write(&event.file("filter"), "0")?;
        }
        for file in ["set_ftrace_filter", "set_ftrace_notrace"] {
            for command in self.lines(file).iter().filter(|line| line.contains(':')) {
                // The count that is left of a command is no part of its name.
                let name =
                    command.split(":unlimited").next().and_then(|c| c.split(":count=").next());
                let _ = self.append(file, &format!("!{}\n", name.unwrap_or(command)));
            }
        }
        let every_cpu = cpu_mask("-1", self.cpus()?.len());
        let lists = PID_LISTS.into_iter().chain(FUNCTION_LISTS).map(|file| (file, ""));
        let values = [
            ("trace_clock", "local"),
            ("tracing_cpumask", &every_cpu),
            ("tracing_max_latency", "0"),
            ("max_graph_depth", "0"),
            ("error_log", ""),
        ];
        for (file, value) in lists.chain(values) {
            if self.setting(file).is_ok_and(|old| old != value) {
                self.write(file, value)?;
            }
        }
        self.clear()?;
        self.switch(true)
    }

    /// One trigger may need another's variables, and cannot go before that has.
    fn remove_triggers(&self, events: &[EventName]) {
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
                self.append(&event.file("trigger"), &format!("!{}", name.unwrap_or(trigger)))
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
    /// Removes every kprobe, uprobe, event probe and synthetic event that is not in use.
    pub(crate) fn remove_dynamic_events(&self) {
        let top = self.top();
        // A later one may be built on an earlier one.
        for line in top.lines("dynamic_events").iter().rev() {
            let name = line.split_whitespace().next().and_then(|first| first.split_once(':'));
            let _ = top.append("dynamic_events", &format!("-:{}\n", name.unwrap_or_default().1));
        }
        for line in top.lines("dynamic_events") {
            log::warn!("this dynamic event is in use, and stays: {line}");
        }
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
