//! A pass that leaves most of the past out gives the answers of one that reads it all.

use serde_json::Value;

use super::simulation::Simulation;
use super::{exits, latency, steal, why};
use crate::analysis::why::Focus;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Need;
use crate::format::private::tasks::Quota;
use crate::model::{AnalysisScope, HostRecording, fixture};
use crate::timeline::Recording;

fn answers(scope: &AnalysisScope<'_>) -> [Value; 4] {
    let all = [why(scope, Focus::Vms), steal(scope), exits(scope), latency(scope, Vec::new())];
    let mut all = all.map(|answer| answer.unwrap_or_default().json);
    // A halt's polling shows only at its end, which is not waited for.
    let vms = all[2]["vms"].as_array_mut().into_iter().flatten();
    for halt in vms.flat_map(|vm| vm["halts"].as_array_mut().unwrap()) {
        halt["polling_ns"].take();
    }
    all
}

/// For `count` stretches of this `length`, all over the recording.
fn assert_same(mut scope: AnalysisScope<'_>, count: u64, length: Nanos) {
    let whole = fixture::run(&scope, &mut ());
    let (start, step) = (whole.start, Nanos::between(whole.start, whole.end()).0 / count);
    for from in (1..count).map(|number| start.plus(Nanos(number * step))) {
        (scope.from, scope.to, scope.may_seek) = (from, from.plus(length), false);
        let truths = answers(&scope);
        scope.may_seek = true;
        assert!(fixture::run(&scope, &mut ()).has_shortcut());
        for (found, truth) in answers(&scope).iter().zip(&truths) {
            assert_eq!(found, truth, "from {from}");
        }
    }
}

#[test]
fn on_a_simulated_host() {
    let mut luck = 1u64;
    let mut draw = |below: u64| {
        luck = luck.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (luck >> 33) % below
    };
    let mut script = String::new();
    for cpu in [0, 1] {
        let mut simulation = Simulation::new(cpu);
        // Mostly short exits, among which a few waits and sleeps are long.
        for _ in 0..1500 {
            let kind = if draw(20) == 0 { 1 + draw(5) } else { 0 };
            let length = if draw(4) == 0 { 200_000 } else { 5000 };
            simulation.round(kind as u8, 100 + draw(length), draw(2) == 0);
        }
        script.extend(simulation.events.iter().map(|(time, event)| format!("{time} {event}\n")));
    }
    let quota = Some(Quota { quota_us: 1, period_us: 1 });
    let options = fixture::host_options_with(|_, tasks| tasks.cgroups[2].quota = quota);
    let recording = fixture::open([fixture::file(&script, options)]);
    assert_same(fixture::scope(&recording), 25, Nanos::millis(60));
}

#[test]
fn on_a_pair_from_the_lab() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/releases/0.1.0");
    let pair = Recording::open(["mono.dat", "mono-vm1.dat"].map(|name| format!("{folder}/{name}")));
    let pair = HostRecording::new(pair.unwrap(), 2, None).unwrap();
    assert_same(pair.scope(None, None, &[]).unwrap(), 12, Nanos::millis(20));
}

/// Ticks on CPU 1, of which a pass can leave out most, and then these events of CPU 0.
fn late_in(events: &str, check: impl Fn(&AnalysisScope<'_>)) {
    let ticks = (1..4000).map(|tick| format!("{} 1 0 ^local_timer_entry\n", tick * 1000));
    let recording = fixture::open([fixture::file(
        &(ticks.collect::<String>() + events),
        fixture::host_options_with(|_, _| {}),
    )]);
    let mut scope = fixture::scope(&recording);
    (scope.from, scope.to, scope.may_seek) = (Ticks(3_800_000_000), Ticks(3_900_000_000), true);
    check(&scope);
}

#[test]
fn a_birth_and_a_move_from_long_before_still_count() {
    let filler: String = (0..3000).map(|at| format!("{} 0 55 tick\n", 100 + at * 1000)).collect();
    let events = format!(
        "1 0 7 task_newtask 55 0x10000\n2 0 7 cgroup_attach_task 55 9 /late\n3 0 7 sched_switch 7 1 55\n\
         {filler}3700000 0 55 sched_wakeup 100 0\n3950000 0 55 sched_switch 55 1 100\n3950001 0 100 kvm_entry"
    );
    late_in(&events, |scope| {
        let vcpu = &steal(scope).unwrap()["vcpus"][0];
        assert_eq!(super::show(&vcpu["by"][0], "program ns"), "t7 100000");
        assert_eq!(vcpu["by_cgroup"][0]["cgroup"], "/late");
    });
}

#[test]
fn a_loss_from_long_before_still_leaves_a_sleep_unknown() {
    let filler: String =
        (0..3000).map(|at| format!("{} 0 0 tick\n", 2_000_000 + at * 100)).collect();
    let early: String = (0..3000).map(|at| format!("{} 0 0 tick\n", 100 + at * 100)).collect();
    let sleep = "1 0 100 kvm_entry\n2 0 100 kvm_exit 12\n3 0 100 sched_switch 100 1 0\n";
    for (mark, field) in [("", "asleep_ns"), ("!", "unknown_ns")] {
        late_in(&format!("{sleep}{early}1000000 0 0 {mark}tick\n{filler}"), |scope| {
            assert_eq!(super::show(&steal(scope).unwrap()["vcpus"][0], field), "100000");
        });
    }
}

#[test]
fn a_kind_of_event_that_comes_only_later_is_not_missed() {
    let events = "1 0 100 kvm_entry\n2 0 100 kvm_exit 12\n3 0 100 sched_switch 100 1 0\n";
    let filler: String =
        (0..3000).map(|at| format!("{} 0 0 tick\n", 3_950_000 + at * 100)).collect();
    late_in(&format!("{events}{filler}9000000 0 0 sched_wakeup 7\n"), |scope| {
        assert!(!steal(scope).unwrap().host_lacks(Need::WAKEUPS));
    });
}
