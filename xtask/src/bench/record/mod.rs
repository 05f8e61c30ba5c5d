//! The recorder beside trace-cmd 3.4.

mod guests;
mod host;

use anyhow::Result;

use super::table::Table;
use crate::cargo::Programs;

/// On this machine. It needs root, and touches only an instance of its own.
pub(super) fn run_natively(programs: &Programs, table: &mut Table) -> Result<()> {
    host::run(programs, table)
}

pub(super) fn run_in_lab(programs: &Programs, table: &mut Table) -> Result<()> {
    guests::run(programs, table)
}

/// Climbs a ladder of rates, each half as high again, until `attempt` has lost events on two tries
/// out of three, or cannot go faster. An attempt gives the rate that it reached if it lost nothing.
fn highest_rate(lowest: f64, mut attempt: impl FnMut(f64) -> Result<Option<f64>>) -> Result<f64> {
    let (mut asked, mut best) = (lowest, 0.0);
    loop {
        let mut tries = vec![attempt(asked)?, attempt(asked)?];
        if tries[0].is_some() != tries[1].is_some() {
            tries.push(attempt(asked)?);
        }
        let [first, second] = tries.into_iter().flatten().collect::<Vec<_>>()[..] else {
            return Ok(best);
        };
        best = first.min(second).max(best);
        if best < 0.9 * asked {
            return Ok(best);
        }
        asked *= 1.5;
    }
}
