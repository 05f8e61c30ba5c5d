//! Each machine's events.
//!
//! Context switches and wake-ups become Perfetto's own ftrace events, from which it builds its
//! scheduling tracks. It knows one machine, so each guest's CPUs are numbered on from the host's,
//! and its pids are moved to a range of their own. Each other event is an instant with its fields
//! as arguments.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::arguments::{FieldWriter, Functions};
use super::packets::{PacketWriter, PerfettoTrack};
use super::protobuf::{ProtoMessage, Short};
use super::schema::{bundle, ftrace, switch, track_event, waking};
use crate::base::ids::{MachineIndex, Pid};
use crate::base::slot;
use crate::format::event::{Field, Format, Integer};
use crate::model::AnalysisScope;
use crate::model::decode::Decoded;
use crate::timeline::Event;

/// Perfetto refuses a trace with more.
pub(super) const MOST_CPUS: u32 = 1024;

/// Above any pid, and round, so that a guest's own pid can be read off.
pub(super) const PID_RANGE: i32 = 10_000_000;

const BUNDLE_SIZE: usize = 16 << 10;

/// Where a machine is in the trace.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct MachineRanges {
    pub(crate) name: String,
    pub(crate) events: u64,
    pub(crate) first_cpu: u32,
    pub(crate) cpus: u32,
    pub(crate) first_pid: i32,
}

impl MachineRanges {
    /// The idle task is 0 on every machine, since Perfetto knows it by that.
    #[inline]
    pub(super) fn pid(&self, pid: Pid) -> i64 {
        if pid.0 > 0 { i64::from(self.first_pid + pid.0 % PID_RANGE) } else { 0 }
    }
}

/// One machine's part of the trace.
pub(super) struct MachineTracks {
    pub(super) placement: MachineRanges,
    /// What its tasks' names start with.
    pub(super) prefix: String,
    /// The parent of all its other tracks.
    pub(super) group: PerfettoTrack,
    /// By event id.
    templates: Vec<Option<Box<Template>>>,
    functions: Functions,
    /// Each CPU's scheduling events that have not been written yet.
    bundles: Vec<ProtoMessage>,
}

/// How to write one kind of event.
struct Template {
    name: Short,
    arguments: Vec<FieldWriter>,
    /// For a scheduling event, the fields that the decoder does not read.
    prio: Option<Integer>,
    prev_state: Option<Integer>,
    next_prio: Option<Integer>,
    comm: Option<Field>,
}

impl Template {
    #[cold]
    fn new(format: &Format, packets: &mut PacketWriter) -> Box<Self> {
        let task = format.common.iter().filter(|field| field.name == "common_pid");
        let argument = |field: &Field| FieldWriter::new(field, packets.argument_name(&field.name));
        let integer = |name| Integer::new(format.field(name)?);
        Box::new(Self {
            arguments: task.chain(&format.fields).map(argument).collect(),
            name: packets.event_name(&format.name),
            prio: integer("prev_prio").or(integer("prio")),
            prev_state: integer("prev_state"),
            next_prio: integer("next_prio"),
            comm: format.field("comm").cloned(),
        })
    }
}

pub(super) struct Machines {
    /// By machine, for those that were chosen.
    pub(super) parts: Vec<Option<MachineTracks>>,
    /// The track of each lane of events.
    lanes: Vec<Option<PerfettoTrack>>,
}

