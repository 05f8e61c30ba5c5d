//! A limit is named where it held a vCPU back, and nowhere else.

use serde_json::Value;

use super::{first_vcpu, show, show_all};
use crate::base::ids::{Cpu, Pid};
use crate::format::private::tasks::Quota;
use crate::model::fixture::{PERIOD_TIMER, REALTIME_TIMER, host_options, host_options_with};

const SHARES: &str = "throttled_ns unattributed_ns";

fn probed(host: &str) -> Value {
    first_vcpu(host, host_options_with(|_, _| {}))
}

#[test]
fn the_cgroup_that_ran_out_is_named_and_the_task_that_ran_is_not() {
    let vcpu = probed(
        "   0 0 100 kvm_entry 0
          100 0 100 cgroup_throttled 2 0 20000000 100000000
          100 0 100 cgroup_throttled 3 0 50000000 100000000
          100 0 100 sched_switch 100 256 7
         8100 1   0 cgroup_unthrottled 3 0 50000000 100000000
         8100 1   0 cgroup_unthrottled 2 0 20000000 100000000
         8400 0   7 sched_switch 7 256 100",
    );
    assert_eq!(
        show_all(&vcpu["limits"], "limit cgroup quota_us period_us ns"),
        ["cgroup /vms 20000 100000 8000"]
    );
    assert_eq!(show_all(&vcpu["by"], "tid cgroup ns"), ["7 /batch 300"]);
}

#[test]
fn another_cgroups_limit_and_another_cpus_do_not_count() {
    let vcpu = probed(&format!(
        "   0 0 100 sched_switch 100 256 7
          100 1   8 cgroup_throttled 4 0 1000 1000
          100 1   8 cgroup_throttled 3 1 1000 1000
        79000 1   8 hrtimer_expire_entry 1 0 {PERIOD_TIMER}
        79000 1   8 cgroup_unthrottled 4 0 1000 1000
        80000 0   7 sched_switch 7 256 100"
    ));
    assert_eq!(show(&vcpu, SHARES), "0 0");
}

#[test]
fn throttling_that_began_before_the_recording_shows_by_its_end() {
    let vcpu = probed(
        "   0 0   7 sched_wakeup 100 0
         5000 0   7 cgroup_unthrottled 3 0
         5000 0   7 cgroup_unthrottled 2 0 1000 1000
         5010 0   7 sched_switch 7 256 100",
    );
    assert_eq!(show_all(&vcpu["limits"], "cgroup ns"), ["/vms 5000"]);
}

#[test]
fn a_vcpu_is_followed_into_a_new_cgroup() {
    let vcpu = probed(
        "   0 1   1 cgroup_attach_task 100 9 /new
          100 0 100 cgroup_throttled 9 0 1000 1000
          100 0 100 sched_switch 100 256 0
         3100 0   0 cgroup_unthrottled 9 0 1000 1000
         3110 0   0 sched_switch 0 0 100",
    );
    assert_eq!(show_all(&vcpu["limits"], "cgroup ns"), ["/new 3000"]);
    assert_eq!(show_all(&vcpu["by"], "role ns"), ["idle 10"]);
}

#[test]
fn while_any_cpu_loses_events_a_limited_vcpu_waits_behind_nobody() {
    let host = "0 0 100 kvm_entry 0
                0 0 100 sched_switch 100 256 7
             1000 1   8 tick
             4000 1   8 !tick
             5000 0   7 sched_switch 7 256 100";
    assert_eq!(show(&probed(host), SHARES), "0 0");
    let quota = Some(Quota { quota_us: 1, period_us: 2 });
    let vcpu = first_vcpu(host, host_options_with(|_, tasks| tasks.cgroups[1].quota = quota));
    assert_eq!(show(&vcpu, SHARES), "0 3000");
}

/// One wait for each of `refills`: 80 ms behind `task`, of priority `prio`, with a period timer that
/// fires so many milliseconds into it.
fn waits(task: i32, prio: i32, refills: &[&[u64]]) -> String {
    let mut host = String::new();
    for (start, times) in (0..).step_by(100_000).zip(refills) {
        host += &format!("{start} 0 100 sched_switch 100 256 {task} {prio}\n");
        for time in *times {
            host +=
                &format!("{} 1 0 hrtimer_expire_entry 1 0 {PERIOD_TIMER}\n", start + time * 1000);
        }
        host += &format!("{} 0 {task} sched_switch {task} 0 100\n", start + 80_000);
    }
    host
}

