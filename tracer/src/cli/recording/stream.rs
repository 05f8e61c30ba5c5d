//! `tracer stream`.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;

use super::flags::{Flags, PARTIAL};
use crate::kernel;
use crate::plan::Mode;
use crate::record::{Live, Recorder};
use crate::report::Style;

/// Print the events of this machine and its guests as they happen
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer stream -e kvm_exit -A vm1 -e sched_switch")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    pub(super) flags: Flags<{ Mode::Stream as u8 }>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let plan = args.flags.plan()?;
    let command = Recorder::hold_command(&plan)?;
    let runtime = kernel::runtime()?;
    let recorder = Recorder::new(&plan, command, &runtime)?;
    let style = Style { terminal: std::io::stdout().is_terminal(), ..Style::default() };
    let mut live = Live::start(&plan, style, std::io::stdout())?;
    let ending = runtime.block_on(recorder.run(live.store(), &mut live));
    drop(runtime);
    live.finish()?;
    let ending = ending?;
    if let Some(cause) = ending.trigger.filter(|_| !plan.quiet) {
        log::info!("stopped by: {cause}");
    }
    Ok(if ending.failures.is_empty() { 0 } else { PARTIAL }.into())
}
