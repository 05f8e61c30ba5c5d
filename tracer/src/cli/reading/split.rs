//! `tracer split`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::input::{self, DEFAULT_FILE};
use crate::base::ids::Cpu;
use crate::base::time::Nanos;
use crate::cli::support::messages::Verbosity;
use crate::cli::support::progress::Progress;
use crate::timeline::{Seconds, Split};

const EXAMPLES: &str = "\
Examples:
  tracer split --guests -o part.dat 5012.0007 5012.25
  tracer split -r -m 100";

/// Copy a stretch of a recording to a new file, or cut it into parts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("length"))]
pub(in crate::cli) struct Args {
    /// The file to read
    #[arg(short, value_name = "FILE", default_value = DEFAULT_FILE)]
    input: PathBuf,
    /// The file to write [default: the input's name, with .1 added]
    #[arg(short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also split the files of the host's guests, at the same times
    #[arg(long)]
    guests: bool,
    /// Stop after this many seconds
    #[arg(short, value_name = "N", group = "length")]
    seconds: Option<NonZeroU64>,
    /// Stop after this many milliseconds
    #[arg(short, value_name = "N", group = "length")]
    millis: Option<NonZeroU64>,
    /// Stop after this many microseconds
    #[arg(short = 'u', value_name = "N", group = "length")]
    micros: Option<NonZeroU64>,
    /// Stop after this many events
    #[arg(short, value_name = "N", group = "length")]
    events: Option<NonZeroU64>,
    /// Repeat to the end, adding .0001 and so on to the name
    #[arg(short, requires = "length")]
    repeat: bool,
    /// Keep only the events of this CPU
    #[arg(short = 'C', value_name = "CPU", conflicts_with = "guests")]
    cpu: Option<u32>,
    /// Keep only the events of this instance, and all those of any guests. It can be repeated
    #[arg(short = 'B', value_name = "NAME")]
    instances: Vec<String>,
    /// Keep only the events of the top-level buffer, and of any -B
    #[arg(long)]
    top: bool,
    /// The first time to keep, in seconds as `tracer report` shows them
    start: Option<Seconds>,
    /// The last
    end: Option<Seconds>,
    #[command(flatten)]
    verbosity: Verbosity,
    #[arg(short, hide = true)]
    pages: Option<String>,
    #[arg(short = 'c', hide = true)]
    per_cpu: bool,
    #[arg(short = 't', hide = true)]
    make_top: bool,
    #[arg(short = 'b', hide = true)]
    rename_top: Option<String>,
}

impl Args {
    /// The length of a part.
    fn duration(&self) -> Option<Nanos> {
        let units = [(self.seconds, 1_000_000_000), (self.millis, 1_000_000), (self.micros, 1000)];
        units.into_iter().find_map(|(count, unit)| Some(Nanos(count?.get().saturating_mul(unit))))
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.verbosity.apply();
    ensure!(args.pages.is_none() && !args.per_cpu, "-p and -c are not supported: use -e or -u");
    ensure!(
        !args.make_top && args.rename_top.is_none(),
        "-t and -b are not supported: buffers keep their names"
    );
    let recording = input::open(std::slice::from_ref(&args.input), args.guests)?;
    let split = Split {
        duration: args.duration(),
        output: args.output,
        start: args.start,
        end: args.end,
        events: args.events,
        repeat: args.repeat,
        cpu: args.cpu.map(Cpu),
        instances: args.instances,
        top: args.top,
    };
    let progress = Progress::new("splitting");
    split.run(&recording, &args.input, &|done| progress.update(done))?;
    Ok(ExitCode::SUCCESS)
}