#[test]
fn without_events_for_it_a_limit_is_named_only_on_proof() {
    let shares = |task, prio, refills| {
        show(&first_vcpu(&waits(task, prio, refills), host_options()), SHARES)
    };
    assert_eq!(shares(0, 120, &[&[79]]), "79000 0", "its CPU idled until the only timer");
    assert_eq!(shares(0, 120, &[&[40]]), "0 80000", "the timer changed nothing");
    assert_eq!(shares(0, 120, &[&[]]), "0 80000", "an idle CPU alone may be core scheduling");
    assert_eq!(shares(7, 120, &[&[78], &[77]]), "0 155000", "likely, and yet not proven");
    assert_eq!(shares(7, 9, &[&[78], &[77]]), "0 0", "a real-time task explains the wait");
    assert_eq!(shares(7, 120, &[&[10], &[40], &[78], &[20]]), "0 0", "a timer fired by chance");
    let often: &[u64] = &[9, 19, 29, 39, 49, 59, 69, 79];
    assert_eq!(shares(7, 120, &[often; 3]), "0 0", "a timer that ends no wait is another cgroup's");
}

#[test]
fn the_counters_of_its_cgroups_rule_a_limit_out_or_name_it() {
    let vcpu = |task, throttled: bool| {
        let options = host_options_with(|_, tasks| {
            tasks.probed = false;
            tasks.cgroups.iter_mut().for_each(|cgroup| cgroup.throttled = Some(false));
            tasks.cgroups[1].throttled = Some(throttled);
        });
        first_vcpu(&waits(task, 120, &[&[79], &[79]]), options)
    };
    assert_eq!(show_all(&vcpu(7, false)["by"], "tid ns"), ["7 160000"]);
    assert_eq!(show(&vcpu(0, false), SHARES), "0 160000");
    assert_eq!(show_all(&vcpu(0, true)["limits"], "cgroup ns"), ["/vms 158000"]);
}

#[test]
fn a_real_time_vcpu_that_is_passed_over_is_held_to_the_real_time_limit() {
    for task in [0, 7] {
        let host = format!(
            "0 0 100 sched_switch 100 256 {task} 120 9\n50000 0 {task} sched_switch {task} 0 100"
        );
        assert_eq!(show_all(&probed(&host)["limits"], "limit ns"), ["real_time 50000"]);
    }
    let outranked = "0 0 100 sched_switch 100 256 7 1 9\n50000 0 7 sched_switch 7 1 100";
    assert_eq!(show(&probed(outranked), SHARES), "0 0");
    let woken = format!(
        "0 0 0 sched_wakeup 100 0 9
         30000 0 0 hrtimer_expire_entry 1 0 {REALTIME_TIMER}
         30100 0 0 sched_switch 0 0 100"
    );
    assert_eq!(show_all(&probed(&woken)["limits"], "limit ns"), ["real_time 30000"]);
}

#[test]
fn core_scheduling_is_named_where_the_other_thread_of_the_core_has_a_stranger() {
    let host = "0 1 0 sched_switch 0 0 7
                0 0 0 sched_wakeup 100 0
             4000 1 7 sched_switch 7 256 101
             4020 0 0 sched_switch 0 0 100";
    let vcpu = first_vcpu(
        host,
        host_options_with(|_, tasks| {
            (tasks.cookies, tasks.cores) =
                (vec![vec![Pid(100), Pid(101)]], vec![vec![Cpu(0), Cpu(1)]]);
        }),
    );
    assert_eq!(show_all(&vcpu["by"], "role ns"), ["forced_idle 4000", "idle 20"]);
    assert_eq!(show_all(&probed(host)["by"], "role ns"), ["idle 4020"]);
    let stock = first_vcpu(&host.replace(" 40", " 400"), host_options());
    assert_eq!(show(&stock, SHARES), "0 40020", "so long an idle wait is not slowness");
}
