//! Drives the [`AgentSession`] of one control connection.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::AgentState;
use super::worker::AgentWorker;
use crate::protocol::{AgentAction, AgentInput, AgentSession};
use crate::transport::{Connection, Stream};

pub(super) struct AgentDriver {
    control: HostConnection,
    worker: AgentWorker,
}

/// The session, with all that feeds it but the worker.
struct HostConnection {
    session: AgentSession,
    connection: Connection,
    /// `None` once the session has been told to stop.
    stopping: Option<watch::Receiver<bool>>,
}

impl AgentDriver {
    /// Goes as far as a stranger may. `None` if the peer is turned away.
    pub(super) async fn admit(agent: Arc<AgentState>, stream: Stream) -> Option<Self> {
        let (stream, arrival) = agent.config.authentication.open(stream).await?;
        let control = HostConnection {
            session: AgentSession::new(Instant::now(), agent.config.timeout),
            connection: Connection::new(stream),
            stopping: Some(agent.stopping.clone()),
        };
        let mut driver = Self { control, worker: AgentWorker::new(agent, arrival) };
        let mut action = driver.control.next_action().await;
        loop {
            match action {
                AgentAction::AwaitTurn => return Some(driver),
                AgentAction::Close => return None,
                _ => action = driver.carry_out(action).await,
            }
        }
    }

    /// Goes on from there to the end.
    pub(super) async fn serve(mut self) {
        let mut action = AgentAction::AwaitTurn;
        while !matches!(action, AgentAction::Close) {
            action = self.carry_out(action).await;
        }
        self.worker.close_links();
    }

    /// Keeps the connection going meanwhile, and returns the next action.
    async fn carry_out(&mut self, action: AgentAction) -> AgentAction {
        let outcome = tokio::select! {
            biased;
            outcome = self.worker.perform(action) => outcome,
            next = self.control.next_action() => return next,
        };
        self.control.session.handle(Instant::now(), AgentInput::Done(outcome));
        self.control.next_action().await
    }
}

impl HostConnection {
    /// Dropping this future loses nothing.
    async fn next_action(&mut self) -> AgentAction {
        loop {
            if let Some(action) = self.session.poll(Instant::now()) {
                return action;
            }
            let stopped = async {
                match &mut self.stopping {
                    Some(stopping) => drop(stopping.wait_for(|&stopping| stopping).await),
                    None => std::future::pending().await,
                }
            };
            let input = tokio::select! {
                traffic = self.connection.next(self.session.control(), self.session.deadline()) => {
                    AgentInput::Traffic(traffic)
                }
                () = stopped => AgentInput::Stop,
            };
            if matches!(input, AgentInput::Stop) {
                self.stopping = None;
            }
            self.session.handle(Instant::now(), input);
        }
    }
}
