use super::{show, show_all, steal};
use crate::base::ids::{Pid, VcpuId};
use crate::base::time::Ticks;
use crate::format::catalog::Need;
use crate::format::dat::FileOption;
use crate::format::private::container::{ContainerInfo, ContainerTask};
use crate::format::private::id;
use crate::format::private::recording::RecordingInfo;
use crate::format::private::vms::{HostVcpu, HostVm, HostVms};
use crate::model::fixture::{self, pair, scope};
use crate::model::notes::{AnswerNote, Unanswerable};

const PARTS: &str = "total_ns guest_ns exits_ns asleep_ns steal_ns unknown_ns";

/// vCPU 0 is preempted by task 7, halts, is woken behind task 8, and moves behind its sibling.
const HOST: &str = "
      0 0 100 kvm_entry 0
      0 1 101 kvm_entry 1
    100 0 100 kvm_exit 1
    110 0 100 sched_switch 100 256 7
    410 0   7 sched_switch 7 1 100
    420 0 100 kvm_entry 0
    500 0 100 kvm_exit 12
    510 0 100 sched_switch 100 1 8
    700 0   8 sched_wakeup 100 0
    750 0   8 sched_migrate_task 100 1
    880 1 101 kvm_exit 1
    900 1 101 sched_switch 101 1 100
    910 1 100 kvm_entry 0
   1000 1 100 kvm_exit 1";

const GUEST: &str = "
     10 1 31 tick
     50 0 21 tick
    450 0 21 sched_switch 21 1 0
    800 1 31 sched_switch 31 0 32
    950 0  0 sched_switch 0 0 22
    990 0 22 tick";

#[test]
fn the_parts_add_up_and_the_takers_are_named() {
    let report = steal(&scope(&pair(HOST, GUEST))).unwrap();
    let vcpu = &report["vcpus"][0];
    assert_eq!(show(vcpu, "vm id tid"), "web 0 100");
    assert_eq!(show(vcpu, PARTS), "1000 270 40 190 500 0");
    assert_eq!(show(vcpu, "preempted_ns woken_ns waits worst_ns worst_at_ns"), "300 200 2 300 110");
    assert_eq!(
        show_all(&vcpu["by"], "comm tid ns role"),
        ["t7 7 300 null", "t101 101 150 sibling_vcpu", "t8 8 50 null"]
    );
    assert_eq!(show_all(&vcpu["by"][1]["inside"], "pid ns"), ["32 100", "31 50"]);
    // The wait of the idle vCPU delayed the task that it ran next.
    assert_eq!(show_all(&vcpu["suffered"], "comm ns"), ["t21 300", "t22 200"]);
}

#[test]
fn a_range_cuts_through_waits() {
    let recording = pair(HOST, GUEST);
    let mut scope = scope(&recording);
    (scope.from, scope.to) = (Ticks(400_000), Ticks(720_000));
    let vcpu = &steal(&scope).unwrap()["vcpus"][0];
    assert_eq!(show(vcpu, PARTS), "320 80 20 190 30 0");
    assert_eq!(show_all(&vcpu["by"], "tid ns"), ["8 20", "7 10"]);
    (scope.from, scope.to) = (Ticks(2_000_000), Ticks::MAX);
    assert!(matches!(steal(&scope), Err(Unanswerable::AfterEnd { .. })));
}

#[test]
fn lost_events_make_time_unknown_and_not_stolen() {
    let report =
        steal(&scope(&pair(&HOST.replace("7 sched_switch", "7 !sched_switch"), GUEST))).unwrap();
    assert_eq!(show(&report["vcpus"][0], PARTS), "1000 270 40 190 200 300");
    assert!(matches!(report.notes[0], AnswerNote::HostLostEvents { count: 7 }));
}

#[test]
fn a_wait_does_not_outlast_the_events_of_a_killed_hosts_cpu() {
    let host = "
          0 0 100 kvm_entry 0
          0 1   7 tick
        100 0 100 kvm_exit 1
        110 0 100 sched_switch 100 256 8
        200 0   8 sched_wakeup 9 0
       1000 1   7 tick";
    let report = |options| steal(&scope(&fixture::open([fixture::file(host, options)]))).unwrap();
    assert_eq!(show(&report(fixture::host_options())["vcpus"][0], PARTS), "1000 100 10 0 890 0");
    let killed = report(fixture::killed_host_options());
    assert_eq!(show(&killed["vcpus"][0], PARTS), "1000 100 10 0 90 800");
    assert!(killed.has_code("host_ended_early"));
}

