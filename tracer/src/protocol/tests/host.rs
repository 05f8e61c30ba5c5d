//! A simulated host: the coordinator, and a session for each guest.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::world::{Fault, SimGuest, SimMachine, SimWorld};
use super::{COMMAND_TIME, TIMEOUT};
use crate::format::protocol::Request;
use crate::format::protocol::private::RecordOptions;
use crate::protocol::*;

/// Drives a [`GuestSession`], and keeps what that stores.
pub(super) struct SimSession {
    pub(super) session: GuestSession,
    work: Option<Instant>,
    is_connecting: bool,
    /// When the round that is under way can end, and whether it hangs.
    round: Option<(Instant, bool)>,
    has_hung_up: bool,
    has_closed_links: bool,
    is_reading: bool,

    pub(super) metadata: Vec<Vec<u8>>,
    pub(super) symbols: Vec<u8>,
    pub(super) has_stats: bool,
    pub(super) bytes: u64,
    pub(super) has_last_round: bool,
}

impl SimSession {
    pub(super) fn new(now: Instant, name: String, options: RecordOptions) -> Self {
        let request = Request { sync_offers: vec!["ptp".into()], ..Request::default() };
        let config = SessionConfig {
            name,
            request,
            options,
            timeout: TIMEOUT,
            wait_for_metadata: false,
            keep: false,
        };
        Self {
            session: GuestSession::new(now, config),
            work: None,
            is_connecting: false,
            round: None,
            has_hung_up: false,
            has_closed_links: false,
            is_reading: false,
            metadata: Vec::new(),
            symbols: Vec::new(),
            has_stats: false,
            bytes: 0,
            has_last_round: false,
        }
    }

    pub(super) fn run(&mut self, world: &mut SimWorld, guest: &mut SimGuest) {
        if self.session.is_over() {
            return;
        }
        if self.work.is_some_and(|due| world.is_due(due)) {
            self.work = None;
            let input = match outcome(world, guest) {
                Ok(()) => {
                    guest.connected_ports += usize::from(self.is_connecting);
                    SessionInput::Done
                }
                Err(error) => SessionInput::Failed(error),
            };
            self.session.handle(world.now, input);
        }
        if let Some((due, hangs)) = self.round
            && (!hangs || self.has_closed_links)
            && world.is_due(due)
        {
            self.round = None;
            self.session.handle(world.now, SessionInput::Synced(outcome(world, guest)));
        }
        if self.is_reading {
            let is_flowing = !guest.to_host.is_stuck && !self.has_closed_links;
            if is_flowing {
                self.bytes = guest.sent;
            }
            let has_ended = self.has_closed_links || (is_flowing && guest.are_links_closed);
            self.session.handle(world.now, SessionInput::Data { bytes: self.bytes, has_ended });
        }

        let before = self.session.progress().clone();
        if let Some(action) = self.session.poll(world.now) {
            world.step();
            return self.perform(world, guest, action);
        }
        if *self.session.progress() != before {
            world.step();
        }
        let (control, deadline) = (self.session.control(), self.session.deadline());
        let traffic = if self.has_hung_up {
            world.is_due(deadline).then_some(Traffic::Idle)
        } else {
            guest.to_agent.exchange(&mut guest.to_host, world, control, deadline)
        };
        if let Some(traffic) = traffic {
            self.session.handle(world.now, SessionInput::Traffic(traffic));
        }
    }

    fn perform(&mut self, world: &mut SimWorld, guest: &mut SimGuest, action: SessionAction) {
        self.is_connecting = matches!(action, SessionAction::Connect { .. });
        match action {
            SessionAction::Call | SessionAction::Connect { .. } => self.work = Some(world.soon()),
            SessionAction::Listen => {
                self.session.handle(world.now, SessionInput::Listening(HostHandshake::default()));
            }
            SessionAction::StartSync { .. } | SessionAction::AbandonSync => {
                self.round = Some((world.soon(), false));
            }
            SessionAction::FinishSync => {
                self.has_last_round = true;
                self.round = Some((world.soon(), guest.is_struck(world, Fault::SyncHangs)));
            }
            SessionAction::StoreMetadata { stream, .. } => {
                self.metadata.push(stream);
                self.work = Some(world.soon());
            }
            SessionAction::Store(GuestUpload::Symbols(symbols)) => self.symbols = symbols,
            SessionAction::Store(GuestUpload::Stats(_)) => self.has_stats = true,
            SessionAction::Store(GuestUpload::Names(_)) | SessionAction::StopListening => {}
            SessionAction::ReadData => self.is_reading = true,
            SessionAction::HangUp => {
                (self.work, self.has_hung_up) = (None, true);
                guest.to_agent.send(world, None);
            }
            SessionAction::CloseLinks => {
                (self.has_closed_links, guest.are_links_closed) = (true, true)
            }
        }
    }
}

