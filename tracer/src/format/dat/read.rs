//! Reads a file's head, and finds its buffers.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::compress::{Compression, Unpacker};
use super::input::{ByteSource, Error, Input, Problem, limit};
use super::options::{FileOption, id};
use super::sections::section;
use super::{
    FLYRECORD_TAG, Head, LATENCY_TAG, MAGIC, Metadata, OPTIONS_TAG, System, Version, active_clock,
};
use crate::base::clock::Clock;
use crate::base::ids::Cpu;
use crate::format::bytes::Endian;

/// A run of stored bytes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) compressed: bool,
}

/// A buffer as it lies in a file.
#[derive(Clone, Debug)]
pub(crate) struct StoredBuffer {
    /// Empty for the top-level buffer.
    pub(crate) name: String,
    pub(crate) clock: Clock,
    pub(crate) page_size: u32,
    pub(crate) data: StoredData,
}

#[derive(Clone, Debug)]
pub(crate) enum StoredData {
    /// In order of CPU. Version 6 lists CPUs without data too.
    Pages(Vec<(Cpu, Extent)>),
    Latency(Extent),
}

impl StoredBuffer {
    /// The CPUs that have data.
    pub(crate) fn cpus(&self) -> impl Iterator<Item = (Cpu, Extent)> {
        let cpus = match &self.data {
            StoredData::Pages(cpus) => cpus.as_slice(),
            StoredData::Latency(_) => &[],
        };
        cpus.iter().copied().filter(|(_, extent)| extent.size > 0)
    }
}

/// The large blocks of metadata, which are read only when they are needed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Block {
    Kallsyms,
    Btf,
    Modules,
}

/// A list of options as it is stored.
#[derive(Debug, Default)]
pub(crate) struct OptionList {
    /// Where the header of its section is, in version 7.
    pub(crate) section: Option<u64>,
    /// Ids and payloads.
    pub(crate) options: Vec<(u16, Vec<u8>)>,
}

/// What a file holds, and where.
#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub(crate) version: Version,
    /// The version of the compression library.
    pub(crate) library_version: String,
    /// With every [`Block`] left empty.
    pub(crate) head: Head,
    /// The top-level buffer, then the instances.
    pub(crate) buffers: Vec<StoredBuffer>,
    pub(crate) option_lists: Vec<OptionList>,
    /// The text that follows the top-level table of CPUs in version 6.
    pub(crate) clock_after_table: Option<String>,
    /// Faults that left the rest readable.
    pub(crate) damage: Vec<Error>,
    /// Where the first section starts.
    pub(super) header_size: u64,
    /// The metadata sections, by id.
    blocks: BTreeMap<u16, Extent>,
    /// The head's clock, kept so that each buffer need not search all the options for it.
    clock: Option<Clock>,
    /// The position of the last `TraceClock` among the head's options.
    clock_option: Option<usize>,
    option_count: u64,
    option_bytes: u64,
    /// In an agent's stream, how many more bytes may be decompressed, of all sections together.
    allowance: Option<AtomicU64>,
}

impl Contents {
    pub(crate) fn read(source: &dyn ByteSource) -> Result<Self, Error> {
        Self::read_file(source, true)
    }

    /// Reads a file that ends before its buffers.
    pub(super) fn read_head(source: &dyn ByteSource) -> Result<Self, Error> {
        Self::read_file(source, false)
    }

    fn read_file(source: &dyn ByteSource, with_buffers: bool) -> Result<Self, Error> {
        let mut input = Input::new(source, Endian::Little, "the file header");
        let mut contents = Self::header(&mut input)?;
        contents.allowance = (!with_buffers).then(|| limit::STREAM.into());
        match contents.version {
            Version::V6 => contents.version_6(input, with_buffers)?,
            Version::V7(_) => contents.version_7(input, with_buffers)?,
        }
        if with_buffers && !contents.damage.is_empty() {
            contents.salvage(source);
        } else if with_buffers {
            contents.check_end(source);
        }
        contents.buffers.sort_by_key(|buffer| !buffer.name.is_empty());
        if contents.buffers.first().is_none_or(|first| !first.name.is_empty()) {
            let top = contents.buffer(String::new(), StoredData::Pages(Vec::new()));
            contents.buffers.insert(0, top);
        }
        let streams = contents.buffers.iter().flat_map(StoredBuffer::cpus);
        input.within("the number of CPUs with data", streams.count() as u64, limit::STREAMS)?;
        Ok(contents)
    }

