//! The latest sub-buffers of one machine, in a fixed amount of memory.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::base::ids::Cpu;
use crate::base::slot;
use crate::base::time::{Bracket, Timestamp};
use crate::format::page::{Builder, Layout, Lost, SubBuffer, Walker};

/// A sub-buffer without its unused end. It counts as held for as long as anybody has it.
struct Page {
    bytes: Box<[u8]>,
    /// By the host's clock, it has no later event.
    until: Timestamp,
    /// The time of its first event, if some were lost before that.
    after_loss: Option<Timestamp>,
    held: Arc<AtomicUsize>,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}

#[derive(Default)]
struct CpuHistory {
    pages: VecDeque<Arc<Page>>,
    /// The `until` of the latest page that has been dropped.
    dropped_until: Timestamp,
}

pub(super) struct History {
    layout: Layout,
    page_size: usize,
    cpus: Vec<CpuHistory>,
    /// These two are bytes.
    held: Arc<AtomicUsize>,
    room: usize,
}

impl History {
    pub(super) fn new(layout: Layout, page_size: usize, room: usize) -> Self {
        Self { layout, page_size, cpus: Vec::new(), held: Arc::default(), room }
    }

    /// Adds a sub-buffer, and returns the time of its last event. A guest's comes with the host's
    /// time of its `arrival`. One that ends before `wanted_from` is dropped at once.
    pub(super) fn add(
        &mut self,
        (cpu, page): (Cpu, &[u8]),
        arrival: Option<Timestamp>,
        wanted_from: Timestamp,
    ) -> Option<Timestamp> {
        let (mut walker, lost) = Walker::start(self.layout, page).ok()?;
        let bytes = &page[..walker.used_length().min(page.len())];
        let first = walker.next(page).ok()??.time;
        let last = std::iter::from_fn(|| walker.next(page).ok()?).last().map_or(first, |e| e.time);
        let (own, until) = (slot(&mut self.cpus, cpu.index()), arrival.unwrap_or(last));
        if until < wanted_from {
            own.pages.clear();
            own.dropped_until = until;
        } else {
            self.held.fetch_add(bytes.len(), Ordering::Relaxed);
            let (bytes, held) = (bytes.into(), self.held.clone());
            own.pages.push_back(Arc::new(Page {
                bytes,
                until,
                after_loss: lost.map(|_| first),
                held,
            }));
        }
        Some(last)
    }

    pub(super) fn is_full(&self) -> bool {
        self.held.load(Ordering::Relaxed) >= self.room
    }

    pub(super) fn forget_before(&mut self, time: Timestamp) {
        for own in &mut self.cpus {
            while let Some(page) = own.pages.pop_front_if(|page| page.until < time) {
                own.dropped_until = page.until;
            }
        }
    }

    /// Drops the oldest pages until an eighth of its room is free, but none that end after `time`.
    pub(super) fn make_room(&mut self, time: Timestamp) {
        let pages = self.cpus.iter().flat_map(|own| &own.pages);
        let mut oldest: Vec<_> = pages.map(|page| (page.until, page.bytes.len())).collect();
        oldest.sort_unstable();
        let mut excess = self.held.load(Ordering::Relaxed).saturating_sub(self.room / 8 * 7);
        let is_enough = |(_, bytes): &&(Timestamp, usize)| {
            excess = excess.saturating_sub(*bytes);
            excess == 0
        };
        let last_to_go = oldest.iter().find(is_enough).map(|page| Timestamp(page.0.0 + 1));
        self.forget_before(last_to_go.map_or(time, |last| last.min(time)));
    }

    /// The earliest time from which every CPU has all its events up to `needed`, leaving out the
    /// CPUs that lack some even then. Only for a host.
    pub(super) fn whole_from(&self, needed: Timestamp) -> Timestamp {
        let ends_of_gaps = self.cpus.iter().flat_map(|own| {
            own.pages.iter().filter_map(|page| page.after_loss).chain([own.dropped_until])
        });
        ends_of_gaps
            .filter(|&end| end < needed)
            .max()
            .map_or(Timestamp(0), |end| Timestamp(end.0 + 1))
    }

    /// Each CPU's pages that end after `from`, with their events within `range` alone.
    pub(super) fn excerpt(&self, from: Timestamp, range: Bracket) -> Vec<(Cpu, CpuExcerpt)> {
        let of_cpu = |own: &CpuHistory| CpuExcerpt {
            pages: own.pages.iter().filter(|page| page.until >= from).cloned().collect(),
            layout: self.layout,
            range,
            lost: (own.dropped_until >= from.max(Timestamp(1))).then_some(Lost { count: None }),
            builder: Builder::new(self.layout, self.page_size),
            ready: VecDeque::new(),
        };
        (0..).map(Cpu).zip(self.cpus.iter().map(of_cpu)).collect()
    }
}

