//! The packets of a Perfetto trace, and the numbers that they hand out.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::protobuf::{ProtoMessage, Short, Tag};
use super::schema::{annotation, bundle, interned, packet, system_info, trace};
use super::schema::{track, track_event, utsname};
use crate::base::time::Ticks;

/// All packets are of one sequence, and so share its interned names.
const SEQUENCE: u64 = 1;
/// So many bytes of packets are compressed together. Perfetto takes no packet of over 512 KiB.
const BLOCK_SIZE: usize = 256 << 10;
/// The lowest at which zlib-rs fits its Huffman codes to the data.
const DEFLATE_LEVEL: u32 = 2;

/// A track that has been declared.
#[derive(Clone, Copy, Debug)]
pub(super) struct PerfettoTrack {
    uuid: u64,
    /// The field that puts a `TrackEvent` on it.
    field: Short,
}

impl PartialEq for PerfettoTrack {
    fn eq(&self, other: &Self) -> bool {
        self.uuid == other.uuid
    }
}

/// The packets that have not been written yet.
pub(super) struct PacketWriter {
    buffer: ProtoMessage,
    blocks: SyncSender<Vec<u8>>,
    last_id: u64,
}

impl PacketWriter {
    /// Starts a trace. The `release` of the kernel tells what the bits of `prev_state` mean.
    pub(super) fn new(release: Option<&str>, blocks: SyncSender<Vec<u8>>) -> Self {
        let mut packets = Self { buffer: ProtoMessage::default(), blocks, last_id: 0 };
        packets.packet(|out| {
            out.uint(packet::SEQUENCE_FLAGS, packet::STATE_CLEARED);
            out.uint(packet::FIRST_ON_SEQUENCE, 1);
        });
        if let Some(release) = release {
            packets.packet(|out| {
                out.nested(packet::SYSTEM_INFO, |out| {
                    out.nested(system_info::UTSNAME, |out| {
                        out.bytes(utsname::SYSNAME, b"Linux");
                        out.bytes(utsname::RELEASE, release.as_bytes());
                    });
                });
            });
        }
        packets
    }

    /// Hands on the packets so far, if they are enough.
    #[inline]
    pub(super) fn send_if_full(&mut self) {
        if self.buffer.0.len() >= BLOCK_SIZE {
            self.send();
        }
    }

    pub(super) fn send(&mut self) {
        let block = std::mem::replace(&mut self.buffer.0, Vec::with_capacity(2 * BLOCK_SIZE));
        // If the receiver has gone, it has an error to report.
        let _ = self.blocks.send(block);
    }

    pub(super) fn packet(&mut self, fill: impl FnOnce(&mut ProtoMessage)) {
        self.buffer.nested(trace::PACKET, |out| {
            out.uint(packet::SEQUENCE_ID, SEQUENCE);
            fill(out);
        });
    }

    #[inline(always)]
    pub(super) fn track_event(
        &mut self,
        time: Ticks,
        track: &PerfettoTrack,
        kind: u64,
        fill: impl FnOnce(&mut ProtoMessage),
    ) {
        let out = &mut self.buffer;
        let whole = out.open(Short::EMPTY, trace::PACKET, Short::uint(packet::TIMESTAMP, time.0));
        let sequence = Short::uint(packet::SEQUENCE_ID, SEQUENCE)
            .then(Short::uint(packet::SEQUENCE_FLAGS, packet::NEEDS_STATE));
        let first = Short::uint(track_event::TYPE, kind).then(track.field);
        let event = out.open(sequence, packet::TRACK_EVENT, first);
        fill(out);
        out.close(event);
        out.close(whole);
    }

    /// Declares a track, which is shown among its siblings in order of their rank.
    pub(super) fn track(
        &mut self,
        name: &str,
        parent: Option<(PerfettoTrack, u32)>,
    ) -> PerfettoTrack {
        self.declare(|out| {
            out.bytes(track::NAME, name.as_bytes());
            match parent {
                Some((parent, rank)) => {
                    out.uint(track::PARENT_UUID, parent.uuid);
                    out.uint(track::SIBLING_ORDER_RANK, rank.into());
                }
                None => out.uint(track::CHILD_ORDERING, track::EXPLICIT),
            }
        })
    }

    /// Declares the track of a process, or of one of its threads.
    pub(super) fn task_track(&mut self, process: i64, thread: Option<i64>) -> PerfettoTrack {
        self.declare(|out| {
            out.nested(if thread.is_some() { track::THREAD } else { track::PROCESS }, |out| {
                out.int(track::PID, process);
                thread.into_iter().for_each(|thread| out.int(track::TID, thread));
            });
        })
    }

    fn declare(&mut self, fill: impl FnOnce(&mut ProtoMessage)) -> PerfettoTrack {
        self.last_id += 1;
        let uuid = self.last_id;
        self.packet(|out| {
            out.nested(packet::TRACK_DESCRIPTOR, |out| {
                out.uint(track::UUID, uuid);
                fill(out);
            });
        });
        PerfettoTrack { uuid, field: Short::uint(track_event::TRACK_UUID, uuid) }
    }

    /// Interns a name, and returns the field that gives it to a `TrackEvent`.
    pub(super) fn event_name(&mut self, name: &str) -> Short {
        Short::uint(track_event::NAME_IID, self.intern(interned::EVENT_NAME, name))
    }

    /// The same for a `DebugAnnotation`.
    pub(super) fn argument_name(&mut self, name: &str) -> Short {
        Short::uint(annotation::NAME_IID, self.intern(interned::ANNOTATION_NAME, name))
    }

    fn intern(&mut self, table: Tag, name: &str) -> u64 {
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

    /// Takes a CPU's scheduling `events`.
    pub(super) fn bundle(&mut self, cpu: u32, events: &mut ProtoMessage, after_loss: bool) {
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
}

/// Writes each block of packets as one compressed packet. That takes as long as making them does.
pub(super) fn write_blocks(blocks: Receiver<Vec<u8>>, file: &mut impl Write) -> io::Result<()> {
    let mut compressor = ZlibEncoder::new(Vec::new(), Compression::new(DEFLATE_LEVEL));
    for block in blocks {
        compressor.write_all(&block)?;
        let (compressed, mut whole) = (compressor.reset(Vec::new())?, ProtoMessage::default());
        whole.nested(trace::PACKET, |out| out.bytes(packet::COMPRESSED_PACKETS, &compressed));
        file.write_all(&whole.0)?;
    }
    Ok(())
}
