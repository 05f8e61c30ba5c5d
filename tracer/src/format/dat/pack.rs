//! Writes the events of one buffer. All CPUs help to compress and to index them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, Write};

use super::compress::{Compression, Packer};
use super::write::{patch, read_fully};
use crate::base::ids::Cpu;
use crate::base::workers;
use crate::format::bytes::Endian;
use crate::format::index::{ChunkNotes, Index, IndexBuilder, Scanner};

/// One full zstd block. Larger chunks hardly compress better, and a reader holds one for each CPU.
const CHUNK_SIZE: usize = 128 << 10;
/// A reader can soon index less by itself.
const LEAST_INDEXED: u64 = 4 << 20;

/// The offset and the size of one CPU's data.
type DataPlace = (u64, u64);

/// How a buffer's data is stored.
pub(super) struct Packing<'a> {
    pub(super) endian: Endian,
    pub(super) compression: Compression,
    /// Only whole multiples of this are stored, and each CPU's data starts at one.
    pub(super) unit: usize,
    pub(super) scanner: Option<&'a Scanner>,
}

#[derive(Default)]
struct Chunk {
    /// The position of its CPU among the others.
    lane: usize,
    cpu: Cpu,
    /// It ends its CPU's data, and is empty.
    is_end: bool,
    plain: Vec<u8>,
    length: usize,
    packed: Vec<u8>,
    failure: Option<io::Error>,
    shortest_silence: Option<u64>,
    notes: ChunkNotes,
}

impl Packing<'_> {
    /// Returns where each CPU's data lies, and the index if there is one.
    pub(super) fn write(
        &self,
        out: &mut (impl Write + Seek),
        cpus: &mut [(Cpu, &mut dyn Read)],
    ) -> io::Result<(Vec<DataPlace>, Option<Index>)> {
        let (index, lane) = (RefCell::new(IndexBuilder::default()), Cell::new(0));
        let fill = |chunk: &mut Chunk| {
            let Some((cpu, data)) = cpus.get_mut(lane.get()) else { return Ok(false) };
            chunk.plain.resize(CHUNK_SIZE.next_multiple_of(self.unit), 0);
            chunk.length = read_fully(data, &mut chunk.plain)? / self.unit * self.unit;
            (chunk.lane, chunk.cpu, chunk.is_end) = (lane.get(), *cpu, chunk.length == 0);
            chunk.shortest_silence = index.borrow().shortest_silence();
            lane.set(lane.get() + usize::from(chunk.is_end));
            Ok(true)
        };
        let worker = || {
            let mut packer = None;
            move |chunk: &mut Chunk| chunk.failure = self.prepare(chunk, &mut packer).err()
        };

        let is_packed = self.compression != Compression::None;
        let (mut places, mut count, mut total) = (Vec::<DataPlace>::new(), 0, 0);
        let mut chunk_sizes = BTreeMap::<_, Vec<_>>::new();
        workers::in_order(fill, worker, |chunk| {
            chunk.failure.take().map_or(Ok(()), Err)?;
            if chunk.lane == places.len() {
                let at = out.stream_position()?;
                let start = at.next_multiple_of(self.unit as u64);
                out.write_all(&vec![0; (start - at) as usize + if is_packed { 4 } else { 0 }])?;
                places.push((start, 0));
            }
            if !chunk.is_end {
                (count, total) = (count + 1, total + chunk.length as u64);
                index.borrow_mut().add(std::mem::take(&mut chunk.notes));
                if !is_packed {
                    return out.write_all(&chunk.plain[..chunk.length]);
                }
                chunk_sizes.entry(chunk.cpu).or_default().push(chunk.packed.len() as u32);
                return out.write_all(&chunk.packed);
            }
            let (start, size) = &mut places[chunk.lane];
            *size = out.stream_position()? - *start;
            let mut counted = Vec::new();
            self.endian.put_u32(&mut counted, std::mem::take(&mut count));
            if is_packed { patch(out, *start, &counted) } else { Ok(()) }
        })?;
        let index = (total >= LEAST_INDEXED).then(|| index.take().finish()).flatten();
        Ok((places, index.map(|index| Index { chunk_sizes, ..index })))
    }

    fn prepare(&self, chunk: &mut Chunk, packer: &mut Option<Packer>) -> io::Result<()> {
        let pages = &chunk.plain[..chunk.length];
        if chunk.is_end {
            return Ok(());
        }
        if let Some((scanner, shortest)) = self.scanner.zip(chunk.shortest_silence) {
            chunk.notes = scanner.scan(chunk.cpu, pages, shortest);
        }
        if packer.is_none() {
            *packer = Packer::new(self.compression)?;
        }
        chunk.packed.clear();
        packer.iter_mut().try_for_each(|packer| packer.pack(self.endian, pages, &mut chunk.packed))
    }
}
