//! Passes that leave most of the past out, and the index that says what they cannot do without.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;

use super::seek::LaneSearch;
use super::stream::{LaneId, LaneStart};
use super::{Events, Machine, Recording};
use crate::base::ids::{BufferIndex, Cpu, MachineIndex};
use crate::base::time::{Nanos, Ticks, Timestamp};
use crate::base::workers;
use crate::format::dat::{Chunks, Unpacker};
use crate::format::index::{ChunkNotes, Index, IndexBuilder, Landmark, Scanner};
use crate::format::page::{Builder, SubBuffer};

/// What a pass gets of one machine's events from before its start.
pub(crate) struct Recall<'a> {
    /// Its landmarks are among them.
    pub(crate) index: Cow<'a, Index>,
    /// So are these events, each with a sub-buffer or two of those before it.
    pub(crate) moments: Vec<(Cpu, Timestamp)>,
}

impl Recording {
    /// A pass over some machines, in which all events come from `start` on. Of the earlier ones, it
    /// has those of each machine's `recalls`, and each CPU's last. `None` if a file cannot be searched.
    pub(crate) fn events_from(
        &self,
        start: Ticks,
        recalls: &[Recall<'_>],
        is_wanted: impl Fn(MachineIndex) -> bool,
    ) -> Option<Events<'_>> {
        let machines = self.machines();
        let lanes = super::merge::lanes(machines, |place| is_wanted(place.machine));
        let starts = workers::map(lanes, |(place, extent)| {
            let search = LaneSearch::new(&machines[place.machine], place, extent)?;
            Some((place, recalls[place.machine].start_of(search, place.cpu, start)?))
        });
        Some(Events::starting(machines, starts.into_iter().collect::<Option<_>>()?))
    }
}

impl Recall<'_> {
    fn start_of<'a>(
        &self,
        mut search: LaneSearch<'a>,
        cpu: Cpu,
        start: Ticks,
    ) -> Option<LaneStart<'a>> {
        let mut moments: Vec<_> = self.moments.iter().filter(|moment| moment.0 == cpu).collect();
        moments.sort_unstable();
        let mut pages = BTreeMap::new();
        for &(_, time) in moments {
            let place = search.page_before(search.correction.apply(time).plus(Nanos(1)))?;
            pages.insert(place, search.page(place)?.to_vec());
            if let Some(before) = search.previous_page(place)? {
                pages.insert(before, search.page(before)?.to_vec());
            }
        }
        let first = search.page_before(start)?;
        let first = search.previous_page(first)?.unwrap_or(first);
        let mut lane = search.start_at(first)?;

        let own = self.index.landmarks.partition_point(|event| event.cpu < cpu);
        let mut landmarks =
            self.index.landmarks[own..].iter().take_while(|e| e.cpu == cpu).peekable();
        let (mut builder, mut earlier) =
            (Builder::new(search.layout, search.page_size), Vec::new());
        let recalled = pages.range(..first).map(|(_, page)| (page.as_slice(), true));
        for (page, is_recalled) in recalled.chain([(lane.pages.get(..search.page_size)?, false)]) {
            let begins = Timestamp(search.layout.endian.u64(page, 0)?);
            while let Some(event) = landmarks.next_if(|event| event.time < begins) {
                let Landmark { time, lost, payload, .. } = event;
                builder.fits(payload).then(|| builder.push(&mut earlier, *time, *lost, payload))?;
            }
            builder.flush(&mut earlier);
            if is_recalled {
                let last = SubBuffer::new(search.layout, page).ok()?.flatten().last();
                while landmarks.next_if(|e| last.is_some_and(|(time, _)| e.time <= time)).is_some()
                {
                }
                earlier.extend_from_slice(page);
            }
        }
        lane.pages.splice(0..0, earlier);
        Some(lane)
    }
}

/// One piece, on its way into an index.
#[derive(Default)]
struct Skim<'a> {
    piece: Option<(Cpu, Chunks<'a>, u64)>,
    /// `None` if it is damaged.
    notes: Option<ChunkNotes>,
}

impl Machine {
    /// The buffer that has all its events, if one has.
    pub(crate) fn only_buffer(&self) -> Option<BufferIndex> {
        let mut used =
            BufferIndex::enumerate(self.buffers()).filter(|(_, b)| b.cpus().next().is_some());
        used.next().filter(|_| used.next().is_none()).map(|(index, _)| index)
    }

    /// Makes the index that its file lacks, of the events up to `end` and a few more. That takes a
    /// small part of the time that an analysis would.
    pub(crate) fn skim<'a>(&'a self, end: Ticks) -> Option<Index> {
        let buffer = self.only_buffer()?;
        let stored = &self.buffers()[buffer];
        let scanner = &Scanner::new(&self.head().metadata, stored.page_size)?;
        let mut lanes = Vec::new();
        for (cpu, extent) in stored.cpus() {
            let place = LaneId { machine: MachineIndex(0), buffer, cpu };
            lanes.push((cpu, LaneSearch::new(self, place, extent)?.pieces_until(end)?));
        }
        let mut pieces = lanes.into_iter().flat_map(|(cpu, all)| all.map(move |one| (cpu, one)));
        let index = RefCell::new(IndexBuilder::default());
        let fill = |skim: &mut Skim<'a>| {
            let shortest = index.borrow().shortest_silence().ok_or(())?;
            skim.piece = pieces.next().map(|(cpu, chunks)| (cpu, chunks, shortest));
            Ok(skim.piece.is_some())
        };
        let worker = || {
            let (mut unpacker, mut pages) = (Unpacker::default(), Vec::new());
            move |skim: &mut Skim<'a>| {
                skim.notes = skim.piece.take().and_then(|(cpu, mut chunks, shortest)| {
                    chunks.next(&mut unpacker, &mut pages).ok()?;
                    Some(scanner.scan(cpu, &pages, shortest))
                });
            }
        };
        let drain =
            |skim: &mut Skim<'a>| skim.notes.take().map(|it| index.borrow_mut().add(it)).ok_or(());
        workers::in_order::<Skim<'a>, _, ()>(fill, worker, drain).ok()?;
        index.take().finish()
    }
}
