//! Events in any order, with any losses: nothing panics, and the parts still add up.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::{exits, latency, steal, why};
use crate::analysis::diff::{DiffReport, Figures};
use crate::analysis::why::Focus;
use crate::base::time::Ticks;
use crate::export::{self, Folder, Motif, TableFormat};
use crate::files::{Destination, Inputs};
use crate::model::fixture::{self, PERIOD_TIMER};

fn script() -> impl Strategy<Value = String> {
    let pid = || prop::sample::select(vec![0, 7, 8, 100, 101, 102]);
    let line = (0..3000u64, 0..2u32, pid(), pid(), 0..2u32, 0..26usize, 0..40u8);
    prop::collection::vec(line, 0..300).prop_map(|lines| {
        let (mut time, mut text) = (0, String::new());
        for (step, cpu, pid, other, bit, kind, luck) in lines {
            time += step;
            let event = match kind {
                0 => "kvm_entry 0".into(),
                1 => format!("kvm_exit {}", 10 + 2 * bit),
                2 => format!("kvm_vcpu_wakeup {}", step * 5000),
                3 | 4 => format!("sched_switch {pid} {bit} {other}"),
                5 => format!("^sched_waking {other} {bit}"),
                6 => format!("^sched_wakeup {other} {}", if luck == 1 { u32::MAX } else { bit }),
                7 => format!("sched_migrate_task {other} {bit}"),
                8 => "^local_timer_entry".into(),
                9 => "^local_timer_exit".into(),
                10 => format!("hrtimer_start {bit} {}", time * 1000 + step),
                11 => format!("^hrtimer_expire_entry {bit} {} {PERIOD_TIMER}", time * 1000),
                12 => format!("sched_switch {pid} {} {other} {}", 1 << (step % 9), step % 140),
                13 => format!("kvm_userspace_exit {}", 10 * bit),
                14 => format!("task_newtask {other} {}", bit << 16),
                15 => format!("cgroup_attach_task {other} {} /new", step % 7),
                16 => format!("cgroup_throttled {} {bit} {step} 9", step % 7),
                17 => format!("cgroup_unthrottled {} {bit} {step} 9", step % 7),
                18 => "kvm_msr".into(),
                19 => "kvm_page_fault".into(),
                20 => ["fault_swap", "fault_new_page"][bit as usize].into(),
                21 => ["kvm_async_pf_not_present", "kvm_async_pf_ready"][bit as usize].into(),
                22 => format!("kvm_hypercall 5 {bit}"),
                23 => format!("nmi_handler 0 {}", step * 5000),
                24 => ["print B|7|a", "print E|7"][bit as usize].into(),
                _ => format!("^hrtimer_expire_entry {bit} {}", u64::MAX),
            };
            text += &format!("{time} {cpu} {pid} {}{event}\n", if luck == 0 { "!" } else { "" });
        }
        text
    })
}

fn items<'a>(report: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    report[list].as_array().into_iter().flatten()
}

