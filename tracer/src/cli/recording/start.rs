//! `tracer start` and `set`, which set buffers up and leave them so.

use std::process::ExitCode;

use anyhow::Result;

use super::flags::Flags;
use crate::capture::{Checked, Purpose};
use crate::kernel;
use crate::kernel::command::HeldCommand;
use crate::plan::{Mode, Plan};
use crate::record::Recorder;

/// Set tracing up afresh, turn it on, and leave it running
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer start -e sched -B io -e block")]
pub(in crate::cli) struct Start {
    #[command(flatten)]
    pub(super) flags: Flags<{ Mode::Start as u8 }>,
}

/// Change the settings that are named, and no others
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer set -e irq -v -e sched_waking")]
pub(in crate::cli) struct Set {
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
    let runtime = kernel::runtime()?;
    let running = command.map(|command| runtime.block_on(command.release())).transpose();
    if running.is_err() && purpose == Purpose::Start {
        capture.switch(false)?;
    }
    let running = running?;
    capture.keep();
    drop(capture);
    if let Some(running) = running {
        runtime.block_on(running.ended())?;
    }
    Ok(ExitCode::SUCCESS)
}
