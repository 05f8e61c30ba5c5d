//! Makes a spool's files. A recording that ends well and `restore` both come this way.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::warn;

use super::count::{CountingReader, EventCounts};
use super::directory::older;
use super::space::Bounded;
use super::{BALLAST, Spool, data_file, file, part_of, paths};
use crate::base::ids::{Cpu, MachineIndex};
use crate::capture::{merge_names, unpack_symbols};
use crate::files::{Destination, Draft, Inputs, directory_of, give_to_sudo_user};
use crate::format::dat::{self, Buffer, BufferData, FileOption, Head, limit};
use crate::format::private::container::MissedTasks;
use crate::format::private::recording::RecordingInfo;
use crate::kernel::tracefs::Stats;
use crate::record::store::{BufferInfo, HOST};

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
    /// For the containers that missed any.
    pub(crate) missed: Vec<MissedTasks>,
    /// How far back from the last event the data of every CPU goes, if the clock tells time.
    pub(crate) reach: Option<Duration>,
    /// About a guest's map and sync.
    pub(crate) remark: Option<String>,
    pub(crate) recording: RecordingInfo,
}

/// A buffer, with the counts of each of its CPUs that has a file.
type BufferCounts = (BufferInfo, Vec<(Cpu, EventCounts)>);

/// The files that were made of a spool.
pub(crate) struct FinishedFiles {
    /// The host's first.
    pub(crate) summaries: Vec<Summary>,
    /// Something is in no file, and so the spool stays.
    pub(crate) is_spool_kept: bool,
}

/// One machine's file, before it has its name.
struct Written {
    draft: Draft,
    summary: Summary,
    /// What of the spool is not in it.
    omissions: Vec<String>,
}

/// Marks a failure that no other place to write would cure.
#[derive(Debug, thiserror::Error)]
#[error("its part of the spool is damaged")]
struct Damaged;

impl Spool {
    /// Writes every machine's file, gives them their names, and removes the spool. A guest that
    /// fails costs only its own file, and an error means that the host has none. After any failure
    /// the spool stays, whole. `progress` gets the bytes that are done, and the total.
    pub(crate) fn finish(
        &self,
        output: &Path,
        progress: &dyn Fn(u64, u64),
    ) -> Result<FinishedFiles> {
        let spool = self.path.display();
        ensure!(
            directory_of(output).canonicalize().ok() != Some(self.path.canonicalize()?),
            "{} is inside the spool: choose another place with -o",
            output.display()
        );
        self.directory.remove(BALLAST);
        let names = self.directory.names()?;
        let parts = || names.iter().filter_map(|name| Some((name, part_of(name)?)));
        let has_events = |name: &str, part: &str| {
            (part.starts_with("data-") || part.starts_with("report-"))
                && self.directory.size(name) > 0
        };
        let mut machines: BTreeSet<_> = parts()
            .filter(|(name, (machine, part))| {
                **name == file(*machine, "head") || has_events(name, part)
            })
            .map(|(_, (machine, _))| machine)
            .collect();
        ensure!(!machines.is_empty(), "{spool} holds no recording: remove it");
        machines.insert(HOST);
        let data = parts().filter(|(_, (_, part))| part.starts_with("data-"));
        let total = data.map(|(name, _)| self.directory.size(name)).sum();

        let mut finished = FinishedFiles { summaries: Vec::new(), is_spool_kept: false };
        let mut host_damage = None;
        for (machine, written) in self.write_all(&machines, output, &|done| progress(done, total)) {
            let published = written.and_then(|Written { draft, summary, omissions }| {
                draft.publish()?;
                Ok((summary, omissions))
            });
            match published {
                Ok((summary, omissions)) => {
                    for omission in &omissions {
                        warn!("{} lacks {omission}", summary.path.display());
                    }
                    // A live recorder knows that these are what a guest sent, and past saving.
                    finished.is_spool_kept |= self.is_abandoned && !omissions.is_empty();
                    finished.summaries.push(summary);
                }
                Err(error) if machine != HOST => {
                    let name = self.machines.get(machine.0).and_then(|entry| entry.guest.clone());
                    warn!(
                        "{} has no file: {error:#}",
                        name.unwrap_or(format!("guest {}", machine.0))
                    );
                    finished.is_spool_kept = true;
                }
                Err(error) if error.is::<Damaged>() => host_damage = Some(error),
                Err(error) => bail!(
                    "{error:#}. The recording is safe in {spool}: see to that, and run `tracer \
                     restore {spool}`, with -o for another place"
                ),
            }
        }
        if let Some(error) = host_damage {
            let paths =
                finished.summaries.iter().map(|s| format!(", and {} is written", s.path.display()));
            bail!("the host has no file: {error:#}. {spool} stays{}", paths.collect::<String>());
        }
        if finished.is_spool_kept {
            warn!("{spool} stays, since not all of it is in the files");
        } else {
            self.remove();
        }
        Ok(finished)
    }