#[test]
fn what_is_missing_is_named() {
    let without = |event: &str| {
        let host: Vec<_> = HOST.lines().filter(|line| !line.contains(event)).collect();
        steal(&scope(&pair(&host.join("\n"), GUEST)))
    };
    let error = without("sched_switch").unwrap_err();
    assert!(matches!(error, Unanswerable::HostLacks { needs, .. } if needs == [Need::SWITCHES]));
    let report = without("sched_wakeup").unwrap();
    assert!(report.host_lacks(Need::WAKEUPS) && report["vcpus"][0]["woken_ns"].is_null());
    let report = without("migrate").unwrap();
    assert!(report.host_lacks(Need::MIGRATIONS));
    assert_eq!(show_all(&report["vcpus"][0]["by"], "tid ns"), ["7 300"]);
    let report = without("kvm_").unwrap();
    assert!(report.host_lacks(Need::ENTRIES));
    assert_eq!(show(&report["vcpus"][0], "guest_ns steal_ns"), "null 500");
}

#[test]
fn roles_come_from_the_hosts_file() {
    let vm = |name: &str, pid, thread| HostVm {
        name: name.into(),
        pid: Pid(pid),
        vcpus: vec![HostVcpu { id: VcpuId(0), thread: Some(Pid(thread)) }],
        ..HostVm::default()
    };
    let member = ContainerTask { pid: Pid(5), inside: Pid(1), since: None };
    let options = vec![
        FileOption::private(&HostVms { vms: vec![vm("web", 99, 100), vm("db", 199, 200)] }),
        FileOption::private(&RecordingInfo { recorder: vec![Pid(4)], ..RecordingInfo::default() }),
        FileOption::private(&ContainerInfo {
            instance: "c".into(),
            name: Some("cache".into()),
            tasks: vec![member],
            ..ContainerInfo::default()
        }),
    ];
    let host = "
          0 0 100 sched_switch 100 0 99
         40 0  99 sched_switch 99 1 200
         70 0 200 sched_switch 200 1 5
         90 0   5 sched_switch 5 1 4
        100 0   4 sched_switch 4 1 100";
    let report = steal(&scope(&fixture::open([fixture::file(host, options)]))).unwrap();
    assert_eq!(
        show_all(&report["vcpus"][0]["by"], "role vm container"),
        ["vmm web null", "other_vm db null", "container null cache", "recorder null null"]
    );
}

#[test]
fn hidden_exits_are_pointed_out() {
    let host = "0 0 100 kvm_entry 0\n900000 0 100 kvm_exit 1\n900001 0 100 sched_switch 100 0 7";
    let ticks = (1..200)
        .map(|n| format!("{0}000 0 0 ^local_timer_entry\n{0}010 0 0 ^local_timer_exit\n", n));
    let report = steal(&scope(&pair(host, &ticks.collect::<String>()))).unwrap();
    assert!(report.has_code("posted_interrupts") && report.has_code("idles_without_halting"));
    let report = steal(&scope(&pair(host, "1 0 0 tick"))).unwrap();
    assert!(
        !report.has_code("idles_without_halting"),
        "nothing is known after the guest's last event"
    );
    let report = steal(&scope(&pair(HOST, GUEST))).unwrap();
    assert!(!report.has_code("posted_interrupts") && !report.has_code("idles_without_halting"));
}

#[test]
fn a_list_of_vms_from_a_later_release_is_not_passed_over_in_silence() {
    let mut options = fixture::host_options();
    options.push(FileOption::Other { id: id::VMS, bytes: b"tracer\0\x02{}".into() });
    let host = "1 0 100 sched_switch 100 0 7\n9 0 7 sched_switch 7 0 100";
    let recording = fixture::open([fixture::file(host, options)]);
    assert!(steal(&fixture::scope(&recording)).unwrap().has_code("unreadable_option"));
}
