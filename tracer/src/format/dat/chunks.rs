//! Reads one CPU's data, or latency text, a piece at a time.

use std::io::{self, Read};
use std::ops::Range;

use super::compress::{Compression, Unpacker};
use super::input::{ByteSource, Error, Input, Problem, limit};
use super::read::{Contents, Extent};

/// How much uncompressed data is read at once. A reader holds this much for each CPU.
const PLAIN_PIECE: u64 = 64 << 10;

/// The pieces of an [`Extent`], decompressed. Reading can go on after an error, with whatever
/// still can be found.
#[derive(Clone)]
pub(crate) struct Chunks<'a> {
    input: Input<'a>,
    start: u64,
    end: u64,
    /// A piece holds a whole number of these, except where the file ends early.
    unit: u64,
    /// `None` if the data is stored as it is.
    compression: Option<Compression>,
    /// How many compressed chunks are left, once their count has been read.
    left: Option<u32>,
    /// Where the latest piece is stored.
    piece: u64,
    /// No chunk has been damaged so far.
    is_whole: bool,
}

impl<'a> Chunks<'a> {
    /// `unit` is the sub-buffer size, or 1 for text.
    pub(crate) fn new(
        source: &'a dyn ByteSource,
        contents: &Contents,
        extent: Extent,
        unit: u32,
    ) -> Self {
        let input = Input::new(source, contents.head.metadata.endian, "");
        Self {
            input: input.to(extent.offset, "the events"),
            start: extent.offset,
            end: extent.offset.saturating_add(extent.size),
            unit: unit.into(),
            compression: extent.compressed.then_some(contents.version.compression()),
            left: (extent.size == 0).then_some(0),
            piece: extent.offset,
            is_whole: true,
        }
    }

    /// Replaces the contents of `piece` with the next one, or returns false.
    pub(crate) fn next(
        &mut self,
        unpacker: &mut Unpacker,
        piece: &mut Vec<u8>,
    ) -> Result<bool, Error> {
        let outcome = match self.compression {
            None => self.next_plain(piece),
            Some(compression) => self.next_compressed(compression, unpacker, piece),
        };
        if !matches!(outcome, Ok(true)) {
            piece.clear();
        }
        outcome
    }

    fn next_plain(&mut self, piece: &mut Vec<u8>) -> Result<bool, Error> {
        self.piece = self.input.at;
        let wanted =
            self.end.saturating_sub(self.piece).min(PLAIN_PIECE.next_multiple_of(self.unit));
        if wanted == 0 {
            return Ok(false);
        }
        let outcome = self.input.fill(piece, wanted.min(self.input.left()).max(1));
        if outcome.is_err() {
            self.end = 0;
        }
        outcome.map(|()| true)
    }

    fn next_compressed(
        &mut self,
        compression: Compression,
        unpacker: &mut Unpacker,
        piece: &mut Vec<u8>,
    ) -> Result<bool, Error> {
        let left = match self.left.replace(0) {
            Some(left) => left,
            None => self.input.u32()?,
        };
        if left == 0 {
            // No checksum covers the count. The data of a salvaged buffer ends in padding.
            let rest = self.end.saturating_sub(self.input.at);
            let mut ahead = self.input;
            if std::mem::take(&mut self.is_whole)
                && rest > 8
                && ahead.u32().is_ok_and(|stored| stored > 0)
            {
                return Err(self.input.damaged("more chunks are stored than announced"));
            }
            return Ok(false);
        }
        self.piece = self.input.at;
        // trace-cmd 3.1.6 leaves the four bytes of the count out of the size.
        if self.piece >= self.end.saturating_add(4) {
            self.is_whole = false;
            return Err(self.input.damaged("more chunks are announced than stored"));
        }
        let outcome = unpacker.unpack(compression, &mut self.input, limit::CHUNK, piece);
        if self.input.at > self.piece {
            self.left = Some(left - 1);
        }
        self.is_whole &= outcome.is_ok();
        outcome?;
        if !(piece.len() as u64).is_multiple_of(self.unit) {
            let how = format!("a chunk of {} bytes ends inside a sub-buffer", piece.len());
            return Err(Problem::Damaged(how).at(self.piece));
        }
        Ok(true)
    }

    /// The offset of each piece and of the end of the last, if none has been read and all are there.
    /// Compressed ones have the `known_sizes`, if there are any.
    pub(super) fn bounds(&self, known_sizes: &[u32]) -> Option<Vec<u64>> {
        let mut input = self.input;
        if self.compression.is_none() {
            let starts =
                (self.start..self.end).step_by(PLAIN_PIECE.next_multiple_of(self.unit) as usize);
            return (self.end <= input.size).then(|| starts.chain([self.end]).collect());
        }
        let count = input.u32().ok()?;
        let mut bounds = vec![input.at];
        for piece in 0..count as usize {
            let rest = match known_sizes.get(piece) {
                Some(&size) => u64::from(size),
                None => 4 + u64::from(input.u32().ok().filter(|&stored| stored > 0)?),
            };
            input.skip(rest).ok()?;
            bounds.push(input.at);
        }
        // trace-cmd 3.1.6 leaves the four bytes of the count out of the size.
        (input.at.abs_diff(self.end) <= 4).then_some(bounds)
    }

    /// About how many bytes all pieces have, if none has been read.
    pub(crate) fn plain_size(&self) -> u64 {
        let mut input = self.input;
        let mut by_first =
            || Ok::<_, Error>([input.u32()?, input.u32()?, input.u32()?].map(u64::from));
        match self.compression.map(|_| by_first()) {
            Some(Ok([count, _, size])) => count * size,
            _ => self.end - self.start,
        }
    }

    /// A reader of the `count` pieces between two of the bounds.
    pub(super) fn part(&self, stored: Range<u64>, count: u32) -> Self {
        let Range { start, end } = stored;
        let input = self.input.to(start, self.input.what);
        Self { input, start, end, left: Some(count), piece: start, ..self.clone() }
    }

    /// The file offset of byte `at` of the latest piece; if that was compressed, of its start.
    pub(crate) fn offset_of(&self, at: usize) -> u64 {
        self.piece + if self.compression.is_none() { at as u64 } else { 0 }
    }

    /// How many stored bytes have been read, and how many there are.
    pub(crate) fn progress(&self) -> (u64, u64) {
        (self.input.at - self.start, self.end.max(self.input.at) - self.start)
    }

    /// The offset up to which the file has been read.
    pub(crate) fn position(&self) -> u64 {
        self.input.at
    }
}

/// [`Chunks`] as a stream of bytes. A last sub-buffer that was stored short is filled up.
pub(crate) struct ChunksReader<'a> {
    chunks: Chunks<'a>,
    unpacker: Unpacker,
    piece: io::Cursor<Vec<u8>>,
}

impl<'a> ChunksReader<'a> {
    pub(crate) fn new(chunks: Chunks<'a>) -> Self {
        Self { chunks, unpacker: Unpacker::default(), piece: io::Cursor::default() }
    }

    pub(crate) fn progress(&self) -> (u64, u64) {
        self.chunks.progress()
    }
}

impl Read for ChunksReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() >= self.piece.get_ref().len() as u64 {
            self.piece.set_position(0);
            if !self
                .chunks
                .next(&mut self.unpacker, self.piece.get_mut())
                .map_err(io::Error::other)?
            {
                return Ok(0);
            }
            let piece = self.piece.get_mut();
            piece.resize(piece.len().next_multiple_of(self.chunks.unit as usize), 0);
        }
        self.piece.read(buffer)
    }
}
