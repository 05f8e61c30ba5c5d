//! The control connection, with a limit on how long the other side may be silent.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::{Interval, MissedTickBehavior};

use super::{Channel, Stream};
use crate::format::protocol::Message;
use crate::format::protocol::private::{BulkKind, Note};

const BEAT: Duration = Duration::from_secs(1);
/// How many messages are read ahead while their receiver does something else.
const MOST_UNREAD: usize = 64;

/// Why a conversation has ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Broken {
    #[error("the connection was closed")]
    Closed,
    #[error("it has been silent for {} s", .0.as_secs())]
    Silent(Duration),
    #[error("the connection failed: {0}")]
    Failed(io::Error),
}

impl From<io::Error> for Broken {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Failed(error),
        }
    }
}

/// Messages are queued, and go out while any of the futures below is awaited. Dropping one of
/// those loses nothing.
pub(crate) struct Conversation {
    channel: Channel,
    unread: VecDeque<Message>,
    /// What has ended the reading, to be told once all before it has been read.
    ended: Option<Broken>,
    /// Nothing more can be sent, but the other side's last words may still be on their way.
    is_mute: bool,
    ticker: Interval,
    /// Counted in ticks and not by the clock, so that a machine that was frozen for an hour does
    /// not blame the other for it.
    silence: Duration,
    last_heard: Instant,
    patience: Option<Duration>,
    /// Whether the other side is a tracer, so that both send a sign of life each second.
    pub(crate) is_private: bool,
}

impl Conversation {
    pub(crate) fn new(stream: Stream, patience: Duration) -> Self {
        let mut ticker = tokio::time::interval_at(tokio::time::Instant::now() + BEAT, BEAT);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            channel: stream.into_channel(),
            unread: VecDeque::new(),
            ended: None,
            is_mute: false,
            ticker,
            silence: Duration::ZERO,
            last_heard: Instant::now(),
            patience: Some(patience),
            is_private: false,
        }
    }

    /// Sets how long the other side may be silent, from now.
    pub(crate) fn set_patience(&mut self, patience: Option<Duration>) {
        (self.patience, self.silence) = (patience, Duration::ZERO);
    }

    /// Counts as a sign of life: something has arrived on another connection.
    pub(crate) fn heard(&mut self) {
        (self.silence, self.last_heard) = (Duration::ZERO, Instant::now());
    }

    pub(crate) fn last_heard(&self) -> Instant {
        self.last_heard
    }

    /// Whether all that was queued has been written.
    pub(crate) fn is_idle(&self) -> bool {
        self.channel.outbox.is_empty() || self.is_mute
    }

    pub(crate) fn send(&mut self, message: Message) -> io::Result<()> {
        self.channel.outbox.push(&message)
    }

    pub(crate) fn send_note(&mut self, note: Note) -> io::Result<()> {
        self.send(Message::Note(note))
    }

    pub(crate) fn send_bulk(&mut self, kind: BulkKind, bytes: &[u8]) -> io::Result<()> {
        self.channel.outbox.push_bulk(kind, bytes)
    }

    /// The next message, other than a sign of life.
    pub(crate) async fn receive(&mut self) -> Result<Message, Broken> {
        loop {
            match self.unread.pop_front() {
                Some(message) => return Ok(message),
                None => self.step().await?,
            }
        }
    }

    pub(crate) async fn flush(&mut self) -> Result<(), Broken> {
        while !self.is_idle() {
            self.step().await?;
        }
        Ok(())
    }

    /// Keeps the conversation alive until `work` is done, or until it breaks.
    pub(crate) async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Broken> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                step = self.step() => step?,
            }
        }
    }

    async fn step(&mut self) -> Result<(), Broken> {
        if let Some(broken) = self.ended.take() {
            self.ended = Some(Broken::Closed);
            return Err(broken);
        }
        let (can_read, can_write) = (self.unread.len() < MOST_UNREAD, !self.is_idle());
        let Channel { inbox, outbox } = &mut self.channel;
        tokio::select! {
            biased;
            written = outbox.advance(), if can_write => {
                self.is_mute = written.is_err();
                // A stock peer says nothing while it reads.
                if !self.is_private {
                    self.silence = Duration::ZERO;
                }
            }
            message = inbox.receive(), if can_read => match message {
                Ok(Some(message)) => {
                    self.heard();
                    if !matches!(message, Message::Note(Note::Beat | Note::Unknown)) {
                        self.unread.push_back(message);
                    }
                }
                Ok(None) => self.ended = Some(Broken::Closed),
                Err(error) => self.ended = Some(error.into()),
            },
            _ = self.ticker.tick() => {
                if self.is_private && outbox.is_empty() {
                    outbox.push(&Message::Note(Note::Beat))?;
                }
                if can_read {
                    self.silence += BEAT;
                }
                if let Some(patience) = self.patience.filter(|&limit| self.silence >= limit.max(2 * BEAT)) {
                    return Err(Broken::Silent(patience));
                }
            }
        }
        Ok(())
    }
}
