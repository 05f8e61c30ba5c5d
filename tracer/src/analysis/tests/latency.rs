use serde_json::Value;

use super::{latency, show, show_all};
use crate::base::time::Ticks;
use crate::model::fixture::{SLEEP_TIMER, pair, scope};
use crate::model::notes::{AnswerNote, Unanswerable};

fn worst(host: &str, guest: &str) -> Value {
    latency(&scope(&pair(host, guest)), Vec::new()).unwrap()["worst"][0].clone()
}

/// A halted vCPU whose timer is due at 1000 is woken at 1020, behind the host's task 7.
const HOST: &str = "
      0 0 100 kvm_entry 0
    100 0 100 kvm_exit 12
    110 0 100 sched_switch 100 1 7
   1020 0   7 sched_wakeup 100 0
   6020 0   7 sched_switch 7 1 100
   6030 0 100 kvm_entry 0
   6060 0 100 kvm_exit 1
   6062 0 100 ^local_timer_entry
   6071 0 100 ^local_timer_exit
   6073 0 100 kvm_entry 0
   7000 0 100 kvm_exit 12";

/// Its own clock is 50 ms ahead.
const GUEST: &str = "
     10 0 21 hrtimer_start 0xabc 51000000
     20 0 21 sched_switch 21 1 0
   6032 0  0 ^local_timer_entry
   6035 0  0 ^hrtimer_expire_entry 0xabc 56035000
   6040 0  0 ^sched_waking 21 0
   6042 0  0 ^sched_wakeup 21 0
   6045 0  0 ^hrtimer_expire_exit
   6050 0  0 ^local_timer_exit
   6080 0  0 sched_switch 0 0 21";

#[test]
fn a_timers_wakeup_starts_when_it_was_due() {
    let worst = worst(HOST, GUEST);
    assert_eq!(show(&worst, "vm comm timer start_ns latency_ns"), "web t21 true 1000 5080");
    assert_eq!(
        show_all(&worst["parts"], "kind ns"),
        [
            "host_task 5000",
            "slow_to_wake 30",
            "guest_idle 19",
            "guest_interrupt 18",
            "host_interrupt 9",
            "exit 4"
        ]
    );
    assert_eq!(show(&worst["parts"][0], "comm tid"), "t7 7");
    assert_eq!(
        worst["command"],
        "tracer report --from 0.001000 --to 0.006081 -i host.dat -i guest.dat"
    );
}

#[test]
fn tasks_are_chosen_by_name_or_pid() {
    let recording = pair(HOST, GUEST);
    let ask = |task: &str| latency(&scope(&recording), vec![task.parse().unwrap()]);
    for task in ["21", " T21\r", "t21-21"] {
        assert_eq!(show_all(&ask(task).unwrap()["tasks"], "pid count max_ns"), ["21 1 5080"]);
    }
    assert!(matches!(ask("t2"), Err(Unanswerable::NeverWoken { .. })));
    assert!(ask("other-21").is_err() && ask("t21-22").is_err());
}

#[test]
fn a_wakeup_follows_its_task_to_another_vcpu() {
    let host = "
          0 0 100 kvm_entry 0
          0 1 101 sched_switch 101 0 7
        500 1   7 sched_switch 7 1 101
        500 1 101 kvm_entry 1
        900 0 100 kvm_exit 1";
    let guest = "
        100 0 21 sched_waking 30 0
        101 0 21 sched_wakeup 30 0
        200 0 21 sched_migrate_task 30 1
        550 1 22 sched_switch 22 0 30";
    assert_eq!(
        show_all(&worst(host, guest)["parts"], "kind pid tid ns"),
        ["host_task null 7 300", "guest_task 21 null 100", "guest_task 22 null 50"]
    );
}

#[test]
fn a_wakeup_may_outlast_the_slices_that_are_kept() {
    let round = |n| format!("{n}0 0 100 kvm_entry 0\n{n}9 0 100 kvm_exit 10\n");
    let host: String = (1..30_000).map(round).collect();
    let guest = "101 0 21 sched_wakeup 30 0\n200101 0 21 sched_switch 21 0 30";
    assert_eq!(
        show_all(&worst(&host, guest)["parts"], "kind ns"),
        ["guest_task 180000", "exit 20000"]
    );
}

#[test]
fn a_task_that_never_gets_to_run_is_pointed_out() {
    let recording = pair(
        "0 0 100 kvm_entry 0\n9000 0 100 kvm_exit 1",
        "5 0 30 sched_switch 30 1 21\n10 0 21 sched_wakeup 30 0\n8010 0 21 tick",
    );
    let report = latency(&scope(&recording), Vec::new()).unwrap();
    let Some(AnswerNote::StillWaiting { vm, task, waited }) = report.notes.last() else {
        panic!("{report:?}")
    };
    assert_eq!((vm.as_str(), task.pid.0, waited.0), ("web", 30, 8_000_000));
}

