//! `tracer doctor`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::base::clock::Clock;
use crate::base::json;
use crate::base::text::printable;
use crate::cli::support::messages::Verbosity;
use crate::doctor::{self, CheckStatus, MachineReport, PlannedRecording};
use crate::plan::{DEFAULT_TIMEOUT, KeyFile, Target};

/// Check what a recording needs, and say how to cure what is missing
///
/// This changes nothing. The exit status is 1 if a recording would fail.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer doctor
  tracer doctor -A web -A db@4
  tracer doctor -A 192.168.122.5 --key-file /etc/tracer.key")]
pub(in crate::cli) struct Args {
    /// Check this guest too, named as for record
    #[arg(short = 'A', value_name = "GUEST")]
    guests: Vec<Target>,
    /// The clock that the recording will use
    #[arg(short = 'C', value_name = "CLOCK")]
    clock: Option<String>,
    /// The key of the guests' agents
    #[arg(long, value_name = "FILE", requires = "guests")]
    key_file: Option<PathBuf>,
    /// Wait this long for a guest that does not answer
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_TIMEOUT.as_secs() as u32,
          value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    verbosity: Verbosity,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.verbosity.apply();
    let clock = args.clock.as_deref().map(Clock::from_flag);
    let planned = PlannedRecording {
        guests: &args.guests,
        clock: clock.as_ref(),
        key_file: args
            .key_file
            .clone()
            .map(|path| KeyFile { path, is_shared: args.guests.len() > 1 }),
        timeout: Duration::from_secs(args.timeout.into()),
    };
    let (mut out, mut reports) = (io::stdout().lock(), Vec::new());
    doctor::examine(&planned, |report| {
        if !args.json {
            print(&mut out, &report)?;
        }
        reports.push(report);
        Ok(())
    })?;
    let count = |status: CheckStatus| {
        reports
            .iter()
            .flat_map(|report| &report.findings)
            .filter(|one| one.status == status)
            .count()
    };
    let (failed, warnings) = (count(CheckStatus::Failed), count(CheckStatus::Warning));
    if args.json {
        let verdict = serde_json::json!({ "ready": failed == 0, "machines": reports });
        writeln!(out, "{}", json::document(&verdict)?)?;
    } else {
        let verdict = if failed == 0 { "Ready to record" } else { "Not ready to record" };
        writeln!(out, "{verdict}. Failed: {failed}, warnings: {warnings}.")?;
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(out: &mut impl Write, report: &MachineReport) -> io::Result<()> {
    match &report.guest {
        None => writeln!(out, "This machine")?,
        Some(name) => writeln!(out, "Guest {}", printable(name))?,
    }
    for finding in &report.findings {
        let status = match finding.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Warning => "warning",
            CheckStatus::Failed => "FAILED",
            CheckStatus::Skipped => "skipped",
        };
        writeln!(out, "  {status:8} {:11} {}", finding.check, printable(&finding.detail))?;
        for line in &finding.cure {
            writeln!(out, "{:23}-> {}", "", printable(line))?;
        }
    }
    writeln!(out)
}
