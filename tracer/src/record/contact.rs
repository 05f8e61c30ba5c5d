//! From the argument of `-A` to a connection to that guest's agent.

use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::sync::mpsc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use log::warn;

use crate::base::ids::Pid;
use crate::format::protocol::private::Description;
use crate::kernel::system;
use crate::plan::{Address, KeyFile, Target};
use crate::protocol::{HostHandshake, Inquiry};
use crate::transport::{self, Callback, Connection, Endpoint, Key, Peer, Stream};
use crate::vm;

/// How long the resolver gets for a name without a dot, which is more likely a mistyped VM.
const SHORT_LOOKUP: Duration = Duration::from_secs(1);
/// trace-cmd's agent is busy for a moment after it has hung up.
const REDIAL_PAUSE: Duration = Duration::from_millis(500);

/// Where an agent should be.
pub(crate) struct Contact {
    /// In the order in which to try them.
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) port: u32,
    /// If the guest was found by its name.
    pub(crate) vmm: Option<Pid>,
    /// An agent on vsock need not have the key.
    key_is_shared: bool,
    timeout: Duration,
}

/// A control connection on which nothing has been said yet.
pub(crate) struct AgentCall {
    pub(crate) endpoint: Endpoint,
    pub(super) connection: Connection,
    port: u32,
}

impl Contact {
    /// Looks names up. It connects to nothing.
    pub(crate) fn find(
        target: &Target,
        key_file: Option<&KeyFile>,
        timeout: Duration,
    ) -> Result<Self> {
        let found = match &target.address {
            Address::Cid(cid) => (vec![Peer::Vsock(*cid)], None),
            Address::Unix(path) => (vec![Peer::Hybrid(path.clone())], None),
            Address::Host(host) => {
                (resolve(host, timeout).with_context(|| format!("bad address {host}"))?, None)
            }
            Address::Name(name) => match vm::find(name) {
                Ok(vm) => (Vec::from_iter(vsock_of(&vm)), Some(vm.pid)),
                Err(error) => {
                    let limit = if name.contains('.') { timeout } else { SHORT_LOOKUP };
                    (resolve(name, limit).ok_or(error)?, None)
                }
            },
        };
        Self::at(found, target, key_file, timeout)
    }

    /// The same for a VM of this host, whose name is never taken for that of another machine.
    pub(super) fn on_this_host(
        target: &Target,
        key_file: Option<&KeyFile>,
        timeout: Duration,
    ) -> Result<Self> {
        let Address::Name(name) = &target.address else {
            return Self::find(target, key_file, timeout);
        };
        let vm = vm::find(name)?;
        Self::at((Vec::from_iter(vsock_of(&vm)), Some(vm.pid)), target, key_file, timeout)
    }

    fn at(
        (peers, vmm): (Vec<Peer>, Option<Pid>),
        target: &Target,
        key_file: Option<&KeyFile>,
        timeout: Duration,
    ) -> Result<Self> {
        let key = key_file.map(|file| Key::read(&file.path)).transpose()?;
        Ok(Self {
            endpoints: peers.into_iter().map(|peer| Endpoint { peer, key: key.clone() }).collect(),
            port: target.port,
            vmm,
            key_is_shared: key_file.is_some_and(|file| file.is_shared),
            timeout,
        })
    }

    pub(crate) async fn call(&self) -> Result<AgentCall> {
        let mut refusal = anyhow!("it has no address");
        for endpoint in &self.endpoints {
            let mut endpoint = endpoint.clone();
            let mut dialled = dial(&endpoint, self.port, self.timeout).await;
            if self.key_is_shared
                && !matches!(endpoint.peer, Peer::Tcp(_))
                && dialled.as_ref().is_err_and(transport::is_key_refused)
            {
                warn!("the agent at {} does not have the key, so trying without", endpoint.peer);
                endpoint.key = None;
                tokio::time::sleep(REDIAL_PAUSE).await;
                dialled = dial(&endpoint, self.port, self.timeout).await;
            }
            match dialled {
                Ok(stream) => {
                    let connection = Connection::new(stream);
                    return Ok(AgentCall { endpoint, connection, port: self.port });
                }
                Err(error) => refusal = explain(&endpoint.peer, self.port, &error),
            }
        }
        Err(refusal)
    }
}

