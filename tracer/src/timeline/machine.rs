//! One machine's part of a recording: a file, and the tables in it.
//!
//! A modern kernel has thousands of formats and hundreds of thousands of symbols, and a trace uses
//! few of them. Each is parsed when it is first asked for.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::common::CommonFields;
use super::correction::{Adjustments, Correction};
use super::{Error, Events, UnsyncedInstance, names};
use crate::base::clock::Clock;
use crate::base::ids::{BufferIndex, Cpu, MachineIndex, Pid};
use crate::base::time::{Ticks, Timestamp};
use crate::format::dat::{self, Block, ByteSource, Chunks, Contents, Extent, Head, StoredBuffer};
use crate::format::dat::{Buffer, BufferData, ChunksReader, GuestOption, StoredData};
use crate::format::event::{self, Field, Format};
use crate::format::index::Index;
use crate::format::page::Layout;
use crate::format::tables::{self, Symbol, Symbols};

/// Fewer bytes of events are soon read whole, which also finds all their damage.
const SMALL: u64 = 32 << 20;

/// One traced machine: the contents of one file.
pub struct Machine {
    path: PathBuf,
    pub(super) name: String,
    pub(super) guests: Vec<GuestOption>,
    source: Arc<dyn ByteSource>,
    contents: Contents,
    layout: Layout,
    /// By event id.
    formats: Vec<Option<Box<FormatSlot>>>,
    pub(super) common: CommonFields,
    tasks: OnceLock<HashMap<Pid, Vec<u8>>>,
    strings: OnceLock<HashMap<u64, Vec<u8>>>,
    symbols: OnceLock<Symbols>,
    index: OnceLock<Option<Index>>,
    /// The first fault in the blocks that are read only when they are needed.
    block_fault: OnceLock<String>,
    /// The files of its guests that were sought beside it, and are there but cannot be used.
    pub(crate) broken_guests: Vec<Error>,
    pub(crate) adjustments: Adjustments,
    /// The position of this machine among those that were given to [`super::Recording::new`].
    pub(crate) given: usize,
    pub(crate) host: Option<MachineIndex>,
    pub(super) vcpus: Vec<(Cpu, Pid)>,
}

struct FormatSlot {
    /// Positions in the metadata. System 0 is `ftrace`.
    system: usize,
    text: usize,
    parsed: OnceLock<Option<Format>>,
}

