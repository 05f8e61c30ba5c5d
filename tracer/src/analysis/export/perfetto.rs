//! One Perfetto trace of a host and its guests.
//!
//! Context switches and wake-ups become Perfetto's own ftrace events, from which it builds its
//! scheduling tracks. It knows one machine, so each guest's CPUs are numbered on from the host's,
//! and its pids are moved to a range of their own. Everything else is a track event: the states of
//! a vCPU are slices, and each other event is an instant with its fields as arguments.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::protobuf::Message;
use super::schema::{annotation, bundle, ftrace, interned, packet, switch, system_info, trace};
use super::schema::{track, track_event, utsname, waking};
use crate::analysis::kvm::facts::Fact;
use crate::analysis::kvm::names::Reason;
use crate::analysis::kvm::roster::VcpuIndex;
use crate::analysis::kvm::state::{Holder, Observer, Slice, State};
use crate::analysis::kvm::{Model, Scope};
use crate::analysis::slot;
use crate::format::dat::FileOption;
use crate::format::event::{Field, Format, Shape, Value};
use crate::format::ids::{Cpu, Pid, Ticks};
use crate::format::tables::NumberMap;
use crate::timeline::{Event, Machine};

/// Perfetto refuses a trace with more.
const MOST_CPUS: u32 = 1024;

/// Above any pid, and round, so that a guest's own pid can be read off.
const PID_RANGE: i32 = 10_000_000;

const BUNDLE_SIZE: usize = 16 << 10;
const WRITE_SIZE: usize = 256 << 10;

/// All packets are of one sequence, and so share its interned names.
const SEQUENCE: u64 = 1;

/// Where a machine is in the trace.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Placement {
    pub(crate) name: String,
    pub(crate) events: u64,
    pub(crate) first_cpu: u32,
    pub(crate) cpus: u32,
    pub(crate) first_pid: i32,
}

struct Part {
    placement: Placement,
    /// What its tasks' names start with.
    prefix: String,
    /// The track that holds its others.
    group: u64,
    /// By event id.
    templates: Vec<Option<Template>>,
    /// Each CPU's scheduling events that have not been written yet.
    bundles: Vec<Message>,
}

impl Part {
    /// The idle task is 0 on every machine, since Perfetto knows it by that.
    fn pid(&self, pid: Pid) -> i64 {
        if pid.0 > 0 { i64::from(self.placement.first_pid + pid.0 % PID_RANGE) } else { 0 }
    }
}

/// How to write one kind of event.
struct Template {
    name: u64,
    /// Each with its interned name, and whether it holds the address of a function.
    fields: Vec<(Field, u64, bool)>,
    /// For a scheduling event, those that its fact lacks.
    prio: Option<Field>,
    prev_state: Option<Field>,
    next_prio: Option<Field>,
    comm: Option<Field>,
}

/// What a vCPU's track shows.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
enum Label {
    Guest,
    Exit(Option<Reason>),
    Asleep,
    Steal(Holder),
}

#[derive(Clone, Copy, Default)]
struct VcpuTrack {
    uuid: u64,
    open: Option<Label>,
    until: Ticks,
}

/// The packets that have not been written yet, and the numbers that they hand out.
#[derive(Default)]
struct Packets {
    buffer: Message,
    last_id: u64,
}

impl Packets {
    #[inline]
    fn packet(&mut self, fill: impl FnOnce(&mut Message)) {
        self.buffer.nested(trace::PACKET, |out| {
            out.uint(packet::SEQUENCE_ID, SEQUENCE);
            fill(out);
        });
    }

    #[inline]
    fn track_event(&mut self, time: Ticks, uuid: u64, kind: u64, fill: impl FnOnce(&mut Message)) {
        self.packet(|out| {
            out.uint(packet::TIMESTAMP, time.0);
            out.uint(packet::SEQUENCE_FLAGS, packet::NEEDS_STATE);
            out.nested(packet::TRACK_EVENT, |out| {
                out.uint(track_event::TYPE, kind);
                out.uint(track_event::TRACK_UUID, uuid);
                fill(out);
            });
        });
    }

    /// Declares a track, which is shown among its siblings in order of `rank`.
    fn track(&mut self, name: &str, parent: Option<(u64, u32)>) -> u64 {
        self.last_id += 1;
        let uuid = self.last_id;
        self.packet(|out| {
            out.nested(packet::TRACK_DESCRIPTOR, |out| {
                out.uint(track::UUID, uuid);
                out.bytes(track::NAME, name.as_bytes());
                match parent {
                    Some((parent, rank)) => {
                        out.uint(track::PARENT_UUID, parent);
                        out.uint(track::SIBLING_ORDER_RANK, rank.into());
                    }
                    None => out.uint(track::CHILD_ORDERING, track::EXPLICIT),
                }
            });
        });
        uuid
    }

