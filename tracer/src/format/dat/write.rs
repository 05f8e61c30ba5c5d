//! Writes a file in one pass and in flat memory.
//!
//! The table of each buffer's CPUs goes before the data and is filled in afterwards, so whatever
//! is left of a file that was later cut short can still be told apart.

use std::io::{self, Read, Seek, SeekFrom, Write};

use super::compress::Packer;
use super::options::id;
use super::pack::Packing;
use super::{
    FLYRECORD_TAG, Head, LATENCY_TAG, MAGIC, Metadata, OPTIONS_TAG, SECTION_COMPRESSED,
    SECTION_HEADER_SIZE, Version,
};
use crate::base::clock::Clock;
use crate::base::ids::Cpu;
use crate::format::bytes::Endian;
use crate::format::index::{Index, Scanner};

/// A buffer to write.
pub(crate) struct Buffer<'a> {
    /// The instance's name; empty for the top-level buffer.
    pub(crate) name: String,
    /// The clock's name, without brackets.
    pub(crate) clock: Clock,
    pub(crate) page_size: u32,
    pub(crate) data: BufferData<'a>,
}

pub(crate) enum BufferData<'a> {
    /// Each CPU's sub-buffers. A last one that is incomplete is left out.
    Pages(Vec<(Cpu, Box<dyn Read + 'a>)>),
    /// The text of a latency tracer.
    Latency(Box<dyn Read + 'a>),
}

/// Where a buffer was written.
#[derive(Default)]
struct WrittenBuffer {
    offset: u64,
    /// Each CPU with the offset and stored size of its data.
    cpus: Vec<(Cpu, u64, u64)>,
}

/// Writes a whole file at the start of `out`, which needs no buffering. If `buffers` has no
/// top-level one, an empty one is added.
pub(crate) fn write(
    out: &mut (impl Write + Seek),
    head: &Head,
    version: Version,
    buffers: Vec<Buffer<'_>>,
) -> io::Result<()> {
    let mut buffers = prepare(head, version, buffers)?;
    let mut encoder = Encoder::new(head, version)?;
    let start = encoder.metadata()?;
    out.write_all(&start)?;

    let unplaced = |buffer: &Buffer<'_>| match &buffer.data {
        BufferData::Pages(cpus) => {
            WrittenBuffer { offset: 0, cpus: cpus.iter().map(|c| (c.0, 0, 0)).collect() }
        }
        BufferData::Latency(_) => WrittenBuffer::default(),
    };
    let mut places: Vec<WrittenBuffer> = buffers.iter().map(unplaced).collect();
    out.write_all(&encoder.options(&buffers, &places)?)?;
    let used = places.iter().filter(|place| !place.cpus.is_empty()).count();
    let mut index = None;
    for buffer in buffers.iter_mut().zip(&mut places) {
        index = index.or(encoder.buffer(out, buffer, version != Version::V6 && used == 1)?);
    }
    if let Some(index) = index {
        let mut section = Vec::new();
        encoder.section(&mut section, id::INDEX, &index.encode())?;
        out.write_all(&section)?;
    }
    patch(out, start.len() as u64, &encoder.options(&buffers, &places)?)?;
    out.flush()
}

pub(super) fn head_alone(head: &Head, version: Version) -> io::Result<Vec<u8>> {
    let mut encoder = Encoder::new(head, version)?;
    Ok([encoder.metadata()?, encoder.options(&[], &[])?].concat())
}

/// Puts the top-level buffer first, drops CPUs without data, and refuses what cannot be stored.
fn prepare<'a>(
    head: &Head,
    version: Version,
    mut buffers: Vec<Buffer<'a>>,
) -> io::Result<Vec<Buffer<'a>>> {
    let page_size = head.metadata.page_size;
    buffers.sort_by_key(|buffer| !buffer.name.is_empty());
    if buffers.first().is_none_or(|first| !first.name.is_empty()) {
        let clock = head.clock().unwrap_or_default();
        buffers.insert(
            0,
            Buffer { name: String::new(), clock, page_size, data: BufferData::Pages(Vec::new()) },
        );
    }
    let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
    let several = buffers.len() > 1;
    for Buffer { name, page_size: own_size, data, .. } in &mut buffers {
        let BufferData::Pages(cpus) = data else {
            if version == Version::V6 && several {
                return refuse(
                    "version 6 cannot hold latency text beside instances: use version 7".into(),
                );
            }
            continue;
        };
        if *own_size == 0 || (*own_size != page_size && (name.is_empty() || version == Version::V6))
        {
            return refuse(format!(
                "buffer {name:?} has sub-buffers of {own_size} bytes and the file of {page_size}: \
                 only an instance in version 7 can differ"
            ));
        }
        cpus.sort_by_key(|(cpu, _)| *cpu);
        for (cpu, mut data) in std::mem::take(cpus) {
            let mut first = Vec::new();
            if data.by_ref().take((*own_size).into()).read_to_end(&mut first)? < *own_size as usize
            {
                continue;
            }
            if version == Version::V6 && cpu.0 >= head.cpus {
                return refuse(format!("CPU {cpu} has data, but the file has {} CPUs", head.cpus));
            }
            cpus.push((cpu, Box::new(io::Cursor::new(first).chain(data))));
        }
    }
    Ok(buffers)
}

