//! The events of one CPU of one buffer, always read one ahead.

use std::collections::VecDeque;
use std::ops::Range;

use super::ahead::ReadAhead;
use super::correction::Correction;
use super::{Error, Event, Machine};
use crate::base::ids::{BufferIndex, Cpu, MachineIndex};
use crate::base::time::{Ticks, Timestamp};
use crate::format::dat::{self, Chunks, Problem, Unpacker, limit};
use crate::format::page::{self, Lost, Walker};

/// Reading ahead doubles what is held, so it stops where that is this much already.
const MOST_AHEAD: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct LaneId {
    pub(super) machine: MachineIndex,
    pub(super) buffer: BufferIndex,
    pub(super) cpu: Cpu,
}

pub(super) enum PieceSource<'a> {
    File(Chunks<'a>),
    /// Runs of whole sub-buffers from a recording in progress.
    Live(VecDeque<Vec<u8>>),
}

/// Where a lane of a file begins.
pub(super) struct LaneStart<'a> {
    /// Whole sub-buffers that come first.
    pub(super) pages: Vec<u8>,
    pub(super) rest: Chunks<'a>,
}

/// An event that has been found in a stream's piece.
pub(super) struct Found {
    pub(super) time: Ticks,
    pub(super) raw_time: Timestamp,
    pub(super) lost: Option<Lost>,
    pub(super) starts_sub_buffer: bool,
    pub(super) payload: Range<usize>,
}

impl Found {
    #[inline]
    pub(super) fn event<'a>(
        &self,
        streams: &'a [CpuStream<'a>],
        stream: &'a CpuStream<'a>,
        piece: &'a [u8],
    ) -> Event<'a> {
        let Self { time, raw_time, lost, starts_sub_buffer, .. } = *self;
        let payload = &piece[self.payload.clone()];
        let common = stream.machine.common.read(payload);
        Event { streams, stream, time, raw_time, lost, starts_sub_buffer, payload, common }
    }
}

/// What all streams of a merge share.
#[derive(Default)]
pub(super) struct MergeState<'a> {
    pub(super) read_ahead: Option<ReadAhead<'a>>,
    unpacker: Unpacker,
    /// The piece that a stream has just left, which still holds the event being looked at.
    pub(super) retired: Vec<u8>,
    /// Bytes in all streams' pieces.
    held: u64,
    pub(super) damage: Option<Error>,
}

impl MergeState<'_> {
    pub(super) fn note(&mut self, error: Error) {
        match &mut self.damage {
            Some(first) => first.more += 1 + error.more,
            None => self.damage = Some(error),
        }
    }
}

pub(super) struct CpuStream<'a> {
    pub(super) machine: &'a Machine,
    pub(super) place: LaneId,
    pub(super) lane: usize,
    pub(super) feed: PieceSource<'a>,
    pub(super) correction: Correction,
    pub(super) piece: Vec<u8>,
    pub(super) ahead: Option<Found>,
    page_size: usize,
    /// The sub-buffer being walked, within `piece`.
    page: Range<usize>,
    walker: Walker,
    /// A loss that a sub-buffer's header reported, which the next event will carry.
    lost: Option<Lost>,
}

impl<'a> CpuStream<'a> {
    pub(super) fn new(
        machine: &'a Machine,
        place: LaneId,
        lane: usize,
        feed: PieceSource<'a>,
    ) -> Self {
        Self {
            machine,
            place,
            lane,
            feed,
            correction: machine.correction(place.buffer, place.cpu),
            piece: Vec::new(),
            ahead: None,
            page_size: machine.buffers()[place.buffer].page_size as usize,
            page: 0..0,
            walker: Walker::finished(machine.layout()),
            lost: None,
        }
    }

    /// Gives a new stream sub-buffers to walk before those of its feed.
    pub(super) fn begin_with(&mut self, pages: Vec<u8>, shared: &mut MergeState<'a>) {
        shared.held += pages.len() as u64;
        self.piece = pages;
    }

    /// Orders streams by their next event, and then by lane.
    #[inline]
    pub(super) fn key(&self) -> Option<u128> {
        self.ahead.as_ref().map(|next| u128::from(next.time.0) << 64 | self.lane as u128)
    }

