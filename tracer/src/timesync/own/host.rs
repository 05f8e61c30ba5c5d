//! The host's half. An exchange runs on the CPU that the guest last visited.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use tracer_common::sync::{Topic, kind};

use super::{MARK, ONLINE, PING, PREPARE, Packets, RATE, TRIPS, VISIT, connection, send, words};
use crate::base::ids::{Cpu, Pid, VcpuId};
use crate::base::text::printable;
use crate::base::time::{Bracket, Timestamp};
use crate::kernel::clock::Reader;
use crate::kernel::probes::Probes;
use crate::timesync::estimate::{Bridge, Fact};
use crate::timesync::wire::Wire;
use crate::timesync::{OWN, Reading};

/// The exits for device writes that one exchange can take in: some for each probe, and room for
/// those of other devices.
const MOST_EXITS: usize = 256;

fn ask(wire: &mut Wire, number: u32, question: &[u64]) -> Result<Vec<u64>> {
    send(wire, number, question)?;
    Ok(words(&wire.expect(OWN, number)?))
}

fn brackets(words: &[u64]) -> Vec<Bracket> {
    let pairs = words.as_chunks().0.iter();
    pairs.map(|&[from, to]| Bracket { from: Timestamp(from), to: Timestamp(to) }).collect()
}

/// For each of the first `cpus` CPUs, whether it is online.
pub(in crate::timesync) fn online(wire: &mut Wire, cpus: usize) -> Result<Vec<bool>> {
    let bitmap = ask(wire, ONLINE, &[])?;
    let is_set = |cpu: usize| bitmap.get(cpu / 64).is_some_and(|word| word >> (cpu % 64) & 1 != 0);
    Ok((0..cpus).map(is_set).collect())
}

pub(in crate::timesync) fn tsc_hz(wire: &mut Wire) -> Result<f64> {
    match ask(wire, RATE, &[])?[..] {
        [hz @ 1_000_000..=100_000_000_000, ..] => Ok(hz as f64),
        _ => bail!("the guest's TSC has no believable rate"),
    }
}

/// Moves the guest to `cpu`. Gives that CPU's APIC id, and a reading unless it cannot run there.
pub(in crate::timesync) fn visit(
    wire: &mut Wire,
    reader: &mut Reader,
    cpu: Cpu,
) -> Result<(Option<VcpuId>, Option<Reading>)> {
    let (host, answer) = reader.around(|| ask(wire, VISIT, &[cpu.0.into()]))?;
    let answer = answer?;
    let id = answer.first().and_then(|&id| id.try_into().ok()).map(VcpuId);
    Ok((id, answer.get(1).map(|&guest| Reading { guest: Timestamp(guest), host })))
}

/// What marked `cpuid`s have shown.
pub(in crate::timesync) struct Marks {
    pub(in crate::timesync) thread: Pid,
    pub(in crate::timesync) process: Pid,
    pub(in crate::timesync) facts: Vec<Fact>,
}

/// Only the guest that is told the nonce can bear it, so no other can pass for this one.
pub(in crate::timesync) fn marks(
    wire: &mut Wire,
    reader: &mut Reader,
    probes: &Arc<Probes>,
    count: usize,
) -> Result<Marks> {
    let mut nonce = [0; 4];
    getrandom(&mut nonce, GetRandomFlags::empty())?;
    let nonce = u32::from_ne_bytes(nonce);
    let mut exits = probes.subscribe(Topic::new(kind::MARK, nonce), count)?;
    let before = reader.anchor()?;
    let inside = brackets(&ask(wire, MARK, &[nonce.into(), count as u64])?);
    let bridge = Bridge(before, reader.anchor()?);
    ensure!(inside.len() >= count, "the agent had to leave that CPU");
    let exits = exits.take().0;
    let last = exits.last().context("KVM on this host sees none of the guest's cpuid exits")?;
    let facts = exits.iter().filter(|exit| exit.to != 0).filter_map(|exit| {
        let guest = *inside.get(exit.number as usize)?;
        Some(Fact::host_inside(guest, bridge.within(exit.from, exit.to)))
    });
    Ok(Marks {
        thread: Pid(last.thread),
        process: Pid(last.process),
        facts: facts.flatten().collect(),
    })
}

