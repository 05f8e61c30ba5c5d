//! A directory that is reached through its descriptor alone.
//!
//! The spool may lie where others can rename things. No file in it is opened through a symlink, and
//! none is written that we did not create.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, Dir, Mode, OFlags};

use super::space::Space;
use crate::capture::{Sink, splice_all};
use crate::kernel::tracefs::Batch;

const SAFELY: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

pub(super) struct Directory(OwnedFd);

impl Directory {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        rustix::fs::mkdir(path, Mode::RWXU)?;
        Self::open(path)
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, SAFELY | OFlags::DIRECTORY, Mode::empty())?))
    }

    pub(super) fn create_file(&self, name: &str) -> io::Result<File> {
        self.remove(name);
        let flags = SAFELY | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        Ok(rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// `None` if there is no such file.
    pub(super) fn open_file(&self, name: &str) -> io::Result<Option<File>> {
        // Opening a FIFO must not wait.
        match rustix::fs::openat(&self.0, name, SAFELY | OFlags::NONBLOCK, Mode::empty()) {
            Ok(file) => Ok(Some(file.into())),
            Err(errno) if errno.kind() == ErrorKind::NotFound => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(super) fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        let length = self.open_file(name)?.map(|mut file| file.read_to_end(&mut bytes));
        Ok(length.transpose()?.map(|_| bytes))
    }

    /// A crash leaves the old content or the new.
    pub(super) fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = format!("new-{name}");
        self.create_file(&draft)?.write_all(bytes)?;
        self.rename(&draft, name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.0, from, &self.0, to)?)
    }

    /// 0 if there is no such file.
    pub(super) fn size(&self, name: &str) -> u64 {
        let found = rustix::fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW);
        found.map_or(0, |found| found.st_size as u64)
    }

    pub(super) fn remove(&self, name: &str) {
        // What stays in the way shows when its name is wanted again.
        let _ = rustix::fs::unlinkat(&self.0, name, AtFlags::empty());
    }

    /// Sorted.
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let entries = Dir::read_from(&self.0)?.flatten();
        let mut names: Vec<_> = entries.map(|e| e.file_name().to_string_lossy().into()).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// The files that a [`AppendFile`] has left, the older first.
    pub(super) fn halves(&self, name: &str) -> io::Result<Vec<File>> {
        Ok([self.open_file(&older(name))?, self.open_file(name)?].into_iter().flatten().collect())
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn older(name: &str) -> String {
    format!("{name}.older")
}

/// A file that is appended to. With a limit, it is two files that take turns.
pub(super) struct AppendFile {
    directory: Arc<Directory>,
    name: String,
    file: File,
    length: usize,
    /// All that it has been given.
    pub(super) received: usize,
    /// The most bytes in each of the two.
    half: Option<usize>,
}

impl AppendFile {
    pub(super) fn new(
        directory: Arc<Directory>,
        name: String,
        half: Option<usize>,
    ) -> io::Result<Self> {
        Ok(Self {
            file: directory.create_file(&name)?,
            directory,
            name,
            length: 0,
            received: 0,
            half,
        })
    }

    /// What both files hold.
    fn held(&self) -> usize {
        self.half.map_or(self.received, |half| self.received.min(half + self.length))
    }
}

impl Sink for AppendFile {
    fn put(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.received += bytes.len();
        let half = self.half.unwrap_or(usize::MAX);
        while !bytes.is_empty() {
            if self.length == half {
                self.directory.rename(&self.name, &older(&self.name))?;
                (self.file, self.length) = (self.directory.create_file(&self.name)?, 0);
            }
            let now;
            (now, bytes) = bytes.split_at(bytes.len().min(half - self.length));
            self.file.write_all(now)?;
            self.length += now.len();
        }
        Ok(())
    }

    fn put_batch(&mut self, batch: &mut Batch<'_>) -> io::Result<()> {
        if self.half.is_some_and(|half| self.length + batch.length > half) {
            return self.put(&batch.copy()?);
        }
        self.length += batch.length;
        self.received += batch.length;
        splice_all(batch, &mut self.file, usize::MAX)
    }
}

/// One CPU's file, which takes events only while there is room for them.
pub(super) struct EventFile {
    pub(super) file: AppendFile,
    pub(super) space: Arc<Space>,
}

impl EventFile {
    fn store(
        &mut self,
        length: usize,
        write: impl FnOnce(&mut AppendFile) -> io::Result<()>,
    ) -> io::Result<()> {
        let before = self.file.held();
        self.space.store_events(length as u64, || write(&mut self.file))?;
        let dropped = before + length - self.file.held();
        if dropped > 0 {
            self.space.drop_events(dropped as u64);
        }
        Ok(())
    }
}

impl Sink for EventFile {
    fn put(&mut self, pages: &[u8]) -> io::Result<()> {
        self.store(pages.len(), |file| file.put(pages))
    }

    fn put_batch(&mut self, batch: &mut Batch<'_>) -> io::Result<()> {
        self.store(batch.length, |file| file.put_batch(batch))
    }
}
