//! The method `vsock`: round trips whose packets eBPF stamps in both kernels. The guest's doorbells,
//! and the exits that they cause, tighten the result.

use anyhow::{Context, Result, ensure};
use log::debug;
use tracer_common::sync::{Topic, kind};

use super::{Measurement, PROBES};
use crate::base::ids::Pid;
use crate::kernel::probes::{Attached, Hooks};
use crate::timesync::estimate::{Bridge, DriftModel, tighten};
use crate::timesync::own::{self, Packets};
use crate::timesync::peer::SyncPeer;

/// The exits for device writes that one exchange can take in: some for each probe, and room for
/// those of other devices.
const MOST_EXITS: usize = 256;

pub(in crate::timesync) fn prepare(peer: &mut SyncPeer) -> Result<Vec<Attached>> {
    let mut attached =
        vec![peer.probes.attach(Hooks::PacketsIn)?, peer.probes.attach(Hooks::PacketsOut)?];
    own::host::prepare_stamps(&mut peer.wire)?;
    attached.extend(peer.attach_if_possible(Hooks::DeviceWrites));
    Ok(attached)
}

/// The doorbells are used only if the vCPU's `thread` is known.
pub(in crate::timesync) fn measure(
    peer: &mut SyncPeer,
    thread: Option<Pid>,
    model: &DriftModel,
) -> Result<Measurement> {
    let packets = Packets::watch(&peer.probes, peer.wire.route(), PROBES + 1)?;
    let topic = thread.map(|thread| Topic::new(kind::DEVICE_WRITE, thread.0 as u32));
    let writes = topic.map(|topic| peer.probes.subscribe(topic, MOST_EXITS)).transpose()?;
    let before = peer.reader.anchor()?;
    let (_, mut theirs) = own::host::trips(&mut peer.wire, &mut peer.reader, PROBES, true)?;
    let bridge = Bridge(before, peer.reader.anchor()?);
    let [sent, received] = packets.stamps().context("this kernel did not stamp every packet")?;
    ensure!(theirs.len() >= PROBES, "the guest's kernel did not stamp every packet");
    let doorbells = theirs.split_off(PROBES);
    let ours: Vec<_> = sent.iter().zip(&received).map(|(&a, &b)| bridge.around(a, b)).collect();
    let mut exits = Vec::new();
    // With a doorbell's own exit missing, another device's could be taken for it.
    if let Some((writes, true)) = writes.map(|mut writes| writes.take()) {
        exits.extend(writes.iter().map(|exit| bridge.within(exit.from, exit.to.max(exit.from))));
    }
    debug!("{} doorbells, {} exits for devices", doorbells.len(), exits.len());
    let constraints = own::host::constraints_of_trips(&ours, &theirs);
    Measurement::new(tighten(&constraints, &doorbells, &exits, model), PROBES)
}
