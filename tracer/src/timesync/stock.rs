//! trace-cmd's two sync protocols, each with its host and guest half.
//!
//! The host names a guest CPU. The guest moves there and leads one exchange:
//!
//! - `kvm`: it sends a reading of its clock, and gets an answer that it does not use.
//! - `ptp`: it sends probes that the host stamps and echoes. The host then sends its stamps, and
//!   the guest answers with one time and its offset.

use std::time::{Duration, Instant};

use anyhow::Result;
use log::debug;

use super::wire::{COMMON, COMMON_PROBE, COMMON_STOP, Wire};
use super::{KVM, PTP, Reading};
use crate::base::ids::Cpu;
use crate::base::time::{Bracket, Timestamp};
use crate::kernel::clock::Reader;
use crate::kernel::starvation::CpuPinner;

const KVM_REQUEST: u32 = 1;
const KVM_RESPONSE: u32 = 2;
const KVM_SIZE: usize = 32;

const PTP_START: u32 = 1;
const PTP_PROBE: u32 = 2;
const PTP_PROBES: u32 = 3;
const PTP_OFFSET: u32 = 4;
const PTP_END: u32 = 5;
/// In `START`: judge by the fastest probe, and use the trace clock.
const FASTEST: u32 = 1;
const TRACE_CLOCK: u32 = 2;
/// A stock guest sends this many probes. `PROBES` has twice as many slots.
pub(super) const STOCK_PROBES: usize = 339;
const SLOT_SIZE: usize = 12;
/// Our guest sends as many, unless they are slow: then it stops after this many and this long.
const FEWEST_PROBES: usize = 16;
const PROBING_TIME: Duration = Duration::from_millis(250);
/// How many of its stamps the host lets the guest choose from.
const SHORTLIST: usize = 8;

fn call_to(wire: &mut Wire, cpu: Cpu) -> Result<()> {
    wire.send(COMMON, COMMON_PROBE, &(cpu.0 as u16).to_ne_bytes())
}

/// The host's half of `kvm`. KVM's offset is not the guest's business, so the answer holds none.
pub(super) fn kvm_exchange(wire: &mut Wire, reader: &mut Reader, cpu: Cpu) -> Result<Reading> {
    let (host, request) = reader.around(|| {
        call_to(wire, cpu)?;
        wire.expect_array::<KVM_SIZE>(KVM, KVM_REQUEST)
    })?;
    let guest = u64::from_ne_bytes(request?.as_chunks().0[0]);
    wire.send(KVM, KVM_RESPONSE, [guest, 0, 1, 0].map(u64::to_ne_bytes).as_flattened())?;
    Ok(Reading { guest: Timestamp(guest), host })
}

/// The host's half of `ptp`.
///
/// The guest tells only the middle between sending one probe and getting it back. It sent that
/// probe between our stamp of it and the one before, and got it back before the next, so the middle
/// lies within half a gap on each side. That is a bound, and we offer only the stamps that give a
/// tight one.
pub(super) fn ptp_exchange(wire: &mut Wire, reader: &mut Reader, cpu: Cpu) -> Result<Reading> {
    call_to(wire, cpu)?;
    let start: [u8; 8] = wire.expect_array(PTP, PTP_START)?;
    if u32::from_be_bytes(start.as_chunks().0[1]) & TRACE_CLOCK == 0 {
        return Err(wire.fail("the guest does not sync its trace clock"));
    }
    wire.send(PTP, PTP_START, &start)?;
    let mut stamps: Vec<u64> = Vec::with_capacity(STOCK_PROBES);
    loop {
        let said = wire.receive()?;
        let next = (stamps.len() as u32 + 1).to_be_bytes();
        match (said.protocol.as_str(), said.number) {
            (PTP, PTP_END) => break,
            (PTP, PTP_PROBE) if said.payload == next && stamps.len() < STOCK_PROBES => {
                let (stamp, echoed) = reader.around(|| wire.send(PTP, PTP_PROBE, &next))?;
                echoed?;
                stamps.push(stamp.from.0);
            }
            _ => return Err(wire.out_of_turn(&said)),
        }
    }

    let mut shortlist: Vec<usize> = (1..stamps.len().saturating_sub(1)).collect();
    shortlist.sort_by_key(|&i| stamps[i + 1].wrapping_sub(stamps[i - 1]));
    shortlist.truncate(SHORTLIST);
    let mut message = [&start[..4], &(stamps.len() as u32).to_be_bytes()].concat();
    for (i, &stamp) in stamps.iter().enumerate() {
        message.extend(if shortlist.contains(&i) { stamp } else { 0 }.to_be_bytes());
        message.extend((i as u32 + 1).to_be_bytes());
    }
    message.resize(8 + 2 * STOCK_PROBES * SLOT_SIZE, 0);
    wire.send(PTP, PTP_PROBES, &message)?;

    let answer: [u8; 16] = wire.expect_array(PTP, PTP_OFFSET)?;
    let [time, offset] = [0, 1].map(|i| u64::from_be_bytes(answer.as_chunks().0[i]));
    let Some(&i) = shortlist.iter().find(|&&i| stamps[i] == time.wrapping_add(offset)) else {
        return Err(wire.fail("the guest's ptp offset fits none of the probes"));
    };
    let middle = |other: usize| stamps[i].midpoint(stamps[other]);
    let host = Bracket { from: Timestamp(middle(i - 1)), to: Timestamp(middle(i + 1) + 1) };
    Ok(Reading { guest: Timestamp(time), host })
}

