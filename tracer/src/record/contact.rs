//! From the argument of `-A` to a conversation with that guest's agent.

use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::warn;

use crate::base::ids::Pid;
use crate::format::protocol::private::{BulkKind, Description, Note};
use crate::format::protocol::{Message, Request, Response, Token, VERSION};
use crate::kernel::system;
use crate::plan::{Address, KeyFile, Target};
use crate::transport::{self, Broken, Callback, Conversation, Endpoint, Key, Peer, Stream};
use crate::vm;

/// An agent that shows signs of life gets this many times `--timeout` to make progress.
pub(super) const SLOW: u32 = 6;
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
pub(crate) struct Call {
    pub(crate) endpoint: Endpoint,
    pub(crate) conversation: Conversation,
    /// What the agent wants to hear first on its other ports, once it has responded.
    pub(super) token: Option<Token>,
    port: u32,
}

impl Contact {
    /// Looks names up. It connects to nothing.
    pub(crate) fn find(
        target: &Target,
        key_file: Option<&KeyFile>,
        timeout: Duration,
    ) -> Result<Self> {
        let key = key_file.map(|file| Key::read(&file.path)).transpose()?;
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
        Ok(Self {
            endpoints: peers.into_iter().map(|peer| Endpoint { peer, key: key.clone() }).collect(),
            port: target.port,
            vmm,
            key_is_shared: key_file.is_some_and(|file| file.is_shared),
            timeout,
        })
    }

    pub(crate) async fn call(&self) -> Result<Call> {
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
                    let conversation = Conversation::new(stream, self.timeout);
                    return Ok(Call { endpoint, conversation, token: None, port: self.port });
                }
                Err(error) => refusal = explain(&endpoint.peer, self.port, &error),
            }
        }
        Err(refusal)
    }
}

impl Call {
    /// Listens for the agent's call back, if there may be one.
    fn listen(&self) -> io::Result<Option<Callback>> {
        let Endpoint { peer: peer @ (Peer::Vsock(_) | Peer::Hybrid(_)), key: None } =
            &self.endpoint
        else {
            return Ok(None);
        };
        Callback::listen(peer, self.port).map(Some)
    }

    /// Sends the request, and waits for the response.
    pub(super) async fn open(&mut self, request: Request) -> Result<Response> {
        // Whether it will do without is for the agent to say.
        let listening = self.listen();
        let callback = listening.as_ref().ok().and_then(Option::as_ref);
        let credentials = callback.map(|callback| callback.credentials);
        let request = Message::Request(Request { tracer: Some(VERSION), credentials, ..request });
        self.conversation.send(request).context("its flags are too long for the protocol")?;
        let answer = match callback {
            None => self.conversation.receive().await,
            Some(callback) => tokio::select! {
                answer = self.conversation.receive() => answer,
                error = callback.serve() => bail!("cannot take the agent's call back: {error}"),
            },
        };
        match answer {
            Ok(Message::Response(response)) => {
                self.conversation.is_private = response.tracer.is_some();
                // A response without ports comes before a refusal.
                if let (Err(error), []) = (&listening, &response.data_ports[..]) {
                    warn!("cannot listen for a call back from {}: {error}", self.endpoint.peer);
                }
                self.token = credentials.filter(|_| response.wants_token).map(|it| it.token);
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
