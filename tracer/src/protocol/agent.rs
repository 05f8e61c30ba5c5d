//! An agent's session with one host. Once it has had its turn, every way out leads through
//! [`AgentAction::Restore`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use log::{debug, info, warn};

use super::capabilities::Capabilities;
use super::{ControlChannel, Traffic, WATCH_PERIOD};
use crate::format::dat::MAGIC;
use crate::format::protocol::private::{BulkKind, PeerNote, RecordOptions};
use crate::format::protocol::{Credentials, MAX_PIECE, Message, Request, Response};

/// A host sends its request at once.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for the recording before this one to clear up.
const TURN_TIMEOUT: Duration = Duration::from_secs(5);
/// trace-cmd gives up after 5 s without metadata.
const TRICKLE_PERIOD: Duration = Duration::from_secs(3);
/// How often the host gets task names and counters, which it would lack if this machine died.
const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// How long the last data gets to arrive at a host that does not wait for it, and how long the
/// sync gets to end.
const LINGER: Duration = Duration::from_secs(5);
/// How long our last words get to arrive.
const FAREWELL: Duration = Duration::from_secs(2);
const GONE: &str = "the host has gone";

pub(crate) enum AgentInput {
    Traffic(Traffic),
    /// The last action is done.
    Done(Result<Completion>),
    /// The agent is to end.
    Stop,
}

/// There is one at a time. Those that are named `Await` are called off by the next action, and all
/// others run to their end whatever becomes of the host.
pub(crate) enum AgentAction {
    /// Have the host prove who it is.
    Authenticate {
        takes_callback: bool,
        credentials: Option<Credentials>,
    },
    /// Wait until no other session has the machine. The host is no stranger any more.
    AwaitTurn,
    /// Parse the flags, and listen. Gives `Ports`.
    OpenPorts {
        request: Request,
        spare_cpus: u32,
    },
    /// Gives `Bytes`: what this machine can trace.
    Describe,
    /// Hold the flags against the machine, and change nothing.
    Check {
        stop_on: Vec<String>,
        flight: bool,
    },
    /// Take the host's connection, and serve the clock sync on it from then on.
    AwaitSyncPort,
    /// Gives `Bytes`: the kernel's symbols.
    PackSymbols,
    /// Set the machine up. Gives `Metadata`. If that is to be a `whole_file`'s, tracing goes on too,
    /// since the host takes it as a sign of that.
    SetUp {
        whole_file: bool,
    },
    AwaitDataPorts,
    /// Send the rings' events: as they come, or `once` if tracing is over.
    Read {
        once: bool,
        live: bool,
        linger: Option<Duration>,
    },
    SwitchOn,
    /// Fails if events cannot be sent. With `watch`, it gives `Fired` if tracing has gone off.
    Inspect {
        watch: bool,
    },
    /// Gives `Report`.
    Report,
    /// With `watch`, it gives `Fired` if tracing was off already.
    SwitchOff {
        watch: bool,
    },
    /// Gives `Count`: the bytes of events that have been sent.
    CountSent,
    /// Send the rest. Gives `Count`: the events of CPUs that had no port.
    AwaitDrained,
    /// Gives `Bytes` of new metadata, if more events have been enabled.
    RenewMetadata,
    /// Put the machine back, and give up the turn. First close the other connections, if `close_links`.
    Restore {
        close_links: bool,
    },
    AwaitSyncEnd,
    /// Close all connections. This is the last action.
    Close,
}

/// What an action gives.
pub(crate) enum Completion {
    Nothing,
    Ports(Response),
    Bytes(Arc<[u8]>),
    Metadata { stream: Vec<u8>, warnings: Vec<String> },
    Fired(String),
    Report { names: Vec<u8>, stats: Vec<u8> },
    Count(u64),
}

