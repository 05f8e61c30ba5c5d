//! `tracer stop`, `restart` and `clear`, each of which writes one file of each buffer.

use std::process::ExitCode;

use anyhow::Result;

use super::buffers::Buffers;
use crate::kernel::tracefs::{Instance, Tracefs};

/// Stop writing to the buffers, and keep what is in them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer stop -a")]
pub(in crate::cli) struct Stop {
    #[command(flatten)]
    buffers: Buffers,
}

/// Go on writing to the buffers after `stop`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer restart -B mine")]
pub(in crate::cli) struct Restart {
    #[command(flatten)]
    buffers: Buffers,
}

/// Throw away the events in the buffers
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer clear -B mine")]
pub(in crate::cli) struct Clear {
    #[command(flatten)]
    buffers: Buffers,
}

pub(super) fn stop(args: Stop) -> Result<ExitCode> {
    each(&args.buffers, |instance| instance.switch(false))
}

pub(super) fn restart(args: Restart) -> Result<ExitCode> {
    each(&args.buffers, |instance| instance.switch(true))
}

pub(super) fn clear(args: Clear) -> Result<ExitCode> {
    each(&args.buffers, Instance::clear)
}

fn each(buffers: &Buffers, act: impl Fn(&Instance) -> Result<()>) -> Result<ExitCode> {
    buffers.find(&Tracefs::find()?)?.iter().try_for_each(act)?;
    Ok(ExitCode::SUCCESS)
}
