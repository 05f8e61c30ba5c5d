//! `tracer split`.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};

use super::input::{self, DEFAULT_FILE};
use crate::base::ids::{Cpu, MachineIndex};
use crate::base::time::Ticks;
use crate::cli::support::messages::Verbosity;
use crate::cli::support::progress::Progress;
use crate::files::{Destination, Format, Inputs, directory_of, machine_paths};
use crate::format::dat::{Head, StoredData};
use crate::timeline::{Event, Extract, Machine, Seconds};

const EXAMPLES: &str = "\
Examples:
  tracer split --guests -o part.dat 5012.0007 5012.25
  tracer split -r -m 100";

/// How many events pass between two updates of the progress bar.
const STRIDE: u64 = 1 << 16;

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
    /// The length of a part, in nanoseconds.
    fn duration(&self) -> Option<u64> {
        let units = [(self.seconds, 1_000_000_000), (self.millis, 1_000_000), (self.micros, 1000)];
        units.into_iter().find_map(|(count, unit)| Some(count?.get().saturating_mul(unit)))
    }

    fn keeps(&self, event: &Event<'_>) -> bool {
        let buffer = match event.instance() {
            _ if self.instances.is_empty() && !self.top => true,
            _ if event.machine().host().is_some() => true,
            Some(name) => self.instances.iter().any(|wanted| wanted == name),
            None => self.top,
        };
        buffer && self.cpu.is_none_or(|cpu| event.cpu() == Cpu(cpu))
    }

    fn check(&self, host: &Machine) -> Result<()> {
        let path = host.path().display();
        let names: Vec<_> = host.buffers()[1..].iter().map(|buffer| buffer.name.as_str()).collect();
        if let Some(name) = self.instances.iter().find(|name| !names.contains(&name.as_str())) {
            bail!("{path} has no instance {name}; it has: [{}]", names.join(", "));
        }
        ensure!(
            self.duration().is_none() || host.in_nanoseconds(),
            "the clock of {path} does not count seconds: split it with -e, or by start and end"
        );
        ensure!(
            !host.buffers().iter().any(|buffer| matches!(buffer.data, StoredData::Latency(_))),
            "{path} holds a latency tracer's text, which cannot be split"
        );
        Ok(())
    }

    /// The name of the host's file of a part, counted from 1.
    fn part_path(&self, number: u64) -> PathBuf {
        let path = self.output.as_ref().unwrap_or(&self.input);
        match (self.repeat, &self.output) {
            (true, _) => path.with_added_extension(format!("{number:04}")),
            (false, None) => path.with_added_extension("1"),
            (false, Some(_)) => path.clone(),
        }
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
    let machines = recording.machines();
    args.check(&machines[0])?;
    let range = Seconds::range(args.start, args.end, machines[0].in_nanoseconds());
    let salvage = |machine: &Machine| {
        machine.whole_head().unwrap_or_else(|error| {
            warn!("leaving out the symbols: {error}");
            machine.head().clone()
        })
    };
    let heads: Vec<Head> = machines.iter().map(salvage).collect();
    let first = args.part_path(1);
    args.output.iter().try_for_each(|output| Format::TraceDat.ensure_fits(output))?;
    let inputs = input::files_of(machines);
    let earlier = if args.repeat { earlier_parts(&first, &inputs)? } else { Vec::new() };
    let mut parts = Parts { machines, heads, inputs, earlier };
    parts.destinations(&first)?;
    let spool = tempfile::tempfile_in(directory_of(&first));
    let mut extract =
        Extract::new(spool.with_context(|| format!("cannot write \"{}\"", first.display()))?);

    let (progress, mut events) = (Progress::new("splitting"), recording.events());
    let mut start = args.start.map(|start| start.ticks(machines[0].in_nanoseconds()));
    let (mut number, mut count, mut seen) = (1, 0, 0u64);
    while let Some(event) = events.next_until(Ticks::MAX) {
        if range.contains(&event.time()) && args.keeps(&event) {
            let elapsed = event.time().0.saturating_sub(start.get_or_insert(event.time()).0);
            if args.events.is_some_and(|most| count == most.get())
                || args.duration().is_some_and(|most| elapsed > most)
            {
                if !args.repeat {
                    break;
                }
                if count > 0 {
                    parts.write(&mut extract, &args.part_path(number))?;
                    number += 1;
                }
                (count, start) = (0, Some(event.time()));
            }
            extract
                .add(&event)
                .with_context(|| format!("cannot write beside \"{}\"", first.display()))?;
            count += 1;
        }
        seen += 1;
        if seen.is_multiple_of(STRIDE) {
            progress.update(events.progress());
        }
    }
    if count > 0 {
        parts.write(&mut extract, &args.part_path(number))?;
    }
    events.finish()?;
    ensure!(
        count > 0,
        "nothing was written, since no event is chosen: `tracer report --first-event \
         --last-event` shows the times"
    );
    Ok(ExitCode::SUCCESS)
}

/// Writes the parts' files.
struct Parts<'a> {
    machines: &'a [Machine],
    heads: Vec<Head>,
    inputs: Inputs,
    /// The files of an earlier run, which make way when the first part is whole.
    earlier: Vec<Destination>,
}

impl Parts<'_> {
    fn destinations(&self, host: &Path) -> Result<Vec<Destination>> {
        let paths = machine_paths(host, self.machines[1..].iter().map(Machine::name));
        paths.iter().map(|path| Destination::new(path, &self.inputs)).collect()
    }

    fn write(&mut self, extract: &mut Extract, host: &Path) -> Result<()> {
        let mut drafts = Vec::new();
        for (index, destination) in MachineIndex::enumerate(&self.destinations(host)?) {
            let (machine, head) = (&self.machines[index], &self.heads[index]);
            let (draft, ()) =
                destination.draft(|file| Ok(extract.write(index, machine, head, file)?))?;
            drafts.push(draft);
        }
        if !self.earlier.is_empty() {
            info!("the parts of an earlier run are kept as .old");
            self.earlier.drain(..).try_for_each(|part| part.vacate())?;
        }
        drafts.into_iter().try_for_each(|draft| draft.publish())
    }
}

/// The files that are numbered like the `first` part, and those of their guests.
fn earlier_parts(first: &Path, inputs: &Inputs) -> Result<Vec<Destination>> {
    let mut parts = Vec::new();
    for number in 1u64.. {
        let host = first.with_extension(format!("{number:04}"));
        if host.symlink_metadata().is_err() {
            // After a gap, a longer number is more likely somebody's date.
            if number > 9999 {
                break;
            }
            continue;
        }
        parts.push(Destination::new(&host, inputs)?);
        let Ok(machine) = Machine::open(&host) else { continue };
        let guests = machine.head().guests().map(|guest| guest.name.as_str());
        for path in machine_paths(&host, guests).iter().skip(1).filter(|path| path.exists()) {
            parts.push(Destination::new(path, inputs)?);
        }
    }
    Ok(parts)
}
