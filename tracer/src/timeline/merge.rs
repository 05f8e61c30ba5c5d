//! Merges the streams of all CPUs, buffers and machines by corrected time.
//!
//! A tie goes to the earlier machine and then the lower CPU, with instances after all top-level
//! buffers. Memory is one piece of the file for each stream, however long the file is.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::RangeInclusive;
use std::thread::Scope;

use super::ahead::ReadAhead;
use super::seek::LaneSearch;
use super::stream::{CpuStream, LaneId, LaneStart, MergeState, PieceSource};
use super::{Error, Event, Lanes, Machine};
use crate::base::ids::{BufferIndex, Cpu, MachineIndex};
use crate::base::time::Ticks;
use crate::base::workers;
use crate::format::dat::{Extent, TimeShift};

/// A pass over the events of a [`super::Recording`].
pub struct Events<'a> {
    machines: &'a [Machine],
    streams: Vec<CpuStream<'a>>,
    /// The key of each stream that has an event ahead. Its low half is the stream's position.
    queue: BinaryHeap<Reverse<u128>>,
    shared: MergeState<'a>,
    finished: bool,
}

impl<'a> Events<'a> {
    pub(super) fn new(machines: &'a [Machine]) -> Self {
        Self::of_lanes(machines, |_| true)
    }

    /// A pass over some of the lanes.
    pub(super) fn of_lanes(machines: &'a [Machine], is_wanted: impl Fn(LaneId) -> bool) -> Self {
        Self::within(machines, is_wanted, &(Ticks(0)..=Ticks::MAX))
    }

    /// The same, with all their events within `range`, and as few others as can be.
    pub(super) fn within(
        machines: &'a [Machine],
        is_wanted: impl Fn(LaneId) -> bool,
        range: &RangeInclusive<Ticks>,
    ) -> Self {
        let whole = |(place, extent): (LaneId, Extent)| {
            let machine = &machines[place.machine];
            let rest = machine.chunks(extent, machine.buffers()[place.buffer].page_size);
            (place, LaneStart { pages: Vec::new(), rest })
        };
        let lanes = lanes(machines, is_wanted);
        if *range == (Ticks(0)..=Ticks::MAX) || machines.iter().all(Machine::is_small) {
            return Self::starting(machines, lanes.into_iter().map(whole).collect());
        }
        let starts = workers::map(lanes, |(place, extent)| {
            let search = LaneSearch::new(&machines[place.machine], place, extent);
            let start = search.and_then(|search| search.stretch(range));
            start.map_or_else(|| whole((place, extent)), |start| (place, start))
        });
        Self::starting(machines, starts)
    }

