//! Makes a request of each packet, as it comes out at the other end.
//!
//! A packet keeps its length and its place in its queue. One that never comes out at the other end
//! would shift all later links, so it is forgotten once its server has gone to sleep.

use super::Context;
use super::interrupts::IrqKind;
use super::request::{Device, Ending, Family, Link, Request, Source, Stage, TapIndex};
use super::taps::{Arrival, Outgoing, Packets, Tap};
use super::vm::VmIo;
use super::walk::{Past, Walk};
use crate::base::ids::VcpuIndex;
use crate::base::time::Ticks;
use crate::format::bytes::padded;
use crate::format::catalog::KnownEvent;
use crate::model::io::{Operation, Packet};
use crate::model::tasks::Task;

impl VmIo {
    fn sees_packets(&self, past: &Past<'_>) -> bool {
        [KnownEvent::PacketSent, KnownEvent::PacketPolled, KnownEvent::PacketReceived]
            .into_iter()
            .any(|event| self.guest_shows(past.model, event))
    }

    fn packet(
        &self,
        (tap, bytes): (TapIndex, u32),
        operation: Operation,
        walk: Walk<'_>,
    ) -> Request {
        let request = Request::new(self.vm, Device::Tap(tap), walk.finish());
        Request { operation: Some(operation), bytes: Some(bytes.into()), ..request }
    }

    /// The tap that a thread is writing to, if the doorbells that it has to answer leave only one.
    pub(super) fn written_by(&self, thread: Task) -> Option<TapIndex> {
        let open = || self.doorbells.open.iter().filter(|open| open.call.server == thread);
        let taps = || (0..).map(TapIndex).zip(&self.packets.taps);
        let is_rung = |tap: &Tap| open().any(|open| tap.device == Some(open.call.device));
        let is_known = taps().any(|(_, tap)| is_rung(tap));
        let mut found =
            taps().filter(|(_, tap)| if is_known { is_rung(tap) } else { tap.device.is_none() });
        found.next().filter(|_| found.next().is_none()).map(|only| only.0)
    }

    /// A packet from the guest enters the host. `thread` wrote it, if the trace shows which did.
    pub(super) fn depart(
        &mut self,
        context: &mut Context<'_>,
        (tap, bytes): (TapIndex, u32),
        thread: Option<Task>,
    ) {
        let (now, own) = (context.now(), &mut self.packets.taps[tap.0]);
        let Some(thread) = thread.or(own.writer) else { return };
        own.writer = Some(thread);
        let card = own.card;
        self.note_output(thread, now);
        let served = self.doorbells.served_by(thread, Family::Net);
        let rung = served.map(|position| self.doorbells.open.remove(position).call);
        if let Some(call) =
            rung.filter(|_| self.doorbells.open.iter().all(|o| o.call.server != thread))
        {
            self.packets.taps[tap.0].device = Some(call.device);
        }

        let idle_since = self.doorbells.idle_since.get(&thread).copied().unwrap_or_default();
        let is_its = |packet: &Outgoing| match packet.call {
            Some(call) => call.server == thread,
            None => card.map_or(rung.is_some(), |card| card == packet.card),
        };
        let Packets { sent, taps, .. } = &mut self.packets;
        // Most of a guest's devices, such as its loopback, lead to no tap.
        let is_inner = |packet: &Outgoing| {
            packet.call.is_none() && taps.iter().all(|tap| tap.card != Some(packet.card))
        };
        sent.retain(|packet| {
            packet.call.map_or(packet.sent, |call| call.time) >= idle_since
                || !is_its(packet) && !is_inner(packet)
        });
        let position = sent.iter().position(|packet| is_its(packet) && packet.bytes == bytes);
        let packet = position.and_then(|position| sent.remove(position));
        let is_alone = !sent.iter().any(is_its);
        let (call, link) = match packet {
            Some(packet) => {
                let has_twin = sent.iter().any(|other| is_its(other) && other.bytes == bytes);
                (packet.call, Link::certain_if(!has_twin))
            }
            None => (rung, Link::certain_if(rung.is_some_and(|call| call.is_alone))),
        };
        let Some(start) = call.map(|call| call.time).or(packet.map(|packet| packet.sent)) else {
            return;
        };
        if let Some(packet) = packet.filter(|packet| packet.call.is_some()) {
            self.packets.taps[tap.0].card = Some(packet.card);
        }
        if !context.wants(packet.map_or(start, |packet| packet.queued), now) {
            return;
        }
        let mut walk = Walk::new(context.past, self.vm, now, is_alone && link == Link::Certain);
        walk.server_part(start, thread, link);
        if let Some(call) = call {
            walk.step(
                packet.map_or(call.exit, |packet| packet.sent),
                Stage::Doorbell(call.vcpu),
                link,
            );
        }
        packet.iter().for_each(|packet| walk.step(packet.queued, Stage::GuestQueue, link));
        context.done.push(Request {
            vcpu: call.map(|call| call.vcpu),
            task: packet.and_then(|packet| packet.task),
            ..self.packet((tap, bytes), Operation::Send, walk)
        });
    }

