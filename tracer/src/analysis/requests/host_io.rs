//! Takes in the host's events of disks, taps and interrupts.

use super::Requests;
use super::delays::LONG_WAIT;
use super::host::{AT_ONCE, Evidence, SentToTap, helper, level};
use super::interrupts::Raised;
use super::request::{Family, Source, TapIndex};
use super::storage::{FindCgroup, LateWorker};
use crate::base::ids::{VcpuId, VmIndex};
use crate::base::time::Nanos;
use crate::format::event::IN_SOFT_IRQ;
use crate::model::HostModel;
use crate::model::decode::Irq;
use crate::model::io::{IoEvent, Operation, Packet, Transfer};
use crate::model::names::symbolic;
use crate::model::roles::is_kernel_name;
use crate::timeline::Event;

/// The position of a cgroup among those that a VM's I/O has to pass, by the end of its path.
pub(super) fn io_cgroup_called(
    (model, host): Evidence<'_>,
    vm: VmIndex,
    name: Option<&[u8]>,
) -> Option<usize> {
    let all = &host.settings_of(&model.vcpu_table, vm)?.io_cgroups;
    let is_called = |path: &str| path.rsplit('/').next().map(str::as_bytes) == name;
    let called = all.iter().enumerate().filter(|(_, one)| is_called(&one.cgroup));
    called.min_by_key(|(_, one)| one.limits.is_empty()).map(|found| found.0)
}

impl Requests {
    #[inline]
    pub(super) fn io_event(&mut self, evidence: Evidence<'_>, event: &Event<'_>, io: IoEvent<'_>) {
        let (model, now) = (evidence.0, evidence.0.now);
        match io {
            IoEvent::Queued(transfer) => self.queue(evidence, event, transfer, None),
            IoEvent::Held { transfer, cgroup } => {
                self.queue(evidence, event, transfer, Some(cgroup))
            }
            IoEvent::Issued(transfer) => {
                self.storage.issue(transfer, (now, event.pid()), self.late_worker(model, event));
            }
            IoEvent::Completed(transfer) | IoEvent::Ended(transfer) => {
                let was_issued = matches!(io, IoEvent::Completed(_));
                let late = self.late_worker(model, event);
                self.storage.complete((&transfer, was_issued), (now, late), |done| {
                    if let Some(vm) = done.io.owner.vm {
                        self.vms[vm].await_answer(done);
                    }
                });
            }
            IoEvent::FileAccess => {
                if let (thread, Some(vm)) = helper(model, event.pid()) {
                    self.ring_for(evidence, vm, thread);
                    self.vms[vm].doorbells.served_by(thread, Family::Disk);
                }
            }
            IoEvent::PacketSent(packet) => self.arrive(model, event, &packet),
            IoEvent::PacketReceived { packet, is_merged: true } => {
                let Some(&(vm, tap)) = self.taps.get(packet.device) else { return };
                let (thread, served) = helper(model, event.pid());
                let thread = (served == Some(vm)).then_some(thread);
                thread.into_iter().for_each(|thread| self.ring_for(evidence, vm, thread));
                let (own, mut context) = self.of_vm(evidence, vm);
                own.depart(&mut context, (tap, packet.bytes), thread);
            }
            IoEvent::PacketDropped { buffer, reason, location } => {
                let Some((vm, tap, direction)) =
                    self.dropped_by_tap(model, event, buffer, location)
                else {
                    return;
                };
                if (model.start..=model.scope.to).contains(&now) {
                    self.vms[vm]
                        .packets
                        .count_drop((tap, direction), reason, || symbolic(event, "reason"));
                }
            }
            IoEvent::Interrupt { target, vector } => {
                self.interrupt(evidence, event, target, vector)
            }
            IoEvent::PacketQueued(_) | IoEvent::PacketReceived { .. } | IoEvent::TapWritten => {}
        }
    }

    /// A soft interrupt on the way out of a hard one has nothing to do with the task that it hits.
    fn late_worker(&self, model: &HostModel<'_>, event: &Event<'_>) -> Option<LateWorker> {
        let (cpu, tasks) = (event.cpu(), &model.host().tasks);
        let (from, to) = self.cpus[cpu.index()].waited?;
        let thread = tasks.current(event.pid());
        let is_its_work = || match level(event) {
            0 => true,
            IN_SOFT_IRQ => tasks.name(thread).starts_with("ksoftirqd/"),
            _ => false,
        };
        (Nanos::between(from, to) >= LONG_WAIT && is_its_work()).then_some(LateWorker {
            thread,
            cpu,
            from,
            to,
        })
    }

