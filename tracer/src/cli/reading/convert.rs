//! `tracer convert`.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use log::warn;

use super::input::{self, DEFAULT_FILE};
use crate::cli::support::messages::Verbosity;
use crate::cli::support::progress::Progress;
use crate::files::{Destination, Format};
use crate::format::dat::{self, ChunksReader, Compression, Version};
use crate::timeline::Machine;

const EXAMPLE: &str = "\
Example:
  tracer convert -i trace.dat -o old.dat --file-version 6";

/// Rewrite a file in another version or compression
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(in crate::cli) struct Args {
    /// The file to read [default: trace.dat]
    #[arg(short, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The file to write
    #[arg(short, value_name = "FILE", required_unless_present = "last_word")]
    output: Option<PathBuf>,
    /// The same as -o
    #[arg(value_name = "OUTPUT", conflicts_with = "output")]
    last_word: Option<PathBuf>,
    /// 6 or 7
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = clap::value_parser!(u8).range(6..=7))]
    file_version: u8,
    /// zstd, zlib, none, or any, which is zstd in version 7
    #[arg(long, value_name = "NAME", default_value = "any")]
    compression: String,
    #[command(flatten)]
    verbosity: Verbosity,
}

impl Args {
    fn version(&self) -> Result<Version> {
        let name = self.compression.trim().to_ascii_lowercase();
        Ok(match (self.file_version, Compression::from_name(&name)) {
            (_, None) if name != "any" => {
                bail!("no compression is called {name}: use zstd, zlib or none")
            }
            (6, None | Some(Compression::None)) => Version::V6,
            (6, Some(_)) => bail!("version 6 has no compression: use --file-version 7 for {name}"),
            (_, compression) => compression.map(Version::V7).unwrap_or_default(),
        })
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    const SALVAGE: &str = "nothing was converted (`tracer split` copies the events that are whole)";
    args.verbosity.apply();
    let version = args.version()?;
    if let (None, Some(word)) = (&args.input, &args.last_word)
        && word.exists()
    {
        let word = word.display();
        bail!("is {word} to be read or replaced? Say `-i {word} -o NEW`, or `-i INPUT -o {word}`");
    }
    let output = args.output.or(args.last_word).unwrap_or_default();
    Format::TraceDat.ensure_fits(&output)?;
    let machine = Machine::open(&args.input.unwrap_or(DEFAULT_FILE.into()))?;
    let output = Destination::new(&output, &input::files_of(std::slice::from_ref(&machine)))?;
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
    let (progress, done) = (Progress::new("converting"), Cell::new(0));
    let total = machine.source().size();
    let advance = |bytes: u64| progress.update((done.replace(done.get() + bytes), total));
    let buffers = machine.buffers_to_copy(|chunks| Watched { chunks, advance: &advance });
    output.write(|file| {
        dat::write(file, &head, version, buffers).map_err(|error| match error.downcast() {
            Ok(damage) => anyhow::Error::from(machine.error(damage)).context(SALVAGE),
            Err(other) => other.into(),
        })
    })?;
    Ok(ExitCode::SUCCESS)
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
