//! What runs in a simulated guest: our agent's session, or a script of trace-cmd's.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::world::{Fault, SimGuest, SimWorld};
use super::{ALL_DATA, PORTS, SYMBOLS, TIMEOUT, metadata, newer_metadata};
use crate::format::protocol::{MAX_PIECE, Message, Response};
use crate::protocol::{AgentAction, AgentInput, AgentSession, Completion};

/// Longer than the host waits for anything.
const HANG: Duration = Duration::from_secs(20);

fn response() -> Response {
    Response { sync: Some(("ptp".into(), 1)), data_ports: vec![2, 3], ..Response::default() }
}

pub(super) struct SimAgent {
    /// `None` for trace-cmd's.
    session: Option<AgentSession>,
    /// With the time at which it can be done.
    action: Option<(Instant, AgentAction)>,
    /// How long setting the machine up takes.
    pub(super) set_up_time: Duration,
    /// Another session has the machine.
    pub(super) is_busy: bool,
    has_turn: bool,
    pub(super) is_over: bool,
    pub(super) is_dead: bool,
}

impl SimAgent {
    pub(super) fn new(now: Instant, is_stock: bool) -> Self {
        Self {
            session: (!is_stock).then(|| AgentSession::new(now, Some(3 * TIMEOUT))),
            action: None,
            set_up_time: Duration::ZERO,
            is_busy: false,
            has_turn: false,
            is_over: false,
            is_dead: false,
        }
    }

    pub(super) fn is_stock(&self) -> bool {
        self.session.is_none()
    }

    pub(super) fn run(&mut self, world: &mut SimWorld, guest: &mut SimGuest) {
        guest.suffer(world);
        if self.is_over {
            return;
        }
        if guest.is_struck(world, Fault::AgentDies) {
            self.is_dead = true;
            return self.close(world, guest);
        }
        let Some(mut session) = self.session.take() else { return self.run_stock(world, guest) };
        if guest.is_struck(world, Fault::AgentIsStopped) {
            session.handle(world.now, AgentInput::Stop);
        }
        if let Some(outcome) = self.complete(world, guest) {
            self.action = None;
            session.handle(world.now, AgentInput::Done(outcome));
        }
        if let Some(action) = session.poll(world.now) {
            self.begin(world, guest, action);
        } else if let Some(traffic) = guest.to_host.exchange(
            &mut guest.to_agent,
            world,
            session.control(),
            session.deadline(),
        ) {
            session.handle(world.now, AgentInput::Traffic(traffic));
        }
        self.session = Some(session);
    }

    fn begin(&mut self, world: &mut SimWorld, guest: &mut SimGuest, action: AgentAction) {
        use AgentAction::*;
        assert!(
            matches!(
                self.action,
                None | Some((
                    _,
                    AwaitTurn | AwaitSyncPort | AwaitDataPorts | AwaitDrained | AwaitSyncEnd
                ))
            ),
            "work was called off"
        );
        let is_harmless = matches!(
            action,
            Authenticate { .. } | AwaitTurn | Restore { .. } | AwaitSyncEnd | Close
        );
        assert!(self.has_turn || is_harmless, "the machine is used out of turn");
        let mut due = world.soon();
        match action {
            Close => return self.close(world, guest),
            Inspect { .. } => due = world.now,
            SetUp { .. } => {
                guest.machine.set_up = Some(world.step());
                due += self.set_up_time;
            }
            _ => drop(world.step()),
        }
        if guest.is_struck(world, Fault::AgentWorkHangs) {
            due += HANG;
        }
        if guest.is_struck(world, Fault::AgentWorkIsSlow) {
            due += 2 * TIMEOUT;
        }
        world.is_due(due);
        self.action = Some((due, action));
    }

