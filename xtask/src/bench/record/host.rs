//! CPU time, memory and losses on one machine.
//!
//! Each recording uses a private instance, filtered to one workload that is started here.

use anyhow::{Context, Result, bail, ensure};

use super::highest_rate;
use crate::bench::measure::{self, median};
use crate::bench::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};
use crate::native::Native;

/// A call makes two events, which take this much of a ring.
const BYTES_IN_CALL: f64 = 96.0;
const FLAT_OUT: f64 = 1e12;
const LARGE_RING_KB: u32 = 65_536;
/// In place of a size: no `-b`.
const DEFAULT_RING: u32 = 0;
/// Their flags keep each from changing a setting of the whole machine: the size of the cache of
/// names, and the sysctl that allows function tracing.
const OURS: &str = "tracer record --cmdlines-size $(cat /sys/kernel/tracing/saved_cmdlines_size)";
const STOCK: &str = "trace-cmd record -d";
/// Prints the workload's seconds, the recorder's CPU seconds, and the events lost.
const RESULTS: &str = r#"cat took; tail -n 1 times | awk -F '[ms ]+' '{ print 60 * ($1 + $3) + $2 + $4 }'
    tracer report --stat | awk '/^overrun:/ { n += $2 } END { print n + 0 }'"#;

/// Where recordings run.
struct Place<'a> {
    name: &'static str,
    run: &'a dyn Fn(&str) -> Result<String>,
    /// Enough that starting and finishing are the lesser part.
    calls: f64,
    /// Small, so that the workload can outrun a recorder at all.
    small_ring_kb: u32,
    /// Thousands of events a second that any recorder manages.
    easy_rate: f64,
}

struct Run {
    took: f64,
    cpu: f64,
    lost: f64,
}

/// A script that records `calls` at `rate`. `first` runs as the recording begins.
fn script(tool: &str, ring_kb: u32, calls: f64, rate: f64, first: &str) -> String {
    let size = if ring_kb == DEFAULT_RING { String::new() } else { format!("-b {ring_kb}") };
    format!(
        "rm -f go back took trace.dat*; mkfifo go back; event-storm <>go 1<>back &
         export storm=$!; trap 'kill $storm; rmdir /sys/kernel/tracing/instances/bench-$$ 2>/dev/null || true' EXIT
         ({tool} -q -B bench-$$ -P $storm {size} -e raw_syscalls \
             sh -c '{first} echo {calls:.0} {rate} >go; read took <back; echo $took >took; wait' >&2
          times >times)
         test -s took\n"
    )
}

