//! The plan of `tracer why`, which has no flags to choose events with.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::{Detail, Mode, Plan, Target};

/// The rings of all CPUs together take no more than this, in KiB.
const ALL_RINGS_KB: u64 = 512 << 10;
const SMALLEST_RING_KB: u64 = 1 << 10;
const LARGEST_RING_KB: u64 = 8 << 10;

/// What ends a recording, apart from a signal.
#[derive(Clone, Debug)]
pub(crate) enum Until {
    Elapsed(Duration),
    CommandEnds(Vec<OsString>),
}

impl Plan {
    /// Records a host of `cpus` CPUs in an instance of its own, and the `guests` through their agents.
    pub(crate) fn for_why(
        output: &Path,
        until: Until,
        guests: &[Target],
        cpus: u32,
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
        let share = ALL_RINGS_KB / u64::from(cpus.max(1));
        plan.use_own_instance("why", share.clamp(SMALLEST_RING_KB, LARGEST_RING_KB));
        Ok(plan)
    }
}
