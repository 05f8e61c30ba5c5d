//! `tracer start` and `set`, which set buffers up and leave them so.

use std::process::ExitCode;

use anyhow::Result;

use super::support::recording::Flags;
use crate::capture::{Checked, Purpose};
use crate::kernel;
use crate::kernel::command::HeldCommand;
use crate::plan::{Mode, Plan};
use crate::record::Recorder;

/// Set tracing up afresh, turn it on, and leave it running
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer start -e sched -B io -e block")]
pub(super) struct Start {
    #[command(flatten)]
    pub(super) flags: Flags<{ Mode::Start as u8 }>,
}

/// Change the settings that are named, and no others
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer set -e irq -v -e sched_waking")]
pub(super) struct Set {
    #[command(flatten)]
    pub(super) flags: Flags<{ Mode::Set as u8 }>,
}

pub(super) fn start(args: Start) -> Result<ExitCode> {
    run(&args.flags.plan()?, Purpose::Start)
}

pub(super) fn set(args: Set) -> Result<ExitCode> {
    run(&args.flags.plan()?, Purpose::Set)
}

fn run(plan: &Plan, purpose: Purpose) -> Result<ExitCode> {
    let command = Recorder::hold_command(plan)?;
    let only = command.as_ref().filter(|_| plan.command_only).map(HeldCommand::pid);
    let mut capture = Checked::new(&plan.host, purpose)?.apply(only)?;
    capture.warnings.iter().filter(|_| !plan.quiet).for_each(|text| log::warn!("{text}"));
    if purpose == Purpose::Start {
        capture.switch(true)?;
    }
    capture.keep();
    drop(capture);
    if let Some(command) = command {
        kernel::runtime()?.block_on(command.release())?;
    }
    Ok(ExitCode::SUCCESS)
}
