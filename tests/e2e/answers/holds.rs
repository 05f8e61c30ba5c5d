//! What must show where a limit or a pause held a vCPU, and where none did.

use anyhow::Result;
use serde_json::{Value, json};
use xtask::native::Native;

use super::causes::{MILLISECOND, assert_near, numbers, truth, victim};
use super::{ask, find, items, number};

pub(super) fn own_limit(native: &Native) -> Result<()> {
    let vcpu = victim(native, "throttled.dat")?;
    let throttled = number(&vcpu["throttled_ns"]);
    assert_near(throttled, numbers(&truth(native, "throttled")?)[0] * 1000, 10, "cpu.stat");
    let limit = json!({"limit": "cgroup", "cgroup": "/limited/vcpus", "quota_us": 20000,
        "period_us": 100000, "ns": throttled});
    assert_eq!(vcpu["limits"], json!([limit]));
    Ok(())
}

pub(super) fn strangers_limit(native: &Native) -> Result<()> {
    let vcpu = victim(native, "unlimited.dat")?;
    assert_eq!(vcpu["throttled_ns"], 0);
    assert_eq!(vcpu["by_cgroup"][0]["cgroup"], "/heavy", "{vcpu}");
    let used = numbers(&truth(native, "unlimited")?)[0] * 1000;
    assert_near(number(&vcpu["by_cgroup"][0]["ns"]), used, 15, "cpu.stat");
    let throttlings = native.run("trace-cmd report unlimited.dat | grep -c cgroup_throttled")?;
    assert!(numbers(&throttlings)[0] > 0, "the other cgroup was never throttled");
    Ok(())
}

pub(super) fn real_time_limit(native: &Native) -> Result<()> {
    let vcpu = victim(native, "realtime.dat")?;
    let limit = find(&vcpu["limits"], "limit", "real_time")?;
    assert_near(number(&limit["ns"]), numbers(&truth(native, "realtime")?)[0], 25, "schedstat");
    Ok(())
}

/// Each pause lasted for half a second at least, and no longer than the commands around it.
#[track_caller]
fn assert_paused(vcpu: &Value, longest: &[u64]) {
    let range = longest.len() as u64 * 490..=longest.iter().sum();
    assert!(range.contains(&(number(&vcpu["paused_ns"]) / MILLISECOND)), "{range:?}: {vcpu}");
}

pub(super) fn pauses(native: &Native) -> Result<()> {
    let longest = numbers(&truth(native, "paused")?);
    let report = ask(native, "steal paused.dat")?;
    assert_paused(&report["vcpus"][0], &longest[..3]);
    assert_paused(&report["vcpus"][1], &longest);

    let report = ask(native, "latency paused.dat --task cyclictest --worst 20")?;
    let mut late: Vec<_> = items(&report["worst"]).filter(|wakeup| wakeup["cpu"] == 1).collect();
    late.retain(|wakeup| number(&wakeup["latency_ns"]) > 400 * MILLISECOND);
    late.sort_by_key(|wakeup| number(&wakeup["start_ns"]));
    let causes: Vec<_> =
        late.iter().map(|w| json!([w["parts"][0]["kind"], w["parts"][0]["by"]])).collect();
    let planted = [None, Some("signal"), None, Some("debugger")].map(|by| json!(["paused", by]));
    assert_eq!(causes, planted, "{report}");

    let still = ask(native, "steal still.dat")?;
    assert_eq!(items(&still["vcpus"]).count(), 2, "{still}");
    for vcpu in items(&still["vcpus"]) {
        assert_eq!(vcpu["paused_ns"], vcpu["total_ns"], "{vcpu}");
    }
    let longest = numbers(&truth(native, "frozen")?);
    items(&ask(native, "steal frozen.dat")?["vcpus"])
        .for_each(|vcpu| assert_paused(vcpu, &longest));
    Ok(())
}
