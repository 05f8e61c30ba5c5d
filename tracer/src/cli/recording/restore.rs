//! `tracer restore`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::flags::{PARTIAL, StatusLine};
use crate::plan::Plan;
use crate::record;

/// Make the files of a recording that was killed, or ran out of disk
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer restore
  tracer restore -o /mnt/big/trace.dat trace.dat.spool

Exit status: 0 done, 1 the host has no file, 3 files were written, but a part of the spool is in none")]
pub(in crate::cli) struct Args {
    /// Write this file, and the guests' beside it [default: the one that was being recorded]
    #[arg(short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    /// The spool, or the file that was being recorded [default: the one spool in this directory]
    spool: Option<PathBuf>,
    #[arg(short = 'c', short_aliases = ['i', 't', 'k'], hide = true, num_args = 0..=1, default_missing_value = "")]
    stock: Option<String>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    if args.stock.is_some() {
        bail!(
            "tracer does not implement trace-cmd's -c, -i, -t and -k: a spool has its own metadata"
        );
    }
    let (spool, output) = record::find_spool(args.spool, args.output)?;
    // That the recording is incomplete is no failure of this.
    let finished = StatusLine::new(args.quiet)
        .finish(&spool, &Plan { output, quiet: args.quiet, ..Plan::default() })?;
    Ok(if finished.is_spool_kept { PARTIAL.into() } else { ExitCode::SUCCESS })
}
