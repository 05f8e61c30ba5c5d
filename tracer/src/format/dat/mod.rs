//! trace.dat files, versions 6 and 7.
//!
//! A file is a [`Head`] (the kernel's own descriptions, then options) and any number of buffers:
//! the top-level one and named instances, each with a run of sub-buffers for each CPU. Version 6
//! stores these one after another. Version 7 puts each in a section, which may be compressed and
//! which an option points to. An agent sends its host a file that has no buffers yet.

mod chunks;
mod compress;
mod hook;
mod input;
mod options;
mod pack;
mod pieces;
mod read;
mod salvage;
mod sections;
mod write;

use std::collections::BTreeMap;

pub(crate) use chunks::{Chunks, ChunksReader};
pub(crate) use compress::{Compression, Unpacker, zstd_compressor};
pub(crate) use hook::{EventHook, HookedEvent};
pub(crate) use input::{ByteSource, Error, Problem, limit};
pub(crate) use options::{FileOption, GuestOption, Sample, TimeShift, Tsc2Nsec, id};
pub(crate) use pieces::Pieces;
pub(crate) use read::{Block, Contents, Extent, StoredBuffer, StoredData};
pub(crate) use sections::Section;
pub(crate) use write::{Buffer, BufferData, read_fully, write};

use super::bytes::Endian;
use super::page::Layout;
use super::private::{self, PrivateOption};
use crate::base::clock::Clock;
use crate::base::ids::TraceId;

pub(crate) const MAGIC: &[u8] = b"\x17\x08\x44tracing";
const OPTIONS_TAG: &[u8] = b"options  \0";
const FLYRECORD_TAG: &[u8] = b"flyrecord\0";
const LATENCY_TAG: &[u8] = b"latency  \0";
const SECTION_HEADER_SIZE: u64 = 16;
const SECTION_COMPRESSED: u16 = 1;

/// The file version, with the compression that only version 7 can have.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Version {
    V6,
    V7(Compression),
}

impl Version {
    pub(crate) fn number(self) -> u8 {
        match self {
            Self::V6 => 6,
            Self::V7(_) => 7,
        }
    }

    pub(crate) fn compression(self) -> Compression {
        match self {
            Self::V6 => Compression::None,
            Self::V7(compression) => compression,
        }
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::V7(Compression::Zstd)
    }
}

/// The `format` texts of one directory under `events/`.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct System {
    pub(crate) name: String,
    pub(crate) formats: Vec<Vec<u8>>,
}

/// What a kernel says about itself: copies of its files.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Metadata {
    pub(crate) endian: Endian,
    /// The size of `long` in the recording program. [`Metadata::layout`] has the kernel's.
    pub(crate) long_size: u8,
    /// The size of the top-level buffer's sub-buffers.
    pub(crate) page_size: u32,
    pub(crate) header_page: Vec<u8>,
    pub(crate) header_event: Vec<u8>,
    pub(crate) ftrace_formats: Vec<Vec<u8>>,
    /// Every system but `ftrace`.
    pub(crate) systems: Vec<System>,
    pub(crate) kallsyms: Vec<u8>,
    pub(crate) printk: Vec<u8>,
    pub(crate) cmdlines: Vec<u8>,
    /// `vmlinux` BTF. Only a compressed file holds it: trace-cmd rejects it in any other.
    pub(crate) btf: Vec<u8>,
    /// `/proc/modules`, on the same terms.
    pub(crate) modules: Vec<u8>,
    /// Sections of another file, by id, to be written in place of the blocks above. They must have
    /// the compression of the new file.
    pub(crate) packed: BTreeMap<u16, Vec<u8>>,
}

impl Default for Metadata {
    /// This machine's byte order and `long`, 4 KiB sub-buffers, and no texts.
    fn default() -> Self {
        Self {
            endian: Endian::NATIVE,
            long_size: size_of::<usize>() as u8,
            page_size: 4096,
            header_page: Vec::new(),
            header_event: Vec::new(),
            ftrace_formats: Vec::new(),
            systems: Vec::new(),
            kallsyms: Vec::new(),
            printk: Vec::new(),
            cmdlines: Vec::new(),
            btf: Vec::new(),
            modules: Vec::new(),
            packed: BTreeMap::new(),
        }
    }
}

