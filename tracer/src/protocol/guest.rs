//! The host's session with one guest. It follows the coordinator's phases and talks to the agent.
//! Whatever the agent does, each wait for it ends.

use std::collections::VecDeque;
use std::mem::take;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail, ensure};
use log::{debug, info, warn};

use super::received::Received;
use super::{
    Broken, ControlChannel, GuestProgress, GuestUpload, HostHandshake, RecordingPhase,
    STALL_FACTOR, TICK, Traffic,
};
use crate::format::protocol::private::{PeerNote, RecordOptions};
use crate::format::protocol::{Message, Request, Response, Token};

/// However much progress an agent makes, a step of it ends after this many times `--timeout`.
const STEP_FACTOR: u32 = 60;
/// The protocol's messages have room for 740 on vsock.
const MOST_CPUS: usize = 1024;
/// How long the data that a dead guest has sent gets to arrive.
const LAST_DATA: Duration = Duration::from_secs(1);

pub(crate) struct SessionConfig {
    pub(crate) name: String,
    pub(crate) request: Request,
    pub(crate) options: RecordOptions,
    /// `--timeout`.
    pub(crate) timeout: Duration,
    /// `--notimeout`.
    pub(crate) wait_for_metadata: bool,
    /// The guest has `-k`.
    pub(crate) keep: bool,
}

pub(crate) enum SessionInput {
    Traffic(Traffic),
    Phase(RecordingPhase),
    /// `Call`, `Connect` or `StoreMetadata` is done.
    Done,
    /// The answer to `Listen`.
    Listening(HostHandshake),
    /// An action has failed.
    Failed(Error),
    /// `StartSync`, `FinishSync` or `AbandonSync` is done. They run beside the other actions.
    Synced(Result<()>),
    /// How much has come on the data connections, and whether none is being read any more.
    Data {
        bytes: u64,
        has_ended: bool,
    },
}

pub(crate) enum SessionAction {
    /// Make the control connection.
    Call,
    /// Take the agent's calls back, until `StopListening`.
    Listen,
    StopListening,
    /// Connect to the sync port, if there is one, and then to each CPU's.
    Connect {
        port: u32,
        token: Option<Token>,
    },
    /// Do the first round, and go on syncing. Without a `protocol` there is no sync port.
    StartSync {
        protocol: Option<String>,
        cpus: usize,
    },
    /// Do the last round.
    FinishSync,
    AbandonSync,
    StoreMetadata {
        stream: Vec<u8>,
        cpus: usize,
    },
    Store(GuestUpload),
    /// Store what comes on the data connections.
    ReadData,
    /// Close the control connection, and call off the action that is under way.
    HangUp,
    /// Close the sync and data connections.
    CloseLinks,
}

/// What the session waits for, in the order in which it does.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum SessionStage {
    Call,
    AcceptPhase,
    Listener,
    Response,
    Accepted,
    SyncPort,
    DataPort,
    PreparePhase,
    Metadata,
    MetadataStored,
    FirstRound,
    StartPhase,
    Started,
    StopPhase,
    Stopped,
    ClosePhase,
    /// The last round of a flight recording, which is better without a ring's data in its way.
    RoundBeforeData,
    Closed,
    /// The agent hung up while closing, which is no failure if all its data still comes.
    DataAfterHangUp,
    FormatsStored,
    LastRound,
    // From here on the outcome is settled, and the session only clears up.
    LastData,
    Threads,
    Over,
}

#[derive(Clone, Copy, PartialEq)]
enum SyncStage {
    Off,
    Starting,
    Running,
    Ending,
}

pub(crate) struct GuestSession {
    config: SessionConfig,
    control: ControlChannel,
    handshake: HostHandshake,
    /// Its ports are taken out as they are connected.
    response: Response,
    received: Received,
    actions: VecDeque<SessionAction>,
    progress: GuestProgress,
    phase: RecordingPhase,
    sync: SyncStage,
    now: Instant,