    fn complete(
        &mut self,
        world: &mut SimWorld,
        guest: &mut SimGuest,
    ) -> Option<Result<Completion>> {
        let (due, action) = self.action.as_ref()?;
        let is_possible = match action {
            AgentAction::AwaitTurn => !self.is_busy,
            AgentAction::AwaitSyncPort => guest.connected_ports > 0,
            AgentAction::AwaitDataPorts => guest.connected_ports == PORTS,
            AgentAction::AwaitDrained => !guest.to_host.is_stuck,
            _ => true,
        };
        if !is_possible || !world.is_due(*due) {
            return None;
        }
        self.has_turn |= matches!(action, AgentAction::AwaitTurn);
        self.has_turn &= !matches!(action, AgentAction::Restore { .. });
        Some(perform(action, world, guest))
    }

    fn close(&mut self, world: &mut SimWorld, guest: &mut SimGuest) {
        guest.to_host.send(world, None);
        (guest.are_links_closed, self.is_over) = (true, true);
    }

    /// trace-cmd sets up and traces as soon as its ports are connected.
    fn run_stock(&mut self, world: &mut SimWorld, guest: &mut SimGuest) {
        if guest.connected_ports == PORTS && guest.machine.on.is_none() {
            guest.machine.on = Some(world.step());
            for piece in metadata().chunks(MAX_PIECE) {
                guest.to_host.send(world, Some(Message::Metadata(piece.into())));
            }
            guest.to_host.send(world, Some(Message::MetadataEnd));
        }
        let answer = match guest.to_agent.receive(world) {
            None => return,
            Some(None) => return self.close(world, guest),
            Some(Some(Message::Request(_))) => {
                guest.machine.accepted = Some(world.step());
                Message::Response(response())
            }
            Some(Some(Message::Continue)) => Message::NotSupported,
            Some(Some(Message::Close)) => {
                (guest.sent, guest.are_links_closed) = (ALL_DATA, true);
                Message::Closed
            }
            Some(Some(other)) => panic!("trace-cmd's agent was sent {other:?}"),
        };
        guest.to_host.send(world, Some(answer));
    }
}

fn perform(action: &AgentAction, world: &mut SimWorld, guest: &mut SimGuest) -> Result<Completion> {
    // The machine is put back even by a `Restore` that has something to complain of.
    if let AgentAction::Restore { close_links } = action {
        guest.machine.restored = Some(world.step());
        guest.are_links_closed |= close_links;
    }
    if guest.is_victim {
        world.work(Fault::AgentWorkFails)?;
    }
    match action {
        AgentAction::OpenPorts { .. } => return Ok(Completion::Ports(response())),
        AgentAction::Describe => return Ok(Completion::Bytes(br#"{"kernel":"6.1"}"#[..].into())),
        AgentAction::Check { .. } => guest.machine.accepted = Some(world.step()),
        AgentAction::PackSymbols => return Ok(Completion::Bytes(SYMBOLS.into())),
        AgentAction::SetUp { whole_file } => {
            guest.machine.on = whole_file.then(|| world.step());
            return Ok(Completion::Metadata { stream: metadata(), warnings: Vec::new() });
        }
        AgentAction::SwitchOn => drop(guest.machine.on.get_or_insert(world.step())),
        AgentAction::Inspect { watch: true } if guest.is_struck(world, Fault::GuestTrigger) => {
            return Ok(Completion::Fired("an event".into()));
        }
        AgentAction::Report => {
            return Ok(Completion::Report { names: b"1 init\n".into(), stats: br#"["a"]"#.into() });
        }
        AgentAction::SwitchOff { .. } => drop(guest.machine.off.get_or_insert(world.step())),
        AgentAction::CountSent => return Ok(Completion::Count(guest.sent)),
        AgentAction::AwaitDrained => {
            ensure!(!guest.are_links_closed, "cannot send trace data");
            (guest.sent, guest.are_links_closed) = (ALL_DATA, true);
            return Ok(Completion::Count(0));
        }
        AgentAction::RenewMetadata => return Ok(Completion::Bytes(newer_metadata().into())),
        _ => {}
    }
    Ok(Completion::Nothing)
}