    /// Gives a name a number in one of the tables of `InternedData`.
    fn intern(&mut self, table: u32, name: &str) -> u64 {
        self.last_id += 1;
        let iid = self.last_id;
        self.packet(|out| {
            out.uint(packet::SEQUENCE_FLAGS, packet::NEEDS_STATE);
            out.nested(packet::INTERNED_DATA, |out| {
                out.nested(table, |out| {
                    out.uint(interned::IID, iid);
                    out.bytes(interned::NAME, name.as_bytes());
                });
            });
        });
        iid
    }

    fn bundle(&mut self, cpu: u32, events: &mut Message, after_loss: bool) {
        self.packet(|out| {
            out.nested(packet::FTRACE_EVENTS, |out| {
                out.uint(bundle::CPU, cpu.into());
                out.0.append(&mut events.0);
                if after_loss {
                    out.uint(bundle::LOST_EVENTS, 1);
                }
            });
        });
    }

    fn template(&mut self, format: &Format) -> Template {
        let mut describe = |field: &Field| {
            let is_function = matches!(&*field.name, "ip" | "parent_ip" | "function");
            (field.clone(), self.intern(interned::ANNOTATION_NAME, &field.name), is_function)
        };
        let task = format.common.iter().filter(|field| field.name == "common_pid");
        Template {
            fields: task.chain(&format.fields).map(&mut describe).collect(),
            name: self.intern(interned::EVENT_NAME, &format.name),
            prio: format.field("prev_prio").or(format.field("prio")).cloned(),
            prev_state: format.field("prev_state").cloned(),
            next_prio: format.field("next_prio").cloned(),
            comm: format.field("comm").cloned(),
        }
    }
}

/// Writes the trace as the events come.
pub(crate) struct Perfetto<W> {
    out: W,
    failure: io::Result<()>,
    packets: Packets,
    /// By machine, for those that were chosen.
    parts: Vec<Option<Part>>,
    /// The track of each lane of events, or 0 until it has one.
    lanes: Vec<u64>,
    vcpus: Vec<VcpuTrack>,
    labels: NumberMap<Label, u64>,
    /// Slices that wait for the model to name them.
    slices: Vec<(VcpuIndex, Slice)>,
}

impl<W: Write> Observer for Perfetto<W> {
    const OUTLASTS_HOST: bool = true;

    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.slices.push((vcpu, *slice));
    }

    #[inline]
    fn event(&mut self, model: &Model<'_>, event: &Event<'_>, fact: &Fact<'_>) {
        self.write_slices(model);
        if event.time() >= model.scope.from {
            self.write_event(event, fact);
        }
        if self.packets.buffer.0.len() >= WRITE_SIZE {
            self.flush();
        }
    }
}

impl<W: Write> Perfetto<W> {
    pub(crate) fn new(scope: &Scope<'_>, out: W) -> Result<Self> {
        let machines = scope.recording.machines();
        let mut packets = Packets::default();
        packets.packet(|out| {
            out.uint(packet::SEQUENCE_FLAGS, packet::STATE_CLEARED);
            out.uint(packet::FIRST_ON_SEQUENCE, 1);
        });
        // The meaning of the bits in `prev_state` depends on the kernel's version.
        if let Some(release) = release(&machines[scope.host]) {
            packets.packet(|out| {
                out.nested(packet::SYSTEM_INFO, |out| {
                    out.nested(system_info::UTSNAME, |out| {
                        out.bytes(utsname::SYSNAME, b"Linux");
                        out.bytes(utsname::RELEASE, release.as_bytes());
                    });
                });
            });
        }

        let mut parts: Vec<Option<Part>> = machines.iter().map(|_| None).collect();
        let (mut first_cpu, mut first_pid) = (0, 0);
        for index in (0..machines.len()).filter(|&index| scope.includes_machine(index)) {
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
            let (name, prefix) = match index == scope.host {
                true => ("host", String::new()),
                false => (machine.name(), format!("{}/", machine.name())),
            };
            parts[index] = Some(Part {
                placement: Placement { name: name.into(), events: 0, first_cpu, cpus, first_pid },
                prefix,
                group: packets.track(name, None),
                templates: Vec::new(),
                bundles: vec![Message::default(); cpus as usize],
            });
            (first_cpu, first_pid) = (first_cpu + cpus, first_pid + PID_RANGE);
        }
        let (lanes, vcpus, labels, slices) = Default::default();
        Ok(Self { out, failure: Ok(()), packets, parts, lanes, vcpus, labels, slices })
    }

