//! The method `ptp`: round trips, stamped in user space. It needs nothing of either kernel.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Measurement, PROBES};
use crate::base::ids::Cpu;
use crate::timesync::estimate::{Constraint, DriftModel, observe};
use crate::timesync::peer::SyncPeer;
use crate::timesync::{Reading, own, stock};

/// Round trips vary more than exits do, and on a busy machine a quick one is rare. So each CPU gets
/// up to this many probes, while there is time.
const MOST_PROBES: usize = 16 * PROBES;
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// A guest with more CPUs has the probes and the time of this many, to share among them.
const FULLY_PROBED_CPUS: u32 = 4;
/// How many exchanges of trace-cmd's `kvm` protocol stand in for one of its `ptp`.
const KVM_TRIPS: usize = 16;

/// With tracer's agent.
pub(in crate::timesync) fn measure(peer: &mut SyncPeer, model: &DriftModel) -> Result<Measurement> {
    let (started, mut constraints, mut probes) = (Instant::now(), Vec::new(), 0);
    let parts = peer.online_cpus.div_ceil(FULLY_PROBED_CPUS).max(1);
    let (most, time_limit) = (MOST_PROBES / parts as usize, TIME_LIMIT / parts);
    while probes == 0 || (probes < most && started.elapsed() < time_limit) {
        let (ours, theirs) = own::host::trips(&mut peer.wire, &mut peer.reader, PROBES, false)?;
        constraints.extend(own::host::constraints_of_trips(&ours, &theirs));
        probes += PROBES;
    }
    Measurement::new(observe(&constraints, model), probes)
}

/// With trace-cmd's `ptp` protocol, in which each visit to a CPU is a whole exchange.
pub(in crate::timesync) fn from_stock_ptp(
    visit: Reading,
    model: &DriftModel,
) -> Result<Measurement> {
    from_reading(visit, stock::STOCK_PROBES, model)
}

/// With trace-cmd's `kvm` protocol, if KVM's offset cannot be had after all. The guest's rate is
/// not known, so the quickest trip has to do by itself.
pub(in crate::timesync) fn from_stock_kvm(
    peer: &mut SyncPeer,
    cpu: Cpu,
    visit: Reading,
    model: &DriftModel,
) -> Result<Measurement> {
    let mut quickest = visit;
    for _ in 1..KVM_TRIPS {
        let next = stock::kvm_exchange(&mut peer.wire, &mut peer.reader, cpu)?;
        if next.host.width() < quickest.host.width() {
            quickest = next;
        }
    }
    from_reading(quickest, KVM_TRIPS, model)
}

fn from_reading(reading: Reading, probes: usize, model: &DriftModel) -> Result<Measurement> {
    let seen = observe(&Constraint::guest_inside(reading.guest, reading.host), model);
    Ok(Measurement { seen: seen.context("the guest's time is absurd")?, probes, thread: None })
}
