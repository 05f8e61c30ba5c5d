//! What `check`, `steal`, `exits`, `latency` and `export` share.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use crate::format::text::printable;
use crate::timeline::Recording;

/// The width that prose is wrapped to.
const PAGE_WIDTH: usize = 100;

/// The machine that the others are guests of, or else the first that was given.
pub(in crate::cli) fn host_of(recording: &Recording) -> usize {
    let machines = recording.machines();
    let with_guests = machines.iter().find_map(|machine| machine.host());
    let naming_guests = || machines.iter().position(|m| m.head().guests().next().is_some());
    with_guests.or_else(naming_guests).unwrap_or(0)
}

pub(in crate::cli) fn parse_hertz(text: &str) -> Result<u64, String> {
    let hertz = text.trim().parse().ok().filter(|&hertz| hertz > 0);
    hertz.ok_or_else(|| "give the clock's rate in hertz, such as 2400000000".into())
}

pub(in crate::cli) fn print_json(value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)?;
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

/// `label` and then `text`, which may be a stranger's, wrapped and indented to start below itself.
pub(in crate::cli) fn paragraph(label: &str, text: &str) -> String {
    let indent = label.chars().count();
    let (mut out, mut column) = (label.to_owned(), indent);
    for word in printable(text).split(' ') {
        let width = word.chars().count();
        if column > indent && column + 1 + width > PAGE_WIDTH {
            out += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            out.push(' ');
            column += 1;
        }
        out += word;
        column += width;
    }
    out + "\n"
}
