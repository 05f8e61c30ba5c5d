//! Each cause is named where its marks are, and not where they are missing.

use serde_json::Value;

use super::{Answered, exits, show, steal, why};
use crate::analysis::blocked::BlockedStacks;
use crate::analysis::why::Focus;
use crate::base::ids::Pid;
use crate::base::time::{Nanos, Ticks, Timestamp};
use crate::format::dat::FileOption;
use crate::format::private::settings::{
    HostSettings, MemoryLimit, Platform, ThreadJob, VmSettings, VmmThread,
};
use crate::format::private::stacks::{SleepStacks, StackFrame, ThreadStacks};
use crate::model::fixture;
use crate::timeline::Recording;

fn settings() -> HostSettings {
    let limit = |cgroup: &str, hits| MemoryLimit {
        cgroup: cgroup.into(),
        setting: "memory.high".into(),
        limit: 9000,
        used: 10,
        hits,
    };
    let vm = VmSettings {
        pid: Pid(99),
        platform: Platform::Libvirt,
        threads: vec![VmmThread {
            tid: Pid(99),
            job: Some(ThreadJob::MainLoop),
            cpus: "0-1".into(),
        }],
        memory_limits: vec![limit("/vms/web", 0), limit("/vms", 3)],
        ..VmSettings::default()
    };
    HostSettings { merged: Some(4096), vms: vec![vm], ..HostSettings::default() }
}

/// Each thread has one stack throughout, whose functions are given from the innermost on.
pub(super) fn stacks(of_threads: &[(i32, &str)]) -> SleepStacks {
    let frames = |(_, text): &(i32, &str)| {
        text.split(' ').map(|name| StackFrame::Function(name.into())).collect()
    };
    let thread = |(at, &(tid, _)): (u32, &(i32, &str))| ThreadStacks {
        tid: Pid(tid),
        changes: vec![(Timestamp(0), Some(at))],
    };
    SleepStacks {
        shortest_ns: 200_000,
        places: Vec::new(),
        stacks: of_threads.iter().map(frames).collect(),
        threads: (0..).zip(of_threads).map(thread).collect(),
    }
}

/// A second of `web`. vCPU 0 is in its guest on CPU 0 before `middle` and after it.
fn recording(middle: &str, settings: &HostSettings, of_threads: &[(i32, &str)]) -> Recording {
    let mut options = fixture::host_options_with(|_, _| {});
    options.extend([FileOption::private(settings), FileOption::private(&stacks(of_threads))]);
    let script = format!(
        "1 0 7 sched_wakeup 8 1\n 1 0 7 sched_switch 7 1 100\n 1 0 100 kvm_vcpu_wakeup 0\n 1 0 100 kvm_entry 0
         {middle}\n 1000001 0 100 kvm_exit 1"
    );
    fixture::open([fixture::file(&script, options)])
}

fn answer(middle: &str, of_threads: &[(i32, &str)]) -> Answered {
    why(&fixture::scope(&recording(middle, &settings(), of_threads)), Focus::Vms).unwrap()
}

/// Each as its cause, its milliseconds and the values of its culprit.
pub(super) fn findings(answer: &Answered) -> Vec<String> {
    let one = |finding: &Value| {
        let culprit = finding["culprit"].as_object().unwrap().values();
        let culprit: String = culprit.map(|value| format!(" {value}").replace('"', "")).collect();
        format!(
            "{} {}{culprit}",
            show(finding, "cause"),
            finding["ns"].as_u64().unwrap() / 1_000_000
        )
    };
    answer["findings"].as_array().unwrap().iter().map(one).collect()
}

fn found(middle: &str) -> Vec<String> {
    findings(&answer(middle, &[]))
}

const NOTHING: [&str; 0] = [];

/// A fault of 100 ms on a CPU, with these events.
fn fault(events: &str) -> String {
    let events: String = events.split(',').map(|event| format!("1000 0 100 {event}\n")).collect();
    format!(
        "1000 0 100 kvm_exit 48\n 1000 0 100 kvm_page_fault 4096\n {events} 101000 0 100 kvm_entry 0"
    )
}