#[test]
fn no_latency_is_made_up() {
    let host = "0 0 100 kvm_entry 0\n9000 0 100 kvm_exit 1";
    let never_slept = "
         10 0 21 sched_waking 21 0
         11 0 21 sched_wakeup 21 0
         20 0 21 sched_switch 21 0 22
        900 0 22 sched_switch 22 1 21";
    let switch_lost = "10 0 21 sched_wakeup 30 0\n900 0 22 !sched_switch 22 1 30";
    let switch_filtered = "
         10 0 21 sched_wakeup 30 0
         50 0 30 sched_switch 30 0 22
        900 0 22 sched_switch 22 1 30";
    let both_switches_hidden = "
          5 0 21 sched_switch 21 0 22
         10 0 22 sched_wakeup 30 0
         50 0 30 tick
        900 0 22 sched_switch 22 1 30";
    for guest in [never_slept, switch_lost, switch_filtered, both_switches_hidden] {
        assert_eq!(worst(host, guest), Value::Null);
    }
    let error = latency(&scope(&pair(host, "1 0 1 tick")), Vec::new()).unwrap_err();
    assert!(matches!(error, Unanswerable::NoWakeups { guest } if guest == *"guest.dat"));
}

#[test]
fn a_second_waking_proves_that_the_task_ran_in_between() {
    let guest = "
          10 0 21 sched_waking 30 0
          11 0 21 sched_wakeup 30 0
        8000 0 21 sched_waking 30 0
        8001 0 21 sched_wakeup 30 0
        8010 0 21 sched_switch 21 0 30";
    let worst = worst("0 0 100 kvm_entry 0\n9000 0 100 kvm_exit 1", guest);
    assert_eq!(show(&worst, "start_ns latency_ns"), "8000 10");
}

#[test]
fn a_timer_is_late_even_if_its_interrupt_was_hidden() {
    let host = "0 0 100 kvm_entry 0\n30000 0 100 kvm_exit 1";
    let guest = |function: u64| {
        format!(
            "    5 0 21 ^hrtimer_expire_entry 1 5000
                 6 0 21 ^hrtimer_expire_exit
                10 0 21 hrtimer_start 0xabc 1000000 {function}
                20 0 21 sched_switch 21 1 22
             20000 0 22 ^sched_waking 21 0
             20004 0 22 sched_switch 22 0 21"
        )
    };
    assert_eq!(show(&worst(host, &guest(SLEEP_TIMER)), "timer latency_ns"), "true 19004");
    assert_eq!(show(&worst(host, &guest(0x1000)), "timer latency_ns"), "false 4");
}

#[test]
fn a_range_cuts_through_a_wakeup() {
    let recording = pair(HOST, GUEST);
    let mut scope = scope(&recording);
    (scope.from, scope.to) = (Ticks(2_000_000), Ticks(5_000_000));
    let worst = &latency(&scope, Vec::new()).unwrap()["worst"][0];
    assert_eq!(show(worst, "comm clipped start_ns latency_ns"), "t21 true 2000 3000");
    assert_eq!(show_all(&worst["parts"], "kind tid ns"), ["host_task 7 3000"]);
    (scope.from, scope.to) = (Ticks(0), Ticks(900_000));
    assert_eq!(latency(&scope, Vec::new()).unwrap()["worst"][0], Value::Null);
}

#[test]
fn a_sleep_that_nothing_explains_is_not_slowness_to_wake() {
    let host: Vec<_> = HOST.lines().filter(|line| !line.contains("sched_wakeup")).collect();
    assert_eq!(show(&worst(&host.join("\n"), GUEST)["parts"][0], "kind ns"), "unknown 5020");
}

#[test]
fn a_host_interrupt_before_a_late_exit_event_is_not_the_guests() {
    let host = "
           0 0 100 kvm_entry 0
         100 0 100 ^local_timer_entry
        5100 0 100 ^local_timer_exit
        5105 0 100 kvm_exit 1
        5110 0 100 kvm_entry 0
        6000 0 100 kvm_exit 1";
    let guest = "90 0 21 sched_wakeup 30 0\n5120 0 21 sched_switch 21 0 30";
    assert_eq!(
        show_all(&worst(host, guest)["parts"], "kind reason ns"),
        ["host_interrupt null 5000", "guest_task null 20", "exit EXTERNAL_INTERRUPT 10"]
    );
}