    fn queue(
        &mut self,
        (model, host): Evidence<'_>,
        event: &Event<'_>,
        transfer: Transfer,
        cgroup: Option<&[u8]>,
    ) {
        let (thread, vm) = helper(model, event.pid());
        let vm = vm.filter(|_| !event.is_in_interrupt());
        vm.into_iter().for_each(|vm| self.ring_for((model, host), vm, thread));
        let position = |vm| io_cgroup_called((model, host), vm, cgroup);
        let held: Option<FindCgroup<'_>> = cgroup.map(|_| &position as _);
        self.storage.queue((transfer, held), (thread, vm), model.now, || {
            let own = &mut self.vms[vm?];
            own.note_output(thread, model.now);
            own.doorbells.submit(thread, transfer.disk, model.now)
        });
    }

    fn arrive(&mut self, model: &HostModel<'_>, event: &Event<'_>, packet: &Packet<'_>) {
        let found = self.taps.get(packet.device).copied();
        self.cpus[event.cpu().index()].sent = found.map(|(vm, tap)| {
            self.vms[vm].packets.arrive(tap, packet, model.now);
            SentToTap { buffer: packet.buffer, vm, tap, time: model.now, level: level(event) }
        });
    }

    /// The event names no device. A packet for a guest is dropped as soon as it is sent, and one
    /// from a guest as its thread writes it.
    fn dropped_by_tap(
        &mut self,
        model: &HostModel<'_>,
        event: &Event<'_>,
        buffer: u64,
        location: u64,
    ) -> Option<(VmIndex, TapIndex, Operation)> {
        let is_it = |sent: &mut SentToTap| {
            sent.buffer == buffer && Nanos::between(sent.time, model.now) <= AT_ONCE
        };
        if let Some(sent) = self.cpus[event.cpu().index()].sent.take_if(is_it) {
            self.vms[sent.vm].packets.forget_latest(sent.tap);
            return Some((sent.vm, sent.tap, Operation::Receive));
        }
        let vm = *self.servers.get(&event.pid()).filter(|_| !event.is_in_interrupt())?;
        let function = model.scope.host_file().function_at(location)?;
        let tap = self.vms[vm].written_by(model.host().tasks.current(event.pid()))?;
        function.starts_with("tun_get_user").then_some((vm, tap, Operation::Send))
    }

    /// A vCPU's own thread sends IPIs, and a timer's interrupt is not a device's.
    fn interrupt(&mut self, evidence: Evidence<'_>, event: &Event<'_>, target: VcpuId, vector: u8) {
        let (model, time) = (evidence.0, evidence.0.now);
        let (host, table) = (model.host(), &model.vcpu_table);
        let (source, vm) = match host.activity(event.cpu()).irq {
            Some(irq @ Irq::Device(_)) if !host.irqs.is_tick(irq) => (Source::Irq(irq), None),
            _ if event.is_in_interrupt() || table.find(event.pid()).is_some() => return,
            _ => match helper(model, event.pid()) {
                (thread, Some(vm)) => (Source::Thread(thread), Some(vm)),
                (thread, None) if self.outsiders.contains_key(&Source::Thread(thread)) => {
                    (Source::Thread(thread), None)
                }
                // The kernel has one of its workers raise an interrupt that is not an MSI.
                (thread, None) if is_kernel_name(&host.tasks.name(thread)) => {
                    let Some(thread) = self.relays.remove(&thread.pid) else { return };
                    (Source::Thread(thread), model.vm_served_by(thread))
                }
                (thread, None) => (Source::Thread(thread), None),
            },
        };
        if vm.is_none() {
            self.cpus[event.cpu().index()].raised = Some((source, target, vector, time));
        }
        let Some(vm) = vm.or_else(|| *self.outsiders.get(&source)?) else { return };
        let own = &mut self.vms[vm];
        if let Some(vcpu) = own.vcpu_with_id(model, target) {
            self.raise(evidence, vm, Raised { time, source, vcpu, vector: Some(vector) });
        }
    }
}