    stage: SessionStage,
    entered: Instant,
    /// The stage fails if the agent makes no progress for this long.
    stall_limit: Option<Duration>,
    progressed: Instant,
    /// The stage is over at this time, which is no failure.
    until: Option<Instant>,
    /// The action that the stage waits for is done.
    is_done: bool,
    error: Option<Error>,

    data_bytes: u64,
    has_data_ended: bool,
    /// The user has been told that the guest is silent.
    is_silent: bool,
}

impl GuestSession {
    pub(crate) fn new(now: Instant, config: SessionConfig) -> Self {
        Self {
            config,
            control: ControlChannel::new(now, None),
            handshake: HostHandshake::default(),
            response: Response::default(),
            received: Received::default(),
            actions: [SessionAction::Call].into(),
            progress: GuestProgress::default(),
            phase: RecordingPhase::Begin,
            sync: SyncStage::Off,
            now,
            stage: SessionStage::Call,
            entered: now,
            stall_limit: None,
            progressed: now,
            until: None,
            is_done: false,
            error: None,
            data_bytes: 0,
            has_data_ended: true,
            is_silent: false,
        }
    }

    pub(crate) fn control(&self) -> &ControlChannel {
        &self.control
    }

    /// For the coordinator.
    pub(crate) fn progress(&self) -> &GuestProgress {
        &self.progress
    }

    pub(crate) fn is_over(&self) -> bool {
        self.stage == SessionStage::Over
    }

    pub(crate) fn deadline(&self) -> Instant {
        let tick = self.now + TICK;
        self.control.deadline(Some(self.until.map_or(tick, |until| until.min(tick))))
    }

    pub(crate) fn handle(&mut self, now: Instant, input: SessionInput) {
        match input {
            SessionInput::Traffic(traffic) => self.control.handle(now, traffic),
            SessionInput::Phase(phase) => self.phase = phase,
            SessionInput::Done => self.is_done = true,
            SessionInput::Listening(handshake) => {
                (self.handshake, self.is_done) = (handshake, true)
            }
            SessionInput::Failed(error) => self.error = Some(error),
            SessionInput::Synced(outcome) => {
                let is_running = self.sync == SyncStage::Starting && outcome.is_ok();
                self.sync = if is_running { SyncStage::Running } else { SyncStage::Off };
                self.error = self.error.take().or(outcome.err());
            }
            SessionInput::Data { bytes, has_ended } => {
                // Data is no substitute for the word that tracing has started.
                if bytes > self.data_bytes && self.received.started {
                    self.progressed = now;
                    self.control.heard(now);
                }
                (self.data_bytes, self.has_data_ended) = (bytes, has_ended);
            }
        }
    }

