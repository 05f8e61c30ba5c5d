//! Starting, finishing and keeping up with guests, in the lab.

use std::time::Duration;

use anyhow::{Result, bail};

use super::highest_rate;
use crate::bench::measure::median;
use crate::bench::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};

const RING_KB: u32 = 32;

/// Starts the agents of `tool`, and lets them settle.
fn use_agents(lab: &Lab, tool: &str, guests: u8) -> Result<()> {
    for n in 1..=guests {
        lab.guest(n, "[ ! -e /run/agent.pid ] || { signal agent TERM; await agent; }")?;
        lab.run(&format!("start_agent {n} {tool} agent"))?;
    }
    lab.run("sleep 5").map(drop)
}

/// The seconds until the command runs, and from its end until the recorder's: medians of three.
fn times(lab: &Lab, tool: &str, guests: u8) -> Result<(f64, f64)> {
    let flags: String = (1..=guests).map(|n| format!(" -A vm{n}@{} -e sched", n + 2)).collect();
    let once = |_| {
        let stamps = lab.run(&format!(
            "cat /proc/uptime >stamps
             {tool} record -q --notimeout -C x86-tsc -e kvm_entry -e kvm_exit {flags} \
                 sh -c 'cat /proc/uptime; sleep 1; cat /proc/uptime' >>stamps
             cat stamps /proc/uptime"
        ))?;
        let stamps = stamps.lines().filter_map(|line| line.split(' ').next()?.parse().ok());
        let [begin, command, done, end] = stamps.collect::<Vec<f64>>()[..] else {
            bail!("{tool} did not run its command");
        };
        Ok((command - begin, end - done))
    };
    let (starts, ends): (Vec<_>, Vec<_>) = (0..3).map(once).collect::<Result<_>>()?;
    Ok((median(starts), median(ends)))
}

/// Thousands of events a second. One recording holds the whole ladder, since stock's take long to
/// start: a step has lost events if a gap lies between its two markers.
fn lossless_rate(lab: &Lab, tool: &str) -> Result<f64> {
    let rates: Vec<f64> =
        std::iter::successors(Some(8.0), |rate| Some(rate * 1.5)).take(11).collect();
    let calls: Vec<_> = rates
        .iter()
        .flat_map(|rate| std::iter::repeat_n(format!("{:.0}", rate * 500.0), 3))
        .collect();
    lab.put(
        "ladder",
        format!(
            ". /opt/lab/helpers.sh; in_guest 1 'for calls in {}; do
             took=$(echo $((calls / 2)) $calls | taskset -c 1 event-storm); sleep 0.6
             taskset -c 1 sh -c \"echo took $took >/sys/kernel/tracing/trace_marker\"; sleep 0.6
         done'",
            calls.join(" ")
        ),
    )?;
    lab.run(&format!(
        "{tool} record -q --notimeout -C x86-tsc -e kvm_hypercall -A vm1@3 -b {RING_KB} -M 2 \
             -e raw_syscalls sh ladder; cp trace-vm1.dat /out/"
    ))?;
    let marks = lab.native.run("tracer report trace-vm1.dat | grep -e DROPPED -e ': took '")?;
    let (mut steps, mut is_whole) = (Vec::new(), true);
    for line in marks.lines() {
        match line.split_once(": took ") {
            Some((_, took)) => steps.push(
                Some(took.parse::<f64>()?).filter(|_| std::mem::replace(&mut is_whole, true)),
            ),
            None => is_whole = false,
        }
    }
    let mut tries = steps
        .chunks(3)
        .zip(&rates)
        .flat_map(|(tries, rate)| tries.iter().map(move |took| (*rate, *took)));
    highest_rate(rates[0], |asked| {
        Ok(tries.find(|&(rate, _)| rate == asked).and_then(|(rate, took)| Some(rate / 2.0 / took?)))
    })
}

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let measure = |lab: &Lab, tool| {
        use_agents(lab, tool, 1)?;
        anyhow::Ok((times(lab, tool, 1)?, lossless_rate(lab, tool)?))
    };
    let lab = Lab::start(Config { guests: 4, ..Config::default() }, programs)?;
    lab.set_timeout(Duration::from_secs(900));
    let ((stock, stock_rate), (ours, rate)) =
        (measure(&lab, "trace-cmd")?, measure(&lab, "tracer")?);
    table
        .row("Time to reach the command, one guest", ours.0, "s")
        .peer(stock.0)
        .target(Target::RatioAtMost(0.25));
    table
        .row("Time to finish after it", ours.1, "s")
        .peer(stock.1)
        .target(Target::RatioAtMost(0.25));
    table
        .row(format!("Highest rate from a guest with no loss, -b {RING_KB}"), rate, "k/s")
        .peer(stock_rate)
        .target(Target::RatioAtLeast(1.0));
    use_agents(&lab, "tracer", 4)?;
    let four = times(&lab, "tracer", 4)?;
    table
        .row("Time to reach the command, four guests beside one", four.0, "s")
        .peer(ours.0)
        .target(Target::RatioAtMost(2.0));
    table
        .row("Time to finish, four guests beside one", four.1, "s")
        .peer(ours.1)
        .target(Target::RatioAtMost(2.0));
    table.note("In the emulated lab, whose guests share two CPUs. The peer is trace-cmd 3.4 on both sides, or tracer with one guest.");
    Ok(())
}
