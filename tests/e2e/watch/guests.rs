//! `tracer watch -A`.

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::plants;

use super::{begin, end, expect_incident, metric, millis, play, told};
use crate::support::{expect, states};

const JOINED: &str = "tracer_guest_joined{guest=\"vm1\"}";

/// Both files of an incident, which must be whole.
fn check_pair(lab: &Lab, incident: &Value) -> Result<()> {
    let host = incident["file"].as_str().unwrap_or_default();
    let guest = host.replace(".dat", "-vm1.dat");
    // Without exits, there is nothing to judge the sync by.
    expect(&lab.sh(&format!("tracer check {host} {guest}"))?, 4, &["no fault was found", "2/2"])?;
    lab.run(&format!("cp {host} /out/host.dat; cp {guest} /out/guest.dat"))?;
    let report = lab.native.run("trace-cmd report -i host.dat -i guest.dat")?;
    ensure!(report.lines().any(|line| line.contains("guest.dat") && line.contains("sched_switch")));
    Ok(())
}

pub(super) fn triggers(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    play(lab, "settle; start_agent 1; in_guest 1 'spawn pulse taskset -c 0 lab-work bursts 0 10'")?;
    expect(
        &lab.sh("timeout 60 tracer watch --dir saved -A vm1 --stop-on nosuch")?,
        1,
        &["nosuch"],
    )?;
    let before = states(lab, &[1])?;
    let condition = "sched_process_exec if filename ~ \"*/alarm\"";
    begin(lab, &format!("--threshold 150ms --span request -A vm1 --stop-on '{condition}'"))?;
    assert_eq!(metric(lab, JOINED)?, 1.0);

    play(lab, "work spans 3 5; sleep 3")?;
    ensure!(told(lab)?.is_empty(), "{:#}", Value::from(told(lab)?));
    play(lab, "stall host_task")?;
    check_pair(lab, &expect_incident(lab, "cpu.host_task")?)?;

    // The span waits for a thread that a real-time task of the guest keeps from its CPU.
    let truth = play(
        lab,
        "sleep 2; in_guest 1 'ln -s /usr/local/bin/cpu-hog culprit
        taskset -c 1 chrt -f 50 ./culprit 900 & sleep 0.2; taskset -c 0 lab-work spans 1 1; wait'",
    )?;
    let (truth, span) =
        (truth.trim().parse::<f64>()? / 1e6, expect_incident(lab, "\"trigger\":\"span\"")?);
    let first = &span["findings"][0];
    ensure!(
        span["subject"] == "request 0"
            && (0.9 * truth..1.01 * truth).contains(&millis(&span["stall_ns"]))
            && first["cause"] == "guest.task"
            && first["culprit"]["comm"] == "culprit",
        "truly {truth} ms: {span:#}"
    );
    let alarm = "sleep 2; in_guest 1 'ln -s /usr/local/bin/cpu-hog alarm; ./alarm 1'";
    lab.run(alarm)?;
    check_pair(lab, &expect_incident(lab, "\"trigger\":\"event\"")?)?;
    let all = end(lab)?;
    ensure!(all.len() == 3, "{:#}", Value::from(all));
    assert_eq!(states(lab, &[1])?, before);

    begin(lab, &format!("--threshold 2s -A vm1 --stop-on '{condition}'"))?;
    let joined = |value: u8| {
        format!(
            "wait_for sh -c 'wget -qO- http://127.0.0.1:9824/metrics | grep -q \"^tracer_guest_joined.* {value}\"'"
        )
    };
    lab.run(&format!(
        "signal vm1 KILL; {}; start_guest 1; start_agent 1; {}",
        joined(0),
        joined(1)
    ))?;
    lab.run(alarm)?;
    check_pair(lab, &expect_incident(lab, "\"trigger\":\"event\"")?)?;
    end(lab).map(drop)
}
