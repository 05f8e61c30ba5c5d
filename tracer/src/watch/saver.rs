//! The thread that writes each recording, has it explained, and tells of its incidents.
//!
//! `tracer why -i` explains it, in a process of its own. So the findings are those that anybody gets
//! from the file later, and the memory that this takes goes back to the host at once.

use std::collections::VecDeque;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use log::warn;
use serde::Deserialize;
use serde_json::Value;

use super::archive::{Archive, Incident};
use super::tally::Tally;
use super::triage::{Alarm, Skip, Trigger};
use crate::base::ids::Pid;
use crate::base::keep_latest;
use crate::kernel::{sched, system};
use crate::map::Identity;
use crate::record::{Excerpt, HostFunctions, PendingCensus};

/// So many of the latest explainers are known to be ours, should a later file show them.
const KEPT_CHILDREN: usize = 16;

/// One file to save.
pub(super) struct Job {
    pub(super) excerpt: Excerpt,
    pub(super) census: PendingCensus,
    /// Each with the name of its VM.
    pub(super) cases: Vec<(Alarm, Option<Identity>)>,
}

pub(super) type Tell = Box<dyn FnMut(&Incident) -> Result<()> + Send>;

pub(super) struct Saver {
    jobs: Sender<Job>,
    thread: JoinHandle<Result<()>>,
}

struct SaverState {
    archive: Archive,
    functions: HostFunctions,
    threshold: Duration,
    tally: Tally,
    children: VecDeque<Pid>,
}

/// What matters here of the JSON of `tracer why`.
#[derive(Default, Deserialize)]
struct Answer {
    findings: Vec<Value>,
    vms: Vec<AnsweredVm>,
}

#[derive(Deserialize)]
struct AnsweredVm {
    vm: Option<String>,
    pid: Option<Pid>,
}

impl Saver {
    pub(super) fn start(
        archive: Archive,
        threshold: Duration,
        tally: Tally,
        tell: Tell,
    ) -> Result<Self> {
        let mut functions = HostFunctions::default();
        functions.refresh();
        tally.counts().disk_bytes = archive.bytes();
        let state = SaverState { archive, functions, threshold, tally, children: VecDeque::new() };
        let (jobs, queue) = mpsc::channel();
        let builder = std::thread::Builder::new().name("tracer-save".into());
        Ok(Self { jobs, thread: builder.spawn(move || state.serve(&queue, tell))? })
    }

    pub(super) fn save(&self, job: Job) {
        // If the thread has ended, `has_ended` says so next.
        let _ = self.jobs.send(job);
    }

    /// It does so by itself only if it has failed, or nobody reads what it tells.
    pub(super) fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits until all jobs are done.
    pub(super) fn finish(self) -> Result<()> {
        drop(self.jobs);
        self.thread.join().map_err(|_| anyhow!("the thread that saves incidents has crashed"))?
    }
}

impl SaverState {
    fn serve(mut self, queue: &Receiver<Job>, mut tell: Tell) -> Result<()> {
        sched::lower_priority();
        for job in queue {
            let (count, mut incidents) = (job.cases.len(), Vec::new());
            match self.save(job) {
                Ok(saved) => incidents = saved,
                Err(error) => {
                    let reason = format!("{}: {error:#}", Skip::Disk.reason());
                    (0..count).for_each(|_| self.tally.skip(Skip::Disk, &reason));
                }
            }
            self.archive.clear_unfinished();
            system::return_free_memory();
            let mut counts = self.tally.counts();
            (counts.unsaved, counts.disk_bytes) = (counts.unsaved - 1, self.archive.bytes());
            drop(counts);
            incidents.iter().try_for_each(&mut tell)?;
        }
        Ok(())
    }

