//! The findings of `why`, as slices over their longest stalls.

use super::packets::{PacketWriter, PerfettoTrack};
use super::schema::{annotation, track_event};
use crate::analysis::why::{Finding, vm_name};
use crate::base::time::Ticks;
use crate::model::HostModel;

pub(super) fn write(packets: &mut PacketWriter, model: &HostModel<'_>, findings: &[Finding]) {
    let stalls = (1..)
        .zip(findings)
        .flat_map(|(rank, one)| one.log.worst.iter().map(move |stall| (rank, one, stall)));
    let mut stalls: Vec<_> = stalls.collect();
    stalls.sort_by_key(|(_, _, stall)| stall.from);
    // A track's slices may not overlap. Perfetto shows tracks of one name as one.
    let mut tracks: Vec<(PerfettoTrack, Ticks)> = Vec::new();
    for (rank, finding, stall) in stalls {
        let free = tracks.iter().position(|&(_, until)| until <= stall.from).unwrap_or_else(|| {
            tracks.push((packets.track("Findings", None), Ticks(0)));
            tracks.len() - 1
        });
        let (track, until) = &mut tracks[free];
        *until = stall.to;
        let culprit =
            finding.culprit.in_short().map(|name| format!(" ({name})")).unwrap_or_default();
        let name = format!(
            "{rank}. {}: {}{culprit}",
            vm_name(finding.vm.as_ref()),
            finding.cause.sentence()
        );
        let arguments = [
            ("cause", finding.cause.id()),
            ("vcpu", &model.vcpu_table.label(stall.vcpu)),
            ("evidence", &finding.evidence.join(". ")),
            ("cure", &finding.cure),
        ];
        packets.track_event(stall.from, track, track_event::SLICE_BEGIN, |out| {
            out.bytes(track_event::NAME, name.as_bytes());
            for (name, text) in arguments {
                out.nested(track_event::ANNOTATION, |out| {
                    out.bytes(annotation::NAME, name.as_bytes());
                    out.bytes(annotation::STRING, text.as_bytes());
                });
            }
        });
        packets.track_event(stall.to, track, track_event::SLICE_END, |_| {});
        packets.send_if_full();
    }
}
