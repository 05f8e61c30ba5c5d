//! Copies a stretch of a recording to new files, or cuts it into parts.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};

use super::extract::Extract;
use super::{Event, Machine, OnProgress, PROGRESS_STEP, Recording, Seconds};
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
    /// A part ends after this time, or after this many `events`.
    pub(crate) duration: Option<Nanos>,
    pub(crate) events: Option<NonZeroU64>,
    /// Whether to go on after the first part.
    pub(crate) repeat: bool,
    pub(crate) cpu: Option<Cpu>,
    /// The host's buffers to keep, with the `top` one. If none is chosen, all are kept.
    pub(crate) instances: Vec<String>,
    pub(crate) top: bool,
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
        let range = Seconds::range(self.start, self.end, machines[0].in_nanoseconds());
        let salvage = |machine: &Machine| {
            machine.whole_head().unwrap_or_else(|error| {
                warn!("leaving out the symbols: {error}");
                machine.head().clone()
            })
        };
        let heads: Vec<Head> = machines.iter().map(salvage).collect();
        let first = self.part_path(input, 1);
        self.output.iter().try_for_each(|output| FileFormat::TraceDat.ensure_fits(output))?;
        let inputs = recording.inputs();
        let earlier = if self.repeat { earlier_parts(&first, &inputs)? } else { Vec::new() };
        let mut parts = PartWriter { machines, heads, inputs, earlier };
        parts.destinations(&first)?;
        let spool = tempfile::tempfile_in(directory_of(&first));
        let mut extract =
            Extract::new(spool.with_context(|| format!("cannot write \"{}\"", first.display()))?);

        let mut events = recording.events();
        let mut start = self.start.map(|start| start.ticks(machines[0].in_nanoseconds()));
        let (mut number, mut count, mut seen) = (1, 0, 0u64);
        while let Some(event) = events.next_until(Ticks::MAX) {
            if range.contains(&event.time()) && self.keeps(&event) {
                let elapsed = Nanos::between(*start.get_or_insert(event.time()), event.time());
                if self.events.is_some_and(|most| count == most.get())
                    || self.duration.is_some_and(|most| elapsed > most)
                {
                    if !self.repeat {
                        break;
                    }
                    if count > 0 {
                        parts.write(&mut extract, &self.part_path(input, number))?;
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
            if seen.is_multiple_of(PROGRESS_STEP) {
                progress(events.progress());
            }
        }
        if count > 0 {
            parts.write(&mut extract, &self.part_path(input, number))?;
        }
        events.finish()?;
        ensure!(
            count > 0,
            "nothing was written, since no event is chosen: `tracer report --first-event \
         --last-event` shows the times"
        );
        Ok(())
    }

    fn keeps(&self, event: &Event<'_>) -> bool {
        let buffer = match event.instance() {
            _ if self.instances.is_empty() && !self.top => true,
            _ if event.machine().host().is_some() => true,
            Some(name) => self.instances.iter().any(|wanted| wanted == name),
            None => self.top,
        };
        buffer && self.cpu.is_none_or(|cpu| event.cpu() == cpu)
    }

    fn check(&self, host: &Machine) -> Result<()> {
        let path = host.path().display();
        let names: Vec<_> = host.buffers()[1..].iter().map(|buffer| buffer.name.as_str()).collect();
        if let Some(name) = self.instances.iter().find(|name| !names.contains(&name.as_str())) {
            bail!("{path} has no instance {name}; it has: [{}]", names.join(", "));
        }
        ensure!(
            self.duration.is_none() || host.in_nanoseconds(),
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

/// Writes the parts' files.
struct PartWriter<'a> {
    machines: &'a [Machine],
    heads: Vec<Head>,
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
