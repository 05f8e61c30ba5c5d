//! Keeps a recording from filling its disk, which would pause the VMs whose images are there.
//!
//! The files are made while the spool still exists. So each byte is counted twice: when it goes into
//! the spool, and as `owed` to the files, as if it did not compress at all. What remains after that
//! and the free space that must stay is the spare room. A recording stops while there is some left
//! for the events in the rings, and no event is stored beyond it.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;

/// By default a twentieth of the file system stays free, but no more than this.
const MOST_KEPT_FREE: u64 = 2 << 30;
/// The most room that is set aside for emptying the rings.
const MOST_SLACK: u64 = 1 << 30;
/// How soon the writes of other programs are noticed.
const MEASURE_PERIOD: Duration = Duration::from_millis(50);

/// The room on one file system.
pub(super) struct Space {
    anchor: OwnedFd,
    min_free: u64,
    state: Mutex<SpaceState>,
}

struct SpaceState {
    /// As last measured, less what we have written since.
    free: u64,
    measured: Instant,
    /// Bytes that are granted, and may not show in a measurement yet.
    writing: u64,
    /// The most that the files will take.
    owed: u64,
    /// How much of that is for events.
    events: u64,
}

/// The bytes that a user without privileges can still write, and the size of the file system.
fn measure(anchor: impl AsFd) -> (u64, u64) {
    match rustix::fs::fstatvfs(anchor) {
        Ok(found) if found.f_blocks > 0 => (
            found.f_bavail.saturating_mul(found.f_frsize),
            found.f_blocks.saturating_mul(found.f_frsize),
        ),
        // ramfs and some FUSE file systems have no size.
        _ => (u64::MAX, 0),
    }
}

/// What so many bytes of events take in a file at most, with the headers of their chunks.
fn in_file(bytes: u64) -> u64 {
    bytes + bytes / 128
}

impl Space {
    /// `anchor` is any file there.
    pub(super) fn new(anchor: impl AsFd, min_free: Option<u64>) -> io::Result<Self> {
        let (free, size) = measure(&anchor);
        Ok(Self {
            anchor: anchor.as_fd().try_clone_to_owned()?,
            min_free: min_free.unwrap_or(size.div_ceil(20).min(MOST_KEPT_FREE)),
            state: Mutex::new(SpaceState {
                free,
                measured: Instant::now(),
                writing: 0,
                owed: 0,
                events: 0,
            }),
        })
    }

    fn state(&self) -> MutexGuard<'_, SpaceState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ensure_spare(&self, state: &mut SpaceState, bytes: u64) -> io::Result<()> {
        let needed = self.min_free.saturating_add(state.owed).saturating_add(bytes);
        if state.free < needed || state.measured.elapsed() > MEASURE_PERIOD {
            state.free = measure(&self.anchor).0.saturating_sub(state.writing);
            state.measured = Instant::now();
        }
        if state.free >= needed {
            return Ok(());
        }
        let why = format!(
            "the disk is too full: {} is free, {} must stay so, and the recording needs {} more. \
             Choose another place with -o, or give a smaller --min-free",
            HumanBytes(state.free),
            HumanBytes(self.min_free),
            HumanBytes(needed - self.min_free),
        );
        Err(io::Error::new(ErrorKind::StorageFull, why))
    }

    /// Fails if `bytes` of events would not fit, or if it is time to stop.
    pub(super) fn ensure_room(&self, bytes: u64) -> io::Result<()> {
        let mut state = self.state();
        let slack = (state.events / 4).min(MOST_SLACK);
        self.ensure_spare(&mut state, bytes + in_file(bytes) + slack)
    }

    /// Runs `write`, which stores `bytes` of events, if there is room.
    pub(super) fn store_events(
        &self,
        bytes: u64,
        write: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.store(bytes, in_file(bytes), write).inspect(|()| self.state().events += bytes)
    }

    /// These events have left the spool.
    pub(super) fn drop_events(&self, bytes: u64) {
        let mut state = self.state();
        state.owed = state.owed.saturating_sub(in_file(bytes));
        state.events = state.events.saturating_sub(bytes);
    }

    /// Runs `write` if there is room for its `bytes`, and for the `owed` that they add to the files.
    pub(super) fn store<T>(
        &self,
        bytes: u64,
        owed: u64,
        write: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut state = self.state();
        self.ensure_spare(&mut state, bytes + owed)?;
        state.free -= bytes;
        state.writing += bytes;
        state.owed += owed;
        drop(state);
        let outcome = write();
        self.state().writing -= bytes;
        outcome
    }

    /// Adds to what the files will take, whether there is room or not.
    pub(super) fn owe(&self, bytes: u64) {
        self.state().owed += bytes;
    }
}

/// How many bytes a file system lacks for `bytes` more, beside what must stay free.
pub(crate) fn missing_room(
    anchor: impl AsFd,
    bytes: u64,
    min_free: Option<u64>,
) -> io::Result<u64> {
    let space = Space::new(anchor, min_free)?;
    Ok(space.min_free.saturating_add(bytes).saturating_sub(space.state().free))
}

/// A file that is being made of a spool. Its room was set aside, but another program may have
/// taken that, or this may be another disk. It then takes most of what is left, and never all.
pub(in crate::record) struct Bounded<'a> {
    file: &'a mut File,
    space: Space,
}

impl<'a> Bounded<'a> {
    pub(in crate::record) fn new(file: &'a mut File, min_free: Option<u64>) -> io::Result<Self> {
        let mut space = Space::new(&*file, min_free)?;
        let free = space.state().free;
        space.min_free = space.min_free.min(free / 8);
        Ok(Self { file, space })
    }
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The files of other machines are written at the same time.
        self.space.state().free = 0;
        let granted = self.space.store(bytes.len() as u64, 0, || Ok(self.file.write(bytes)));
        granted.map_err(|error| io::Error::new(error.kind(), "the disk is too full"))?
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for Bounded<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
