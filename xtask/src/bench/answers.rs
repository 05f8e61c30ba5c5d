//! The analyses beside `tracer report`, on a pair from the lab that is repeated until it is long.

use std::fs::{self, File};
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::measure::{self, Usage, mebibytes};
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};
use crate::native::Native;

const EVENTS: u64 = 3_000_000;
/// How many times as long the longer pair is.
const LONGER: u64 = 4;
const PAGE: usize = 4096;

/// Both vCPUs wake often, and compete with a host task. The clock is the TSC, whose offset is
/// constant, so a copy of both machines' events at a later time is in sync too.
pub(super) const RECORD: &str = "start_agent 1
    tracer record -b 8000 -o real.dat -A vm1 sh -c '. /opt/lab/helpers.sh
        taskset -c 1 cpu-hog 1500 & in_guest 1 cyclictest -q -t 2 -a -i 2000 -l 1000; wait'
    cp real*.dat /out/";

/// Reads at a depth of 1 and of 16, and pings.
const RECORD_IO: &str = ". /opt/lab/plants.sh; settle; fast_disk_prepare; start_agent 1
    taskset -c 0 tracer record --io -b 8000 -o real.dat -A vm1 sh -c '. /opt/lab/plants.sh
        timed disk /dev/vda 600; timed disk /dev/vda 600 depth=16; timed ping 10.1.1.1 300 0'
    cp real*.dat /out/";

/// Each with the most CPU time that it may take, against `report`'s.
const ANALYSES: [(&str, f64); 6] = [
    ("why -i", 1.5),
    ("check", 1.0),
    ("steal", 1.0),
    ("exits", 1.0),
    ("latency", 1.0),
    ("export --svg -o /dev/null", 1.0),
];
const EXPORTS: [(&str, Option<f64>); 5] = [
    ("export --parquet tables", Some(2.0)),
    ("export --csv sheets", Some(2.0)),
    ("export --parquet tables --events", None),
    ("export -o long.html", None),
    ("export -o long.pftrace", None),
];

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let analyses = ANALYSES.map(|(command, most)| (command, Some(most)));
    let native = compare(programs, table, RECORD, &analyses)?;
    let wall = |mut program: Command, words: &str, runs: usize| {
        let usage = measure::best_of(runs, program.args(words.split(' ')).stdout(Stdio::null()));
        usage.map(|usage| usage.wall.as_secs_f64())
    };
    let stock = wall(native.trace_cmd(), "report -i long.dat -i long-vm1.dat", 1)?;
    for command in ["report --guests", "why -i", "check", "steal", "exits", "latency"] {
        let ours = wall(native.tracer(), &format!("{command} long.dat"), 5)?;
        let row =
            table.row(format!("Wall time of {command}, and of trace-cmd's report"), ours, "s");
        row.peer(stock).target(Target::RatioAtMost(1.0 / 25.0));
    }
    Ok(())
}

pub(super) fn run_exports(programs: &Programs, table: &mut Table) -> Result<()> {
    let native = compare(programs, table, RECORD, &EXPORTS)?;
    native.run("tracer export long.dat; tracer export longer.dat -o long.html")?;
    let megabytes = |file: &str| anyhow::Ok(native.dir().join(file).metadata()?.len() as f64 / 1e6);
    table
        .row("The Perfetto trace, against its two files", megabytes("long.pftrace")?, "MB")
        .peer(megabytes("long.dat")? + megabytes("long-vm1.dat")?)
        .target(Target::RatioAtMost(3.0));
    table
        .row("The page of the longer pair", megabytes("long.html")?, "MB")
        .target(Target::AtMost(5.0));
    Ok(())
}

pub(super) fn run_io(programs: &Programs, table: &mut Table) -> Result<()> {
    compare(programs, table, RECORD_IO, &[("io", Some(1.5)), ("why -i", Some(1.5))]).map(drop)
}

