//! Both halves over a socket pair. They read the same clock, so the true offset is 0.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::*;
use crate::base::ids::TraceId;
use crate::format::private::sync::Method;
use crate::format::protocol::Message;
use crate::kernel::probes::Probes;
use crate::kernel::sched;
use crate::plan::SyncChoice;

const BRIEF: Duration = Duration::from_millis(1);

fn setup(protocol: &str, choice: SyncChoice, clock: &str) -> Setup {
    Setup {
        probes: Probes::absent(),
        name: "a guest that is no VM".into(),
        protocol: Some(protocol.into()),
        choice,
        clock: clock.into(),
        tsc: (clock == "x86-tsc").then(|| crate::kernel::clock::tsc_to_ns().unwrap()),
        guest_cpus: sched::current_cpu().0 + 1,
        vmm: None,
        is_abandoned: Arc::default(),
        host_id: TraceId(7),
        interval: None,
        timeout: Duration::from_secs(600),
        on_update: Box::new(|_| ()),
    }
}

fn agent(protocol: &'static str, clock: &'static str) -> (Link, JoinHandle<Result<()>>) {
    let (host, guest) = Link::pair().unwrap();
    (host, thread::spawn(move || serve(guest, protocol, &clock.into())))
}

fn assert_true(outcome: &Outcome, tsc: Option<crate::format::dat::Tsc2Nsec>) {
    let (report, shift) = (outcome.report.as_ref().unwrap(), outcome.time_shift.as_ref().unwrap());
    assert_eq!((report.method, report.jumps, shift.host), (Method::Ptp, 0, TraceId(7)));
    for samples in &shift.cpus {
        // The outermost two lie beyond the times that the bound is for.
        for sample in samples.iter().skip(1).rev().skip(1) {
            let error = sample.offset.unsigned_abs();
            assert!(
                tsc.map_or(error, |tsc| tsc.nanoseconds(error)) <= report.bound_ns,
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn every_protocol_ends_in_round_trips_that_hold_the_truth() {
    for (protocol, clock) in
        [(OWN, "mono"), (OWN, "boot"), (PTP, "mono_raw"), (PTP, "x86-tsc"), (KVM, "x86-tsc")]
    {
        let (link, agent) = agent(protocol, clock);
        let setup = setup(protocol, SyncChoice::Auto, clock);
        let tsc = setup.tsc;
        let outcome = Session::start(Some(link), setup).unwrap().finish();
        assert_true(&outcome, tsc);
        assert!(outcome.report.unwrap().rounds >= 2);
        agent.join().unwrap().unwrap();
    }
}

#[test]
fn a_method_that_was_named_fails_with_its_reason() {
    let failure = |protocol: &'static str, choice: SyncChoice, clock: &'static str| {
        let started =
            Session::start(Some(agent(protocol, clock).0), setup(protocol, choice, clock));
        started.err().unwrap().to_string()
    };
    assert!(failure(OWN, SyncChoice::Cpuid, "mono").contains("cpuid does not work: no eBPF"));
    assert!(failure(OWN, SyncChoice::Vsock, "mono").contains("not reached through"));
    assert!(failure(OWN, SyncChoice::Kvm, "x86-tsc").contains("not among this host's VMs"));
    assert!(failure(PTP, SyncChoice::Cpuid, "mono").contains("needs `tracer agent`"));
}

#[test]
fn a_silent_or_raving_guest_is_left_unsynced() {
    let raving = Message::TimeSync { protocol: OWN.into(), number: 99, payload: vec![1; 5] };
    for said in [Vec::new(), raving.encode().unwrap(), vec![0xff; 64]] {
        for protocol in [OWN, PTP] {
            let (link, mut guest) = Link::pair().unwrap();
            guest.write_all(&said).unwrap();
            let setup = Setup { timeout: BRIEF, ..setup(protocol, SyncChoice::Auto, "mono") };
            let outcome = Session::start(Some(link), setup).unwrap().finish();
            assert_eq!((outcome.time_shift, outcome.report), (None, None));
        }
    }
}

#[test]
fn a_host_cannot_ask_for_endless_probes() {
    let (mut link, agent) = agent(OWN, "mono");
    let payload = [1, u64::MAX].map(u64::to_be_bytes).concat();
    link.send(&Message::TimeSync { protocol: OWN.into(), number: 4, payload }).unwrap();
    assert!(agent.join().unwrap().unwrap_err().to_string().contains("out of turn"));
}

/// A session of brief intervals, whose guest hears nothing while `frozen` is set. It tells of each
/// round, and of each message that it holds back.
fn freezable(frozen: &Arc<AtomicBool>) -> (Session, mpsc::Receiver<bool>) {
    let ((host, mut near), (mut far, _)) = (Link::pair().unwrap(), agent(OWN, "mono"));
    let (frozen, (rounds, news)) = (Arc::clone(frozen), mpsc::channel());
    let held = rounds.clone();
    thread::spawn(move || {
        while let Some(question) = near.receive().ok()? {
            if frozen.load(Ordering::SeqCst) {
                held.send(false).ok()?;
            }
            while frozen.load(Ordering::SeqCst) {
                thread::sleep(BRIEF);
            }
            far.send(&question).ok()?;
            near.send(&far.receive().ok()??).ok()?;
        }
        Some(())
    });
    let on_update = Box::new(move |_: &Outcome| rounds.send(true).unwrap_or(()));
    let setup = Setup { interval: Some(BRIEF), on_update, ..setup(OWN, SyncChoice::Ptp, "mono") };
    (Session::start(Some(host), setup).unwrap(), news)
}

#[test]
fn rounds_go_on_after_a_freeze_and_abandoning_does_not_wait_for_one() {
    let frozen = Arc::new(AtomicBool::new(false));
    let (session, news) = freezable(&frozen);
    let freeze = || {
        frozen.store(true, Ordering::SeqCst);
        assert!(news.iter().any(|is_round| !is_round));
    };
    freeze();
    thread::sleep(Duration::from_millis(500));
    frozen.store(false, Ordering::SeqCst);
    assert_eq!(news.iter().take(3).filter(|&is_round| is_round).count(), 3);
    freeze();
    assert_true(&session.abandon(), None);
    frozen.store(false, Ordering::SeqCst);
}
