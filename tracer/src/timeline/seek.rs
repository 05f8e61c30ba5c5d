//! Finds a time in one CPU's events, by the first timestamps of its pieces.
//!
//! That works on any file, but only if those times rise. Where they are seen not to, or where the
//! data is damaged, nothing is found, and the caller reads from the start.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Machine;
use super::correction::Correction;
use super::stream::{LaneId, LaneStart};
use crate::base::time::{Nanos, Ticks, Timestamp};
use crate::format::dat::{Chunks, Extent, Pieces, Unpacker};
use crate::format::page::Layout;

/// A sub-buffer, by its piece and its offset in that.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct PagePlace {
    piece: usize,
    offset: usize,
}

pub(super) struct LaneSearch<'a> {
    pieces: Pieces<'a>,
    pub(super) correction: Correction,
    pub(super) layout: Layout,
    pub(super) page_size: usize,
    /// When the first and the last sub-buffer begin, of each piece that has been read.
    starts: BTreeMap<usize, (Ticks, Ticks)>,
    /// That of the whole file, if its index has it. Then its times are known to rise.
    span: Option<(Timestamp, Timestamp)>,
    unpacker: Unpacker,
    /// The piece that was read last.
    loaded: Option<usize>,
    bytes: Vec<u8>,
}

impl<'a> LaneSearch<'a> {
    pub(super) fn new(machine: &'a Machine, place: LaneId, extent: Extent) -> Option<Self> {
        let page_size = machine.buffers()[place.buffer].page_size;
        let sizes = machine.index().and_then(|index| index.chunk_sizes.get(&place.cpu));
        let pieces =
            Pieces::of(machine.chunks(extent, page_size), sizes.map_or(&[], Vec::as_slice));
        Some(Self {
            pieces: pieces.filter(|all| all.count() > 0)?,
            correction: machine.correction(place.buffer, place.cpu),
            layout: machine.layout(),
            page_size: page_size as usize,
            starts: BTreeMap::new(),
            span: machine.index().map(|index| index.span),
            unpacker: Unpacker::default(),
            loaded: None,
            bytes: Vec::new(),
        })
    }

    /// The sub-buffers that can have events within `range`, and the one after them.
    pub(super) fn stretch(mut self, range: &RangeInclusive<Ticks>) -> Option<LaneStart<'a>> {
        let first = self.page_before(*range.start())?;
        let mut start = self.start_at(first)?;
        if *range.end() < Ticks::MAX {
            let last = self.page_before(range.end().plus(Nanos(1)))?;
            // An event's text can depend on the next one.
            let last = self.next_page(last)?.unwrap_or(last);
            start.rest = self.pieces.read(first.piece + 1..last.piece + 1);
            if last.piece == first.piece {
                start.pages.truncate(last.offset.checked_sub(first.offset)? + self.page_size);
            }
        }
        Some(start)
    }

    /// All from a sub-buffer on.
    pub(super) fn start_at(&mut self, first: PagePlace) -> Option<LaneStart<'a>> {
        self.load(first.piece)?;
        let rest = self.pieces.read(first.piece + 1..usize::MAX);
        Some(LaneStart { pages: self.bytes[first.offset..].into(), rest })
    }

    /// The last sub-buffer that begins before `time`, or else the first.
    pub(super) fn page_before(&mut self, time: Ticks) -> Option<PagePlace> {
        let piece = self.piece_before(time)?;
        self.load(piece)?;
        let mut later = self.bytes.chunks(self.page_size).skip(1);
        let is_late = |page| self.start_of(page).is_none_or(|start| start >= time);
        let earlier = later.position(is_late).unwrap_or((self.bytes.len() - 1) / self.page_size);
        Some(PagePlace { piece, offset: earlier * self.page_size })
    }

    /// The inner `None` is for the first one.
    pub(super) fn previous_page(&mut self, place: PagePlace) -> Option<Option<PagePlace>> {
        if let Some(offset) = place.offset.checked_sub(self.page_size) {
            return Some(Some(PagePlace { offset, ..place }));
        }
        let Some(piece) = place.piece.checked_sub(1) else { return Some(None) };
        self.load(piece)?;
        let offset = (self.bytes.len() - 1) / self.page_size * self.page_size;
        Some(Some(PagePlace { piece, offset }))
    }

    fn next_page(&mut self, place: PagePlace) -> Option<Option<PagePlace>> {
        self.load(place.piece)?;
        let (piece, offset) = (place.piece + 1, place.offset + self.page_size);
        Some(match offset < self.bytes.len() {
            true => Some(PagePlace { offset, ..place }),
            false => (piece < self.pieces.count()).then_some(PagePlace { piece, offset: 0 }),
        })
    }

    pub(super) fn page(&mut self, place: PagePlace) -> Option<&[u8]> {
        self.load(place.piece)?;
        self.bytes.get(place.offset..place.offset + self.page_size)
    }

    /// A reader for each piece that can have an event before `time`.
    pub(super) fn pieces_until(mut self, time: Ticks) -> Option<impl Iterator<Item = Chunks<'a>>> {
        let (last, pieces) = (self.piece_before(time)?, self.pieces);
        Some((0..=last).map(move |piece| pieces.read(piece..piece + 1)))
    }

    fn start_of(&self, page: &[u8]) -> Option<Ticks> {
        Some(self.correction.apply(Timestamp(self.layout.endian.u64(page, 0)?)))
    }

    fn piece_before(&mut self, time: Ticks) -> Option<usize> {
        let count = self.pieces.count();
        for end in [0, count - 1] {
            if self.span.is_none() && !self.starts.contains_key(&end) {
                self.load(end)?;
            }
        }
        let (first, last) = self.span.unwrap_or_default();
        let (first, last) = (self.correction.apply(first), self.correction.apply(last));
        for step in 0.. {
            let before = self.starts.iter().rfind(|(_, starts)| starts.0 < time);
            let after = self.starts.iter().find(|(_, starts)| starts.0 >= time);
            // The pieces between those two, and the times around them.
            let (low, from) = before.map_or((0, first), |(piece, starts)| (piece + 1, starts.1));
            let (high, to) = after.map_or((count, last), |(&piece, starts)| (piece, starts.0));
            if low == high || (before.is_some() && from >= time) {
                return Some(low.saturating_sub(1));
            }
            // Events mostly come at an even rate. Halving bounds the steps where they do not.
            let share = match step % 3 {
                2 => 0.5,
                _ => Nanos::between(from, time).0 as f64 / Nanos::between(from, to).0 as f64,
            };
            self.load(low + (((high - low) as f64 * share) as usize).min(high - low - 1))?;
        }
        None
    }

    fn load(&mut self, piece: usize) -> Option<()> {
        if self.loaded.take() != Some(piece) {
            let mut chunks = self.pieces.read(piece..piece + 1);
            chunks.next(&mut self.unpacker, &mut self.bytes).ok()?.then_some(())?;
            let starts = self.bytes.chunks(self.page_size).map(|page| self.start_of(page));
            let starts: Vec<_> = starts.collect::<Option<_>>()?;
            let before = self.starts.range(..piece).next_back().map(|(_, it)| &it.1);
            let after = self.starts.range(piece + 1..).next().map(|(_, it)| &it.0);
            before.into_iter().chain(&starts).chain(after).is_sorted().then_some(())?;
            self.starts.insert(piece, (*starts.first()?, *starts.last()?));
        }
        self.loaded = Some(piece);
        Some(())
    }
}
