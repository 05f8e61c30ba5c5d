//! One guest's part of a recording: a task that follows the conductor's phases, and talks to the
//! agent, ours or stock. Whatever the agent does, each wait here ends.

mod clock;
mod inbox;
mod metadata;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::{debug, info, warn};
use tokio::sync::watch;

use super::contact::{Call, Contact, SLOW, dial};
use super::store::Shelf;
use crate::base::ids::{Cpu, Pid, TraceId};
use crate::capture::{Pumps, Timing};
use crate::format::protocol::private::{Note, Wishes};
use crate::format::protocol::{Message, Request, Response, Token};
use crate::kernel::probes::Probes;
use crate::kernel::system;
use crate::plan::{GuestPlan, Plan};
use crate::timesync::{self, Session};
use crate::transport::{Broken, Closer, Conversation, Endpoint, Link};
use clock::{Clerk, ClockSync, Terms};
use inbox::Inbox;

/// A stock agent shows no sign of life while it builds its metadata. It gets this many times
/// `--timeout` for that.
const STOCK_SETUP: u32 = 3;
/// However much progress an agent makes, a step of it ends after this many.
const LONGEST: u32 = 60;
/// The protocol's messages have room for 740 on vsock.
const MOST_CPUS: usize = 1024;
const TICK: Duration = Duration::from_millis(200);
/// How long the data that a dead guest has sent gets to arrive.
const LAST_DATA: Duration = Duration::from_secs(1);

/// The steps of a recording, which all machines take together.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Phase {
    #[default]
    Begin,
    /// No agent is asked for anything before all have been reached.
    Connect,
    /// Everybody checks their flags, and changes nothing.
    Accept,
    Prepare,
    Start,
    Stop,
    /// The rest of the data comes in.
    Close,
    /// Nobody is waited for any more.
    Abandon,
}

/// How far a guest has got.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Standing {
    /// The last phase that it has completed. `Abandon` once its task is over.
    pub(super) done: Phase,
    /// Why its tracing has gone off.
    pub(super) fired: Option<String>,
    /// When it was last heard from, and what went wrong.
    pub(super) failure: Option<(Instant, String)>,
    pub(super) bytes: u64,
    pub(super) lost: u64,
}

/// What the guests of a recording share.
pub(super) struct Common {
    pub(super) plan: Plan,
    pub(super) timing: Timing,
    pub(super) host_id: TraceId,
    /// Somebody is watching.
    pub(super) live: bool,
    pub(super) probes: OnceLock<Arc<Probes>>,
    pub(super) phase: watch::Sender<Phase>,
    pub(super) standings: watch::Sender<Vec<Standing>>,
}

struct Guest {
    common: Arc<Common>,
    /// Its position among the guests.
    index: usize,
    name: String,
    shelf: Shelf,
    trace_id: TraceId,
    endpoint: Endpoint,
    token: Option<Token>,
    conversation: Conversation,
    phase: watch::Receiver<Phase>,
    inbox: Inbox,
    sync: ClockSync,
    /// The data connections, until they are read.
    links: Vec<Link>,
    closers: Vec<Closer>,
    pumps: Pumps,
    /// The data so far, and when the agent last made progress.
    progress: (u64, Instant),
    is_hushed: bool,
}

/// Runs one guest's part to its end.
pub(super) async fn run(common: Arc<Common>, index: usize, contact: Contact, shelf: Shelf) {
    let stand = |change: &dyn Fn(&mut Standing)| {
        common.standings.send_modify(|all| change(&mut all[index]))
    };
    let mut phase = common.phase.subscribe();
    let mut guest = None;
    let follow = async {
        let mut call = contact.call().await?;
        stand(&|standing| standing.done = Phase::Connect);
        common.phase.subscribe().wait_for(|&phase| phase >= Phase::Accept).await?;
        let response = call.open(request(&common, index)).await?;
        let guest = guest.insert(Guest::new(common.clone(), index, call, shelf)?);
        guest.accept(response, contact.vmm).await?;
        guest.follow().await
    };
    let outcome = tokio::select! {
        outcome = follow => outcome,
        _ = phase.wait_for(|&phase| phase == Phase::Abandon) => Err(anyhow!("it was not waited for")),
    };
    if let Err(error) = &outcome {
        let heard = guest
            .as_ref()
            .map_or_else(Instant::now, |guest: &Guest| guest.conversation.last_heard());
        stand(&|standing| standing.failure = Some((heard, format!("{error:#}"))));
    }
    // A failure in the set-up ends the run, and the conductor has the first word on that.
    let _ = phase.wait_for(|&phase| phase >= Phase::Start).await;
    if let Some(guest) = guest {
        guest.wind_up().await;
    }
    stand(&|standing| standing.done = Phase::Abandon);
}

