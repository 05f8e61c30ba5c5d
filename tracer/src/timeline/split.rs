//! Copies a stretch of a recording to new files, or cuts it into parts.

use std::io;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use log::{info, warn};

use super::buffers::{BufferChoice, KeptBuffers};
use super::extract::Extract;
use super::stream::LaneId;
use super::{Error, Events, Machine, OnProgress, PROGRESS_STEP, Recording, Seconds};
use crate::base::ids::{Cpu, MachineIndex};
use crate::base::time::{Nanos, Ticks};
use crate::files::{Destination, FileFormat, Inputs, directory_of, machine_paths};
use crate::format::dat::{Head, StoredData};

/// Which events to keep, and where a part ends.
pub(crate) struct Split {
    /// The host's new file. By default it is named after the input.
    pub(crate) output: Option<PathBuf>,
    pub(crate) start: Option<Seconds>,
    pub(crate) end: Option<Seconds>,
    pub(crate) length: Option<PartLength>,
    /// Whether each CPU of each buffer gets that length by itself.
    pub(crate) per_cpu: bool,
    /// Whether to go on after the first part.
    pub(crate) repeat: bool,
    pub(crate) cpu: Option<Cpu>,
    /// The host's buffers to keep. If none is chosen, all are kept.
    pub(crate) buffers: Vec<BufferChoice>,
}

#[derive(Clone, Copy)]
pub(crate) enum PartLength {
    Time(Nanos),
    Events(NonZeroU64),
    /// Sub-buffers of one CPU.
    Pages(NonZeroU64),
}

/// Events that have a length in common.
struct Source<'a> {
    events: Events<'a>,
    /// The time that its next part counts from, if that is not the time of its first event.
    start: Option<Ticks>,
}

impl Split {
    /// `recording` is the file `input`, and any guests of it.
    pub(crate) fn run(
        &self,
        recording: &Recording,
        input: &Path,
        progress: OnProgress<'_>,
    ) -> Result<()> {
        let machines = recording.machines();
        self.check(&machines[0])?;
        let mut kept = vec![KeptBuffers::chosen(&machines[0], &self.buffers)?];
        kept.extend(machines[1..].iter().map(KeptBuffers::all));
        let head_of = |(machine, kept): (&Machine, &KeptBuffers)| {
            // To compress the symbols again would take longer than to copy a stretch.
            let packed = || machine.contents().packed_head(machine.source());
            let packed = (!machine.is_small()).then(packed).flatten();
            let mut head =
                packed.map_or_else(|| machine.whole_head(), Ok).unwrap_or_else(|error| {
                    warn!("leaving out the symbols: {error}");
                    machine.head().clone()
                });
            kept.describe(machine, &mut head);
            head
        };
        let heads: Vec<Head> = machines.iter().zip(&kept).map(head_of).collect();
        let first = self.part_path(input, 1);
        self.output.iter().try_for_each(|output| FileFormat::TraceDat.ensure_fits(output))?;
        let inputs = recording.inputs();
        let earlier = if self.repeat { earlier_parts(&first, &inputs)? } else { Vec::new() };
        let mut parts = PartWriter { machines, heads, kept, inputs, earlier };
        parts.destinations(&first)?;
        let spool = tempfile::tempfile_in(directory_of(&first));
        let mut extract =
            Extract::new(spool.with_context(|| format!("cannot write \"{}\"", first.display()))?);

        let range = Seconds::range(self.start, self.end, machines[0].in_nanoseconds());
        let (mut sources, damage) = self.sources(recording, &parts.kept, &range);
        let mut written = 0;
        loop {
            for index in 0..sources.len() {
                let filling = || format!("cannot write beside \"{}\"", first.display());
                let mut part = Filling { extract: &mut extract, count: 0 };
                while !self.fill(&mut sources[index], &range, &mut part).with_context(filling)? {
                    progress(progress_of(&sources));
                }
            }
            if !extract.is_empty() {
                written += 1;
                parts.write(&mut extract, &self.part_path(input, written))?;
                progress(progress_of(&sources));
            }
            if !self.repeat || sources.iter().all(|source| source.events.peek().is_none()) {
                break;
            }
        }
        damage?;
        sources.iter_mut().try_for_each(|source| source.events.finish())?;
        ensure!(
            written > 0,
            "nothing was written, since no event is chosen: `tracer report --first-event \
         --last-event` shows the times"
        );
        Ok(())
    }

