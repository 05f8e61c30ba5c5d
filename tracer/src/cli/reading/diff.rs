//! `tracer diff`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::answers::{and_more, parse_hertz, print_json};
use super::input;
use crate::analysis::diff::{Change, DiffReport, Figures, Measure, Trend};
use crate::analysis::engine::Cause;
use crate::analysis::why::vm_name;
use crate::base::time::Nanos;
use crate::cli::support::messages;
use crate::cli::support::progress::Progress;
use crate::cli::support::prose::{paragraph, shortened};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::{Table, or_dash};
use crate::model::HostRecording;

/// As for diff(1), whose status 1 also says that the files differ.
const TROUBLE: u8 = 2;

/// Compare two recordings, and rank what changed
///
/// VMs are paired by name. It compares rates, so the recordings may differ in length, and it sets
/// apart what is within the variation inside each of them.
///
/// Exits with 1 if --fail-if-worse finds something worse, and with 2 if it cannot compare the files.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer diff before.dat after.dat
  tracer diff good.dat why.dat --vm db1 --fail-if-worse")]
pub(in crate::cli) struct Args {
    /// The host's file from before. Its guests' files are found beside it
    before: PathBuf,
    /// The one from after
    after: PathBuf,
    /// Only this VM, by its name. May be repeated
    #[arg(long, value_name = "NAME")]
    vm: Vec<String>,
    /// The clock's rate, for files that hold cycles
    #[arg(long, value_name = "HZ", value_parser = parse_hertz)]
    ts2secs: Option<u64>,
    /// Exit with 1 if anything is worse, beyond the variation
    #[arg(long)]
    fail_if_worse: bool,
    /// How many changes to show
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with = "json")]
    top: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let trouble = |error: anyhow::Error| {
        messages::say("error: ", &format!("{error:#}"));
        ExitCode::from(TROUBLE)
    };
    let report = match compare(&args) {
        Ok(report) => report,
        Err(error) => return Ok(trouble(error)),
    };
    // A reader that has gone away must not turn a worse result into a success.
    let printed = match args.json {
        true => print_json(&report),
        false => write!(io::stdout(), "{}", text(&report, args.top)).map_err(Into::into),
    };
    match args.fail_if_worse {
        true if report.is_worse() => Ok(ExitCode::FAILURE),
        true if report.compared.is_empty() => Ok(trouble(anyhow::anyhow!(
            "no VM is in both files, so nothing was compared: VMs are paired by name"
        ))),
        _ => printed.map(|()| ExitCode::SUCCESS),
    }
}

fn compare(args: &Args) -> Result<DiffReport> {
    let figures = |path: &Path| {
        let files = HostRecording::new(input::open(&[path.into()], true)?, 1, args.ts2secs)?;
        let scope =
            files.scope(None, None, &args.vm).with_context(|| path.display().to_string())?;
        let progress = Progress::new("reading");
        let (model, figures) = Figures::of(&scope, &|done| progress.update(done))?;
        let damage = model.damage.map(|damage| damage.to_string()).unwrap_or_default();
        ensure!(damage.is_empty(), "{damage}: compare whole files");
        Ok(figures)
    };
    Ok(DiffReport::new(figures(&args.before)?, figures(&args.after)?))
}

fn names(vms: &[Option<String>]) -> String {
    vms.iter().map(|vm| vm_name(vm.as_ref())).collect::<Vec<_>>().join(", ")
}

fn text(report: &DiffReport, top: usize) -> String {
    let [before, after] =
        [&report.before, &report.after].map(|side| Nanos::between(side.from_ns, side.to_ns));
    let lengths = format!("from {before} before and {after} after");
    let mut blocks = vec![match (report.compared.as_slice(), report.changes.as_slice()) {
        ([], _) => "No VM is in both files.\n".into(),
        (vms, []) => paragraph("", format!("No change for {}, {lengths}.", names(vms))),
        (_, changes) => format!("What changed, {lengths}:\n{}", table(changes, top, true)),
    }];
    if !report.within_variation.is_empty() {
        let table = table(&report.within_variation, top, false);
        blocks
            .push(format!("Within the variation inside the recordings, so maybe chance:\n{table}"));
    }
    let mut notes = String::new();
    for (label, vms) in
        [("Only before: ", &report.only_before), ("Only after: ", &report.only_after)]
    {
        notes.extend((!vms.is_empty()).then(|| paragraph(label, names(vms))));
    }
    notes.extend(report.notes.iter().map(|note| paragraph("Note: ", note)));
    let [old, new] = [&report.before, &report.after]
        .map(|side| side.notes.iter().map(ToString::to_string).collect::<Vec<_>>());
    for note in &old {
        notes += &paragraph(if new.contains(note) { "Note: " } else { "Note, before: " }, note);
    }
    notes.extend(
        new.iter().filter(|note| !old.contains(note)).map(|note| paragraph("Note, after: ", note)),
    );
    blocks.extend((!notes.is_empty()).then_some(notes));
    blocks.join("\n")
}

fn table(changes: &[Change], top: usize, has_trend: bool) -> String {
    let last = if has_trend { Left("") } else { Right("VARIATION") };
    let mut table = Table::new([Left("VM"), Left("WHAT"), Right("BEFORE"), Right("AFTER"), last]);
    for change in changes.iter().take(top) {
        let name = change.subject.name.as_deref().unwrap_or_default();
        let what = match (change.subject.measure, change.subject.cause) {
            (_, Some(Cause::Unknown)) => "time lost: unknown".into(),
            (_, Some(cause)) => format!("time lost: {} ({})", cause.words(), cause.id()),
            (Measure::WakeupMedian, _) => "wake-ups, median".into(),
            (Measure::WakeupP99, _) => "wake-ups, 99th percentile".into(),
            (Measure::IoMedian, _) => format!("{name}, median"),
            (Measure::IoP99, _) => format!("{name}, 99th percentile"),
            (Measure::Exits | Measure::LostTime, _) => format!("exits: {name}"),
        };
        let amount = |amount: u64| match change.subject.measure {
            Measure::LostTime if amount > 0 => format!("{}/s", Nanos(amount)),
            Measure::Exits if amount > 0 => format!("{amount}/s"),
            _ => Nanos(amount).to_string(),
        };
        let last = match change.trend {
            _ if !has_trend => or_dash(change.variation.map(|it| format!("±{}", amount(it)))),
            Trend::Better => "better".into(),
            Trend::Worse => "worse".into(),
            Trend::Neither => String::new(),
        };
        let vm = shortened(&names(std::slice::from_ref(&change.vm)), 16);
        table.row([vm, shortened(&what, 48), amount(change.before), amount(change.after), last]);
    }
    table.to_string() + &and_more(changes.len(), top, "changes")
}