    fn save(&mut self, Job { mut excerpt, census, cases }: Job) -> Result<Vec<Incident>> {
        let (first, vm) = &cases[0];
        let time = jiff::Timestamp::UNIX_EPOCH + first.time().on_wall_clock();
        let name = vm.as_ref().filter(|_| cases.len() == 1).map_or("host", |vm| &vm.name);
        let path = self.archive.begin(time, name, excerpt.likely_size())?;
        excerpt.options.extend(census.wait());
        let ours = system::own_threads().into_iter().chain(self.children.iter().copied()).collect();
        let files = excerpt.write(&path, &mut self.functions, (ours, self.archive.min_free))?;
        let answer = self.explain(&path, &first.trigger).inspect_err(|error| warn!("{error:#}"));

        let (mut vms, mut incidents) = (Vec::new(), Vec::new());
        for (case, vm) in cases {
            let incident = describe(&case, vm, answer.as_ref().unwrap_or(&Answer::default()));
            let least = self.threshold.as_nanos() as u64 / 2;
            let has_hurt =
                incident.findings.iter().any(|finding| finding["ns"].as_u64() >= Some(least));
            if case.trigger == Trigger::Backend && answer.is_ok() && !has_hurt {
                self.tally.skip(Skip::Harmless, Skip::Harmless.reason());
            } else {
                vms.push(case.vm);
                incidents.push(incident);
            }
        }
        let Some(first) = incidents.first_mut() else { return Ok(incidents) };
        let skipped = self.tally.counts().newly_skipped;
        first.skipped = skipped;
        let incidents = self.archive.keep(&files, incidents)?;
        let mut counts = self.tally.counts();
        counts.newly_skipped -= skipped;
        counts.saved += incidents.len() as u64;
        for (vm, incident) in
            vms.into_iter().zip(&incidents).filter_map(|(vm, one)| Some((vm?, one)))
        {
            *counts.incidents.entry((vm, incident.main_cause().into())).or_default() += 1;
        }
        Ok(incidents)
    }

    fn explain(&mut self, file: &Path, trigger: &Trigger) -> Result<Answer> {
        let mut why = Command::new("/proc/self/exe");
        why.arg0("tracer").args(["why", "--json", "-i"]).arg(file);
        if let Trigger::Span(name) = trigger {
            why.args([&format!("--span={name}"), "--worst=1"]);
        }
        // Ctrl-C is for us, who then wait for this.
        why.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = why.spawn().context("cannot run `tracer why`")?;
        keep_latest(&mut self.children, Pid(child.id() as i32), KEPT_CHILDREN);
        let output = child.wait_with_output()?;
        serde_json::from_slice(&output.stdout).map_err(|_| {
            let (name, said) =
                (file.file_name().unwrap_or_default(), String::from_utf8_lossy(&output.stderr));
            anyhow!("{} has no explanation ({}): {}", name.display(), output.status, said.trim())
        })
    }
}

fn describe(case: &Alarm, vm: Option<Identity>, answer: &Answer) -> Incident {
    let pid = case.vm.map(|vm| vm.process.pid);
    let is_its = |finding: &&Value| {
        let mut named = answer.vms.iter().filter(|vm| vm.vm.as_deref() == finding["vm"].as_str());
        pid.is_none() || named.any(|vm| vm.pid == pid)
    };
    let (trigger, subject) = match &case.trigger {
        Trigger::Vcpu => ("vcpu", None),
        Trigger::Backend => ("backend", None),
        Trigger::Span(name) => ("span", Some(name.clone())),
        Trigger::Event(condition) => ("event", Some(condition.clone())),
        Trigger::Signal => ("signal", None),
    };
    let is_stall = !matches!(case.trigger, Trigger::Event(_) | Trigger::Signal);
    Incident {
        time: case.time().on_wall_clock().as_micros() as f64 / 1e6,
        vmid: vm.as_ref().and_then(|vm| vm.vmid),
        vm: vm.map(|vm| vm.name),
        pid,
        file: String::new(),
        trigger: trigger.into(),
        subject,
        stall_ns: is_stall.then_some(case.lost.as_nanos() as u64),
        ended: case.is_over,
        skipped: 0,
        findings: answer.findings.iter().filter(is_its).cloned().collect(),
    }
}