/// An exit in which the vCPU sleeps for 100 ms, until `waker` wakes it from CPU 1.
fn sleep(exit: &str, waker: i32) -> String {
    let events: String = exit.split(',').map(|event| format!("1000 0 100 {event}\n")).collect();
    format!(
        "{events} 1000 0 100 sched_switch 100 1 0\n 101000 1 {waker} sched_wakeup 100 0
         101001 0 0 sched_switch 0 0 100\n 101001 0 100 kvm_entry 0"
    )
}

const TO_THE_VMM: &str = "kvm_exit 30,kvm_pio 0x71 0,kvm_userspace_exit 2";

/// `count` exits of 10 µs, one after each `period` µs.
fn many(exit: &str, count: u64, period: u64) -> String {
    let one = |at: u64| {
        let events: String = exit.split(',').map(|event| format!("{at} 0 100 {event}\n")).collect();
        format!("{events} {} 0 100 kvm_entry 0\n", at + 10)
    };
    (1..=count).map(|number| one(number * period)).collect()
}

#[test]
fn the_marks_of_a_fault_name_its_cause() {
    for (events, finding) in [
        ("fault_new_page", "memory.first_touch 100"),
        ("fault_read_only 1 0 0,fault_new_page", "memory.first_touch 100"),
        ("fault_read_only 1 1 0,fault_new_page", "memory.ksm 100 ksmd"),
        ("mm_page_alloc 0x108", "memory.first_touch 100"),
        ("fault_new_page,page_logged", "memory.first_touch 100"),
        ("fault_swap,fault_new_page", "memory.swap 100"),
        ("fault_file,fault_new_page", "memory.file 100"),
        ("fault_user", "memory.userfault 100"),
        ("fault_new_page,mm_vmscan_memcg_reclaim_begin", "memory.limit 100 /vms"),
        ("fault_swap,mm_compaction_begin", "memory.reclaim 100"),
        ("fault_read_only 0 1 0,fault_new_page", "memory.ksm 100 ksmd"),
        ("fault_numa", "memory.numa 100"),
        ("page_logged", "memory.dirty_log 100"),
    ] {
        assert_eq!(found(&fault(events)), [finding], "{events}");
    }
}

#[test]
fn a_fault_whose_marks_prove_nothing_is_unknown() {
    for events in [
        "tick",
        // A page table.
        "mm_page_alloc 0x100",
        "fault_swap,fault_page_moves",
        // It is made writable, or copied after a fork.
        "fault_read_only 0 1 0",
        "fault_read_only 0 0 0,fault_new_page",
    ] {
        assert_eq!(found(&fault(events)), ["unknown 100 EPT_VIOLATION"], "{events}");
    }
    let never_merged = HostSettings { merged: Some(0), ..settings() };
    for (zeros, finding) in [(0, "unknown 100 EPT_VIOLATION"), (1, "memory.first_touch 100")] {
        let recording = recording(
            &fault(&format!("fault_read_only {zeros} 1 0,fault_new_page")),
            &never_merged,
            &[],
        );
        assert_eq!(findings(&why(&fixture::scope(&recording), Focus::Vms).unwrap()), [finding]);
    }
    let unprobed = answer(&fault("tick"), &[]);
    assert!(unprobed.has_code("faults_not_recorded"));
    assert!(show(&unprobed["findings"][0], "cure").contains("`tracer why`"));
}

#[test]
fn a_fault_that_is_retried_once_keeps_its_cause() {
    let again = |from: u64, page: u64| {
        let to = from + 100_000;
        format!(
            "\n{from} 0 100 kvm_exit 48\n {from} 0 100 kvm_page_fault {page}\n {to} 0 100 kvm_entry 0"
        )
    };
    let (first, unknown) = (fault("fault_swap"), "unknown 100 EPT_VIOLATION");
    let thrice = format!("{first}{}{}", again(200_000, 4096), again(400_000, 4096));
    assert_eq!(found(&thrice), ["memory.swap 200", unknown]);
    assert_eq!(found(&(first + &again(200_000, 8192))), ["memory.swap 100", unknown]);
}

#[test]
fn only_a_long_interrupt_is_taken_out_of_a_fault() {
    let until = |end: u64| {
        let irq = format!("2000 0 100 ^local_timer_entry\n {end} 0 100 ^local_timer_exit\n 101000");
        found(&fault("fault_swap").replace("101000", &irq))
    };
    assert_eq!(until(2900), ["memory.swap 100"]);
    assert_eq!(until(92_000), ["cpu.interrupt 90 local_timer"]);
}

