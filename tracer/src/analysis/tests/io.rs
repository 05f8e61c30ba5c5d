//! Requests to disks and packets: their steps, their links, and the causes that they show.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::why::stacks;
use super::{Answered, show, show_all, why};
use crate::analysis::io::Io;
use crate::analysis::why::Focus;
use crate::base::ids::{DiskId, Pid};
use crate::format::dat::FileOption;
use crate::format::private::disks::{Disk, Disks};
use crate::format::private::settings::{HostSettings, IoCgroup, RawDisk, VmDevices, VmSettings};
use crate::model::fixture;
use crate::model::notes::Unanswerable;
use crate::timeline::Recording;

/// The host's disks are 8, `sda`, and 9, `volume`, which is built on that. The guest's is 5.
fn host_options(sleeps: &[(i32, &str)]) -> Vec<FileOption> {
    let disk = |id, name: &str, below: &[u32]| Disk {
        id: DiskId(id),
        name: name.into(),
        below: below.iter().copied().map(DiskId).collect(),
    };
    let cgroup = |path: &str, limits: &[&str]| IoCgroup {
        cgroup: path.into(),
        limits: limits.iter().map(|&limit| limit.into()).collect(),
    };
    let vm = VmSettings {
        pid: Pid(99),
        devices: VmDevices {
            taps: ["tap0".into()].into(),
            raw_disks: [RawDisk { disk: DiskId(8), start: 1000 }].into(),
            has_passthrough: false,
        },
        io_cgroups: vec![cgroup("/vms/web", &[]), cgroup("/vms", &["io.max 0:8 riops=5"])],
        ..VmSettings::default()
    };
    let mut options =
        fixture::host_options_with(|vm, _| vm.other_threads = vec![Pid(99), Pid(102)]);
    options.extend([
        FileOption::private(&HostSettings { vms: vec![vm], ..HostSettings::default() }),
        FileOption::private(&Disks { disks: vec![disk(8, "sda", &[]), disk(9, "volume", &[8])] }),
    ]);
    options.extend((!sleeps.is_empty()).then(|| FileOption::private(&stacks(sleeps))));
    options
}

fn in_order(script: &str) -> String {
    let mut lines: Vec<_> = script.lines().filter(|line| !line.trim().is_empty()).collect();
    lines.sort_by_key(|line| line.split_whitespace().next().unwrap().parse::<u64>().unwrap());
    lines.join("\n")
}

/// A second in which vCPU 0 is in its guest on CPU 0, and the thread 99 sleeps on CPU 1.
fn recording(host: &str, guest: &str, sleeps: &[(i32, &str)]) -> Recording {
    let host = format!(
        "1 0 100 sched_waking 8 1\n 1 0 100 sched_wakeup 8 1\n 1 0 100 kvm_entry 0
         1 0 100 kvm_exit 1\n 1 0 100 kvm_apic_accept_irq 0 236\n 1 0 100 kvm_entry 0
         1 1 99 sched_switch 99 1 0\n {host}\n 1000001 0 100 kvm_exit 1"
    );
    let guest = (!guest.is_empty()).then(|| {
        let script = format!("1 0 0 tick\n {guest}\n 1000001 0 0 tick");
        fixture::file(&in_order(&script), fixture::guest_options(0))
    });
    fixture::open([fixture::file(&in_order(&host), host_options(sleeps))].into_iter().chain(guest))
}

fn io_of(recording: &Recording) -> Result<Answered, Unanswerable> {
    let scope = fixture::scope(recording);
    let mut io = Io::new(&scope, Vec::new(), 10);
    let model = fixture::run(&scope, &mut io);
    Ok(Answered::new(io.report(&model)?, |report| report.quality))
}

fn io(host: &str, guest: &str) -> Answered {
    io_of(&recording(host, guest, &[])).unwrap()
}

/// A statistical one has a `~`.
fn steps(request: &Value) -> String {
    let all = show_all(&request["steps"], "step ns link").join(", ");
    all.replace(" certain", "").replace(" statistical", "~")
}