    /// A server has raised an interrupt for `target`, or else has gone to sleep.
    pub(super) fn deliver(
        &mut self,
        context: &mut Context<'_>,
        server: Task,
        time: Ticks,
        target: Option<VcpuIndex>,
    ) {
        let is_its = |arrival: &Arrival| {
            arrival.server == Some(server) && arrival.served.is_none() && arrival.time < time
        };
        for tap in (0..self.packets.taps.len()).map(TapIndex) {
            if self.packets.taps[tap.0]
                .arrivals
                .back()
                .is_none_or(|last| last.served.is_some() && last.server == Some(server))
            {
                continue;
            }
            let is_followed = self.sees_packets(&context.past);
            let arrivals = &mut self.packets.taps[tap.0].arrivals;
            if is_followed {
                let own = arrivals.iter_mut().filter(|arrival| target.is_none() && is_its(arrival));
                own.for_each(|arrival| arrival.served = Some(time));
                continue;
            }
            let own: Vec<_> = arrivals.iter().copied().filter(is_its).collect();
            arrivals.retain(|arrival| !is_its(arrival) && arrival.server.is_some());
            for arrival in own {
                if !context.wants(arrival.time, time) {
                    continue;
                }
                let mut walk = Walk::new(context.past, self.vm, time, arrival.is_alone);
                walk.server_part(arrival.time, server, Link::certain_if(arrival.is_alone));
                let request = self.packet((tap, arrival.bytes), Operation::Receive, walk);
                match target {
                    Some(vcpu) => {
                        self.tails.raise(context, vcpu, Request { vcpu: target, ..request })
                    }
                    None => context.done.push(request),
                }
            }
        }
    }

    /// The guest's driver takes a packet from its card.
    pub(super) fn receive(
        &mut self,
        context: &mut Context<'_>,
        packet: &Packet<'_>,
        vcpu: VcpuIndex,
    ) {
        let (now, card) = (context.now(), padded(packet.device));
        let handler =
            self.interrupts.behind(vcpu, false, IrqKind::Input(packet.queue.checked_sub(1)));
        let Some((handler, raised)) = handler.and_then(|one| Some((one, one.raised?))) else {
            return;
        };
        let Source::Thread(server) = raised.source else { return };
        let is_known = self.packets.taps.iter().any(|tap| tap.card == Some(card));
        let is_it = |arrival: &Arrival| {
            let is_fresh = || context.past.next_sleep(server, arrival.time, now) >= raised.time;
            arrival.bytes == packet.bytes
                && (arrival.server == Some(server) || arrival.is_guess && is_fresh())
        };
        let mut taps = (0..).map(TapIndex).zip(&mut self.packets.taps);
        let found = taps.find_map(|(index, tap)| {
            if tap.card != is_known.then_some(card) {
                return None;
            }
            // What was delivered before this interrupt has had one of its own, or was dropped.
            let is_stale = |one: &Arrival| one.served.is_some_and(|served| served < raised.time);
            tap.arrivals
                .retain(|one| one.server.is_some_and(|own| own != server || !is_stale(one)));
            let arrival = tap.arrivals.remove(tap.arrivals.iter().position(is_it)?)?;
            tap.card = Some(card);
            tap.readers.insert(arrival.queue, server);
            Some((index, arrival, Link::certain_if(!tap.arrivals.iter().any(is_it))))
        });
        let Some((tap, arrival, link)) = found.filter(|found| context.wants(found.1.time, now))
        else {
            return;
        };
        let mut walk = Walk::new(context.past, self.vm, now, arrival.is_alone);
        if handler.entered >= arrival.time {
            walk.step(handler.entered, Stage::Completion(vcpu), link);
        }
        let (end, link) = match raised.time >= arrival.time {
            true => (raised.time, link),
            false => (arrival.served.unwrap_or(now), Link::Statistical),
        };
        walk.step(end, Stage::Interrupt(handler.vcpu), link);
        walk.server_part(arrival.time, server, link);
        let request = self.packet((tap, packet.bytes), Operation::Receive, walk);
        self.tails.complete(context, vcpu, Request { vcpu: Some(handler.vcpu), ..request });
    }

    /// The oldest packet of each tap whose server has not got to it.
    pub(super) fn finish_packets(&mut self, context: &mut Context<'_>) {
        let (past, now) = (context.past, context.now());
        for (index, tap) in (0..).map(TapIndex).zip(&self.packets.taps) {
            let mut all = tap.arrivals.iter().filter_map(|one| Some((one, one.server?)));
            let waiting = all.find(|(one, server)| {
                one.served.is_none() && past.next_sleep(*server, one.time, now) == now
            });
            if let Some((arrival, server)) = waiting {
                let mut walk = Walk::new(past, self.vm, now, arrival.is_alone);
                walk.server_part(arrival.time, server, Link::Certain);
                let request = self.packet((index, arrival.bytes), Operation::Receive, walk);
                context.done.push(Request { ending: Ending::Pending, ..request });
            }
        }
    }
}
