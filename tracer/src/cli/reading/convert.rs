//! `tracer convert`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::input::DEFAULT_FILE;
use crate::cli::support::messages::Verbosity;
use crate::cli::support::progress::Progress;
use crate::files::{Destination, FileFormat};
use crate::format::dat::{Compression, Version};
use crate::timeline::{self, Recording};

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
    args.verbosity.apply();
    let version = args.version()?;
    if let (None, Some(word)) = (&args.input, &args.last_word)
        && word.exists()
    {
        let word = word.display();
        bail!("is {word} to be read or replaced? Say `-i {word} -o NEW`, or `-i INPUT -o {word}`");
    }
    let output = args.output.or(args.last_word).unwrap_or_default();
    FileFormat::TraceDat.ensure_fits(&output)?;
    let recording = Recording::open([args.input.unwrap_or(DEFAULT_FILE.into())])?;
    let output = Destination::new(&output, &recording.inputs())?;
    let progress = Progress::new("converting");
    timeline::convert(&recording.machines()[0], version, &output, &|done| progress.update(done))?;
    Ok(ExitCode::SUCCESS)
}