fn request(common: &Common, index: usize) -> Request {
    let clock = &common.timing.clock;
    let flags = common.plan.guests[index].arguments.iter().cloned();
    Request {
        trace_id: common.host_id,
        arguments: ["-C".into(), clock.to_string()].into_iter().chain(flags).collect(),
        sync_offers: timesync::offer(common.plan.sync, clock),
        ..Request::default()
    }
}

impl Guest {
    fn new(common: Arc<Common>, index: usize, call: Call, shelf: Shelf) -> Result<Self> {
        Ok(Self {
            name: common.plan.guests[index].name.clone(),
            phase: common.phase.subscribe(),
            common,
            index,
            shelf,
            // The id that the agent names could be another guest's.
            trace_id: system::new_trace_id(),
            endpoint: call.endpoint,
            token: call.token,
            conversation: call.conversation,
            inbox: Inbox::default(),
            sync: ClockSync::default(),
            links: Vec::new(),
            closers: Vec::new(),
            pumps: Pumps::new()?,
            progress: (0, Instant::now()),
            is_hushed: false,
        })
    }

    fn plan(&self) -> &GuestPlan {
        &self.common.plan.guests[self.index]
    }

    fn stand(&self, change: impl FnOnce(&mut Standing)) {
        self.common.standings.send_if_modified(|all| {
            let before = all[self.index].clone();
            change(&mut all[self.index]);
            all[self.index] != before
        });
    }

    /// Sends a note, unless the agent is a stock one.
    fn tell(&mut self, note: Note) -> Result<()> {
        if self.inbox.is_ours {
            self.conversation.send_note(note)?;
        }
        Ok(())
    }

    async fn accept(&mut self, response: Response, vmm: Option<Pid>) -> Result<()> {
        let (common, cpus) = (self.common.clone(), response.data_ports.len());
        self.inbox.is_ours = response.tracer.is_some();
        self.inbox.cpus = cpus;
        debug!(
            "{}: {} agent, {cpus} CPUs",
            self.name,
            if self.inbox.is_ours { "tracer's" } else { "trace-cmd's" }
        );
        ensure!(cpus <= MOST_CPUS, "it claims {cpus} CPUs, and the limit is {MOST_CPUS}");
        let stop_on: Vec<_> = self
            .plan()
            .machine
            .buffers
            .iter()
            .flat_map(|b| &b.stop_on)
            .map(ToString::to_string)
            .collect();
        let needs_ours = common.plan.flight || !stop_on.is_empty();
        let (flight, watch) = (common.plan.flight, common.plan.is_triggered());
        self.tell(Note::Record(Wishes { flight, live: common.live, watch, stop_on }))?;
        if self.inbox.is_ours {
            self.expect(|guest| guest.inbox.accepted).await?;
        } else {
            self.conversation.set_patience(None);
        }
        ensure!(cpus > 0, "it claims to have no CPU");

        // A stock agent waits for these without end, so they are made even for a refusal.
        let (protocol, port) = response.sync.unzip();
        let link = match port {
            Some(port) => Some(self.connect(port).await.context("cannot reach its sync port")?),
            None => None,
        };
        for port in response.data_ports {
            let link = self.connect(port).await.map_err(|error| self.blame_flags(error))?;
            self.links.push(link);
        }
        ensure!(
            self.inbox.is_ours || !needs_ours,
            "trace-cmd's agent cannot do --flight or --stop-on: run `tracer agent` in the guest"
        );
        let offers = timesync::offer(common.plan.sync, &common.timing.clock);
        if let Some(protocol) = protocol.as_ref().filter(|&name| !offers.contains(name)) {
            bail!("the agent chose the clock sync \"{protocol}\", which was not offered");
        }
        let clerk =
            Clerk { shelf: self.shelf.clone(), name: self.name.clone(), trace_id: self.trace_id };
        self.sync.begin(common, clerk, Terms { link, protocol, guest_cpus: cpus as u32, vmm });
        Ok(())
    }

