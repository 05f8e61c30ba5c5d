//! Half an hour, with stalls of random kinds at random times.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;

use super::budgets::{self, BUDGETS};
use super::{KINDS, Planted, begin, end, play, prepare, told};

const LENGTH: Duration = Duration::from_secs(30 * 60);
const ROUNDS: u32 = 10;
const STALLS_IN_ROUND: usize = 5;
/// Neither is a stall.
const COMINGS_AND_GOINGS: [&str; 2] = [
    "taskset -c 2 tiny-vm churn=20 exit",
    "spawn idle /usr/local/bin/taskset -c 2 tiny-vm -name idle vm vcpus=8; sleep 5; signal idle KILL",
];

pub(super) fn soak(lab: &Lab) -> Result<()> {
    let (mut random, start) = (fastrand::Rng::with_seed(1), Instant::now());
    prepare(lab)?;
    lab.run("small_disk saved 8m")?;
    begin(lab, BUDGETS)?;
    let mut faults = Vec::new();
    for round in 1..=ROUNDS {
        let known = told(lab)?.len();
        let mut script = String::new();
        for _ in 0..STALLS_IN_ROUND {
            let (kind, length) = (KINDS[random.usize(..KINDS.len())], random.u32(200..800));
            let gap = if random.bool() { 2 } else { random.u32(3..10) };
            script += &format!("MS={length} stall {kind}; sleep {gap}\n");
        }
        let planted = Planted::all(&play(lab, &script)?)?;
        lab.run(&COMINGS_AND_GOINGS.join(" >/dev/null\n"))?;
        // The last part of a round is quiet, but for what tries the budgets.
        let trial = match round {
            3 => Some(budgets::storm as fn(&Lab) -> Result<()>),
            6 => Some(budgets::full_disk as _),
            8 => Some(budgets::kill as _),
            _ => None,
        };
        let spared = Duration::from_secs(if trial.is_some() { 125 } else { 0 });
        let rest_until = |time: Duration| std::thread::sleep(time.saturating_sub(start.elapsed()));
        rest_until(LENGTH * round / ROUNDS - spared);

        let mut others = told(lab)?.split_off(known);
        let wrong = planted.iter().filter_map(|stall| stall.claim(&mut others).err());
        let mut found: Vec<_> = wrong.map(|error| error.to_string()).collect();
        found.extend(others.iter().map(|other: &Value| format!("nothing was planted for {other}")));
        eprintln!("round {round} of {ROUNDS}: {found:?}");
        faults.extend(found);
        if let Some(trial) = trial {
            trial(lab)?;
            rest_until(LENGTH * round / ROUNDS);
        }
    }
    end(lab)?;
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
