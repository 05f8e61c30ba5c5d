//! Shows the `log` crate's messages on standard error.

use std::io::Write;
use std::sync::{Mutex, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::base::text::printable;

/// trace-cmd's `--verbose[=LEVEL]`.
#[derive(clap::Args)]
pub(in crate::cli) struct Verbosity {
    /// Say more, or less: none, crit, err, warn, info, debug, all, or 0 to 6
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true,
          default_missing_value = "debug", value_parser = parse_level)]
    verbose: Option<LevelFilter>,
}

impl Verbosity {
    pub(in crate::cli) fn apply(&self) {
        if let Some(level) = self.verbose {
            log::set_max_level(level);
        }
    }
}

pub(in crate::cli) fn parse_level(name: &str) -> Result<LevelFilter, String> {
    Ok(match name.trim().to_ascii_lowercase().as_str() {
        "none" | "0" => LevelFilter::Off,
        "crit" | "critical" | "1" | "err" | "error" | "2" => LevelFilter::Error,
        "warn" | "warning" | "3" => LevelFilter::Warn,
        "info" | "4" => LevelFilter::Info,
        "debug" | "5" => LevelFilter::Debug,
        "all" | "6" => LevelFilter::Trace,
        _ => return Err("use none, crit, err, warn, info, debug, all, or 0 to 6".into()),
    })
}

pub(in crate::cli) fn install() {
    // This fails only if a program that embeds us has a logger of its own, which then serves.
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// Prints a message that may hold a stranger's text. Its later lines are indented, so that none
/// can pass for a message of its own.
pub(in crate::cli) fn say(label: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    write(&format!("tracer: {label}{}\n", lines.join("\n  ")), None);
}

/// Prints lines of a summary.
pub(in crate::cli) fn say_plainly(lines: &[String]) {
    write(&lines.iter().map(|line| printable(line) + "\n").collect::<String>(), None);
}

/// Keeps a line below all messages, or takes it away if it is empty. For a terminal only.
pub(in crate::cli) fn set_status(status: &str) {
    write("", Some(status));
}

fn write(text: &str, new_status: Option<&str>) {
    static STATUS: Mutex<String> = Mutex::new(String::new());
    let mut status = STATUS.lock().unwrap_or_else(PoisonError::into_inner);
    let erase = if status.is_empty() { "" } else { "\r\x1b[K" };
    if let Some(new) = new_status {
        // The cursor goes back, so that a command's output takes the line over.
        *status = if new.is_empty() { String::new() } else { format!("{new}\r") };
    }
    // With standard error gone there is nobody left to tell.
    let _ = std::io::stderr().write_all([erase, text, &status].concat().as_bytes());
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // The libraries' own chatter is for `--verbose=all`.
        let ours = !metadata.target().starts_with("aya") && !metadata.target().starts_with("mio");
        metadata.level() <= log::max_level() && (ours || log::max_level() == LevelFilter::Trace)
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let label = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                Level::Info | Level::Debug | Level::Trace => "",
            };
            say(label, &record.args().to_string());
        }
    }

    fn flush(&self) {}
}