    fn header(input: &mut Input<'_>) -> Result<Self, Error> {
        if input.left() < MAGIC.len() as u64 || !input.accept(MAGIC)? {
            return Err(Problem::NotATrace.at(0));
        }
        let number = input.name()?;
        if number != "6" && number != "7" {
            return Err(Problem::Version(number.chars().take(16).collect()).at(MAGIC.len() as u64));
        }
        input.endian = if input.uint(1)? == 0 { Endian::Little } else { Endian::Big };
        let long_size = input.uint(1)? as u8;
        if long_size != 4 && long_size != 8 {
            return Err(Problem::Damaged(format!("a long of {long_size} bytes")).at(input.at - 1));
        }
        let page_size = page_size(input)?;
        let (mut version, mut library_version) = (Version::V6, String::new());
        if number == "7" {
            let (at, name) = (input.at, input.name()?);
            version = Version::V7(
                Compression::from_name(&name).ok_or(Problem::Compression(name).at(at))?,
            );
            library_version = input.name()?;
        }
        let metadata =
            Metadata { endian: input.endian, long_size, page_size, ..Metadata::default() };
        let header_size = input.at + if version == Version::V6 { 0 } else { 8 };
        let head = Head { metadata, ..Head::default() };
        Ok(Self { version, library_version, head, header_size, ..Self::default() })
    }

    /// Stands for a recording in progress. `instances` has names and sub-buffer sizes.
    pub(crate) fn without_data(head: Head, instances: &[(String, u32)]) -> Self {
        let top = (String::new(), head.metadata.page_size);
        let mut contents = Self { clock: head.clock(), head, ..Self::default() };
        for (name, page_size) in std::iter::once(top).chain(instances.iter().cloned()) {
            let buffer = contents.buffer(name, StoredData::Pages(Vec::new()));
            contents.buffers.push(StoredBuffer { page_size, ..buffer });
        }
        contents
    }

    /// A buffer with the file's own clock and sub-buffer size.
    pub(super) fn buffer(&self, name: String, data: StoredData) -> StoredBuffer {
        let clock = self.clock.clone().unwrap_or_default();
        StoredBuffer { name, clock, page_size: self.head.metadata.page_size, data }
    }

    fn version_6(&mut self, mut input: Input<'_>, with_buffers: bool) -> Result<(), Error> {
        for id in id::HEADER_INFO..=id::CMDLINES {
            input.what = block_name(id);
            if id == id::KALLSYMS {
                let (offset, size) = (input.at, input.uint(4)?);
                input.skip(size)?;
                self.blocks.insert(id, Extent { offset, size: size + 4, compressed: false });
            } else {
                read_block(&mut self.head.metadata, id, &mut input)?;
            }
        }
        input.what = "the options";
        self.head.cpus = input.count("the CPU count", limit::CPUS)?;
        let mut instances: Vec<(u64, String, u32)> = Vec::new();
        if input.accept(OPTIONS_TAG)? {
            self.option_lists.push(OptionList::default());
            loop {
                let (at, id) = (input.at, input.u16()?);
                if id == id::DONE {
                    break;
                }
                let bytes = input.sized(4)?;
                let mut payload = Input::new(&bytes, input.endian, "an option");
                match (id, instances.last_mut()) {
                    (id::BUFFER, _) => match payload.u64().and_then(|to| Ok((to, payload.name()?)))
                    {
                        Ok((offset, name)) => instances.push((offset, name, self.head.cpus)),
                        Err(_) => self.damage.push(bad_option(id, at)),
                    },
                    (id::CPUCOUNT, Some(instance)) if bytes.len() == 4 => {
                        instance.2 =
                            payload.count("the CPU count", limit::CPUS).unwrap_or(instance.2);
                    }
                    (id::CPUCOUNT, None) if bytes.len() == 4 => {}
                    _ => self.plain_option(id, &bytes, at),
                }
                self.keep_option(input.to(at, "the options"), id, bytes)?;
                input.within("the number of instances", instances.len() as u64, limit::BUFFERS)?;
            }
        }
        if !with_buffers {
            return Ok(());
        }
        self.buffer_6(input.to(input.at, "the table of CPUs"), String::new(), self.head.cpus)?;
        for (offset, name, cpus) in instances {
            if let Err(error) =
                self.buffer_6(input.to(offset, "an instance's table of CPUs"), name, cpus)
            {
                self.damage.push(error);
            }
        }
        Ok(())
    }

