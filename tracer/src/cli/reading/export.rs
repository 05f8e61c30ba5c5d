//! `tracer export`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::answers::ScopeFlags;
use crate::analysis::TaskChoice;
use crate::cli::support::progress::Progress;
use crate::cli::support::prose::{clipped, paragraph};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::Table;
use crate::export::{self, ExportReport};
use crate::files::{Destination, FileFormat};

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
    flags: ScopeFlags,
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
    let flags = &args.flags;
    let (format, extension) =
        if args.svg { (FileFormat::Svg, "svg") } else { (FileFormat::Perfetto, "pftrace") };
    let output = args.output.clone().unwrap_or_else(|| flags.host.with_extension(extension));
    ensure!(output != Path::new("-"), "-o takes a file, since a summary goes to standard output");
    let files = flags.open()?;
    let mut scope = flags.scope(&files)?;
    let output = Destination::or_stream(&output, &scope.recording.inputs())?;
    format.ensure_fits(output.path())?;
    let bar = Progress::new("reading");
    let progress = &|done| bar.update(done);
    let (model, report) = if args.svg {
        let has_range = flags.from.is_some() || flags.to.is_some();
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
    flags.answer(model, (&report, &report.quality), || text(&report))
}

fn text(report: &ExportReport) -> String {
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