impl Machine {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let file = open_seekable(path).map_err(|error| Error::new(path, error))?;
        Self::read(path, Arc::new(file))
    }

    /// The same file once more, unpaired and unadjusted. Its path may be a pipe that is used up.
    pub(crate) fn reread(&self) -> Result<Self, Error> {
        let again = Self::read(&self.path, Arc::clone(&self.source))?;
        Ok(Self { broken_guests: self.broken_guests.clone(), ..again })
    }

    /// Reads a file from anywhere. `path` only names it.
    pub(crate) fn read(path: &Path, source: Arc<dyn ByteSource>) -> Result<Self, Error> {
        let contents = Contents::read(&*source).map_err(|error| Error::new(path, error))?;
        Ok(Self::new(path, source, contents))
    }

    /// A machine whose events will come through [`super::Events::push`]. `instances` has the name
    /// and sub-buffer size of each buffer after the top-level one.
    pub(crate) fn live(name: &str, mut head: Head, instances: &[(String, u32)]) -> Self {
        let symbols = Symbols::parse(std::mem::take(&mut head.metadata.kallsyms));
        let machine =
            Self::new(name.as_ref(), Arc::new(Vec::new()), Contents::without_data(head, instances));
        Self { symbols: symbols.into(), ..machine }
    }

    fn new(path: &Path, source: Arc<dyn ByteSource>, contents: Contents) -> Self {
        let metadata = &contents.head.metadata;
        let mut formats = Vec::new();
        let systems = metadata.systems.iter().map(|system| &system.formats);
        for (system, texts) in std::iter::once(&metadata.ftrace_formats).chain(systems).enumerate()
        {
            for (text, bytes) in texts.iter().enumerate() {
                let Ok((_, id)) = event::name_and_id(bytes) else { continue };
                formats.resize_with(formats.len().max(usize::from(id) + 1), || None);
                formats[usize::from(id)] =
                    Some(Box::new(FormatSlot { system, text, parsed: OnceLock::new() }));
            }
        }
        let mut machine = Self {
            path: path.into(),
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            guests: names::guests((&contents.head, path), |_| None),
            source,
            layout: metadata.layout(),
            contents,
            formats,
            common: CommonFields::default(),
            tasks: OnceLock::new(),
            strings: OnceLock::new(),
            symbols: OnceLock::new(),
            index: OnceLock::new(),
            block_fault: OnceLock::new(),
            broken_guests: Vec::new(),
            adjustments: Adjustments::default(),
            given: 0,
            host: None,
            vcpus: Vec::new(),
        };
        machine.common = CommonFields::new(&machine);
        machine
    }

    /// The file that this was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What a paired guest's host calls it; otherwise the name of the file. Where that would be
    /// another machine's name too, it is the file's path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The guests that a host's file lists, each with a name of its own to show.
    pub(crate) fn guests(&self) -> &[GuestOption] {
        &self.guests
    }

    /// How many CPUs the machine has.
    pub fn cpus(&self) -> u32 {
        self.head().cpus
    }

    /// For a paired guest, the position of its host in [`super::Recording::machines`].
    pub fn host(&self) -> Option<usize> {
        self.host.map(MachineIndex::get)
    }

    /// For a paired guest, each of its CPUs with the host thread that runs it, where that is known.
    pub fn vcpus(&self) -> &[(Cpu, Pid)] {
        &self.vcpus
    }

    /// Whether times are nanoseconds. If not, they are cycles or plain counts.
    pub fn in_nanoseconds(&self) -> bool {
        let head = self.head();
        !self.adjustments.raw
            && (self.adjustments.hertz.is_some()
                || head.tsc2nsec().is_some()
                || head.clock().is_none_or(|clock| clock.is_shown_in_seconds()))
    }

    /// The name that the file has for a task. Pid 0 is `<idle>`.
    pub fn task_name(&self, pid: Pid) -> Option<&[u8]> {
        if pid == Pid(0) { Some(b"<idle>") } else { self.tasks().get(&pid).map(Vec::as_slice) }
    }

    /// The kernel symbol that holds `address`.
    pub fn symbol(&self, address: u64) -> Option<Symbol<'_>> {
        self.symbols()?.find(address)
    }

    /// The name of the kernel function that holds `address`.
    pub(crate) fn function_at(&self, address: u64) -> Option<String> {
        // Where `kptr_restrict` hid the addresses, every symbol is at 0.
        let symbol = self.symbol(address).filter(|symbol| symbol.offset != address)?;
        Some(String::from_utf8_lossy(symbol.name).into_owned())
    }

    /// Puts readings of a host's clock on the time line, as its events are.
    pub(crate) fn time_line(&self) -> impl Fn(Timestamp) -> Ticks + use<> {
        let correction = Correction::new(self.head(), self.adjustments, Cpu(0));
        move |raw| correction.apply(raw)
    }

    /// The same for a guest too, provided that at these `times` no two of its CPUs' clocks are
    /// further apart than `tolerance`, in their own unit.
    pub(crate) fn common_time_line(
        &self,
        times: [Timestamp; 2],
        tolerance: u64,
    ) -> Option<impl Fn(Timestamp) -> Ticks + use<>> {
        let buffer = self.only_buffer().unwrap_or(BufferIndex::TOP);
        let mut all = self.buffers()[buffer].cpus().map(|(cpu, _)| self.correction(buffer, cpu));
        let first = all.next().unwrap_or_default();
        let agrees = |other: &Correction, time: Timestamp| {
            let around = [time.0.saturating_sub(tolerance), time.0.saturating_add(tolerance)];
            let [earliest, latest] = around.map(|raw| first.apply(Timestamp(raw)));
            (earliest..=latest).contains(&other.apply(time))
        };
        let is_common = all.all(|other| times.iter().all(|&time| agrees(&other, time)));
        is_common.then_some(move |raw| first.apply(raw))
    }

    pub(super) fn correction(&self, buffer: BufferIndex, cpu: Cpu) -> Correction {
        match self.is_on_time_line(buffer) {
            true => Correction::new(self.head(), self.adjustments, cpu),
            false => Correction::default(),
        }
    }

    /// Whether it has too few events to be worth seeking in.
    pub(crate) fn is_small(&self) -> bool {
        self.plain_size() < SMALL
    }

    /// About how many bytes its events have, without compression.
    pub(crate) fn plain_size(&self) -> u64 {
        let extents = self.buffers().iter().flat_map(StoredBuffer::cpus);
        let sizes = extents.map(|(_, extent)| self.chunks(extent, 1).plain_size());
        sizes.fold(0, u64::saturating_add)
    }

    /// The one that its file stores.
    pub(crate) fn index(&self) -> Option<&Index> {
        let read = || self.only_buffer().and_then(|_| self.contents.index(&*self.source));
        self.index.get_or_init(read).as_ref()
    }

    /// A pass over its events alone.
    pub(crate) fn events(&self) -> Events<'_> {
        Events::new(std::slice::from_ref(self))
    }

    pub(crate) fn tasks(&self) -> &HashMap<Pid, Vec<u8>> {
        self.tasks.get_or_init(|| tables::task_names(&self.head().metadata.cmdlines))
    }

    /// One of the large blocks. It is empty if it is damaged, which [`Self::damage`] then reports.
    pub(crate) fn block(&self, block: Block) -> Vec<u8> {
        self.contents.block(&*self.source, block).unwrap_or_else(|error| {
            self.block_fault.get_or_init(|| error.to_string());
            Vec::new()
        })
    }

    /// `None` if it has none that can be read. [`Self::damage`] reports those that cannot.
    pub(crate) fn symbols(&self) -> Option<&Symbols> {
        let symbols = self.symbols.get_or_init(|| {
            let symbols = Symbols::parse(self.block(Block::Kallsyms));
            if let Some(line) = symbols.first_bad_line() {
                let fault = format!("the kernel's symbols are damaged from their line {line} on");
                self.block_fault.get_or_init(|| fault);
            }
            symbols
        });
        (!symbols.text().is_empty()).then_some(symbols)
    }

    /// Adds the text of a `/proc/kallsyms` to the file's own symbols.
    pub(crate) fn add_symbols(&mut self, text: &[u8]) {
        let both = [self.symbols().map_or(&[][..], Symbols::text), b"\n", text].concat();
        self.symbols = Symbols::parse(both).into();
    }

    /// Reads the large blocks whether or not they are needed, so that [`Self::damage`] covers all
    /// but the events.
    pub(crate) fn read_blocks(&self) {
        self.symbols();
        self.block(Block::Btf);
        self.block(Block::Modules);
    }

    /// The constant strings that events refer to by address.
    pub(crate) fn strings(&self) -> &HashMap<u64, Vec<u8>> {
        self.strings.get_or_init(|| tables::constant_strings(&self.head().metadata.printk))
    }

    /// The metadata and the options. Symbols, BTF and modules are left out.
    pub(crate) fn head(&self) -> &Head {
        &self.contents.head
    }

    /// The head with all of its blocks, for a file that is to be written.
    pub(crate) fn whole_head(&self) -> Result<Head, Error> {
        let mut head = self.contents.whole_head(&*self.source).map_err(|error| {
            self.block_fault.get_or_init(|| error.to_string());
            self.error(error)
        })?;
        // In version 6, an instance can have more CPUs than the file.
        let cpus = self.buffers().iter().flat_map(StoredBuffer::cpus);
        head.cpus = cpus.map(|(cpu, _)| cpu.0 + 1).fold(head.cpus, u32::max);
        Ok(head)
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.contents
    }

    pub(crate) fn source(&self) -> &dyn ByteSource {
        &*self.source
    }

    /// The top-level buffer, then the instances.
    pub(crate) fn buffers(&self) -> &[StoredBuffer] {
        &self.contents.buffers
    }

    /// The clock that a guest's `TIME_SHIFT` starts from: that of its top-level buffer. A file that
    /// has only instances names it in an option.
    fn synced_clock(&self) -> Clock {
        let top = &self.buffers()[0];
        match self.head().clock() {
            Some(clock) if top.cpus().next().is_none() => clock,
            _ => top.clock.clone(),
        }
    }

    /// Whether a buffer's times can be corrected. Those of a guest's instance cannot if it has
    /// another clock than the one that was synced.
    pub(crate) fn is_on_time_line(&self, buffer: BufferIndex) -> bool {
        buffer == BufferIndex::TOP
            || self.buffers()[buffer].clock.in_kernel() == self.synced_clock().in_kernel()
            || self.head().time_shift().is_none()
    }

    /// The instances that have events, and are not on the time line.
    pub(crate) fn unsynced_instances(&self) -> Vec<UnsyncedInstance> {
        let mut instances = Vec::new();
        for (index, buffer) in BufferIndex::enumerate(self.buffers()) {
            if !self.is_on_time_line(index) && buffer.cpus().next().is_some() {
                let (name, clock) = (buffer.name.clone(), buffer.clock.clone());
                instances.push(UnsyncedInstance { name, clock, synced: self.synced_clock() });
            }
        }
        instances
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    pub(crate) fn chunks(&self, extent: Extent, unit: u32) -> Chunks<'_> {
        Chunks::new(&*self.source, &self.contents, extent, unit)
    }

    /// The buffers as they are stored, for a file that is to be written. All their bytes come
    /// through what `wrap` makes of each reader.
    pub(crate) fn buffers_to_copy<'a, R: io::Read + 'a>(
        &'a self,
        wrap: impl Fn(ChunksReader<'a>) -> R,
    ) -> Vec<Buffer<'a>> {
        let read = |extent, unit| -> Box<dyn io::Read + 'a> {
            Box::new(wrap(ChunksReader::new(self.chunks(extent, unit))))
        };
        let copy = |stored: &StoredBuffer| {
            let pages = stored.cpus().map(|(cpu, extent)| (cpu, read(extent, stored.page_size)));
            let data = match stored.data {
                StoredData::Pages(_) => BufferData::Pages(pages.collect()),
                StoredData::Latency(extent) => BufferData::Latency(read(extent, 1)),
            };
            let (name, clock) = (stored.name.clone(), stored.clock.clone());
            Buffer { name, clock, page_size: stored.page_size, data }
        };
        self.buffers().iter().map(copy).collect()
    }

    #[inline]
    pub(crate) fn format(&self, id: u16) -> Option<&Format> {
        let slot = self.formats.get(usize::from(id))?.as_ref()?;
        let parse = || {
            let (system, text) = self.format_text(slot);
            let parsed = Format::parse(system, text, self.layout.endian, self.layout.long_size);
            parsed.inspect_err(|error| log::debug!("{}: {error}", self.path.display())).ok()
        };
        slot.parsed.get_or_init(parse).as_ref()
    }

    fn format_text(&self, slot: &FormatSlot) -> (&str, &[u8]) {
        let metadata = &self.head().metadata;
        match slot.system.checked_sub(1).map(|system| &metadata.systems[system]) {
            Some(system) => (&system.name, &system.formats[slot.text]),
            None => ("ftrace", &metadata.ftrace_formats[slot.text]),
        }
    }

    /// The system, name and id of every stored format, in order of id. This parses none of them.
    pub(crate) fn event_names(&self) -> impl Iterator<Item = (&str, &str, u16)> {
        self.formats.iter().flatten().filter_map(|slot| {
            let (system, text) = self.format_text(slot);
            event::name_and_id(text).ok().map(|(name, id)| (system, name, id))
        })
    }

    /// Parses every format.
    pub(crate) fn formats(&self) -> impl Iterator<Item = &Format> {
        self.event_names().filter_map(|(_, _, id)| self.format(id))
    }

    /// One of the fields that all events have.
    pub(crate) fn common_field(&self, name: &str) -> Option<&Field> {
        self.formats().find(|format| format.field("common_type").is_some())?.field(name)
    }

    /// Finds a format by name. That it is stored does not mean that the event was recorded.
    pub(crate) fn find_format(&self, system: &str, name: &str) -> Option<&Format> {
        let (_, _, id) = self.event_names().find(|found| (found.0, found.1) == (system, name))?;
        self.format(id)
    }

    /// Names this file in an error about its contents.
    pub(crate) fn error(&self, error: dat::Error) -> Error {
        Error::new(&self.path, error)
    }

    /// The faults that have been found outside the events, and left the rest readable.
    pub(crate) fn damage(&self) -> Result<(), Error> {
        let in_head = self.contents.damage.iter().map(dat::Error::to_string);
        let own = in_head.chain(self.block_fault.get().cloned());
        let own = own.map(|fault| Error::new(&self.path, fault));
        let mut faults = own.chain(self.broken_guests.iter().cloned());
        let Some(first) = faults.next() else { return Ok(()) };
        Err(Error { more: first.more + faults.count(), ..first })
    }
}

/// Opens a file. What comes through a pipe is first copied to a temporary one.
fn open_seekable(path: &Path) -> io::Result<File> {
    let mut file = File::open(path)?;
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        return Err(io::Error::new(
            io::ErrorKind::IsADirectory,
            "this is a directory: name a file in it",
        ));
    }
    if !kind.is_fifo() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file, &mut copy)?;
    Ok(copy)
}
