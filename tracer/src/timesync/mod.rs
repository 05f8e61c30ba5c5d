//! The clock-sync exchanges, each with its host and guest half.
//!
//! The host [`offer`]s protocols and the agent [`choose`]s one. On a connection of their own, the
//! agent then [`serve`]s the host's [`Session`]. In each round of that, the agent runs on every
//! guest CPU in turn. That shows the host the thread behind the CPU ([`vcpu_map`]), and lets one of
//! the [`methods`] bound the offset of its clock ([`rounds`], [`estimate`]).

mod choice;
mod estimate;
mod history;
mod locate;
mod methods;
mod outcome;
mod own;
mod peer;
mod rounds;
mod session;
mod stock;
#[cfg(test)]
mod tests;
mod vcpu_map;
mod wire;

use anyhow::Result;

pub(crate) use choice::{choose, expected, offer};
pub(crate) use outcome::Outcome;
pub(crate) use session::{Session, Setup};

use crate::base::clock::Clock;
use crate::base::time::{Bracket, Timestamp};
use crate::kernel::clock::Reader;
use crate::kernel::sched;
use crate::kernel::starvation::CpuPinner;
use crate::transport::Link;
use wire::Wire;

/// The protocol between two tracers. A stock agent skips a name that it does not know.
const OWN: &str = "tracer-1";
const KVM: &str = "kvm";
const PTP: &str = "ptp";

/// The guest's clock showed `guest` at some moment within `host`.
#[derive(Clone, Copy, Debug)]
struct Reading {
    guest: Timestamp,
    host: Bracket,
}

/// The agent's side, until the host stops or the connection closes. It moves the calling thread
/// from CPU to CPU.
pub(crate) fn serve(link: Link, protocol: &str, clock: &Clock) -> Result<()> {
    sched::raise_priority();
    let mut reader = Reader::open(clock)?;
    let mut wire = Wire::to_host(link);
    let mut pinner = CpuPinner::new()?;
    let served = match protocol {
        OWN => own::guest::serve(&mut wire, &mut reader, &mut pinner),
        _ => stock::serve(&mut wire, &mut reader, &mut pinner, protocol),
    };
    if wire.is_closed() { Ok(()) } else { served }
}
