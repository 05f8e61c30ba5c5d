//! Taking sub-buffers out of one CPU's ring, and that ring's counters.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, splice};
use serde::{Deserialize, Serialize};

use super::{Control, Instance};
use crate::base::ids::Cpu;
use crate::base::time::Timestamp;

/// The most to move at a time. It is the largest pipe that needs no privilege.
const BATCH: usize = 1 << 20;
/// How long a read waits for the kernel to have a page free.
const LONGEST_SHORTAGE: Duration = Duration::from_secs(30);

/// The text of a CPU's `stats` file. Empty for a CPU that was never online.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub(crate) struct Stats(pub(crate) String);

impl Stats {
    fn number(&self, name: &str) -> u64 {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.and_then(|value| value.trim().parse().ok()).unwrap_or(0)
    }

    /// Events that wait to be read.
    pub(crate) fn entries(&self) -> u64 {
        self.number("entries")
    }

    /// Their size. Old kernels count some that have been read too.
    pub(crate) fn bytes(&self) -> u64 {
        self.number("bytes")
    }

    /// Events that were overwritten, or that found no room.
    pub(crate) fn lost(&self) -> u64 {
        let counts = ["overrun", "commit overrun", "dropped events"].map(|name| self.number(name));
        counts.into_iter().fold(0, u64::saturating_add)
    }

    /// All events so far, whatever has become of them.
    pub(crate) fn written(&self) -> u64 {
        self.entries().saturating_add(self.lost()).saturating_add(self.number("read events"))
    }

    /// The counters of a ring that nobody reads, so that all its events are lost.
    pub(crate) fn unread(&self) -> Self {
        Self(format!("dropped events: {}\n", self.entries().saturating_add(self.lost())))
    }
}

impl Instance {
    /// The size of all its rings, in bytes.
    pub(crate) fn capacity(&self) -> u64 {
        let text = self.read(&Control::TOTAL_SIZE_KB).unwrap_or_default();
        text.split_whitespace().next().and_then(|kb| kb.parse::<u64>().ok()).unwrap_or(0) << 10
    }

    pub(crate) fn stats(&self, cpu: Cpu) -> Stats {
        Stats(self.read(&Control::STATS.of_cpu(cpu)).unwrap_or_default())
    }

    /// What its clock says now, to the microsecond.
    pub(crate) fn now(&self) -> Option<Timestamp> {
        let Stats(stats) = self.stats(Cpu(0));
        let now = stats.lines().find_map(|line| line.strip_prefix("now ts:"))?.trim();
        // Clocks that count nanoseconds are shown as seconds with six decimals, others as they are.
        let scale = if now.contains('.') { 1000 } else { 1 };
        now.replace('.', "").parse::<u64>().ok()?.checked_mul(scale).map(Timestamp)
    }

    pub(crate) fn has_events(&self) -> anyhow::Result<bool> {
        Ok(self.cpus()?.into_iter().any(|cpu| self.stats(cpu).entries() > 0))
    }

    /// The CPUs that have never been online, and so have no ring yet.
    pub(crate) fn cpus_without_ring(&self) -> anyhow::Result<Vec<Cpu>> {
        let mut cpus = self.cpus()?;
        cpus.retain(|&cpu| self.raw_pipe(cpu).is_ok_and(|raw| !has_ring(&raw)));
        Ok(cpus)
    }

    pub(crate) fn ring(&self, cpu: Cpu) -> io::Result<Ring> {
        self.ring_from(self.raw_pipe(cpu)?)
    }

    /// That CPU's part of the snapshot.
    pub(crate) fn snapshot_ring(&self, cpu: Cpu) -> io::Result<Ring> {
        self.ring_from(self.open_without_blocking(&Control::RAW_SNAPSHOT.of_cpu(cpu))?)
    }

    fn ring_from(&self, raw: File) -> io::Result<Ring> {
        let (reader, writer) = io::pipe()?;
        let room = fcntl_setpipe_size(&writer, BATCH).or_else(|_| fcntl_getpipe_size(&writer))?;
        let page = vec![0; self.sub_buffer_size()];
        Ok(Ring { raw, reader, writer, room, page })
    }
}

/// The reading end of one CPU's ring. It polls as readable once the ring has filled to
/// `buffer_percent`.
pub(crate) struct Ring {
    raw: File,
    reader: PipeReader,
    writer: PipeWriter,
    room: usize,
    page: Vec<u8>,
}

/// Whole sub-buffers that wait in a pipe. All of them must be taken out.
pub(crate) struct Batch<'a> {
    pub(crate) pipe: &'a PipeReader,
    pub(crate) length: usize,
    /// The pipe was filled, so the ring probably has more.
    pub(crate) more: bool,
}

impl Batch<'_> {
    /// Takes them all out.
    pub(crate) fn copy(&mut self) -> io::Result<Vec<u8>> {
        let mut pages = vec![0; self.length];
        self.pipe.read_exact(&mut pages).map(|()| pages)
    }
}

impl Ring {
    /// The kernel makes a CPU's ring when that CPU first comes online, and then keeps it.
    pub(crate) fn exists(&self) -> bool {
        has_ring(&self.raw)
    }

    /// Takes sub-buffers that the kernel has finished with, without copying them.
    pub(crate) fn take_full(&mut self) -> io::Result<Option<Batch<'_>>> {
        let take = || splice(&self.raw, None, &self.writer, None, self.room, SpliceFlags::NONBLOCK);
        Ok(some(take)?.map(|length| Batch {
            pipe: &self.reader,
            length,
            more: length == self.room,
        }))
    }

    /// Copies the next sub-buffer, however little it holds.
    pub(crate) fn take_one(&mut self) -> io::Result<Option<&[u8]>> {
        let length = some(|| rustix::io::read(&self.raw, &mut self.page[..]))?;
        Ok(length.map(|length| &self.page[..length]))
    }
}

/// Whether less than half of one of this machine's sub-buffers is used.
pub(crate) fn is_sparse(page: &[u8]) -> bool {
    // The length follows the time stamp, and has flags in its upper bits.
    const LENGTH_BITS: usize = (1 << 27) - 1;
    let word = page.get(8..).and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
    usize::from_ne_bytes(word) & LENGTH_BITS < page.len() / 2
}

fn has_ring(raw: &File) -> bool {
    let mut fds = [PollFd::new(raw, PollFlags::IN)];
    let polled = rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())));
    polled.is_err() || !fds[0].revents().contains(PollFlags::ERR)
}

/// The kernel needs a page to put in a sub-buffer's place, and does not try hard to find one. So a
/// host that is short of memory is given time, while the events stay in their ring.
fn some(mut take: impl FnMut() -> Result<usize, Errno>) -> io::Result<Option<usize>> {
    const PAUSE: Duration = Duration::from_millis(10);

    let mut taken = take();
    for _ in 0..LONGEST_SHORTAGE.as_millis() / PAUSE.as_millis() {
        if taken != Err(Errno::NOMEM) {
            break;
        }
        std::thread::sleep(PAUSE);
        taken = take();
    }
    match taken {
        // A CPU has no ring until it first comes online.
        Ok(0) | Err(Errno::AGAIN | Errno::INTR | Errno::NODEV) => Ok(None),
        Ok(length) => Ok(Some(length)),
        Err(errno) => Err(errno.into()),
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.raw.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_without_memory_is_waited_out() {
        let mut outcomes = [Err(Errno::NOMEM), Err(Errno::NOMEM), Ok(4096)].into_iter();
        assert_eq!(some(|| outcomes.next().unwrap()).unwrap(), Some(4096));
        assert!(some(|| Err(Errno::IO)).is_err());
    }
}