    pub(crate) fn poll(&mut self, now: Instant) -> Option<SessionAction> {
        self.now = now;
        while self.actions.is_empty() {
            if self.phase == RecordingPhase::Abandon && self.stage < SessionStage::LastData {
                self.give_up(anyhow!("it was not waited for"));
                continue;
            }
            match self.step() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.fail(error),
            }
        }
        self.actions.pop_front()
    }

    /// Returns whether anything has changed.
    fn step(&mut self) -> Result<bool> {
        use SessionStage as Stage;
        // Once all events are here, nothing that goes wrong matters.
        if self.stage < Stage::LastRound
            && let Some(error) = self.error.take()
        {
            return Err(error);
        }
        let (timeout, agent) = (self.config.timeout, self.control.peer);
        let is_due = self.until.is_some_and(|until| self.now >= until);
        let is_synced = matches!(self.sync, SyncStage::Off | SyncStage::Running);
        match self.stage {
            Stage::Call if self.is_done => {
                self.complete(RecordingPhase::Connect, Stage::AcceptPhase)
            }
            Stage::AcceptPhase if self.phase >= RecordingPhase::Accept => {
                self.act(SessionAction::Listen, Stage::Listener);
            }
            Stage::Listener if self.is_done => {
                self.handshake.send_request(&mut self.control, self.config.request.clone())?;
                self.control.limit_silence(Some(timeout));
                self.enter(Stage::Response);
            }
            Stage::Response => match self.handshake.take_response(&mut self.control)? {
                Some(response) => self.ask(response)?,
                None => return Ok(false),
            },
            Stage::Accepted if self.received.accepted || !agent.notes => {
                ensure!(self.received.cpus > 0, "it claims to have no CPU");
                match self.response.sync {
                    Some((_, port)) => self.connect(port, Stage::SyncPort),
                    None => self.connect_next()?,
                }
            }
            Stage::SyncPort | Stage::DataPort if self.is_done => self.connect_next()?,

            Stage::PreparePhase if self.phase >= RecordingPhase::Prepare => {
                self.control.tell(PeerNote::Prepare);
                let is_limited = !self.config.wait_for_metadata;
                self.control.limit_silence((is_limited && agent.beats).then_some(timeout));
                self.expect(Stage::Metadata, is_limited.then_some(agent.setup_factor));
            }
            Stage::Metadata if self.received.has_metadata => {
                let stream = take(&mut self.received.metadata);
                self.store_metadata(stream, Stage::MetadataStored);
            }
            Stage::MetadataStored if self.is_done => {
                self.actions.push_back(SessionAction::ReadData);
                self.expect(Stage::FirstRound, Some(STEP_FACTOR));
            }
            Stage::FirstRound if is_synced => {
                self.complete(RecordingPhase::Prepare, Stage::StartPhase)
            }

            Stage::StartPhase if self.phase >= RecordingPhase::Start => {
                // trace-cmd refuses `Continue` once it is tracing, which tells us just that.
                let start =
                    if agent.notes { Message::Note(PeerNote::Start) } else { Message::Continue };
                self.control.send(start);
                self.expect(Stage::Started, Some(agent.setup_factor));
            }
            Stage::Started if self.received.started => {
                // A frozen guest may come back. But the rings of a flight recording do not wait.
                self.control.limit_silence(self.config.options.flight.then_some(timeout));
                self.complete(RecordingPhase::Start, Stage::StopPhase);
            }

            Stage::StopPhase if self.phase >= RecordingPhase::Stop => {
                self.control.limit_silence(agent.beats.then_some(timeout));
                self.control.tell(PeerNote::Stop);
                self.enter(Stage::Stopped);
            }
            Stage::Stopped
                if self.received.stopped || !agent.notes || self.phase >= RecordingPhase::Close =>
            {
                self.complete(RecordingPhase::Stop, Stage::ClosePhase);
            }

            Stage::ClosePhase if self.phase >= RecordingPhase::Close => {
                if self.config.options.flight {
                    self.end_sync(SessionAction::FinishSync);
                }
                self.expect(Stage::RoundBeforeData, Some(agent.setup_factor));
            }
            Stage::RoundBeforeData if is_synced => {
                self.control.send(Message::Close);
                self.end_sync(SessionAction::FinishSync);
                self.expect(Stage::Closed, Some(agent.close_factor));
            }
            Stage::Closed if self.received.closed && self.has_data_ended => self.store_formats(),
            Stage::DataAfterHangUp if self.has_data_ended || is_due => {
                // With -k, trace-cmd's agent hangs up without a word.
                let is_excused = self.received.closed || (!agent.notes && self.config.keep);
                ensure!(is_excused && self.has_data_ended, Broken::Closed);
                self.store_formats();
            }
            Stage::FormatsStored if self.is_done => self.await_last_round(),
            Stage::LastRound if is_synced || is_due => self.hang_up(),

            Stage::LastData if self.has_data_ended || self.data_bytes == 0 || is_due => {
                // A round that is under way ends with its connection.
                self.act(SessionAction::CloseLinks, Stage::Threads);
            }
            Stage::Threads if self.sync == SyncStage::Running => {
                self.end_sync(SessionAction::AbandonSync);
            }
            Stage::Threads if is_synced && self.has_data_ended => {
                self.complete(RecordingPhase::Abandon, Stage::Over);
            }

            // These wait for the host's own work. Messages keep until that is done.
            Stage::SyncPort | Stage::DataPort | Stage::MetadataStored | Stage::FormatsStored => {
                self.control.check()?;
                return Ok(false);
            }
            // These do not depend on the control connection.
            Stage::Call | Stage::AcceptPhase | Stage::Listener | Stage::DataAfterHangUp => {
                return Ok(false);
            }
            Stage::LastRound | Stage::LastData | Stage::Threads | Stage::Over => return Ok(false),
            _ => return self.receive(),
        }
        Ok(true)
    }

    /// Takes a message if there is one, and otherwise sees whether the agent is out of time.
    fn receive(&mut self) -> Result<bool> {
        self.remark_on_silence();
        if let Some(message) = self.control.receive()? {
            let is_early = message == Message::Closed && self.phase < RecordingPhase::Close;
            ensure!(!is_early, "the agent has ended the recording");
            if self.received.add(message, self.control.peer, &self.config.name)? {
                self.progressed = self.now;
            }
            self.actions.extend(self.received.upload.take().map(SessionAction::Store));
            self.progress.fired.clone_from(&self.received.fired);
            return Ok(true);
        }
        if let Some(limit) = self.stall_limit {
            let longest = self.config.timeout * STEP_FACTOR;
            ensure!(
                self.now < self.progressed + limit,
                "it has made no progress for {} s: --timeout waits longer",
                limit.as_secs()
            );
            ensure!(
                self.now < self.entered + longest,
                "it is still not done after {} s: --timeout waits longer",
                longest.as_secs()
            );
        }
        Ok(false)
    }

    fn remark_on_silence(&mut self) {
        let SessionConfig { name, timeout, .. } = &self.config;
        let is_silent = self.control.peer.beats && self.now > self.control.last_heard + *timeout;
        if self.phase != RecordingPhase::Start || is_silent == self.is_silent {
            return;
        }
        self.is_silent = is_silent;
        if is_silent {
            warn!("{name} has been silent for {} s. The recording goes on", timeout.as_secs());
        } else {
            info!("{name} is back");
        }
    }

    /// Asks an agent that has responded whether the recording suits its machine.
    fn ask(&mut self, response: Response) -> Result<()> {
        let (agent, cpus) = (self.control.peer, response.data_ports.len());
        debug!("{}: {}'s agent, {cpus} CPUs", self.config.name, agent.program);
        ensure!(cpus <= MOST_CPUS, "it claims {cpus} CPUs, and the limit is {MOST_CPUS}");
        (self.response, self.received.cpus) = (response, cpus);
        if agent.notes {
            self.control.try_send(&Message::Note(PeerNote::Record(self.config.options.clone())))?;
        }
        if !agent.beats {
            self.control.limit_silence(None);
        }
        self.actions.push_back(SessionAction::StopListening);
        self.expect(SessionStage::Accepted, Some(agent.setup_factor));
        Ok(())
    }

    fn connect(&mut self, port: u32, stage: SessionStage) {
        let token = self.handshake.token(&self.response);
        self.act(SessionAction::Connect { port, token }, stage);
    }

    /// Connects to the next data port, or accepts the guest after the last. trace-cmd's agent waits
    /// for these connections without end, so they are made even for a refusal.
    fn connect_next(&mut self) -> Result<()> {
        if !self.response.data_ports.is_empty() {
            let port = self.response.data_ports.remove(0);
            self.connect(port, SessionStage::DataPort);
            return Ok(());
        }
        let options = &self.config.options;
        ensure!(
            self.control.peer.notes || (!options.flight && options.stop_on.is_empty()),
            "trace-cmd's agent cannot do --flight or --stop-on: run `tracer agent` in the guest"
        );
        let protocol = self.response.sync.take().map(|(protocol, _)| protocol);
        if let Some(protocol) = &protocol
            && !self.config.request.sync_offers.contains(protocol)
        {
            bail!("the agent chose the clock sync \"{protocol}\", which was not offered");
        }
        self.actions.push_back(SessionAction::StartSync { protocol, cpus: self.received.cpus });
        self.sync = SyncStage::Starting;
        self.complete(RecordingPhase::Accept, SessionStage::PreparePhase);
        Ok(())
    }

    fn store_metadata(&mut self, stream: Vec<u8>, stage: SessionStage) {
        self.act(SessionAction::StoreMetadata { stream, cpus: self.received.cpus }, stage);
    }

    fn store_formats(&mut self) {
        match self.received.formats.take() {
            Some(stream) => self.store_metadata(stream, SessionStage::FormatsStored),
            None => self.await_last_round(),
        }
    }

    /// All events are here, so a last round that never ends costs only some precision.
    fn await_last_round(&mut self) {
        self.wait_at_most(self.config.timeout * STALL_FACTOR, SessionStage::LastRound);
    }

    fn end_sync(&mut self, how: SessionAction) {
        if self.sync == SyncStage::Running {
            self.actions.push_back(how);
            self.sync = SyncStage::Ending;
        }
    }

    /// Decides what an error means at the present stage.
    fn fail(&mut self, error: Error) {
        use SessionStage as Stage;
        let has_hung_up = matches!(error.downcast_ref(), Some(Broken::Closed));
        let gives_no_reasons = !self.control.peer.notes;
        let is_setting_up = (Stage::DataPort..=Stage::FirstRound).contains(&self.stage);
        match self.stage {
            Stage::Closed if has_hung_up => {
                self.wait_at_most(self.config.timeout, Stage::DataAfterHangUp);
            }
            // trace-cmd's agent says nothing while it clears up, however long that takes.
            Stage::Closed if self.has_data_ended && gives_no_reasons => self.store_formats(),
            _ if is_setting_up && has_hung_up && gives_no_reasons => self.give_up(anyhow!(
                "trace-cmd's agent hung up, as it does on an unknown event or flag: see its messages"
            )),
            Stage::SyncPort => self.give_up(error.context("cannot reach its sync port")),
            Stage::Metadata => self.give_up(error.context("its metadata did not come")),
            _ => self.give_up(error),
        }
    }

    fn give_up(&mut self, error: Error) {
        self.progress.failure = Some((self.control.last_heard, format!("{error:#}")));
        self.hang_up();
    }

    fn hang_up(&mut self) {
        self.actions.push_back(SessionAction::HangUp);
        self.wait_at_most(LAST_DATA, SessionStage::LastData);
    }

    fn enter(&mut self, stage: SessionStage) {
        (self.stage, self.entered, self.progressed) = (stage, self.now, self.now);
        (self.stall_limit, self.until, self.is_done) = (None, None, false);
    }

    fn act(&mut self, action: SessionAction, stage: SessionStage) {
        self.actions.push_back(action);
        self.enter(stage);
    }

    fn complete(&mut self, phase: RecordingPhase, stage: SessionStage) {
        self.progress.done = phase;
        self.enter(stage);
    }

    /// Enters a stage in which the agent must make progress within `factor` times `--timeout`.
    fn expect(&mut self, stage: SessionStage, factor: Option<u32>) {
        self.enter(stage);
        self.stall_limit = factor.map(|factor| self.config.timeout * factor);
    }

    fn wait_at_most(&mut self, time: Duration, stage: SessionStage) {
        self.enter(stage);
        self.until = Some(self.now + time);
    }
}