/// What the session waits for, in the order in which it does.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum AgentStage {
    Request,
    Proof,
    Turn,
    Ports,
    Options,
    Description,
    Check,
    SyncPort,
    Prepare,
    Symbols,
    SetUp,
    MetadataSent,
    DataPorts,
    Readers,
    Start,
    SwitchOn,
    /// The recording runs. The next three lead back here.
    Recording,
    Inspection,
    Report,
    Stop,
    SwitchOff,
    LastReaders,
    SentCount,
    Drained,
    LastReport,
    NewMetadata,
    Restore,
    /// The host hangs up when it has all that it wants.
    HangUp,
    SyncEnd,
    Farewell,
    Over,
}

pub(crate) struct AgentSession {
    control: ControlChannel,
    host: Capabilities,
    /// How long the host may be silent when it should not be.
    timeout: Option<Duration>,
    request: Request,
    /// Its `watch` goes off once there is nothing more to watch for.
    options: RecordOptions,
    has_response: bool,
    has_sync: bool,
    /// How many bytes of the metadata have been sent.
    metadata_sent: usize,
    reported: Instant,
    /// The bytes of events that had been sent at the last count.
    sent: Option<u64>,
    /// What to tell the host once the machine is put back.
    failure: Option<Error>,

    now: Instant,
    stage: AgentStage,
    timer: Option<Instant>,
    action: Option<AgentAction>,
    done: Option<Result<Completion>>,
    is_stopping: bool,
}

