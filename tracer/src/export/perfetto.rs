//! One Perfetto trace of a host and its guests.
//!
//! Context switches and wake-ups become Perfetto's own ftrace events, from which it builds its
//! scheduling tracks. It knows one machine, so each guest's CPUs are numbered on from the host's,
//! and its pids are moved to a range of their own. Everything else is a track event: the states of
//! a vCPU are slices, and each other event is an instant with its fields as arguments.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde::Serialize;

use super::arguments::{FieldWriter, Functions};
use super::packets::{PacketWriter, PerfettoTrack};
use super::protobuf::{ProtoMessage, Short};
use super::schema::{bundle, ftrace, switch, track_event, waking};
use crate::base::ids::{Cpu, MachineIndex, Pid, VcpuIndex};
use crate::base::slot;
use crate::base::time::Ticks;
use crate::format::dat::FileOption;
use crate::format::event::{Field, Format, Integer};
use crate::format::print::out::Out;
use crate::model::decode::Decoded;
use crate::model::names::ExitReason;
use crate::model::state::{Slice, VcpuState, WaitCause};
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::{Event, Machine};

/// Perfetto refuses a trace with more.
const MOST_CPUS: u32 = 1024;

/// Above any pid, and round, so that a guest's own pid can be read off.
const PID_RANGE: i32 = 10_000_000;

const BUNDLE_SIZE: usize = 16 << 10;
const WRITE_SIZE: usize = 256 << 10;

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
    fn pid(&self, pid: Pid) -> i64 {
        if pid.0 > 0 { i64::from(self.first_pid + pid.0 % PID_RANGE) } else { 0 }
    }
}

/// One machine's part of the trace.
struct MachineTracks {
    placement: MachineRanges,
    /// What its tasks' names start with.
    prefix: String,
    /// The parent of all its other tracks.
    group: PerfettoTrack,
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

/// What a vCPU's track shows.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
enum Label {
    Guest,
    Exit(Option<ExitReason>),
    Asleep,
    Paused,
    Steal(WaitCause),
}

impl Label {
    #[inline]
    fn of(state: VcpuState) -> Option<Self> {
        Some(match state {
            VcpuState::Unknown => return None,
            VcpuState::Guest => Self::Guest,
            VcpuState::Host { exit, .. } => Self::Exit(exit),
            VcpuState::Asleep { .. } => Self::Asleep,
            VcpuState::Paused { .. } => Self::Paused,
            VcpuState::Waiting { behind: WaitCause::Task { task, .. }, .. } => {
                Self::Steal(WaitCause::Task { task, cgroup: None, inside: None })
            }
            VcpuState::Waiting { behind, .. } => Self::Steal(behind),
        })
    }

    /// Without the name of a task.
    #[cold]
    fn text(self, model: &HostModel<'_>) -> String {
        match self {
            Self::Guest => "guest".into(),
            Self::Exit(Some(reason)) => format!("exit: {}", model.reasons.name(reason)),
            Self::Exit(None) => "on the host".into(),
            Self::Asleep => "asleep".into(),
            Self::Steal(WaitCause::Idle) => "steal: CPU leaving idle".into(),
            Self::Paused => "paused".into(),
            Self::Steal(WaitCause::ForcedIdle) => "steal: CPU kept idle by core scheduling".into(),
            Self::Steal(WaitCause::Throttled(_)) => "steal: throttled".into(),
            Self::Steal(WaitCause::Task { .. } | WaitCause::Unknown) => "steal".into(),
        }
    }
}

#[derive(Default)]
struct VcpuSlices {
    track: Option<PerfettoTrack>,
    /// Whether a slice has begun on that, and not ended.
    is_open: bool,
    /// What it is doing in its latest slice, and when that ends.
    label: Option<Label>,
    until: Ticks,
}

/// Writes the trace as the events come.
pub(crate) struct Perfetto<W> {
    out: W,
    failure: io::Result<()>,
    packets: PacketWriter,
    /// By machine, for those that were chosen.
    parts: Vec<Option<MachineTracks>>,
    /// The track of each lane of events.
    lanes: Vec<Option<PerfettoTrack>>,
    vcpus: Vec<VcpuSlices>,
    names: HashMap<Label, Short>,
    /// Changes of a vCPU's label that wait for the model to name them.
    changes: Vec<(VcpuIndex, Ticks, Option<Label>)>,
}

impl<W: Write> Observer for Perfetto<W> {
    const OUTLASTS_HOST: bool = true;

    #[inline]
    fn slice(&mut self, index: VcpuIndex, slice: &Slice) {
        let (vcpu, label) = (slot(&mut self.vcpus, index.get()), Label::of(slice.state));
        vcpu.until = slice.to;
        if vcpu.label != label {
            vcpu.label = label;
            self.changes.push((index, slice.from, label));
        }
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        if !self.changes.is_empty() {
            self.write_changes(model);
        }
        if (model.scope.from..=model.scope.to).contains(&event.time())
            && event.machine().is_on_time_line(event.buffer())
        {
            self.write_event(event, decoded);
        }
        if self.packets.buffer.0.len() >= WRITE_SIZE {
            self.flush();
        }
    }
}

impl<W: Write> Perfetto<W> {
    pub(crate) fn new(scope: &AnalysisScope<'_>, out: W) -> Result<Self> {
        let machines = scope.recording.machines();
        let mut packets = PacketWriter::new(release(&machines[scope.host]));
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
        let (lanes, vcpus, names, changes) = Default::default();
        Ok(Self { out, failure: Ok(()), packets, parts, lanes, vcpus, names, changes })
    }

