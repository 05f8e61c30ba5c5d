//! Rewrites a file in another version or compression.

use std::cell::Cell;
use std::io::{self, Read};

use anyhow::{Context, Result};
use log::warn;

use super::{Machine, OnProgress};
use crate::files::Destination;
use crate::format::dat::{self, ChunksReader, Compression, Version};

const SALVAGE: &str = "nothing was converted (`tracer split` copies the events that are whole)";

/// Copies the sub-buffers as they are. A damaged file is refused.
pub(crate) fn convert(
    machine: &Machine,
    version: Version,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<()> {
    machine.damage().context(SALVAGE)?;
    let head = machine.whole_head().context(SALVAGE)?;
    let (sections, _) = machine.contents().sections(machine.source());
    for section in sections.iter().filter(|section| !section.is_known()) {
        warn!("leaving out a section of the unknown kind {}, which cannot be moved", section.id);
    }
    let extras = head.metadata.btf.len() + head.metadata.modules.len();
    if extras > 0 && version.compression() == Compression::None {
        warn!("leaving out the BTF and the module list: trace-cmd reads them only if compressed");
    }

    let (done, total) = (Cell::new(0), machine.source().size());
    let advance = |bytes: u64| progress((done.replace(done.get() + bytes), total));
    let buffers = machine.buffers_to_copy(|chunks| Watched { chunks, advance: &advance });
    output.write(|file| {
        dat::write(file, &head, version, buffers).map_err(|error| match error.downcast() {
            Ok(damage) => anyhow::Error::from(machine.error(damage)).context(SALVAGE),
            Err(other) => other.into(),
        })
    })
}

/// Tells how many stored bytes each read has passed.
struct Watched<'a> {
    chunks: ChunksReader<'a>,
    advance: &'a dyn Fn(u64),
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let before = self.chunks.progress().0;
        let length = self.chunks.read(buffer)?;
        (self.advance)(self.chunks.progress().0 - before);
        Ok(length)
    }
}
