//! The sub-buffers ("pages") of the kernel's ring buffer.
//!
//! ```text
//! u64 base time | long commit | entries ... | long lost count, if flagged | unused
//! ```
//!
//! The commit word holds the length of the entries and the marks for lost events. An entry starts
//! with a `u32` of five bits of type and 27 bits of time since the entry before it.

use std::ops::Range;

use super::bytes::Endian;
use crate::base::time::Timestamp;

const LENGTH_MASK: u64 = (1 << 27) - 1;
const LOST_COUNT_STORED: u64 = 1 << 30;
const LOST: u64 = 1 << 31;

const DELTA_BITS: u32 = 27;
const DELTA_MASK: u32 = (1 << DELTA_BITS) - 1;
/// The bits of a time that an absolute entry has no room for.
const TIME_TOP: u64 = 0x1f << 59;

const LONG_EVENT: u32 = 0;
const LARGEST_SHORT_EVENT: u32 = 28;
const PADDING: u32 = 29;
const TIME_EXTEND: u32 = 30;
const TIME_STAMP: u32 = 31;

/// What is wrong with a sub-buffer.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum Error {
    #[error("a sub-buffer of {0} bytes has no room for its header")]
    NoHeader(usize),
    #[error("a sub-buffer claims {claimed} bytes of events, and has room for {room}")]
    Overfull { claimed: usize, room: usize },
    #[error("the entry at byte {0} of a sub-buffer runs past the end of its events")]
    Entry(usize),
}

/// A mark that the kernel dropped events.
#[derive(Clone, Copy, Debug, Eq, PartialEq, serde::Deserialize, serde::Serialize)]
#[non_exhaustive]
pub struct Lost {
    /// How many, if the kernel had room to say.
    pub count: Option<u64>,
}

impl Lost {
    /// One mark that stands for this one and an `earlier` one.
    pub(crate) fn after(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        Self { count: self.count.zip(earlier.count).map(|(a, b)| a.saturating_add(b)) }
    }
}

/// How one kernel lays out its sub-buffers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Layout {
    pub(crate) endian: Endian,
    /// The size of the kernel's `long`: 4 or 8.
    pub(crate) long_size: usize,
    /// Entries have two bits of type and three of length, as up to Linux 2.6.30.
    pub(crate) ancient: bool,
}

impl Layout {
    /// Reads the kernel's `events/header_page`. `long_size` serves where that says nothing.
    pub(crate) fn new(endian: Endian, header_page: &[u8], long_size: usize) -> Self {
        let text = String::from_utf8_lossy(header_page);
        let commit = text.lines().find(|line| line.contains(" commit;"));
        let size = commit.and_then(|line| line.split_once("size:")?.1.split(';').next());
        let long_size = match size.map(str::trim) {
            Some("4") => 4,
            Some("8") => 8,
            _ => long_size,
        };
        Self { endian, long_size, ancient: header_page.is_empty() }
    }

    /// Where a sub-buffer's entries start.
    pub(crate) fn header_size(self) -> usize {
        8 + self.long_size
    }
}

/// An event's place in its sub-buffer, and its uncorrected time.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct PageEntry {
    pub(crate) time: Timestamp,
    pub(crate) payload: Range<usize>,
}

/// A position in a sub-buffer. It borrows nothing, so it can be kept beside the bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Walker {
    layout: Layout,
    at: usize,
    end: usize,
    time: u64,
}

impl Walker {
    /// A position that has no events after it.
    pub(crate) fn finished(layout: Layout) -> Self {
        Self { layout, at: 0, end: 0, time: 0 }
    }