    #[inline]
    fn write_event(&mut self, event: &Event<'_>, decoded: &Decoded<'_>) {
        let Some(part) = &mut self.parts[event.machine_id()] else { return };
        let MachineTracks { placement, prefix, group, templates, functions, bundles } = part;
        let Some(events) = bundles.get_mut(event.cpu().index()) else { return };
        let template = match slot(templates, event.id().into()) {
            Some(template) => template,
            vacant => {
                let Some(format) = event.format() else { return };
                vacant.insert(Template::new(format, &mut self.packets))
            }
        };
        let cpu = placement.first_cpu + event.cpu().0;
        placement.events += 1;
        if event.lost().is_some() {
            self.packets.bundle(cpu, events, false);
            self.packets.bundle(cpu, events, true);
        }
        if matches!(decoded, Decoded::Switch { .. } | Decoded::Wake { queued: false, .. }) {
            write_scheduling(event, decoded, template, (placement, prefix), events);
            if events.0.len() >= BUNDLE_SIZE {
                self.packets.bundle(cpu, events, false);
            }
            return;
        }
        let lane = slot(&mut self.lanes, event.lane()).get_or_insert_with(|| {
            let instance = event.instance().map(|name| format!(" in {name}")).unwrap_or_default();
            let name = format!("events of {} CPU {}{instance}", placement.name, event.cpu());
            self.packets.track(&name, Some((*group, MOST_CPUS + event.cpu().0)))
        });
        self.packets.track_event(event.time(), lane, track_event::INSTANT, |out| {
            out.put(template.name);
            for argument in &template.arguments {
                argument.write(event, functions, out);
            }
        });
    }

    fn write_changes(&mut self, model: &HostModel<'_>) {
        for &(index, time, label) in &self.changes {
            if !model.scope.includes(model.vcpu_table[index].vm) {
                continue;
            }
            let vcpu = &mut self.vcpus[index];
            let track = vcpu.track.get_or_insert_with(|| {
                let (machine, rank) =
                    model.vcpu_table.guest_cpu(index).unwrap_or((model.scope.host, Cpu(0)));
                let parent =
                    self.parts[machine].as_ref().map(|part| (part.group, rank.0.min(MOST_CPUS)));
                self.packets.track(&format!("vCPU {}", model.vcpu_table.label(index)), parent)
            });
            if std::mem::replace(&mut vcpu.is_open, label.is_some()) {
                self.packets.track_event(time, track, track_event::SLICE_END, |_| {});
            }
            match label {
                None => {}
                // Tasks come and go, so their names are not interned.
                Some(Label::Steal(WaitCause::Task { task, .. })) => {
                    self.packets.track_event(time, track, track_event::SLICE_BEGIN, |out| {
                        out.nested(track_event::NAME, |ProtoMessage(name)| {
                            name.put("steal: ");
                            name.put(model.host().tasks.name(task));
                            name.push(b'-');
                            name.put_signed(task.pid.0.into());
                        });
                    });
                }
                Some(label) => {
                    let name = self.names.get(&label).copied().unwrap_or_else(|| {
                        let name = self.packets.event_name(&label.text(model));
                        self.names.insert(label, name);
                        name
                    });
                    self.packets
                        .track_event(time, track, track_event::SLICE_BEGIN, |out| out.put(name));
                }
            }
        }
        self.changes.clear();
    }

    fn flush(&mut self) {
        if self.failure.is_ok() {
            self.failure = self.out.write_all(&self.packets.buffer.0);
        }
        self.packets.buffer.0.clear();
    }

    /// Writes what is left, and says where each machine is.
    pub(crate) fn finish(mut self, model: &HostModel<'_>) -> io::Result<Vec<MachineRanges>> {
        self.write_changes(model);
        for vcpu in &self.vcpus {
            if let Some(track) = vcpu.track.filter(|_| vcpu.is_open) {
                self.packets.track_event(vcpu.until, &track, track_event::SLICE_END, |_| {});
            }
        }
        for part in self.parts.iter_mut().flatten() {
            for (cpu, events) in (part.placement.first_cpu..).zip(&mut part.bundles) {
                self.packets.bundle(cpu, events, false);
            }
        }
        self.flush();
        self.failure?;
        Ok(self.parts.into_iter().flatten().map(|part| part.placement).collect())
    }
}

/// `uname` is stored as system, node, release and machine.
fn release(machine: &Machine) -> Option<&str> {
    machine.head().options.iter().find_map(|option| match option {
        FileOption::Uname(text) => text.split(' ').nth(2),
        _ => None,
    })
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
