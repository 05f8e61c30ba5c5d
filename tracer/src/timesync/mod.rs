//! The clock-sync exchanges, each with its host and guest half.
//!
//! The host [`offer`]s protocols and the agent [`choose`]s one. On a connection of their own, the
//! agent then [`serve`]s the host's [`Session`]. In each round of that, the agent runs on every
//! guest CPU in turn, which shows the host both the thread behind that CPU and the offset of its
//! clock. `docs/sync.md` describes the methods.

mod estimate;
mod history;
mod locate;
mod measure;
mod outcome;
mod own;
mod rounds;
mod session;
mod stock;
#[cfg(test)]
mod tests;
mod wire;

use anyhow::Result;

pub(crate) use outcome::Outcome;
pub(crate) use session::{Session, Setup};

use crate::base::clock::Clock;
use crate::base::time::{Bracket, Timestamp};
use crate::format::private::sync::Method;
use crate::kernel::clock::{self, Reader};
use crate::kernel::starvation::Visitor;
use crate::kernel::{bpf, kvm, probes};
use crate::plan::SyncChoice;
use crate::transport::Link;
use wire::Wire;

/// The protocol between two tracers. A stock agent skips a name that it does not know.
const OWN: &str = "tracer-1";
const KVM: &str = "kvm";
const PTP: &str = "ptp";

/// Linux's own limit.
pub(crate) const MOST_CPUS: u32 = 8192;

/// The guest's clock showed `guest` at some moment within `host`.
#[derive(Clone, Copy, Debug)]
struct Reading {
    guest: Timestamp,
    host: Bracket,
}

/// Whether KVM's TSC offsets tie this host's `clock` to its guests' for longer than a moment.
fn has_exact_offsets(clock: &Clock) -> bool {
    *clock == Clock::Tsc && clock::tsc_instability().is_none()
}

/// The names of the protocols that the host offers.
pub(crate) fn offer(choice: SyncChoice, clock: &Clock) -> Vec<String> {
    let exact =
        || has_exact_offsets(clock) && (bpf::usable().is_ok() || kvm::debugfs_usable().is_ok());
    let stock: &[&str] = match choice {
        _ if !clock.tells_time() => &[],
        SyncChoice::Auto if exact() => &[KVM, PTP],
        SyncChoice::Auto | SyncChoice::Ptp => &[PTP],
        SyncChoice::Kvm => &[KVM],
        SyncChoice::Cpuid | SyncChoice::Vsock | SyncChoice::None => &[],
    };
    [OWN].iter().chain(stock).map(|&name| name.to_owned()).collect()
}

/// The best of the `offered` protocols for an agent that traces with `clock`.
pub(crate) fn choose(offered: &[String], clock: &Clock) -> Option<String> {
    let fitting = [OWN, KVM, PTP].into_iter().filter(|&name| name != KVM || *clock == Clock::Tsc);
    fitting.map(str::to_owned).find(|name| offered.contains(name))
}

/// The agent's side, until the host stops or the connection closes. It moves the calling thread
/// from CPU to CPU.
pub(crate) fn serve(link: Link, protocol: &str, clock: &Clock) -> Result<()> {
    clock::hurry();
    let mut reader = Reader::open(clock)?;
    let mut wire = Wire::to_host(link);
    let mut visitor = Visitor::new()?;
    let served = match protocol {
        OWN => own::guest::serve(&mut wire, &mut reader, &mut visitor),
        _ => stock::serve(&mut wire, &mut reader, &mut visitor, protocol),
    };
    if wire.is_closed() { Ok(()) } else { served }
}

/// The method that `auto` would take on this host, with our agent or a stock one, and why it is
/// not a better one. This changes nothing.
pub(crate) fn expected(clock: &Clock, our_agent: bool) -> (Method, Option<String>) {
    let why = |error: anyhow::Error| format!("{error:#}");
    let inexact = match has_exact_offsets(clock).then(probes::could_read_vcpus) {
        Some(Ok(())) => return (Method::Kvm, None),
        Some(Err(_)) if kvm::debugfs_usable().is_ok() => return (Method::Kvm, None),
        Some(Err(error)) => why(error),
        None => clock::tsc_instability().unwrap_or("the kvm method needs the clock x86-tsc".into()),
    };
    match bpf::usable() {
        _ if !our_agent => {
            (Method::Ptp, Some(format!("{inexact}, and cpuid needs tracer's agent")))
        }
        Ok(()) if cfg!(target_arch = "x86_64") => (Method::Cpuid, Some(inexact)),
        Ok(()) => (Method::Ptp, Some("the other methods are for x86-64".into())),
        Err(error) => (Method::Ptp, Some(why(error))),
    }
}
