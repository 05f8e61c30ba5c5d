//! `tracer dump`, in the layout of trace-cmd's.

mod options;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::input::DEFAULT_FILE;
use crate::cli::support::messages::Verbosity;
use crate::cli::support::output::Output;
use crate::format::bytes::{Endian, until_nul};
use crate::format::dat::{Block, Section, StoredData, Version, id};
use crate::timeline::{Machine, Recording};

const EXAMPLE: &str = "\
Example:
  tracer dump --options trace-vm1.dat";

/// Show what a file holds besides its events
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(in crate::cli) struct Args {
    /// The file [default: trace.dat]
    #[arg(conflicts_with = "input")]
    file: Option<PathBuf>,
    /// The same
    #[arg(short, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Read all of the file, and say whether it is valid
    #[arg(short, long)]
    validate: bool,
    #[command(flatten)]
    verbosity: Verbosity,
    #[command(flatten)]
    parts: DumpFlags,
}

#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
#[command(next_help_heading = "What to show")]
struct DumpFlags {
    /// The header's values and the size of each part. This is the default
    #[arg(long)]
    summary: bool,
    /// Everything
    #[arg(long)]
    all: bool,
    /// Every option, decoded
    #[arg(long)]
    options: bool,
    /// Where each CPU's data is
    #[arg(long)]
    flyrecord: bool,
    /// The trace clock
    #[arg(long)]
    clock: bool,
    /// The formats of the events
    #[arg(long)]
    events: bool,
    /// The systems of events
    #[arg(long)]
    systems: bool,
    /// The formats of the tracers' own events
    #[arg(long)]
    ftrace_events: bool,
    /// The names of tasks
    #[arg(long)]
    cmd_lines: bool,
    /// The kernel's symbols
    #[arg(long)]
    kallsyms: bool,
    /// The formats of trace_printk
    #[arg(long)]
    printk: bool,
    /// The layout of a sub-buffer's header
    #[arg(long)]
    head_page: bool,
    /// The layout of an entry's header
    #[arg(long)]
    head_event: bool,
    /// The sections of a version 7 file
    #[arg(long)]
    sections: bool,
    /// Their descriptions
    #[arg(long)]
    strings: bool,
    /// The kernel's modules
    #[arg(long)]
    modules: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.verbosity.apply();
    let path = args.file.or(args.input).unwrap_or(DEFAULT_FILE.into());
    let recording = Recording::open([&path])?;
    let machine = &recording.machines()[0];
    let (sections, walked) = machine.contents().sections(machine.source());
    let (strings, read) = match machine.contents().strings(machine.source(), &sections) {
        Ok(strings) => (strings, Ok(())),
        Err(error) => (Vec::new(), Err(error)),
    };
    let mut parts = args.parts;
    parts.summary |= parts == DumpFlags::default() && !args.validate;
    let mut dump = Dump { machine, parts, sections: &sections, strings, output: Output::new() };
    let dumped = dump.file();
    dump.output.flush()?;
    let fault = dumped.and_then(|()| {
        machine.damage()?;
        Ok(walked.and(read).map_err(|error| machine.error(error))?)
    });
    if !args.validate {
        return fault.map(|()| ExitCode::SUCCESS);
    }
    fault.and_then(|()| read_all(&recording)).context("the file is not valid")?;
    dump.show(true, format!("File {} is a valid trace-cmd file\n", path.display()));
    dump.output.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn read_all(recording: &Recording) -> Result<()> {
    recording.machines()[0].read_blocks();
    let (mut events, mut without_format) = (recording.events(), 0u64);
    while let Some(event) = events.next_event()? {
        without_format += u64::from(event.format().is_none());
    }
    ensure!(without_format == 0, "it has no format for {without_format} of its events");
    Ok(())
}

struct Dump<'a> {
    machine: &'a Machine,
    parts: DumpFlags,
    sections: &'a [Section],
    strings: Vec<u8>,
    output: Output,
}

