//! The devices of one VM, and what its guest's events mean for them.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Context;
use super::doorbells::{Doorbells, Write};
use super::guest_disks::GuestDisks;
use super::interrupts::{Interrupts, Raised};
use super::request::{DeviceAddress, Family, Source};
use super::storage::HostIo;
use super::tails::Tails;
use super::taps::Packets;
use crate::base::ids::{VcpuId, VcpuIndex, VmIndex};
use crate::base::keep_latest;
use crate::base::time::Ticks;
use crate::format::catalog::KnownEvent;
use crate::format::private::settings::VmDevices;
use crate::model::HostModel;
use crate::model::decode::{Decoded, Irq};
use crate::model::io::IoEvent;
use crate::model::tasks::Task;
use crate::model::threads::ThreadState;
use crate::timeline::Event;

/// How many of the latest results of a VM's threads are kept.
const KEPT_OUTPUTS: usize = 1024;

#[derive(Debug)]
pub(super) struct VmIo {
    pub(super) vm: VmIndex,
    pub(super) doorbells: Doorbells,
    pub(super) interrupts: Interrupts,
    /// The requests to host disks that are complete, and that the guest has not heard of yet.
    pub(super) unanswered: Vec<HostIo>,
    pub(super) disks: GuestDisks,
    pub(super) packets: Packets,
    pub(super) tails: Tails,
    /// When each of its threads made a request, sent a packet or raised an interrupt.
    pub(super) outputs: VecDeque<(Ticks, Task)>,
    /// In a file without the events of I/O: the only device that a vCPU can have been woken for.
    woken_for: HashMap<VcpuIndex, DeviceAddress>,
    vcpus: HashMap<VcpuId, VcpuIndex>,
}

impl VmIo {
    pub(super) fn new(vm: VmIndex, devices: VmDevices) -> Self {
        let (doorbells, interrupts, unanswered, tails, outputs, woken_for, vcpus) =
            Default::default();
        let (disks, packets) = (GuestDisks::new(devices.raw_disks), Packets::new(devices.taps));
        Self {
            vm,
            doorbells,
            interrupts,
            unanswered,
            disks,
            packets,
            tails,
            outputs,
            woken_for,
            vcpus,
        }
    }

    pub(super) fn vcpu_with_id(&mut self, model: &HostModel<'_>, id: VcpuId) -> Option<VcpuIndex> {
        if let Some(&known) = self.vcpus.get(&id) {
            return Some(known);
        }
        let table = &model.vcpu_table;
        let found = table.vcpus_of(self.vm).find(|&vcpu| table[vcpu].id == Some(id))?;
        Some(*self.vcpus.entry(id).or_insert(found))
    }

    /// Whether its guest's file has such events, and has not ended.
    pub(super) fn guest_shows(&self, model: &HostModel<'_>, event: KnownEvent) -> bool {
        let guest = model.vcpu_table.vms[self.vm].machine.map(|machine| &model.machines[machine]);
        guest.is_some_and(|guest| guest.decoder.has_seen(event) && !guest.coverage.is_over())
    }

    pub(super) fn note_output(&mut self, thread: Task, now: Ticks) {
        keep_latest(&mut self.outputs, (now, thread), KEPT_OUTPUTS);
    }

    pub(super) fn ring(&mut self, context: &mut Context<'_>, write: Write, woken: Option<Task>) {
        let Some(call) = self.doorbells.ring(write, woken) else { return };
        let family = self.doorbells.family(call.device);
        if family != Some(Family::Net) {
            self.disks.ring(call);
        }
        if family != Some(Family::Disk) {
            self.packets.ring(call);
        }
        if context.past.model.vm_served_by(call.server) != Some(self.vm) {
            self.doorbells.close(&call);
        } else if let Some(oldest) = self.doorbells.take_surplus() {
            self.give_up(context, &oldest, context.now());
        }
    }

