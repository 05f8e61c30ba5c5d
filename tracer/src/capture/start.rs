//! Setting buffers up without reading them, for `tracer start` and `set`.

use anyhow::Result;

use super::{Checked, Purpose};
use crate::kernel;
use crate::kernel::command::HeldCommand;
use crate::plan::Plan;

/// Runs `command` and waits for it. If that cannot start, the machine is put back.
pub(crate) fn set_up_and_leave(
    plan: &Plan,
    purpose: Purpose,
    command: Option<HeldCommand>,
) -> Result<()> {
    let only = command.as_ref().filter(|_| plan.command_only).map(HeldCommand::pid);
    let mut capture = Checked::new(&plan.host, purpose)?.apply(only)?;
    if !plan.quiet {
        capture.warnings.iter().for_each(|text| log::warn!("{text}"));
    }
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
    Ok(())
}
