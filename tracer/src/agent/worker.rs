//! Carries a session's actions out on this machine.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use log::warn;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::task::spawn_blocking;

use super::AgentState;
use super::admission::Arrival;
use crate::base::clock::Clock;
use crate::base::ids::TraceId;
use crate::capture::{
    Capture, Checked, Pace, Purpose, ReaderPool, TaskNameFeed, Timing, merge_names, packed_symbols,
    unpack_symbols,
};
use crate::format::dat::{Compression, FileOption, Head, Version};
use crate::format::protocol::{Request, Response};
use crate::kernel::system;
use crate::kernel::tracefs::{Stats, Tracefs};
use crate::plan::{MachinePlan, Mode, Plan};
use crate::protocol::{AgentAction, Completion};
use crate::timesync;
use crate::transport::{Closer, Link, Ports, Proof};

const NOT_SET_UP: &str = "the machine is not set up";
const CANNOT_SEND: &str = "cannot send trace data";

pub(super) struct AgentWorker {
    agent: Arc<AgentState>,
    arrival: Arrival,
    /// What the data and sync connections have to show.
    proof: Option<Proof>,
    /// Of those connections.
    closers: Vec<Closer>,
    /// Resolves when the sync thread has ended.
    sync_ended: Option<oneshot::Receiver<()>>,
    recording: GuestRecording,
}

/// What a session has while it is its turn. The fields are in the order in which they must go.
#[derive(Default)]
struct GuestRecording {
    plan: Plan,
    trace_id: TraceId,
    /// The protocol and the clock, until the sync begins.
    sync: Option<(String, Clock)>,
    sync_port: Ports,
    cpus: usize,
    data_ports: Ports,
    /// The data connections, until they are written to.
    links: Vec<Link>,
    checked: Option<Checked>,
    names: Option<TaskNameFeed>,
    readers: Option<ReaderPool>,
    capture: Option<Capture>,
    turn: Option<OwnedMutexGuard<()>>,
}

impl AgentWorker {
    pub(super) fn new(agent: Arc<AgentState>, arrival: Arrival) -> Self {
        let recording = GuestRecording::default();
        Self { agent, arrival, proof: None, closers: Vec::new(), sync_ended: None, recording }
    }

    pub(super) async fn perform(&mut self, action: AgentAction) -> Result<Completion> {
        let recording = &mut self.recording;
        match action {
            AgentAction::Authenticate { takes_callback, credentials } => {
                let authentication = &self.agent.config.authentication;
                self.proof =
                    authentication.admit(self.arrival, takes_callback, credentials).await?;
            }
            AgentAction::AwaitTurn => {
                recording.turn = Some(self.agent.turn.clone().lock_owned().await)
            }
            AgentAction::OpenPorts { request, spare_cpus } => {
                return self.open_ports(&request, spare_cpus).map(Completion::Ports);
            }
            AgentAction::Describe => {
                let authenticates = self.proof.is_some();
                return spawn_blocking(move || describe(authenticates)).await?;
            }
            AgentAction::Check { stop_on, flight } => {
                recording.plan.host.is_flight = flight;
                for condition in stop_on {
                    recording.plan.host.buffers[0].stop_on.push(condition.parse()?);
                }
                let (plan, is_local) = (recording.plan.host.clone(), self.arrival.is_local());
                let checked = spawn_blocking(move || check(plan, is_local));
                recording.checked = Some(checked.await??);
            }
            AgentAction::AwaitSyncPort => self.serve_sync().await?,
            AgentAction::PackSymbols => {
                return Ok(Completion::Bytes(spawn_blocking(packed_symbols).await??));
            }
            AgentAction::SetUp { whole_file } => {
                return self.on_thread(move |recording| recording.set_up(whole_file)).await;
            }
            AgentAction::AwaitDataPorts => {
                recording.links = recording.data_ports.accept_all().await?
            }
            AgentAction::Read { once, live, linger } => {
                self.closers.extend(recording.links.iter().map(Link::closer));
                let pace = if once { Pace::ONCE } else { Pace::streaming(live) };
                self.on_thread(move |recording| recording.read(pace, linger)).await?;
            }
            AgentAction::SwitchOn => recording.capture()?.switch(true)?,
            AgentAction::Inspect { watch } => {
                if watch && let Some(cause) = recording.capture()?.fired() {
                    return Ok(Completion::Fired(cause));
                }
                recording.ensure_sending()?;
            }
            AgentAction::Report => return recording.report(),
            AgentAction::SwitchOff { watch } => {
                let fired = if watch { recording.capture()?.fired() } else { None };
                recording.capture()?.switch(false)?;
                return Ok(fired.map_or(Completion::Nothing, Completion::Fired));
            }
            AgentAction::CountSent => return Ok(Completion::Count(recording.readers()?.bytes())),
            AgentAction::AwaitDrained => {
                let readers = recording.readers()?;
                readers.finish();
                readers.ended().await;
                recording.ensure_sending()?;
                let unread = recording.capture()?.unread_stats();
                return Ok(Completion::Count(unread.iter().map(Stats::lost).sum()));
            }
            AgentAction::RenewMetadata => {
                return self.on_thread(GuestRecording::renew_metadata).await;
            }
            AgentAction::Restore { close_links } => {
                let recording = take(recording);
                if close_links {
                    self.close_links();
                }
                spawn_blocking(move || recording.restore()).await??;
            }
            AgentAction::AwaitSyncEnd => {
                if let Some(ended) = self.sync_ended.take() {
                    let _ = ended.await;
                }
            }
            AgentAction::Close => self.close_links(),
        }
        Ok(Completion::Nothing)
    }