    pub(super) fn raise(&mut self, context: &mut Context<'_>, raised: Raised) {
        self.interrupts.raise(raised);
        let Source::Thread(thread) = raised.source else { return };
        self.note_output(thread, raised.time);
        if raised.vector.is_none() {
            let own = self.doorbells.open.iter().filter(|open| open.call.server == thread);
            let mut devices = own.map(|open| open.call.device);
            if let Some(only) = devices.next().filter(|&first| devices.all(|other| other == first))
            {
                self.woken_for.insert(raised.vcpu, only);
            }
        }
        self.answer_calls(context, thread, raised);
        self.deliver(context, thread, raised.time, Some(raised.vcpu));
    }

    /// A server is woken from outside its VMM, or for new work. So it had dealt with all that it
    /// had, unless it was stuck elsewhere than in its event loop.
    pub(super) fn end_sleep(&mut self, context: &mut Context<'_>, server: Task) {
        let (host, now) = (context.past.host, context.now());
        let Some(sleep) = host.threads.span_at(server.pid, now) else { return };
        let stack = || host.stacks.of_sleep(server.pid, &sleep, now);
        if matches!(sleep.state, ThreadState::Blocked { is_deep: false, .. })
            && stack().is_none_or(|stack| host.is_event_loop(stack))
        {
            self.doorbells.idle_since.insert(server, sleep.from);
            self.close_served_calls(context, server, sleep.from);
            self.deliver(context, server, sleep.from, None);
        }
    }

    #[inline]
    pub(super) fn guest_event(
        &mut self,
        context: &mut Context<'_>,
        vcpu: VcpuIndex,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
    ) {
        let (guest, now) = (&context.past.model.machines[event.machine_id()], context.now());
        let task = || (!event.is_in_interrupt()).then(|| guest.tasks.current(event.pid()));
        let irq = || guest.activity(event.cpu()).irq;
        match *decoded {
            Decoded::IrqEntry { irq: irq @ Irq::Device(_), device } => {
                let kind = self.interrupts.enter(vcpu, (irq, device), now);
                if let Some((device, family)) = self.woken_for.remove(&vcpu).zip(kind.family()) {
                    self.doorbells.vote(device, family);
                }
            }
            Decoded::IrqExit { .. } if irq().is_none() => {
                self.tails.leave_handler(vcpu, context.done)
            }
            Decoded::Wake { pid, cpu, .. } => {
                let runs = || guest.activity(cpu).task.is_some_and(|task| task.pid == pid);
                self.tails.wake(vcpu, pid, || (!runs()).then(|| guest.tasks.current(pid)));
            }
            Decoded::Switch { prev, next, .. } => {
                self.disks.switch(vcpu, now);
                self.packets.switch(vcpu);
                self.tails.switch(vcpu, (prev.pid, next.pid), now, context.done);
            }
            Decoded::Io(IoEvent::Queued(transfer)) => self.disks.queue(transfer, task(), now),
            Decoded::Io(IoEvent::Ended(transfer)) => self.disks.end(&transfer),
            Decoded::Io(IoEvent::Issued(transfer)) => {
                self.disks.issue(transfer, (vcpu, event.pid()), now);
            }
            Decoded::Io(IoEvent::Completed(transfer)) => {
                self.complete(context, &transfer, (vcpu, matches!(irq(), Some(Irq::Device(_)))));
            }
            Decoded::Io(IoEvent::PacketQueued(packet)) => self.packets.queue(&packet, task(), now),
            Decoded::Io(IoEvent::PacketSent(packet)) => {
                self.packets.send(&packet, vcpu, task(), now)
            }
            Decoded::Io(IoEvent::PacketReceived { packet, is_merged })
                if !is_merged || !guest.decoder.has_seen(KnownEvent::PacketPolled) =>
            {
                self.receive(context, &packet, vcpu);
            }
            _ => {}
        }
    }

    #[cold]
    pub(super) fn lose_guest_events(&mut self, context: &mut Context<'_>) {
        self.disks.lose_events(context.now());
        self.packets.lose_events();
        self.interrupts.lose_events();
        self.tails.flush(context.done);
    }

    pub(super) fn lose_host_events(&mut self) {
        self.doorbells.open.clear();
        self.unanswered.clear();
        self.packets.lose_events();
        self.interrupts.lose_events();
        self.tails.lose_host_events();
    }

    pub(super) fn finish(&mut self, context: &mut Context<'_>) {
        self.tails.flush(context.done);
        self.finish_calls(context);
        self.finish_packets(context);
    }
}
