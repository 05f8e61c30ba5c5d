//! Runs the machines against each other, and against scripts of trace-cmd, in simulated time. Each
//! fault is planted at each step of a run in turn, and the seed decides all delays.

mod agents;
mod host;
mod strangers;
mod world;

use std::time::{Duration, Instant};

use agents::SimAgent;
use host::SimHost;
use world::{Fault, SimGuest, SimMachine, SimWorld};

use crate::format::dat::MAGIC;
use crate::format::protocol::{MAX_PIECE, Message, Request};

const TIMEOUT: Duration = Duration::from_secs(2);
const COMMAND_TIME: Duration = Duration::from_millis(1100);
/// One stall of an agent that still beats, beside all that a healthy run takes.
const HOST_LIMIT: Duration = Duration::from_secs(6 * 2 + 6);
/// Work that hangs, and then the silence of a stock host.
const AGENT_LIMIT: Duration = Duration::from_secs(60);
/// One for the sync, and one for each of two CPUs.
const PORTS: usize = 3;
const ALL_DATA: u64 = 8192;
const SYMBOLS: &[u8] = &[7; MAX_PIECE + 1];

const GUEST_FAULTS: [Fault; 8] = [
    Fault::Cut,
    Fault::Silence,
    Fault::AgentDies,
    Fault::AgentIsStopped,
    Fault::AgentWorkFails,
    Fault::AgentWorkHangs,
    Fault::SessionWorkFails,
    Fault::SyncHangs,
];
const HOST_FAULTS: [Fault; 4] =
    [Fault::HostDies, Fault::HostWorkFails, Fault::StoreFails, Fault::Signal];

fn metadata() -> Vec<u8> {
    [MAGIC, &[1; MAX_PIECE]].concat()
}

fn newer_metadata() -> Vec<u8> {
    [MAGIC, b"newer"].concat()
}

/// Who takes part. Faults strike the first guest.
#[derive(Clone, Copy, Debug)]
struct Scenario {
    /// For each guest, whether its agent is trace-cmd's.
    stock: &'static [bool],
    flight: bool,
}

const ONE: Scenario = Scenario { stock: &[false], flight: false };
const SEVERAL: Scenario = Scenario { stock: &[false, true, false], flight: false };
const STOCK_FIRST: Scenario = Scenario { stock: &[true, false], flight: false };
const FLIGHT: Scenario = Scenario { stock: &[false, false], flight: true };

/// A run that is over.
struct SimRun {
    world: SimWorld,
    host: SimHost,
    guests: Vec<SimGuest>,
    agents: Vec<SimAgent>,
    host_took: Duration,
    /// Enough to repeat it.
    label: String,
}

fn run(scenario: Scenario, seed: u64, faults: &[(Fault, u32)]) -> SimRun {
    let label = format!("{scenario:?}, seed {seed}, {faults:?}");
    let mut world = SimWorld::new(seed, faults);
    let (began, count) = (world.now, scenario.stock.len());
    let mut host = SimHost::new(began, count, scenario.flight);
    let mut guests: Vec<_> =
        (0..count).map(|n| SimGuest { is_victim: n == 0, ..SimGuest::default() }).collect();
    let mut agents: Vec<_> = scenario.stock.iter().map(|&it| SimAgent::new(began, it)).collect();
    let (mut host_took, mut is_host_dead) = (Duration::ZERO, false);
    loop {
        if host.end.is_none() && world.strikes(Fault::HostDies) {
            is_host_dead = true;
            guests.iter_mut().for_each(|guest| guest.cut(&mut world));
        }
        if host.end.is_none() && !is_host_dead {
            host.run(&mut world, &mut guests);
            host_took = world.now - began;
        } else if agents.iter().all(|agent| agent.is_over || agent.is_stock()) {
            return SimRun { world, host, guests, agents, host_took, label };
        }
        for (agent, guest) in agents.iter_mut().zip(&mut guests) {
            agent.run(&mut world, guest);
        }
        assert!(host_took < HOST_LIMIT, "the host does not end: {label}");
        assert!(world.now < began + AGENT_LIMIT, "an agent does not end: {label}");
        world.advance();
    }
}

fn is_put_back(machine: &SimMachine) -> bool {
    machine.set_up.is_none() || machine.restored > machine.set_up.max(machine.on)
}