    /// The position before the first event of `page`, and whether events were lost before it.
    pub(crate) fn start(layout: Layout, page: &[u8]) -> Result<(Self, Option<Lost>), Error> {
        let Layout { endian, long_size, .. } = layout;
        let header = endian.u64(page, 0).zip(endian.uint(page, 8, long_size));
        let (time, commit) = header.ok_or(Error::NoHeader(page.len()))?;
        let at = layout.header_size();
        let (claimed, room) = ((commit & LENGTH_MASK) as usize, page.len() - at);
        if claimed > room {
            return Err(Error::Overfull { claimed, room });
        }
        let end = at + claimed;
        let lost = (commit & LOST != 0).then(|| Lost {
            count: endian.uint(page, end, long_size).filter(|_| commit & LOST_COUNT_STORED != 0),
        });
        Ok((Self { layout, at, end, time }, lost))
    }

    /// The position before the first event of a sub-buffer whose end is missing.
    pub(crate) fn start_of_remains(layout: Layout, page: &[u8]) -> Self {
        let time = layout.endian.u64(page, 0).unwrap_or(0);
        Self { layout, at: layout.header_size(), end: page.len(), time }
    }

    /// How many of its sub-buffer's bytes matter: up to the end of the count of lost events.
    pub(crate) fn used_length(&self) -> usize {
        self.end + self.layout.long_size
    }

    /// Steps to the next event of the same `page`. After an error there are no more.
    // As a call, it passes its result through memory, which costs `report` a tenth of its time.
    #[inline(always)]
    pub(crate) fn next(&mut self, page: &[u8]) -> Result<Option<PageEntry>, Error> {
        while self.at < self.end {
            let at = self.at;
            match self.step(page) {
                Some(payload) if self.at <= self.end => {
                    if let Some(payload) = payload {
                        return Ok(Some(PageEntry { time: Timestamp(self.time), payload }));
                    }
                }
                _ => {
                    self.at = self.end;
                    return Err(Error::Entry(at));
                }
            }
        }
        Ok(None)
    }

    /// Passes one entry, and gives its payload if it is an event. `None` if it is cut short.
    #[inline(always)]
    fn step(&mut self, page: &[u8]) -> Option<Option<Range<usize>>> {
        let (at, endian) = (self.at, self.layout.endian);
        let word = endian.u32(page, at)?;
        let (mut kind, delta) = match endian {
            Endian::Little => (word & 0x1f, word >> 5),
            Endian::Big => (word >> DELTA_BITS, word & DELTA_MASK),
        };
        if self.layout.ancient {
            let (old_kind, length) = match endian {
                Endian::Little => (kind & 3, kind >> 2),
                Endian::Big => (kind >> 3, kind & 7),
            };
            kind = match old_kind {
                1 => TIME_EXTEND,
                3 => length,
                _ => {
                    self.at = self.end;
                    return Some(None);
                }
            };
        }
        let mut delta = u64::from(delta);
        let mut payload = None;
        if (1..=LARGEST_SHORT_EVENT).contains(&kind) {
            self.at = at + 4 + 4 * kind as usize;
            payload = Some(at + 4..self.at);
        } else if kind == PADDING && delta == 0 {
            self.at = self.end;
        } else {
            let extra = endian.u32(page, at + 4)?;
            self.at = at + 8;
            match kind {
                LONG_EVENT => {
                    let length = (extra as usize).checked_sub(4)?.checked_next_multiple_of(4)?;
                    self.at = self.at.checked_add(length)?;
                    payload = Some(at + 8..self.at);
                }
                PADDING => self.at = (at + 4).checked_add(extra as usize)?,
                _ => delta += u64::from(extra) << DELTA_BITS,
            }
            if kind == TIME_STAMP {
                self.time = top_for(delta, self.time);
            }
        }
        self.time = self.time.wrapping_add(delta);
        Some(payload)
    }
}

/// The top bits of the absolute entry `stamp`: those of the time before it, and one more if the
/// rest has wrapped around. A small step back is the clock's own, and no wrap.
fn top_for(stamp: u64, before: u64) -> u64 {
    const PERIOD: u64 = !TIME_TOP + 1;
    let wrapped = (before & !TIME_TOP).saturating_sub(stamp) > PERIOD / 2;
    (before & TIME_TOP).wrapping_add(if wrapped { PERIOD } else { 0 })
}

