//! What `diff` calls a change, and what it puts down to chance.

use serde_json::Value;

use super::show_all;
use crate::analysis::diff::{DiffReport, Figures};
use crate::model::fixture;

/// A vCPU runs for `length`, and the task 7 takes its CPU at each start, for so long. In milliseconds.
fn host(length: u64, stalls: impl IntoIterator<Item = (u64, u64)>) -> String {
    let mut script = String::from("1000 0 100 kvm_entry 0\n");
    for (start, time) in stalls.into_iter().map(|(start, time)| (1000 * start, 1000 * time)) {
        let (from, to) = (2000 + start, 2000 + start + time);
        script += &format!("{} 0 100 kvm_exit 1\n{from} 0 100 sched_switch 100 256 7\n", from - 1);
        script += &format!("{to} 0 7 sched_switch 7 1 100\n{} 0 100 kvm_entry 0\n", to + 1);
    }
    script + &format!("1500 1 8 sched_switch 8 1 0\n{} 0 100 kvm_exit 1", 1000 + 1000 * length)
}

/// It loses `percent` of each 100 ms.
fn steady(length: u64, percent: u64) -> String {
    host(length, (0..length / 100).map(|turn| (100 * turn, percent)))
}

fn diff(before: (&str, &str), after: (&str, &str)) -> (Value, bool) {
    let [before, after] = [before, after].map(|(host, guest)| {
        let recording = match guest {
            "" => fixture::open([fixture::file(host, fixture::host_options())]),
            _ => fixture::pair(host, guest),
        };
        Figures::of(&fixture::scope(&recording), &|_| {}).unwrap().1
    });
    let report = DiffReport::new(before, after);
    (serde_json::to_value(&report).unwrap(), report.is_worse())
}

/// The changes, and then what is within the variation.
fn verdicts(before: &str, after: &str) -> [Vec<String>; 2] {
    let (report, _) = diff((before, ""), (after, ""));
    ["changes", "within_variation"].map(|list| show_all(&report[list], "cause trend"))
}

#[test]
fn rates_are_compared_and_not_sums() {
    let (report, is_worse) = diff((&steady(4000, 10), ""), (&steady(20_000, 30), ""));
    assert_eq!(
        show_all(&report["changes"], "vm cause before after unit"),
        ["web cpu.host_task 100000000 300000000 ns_per_s"]
    );
    assert!(is_worse && !diff((&steady(20_000, 30), ""), (&steady(4000, 10), "")).1);
    assert_eq!(verdicts(&steady(4000, 30), &steady(20_000, 30)), [[""; 0]; 2]);
}

#[test]
fn what_is_too_small_to_matter_is_not_listed() {
    assert_eq!(verdicts(&steady(4000, 30), &steady(4000, 33)), [[""; 0]; 2]);
    assert_eq!(verdicts(&steady(4000, 1), &steady(4000, 3)), [[""; 0]; 2]);
}

#[test]
fn one_more_burst_is_within_the_variation() {
    let (two, three) =
        (host(8000, [(900, 300), (5000, 300)]), host(8000, [(100, 300), (3000, 300), (7000, 300)]));
    assert_eq!(verdicts(&two, &three), [vec![], vec!["cpu.host_task worse"]]);
    assert!(!diff((&two, ""), (&three, "")).1);
}

#[test]
fn a_lone_stall_has_gone_only_if_the_other_recording_had_time_for_one() {
    let stalled = host(60_000, [(900, 300)]);
    assert_eq!(verdicts(&stalled, &host(60_000, [])), [vec!["cpu.host_task better"], vec![]]);
    assert_eq!(verdicts(&stalled, &host(1000, [])), [vec![], vec!["cpu.host_task better"]]);
}

/// The guest's task 5 is woken every 4 ms, and runs so many microseconds later.
fn waking(latency: impl Fn(u64) -> u64) -> String {
    let wakeup = |turn: u64| {
        let (woken, runs) = (2000 + 4000 * turn, 2000 + 4000 * turn + latency(turn));
        format!(
            "{woken} 0 0 sched_waking 5 0\n{runs} 0 0 sched_switch 0 0 5\n{} 0 5 sched_switch 5 1 0\n",
            runs + 10
        )
    };
    (0..990).map(wakeup).collect()
}

#[test]
fn a_percentile_must_have_changed_throughout() {
    let (host, quick) = (host(4000, []), waking(|turn| 50 + turn % 7));
    let (report, is_worse) = diff((&host, &quick), (&host, &waking(|turn| 500 + turn % 90)));
    assert_eq!(show_all(&report["changes"], "measure"), ["wakeup_median", "wakeup_p99"]);
    assert!(is_worse);
    let hiccup = waking(|turn| if (300..320).contains(&turn) { 2000 } else { 50 });
    let (report, is_worse) = diff((&host, &quick), (&host, &hiccup));
    assert_eq!(show_all(&report["within_variation"], "measure"), ["wakeup_p99"]);
    assert!(!is_worse);
}

#[test]
fn a_cause_that_one_side_could_not_show_has_not_gone() {
    let guest = "2000 0 6 sched_waking 5 0\n3000000 0 6 sched_switch 6 1 5";
    let host = host(4000, []);
    let (report, _) = diff((&host, guest), (&host, &waking(|_| 50)));
    assert_eq!(show_all(&report["changes"], "cause trend"), ["guest.task better"]);
    let (report, _) = diff((&host, guest), (&host, ""));
    assert!(
        report["changes"][0].is_null() && report["note_codes"][0] == "causes_not_compared",
        "{report}"
    );
}

#[test]
fn a_run_that_is_somewhat_slower_has_changed_only_if_a_cause_has() {
    let (quick, slow, healthy) = (waking(|_| 50), waking(|_| 150), host(4000, []));
    assert!(diff((&healthy, &quick), (&healthy, &slow)).0["changes"][0].is_null());
    let (report, _) = diff((&healthy, &quick), (&steady(4000, 10), &slow));
    assert_eq!(show_all(&report["changes"], "measure")[..2], ["lost_time", "wakeup_median"]);
}