impl Machines {
    pub(super) fn new(scope: &AnalysisScope<'_>, packets: &mut PacketWriter) -> Result<Self> {
        let machines = scope.recording.machines();
        let mut parts: Vec<Option<MachineTracks>> = machines.iter().map(|_| None).collect();
        let (mut first_cpu, mut first_pid) = (0, 0);
        for index in
            MachineIndex::all(machines.len()).filter(|&index| scope.includes_machine(index))
        {
            let machine = &machines[index];
            let with_data = machine.buffers().iter().flat_map(|buffer| buffer.cpus());
            let cpus = with_data
                .map(|(cpu, _)| cpu.0.saturating_add(1))
                .fold(machine.cpus().max(1), u32::max);
            ensure!(
                cpus <= MOST_CPUS - first_cpu && first_pid <= i32::MAX - PID_RANGE,
                "a Perfetto trace holds {MOST_CPUS} CPUs of {} machines at most: choose VMs with --vm",
                i32::MAX / PID_RANGE
            );
            let (name, prefix) = if index == scope.host {
                ("host", String::new())
            } else {
                (machine.name(), format!("{}/", machine.name()))
            };
            parts[index] = Some(MachineTracks {
                placement: MachineRanges {
                    name: name.into(),
                    events: 0,
                    first_cpu,
                    cpus,
                    first_pid,
                },
                prefix,
                group: packets.track(name, None),
                templates: Vec::new(),
                functions: Functions::default(),
                bundles: vec![ProtoMessage::default(); cpus as usize],
            });
            (first_cpu, first_pid) = (first_cpu + cpus, first_pid + PID_RANGE);
        }
        Ok(Self { parts, lanes: Vec::new() })
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        packets: &mut PacketWriter,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
    ) {
        let Some(part) = &mut self.parts[event.machine_id()] else { return };
        let MachineTracks { placement, prefix, group, templates, functions, bundles } = part;
        let Some(events) = bundles.get_mut(event.cpu().index()) else { return };
        let template = match slot(templates, event.id().into()) {
            Some(template) => template,
            vacant => {
                let Some(format) = event.format() else { return };
                vacant.insert(Template::new(format, packets))
            }
        };
        let cpu = placement.first_cpu + event.cpu().0;
        placement.events += 1;
        if event.lost().is_some() {
            packets.bundle(cpu, events, false);
            packets.bundle(cpu, events, true);
        }
        if matches!(decoded, Decoded::Switch { .. } | Decoded::Wake { queued: false, .. }) {
            write_scheduling(event, decoded, template, (placement, prefix), events);
            if events.0.len() >= BUNDLE_SIZE {
                packets.bundle(cpu, events, false);
            }
            return;
        }
        let lane = slot(&mut self.lanes, event.lane()).get_or_insert_with(|| {
            let instance = event.instance().map(|name| format!(" in {name}")).unwrap_or_default();
            let name = format!("events of {} CPU {}{instance}", placement.name, event.cpu());
            packets.track(&name, Some((*group, MOST_CPUS + event.cpu().0)))
        });
        packets.track_event(event.time(), lane, track_event::INSTANT, |out| {
            out.put(template.name);
            for argument in &template.arguments {
                argument.write(event, functions, out);
            }
        });
    }

    /// Writes what is left, and says where each machine is.
    pub(super) fn finish(mut self, packets: &mut PacketWriter) -> Vec<MachineRanges> {
        for part in self.parts.iter_mut().flatten() {
            for (cpu, events) in (part.placement.first_cpu..).zip(&mut part.bundles) {
                packets.bundle(cpu, events, false);
                packets.send_if_full();
            }
        }
        self.parts.into_iter().flatten().map(|part| part.placement).collect()
    }
}

/// Adds an `FtraceEvent` to a bundle. `prefix` is for the names of the machine's tasks.
fn write_scheduling(
    event: &Event<'_>,
    decoded: &Decoded<'_>,
    template: &Template,
    (placement, prefix): (&MachineRanges, &str),
    out: &mut ProtoMessage,
) {
    let payload = event.payload();
    let number =
        |field: &Option<Integer>| field.as_ref().and_then(|f| f.read(payload)).unwrap_or(0);
    let prefix = |pid: Pid| if pid == Pid(0) { "" } else { prefix };
    let whole =
        out.open(Short::EMPTY, bundle::EVENT, Short::uint(ftrace::TIMESTAMP, event.time().0));
    out.int(ftrace::PID, placement.pid(event.pid()));
    match *decoded {
        Decoded::Switch { prev, next, .. } => out.nested(ftrace::SCHED_SWITCH, |out| {
            out.text(switch::PREV_COMM, prefix(prev.pid), prev.name);
            out.int(switch::PREV_PID, placement.pid(prev.pid));
            out.int(switch::PREV_PRIO, number(&template.prio));
            out.int(switch::PREV_STATE, number(&template.prev_state));
            out.text(switch::NEXT_COMM, prefix(next.pid), next.name);
            out.int(switch::NEXT_PID, placement.pid(next.pid));
            out.int(switch::NEXT_PRIO, number(&template.next_prio));
        }),
        Decoded::Wake { pid, cpu, .. } => out.nested(ftrace::SCHED_WAKING, |out| {
            let comm = template.comm.as_ref().and_then(|comm| comm.text(payload));
            out.text(waking::COMM, prefix(pid), comm.unwrap_or_default());
            out.int(waking::PID, placement.pid(pid));
            out.int(waking::PRIO, number(&template.prio));
            let cpu = cpu.0.min(placement.cpus - 1);
            out.uint(waking::TARGET_CPU, (placement.first_cpu + cpu).into());
        }),
        _ => {}
    }
    out.uint(ftrace::COMMON_FLAGS, event.flags().into());
    out.close(whole);
}