#[test]
fn a_sleep_is_named_by_its_stack() {
    let in_a_fault = sleep("kvm_exit 48,kvm_page_fault 4096,fault_new_page", 7);
    let over_high =
        answer(&in_a_fault, &[(100, "schedule mem_cgroup_handle_over_high.isra.0 vcpu_run")]);
    assert_eq!(findings(&over_high), ["memory.limit 100 /vms"]);
    let finding = over_high["findings"][0].to_string();
    assert!(
        finding.contains("web/0 slept in mem_cgroup_handle_over_high for")
            && finding.contains("<memtune>"),
        "{finding}"
    );
    assert_eq!(
        findings(&answer(&in_a_fault, &[(100, "handle_userfault")])),
        ["memory.userfault 100 /batch t7 7"]
    );
    let split_lock =
        answer(&sleep("kvm_exit 10", 0), &[(100, "msleep_interruptible split_lock_warn")]);
    assert_eq!(findings(&split_lock), ["exits.storm 100 split lock"]);
    assert_eq!(
        findings(&answer(&sleep("kvm_exit 10", 0), &[(100, "mutex_lock")])),
        ["unknown 100 CPUID"]
    );
}

#[test]
fn a_wait_for_a_page_that_moves_goes_to_the_reason_of_its_mover() {
    let found = |before: &str, mover, numa_balancing| {
        let script = before.to_owned() + &sleep("kvm_exit 48,kvm_page_fault 4096", mover);
        let settings = HostSettings { numa_balancing: Some(numa_balancing), ..settings() };
        let recording =
            recording(&script, &settings, &[(100, "migration_entry_wait do_swap_page")]);
        findings(&why(&fixture::scope(&recording), Focus::Vms).unwrap())
    };
    assert_eq!(found("", 99, true), ["memory.numa 100"]);
    assert_eq!(found("500 1 99 mm_compaction_begin\n", 99, true), ["memory.reclaim 100"]);
    assert_eq!(found("", 99, false), ["unknown 100"]);
    assert_eq!(found("", 8, true), ["unknown 100"]);
}

#[test]
fn a_vcpu_that_is_stuck_throughout_is_named_and_one_that_is_halted_is_not() {
    let stuck = answer("", &[(101, "schedule handle_userfault")]);
    assert_eq!(findings(&stuck), ["memory.userfault 1000"]);
    let halted = answer("", &[(101, "schedule kvm_vcpu_block")]);
    assert_eq!((findings(&halted).len(), show(&halted["vms"][0], "unseen_ns")), (0, "0".into()));
    assert_eq!(show(&answer("", &[])["vms"][0], "lost_ns unseen_ns"), "0 1000000");
}

#[test]
fn a_halt_is_lost_only_while_a_page_is_fetched() {
    let script = "1000 0 100 kvm_exit 48\n 1000 0 100 kvm_page_fault 4096\n 1000 0 100 fault_swap
        1000 0 100 kvm_async_pf_not_present 4096\n 1000 0 100 kvm_entry 0
        2000 0 100 kvm_exit 12\n 2000 0 100 sched_switch 100 1 0
        101000 0 0 sched_wakeup 100 0\n 101000 0 0 sched_switch 0 0 100
        101000 0 100 kvm_vcpu_wakeup 99000000\n 101000 0 100 kvm_async_pf_ready 4096\n 101000 0 100 kvm_entry 0";
    assert_eq!(found(script), ["memory.swap 100"]);
    assert_eq!(found(&script.replace("fault_swap", "tick")), ["unknown 100"]);
    assert_eq!(found(&script.replace("kvm_async_pf_not_present", "tick")), NOTHING);
}

#[test]
fn a_sleep_in_the_vmm_is_a_lock_only_if_another_of_its_threads_ends_it() {
    assert_eq!(found(&sleep(TO_THE_VMM, 99)), ["vmm.lock 100 /vms/web <...> main loop 99 web"]);
    assert_eq!(found(&sleep(TO_THE_VMM, 7)), ["vmm.slow 100 port 0x71"]);
    // The VMM wakes a halted vCPU to deliver an interrupt.
    let halted = sleep("kvm_exit 12", 99).replace(
        "101001 0 100 kvm_entry",
        "101001 0 100 kvm_vcpu_wakeup 100001000\n 101001 0 100 kvm_entry",
    );
    assert_eq!(found(&halted), NOTHING);
}

