//! Arrows along wake-ups and requests. A flow joins instants on the tracks of those who took part.

use foldhash::{HashMap, HashSet};

use super::packets::{PacketWriter, PerfettoTrack};
use super::protobuf::Short;
use super::schema::{annotation, track_event};
use super::threads::Threads;
use crate::analysis::io::{STEP_KINDS, StepKind};
use crate::analysis::requests::{Device, Request, Stage};
use crate::base::ids::{MachineIndex, Pid, VcpuIndex, VmIndex};
use crate::base::slot;
use crate::base::time::Ticks;
use crate::format::catalog::KnownEvent;
use crate::model::HostModel;
use crate::model::decode::Decoded;
use crate::timeline::Event;

/// Of a request that changes hands more often, the rest is one arrow.
const MOST_HOPS: usize = 32;

#[derive(Clone, Copy, Debug)]
struct FlowId(u64);

pub(super) struct Flows {
    last: FlowId,
    /// The flow of each task that has been woken and has not run yet.
    woken: HashMap<(MachineIndex, Pid), FlowId>,
    /// By vCPU, the flow that has ended its sleep and when it ran, while its guest has run no task since.
    arrived: Vec<Option<(FlowId, Ticks)>>,
    /// Beside those, a doorbell's requests are the same seen twice.
    has_guest_disks: HashSet<VmIndex>,
    /// These are names.
    wakes: Short,
    runs: Short,
    done: Short,
    latency: Short,
    steps: [Short; STEP_KINDS.len()],
}

#[inline]
fn instant(
    packets: &mut PacketWriter,
    (time, track): (Ticks, PerfettoTrack),
    name: Short,
    flow: FlowId,
) {
    packets.track_event(time, &track, track_event::INSTANT, |out| {
        out.put(name);
        out.fixed64(track_event::FLOW_IDS, flow.0);
    });
}

impl Flows {
    pub(super) fn new(packets: &mut PacketWriter) -> Self {
        let (woken, arrived, has_guest_disks) = Default::default();
        Self {
            last: FlowId(0),
            woken,
            arrived,
            has_guest_disks,
            wakes: packets.event_name("wakes"),
            runs: packets.event_name("runs"),
            done: packets.event_name("request: done"),
            latency: packets.argument_name("latency_ns"),
            steps: STEP_KINDS.map(|(_, words)| packets.event_name(&format!("request: {words}"))),
        }
    }

    fn begin(&mut self) -> FlowId {
        self.last.0 += 1;
        self.last
    }

    /// Those of guests' tasks and of VMMs' threads. An interrupt that wakes a task on an idle vCPU
    /// carries on the flow that woke the vCPU.
    #[inline]
    pub(super) fn follow_wakeups(
        &mut self,
        (packets, threads): (&mut PacketWriter, &mut Threads),
        model: &HostModel<'_>,
        (event, decoded): (&Event<'_>, &Decoded<'_>),
    ) {
        let (machine, time) = (event.machine_id(), event.time());
        let (state, is_host) = (&model.machines[machine], machine == model.scope.host);
        if event.lost().is_some() {
            self.woken.retain(|key, _| key.0 != machine);
            self.arrived.clear();
        }
        let guests_vcpu = || model.vcpu_table.vcpu_at(machine, event.cpu());
        match *decoded {
            Decoded::Wake { pid, queued, .. }
                if !queued || !state.decoder.has_seen(KnownEvent::Waking) =>
            {
                let vm = || model.vm_served_by(state.tasks.current(pid));
                if is_host
                    && !((vm().is_some() || model.vcpu_table.find(pid).is_some())
                        && model.scope.includes(vm()))
                {
                    return;
                }
                let idle_vcpu = guests_vcpu().filter(|_| event.pid() == Pid(0));
                let flow = idle_vcpu.and_then(|vcpu| self.arrived.get_mut(vcpu.get())?.take());
                let flow = flow.map_or_else(|| self.begin(), |(flow, _)| flow);
                let waker =
                    state.tasks.current(if event.is_in_interrupt() { Pid(0) } else { event.pid() });
                let track = threads.thread_track(packets, model, (machine, waker));
                instant(packets, (time, track), self.wakes, flow);
                self.woken.insert((machine, pid), flow);
            }
            Decoded::Switch { prev, next, .. } => {
                let mut arrive = |vcpu: Option<VcpuIndex>, flow| {
                    vcpu.into_iter().for_each(|vcpu| *slot(&mut self.arrived, vcpu.get()) = flow);
                };
                // It was woken before it had got off its CPU, and so never waited.
                self.woken.remove(&(machine, prev.pid));
                arrive(guests_vcpu(), None);
                if let Some(flow) = self.woken.remove(&(machine, next.pid)) {
                    let track = threads.thread_track(
                        packets,
                        model,
                        (machine, state.tasks.current(next.pid)),
                    );
                    instant(packets, (time, track), self.runs, flow);
                    arrive(model.vcpu_table.find(next.pid).filter(|_| is_host), Some((flow, time)));
                }
            }
            // If this halt began after the vCPU ran, something else has ended it.
            Decoded::HaltEnd { length } if is_host => {
                let vcpu = model.vcpu_table.find(event.pid());
                if let Some(own) = vcpu.and_then(|vcpu| self.arrived.get_mut(vcpu.get())) {
                    *own = own.filter(|&(_, ran)| ran >= time.minus(length));
                }
            }
            _ => {}
        }
    }

    pub(super) fn draw_request(
        &mut self,
        (packets, threads): (&mut PacketWriter, &mut Threads),
        model: &HostModel<'_>,
        request: &Request,
    ) {
        match request.device {
            Device::GuestDisk(_) => self.has_guest_disks.extend([request.vm]),
            Device::Doorbell(_) if self.has_guest_disks.contains(&request.vm) => return,
            _ => {}
        }
        let (host, guest, flow) =
            (model.scope.host, model.vcpu_table.vms[request.vm].machine, self.begin());
        let mut track_of = |packets: &mut PacketWriter, stage| {
            let thread = match stage {
                Stage::GuestQueue | Stage::Completion(_) => match guest.zip(request.task) {
                    Some(task) => task,
                    None => return Some(threads.other_track(packets, guest?, "requests")),
                },
                Stage::Doorbell(vcpu) | Stage::Interrupt(vcpu) => {
                    (host, model.host().tasks.current(model.vcpu_table[vcpu].thread))
                }
                Stage::Work(thread) | Stage::CpuWait(thread, _) | Stage::Asleep { thread, .. } => {
                    (host, thread)
                }
                Stage::Limit { .. }
                | Stage::HostQueue { .. }
                | Stage::HostDisk { .. }
                | Stage::Outside(_) => {
                    return Some(threads.other_track(packets, host, "requests"));
                }
                Stage::Waking(_) | Stage::Unknown => return None,
            };
            Some(threads.thread_track(packets, model, thread))
        };
        let (mut last, mut hops) = (None, 0);
        for step in &request.steps {
            let Some(track) = track_of(packets, step.stage) else { continue };
            if last.replace(track) != Some(track) && hops < MOST_HOPS {
                let name = self.steps[StepKind::of(model, request.device, step).0 as usize];
                instant(packets, (step.from, track), name, flow);
                hops += 1;
            }
        }
        if let Some(track) = last {
            packets.track_event(request.end(), &track, track_event::INSTANT, |out| {
                out.put(self.done);
                out.fixed64(track_event::FLOW_IDS, flow.0);
                out.nested(track_event::ANNOTATION, |out| {
                    out.put(self.latency);
                    out.uint(annotation::UINT, request.length().0);
                });
            });
        }
    }
}
