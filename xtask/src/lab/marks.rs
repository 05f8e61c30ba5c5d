//! Reads what `tests/src/bin/marker.rs` leaves in a trace.

use anyhow::{Context, Result};

/// The event that a mark is.
pub const EVENT: &str = "sys_enter_fadvise64";

/// One mark.
#[derive(Clone, Debug)]
pub struct Mark {
    /// The instance that it is in.
    pub instance: String,
    /// The pid that the report shows.
    pub pid: u64,
    /// The tag of its step.
    pub tag: u64,
    /// How many marks its step had left before.
    pub number: u64,
    /// The time since its step began.
    pub micros: u64,
    /// The pid that the task had in its own eyes.
    pub own_pid: u64,
}

/// The marks in the output of `report -R`, ours or stock's.
pub fn parse(report: &str) -> Result<Vec<Mark>> {
    let lines = report.lines().filter(|line| line.contains(&format!(" {EVENT}:")));
    lines.map(|line| parse_line(line).with_context(|| format!("not a mark: {line}"))).collect()
}

/// The pid of the task that a line of a report belongs to.
pub fn pid_of(line: &str) -> Option<u64> {
    line.split_once(" [")?.0.trim_end().rsplit_once('-')?.1.parse().ok()
}

/// The value of a numeric field in a line of `report -R`.
pub fn field(line: &str, name: &str) -> Option<u64> {
    let value = line.split_once(&format!(" {name}="))?.1.split(' ').next()?;
    value.strip_prefix("0x").map_or(value.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

fn parse_line(line: &str) -> Option<Mark> {
    Some(Mark {
        instance: line.split_once(':')?.0.trim().into(),
        pid: pid_of(line)?,
        tag: field(line, "fd")?.checked_sub(1000)?,
        number: field(line, "offset")?,
        micros: field(line, "len")?,
        own_pid: field(line, "advice")?,
    })
}
