//! `tracer extract`.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail};
use log::warn;

use super::flags::{Flags, PARTIAL, StatusLine, exit_status};
use crate::capture::{Checked, Purpose};
use crate::kernel::tracefs::{Journal, NameTable, Tracefs};
use crate::plan::{BufferPlan, Mode};
use crate::record::{self, Spool};

/// Save what is in the buffers, and turn their events and tracer off
#[derive(clap::Args)]
#[command(after_help = "Example:
  tracer extract -o trace.dat")]
pub(in crate::cli) struct Args {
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
    let status = exit_status(&StatusLine::new(plan.quiet).finish(&spool, &plan)?, &plan);
    if let Some(failure) = ending.failures.first() {
        warn!("{failure}");
        return Ok(PARTIAL.into());
    }
    if plan.host.keep {
        return Ok(status);
    }
    recover_if_all_is_saved(&tracefs, &plan.host.buffers)?;
    for buffer in &plan.host.buffers {
        let instance = tracefs.instance(&buffer.name)?;
        if instance.exists() {
            instance.quieten()?;
        }
    }
    NameTable::recover(&tracefs)?;
    Ok(status)
}

/// A recovery empties a killed tracer's rings and removes its instances.
fn recover_if_all_is_saved(tracefs: &Tracefs, saved: &[BufferPlan]) -> Result<()> {
    if !Journal::any_abandoned() {
        return Ok(());
    }
    for instance in [tracefs.top()].into_iter().chain(tracefs.instances()?) {
        if saved.iter().all(|buffer| buffer.name != instance.name()) && instance.has_events()? {
            warn!(
                "a killed tracer's settings stay, since {instance} still holds events: save all \
                 buffers with `tracer extract -a -t -o FILE`, or drop them with `tracer reset`"
            );
            return Ok(());
        }
    }
    Journal::recover()
}
