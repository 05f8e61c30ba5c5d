//! Counts one CPU's events on their way into the file.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::time::Timestamp;
use crate::format::dat::read_fully;
use crate::format::page::{Layout, Walker};

#[derive(Clone, Debug, Default)]
pub(super) struct EventCounts {
    pub(super) events: u64,
    /// By the marks in the sub-buffers. One without a count stands for at least one event.
    pub(super) lost: u64,
    /// The times of the first and the last event.
    pub(super) span: Option<(Timestamp, Timestamp)>,
    /// Older events have made way for these.
    pub(super) has_wrapped: bool,
    /// Sub-buffers that were left out.
    pub(super) malformed: u64,
}

impl EventCounts {
    /// Whether the sub-buffer is fit to keep.
    fn add(&mut self, layout: Layout, page: &[u8]) -> bool {
        let Ok((mut walker, lost)) = Walker::start(layout, page) else {
            self.malformed += 1;
            return false;
        };
        self.has_wrapped |= lost.is_some() && self.events == 0;
        self.lost = self.lost.saturating_add(lost.map_or(0, |lost| lost.count.unwrap_or(1)));
        while let Ok(Some(entry)) = walker.next(page) {
            self.events += 1;
            self.span = Some((self.span.map_or(entry.time, |(first, _)| first), entry.time));
        }
        true
    }
}

/// Gives the whole sub-buffers of some files, and leaves out those that no reader could walk.
pub(super) struct CountingReader<'a> {
    /// The next one last.
    files: Vec<File>,
    layout: Layout,
    page_size: usize,
    counts: &'a mut EventCounts,
    done: &'a AtomicU64,
    /// The rest of a sub-buffer that a read had no room for.
    rest: VecDeque<u8>,
}

impl<'a> CountingReader<'a> {
    pub(super) fn new(
        mut files: Vec<File>,
        layout: Layout,
        page_size: usize,
        counts: &'a mut EventCounts,
        done: &'a AtomicU64,
    ) -> Self {
        counts.has_wrapped = files.len() > 1;
        files.reverse();
        Self { files, layout, page_size, counts, done, rest: VecDeque::new() }
    }

    /// `out` has room for a whole number of sub-buffers.
    fn read_pages(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut kept = 0;
        while let Some(file) = self.files.last_mut().filter(|_| kept == 0) {
            let length = read_fully(file, out)?;
            self.done.fetch_add(length as u64, Ordering::Relaxed);
            if length < out.len() {
                self.files.pop();
            }
            for start in (0..length / self.page_size).map(|page| page * self.page_size) {
                let page = start..start + self.page_size;
                if self.counts.add(self.layout, &out[page.clone()]) {
                    if start > kept {
                        out.copy_within(page, kept);
                    }
                    kept += self.page_size;
                }
            }
        }
        Ok(kept)
    }
}

impl Read for CountingReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            let room = out.len() - out.len() % self.page_size;
            if room > 0 {
                return self.read_pages(&mut out[..room]);
            }
            let mut page = vec![0; self.page_size];
            let length = self.read_pages(&mut page)?;
            self.rest.extend(&page[..length]);
        }
        self.rest.read(out)
    }
}