/// The events of one sub-buffer, each with its uncorrected time and its payload.
pub(crate) struct SubBuffer<'a> {
    bytes: &'a [u8],
    walker: Walker,
}

impl<'a> SubBuffer<'a> {
    pub(crate) fn new(layout: Layout, bytes: &'a [u8]) -> Result<Self, Error> {
        Walker::start(layout, bytes).map(|(walker, _)| Self { bytes, walker })
    }
}

impl<'a> Iterator for SubBuffer<'a> {
    type Item = Result<(Timestamp, &'a [u8]), Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let entry = self.walker.next(self.bytes).transpose()?;
        Some(entry.map(|entry| (entry.time, &self.bytes[entry.payload])))
    }
}

/// Packs events into sub-buffers.
pub(crate) struct Builder {
    layout: Layout,
    page_size: usize,
    /// The sub-buffer being filled.
    entries: Vec<u8>,
    base: u64,
    time: u64,
    lost: Option<Lost>,
    pages: u64,
}

impl Builder {
    pub(crate) fn new(layout: Layout, page_size: usize) -> Self {
        Self { layout, page_size, entries: Vec::new(), base: 0, time: 0, lost: None, pages: 0 }
    }

    /// How many sub-buffers have been begun.
    pub(crate) fn pages(&self) -> u64 {
        self.pages
    }

    /// Whether an entry of this length states it in its first word.
    fn is_short(&self, length: usize) -> bool {
        let largest = if self.layout.ancient { 7 } else { LARGEST_SHORT_EVENT };
        (1..=largest as usize).contains(&(length / 4))
    }

    /// Whether a sub-buffer can hold this payload at all.
    pub(crate) fn fits(&self, data: &[u8]) -> bool {
        self.layout.header_size() + 8 + data.len().next_multiple_of(4) <= self.page_size
    }

    /// Whether this event can join the sub-buffer being filled.
    pub(crate) fn has_room(&self, time: Timestamp, lost: Option<Lost>, data: &[u8]) -> bool {
        let (length, delta) = (data.len().next_multiple_of(4), time.0.wrapping_sub(self.time));
        let extended = delta > u64::from(DELTA_MASK);
        let needed =
            length + if self.is_short(length) { 4 } else { 8 } + if extended { 8 } else { 0 };
        let count_size = self.lost.map_or(0, |_| self.layout.long_size);
        let used = self.layout.header_size() + self.entries.len() + count_size;
        lost.is_none() && delta & TIME_TOP == 0 && used + needed <= self.page_size
    }

    /// Adds an event, and appends to `out` the sub-buffer that this completes, if any. The payload
    /// must fit a sub-buffer.
    pub(crate) fn push(
        &mut self,
        out: &mut Vec<u8>,
        time: Timestamp,
        lost: Option<Lost>,
        data: &[u8],
    ) {
        let length = data.len().next_multiple_of(4);
        let short = self.is_short(length);
        if !self.has_room(time, lost, data) {
            self.flush(out);
        }
        if self.entries.is_empty() {
            (self.base, self.time, self.lost) = (time.0, time.0, lost);
            self.pages += 1;
        }
        let mut delta = time.0.wrapping_sub(self.time);
        self.time = time.0;
        if delta > u64::from(DELTA_MASK) {
            self.put_word(TIME_EXTEND, delta as u32 & DELTA_MASK);
            self.layout.endian.put_u32(&mut self.entries, (delta >> DELTA_BITS) as u32);
            delta = 0;
        }
        self.put_word(if short { length as u32 / 4 } else { LONG_EVENT }, delta as u32);
        if !short {
            self.layout.endian.put_u32(&mut self.entries, length as u32 + 4);
        }
        self.entries.extend_from_slice(data);
        self.entries.resize(self.entries.len() + length - data.len(), 0);
    }