/// Overwrites what is at `offset`, and returns to the position before.
pub(super) fn patch(out: &mut (impl Write + Seek), offset: u64, bytes: &[u8]) -> io::Result<()> {
    let end = out.stream_position()?;
    out.seek(SeekFrom::Start(offset))?;
    out.write_all(bytes)?;
    out.seek(SeekFrom::Start(end)).map(drop)
}

/// The sections that we write, with the descriptions that make up the string table.
const DESCRIPTIONS: [(u16, &str); 13] = [
    (id::HEADER_INFO, "headers"),
    (id::FTRACE_EVENTS, "ftrace events"),
    (id::EVENT_FORMATS, "events format"),
    (id::KALLSYMS, "kallsyms"),
    (id::PRINTK, "printk"),
    (id::CMDLINES, "command lines"),
    (id::MODULES, "modules"),
    (id::BTF, "BTF"),
    (id::DONE, "options"),
    (id::STRINGS, "strings"),
    (id::BUFFER, "buffer flyrecord"),
    (id::BUFFER_TEXT, "buffer latency"),
    (id::INDEX, "tracer index"),
];

struct Encoder<'a> {
    head: &'a Head,
    version: Version,
    endian: Endian,
    packer: Option<Packer>,
    /// The id and offset of each metadata section.
    sections: Vec<(u16, u64)>,
}

impl<'a> Encoder<'a> {
    fn new(head: &'a Head, version: Version) -> io::Result<Self> {
        let packer = Packer::new(version.compression())?;
        Ok(Self { head, version, endian: head.metadata.endian, packer, sections: Vec::new() })
    }

    /// All that comes before the options.
    fn metadata(&mut self) -> io::Result<Vec<u8>> {
        let (metadata, endian) = (&self.head.metadata, self.endian);
        let mut out = MAGIC.to_vec();
        out.extend([
            b'0' + self.version.number(),
            0,
            (endian == Endian::Big).into(),
            metadata.long_size,
        ]);
        endian.put_u32(&mut out, metadata.page_size);
        let Version::V7(compression) = self.version else {
            (id::HEADER_INFO..=id::CMDLINES).for_each(|id| out.extend(block(metadata, id)));
            endian.put_u32(&mut out, self.head.cpus);
            return Ok(out);
        };
        put_name(&mut out, compression.name());
        put_name(&mut out, compression.library_version());
        let pointer = out.len();
        endian.put_u64(&mut out, 0);
        for id in (id::HEADER_INFO..=id::CMDLINES).chain([id::MODULES, id::BTF]) {
            if let Some(packed) = metadata.packed.get(&id) {
                self.sections.push((id, out.len() as u64));
                out.extend(self.section_header(id, true, packed.len() as u64));
                out.extend_from_slice(packed);
                continue;
            }
            let body = block(metadata, id);
            if id <= id::CMDLINES || (self.packer.is_some() && !body.is_empty()) {
                self.sections.push((id, out.len() as u64));
                self.section(&mut out, id, &body)?;
            }
        }
        let mut options = Vec::new();
        endian.put_u64(&mut options, out.len() as u64);
        out[pointer..pointer + 8].copy_from_slice(&options);
        Ok(out)
    }

