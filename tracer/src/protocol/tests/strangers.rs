//! An agent that says what it likes, and an inquiry.

use std::task::Poll;
use std::time::Duration;

use anyhow::Result;

use super::TIMEOUT;
use super::agents::SimAgent;
use super::host::SimHost;
use super::world::{SimGuest, SimWorld};
use crate::base::ids::TraceId;
use crate::format::protocol::private::{BulkKind, Description, PeerNote};
use crate::format::protocol::{MAX_PIECE, Message, Response};
use crate::protocol::{HostHandshake, Inquiry};

/// Why a recording fails whose agent has so many CPUs, accepts, and then says `message` again and
/// again, with a `pause` after each.
fn refusal(cpus: usize, message: &Message, pause: Duration) -> String {
    let mut world = SimWorld::new(1, &[]);
    let (mut host, mut guests) = (SimHost::new(world.now, 1, false), [SimGuest::default()]);
    let response = Response { data_ports: vec![1; cpus], tracer: Some(1), ..Response::default() };
    guests[0].to_host.send(&mut world, Some(Message::Response(response)));
    guests[0].to_host.send(&mut world, Some(Message::Note(PeerNote::Accepted)));
    let (began, mut next) = (world.now, world.now + Duration::from_secs(1));
    while host.end.is_none() {
        assert!(world.now < began + 61 * TIMEOUT, "the host does not end");
        if world.is_due(next) {
            guests[0].to_host.send(&mut world, Some(message.clone()));
            next = world.now + pause;
        }
        host.run(&mut world, &mut guests);
        world.advance();
    }
    host.end.unwrap().unwrap_err().to_string()
}

#[test]
fn what_an_agent_sends_is_limited() {
    let bulk = |kind, last, length| Message::Bulk { kind, last, piece: vec![b' '; length] };
    let (flood, drip) = (Duration::from_micros(100), Duration::from_millis(500));
    for (cpus, message, pause, complaint) in [
        (1025, Message::MetadataEnd, drip, "1025 CPUs, and the limit is 1024"),
        (0, Message::MetadataEnd, drip, "no CPU"),
        (1, Message::Metadata(vec![0; MAX_PIECE]), flood, "over the limit of 64 MiB"),
        (1, bulk(BulkKind::Names, false, MAX_PIECE), flood, "Names are over the limit of 16 MiB"),
        (1, bulk(BulkKind::Stats, true, 3000), drip, "1024 bytes for each CPU"),
        (1, bulk(BulkKind::Symbols, true, 1), drip, "its Symbols out of turn"),
        (1, Message::Closed, drip, "the agent has ended the recording"),
        (1, Message::Note(PeerNote::Beat), 2 * TIMEOUT, "silent for 2 s"),
        (1, Message::Note(PeerNote::Beat), drip, "no progress for 12 s"),
        (1, Message::Metadata(vec![0]), drip, "still not done after 120 s"),
    ] {
        let refusal = refusal(cpus, &message, pause);
        assert!(refusal.contains(complaint), "{refusal}, and not {complaint}");
    }
}

fn inquire(is_stock: bool, is_busy: bool) -> Result<Option<Description>> {
    let (mut world, mut guest) = (SimWorld::new(1, &[]), SimGuest::default());
    let mut agent = SimAgent::new(world.now, is_stock);
    agent.is_busy = is_busy;
    let mut inquiry = Inquiry::new(world.now, HostHandshake::default(), TraceId(1), 5 * TIMEOUT)?;
    loop {
        agent.run(&mut world, &mut guest);
        assert_eq!(guest.machine.set_up, None);
        let (control, deadline) = (inquiry.control(), inquiry.deadline());
        if let Some(traffic) =
            guest.to_agent.exchange(&mut guest.to_host, &mut world, control, deadline)
            && let Poll::Ready(description) = inquiry.handle(world.now, traffic)?
        {
            return Ok(description);
        }
        world.advance();
    }
}

#[test]
fn only_our_agent_describes_its_machine_and_only_in_its_turn() {
    assert_eq!(inquire(false, false).unwrap().unwrap().kernel, "6.1");
    assert_eq!(inquire(true, false).unwrap(), None);
    assert!(inquire(false, true).unwrap_err().to_string().contains("busy with another recording"));
}
