//! A storm of stalls or of events, a full disk and `kill -9`.

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;

use super::{Planted, begin, end, metric, objects, play, prepare, told};
use crate::support::states;

pub(super) const BUDGETS: &str = "--max-disk 1 --min-free 1";
/// As a default says.
const MOST_IN_A_MINUTE: usize = 30;

pub(super) fn budgets(lab: &Lab) -> Result<()> {
    prepare(lab)?;
    lab.run("small_disk saved 8m")?;
    let before = states(lab, &[])?;
    begin(lab, BUDGETS)?;
    full_disk(lab)?;
    storm(lab)?;
    // The rate has to allow for more.
    lab.run("sleep 30")?;
    kill(lab)?;
    end(lab)?;
    assert_eq!(states(lab, &[])?, before);
    Ok(())
}

/// A ring that is cut down fills as fast in the lab as a whole one does on hardware.
pub(super) fn busy_cpu(lab: &Lab) -> Result<()> {
    const RING_KB: usize = 128;
    prepare(lab)?;
    begin(lab, "")?;
    lab.run(&format!(
        "echo {RING_KB} >$(echo /sys/kernel/tracing/instances/*watch*/buffer_size_kb)
         spawn naps /usr/local/bin/taskset -c 1 chrt -f 60 lab-work naps 100000000 200
         sleep 7"
    ))?;
    let incident = catches_a_stall(lab)?;
    lab.run("signal naps TERM")?;
    end(lab)?;
    let file = incident["file"].as_str().unwrap_or_default();
    let text = lab.run(&format!("tracer report --cpu 1 {file}"))?;
    // No event has under 32 bytes.
    let events = text.lines().count();
    ensure!(events * 32 > 2 * (RING_KB << 10), "the file has only {events} events of that CPU");
    ensure!(!text.contains("EVENTS DROPPED"), "{incident:#}");
    Ok(())
}

fn skipped(lab: &Lab, reason: &str) -> Result<f64> {
    metric(lab, &format!("tracer_incidents_skipped_total{{reason=\"{reason}\""))
}

fn listed(lab: &Lab) -> Result<Vec<Value>> {
    objects(&lab.run("tracer incidents --dir saved --json")?)
}

fn catches_a_stall(lab: &Lab) -> Result<Value> {
    let planted = Planted::all(&play(lab, "stall host_task; sleep 3")?)?;
    planted[0].claim(&mut told(lab)?)
}

/// For a minute one VM after another stalls, each for long enough.
pub(super) fn storm(lab: &Lab) -> Result<()> {
    let rare = catches_a_stall(lab)?;
    let (told_before, skipped_before) = (told(lab)?.len(), skipped(lab, "rate")?);
    let peak = play(
        lab,
        "MS=80; until=$((${EPOCHREALTIME%.*} + 55))
         while [ ${EPOCHREALTIME%.*} -lt $until ]; do userfault_stall >/dev/null; sleep 0.2; done
         sleep 2; awk '/^VmHWM/ { print $2 }' /proc/$(cat /run/watch.pid)/status",
    )?;
    ensure!(peak.trim().parse::<u64>()? < 48 << 10, "it took {peak} KiB");
    let mut files: Vec<_> =
        told(lab)?[told_before..].iter().map(|one| one["file"].clone()).collect();
    files.dedup();
    ensure!((MOST_IN_A_MINUTE / 2..=MOST_IN_A_MINUTE).contains(&files.len()), "{files:?}");
    ensure!(skipped(lab, "rate")? > skipped_before + 10.0);

    let kilobytes: u64 = lab.run("du -sk saved | cut -f1")?.trim().parse()?;
    let kept = listed(lab)?;
    ensure!(kilobytes <= 1024 && kept.len() < files.len() + told_before, "{kilobytes} KiB");
    ensure!(kept.contains(&rare), "the storm has pushed out what was unlike it");
    Ok(())
}

/// What cannot be saved is counted, what was saved stays, and saving goes on when there is room.
pub(super) fn full_disk(lab: &Lab) -> Result<()> {
    catches_a_stall(lab)?;
    let (kept, skipped_before) = (listed(lab)?, skipped(lab, "disk")?);
    play(lab, "! cat /dev/zero >saved/other; stall signal_stop; sleep 3; rm saved/other")?;
    assert_eq!((skipped(lab, "disk")?, listed(lab)?), (skipped_before + 1.0, kept));
    assert_eq!(catches_a_stall(lab)?["skipped"], 1);
    Ok(())
}

/// It is killed while it saves, and started again.
pub(super) fn kill(lab: &Lab) -> Result<()> {
    let kept = listed(lab)?;
    play(
        lab,
        "stall signal_stop; until [ -d saved/.unfinished ]; do usleep 2000; done
         signal watch KILL; ! await watch; sleep 2",
    )?;
    begin(lab, BUDGETS)?;
    let left = lab.run("ls /sys/kernel/tracing/instances; ls -A saved | grep -v '^20' || true")?;
    assert_eq!(left, format!("watch-{}", lab.run("cat /run/watch.pid")?));
    assert_eq!(lab.run("bpftool prog | grep -c ' name stalls_'")?.trim(), "2");
    // In a full directory, a few old ones have made room for the one that was never finished.
    let left = listed(lab)?;
    assert_eq!(
        left.iter().filter(|one| !kept.contains(one)).collect::<Vec<_>>(),
        [] as [&Value; 0]
    );
    ensure!(left.last() == kept.last() && kept.len() - left.len() <= 5, "{kept:?} became {left:?}");
    catches_a_stall(lab).map(drop)
}