impl AgentCall {
    /// Listens for the agent's call back, if there may be one.
    pub(super) fn listen(&self) -> (HostHandshake, Option<Callback>) {
        let Endpoint { peer, key } = &self.endpoint;
        let mut handshake =
            HostHandshake { is_tcp: matches!(peer, Peer::Tcp(_)), ..HostHandshake::default() };
        if handshake.is_tcp || key.is_some() {
            return (handshake, None);
        }
        let callback = Callback::listen(peer, self.port);
        match &callback {
            Ok(callback) => handshake.credentials = Some(callback.credentials),
            Err(error) => {
                handshake.callback_failure =
                    Some(format!("cannot listen for a call back from {peer}: {error}"));
            }
        }
        (handshake, callback.ok())
    }

    /// What the guest can trace. `None` if its agent is trace-cmd's, which cannot say.
    pub(crate) async fn describe(mut self, timeout: Duration) -> Result<Option<Description>> {
        let (handshake, callback) = self.listen();
        let mut inquiry = Inquiry::new(Instant::now(), handshake, system::new_trace_id(), timeout)?;
        let answer = async {
            loop {
                let traffic = self.connection.next(inquiry.control(), inquiry.deadline()).await;
                if let Poll::Ready(description) = inquiry.handle(Instant::now(), traffic)? {
                    return Ok(description);
                }
            }
        };
        tokio::select! {
            answer = answer => answer,
            error = serve_callback(callback) => Err(error),
        }
    }
}

fn vsock_of(vm: &vm::RunningVm) -> Option<Peer> {
    vm.vsock_socket.clone().map(Peer::Hybrid).or(vm.cid.map(Peer::Vsock))
}

/// Answers the agent's calls until this future is dropped, or the listener fails.
pub(super) async fn serve_callback(callback: Option<Callback>) -> anyhow::Error {
    let Some(callback) = callback else { return std::future::pending().await };
    let error = callback.serve().await;
    anyhow!("cannot take the agent's call back: {error}")
}

pub(super) async fn dial(endpoint: &Endpoint, port: u32, timeout: Duration) -> io::Result<Stream> {
    tokio::time::timeout(timeout, endpoint.dial_patiently(port)).await?
}

fn resolve(host: &str, limit: Duration) -> Option<Vec<Peer>> {
    let (host, (tell, told)) = (host.to_owned(), mpsc::channel());
    // The resolver cannot be interrupted, so it is left behind.
    std::thread::spawn(move || tell.send((host, 0).to_socket_addrs()));
    Some(told.recv_timeout(limit).ok()?.ok()?.map(Peer::Tcp).collect())
}

fn explain(peer: &Peer, port: u32, error: &io::Error) -> anyhow::Error {
    let agent = if matches!(peer, Peer::Tcp(_)) {
        "tracer agent -N THIS_HOST --key-file FILE"
    } else {
        "tracer agent"
    };
    match (error.kind(), error.raw_os_error(), peer) {
        (ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, ..) => {
            anyhow!("no agent listens at {peer}, port {port}: start `{agent}` in the guest")
        }
        (ErrorKind::TimedOut, ..) => {
            anyhow!(
                "{peer} does not answer: is the guest running, and not paused? See `tracer doctor`"
            )
        }
        (_, Some(libc::ENODEV | libc::EAFNOSUPPORT | libc::EHOSTUNREACH), Peer::Vsock(cid)) => {
            anyhow!("no VM has the vsock CID {cid}: `tracer map` shows the VMs and their CIDs")
        }
        _ => anyhow!("cannot reach {peer}, port {port}: {error}"),
    }
}