impl Dump<'_> {
    fn show(&mut self, wanted: bool, text: impl AsRef<[u8]>) {
        if wanted || self.parts.all {
            self.output.put_untrusted(text);
        }
    }

    fn line(&mut self, wanted: bool, text: &[u8]) {
        self.show(wanted, until_nul(text));
        self.show(wanted, "\n");
    }

    fn file(&mut self) -> Result<()> {
        let (contents, summary) = (self.machine.contents(), self.parts.summary);
        let metadata = &contents.head.metadata;
        let order = if metadata.endian == Endian::Big { "1\t[Big" } else { "0\t[Little" };
        let (path, version) = (self.machine.path().display(), contents.version.number());
        let header = format!(
            "\n Tracing meta data in file {path}:\n\t[Initial format]\n\t\t{version}\t[Version]\n\
             \t\t{order} endian]\n\t\t{}\t[Bytes in a long]\n\t\t{}\t[Page size, bytes]\n",
            metadata.long_size, metadata.page_size
        );
        self.show(summary, header);
        let Version::V7(compression) = contents.version else { return self.version_6() };
        self.show(summary, format!("\t\t{}\t[Compression algorithm]\n", compression.name()));
        self.show(summary, format!("\t\t{}\t[Compression version]\n", contents.library_version));
        self.string_table();
        self.section_list();
        let pointed_at = self.options();
        for (id, offset) in pointed_at.into_iter().rev() {
            self.section_header(self.wants(id), offset);
            self.block(id)?;
        }
        let count = format!("\t[{} sections]\n", self.sections.len());
        self.show(summary || self.parts.sections, count);
        Ok(())
    }

    fn version_6(&mut self) -> Result<()> {
        let DumpFlags { summary, flyrecord, clock, .. } = self.parts;
        (id::HEADER_INFO..=id::CMDLINES).try_for_each(|id| self.block(id))?;
        self.show(summary, format!("\t{} [CPUs with tracing data]\n", self.machine.cpus()));
        self.options();
        let top = &self.machine.buffers()[0];
        let StoredData::Pages(cpus) = &top.data else {
            self.show(summary, "\t[Latency tracing data]\n");
            return Ok(());
        };
        self.show(summary || flyrecord, "\t[Flyrecord tracing data]\n");
        for (cpu, extent) in cpus {
            let [offset, size] = [extent.offset, extent.size]
                .map(|n| if n > 0 { n.to_string() } else { String::new() });
            self.show(
                flyrecord,
                format!("\t {offset:>10} {size:>10}\t[offset, size of cpu {cpu}]\n"),
            );
        }
        if let Some(text) = &self.machine.contents().clock_after_table {
            self.show(summary || clock, format!("\t[Tracing clock]\n\t\t{text}\n"));
        }
        Ok(())
    }

    /// Whether the contents of a block of metadata are asked for.
    fn wants(&self, id: u16) -> bool {
        let parts = self.parts;
        match id {
            id::HEADER_INFO => parts.head_page || parts.head_event,
            id::FTRACE_EVENTS => parts.ftrace_events,
            id::EVENT_FORMATS => parts.events || parts.systems,
            id::KALLSYMS => parts.kallsyms,
            id::PRINTK => parts.printk,
            id::CMDLINES => parts.cmd_lines,
            id::MODULES => parts.modules,
            _ => false,
        }
    }

    fn text(&mut self, wanted: bool, title: &str, text: &[u8]) {
        self.show(wanted || self.parts.summary, format!("\t[{title}, {} bytes]\n", text.len()));
        self.line(wanted && !text.is_empty(), text);
    }

    fn block(&mut self, id: u16) -> Result<()> {
        let (machine, parts, wanted) = (self.machine, self.parts, self.wants(id));
        let (metadata, titled) = (&machine.head().metadata, wanted || parts.summary);
        let read = |block| {
            machine.contents().block(machine.source(), block).map_err(|error| machine.error(error))
        };
        match id {
            _ if !titled && !parts.all => {}
            id::HEADER_INFO => {
                self.text(parts.head_page, "Header page", &metadata.header_page);
                self.text(parts.head_event, "Header event", &metadata.header_event);
            }
            id::FTRACE_EVENTS => {
                let formats = &metadata.ftrace_formats;
                self.show(titled, format!("\t[Ftrace format, {} events]\n", formats.len()));
                formats.iter().for_each(|format| self.line(wanted, format));
            }
            id::EVENT_FORMATS => {
                self.show(
                    titled,
                    format!("\t[Events format, {} systems]\n", metadata.systems.len()),
                );
                for system in &metadata.systems {
                    let (name, count) = (&system.name, system.formats.len());
                    self.show(parts.systems, format!("\t\t{name} {count} [system, events]\n"));
                    system.formats.iter().for_each(|format| self.line(parts.events, format));
                }
            }
            id::KALLSYMS => self.text(wanted, "Kallsyms", &read(Block::Kallsyms)?),
            id::PRINTK => self.text(wanted, "Trace printk", &metadata.printk),
            id::CMDLINES => self.text(wanted, "Saved command lines", &metadata.cmdlines),
            id::MODULES => self.text(wanted, "Modules", &read(Block::Modules)?),
            _ => {}
        }
        Ok(())
    }

    fn description(&self, section: &Section) -> String {
        /// No real one is this long, and every section could point at the same.
        const LONGEST: usize = 4096;
        match self.strings.get(section.description as usize..).filter(|rest| !rest.is_empty()) {
            Some(rest) => {
                String::from_utf8_lossy(until_nul(&rest[..rest.len().min(LONGEST)])).into()
            }
            None => "Unknown".into(),
        }
    }

    fn section_header(&mut self, wanted: bool, offset: u64) {
        let Ok(index) = self.sections.binary_search_by_key(&offset, Section::offset) else {
            return;
        };
        let section @ Section { id, flags, body, .. } = &self.sections[index];
        let (name, size) = (self.description(section), body.size);
        let text =
            format!("\t[Section {id} @ {offset}: \"{name}\", flags 0x{flags:X}, {size} bytes]\n");
        self.show(wanted, text);
    }

    fn string_table(&mut self) {
        let (mut text, mut offset) = (b"\t[String @ offset]\n".to_vec(), 0);
        for string in self.strings.split_inclusive(|byte| *byte == 0) {
            text.extend(
                [b"\t\t\"", until_nul(string), format!("\" @ {offset}\n").as_bytes()].concat(),
            );
            offset += string.len();
        }
        self.show(self.parts.strings, text);
    }

    fn section_list(&mut self) {
        for section @ Section { id, flags, body, block, .. } in self.sections {
            let size = match block {
                Some((stored, whole)) => format!("{stored} compressed, {whole} uncompressed"),
                None if body.compressed => format!("{} compressed bytes", body.size),
                None => format!("{} bytes", body.size),
            };
            let (offset, name) = (section.offset(), self.description(section));
            let text = format!(
                "\t[Section {id:2} @ {offset:<16}\t\"{name}\", flags 0x{flags:X}, {size}]\n"
            );
            self.show(self.parts.sections, text);
        }
    }
}
