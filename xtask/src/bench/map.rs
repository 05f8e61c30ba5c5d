//! What the continuous map costs, in the lab.

use std::time::Duration;

use anyhow::Result;

use super::figures::Figures;
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};

const PRELUDE: &str = r#"
tiny() { taskset -c 1,2 tiny-vm "$@"; }
follow() {
  spawn follow tracer map --follow --json "$@"
  wait_for grep -q following follow.log
}
unfollow() { signal follow TERM; await follow; }
count() { grep -c "$1" follow.log; }
has() { [ "$(count "$2")" -ge "$1" ]; }
now() { cut -d ' ' -f 1 /proc/uptime; }
"#;

/// A Linux guest exits and halts within the kernel, while a tiny one also exits to its VMM.
const STORM: &str = r#"
sysctl -qw kernel.bpf_stats_enabled=1
runs() { bpftool prog | awk '/ name map_/ { for (i = 1; i < NF; i++) if ($i == "run_cnt") n += $(i + 1) } END { print n + 0 }'; }
follow
cd /sys/kernel/debug/kvm
echo "runs $(runs)"; echo "exits $(cat exits)"; echo "halts $(cat halt_exits)"
tiny vm vcpu=0 storm=0:40000 wait=/tmp/counted exit >/tmp/storm &
in_guest 1 'cpuid-loop 40000 & cyclictest -q -t 2 -i 2000 -l 2000; wait' >/dev/null
wait_for grep -q waiting /tmp/storm
echo "runs $(runs)"; echo "exits $(cat exits)"; echo "halts $(cat halt_exits)"
cd /tmp; touch counted; wait; unfollow
sysctl -qw kernel.bpf_stats_enabled=0
"#;

/// 200 times `cpuid`, and 25 halts.
pub(super) const EXITS_IN_SAMPLE: f64 = 225.0;
/// The three take turns, so that a slow spell of the machine falls on each.
const ROUND_TRIP: &str = r#"
sample() {
  taskset -c 1 tiny-vm vm vcpu=0 $(seq 25 | sed 's/.*/storm=0:200/') exit >samples
  sed "s/storm/$1/" samples
}
instance=/sys/kernel/tracing/instances/bench
for round in $(seq 8); do
  sample nothing
  follow; sample follow; unfollow
  mkdir $instance; echo 1 >$instance/events/kvm/kvm_entry/enable; sample ftrace; rmdir $instance
done
"#;

const CHURN: &str = r#"
memory() { awk "/^$1:/ { print \"$1\", \$2 }" "/proc/$(cat /run/follow.pid)/status"; }
follow --metrics 9823
stopped=0
for vms in 50 1000 1000; do
  tiny churn=$vms exit
  stopped=$((stopped + vms))
  wait_for has $stopped vm_stopped
  wget -qO /dev/null http://127.0.0.1:9823/metrics
  memory VmRSS; memory RssAnon
done
memory VmHWM
echo "mapped $(count 'vcpu_mapped.*tiny-vm')"
unfollow
"#;

/// From before the signal is sent until the line has been read from a pipe.
const DELAY: &str = r#"
mkfifo events
tracer map --follow --json >events 2>/dev/null &
follower=$!
exec 4<events
skip_to() { while read -r line <&4; do case $line in *"$1"*) return ;; esac; done; return 1; }
skip_to vcpu_mapped
for round in $(seq 10); do
  spawn victim /usr/local/bin/taskset -c 1,2 tiny-vm -name victim$round vm vcpus=1
  skip_to '"name":"victim'$round; wait_for grep -q ready victim.log
  read -r pid </run/victim.pid
  read -r start _ </proc/uptime; kill -9 $pid; skip_to vm_stopped; read -r end _ </proc/uptime
  echo "start $start"; echo "end $end"
done
kill $follower
"#;

const SCALE: &str = r#"
signal vm1 KILL
follow
started=0
for vms in 0 25 50 100; do
  while [ $started -lt $vms ]; do
    started=$((started + 1))
    tiny -name small$started vm vcpus=10 >/dev/null 2>&1 &
    wait_for has $((10 * started)) 'vcpu_mapped.*small'
  done
  for round in 1 2 3 4 5; do
    /bin/time -f '%U %S' -o usage tracer map --json >map.json
    awk "{ print \"cpu$vms\", \$1 + \$2 }" usage
  done
