//! From the argument of `-A` to a conversation with that guest's agent.

use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::info;

use crate::format::ids::Pid;
use crate::format::protocol::private::{BulkKind, Description, Note};
use crate::format::protocol::{Message, Request, Response, VERSION};
use crate::kernel::system;
use crate::plan::{Address, Target};
use crate::transport::{Broken, Conversation, Endpoint, Key, Peer, Stream};
use crate::vm;

/// An agent that shows signs of life gets this many times `--timeout` to make progress.
pub(super) const SLOW: u32 = 6;
/// How long the resolver gets for a name without a dot, which is more likely a mistyped VM.
const SHORT_LOOKUP: Duration = Duration::from_secs(1);

/// Where an agent should be.
pub(crate) struct Contact {
    /// In the order in which to try them.
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) port: u32,
    /// If the guest was found by its name.
    pub(crate) vmm: Option<Pid>,
    timeout: Duration,
}

/// A control connection on which nothing has been said yet.
pub(crate) struct Call {
    pub(crate) endpoint: Endpoint,
    pub(crate) conversation: Conversation,
}

impl Contact {
    /// Looks names up. It connects to nothing.
    pub(crate) fn find(
        target: &Target,
        key_file: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self> {
        let key = key_file.map(Key::read).transpose()?;
        let (peers, vmm) = match &target.address {
            Address::Cid(cid) => (vec![Peer::Vsock(*cid)], None),
            Address::Unix(path) => (vec![Peer::Hybrid(path.clone())], None),
            Address::Host(host) => {
                (resolve(host, timeout).with_context(|| format!("bad address {host}"))?, None)
            }
            Address::Name(name) => match vm::find(name) {
                Ok(vm) => {
                    let peer = vm.vsock_socket.map(Peer::Hybrid).or(vm.cid.map(Peer::Vsock));
                    (Vec::from_iter(peer), Some(vm.pid))
                }
                Err(error) => {
                    let limit = if name.contains('.') { timeout } else { SHORT_LOOKUP };
                    (resolve(name, limit).ok_or(error)?, None)
                }
            },
        };
        let endpoint = |peer: Peer| {
            let is_tcp = matches!(peer, Peer::Tcp(_));
            if key.is_some() && !is_tcp {
                info!("{peer} is reached without the key, which is for TCP");
            }
            Endpoint { peer, key: key.clone().filter(|_| is_tcp) }
        };
        Ok(Self {
            endpoints: peers.into_iter().map(endpoint).collect(),
            port: target.port,
            vmm,
            timeout,
        })
    }

    pub(crate) async fn call(&self) -> Result<Call> {
        let mut refusal = anyhow!("it has no address");
        for endpoint in &self.endpoints {
            match dial(endpoint, self.port, self.timeout).await {
                Ok(stream) => {
                    let conversation = Conversation::new(stream, self.timeout);
                    return Ok(Call { endpoint: endpoint.clone(), conversation });
                }
                Err(error) => refusal = explain(&endpoint.peer, self.port, &error),
            }
        }
        Err(refusal)
    }
}

impl Call {
    /// Sends the request, and waits for the response.
    pub(super) async fn open(&mut self, request: Request) -> Result<Response> {
        let request = Message::Request(Request { tracer: Some(VERSION), ..request });
        self.conversation.send(request).context("its flags are too long for the protocol")?;
        match self.conversation.receive().await {
            Ok(Message::Response(response)) => {
                self.conversation.is_private = response.tracer.is_some();
                Ok(response)
            }
            Ok(other) => bail!("the agent answers with {}", other.name()),
            Err(Broken::Closed) if matches!(self.endpoint.peer, Peer::Tcp(_)) => bail!(
                "the agent hung up. It may be busy, want another client than us (-N), or want a \
                 key (--key-file): see its messages"
            ),
            Err(Broken::Closed) => bail!("the agent hung up. It may be busy: see its messages"),
            Err(broken) => Err(broken).context("the agent does not answer"),
        }
    }

    /// What the guest can trace. `None` if its agent is trace-cmd's, which cannot say.
    pub(crate) async fn describe(mut self, timeout: Duration) -> Result<Option<Description>> {
        // With no flags and no sync, a stock agent gives up and is free again.
        let request = Request { trace_id: system::new_trace_id(), ..Request::default() };
        if self.open(request).await?.tracer.is_none() {
            return Ok(None);
        }
        self.conversation.send_note(Note::Describe)?;
        let mut bytes = Vec::new();
        let receive = async {
            loop {
                match self.conversation.receive().await? {
                    Message::Bulk { kind: kind @ BulkKind::Description, last, piece } => {
                        bytes.extend(piece);
                        ensure!(
                            bytes.len() <= kind.limit(),
                            "its description is over {} MiB",
                            kind.limit() >> 20
                        );
                        if last {
                            return Ok(Some(serde_json::from_slice(&bytes)?));
                        }
                    }
                    Message::Note(Note::Error { text }) => bail!("{text}"),
                    other => bail!("the agent answers with {}", other.name()),
                }
            }
        };
        tokio::time::timeout(timeout * SLOW, receive).await.context("the agent takes too long")?
    }
}

pub(super) async fn dial(endpoint: &Endpoint, port: u32, timeout: Duration) -> io::Result<Stream> {
    let deadline = Instant::now() + timeout;
    loop {
        match tokio::time::timeout_at(deadline.into(), endpoint.dial(port)).await? {
            // vsock gives up by itself after 2 s, which a busy guest can miss.
            Err(error) if error.kind() == ErrorKind::TimedOut && Instant::now() < deadline => {}
            outcome => return outcome,
        }
    }
}

fn resolve(host: &str, limit: Duration) -> Option<Vec<Peer>> {
    let (host, (tell, told)) = (host.to_owned(), mpsc::channel());
    // The resolver cannot be interrupted, so it is left behind.
    std::thread::spawn(move || tell.send((host, 0).to_socket_addrs()));
    Some(told.recv_timeout(limit).ok()?.ok()?.map(Peer::Tcp).collect())
}

fn explain(peer: &Peer, port: u32, error: &io::Error) -> anyhow::Error {
    let agent =
        if matches!(peer, Peer::Tcp(_)) { "tracer agent -N THIS_HOST" } else { "tracer agent" };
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
