//! Makes a spool's files. A recording that ends well and `restore` both come this way.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use log::warn;

use super::output::{self, Draft};
use super::tally::{Counted, Tally};
use super::{BALLAST, Spool, data_file, file};
use crate::capture::{merge_names, unpack_symbols};
use crate::format::dat::{self, Buffer, BufferData, FileOption, Head, limit};
use crate::format::ids::Cpu;
use crate::format::private::recording::Recording;
use crate::kernel::clock::{TSC, tells_time};
use crate::kernel::tracefs::Stats;
use crate::record::store::{BufferInfo, MachineNumber};

const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

/// What is in one machine's file.
pub(crate) struct Summary {
    /// `None` for the host.
    pub(crate) guest: Option<String>,
    pub(crate) path: PathBuf,
    pub(crate) size: u64,
    pub(crate) events: u64,
    /// The file holds a latency tracer's text.
    pub(crate) has_report: bool,
    /// By buffer and CPU, for those that lost any.
    pub(crate) lost: BTreeMap<(String, Cpu), u64>,
    /// How far back from the last event the data of every CPU goes, if the clock tells time.
    pub(crate) reach: Option<Duration>,
    /// About a guest's map and sync.
    pub(crate) remark: Option<String>,
    pub(crate) recording: Recording,
}

/// A buffer, with the tally of each of its CPUs that has a file.
type Tallies = (BufferInfo, Vec<(Cpu, Tally)>);

impl Spool {
    /// Writes every machine's file, gives them their names, and removes the spool. After a failure
    /// the spool stays. `progress` gets the bytes that are done, and the total.
    pub(crate) fn finish(
        &self,
        output: &Path,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Vec<Summary>> {
        let advice = |error: anyhow::Error| {
            let spool = self.path.display();
            anyhow!(
                "{error:#}. The recording is safe in {spool}: see to that, and run `tracer restore {spool}`, with -o for another place"
            )
        };
        self.directory.remove(BALLAST);
        let names = self.directory.names()?;
        let numbers = (0..self.machines.len()).map(MachineNumber);
        let described: Vec<_> = numbers.filter(|&m| names.contains(&file(m, "head"))).collect();
        ensure!(!described.is_empty(), "{} holds no recording: remove it", self.path.display());
        let data = names.iter().filter(|name| name.contains("-data-"));
        let files = data.filter_map(|name| self.directory.open_file(name).ok()?);
        let total = files.filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum();

        let done = &AtomicU64::new(0);
        let drafts: Result<Vec<_>> = std::thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            let spawn = |&machine| {
                let working = working.clone();
                scope.spawn(move || (self.write(machine, output, done), drop(working)).0)
            };
            let writers: Vec<_> = described.iter().map(spawn).collect();
            drop(working);
            while ended.recv_timeout(PROGRESS_PERIOD) == Err(RecvTimeoutError::Timeout) {
                progress(done.load(Ordering::Relaxed), total);
            }
            writers
                .into_iter()
                .map(|w| w.join().or(Err(anyhow!("a writer has crashed")))?)
                .collect()
        });
        let mut summaries = Vec::new();
        for (draft, summary) in drafts.map_err(advice)? {
            let published = draft.publish(&summary.path);
            published
                .with_context(|| format!("cannot write {}", summary.path.display()))
                .map_err(advice)?;
            summaries.push(summary);
        }
        self.remove();
        Ok(summaries)
    }

    fn write(
        &self,
        machine: MachineNumber,
        output: &Path,
        done: &AtomicU64,
    ) -> Result<(Draft<'_>, Summary)> {
        let entry = &self.machines[machine.0];
        let path = output::path(output, entry.guest.as_deref());
        output::check(&path)?;
        let (head, mut tallies) = self.load(machine).context("cannot read the spool")?;
        let (mut buffers, mut has_report) = (Vec::new(), false);
        for (number, (info, cpus)) in tallies.iter_mut().enumerate() {
            let mut pages: Vec<(Cpu, Box<dyn Read>)> = Vec::new();
            for (cpu, tally) in cpus {
                let files = self.directory.halves(&data_file(machine, number, *cpu))?;
                let counted = Counted::new(
                    files,
                    head.metadata.layout(),
                    info.page_size as usize,
                    tally,
                    done,
                );
                pages.push((*cpu, Box::new(counted)));
            }
            let report = self.directory.open_file(&file(machine, &format!("report-{number}")))?;
            has_report |= report.is_some();
            let data =
                report.map_or(BufferData::Pages(pages), |text| BufferData::Latency(Box::new(text)));
            let BufferInfo { name, clock, page_size } = info.clone();
            buffers.push(Buffer { name, clock, page_size, data });
        }
        let write = || {
            let (draft, mut out) = Draft::create(self, file(machine, "file"), &path)?;
            dat::write(&mut out, &head, entry.version(), buffers)?;
            // The spool goes next, so a power cut must not take this too.
            out.sync_data()?;
            io::Result::Ok((draft, out.metadata()?.len()))
        };
        let (draft, size) = write().with_context(|| format!("cannot write {}", path.display()))?;

        let all = || tallies.iter().flat_map(|(_, cpus)| cpus).map(|(_, tally)| tally);
        let malformed: u64 = all().map(|tally| tally.malformed).sum();
        if malformed > 0 {
            warn!("{malformed} malformed sub-buffers are left out of {}", path.display());
        }
        let remark = self.directory.read(&file(machine, "remark"))?;
        let summary = Summary {
            guest: entry.guest.clone(),
            path,
            size,
            events: all().map(|tally| tally.events).sum(),
            has_report,
            lost: losses(&head, &tallies),
            reach: reach(&head, all()),
            remark: remark.map(|text| String::from_utf8_lossy(&text).into()),
            recording: head.private().flatten().next().unwrap_or_default(),
        };
        Ok((draft, summary))
    }

    fn load(&self, machine: MachineNumber) -> Result<(Head, Vec<Tallies>)> {
        let read = |name: &str| anyhow::Ok(self.directory.read(name)?.unwrap_or_default());
        let (mut head, _) = Head::decode(&read(&file(machine, "head"))?)?;
        let names = self.directory.names()?;
        for name in names.iter().filter(|name| name.starts_with(&file(machine, "options-"))) {
            match Head::decode(&read(name)?) {
                Ok((slot, _)) => head.options.extend(slot.options),
                Err(error) => warn!("the spool's {name} is left out: {error}"),
            }
        }
        match self.directory.read(&file(machine, "symbols"))?.map(|packed| unpack_symbols(&packed))
        {
            Some(Ok(symbols)) => head.metadata.kallsyms = symbols,
            Some(Err(error)) => warn!("a kernel's symbols are left out: {error}"),
            None => {}
        }
        for mut half in self.directory.halves(&file(machine, "names"))? {
            half.read_to_end(&mut head.metadata.cmdlines)?;
        }
        head.metadata.cmdlines = merge_names(&head.metadata.cmdlines);

        let buffers: Vec<BufferInfo> = serde_json::from_slice(&read(&file(machine, "buffers"))?)?;
        let is_sane = |info: &BufferInfo| (1..=limit::PAGE).contains(&info.page_size.into());
        ensure!(buffers.iter().all(is_sane), "a buffer has an impossible sub-buffer size");
        let cpus = || (0..head.cpus).map(|cpu| (Cpu(cpu), Tally::default())).collect();
        let tallies = buffers.into_iter().map(|info| (info, cpus())).collect();
        Ok((head, tallies))
    }
}

