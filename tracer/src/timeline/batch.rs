//! Copies of events, for another thread to look at while their pass goes on.

use std::collections::VecDeque;

use super::Event;
use super::stream::{CpuStream, Found, PieceSource};

/// The machine, the buffer and the CPU of each lane of a pass.
pub(crate) struct Lanes<'a>(Vec<CpuStream<'a>>);

impl<'a> Lanes<'a> {
    pub(super) fn like(streams: &[CpuStream<'a>]) -> Self {
        let empty = |one: &CpuStream<'a>| {
            CpuStream::new(one.machine, one.place, one.lane, PieceSource::Live(VecDeque::new()))
        };
        Self(streams.iter().map(empty).collect())
    }
}

/// Each of its events seems to be the last of its lane.
#[derive(Default)]
pub(crate) struct Batch {
    /// Each after its lane.
    events: Vec<(usize, Found)>,
    payloads: Vec<u8>,
}

impl Batch {
    #[inline]
    pub(crate) fn push(&mut self, event: &Event<'_>) {
        let start = self.payloads.len();
        self.payloads.extend_from_slice(event.payload);
        let &Event { time, raw_time, lost, starts_sub_buffer, .. } = event;
        let payload = start..self.payloads.len();
        self.events
            .push((event.lane(), Found { time, raw_time, lost, starts_sub_buffer, payload }));
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.events.len()
    }

    pub(crate) fn clear(&mut self) {
        self.events.clear();
        self.payloads.clear();
    }

    /// `lanes` must be those of the pass that they came from.
    pub(crate) fn events<'a>(&'a self, lanes: &'a Lanes<'a>) -> impl Iterator<Item = Event<'a>> {
        let streams = &lanes.0;
        self.events
            .iter()
            .map(|(lane, found)| found.event(streams, &streams[*lane], &self.payloads))
    }
}
