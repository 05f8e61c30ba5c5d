//! Decides whether the peer of a control connection is served.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use log::{debug, warn};
use tokio::time::timeout;

use super::Agent;
use super::host::Host;
use crate::format::protocol::{Message, Request};
use crate::transport::{self, Key, Opening, PROOF_TIMEOUT, Peer, Proof, Route, Stream};

/// Shorter than a host waits for its response, so that it still hears why there is none.
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(8);
const OTHER_WAYS: &str = "give both sides the same --key-file, or start `tracer agent --no-auth`, \
                          which serves every user of the host";

/// What a peer has to prove, besides having the right address.
pub(crate) enum Authentication {
    /// `--no-auth`.
    None,
    /// That it is root on the host, or controls the VMM's socket.
    Callback,
    Key(Key),
}

/// A host that has been let in.
pub(super) struct Admitted {
    pub(super) host: Host,
    pub(super) request: Request,
    /// What its data and sync connections have to show.
    pub(super) proof: Option<Proof>,
}

/// Reads the request, and does nothing that it asks for.
pub(super) async fn admit(agent: Arc<Agent>, stream: Stream) -> Option<Admitted> {
    let (route, authentication) = (stream.route(), &agent.config.authentication);
    let opening = match authentication {
        Authentication::Key(key) => {
            let opened = timeout(PROOF_TIMEOUT, stream.open_with(key)).await.ok()?;
            opened.inspect_err(|error| warn!("refused a peer: {error}")).ok()?
        }
        Authentication::None | Authentication::Callback => Opening::Plain(stream),
    };
    let has_key = matches!(opening, Opening::Encrypted(_));
    let (Opening::Plain(stream) | Opening::Encrypted(stream)) = opening;
    let mut host = Host::new(stream, agent.stopping.clone());
    let request = match host.receive().await {
        Ok(Message::Request(request)) => request,
        Ok(other) => {
            warn!("a peer sent {} in place of a request", other.name());
            return None;
        }
        Err(error) => {
            debug!("no request came: {error:#}");
            return None;
        }
    };
    host.greet(request.tracer);
    let proof = match authentication {
        Authentication::None => Ok(None),
        Authentication::Callback => call_back(route, &request).await.map(Some),
        Authentication::Key(key) if has_key => Ok(Some(Proof::Key(key.clone()))),
        Authentication::Key(_) => Err(anyhow!(
            "it does not hold the agent's key. Give both sides the same --key-file. trace-cmd knows \
             no key, and needs `tracer agent --no-auth`"
        )),
    };
    match proof {
        Ok(proof) => Some(Admitted { host, request, proof }),
        Err(why) => {
            warn!("refused a peer: {why:#}");
            host.fail(&why.context("the agent refuses this host")).await;
            None
        }
    }
}

async fn call_back(route: Route, request: &Request) -> Result<Proof> {
    let Route::Vsock { peer_cid, local_port, .. } = route else { bail!("TCP needs a key") };
    if request.tracer.is_none() {
        bail!(
            "trace-cmd cannot prove that it is root on the host. Record with tracer, or start \
             `tracer agent --no-auth`, which serves every user of the host"
        );
    }
    let credentials = request.credentials.with_context(|| {
        format!(
            "it has not proved that it is root on the host, or controls the VMM's socket. Run an \
             up-to-date tracer there as root, {OTHER_WAYS}"
        )
    })?;
    let call = transport::verify(Peer::Vsock(peer_cid), local_port, &credentials);
    match timeout(CALLBACK_TIMEOUT, call).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(()) => Ok(Proof::Token(credentials.token)),
        Err(error) => bail!(
            "the call back to its vsock port {} failed ({error}). If the guest may not connect to \
             the host, {OTHER_WAYS}",
            credentials.port
        ),
    }
}
