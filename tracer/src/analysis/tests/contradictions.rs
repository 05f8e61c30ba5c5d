//! Where events are missing without a mark, the time is unknown.

use super::{first_vcpu, show, show_all};
use crate::model::fixture::host_options;

const START: &str = "0 0 0 sched_switch 0 0 100\n0 0 100 kvm_entry 0\n10 0 100 kvm_exit 1\n";

/// The running, sleeping, stolen, unattributed and unknown time, and the takers.
fn times(rest: &str) -> (String, Vec<String>) {
    let vcpu = first_vcpu(&format!("{START}{rest}"), host_options());
    let states = show(&vcpu, "running_ns asleep_ns steal_ns unattributed_ns unknown_ns");
    (states, show_all(&vcpu["by"], "tid ns"))
}

#[test]
fn a_thread_never_steals_from_itself() {
    let rest = "10 0 100 sched_switch 100 256 7
                20 0 100 tick
               100 0   7 tick
               150 0   7 sched_switch 7 1 100";
    assert_eq!(times(rest), ("10 0 50 0 90".into(), vec!["7 50".into()]));
}

#[test]
fn a_missing_switch_between_others_hides_only_who_ran() {
    let rest = "10 0 100 sched_switch 100 256 7\n30 0 7 tick\n100 0 8 sched_switch 8 1 100";
    assert_eq!(times(rest), ("10 0 90 70 0".into(), vec!["7 20".into()]));
}

#[test]
fn a_vcpu_that_runs_without_a_switch_to_it_has_not_waited() {
    let rest = "10 0 100 sched_switch 100 256 7\n50 0 7 tick\n100 1 100 kvm_entry 0";
    assert_eq!(times(rest), ("10 0 0 0 90".into(), vec![]));
}

#[test]
fn a_vcpu_that_is_gone_without_a_switch_has_not_run() {
    assert_eq!(times("100 0 7 sched_switch 7 1 100"), ("10 0 0 0 90".into(), vec![]));
}

#[test]
fn a_sleep_without_its_wakeup_may_have_been_a_wait() {
    let rest =
        "10 0 100 sched_switch 100 1 7\n50 0 7 sched_wakeup 8 0\n100 0 7 sched_switch 7 1 100";
    assert_eq!(times(rest), ("10 0 0 0 90".into(), vec![]));
}

#[test]
fn a_vcpu_that_is_woken_twice_has_run_in_between() {
    let rest = "10 0 100 sched_switch 100 1 7
                20 0   7 sched_wakeup 100 0
                90 0   7 sched_wakeup 100 0
               100 0   7 sched_switch 7 1 100";
    assert_eq!(times(rest), ("10 10 10 0 70".into(), vec!["7 10".into()]));
}