/// The guest's half of both, until the host says stop.
pub(super) fn serve(
    wire: &mut Wire,
    reader: &mut Reader,
    pinner: &mut CpuPinner,
    protocol: &str,
) -> Result<()> {
    for series in 1.. {
        let said = wire.receive()?;
        let cpu = match (said.protocol.as_str(), said.number, said.payload.as_slice()) {
            (COMMON, COMMON_STOP, _) => break,
            (COMMON, COMMON_PROBE, &[a, b]) => Cpu(u16::from_ne_bytes([a, b]).into()),
            _ => return Err(wire.out_of_turn(&said)),
        };
        // The host drops all samples unless it has one for every CPU, offline ones too.
        pinner.pin_to(cpu).unwrap_or_else(|error| debug!("cannot run on CPU {cpu}: {error}"));
        if protocol == KVM {
            let request = [reader.now()?.0, 0, 0, 0].map(u64::to_ne_bytes);
            wire.send(KVM, KVM_REQUEST, request.as_flattened())?;
            wire.expect(KVM, KVM_RESPONSE)?;
        } else {
            lead_ptp(wire, reader, series)?;
        }
    }
    Ok(())
}

fn lead_ptp(wire: &mut Wire, reader: &mut Reader, series: u32) -> Result<()> {
    wire.send(
        PTP,
        PTP_START,
        [series, FASTEST | TRACE_CLOCK].map(u32::to_be_bytes).as_flattened(),
    )?;
    wire.expect(PTP, PTP_START)?;
    let (started, mut trips) = (Instant::now(), Vec::new());
    for number in (1..=STOCK_PROBES as u32).map(u32::to_be_bytes) {
        if trips.len() >= FEWEST_PROBES && started.elapsed() > PROBING_TIME {
            break;
        }
        let (trip, echo) = reader.around(|| {
            wire.send(PTP, PTP_PROBE, &number)?;
            wire.expect_array(PTP, PTP_PROBE)
        })?;
        if echo? != number {
            return Err(wire.fail("the host echoed the wrong probe"));
        }
        trips.push((number, trip));
    }
    wire.send(PTP, PTP_END, &[])?;

    let message = wire.expect(PTP, PTP_PROBES)?;
    let slots = message.get(8..).unwrap_or_default().as_chunks::<SLOT_SIZE>().0;
    let mut probes: Vec<(Bracket, Timestamp)> = Vec::new();
    for (slot, (number, trip)) in slots.iter().zip(trips) {
        let stamp = u64::from_be_bytes(slot.as_chunks().0[0]);
        if stamp != 0 && slot.ends_with(&number) {
            probes.push((trip, Timestamp(stamp)));
        }
    }
    let Some((trip, stamp)) = probes.into_iter().min_by_key(|(trip, _)| trip.width()) else {
        return Err(wire.fail("the host stamped none of the probes"));
    };
    let time = trip.from.0.midpoint(trip.to.0);
    let offset = stamp.0.wrapping_sub(time);
    wire.send(PTP, PTP_OFFSET, [time, offset].map(u64::to_be_bytes).as_flattened())
}