impl SimRun {
    /// What must hold whatever has happened.
    fn assert_safe(&self) {
        let (label, host) = (&self.label, &self.host.machine);
        let machines = || self.guests.iter().map(|guest| &guest.machine);
        if let Some(change) = machines().chain([host]).filter_map(|it| it.set_up).min() {
            let has_accepted = |it: &SimMachine| it.accepted.is_some_and(|step| step < change);
            assert!(machines().all(has_accepted), "a change before all have accepted: {label}");
        }
        for (agent, machine) in self.agents.iter().zip(machines()) {
            assert!(agent.is_dead || is_put_back(machine), "a guest is left set up: {label}");
            if !agent.is_stock() && machine.on.is_some() {
                assert!(host.on.is_some() && host.on < machine.on, "the host starts late: {label}");
            }
            if self.host.released.is_some() {
                let is_on = machine.on.is_some() && machine.on < self.host.released;
                assert!(is_on, "the command runs untraced: {label}");
            }
        }
        let Some(end) = &self.host.end else { return };
        assert!(is_put_back(host), "the host is left set up: {label}");
        assert_eq!(end.is_ok(), self.host.released.is_some(), "{label}");
        let Ok(end) = end else { return };
        for (number, ending) in self.host.endings[1..].iter().enumerate() {
            let name = format!("vm{number} failed");
            match end.failures.iter().find(|failure| failure.starts_with(&name)) {
                Some(failure) => assert_eq!(ending.as_ref(), Some(failure), "{label}"),
                None => self.assert_delivered(number),
            }
        }
    }

    fn assert_delivered(&self, number: usize) {
        let (label, stored) = (&self.label, &self.host.sessions[number]);
        assert!(stored.metadata[0] == metadata() && stored.has_last_round, "vm{number}: {label}");
        assert_eq!(stored.bytes, self.guests[number].sent, "vm{number}: {label}");
        // A stock agent cannot be told from one that is slow to say that it is done.
        if !self.agents[number].is_stock() {
            assert_eq!(stored.bytes, ALL_DATA, "vm{number}: {label}");
            assert!(stored.symbols == SYMBOLS && stored.has_stats, "vm{number}: {label}");
            assert_eq!(stored.metadata[1..], [newer_metadata()], "vm{number}: {label}");
        }
    }

    /// The guest has recorded the whole command, within the host's recording.
    fn assert_unharmed(&self, number: usize) {
        let label = &self.label;
        assert_eq!(self.host.endings[number + 1], None, "vm{number}: {label}");
        assert_eq!(self.host.sessions[number].bytes, ALL_DATA, "vm{number}: {label}");
        assert!(self.host.ran_to_end, "the recording ends early: {label}");
        if !self.agents[number].is_stock() {
            let off = self.guests[number].machine.off;
            assert!(off.is_some() && off < self.host.machine.off, "the host stops early: {label}");
        }
    }

    fn trigger(&self) -> Option<&str> {
        self.host.end.as_ref()?.as_ref().ok()?.trigger.as_deref()
    }
}

/// Plants each fault at each step, and holds every run against `check` too.
fn sweep(scenario: Scenario, faults: &[Fault], check: impl Fn(Fault, &SimRun)) {
    let steps = run(scenario, 0, &[]).world.steps;
    for (seed, &fault) in (1..).step_by(1000).zip(faults) {
        for step in 0..=steps {
            let run = run(scenario, seed + u64::from(step), &[(fault, step)]);
            run.assert_safe();
            check(fault, &run);
        }
    }
}

#[test]
fn a_healthy_run_delivers_all_and_waits_for_no_timer() {
    for scenario in [Scenario { stock: &[], flight: false }, ONE, SEVERAL, STOCK_FIRST, FLIGHT] {
        for seed in 0..20 {
            let run = run(scenario, seed, &[]);
            run.assert_safe();
            (0..scenario.stock.len()).for_each(|number| run.assert_unharmed(number));
            assert!(run.host.endings[0].is_none() && run.trigger().is_none(), "{}", run.label);
            assert!(run.host_took < COMMAND_TIME + Duration::from_millis(950), "{}", run.label);
        }
    }
}

#[test]
fn one_guest_meets_every_fault() {
    sweep(ONE, &GUEST_FAULTS, |_, run| {
        if let Some(Err(error)) = &run.host.end {
            assert!(error.to_string().starts_with("vm0: "), "{error}: {}", run.label);
        }
    });
}

#[test]
fn beats_carry_a_slow_agent_past_the_timeout() {
    let healthy = run(ONE, 1, &[]);
    for step in healthy.guests[0].machine.accepted.unwrap()..=healthy.world.steps {
        let run = run(ONE, 1, &[(Fault::AgentWorkIsSlow, step)]);
        run.assert_safe();
        assert_eq!(run.host.endings, [None, None], "{}", run.label);
    }
}

#[test]
fn a_guest_that_fails_after_the_start_spares_the_others() {
    for scenario in [SEVERAL, STOCK_FIRST] {
        sweep(scenario, &GUEST_FAULTS[..5], |_, run| {
            if run.host.released.is_some() {
                (1..scenario.stock.len()).for_each(|number| run.assert_unharmed(number));
            }
        });
    }
}

#[test]
fn the_host_meets_every_fault() {
    sweep(STOCK_FIRST, &HOST_FAULTS, |fault, run| {
        let Some(Ok(end)) = &run.host.end else { return };
        let is_blamed = end.failures.iter().any(|it| it.starts_with("the host failed"));
        let has_struck = run.world.faults.is_empty();
        assert_eq!(is_blamed, has_struck && fault != Fault::Signal, "{}", run.label);
        assert_eq!(end.failures.len(), usize::from(is_blamed), "{}", run.label);
    });
}