fn findings_with(host: &str, sleeps: &[(i32, &str)]) -> Vec<String> {
    let answer = why(&fixture::scope(&recording(host, "", sleeps)), Focus::Vms).unwrap();
    let one = |finding: &Value| {
        format!("{} {}", show(finding, "cause ns"), finding["culprit"]).replace('"', "")
    };
    answer["findings"].as_array().unwrap().iter().map(one).collect()
}

fn findings(host: &str) -> Vec<String> {
    findings_with(host, &[])
}

/// vCPU 0 leaves its guest at `at`, and has woken `thread` 10 µs later.
fn ring_for(thread: u32, at: u64) -> String {
    let woken = at + 10;
    format!(
        "{at} 0 100 kvm_exit 48\n {} 0 100 kvm_mmio 0x3000 2\n {woken} 0 100 sched_waking {thread} 1
         {woken} 0 100 sched_wakeup {thread} 1\n {} 0 100 kvm_entry 0\n",
        at + 5,
        at + 12
    )
}

fn ring(at: u64) -> String {
    ring_for(99, at)
}

/// The thread 99 runs for 100 µs from `at`, with these events in the middle.
fn serve(at: u64, events: &[&str]) -> String {
    let own: String = events.iter().map(|event| format!("{} 1 99 {event}\n", at + 50)).collect();
    format!("{at} 1 0 sched_switch 0 0 99\n {own}{} 1 99 sched_switch 99 1 0\n", at + 100)
}

fn submit(at: u64, transfer: &str) -> String {
    serve(at, &[&format!("block_bio_queue {transfer}"), &format!("block_rq_issue {transfer}")])
}

/// An interrupt with this event wakes the thread 99, which raises the guest's 60 µs later.
fn answer(at: u64, event: &str) -> String {
    let wake =
        format!("{at} 1 0 ^{event}\n {at} 1 0 ^sched_waking 99 1\n {at} 1 0 ^sched_wakeup 99 1\n");
    wake + &serve(at + 10, &["kvm_apic_accept_irq 0 37"])
}

/// The host's disk has it from `at + 70` for `length`.
fn host_read(at: u64, transfer: &str, length: u64) -> String {
    ring(at)
        + &submit(at + 20, transfer)
        + &answer(at + 70 + length, &format!("block_rq_complete {transfer}"))
}

/// The guest's task 50 asks for this sector just before `at`, and runs again 30 µs after `handled`.
fn guest_read(at: u64, sector: u64, handled: u64) -> String {
    format!(
        "{} 0 0 sched_switch 0 0 50\n {} 0 50 block_bio_queue 5 {sector} 8 R\n {} 0 50 block_rq_issue 5 {sector} 8 R
         {} 0 50 sched_switch 50 2 0\n {handled} 0 0 ^irq_handler_entry 30 v-req.0
         {done} 0 0 ^block_rq_complete 5 {sector} 8 R\n {done} 0 0 ^sched_waking 50 0
         {done} 0 0 ^irq_handler_exit\n {runs} 0 0 sched_switch 0 0 50\n {runs} 0 50 sched_switch 50 1 0\n",
        at - 30,
        at - 20,
        at - 5,
        at + 20,
        done = handled + 10,
        runs = handled + 30,
    )
}

const READ: &str = "8 1064 8 R";
const WHOLE: &str = "guest_queue 15, doorbell 15, backend 60, host_disk 60000, backend 60, interrupt 20, completion 30";

#[test]
fn a_read_has_every_step() {
    let answer = io(&host_read(1000, READ, 60_000), &guest_read(1000, 64, 61_150));
    let request = &answer["worst"][0];
    assert_eq!(steps(request), WHOLE);
    assert_eq!(
        show(request, "device operation bytes sector host_sector ns"),
        "0:5 read 4096 64 1064 60200"
    );
    assert_eq!(request["task"]["pid"], 50);
    assert_eq!(
        show_all(&answer["devices"], "host_device count max_ns statistical"),
        ["sda 1 60200 0"]
    );

    let alone = io(&host_read(1000, READ, 60_000), "");
    assert_eq!(steps(&alone["worst"][0]), "doorbell 10, backend 60, host_disk 60000, backend 60");
}

