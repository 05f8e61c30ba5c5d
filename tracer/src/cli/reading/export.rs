//! `tracer export`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::answers::{Question, clipped, observe, paragraph};
use super::input;
use crate::analysis::latency::{Latency, TaskChoice, Wakeup};
use crate::base::time::Nanos;
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::Table;
use crate::export::perfetto::{Perfetto, Placement};
use crate::export::picture::Picture;
use crate::files::{Destination, Format};
use crate::format::catalog::Need;
use crate::model::basis::Basis;
use crate::model::{Model, Scope};

/// Write a host and its guests as a Perfetto trace, or draw a stretch
///
/// Open the trace at https://ui.perfetto.dev. It has each machine's scheduling, a track with the
/// states of each vCPU, and all other events.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer export trace.dat -o trace.pftrace
  tracer export trace.dat --svg --task cyclictest -o wakeup.svg")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    question: Question,
    /// Where to write [default: the host's file with .pftrace or .svg]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw the time between --from and --to, or else the worst wake-up
    #[arg(long)]
    svg: bool,
    /// Draw the worst wake-up of this guest task, between --from and --to if they are given
    #[arg(long, value_name = "NAME|PID", requires = "svg")]
    task: Vec<TaskChoice>,
}

/// What was written. `docs/latency.md` describes the fields.
#[derive(Serialize)]
struct Report {
    file: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    machines: Vec<Placement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wakeup: Option<Wakeup>,
    #[serde(flatten)]
    basis: Basis,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let question = &args.question;
    let (format, extension) =
        if args.svg { (Format::Svg, "svg") } else { (Format::Perfetto, "pftrace") };
    let output = args.output.clone().unwrap_or_else(|| question.host.with_extension(extension));
    ensure!(output != Path::new("-"), "-o takes a file, since a summary goes to standard output");
    let files = question.open()?;
    let mut scope = question.scope(&files)?;
    let output = Destination::or_stream(&output, &input::files_of(scope.recording.machines()))?;
    format.ensure_fits(output.path())?;
    let wakeup = if args.svg { choose_stretch(&args, &mut scope)? } else { None };
    let (model, report) =
        if args.svg { draw(&scope, wakeup, &output)? } else { convert(&scope, &output)? };
    question.answer(model, (&report, &report.basis), || text(&report))
}

fn convert<'a>(scope: &'a Scope<'a>, output: &Destination) -> Result<(Model<'a>, Report)> {
    output.write(|file| {
        let mut perfetto = Perfetto::new(scope, file)?;
        let model = observe(scope, &mut perfetto);
        let basis = basis_of(&model)?;
        let machines = perfetto.finish(&model)?;
        Ok((
            model,
            Report { file: output.path().display().to_string(), machines, wakeup: None, basis },
        ))
    })
}

/// Narrows `scope` to what is to be drawn, and returns the wake-up if it is one.
fn choose_stretch(args: &Args, scope: &mut Scope<'_>) -> Result<Option<Wakeup>> {
    /// The wake-up has a margin of this part of its length on each side.
    const MARGIN: u64 = 6;

    let (from, to) = (args.question.from.is_some(), args.question.to.is_some());
    if args.task.is_empty() && (from || to) {
        let model = observe(scope, &mut ());
        let basis = Basis::new(&model, &[])?;
        (scope.from, scope.to) = (basis.from_ns, basis.to_ns);
        return Ok(None);
    }
    let mut latency = Latency::new(args.task.clone(), 1);
    let model = observe(scope, &mut latency);
    let cure = "there is no wake-up to draw, so choose a stretch with --from and --to";
    let wakeup = latency.report(&model).context(cure)?.worst.pop().context(cure)?;
    let margin = Nanos(wakeup.latency_ns.0 / MARGIN + 1);
    scope.from = wakeup.start_ns.minus(margin);
    scope.to = wakeup.end_ns.plus(margin);
    Ok(Some(wakeup))
}

fn draw<'a>(
    scope: &'a Scope<'a>,
    wakeup: Option<Wakeup>,
    output: &Destination,
) -> Result<(Model<'a>, Report)> {
    let mut picture = Picture::new(scope);
    let model = observe(scope, &mut picture);
    let basis = basis_of(&model)?;
    let svg = picture.draw(&model, wakeup.as_ref());
    output.write(|file| Ok(file.write_all(svg.as_bytes())?))?;
    Ok((
        model,
        Report { file: output.path().display().to_string(), machines: Vec::new(), wakeup, basis },
    ))
}

fn basis_of(model: &Model<'_>) -> Result<Basis> {
    let mut basis = Basis::new(model, &[])?;
    for event in [Need::ENTRIES, Need::EXITS] {
        basis.host_should_have(model, event, "no vCPU shows when it was in its guest");
    }
    basis.host_should_have(model, Need::SWITCHES, "neither its scheduling nor steal shows");
    basis.host_should_have(model, Need::WAKEUPS, "a vCPU that waits after a halt seems asleep");
    basis.should_have_guests(model, "only the host's view of it shows");
    basis.guests_should_have(model, Need::SWITCHES, "its scheduling does not show");
    Ok(basis)
}

fn text(report: &Report) -> String {
    let what = report.wakeup.as_ref().map(|wakeup| format!(": {}", wakeup.headline()));
    let out = paragraph("", format!("Wrote {}{}.", report.file, what.unwrap_or_default()));
    if report.machines.is_empty() {
        return out;
    }
    let mut table =
        Table::new([Left("MACHINE"), Right("EVENTS"), Right("CPUS"), Right("PIDS FROM")]);
    for machine in &report.machines {
        table.row([
            clipped(&machine.name, 28),
            machine.events.to_string(),
            format!("{}-{}", machine.first_cpu, machine.first_cpu + machine.cpus - 1),
            machine.first_pid.to_string(),
        ]);
    }
    format!("{out}\n{table}")
}
