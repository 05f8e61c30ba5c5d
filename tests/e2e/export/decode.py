"""Decodes a trace with Perfetto's own schema, holds it to Perfetto's rules, and sums it up."""

import json
import sys
import zlib
from collections import Counter, defaultdict
from typing import Any

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as schema

Packet = schema.TracePacket
TrackEvent = schema.TrackEvent


def value(argument: schema.DebugAnnotation) -> Any:
    kind = argument.WhichOneof("value")
    return getattr(argument, kind) if kind else [value(item) for item in argument.array_values]


class Summary:
    """What the packets so far have said."""

    def __init__(self) -> None:
        self.tracks: dict[int, schema.TrackDescriptor] = {}
        self.event_names: dict[int, str] = {}
        self.argument_names: dict[int, str] = {}
        self.open_slices: dict[int, tuple[str, int]] = {}
        self.latest: Counter[tuple[str, int]] = Counter()
        self.cpus: dict[int, dict[str, Any]] = {}
        self.names: set[str] = set()
        self.instants: dict[str, Counter[str]] = defaultdict(Counter)
        self.arguments: dict[str, dict[str, Any]] = {}
        self.slices: dict[str, Counter[str]] = defaultdict(Counter)

    def advance(self, lane: tuple[str, int], time: int) -> None:
        assert time >= self.latest[lane], f"time goes backward in {lane}"
        self.latest[lane] = time

    def packet(self, packet: Packet) -> None:
        assert packet.trusted_packet_sequence_id == 1
        for table, entries in [
            (self.event_names, packet.interned_data.event_names),
            (self.argument_names, packet.interned_data.debug_annotation_names),
        ]:
            for entry in entries:
                assert entry.iid != 0 and entry.iid not in table
                table[entry.iid] = entry.name
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid != 0 and track.uuid not in self.tracks
            assert not track.HasField("parent_uuid") or track.parent_uuid in self.tracks
            self.tracks[track.uuid] = track
        if packet.HasField("track_event"):
            assert packet.sequence_flags & Packet.SEQ_NEEDS_INCREMENTAL_STATE
            self.track_event(packet.track_event, packet.timestamp)
        if packet.HasField("ftrace_events"):
            self.bundle(packet.ftrace_events)

    def track_event(self, event: TrackEvent, time: int) -> None:
        track = self.tracks[event.track_uuid]
        if event.flow_ids:
            assert event.type == TrackEvent.TYPE_INSTANT and event.name_iid in self.event_names
            return
        self.advance(("track", track.uuid), time)
        if event.type == TrackEvent.TYPE_SLICE_END:
            name, start = self.open_slices.pop(track.uuid)
            self.slices[track.name][name] += time - start
            return
        name = event.name or self.event_names[event.name_iid]
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            assert track.uuid not in self.open_slices
            self.open_slices[track.uuid] = (name, time)
            return
        assert event.type == TrackEvent.TYPE_INSTANT
        self.instants[self.tracks[track.parent_uuid].name][name] += 1
        self.arguments[name] = {
            self.argument_names[one.name_iid]: value(one)
            for one in event.debug_annotations
        }

    def bundle(self, bundle: schema.FtraceEventBundle) -> None:
        assert bundle.HasField("cpu") and bundle.cpu < 1024
        empty = {"cpu": bundle.cpu, "switches": 0, "wakings": 0, "pids": set()}
        cpu = self.cpus.setdefault(bundle.cpu, empty)
        for event in bundle.event:
            self.advance(("cpu", bundle.cpu), event.timestamp)
            if event.HasField("sched_switch"):
                switch = event.sched_switch
                assert event.pid == switch.prev_pid
                self.names.add(switch.next_comm)
                cpu["switches"] += 1
                cpu["pids"] |= {switch.next_pid} - {0}
            else:
                assert event.HasField("sched_waking")
                cpu["wakings"] += 1
                cpu["pids"].add(event.sched_waking.pid)


def main() -> None:
    with open(sys.argv[1], "rb") as file:
        outer = schema.Trace.FromString(file.read()).packet
    assert all(packet.ByteSize() < 512 << 10 for packet in outer)
    trace = schema.Trace.FromString(b"".join(zlib.decompress(packet.compressed_packets) for packet in outer))
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size, "some fields are not in the schema"
    assert trace.packet[0].sequence_flags & Packet.SEQ_INCREMENTAL_STATE_CLEARED
    assert trace.packet[1].system_info.utsname.release[0].isdigit()

    summary = Summary()
    for packet in trace.packet:
        summary.packet(packet)
    assert not summary.open_slices
    found = {name: getattr(summary, name) for name in ["names", "instants", "arguments", "slices"]}
    json.dump({"cpus": list(summary.cpus.values()), **found}, sys.stdout, default=list)


main()