    #[inline]
    fn write_event(&mut self, event: &Event<'_>, fact: &Fact<'_>) {
        let (Some(part), Some(format)) = (&mut self.parts[event.machine_index()], event.format())
        else {
            return;
        };
        let Some(events) = part.bundles.get_mut(event.cpu().index()) else { return };
        let cpu = part.placement.first_cpu + event.cpu().0;
        part.placement.events += 1;
        if event.lost().is_some() {
            self.packets.bundle(cpu, events, false);
            self.packets.bundle(cpu, events, true);
        }
        slot(&mut part.templates, format.id.into())
            .get_or_insert_with(|| self.packets.template(format));

        if matches!(fact, Fact::Switch { .. } | Fact::Wake { queued: false, .. }) {
            let mut events = std::mem::take(&mut part.bundles[event.cpu().index()]);
            events.nested(bundle::EVENT, |out| scheduling(out, part, event, fact));
            if events.0.len() >= BUNDLE_SIZE {
                self.packets.bundle(cpu, &mut events, false);
            }
            part.bundles[event.cpu().index()] = events;
            return;
        }
        let lane = slot(&mut self.lanes, event.lane());
        if *lane == 0 {
            let instance = event.instance().map(|name| format!(" in {name}")).unwrap_or_default();
            let name = format!("events of {} CPU {}{instance}", part.placement.name, event.cpu());
            *lane = self.packets.track(&name, Some((part.group, MOST_CPUS + event.cpu().0)));
        }
        let Some(template) = &part.templates[usize::from(format.id)] else { return };
        self.packets.track_event(event.time(), *lane, track_event::INSTANT, |out| {
            out.uint(track_event::NAME_IID, template.name);
            for (field, name, is_function) in &template.fields {
                argument(out, *name, field, *is_function, event);
            }
        });
    }

    #[inline]
    fn write_slices(&mut self, model: &Model<'_>) {
        for (vcpu, slice) in self.slices.drain(..) {
            let label = match slice.state {
                _ if !model.scope.includes(model.roster[vcpu].vm) => continue,
                State::Unknown => None,
                State::Guest => Some(Label::Guest),
                State::Host { exit, .. } => Some(Label::Exit(exit)),
                State::Asleep { .. } => Some(Label::Asleep),
                State::Waiting { behind: Holder::Task { pid, .. }, .. } => {
                    Some(Label::Steal(Holder::Task { pid, inside: None }))
                }
                State::Waiting { behind, .. } => Some(Label::Steal(behind)),
            };
            let track = slot(&mut self.vcpus, vcpu.get());
            track.until = slice.to;
            if track.open == label {
                continue;
            }
            if track.uuid == 0 {
                let (machine, rank) =
                    model.roster.guest_cpu(vcpu).unwrap_or((model.scope.host, Cpu(0)));
                let parent =
                    self.parts[machine].as_ref().map(|part| (part.group, rank.0.min(MOST_CPUS)));
                track.uuid =
                    self.packets.track(&format!("vCPU {}", model.roster.label(vcpu)), parent);
            }
            if std::mem::replace(&mut track.open, label).is_some() {
                self.packets.track_event(slice.from, track.uuid, track_event::SLICE_END, |_| {});
            }
            let Some(label) = label else { continue };
            // Tasks come and go, so their names are not interned.
            let iid = (!matches!(label, Label::Steal(Holder::Task { .. }))).then(|| {
                let intern =
                    || self.packets.intern(interned::EVENT_NAME, &label_text(label, model));
                *self.labels.entry(label).or_insert_with(intern)
            });
            self.packets.track_event(slice.from, track.uuid, track_event::SLICE_BEGIN, |out| {
                match iid {
                    Some(iid) => out.uint(track_event::NAME_IID, iid),
                    None => out.bytes(track_event::NAME, label_text(label, model).as_bytes()),
                }
            });
        }
    }

    fn flush(&mut self) {
        if self.failure.is_ok() {
            self.failure = self.out.write_all(&self.packets.buffer.0);
        }
        self.packets.buffer.0.clear();
    }

