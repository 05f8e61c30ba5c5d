//! `tracer restore`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::flags::{PARTIAL, StatusLine};
use crate::files::FileFormat;
use crate::plan::Plan;
use crate::record::Spool;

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
    let path = match args.spool {
        Some(path) if path.is_dir() => path,
        Some(file) => only_spool(file.parent().filter(|&dir| dir != Path::new("")), Some(&file))?,
        None => only_spool(None, None)?,
    };
    let spool = Spool::open(&path)?;
    args.output.iter().try_for_each(|output| FileFormat::TraceDat.ensure_fits(output))?;
    let output = args.output.or_else(|| Spool::output_of(&path));
    let output =
        output.with_context(|| format!("name the file to make of {} with -o", path.display()))?;
    // That the recording is incomplete is no failure of this.
    let finished = StatusLine::new(args.quiet)
        .finish(&spool, &Plan { output, quiet: args.quiet, ..Plan::default() })?;
    Ok(if finished.is_spool_kept { PARTIAL.into() } else { ExitCode::SUCCESS })
}

fn only_spool(directory: Option<&Path>, file: Option<&Path>) -> Result<PathBuf> {
    let mut spools = Spool::list(directory.unwrap_or(Path::new(".")));
    spools.retain(|(_, output)| file.is_none_or(|file| file.file_name() == output.file_name()));
    match &spools[..] {
        [(spool, _)] => Ok(spool.clone()),
        [] => {
            let of =
                file.map_or("in this directory".into(), |file| format!("of {}", file.display()));
            bail!("there is no spool {of}: give the directory that ends in .spool")
        }
        _ => {
            let names: Vec<_> =
                spools.iter().map(|(spool, _)| spool.display().to_string()).collect();
            bail!("there are several spools, so name one: {}", names.join(", "))
        }
    }
}
