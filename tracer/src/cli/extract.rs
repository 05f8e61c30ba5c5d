//! `tracer extract`.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::support::recording::{Flags, StatusLine};
use crate::capture::{Checked, Purpose};
use crate::kernel::tracefs::{Journal, Tracefs};
use crate::plan::{BufferPlan, Mode};
use crate::record::{self, Spool};

/// Save what is in the buffers now, and then turn their events and tracer off
#[derive(clap::Args)]
#[command(after_help = "Example:
  tracer extract -o trace.dat")]
pub(super) struct Args {
    #[command(flatten)]
    pub(super) flags: Flags<{ Mode::Extract as u8 }>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let mut plan = args.flags.plan()?;
    let tracefs = Tracefs::find()?;
    let buffers = &mut plan.host.buffers;
    buffers.retain(|buffer| !buffer.is_top());
    let with_top = plan.with_top || (buffers.is_empty() && !plan.all_instances);
    if plan.all_instances {
        let named = |name: &str| BufferPlan { name: name.into(), ..BufferPlan::default() };
        *buffers = tracefs.instances()?.iter().map(|instance| named(instance.name())).collect();
    }
    buffers.splice(0..0, with_top.then(BufferPlan::default));
    if buffers.is_empty() {
        bail!("there is no instance to extract: add -t for the top level");
    }
    let checked = Checked::new(&plan.host, Purpose::Extract)?;
    let spool = Arc::new(Spool::create(&plan)?);
    let ending = record::extract(&plan, checked, spool.clone()).inspect_err(|_| spool.remove())?;
    let status = StatusLine::new(plan.quiet).finish(&spool, &plan)?;
    if let Some(failure) = ending.failures.first() {
        bail!("{failure}");
    }
    if plan.host.keep {
        return Ok(status);
    }
    // This empties a killed tracer's rings and removes its instances, so the file comes first.
    Journal::recover()?;
    for buffer in &plan.host.buffers {
        let instance = tracefs.instance(&buffer.name)?;
        if instance.exists() {
            instance.quieten()?;
        }
    }
    Ok(status)
}