    fn section_header(&self, id: u16, compressed: bool, size: u64) -> Vec<u8> {
        let before = DESCRIPTIONS.iter().take_while(|(known, _)| *known != id);
        let mut out = Vec::new();
        self.endian.put_u16(&mut out, id);
        self.endian.put_u16(&mut out, if compressed { SECTION_COMPRESSED } else { 0 });
        self.endian.put_u32(&mut out, before.map(|(_, text)| text.len() as u32 + 1).sum());
        self.endian.put_u64(&mut out, size);
        out
    }

    fn section(&mut self, out: &mut Vec<u8>, id: u16, body: &[u8]) -> io::Result<()> {
        let mut packed = Vec::new();
        // trace-cmd cannot append after a compressed options section.
        if let Some(packer) = self.packer.as_mut().filter(|_| id != id::DONE) {
            packer.pack(self.endian, body, &mut packed)?;
        }
        let stored = if packed.is_empty() { body } else { &packed };
        out.extend(self.section_header(id, !packed.is_empty(), stored.len() as u64));
        out.extend_from_slice(stored);
        Ok(())
    }

    /// All between the metadata and the buffers. Its length does not depend on the offsets.
    fn options(&mut self, buffers: &[Buffer<'_>], places: &[WrittenBuffer]) -> io::Result<Vec<u8>> {
        let endian = self.endian;
        let number = |value: u64, size: usize| {
            let mut bytes = Vec::new();
            endian.put_uint(&mut bytes, value, size);
            bytes
        };
        let mut options: Vec<_> =
            self.head.options.iter().map(|option| option.encode(endian)).collect();
        options.retain(|(id, _)| !id::is_structural(*id));
        if self.version != Version::V6 {
            options.extend(self.sections.iter().map(|&(id, offset)| (id, number(offset, 8))));
            options.push((id::CPUCOUNT, number(self.head.cpus.into(), 4)));
        }
        for (buffer, place) in buffers.iter().zip(places) {
            if self.version != Version::V6 || !buffer.name.is_empty() {
                options.push(self.buffer_option(buffer, place));
            }
        }
        if self.version != Version::V6 {
            options.push((id::DONE, number(0, 8)));
        }
        let mut list = Vec::new();
        for (id, payload) in options {
            endian.put_u16(&mut list, id);
            put_sized(&mut list, endian, 4, &payload);
        }
        if self.version == Version::V6 {
            return Ok([OPTIONS_TAG, &list, &[0, 0]].concat());
        }
        let (mut out, mut strings) = (Vec::new(), Vec::new());
        DESCRIPTIONS.iter().for_each(|(_, text)| put_name(&mut strings, text));
        self.section(&mut out, id::DONE, &list)?;
        self.section(&mut out, id::STRINGS, &strings)?;
        Ok(out)
    }

    fn buffer_option(&self, buffer: &Buffer<'_>, place: &WrittenBuffer) -> (u16, Vec<u8>) {
        let (endian, mut out) = (self.endian, Vec::new());
        endian.put_u64(&mut out, place.offset);
        put_name(&mut out, &buffer.name);
        if self.version == Version::V6 {
            return (id::BUFFER, out);
        }
        put_name(&mut out, buffer.clock.name());
        if let BufferData::Latency(_) = buffer.data {
            return (id::BUFFER_TEXT, out);
        }
        endian.put_u32(&mut out, buffer.page_size);
        endian.put_u32(&mut out, place.cpus.len() as u32);
        for &(cpu, offset, size) in &place.cpus {
            endian.put_u32(&mut out, cpu.0);
            endian.put_u64(&mut out, offset);
            endian.put_u64(&mut out, size);
        }
        (id::BUFFER, out)
    }

    /// What a buffer starts with, given the `size` of all of it.
    fn buffer_header(&self, buffer: &Buffer<'_>, place: &WrittenBuffer, size: u64) -> Vec<u8> {
        let latency = matches!(buffer.data, BufferData::Latency(_));
        if self.version != Version::V6 {
            let id = if latency { id::BUFFER_TEXT } else { id::BUFFER };
            return self.section_header(
                id,
                self.packer.is_some(),
                size.saturating_sub(SECTION_HEADER_SIZE),
            );
        }
        if latency {
            return LATENCY_TAG.to_vec();
        }
        let mut out = FLYRECORD_TAG.to_vec();
        let mut written = place.cpus.iter().peekable();
        for cpu in 0..self.head.cpus {
            let entry = written.next_if(|entry| entry.0 == Cpu(cpu));
            self.endian.put_u64(&mut out, entry.map_or(place.offset, |entry| entry.1));
            self.endian.put_u64(&mut out, entry.map_or(0, |entry| entry.2));
        }
        // This overrides the option, and `tsc2nsec` is no clock of the kernel's.
        let own =
            self.head.clock().filter(|_| buffer.name.is_empty()).unwrap_or(buffer.clock.clone());
        put_sized(&mut out, self.endian, 8, format!("[{own}]").as_bytes());
        out
    }

    /// Returns the buffer's index, if that is wanted and it has one.
    fn buffer(
        &self,
        out: &mut (impl Write + Seek),
        (buffer, place): (&mut Buffer<'_>, &mut WrittenBuffer),
        wants_index: bool,
    ) -> io::Result<Option<Index>> {
        place.offset = out.stream_position()?;
        out.write_all(&self.buffer_header(buffer, place, 0))?;
        let (endian, compression) = (self.endian, self.version.compression());
        let index = match &mut buffer.data {
            BufferData::Latency(text) => {
                let packing = Packing { endian, compression, unit: 1, scanner: None };
                packing.write(out, &mut [(Cpu(0), text)])?.1
            }
            BufferData::Pages(cpus) => {
                let scanner = || Scanner::new(&self.head.metadata, buffer.page_size);
                let (unit, scanner) =
                    (buffer.page_size as usize, wants_index.then(scanner).flatten());
                let packing = Packing { endian, compression, unit, scanner: scanner.as_ref() };
                let mut cpus: Vec<_> =
                    cpus.iter_mut().map(|(cpu, data)| (*cpu, data as &mut dyn Read)).collect();
                let (extents, index) = packing.write(out, &mut cpus)?;
                for ((_, offset, size), extent) in place.cpus.iter_mut().zip(extents) {
                    (*offset, *size) = extent;
                }
                index
            }
        };
        let size = out.stream_position()? - place.offset;
        patch(out, place.offset, &self.buffer_header(buffer, place, size))?;
        Ok(index)
    }
}

/// Reads until `buffer` is full or `data` ends.
pub(crate) fn read_fully(data: &mut dyn Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match data.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(length) => filled += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

fn put_name(out: &mut Vec<u8>, name: &str) {
    out.extend_from_slice(name.as_bytes());
    out.push(0);
}

/// Appends a length of `size` bytes, then `bytes`.
fn put_sized(out: &mut Vec<u8>, endian: Endian, size: usize, bytes: &[u8]) {
    endian.put_uint(out, bytes.len() as u64, size);
    out.extend_from_slice(bytes);
}

/// One block of metadata, which is the same in both versions.
fn block(metadata: &Metadata, id: u16) -> Vec<u8> {
    let (endian, mut out) = (metadata.endian, Vec::new());
    let put_formats = |out: &mut Vec<u8>, formats: &[Vec<u8>]| {
        endian.put_u32(out, formats.len() as u32);
        formats.iter().for_each(|text| put_sized(out, endian, 8, text));
    };
    match id {
        id::HEADER_INFO => {
            put_name(&mut out, "header_page");
            put_sized(&mut out, endian, 8, &metadata.header_page);
            put_name(&mut out, "header_event");
            put_sized(&mut out, endian, 8, &metadata.header_event);
        }
        id::FTRACE_EVENTS => put_formats(&mut out, &metadata.ftrace_formats),
        id::EVENT_FORMATS => {
            endian.put_u32(&mut out, metadata.systems.len() as u32);
            for system in &metadata.systems {
                put_name(&mut out, &system.name);
                put_formats(&mut out, &system.formats);
            }
        }
        id::KALLSYMS => put_sized(&mut out, endian, 4, &metadata.kallsyms),
        id::PRINTK => put_sized(&mut out, endian, 4, &metadata.printk),
        id::CMDLINES => put_sized(&mut out, endian, 8, &metadata.cmdlines),
        id::BTF => out.clone_from(&metadata.btf),
        _ => out.clone_from(&metadata.modules),
    }
    out
}
