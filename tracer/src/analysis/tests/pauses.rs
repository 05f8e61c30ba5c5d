//! A pause has a state of its own, and nothing else is taken for one.

use serde_json::Value;

use super::{exits, first_vcpu, latency, show, show_all, steal};
use crate::base::time::Ticks;
use crate::model::fixture::{self, host_options, host_options_with, pair, scope};
use crate::model::notes::AnswerNote;

const STATES: &str = "asleep_ns paused_ns steal_ns unknown_ns";

/// For half a second, the VMM holds vCPU 0, which was in its guest, and vCPU 1, which was halted.
const HOST: &str = "
         0 0 100 kvm_entry 0
         0 1 101 kvm_entry 1
       100 1 101 kvm_exit 12
       100 1 101 sched_switch 101 1 0
      2000 0 100 kvm_exit 1
      2000 0 100 kvm_userspace_exit 10
      2000 0 100 sched_switch 100 1 0
      2000 1   0 sched_wakeup 101 1
      2000 1   0 sched_switch 0 0 101
      2000 1 101 kvm_vcpu_wakeup 1900000
      2000 1 101 kvm_userspace_exit 10
      2000 1 101 sched_switch 101 1 0
    502000 0   0 sched_wakeup 100 0
    502000 0   0 sched_switch 0 0 100
    502000 0 100 kvm_entry 0
    502000 1   0 sched_wakeup 101 1
    502000 1   0 sched_switch 0 0 101
    502000 1 101 sched_switch 101 1 0
    600000 1   0 sched_wakeup 101 1
    600000 1   0 sched_switch 0 0 101
    600000 1 101 kvm_vcpu_wakeup 98000000
    600000 1 101 kvm_entry 1
    600000 0 100 kvm_exit 1";

fn without(host: &str, words: &str) -> String {
    host.lines().filter(|line| !line.contains(words)).collect::<Vec<_>>().join("\n")
}

fn states(host: &str) -> Vec<String> {
    show_all(&steal(&scope(&pair(host, ""))).unwrap()["vcpus"], STATES)
}

#[test]
fn a_vmm_pauses_when_it_holds_all_vcpus_outside_their_halts() {
    let paused = ["0 500000 0 0", "99900 500000 0 0"];
    assert_eq!(states(HOST), paused);
    assert_eq!(states(&without(HOST, "kvm_userspace_exit")), paused);
    let report = exits(&scope(&pair(HOST, ""))).unwrap();
    assert_eq!(show(&report["vms"][0]["exits"][0], "off_cpu_ns paused_ns"), "0 500000");
}

#[test]
fn a_vcpu_that_is_blocked_or_halted_is_not_paused() {
    let asleep = ["500000 0 0 0", "599900 0 0 0"];
    let for_the_guests_sake = HOST.replace("kvm_userspace_exit 10", "kvm_userspace_exit 2");
    assert_eq!(states(&for_the_guests_sake), asleep);
    let sibling_halts_on = HOST.replace("kvm_vcpu_wakeup 98000000", "kvm_vcpu_wakeup 598000000");
    assert_eq!(states(&sibling_halts_on), asleep);
    let in_the_kernel = without(HOST, "kvm_userspace_exit").replace(" 1 0\n", " 2 0\n");
    assert_eq!(states(&in_the_kernel), asleep);
}

#[test]
fn a_freezer_pauses_even_where_its_tasks_look_runnable() {
    let frozen = HOST
        .replace("2000 0 100 sched_switch 100 1", "2000 0 100 sched_switch 100 0")
        .replace("  2000 1 101 sched_switch 101 1", "  2000 1 101 sched_switch 101 0");
    assert_eq!(states(&frozen), ["0 500000 0 0", "99900 500000 0 0"]);
}

#[test]
fn a_range_cuts_through_a_pause() {
    let recording = pair(HOST, "");
    let mut scope = scope(&recording);
    (scope.from, scope.to) = (Ticks(100_000_000), Ticks(300_000_000));
    assert_eq!(show_all(&steal(&scope).unwrap()["vcpus"], "paused_ns"), ["200000", "200000"]);
}

#[test]
fn a_vm_may_be_paused_throughout() {
    let host = "0 0 7 sched_switch 7 1 8\n50000 0 8 sched_switch 8 1 7";
    let vcpu = first_vcpu(host, host_options_with(|vm, _| vm.paused_at_start = true));
    assert_eq!(show(&vcpu, STATES), "0 50000 0 0");
    assert_eq!(show(&first_vcpu(host, host_options()), STATES), "0 0 0 50000");
}

/// Task 21 is due at 3000 on vCPU 0. Its clock shows `reading` microseconds at 503000.
fn worst(host: &str, reading: u64) -> Value {
    let guest = format!(
        "   5 0 21 ^hrtimer_expire_entry 1 5000
            6 0 21 ^hrtimer_expire_exit
           10 0 21 hrtimer_start 0xabc 3000000
           20 0 21 sched_switch 21 1 0
       503000 0  0 ^hrtimer_expire_entry 0xabc {reading}000
       503000 0  0 ^sched_wakeup 21 0
       503010 0  0 sched_switch 0 0 21"
    );
    let report = latency(&scope(&pair(host, &guest)), Vec::new()).unwrap();
    let Some(AnswerNote::PausedOnce { vm, length, at }) = report.notes.last() else {
        panic!("{report:?}")
    };
    assert_eq!((vm.as_str(), length.0 / 1_000_000, *at), ("web", 500, Ticks(2_000_000)));
    report["worst"][0].clone()
}

#[test]
fn a_task_is_late_by_the_hosts_clock_whether_or_not_the_guests_stops() {
    let clock_runs_on = worst(HOST, 503_000);
    assert_eq!(show(&clock_runs_on, "start_ns latency_ns"), "3000 500010");
    assert_eq!(show_all(&clock_runs_on["parts"], "kind ns"), ["paused 499000", "guest_idle 1010"]);
    let clock_stops = worst(HOST, 3000);
    assert_eq!(show(&clock_stops, "start_ns latency_ns"), "3000 500010");
    assert_eq!(show_all(&clock_stops["parts"], "kind ns"), ["paused 500000", "guest_idle 10"]);
}

#[test]
fn a_signal_and_a_debugger_are_named() {
    for (state, by) in [(4, "signal"), (8, "debugger")] {
        let host = without(HOST, "kvm_userspace_exit")
            .replace("sched_switch 100 1", &format!("sched_switch 100 {state}"));
        assert_eq!(show(&worst(&host, 503_000)["parts"][0], "kind by"), format!("paused {by}"));
    }
}

#[test]
fn a_task_that_was_running_is_held_up_too() {
    let guest = "5 0 22 sched_wakeup 21 0\n9 0 22 sched_switch 22 1 21\n550000 0 21 tick";
    let recording = fixture::pair(HOST, guest);
    let worst = &latency(&scope(&recording), Vec::new()).unwrap()["worst"][0];
    assert_eq!(show(worst, "comm running latency_ns"), "t21 true 500000");
    assert_eq!(show_all(&worst["parts"], "kind ns"), ["paused 500000"]);
}