impl Place<'_> {
    fn record(&self, tool: &str, ring_kb: u32, calls: f64, rate: f64, first: &str) -> Result<Run> {
        let printed = (self.run)(&(script(tool, ring_kb, calls, rate, first) + RESULTS))?;
        match printed.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?[..] {
            [took, cpu, lost] => Ok(Run { took, cpu, lost }),
            _ => bail!("{tool} gave {printed}"),
        }
    }

    fn flat_out(&self, tool: &str, first: &str) -> Result<Run> {
        self.record(tool, LARGE_RING_KB, self.calls, FLAT_OUT, first)
    }

    /// Milliseconds for each million events in the file.
    fn cost(&self, tool: &str) -> Result<f64> {
        let run = self.flat_out(tool, "")?;
        Ok(run.cpu * 1e9 / (2.0 * self.calls - run.lost))
    }

    /// Thousands of events a second.
    fn lossless_rate(&self, tool: &str) -> Result<f64> {
        highest_rate(self.easy_rate, |rate| {
            let run = self.record(tool, self.small_ring_kb, rate * 500.0, rate * 500.0, "")?;
            Ok((run.lost == 0.0).then_some(rate / run.took))
        })
    }

    fn compare(&self, table: &mut Table) -> Result<()> {
        let costs = (0..3).map(|_| Ok((self.cost(OURS)?, self.cost(STOCK)?)));
        let (ours, stock): (Vec<_>, Vec<_>) = costs.collect::<Result<_>>()?;
        let (ours, stock) = (median(ours), median(stock));
        let measure = format!("CPU time for a million events, {}", self.name);
        table.row(measure, ours, "ms").peer(stock).target(Target::RatioAtMost(0.5));
        let fixed = |tool| {
            let run = self.record(tool, LARGE_RING_KB, 1.0, FLAT_OUT, "")?;
            anyhow::Ok(run.cpu * 1e9 / (2.0 * self.calls))
        };
        table.row("Of that, what an empty recording takes", fixed(OURS)?, "ms").peer(fixed(STOCK)?);
        let (ours, stock) = (self.lossless_rate(OURS)?, self.lossless_rate(STOCK)?);
        let measure =
            format!("Highest rate with no loss, -b {}, {}", self.small_ring_kb, self.name);
        table.row(measure, ours, "k/s").peer(stock).target(Target::RatioAtLeast(1.0));
        Ok(())
    }

    /// The workload's seconds with no CPU to spare: without, and with, the compression of as much
    /// data as it makes.
    fn disturbance(&self) -> Result<(f64, f64)> {
        let pin = "for task in $PPID $storm; do taskset -a -p -c 0 $task >/dev/null; done;";
        let without = self.flat_out(OURS, pin)?.took;
        (self.run)("tracer convert --compression none -o plain.dat")?;
        let compress = format!("{pin} taskset -c 0 tracer convert -i plain.dat -o packed.dat &");
        Ok((without, self.flat_out(OURS, &compress)?.took))
    }
}

fn peak_mib(native: &Native, gigabytes: f64) -> Result<f64> {
    let calls = gigabytes * 1e9 / BYTES_IN_CALL;
    let script = script(OURS, LARGE_RING_KB, calls, FLAT_OUT, "");
    let usage = measure::once(&mut native.bash(&format!("set -e\n{script}")))?;
    let lost: f64 = native.run(RESULTS)?.lines().last().unwrap_or_default().parse()?;
    ensure!(lost < calls / 2.0, "too many events were lost for a measure of memory");
    Ok(usage.peak_rss as f64 / f64::from(1 << 20))
}

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let native = Native::new(programs)?;
    let run = |script: &str| native.run(script);
    let here =
        Place { name: "natively", run: &run, calls: 10e6, small_ring_kb: 512, easy_rate: 100.0 };
    let cost = here.cost(OURS).context("this needs root, and tracefs at /sys/kernel/tracing")?;
    let (small, large) = (peak_mib(&native, 1.0)?, peak_mib(&native, 10.0)?);
    table
        .row("Peak memory with 10 GB, beside ours with 1 GB", large, "MiB")
        .peer(small)
        .target(Target::RatioAtMost(1.1));
    // Every CPU has other work too, as on a host that is worth tracing.
    let busy = "for cpu in $(seq $(nproc)); do cpu-hog 10000 & done;";
    let lost = here.record(OURS, DEFAULT_RING, 5e6, 5e5, busy)?.lost;
    let row = table.row("Lost of a million events a second, with the default ring", lost, "");
    row.target(Target::AtMost(0.0));
    let (without, with) = here.disturbance()?;
    table.row("A workload with compression beside it, and without", with, "s").peer(without);
    table.note(
        "On raw_syscalls of one task. The peer is trace-cmd 3.4 unless the row says otherwise.",
    );
    if native.sh("head -c 1 /sys/kernel/tracing/set_ftrace_filter")?.status == 0 {
        return here.compare(table);
    }
    table.row("CPU time for a million events, natively", cost, "ms");
    table.note("This kernel forbids function tracing, so trace-cmd cannot record on it at all.");
    let lab = Lab::start(Config::default(), programs)?;
    let run = |script: &str| lab.run(script);
    Place { name: "in the lab", run: &run, calls: 1e6, small_ring_kb: 32, easy_rate: 30.0 }
        .compare(table)
}
