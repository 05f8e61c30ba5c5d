use serde_json::Value;

use super::{has_note, latency, show, show_all};
use crate::analysis::kvm::fixture::{pair, scope};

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
    for task in ["21", " T21\r"] {
        assert_eq!(show_all(&ask(task).unwrap()["tasks"], "pid count max_ns"), ["21 1 5080"]);
    }
    assert!(ask("t2").unwrap_err().contains("no guest task named t2"));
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
    assert!(has_note(&report, "t30-30 in web had waited 8.00 ms"), "{report}");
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
    for guest in [never_slept, switch_lost, switch_filtered] {
        assert_eq!(worst(host, guest), Value::Null);
    }
    let error = latency(&scope(&pair(host, "1 0 1 tick")), Vec::new()).unwrap_err();
    assert!(error.contains("guest.dat lacks sched:sched_switch"), "{error}");
}