    pub(super) fn close_links(&self) {
        self.closers.iter().for_each(Closer::close);
    }

    /// Does slow work on a thread, so that the host goes on hearing from us.
    async fn on_thread<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut GuestRecording) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut recording = take(&mut self.recording);
        let outcome;
        (outcome, self.recording) =
            spawn_blocking(move || (work(&mut recording), recording)).await?;
        outcome
    }

    fn open_ports(&mut self, request: &Request, spare_cpus: u32) -> Result<Response> {
        let recording = &mut self.recording;
        recording.plan = Plan::from_words(&request.arguments, Mode::Agent)?;
        let clock = match &recording.plan.clock {
            Some(clock) => clock.clone(),
            None => Tracefs::find()?.top().clock()?,
        };
        let open = |count| Ports::open(count, &self.agent.config.admission, self.proof.as_ref());
        let mut sync = None;
        if let Some(protocol) = timesync::choose(&request.sync_offers, &clock) {
            let (port, numbers) = open(1)?;
            sync = Some((protocol.clone(), numbers[0]));
            (recording.sync, recording.sync_port) = (Some((protocol, clock)), port);
        }
        let cpus = system::possible_cpus()?.min(spare_cpus).max(system::present_cpus()?);
        let data_ports;
        (recording.data_ports, data_ports) = open(cpus)?;
        (recording.trace_id, recording.cpus) = (system::new_trace_id(), data_ports.len());
        Ok(Response {
            trace_id: recording.trace_id,
            page_size: rustix::param::page_size() as u32,
            sync,
            data_ports,
            tracer: None,
            wants_token: matches!(self.proof, Some(Proof::Token(_))),
        })
    }

    async fn serve_sync(&mut self) -> Result<()> {
        let link = self.recording.sync_port.accept_all().await?.pop();
        let (link, (protocol, clock)) =
            link.zip(self.recording.sync.take()).context("no sync port")?;
        self.closers.push(link.closer());
        let (done, ended) = oneshot::channel();
        // A thread of its own, since it pins itself to one CPU after another.
        std::thread::Builder::new().name("tracer-sync".into()).spawn(move || {
            if let Err(error) = timesync::serve(link, &protocol, &clock) {
                warn!("clock sync has ended: {error:#}");
            }
            drop(done);
        })?;
        self.sync_ended = Some(ended);
        Ok(())
    }
}