fn compare(
    programs: &Programs,
    table: &mut Table,
    record: &str,
    analyses: &[(&str, Option<f64>)],
) -> Result<Native> {
    let native = record_pair(programs, record)?;
    let real = count(&native, "real.dat")?;
    let repeats = EVENTS.div_ceil(real);
    lengthen(&native, "long", repeats)?;
    lengthen(&native, "longer", LONGER * repeats)?;
    let events = count(&native, "long.dat")?;
    ensure!(events == real * repeats, "{real} events {repeats} times over became {events}");

    let cost = |command: &str, file: &str, runs: usize| -> Result<Usage> {
        let mut tracer = native.tracer();
        tracer.args(command.split(' ')).arg(file).stdout(Stdio::null());
        let runs = (0..runs).map(|_| measure::once(&mut tracer)).collect::<Result<Vec<_>>>()?;
        runs.into_iter().min_by_key(|usage| usage.cpu).context("no run was asked for")
    };
    let report = cost("report --guests", "long.dat", 7)?;
    for (command, most) in analyses.iter().copied() {
        let name = command.trim_end_matches(" -o /dev/null");
        let (long, longer) = (cost(command, "long.dat", 7)?, cost(command, "longer.dat", 1)?);
        let row = table.row(format!("CPU time of {name}"), long.cpu.as_secs_f64(), "s");
        let row = row.peer(report.cpu.as_secs_f64());
        if let Some(most) = most {
            row.target(Target::RatioAtMost(most));
        }
        table
            .row(
                format!("Peak memory of {name}, at {LONGER} times the events"),
                mebibytes(longer),
                "MiB",
            )
            .peer(mebibytes(long))
            .target(Target::RatioAtMost(1.1));
    }
    table.note(format!(
        "{events} events. The peer for time is `tracer report --guests`; for memory, it is the same \
         command on these events."
    ));
    Ok(native)
}

/// Runs a script in the lab that makes `real.dat` and `real-vm1.dat`.
pub(super) fn record_pair(programs: &Programs, script: &str) -> Result<Native> {
    let native = Native::new(programs)?;
    let lab = Lab::start(Config::default(), programs)?;
    crate::plants::install(&lab)?;
    lab.run(script)?;
    for file in ["real.dat", "real-vm1.dat"] {
        fs::copy(lab.native.dir().join(file), native.dir().join(file))?;
    }
    Ok(native)
}

/// Makes a pair of this `name` that has the real pair's events so many times over.
pub(super) fn lengthen(native: &Native, name: &str, repeats: u64) -> Result<()> {
    for machine in ["", "-vm1"] {
        native
            .run(&format!("tracer convert --file-version 6 -i real{machine}.dat -o plain.dat"))?;
        repeat(&native.dir().join("plain.dat"), repeats)?;
        native.run(&format!(
            "tracer convert --compression zstd -i plain.dat -o {name}{machine}.dat"
        ))?;
    }
    Ok(())
}

/// How many events a pair has. It must pass `check`.
pub(super) fn count(native: &Native, host: &str) -> Result<u64> {
    let report: serde_json::Value =
        serde_json::from_str(&native.run(&format!("tracer check --json {host}"))?)?;
    let counts = [&report["host"], &report["guests"][0]].map(|machine| machine["events"].as_u64());
    counts.into_iter().sum::<Option<u64>>().context("check counted no events")
}

/// Makes a version 6 file hold its events `times` over, each copy later than the last.
fn repeat(path: &Path, times: u64) -> Result<()> {
    /// Minutes of cycles, and so more than the recording lasts.
    const PERIOD: u64 = 1 << 39;
    const TAG: &[u8] = b"flyrecord\0";

    let bytes = fs::read(path)?;
    let word =
        |at: usize| bytes[at..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word) as usize);
    let tag = bytes.windows(TAG.len()).rposition(|text| text == TAG).context("no flyrecord")?;
    let mut out = BufWriter::new(File::options().write(true).open(path)?);
    // Each CPU has an offset and a size. What follows that table is a small number.
    let entries = (tag + TAG.len()..).step_by(16).take_while(|&at| word(at) >= PAGE);
    for entry in entries {
        let (pages, start) =
            (&bytes[word(entry)..][..word(entry + 8)], out.seek(SeekFrom::End(0))?);
        for copy in 0..times {
            for page in pages.chunks_exact(PAGE) {
                out.write_all(&postponed(page, copy * PERIOD))?;
            }
        }
        out.seek(SeekFrom::Start(entry as u64))?;
        out.write_all([start, pages.len() as u64 * times].map(u64::to_le_bytes).as_flattened())?;
    }
    Ok(out.flush()?)
}

/// A sub-buffer with later times: the one in its header, and each absolute one among its entries.
/// Those keep their low 27 bits apart, so `by` must be a multiple of 2^27.
fn postponed(page: &[u8], by: u64) -> Vec<u8> {
    const HEADER: usize = 4;
    let mut words: Vec<u32> =
        page.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    let time = (u64::from(words[1]) << 32 | u64::from(words[0])) + by;
    (words[0], words[1]) = (time as u32, (time >> 32) as u32);
    let (mut at, end) = (HEADER, HEADER + words[2] as usize % PAGE / 4);
    while at + 1 < end {
        let kind = words[at] & 31;
        if kind == 31 {
            words[at + 1] += (by >> 27) as u32;
        }
        at += match kind {
            0 | 29 => 1 + words[at + 1] as usize / 4,
            30 | 31 => 2,
            length => 1 + length as usize,
        };
    }
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
