//! What `tracer watch` costs the guests and the host, in the lab.

use std::time::Duration;

use anyhow::Result;

use super::figures::Figures;
use super::map::EXITS_IN_SAMPLE;
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};
use crate::plants;

const PRELUDE: &str = r#"
. /opt/lab/plants.sh
begin_watch() {
  spawn watch /usr/local/bin/taskset -c 0 tracer watch --dir /var/incidents --metrics 9824 "$@"
  wait_for grep -q watching watch.log
  read -r watcher </run/watch.pid
}
end_watch() { signal watch TERM; await watch; }
"#;

/// The two take turns, so that a slow spell of the machine falls on each.
const WORKLOADS: &str = r#"
settle; one_vcpu; host_disk; add_disk 1 /dev/sda iothread; timed disk /dev/vda 20
taskset -p 4 "$(io_thread 1)" >/dev/null
sample() {
  in_guest 1 'for turn in $(seq 12); do lab-work count 500000; done' | sed "s/^/count_$1 /"
  work disk /dev/vda 600 | sed "s/^[0-9]*/read_$1/"
  in_guest 1 'for turn in $(seq 8); do lab-work naps 100 1000; done' | sed "s/^/naps_$1 /"
  taskset -c 2 tiny-vm vm vcpu=0 $(seq 25 | sed 's/.*/storm=0:200/') exit | sed "s/storm/exits_$1/"
}
for round in $(seq 12); do
  sample without
  begin_watch; sample with; end_watch
done
"#;

const QUIET_SECONDS: f64 = 60.0;
const QUIET: &str = r#"
cpu() { cat /proc/$watcher/task/*/schedstat | awk '{ sum += $1 } END { printf "cpu %.0f\n", sum }'; }
begin_watch; sleep 3
cpu; sleep 60; cpu
end_watch
"#;

/// The kernel's part is the rings, and eBPF's maps other than the one that is mapped and resident.
const MEMORY: &str = r#"
memory() {
  awk -v name=$1 '/^VmRSS:/ { print name, $2 }' /proc/$watcher/status
  wget -qO page http://127.0.0.1:9824/metrics
}
vcpus() { wget -qO- http://127.0.0.1:9824/metrics | awk '/^tracer_vm_vcpus/ { n += $NF } END { print n }'; }
signal vm1 KILL
begin_watch
for vm in $(seq 100); do
  taskset -c 1,2 tiny-vm -name small$vm vm vcpus=10 >small.log 2>&1 &
  wait_for grep -q ready small.log
done
echo "vcpus $(vcpus)"
for round in 1 2 3; do
  taskset -c 1,2 tiny-vm churn=300 exit >/dev/null
  for stall in $(seq 10); do
    taskset -c 1 tiny-vm -name slow vm vcpu=0 device=0:1:100 exit >/dev/null; sleep 2
  done
  sleep 35; memory resident
done
signal watch USR1
until grep -q 'last seconds' watch.log; do
  for child in $(cat /proc/$watcher/task/*/children); do
    awk '/^RssAnon:/ { print "explainer", $2 }' /proc/$child/status 2>/dev/null || true
  done
  usleep 20000
done
awk '/^VmHWM:/ { print "peak", $2 }' /proc/$watcher/status
echo "rings $(cat /sys/kernel/tracing/instances/watch-*/buffer_total_size_kb)"
cat /proc/$watcher/fdinfo/* | awk '/^map_flags:/ { mapped = $2 == "0x400" }
  /^memlock:/ && !mapped { sum += $2 } END { printf "maps %.0f\n", sum / 1024 }'
echo "cpus $(nproc --all)"; echo "series $(grep -vc '^#' page)"
end_watch
"#;

fn figures_of(lab: &Lab, script: &str) -> Result<Figures> {
    Figures::of(lab, &format!("{PRELUDE}{script}"))
}

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let lab = Lab::start(Config::default(), programs)?;
    lab.set_timeout(Duration::from_secs(900));
    plants::install(&lab)?;
    // The last one ends the guest.
    for part in [workloads, quiet, memory] {
        part(&lab, table)?;
    }
    table.note("All figures are from the emulated lab, where every duration is inflated.");
    Ok(())
}

fn workloads(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, WORKLOADS)?;
    let time = |name: &str, how: &str| figures.lower_quartile(&format!("{name}_{how}"));
    for (measure, name, in_sample, least) in [
        ("A CPU-bound guest: thousands counted", "count", 500.0, 0.99),
        ("A guest's reads of 4 KiB", "read", 1.0, 0.95),
        ("A guest's sleeps of 1 ms", "naps", 100.0, 0.95),
    ] {
        let rate = |how| anyhow::Ok(in_sample * 1e9 / time(name, how)?);
        let row = table.row(measure, rate("with")?, "/s");
        row.peer(rate("without")?).target(Target::RatioAtLeast(least));
    }
    let micros = |how| anyhow::Ok(time("exits", how)? / EXITS_IN_SAMPLE / 1e3);
    let row = table.row("An exit's round trip", micros("with")?, "µs");
    row.peer(micros("without")?).target(Target::RatioAtMost(1.02));
    table.note("Each is the lower quartile of samples from 12 rounds, and its peer is no tracing.");
    Ok(())
}

fn quiet(lab: &Lab, table: &mut Table) -> Result<()> {
    let share = figures_of(lab, QUIET)?.rise("cpu")? / 1e9 / QUIET_SECONDS;
    table.row("Its own CPU time on a quiet host", 100.0 * share, "%").target(Target::AtMost(0.5));
    Ok(())
}

fn memory(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, MEMORY)?;
    let mib = |name| anyhow::Ok(figures.all(name)?.into_iter().fold(0.0, f64::max) / 1024.0);
    let parts = [mib("peak")?, mib("explainer")?, mib("rings")?, mib("maps")?];
    let budget = 64.0 + 4.0 * figures.least("cpus")?;
    table.row("vCPUs watched", figures.least("vcpus")?, "").target(Target::AtLeast(1000.0));
    table
        .row("Memory with those, at most", parts.iter().sum(), "MiB")
        .target(Target::AtMost(budget));
    let resident = figures.all("resident")?;
    table
        .row("Resident after 930 more VMs, against after 310", resident[2] / 1024.0, "MiB")
        .peer(resident[0] / 1024.0)
        .target(Target::RatioAtMost(1.05));
    table.row("Series for each VM", figures.least("series")? / 100.0, "");
    let [own, explainer, rings, maps] = parts;
    table.note(format!(
        "Of the memory, {own:.1} MiB are the process's peak, {explainer:.1} its explainer's, \
         {rings:.1} the rings and {maps:.1} eBPF's maps."
    ));
    Ok(())
}