done
echo "listed $(grep -c '"tid": [0-9]' map.json)"
echo "followed $(count 'vcpu_mapped.*small')"
awk '/^VmHWM:/ { print "VmHWM", $2 }' "/proc/$(cat /run/follow.pid)/status"
"#;

fn figures_of(lab: &Lab, script: &str) -> Result<Figures> {
    Figures::of(lab, &format!("{PRELUDE}{script}"))
}

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let lab = Lab::start(Config::default(), programs)?;
    lab.set_timeout(Duration::from_secs(900));
    // The last one ends the guest.
    for part in [storm, round_trip, delay, churn, scale] {
        part(&lab, table)?;
    }
    table.note("All figures are from the emulated lab, where every duration is inflated.");
    Ok(())
}

fn storm(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, STORM)?;
    let (runs, exits) = (figures.rise("runs")?, figures.rise("exits")?);
    table.row("eBPF runs for each 100 exits", 100.0 * runs / exits, "").target(Target::AtMost(1.0));
    let halts = figures.rise("halts")?;
    table.note(format!("The storm had {exits} exits, {halts} of them halts, and {runs} runs."));
    Ok(())
}

fn round_trip(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, ROUND_TRIP)?;
    let micros = |name| anyhow::Ok(figures.lower_quartile(name)? / EXITS_IN_SAMPLE / 1e3);
    let nothing = micros("nothing")?;
    table
        .row("Exit round trip with map --follow", micros("follow")?, "µs")
        .peer(nothing)
        .target(Target::RatioAtMost(1.02));
    table.row("Exit round trip with ftrace on kvm_entry", micros("ftrace")?, "µs").peer(nothing);
    table.note("A round trip is the lower quartile of 200 samples, and its peer is no tracing.");
    Ok(())
}

fn delay(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, DELAY)?;
    let delays = figures.all("end")?.into_iter().zip(figures.all("start")?).map(|(b, a)| b - a);
    table
        .row(
            "From kill to vm_stopped, worst of 10",
            (delays.fold(0.0, f64::max) * 1e3).round(),
            "ms",
        )
        .target(Target::AtMost(1000.0));
    Ok(())
}

fn churn(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, CHURN)?;
    let resident = figures.all("VmRSS")?;
    let peak = figures.least("VmHWM")? / 1024.0;
    table.row("Peak resident memory", peak, "MiB").target(Target::AtMost(20.0));
    for (pair, which) in resident.windows(2).zip(["first", "second"]) {
        table
            .row(format!("Resident after the {which} 1,000 VMs"), pair[1] / 1024.0, "MiB")
            .peer(pair[0] / 1024.0)
            .target(Target::RatioAtMost(1.02));
    }
    let private = figures.all("RssAnon")?;
    table.row("The private part, after both", private[2] / 1024.0, "MiB").peer(private[0] / 1024.0);
    table
        .row("Short-lived VMs whose vCPU was reported", figures.least("mapped")?, "")
        .target(Target::AtLeast(2050.0));
    Ok(())
}

fn scale(lab: &Lab, table: &mut Table) -> Result<()> {
    let figures = figures_of(lab, SCALE)?;
    for (name, how) in [("listed", "map"), ("followed", "map --follow")] {
        table
            .row(format!("vCPUs of 100 VMs that {how} gives"), figures.least(name)?, "")
            .target(Target::AtLeast(1000.0));
    }
    let peak = figures.least("VmHWM")? / 1024.0;
    table.row("Peak resident memory with those", peak, "MiB").target(Target::AtMost(20.0));
    let cpu = |vms: u32| figures.least(&format!("cpu{vms}"));
    for vms in [0, 25, 50, 100] {
        table.row(format!("CPU time of map with {vms} VMs of 10 vCPUs"), cpu(vms)?, "s");
    }
    let each = |vms: u32| anyhow::Ok((cpu(vms)? - cpu(0)?) * 1e3 / f64::from(vms));
    table
        .row("Added time for each VM, at 100 against at 50", each(100)?, "ms")
        .peer(each(50)?)
        .target(Target::RatioAtMost(1.25));
    Ok(())
}
