//! A blocking connection, for the threads that sync clocks and move trace data.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};

use super::{LARGEST_WRITE, Route};
use crate::format::protocol::{HEADER_SIZE, MAX_SIZE, Message};

pub(crate) struct Link {
    socket: Arc<OwnedFd>,
    route: Route,
    timeout: Option<Duration>,
    /// Bytes that have arrived and are not yet a whole message.
    pending: Vec<u8>,
}

/// Ends a [`Link`]'s connection from another thread, which wakes whoever waits on it.
#[derive(Clone)]
pub(crate) struct Closer(Weak<OwnedFd>);

impl Closer {
    pub(crate) fn close(&self) {
        if let Some(socket) = self.0.upgrade() {
            // This fails only if the connection has ended already.
            let _ = rustix::net::shutdown(&socket, Shutdown::Both);
        }
    }
}

impl Link {
    pub(super) fn new(socket: OwnedFd, route: Route) -> Self {
        Self { socket: Arc::new(socket), route, timeout: None, pending: Vec::new() }
    }

    #[cfg(test)]
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = std::os::unix::net::UnixStream::pair()?;
        let route = Route::Unix { peer_pid: None };
        Ok((Self::new(one.into(), route), Self::new(other.into(), route)))
    }

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    /// The most to write, or to splice, at once.
    pub(crate) fn largest_write(&self) -> usize {
        if matches!(self.route, Route::Vsock { .. }) { LARGEST_WRITE } else { usize::MAX }
    }

    pub(crate) fn closer(&self) -> Closer {
        Closer(Arc::downgrade(&self.socket))
    }

    /// Limits each wait for a whole message, and for room to send. Past it they fail with
    /// [`ErrorKind::TimedOut`]. A `receive` that timed out loses nothing and may be repeated.
    pub(crate) fn set_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.timeout = timeout;
        Ok(sockopt::set_socket_timeout(&self.socket, sockopt::Timeout::Send, timeout)?)
    }

    /// Has the last close of a TCP connection wait this long for what was sent to arrive.
    pub(crate) fn linger(&self, limit: Duration) -> io::Result<()> {
        let is_tcp = matches!(self.route, Route::Tcp { .. });
        Ok(sockopt::set_socket_linger(&self.socket, is_tcp.then_some(limit))?)
    }

    /// Sends a message in one write.
    pub(crate) fn send(&mut self, message: &Message) -> io::Result<()> {
        self.write_all(&message.encode()?)
    }

    /// The next message, or `None` once the peer has closed the connection.
    pub(crate) fn receive(&mut self) -> io::Result<Option<Message>> {
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        loop {
            if let Some(header) = self.pending.first_chunk::<HEADER_SIZE>() {
                let size = Message::size(header)?;
                if self.pending.len() >= size {
                    let message = Message::decode(&self.pending[..size]);
                    self.pending.drain(..size);
                    return Ok(Some(message?));
                }
                if matches!(self.route, Route::Tcp { .. }) {
                    // trace-cmd 3.1 holds the rest of a message back until we acknowledge its start.
                    let _ = sockopt::set_tcp_quickack(&self.socket, true);
                }
            }
            if let Some(deadline) = deadline {
                self.wait_until(deadline)?;
            }
            self.pending.reserve(MAX_SIZE);
            let room = rustix::buffer::spare_capacity(&mut self.pending);
            match rustix::net::recv(&self.socket, room, RecvFlags::empty()) {
                Ok((0, _)) if self.pending.is_empty() => return Ok(None),
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn wait_until(&self, deadline: Instant) -> io::Result<()> {
        let ready = rustix::io::retry_on_intr(|| {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], left.as_ref())
        })?;
        if ready == 0 { Err(ErrorKind::TimedOut.into()) } else { Ok(()) }
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.socket, buffer)?)
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(self.largest_write())];
        match rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => Err(ErrorKind::TimedOut.into()),
            sent => Ok(sent?),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
