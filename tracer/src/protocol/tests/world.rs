//! Simulated time, the fault that is planned, and the link to each guest.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::format::protocol::Message;
use crate::format::protocol::private::PeerNote;
use crate::protocol::{Broken, ControlChannel, Traffic};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    // These strike one guest.
    Cut,
    Silence,
    AgentDies,
    AgentIsStopped,
    AgentWorkFails,
    AgentWorkIsSlow,
    AgentWorkHangs,
    SessionWorkFails,
    /// A round of the sync ends only with its connection.
    SyncHangs,
    GuestTrigger,
    // These strike the host.
    HostDies,
    HostWorkFails,
    StoreFails,
    Signal,
    HostTrigger,
}

pub(super) struct SimWorld {
    pub(super) now: Instant,
    random: u64,
    /// Counts all that happens, but for what is merely periodic.
    pub(super) steps: u32,
    /// With the step from which it strikes.
    pub(super) faults: Vec<(Fault, u32)>,
    /// The earliest time that anybody waits for.
    wake: Option<Instant>,
    is_busy: bool,
}

impl SimWorld {
    pub(super) fn new(seed: u64, faults: &[(Fault, u32)]) -> Self {
        let (now, faults) = (Instant::now(), faults.into());
        Self { now, random: seed, steps: 0, faults, wake: None, is_busy: false }
    }

    /// Counts a step, and returns its number.
    pub(super) fn step(&mut self) -> u32 {
        self.is_busy = true;
        self.steps += 1;
        self.steps
    }

    /// Up to 40 ms from now, and often at once.
    pub(super) fn soon(&mut self) -> Instant {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        self.now + Duration::from_millis(((self.random >> 33) % 60).saturating_sub(20))
    }

    /// Whether `time` has come. If not, the world wakes up then.
    pub(super) fn is_due(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        } else {
            self.is_busy = true;
        }
        time <= self.now
    }

    /// True once, when the time of this fault has come.
    pub(super) fn strikes(&mut self, fault: Fault) -> bool {
        let due = self.faults.iter().position(|&(it, step)| it == fault && step <= self.steps);
        self.is_busy |= due.is_some();
        due.map(|position| self.faults.remove(position)).is_some()
    }

    pub(super) fn work(&mut self, fault: Fault) -> Result<()> {
        if self.strikes(fault) {
            bail!("planted failure");
        }
        Ok(())
    }

    /// To be called when everybody has had a turn. Time passes only if none had anything to do.
    pub(super) fn advance(&mut self) {
        let wake = self.wake.take();
        if !std::mem::take(&mut self.is_busy) {
            self.now = wake.expect("everybody waits for somebody else");
        }
    }
}

/// One direction of a control connection. `None` is its end.
#[derive(Default)]
pub(super) struct SimPipe {
    queue: VecDeque<(Instant, Option<Message>)>,
    pub(super) is_stuck: bool,
}

impl SimPipe {
    pub(super) fn send(&mut self, world: &mut SimWorld, message: Option<Message>) {
        if message != Some(Message::Note(PeerNote::Beat)) {
            world.step();
        }
        self.queue.push_back((world.soon(), message));
    }

    pub(super) fn receive(&mut self, world: &mut SimWorld) -> Option<Option<Message>> {
        let (arrival, _) = self.queue.front()?;
        if self.is_stuck || !world.is_due(*arrival) {
            return None;
        }
        self.queue.pop_front().map(|(_, message)| message)
    }

    /// What is on its way is lost.
    pub(super) fn cut(&mut self, world: &mut SimWorld) {
        (self.queue, self.is_stuck) = ([(world.soon(), None)].into(), false);
    }

    /// Does what `transport::Connection` does for an end that writes to this pipe.
    pub(super) fn exchange(
        &mut self,
        incoming: &mut Self,
        world: &mut SimWorld,
        control: &ControlChannel,
        deadline: Instant,
    ) -> Option<Traffic> {
        if let Some(header) = control.unsent().first_chunk() {
            let size = Message::size(header).unwrap();
            self.send(world, Some(Message::decode(&control.unsent()[..size]).unwrap()));
            world.is_busy = true;
            return Some(Traffic::Wrote(size));
        }
        if control.wants_input()
            && let Some(message) = incoming.receive(world)
        {
            return Some(message.map_or(Traffic::Ended(Broken::Closed), Traffic::Received));
        }
        world.is_due(deadline).then_some(Traffic::Idle)
    }
}

/// What has been done to a machine, each with the step at which it was.
#[derive(Debug, Default)]
pub(super) struct SimMachine {
    pub(super) accepted: Option<u32>,
    pub(super) set_up: Option<u32>,
    pub(super) on: Option<u32>,
    pub(super) off: Option<u32>,
    pub(super) restored: Option<u32>,
}

/// A guest, and its connections to the host.
#[derive(Default)]
pub(super) struct SimGuest {
    pub(super) machine: SimMachine,
    pub(super) to_agent: SimPipe,
    pub(super) to_host: SimPipe,
    pub(super) is_victim: bool,
    /// The sync port is connected first, and then the data ports.
    pub(super) connected_ports: usize,
    /// Bytes of events that the agent has sent.
    pub(super) sent: u64,
    /// One side has closed the sync and data connections.
    pub(super) are_links_closed: bool,
}

impl SimGuest {
    pub(super) fn is_struck(&self, world: &mut SimWorld, fault: Fault) -> bool {
        self.is_victim && world.strikes(fault)
    }

    pub(super) fn cut(&mut self, world: &mut SimWorld) {
        self.to_agent.cut(world);
        self.to_host.cut(world);
        self.are_links_closed = true;
    }

    pub(super) fn suffer(&mut self, world: &mut SimWorld) {
        if self.is_struck(world, Fault::Cut) {
            self.cut(world);
        }
        if self.is_struck(world, Fault::Silence) {
            (self.to_agent.is_stuck, self.to_host.is_stuck) = (true, true);
        }
    }
}
