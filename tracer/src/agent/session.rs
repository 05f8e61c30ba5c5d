//! Serves one control connection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::{debug, info, warn};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Agent;
use super::admission::Admitted;
use super::host::{Host, shortened};
use crate::base::clock::Clock;
use crate::base::ids::TraceId;
use crate::capture::{
    Capture, Checked, Names, Pace, Pumps, Purpose, Timing, WATCH_PERIOD, merge_names,
    packed_symbols, unpack_symbols,
};
use crate::format::dat::{Compression, FileOption, Head, Version};
use crate::format::protocol::private::{BulkKind, Note, Wishes};
use crate::format::protocol::{Message, Request, Response};
use crate::kernel::system;
use crate::kernel::tracefs::{Stats, Tracefs};
use crate::plan::{Mode, Plan};
use crate::timesync;
use crate::transport::{Closer, Link, Listener, Proof};

/// How long to wait for the recording before this one to clear up.
const TURN_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the host gets task names and counters, which it would lack if this machine died.
const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// A stock host is silent while it syncs with each of its guests, and can be slow at it.
const STOCK_FACTOR: u32 = 4;
/// Up to this many, CPUs that may yet be plugged in have a data port too.
const MOST_SPARE_CPUS: u32 = 512;

pub(super) async fn serve(agent: Arc<Agent>, Admitted { mut host, request, proof }: Admitted) {
    debug!("the host asks for: {}", request.arguments.join(" "));
    let factor = if host.is_ours() { 1 } else { STOCK_FACTOR };
    let patience = agent.config.patience.map(|patience| patience * factor);
    host.conversation.set_patience(patience);
    let mut session = Session {
        host,
        proof,
        patience,
        capture: None,
        pumps: None,
        closers: Vec::new(),
        sync: None,
    };

    let turn = tokio::time::timeout(TURN_TIMEOUT, agent.turn.lock()).await;
    let outcome = match &turn {
        Ok(_) => session.run(&agent, request).await,
        Err(_) => Err(anyhow!("the agent is busy with another recording: end that first")),
    };
    if outcome.is_err() {
        session.closers.iter().for_each(Closer::close);
    }
    let restored = session.restore().await;
    drop(turn);
    match outcome.and(restored) {
        Ok(()) => session.part().await,
        Err(error) => {
            warn!("{error:#}");
            session.host.fail(&error).await;
        }
    }
    session.closers.iter().for_each(Closer::close);
}

struct Session {
    host: Host,
    /// What the data and sync connections have to show.
    proof: Option<Proof>,
    patience: Option<Duration>,
    capture: Option<Capture>,
    pumps: Option<Pumps>,
    /// Of the sync and data connections.
    closers: Vec<Closer>,
    /// Resolves when the sync thread has ended.
    sync: Option<oneshot::Receiver<()>>,
}

/// The ports of one recording.
struct Ports {
    trace_id: TraceId,
    cpus: usize,
    /// With the protocol.
    sync: Option<(String, Connections)>,
    data: Connections,
}

/// The host's connection to each of some ports. All of them accept from the start, since a
/// stranger could fill the backlog of one that waits its turn.
struct Connections(JoinSet<std::io::Result<(usize, Link)>>);

impl Connections {
    fn accept(listeners: Vec<Listener>) -> Self {
        let accept = |(index, mut listener): (usize, Listener)| async move {
            Ok((index, listener.accept().await?.into_link()?))
        };
        Self(listeners.into_iter().enumerate().map(accept).collect())
    }

    /// In the order of the ports, once the host has made them all.
    async fn all(&mut self) -> Result<Vec<Link>> {
        let mut links = BTreeMap::new();
        while let Some(accepted) = self.0.join_next().await {
            links.extend([accepted??]);
        }
        Ok(links.into_values().collect())
    }
}