    /// Writes the files side by side.
    fn write_all(
        &self,
        machines: &BTreeSet<MachineIndex>,
        output: &Path,
        progress: &dyn Fn(u64),
    ) -> Vec<(MachineIndex, Result<Written>)> {
        let (done, paths) = (&AtomicU64::new(0), &paths(output, &self.machines));
        std::thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            let spawn = |&machine: &MachineIndex| {
                let working = working.clone();
                let writer = scope.spawn(move || {
                    let _working = working;
                    let path = paths.get(machine.0).context("the manifest lacks it")?;
                    self.write(machine, path, done)
                });
                (machine, writer)
            };
            let writers: Vec<_> = machines.iter().map(spawn).collect();
            drop(working);
            while ended.recv_timeout(PROGRESS_PERIOD) == Err(RecvTimeoutError::Timeout) {
                progress(done.load(Ordering::Relaxed));
            }
            let crashed = |_| Err(anyhow!("its writer has crashed"));
            writers
                .into_iter()
                .map(|(machine, writer)| (machine, writer.join().unwrap_or_else(crashed)))
                .collect()
        })
    }

    fn write(&self, machine: MachineIndex, path: &Path, done: &AtomicU64) -> Result<Written> {
        let entry = &self.machines[machine.0];
        let destination = Destination::new(path, &Inputs::default())?;
        let mut omissions = Vec::new();
        let (head, mut buffer_counts) = self.load(machine, &mut omissions).context(Damaged)?;
        let (mut buffers, mut has_report) = (Vec::new(), false);
        for (number, (info, cpus)) in buffer_counts.iter_mut().enumerate() {
            let mut pages: Vec<(Cpu, Box<dyn Read>)> = Vec::new();
            for (cpu, counts) in cpus {
                let files = self.directory.halves(&data_file(machine, number, *cpu))?;
                let counted = CountingReader::new(
                    files,
                    head.metadata.layout(),
                    info.page_size as usize,
                    counts,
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
        let (draft, size) = destination.draft(|out| {
            give_to_sudo_user(out);
            dat::write(&mut Bounded::new(out, self.min_free)?, &head, entry.version(), buffers)?;
            // The spool goes next, so a power cut must not take this too.
            out.sync_data()?;
            Ok(out.metadata()?.len())
        })?;

        let all = || buffer_counts.iter().flat_map(|(_, cpus)| cpus).map(|(_, counts)| counts);
        let malformed: u64 = all().map(|counts| counts.malformed).sum();
        if malformed > 0 {
            omissions.push(format!("{malformed} malformed sub-buffers"));
        }
        let remark = self.directory.read(&file(machine, "remark"))?;
        let summary = Summary {
            guest: entry.guest.clone(),
            path: path.into(),
            size,
            events: all().map(|counts| counts.events).sum(),
            has_report,
            lost: losses(&head, &buffer_counts),
            missed: MissedTasks::of(&head),
            reach: reach(&head, all()),
            remark: remark.map(|text| String::from_utf8_lossy(&text).into()),
            recording: head.private().flatten().next().unwrap_or_default(),
        };
        Ok(Written { draft, summary, omissions })
    }

    fn load(
        &self,
        machine: MachineIndex,
        omissions: &mut Vec<String>,
    ) -> Result<(Head, Vec<BufferCounts>)> {
        let read =
            |name: &str| self.directory.read(name)?.with_context(|| format!("{name} is missing"));
        let name = file(machine, "head");
        let (mut head, _) = Head::decode(&read(&name)?).context(name)?;
        let names = self.directory.names()?;
        for name in names
            .iter()
            .filter(|name| name.starts_with(&file(machine, "options-")) && part_of(name).is_some())
        {
            match read(name).and_then(|bytes| Ok(Head::decode(&bytes)?)) {
                Ok((group, _)) => head.options.extend(group.options),
                Err(error) => omissions.push(format!("the spool's {name}: {error}")),
            }
        }
        match self.directory.read(&file(machine, "symbols"))?.map(|packed| unpack_symbols(&packed))
        {
            Some(Ok(symbols)) => head.metadata.kallsyms = symbols,
            Some(Err(error)) => omissions.push(format!("the kernel's symbols: {error}")),
            None => {}
        }
        for mut half in self.directory.halves(&file(machine, "names"))? {
            half.read_to_end(&mut head.metadata.cmdlines)?;
        }
        head.metadata.cmdlines = merge_names(&head.metadata.cmdlines);

        let buffers: Vec<BufferInfo> = serde_json::from_slice(&read(&file(machine, "buffers"))?)?;
        let is_sane = |info: &BufferInfo| (1..=limit::PAGE).contains(&info.page_size.into());
        ensure!(buffers.iter().all(is_sane), "a buffer has an impossible sub-buffer size");
        let mut unread: BTreeSet<_> = names.iter().filter(|name| part_of(name).is_some()).collect();
        for number in 0..buffers.len() {
            unread.remove(&file(machine, &format!("report-{number}")));
            for name in (0..head.cpus).map(|cpu| data_file(machine, number, Cpu(cpu))) {
                unread.remove(&older(&name));
                unread.remove(&name);
            }
        }
        let kinds = [file(machine, "data-"), file(machine, "report-")];
        unread.retain(|name| {
            kinds.iter().any(|kind| name.starts_with(kind)) && self.directory.size(name) > 0
        });
        omissions.extend(
            unread.iter().map(|name| format!("the spool's {name}, of an unknown buffer or CPU")),
        );
        for buffer in buffers.iter().enumerate() {
            self.confirm_tasks(machine, &mut head, buffer)?;
        }
        let cpus = || (0..head.cpus).map(|cpu| (Cpu(cpu), EventCounts::default())).collect();
        let buffer_counts = buffers.into_iter().map(|info| (info, cpus())).collect();
        Ok((head, buffer_counts))
    }
}

/// The kernel's counters know more than the marks, but a stock agent sends none, and those of a
/// machine that died are stale.
fn losses(head: &Head, buffer_counts: &[BufferCounts]) -> BTreeMap<(String, Cpu), u64> {
    let mut lost = BTreeMap::new();
    for (info, cpus) in buffer_counts {
        lost.extend(cpus.iter().map(|(cpu, counts)| ((info.name.clone(), *cpu), counts.lost)));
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

fn reach<'a>(
    head: &Head,
    buffer_counts: impl Iterator<Item = &'a EventCounts>,
) -> Option<Duration> {
    let spans: Vec<_> =
        buffer_counts.filter_map(|counts| Some((counts.span?, counts.has_wrapped))).collect();
    let end = spans.iter().map(|((_, last), _)| last).max()?;
    let wrapped = spans.iter().filter(|(_, has_wrapped)| *has_wrapped).map(|((first, _), _)| first);
    let start = wrapped.max().or(spans.iter().map(|((first, _), _)| first).min())?;
    let ticks = end.0.saturating_sub(start.0);
    match (head.tsc2nsec(), head.clock()?) {
        (Some(tsc), _) => Some(Duration::from_nanos(tsc.nanoseconds(ticks))),
        (None, clock) if clock.counts_cycles() => None,
        (None, clock) => clock.tells_time().then(|| Duration::from_nanos(ticks)),
    }
}
