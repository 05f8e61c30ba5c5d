//! Whether a recording can be trusted.

mod fit;
mod losses;
pub(crate) mod repair;
mod windows;

use std::collections::BTreeSet;

use serde::Serialize;

use crate::base::ids::{Cpu, MachineIndex};
use crate::base::time::{Nanos, Ticks, percent};
use crate::format::private::container::MissedTasks;
use crate::format::private::sync::{Method, SyncReport, Unsynced};
use crate::model::Progress;
use crate::model::coverage::{Coverage, circumstances, unreadable_options};
use crate::model::facts::{Decoder, Fact, Kind};
use crate::model::roster::Roster;
use crate::timeline::{self, Machine, Recording};
use losses::Losses;
use windows::{Edge, Findings, Judge};

/// The verdict on a host's file and those beside it. `docs/check.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(crate) good: bool,
    pub(crate) verdict: Verdict,
    pub(crate) host: HostReport,
    pub(crate) guests: Vec<GuestReport>,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Good,
    /// No fault was found, but one of the checks had nothing to go by.
    Unjudged,
    Bad,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Remarks {
    /// Reasons not to trust the recording.
    pub(crate) problems: Vec<String>,
    /// What could not be judged.
    pub(crate) notes: Vec<String>,
    /// Whether one of the notes rules out a good verdict.
    #[serde(skip)]
    unjudged: bool,
}

impl Remarks {
    fn cannot_judge(&mut self, why: impl ToString) {
        self.notes.push(why.to_string());
        self.unjudged = true;
    }