fn sum<'a>(values: impl IntoIterator<Item = &'a Value>) -> u64 {
    values.into_iter().map(|value| value.as_u64().unwrap()).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..Default::default() })]

    #[test]
    fn the_parts_always_add_up(host in script(), guest in script(), from in 0..99_000_000u64) {
        let options = fixture::host_options_with(|vm, tasks| {
            (vm.paused_at_start, tasks.probed) = (from % 3 == 0, from % 2 == 0);
        });
        let recording = fixture::open([fixture::file(&host, options), fixture::file(&guest, fixture::guest_options(0))]);
        let mut scope = fixture::scope(&recording);
        (scope.from, scope.to) = (Ticks(from), Ticks(from + 200_000_000));
        for vcpu in items(&steal(&scope).unwrap_or_default(), "vcpus") {
            let parts = ["running_ns", "asleep_ns", "paused_ns", "steal_ns", "unknown_ns"].map(|part| &vcpu[part]);
            prop_assert_eq!(sum(parts), sum([&vcpu["total_ns"]]));
            let rest = [&vcpu["throttled_ns"], &vcpu["unattributed_ns"]];
            prop_assert_eq!(sum(items(vcpu, "by").map(|by| &by["ns"]).chain(rest)), sum([&vcpu["steal_ns"]]));
            let all = |list| sum(items(vcpu, list).map(|by| &by["ns"]));
            prop_assert_eq!((all("by_program"), all("limits")), (all("by"), sum([&vcpu["throttled_ns"]])));
            prop_assert!(items(vcpu, "suffered").all(|task| task["pid"] != 0));
        }
        let answer = why(&scope, Focus::Vms).unwrap_or_default();
        for vm in items(&answer, "vms") {
            let whole = (sum([&answer["to_ns"]]) - sum([&answer["from_ns"]])) * sum([&vm["vcpus"]]);
            prop_assert!(sum([&vm["lost_ns"], &vm["unseen_ns"]]) <= whole);
        }
        prop_assert!(items(&answer, "findings").is_sorted_by_key(|finding| std::cmp::Reverse(finding["ns"].as_u64())));
        for focus in [Focus::Tasks(vec!["7".parse().unwrap()]), Focus::Spans("a".parse().unwrap(), 3)] {
            let answer = why(&scope, focus).unwrap_or_default();
            for one in items(&answer, "tasks").chain(items(&answer, "spans")) {
                prop_assert_eq!(sum(items(one, "parts").map(|part| &part["ns"])), sum([&one["ns"]]));
            }
        }
        let answer = latency(&scope, Vec::new()).unwrap_or_default();
        for wakeup in items(&answer, "worst").chain(items(&answer, "stalls")) {
            prop_assert_eq!(sum(items(wakeup, "parts").map(|part| &part["ns"])), sum([&wakeup["latency_ns"]]));
        }
        for row in items(&exits(&scope).unwrap_or_default(), "vms").flat_map(|vm| items(vm, "exits")) {
            prop_assert_eq!(sum(items(row, "sites").map(|site| &site["count"])), sum([&row["count"]]));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), cases: 64, ..Default::default() })]

    #[test]
    fn whatever_has_events_can_be_exported(host in script(), guest in script(), from in 0..99_000_000u64) {
        let options = fixture::host_options_with(|vm, _| vm.paused_at_start = from % 3 == 0);
        let recording = fixture::open([fixture::file(&host, options), fixture::file(&guest, fixture::guest_options(0))]);
        let mut scope = fixture::scope(&recording);
        (scope.from, scope.to) = (Ticks(from), Ticks(from + 200_000_000));
        let truth = steal(&scope);
        prop_assume!(truth.is_ok());
        let folder = tempfile::tempdir().unwrap();
        let output = Destination::new(&folder.path().join("out"), &Inputs::default()).unwrap();

        let (_, trace) = export::write_perfetto(&scope, &output, &|_| {}).unwrap();
        let times = host.lines().chain(guest.lines()).filter_map(|line| line.split(' ').next()?.parse().ok());
        let in_range = times.filter(|time: &u64| (scope.from..=scope.to).contains(&Ticks(time * 1000)));
        prop_assert_eq!(trace.machines.iter().map(|machine| machine.events).sum::<u64>(), in_range.count() as u64);

        for motif in [Motif::Range, Motif::Worst(Vec::new())] {
            let is_range = matches!(motif, Motif::Range);
            let outcome = export::write_picture(&scope, motif, &output, &|_| {});
            prop_assert!(outcome.is_ok() || !is_range);
            prop_assert!(roxmltree::Document::parse(&fs::read_to_string(output.path()).unwrap()).is_ok());
        }
        export::write_page(&scope, Focus::Vms, &output, &|_| {}).unwrap();

        let (_, tables) = Folder::open(folder.path(), TableFormat::Csv, true).unwrap().add(&scope, &|_| {}).unwrap();
        let states = format!("vcpu_states/host=unknown/day=__HIVE_DEFAULT_PARTITION__/{}.csv", tables.recording);
        let rows = csv::Reader::from_path(folder.path().join(states)).unwrap().into_records().map(Result::unwrap);
        let time = |cell: &str| cell.parse::<u64>().unwrap();
        let waited: u64 = rows.filter(|row| &row[4] == "steal").map(|row| time(&row[6]) - time(&row[5])).sum();
        prop_assert_eq!(waited, sum(items(&truth.unwrap(), "vcpus").map(|vcpu| &vcpu["steal_ns"])));

        let [before, after] = [(); 2].map(|()| Figures::of(&scope, &|_| {}).unwrap().1);
        let same = DiffReport::new(before, after);
        prop_assert!(same.changes.is_empty() && same.within_variation.is_empty());
    }
}
