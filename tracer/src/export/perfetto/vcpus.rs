//! A track for each vCPU, whose slices are its states.

use foldhash::HashMap;

use super::machines::MOST_CPUS;
use super::packets::{PacketWriter, PerfettoTrack};
use super::protobuf::{ProtoMessage, Short};
use super::schema::track_event;
use super::threads::Threads;
use crate::base::ids::VcpuIndex;
use crate::base::slot;
use crate::base::time::Ticks;
use crate::format::print::out::Out;
use crate::model::HostModel;
use crate::model::names::ExitReason;
use crate::model::state::{Slice, VcpuState, WaitCause};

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

#[derive(Default)]
pub(super) struct VcpuTracks {
    vcpus: Vec<VcpuSlices>,
    names: HashMap<Label, Short>,
    /// Changes of a vCPU's label that wait for the model to name them.
    changes: Vec<(VcpuIndex, Ticks, Option<Label>)>,
}

impl VcpuTracks {
    #[inline]
    pub(super) fn slice(&mut self, index: VcpuIndex, slice: &Slice) {
        let (vcpu, label) = (slot(&mut self.vcpus, index.get()), Label::of(slice.state));
        vcpu.until = slice.to;
        if vcpu.label != label {
            vcpu.label = label;
            self.changes.push((index, slice.from, label));
        }
    }

    #[inline]
    pub(super) fn write_changes(
        &mut self,
        packets: &mut PacketWriter,
        threads: &mut Threads,
        model: &HostModel<'_>,
    ) {
        for &(index, time, label) in &self.changes {
            if !model.scope.includes(model.vcpu_table[index].vm) {
                continue;
            }
            packets.send_if_full();
            let vcpu = &mut self.vcpus[index];
            let track = vcpu.track.get_or_insert_with(|| {
                let own = model.vcpu_table[index];
                let thread = (model.scope.host, model.host().tasks.current(own.thread));
                let rank = own.cpu.map(|cpu| cpu.0).or(own.id.map(|id| id.0)).unwrap_or(0);
                let parent = threads.process_track(packets, model, thread);
                packets.track(
                    &format!("vCPU {}", model.vcpu_table.label(index)),
                    Some((parent, rank.min(MOST_CPUS))),
                )
            });
            if std::mem::replace(&mut vcpu.is_open, label.is_some()) {
                packets.track_event(time, track, track_event::SLICE_END, |_| {});
            }
            match label {
                None => {}
                // Tasks come and go, so their names are not interned.
                Some(Label::Steal(WaitCause::Task { task, .. })) => {
                    packets.track_event(time, track, track_event::SLICE_BEGIN, |out| {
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
                        let name = packets.event_name(&label.text(model));
                        self.names.insert(label, name);
                        name
                    });
                    packets.track_event(time, track, track_event::SLICE_BEGIN, |out| out.put(name));
                }
            }
        }
        self.changes.clear();
    }

    pub(super) fn finish(
        mut self,
        packets: &mut PacketWriter,
        threads: &mut Threads,
        model: &HostModel<'_>,
    ) {
        self.write_changes(packets, threads, model);
        for vcpu in &self.vcpus {
            if let Some(track) = vcpu.track.filter(|_| vcpu.is_open) {
                packets.track_event(vcpu.until, &track, track_event::SLICE_END, |_| {});
            }
        }
    }
}