#[test]
fn a_flight_recording_ends_with_a_trigger_or_a_loss() {
    sweep(FLIGHT, &[Fault::AgentDies, Fault::Silence], |_, run| {
        assert!(run.host.released.is_none() || run.host.endings[2].is_none(), "{}", run.label);
    });
    let released = run(FLIGHT, 1, &[]).host.released.unwrap();
    for (fault, trigger) in [
        (Fault::GuestTrigger, "an event, in vm0"),
        (Fault::HostTrigger, "an event, on the host"),
        (Fault::AgentDies, "the loss of vm0"),
    ] {
        let run = run(FLIGHT, 1, &[(fault, released)]);
        run.assert_safe();
        assert_eq!((run.trigger(), run.host.ran_to_end), (Some(trigger), false));
    }
}

#[test]
fn a_stock_agent_is_refused_a_flight_recording() {
    let run = run(Scenario { stock: &[true], flight: true }, 1, &[]);
    assert!(run.host.end.unwrap().unwrap_err().to_string().contains("cannot do --flight"));
    assert_eq!(run.guests[0].connected_ports, PORTS, "it would wait for ever");
}

#[test]
fn a_second_signal_gives_up_on_a_guest() {
    let released = run(ONE, 1, &[]).host.released.unwrap();
    let first = [(Fault::AgentWorkHangs, released), (Fault::Signal, released)];
    let patient = run(ONE, 1, &first);
    assert!(patient.host.endings[1].as_ref().unwrap().contains("no progress for 12 s"));
    let second = (Fault::Signal, patient.host.machine.restored.unwrap());
    let hasty = run(ONE, 1, &[first[0], first[1], second]);
    hasty.assert_safe();
    assert!(hasty.host.endings[1].as_ref().unwrap().ends_with("it was not waited for"));
    assert!(hasty.host_took < patient.host_took / 3);
}

/// Records as trace-cmd does. Returns the metadata if all went well, and the steps that it took.
fn record_as_stock_host(seed: u64, faults: &[(Fault, u32)]) -> (Option<Vec<u8>>, u32) {
    let label = format!("seed {seed}, {faults:?}");
    let mut world = SimWorld::new(seed, faults);
    let began = world.now;
    let mut guest = SimGuest { is_victim: true, ..SimGuest::default() };
    let mut agent = SimAgent::new(began, false);
    agent.set_up_time = Duration::from_secs(8);
    guest.to_agent.send(&mut world, Some(Message::Request(Request::default())));
    let (mut metadata, mut is_closed) = (Vec::new(), false);
    let (mut give_up, mut close): (Option<Instant>, Option<Instant>) = (None, None);
    while !agent.is_over {
        match guest.to_host.receive(&mut world) {
            Some(Some(Message::Response(response))) => {
                assert_eq!(response.tracer, None);
                guest.connected_ports = PORTS;
                give_up = Some(world.now + Duration::from_secs(5));
            }
            Some(Some(Message::Metadata(piece))) => {
                metadata.extend(piece);
                give_up = Some(world.now + Duration::from_secs(5));
            }
            // It says nothing while it records, for longer than it may at any other time.
            Some(Some(Message::MetadataEnd)) => {
                (give_up, close) = (None, Some(world.now + 15 * TIMEOUT))
            }
            Some(Some(Message::Closed)) => {
                is_closed = true;
                guest.to_agent.send(&mut world, None);
            }
            Some(Some(other)) => panic!("trace-cmd was sent {other:?}: {label}"),
            Some(None) | None => {}
        }
        if close.take_if(|time| world.is_due(*time)).is_some() {
            guest.to_agent.send(&mut world, Some(Message::Close));
        }
        // Only the transport can tell that a stock host has gone while it records.
        let is_noticed = guest.to_agent.is_stuck && world.is_due(began + AGENT_LIMIT);
        if give_up.take_if(|time| world.is_due(*time)).is_some() || is_noticed {
            guest.cut(&mut world);
        }
        agent.run(&mut world, &mut guest);
        assert!(world.now < began + 2 * AGENT_LIMIT, "the agent does not end: {label}");
        world.advance();
    }
    assert!(is_put_back(&guest.machine), "the guest is left set up: {label}");
    ((is_closed && guest.sent == ALL_DATA).then_some(metadata), world.steps)
}

#[test]
fn a_stock_host_is_served_and_kept_waiting() {
    let (stored, steps) = record_as_stock_host(0, &[]);
    assert!(stored == Some(metadata()));
    for fault in [Fault::Cut, Fault::Silence, Fault::AgentIsStopped, Fault::AgentWorkFails] {
        for step in 0..=steps {
            let (stored, _) = record_as_stock_host(step.into(), &[(fault, step)]);
            assert!(stored.is_none_or(|stored| stored == metadata()), "{fault:?} at {step}");
        }
    }
}