#[test]
fn a_lock_is_followed_to_the_thread_that_held_it() {
    // vCPU 1 gets the lock from the main loop, which has waited behind a hog, and passes it on.
    let script = "500 1 101 sched_switch 101 1 99\n 600 1 99 sched_switch 99 0x100 8=hog
        1000 0 100 kvm_exit 30\n 1000 0 100 kvm_userspace_exit 2\n 1000 0 100 sched_switch 100 1 0
        100000 1 8 sched_switch 8=hog 1 99\n 100500 1 99 sched_wakeup 101 1\n 100500 1 99 sched_switch 99 1 101
        101000 1 101 sched_wakeup 100 0\n 101001 0 0 sched_switch 0 0 100\n 101001 0 100 kvm_entry 0";
    let answer = answer(script, &[]);
    let lock = &answer["findings"][0];
    assert_eq!(show(lock, "cause ns"), "vmm.lock 100000");
    assert_eq!(lock["culprit"]["tid"], 99);
    assert!(
        lock["evidence"].to_string().contains("waited for a CPU, behind hog-8 (in /batch)"),
        "{lock}"
    );
}

#[test]
fn many_exits_of_one_kind_are_a_storm_and_a_few_are_not() {
    let windows = many("kvm_exit 31,kvm_msr 0x40000020 0", 30_000, 30);
    let storm = answer(&windows, &[]);
    assert_eq!(findings(&storm), ["exits.storm 300 MSR 0x40000020"]);
    assert_eq!(show(&storm["findings"][0], "count worst_ns"), "30000 10");
    assert!(show(&storm["findings"][0], "cure").contains("hypervclock"));
    assert_eq!(found(&many(TO_THE_VMM, 5000, 150)), NOTHING);
    // A short storm is small beside the whole, and heavy while it lasts.
    assert_eq!(found(&many(TO_THE_VMM, 12_000, 15)), ["exits.storm 120 port 0x71"]);
    assert_eq!(found(&many(TO_THE_VMM, 7000, 30)), ["exits.storm 70 port 0x71"]);
}

#[test]
fn an_interrupt_is_named_with_its_sender() {
    let ipi = "900 1 8 csd_queue_cpu 0\n 1000 0 100 kvm_exit 1\n 1000 0 100 ^call_function_entry
        100000 0 100 ^call_function_exit\n 101000 0 100 kvm_entry 0";
    assert_eq!(found(ipi), ["cpu.interrupt 100 /batch <...> call_function 8"]);
    assert_eq!(
        found(&ipi.replace("csd_queue_cpu 0", "csd_queue_cpu 1")),
        ["cpu.interrupt 100 call_function"]
    );
    // On Intel an NMI is handled before the exit is traced.
    let nmi = "101000 0 100 nmi_handler 0x1000 100000000\n 101000 0 100 kvm_exit 10\n 101000 0 100 kvm_entry 0";
    assert_eq!(found(nmi), ["cpu.interrupt 100 NMI native_cpuid"]);
}

#[test]
fn an_idle_cpu_is_slow_to_wake_unless_it_handles_an_interrupt() {
    let one = |at: u64, middle: &str| {
        format!(
            "{at} 0 100 kvm_exit 12\n {at} 0 100 sched_switch 100 1 0\n {woken} 0 0 sched_wakeup 100 0\n {}
             {end} 0 0 sched_switch 0 0 100\n {end} 0 100 kvm_vcpu_wakeup 1400000\n {end} 0 100 kvm_entry 0\n",
            middle.replace("WOKEN", &(at + 1000).to_string()).replace("END", &(at + 1400).to_string()),
            woken = at + 1000,
            end = at + 1400,
        )
    };
    let script = |count: u64, middle| {
        (1..=count).map(|number| one(number * 1500, middle)).collect::<String>()
    };
    assert_eq!(found(&script(600, "")), ["cpu.wakeup 240"]);
    assert_eq!(found(&script(100, "")), NOTHING);
    assert_eq!(
        found(&script(600, "WOKEN 0 0 softirq_entry 3\n END 0 0 softirq_exit")),
        ["cpu.interrupt 240 softirq 3"]
    );
}

