//! A file of `tracer watch` has no exits, doorbells or interrupts, and still names only what is there.

use super::why::{findings, stacks};
use super::{Answered, why};
use crate::analysis::why::Focus;
use crate::base::ids::Pid;
use crate::base::time::Timestamp;
use crate::format::dat::FileOption;
use crate::format::private::incident::{IncidentInfo, Stalled};
use crate::format::private::settings::{HostSettings, ThreadJob, VmSettings, VmmThread};
use crate::format::private::stacks::SleepPlace;
use crate::model::fixture;

const NOTHING: [&str; 0] = [];
const PORT: SleepPlace = SleepPlace::Port { number: 0x71, write: false };

/// A second of `web`, which is about the time from 200 to 400 ms. Each sleep has a thread, a stack
/// and a place. vCPU 0 has CPU 0 at first.
fn answer(middle: &str, sleeps: &[(i32, &str, Option<SleepPlace>)]) -> Answered {
    let stalled =
        |pid| Stalled { pid: Pid(pid), from: Timestamp(200_000_000), to: Timestamp(400_000_000) };
    let info =
        IncidentInfo { vms: vec![stalled(99)], vcpus: vec![stalled(100)], running: Vec::new() };
    let mut stored = stacks(&sleeps.iter().map(|sleep| (sleep.0, sleep.1)).collect::<Vec<_>>());
    stored.places = sleeps.iter().map(|sleep| sleep.2).collect();
    let main_loop = VmmThread { tid: Pid(99), job: Some(ThreadJob::MainLoop), cpus: "0-1".into() };
    let vm = VmSettings { pid: Pid(99), threads: vec![main_loop], ..VmSettings::default() };
    let mut options = fixture::host_options_with(|vm, _| vm.other_threads = vec![Pid(99)]);
    options.extend([
        FileOption::private(&info),
        FileOption::private(&stored),
        FileOption::private(&HostSettings { vms: vec![vm], ..HostSettings::default() }),
    ]);
    let script = format!(
        "1 0 7 sched_wakeup 8 1\n 1 0 7 sched_switch 7 1 100\n {middle}\n 1000001 0 100 tick"
    );
    let recording = fixture::open([fixture::file(&script, options)]);
    let mut scope = fixture::scope(&recording);
    scope.narrow_to_incident();
    why(&scope, Focus::Vms).unwrap()
}

/// vCPU 0 sleeps for 100 ms, until `waker` wakes it.
fn sleep(stack: &str, place: Option<SleepPlace>, waker: i32) -> Vec<String> {
    let script = format!(
        "250000 0 100 sched_switch 100 1 0\n 350000 1 {waker} sched_wakeup 100 0\n 350001 0 0 sched_switch 0 0 100"
    );
    findings(&answer(
        &script,
        &[(100, stack, place), (101, "kvm_vcpu_block", Some(SleepPlace::Halt))],
    ))
}

#[test]
fn a_sleep_is_named_by_its_place_and_its_stack() {
    let (halt, kvm) = (Some(SleepPlace::Halt), Some(SleepPlace::Kvm));
    assert_eq!(sleep("kvm_vcpu_block", halt, 7), NOTHING);
    assert_eq!(sleep("do_swap_page", kvm, 0), ["memory.swap 100"]);
    assert_eq!(
        sleep("futex_wait", Some(PORT), 99),
        ["vmm.lock 100 /vms/web <...> main loop 99 web"]
    );
    assert_eq!(sleep("do_nanosleep", Some(PORT), 0), ["vmm.slow 100 port 0x71"]);
    assert!(sleep("never_heard_of", kvm, 0)[0].starts_with("unknown 100"));
    assert!(sleep("futex_wait", None, 99)[0].starts_with("unknown 100"));
}

#[test]
fn one_vcpu_that_is_called_out_is_no_pause() {
    let found = sleep("futex_wait", Some(SleepPlace::Kicked), 99);
    assert!(found.len() == 1 && !found[0].starts_with("vm.paused"), "{found:?}");
}

#[test]
fn only_the_stall_that_the_file_is_about_is_explained() {
    let taken = |by, from: u64| {
        format!(
            "{from} 0 100 sched_switch 100 0 {by}\n {} 0 {by} sched_switch {by} 1 100\n",
            from + 100_000
        )
    };
    let answer = answer(&[taken(7, 50_000), taken(8, 250_000), taken(7, 600_000)].concat(), &[]);
    assert_eq!(findings(&answer), ["cpu.host_task 100 /batch t8 8"]);
    assert!(answer.has_code("incident"));
}

#[test]
fn a_thread_that_waits_for_a_cpu_matters_only_if_it_serves_a_device() {
    let held = |then: &str| {
        let script = format!(
            "100 1 0 sched_switch 0 0 99\n 200 1 99 sched_switch 99 1 7\n 250000 1 7 ^sched_wakeup 99 1
             350000 1 7 sched_switch 7 1 99\n 350010 1 99 {then}\n 350100 1 99 sched_switch 99 1 0"
        );
        findings(&answer(&script, &[]))
    };
    assert_eq!(held("tick"), NOTHING);
    assert_eq!(held("block_bio_queue 8 0 8 R"), ["disk.backend 100 /batch t7 7"]);
    assert_eq!(held("tap_written"), ["net.backend 100 /batch t7 7"]);
}