    async fn connect(&mut self, port: u32) -> Result<Link> {
        let dialling = async {
            let mut stream = dial(&self.endpoint, port, self.common.plan.timeout).await?;
            if let Some(token) = &self.token {
                stream.send_token(token).await?;
            }
            std::io::Result::Ok(stream)
        };
        let stream = self.conversation.during(dialling).await?;
        let link =
            stream.with_context(|| format!("cannot connect to its port {port}"))?.into_link()?;
        self.closers.push(link.closer());
        Ok(link)
    }

    /// A stock agent just hangs up on flags that it does not like.
    fn blame_flags(&self, error: anyhow::Error) -> anyhow::Error {
        if self.inbox.is_ours || !matches!(error.downcast_ref(), Some(Broken::Closed)) {
            return error;
        }
        anyhow!(
            "trace-cmd's agent hung up, as it does on an unknown event or flag: see its messages"
        )
    }

    async fn follow(&mut self) -> Result<()> {
        let (timeout, flight) = (self.common.plan.timeout, self.common.plan.flight);
        self.pass(Phase::Accept, Phase::Prepare).await.map_err(|error| self.blame_flags(error))?;
        self.prepare().await.map_err(|error| self.blame_flags(error))?;
        self.pass(Phase::Prepare, Phase::Start).await?;
        let start = if self.inbox.is_ours { Message::Note(Note::Start) } else { Message::Continue };
        self.conversation.send(start)?;
        self.expect(|guest| guest.inbox.started).await?;

        // A frozen guest may come back. But the rings of a flight recording do not wait for that.
        self.conversation.set_patience(flight.then_some(timeout));
        self.pass(Phase::Start, Phase::Stop).await?;
        self.conversation.set_patience(self.inbox.is_ours.then_some(timeout));
        self.tell(Note::Stop)?;
        self.wait(|guest| !guest.inbox.is_ours || guest.inbox.stopped || guest.is_in(Phase::Close))
            .await?;
        self.pass(Phase::Stop, Phase::Close).await?;
        self.close().await
    }

    async fn prepare(&mut self) -> Result<()> {
        self.tell(Note::Prepare)?;
        let plan = &self.common.plan;
        let factor = if self.inbox.is_ours { SLOW } else { STOCK_SETUP };
        let patience = (!plan.wait_for_metadata).then_some(plan.timeout * factor);
        self.conversation.set_patience(patience.and(self.inbox.is_ours.then_some(plan.timeout)));
        self.expect_within(patience, |guest| guest.inbox.has_metadata)
            .await
            .context("its metadata did not come")?;
        let stream = std::mem::take(&mut self.inbox.metadata);
        let page_size = self.describe(stream).await?;
        for (cpu, link) in (0..).map(Cpu).zip(std::mem::take(&mut self.links)) {
            let sink = self.shelf.sink(0, cpu, page_size)?;
            self.pumps.spawn(format!("tracer-guest{}", self.index), move |pump| {
                pump.receive(link, sink, page_size)
            })?;
        }
        self.expect_within(Some(self.common.plan.timeout * LONGEST), |guest| {
            guest.sync.is_settled()
        })
        .await
    }

    /// Stores the start of the guest's file, and returns the size of its sub-buffers.
    async fn describe(&mut self, stream: Vec<u8>) -> Result<usize> {
        let (common, trace_id, cpus) = (self.common.clone(), self.trace_id, self.inbox.cpus);
        let shelf = self.shelf.clone();
        let work = tokio::task::spawn_blocking(move || {
            metadata::store(&stream, &common.timing, trace_id, cpus, &shelf)
        });
        self.conversation.during(work).await??
    }

    async fn close(&mut self) -> Result<()> {
        let (timeout, is_ours) = (self.common.plan.timeout, self.inbox.is_ours);
        // The last round is better without a whole ring's data in its way.
        if self.common.plan.flight {
            self.sync.end(Session::finish);
            self.expect(|guest| guest.sync.is_settled()).await?;
        }
        self.conversation.send(Message::Close)?;
        self.sync.end(Session::finish);
        let patience = if is_ours { timeout * SLOW } else { timeout };
        let closed = self
            .expect_within(Some(patience), |guest| guest.inbox.closed && guest.pumps.have_ended())
            .await;
        if let Err(error) = closed {
            // A stock agent says nothing while it clears up, nor after that if it was given -k.
            let has_hung_up = matches!(error.downcast_ref(), Some(Broken::Closed));
            let is_excused = !is_ours && (!has_hung_up || self.plan().machine.keep);
            if has_hung_up {
                let _ = tokio::time::timeout(timeout, self.pumps.ended()).await;
            }
            if !((is_excused || self.inbox.closed) && self.pumps.have_ended()) {
                return Err(error);
            }
        }
        if let Some(stream) = self.inbox.formats.take() {
            self.describe(stream).await?;
        }
        // All its events are here, so a last round that never ends costs only some precision.
        let round = tokio::time::timeout(timeout * SLOW, self.sync.settled());
        tokio::pin!(round);
        if self.conversation.during(&mut round).await.is_err() {
            let _ = round.await;
        }
        Ok(())
    }

