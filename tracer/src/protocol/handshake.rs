//! The host's request and the agent's response, with which a recording and an inquiry both begin.

use anyhow::{Context, Result, bail};
use log::warn;

use super::capabilities::Capabilities;
use super::{Broken, ControlChannel};
use crate::format::protocol::{Credentials, Message, Request, Response, Token, VERSION};

/// How the host has reached an agent.
#[derive(Default)]
pub(crate) struct HostHandshake {
    pub(crate) is_tcp: bool,
    /// Where the host listens for the agent's call back.
    pub(crate) credentials: Option<Credentials>,
    /// Why it cannot. Whether it will do without is for the agent to say.
    pub(crate) callback_failure: Option<String>,
}

impl HostHandshake {
    pub(super) fn send_request(
        &self,
        control: &mut ControlChannel,
        request: Request,
    ) -> Result<()> {
        let request = Request { tracer: Some(VERSION), credentials: self.credentials, ..request };
        control
            .try_send(&Message::Request(request))
            .context("its flags are too long for the protocol")
    }

    /// The response, once it has come. From then on `control` knows what the agent can do.
    pub(super) fn take_response(&self, control: &mut ControlChannel) -> Result<Option<Response>> {
        let response = match control.receive() {
            Ok(None) => return Ok(None),
            Ok(Some(Message::Response(response))) => response,
            Ok(Some(other)) => bail!("the agent answers with {}", other.name()),
            Err(Broken::Closed) if self.is_tcp => bail!(
                "the agent hung up. It may be busy, want another client than us (-N), or want a \
                 key (--key-file): see its messages"
            ),
            Err(Broken::Closed) => bail!("the agent hung up. It may be busy: see its messages"),
            Err(broken) => return Err(broken).context("the agent does not answer"),
        };
        control.peer = Capabilities::of(response.tracer);
        // A response without ports comes before a refusal.
        if response.data_ports.is_empty()
            && let Some(failure) = &self.callback_failure
        {
            warn!("{failure}");
        }
        Ok(Some(response))
    }

    /// What the agent wants to hear first on its other ports.
    pub(super) fn token(&self, response: &Response) -> Option<Token> {
        if response.wants_token { Some(self.credentials?.token) } else { None }
    }
}
