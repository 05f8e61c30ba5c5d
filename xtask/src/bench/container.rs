//! `record --container` in the lab: the time to start, the cost, and what a newcomer misses.

use anyhow::{Context, Result};

use super::measure::median;
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::marks::{self, EVENT, Mark};
use crate::lab::{Config, Lab};

const CROWD: u32 = 10_000;
const FORKS: u32 = 1000;
const NEWCOMERS: u64 = 15;
/// Each newcomer leaves this many marks, which takes far longer than to notice it.
const BURST: u64 = 8000;
const ROUNDS: usize = 3;

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let lab = Lab::start(Config::default(), programs)?;
    lab.run("monitor 1 stop; start_container small /small marker await never")?;
    newcomers(&lab, table, "small", "", "")?;
    newcomers(&lab, table, "small", "TRACER_DISABLE=ebpf", ", no eBPF")?;
    storm(&lab, table)?;
    storm_with_visitors(&lab, table)?;

    lab.run(&format!(
        "start_container crowd /crowd marker threads 1 {CROWD} touch ready await never
         PATIENCE=200 wait_for test -e ready"
    ))?;
    let of_crowd = format!(", {CROWD} threads");
    let plain = time_to_start(&lab, "-B plain")?;
    for (container, size) in [("small", ", 1 thread"), ("crowd", &of_crowd)] {
        let seconds = time_to_start(&lab, &format!("--container {container}"))?;
        table.row(format!("Time to start{size}"), seconds, "s").peer(plain);
        table.row(format!("Following when idle{size}"), idle_cost(&lab, container)?, "% of a CPU");
    }
    newcomers(&lab, table, "crowd", "", &of_crowd)?;
    table.note(
        "In the emulated lab. The peer is tracer with an ordinary instance (-B), which for the \
         storm follows the forks with -F -c. A newcomer moves itself into the cgroup, and from \
         then on makes a traced system call every 100 µs.",
    );
    Ok(())
}

fn numbers(lab: &Lab, script: &str) -> Result<Vec<f64>> {
    let text = lab.run(script)?;
    text.split_whitespace().map(|word| word.parse().with_context(|| text.clone())).collect()
}

/// Records with `arguments`, and returns the marks.
fn record(lab: &Lab, environment: &str, arguments: &str) -> Result<Vec<Mark>> {
    lab.run(&format!("{environment} tracer record -b 16000 {arguments}; cp trace.dat /out/"))?;
    marks::parse(&lab.native.run("trace-cmd report -R trace.dat")?)
}

/// From starting tracer until it starts the command.
fn time_to_start(lab: &Lab, instance: &str) -> Result<f64> {
    let now = "cut -d' ' -f1 /proc/uptime";
    let script =
        format!("{now}; tracer record {instance} -e {EVENT} sh -c \"{now} >t\" >&2; cat t");
    let once = |_| numbers(lab, &script).map(|times| times[1] - times[0]);
    Ok(median((0..ROUNDS).map(once).collect::<Result<Vec<_>>>()?))
}

/// The CPU time of the thread that follows the container, once it has settled.
fn idle_cost(lab: &Lab, container: &str) -> Result<f64> {
    const SECONDS: u32 = 10;
    let script = format!(
        "spawn record tracer record --container {container} -e {EVENT} marker touch on await off
         wait_for test -e on; sleep 3
         comm=$(grep -lx container /proc/$(cat /run/record.pid)/task/*/comm)
         cut -d' ' -f1 ${{comm%comm}}schedstat; sleep {SECONDS}; cut -d' ' -f1 ${{comm%comm}}schedstat
         touch off; await record; rm on off"
    );
    let nanos = numbers(lab, &script)?;
    Ok((nanos[1] - nanos[0]) / 1e9 / f64::from(SECONDS) * 100.0)
}

fn storm(lab: &Lab, table: &mut Table) -> Result<()> {
    let ours = format!("--container small -e {EVENT} crun exec small marker storm 1 {FORKS}");
    let peer = format!("-B plain -e {EVENT} -F -c crun exec small marker storm 1 {FORKS}");
    let (mut times, mut missed) = ([Vec::new(), Vec::new()], 0.0);
    for _ in 0..ROUNDS {
        for (arguments, times) in [&ours, &peer].into_iter().zip(&mut times) {
            let marks = record(lab, "", arguments)?;
            let last = marks.iter().map(|mark| mark.micros).max().context("no fork was traced")?;
            times.push(last as f64 / f64::from(FORKS));
            if *arguments == ours {
                missed += f64::from(FORKS) - marks.len() as f64;
            }
        }
    }
    let [ours, peer] = times.map(median);
    table.row("A fork in a storm", ours, "µs").peer(peer);
    let measure = format!("Missed of {ROUNDS} storms of {FORKS} forks, started by exec");
    table.row(measure, missed, "").target(Target::AtMost(0.0));
    Ok(())
}

/// A task that enters or leaves makes tracer write the list, and a write can drop a newborn.
fn storm_with_visitors(lab: &Lab, table: &mut Table) -> Result<()> {
    const LONG_STORM: u32 = 20 * FORKS;
    lab.run(&format!(
        "cat >visits.sh <<'END'
top=/sys/fs/cgroup
(crun exec small marker storm 1 {LONG_STORM}; touch over) &
until [ -e over ]; do
  (echo 0 >$top/small/cgroup.procs; sleep 0.2; echo 0 >$top/cgroup.procs; exec marker await over) &
  echo >>visits; sleep 1
done
wait
END"
    ))?;
    let marks = record(lab, "", &format!("--container small -e {EVENT} sh visits.sh"))?;
    let visits = numbers(lab, "wc -l <visits")?[0];
    let missed = f64::from(LONG_STORM) - marks.len() as f64;
    table.row(format!("Missed of a storm of {LONG_STORM} forks, with visitors"), missed, "");
    table.row("Visitors that entered and left meanwhile", visits, "");
    Ok(())
}

fn newcomers(
    lab: &Lab,
    table: &mut Table,
    name: &str,
    environment: &str,
    case: &str,
) -> Result<()> {
    let one = format!("marker join /sys/fs/cgroup/{name}/cgroup.procs burst $tag {BURST}");
    let all = format!("for tag in $(seq {NEWCOMERS}); do sleep 0.5; {one}; done");
    let marks = record(lab, environment, &format!("--container {name} -e {EVENT} sh -c '{all}'"))?;
    let first =
        |tag| marks.iter().find(|mark| mark.tag == tag).context("a newcomer was not traced");
    let firsts = (1..=NEWCOMERS).map(first).collect::<Result<Vec<_>>>()?;
    let millis = || firsts.iter().map(|mark| mark.micros as f64 / 1e3);
    table.row(format!("Newcomer unseen, median{case}"), median(millis()), "ms");
    table.row(format!("Newcomer unseen, worst{case}"), millis().fold(0.0, f64::max), "ms");
    let missed = median(firsts.iter().map(|mark| mark.number as f64));
    table.row(format!("Newcomer's events missed, median{case}"), missed, "");
    Ok(())
}