#[test]
fn a_fast_doorbell_and_a_posted_interrupt_give_the_same_steps() {
    let host = host_read(1000, READ, 60_000)
        .replace("1005 0 100 kvm_mmio 0x3000 2", "")
        .replace("1012 0 100 kvm_entry", "1010 0 100 kvm_fast_mmio 0x3000\n 1012 0 100 kvm_entry")
        .replace("kvm_apic_accept_irq", "kvm_apicv_accept_irq");
    assert_eq!(steps(&io(&host, &guest_read(1000, 64, 61_150))["worst"][0]), WHOLE);
    assert_eq!(findings(&host), ["disk.device 60000 {device:sda}"]);
}

#[test]
fn a_disk_is_slow_only_beyond_what_its_load_explains() {
    assert_eq!(findings(&host_read(1000, READ, 60_000)), ["disk.device 60000 {device:sda}"]);
    let busy: String = (0..200).map(|number| host_read(1000 + number * 4500, READ, 4000)).collect();
    assert_eq!(findings(&busy), [""; 0]);
    assert_eq!(findings(&host_read(1000, "8 1064 65536 R", 60_000)), [""; 0]);
}

#[test]
fn a_vmms_own_requests_are_not_the_guests() {
    let wake = "1000 1 0 ^sched_waking 99 1\n 1000 1 0 ^sched_wakeup 99 1\n";
    let host = format!(
        "{wake}{}{}",
        submit(1020, READ),
        answer(90_000, &format!("block_rq_complete {READ}"))
    );
    assert_eq!(findings(&host), [""; 0]);
}

#[test]
fn a_slow_target_of_a_backup_is_not_the_guests_disk() {
    let busy: String = (0..90).map(|number| host_read(1000 + number * 1000, READ, 300)).collect();
    // Its request goes in with one of the guest's, and ends with another.
    let backup = "5069 1 99 block_bio_queue 7 0 8 W\n 5069 1 99 block_rq_issue 7 0 8 W
        85369 1 0 ^block_rq_complete 7 0 8 W";
    assert_eq!(findings(&(busy + backup)), [""; 0]);
}

#[test]
fn a_request_counts_though_its_guest_has_asked_for_no_interrupt() {
    let host = host_read(1000, READ, 60_000).replace("kvm_apic_accept_irq 0 37", "tick");
    assert_eq!(
        findings(&(host + &ring(70_000) + &serve(70_020, &[]))),
        ["disk.device 60000 {device:sda}"]
    );
}

#[test]
fn a_request_that_never_ends_counts_until_the_end() {
    let host = ring(900_000) + &submit(900_020, READ);
    assert_eq!(findings(&host), ["disk.device 99931 {device:sda}"]);
    assert_eq!(show(&io(&host, "")["worst"][0], "finished ns"), "false 100001");
}

#[test]
fn requests_that_wait_together_count_once() {
    let host = host_read(1000, READ, 60_000) + &host_read(2000, "8 2000 8 R", 60_000);
    assert_eq!(findings(&host), ["disk.device 61000 {device:sda}"]);
}

#[test]
fn the_cgroup_that_held_a_request_longest_is_named() {
    let host = format!(
        "{}{}2000 1 0 ~io_held 0 8 1064 4096 0 vms\n 70000 1 0 sched_switch 0 0 7
         71070 1 7 block_bio_queue {READ}\n 71070 1 7 block_rq_issue {READ}\n 71080 1 7 sched_switch 7 1 0\n{}",
        ring(1000),
        serve(1020, &["io_held 0 8 1064 4096 0 web"]),
        answer(71_200, &format!("block_rq_complete {READ}")),
    );
    assert_eq!(findings(&host), ["disk.limit 70000 {cgroup:/vms,device:sda}"]);
}