/// Gives the host's side of each trip, and the guest's answer. The guest's trip `i` begins before
/// the host's trip `i` ends, and ends after the host's next begins.
fn trips(
    wire: &mut Wire,
    reader: &mut Reader,
    count: usize,
    stamped: bool,
) -> Result<(Vec<Bracket>, Vec<Bracket>)> {
    let mut ours = Vec::with_capacity(count + 1);
    let mut answer = Vec::new();
    for i in 0..=count {
        let (trip, back) = reader.around(|| {
            match i {
                0 => send(wire, TRIPS, &[count as u64, stamped.into()])?,
                _ => wire.send(OWN, PING, &[])?,
            }
            wire.expect(OWN, if i < count { PING } else { TRIPS })
        })?;
        answer = back?;
        ours.push(trip);
    }
    Ok((ours, brackets(&words(&answer))))
}

fn facts_of_trips(ours: &[Bracket], theirs: &[Bracket]) -> Vec<Fact> {
    let facts = ours.windows(2).zip(theirs).map(|(ours, &theirs)| {
        Fact::host_inside(theirs, Bracket { from: ours[0].to, to: ours[1].from })
    });
    facts.flatten().collect()
}

/// Round trips, stamped in user space.
pub(in crate::timesync) fn ptp(
    wire: &mut Wire,
    reader: &mut Reader,
    count: usize,
) -> Result<Vec<Fact>> {
    let (ours, theirs) = trips(wire, reader, count, false)?;
    Ok(facts_of_trips(&ours, &theirs))
}

pub(in crate::timesync) fn require_vsock(wire: &Wire) -> Result<()> {
    connection(wire.route()).map(drop)
}

pub(in crate::timesync) fn prepare_stamps(wire: &mut Wire) -> Result<()> {
    send(wire, PREPARE, &[])?;
    let why_not = wire.expect(OWN, PREPARE)?;
    let shown = String::from_utf8_lossy(&why_not[..why_not.len().min(300)]);
    ensure!(shown.is_empty(), "in the guest, {}", printable(&shown));
    Ok(())
}

/// What the two kernels saw of some round trips.
pub(in crate::timesync) struct Stamps {
    pub(in crate::timesync) facts: Vec<Fact>,
    /// The guest's doorbells.
    pub(in crate::timesync) rings: Vec<Bracket>,
    /// Every exit that one of those can have caused.
    pub(in crate::timesync) exits: Vec<Bracket>,
}

/// Round trips, stamped by eBPF. The doorbells are used if the vCPU's `thread` is known.
pub(in crate::timesync) fn vsock(
    wire: &mut Wire,
    reader: &mut Reader,
    probes: &Arc<Probes>,
    thread: Option<Pid>,
    count: usize,
) -> Result<Stamps> {
    let packets = Packets::watch(probes, wire.route(), count + 1)?;
    let topic = thread.map(|thread| Topic::new(kind::DEVICE_WRITE, thread.0 as u32));
    let writes = topic.map(|topic| probes.subscribe(topic, MOST_EXITS)).transpose()?;
    let before = reader.anchor()?;
    let (_, mut theirs) = trips(wire, reader, count, true)?;
    let bridge = Bridge(before, reader.anchor()?);
    let [sent, received] = packets.stamps().context("this kernel did not stamp every packet")?;
    ensure!(theirs.len() >= count, "the guest's kernel did not stamp every packet");
    let rings = theirs.split_off(count);
    let ours: Vec<_> = sent.iter().zip(&received).map(|(&a, &b)| bridge.around(a, b)).collect();
    // With a doorbell's own exit missing, another device's could be taken for it.
    let writes = writes.map(|mut writes| writes.take()).filter(|(_, whole)| *whole);
    let writes = writes.map(|(writes, _)| writes).unwrap_or_default();
    let exits = writes.iter().map(|exit| bridge.within(exit.from, exit.to.max(exit.from)));
    Ok(Stamps { facts: facts_of_trips(&ours, &theirs), rings, exits: exits.collect() })
}
