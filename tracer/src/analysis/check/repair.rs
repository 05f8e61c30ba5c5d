//! Derives a guest's clock offsets from its vCPUs' windows, and writes a copy of its file with them.

use std::convert::identity;
use std::io::{Seek, Write};

use anyhow::{Context, Result, bail, ensure};

use super::fit::{Fit, Interval, Segment};
use super::{CheckReport, GuestReport};
use crate::base::ids::{Cpu, MachineIndex};
use crate::base::time::{Nanos, Timestamp};
use crate::format::dat::{self, FileOption, Sample};
use crate::format::private::id;
use crate::format::private::sync::{Method, SyncReport};
use crate::model::coverage::Coverage;
use crate::model::decode::{Decoded, Decoder};
use crate::model::vcpu_table::VcpuTable;
use crate::timeline::{Machine, OnProgress, PROGRESS_STEP, Recording};

/// How far from the stored offsets the true ones are sought, in turn.
const REACHES: [Nanos; 3] = [Nanos::millis(2), Nanos::millis(20), Nanos::millis(200)];

/// A fit may leave one event in this many unplaced.
const TOLERANCE: u64 = 100;

/// The guest that `--repair` is meant for: the only one, or the only one with events outside.
pub(crate) fn guest_to_repair(report: &CheckReport) -> Result<MachineIndex> {
    let misplaced: Vec<_> = report.guests.iter().filter(|guest| guest.outside > 0).collect();
    let guest: &GuestReport = match (report.guests.as_slice(), misplaced.as_slice()) {
        ([], _) => bail!("there is no guest to repair: give its file after the host's"),
        ([only], _) | (_, &[only]) => only,
        _ => bail!("--repair takes one guest at a time: give its file after the host's"),
    };
    let why = guest.findings.problems.first().map(ToString::to_string).unwrap_or_default();
    let machine = guest.machine.filter(|_| guest.paired);
    machine.with_context(|| format!("cannot repair {}: {why}", guest.name))
}

/// New offsets for one guest.
pub(crate) struct Repair<'a> {
    host: &'a Machine,
    guest: &'a Machine,
    /// The segments of each CPU. One that the windows say nothing about has none.
    cpus: Vec<Vec<Segment>>,
    ticks_per_nano: f64,
}

/// One search over the whole recording.
struct Attempt {
    fits: Vec<Fit>,
    events: u64,
}

impl Attempt {
    /// Less is better. Offsets that are wrong fit only in short segments.
    fn cost(&self) -> (u64, usize) {
        let restarts = self.fits.iter().map(|fit| fit.segments.len().saturating_sub(1));
        (self.fits.iter().map(|fit| fit.unplaced).sum(), restarts.sum())
    }
}

impl<'a> Repair<'a> {
    /// `guest` must be paired with `host`.
    pub(crate) fn find(
        recording: &'a Recording,
        (host, guest): (MachineIndex, MachineIndex),
        progress: OnProgress<'_>,
    ) -> Result<Self> {
        let vcpu_table = VcpuTable::new(recording, host);
        let machines = recording.machines();
        let stored = machines[guest].head().time_shift().into_iter().flat_map(|s| &s.cpus);
        ensure!(
            stored
                .flatten()
                .all(|sample| 1u64.checked_shl(sample.fraction as u32) == Some(sample.scaling)),
            "its clock is scaled, and only offsets can be repaired"
        );
        let ticks_per_nano =
            match (machines[host].adjustments.hertz, machines[host].head().tsc2nsec()) {
                (Some(hertz), _) => hertz as f64 / 1e9,
                (None, Some(scale)) if scale.multiplier != 0 => {
                    f64::from(scale.shift).exp2() / f64::from(scale.multiplier)
                }
                _ => 1.0,
            };
        let raw = |index: MachineIndex| -> Result<Recording> {
            let mut machine = machines[index].reread()?;
            machine.adjustments.raw = true;
            Ok(Recording::new(vec![machine]))
        };
        let files = (raw(host)?, raw(guest)?);

        let mut best: Option<Attempt> = None;
        for reach in REACHES {
            let attempt = attempt(&files, &vcpu_table, guest, reach, ticks_per_nano, progress)?;
            let usable = attempt.fits.iter().all(|fit| !fit.overwhelmed);
            if usable && best.as_ref().is_none_or(|best| attempt.cost() < best.cost()) {
                best = Some(attempt);
            }
            if best.as_ref().is_some_and(|best| best.cost() == (0, 0)) {
                break;
            }
        }
        let Some(best) = best.filter(|best| best.cost().0 <= best.events / TOLERANCE) else {
            let reach = REACHES[REACHES.len() - 1];
            bail!("no offsets within {reach} of the stored ones put its events into the windows");
        };
        ensure!(
            best.fits.iter().any(|fit| fit.informed),
            "no kvm_exit and kvm_entry of its vCPUs lie near its events"
        );
        let segments = |fit: Fit| if fit.informed { fit.segments } else { Vec::new() };
        let cpus = best.fits.into_iter().map(segments).collect();
        Ok(Self { host: &machines[host], guest: &machines[guest], cpus, ticks_per_nano })
    }

    /// The method and the bounds. Where the offset steps, drift may have added as much as the step.
    pub(crate) fn report(&self) -> SyncReport {
        let bound = |segments: &Vec<Segment>| {
            let leeway = segments.iter().map(|segment| segment.leeway).max()?;
            let steps = segments.windows(2).map(|pair| (pair[1].offset - pair[0].offset).abs());
            Some(((leeway + steps.max().unwrap_or(0)) as f64 / self.ticks_per_nano).ceil() as u64)
        };
        let cpu_bounds_ns: Vec<_> = self.cpus.iter().map(bound).collect();
        SyncReport {
            method: Method::Derived,
            bound_ns: cpu_bounds_ns.iter().flatten().copied().max().unwrap_or(0),
            cpu_bounds_ns,
            rounds: 0,
            jumps: 0,
            unsynced: Vec::new(),
        }
    }

