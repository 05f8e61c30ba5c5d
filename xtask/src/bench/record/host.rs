//! CPU time, memory and losses, with real ftrace on this machine.
//!
//! Each recording uses a private instance, filtered to one workload that is started here.

use std::fs::{self, OpenOptions};
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};

use super::highest_rate;
use crate::bench::measure::{self, Usage, median};
use crate::bench::table::{Table, Target};
use crate::cargo::Programs;
use crate::native::Native;

/// A call makes two events, which take this much of a ring.
const BYTES_IN_CALL: f64 = 96.0;
const CALLS: f64 = 10e6;
const FLAT_OUT: f64 = 1e12;
/// Small, so that the workload can outrun a recorder at all.
const SMALL_RING_KB: u32 = 512;
const LARGE_RING_KB: u32 = 65_536;

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Ours,
    Stock,
}

struct Bench {
    native: Native,
    storm: Child,
    names: String,
}

impl Drop for Bench {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.storm.kill();
        let _ = self.storm.wait();
    }
}

impl Bench {
    fn new(programs: &Programs) -> Result<Self> {
        let native = Native::new(programs)?;
        let names = native.run("cat /sys/kernel/tracing/saved_cmdlines_size; mkfifo go done");
        let names = names.context("this needs root, and tracefs at /sys/kernel/tracing")?;
        let open = |name| OpenOptions::new().read(true).write(true).open(native.dir().join(name));
        let storm =
            native.helper("event-storm").stdin(open("go")?).stdout(open("done")?).spawn()?;
        Ok(Self { native, storm, names: names.trim().into() })
    }

    fn command(&self, tool: Tool, ring_kb: u32, calls: f64, rate: f64, beside: &str) -> Command {
        let mut command =
            if tool == Tool::Ours { self.native.tracer() } else { self.native.trace_cmd() };
        // With the size that the cache of names has already, nothing outside the instance changes.
        command.args(["record", "-q", "-B", &format!("tracer-bench-{}", std::process::id())]);
        if tool == Tool::Ours {
            command.args(["--cmdlines-size", &self.names]);
        }
        command.args([
            "-P",
            &self.storm.id().to_string(),
            "-b",
            &ring_kb.to_string(),
            "-e",
            "raw_syscalls",
        ]);
        let script =
            format!("{beside} echo {calls:.0} {rate} >go; read took <done; echo $took >took; wait");
        command.args(["sh", "-c", &script]);
        command
    }

    fn record(&self, tool: Tool, ring_kb: u32, calls: f64, rate: f64) -> Result<Usage> {
        self.native.run("rm -f trace.dat*")?;
        measure::once(&mut self.command(tool, ring_kb, calls, rate, ""))
    }

    /// The seconds that the latest workload took.
    fn took(&self) -> Result<f64> {
        Ok(fs::read_to_string(self.native.dir().join("took"))?.trim().parse()?)
    }

    fn lost(&self) -> Result<f64> {
        let sum = "trace-cmd report --stat | awk '/^overrun:/ { n += $2 } END { print n + 0 }'";
        Ok(self.native.run(sum)?.trim().parse()?)
    }

    /// Milliseconds for each million events in the file.
    fn cost(&self, tool: Tool) -> Result<f64> {
        let usage = self.record(tool, LARGE_RING_KB, CALLS, FLAT_OUT)?;
        Ok(usage.cpu.as_secs_f64() * 1e9 / (2.0 * CALLS - self.lost()?))
    }

    /// Millions of events a second.
    fn lossless_rate(&self, tool: Tool) -> Result<f64> {
        highest_rate(0.1, |rate| {
            let calls = rate * 1e6 / 2.0;
            self.record(tool, SMALL_RING_KB, calls, calls)?;
            Ok((self.lost()? == 0.0).then_some(rate / self.took()?))
        })
    }

    fn peak_mib(&self, gigabytes: f64) -> Result<f64> {
        let calls = gigabytes * 1e9 / BYTES_IN_CALL;
        let usage = self.record(Tool::Ours, LARGE_RING_KB, calls, FLAT_OUT)?;
        ensure!(self.lost()? < calls / 5.0, "too many events were lost for a measure of memory");
        Ok(usage.peak_rss as f64 / f64::from(1 << 20))
    }

    /// The workload's seconds on a machine with no CPU to spare, without and with the compression
    /// of as much data as it makes.
    fn disturbance(&self) -> Result<(f64, f64)> {
        self.record(Tool::Ours, LARGE_RING_KB, CALLS, FLAT_OUT)?;
        let pin = format!("taskset -p -c 0 {} >/dev/null", self.storm.id());
        self.native.run(&format!("tracer convert --compression none -o plain.dat; {pin}"))?;
        let tracer = self.native.tracer().get_program().display().to_string();
        let took = |beside: &str| {
            let pinned = format!("taskset -a -p -c 0 $PPID >/dev/null; {beside}");
            measure::once(&mut self.command(Tool::Ours, LARGE_RING_KB, CALLS, FLAT_OUT, &pinned))?;
            self.took()
        };
        Ok((
            took("")?,
            took(&format!("taskset -c 0 {tracer} convert -i plain.dat -o packed.dat &"))?,
        ))
    }
}

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let bench = Bench::new(programs)?;
    let costs = (0..3).map(|_| Ok((bench.cost(Tool::Ours)?, bench.cost(Tool::Stock)?)));
    let (ours, stock): (Vec<_>, Vec<_>) = costs.collect::<Result<_>>()?;
    table
        .row("CPU time for a million events", median(ours), "ms")
        .peer(median(stock))
        .target(Target::RatioAtMost(0.5));
    let (ours, stock) = (bench.lossless_rate(Tool::Ours)?, bench.lossless_rate(Tool::Stock)?);
    table
        .row(format!("Highest rate with no loss, -b {SMALL_RING_KB}"), ours, "M/s")
        .peer(stock)
        .target(Target::RatioAtLeast(1.0));
    let small = bench.peak_mib(1.0)?;
    table
        .row("Peak memory with 10 GB, beside our own with 1 GB", bench.peak_mib(10.0)?, "MiB")
        .peer(small)
        .target(Target::RatioAtMost(1.1));
    let (after, during) = bench.disturbance()?;
    table.row("A workload with compression beside it, and without", during, "s").peer(after);
    table.note("Natively, on raw_syscalls of one task. The peer is trace-cmd 3.4 unless the row says otherwise.");
    Ok(())
}