fn outcome(world: &mut SimWorld, guest: &SimGuest) -> Result<()> {
    if guest.is_victim { world.work(Fault::SessionWorkFails) } else { Ok(()) }
}

/// Drives the [`Coordinator`].
pub(super) struct SimHost {
    coordinator: Coordinator,
    pub(super) sessions: Vec<SimSession>,
    pub(super) machine: SimMachine,
    work: Option<(Instant, CoordinatorAction)>,
    command_end: Option<Instant>,
    /// The step at which the command began.
    pub(super) released: Option<u32>,
    /// Whether the command had ended by itself when the recording did.
    pub(super) ran_to_end: bool,
    /// What each machine's file says of its failure.
    pub(super) endings: Vec<Option<String>>,
    pub(super) end: Option<Result<RecordingEnd>>,
}

impl SimHost {
    pub(super) fn new(now: Instant, guests: usize, flight: bool) -> Self {
        let names: Vec<_> = (0..guests).map(|number| format!("vm{number}")).collect();
        let options = RecordOptions { flight, watch: flight, ..RecordOptions::default() };
        Self {
            sessions: names
                .iter()
                .map(|name| SimSession::new(now, name.clone(), options.clone()))
                .collect(),
            coordinator: Coordinator::new(now, names, flight, flight),
            machine: SimMachine::default(),
            work: None,
            command_end: None,
            released: None,
            ran_to_end: false,
            endings: Vec::new(),
            end: None,
        }
    }

    pub(super) fn run(&mut self, world: &mut SimWorld, guests: &mut [SimGuest]) {
        for (session, guest) in self.sessions.iter_mut().zip(guests) {
            session.run(world, guest);
        }
        let progress = self.sessions.iter().map(|it| it.session.progress().clone()).collect();
        let mut inputs = vec![CoordinatorInput::Guests(progress)];
        if world.strikes(Fault::Signal) {
            inputs.push(CoordinatorInput::Signal);
        }
        if world.strikes(Fault::StoreFails) {
            inputs.push(CoordinatorInput::StoreFailed("the disk is full".into()));
        }
        if self.command_end.take_if(|end| world.is_due(*end)).is_some() {
            self.ran_to_end = self.machine.off.is_none();
            inputs.push(CoordinatorInput::Ended(Ok(())));
        }
        if let Some((_, action)) = self.work.take_if(|(due, _)| world.is_due(*due)) {
            let outcome = self.complete(world, &action);
            inputs.push(CoordinatorInput::Done(outcome));
        }
        for input in inputs {
            self.coordinator.handle(world.now, input);
        }
        while let Some(action) = self.coordinator.poll(world.now) {
            self.perform(world, action);
        }
        if let Some(deadline) = self.coordinator.deadline() {
            world.is_due(deadline);
        }
    }

    fn perform(&mut self, world: &mut SimWorld, action: CoordinatorAction) {
        match action {
            CoordinatorAction::Enter(phase) => {
                world.step();
                for it in &mut self.sessions {
                    it.session.handle(world.now, SessionInput::Phase(phase));
                }
            }
            CoordinatorAction::Show(_) => {}
            CoordinatorAction::StoreEndings { failures, .. } => self.endings = failures,
            CoordinatorAction::Return(end) => {
                assert!(self.sessions.iter().all(|it| it.session.is_over()), "a session is left");
                world.step();
                self.end = Some(end);
            }
            CoordinatorAction::CheckTrigger | CoordinatorAction::UpdateStore => {
                if matches!(action, CoordinatorAction::CheckTrigger)
                    && world.strikes(Fault::HostTrigger)
                {
                    self.coordinator.handle(world.now, CoordinatorInput::Fired("an event".into()));
                }
                self.coordinator.handle(world.now, CoordinatorInput::Done(Ok(())));
            }
            _ => {
                let step = Some(world.step());
                match action {
                    CoordinatorAction::SetUp => self.machine.set_up = step,
                    CoordinatorAction::Finish => self.machine.off = step,
                    _ => {}
                }
                self.work = Some((world.soon() + Duration::from_millis(1), action));
            }
        }
    }

    fn complete(&mut self, world: &mut SimWorld, action: &CoordinatorAction) -> Result<()> {
        let step = Some(world.step());
        if matches!(action, CoordinatorAction::Finish | CoordinatorAction::Undo) {
            self.machine.restored = step;
        }
        world.work(Fault::HostWorkFails)?;
        match action {
            CoordinatorAction::SwitchOn => self.machine.on = step,
            CoordinatorAction::Release => {
                (self.released, self.command_end) = (step, Some(world.now + COMMAND_TIME));
            }
            _ => {}
        }
        Ok(())
    }
}
