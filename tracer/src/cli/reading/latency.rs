//! `tracer latency`.

use std::process::ExitCode;

use anyhow::Result;

use super::answers::{ScopeFlags, and_more, moment, observe};
use crate::analysis::TaskChoice;
use crate::analysis::latency::{Latency, LatencyReport, Wakeup};
use crate::base::text::printable;
use crate::base::time::{Nanos, percent};
use crate::cli::support::prose::{indented, paragraph, shortened};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::Table;

/// How many parts of a wake-up have a line of their own.
const MOST_PARTS: usize = 8;

/// Show how late guest tasks woke, and why the worst cases were late
///
/// A wake-up lasts until the task runs. It starts when its timer was due, or else when it was woken.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer latency trace.dat
  tracer latency trace.dat --task cyclictest --worst 1")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    flags: ScopeFlags,
    /// Only this task, by its name or pid in the guest, or as NAME-PID. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    task: Vec<TaskChoice>,
    /// How many of the worst wake-ups to explain, and of the worst stalls of running tasks, up to 1000
    #[arg(long, value_name = "N", default_value_t = 3,
          value_parser = clap::value_parser!(u16).range(..=1000))]
    worst: u16,
    /// How many tasks to list
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with = "json")]
    top: usize,
}

pub(super) fn run(Args { flags, task, worst, top }: Args) -> Result<ExitCode> {
    let files = flags.open()?;
    let scope = flags.scope(&files)?;
    let mut latency = Latency::new(&scope, task, worst.into());
    let model = observe(&scope, &mut latency);
    let report = latency.report(&model)?;
    flags.answer(model, (&report, &report.quality), || text(&report, top))
}

fn text(report: &LatencyReport, top: usize) -> String {
    if report.tasks.is_empty() {
        let stalls = report.stalls.iter().map(explanation);
        return ["No guest task was woken in this time.\n".into()]
            .into_iter()
            .chain(stalls)
            .collect();
    }
    let figures = ["WAKE-UPS", "MEDIAN", "P99", "MAX"].map(Right);
    let mut table = Table::new([Left("VM"), Left("TASK")].into_iter().chain(figures));
    for row in report.tasks.iter().take(top) {
        let start = [shortened(&row.vm, 28), row.task.to_string(), row.count.to_string()];
        let times = [row.median_ns, row.p99_ns, row.max_ns].map(|time| time.to_string());
        table.row(start.into_iter().chain(times));
    }
    let mut out = table.to_string() + &and_more(report.tasks.len(), top, "tasks");
    out.extend(report.worst.iter().chain(&report.stalls).map(explanation));
    out
}

fn explanation(wakeup: &Wakeup) -> String {
    let Wakeup { latency_ns: latency, parts, .. } = wakeup;
    let summary = format!("{} at {}", wakeup.headline(), moment(wakeup.start_ns));

    let mut table = Table::new([Right("TIME"), Right("SHARE"), Left("WHERE"), Left("CAUSE")]);
    let mut row = |ns: Nanos, side: &str, cause: &str| {
        table.row([&ns.to_string(), &percent(ns.0, latency.0), side, &shortened(cause, 72)]);
    };
    let (shown, rest) =
        parts.split_at(if parts.len() > MOST_PARTS { MOST_PARTS - 1 } else { parts.len() });
    shown.iter().for_each(|part| row(part.ns, part.side(), &part.text()));
    if !rest.is_empty() {
        row(rest.iter().map(|part| part.ns).sum(), "-", &format!("{} smaller parts", rest.len()));
    }
    format!("\n{}{}  {}\n", paragraph("", summary), indented(&table), printable(&wakeup.command))
}