    /// Writes the guest's file with the new offsets and the very same events.
    pub(crate) fn write(&self, out: &mut (impl Write + Seek)) -> Result<()> {
        let guest = self.guest;
        let mut head = guest.whole_head()?;
        let mut shift = head.time_shift().context("it has no TIME_SHIFT")?.clone();
        shift.interpolate = true;
        shift.cpus.resize_with(shift.cpus.len().max(self.cpus.len()), Vec::new);
        for (samples, segments) in shift.cpus.iter_mut().zip(&self.cpus) {
            let ends = segments.iter().flat_map(|segment| {
                [segment.times.low, segment.times.high]
                    .map(|time| Sample::new(Timestamp(time as u64), segment.offset as i64))
            });
            if !segments.is_empty() {
                *samples = ends.collect();
                samples.dedup_by_key(|sample| sample.time);
            }
        }
        // The offsets lead to the host's raw clock. From there on, both files must take one way.
        let after_shift = |option: &FileOption| {
            matches!(option, FileOption::Tsc2Nsec(_) | FileOption::Date(_) | FileOption::Offset(_))
        };
        head.options.retain(|option| {
            !after_shift(option)
                && !matches!(
                    option,
                    FileOption::TimeShift(_) | FileOption::Other { id: id::SYNC, .. }
                )
        });
        head.options.extend(self.host.head().options.iter().filter(|o| after_shift(o)).cloned());
        head.options.push(FileOption::TimeShift(shift));
        head.add_private(&self.report());

        Ok(dat::write(out, &head, guest.contents().version, guest.buffers_to_copy(identity))?)
    }
}

/// Reads the guest's events, and the host's as far ahead as `reach` can move them.
fn attempt(
    (host, guest): &(Recording, Recording),
    vcpu_table: &VcpuTable,
    guest_index: MachineIndex,
    reach: Nanos,
    ticks_per_nano: f64,
    progress: OnProgress<'_>,
) -> Result<Attempt> {
    let reach = i128::from((reach.0 as f64 * ticks_per_nano) as u64);
    let machine = &guest.machines()[0];
    let shift = machine.head().time_shift().context("it has no TIME_SHIFT")?;
    let (mut host_events, mut guest_events) = (host.events(), guest.events());
    let mut decoder = Decoder::new(&host.machines()[0]);
    let mut coverage = Coverage::new(&host_events, MachineIndex(0), &decoder);
    coverage.find_tail(&host.machines()[0], &decoder, ticks_per_nano);
    let mut fits = vec![Fit::default(); machine.cpus() as usize];
    let mut exits: Vec<Option<Timestamp>> = vec![None; fits.len()];
    let own_cpu = |thread| {
        let vcpu = vcpu_table.find(thread).filter(|&vcpu| {
            vcpu_table.vm_of(vcpu).is_some_and(|vm| vm.machine == Some(guest_index))
        })?;
        vcpu_table[vcpu].cpu.map(Cpu::index).filter(|&cpu| cpu < machine.cpus() as usize)
    };

    let mut events = 0u64;
    while let Some(event) = guest_events.next_event()? {
        let cpu = event.cpu().index();
        if !machine.is_on_time_line(event.buffer()) || cpu >= fits.len() {
            continue;
        }
        let time = i128::from(event.raw_time().0);
        let samples = shift.cpus.get(cpu).map_or(&[][..], Vec::as_slice);
        let offsets = Interval::around(stored_offset(samples, time), reach);
        // Other CPUs' events may still come that the stored offsets place a little earlier.
        let forget_before = time + offsets.low - 2 * reach;
        let horizon = time + offsets.high;
        // A gap is known only at its end, so read on to the end of one that is still open.
        while i128::from(coverage.last.0) <= horizon
            || exits[cpu].is_some_and(|exit| i128::from(exit.0) < horizon)
        {
            let Some(event) = host_events.next_event()? else { break };
            if !decoder.accepts(&event) {
                continue;
            }
            let loses_next = coverage.pass(&event);
            match (decoder.decode(&event), own_cpu(event.pid())) {
                (Decoded::Exit { .. }, Some(cpu)) if !coverage.is_blind() => {
                    exits[cpu] = Some(event.raw_time());
                }
                (Decoded::Entry { .. }, Some(cpu)) => {
                    if let Some(exit) = exits[cpu].take().filter(|_| !coverage.is_cut_off()) {
                        let gap = Interval { low: exit.0.into(), high: event.raw_time().0.into() };
                        fits[cpu].add_gap(gap, forget_before);
                    }
                }
                _ => {}
            }
            if loses_next {
                exits.fill(None);
            }
        }
        fits[cpu].add_event(time, offsets);
        events += 1;
        if events.is_multiple_of(PROGRESS_STEP) {
            progress(host_events.progress());
        }
    }
    fits.iter_mut().for_each(Fit::settle);
    Ok(Attempt { fits, events })
}

/// The offset between the two samples around `time`, or that of the nearest.
fn stored_offset(samples: &[Sample], time: i128) -> i128 {
    let point = |sample: &Sample| (i128::from(sample.time.0), i128::from(sample.offset));
    let after = samples.partition_point(|sample| point(sample).0 <= time);
    match (samples[..after].last().map(point), samples.get(after).map(point)) {
        (Some((t0, a)), Some((t1, b))) if t0 < t1 => {
            a + ((b - a) as f64 * (time - t0) as f64 / (t1 - t0) as f64) as i128
        }
        (Some((_, offset)), _) | (_, Some((_, offset))) => offset,
        (None, None) => 0,
    }
}
