//! `tracer start` and `set`, which set buffers up and leave them so.

use std::process::ExitCode;

use anyhow::Result;

use super::flags::Flags;
use crate::capture::{self, Purpose};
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
    capture::set_up_and_leave(plan, purpose, command)?;
    Ok(ExitCode::SUCCESS)
}