    fn buffer_6(&mut self, mut input: Input<'_>, name: String, cpus: u32) -> Result<(), Error> {
        if input.accept(LATENCY_TAG)? {
            let text = Extent { offset: input.at, size: input.left(), compressed: false };
            self.buffers.push(self.buffer(name, StoredData::Latency(text)));
            return Ok(());
        }
        input.expect(FLYRECORD_TAG)?;
        let listed: usize = self.buffers.iter().map(|buffer| buffer.cpus().count()).sum();
        input.within("the number of CPUs with data", listed as u64, limit::STREAMS)?;
        let mut table = Vec::new();
        for cpu in 0..cpus {
            table.push((
                Cpu(cpu),
                Extent { offset: input.u64()?, size: input.u64()?, compressed: false },
            ));
        }
        table.retain(|(_, extent)| name.is_empty() || extent.size > 0);
        let mut buffer = self.buffer(name, StoredData::Pages(table));
        // The clock follows only where an option announces it, and then overrides that option.
        if let Some(option) = self.clock_option
            && let Ok(length @ ..=limit::NAME) = input.u64()
            && let Ok(text) = String::from_utf8(input.bytes(length).unwrap_or_default())
            && let Some(clock) = active_clock(&text)
        {
            buffer.clock = clock.clone();
            self.clock_after_table.get_or_insert_with(|| text.clone());
            if buffer.name.is_empty() && self.clock.as_ref() != Some(&clock) {
                self.clock = Some(clock);
                self.head.options[option] = FileOption::TraceClock(text);
            }
        }
        self.buffers.push(buffer);
        Ok(())
    }

    fn version_7(&mut self, mut input: Input<'_>, with_buffers: bool) -> Result<(), Error> {
        let mut next = input.u64()?;
        let mut seen = HashSet::new();
        while next != 0 {
            let list = input.to(next, "the options");
            let outcome = match seen.insert(next) {
                true => self.options_7(list),
                false => Err(list.damaged("the options sections form a loop")),
            };
            next = outcome.unwrap_or_else(|error| {
                self.damage.push(error);
                0
            });
        }
        if !self.blocks.contains_key(&id::HEADER_INFO) {
            let missing = input.damaged("no option points to the header descriptions");
            return Err(self.damage.drain(..).next().unwrap_or(missing));
        }
        for id in [id::HEADER_INFO, id::FTRACE_EVENTS, id::EVENT_FORMATS, id::PRINTK, id::CMDLINES]
        {
            let Some(&extent) = self.blocks.get(&id) else { continue };
            let outcome = self.body(input, extent, block_name(id)).and_then(|body| {
                let mut block = Input::new(&body, input.endian, block_name(id));
                let outcome = read_block(&mut self.head.metadata, id, &mut block);
                outcome.map_err(|error| inside(error, extent))
            });
            match outcome {
                Err(error) if id == id::HEADER_INFO => return Err(error),
                Err(error) => self.damage.push(error),
                Ok(()) => {}
            }
        }
        if self.head.cpus == 0 {
            let cpus = self.buffers.iter().flat_map(StoredBuffer::cpus);
            self.head.cpus = cpus.map(|(cpu, _)| cpu.0 + 1).max().unwrap_or(0);
        }
        if !with_buffers {
            self.buffers.clear();
        }
        Ok(())
    }

    /// Reads one options section, and returns the offset of the next.
    fn options_7(&mut self, file: Input<'_>) -> Result<u64, Error> {
        let extent = section(file, id::DONE)?;
        let body = self.body(file, extent, "the options")?;
        let mut list = Input::new(&body, file.endian, "the options");
        self.option_lists.push(OptionList { section: Some(file.at), options: Vec::new() });
        loop {
            let at = if extent.compressed { extent.offset } else { extent.offset + list.at };
            let record = list.u16().and_then(|id| Ok((id, list.sized(4)?)));
            let (id, bytes) = record.map_err(|error| inside(error, extent))?;
            let mut payload = Input::new(&bytes, file.endian, "an option");
            let mut next = None;
            match id {
                id::DONE => next = Some(payload.u64().map_err(|_| bad_option(id, at))?),
                id::CPUCOUNT if bytes.len() == 4 => {
                    match payload.count("the CPU count", limit::CPUS) {
                        Ok(cpus) => self.head.cpus = cpus,
                        Err(error) => self.damage.push(error.problem.at(at)),
                    }
                }
                id::BUFFER | id::BUFFER_TEXT => {
                    file.within(
                        "the number of instances",
                        self.buffers.len() as u64,
                        limit::BUFFERS,
                    )?;
                    if self.buffer_7(file, id, payload).is_err() {
                        self.damage.push(bad_option(id, at));
                    }
                }
                id::HEADER_INFO..=id::CMDLINES | id::BTF | id::MODULES => {
                    let offset = payload.u64().map_err(|_| bad_option(id, at));
                    match offset.and_then(|offset| section(file.to(offset, block_name(id)), id)) {
                        Ok(extent) => drop(self.blocks.insert(id, extent)),
                        // trace-cmd's `convert` keeps these two pointers and drops their sections.
                        Err(_) if id > id::CMDLINES => {}
                        Err(error) => self.damage.push(error),
                    }
                }
                _ => self.plain_option(id, &bytes, at),
            }
            self.keep_option(file.to(at, "the options"), id, bytes)?;
            if let Some(next) = next {
                return Ok(next);
            }
        }
    }

