//! The packets that are on their way between a guest's network cards and its taps on the host.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;

use super::doorbells::Call;
use super::request::{DeviceAddress, TapIndex};
use crate::base::ids::VcpuIndex;
use crate::base::keep_latest;
use crate::base::time::Ticks;
use crate::format::bytes::{padded, until_nul};
use crate::model::io::{Operation, Packet};
use crate::model::tasks::Task;

/// How many packets are kept at each end. A tap's own queue holds 1000.
const KEPT_PACKETS: usize = 1024;
/// How far back a packet that goes to its driver is looked for among those that were queued.
const SEARCHED_PACKETS: usize = 64;
/// Further reasons for drops are not told apart.
const MOST_REASONS: usize = 256;
/// The kernel's limit for the name of a network device.
pub(super) type CardName = [u8; 16];

#[derive(Debug, Default)]
pub(crate) struct Tap {
    pub(crate) name: String,
    /// By direction and the kernel's number for a reason: its name, and how many were dropped for it.
    pub(crate) drops: BTreeMap<(Operation, Option<u64>), (Option<String>, u64)>,
    pub(super) card: Option<CardName>,
    pub(super) device: Option<DeviceAddress>,
    /// By queue, the thread that reads it.
    pub(super) readers: HashMap<u16, Task>,
    /// The thread that last wrote to it.
    pub(super) writer: Option<Task>,
    pub(super) arrivals: VecDeque<Arrival>,
}

impl Tap {
    /// What the guest calls its end.
    pub(crate) fn card(&self) -> Option<String> {
        Some(String::from_utf8_lossy(until_nul(self.card.as_ref()?)).into())
    }
}

/// A packet for the guest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) time: Ticks,
    pub(super) bytes: u32,
    pub(super) queue: u16,
    pub(super) server: Option<Task>,
    /// Whether that is just the thread that last wrote to the tap.
    pub(super) is_guess: bool,
    pub(super) is_alone: bool,
    /// When its server next went to sleep.
    pub(super) served: Option<Ticks>,
}

/// A packet from the guest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outgoing {
    pub(super) card: CardName,
    buffer: u64,
    pub(super) bytes: u32,
    pub(super) task: Option<Task>,
    pub(super) queued: Ticks,
    pub(super) sent: Ticks,
    /// Until another task runs there.
    vcpu: Option<VcpuIndex>,
    pub(super) call: Option<Call>,
}

#[derive(Debug, Default)]
pub(super) struct Packets {
    pub(super) taps: Vec<Tap>,
    queued: VecDeque<(u64, Option<Task>, Ticks)>,
    pub(super) sent: VecDeque<Outgoing>,
}

impl Packets {
    pub(super) fn new(taps: BTreeSet<String>) -> Self {
        let taps = taps.into_iter().map(|name| Tap { name, ..Tap::default() }).collect();
        Self { taps, ..Self::default() }
    }

    pub(super) fn queue(&mut self, packet: &Packet<'_>, task: Option<Task>, now: Ticks) {
        keep_latest(&mut self.queued, (packet.buffer, task, now), KEPT_PACKETS);
    }

    pub(super) fn send(
        &mut self,
        packet: &Packet<'_>,
        vcpu: VcpuIndex,
        task: Option<Task>,
        now: Ticks,
    ) {
        let mut latest = self.queued.iter().enumerate().rev().take(SEARCHED_PACKETS);
        let position = latest.find(|(_, queued)| queued.0 == packet.buffer).map(|found| found.0);
        let queued = position.and_then(|position| self.queued.remove(position));
        let (task, queued) = queued.map_or((task, now), |(_, task, queued)| (task, queued));
        let (card, Packet { buffer, bytes, .. }) = (padded(packet.device), *packet);
        // A bond or a VLAN passes it on to the card.
        self.sent.pop_back_if(|above| {
            above.buffer == buffer && above.call.is_none() && above.card != card
        });
        let (vcpu, call) = (Some(vcpu), None);
        let outgoing = Outgoing { card, buffer, bytes, task, queued, sent: now, vcpu, call };
        keep_latest(&mut self.sent, outgoing, KEPT_PACKETS);
    }

    /// The doorbell is for what its vCPU has just sent to one card.
    pub(super) fn ring(&mut self, call: Call) {
        let own = self.sent.iter_mut().rev().take(SEARCHED_PACKETS);
        let mut own = own.filter(|packet| packet.vcpu == Some(call.vcpu)).peekable();
        let Some(card) = own.peek().map(|last| last.card) else { return };
        let is_its = |packet: &&mut Outgoing| {
            packet.card == card && packet.call.is_none_or(|known| known.is(&call))
        };
        own.take_while(is_its).for_each(|packet| packet.call = Some(call));
    }

    #[inline]
    pub(super) fn switch(&mut self, vcpu: VcpuIndex) {
        let latest = self.sent.iter_mut().rev().take(SEARCHED_PACKETS);
        latest.filter(|packet| packet.vcpu == Some(vcpu)).for_each(|packet| packet.vcpu = None);
    }

    pub(super) fn arrive(&mut self, tap: TapIndex, packet: &Packet<'_>, time: Ticks) {
        let (tap, Packet { bytes, queue, .. }) = (&mut self.taps[tap.0], *packet);
        // A server that is awake, as when it has just sent a request, needs no waking.
        let reader = tap.readers.get(&queue).copied();
        let (server, is_guess) = (reader.or(tap.writer), reader.is_none());
        let ahead = tap.arrivals.back_mut().filter(|last| last.served.is_none());
        let is_alone = ahead.map(|last| last.is_alone = false).is_none();
        let arrival = Arrival { time, bytes, queue, server, is_guess, is_alone, served: None };
        keep_latest(&mut tap.arrivals, arrival, KEPT_PACKETS);
    }

    /// The latest packet for a tap has woken this thread.
    pub(super) fn learn_server(&mut self, tap: TapIndex, server: Task) {
        let tap = &mut self.taps[tap.0];
        if let Some(last) = tap.arrivals.back_mut() {
            (last.server, last.is_guess) = (Some(server), false);
            tap.readers.insert(last.queue, server);
        }
    }

    pub(super) fn forget_latest(&mut self, tap: TapIndex) {
        self.taps[tap.0].arrivals.pop_back();
    }

    /// `code` is the kernel's number for the reason, and `name` gives its name for that.
    pub(super) fn count_drop(
        &mut self,
        (tap, direction): (TapIndex, Operation),
        code: Option<u64>,
        name: impl FnOnce() -> Option<String>,
    ) {
        let drops = &mut self.taps[tap.0].drops;
        let code =
            code.filter(|_| drops.len() < MOST_REASONS || drops.contains_key(&(direction, code)));
        drops.entry((direction, code)).or_insert_with(|| (code.and_then(|_| name()), 0)).1 += 1;
    }

    pub(super) fn lose_events(&mut self) {
        self.queued.clear();
        self.sent.clear();
        self.taps.iter_mut().for_each(|tap| tap.arrivals.clear());
    }
}