    fn verdict(&self) -> Verdict {
        if !self.problems.is_empty() {
            Verdict::Bad
        } else if self.unjudged {
            Verdict::Unjudged
        } else {
            Verdict::Good
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct HostReport {
    pub(crate) file: String,
    pub(crate) events: u64,
    pub(crate) lost: u64,
    #[serde(flatten)]
    pub(crate) remarks: Remarks,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct GuestReport {
    pub(crate) name: String,
    pub(crate) file: Option<String>,
    pub(crate) paired: bool,
    pub(crate) method: Option<Method>,
    pub(crate) bound_ns: Option<Nanos>,
    pub(crate) cpus: Option<u32>,
    pub(crate) mapped: u32,
    pub(crate) overlap_ns: Option<Nanos>,
    pub(crate) events: u64,
    pub(crate) lost: u64,
    pub(crate) unsynced: u64,
    pub(crate) judged: u64,
    pub(crate) outside: u64,
    pub(crate) outside_median_ns: Option<Nanos>,
    pub(crate) outside_max_ns: Option<Nanos>,
    #[serde(flatten)]
    pub(crate) remarks: Remarks,
    /// Its position among the machines.
    #[serde(skip)]
    pub(crate) machine: Option<MachineIndex>,
}

/// What to check.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) recording: &'a Recording,
    pub(crate) host: MachineIndex,
    /// Whether the times are nanoseconds.
    pub(crate) timed: bool,
    /// Whether it is a problem if a guest that the host names has no file here.
    pub(crate) all_guests: bool,
}

/// What the pass gathers about one machine.
struct Tallies {
    decoder: Decoder,
    coverage: Coverage,
    losses: Losses,
    events: u64,
    without_format: u64,
    unmapped_cpus: BTreeSet<Cpu>,
    sync: Option<SyncReport>,
    unsynced: u64,
    findings: Findings,
}

/// Reads all of every file. Damage is an error.
pub(crate) fn check(
    request: Request<'_>,
    progress: Progress<'_>,
) -> Result<Report, timeline::Error> {
    let Request { recording, host, .. } = request;
    recording.machines().iter().for_each(Machine::read_blocks);
    let roster = Roster::new(recording, host);
    let tallies = gather(request, &roster, progress)?;

    let machines = recording.machines();
    let mut guests: Vec<_> = MachineIndex::all(machines.len())
        .filter(|&index| index != host)
        .map(|index| judge_guest(request, &roster, &tallies, index))
        .collect();
    let absent = machines[host].guests().iter().filter(|guest| {
        machines.iter().all(|machine| machine.head().trace_id() != Some(guest.trace_id))
    });
    for guest in absent.filter(|_| request.all_guests) {
        let mut report = GuestReport { name: guest.name.clone(), ..GuestReport::default() };
        let problem = "the host names this guest, but its file is not beside the host's";
        report.remarks.problems.push(problem.into());
        guests.push(report);
    }

    let host = judge_host(&machines[host], &tallies[host], guests.is_empty());
    let verdicts = guests.iter().map(|guest| guest.remarks.verdict());
    let verdict = verdicts.fold(host.remarks.verdict(), Verdict::max);
    Ok(Report { good: verdict == Verdict::Good, verdict, host, guests })
}

fn gather(
    Request { recording, host, .. }: Request<'_>,
    roster: &Roster,
    progress: Progress<'_>,
) -> Result<Vec<Tallies>, timeline::Error> {
    let mut events = recording.events();
    let start = |(index, machine): (MachineIndex, &Machine)| {
        let decoder = Decoder::new(machine);
        let mut coverage = Coverage::new(&events, index, &decoder);
        if index == host {
            coverage.find_tail(machine, &decoder, 1.0);
        }
        Tallies {
            coverage,
            decoder,
            losses: Losses::default(),
            events: 0,
            without_format: 0,
            unmapped_cpus: BTreeSet::new(),
            sync: machine.head().private().flatten().next(),
            unsynced: 0,
            findings: Findings::default(),
        }
    };
    let mut all: Vec<_> = recording.numbered().map(start).collect();
    let mut judges = vec![Judge::default(); roster.len()];
    for count in 0u64.. {
        if count.is_multiple_of(crate::model::PROGRESS_STEP) {
            progress(events.progress());
        }
        let Some(event) = events.next_event()? else { break };
        let (index, time) = (event.machine_id(), event.time());
        let own = &mut all[index];
        own.events += 1;
        own.without_format += u64::from(event.format().is_none());
        own.losses.pass(&event);
        if !own.decoder.accepts(&event) {
            continue;
        }
        let loses_next = own.coverage.pass(&event);
        if index != host {
            let (cpu, raw) = (event.cpu(), event.raw_time());
            let holds = |span: &Unsynced| span.cpu == cpu && (span.from..=span.to).contains(&raw);
            match roster.behind(index, cpu) {
                _ if own.sync.as_ref().is_some_and(|sync| sync.unsynced.iter().any(holds)) => {
                    own.unsynced += 1;
                }
                Some(vcpu) => judges[vcpu].guest_event(time),
                None => drop(own.unmapped_cpus.insert(cpu)),
            }
            continue;
        }
        let (blind, may_lack_cpu) = (own.coverage.is_blind(), own.coverage.may_lack_a_cpu());
        if let fact @ (Fact::Entry { .. } | Fact::Exit { .. }) = own.decoder.decode(&event)
            && !own.coverage.is_cut_off()
            && let Some(vcpu) = roster.find(event.pid())
            && let Some(guest) = roster.vm_of(vcpu).and_then(|vm| vm.machine)
        {
            let judge = &mut judges[vcpu];
            let enters = matches!(fact, Fact::Entry { .. });
            if may_lack_cpu {
                // The vCPU may have spent the time since its last exit on that CPU.
                judge.forget_if_outside();
            }
            judge.edge(Edge { time, enters }, &mut all[guest].findings);
            if blind {
                judge.forget();
            }
        }
        if loses_next {
            judges.iter_mut().for_each(Judge::forget);
        }
    }
    Ok(all)
}

/// What can be wrong with any one file.
fn judge_file(machine: &Machine, tallies: &Tallies) -> (u64, Remarks) {
    let mut remarks = Remarks::default();
    let mut lost = tallies.losses.count(machine).max(tallies.coverage.lost(machine));
    if lost > 0 {
        let problem = format!("at least {lost} events were lost: record with a larger buffer (-b)");
        remarks.problems.push(problem);
    }
    for missed in MissedTasks::of(machine.head()) {
        if circumstances(machine).newest_only {
            remarks.notes.push(format!("{missed}, perhaps before the oldest event that is kept"));
        } else {
            lost = lost.saturating_add(missed.count());
            remarks.problems.push(missed.to_string());
        }
    }
    if let Some(failure) = circumstances(machine).failure {
        remarks.problems.push(format!("its recording ended early: {failure}"));
    }
    if tallies.without_format > 0 {
        let count = tallies.without_format;
        remarks.problems.push(format!("it has no format for {count} of its events"));
    }
    unreadable_options(machine).for_each(|error| remarks.cannot_judge(error));
    if tallies.events == 0 {
        remarks.cannot_judge("it holds no events");
    }
    (lost, remarks)
}

fn judge_host(machine: &Machine, tallies: &Tallies, alone: bool) -> HostReport {
    let (lost, mut remarks) = judge_file(machine, tallies);
    if alone && machine.head().time_shift().is_some() {
        remarks.problems.push("this is a guest's file: give its host's file first".into());
    } else if alone {
        remarks.notes.push("it names no guest, so there is no clock sync to judge".into());
    }
    let file = machine.path().display().to_string();
    HostReport { file, events: tallies.events, lost, remarks }
}

fn judge_guest(
    request: Request<'_>,
    roster: &Roster,
    all: &[Tallies],
    index: MachineIndex,
) -> GuestReport {
    let (machine, own) = (&request.recording.machines()[index], &all[index]);
    let (lost, remarks) = judge_file(machine, own);
    let timed = |length: Option<Nanos>| length.filter(|_| request.timed);
    let mut report = GuestReport {
        name: machine.name().into(),
        file: Some(machine.path().display().to_string()),
        paired: machine.host == Some(request.host),
        method: own.sync.as_ref().map(|sync| sync.method),
        bound_ns: own.sync.as_ref().map(|sync| Nanos(sync.bound_ns)),
        cpus: Some(machine.cpus()),
        mapped: machine.vcpus().len() as u32,
        overlap_ns: None,
        events: own.events,
        lost,
        unsynced: own.unsynced,
        judged: own.findings.judged,
        outside: own.findings.outside,
        outside_median_ns: timed(own.findings.distances.percentile(50)),
        outside_max_ns: timed(own.findings.distances.max()),
        remarks,
        machine: Some(index),
    };
    if !report.paired {
        let path = machine.path().display().to_string();
        let why = request.recording.warnings().iter().find(|why| why.starts_with(&path));
        let unrelated = "no id ties it to the host's file: they were not recorded together";
        report.remarks.problems.insert(0, why.map_or(unrelated, String::as_str).into());
        return report;
    }

    let host = &all[request.host];
    if let (Some(a), Some(b)) = (host.coverage.first, own.coverage.first) {
        let (from, to): (Ticks, Ticks) = (a.max(b), host.coverage.last.min(own.coverage.last));
        report.overlap_ns = timed(Some(Nanos::between(from, to)));
        if to < from {
            let problem = "its events and the host's have no time in common: the sync is far off";
            report.remarks.problems.push(problem.into());
        }
    }
    let inferred = roster.vms.iter().any(|vm| vm.machine == Some(index) && vm.inferred);
    judge_map(&mut report, own, inferred);
    judge_sync(&mut report, machine, own);
    judge_windows(&mut report, own, host);
    report
}

fn judge_map(report: &mut GuestReport, own: &Tallies, inferred: bool) {
    let Remarks { problems, notes, .. } = &mut report.remarks;
    let cure = "`tracer record` finds them all";
    if inferred {
        problems.push(format!("the host's file lacks threads of its vCPUs: {cure}"));
        notes.push("it was judged against the only vCPU threads that can be its own".into());
    } else if !own.unmapped_cpus.is_empty() {
        let cpus: Vec<_> = own.unmapped_cpus.iter().map(Cpu::to_string).collect();
        let cpus = cpus.join(", ");
        problems.push(format!("the host's file names no thread for its CPU {cpus}: {cure}"));
    } else if Some(report.mapped) < report.cpus {
        notes.push("some of its CPUs have no thread and no events, as when offline".into());
    }
}

fn judge_sync(report: &mut GuestReport, machine: &Machine, own: &Tallies) {
    /// How many unsynced spans are spelled out.
    const MOST_SPANS: usize = 8;

    report.remarks.problems.extend(machine.unsynced_instances());
    if let Some(error) = machine.head().private::<SyncReport>().find_map(Result::err) {
        return report.remarks.cannot_judge(error);
    }
    let Remarks { problems, notes, .. } = &mut report.remarks;
    let Some(sync) = &own.sync else {
        return notes.push("its file states no sync method and no error bound".into());
    };
    if sync.method == Method::Derived {
        notes.push("its offsets were derived from the windows, which cannot vouch for them".into());
    }
    for Unsynced { cpu, from, to, cause } in sync.unsynced.iter().take(MOST_SPANS) {
        notes.push(format!("CPU {cpu} is unsynced from {from} to {to} on its own clock: {cause}"));
    }
    if sync.unsynced.len() > MOST_SPANS {
        notes.push(format!("{} more spans are unsynced", sync.unsynced.len() - MOST_SPANS));
    }
    if own.unsynced > 0 {
        problems.push(format!("{} events lie in unsynced spans, at unknown times", own.unsynced));
    }
}

fn judge_windows(report: &mut GuestReport, own: &Tallies, host: &Tallies) {
    let remarks = &mut report.remarks;
    let Findings { judged, outside, distances } = &own.findings;
    if let (Some(median), Some(worst)) = (distances.percentile(50), distances.max()) {
        let by = match report.outside_max_ns {
            Some(_) => format!("a median of {median} and at most {worst}"),
            None => format!("a median of {} and at most {} clock ticks", median.0, worst.0),
        };
        let within = report.outside_max_ns.is_some_and(|worst| Some(worst) <= report.bound_ns);
        remarks.problems.push(format!(
            "{outside} of {judged} events ({}) lie at times when their vCPU was not in the guest, \
             by {by}{}: `tracer check --repair` can move them",
            percent(*outside, *judged),
            if within { ", which is within the stated bound" } else { "" },
        ));
    } else if !host.decoder.has_seen(Kind::Entry) || !host.decoder.has_seen(Kind::Exit) {
        let note = "its clock sync is not judged: the host's file lacks kvm_entry or kvm_exit \
                    events (record with -e kvm:kvm_entry -e kvm:kvm_exit before -A)";
        remarks.cannot_judge(note);
    } else if *judged == 0 {
        let note = "its clock sync is not judged: none of its events lies between two KVM events \
                    of its vCPU's thread";
        remarks.cannot_judge(note);
    } else if *judged < own.events / 2 {
        let share = percent(*judged, own.events);
        remarks.notes.push(format!("only {share} of its events could be held against the windows"));
    }
}