impl Metadata {
    pub(crate) fn layout(&self) -> Layout {
        Layout::new(self.endian, &self.header_page, self.long_size.into())
    }

    /// Every `format` text, with the name of its system.
    pub(crate) fn formats(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let others = self.systems.iter().map(|system| (system.name.as_str(), &system.formats));
        std::iter::once(("ftrace", &self.ftrace_formats))
            .chain(others)
            .flat_map(|(system, texts)| texts.iter().map(move |text| (system, text.as_slice())))
    }
}

/// All of a file but its events.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct Head {
    pub(crate) metadata: Metadata,
    /// How many CPUs the machine has.
    pub(crate) cpus: u32,
    pub(crate) options: Vec<FileOption>,
}

impl Head {
    /// Encodes an agent's metadata stream, which a trace-cmd host can append to.
    pub(crate) fn encode(&self, version: Version) -> std::io::Result<Vec<u8>> {
        write::head_alone(self, version)
    }

    /// Decodes an agent's metadata stream, within the [`limit`]s.
    pub(crate) fn decode(stream: &[u8]) -> Result<(Self, Version), Error> {
        let mut contents = Contents::read_head(&stream)?;
        match contents.damage.pop() {
            Some(error) => Err(error),
            None => Ok((contents.whole_head(&stream)?, contents.version)),
        }
    }

    pub(crate) fn trace_id(&self) -> Option<TraceId> {
        self.options.iter().rev().find_map(|option| match option {
            FileOption::TraceId(id) => Some(*id),
            _ => None,
        })
    }

    pub(crate) fn time_shift(&self) -> Option<&TimeShift> {
        self.options.iter().rev().find_map(|option| match option {
            FileOption::TimeShift(shift) => Some(shift),
            _ => None,
        })
    }

    pub(crate) fn tsc2nsec(&self) -> Option<Tsc2Nsec> {
        self.options.iter().rev().find_map(|option| match option {
            FileOption::Tsc2Nsec(scale) => Some(*scale),
            _ => None,
        })
    }

    pub(crate) fn guests(&self) -> impl Iterator<Item = &GuestOption> {
        self.options.iter().filter_map(|option| match option {
            FileOption::Guest(guest) => Some(guest),
            _ => None,
        })
    }

    /// The name of the clock that was in use.
    pub(crate) fn clock(&self) -> Option<Clock> {
        self.options.iter().rev().find_map(|option| match option {
            FileOption::TraceClock(text) => active_clock(text),
            _ => None,
        })
    }

    /// Gives a guest a new `shift`, which leads to the raw clock of `host`. From there on, the
    /// times of both must take one way, so it gets the host's further corrections too.
    pub(crate) fn follow(&mut self, host: &Self, shift: TimeShift) {
        let after_shift = |option: &FileOption| {
            matches!(option, FileOption::Tsc2Nsec(_) | FileOption::Date(_) | FileOption::Offset(_))
        };
        let is_of_sync = |option: &FileOption| {
            matches!(
                option,
                FileOption::TimeShift(_) | FileOption::Other { id: private::id::SYNC, .. }
            )
        };
        self.options.retain(|option| !after_shift(option) && !is_of_sync(option));
        self.options.extend(host.options.iter().filter(|option| after_shift(option)).cloned());
        self.options.push(FileOption::TimeShift(shift));
    }

    /// Stores one of our own options.
    pub(crate) fn add_private<T: PrivateOption>(&mut self, value: &T) {
        self.options.push(FileOption::private(value));
    }

    /// Each stored option of this type.
    pub(crate) fn private<T: PrivateOption>(
        &self,
    ) -> impl Iterator<Item = Result<T, private::Error>> {
        self.options.iter().filter_map(|option| match option {
            FileOption::Other { id, bytes } => T::from_payload(*id, bytes),
            _ => None,
        })
    }
}

/// The bracketed name in the text of a `trace_clock` file.
fn active_clock(text: &str) -> Option<Clock> {
    let name = text.split_once('[')?.1.split_once(']')?.0;
    (name.len() as u64 <= limit::NAME).then(|| name.into())
}