impl Session {
    async fn run(&mut self, agent: &Agent, request: Request) -> Result<()> {
        let mut plan = Plan::from_words(&request.arguments, Mode::Agent)?;
        let clock = match &plan.clock {
            Some(clock) => clock.clone(),
            None => Tracefs::find()?.top().clock()?,
        };
        let mut ports = self.open_ports(agent, timesync::choose(&request.sync_offers, &clock))?;
        let wishes = if self.host.is_ours() {
            match self.host.receive().await? {
                Message::Note(Note::Record(wishes)) => wishes,
                Message::Note(Note::Describe) => return self.describe().await,
                other => bail!("the host sent {} out of turn", other.name()),
            }
        } else {
            Wishes::default()
        };
        for condition in &wishes.stop_on {
            plan.host.buffers[0].stop_on.push(condition.parse()?);
        }
        let machine = plan.host.clone();
        let checked = self.host.work(move || Checked::new(&machine, Purpose::Record)).await??;
        self.host.tell(Note::Accepted)?;
        if let Some((protocol, connection)) = ports.sync.take() {
            self.serve_sync(connection, protocol, clock).await?;
        }

        self.host.expect(Note::Prepare).await?;
        self.prepare(checked, plan, &ports).await?;
        let mut links = Some(self.host.during(ports.data.all()).await??);
        let pace = if wishes.live { Pace::LIVE } else { Pace::STEADY };
        if let Some(links) = links.take_if(|_| !wishes.flight) {
            self.read(links, pace).await?;
        }
        self.host.expect(Note::Start).await?;
        self.capture()?.switch(true)?;
        self.host.tell(Note::Started)?;
        info!("recording");

        let mut names = self.capture()?.names();
        self.record(&wishes, &mut names).await?;
        self.capture()?.switch(false)?;
        if let Some(links) = links {
            self.read(links, Pace::ONCE).await?;
        }
        self.drain().await?;
        let unread: u64 = self.capture()?.unread_stats().iter().map(Stats::lost).sum();
        if unread > 0 {
            let text = format!(
                "{unread} events are lost: their CPUs were plugged in after the start, and had no \
                 connection to the host"
            );
            warn!("{text}");
            self.host.tell(Note::Warning { text })?;
        }
        if self.host.is_ours() {
            self.report(&mut names)?;
            if let Some(head) = self.with_capture(Capture::newer_head).await? {
                self.host
                    .conversation
                    .send_bulk(BulkKind::Formats, &head.encode(Version::default())?)?;
            }
        }
        info!("finished");
        Ok(())
    }

    fn capture(&self) -> Result<&Capture> {
        self.capture.as_ref().context("the machine is not set up")
    }

