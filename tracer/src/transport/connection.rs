//! The socket of a control connection, on tokio. What is said on it is up to a [`ControlChannel`].

use std::io::{self, ErrorKind};
use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::{LARGEST_WRITE, Socket, Stream};
use crate::format::protocol::{HEADER_SIZE, Message};
use crate::protocol::{Broken, ControlChannel, Traffic};

/// How much to read at a time.
const READ_SIZE: usize = 64 << 10;

pub(crate) struct Connection {
    pub(super) reader: MessageReader,
    writer: WriteHalf<Box<dyn Socket>>,
}

impl Connection {
    pub(crate) fn new(stream: Stream) -> Self {
        let (socket, writer) = tokio::io::split(stream.socket);
        Self { reader: MessageReader { socket, buffer: stream.read_ahead, taken: 0 }, writer }
    }

    /// Writes or reads a little, as `control` wishes, or else waits until `deadline`. Dropping this
    /// future loses nothing.
    pub(crate) async fn next(&mut self, control: &ControlChannel, deadline: Instant) -> Traffic {
        let unsent = &control.unsent()[..control.unsent().len().min(LARGEST_WRITE)];
        tokio::select! {
            biased;
            written = self.writer.write(unsent), if !unsent.is_empty() => match written {
                Ok(0) | Err(_) => Traffic::WriteFailed,
                Ok(length) => Traffic::Wrote(length),
            },
            message = self.reader.receive(), if control.wants_input() => match message {
                Ok(Some(message)) => Traffic::Received(message),
                Ok(None) => Traffic::Ended(Broken::Closed),
                Err(error) => Traffic::Ended(match error.kind() {
                    ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Broken::Closed,
                    _ => Broken::Failed(error.to_string()),
                }),
            },
            () = tokio::time::sleep_until(deadline.into()) => Traffic::Idle,
        }
    }
}

pub(super) struct MessageReader {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: Vec<u8>,
    taken: usize,
}

impl MessageReader {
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
            match self.socket.read_buf(&mut self.buffer).await? {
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