#[test]
fn a_stacked_disk_is_one_request() {
    let lower = "8 7064 8 R";
    let events =
        ["block_bio_queue 9 64 8 R", "block_bio_queue 8 7064 8 R", "block_rq_issue 8 7064 8 R"];
    let host = format!(
        "{}{}61070 1 0 ^block_rq_complete {lower}\n{}",
        ring(1000),
        serve(1020, &events),
        answer(61_070, "block_bio_complete 9 64 8 R")
    );
    assert_eq!(findings(&host), ["disk.device 60000 {device:volume}"]);
    assert_eq!(show_all(&io(&host, "")["devices"], "host_device count"), ["volume 1"]);
}

/// The task 7 has CPU 1 from before a doorbell until 80 ms after it. Then the thread 99 does this.
fn starved(events: &[&str]) -> String {
    let hog = "500 1 0 sched_switch 0 0 7\n 81010 1 7 sched_switch 7 1 0\n";
    format!("{hog}{}{}", ring(1000), serve(81_010, events))
}

#[test]
fn a_starved_back_end_is_named_by_what_it_serves() {
    let culprit = "80000 {cgroup:/batch,comm:t7,tid:7}";
    let disk = starved(&[&format!("block_bio_queue {READ}"), &format!("block_rq_issue {READ}")])
        + &answer(81_200, &format!("block_rq_complete {READ}"));
    assert_eq!(findings(&disk), [format!("disk.backend {culprit}")]);
    assert_eq!(
        findings(&starved(&["netif_receive_skb tap0 1 50"])),
        [format!("net.backend {culprit}")]
    );
    // A console or a balloon is neither.
    assert_eq!(findings(&starved(&["kvm_apic_accept_irq 0 37"])), [""; 0]);
}

#[test]
fn a_disk_is_not_slow_if_the_thread_that_completes_its_requests_is_starved() {
    let host = |finisher: &str| {
        format!(
            "{}{}1200 1 0 sched_switch 0 0 7\n 1300 1 7 ^sched_waking 8 1\n 1300 1 7 ^sched_wakeup 8 1
             81300 1 7 sched_switch 7 1 8\n 81310 1 8 {finisher}block_rq_complete {READ}
             81310 1 8 sched_waking 99 1\n 81310 1 8 sched_wakeup 99 1\n 81320 1 8 sched_switch 8 1 0\n{}",
            ring(1000),
            submit(1020, READ),
            serve(81_320, &["kvm_apic_accept_irq 0 37"]),
        )
    };
    assert_eq!(findings(&host("")), ["disk.backend 80000 {cgroup:/batch,comm:t7,tid:7}"]);
    assert_eq!(findings(&host("^")), ["disk.device 80240 {device:sda}"]);
}

#[test]
fn nor_is_it_if_the_thread_that_issues_them_is() {
    let host = format!(
        "{}{}1200 1 0 sched_switch 0 0 7\n 81300 1 7 sched_switch 7 1 8\n 81310 1 8 block_rq_issue {READ}
         81320 1 8 sched_switch 8 1 0\n{}",
        ring(1000),
        serve(1020, &[&format!("block_bio_queue {READ}"), "sched_waking 8 1", "sched_wakeup 8 1"]),
        answer(81_400, &format!("block_rq_complete {READ}")),
    );
    assert_eq!(findings(&host), ["disk.backend 80100 {cgroup:/batch,comm:t7,tid:7}"]);
}

#[test]
fn a_back_end_under_a_cpu_limit_is_not_behind_the_task_that_ran() {
    let limit =
        "900 1 7 cgroup_throttled 3 1 1000 10000\n 81009 1 7 cgroup_unthrottled 3 1 1000 10000\n";
    let host = starved(&["netif_receive_skb tap0 1 50"]) + limit;
    assert_eq!(findings(&host), ["net.backend 79999 {cgroup:/vms/web}"]);
}

