//! A connection of messages, on tokio.

use std::io::{self, ErrorKind};

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::{LARGEST_WRITE, Socket};
use crate::format::protocol::private::BulkKind;
use crate::format::protocol::{HEADER_SIZE, MAX_PIECE, Message};

/// How much to read at a time.
const READ_SIZE: usize = 64 << 10;

/// Both halves may be used in `select!`: dropping one of their futures loses nothing.
pub(super) struct Channel {
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
}

impl Channel {
    pub(super) fn new(socket: Box<dyn Socket>, read_ahead: Vec<u8>) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        Self {
            inbox: Inbox { reader, buffer: read_ahead, taken: 0 },
            outbox: Outbox { writer, buffer: Vec::new(), sent: 0 },
        }
    }
}

pub(super) struct Inbox {
    reader: ReadHalf<Box<dyn Socket>>,
    buffer: Vec<u8>,
    taken: usize,
}

impl Inbox {
    /// The next message, or `None` once the peer has closed the connection.
    pub(super) async fn receive(&mut self) -> io::Result<Option<Message>> {
        // A peer that never pauses must not keep the others, or the timers, from their turn.
        tokio::task::consume_budget().await;
        loop {
            let unread = &self.buffer[self.taken..];
            if let Some(header) = unread.first_chunk::<HEADER_SIZE>()
                && let Some(whole) = unread.get(..Message::size(header)?)
            {
                self.taken += whole.len();
                return Ok(Some(Message::decode(whole)?));
            }
            self.buffer.drain(..std::mem::take(&mut self.taken));
            self.buffer.reserve(READ_SIZE);
            match self.reader.read_buf(&mut self.buffer).await? {
                0 if self.buffer.is_empty() => return Ok(None),
                0 => {
                    let text = "the connection closed in the middle of a message";
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, text));
                }
                _ => {}
            }
        }
    }
}

/// Messages wait here until [`Outbox::advance`] has written them.
pub(super) struct Outbox {
    writer: WriteHalf<Box<dyn Socket>>,
    buffer: Vec<u8>,
    sent: usize,
}

impl Outbox {
    pub(super) fn push(&mut self, message: &Message) -> io::Result<()> {
        self.buffer.extend(message.encode()?);
        Ok(())
    }

    pub(super) fn push_bulk(&mut self, kind: BulkKind, bytes: &[u8]) -> io::Result<()> {
        let mut pieces = bytes.chunks(MAX_PIECE);
        loop {
            let piece = pieces.next().unwrap_or_default().to_vec();
            let last = pieces.len() == 0;
            self.push(&Message::Bulk { kind, last, piece })?;
            if last {
                return Ok(());
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Writes some of what is waiting.
    pub(super) async fn advance(&mut self) -> io::Result<()> {
        let end = self.buffer.len().min(self.sent + LARGEST_WRITE);
        match self.writer.write(&self.buffer[self.sent..end]).await? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => self.sent += written,
        }
        if self.sent == self.buffer.len() {
            (self.buffer, self.sent) = (Vec::new(), 0);
        }
        Ok(())
    }

    #[cfg(test)]
    pub(super) async fn flush(&mut self) -> io::Result<()> {
        while !self.is_empty() {
            self.advance().await?;
        }
        Ok(())
    }
}
