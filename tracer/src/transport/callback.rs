//! How a host without a key proves itself to an agent on vsock.
//!
//! The host makes up a [`Token`] and listens on a port below 1024. It names both in its request.
//! The agent calls that port, and must hear the token's hash there.
//!
//! Only root can listen on such a port. Where the guest's vsock ends in the Unix socket `PATH`, the
//! VMM passes the call on to `PATH_PORT`, which takes the right to make files beside `PATH`. The
//! source port of the host's own connection would prove nothing there, since the VMM chooses it.
//!
//! The host then begins each data and sync connection with the token.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use blake2::{Blake2s256, Digest};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Uid};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio_vsock::{VMADDR_CID_ANY, VsockAddr, VsockListener};

use super::{Endpoint, Peer, Socket, Stream};
use crate::base::ids::Cid;
use crate::format::protocol::{Credentials, Token};

/// The highest vsock port that takes `CAP_NET_BIND_SERVICE`.
const LAST_PRIVILEGED: u32 = 1023;
/// How many answered calls are kept open.
const MOST_CALLS: usize = 16;

/// What the host answers. With the agent's port in it, a token that was given to one program in
/// the guest is of no use with another.
fn answer(token: &Token, agent_port: u32) -> [u8; 32] {
    let hash = Blake2s256::new().chain_update(b"tracer callback 1");
    hash.chain_update(agent_port.to_be_bytes()).chain_update(token.0).finalize().into()
}

/// The host's listener.
pub(crate) struct Callback {
    port: CallbackPort,
    answer: [u8; 32],
    pub(crate) credentials: Credentials,
}

enum CallbackPort {
    /// With the one guest that is answered. Otherwise that guest could pass its token on, for use
    /// with another guest.
    Vsock(VsockListener, Cid),
    Hybrid(SocketFile),
}

impl Callback {
    /// Listens for the agent at `agent_port` of `peer`.
    pub(crate) fn listen(peer: &Peer, agent_port: u32) -> io::Result<Self> {
        let mut token = Token::default();
        getrandom(&mut token.0, GetRandomFlags::empty())?;
        for number in (1..=LAST_PRIVILEGED).rev() {
            let bound = match peer {
                Peer::Vsock(cid) => VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, number))
                    .map(|listener| CallbackPort::Vsock(listener, *cid)),
                Peer::Hybrid(path) => SocketFile::bind(path, number).map(CallbackPort::Hybrid),
                Peer::Tcp(_) => Err(ErrorKind::Unsupported.into()),
            };
            match bound {
                Ok(port) => {
                    let credentials = Credentials { port: number, token };
                    return Ok(Self { port, answer: answer(&token, agent_port), credentials });
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }

    /// Answers calls until this future is dropped, or the listener fails.
    pub(crate) async fn serve(&self) -> io::Error {
        // A VMM may drop the last bytes of a connection that closes right after them.
        let mut calls = VecDeque::new();
        loop {
            let mut call = match self.accept().await {
                Ok(Some(call)) => call,
                Ok(None) => continue,
                Err(error) => return error,
            };
            // This fails only for a caller that has gone.
            let _ = call.write_all(&self.answer).await;
            calls.push_front(call);
            calls.truncate(MOST_CALLS);
        }
    }

    async fn accept(&self) -> io::Result<Option<Box<dyn Socket>>> {
        // Callers that never pause must not keep the timers from their turn.
        tokio::task::consume_budget().await;
        match &self.port {
            CallbackPort::Vsock(listener, guest) => {
                let (socket, caller) = listener.accept().await?;
                Ok((caller.cid() == guest.0).then(|| Box::new(socket) as _))
            }
            CallbackPort::Hybrid(file) => Ok(Some(Box::new(file.listener.accept().await?.0))),
        }
    }
}

/// A listening Unix socket beside a VMM's, which is removed again on drop.
struct SocketFile {
    listener: UnixListener,
    directory: OwnedFd,
    name: OsString,
}

impl SocketFile {
    fn bind(vmm_socket: &Path, port: u32) -> io::Result<Self> {
        let vmm_socket = follow_links(vmm_socket);
        let mut name = vmm_socket.file_name().ok_or(ErrorKind::InvalidInput)?.to_owned();
        name.push(format!("_{port}"));
        let parent = Path::new(".").join(vmm_socket.parent().unwrap_or(Path::new("")));
        let directory = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        // The directory's own path may be too long for a socket's address.
        let address = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd())).join(&name);
        let file = Self { listener: UnixListener::bind(address)?, directory, name };
        if rustix::process::geteuid().is_root() {
            file.give_to(Uid::from_raw(rustix::fs::stat(&vmm_socket)?.st_uid))?;
        }
        Ok(file)
    }

    /// Lets a VMM that runs without privileges connect. The directory may be that VMM's, so this
    /// changes nothing but a socket, whatever has taken its name meanwhile.
    fn give_to(&self, owner: Uid) -> io::Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.directory, &self.name, flags, Mode::empty())?;
        let found = rustix::fs::fstat(&file)?;
        if FileType::from_raw_mode(found.st_mode) != FileType::Socket || found.st_nlink != 1 {
            return Err(io::Error::other("another file has taken the place of our socket"));
        }
        Ok(rustix::fs::chownat(&file, "", Some(owner), None, AtFlags::EMPTY_PATH)?)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If it stays, the next host takes another port.
        let _ = rustix::fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}

/// Follows only the last component. `canonicalize` would also resolve `/proc/PID/root`, to a path
/// that means something else outside the VMM's mount namespace.
fn follow_links(path: &Path) -> PathBuf {
    /// The kernel's own limit.
    const MOST_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { break };
        path.set_file_name(target);
    }
    path
}

/// The agent's side: calls `host` back, from the agent that listens at `agent_port`.
pub(crate) async fn verify(
    host: Peer,
    agent_port: u32,
    credentials: &Credentials,
) -> io::Result<()> {
    if credentials.port > LAST_PRIVILEGED {
        return Err(io::Error::other("any user can listen there"));
    }
    let mut call = Endpoint { peer: host, key: None }.dial_patiently(credentials.port).await?;
    let mut heard = [0; 32];
    call.socket.read_exact(&mut heard).await?;
    if heard != answer(&credentials.token, agent_port) {
        return Err(io::Error::other("somebody else answers there"));
    }
    Ok(())
}

impl Stream {
    /// The host's opening of a data or sync connection.
    pub(crate) async fn send_token(&mut self, token: &Token) -> io::Result<()> {
        self.socket.write_all(&token.0).await
    }

    pub(super) async fn expect_token(&mut self, token: &Token) -> io::Result<()> {
        let mut sent = Token::default();
        self.socket.read_exact(&mut sent.0).await?;
        // How long it takes to compare hashes tells nothing about the token.
        if Blake2s256::digest(sent.0) != Blake2s256::digest(token.0) {
            return Err(io::Error::other("it is not the host that began this recording"));
        }
        Ok(())
    }
}