#[test]
fn a_back_end_that_is_busy_or_stuck_elsewhere_is_its_own_culprit() {
    let culprit = "{cgroup:/vms/web,comm:t99,tid:99,vm:web}";
    let busy = ring(1000) + "1010 1 0 sched_switch 0 0 99\n 81010 1 99 netif_receive_skb tap0 1 50";
    assert_eq!(findings(&busy), [format!("net.backend 80000 {culprit}")]);

    let earlier = ring(100) + &serve(120, &["netif_receive_skb tap0 1 50"]);
    let unheard = "1000 0 100 kvm_exit 48\n 1010 0 100 kvm_mmio 0x3000 2\n 1012 0 100 kvm_entry 0
        81010 1 0 ^sched_waking 99 1\n 81010 1 0 ^sched_wakeup 99 1\n";
    let stuck = earlier + unheard + &serve(81_020, &["netif_receive_skb tap0 1 50"]);
    assert_eq!(
        findings_with(&stuck, &[(99, "schedule fifo_open")]),
        [format!("net.backend 80000 {culprit}")]
    );
    assert_eq!(findings_with(&stuck, &[(99, "schedule do_sys_poll")]), [""; 0]);
}

#[test]
fn a_slow_request_among_others_is_linked_only_where_that_is_certain() {
    // The first is slow. The second and the third are under way together.
    let play = |first_sector: u64| {
        let read = |at, number: u64, length| {
            host_read(at, &format!("8 {} 8 R", first_sector + 100 * number), length)
        };
        let host = read(1000, 0, 60_000)
            + &read(2000, 1, 2000)
            + &read(2300, 2, 1000).replace("kvm_apic_accept_irq 0 37", "tick");
        let guest = guest_read(1000, 64, 61_150)
            + &guest_read(2000, 164, 4150)
            + &guest_read(2300, 264, 4200);
        let answer = io(&host, &guest);
        let mut links = show_all(&answer["worst"], "sector host_sector");
        links.sort();
        links
    };
    assert_eq!(play(1064), ["164 1164", "264 1264", "64 1064"]);
    assert_eq!(play(5000), ["164 null", "264 null", "64 5000"]);
}

#[test]
fn lost_events_make_the_hosts_part_unknown() {
    let host = host_read(1000, READ, 60_000) + "30000 1 0 !tick";
    let answer = io(&host, &guest_read(1000, 64, 61_150));
    assert_eq!(
        steps(&answer["worst"][0]),
        "guest_queue 15, doorbell 15, unknown 60140, completion 30"
    );
    assert_eq!(findings(&host), [""; 0]);
    // The guest may have lost the end of this one, and the start of another for the same sector.
    let answer =
        io(&host_read(1000, READ, 60_000), &(guest_read(1000, 64, 61_150) + "30000 0 0 !tick"));
    assert_eq!(answer["worst"].as_array().unwrap().len(), 0);
}

#[test]
fn a_back_end_that_cannot_be_followed_is_named() {
    let guest = guest_read(1000, 64, 61_150);
    let outside = |host: &str| {
        let answer = io(host, &guest);
        format!("{}: {}", steps(&answer["worst"][0]), show(&answer["devices"][0], "outside"))
    };
    let raise = |by: &str| {
        format!("61130 1 {by}kvm_apic_accept_irq 0 37\n 61130 1 {by}sched_waking 100 0\n")
    };
    let polling = format!("500 1 0 sched_switch 0 0 7=spdk\n{}", raise("7 "));
    let expected = "guest_queue 15, outside 60135, interrupt 20, completion 30";
    assert_eq!(outside(&polling), format!("{expected}: spdk-7 (in /batch) answered"));
    let passed = format!("61120 1 0 ^irq_handler_entry 40 vfio-msi\n{}", raise("0 ^"));
    assert_eq!(
        outside(&passed),
        format!("{expected}: a device that is passed through (irq 40 vfio-msi)")
    );
    assert_eq!(
        outside(""),
        "guest_queue 15, outside 60155, completion 30: nothing on the host shows what it waited for"
    );
    let woken =
        format!("{}61000 1 0 sched_switch 0 0 7=daemon\n{}", ring_for(7, 1000), raise("7 "));
    assert!(
        outside(&woken).starts_with("guest_queue 15, doorbell 15, outside 60120, interrupt 20")
    );
}