    /// Does slow work with the capture, while the host goes on hearing from us.
    async fn with_capture<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Capture) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut capture = self.capture.take().context("the machine is not set up")?;
        let (outcome, capture) = self.host.work(move || (work(&mut capture), capture)).await?;
        self.capture = Some(capture);
        outcome
    }

    fn open_ports(&mut self, agent: &Agent, protocol: Option<String>) -> Result<Ports> {
        let listen = || {
            Listener::bind(&agent.config.admission, self.proof.clone(), None)
                .context("cannot open a port")
        };
        let sync = protocol.map(|protocol| anyhow::Ok((protocol, listen()?))).transpose()?;
        // A stock host drops its whole `kvm` sync if it finds no vCPU for one of the ports.
        let spare = if self.host.is_ours() { MOST_SPARE_CPUS } else { 0 };
        let count = system::possible_cpus()?.min(spare).max(system::present_cpus()?);
        let listeners = (0..count).map(|_| listen()).collect::<Result<Vec<_>>>()?;
        let (trace_id, cpus) = (system::new_trace_id(), listeners.len());
        self.host.respond(Response {
            trace_id,
            page_size: rustix::param::page_size() as u32,
            sync: sync
                .as_ref()
                .map(|(name, listener)| anyhow::Ok((name.clone(), listener.port()?)))
                .transpose()?,
            data_ports: listeners.iter().map(Listener::port).collect::<Result<_, _>>()?,
            tracer: None,
            wants_token: matches!(self.proof, Some(Proof::Token(_))),
        })?;
        let sync = sync.map(|(protocol, listener)| (protocol, Connections::accept(vec![listener])));
        Ok(Ports { trace_id, cpus, sync, data: Connections::accept(listeners) })
    }

    async fn describe(&mut self) -> Result<()> {
        let authenticates = self.proof.is_some();
        let describe = move || {
            let tracefs = Tracefs::find()?;
            let (top, mut description) = (tracefs.top(), tracefs.describe()?);
            description.obstacle = top.obstacle();
            description.authenticates = authenticates;
            anyhow::Ok(serde_json::to_vec(&description)?)
        };
        let description = self.host.work(describe).await??;
        Ok(self.host.conversation.send_bulk(BulkKind::Description, &description)?)
    }

    async fn serve_sync(
        &mut self,
        mut connection: Connections,
        protocol: String,
        clock: Clock,
    ) -> Result<()> {
        let link = self.host.during(connection.all()).await??.pop().context("no sync port")?;
        self.closers.push(link.closer());
        let (done, ended) = oneshot::channel();
        // A thread of its own, since it pins itself to one CPU after another.
        std::thread::Builder::new().name("tracer-sync".into()).spawn(move || {
            if let Err(error) = timesync::serve(link, &protocol, &clock) {
                warn!("clock sync has ended: {error:#}");
            }
            drop(done);
        })?;
        self.sync = Some(ended);
        Ok(())
    }

    /// Sets the machine up, and sends the metadata.
    async fn prepare(&mut self, checked: Checked, plan: Plan, ports: &Ports) -> Result<()> {
        let (trace_id, cpus, is_ours) = (ports.trace_id, ports.cpus, self.host.is_ours());
        if is_ours {
            // Apart from the rest, because they are compressed already. They travel meanwhile.
            let symbols = self.host.work(packed_symbols).await??;
            self.host.conversation.send_bulk(BulkKind::Symbols, &symbols)?;
        }
        let top = checked.tracefs().top();
        self.capture = Some(self.host.work(move || checked.apply(None)).await??);
        let describe = move |capture: &mut Capture| {
            capture.limit_cpus(cpus);
            let mut head: Head = capture.head()?;
            head.options.push(FileOption::TraceId(trace_id));
            if is_ours {
                return Ok((
                    head.encode(Version::V7(Compression::None))?,
                    capture.warnings.clone(),
                ));
            }
            // A stock host takes no metadata later, and takes this as a sign that tracing is on.
            head.options.extend(Timing::choose(&plan, &top)?.options);
            head.metadata.kallsyms = unpack_symbols(&packed_symbols()?)?;
            head.metadata.cmdlines =
                merge_names(&[capture.names().news(), system::task_names()].concat());
            let stream = head.encode(plan.version)?;
            capture.switch(true)?;
            Ok((stream, capture.warnings.clone()))
        };
        let (stream, warnings) = self.with_capture(describe).await?;
        for text in warnings {
            warn!("{text}");
            self.host.tell(Note::Warning { text: shortened(&text) })?;
        }
        self.host.send_metadata(&stream).await
    }

    async fn read(&mut self, links: Vec<Link>, pace: Pace) -> Result<()> {
        for link in &links {
            self.closers.push(link.closer());
            if !self.host.is_ours() {
                // A stock host stops reading when it is told that we are done.
                link.linger(TURN_TIMEOUT)?;
            }
        }
        let mut links = links.into_iter();
        let mut pumps = Pumps::new()?;
        let start = move |capture: &mut Capture| {
            let open = |_, _| Ok(Box::new(links.next().context("a CPU has no port")?) as _);
            let outcome = capture.read(&mut pumps, pace, open);
            Ok((pumps, outcome))
        };
        let (pumps, outcome) = self.with_capture(start).await?;
        self.pumps = Some(pumps);
        outcome
    }

    /// Runs until the host closes the recording.
    async fn record(&mut self, wishes: &Wishes, names: &mut Names) -> Result<()> {
        let is_ours = self.host.is_ours();
        if !is_ours {
            self.host.conversation.set_patience(None);
        }
        let (mut watching, mut reported) = (wishes.watch, Instant::now());
        loop {
            let period = if watching { WATCH_PERIOD } else { REPORT_PERIOD };
            let wait = period.min(REPORT_PERIOD.saturating_sub(reported.elapsed()));
            match tokio::time::timeout(wait, self.host.receive()).await.ok().transpose()? {
                Some(Message::Close) => return Ok(()),
                Some(Message::Note(Note::Stop)) if is_ours => {
                    self.watch(&mut watching)?;
                    watching = false;
                    self.capture()?.switch(false)?;
                    self.host.tell(Note::Stopped)?;
                }
                Some(Message::NotSupported) | None => {}
                Some(_) if self.host.conversation.is_idle() => {
                    self.host.conversation.send(Message::NotSupported)?
                }
                Some(_) => {}
            }
            self.watch(&mut watching)?;
            if let Some(error) = self.pumps.as_ref().and_then(Pumps::take_error) {
                bail!("cannot send trace data: {error}");
            }
            if reported.elapsed() >= REPORT_PERIOD {
                reported = Instant::now();
                if is_ours && !wishes.flight && self.host.conversation.is_idle() {
                    self.report(names)?;
                }
            }
        }
    }

    /// Tells the host, once, that tracing has gone off.
    fn watch(&mut self, watching: &mut bool) -> Result<()> {
        if let Some(cause) = watching.then(|| self.capture.as_ref()?.fired()).flatten() {
            *watching = false;
            self.host.tell(Note::Fired { cause: shortened(&cause) })?;
        }
        Ok(())
    }

    fn report(&mut self, names: &mut Names) -> Result<()> {
        let capture = self.capture()?;
        let stats =
            serde_json::to_vec(&[capture.stats().concat(), capture.unread_stats()].concat())?;
        self.host.conversation.send_bulk(BulkKind::Names, &names.news())?;
        Ok(self.host.conversation.send_bulk(BulkKind::Stats, &stats)?)
    }

    /// Sends the rest of the events, for as long as the host takes them.
    async fn drain(&mut self) -> Result<()> {
        let pumps = self.pumps.as_ref().context("nothing was read")?;
        pumps.finish();
        loop {
            let before = pumps.bytes();
            let limit = self.patience.unwrap_or(Duration::MAX);
            match tokio::time::timeout(limit, self.host.during(pumps.ended())).await {
                Ok(ended) => break ended?,
                Err(_) => ensure!(pumps.bytes() > before, "the host takes no more data"),
            }
        }
        pumps.take_error().map_or(Ok(()), |error| Err(error).context("cannot send trace data"))
    }

    /// Puts the machine back.
    async fn restore(&mut self) -> Result<()> {
        let (capture, pumps) = (self.capture.take(), self.pumps.take());
        let restore = move || {
            let stopped = capture.as_ref().map(|capture| capture.switch(false));
            drop(pumps);
            capture.into_iter().for_each(Capture::close);
            stopped.unwrap_or(Ok(()))
        };
        self.host.work(restore).await?
    }

    /// Says that we are done. The last round of the sync may come after that.
    async fn part(&mut self) {
        let _ = self.host.conversation.send(Message::Closed);
        self.host.conversation.set_patience(self.patience);
        // The host hangs up when it has all that it wants.
        while self.host.receive().await.is_ok() {}
        if let Some(sync) = self.sync.take() {
            let _ = tokio::time::timeout(TURN_TIMEOUT, sync).await;
        }
    }
}
