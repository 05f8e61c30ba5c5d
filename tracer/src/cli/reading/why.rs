//! `tracer why`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};

use super::answers::{QuestionFlags, and_more, observe};
use crate::analysis::TaskChoice;
use crate::analysis::blocked::BlockedStacks;
use crate::analysis::why::{Explained, Finding, Focus, Why, WhyReport};
use crate::base::text::printable;
use crate::base::time::{Nanos, percent};
use crate::cli::support::progress::Progress;
use crate::cli::support::prose::{indented, paragraph, shortened};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::Table;
use crate::export;
use crate::files::{Destination, FileFormat, Inputs};
use crate::format::span::SpanPattern;
use crate::model::AnalysisScope;

/// How many parts of a task's time have a line of their own.
const MOST_PARTS: usize = 10;

/// Name the cause of a slow VM
///
/// It records this host for 5 s, or while COMMAND runs, and ranks the causes by the time that each
/// VM lost. It needs nothing in a guest. If the agent of a named VM answers, the tasks and causes
/// inside are added.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer why
  tracer why db1 --for 30
  tracer why db1 --task postgres -- ssh db1 pgbench
  tracer why db1 --html report.html
  tracer why -i why.dat --json")]
pub(in crate::cli) struct Args {
    /// The VMs to explain, by name or by their VMM's pid [default: all]
    #[arg(value_name = "VM")]
    vms: Vec<String>,
    /// How long to record [default: 5]
    #[arg(long = "for", value_name = "SECONDS", value_parser = parse_length, conflicts_with_all = ["input", "command"])]
    length: Option<Duration>,
    /// Where to keep the recording [default: why.dat]
    #[arg(short, value_name = "FILE", conflicts_with = "input")]
    output: Option<PathBuf>,
    /// Explain this host's file, and record nothing. Its guests' files are found beside it
    #[arg(short, value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    flags: QuestionFlags,
    /// Explain the time of this guest task, by its name or pid, or as NAME-PID. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    task: Vec<TaskChoice>,
    /// Explain the slowest spans whose names have this in them, where * is any text. A guest's
    /// program marks one by writing B|PID|NAME and then E|PID to trace_marker
    #[arg(long, value_name = "PATTERN", conflicts_with = "task")]
    span: Option<SpanPattern>,
    /// How many of the slowest spans to explain, up to 1000
    #[arg(long, value_name = "N", default_value_t = 3, requires = "span",
          value_parser = clap::value_parser!(u16).range(1..=1000))]
    worst: u16,
    /// How many findings and tasks to show
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with_all = ["json", "folded"])]
    top: usize,
    /// Print where the VMs' threads were blocked, as folded stacks for a flame graph
    #[arg(long, conflicts_with_all = ["json", "task", "span"])]
    folded: bool,
    /// Also write the answer as a page, with charts and the worst stalls
    #[arg(long, value_name = "FILE", conflicts_with = "folded")]
    html: Option<PathBuf>,
    /// Leave kernel addresses, and the names of other VMs and their tasks, out of the page
    #[arg(long, requires = "html")]
    redact: bool,
    /// Record while this runs on the host
    #[arg(last = true, conflicts_with = "input")]
    command: Vec<OsString>,
}

fn parse_length(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    let length = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let is_sane = |length: &Duration| (1..=86_400_000).contains(&length.as_millis());
    length.filter(is_sane).ok_or("give a number of seconds from 0.001 to 86400, such as 10")
}

pub(super) fn run(mut args: Args) -> Result<ExitCode> {
    args.flags.vm.append(&mut args.vms);
    if let Some(page) = &args.html {
        // A recording is not made in vain.
        FileFormat::Html.ensure_fits(Destination::new(page, &Inputs::default())?.path())?;
    }
    let (path, is_live) = match args.input.take() {
        Some(path) => (path, false),
        None if args.flags.names_times() => {
            bail!("--from, --to and --ts2secs are about a file: give one with -i")
        }
        None => (record(&mut args)?, true),
    };
    let outcome = explain(&args, &path);
    if is_live {
        let name = path.to_string_lossy();
        let word = shlex::try_quote(&name).unwrap_or(name.clone());
        let line = printable(&format!("Saved as {name}. Again, anywhere: tracer why -i {word}"))
            .into_owned();
        match outcome.is_ok() && !args.flags.json && !args.folded {
            true => writeln!(io::stdout(), "{line}")?,
            false => writeln!(io::stderr(), "{line}")?,
        }
    }
    outcome
}

/// Returns the host's file. Afterwards the VMs have the names that the file gives them.
#[cfg(feature = "recording")]
fn record(args: &mut Args) -> Result<PathBuf> {
    use crate::cli::recording::why::{Request, record};

    let output = args.output.take().unwrap_or("why.dat".into());
    args.flags.vm = record(&Request {
        vms: &args.flags.vm,
        length: args.length.unwrap_or(Duration::from_secs(5)),
        command: &args.command,
        output: &output,
        needs_agent: !args.task.is_empty() || args.span.is_some(),
        is_for_a_program: args.flags.json || args.folded,
    })?;
    Ok(output)
}

