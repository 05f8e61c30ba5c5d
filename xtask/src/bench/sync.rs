//! The error of each sync method against KVM's true offset, beside stock `ptp`, in the lab.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::measure::median;
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};
use crate::pair::{self, Truth};

/// Each round gives one sample for each of the guest's two CPUs.
const ROUNDS: usize = 20;
const METHODS: [(&str, f64); 3] = [("cpuid", 0.1), ("vsock", 0.25), ("ptp", 1.0)];
const FLAGS: &str = "-C x86-tsc -o t.dat -e sched:sched_process_exec --tsync-interval 1";
const GUEST: &str = "-A vm1@3 -e sched:sched_process_exec --compression none";

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    for (load, busy) in [("idle", false), ("busy", true)] {
        let lab = Lab::start(Config::default(), programs)?;
        lab.set_timeout(Duration::from_secs(900));
        let truth = pair::truth(&lab, 1)?;
        let mhz = lab.run("awk '/MHz/ { print $NF; exit }' /proc/cpuinfo")?;
        let mhz: f64 = mhz.trim().parse().context("the host does not say how fast its TSC is")?;
        lab.run("start_agent 1; start_agent 1 trace-cmd agent -p 824")?;
        if busy {
            lab.guest_run(1, "spawn hog0 taskset -c 0 cpu-hog; spawn hog1 taskset -c 1 cpu-hog")?;
            lab.run("spawn hog cpu-hog")?;
        }
        let stock = median(stock_errors(&lab, &truth)?) / mhz;
        for (method, most) in METHODS {
            let rounds = our_rounds(&lab, method)?;
            let error = |round: &pair::Round| round.offset.abs_diff(truth[round.cpu].offset);
            let ours = median(rounds.iter().map(|round| error(round) as f64)) / mhz;
            let bound = median(rounds.iter().map(|round| round.bound as f64)) / mhz;
            let held = rounds.iter().filter(|round| error(round) <= round.bound).count();
            let row = table.row(format!("{method}, {load}: median error"), ours, "µs");
            row.peer(stock).target(Target::RatioAtMost(most));
            table.row(format!("{method}, {load}: median bound"), bound, "µs");
            let measure = format!("{method}, {load}: truth inside the bound, of {}", rounds.len());
            let share = 100.0 * held as f64 / rounds.len() as f64;
            table.row(measure, share, "%").target(Target::AtLeast(100.0));
        }
    }
    table.note(
        "In the emulated lab, with x86-tsc over vsock and 2 vCPUs. The peer is trace-cmd 3.4's ptp \
         on both sides. Busy is one spinning task on each guest CPU and one on the host.",
    );
    Ok(())
}

fn our_rounds(lab: &Lab, method: &str) -> Result<Vec<pair::Round>> {
    let said = lab.run(&format!(
        "spawn ours tracer record --verbose --tsync {method} {FLAGS} {GUEST}
         PATIENCE=600 wait_for grep -q 'round {ROUNDS},' ours.log
         signal ours INT; await ours; cat ours.log"
    ))?;
    let rounds = pair::rounds(&said, "vm1");
    ensure!(rounds.len() >= ROUNDS, "too few rounds: {said}");
    Ok(rounds)
}

/// In cycles. Stock says nothing of its rounds, so it records for as long as some take.
fn stock_errors(lab: &Lab, truth: &[Truth]) -> Result<Vec<f64>> {
    let (mut errors, mut seconds) = (Vec::new(), 10);
    let guest = GUEST.replace("@3", "@3:824");
    while errors.len() < ROUNDS * truth.len() {
        let prefix = pair::WITHOUT_KVM_SYNC;
        lab.run(&format!(
            "{prefix} trace-cmd record --notimeout {FLAGS} {guest} sleep {seconds}; cp t-vm1.dat /out/"
        ))?;
        let offsets = pair::offsets(&lab.native, "t-vm1.dat")?;
        for (offsets, vcpu) in offsets.iter().zip(truth) {
            errors.extend(offsets.iter().map(|offset| offset.abs_diff(vcpu.offset) as f64));
        }
        let missing = ROUNDS.saturating_sub(errors.len() / truth.len());
        seconds = seconds * missing / offsets[0].len().saturating_sub(2).max(1) + 1;
    }
    ensure!(errors.iter().any(|&error| error > 0.0), "stock used kvm after all");
    Ok(errors)
}
