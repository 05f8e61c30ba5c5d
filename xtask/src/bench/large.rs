//! Files of production size: a made-up host of 256 CPUs, and a short stretch of a long recording.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use super::answers;
use super::measure::{self, Usage, mebibytes};
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::large_host::{CULPRIT, LargeHost, seconds};
use crate::native::Native;

const HOST: LargeHost = LargeHost { cpus: 256, vms: 200, events: 100_000_000 };
const SEEK_EVENTS: u64 = 20_000_000;
const MILLISECOND: u64 = 1_000_000;

/// Each is run on a whole file, and on a stretch of it. `split` has its own way to name one.
const SEEKERS: [&str; 8] = [
    "report --guests",
    "split --guests -o part.dat -i",
    "export --svg -o /dev/null",
    "why -i",
    "steal",
    "exits",
    "latency",
    "export -o page.html",
];

fn cost(native: &Native, words: &str, runs: usize) -> Result<Usage> {
    let mut tracer = native.tracer();
    measure::best_of(
        runs,
        tracer.args(words.split(' ')).stdout(Stdio::null()).stderr(Stdio::null()),
    )
}

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let native = Native::new(programs)?;
    let smaller = LargeHost { events: SEEK_EVENTS, ..HOST };
    smaller.write(&native.dir().join("plain.dat"))?;
    native.run("tracer convert --compression zstd -i plain.dat -o smaller.dat")?;
    HOST.write(&native.dir().join("plain.dat"))?;
    finishing(&native, table)?;

    let answer: Value = serde_json::from_str(&native.run("tracer why -i large.dat --json")?)?;
    let findings = answer["findings"].as_array().context("there is no list of findings")?;
    let (victims, truth) = (HOST.victims(), HOST.stall().count() as f64);
    let is_right = |finding: &&Value| {
        finding["cause"] == "cpu.host_task"
            && finding["culprit"]["comm"] == CULPRIT
            && victims.iter().any(|vm| finding["vm"] == **vm)
            && finding["ns"].as_f64().is_some_and(|ns| (ns / truth - 1.0).abs() < 0.01)
    };
    let right = findings.iter().filter(is_right).count();
    let row = table.row("Findings of why that are right, and victims", right as f64, "");
    row.peer(victims.len() as f64).target(Target::RatioAtLeast(1.0));
    table.row("Other findings", (findings.len() - right) as f64, "").target(Target::AtMost(0.0));

    let (large, small) =
        (cost(&native, "why -i large.dat", 1)?, cost(&native, "why -i smaller.dat", 2)?);
    let each = |usage: Usage, host: LargeHost| usage.wall.as_nanos() as f64 / host.events as f64;
    table
        .row("Its time for an event, and at a fifth of the events", each(large, HOST), "ns")
        .peer(each(small, smaller))
        .target(Target::RatioAtMost(1.1));
    table.row("Its peak memory", mebibytes(large), "MiB").target(Target::AtMost(512.0));
    let near_end = smaller.span().end - smaller.span().count() as u64 / 50;
    stretches(&native, table, ("smaller.dat", near_end), &SEEKERS[..6])?;
    table.note(format!(
        "{HOST:?}, made up. The stretches are of {SEEK_EVENTS} events of such a host."
    ));
    Ok(())
}

/// `convert` writes a file with the code that finishes a recording.
fn finishing(native: &Native, table: &mut Table) -> Result<()> {
    let cpus = std::thread::available_parallelism()?.get();
    let on = |cpus: usize| {
        let mut command = Command::new("taskset");
        command.args(["-c", &format!("0-{}", cpus - 1)]).arg(native.tracer().get_program());
        command.args(["convert", "--compression", "zstd", "-i", "plain.dat", "-o", "large.dat"]);
        Ok::<_, anyhow::Error>(
            measure::best_of(2, command.current_dir(native.dir()))?.wall.as_secs_f64(),
        )
    };
    let gigabytes = native.dir().join("plain.dat").metadata()?.len() as f64 / 1e9;
    table
        .row(format!("Finishing {gigabytes:.1} GB on {cpus} CPUs, and on one"), on(cpus)?, "s")
        .peer(on(1)?)
        .target(Target::RatioAtMost(1.25 / cpus as f64));
    native.run("rm plain.dat").map(drop)
}

/// On a pair from the lab, repeated.
pub(super) fn run_seeking(programs: &Programs, table: &mut Table) -> Result<()> {
    let native = answers::record_pair(programs, answers::RECORD)?;
    let real = answers::count(&native, "real.dat")?;
    answers::lengthen(&native, "long", SEEK_EVENTS.div_ceil(real))?;
    native.run("for machine in '' -vm1; do trace-cmd convert -i long$machine.dat -o stock$machine.dat; done")?;
    let answer: Value = serde_json::from_str(&native.run("tracer steal long.dat --json")?)?;
    let near_end = answer["to_ns"].as_u64().context("the answer has no end")? - 1000 * MILLISECOND;
    stretches(&native, table, ("long.dat", near_end), &SEEKERS)?;
    stretches(&native, table, ("stock.dat", near_end), &[SEEKERS[0], SEEKERS[1], SEEKERS[3]])?;
    table.note(format!(
        "{SEEK_EVENTS} events of a pair. trace-cmd has written stock.dat, which has no index."
    ));
    Ok(())
}

fn stretches(
    native: &Native,
    table: &mut Table,
    (file, from): (&str, u64),
    commands: &[&str],
) -> Result<()> {
    let (start, end) = (seconds(from), seconds(from + MILLISECOND));
    for command in commands {
        let name = command.split(' ').next().unwrap_or_default();
        let range = if name == "split" {
            format!("{start} {end}")
        } else {
            format!("--from {start} --to {end}")
        };
        let whole = if command.contains("--svg") { "--from 0.000000001" } else { "" };
        let whole = cost(native, format!("{command} {file} {whole}").trim_end(), 1)?.wall;
        let part = cost(native, &format!("{command} {file} {range}"), 5)?.wall;
        let [part, whole] = [part, whole].map(|time| 1000.0 * time.as_secs_f64());
        let name = if name == "export" { command.trim_end_matches(" -o /dev/null") } else { name };
        let row = table.row(format!("{name} of a millisecond of {file}, and of all"), part, "ms");
        row.peer(whole).target(Target::RatioAtMost(0.01));
    }
    Ok(())
}