    fn buffer_7(&mut self, file: Input<'_>, id: u16, mut payload: Input<'_>) -> Result<(), Error> {
        let (offset, name, clock) = (payload.u64()?, payload.name()?, payload.name()?.into());
        let body = section(file.to(offset, "a buffer"), id).unwrap_or_else(|error| {
            self.damage.push(error);
            Extent { offset, size: 0, compressed: self.version.compression() != Compression::None }
        });
        let mut buffer = StoredBuffer { clock, ..self.buffer(name, StoredData::Latency(body)) };
        if id == id::BUFFER {
            if buffer.name.is_empty() {
                payload.u32()?;
            } else {
                buffer.page_size = page_size(&mut payload)?;
            }
            let mut table = Vec::new();
            for _ in 0..payload.count("the CPU count", limit::CPUS)? {
                let cpu = Cpu(payload.count("a CPU's number", limit::CPUS - 1)?);
                table.push((cpu, Extent { offset: payload.u64()?, size: payload.u64()?, ..body }));
            }
            table.sort_by_key(|(cpu, _)| *cpu);
            let with_data = table.iter().filter(|(_, extent)| extent.size > 0);
            if !with_data.is_sorted_by(|a, b| a.0 < b.0) {
                return Err(payload.damaged("a CPU is listed twice"));
            }
            buffer.data = StoredData::Pages(table);
        }
        self.buffers.retain(|earlier| !(earlier.name.is_empty() && buffer.name.is_empty()));
        self.buffers.push(buffer);
        Ok(())
    }

    fn plain_option(&mut self, id: u16, bytes: &[u8], at: u64) {
        let Some(option) = FileOption::decode(id, bytes, self.head.metadata.endian) else {
            return self.damage.push(bad_option(id, at));
        };
        if let FileOption::TraceClock(text) = &option {
            self.clock_option = Some(self.head.options.len());
            self.clock = active_clock(text).or(self.clock.take());
        }
        self.head.options.push(option);
    }

    fn keep_option(&mut self, at: Input<'_>, id: u16, bytes: Vec<u8>) -> Result<(), Error> {
        self.option_count =
            at.within("the number of options", self.option_count + 1, limit::OPTIONS)?;
        let total = self.option_bytes + bytes.len() as u64;
        self.option_bytes = at.within("the size of the options", total, limit::BLOCK)?;
        if let Some(list) = self.option_lists.last_mut() {
            list.options.push((id, bytes));
        }
        Ok(())
    }

    /// The decompressed body of a section.
    pub(super) fn body(
        &self,
        file: Input<'_>,
        extent: Extent,
        what: &'static str,
    ) -> Result<Vec<u8>, Error> {
        let mut input = file.to(extent.offset, what);
        if !extent.compressed {
            return input.bytes(extent.size);
        }
        let mut body = Vec::new();
        let most = self.allowance.as_ref().map_or(limit::BLOCK, |left| left.load(Relaxed));
        Unpacker::default().unpack(self.version.compression(), &mut input, most, &mut body)?;
        if let Some(left) = &self.allowance {
            left.fetch_sub(body.len() as u64, Relaxed);
        }
        Ok(body)
    }

    /// Reads one of the large blocks. It is empty if the file has none.
    pub(crate) fn block(&self, source: &dyn ByteSource, block: Block) -> Result<Vec<u8>, Error> {
        let id = match block {
            Block::Kallsyms => id::KALLSYMS,
            Block::Btf => id::BTF,
            Block::Modules => id::MODULES,
        };
        let Some(&extent) = self.blocks.get(&id) else { return Ok(Vec::new()) };
        let file = Input::new(source, self.head.metadata.endian, block_name(id));
        let mut body = self.body(file, extent, file.what)?;
        if id == id::KALLSYMS {
            let mut text = Input::new(&body, file.endian, file.what);
            let length = text.uint(4).and_then(|length| text.skip(length).map(|_| length));
            body.truncate(4 + length.map_err(|error| inside(error, extent))? as usize);
            body.drain(..4);
        }
        Ok(body)
    }