impl AgentSession {
    pub(crate) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        Self {
            control: ControlChannel::new(now, Some(REQUEST_TIMEOUT)),
            host: Capabilities::STOCK,
            timeout,
            request: Request::default(),
            options: RecordOptions::default(),
            has_response: false,
            has_sync: false,
            metadata_sent: 0,
            reported: now,
            sent: None,
            failure: None,
            now,
            stage: AgentStage::Request,
            timer: None,
            action: None,
            done: None,
            is_stopping: false,
        }
    }

    pub(crate) fn control(&self) -> &ControlChannel {
        &self.control
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.control.deadline(self.timer)
    }

    pub(crate) fn handle(&mut self, now: Instant, input: AgentInput) {
        match input {
            AgentInput::Traffic(traffic) => self.control.handle(now, traffic),
            AgentInput::Done(outcome) => self.done = Some(outcome),
            AgentInput::Stop => self.is_stopping = true,
        }
    }

    pub(crate) fn poll(&mut self, now: Instant) -> Option<AgentAction> {
        self.now = now;
        while self.action.is_none() {
            let changed = match self.done.take() {
                Some(outcome) => outcome.and_then(|given| self.proceed(given)).map(|()| true),
                None => self.wait(),
            };
            match changed {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.fail(error),
            }
        }
        self.action.take()
    }

    /// Goes on from an action that is done.
    fn proceed(&mut self, given: Completion) -> Result<()> {
        use AgentStage as Stage;
        match (self.stage, given) {
            (Stage::Proof, _) => {
                debug!("the host asks for: {}", self.request.arguments.join(" "));
                self.act_until(AgentAction::AwaitTurn, Stage::Turn, Some(TURN_TIMEOUT));
            }
            (Stage::Turn, _) => {
                self.control.limit_silence(self.timeout);
                let request = std::mem::take(&mut self.request);
                let spare_cpus = self.host.spare_cpus;
                self.act(AgentAction::OpenPorts { request, spare_cpus }, Stage::Ports);
            }
            (Stage::Ports, Completion::Ports(response)) => {
                self.has_sync = response.sync.is_some();
                self.respond(response)?;
                if self.host.notes { self.enter(Stage::Options) } else { self.check() }
            }
            (Stage::Description, Completion::Bytes(description)) => {
                self.control.send_bulk(BulkKind::Description, &description);
                self.restore();
            }
            (Stage::Check, _) => {
                self.control.tell(PeerNote::Accepted);
                if self.has_sync {
                    self.act_until(AgentAction::AwaitSyncPort, Stage::SyncPort, None);
                } else {
                    self.enter(Stage::Prepare);
                }
            }
            (Stage::SyncPort, _) => self.enter(Stage::Prepare),
            (Stage::Symbols, Completion::Bytes(symbols)) => {
                // They travel while the machine is set up.
                self.control.send_bulk(BulkKind::Symbols, &symbols);
                self.act(AgentAction::SetUp { whole_file: false }, Stage::SetUp);
            }
            (Stage::SetUp, Completion::Metadata { stream, warnings }) => {
                warnings.iter().for_each(|text| self.warn(text));
                for piece in stream[self.metadata_sent..].chunks(MAX_PIECE) {
                    self.control.send(Message::Metadata(piece.to_vec()));
                }
                self.control.send(Message::MetadataEnd);
                self.metadata_sent = stream.len();
                self.enter(Stage::MetadataSent);
            }
            (Stage::DataPorts, _) if !self.options.flight => self.read(false, Stage::Readers),
            (Stage::DataPorts | Stage::Readers, _) => self.enter(Stage::Start),
            (Stage::SwitchOn, _) => {
                self.control.tell(PeerNote::Started);
                info!("recording");
                if !self.host.beats {
                    self.control.limit_silence(None);
                }
                self.reported = self.now;
                self.keep_recording();
            }

            (Stage::Inspection, given) => {
                self.tell_if_fired(given);
                let is_due = self.now >= self.reported + REPORT_PERIOD;
                if is_due {
                    self.reported = self.now;
                }
                if is_due && self.host.bulk && !self.options.flight && self.control.is_idle() {
                    self.act(AgentAction::Report, Stage::Report);
                } else {
                    self.keep_recording();
                }
            }
            (Stage::Report | Stage::LastReport, Completion::Report { names, stats }) => {
                self.control.send_bulk(BulkKind::Names, &names);
                self.control.send_bulk(BulkKind::Stats, &stats);
                if self.stage == Stage::Report {
                    self.keep_recording();
                } else {
                    self.act(AgentAction::RenewMetadata, Stage::NewMetadata);
                }
            }
            (Stage::Stop, given) => {
                self.tell_if_fired(given);
                self.options.watch = false;
                self.control.tell(PeerNote::Stopped);
                self.inspect();
            }

            (Stage::SwitchOff, _) if self.options.flight => self.read(true, Stage::LastReaders),
            (Stage::SwitchOff | Stage::LastReaders, _) => {
                self.act(AgentAction::CountSent, Stage::SentCount);
            }
            // The rest is sent for as long as the host takes it.
            (Stage::SentCount, Completion::Count(sent)) => {
                ensure!(self.sent.replace(sent) < Some(sent), "the host takes no more data");
                self.act_until(AgentAction::AwaitDrained, Stage::Drained, self.timeout);
            }
            (Stage::Drained, Completion::Count(unread)) => {
                if unread > 0 {
                    self.warn(&format!(
                        "{unread} events are lost: their CPUs were plugged in after the start, and \
                         had no connection to the host"
                    ));
                }
                if self.host.bulk {
                    self.act(AgentAction::Report, Stage::LastReport);
                } else {
                    self.finish();
                }
            }
            (Stage::NewMetadata, given) => {
                if let Completion::Bytes(stream) = given {
                    self.control.send_bulk(BulkKind::Formats, &stream);
                }
                self.finish();
            }
            (Stage::Restore, _) => self.report_outcome(),
            (Stage::SyncEnd, _) => self.close(),
            _ => unreachable!("an action has given what it does not give"),
        }
        Ok(())
    }

    /// Goes on by what the host has said, or by the time. Returns whether anything has changed.
    fn wait(&mut self) -> Result<bool> {
        use AgentStage as Stage;
        let is_due = self.timer.is_some_and(|timer| self.now >= timer);
        match self.stage {
            Stage::Turn if is_due => {
                self.control.limit_silence(self.timeout);
                bail!("the agent is busy with another recording: end that first");
            }
            Stage::Prepare if !self.host.notes => self.prepare(),
            Stage::Start if !self.host.notes => self.act(AgentAction::SwitchOn, Stage::SwitchOn),
            Stage::MetadataSent if self.control.is_idle() => {
                self.act_until(AgentAction::AwaitDataPorts, Stage::DataPorts, None);
            }
            Stage::Drained if is_due => self.act(AgentAction::CountSent, Stage::SentCount),
            Stage::SyncEnd | Stage::Farewell if is_due => self.close(),
            // Closing with unread messages would reset the connection, and could take ours along.
            Stage::Farewell => return Ok(self.control.receive()?.is_some()),

            Stage::Request
            | Stage::Options
            | Stage::Prepare
            | Stage::Start
            | Stage::Recording
            | Stage::HangUp => {
                self.ensure_not_stopping()?;
                match self.control.receive().context(GONE)? {
                    Some(message) => self.receive(message)?,
                    None if is_due => self.inspect(),
                    None => return Ok(false),
                }
            }
            // The host can keep these from ever ending. Its messages keep until they have.
            Stage::SyncPort | Stage::MetadataSent | Stage::DataPorts | Stage::Drained => {
                self.ensure_not_stopping()?;
                self.control.check().context(GONE)?;
                return Ok(false);
            }
            // The others wait for work on this machine.
            _ => {
                if is_due {
                    self.trickle();
                }
                // If the host has gone meanwhile, the next exchange with it will tell.
                let _ = self.control.check();
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn receive(&mut self, message: Message) -> Result<()> {
        use AgentStage as Stage;
        match (self.stage, message) {
            (Stage::Request, Message::Request(request)) => {
                self.host = Capabilities::of(request.tracer);
                self.timeout = self.timeout.map(|timeout| timeout * self.host.silence_factor);
                let (takes_callback, credentials) = (self.host.takes_callback, request.credentials);
                self.act(AgentAction::Authenticate { takes_callback, credentials }, Stage::Proof);
                self.request = request;
            }
            (Stage::Request, other) => {
                warn!("a peer sent {} in place of a request", other.name());
                self.close();
            }
            (Stage::Options, Message::Note(PeerNote::Record(options))) => {
                self.options = options;
                self.check();
            }
            (Stage::Options, Message::Note(PeerNote::Describe)) => {
                self.has_sync = false;
                self.act(AgentAction::Describe, Stage::Description);
            }
            (Stage::Prepare, Message::Note(PeerNote::Prepare)) => self.prepare(),
            (Stage::Start, Message::Note(PeerNote::Start)) => {
                self.act(AgentAction::SwitchOn, Stage::SwitchOn);
            }
            (Stage::Recording, Message::Close) => {
                self.act(AgentAction::SwitchOff { watch: false }, Stage::SwitchOff);
            }
            (Stage::Recording, Message::Note(PeerNote::Stop)) if self.host.notes => {
                self.act(AgentAction::SwitchOff { watch: self.options.watch }, Stage::Stop);
            }
            (Stage::Recording, other) => {
                // A host that asks and never reads must not make the answers pile up.
                if other != Message::NotSupported && self.control.is_idle() {
                    self.control.send(Message::NotSupported);
                }
                self.inspect();
            }
            (Stage::HangUp, _) => {}
            (_, other) => bail!("the host sent {} out of turn", other.name()),
        }
        Ok(())
    }

    /// Decides what an error means at the present stage.
    fn fail(&mut self, error: Error) {
        use AgentStage as Stage;
        match self.stage {
            Stage::Request => {
                debug!("no request came: {error:#}");
                self.close();
            }
            Stage::Proof => {
                warn!("refused a peer: {error:#}");
                self.say_farewell(&error.context("the agent refuses this host"));
            }
            Stage::Restore => {
                self.failure.get_or_insert(error);
                self.report_outcome();
            }
            // The last round of the sync may come after the host has hung up.
            Stage::HangUp if self.has_sync => {
                self.act_until(AgentAction::AwaitSyncEnd, Stage::SyncEnd, Some(LINGER));
            }
            Stage::HangUp | Stage::SyncEnd | Stage::Farewell => self.close(),
            _ => {
                self.failure = Some(error);
                self.restore();
            }
        }
    }

    fn ensure_not_stopping(&self) -> Result<()> {
        ensure!(!self.is_stopping, "the agent was stopped");
        Ok(())
    }

    fn respond(&mut self, response: Response) -> Result<()> {
        let response = Response { tracer: self.host.version, ..response };
        self.control.try_send(&Message::Response(response))?;
        (self.has_response, self.control.peer) = (true, self.host);
        Ok(())
    }

    fn check(&mut self) {
        let (stop_on, flight) = (self.options.stop_on.clone(), self.options.flight);
        self.act(AgentAction::Check { stop_on, flight }, AgentStage::Check);
    }

    fn prepare(&mut self) {
        if self.host.bulk {
            self.act(AgentAction::PackSymbols, AgentStage::Symbols);
        } else {
            self.act(AgentAction::SetUp { whole_file: true }, AgentStage::SetUp);
        }
    }

    /// Keeps a host that hears no beats waiting for the metadata, with the bytes that every file
    /// starts with.
    fn trickle(&mut self) {
        self.timer = Some(self.now + TRICKLE_PERIOD);
        if self.has_response && !self.host.beats && self.metadata_sent < MAGIC.len() {
            self.control.send(Message::Metadata(vec![MAGIC[self.metadata_sent]]));
            self.metadata_sent += 1;
        }
    }

    fn read(&mut self, once: bool, stage: AgentStage) {
        let linger = if self.host.reads_to_end { None } else { Some(LINGER) };
        self.act(AgentAction::Read { once, live: self.options.live, linger }, stage);
    }

    /// Waits for the host's next word, or for the next look at the machine.
    fn keep_recording(&mut self) {
        self.enter(AgentStage::Recording);
        let period = if self.options.watch { WATCH_PERIOD } else { REPORT_PERIOD };
        self.timer = Some((self.now + period).min(self.reported + REPORT_PERIOD));
    }

    fn inspect(&mut self) {
        self.act(AgentAction::Inspect { watch: self.options.watch }, AgentStage::Inspection);
    }

    fn tell_if_fired(&mut self, given: Completion) {
        if let Completion::Fired(cause) = given {
            self.options.watch = false;
            self.control.tell(PeerNote::Fired { cause: shortened(&cause) });
        }
    }

    fn warn(&mut self, text: &str) {
        warn!("{text}");
        self.control.tell(PeerNote::Warning { text: shortened(text) });
    }

    fn finish(&mut self) {
        info!("finished");
        self.restore();
    }

    fn restore(&mut self) {
        self.act(AgentAction::Restore { close_links: self.failure.is_some() }, AgentStage::Restore);
    }

    /// Says how it went, now that the machine is free for the next host.
    fn report_outcome(&mut self) {
        if let Some(error) = self.failure.take() {
            warn!("{error:#}");
            self.say_farewell(&error);
        } else {
            self.control.send(Message::Closed);
            self.control.limit_silence(self.timeout);
            self.enter(AgentStage::HangUp);
        }
    }

    /// Tells a host that takes notes why there will be no more, and lets that arrive.
    fn say_farewell(&mut self, error: &Error) {
        if !self.host.notes || (!self.has_response && self.respond(Response::default()).is_err()) {
            return self.close();
        }
        self.control.tell(PeerNote::Error { text: shortened(&format!("{error:#}")) });
        // Even a host that has been silent for too long gets until the next beat.
        let _ = self.control.check();
        self.enter(AgentStage::Farewell);
        self.timer = Some(self.now + FAREWELL);
    }

    fn close(&mut self) {
        self.act_until(AgentAction::Close, AgentStage::Over, None);
    }

    fn enter(&mut self, stage: AgentStage) {
        (self.stage, self.timer) = (stage, None);
    }

    /// Begins work on this machine, during which the host is kept waiting.
    fn act(&mut self, action: AgentAction, stage: AgentStage) {
        self.act_until(action, stage, Some(TRICKLE_PERIOD));
    }

    /// Begins an action, and looks at it again after `time`.
    fn act_until(&mut self, action: AgentAction, stage: AgentStage, time: Option<Duration>) {
        (self.action, self.stage) = (Some(action), stage);
        self.timer = time.map(|time| self.now + time);
    }
}

/// At most as much of `text` as fits into a note, however JSON spells it.
fn shortened(text: &str) -> String {
    text.chars().take(MAX_PIECE / 7).collect()
}