/// Reads as whole sub-buffers. Each page is let go as soon as it has been read.
pub(super) struct CpuExcerpt {
    pages: VecDeque<Arc<Page>>,
    layout: Layout,
    range: Bracket,
    /// The mark for the next event.
    lost: Option<Lost>,
    builder: Builder,
    ready: VecDeque<u8>,
}

impl CpuExcerpt {
    /// The pages, with all of their events.
    pub(super) fn pages(&self) -> impl Iterator<Item = &[u8]> {
        self.pages.iter().map(|page| &*page.bytes)
    }
}

impl Read for CpuExcerpt {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut built = Vec::new();
        while self.ready.is_empty() && built.is_empty() {
            let Some(page) = self.pages.pop_front() else {
                self.builder.flush(&mut built);
                break;
            };
            let lost = Walker::start(self.layout, &page.bytes).ok().and_then(|start| start.1);
            self.lost = lost.map(|lost| lost.after(self.lost)).or(self.lost);
            let events = SubBuffer::new(self.layout, &page.bytes).into_iter().flatten();
            for (time, event) in events.map_while(Result::ok) {
                let lost = self.lost.take();
                if (self.range.from..=self.range.to).contains(&time) {
                    self.builder.push(&mut built, time, lost, event);
                }
            }
        }
        self.ready.extend(built);
        self.ready.read(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::bytes::Endian;

    const LAYOUT: Layout = Layout { endian: Endian::Little, long_size: 8, ancient: false };

    fn add(history: &mut History, cpu: u32, times: &[u64], is_after_loss: bool) {
        let (mut builder, mut page) = (Builder::new(LAYOUT, 256), Vec::new());
        let mut lost = is_after_loss.then_some(Lost { count: Some(3) });
        times
            .iter()
            .for_each(|&time| builder.push(&mut page, Timestamp(time), lost.take(), &[0; 20]));
        builder.flush(&mut page);
        history.add((Cpu(cpu), &page), None, Timestamp(0));
    }

    /// Each CPU's times, with `!` for a loss.
    fn cut(history: &History, from: u64, needed: u64, to: u64) -> Vec<String> {
        let from = history.whole_from(Timestamp(needed)).max(Timestamp(from));
        let show = |(_, mut excerpt): (Cpu, CpuExcerpt)| {
            let (mut pages, mut text) = (Vec::new(), String::new());
            excerpt.read_to_end(&mut pages).unwrap();
            for page in pages.chunks(256) {
                text += Walker::start(LAYOUT, page).unwrap().1.map_or("", |_| "!");
                text.extend(
                    SubBuffer::new(LAYOUT, page).unwrap().map(|e| format!("{} ", e.unwrap().0)),
                );
            }
            text.trim().to_owned()
        };
        history.excerpt(from, Bracket { from, to: Timestamp(to) }).into_iter().map(show).collect()
    }

    #[test]
    fn an_excerpt_begins_where_all_cpus_are_whole_unless_that_is_too_late() {
        let mut history = History::new(LAYOUT, 256, 1 << 20);
        add(&mut history, 0, &[10, 30, 50], false);
        add(&mut history, 0, &[70, 90], false);
        add(&mut history, 1, &[40, 60, 80], true);
        assert_eq!(cut(&history, 20, 55, 85), ["50 70", "60 80"]);
        assert_eq!(cut(&history, 20, 35, 85), ["30 50 70", "!40 60 80"]);
        // The same events serve a later excerpt again.
        history.forget_before(Timestamp(60));
        assert_eq!(cut(&history, 0, 75, 99), ["70 90", "60 80"]);
        assert_eq!(cut(&history, 0, 45, 99), ["!70 90", "60 80"]);
    }

    #[test]
    fn room_is_made_from_the_oldest_pages_and_an_excerpt_holds_on_to_its_own() {
        let mut history = History::new(LAYOUT, 256, 4 * 48);
        (1..=4).for_each(|time| add(&mut history, time as u32 % 2, &[time], false));
        assert!(history.is_full());
        history.make_room(Timestamp(1));
        assert!(history.is_full());
        let excerpt = history.excerpt(Timestamp(0), Bracket::at(Timestamp(0)));
        history.make_room(Timestamp(9));
        assert!(history.is_full());
        drop(excerpt);
        assert!(!history.is_full());
        assert_eq!(cut(&history, 0, 9, 9), ["2 4", "3"]);
    }
}