    /// The head with its large blocks as they are stored, and unchecked. `None` unless they are
    /// compressed and all there.
    pub(crate) fn packed_head(&self, source: &dyn ByteSource) -> Option<Head> {
        let mut head = self.head.clone();
        for (&id, extent) in &self.blocks {
            let file = Input::new(source, head.metadata.endian, block_name(id));
            (extent.compressed && extent.size <= limit::BLOCK).then_some(())?;
            let packed = file.to(extent.offset, file.what).bytes(extent.size).ok()?;
            head.metadata.packed.insert(id, packed);
        }
        (self.version.compression() != Compression::None).then_some(head)
    }

    /// The head with its large blocks.
    pub(crate) fn whole_head(&self, source: &dyn ByteSource) -> Result<Head, Error> {
        let mut head = self.head.clone();
        head.metadata.kallsyms = self.block(source, Block::Kallsyms)?;
        head.metadata.btf = self.block(source, Block::Btf)?;
        head.metadata.modules = self.block(source, Block::Modules)?;
        Ok(head)
    }
}

fn page_size(input: &mut Input<'_>) -> Result<u32, Error> {
    let start = *input;
    let size = input.count("the sub-buffer size", limit::PAGE)?;
    if size < 32 {
        return Err(start.damaged(format!("a sub-buffer size of {size} bytes")));
    }
    Ok(size)
}

fn bad_option(id: u16, at: u64) -> Error {
    Problem::Damaged(format!("option {id} does not hold what its id calls for")).at(at)
}

/// Restates an error from within a section's body as one about the file.
fn inside(error: Error, section: Extent) -> Error {
    let offset = if section.compressed { section.offset } else { section.offset + error.offset };
    match error.problem {
        Problem::Truncated(what) => {
            Problem::Damaged(format!("a length in {what} is too large")).at(offset)
        }
        problem => problem.at(offset),
    }
}

fn block_name(id: u16) -> &'static str {
    match id {
        id::HEADER_INFO => "the header descriptions",
        id::FTRACE_EVENTS => "the ftrace formats",
        id::EVENT_FORMATS => "the event formats",
        id::KALLSYMS => "the kernel's symbols",
        id::PRINTK => "the printk formats",
        id::CMDLINES => "the task names",
        id::BTF => "the BTF",
        _ => "the module list",
    }
}

/// Reads one of the small blocks of metadata.
fn read_block(metadata: &mut Metadata, id: u16, input: &mut Input<'_>) -> Result<(), Error> {
    let mut total = 0;
    let mut formats = |input: &mut Input<'_>| -> Result<Vec<Vec<u8>>, Error> {
        let count = input.uint(4)?;
        total = input.within("the number of event formats", total + count, limit::FORMATS)?;
        (0..count).map(|_| input.sized(8)).collect()
    };
    match id {
        id::HEADER_INFO => {
            input.expect(b"header_page\0")?;
            metadata.header_page = input.sized(8)?;
            input.expect(b"header_event\0")?;
            metadata.header_event = input.sized(8)?;
        }
        id::FTRACE_EVENTS => metadata.ftrace_formats = formats(input)?,
        id::EVENT_FORMATS => {
            for _ in 0..input.count("the number of event systems", limit::FORMATS)? {
                metadata.systems.push(System { name: input.name()?, formats: formats(input)? });
            }
        }
        id::PRINTK => metadata.printk = input.sized(4)?,
        _ => metadata.cmdlines = input.sized(8)?,
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_gets_the_last_clock_whose_name_is_within_the_limit() {
        let mut contents = Contents::default();
        let mut clock_after = |text: &str| {
            contents.plain_option(id::TRACECLOCK, format!("{text}\0").as_bytes(), 0);
            contents.buffer(String::new(), StoredData::Pages(Vec::new())).clock.to_string()
        };
        assert_eq!(clock_after("none is active"), "local");
        assert_eq!(clock_after("local [mono] boot"), "mono");
        assert_eq!(clock_after(&format!("[{}]", "x".repeat(limit::NAME as usize + 1))), "mono");
        assert_eq!(clock_after("local mono [boot]"), "boot");
    }
}
