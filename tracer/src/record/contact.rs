//! From the argument of `-A` to a connection to that guest's agent.

mod failures;

use std::io;
use std::net::ToSocketAddrs;
use std::sync::mpsc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use log::warn;

use super::inventory::VmIdentity;
use crate::base::ids::Pid;
use crate::format::protocol::private::Description;
use crate::kernel::{kvm, system};
use crate::plan::{Address, KeyFile, Target};
use crate::protocol::{HostHandshake, Inquiry};
use crate::transport::{self, Callback, Connection, Endpoint, Key, Peer, Route, Stream};
use crate::vm::{self, NoSuchVm, NoVsock, RunningVm};

/// How long the resolver gets for a name without a dot, which is more likely a mistyped VM.
const SHORT_LOOKUP: Duration = Duration::from_secs(1);
/// trace-cmd's agent is busy for a moment after it has hung up.
const REDIAL_PAUSE: Duration = Duration::from_millis(500);

/// Where an agent should be.
pub(crate) struct Contact {
    /// In the order in which to try them.
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) port: u32,
    /// If the guest was found by more than a CID of the kernel's, which a command line may misstate.
    pub(crate) vmm: Option<Pid>,
    /// The VM that is meant, if it is known.
    vm: Option<RunningVm>,
    /// The VM has no vsock, so the machine of the same name is tried by TCP.
    no_vsock: Option<NoVsock>,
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
        let at = |peers| Self::at(peers, target, key_file, timeout);
        match &target.address {
            Address::Cid(cid) => match vm::find_by_number(cid.0, target.name.as_deref())? {
                Some(vm) if vsock_of(&vm) != Some(Peer::Vsock(*cid)) => {
                    Self::of_vm(vm, target, key_file, timeout)
                }
                vm => Ok(Self { vm, ..at(vec![Peer::Vsock(*cid)])? }),
            },
            Address::Unix(path) => at(vec![Peer::Hybrid(path.clone())]),
            Address::Host(host) => {
                at(resolve(host, timeout).with_context(|| format!("bad address {host}"))?)
            }
            Address::Name(name) => match vm::find(name) {
                Ok(vm) => Self::of_vm(vm, target, key_file, timeout),
                Err(error) if error.is::<NoSuchVm>() || error.is::<NoVsock>() => {
                    let limit = if name.contains('.') { timeout } else { SHORT_LOOKUP };
                    let no_vsock = error.downcast_ref().cloned();
                    Ok(Self { no_vsock, ..at(resolve(name, limit).ok_or(error)?)? })
                }
                Err(error) => Err(error),
            },
        }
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
        Self::of_vm(vm::find(name)?, target, key_file, timeout)
    }

    fn of_vm(
        vm: RunningVm,
        target: &Target,
        key_file: Option<&KeyFile>,
        timeout: Duration,
    ) -> Result<Self> {
        let contact = Self::at(Vec::from_iter(vsock_of(&vm)), target, key_file, timeout)?;
        Ok(Self { vmm: Some(vm.pid), vm: Some(vm), ..contact })
    }

    /// How to tell its VM among those of this host, if there is a way before the agent has answered.
    pub(super) fn vm_identity(&self) -> Option<VmIdentity> {
        match (self.vmm, self.endpoints.as_slice()) {
            (Some(vmm), _) => Some(VmIdentity::Vmm(vmm)),
            (None, [Endpoint { peer: Peer::Vsock(cid), .. }]) => Some(VmIdentity::Cid(*cid)),
            (None, _) => None,
        }
    }

    fn at(
        peers: Vec<Peer>,
        target: &Target,
        key_file: Option<&KeyFile>,
        timeout: Duration,
    ) -> Result<Self> {
        let key = key_file.map(|file| Key::read(&file.path)).transpose()?;
        Ok(Self {
            endpoints: peers.into_iter().map(|peer| Endpoint { peer, key: key.clone() }).collect(),
            port: target.port,
            vmm: None,
            vm: None,
            no_vsock: None,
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
                    self.ensure_right_vmm(&endpoint.peer, stream.route())?;
                    let connection = Connection::new(stream);
                    return Ok(AgentCall { endpoint, connection, port: self.port });
                }
                Err(error) => refusal = self.explain(&endpoint.peer, &error),
            }
        }
        Err(refusal)
    }

    /// VMs that are restored from one snapshot make their sockets at one path, and the last wins.
    fn ensure_right_vmm(&self, peer: &Peer, route: Route) -> Result<()> {
        if let (Some(vm), Route::Unix { peer_pid: Some(other) }) = (&self.vm, route)
            && other != vm.pid
            && !kvm::vcpu_ids(other).is_empty()
        {
            bail!(
                "another VMM (pid {other}) has replaced the socket of {vm} at {peer}: give each VM \
                 a path, or a jail, of its own"
            );
        }
        Ok(())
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

fn vsock_of(vm: &RunningVm) -> Option<Peer> {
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
