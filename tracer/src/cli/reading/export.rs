//! `tracer export`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::answers::Question;
use crate::analysis::latency::TaskChoice;
use crate::cli::support::progress::Progress;
use crate::cli::support::prose::{clipped, paragraph};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::Table;
use crate::export::{self, Report};
use crate::files::{Destination, Format};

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

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let question = &args.question;
    let (format, extension) =
        if args.svg { (Format::Svg, "svg") } else { (Format::Perfetto, "pftrace") };
    let output = args.output.clone().unwrap_or_else(|| question.host.with_extension(extension));
    ensure!(output != Path::new("-"), "-o takes a file, since a summary goes to standard output");
    let files = question.open()?;
    let mut scope = question.scope(&files)?;
    let output = Destination::or_stream(&output, &scope.recording.inputs())?;
    format.ensure_fits(output.path())?;
    let bar = Progress::new("reading");
    let progress = &|done| bar.update(done);
    let (model, report) = if args.svg {
        let has_range = question.from.is_some() || question.to.is_some();
        let wakeup = if has_range && args.task.is_empty() {
            export::narrow_to_events(&mut scope, progress)?;
            None
        } else {
            Some(export::narrow_to_worst_wakeup(&mut scope, args.task, progress)?)
        };
        export::write_picture(&scope, wakeup, &output, progress)?
    } else {
        export::write_perfetto(&scope, &output, progress)?
    };
    drop(bar);
    question.answer(model, (&report, &report.basis), || text(&report))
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
