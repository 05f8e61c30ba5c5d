//! The sync connection: `TIME_SYNC` messages, with every wait under control.

use std::io::ErrorKind;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use crate::format::protocol::Message;
use crate::transport::{Link, Route};

/// The protocol name of the commands that all protocols share.
pub(super) const COMMON: &str = "none";
pub(super) const COMMON_PROBE: u32 = 1;
pub(super) const COMMON_STOP: u32 = 2;

/// How often a wait for a silent guest looks at the [`Phase`].
const GLANCE: Duration = Duration::from_millis(200);

/// Where a recording is, which decides how long its guest may stay silent.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Phase {
    Starting,
    /// Nobody waits for us, so a paused guest may take as long as it likes.
    Recording,
    Finishing,
    Abandoned,
}

/// The [`Phase`], shared between a session and its thread.
pub(super) struct Schedule {
    phase: Mutex<Phase>,
    changed: Condvar,
}

impl Schedule {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { phase: Mutex::new(Phase::Starting), changed: Condvar::new() })
    }

    pub(super) fn enter(&self, phase: Phase) {
        *self.phase.lock().unwrap_or_else(PoisonError::into_inner) = phase;
        self.changed.notify_all();
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sleeps for `time`, or until the recording is over.
    pub(super) fn sleep(&self, time: Duration) -> Phase {
        let phase = self.phase.lock().unwrap_or_else(PoisonError::into_inner);
        let woken = self.changed.wait_timeout_while(phase, time, |now| *now == Phase::Recording);
        *woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// One message.
pub(super) struct SyncMessage {
    pub(super) protocol: String,
    pub(super) number: u32,
    pub(super) payload: Vec<u8>,
}

pub(super) struct Wire {
    link: Link,
    /// A host's schedule and timeout. A guest waits until the connection closes.
    limits: Option<(Arc<Schedule>, Duration)>,
    /// Why nothing more can be said.
    broken: Option<String>,
    closed: bool,
}

impl Wire {
    pub(super) fn to_guest(
        mut link: Link,
        schedule: Arc<Schedule>,
        timeout: Duration,
    ) -> Result<Self> {
        link.set_timeout(Some(GLANCE))?;
        Ok(Self { link, limits: Some((schedule, timeout)), broken: None, closed: false })
    }

    pub(super) fn to_host(link: Link) -> Self {
        Self { link, limits: None, broken: None, closed: false }
    }

    pub(super) fn route(&self) -> Route {
        self.link.route()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Whether it broke because one side ended the connection.
    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Gives up on the connection, since the two sides are no longer in step.
    pub(super) fn fail(&mut self, why: impl ToString) -> anyhow::Error {
        anyhow!("{}", self.broken.get_or_insert_with(|| why.to_string()))
    }

    fn fail_by(&mut self, error: &std::io::Error) -> anyhow::Error {
        use ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
        self.closed |=
            matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof);
        match self.closed {
            true => self.fail("the sync connection was closed"),
            false => self.fail(format!("the sync connection failed: {error}")),
        }
    }

    pub(super) fn send(&mut self, protocol: &str, number: u32, payload: &[u8]) -> Result<()> {
        if let Some(why) = &self.broken {
            bail!("{why}");
        }
        let (protocol, payload) = (protocol.to_owned(), payload.to_vec());
        let sent = self.link.send(&Message::TimeSync { protocol, number, payload });
        sent.map_err(|error| self.fail_by(&error))
    }

    pub(super) fn receive(&mut self) -> Result<SyncMessage> {
        let mut awaited_since = None;
        loop {
            match self.link.receive() {
                Ok(Some(Message::TimeSync { protocol, number, payload })) => {
                    return Ok(SyncMessage { protocol, number, payload });
                }
                Ok(Some(other)) => {
                    return Err(self.fail(format!("the peer sent {} to the sync", other.name())));
                }
                Ok(None) => return Err(self.fail_by(&ErrorKind::UnexpectedEof.into())),
                // With an error number it is TCP that has given up, and not our own timer.
                Err(e) if e.kind() == ErrorKind::TimedOut && e.raw_os_error().is_none() => {}
                Err(error) => return Err(self.fail_by(&error)),
            }
            let Some((schedule, timeout)) = self.limits.clone() else { continue };
            if schedule.phase() != Phase::Recording
                && awaited_since.get_or_insert_with(Instant::now).elapsed() + GLANCE >= timeout
            {
                return Err(self.fail(format!("the guest did not answer for {timeout:?}")));
            }
        }
    }

    /// The payload of the next message, which must be this one.
    pub(super) fn expect(&mut self, protocol: &str, number: u32) -> Result<Vec<u8>> {
        let said = self.receive()?;
        if said.protocol == protocol && said.number == number {
            return Ok(said.payload);
        }
        Err(self.out_of_turn(&said))
    }

    /// As [`Self::expect`], for a payload of a fixed size.
    pub(super) fn expect_array<const N: usize>(
        &mut self,
        protocol: &str,
        number: u32,
    ) -> Result<[u8; N]> {
        let payload = self.expect(protocol, number)?;
        payload.as_slice().try_into().map_err(|_| {
            let size = payload.len();
            self.fail(format!("sync message {number} of {protocol} has {size} bytes, not {N}"))
        })
    }

    pub(super) fn out_of_turn(&mut self, said: &SyncMessage) -> anyhow::Error {
        let (number, protocol) = (said.number, said.protocol.escape_debug());
        self.fail(format!("the peer sent sync message {number} of {protocol} out of turn"))
    }
}