    /// Writes what is left, and says where each machine is.
    pub(crate) fn finish(mut self, model: &Model<'_>) -> io::Result<Vec<Placement>> {
        self.write_slices(model);
        for track in self.vcpus.iter().filter(|track| track.open.is_some()) {
            self.packets.track_event(track.until, track.uuid, track_event::SLICE_END, |_| {});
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

fn label_text(label: Label, model: &Model<'_>) -> String {
    match label {
        Label::Guest => "guest".into(),
        Label::Exit(Some(reason)) => format!("exit: {}", model.reasons.name(reason)),
        Label::Exit(None) => "on the host".into(),
        Label::Asleep => "asleep".into(),
        Label::Steal(Holder::Task { pid, .. }) => {
            format!("steal: {}-{pid}", model.host().names.task(pid))
        }
        Label::Steal(Holder::Idle) => "steal: CPU leaving idle".into(),
        Label::Steal(Holder::Throttled) => "steal: throttled".into(),
        Label::Steal(Holder::Unknown) => "steal".into(),
    }
}

/// Fills an `FtraceEvent`.
#[inline]
fn scheduling(out: &mut Message, part: &Part, event: &Event<'_>, fact: &Fact<'_>) {
    let Some(template) = &part.templates[usize::from(event.id())] else { return };
    let payload = event.payload();
    let number =
        |field: &Option<Field>| field.as_ref().and_then(|f| f.integer(payload)).unwrap_or(0);
    let prefix = |pid: Pid| if pid == Pid(0) { b"" } else { part.prefix.as_bytes() };
    out.uint(ftrace::TIMESTAMP, event.time().0);
    out.int(ftrace::PID, part.pid(event.pid()));
    match *fact {
        Fact::Switch { prev, next, .. } => out.nested(ftrace::SCHED_SWITCH, |out| {
            out.text(switch::PREV_COMM, &[prefix(prev.pid), prev.name]);
            out.int(switch::PREV_PID, part.pid(prev.pid));
            out.int(switch::PREV_PRIO, number(&template.prio));
            out.int(switch::PREV_STATE, number(&template.prev_state));
            out.text(switch::NEXT_COMM, &[prefix(next.pid), next.name]);
            out.int(switch::NEXT_PID, part.pid(next.pid));
            out.int(switch::NEXT_PRIO, number(&template.next_prio));
        }),
        Fact::Wake { pid, cpu, .. } => out.nested(ftrace::SCHED_WAKING, |out| {
            let comm = template.comm.as_ref().and_then(|comm| comm.text(payload));
            out.text(waking::COMM, &[prefix(pid), comm.unwrap_or_default()]);
            out.int(waking::PID, part.pid(pid));
            out.int(waking::PRIO, number(&template.prio));
            let cpu = cpu.0.min(part.placement.cpus - 1);
            out.uint(waking::TARGET_CPU, (part.placement.first_cpu + cpu).into());
        }),
        _ => {}
    }
    out.uint(ftrace::COMMON_FLAGS, event.flags().into());
}

/// Adds a field to a `TrackEvent`, under an interned name.
#[inline]
fn argument(out: &mut Message, name: u64, field: &Field, is_function: bool, event: &Event<'_>) {
    let number = field.integer(event.payload()).filter(|_| field.shape == Shape::Scalar);
    let symbol = number.filter(|_| is_function).and_then(|at| event.machine().symbol(at as u64));
    if let (Some(number), None) = (number, symbol) {
        let kind = match field.signed {
            true => annotation::INT,
            // Only an address has its top bit set, and it reads better in hexadecimal.
            false if number < 0 => annotation::POINTER,
            false => annotation::UINT,
        };
        return out.pair(
            track_event::ANNOTATION,
            (annotation::NAME_IID, name),
            (kind, number as u64),
        );
    }
    let text = symbol.map(|symbol| Value::Text(symbol.name));
    out.nested(track_event::ANNOTATION, |out| {
        out.uint(annotation::NAME_IID, name);
        value(out, &text.or_else(|| field.value(event.payload())).unwrap_or(Value::Text(b"")));
    });
}

fn value(out: &mut Message, what: &Value<'_>) {
    match what {
        Value::Signed(number) => out.int(annotation::INT, *number),
        Value::Unsigned(number) => out.uint(annotation::UINT, *number),
        Value::Text(text) => out.text(annotation::STRING, &[text]),
        Value::Array(items) => {
            items
                .iter()
                .for_each(|item| out.nested(annotation::ARRAY_VALUE, |out| value(out, item)));
        }
        Value::Bytes(bytes) => {
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            out.bytes(annotation::STRING, hex.as_bytes());
        }
    }
}
