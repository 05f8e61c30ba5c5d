//! Where each piece of one CPU's data lies, so that any can be read first.

use std::ops::Range;

use super::chunks::Chunks;

pub(crate) struct Pieces<'a> {
    /// At its start.
    chunks: Chunks<'a>,
    /// The offset of each piece, and of the end of the last.
    bounds: Vec<u64>,
}

impl<'a> Pieces<'a> {
    /// `None` if the data is damaged. Reading it from its start then says how.
    pub(crate) fn of(chunks: Chunks<'a>, known_sizes: &[u32]) -> Option<Self> {
        Some(Self { bounds: chunks.bounds(known_sizes)?, chunks })
    }

    pub(crate) fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    /// A reader of these pieces alone.
    pub(crate) fn read(&self, pieces: Range<usize>) -> Chunks<'a> {
        let end = pieces.end.min(self.count());
        let start = pieces.start.min(end);
        self.chunks.part(self.bounds[start]..self.bounds[end], (end - start) as u32)
    }
}