#[test]
fn a_packet_that_never_arrives_does_not_shift_the_later_ones() {
    let send = |at: u64| format!("{} 0 50 net_dev_start_xmit eth0 {at} 64\n", at - 5);
    let host = ring(1000)
        + &serve(1020, &[])
        + &ring(500_000)
        + &serve(500_020, &["netif_receive_skb tap0 1 50"]);
    let answer = io(&host, &(send(1000) + &send(500_000)));
    assert_eq!(show_all(&answer["devices"], "device direction count max_ns"), ["eth0 send 1 75"]);
}

#[test]
fn only_a_taps_own_drops_are_counted() {
    let host = "1000 1 0 ~net_dev_start_xmit tap0 77 64\n 1001 1 0 ~kfree_skb 78 2\n 1002 1 0 ~kfree_skb 77 3
        2000 1 0 ~net_dev_start_xmit eth9 77 64\n 2001 1 0 ~kfree_skb 77 3";
    let answer = io(host, "");
    assert_eq!(show_all(&answer["devices"], "device count"), ["tap0 0"]);
    assert_eq!(show_all(&answer["devices"][0]["dropped"], "count"), ["1"]);
}

#[test]
fn a_file_without_the_events_says_how_to_get_them() {
    let recording = fixture::open([fixture::file("1 0 100 kvm_entry 0", fixture::host_options())]);
    assert!(io_of(&recording).unwrap_err().to_string().contains("tracer record --io"));
}

/// Whole requests, of which any event may be missing, come twice, be late, or follow a loss.
fn damaged(script: String) -> impl Strategy<Value = String> {
    let lines: Vec<String> = script
        .lines()
        .map(|line| line.trim().into())
        .filter(|line: &String| !line.is_empty())
        .collect();
    prop::collection::vec((0..60u8, 0..9000u64), lines.len()).prop_map(move |luck| {
        let change = |(line, (luck, late)): (&String, (u8, u64))| {
            let words: Vec<_> = line.splitn(4, ' ').collect();
            let later = words[0].parse::<u64>().unwrap() + late;
            match luck {
                0..3 => String::new(),
                3 => format!("{line}\n{later} {}\n", words[1..].join(" ")),
                4 | 5 => format!("{later} {}\n", words[1..].join(" ")),
                6 if late < 2000 => format!("{} !{}\n", words[..3].join(" "), words[3]),
                _ => format!("{line}\n"),
            }
        };
        lines.iter().zip(luck).map(change).collect()
    })
}

fn traffic() -> (String, String) {
    let (mut host, mut guest) = (String::new(), String::new());
    for number in 0..6 {
        let (at, length) = (1000 + number * 3000, 500 + number % 3 * 7000);
        host += &host_read(at, &format!("8 {} 8 R", 1000 + number % 4 * 8), length);
        host += &(ring(at + 1500)
            + &serve(at + 1520, &["netif_receive_skb tap0 1 50", "sched_waking 102 1"]));
        host += &answer(at + 2000, "net_dev_start_xmit tap0 2 64");
        guest += &guest_read(at, number % 4 * 8, at + length + 150);
        guest += &format!("{} 0 0 net_dev_start_xmit eth0 1 64\n", at + 1495);
        guest += &format!(
            "{0} 0 0 ^irq_handler_entry 31 v-input.\n {0} 0 0 ~netif_receive_skb eth0 2 50\n",
            at + 2100
        );
    }
    (host, guest)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..Default::default() })]

    #[test]
    fn the_steps_always_add_up(host in damaged(traffic().0), guest in damaged(traffic().1)) {
        let sum = |list: &Value| list.as_array().unwrap().iter().map(|one| one["ns"].as_u64().unwrap()).sum::<u64>();
        for guest in [guest.as_str(), ""] {
            let recording = recording(&host, guest, &[]);
            let answer = io_of(&recording).unwrap();
            for request in answer["worst"].as_array().unwrap() {
                prop_assert_eq!(&request["ns"], sum(&request["steps"]));
            }
            for device in answer["devices"].as_array().unwrap() {
                prop_assert!(device["max_ns"].as_u64() <= device["ns"].as_u64());
            }
            let answer = why(&fixture::scope(&recording), Focus::Vms).unwrap();
            prop_assert!(sum(&answer["findings"]) <= 2_000_000_000);
        }
    }
}
