//! One Perfetto trace of a host and its guests, written as the events come.

mod arguments;
mod findings;
mod flows;
mod machines;
mod packets;
mod protobuf;
mod schema;
mod threads;
mod vcpus;

use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::Result;

use super::{ExportReport, quality_of};
use crate::analysis::io::CountedRequest;
use crate::analysis::overview::{Listener, Overview};
use crate::analysis::why::Focus;
use crate::base::ids::VcpuIndex;
use crate::files::Destination;
use crate::model::decode::Decoded;
use crate::model::origin::Origin;
use crate::model::state::Slice;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::{Event, OnProgress};
use flows::Flows;
pub(crate) use machines::MachineRanges;
use machines::Machines;
use packets::PacketWriter;
use threads::Threads;
use vcpus::VcpuTracks;

struct Perfetto {
    packets: PacketWriter,
    machines: Machines,
    threads: Threads,
    vcpus: VcpuTracks,
    flows: Flows,
}

impl Observer for Perfetto {
    const OUTLASTS_HOST: bool = true;

    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.vcpus.slice(vcpu, slice);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        let Self { packets, threads, .. } = self;
        self.vcpus.write_changes(packets, threads, model);
        if (model.scope.from..=model.scope.to).contains(&event.time())
            && event.machine().is_on_time_line(event.buffer())
            && self.machines.parts[event.machine_id()].is_some()
        {
            self.machines.write(packets, event, decoded);
            threads.note(event, decoded);
            self.flows.follow_wakeups((packets, threads), model, (event, decoded));
        }
        packets.send_if_full();
    }
}

impl Listener for Perfetto {
    const HEARS_WAKEUPS: bool = false;

    fn request(&mut self, model: &HostModel<'_>, counted: &CountedRequest<'_>) {
        self.flows.draw_request((&mut self.packets, &mut self.threads), model, counted.request);
    }
}

pub(crate) fn write_perfetto<'a>(
    scope: &'a AnalysisScope<'a>,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, ExportReport)> {
    output.write_for_user(|file| {
        let (sender, blocks) = mpsc::sync_channel(2);
        thread::scope(|threads| {
            let writer = threads.spawn(|| packets::write_blocks(blocks, file));
            let made = make_packets(scope, sender, output, progress);
            writer.join().expect("compressing does not panic")?;
            made
        })
    })
}

fn make_packets<'a>(
    scope: &'a AnalysisScope<'a>,
    blocks: SyncSender<Vec<u8>>,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, ExportReport)> {
    let mut packets = PacketWriter::new(Origin::of(scope.host_file()).kernel.as_deref(), blocks);
    let machines = Machines::new(scope, &mut packets)?;
    let (threads, flows) = (Threads::new(scope, &machines), Flows::new(&mut packets));
    let mut trace = Perfetto { packets, machines, threads, vcpus: VcpuTracks::default(), flows };
    let mut overview = Overview::run(scope, (Focus::Vms, 0), &mut trace, progress);
    let Perfetto { mut packets, machines, mut threads, vcpus, .. } = trace;
    let quality = quality_of(&overview.model)?;
    vcpus.finish(&mut packets, &mut threads, &overview.model);
    let machines = machines.finish(&mut packets);
    // A recording of other things than VMs has no findings.
    let found = overview.why().map(|why| why.findings).unwrap_or_default();
    findings::write(&mut packets, &overview.model, &found);
    threads.write_processes(&mut packets, &overview.model);
    packets.send();
    Ok((overview.model, ExportReport { machines, ..ExportReport::new(output, quality) }))
}
