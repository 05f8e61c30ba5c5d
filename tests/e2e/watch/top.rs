//! The columns of `tracer top` that the accounts of stalls fill.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use xtask::lab::Lab;

use super::{play, prepare};

const SHARES: [&str; 5] = ["READY%", "LIMIT%", "MEM%", "VMM%", "PAUSE%"];

/// A VM's cells by their headings, for two seconds in which `script` runs.
fn row(lab: &Lab, vm: &str, script: &str) -> Result<BTreeMap<String, String>> {
    let text = play(
        lab,
        &format!(
            ": >rows; taskset -c 0 tracer top --batch --delay 2 --iterations 2 >rows &
             wait_for grep -q vm1 rows; MS=1000; {script} >/dev/null; wait; cat rows"
        ),
    )?;
    let last = |start: &str| text.lines().rfind(|line| line.split(' ').next() == Some(start));
    let (headings, cells) = last("VM").zip(last(vm)).with_context(|| text.clone())?;
    // A VM's row has no CPU.
    let headings = headings.split_whitespace().filter(|&heading| heading != "CPU");
    let cells = cells.split_whitespace().collect::<Vec<_>>().join(" ");
    let cells = cells.splitn(headings.clone().count(), ' ');
    Ok(headings.map(String::from).zip(cells.map(String::from)).collect())
}

pub(super) fn columns(lab: &Lab) -> Result<()> {
    prepare(lab)?;
    for (vm, script, column, culprit) in [
        ("vm1", "hog 1", "READY%", "culprit"),
        ("vm1", "cpu_limit_stall", "LIMIT%", "its CPU limit"),
        ("vm1", "monitor_stop_stall", "PAUSE%", "a pause"),
        ("faulting", "pause", "MEM%", "host memory"),
        ("slow", "pause", "VMM%", "its VMM"),
    ] {
        if vm == "faulting" {
            lab.run(
                "spawn faulting tiny-vm -name faulting vm vcpu=0 handler=200 touch=0:250
                 spawn slow tiny-vm -name slow vm vcpu=0 device=0:250:200",
            )?;
        }
        let row = row(lab, vm, script)?;
        for heading in SHARES {
            let share: f64 = row[heading].parse().with_context(|| format!("{row:?}"))?;
            ensure!(
                if heading == column { share > 15.0 } else { share < 8.0 },
                "{column}: {row:?}"
            );
        }
        ensure!(row["CULPRIT"].contains(culprit) && row["WORST"].ends_with('s'), "{row:?}");
    }

    // On a narrow terminal the columns make way, and Enter asks why.
    lab.put("session", "stty rows 12 cols 50; tracer top --sort name; echo status $?")?;
    let screen = lab.run(
        "signal faulting KILL; signal slow KILL; : >screen
         { wait_for grep -q vm1 screen; printf '\\r'; wait_for grep -q 'go back' screen; printf x
           sleep 2; printf q; wait_for test -e ended; } \
           | socat - SYSTEM:'sh session; touch ended',pty,setsid,ctty,stderr >screen
         cat screen",
    )?;
    let has = |text| screen.contains(text);
    ensure!(has("READY%") && has("CULPRIT") && !has("EXITS/s"), "{screen:?}");
    ensure!(has("No finding") && has("status 0"), "{screen:?}");
    Ok(())
}
