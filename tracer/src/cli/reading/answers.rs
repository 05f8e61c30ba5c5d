//! What `why`, `check`, `steal`, `exits`, `latency` and `export` share.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::input;
use crate::cli::support::prose::paragraph;

use crate::base::json;

use crate::base::time::{Nanos, Ticks};
use crate::cli::support::progress::Progress;
use crate::model::quality::DataQuality;
use crate::model::{AnalysisScope, HostModel, HostRecording, Observer};
use crate::timeline::Seconds;

/// The files, VMs and times that a question is about.
#[derive(clap::Args)]
pub(in crate::cli) struct ScopeFlags {
    /// The host's file
    #[arg(default_value = input::DEFAULT_FILE)]
    pub(in crate::cli) host: PathBuf,
    /// Guests' files. Those that are not given are found beside the host's
    #[arg(value_name = "GUEST")]
    guests: Vec<PathBuf>,
    #[command(flatten)]
    question: QuestionFlags,
}

impl ScopeFlags {
    pub(in crate::cli) fn open(&self) -> Result<HostRecording> {
        self.question.open(&[std::slice::from_ref(&self.host), &self.guests].concat())
    }
}

impl std::ops::Deref for ScopeFlags {
    type Target = QuestionFlags;

    fn deref(&self) -> &QuestionFlags {
        &self.question
    }
}

/// The same without the files.
#[derive(clap::Args)]
pub(in crate::cli) struct QuestionFlags {
    /// Only this VM, by its name or its VMM's pid. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    pub(super) vm: Vec<String>,
    /// From this time on, as `tracer report` shows it
    #[arg(long, value_name = "SECONDS")]
    pub(in crate::cli) from: Option<Seconds>,
    /// Up to this time
    #[arg(long, value_name = "SECONDS")]
    pub(in crate::cli) to: Option<Seconds>,
    /// The clock's rate, for files that hold cycles
    #[arg(long, value_name = "HZ", value_parser = parse_hertz)]
    ts2secs: Option<u64>,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl QuestionFlags {
    /// The first of `paths` is the host's file.
    pub(super) fn open(&self, paths: &[PathBuf]) -> Result<HostRecording> {
        HostRecording::new(input::open(paths, true)?, paths.len(), self.ts2secs)
    }

    pub(super) fn has_range(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    /// Whether any flag is about the times in a file.
    pub(super) fn names_times(&self) -> bool {
        self.has_range() || self.ts2secs.is_some()
    }

    pub(in crate::cli) fn scope<'a>(&self, files: &'a HostRecording) -> Result<AnalysisScope<'a>> {
        files.scope(self.from, self.to, &self.vm)
    }

    /// Prints an answer. If the files were damaged, that is then an error.
    pub(in crate::cli) fn answer(
        &self,
        model: HostModel<'_>,
        (report, quality): (&impl Serialize, &DataQuality),
        text: impl FnOnce() -> String,
    ) -> Result<ExitCode> {
        self.answer_without_heading(model, (report, quality), || {
            format!("{}\n{}", heading(quality), text())
        })
    }

    pub(super) fn answer_without_heading(
        &self,
        model: HostModel<'_>,
        (report, quality): (&impl Serialize, &DataQuality),
        text: impl FnOnce() -> String,
    ) -> Result<ExitCode> {
        if self.json {
            print_json(report)?;
        } else {
            let gap = if quality.notes.is_empty() { "" } else { "\n" };
            let notes: String =
                quality.notes.iter().map(|note| paragraph("Note: ", note)).collect();
            write!(io::stdout().lock(), "{}{gap}{notes}", text())?;
        }
        status(model)
    }
}

/// After an answer, damage in the files is an error.
pub(super) fn status(model: HostModel<'_>) -> Result<ExitCode> {
    match model.damage {
        Some(damage) => Err(damage).context("this is from the events that could be read"),
        None => Ok(ExitCode::SUCCESS),
    }
}

/// Makes one pass, with a progress bar.
pub(in crate::cli) fn observe<'a>(
    scope: &'a AnalysisScope<'a>,
    observer: &mut impl Observer,
) -> HostModel<'a> {
    let progress = Progress::new("reading");
    HostModel::run(scope, observer, &|done| progress.update(done))
}

fn heading(quality: &DataQuality) -> String {
    let length = Nanos::between(quality.from_ns, quality.to_ns);
    let mut text =
        format!("{length}, from {} to {}.", moment(quality.from_ns), moment(quality.to_ns));
    for guest in &quality.guests {
        text += &match guest.method.zip(guest.bound_ns) {
            Some((method, bound)) => format!(" {} is synced to ±{bound} ({method}).", guest.name),
            None => format!(" {} states no sync bound.", guest.name),
        };
    }
    paragraph("", text)
}

/// A time as `report` shows it.
pub(in crate::cli) fn moment(time: Ticks) -> String {
    Seconds::from_nanos(time).to_micros()
}

/// The line that stands for rows beyond `--top`, if there are any.
pub(in crate::cli) fn and_more(all: usize, shown: usize, what: &str) -> String {
    match all.saturating_sub(shown) {
        0 => String::new(),
        more => format!("({what} not shown: {more}; see --top)\n"),
    }
}

pub(in crate::cli) fn parse_hertz(text: &str) -> Result<u64, String> {
    let hertz = text.trim().parse().ok().filter(|&hertz| hertz > 0);
    hertz.ok_or_else(|| "give the clock's rate in hertz, such as 2400000000".into())
}

pub(in crate::cli) fn print_json(value: &impl Serialize) -> Result<()> {
    let text = json::document(value)?;
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}