#[test]
fn a_wait_goes_to_whoever_had_the_cpu() {
    let behind = |task: &str| {
        let pid = task.split('=').next().unwrap();
        found(&format!(
            "1000 0 100 kvm_exit 1\n 1000 0 100 sched_switch 100 0x100 {task}
             101000 0 {pid} sched_switch {task} 1 100\n 101000 0 100 kvm_entry 0"
        ))
    };
    assert_eq!(behind("8=hog"), ["cpu.host_task 100 /batch hog 8"]);
    assert_eq!(behind("99=qemu"), ["cpu.own_vm 100 /vms/web qemu main loop 99 web"]);
    assert_eq!(behind("20=irq/9"), ["cpu.interrupt 100 irq/9 20"]);
}

#[test]
fn a_vcpu_that_spins_or_halts_for_a_lock_waits_for_its_holder() {
    let holder =
        "100 1 101 kvm_entry 1\n 500 1 101 kvm_exit 1\n 500 1 101 sched_switch 101 0x100 8=hog";
    let back = "101000 1 8 sched_switch 8=hog 1 101\n 101000 1 101 kvm_entry 1";
    let hog = "cpu.host_task 100 /batch hog 8";
    let waiter = |millis| format!("guest.lock_holder {millis} /vms/web t101 web/1 101 web");
    let spins = many("kvm_exit 40", 50, 2000);
    assert_eq!(found(&format!("{holder}\n{spins}{back}")), [hog.to_owned(), waiter(98)]);
    assert_eq!(found(&spins), NOTHING);

    let halts = format!(
        "{holder}\n 2000 0 100 kvm_exit 12\n 2000 0 100 sched_switch 100 1 0\n {back}
         102000 1 101 kvm_exit 10\n 102000 1 101 kvm_hypercall 5 0\n 102000 1 101 sched_wakeup 100 0
         102000 1 101 kvm_entry 1\n 102001 0 0 sched_switch 0 0 100
         102001 0 100 kvm_vcpu_wakeup 100001000\n 102001 0 100 kvm_entry 0"
    );
    assert_eq!(found(&halts), [hog.to_owned(), waiter(99)]);
    assert_eq!(found(&halts.replace("kvm_hypercall 5", "kvm_hypercall 9")), [hog]);
}

#[test]
fn a_range_clips_a_stall_and_keeps_what_its_end_shows() {
    let recording = recording(&sleep(TO_THE_VMM, 99), &settings(), &[]);
    let mut scope = fixture::scope(&recording);
    (scope.from, scope.to) = (Ticks(20_000_000), Ticks(50_000_000));
    assert_eq!(
        show(&why(&scope, Focus::Vms).unwrap()["findings"][0], "cause ns worst_at_ns"),
        "vmm.lock 30000 20000"
    );
}

#[test]
fn the_other_analyses_name_the_same_cause() {
    let script = sleep("kvm_exit 48,kvm_page_fault 4096", 7);
    let recording =
        recording(&script, &settings(), &[(100, "io_schedule do_swap_page"), (7, "nanosleep")]);
    let scope = fixture::scope(&recording);
    assert_eq!(
        show(&steal(&scope).unwrap()["vcpus"][0]["causes"][0], "cause ns"),
        "memory.swap 100000"
    );
    let exits = exits(&scope).unwrap();
    let mut rows = exits["vms"][0]["exits"].as_array().unwrap().iter();
    let fault = rows.find(|row| row["reason"] == "EPT_VIOLATION").unwrap();
    assert_eq!(show(&fault["causes"][0], "cause ns"), "memory.swap 100000");

    let mut blocked = BlockedStacks::new(&scope);
    let model = fixture::run(&scope, &mut blocked);
    let stack = ["web", "web/0", "do_swap_page", "io_schedule"].map(String::from).to_vec();
    assert_eq!(Vec::from_iter(blocked.report(&model).unwrap()), [(stack, Nanos::millis(100))]);
}