#[cfg(not(feature = "recording"))]
fn record(_: &mut Args) -> Result<PathBuf> {
    bail!(
        "this tracer only reads files: give one with -i, or build it with the feature `recording`"
    )
}

fn explain(args: &Args, path: &Path) -> Result<ExitCode> {
    let files = args.flags.open(&[path.into()])?;
    let mut scope = args.flags.scope(&files)?;
    if !args.flags.has_range() {
        scope.narrow_to_incident();
    }
    if args.folded {
        return folded(&scope);
    }
    let focus = match (&args.span, args.task.as_slice()) {
        (Some(pattern), _) => Focus::Spans(pattern.clone(), args.worst.into()),
        (None, []) => Focus::Vms,
        (None, tasks) => Focus::Tasks(tasks.into()),
    };
    // A span may have begun at any time.
    scope.may_seek &= args.span.is_none();
    if let Some(page) = &args.html {
        write_page(scope.clone(), focus.clone(), page, args.redact)?;
    }
    let mut why = Why::new(&scope, focus);
    let model = observe(&scope, &mut why);
    let report = why.report(&model)?;
    let page = args.html.iter().map(|page| paragraph("", format!("Wrote {}.", page.display())));
    let text = || text(&report, args.top) + &page.collect::<String>();
    args.flags.answer_without_heading(model, (&report, &report.quality), text)
}

fn write_page(
    mut scope: AnalysisScope<'_>,
    focus: Focus,
    path: &Path,
    redacts: bool,
) -> Result<()> {
    let output = Destination::new(path, &scope.recording.inputs())?;
    if redacts {
        scope.redact()?;
    }
    let progress = Progress::new("drawing");
    export::write_page(&scope, focus, &output, &|done| progress.update(done)).map(drop)
}

/// A line for each stack, which ends in its microseconds.
fn folded(scope: &AnalysisScope<'_>) -> Result<ExitCode> {
    let mut blocked = BlockedStacks::new(scope);
    let model = observe(scope, &mut blocked);
    let mut out = io::stdout().lock();
    for (frames, time) in blocked.report(&model)? {
        let frames: Vec<_> =
            frames.iter().map(|frame| printable(frame).replace(';', ":")).collect();
        writeln!(out, "{} {}", frames.join(";"), time.0.div_ceil(1000))?;
    }
    super::answers::status(model)
}

fn text(report: &WhyReport, top: usize) -> String {
    let mut blocks = Vec::new();
    if let Some(count) = report.span_count {
        blocks.push(format!("The slowest {} of {count} spans:\n", report.spans.len()));
    }
    blocks.extend(report.spans.iter().chain(report.tasks.iter().take(top)).map(time_of));
    if !report.tasks.is_empty() {
        blocks
            .last_mut()
            .into_iter()
            .for_each(|last| *last += &and_more(report.tasks.len(), top, "tasks"));
    }
    match (blocks.is_empty(), report.findings.is_empty()) {
        (true, _) => {
            blocks.push(report.summary(top).iter().map(|line| paragraph("", line)).collect())
        }
        (false, true) => blocks.push("Nothing held that up for long.\n".into()),
        (false, false) => {}
    }
    let findings = (1..).zip(&report.findings).take(top);
    blocks.extend(findings.map(|(rank, finding)| paragraphs(rank, finding, report.vms.len() > 1)));
    blocks.join("\n") + &and_more(report.findings.len(), top, "findings")
}

fn paragraphs(rank: usize, finding: &Finding, names_vm: bool) -> String {
    let label = format!("{rank}. ");
    let indent = " ".repeat(label.len());
    let mut out = paragraph(&label, finding.headline(names_vm));
    out.extend(finding.evidence.iter().map(|line| paragraph(&indent, line)));
    out + &paragraph(&format!("{indent}Try: "), &finding.cure)
}

fn time_of(one: &Explained) -> String {
    let Explained { ns, parts, .. } = one;
    let from =
        one.name.as_ref().map(|_| format!(", from {}", super::answers::moment(one.start_ns)));
    let summary = one.headline() + &from.unwrap_or_default();
    let mut table = Table::new([Right("TIME"), Right("SHARE"), Left("SPENT")]);
    let mut row = |time: Nanos, text: &str| {
        table.row([&time.to_string(), &percent(time.0, ns.0), &shortened(text, 80)])
    };
    let (shown, rest) =
        parts.split_at(if parts.len() > MOST_PARTS { MOST_PARTS - 1 } else { parts.len() });
    shown.iter().for_each(|part| row(part.ns, &part.text()));
    if !rest.is_empty() {
        row(rest.iter().map(|part| part.ns).sum(), &format!("{} smaller parts", rest.len()));
    }
    paragraph("", summary) + &indented(&table)
}