    pub(super) fn starting(machines: &'a [Machine], starts: Vec<(LaneId, LaneStart<'a>)>) -> Self {
        let (streams, queue, shared) = Default::default();
        let mut events = Self { machines, streams, queue, shared, finished: false };
        for (place, LaneStart { pages, rest }) in starts {
            let lane = events.add(place, PieceSource::File(rest));
            events.streams[lane].begin_with(pages, &mut events.shared);
            events.wake(lane);
        }
        events
    }

    /// Leaves decompression to another thread, which lasts until this pass is dropped.
    pub(crate) fn read_ahead<'scope>(&mut self, scope: &'scope Scope<'scope, '_>)
    where
        'a: 'scope,
    {
        self.shared.read_ahead = ReadAhead::start(scope);
    }

    fn add(&mut self, place: LaneId, feed: PieceSource<'a>) -> usize {
        let lane = self.streams.len();
        self.streams.push(CpuStream::new(&self.machines[place.machine], place, lane, feed));
        lane
    }

    /// Queues a stream that had no event ahead, if it has one now.
    fn wake(&mut self, lane: usize) {
        let stream = &mut self.streams[lane];
        if stream.ahead.is_none() {
            stream.advance(&mut self.shared);
            self.queue.extend(stream.key().map(Reverse));
        }
    }

    /// The next event. Damage does not stop the pass: the error comes once, after the last event
    /// that is whole.
    #[inline]
    pub fn next_event(&mut self) -> Result<Option<Event<'_>>, Error> {
        if self.queue.is_empty() {
            return self.finish().map(|()| None);
        }
        Ok(self.next_until(Ticks::MAX))
    }

    /// The next event, unless it comes after `limit`. Ask [`Self::finish`] about damage.
    #[inline(always)]
    pub(crate) fn next_until(&mut self, limit: Ticks) -> Option<Event<'_>> {
        let mut first = self.queue.peek_mut().filter(|first| (first.0 >> 64) as u64 <= limit.0)?;
        let lane = first.0 as u32 as usize;
        let stream = &mut self.streams[lane];
        let found = stream.ahead.take()?;
        let retired = stream.advance(&mut self.shared);
        match stream.key() {
            Some(key) => first.0 = key,
            None => drop(PeekMut::pop(first)),
        }
        let stream = &self.streams[lane];
        Some(found.event(
            &self.streams,
            stream,
            if retired { &self.shared.retired } else { &stream.piece },
        ))
    }

    /// What a [`super::Batch`] of its events needs.
    pub(crate) fn lanes(&self) -> Lanes<'a> {
        Lanes::like(&self.streams)
    }

    /// The next event, which stays the next.
    pub(super) fn peek(&self) -> Option<Event<'_>> {
        let stream = &self.streams[self.queue.peek()?.0 as u32 as usize];
        Some(stream.ahead.as_ref()?.event(&self.streams, stream, &stream.piece))
    }

    /// The next event of each lane that has one.
    pub(crate) fn upcoming(&self) -> impl Iterator<Item = Event<'_>> {
        let streams = &self.streams;
        streams.iter().filter_map(|one| Some(one.ahead.as_ref()?.event(streams, one, &one.piece)))
    }

    /// Reports the damage that has been met so far, once.
    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.finished, true) {
            let in_events = self.shared.damage.take();
            let elsewhere = self.machines.iter().filter_map(|machine| machine.damage().err());
            elsewhere.chain(in_events).for_each(|error| self.shared.note(error));
        }
        self.shared.damage.take().map_or(Ok(()), Err)
    }

    /// How many stored bytes of events have been read, and how many there are.
    pub(crate) fn progress(&self) -> (u64, u64) {
        self.streams.iter().fold((0, 0), |(done, total), stream| match &stream.feed {
            PieceSource::File(chunks) => {
                let (read, size) = chunks.progress();
                (done.saturating_add(read), total.saturating_add(size))
            }
            PieceSource::Live(_) => (done, total),
        })
    }

    /// Adds whole sub-buffers to a [`Machine::live`]. Returns the corrected time of their last event.
    pub(crate) fn push(
        &mut self,
        machine: MachineIndex,
        buffer: BufferIndex,
        cpu: Cpu,
        pages: Vec<u8>,
    ) -> Option<Ticks> {
        let lane = self.live_lane(LaneId { machine, buffer, cpu });
        let stream = &mut self.streams[lane];
        let last = stream.last_time(&pages);
        if let PieceSource::Live(queue) = &mut stream.feed {
            queue.push_back(pages);
        }
        self.wake(lane);
        last
    }

    /// Gives a [`Machine::live`] guest a newer shift, for the events that are read from now on.
    pub(crate) fn reshift(&mut self, machine: MachineIndex, shift: &TimeShift) {
        for buffer in BufferIndex::all(self.machines[machine].buffers().len()) {
            for cpu in (0..shift.cpus.len() as u32).map(Cpu) {
                let lane = self.live_lane(LaneId { machine, buffer, cpu });
                self.streams[lane].correction.set_shift(shift, cpu);
            }
        }
    }

    fn live_lane(&mut self, place: LaneId) -> usize {
        let known = self.streams.iter().position(|stream| stream.place == place);
        known.unwrap_or_else(|| self.add(place, PieceSource::Live(VecDeque::new())))
    }
}

/// The lanes that have data, in the order that settles ties.
pub(super) fn lanes(
    machines: &[Machine],
    is_wanted: impl Fn(LaneId) -> bool,
) -> Vec<(LaneId, Extent)> {
    let mut lanes = Vec::new();
    for (machine, own) in MachineIndex::enumerate(machines) {
        for (buffer, stored) in BufferIndex::enumerate(own.buffers()) {
            lanes.extend(
                stored.cpus().map(|(cpu, extent)| (LaneId { machine, buffer, cpu }, extent)),
            );
        }
    }
    lanes.retain(|&(place, _)| is_wanted(place));
    lanes.sort_by_key(|(place, _)| place.buffer != BufferIndex::TOP);
    lanes
}
