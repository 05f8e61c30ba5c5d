//! One guest's clock sync, whose blocking steps run beside its session.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::RecordingContext;
use crate::base::ids::{Cpu, Pid, TraceId};
use crate::format::dat::{self, FileOption};
use crate::kernel::probes::Probes;
use crate::record::job::Job;
use crate::record::store::{HOST, MachineStore, OptionGroup, StorePart};
use crate::timesync::{Outcome, Session, Setup};
use crate::transport::Link;

/// Stores what the sync finds out about a guest.
#[derive(Clone)]
pub(super) struct SyncWriter {
    pub(super) store: MachineStore,
    pub(super) name: String,
    pub(super) trace_id: TraceId,
}

impl SyncWriter {
    fn put_map(&self, outcome: &Outcome) {
        // trace-cmd cannot take a CPU without an entry, so only those at the end can be left out.
        // Nor can it take guests without any entry.
        let last = outcome.threads.iter().rposition(Option::is_some).unwrap_or(0);
        let threads = outcome.threads.iter().take(last + 1).map(|thread| thread.unwrap_or(Pid(-1)));
        let vcpus = (0..).map(Cpu).zip(threads).collect();
        let guest = dat::GuestOption { name: self.name.clone(), trace_id: self.trace_id, vcpus };
        let group = OptionGroup::Guest(self.store.machine);
        self.store.of(HOST).put(StorePart::Options(group, vec![FileOption::Guest(guest)]));
    }

    fn put(&self, outcome: &Outcome) {
        self.put_map(outcome);
        let shift = outcome.time_shift.clone().map(FileOption::TimeShift);
        let options = shift.into_iter().chain(outcome.report.as_ref().map(FileOption::private));
        self.store.put(StorePart::Options(OptionGroup::Sync, options.collect()));
        self.store.put(StorePart::Remark(outcome.describe()));
    }
}

pub(super) struct GuestSync {
    writer: SyncWriter,
    /// The start, which gives the session, or the end.
    job: Job<Result<Option<Session>>>,
    session: Option<Session>,
    is_abandoned: Arc<AtomicBool>,
}

impl GuestSync {
    pub(super) fn new(writer: SyncWriter) -> Self {
        Self { writer, job: Job::none(), session: None, is_abandoned: Arc::default() }
    }

    /// Begins the first round. `port` is the protocol that the agent chose, and its connection.
    pub(super) fn start(
        &mut self,
        context: Arc<RecordingContext>,
        port: Option<(String, Link)>,
        cpus: usize,
        vmm: Option<Pid>,
    ) {
        let (writer, is_abandoned) = (self.writer.clone(), self.is_abandoned.clone());
        writer.put(&Outcome { threads: vec![None; cpus], ..Outcome::default() });
        let (protocol, link) = port.unzip();
        let started = spawn_blocking(move || {
            let setup = Setup {
                probes: context.probes.get_or_init(Probes::load).clone(),
                name: writer.name.clone(),
                protocol,
                choice: context.plan.sync,
                clock: context.timing.clock.clone(),
                tsc: context.timing.tsc,
                guest_cpus: cpus as u32,
                vmm,
                host_id: context.host_id,
                interval: context.plan.sync_interval,
                timeout: context.plan.timeout,
                is_abandoned,
                on_update: Box::new(move |outcome| writer.put(outcome)),
            };
            Session::start(link, setup)
        });
        self.job = Job::new(async { started.await?.map(Some) });
    }

    /// Begins the end: `Session::finish` or `Session::abandon`.
    pub(super) fn end(&mut self, how: fn(Session) -> Outcome) {
        let (session, writer) = (self.session.take(), self.writer.clone());
        let ended = spawn_blocking(move || session.map(|session| writer.put(&how(session))));
        self.job = Job::new(async { Ok(ended.await.map(|_| None)?) });
    }

    /// Waits for the start or the end. Dropping this future loses nothing.
    pub(super) async fn done(&mut self) -> Result<()> {
        self.session = self.job.done().await?;
        Ok(())
    }

    /// The guest is about to be cut off, and the sync's complaints about that would bury the cause.
    pub(super) fn silence(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }
}
