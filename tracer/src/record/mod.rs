//! A recording of several machines, through the spool to finished files.
//!
//! A [`Recorder`] checks all that it can without changing anything. Run on a [`Store`], it takes
//! the host and each guest through the same phases, and puts what arrives into that store. The
//! [`Spool`] is the store that becomes files.

mod census;
mod conductor;
mod contact;
mod guest;
mod host;
mod live;
mod spool;
mod store;

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::runtime::Runtime;

use crate::capture::{Checked, Purpose, Timing, packed_symbols};
use crate::format::dat::FileOption;
use crate::kernel::command::HeldCommand;
use crate::kernel::signals::StopSignals;
use crate::kernel::system;
use crate::plan::Plan;
pub(crate) use conductor::{Audience, Ending, Status};
pub(crate) use contact::Contact;
use host::Host;
pub(crate) use live::Live;
pub(crate) use spool::{Finished, Spool, Summary};
use store::{Part, Shelf, Store};

/// A plan that is ready to run. From here on, a signal no longer kills this process.
pub(crate) struct Recorder {
    plan: Plan,
    command: Option<HeldCommand>,
    checked: Checked,
    timing: Timing,
    contacts: Vec<Contact>,
    signals: StopSignals,
}

impl Recorder {
    /// The command must be held before anything else is opened, the `runtime` included.
    pub(crate) fn hold_command(plan: &Plan) -> Result<Option<HeldCommand>> {
        let hold = || HeldCommand::new(&plan.command, plan.user.as_deref(), plan.daemonize);
        (!plan.command.is_empty()).then(hold).transpose()
    }

    pub(crate) fn new(
        plan: &Plan,
        command: Option<HeldCommand>,
        runtime: &Runtime,
    ) -> Result<Self> {
        system::raise_file_limit();
        let mut checked = Checked::new(&plan.host, Purpose::Record)?;
        let timing = Timing::choose(plan, &checked.leading())?;
        if !plan.guests.is_empty() {
            checked.default_clock(&timing.clock);
        }
        let mut contacts = Vec::new();
        for guest in &plan.guests {
            contacts.push(Contact::find(&guest.target, guest.key_file.as_ref(), plan.timeout)?);
        }
        let _context = runtime.enter();
        let signals = StopSignals::new().context("cannot catch signals")?;
        Ok(Self { plan: plan.clone(), command, checked, timing, contacts, signals })
    }

    /// An error means that nothing was recorded. Either way, the machines are put back.
    pub(crate) async fn run(
        self,
        store: Arc<dyn Store>,
        audience: &mut dyn Audience,
    ) -> Result<Ending> {
        conductor::run(self, Shelf::of_host(store), audience).await
    }
}

/// Stores what is in this machine's buffers now. An error means that they are as they were.
pub(crate) fn extract(plan: &Plan, checked: Checked, store: Arc<dyn Store>) -> Result<Ending> {
    let shelf = Shelf::of_host(store);
    let mut options = Timing::choose(plan, &checked.leading())?.options;
    options.push(FileOption::TraceId(system::new_trace_id()));
    shelf.put(Part::Symbols(packed_symbols()?));
    let host = Host::new(checked.stop_for_reading()?, options, shelf.clone(), None)?;
    // Reading empties the rings.
    shelf.ensure_room(host.capture().ring_content())?;
    if let Some(trouble) = shelf.trouble() {
        anyhow::bail!("{trouble}");
    }
    let drained = host.finish();
    let failure = drained.err().map(|error| format!("{error:#}"));
    let failures = failure.into_iter().chain(shelf.trouble().map(String::from)).collect();
    Ok(Ending { failures, trigger: None })
}