    async fn wind_up(mut self) {
        self.inbox.put_stats(&self.shelf);
        drop(self.conversation);
        if self.pumps.bytes() > 0 {
            let _ = tokio::time::timeout(LAST_DATA, self.pumps.ended()).await;
        }
        self.closers.iter().for_each(Closer::close);
        // A round that is under way ends now that its connection has.
        let _ = self.sync.settled().await;
        self.sync.end(Session::abandon);
        let _ = self.sync.settled().await;
        self.pumps.ended().await;
        if let Some(error) = self.pumps.take_error() {
            self.shelf.fail(error);
        }
    }

    fn is_in(&self, phase: Phase) -> bool {
        *self.phase.borrow() >= phase
    }

    /// Reports a phase as `done`, and waits for the conductor to call the `next`.
    async fn pass(&mut self, done: Phase, next: Phase) -> Result<()> {
        self.stand(|standing| standing.done = done);
        self.wait(|guest| guest.is_in(next)).await
    }

    async fn wait(&mut self, until: impl Fn(&Self) -> bool) -> Result<()> {
        self.expect_within(None, until).await
    }

    /// Waits for something that is up to the agent.
    async fn expect(&mut self, until: impl Fn(&Self) -> bool) -> Result<()> {
        let factor = if self.inbox.is_ours { SLOW } else { STOCK_SETUP };
        self.expect_within(Some(self.common.plan.timeout * factor), until).await
    }

    /// Keeps all going until a condition holds, or the agent has made no progress for `patience`.
    async fn expect_within(
        &mut self,
        patience: Option<Duration>,
        until: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        let (began, longest) = (Instant::now(), self.common.plan.timeout * LONGEST);
        self.progress.1 = began;
        while !until(self) {
            self.step().await?;
            if let Some(patience) = patience.filter(|_| !until(self)) {
                ensure!(
                    self.progress.1.elapsed() < patience,
                    "it has made no progress for {} s: --timeout waits longer",
                    patience.as_secs()
                );
                ensure!(
                    began.elapsed() < longest,
                    "it is still not done after {} s: --timeout waits longer",
                    longest.as_secs()
                );
            }
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<()> {
        let (is_syncing, is_receiving) = (!self.sync.is_settled(), !self.pumps.have_ended());
        tokio::select! {
            message = self.conversation.receive() => {
                let message = message?;
                ensure!(message != Message::Closed || self.is_in(Phase::Close), "the agent has ended the recording");
                if self.inbox.take(message, &self.name, &self.shelf)? {
                    self.progress.1 = Instant::now();
                }
            }
            settled = self.sync.settled(), if is_syncing => settled?,
            () = self.pumps.ended(), if is_receiving => {}
            _ = self.phase.changed() => {}
            () = tokio::time::sleep(TICK) => {}
        }
        let bytes = self.pumps.bytes();
        // Data is no substitute for the word that tracing has started.
        if bytes > self.progress.0 && self.inbox.started {
            self.progress = (bytes, Instant::now());
            self.conversation.heard();
        }
        if let Some(error) = self.pumps.take_error() {
            self.shelf.fail(error);
        }
        self.remark_on_silence();
        let (lost, fired) = (self.inbox.lost(), &self.inbox.fired);
        self.stand(|standing| {
            (standing.bytes, standing.lost, standing.fired) = (bytes, lost, fired.clone())
        });
        Ok(())
    }

    fn remark_on_silence(&mut self) {
        let timeout = self.common.plan.timeout;
        let is_silent = self.inbox.is_ours && self.conversation.last_heard().elapsed() > timeout;
        if *self.phase.borrow() == Phase::Start
            && std::mem::replace(&mut self.is_hushed, is_silent) != is_silent
        {
            if is_silent {
                warn!(
                    "{} has been silent for {} s. The recording goes on",
                    self.name,
                    timeout.as_secs()
                );
            } else {
                info!("{} is back", self.name);
            }
        }
    }
}
