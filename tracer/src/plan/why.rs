//! The plan of `tracer why`, which has no flags to choose events with.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::{Detail, ExitsOf, Mode, Plan, Target};
use crate::base::ids::Pid;

/// What ends a recording, apart from a signal.
#[derive(Clone, Debug)]
pub(crate) enum Until {
    Elapsed(Duration),
    CommandEnds(Vec<OsString>),
}

impl Plan {
    /// Records the host in an instance of its own, and the `guests` through their agents. The
    /// question is about the VMs of `vmms`, or about all if there are none.
    pub(crate) fn for_why(
        output: &Path,
        until: Until,
        guests: &[Target],
        vmms: Vec<Pid>,
    ) -> Result<Self> {
        let mut words = vec!["-q".to_owned(), "--io".into()];
        for name in guests.iter().map(|guest| guest.name.as_deref().unwrap_or_default()) {
            // A VM's name may hold anything, so it is not spelt as an address.
            words.extend(["-A".into(), "guest".into(), format!("--name={name}")]);
        }
        let mut plan = Self::from_words(&words, Mode::Record)?;
        plan.guests
            .iter_mut()
            .zip(guests)
            .for_each(|(planned, guest)| planned.target = guest.clone());
        plan.output = output.into();
        match until {
            Until::Elapsed(length) => plan.length = Some(length),
            Until::CommandEnds(command) => plan.command = command,
        }
        plan.host.detail = Detail::Causes;
        plan.exits_of = if vmms.is_empty() { ExitsOf::All } else { ExitsOf::Vmms(vmms) };
        plan.use_own_instance("why");
        Ok(plan)
    }
}
