//! The host's side: reaching an agent's ports.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_vsock::{VsockAddr, VsockStream};

use super::{Key, Route, Stream, tunnel};
use crate::base::ids::{Cid, Pid};

/// A machine that runs an agent.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum Peer {
    Vsock(Cid),
    /// The port in this address does not count.
    Tcp(SocketAddr),
    /// The Unix socket in which a VMM such as Firecracker ends its guest's vsock.
    Hybrid(PathBuf),
}

/// All connections of a recording go to one endpoint, so an agent can name its ports but cannot
/// send us to another machine.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) peer: Peer,
    pub(crate) key: Option<Key>,
}

impl Endpoint {
    /// Dials for as long as the caller waits. vsock by itself gives up after 2 s, which a busy
    /// machine can miss.
    pub(crate) async fn dial_patiently(&self, port: u32) -> io::Result<Stream> {
        loop {
            match self.dial(port).await {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn dial(&self, port: u32) -> io::Result<Stream> {
        let bad_port = || io::Error::new(ErrorKind::InvalidInput, format!("{port} is not a port"));
        if port == 0 || port == u32::MAX {
            return Err(bad_port());
        }
        let stream = match &self.peer {
            Peer::Vsock(cid) => {
                Stream::vsock(VsockStream::connect(VsockAddr::new(cid.0, port)).await?)?
            }
            Peer::Tcp(address) => {
                let mut address = *address;
                address.set_port(port.try_into().map_err(|_| bad_port())?);
                Stream::tcp(TcpStream::connect(address).await?)?
            }
            Peer::Hybrid(path) => dial_hybrid(path, port).await?,
        };
        match &self.key {
            Some(key) => tunnel::initiate(stream, key).await,
            None => Ok(stream),
        }
    }
}

/// Firecracker's handshake: `CONNECT port\n`, answered by `OK host-side-port\n`, or by closing the
/// connection if nothing listens.
async fn dial_hybrid(path: &Path, port: u32) -> io::Result<Stream> {
    const LONGEST_ANSWER: usize = 32;
    let mut socket = connect_unix(path).await?;
    socket.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
    let mut answer = Vec::new();
    // Byte by byte, since the guest's own bytes may follow at once.
    while !answer.ends_with(b"\n") && answer.len() < LONGEST_ANSWER {
        answer.push(socket.read_u8().await.map_err(|_| ErrorKind::ConnectionRefused)?);
    }
    if !answer.starts_with(b"OK ") || !answer.ends_with(b"\n") {
        let text = format!("not a hybrid vsock: it answers \"{}\"", answer.escape_ascii());
        return Err(io::Error::new(ErrorKind::InvalidData, text));
    }
    let peer_pid = socket.peer_cred()?.pid().filter(|&pid| pid > 0).map(Pid);
    Ok(Stream::new(socket, Route::Unix { peer_pid }))
}

/// A socket's address holds 107 bytes. A path that its VMM could bind may be longer for us, who
/// reach it through that process's root or working directory.
async fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    if std::os::unix::net::SocketAddr::from_pathname(path).is_ok() {
        return UnixStream::connect(path).await;
    }
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vsock(cid) => write!(f, "vsock CID {cid}"),
            Self::Tcp(address) => write!(f, "{}", address.ip()),
            Self::Hybrid(path) => write!(f, "{}", path.display()),
        }
    }
}
