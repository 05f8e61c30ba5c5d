//! Checked reads from an untrusted file, and what can be wrong with one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::format::bytes::Endian;
use crate::format::page;

/// The most that a file may claim. `docs/limits.md` lists these.
pub(crate) mod limit {
    /// Bytes in one block of metadata, or in all the options, once decompressed.
    pub(crate) const BLOCK: u64 = 128 << 20;
    /// Bytes in all the metadata that an agent sends, once decompressed.
    pub(crate) const STREAM: u64 = 96 << 20;
    /// Bytes in one chunk of a CPU's data, once decompressed.
    pub(crate) const CHUNK: u64 = 80 << 20;
    /// Bytes in the chunks that a merge holds at once: one for each CPU of each buffer.
    pub(crate) const HELD: u64 = 2 << 30;
    /// Bytes in a sub-buffer: the kernel allows 128 pages, of at most 64 KiB.
    pub(crate) const PAGE: u64 = 8 << 20;
    /// The kernel's own largest `NR_CPUS`.
    pub(crate) const CPUS: u64 = 8192;
    pub(crate) const BUFFERS: u64 = 4096;
    /// CPUs with data, over all buffers.
    pub(crate) const STREAMS: u64 = 1 << 16;
    /// Event formats, and systems of them. An event's id has 16 bits.
    pub(crate) const FORMATS: u64 = 1 << 16;
    pub(crate) const OPTIONS: u64 = 1 << 18;
    /// Bytes in the name of a system, buffer, clock or guest.
    pub(crate) const NAME: u64 = 4096;
}

/// What is wrong with a file, and where.
#[derive(Debug, thiserror::Error)]
#[error("{problem} (at offset {offset})")]
pub(crate) struct Error {
    pub(crate) offset: u64,
    pub(crate) problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("this is not a trace.dat file")]
    NotATrace,
    #[error("the file has version {0:?}, and this tracer reads 6 and 7")]
    Version(String),
    #[error("the file is compressed with {0:?}, and this tracer reads zstd and zlib")]
    Compression(String),
    #[error("the file is truncated: it ends inside {0}")]
    Truncated(&'static str),
    #[error("{what} is {found}, over the limit of {limit}")]
    TooLarge { what: &'static str, found: u64, limit: u64 },
    #[error("the file is damaged: {0}")]
    Damaged(String),
    #[error("the file is damaged: {0}")]
    Page(page::Error),
    #[error("cannot read the file: {0}")]
    Io(io::Error),
}

impl Problem {
    pub(crate) fn at(self, offset: u64) -> Error {
        Error { offset, problem: self }
    }
}

/// The bytes of a file, which any thread can read at any position.
pub(crate) trait ByteSource: Send + Sync {
    fn size(&self) -> u64;
    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl ByteSource for File {
    fn size(&self) -> u64 {
        self.metadata().map_or(0, |metadata| metadata.len())
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

impl ByteSource for &[u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let rest = usize::try_from(offset).ok().and_then(|offset| self.get(offset..));
        io::Read::read_exact(&mut rest.unwrap_or_default(), buffer)
    }
}

impl ByteSource for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.as_slice().read_into(buffer, offset)
    }
}

/// A position in a [`ByteSource`].
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    source: &'a dyn ByteSource,
    pub(super) size: u64,
    pub(super) at: u64,
    pub(super) endian: Endian,
    /// What is being read, for messages.
    pub(super) what: &'static str,
}

impl<'a> Input<'a> {
    pub(super) fn new(source: &'a dyn ByteSource, endian: Endian, what: &'static str) -> Self {
        Self { source, size: source.size(), at: 0, endian, what }
    }

    /// Another position in the same source.
    pub(super) fn to(self, at: u64, what: &'static str) -> Self {
        Self { at, what, ..self }
    }

    pub(super) fn left(&self) -> u64 {
        self.size.saturating_sub(self.at)
    }

    pub(super) fn damaged(&self, how: impl Into<String>) -> Error {
        Problem::Damaged(how.into()).at(self.at)
    }

    pub(super) fn within(&self, what: &'static str, found: u64, limit: u64) -> Result<u64, Error> {
        if found > limit {
            return Err(Problem::TooLarge { what, found, limit }.at(self.at));
        }
        Ok(found)
    }

    /// Passes `length` bytes, and returns where they start.
    pub(super) fn skip(&mut self, length: u64) -> Result<u64, Error> {
        if length > self.left() {
            return Err(Problem::Truncated(self.what).at(self.at.min(self.size)));
        }
        self.at += length;
        Ok(self.at - length)
    }

    /// Replaces the contents of `buffer` with the next `length` bytes.
    pub(super) fn fill(&mut self, buffer: &mut Vec<u8>, length: u64) -> Result<(), Error> {
        self.within("the size of a block", length, limit::BLOCK)?;
        let at = self.skip(length)?;
        buffer.resize(length as usize, 0);
        self.source.read_into(buffer, at).map_err(|error| Problem::Io(error).at(at))
    }

    pub(super) fn bytes(&mut self, length: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.fill(&mut bytes, length)?;
        Ok(bytes)
    }

    /// Reads a number of 1, 2, 4 or 8 bytes.
    pub(super) fn uint(&mut self, size: usize) -> Result<u64, Error> {
        let at = self.skip(size as u64)?;
        let mut raw = [0; 8];
        self.source.read_into(&mut raw[..size], at).map_err(|error| Problem::Io(error).at(at))?;
        Ok(self.endian.uint(&raw, 0, size).unwrap_or(0))
    }

    pub(super) fn u16(&mut self) -> Result<u16, Error> {
        self.uint(2).map(|n| n as u16)
    }

    pub(super) fn u32(&mut self) -> Result<u32, Error> {
        self.uint(4).map(|n| n as u32)
    }

    pub(super) fn u64(&mut self) -> Result<u64, Error> {
        self.uint(8)
    }

    /// Reads a `u32` that counts something.
    pub(super) fn count(&mut self, what: &'static str, limit: u64) -> Result<u32, Error> {
        let start = *self;
        start.within(what, self.uint(4)?, limit).map(|n| n as u32)
    }

    /// Reads a length of `size` bytes, then that many bytes.
    pub(super) fn sized(&mut self, size: usize) -> Result<Vec<u8>, Error> {
        let length = self.uint(size)?;
        self.bytes(length)
    }

    /// Reads a string and its closing NUL.
    pub(super) fn name(&mut self) -> Result<String, Error> {
        let ahead = { *self }.bytes(self.left().min(limit::NAME))?;
        let Some(length) = memchr::memchr(0, &ahead) else {
            self.skip(limit::NAME)?;
            return Err(self.damaged(format!("a name in {} has no end", self.what)));
        };
        self.at += length as u64 + 1;
        Ok(String::from_utf8_lossy(&ahead[..length]).into_owned())
    }

    /// Passes `tag` if it comes next.
    pub(super) fn accept(&mut self, tag: &[u8]) -> Result<bool, Error> {
        let found = { *self }.bytes(tag.len() as u64)? == tag;
        self.at += if found { tag.len() as u64 } else { 0 };
        Ok(found)
    }

    pub(super) fn expect(&mut self, tag: &[u8]) -> Result<(), Error> {
        if self.accept(tag)? {
            return Ok(());
        }
        let tag = String::from_utf8_lossy(tag);
        Err(self.damaged(format!("the tag `{}` is missing", tag.trim_end_matches(['\0', ' ']))))
    }
}