/// A host that `is_local` may have the top-level buffer itself. Then an instance stands in for it.
fn check(mut plan: MachinePlan, is_local: bool) -> Result<Checked> {
    if is_local && Tracefs::find()?.top().obstacle().is_some() {
        plan.buffers[0].name = format!("agent-{}", std::process::id());
    }
    Checked::new(&plan, Purpose::Record)
}

fn describe(authenticates: bool) -> Result<Completion> {
    let tracefs = Tracefs::find()?;
    let mut description = tracefs.describe()?;
    description.obstacle = tracefs.top().obstacle();
    description.authenticates = authenticates;
    Ok(Completion::Bytes(serde_json::to_vec(&description)?.into()))
}

/// The host stores our one buffer as the top level, even if it is an instance.
fn fit_to_buffer(head: &mut Head, capture: &Capture) {
    if let Some(instance) = capture.instances().next() {
        head.metadata.page_size = instance.sub_buffer_size() as u32;
    }
}

impl GuestRecording {
    fn capture(&self) -> Result<&Capture> {
        self.capture.as_ref().context(NOT_SET_UP)
    }

    fn readers(&self) -> Result<&ReaderPool> {
        self.readers.as_ref().context("nothing was read")
    }

    fn set_up(&mut self, whole_file: bool) -> Result<Completion> {
        let checked = self.checked.take().context(NOT_SET_UP)?;
        let top = checked.tracefs().top();
        let capture = self.capture.insert(checked.apply(None)?);
        capture.limit_cpus(self.cpus);
        self.names = Some(capture.names());
        let mut head = capture.head()?;
        fit_to_buffer(&mut head, capture);
        head.options.push(FileOption::TraceId(self.trace_id));
        let warnings = capture.warnings.clone();
        if !whole_file {
            return Ok(Completion::Metadata {
                stream: head.encode(Version::V7(Compression::None))?,
                warnings,
            });
        }
        head.options.extend(Timing::choose(&self.plan, &top)?.options);
        head.metadata.kallsyms = unpack_symbols(&packed_symbols()?)?;
        head.metadata.cmdlines =
            merge_names(&[capture.names().news(), system::task_names()].concat());
        let stream = head.encode(self.plan.version)?;
        capture.switch(true)?;
        Ok(Completion::Metadata { stream, warnings })
    }

    fn read(&mut self, pace: Pace, linger: Option<Duration>) -> Result<()> {
        if let Some(linger) = linger {
            self.links.iter().try_for_each(|link| link.linger(linger))?;
        }
        let mut links = take(&mut self.links).into_iter();
        let open = |_, _| Ok(Box::new(links.next().context("a CPU has no port")?) as _);
        let readers = self.readers.insert(ReaderPool::new()?);
        self.capture.as_mut().context(NOT_SET_UP)?.read(readers, pace, open)
    }

    fn ensure_sending(&self) -> Result<()> {
        match self.readers.as_ref().and_then(ReaderPool::take_error) {
            Some(error) => Err(error).context(CANNOT_SEND),
            None => Ok(()),
        }
    }

    fn report(&mut self) -> Result<Completion> {
        let capture = self.capture()?;
        let stats =
            serde_json::to_vec(&[capture.stats().concat(), capture.unread_stats()].concat())?;
        Ok(Completion::Report { names: self.names.as_mut().context(NOT_SET_UP)?.news(), stats })
    }

    fn renew_metadata(&mut self) -> Result<Completion> {
        let capture = self.capture.as_mut().context(NOT_SET_UP)?;
        let Some(mut head) = capture.newer_head()? else { return Ok(Completion::Nothing) };
        fit_to_buffer(&mut head, capture);
        Ok(Completion::Bytes(head.encode(Version::default())?.into()))
    }

    /// Puts the machine back. The turn goes last.
    fn restore(mut self) -> Result<()> {
        (self.sync_port, self.data_ports, self.links) = Default::default();
        let Some(capture) = self.capture.take() else { return Ok(()) };
        let stopped = capture.switch(false);
        self.readers = None;
        capture.close();
        stopped
    }
}