    /// Also returns the damage of lanes that give no source.
    fn sources<'a>(
        &self,
        recording: &'a Recording,
        kept: &[KeptBuffers],
        range: &RangeInclusive<Ticks>,
    ) -> (Vec<Source<'a>>, Result<(), Error>) {
        let machines = recording.machines();
        let is_kept = |place: LaneId| {
            kept[place.machine].contains(place.buffer)
                && self.cpu.is_none_or(|cpu| cpu == place.cpu)
        };
        let start = self.start.map(|start| start.ticks(machines[0].in_nanoseconds()));
        let mut all = Events::within(machines, is_kept, range);
        if !self.per_cpu {
            return (vec![Source { events: all, start }], Ok(()));
        }
        let lanes: Vec<_> = all.upcoming().map(|event| event.stream.place).collect();
        let damage = all.finish();
        drop(all);
        let source =
            |lane| Source { events: Events::within(machines, |own| own == lane, range), start };
        (lanes.into_iter().map(source).collect(), damage)
    }

    /// Moves some events to a part. Returns whether that has all that it gets from this source.
    fn fill(
        &self,
        source: &mut Source<'_>,
        range: &RangeInclusive<Ticks>,
        part: &mut Filling<'_>,
    ) -> io::Result<bool> {
        for _ in 0..PROGRESS_STEP {
            let Some(event) = source.events.peek() else { return Ok(true) };
            if range.contains(&event.time()) {
                let start = *source.start.get_or_insert(event.time());
                let is_full = self.length.is_some_and(|length| match length {
                    PartLength::Time(most) => Nanos::between(start, event.time()) > most,
                    PartLength::Events(most) => part.count == most.get(),
                    PartLength::Pages(most) => part.extract.pages_with(&event) > most.get(),
                });
                if is_full {
                    source.start = None;
                    return Ok(true);
                }
                part.extract.add(&event)?;
                part.count += 1;
            }
            source.events.next_until(Ticks::MAX);
        }
        Ok(false)
    }

    fn check(&self, host: &Machine) -> Result<()> {
        let path = host.path().display();
        ensure!(
            !matches!(self.length, Some(PartLength::Time(_))) || host.in_nanoseconds(),
            "the clock of {path} does not count seconds: split it with -e, or by start and end"
        );
        ensure!(
            !host.buffers().iter().any(|buffer| matches!(buffer.data, StoredData::Latency(_))),
            "{path} holds a latency tracer's text, which cannot be split"
        );
        Ok(())
    }

    /// The name of the host's file of a part, counted from 1.
    fn part_path(&self, input: &Path, number: u64) -> PathBuf {
        let path = self.output.as_deref().unwrap_or(input);
        match (self.repeat, &self.output) {
            (true, _) => path.with_added_extension(format!("{number:04}")),
            (false, None) => path.with_added_extension("1"),
            (false, Some(_)) => path.into(),
        }
    }
}

fn progress_of(sources: &[Source<'_>]) -> (u64, u64) {
    let each = sources.iter().map(|source| source.events.progress());
    each.fold((0, 0), |all, one| (all.0.saturating_add(one.0), all.1.saturating_add(one.1)))
}

/// A part, while one source adds to it.
struct Filling<'a> {
    extract: &'a mut Extract,
    count: u64,
}

/// Writes the parts' files.
struct PartWriter<'a> {
    machines: &'a [Machine],
    heads: Vec<Head>,
    kept: Vec<KeptBuffers>,
    inputs: Inputs,
    /// The files of an earlier run, which make way when the first part is whole.
    earlier: Vec<Destination>,
}

impl PartWriter<'_> {
    fn destinations(&self, host: &Path) -> Result<Vec<Destination>> {
        let paths = machine_paths(host, self.machines[1..].iter().map(Machine::name));
        paths.iter().map(|path| Destination::new(path, &self.inputs)).collect()
    }

    fn write(&mut self, extract: &mut Extract, host: &Path) -> Result<()> {
        let mut drafts = Vec::new();
        for (index, destination) in MachineIndex::enumerate(&self.destinations(host)?) {
            let (machine, head) = (&self.machines[index], (&self.heads[index], &self.kept[index]));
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
