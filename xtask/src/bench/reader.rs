//! `tracer report` beside trace-cmd 3.4, on a recording of this machine's own kernel.

mod recording;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::measure::{self, mebibytes};
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::native::Native;
use recording::Recording;

const EVENTS: u64 = 10_000_000;
/// How many times over the longer file holds those events.
const REPEATS: u64 = 10;

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let native = Native::new(programs)?;
    let recording = Recording::make(native.dir(), EVENTS)?;
    for (name, repeats) in [("trace.dat", 1), ("longer.dat", REPEATS)] {
        recording.write(&native.dir().join("plain.dat"), repeats)?;
        native.run(&format!("tracer convert -i plain.dat -o {name}; rm plain.dat"))?;
    }
    native.run("tracer split -e 1000 -o small.dat")?;

    let cost = |mut program: Command, runs: usize, arguments: &[&str]| {
        measure::best_of(runs, program.args(arguments).stdout(Stdio::null()))
    };
    let stock = cost(native.trace_cmd(), 1, &["report"])?;
    let ours = cost(native.tracer(), 3, &["report"])?;
    let walk = cost(native.tracer(), 3, &["dump", "--validate"])?;
    let longer = cost(native.tracer(), 1, &["report", "longer.dat"])?;
    let small = native.dir().join("small.dat");
    let [first, stock_first] = [native.tracer(), native.trace_cmd()].map(|p| first_line(p, &small));

    let seconds = |time: Duration| time.as_secs_f64();
    let mut compare = |name, ours, stock, unit, ratio| {
        table.row(name, ours, unit).peer(stock).target(Target::RatioAtMost(ratio));
    };
    compare("CPU time of report", seconds(ours.cpu), seconds(stock.cpu), "s", 1.0 / 10.0);
    compare("Wall time", seconds(ours.wall), seconds(stock.wall), "s", 1.0 / 25.0);
    let [first, stock_first] = [first?, stock_first?].map(|time| 1000.0 * seconds(time));
    compare("Time to the first event of a small file", first, stock_first, "ms", 1.0 / 5.0);
    compare("Peak memory", mebibytes(ours), mebibytes(stock), "MiB", 1.0);
    table
        .row("Peak memory at ten times the events", mebibytes(longer), "MiB")
        .target(Target::AtMost(1.1 * mebibytes(ours)));
    table.row("CPU time only to decompress and walk", seconds(walk.cpu), "s");
    table.note(format!("{} events, with {} stored formats.", recording.events, recording.formats));
    Ok(())
}

/// The best of some runs.
fn first_line(mut program: Command, file: &Path) -> Result<Duration> {
    program.arg("report").arg(file).stdout(Stdio::piped());
    let mut best = Duration::MAX;
    for _ in 0..9 {
        let start = Instant::now();
        let mut child = program.spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n');
        // The very first is `cpus=`.
        lines.nth(1).context("the report is empty")??;
        best = best.min(start.elapsed());
        lines.for_each(drop);
        child.wait()?;
    }
    Ok(best)
}
