//! `tracer watchdog`, which tracer itself starts on a real-time machine.

use std::process::ExitCode;

use crate::base::ids::Pid;
use crate::kernel::starvation;

/// Free the tracer that has started this one whenever a real-time task holds it up
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer watchdog 4242")]
pub(in crate::cli) struct Args {
    /// The pid of that tracer
    parent: i32,
}

pub(super) fn run(args: &Args) -> ExitCode {
    starvation::watch_parent(Pid(args.parent));
    ExitCode::SUCCESS
}
