//! The host at the other end of a control connection, stock or ours.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::watch;

use crate::format::dat::MAGIC;
use crate::format::protocol::private::Note;
use crate::format::protocol::{MAX_PIECE, Message, Response, VERSION};
use crate::transport::{Conversation, Stream};

/// A host sends its request at once.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A stock host gives up after 5 s without metadata.
const TRICKLE_PERIOD: Duration = Duration::from_secs(3);
/// How long our last words get to arrive.
const FAREWELL: Duration = Duration::from_secs(2);
const GONE: &str = "the host has gone";
const STOPPED: &str = "the agent was stopped";

pub(super) struct Host {
    pub(super) conversation: Conversation,
    stopping: watch::Receiver<bool>,
    /// The version that we have in common with a tracer.
    version: Option<u32>,
    has_response: bool,
    /// How many bytes of the metadata have been sent ahead.
    trickled: usize,
}

impl Host {
    pub(super) fn new(stream: Stream, stopping: watch::Receiver<bool>) -> Self {
        let conversation = Conversation::new(stream, REQUEST_TIMEOUT);
        Self { conversation, stopping, version: None, has_response: false, trickled: 0 }
    }

    /// Takes note of the version in a request.
    pub(super) fn greet(&mut self, version: Option<u32>) {
        self.version = version.map(|version| version.min(VERSION));
    }

    pub(super) fn is_ours(&self) -> bool {
        self.version.is_some()
    }

    pub(super) fn respond(&mut self, response: Response) -> Result<()> {
        self.conversation.send(Message::Response(Response { tracer: self.version, ..response }))?;
        self.has_response = true;
        self.conversation.is_private = self.is_ours();
        Ok(())
    }

    /// Sends a note, unless the host is a stock one.
    pub(super) fn tell(&mut self, note: Note) -> Result<()> {
        if self.is_ours() {
            self.conversation.send_note(note)?;
        }
        Ok(())
    }

    pub(super) async fn receive(&mut self) -> Result<Message> {
        tokio::select! {
            message = self.conversation.receive() => message.context(GONE),
            _ = self.stopping.wait_for(|&stopping| stopping) => bail!(STOPPED),
        }
    }

    /// Waits for a tracer's next step. A stock host announces none.
    pub(super) async fn expect(&mut self, note: Note) -> Result<()> {
        if self.is_ours() {
            let message = self.receive().await?;
            if message != Message::Note(note) {
                bail!("the host sent {} out of turn", message.name());
            }
        }
        Ok(())
    }

    /// Waits for something that the host may keep from happening.
    pub(super) async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            done = self.conversation.during(work) => done.context(GONE),
            _ = self.stopping.wait_for(|&stopping| stopping) => bail!(STOPPED),
        }
    }

    /// Does slow work on the machine, to its end whatever becomes of the host.
    pub(super) async fn work<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let mut task = tokio::task::spawn_blocking(work);
        loop {
            let step = tokio::time::timeout(TRICKLE_PERIOD, self.conversation.during(&mut task));
            match step.await {
                Ok(Ok(done)) => return Ok(done?),
                // The next exchange with the host will tell.
                Ok(Err(_)) => return Ok(task.await?),
                Err(_) => self.trickle()?,
            }
        }
    }

    /// Keeps a stock host waiting for the metadata, with the bytes that every file starts with.
    fn trickle(&mut self) -> Result<()> {
        if let Some(&byte) =
            MAGIC.get(self.trickled).filter(|_| self.has_response && !self.is_ours())
        {
            self.conversation.send(Message::Metadata(vec![byte]))?;
            self.trickled += 1;
        }
        Ok(())
    }

    pub(super) async fn send_metadata(&mut self, stream: &[u8]) -> Result<()> {
        for piece in stream[std::mem::replace(&mut self.trickled, MAGIC.len())..].chunks(MAX_PIECE)
        {
            self.conversation.send(Message::Metadata(piece.to_vec()))?;
        }
        self.conversation.send(Message::MetadataEnd)?;
        tokio::select! {
            flushed = self.conversation.flush() => flushed.context(GONE),
            _ = self.stopping.wait_for(|&stopping| stopping) => bail!(STOPPED),
        }
    }

    /// Tells a tracer why there will be no more, and lets that arrive.
    pub(super) async fn fail(&mut self, error: &anyhow::Error) {
        if !self.is_ours() || (!self.has_response && self.respond(Response::default()).is_err()) {
            return;
        }
        if self.tell(Note::Error { text: shortened(&format!("{error:#}")) }).is_ok() {
            // Closing with unread messages would reset the connection, and could take ours along.
            let drained = async { while self.conversation.receive().await.is_ok() {} };
            let _ = tokio::time::timeout(FAREWELL, drained).await;
        }
    }
}

/// At most as much of `text` as fits into a note, however JSON spells it.
pub(super) fn shortened(text: &str) -> String {
    text.chars().take(MAX_PIECE / 7).collect()
}