/// The kernel's counters know more than the marks, but a stock agent sends none, and those of a
/// machine that died are stale.
fn losses(head: &Head, tallies: &[Tallies]) -> BTreeMap<(String, Cpu), u64> {
    let mut lost = BTreeMap::new();
    for (info, cpus) in tallies {
        lost.extend(cpus.iter().map(|(cpu, tally)| ((info.name.clone(), *cpu), tally.lost)));
    }
    let mut buffer = "";
    for option in &head.options {
        let FileOption::CpuStat(text) = option else { continue };
        buffer = text.strip_prefix("\nBuffer: ").map_or(buffer, str::trim_end);
        let cpu = text.strip_prefix("CPU: ").and_then(|rest| rest.lines().next()?.parse().ok());
        if let Some(cpu) = cpu {
            let count = lost.entry((buffer.into(), Cpu(cpu))).or_default();
            *count = Stats(text.clone()).lost().max(*count);
        }
    }
    lost.retain(|_, count| *count > 0);
    lost
}

fn reach<'a>(head: &Head, tallies: impl Iterator<Item = &'a Tally>) -> Option<Duration> {
    let spans: Vec<_> =
        tallies.filter_map(|tally| Some((tally.span?, tally.has_wrapped))).collect();
    let end = spans.iter().map(|((_, last), _)| last).max()?;
    let wrapped = spans.iter().filter(|(_, has_wrapped)| *has_wrapped).map(|((first, _), _)| first);
    let start = wrapped.max().or(spans.iter().map(|((first, _), _)| first).min())?;
    let ticks = end.0.saturating_sub(start.0);
    match (head.tsc2nsec(), head.clock()?) {
        (Some(tsc), _) => Some(Duration::from_nanos(tsc.nanoseconds(ticks))),
        (None, TSC | "ppc-tb") => None,
        (None, clock) => tells_time(clock).then(|| Duration::from_nanos(ticks)),
    }
}