    fn put_word(&mut self, kind: u32, delta: u32) {
        let (old_kind, length) = if kind == TIME_EXTEND { (1, 0) } else { (3, kind) };
        let word = match (self.layout.endian, self.layout.ancient) {
            (Endian::Little, false) => kind | delta << 5,
            (Endian::Little, true) => old_kind | length << 2 | delta << 5,
            (Endian::Big, false) => kind << DELTA_BITS | delta,
            (Endian::Big, true) => (old_kind << 3 | length) << DELTA_BITS | delta,
        };
        self.layout.endian.put_u32(&mut self.entries, word);
    }

    /// Appends the sub-buffer being filled to `out`, unless it is empty.
    pub(crate) fn flush(&mut self, out: &mut Vec<u8>) {
        if self.entries.is_empty() {
            return;
        }
        let Layout { endian, long_size, .. } = self.layout;
        let end = out.len() + self.page_size;
        let room = self.layout.header_size() + self.entries.len() + long_size <= self.page_size;
        let count = self.lost.and_then(|lost| lost.count).filter(|_| room);
        let marks = self.lost.map_or(0, |_| LOST) | count.map_or(0, |_| LOST_COUNT_STORED);
        endian.put_u64(out, self.base);
        endian.put_uint(out, self.entries.len() as u64 | marks, long_size);
        out.append(&mut self.entries);
        endian.put_uint(out, count.unwrap_or(0), long_size);
        out.resize(end, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUT: Layout = Layout { endian: Endian::Little, long_size: 8, ancient: false };

    fn page(base: u64, marks: u64, words: &[u32]) -> Vec<u8> {
        let mut bytes = [base, marks | (4 * words.len() as u64)].map(u64::to_le_bytes).concat();
        bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        bytes.extend(77u64.to_le_bytes());
        bytes
    }

    #[test]
    fn every_kind_of_entry_moves_the_time() {
        let top = 1 << 60;
        let words = [
            &[1 | 5 << 5, 0xaa][..],
            &[TIME_EXTEND | 1 << 5, 2],
            &[PADDING | 1 << 5, 8, 0],
            &[LONG_EVENT | 3 << 5, 9, 0xbb, 0xcc],
            &[TIME_STAMP | 9 << 5, 1],
            &[1, 0xdd],
        ];
        let bytes = page(top + 100, 0, &words.concat());
        let events = SubBuffer::new(LAYOUT, &bytes).unwrap().map(Result::unwrap);
        let seen: Vec<_> = events.map(|(time, data)| (time.0 - top, data[0], data.len())).collect();
        assert_eq!(seen, [(105, 0xaa, 4), (110 + (2 << 27), 0xbb, 8), (9 + (1 << 27), 0xdd, 4)]);
    }

    #[test]
    fn an_absolute_time_carries_into_the_bits_that_it_lacks() {
        let after = |base| {
            let bytes = page(base, 0, &[TIME_STAMP | 9 << 5, 0, 1, 0xaa]);
            SubBuffer::new(LAYOUT, &bytes).unwrap().next().unwrap().unwrap().0
        };
        assert_eq!(after((4 << 59) - 5), Timestamp((4 << 59) + 9));
        assert_eq!(after((1 << 59) - 5), Timestamp((1 << 59) + 9));
        assert_eq!(after((3 << 59) + 20), Timestamp((3 << 59) + 9));
    }

    #[test]
    fn lost_marks_come_with_or_without_a_count() {
        let lost = |marks| Walker::start(LAYOUT, &page(0, marks, &[1, 0])).unwrap().1;
        assert_eq!(lost(0), None);
        assert_eq!(lost(LOST), Some(Lost { count: None }));
        assert_eq!(lost(u64::MAX << 30), Some(Lost { count: Some(77) }));
    }

    #[test]
    fn an_entry_may_not_outrun_the_commit() {
        let bytes = page(0, 0, &[1, 0, 3, 0]);
        assert_eq!(SubBuffer::new(LAYOUT, &bytes).unwrap().last(), Some(Err(Error::Entry(24))));
        assert_eq!(SubBuffer::new(LAYOUT, &bytes).unwrap().flatten().count(), 1);
    }
}