    /// Finds the next event. Returns whether the piece that held the last one has been retired.
    #[inline]
    pub(super) fn advance(&mut self, shared: &mut MergeState<'a>) -> bool {
        let (mut retired, mut starts_sub_buffer) = (false, false);
        loop {
            match self.walker.next(&self.piece[self.page.clone()]) {
                Ok(Some(entry)) => {
                    self.ahead = Some(Found {
                        time: self.correction.apply(entry.time),
                        raw_time: entry.time,
                        lost: self.lost.take(),
                        starts_sub_buffer,
                        payload: self.page.start + entry.payload.start
                            ..self.page.start + entry.payload.end,
                    });
                    return retired;
                }
                Ok(None) => {}
                Err(error) => self.bad_page(shared, error),
            }
            if !self.turn_page(shared, &mut retired) {
                self.ahead = None;
                return retired;
            }
            starts_sub_buffer = true;
        }
    }

    #[cold]
    fn turn_page(&mut self, shared: &mut MergeState<'a>, retired: &mut bool) -> bool {
        while self.page.end >= self.piece.len() {
            shared.held -= self.piece.len() as u64;
            if !std::mem::replace(retired, true) {
                std::mem::swap(&mut self.piece, &mut shared.retired);
            }
            self.page = 0..0;
            if !self.load(shared) {
                self.piece = Vec::new();
                return false;
            }
            shared.held += self.piece.len() as u64;
        }
        self.page = self.page.end..self.piece.len().min(self.page.end + self.page_size);
        let (layout, page) = (self.machine.layout(), &self.piece[self.page.clone()]);
        match Walker::start(layout, page) {
            Ok((walker, lost)) => {
                self.walker = walker;
                self.lost = lost.map(|lost| lost.after(self.lost)).or(self.lost);
            }
            Err(_) if page.len() < self.page_size => {
                self.walker = Walker::start_of_remains(layout, page)
            }
            Err(error) => self.bad_page(shared, error),
        }
        true
    }

    /// Reads the next piece that is whole.
    fn load(&mut self, shared: &mut MergeState<'a>) -> bool {
        let chunks = match &mut self.feed {
            PieceSource::File(chunks) => chunks,
            PieceSource::Live(queue) => {
                return queue.pop_front().map(|piece| self.piece = piece).is_some();
            }
        };
        if shared.held > limit::HELD {
            let (what, found) = ("the size of one chunk of every CPU", shared.held);
            let problem = Problem::TooLarge { what, found, limit: limit::HELD };
            shared.note(self.machine.error(problem.at(chunks.position())));
            return false;
        }
        loop {
            let mut spare = Vec::new();
            let outcome = match shared.read_ahead.as_mut().and_then(|a| a.collect(self.lane)) {
                Some(piece) => {
                    (*chunks, spare) =
                        (piece.chunks, std::mem::replace(&mut self.piece, piece.bytes));
                    piece.outcome
                }
                None => chunks.next(&mut shared.unpacker, &mut self.piece),
            };
            match (outcome, &mut shared.read_ahead) {
                (Ok(true), Some(ahead)) if shared.held < MOST_AHEAD => {
                    ahead.order(self.lane, chunks.clone(), spare);
                    return true;
                }
                (Ok(more), _) => return more,
                (Err(error), _) => shared.note(self.machine.error(error)),
            }
        }
    }

    #[cold]
    fn bad_page(&self, shared: &mut MergeState<'a>, error: page::Error) {
        let offset = match &self.feed {
            PieceSource::File(chunks) => chunks.offset_of(self.page.start),
            PieceSource::Live(_) => 0,
        };
        // Where the file ends inside a sub-buffer, the next read says so.
        let cut = offset + self.page.len() as u64 == self.machine.source().size();
        if self.page.len() == self.page_size || !cut {
            shared.note(self.machine.error(dat::Error { offset, problem: Problem::Page(error) }));
        }
    }

    /// The corrected time of the last event in some sub-buffers.
    pub(super) fn last_time(&self, pages: &[u8]) -> Option<Ticks> {
        let last = |page| page::SubBuffer::new(self.machine.layout(), page).ok()?.flatten().last();
        pages.chunks(self.page_size).rev().find_map(last).map(|(raw, _)| self.correction.apply(raw))
    }
}
