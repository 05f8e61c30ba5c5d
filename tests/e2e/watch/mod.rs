//! `tracer watch`, against stalls whose causes and times the scripts know.

mod budgets;
mod guests;
mod monitoring;
mod soak;
mod stalls;
mod top;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::plants::{self, Plant};

use crate::harness::Case;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("causes", stalls::causes).all_kernels(),
        Case::lab("memory", stalls::memory).all_kernels().full(),
        Case::lab("backends", stalls::backends).all_kernels().full(),
        Case::lab("storage", stalls::storage).all_kernels().full(),
        Case::lab("endless", stalls::endless).full(),
        Case::lab("newcomers", stalls::newcomers).guests(0).full(),
        Case::lab("beside_others", stalls::beside_others).full(),
        Case::lab("guests", guests::triggers).all_kernels().full(),
        Case::lab("budgets", budgets::budgets).full(),
        Case::lab("busy_cpu", budgets::busy_cpu).full(),
        Case::lab("monitoring", monitoring::prometheus).full(),
        Case::lab("top", top::columns).all_kernels().full(),
        Case::lab("soak", soak::soak).full(),
    ]
}

/// Those of `stalls.sh`. Each has a plant of the same name, which says what must be found.
const KINDS: [&str; 10] = [
    "host_task",
    "other_vm",
    "cpu_limit",
    "monitor_stop",
    "signal_stop",
    "file",
    "userfault",
    "slow_device",
    "global_lock",
    "starved_io_thread",
];

/// Runs a script that can make stalls of 300 ms.
fn play(lab: &Lab, script: &str) -> Result<String> {
    lab.run(&format!("export MS=300 PATIENCE=30; . /opt/lab/stalls.sh; {script}"))
}

fn prepare(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    play(lab, "prepare_stalls").map(drop)
}

/// Starts the watch on the lab's CPU 0. It saves in `/tmp/saved`.
fn begin(lab: &Lab, flags: &str) -> Result<()> {
    lab.run(&format!(
        "spawn watch /usr/local/bin/taskset -c 0 tracer watch --json --dir saved --metrics 9824 {flags}
         wait_for grep -q -e watching -e error: watch.log
         grep -q watching watch.log || {{ cat watch.log; false; }}"
    ))
    .map(drop)
}

/// Ends it, and gives all that it has told of.
fn end(lab: &Lab) -> Result<Vec<Value>> {
    lab.run("signal watch TERM; await watch || { cat watch.log; false; }")?;
    told(lab)
}

fn told(lab: &Lab) -> Result<Vec<Value>> {
    objects(&lab.run("cat watch.log")?)
}

/// Waits for an incident whose line matches, and gives the first.
fn expect_incident(lab: &Lab, pattern: &str) -> Result<Value> {
    let line = lab.run(&format!(
        "PATIENCE=30 wait_for grep -m 1 '^{{.*{pattern}' watch.log || {{ cat watch.log; false; }}"
    ))?;
    Ok(serde_json::from_str(&line)?)
}

fn objects(text: &str) -> Result<Vec<Value>> {
    text.lines()
        .filter(|line| line.starts_with('{'))
        .map(|line| Ok(serde_json::from_str(line)?))
        .collect()
}

/// The value of the first series that starts so.
fn metric(lab: &Lab, start: &str) -> Result<f64> {
    crate::map::sample(&lab.run("wget -qO- http://127.0.0.1:9824/metrics")?, start)
}

fn millis(nanoseconds: &Value) -> f64 {
    nanoseconds.as_f64().unwrap_or(0.0) / 1e6
}

/// Whether the first finding has the cause and the culprit of a plant.
fn names(incident: &Value, plant: &Plant) -> bool {
    let first = &incident["findings"][0];
    let is_named =
        |(field, value): (&str, &str)| first["culprit"][field] == value.replace('$', "culprit");
    incident["vm"] == plant.vm
        && first["cause"] == plant.cause
        && plant.culprit.is_none_or(is_named)
}

/// A stall that `stall` has made, between two times of the wall clock.
#[derive(Debug)]
struct Planted {
    plant: Plant,
    from: f64,
    to: f64,
}

impl Planted {
    fn all(lines: &str) -> Result<Vec<Self>> {
        let one = |line: &str| {
            let [kind, from, to] = line.split(' ').collect::<Vec<_>>().try_into().ok()?;
            Some(Self {
                plant: Plant::named(kind).ok()?,
                from: from.parse().ok()?,
                to: to.parse().ok()?,
            })
        };
        lines.lines().map(|line| one(line).with_context(|| format!("no stall: {line}"))).collect()
    }

    /// Takes out the incidents of its time. There must be one, which names it and nothing else.
    fn claim(&self, incidents: &mut Vec<Value>) -> Result<Value> {
        let is_its = |incident: &mut Value| {
            incident["time"].as_f64().is_some_and(|time| (self.from..self.to).contains(&time))
        };
        let own: Vec<_> = incidents.extract_if(.., is_its).collect();
        let shown = Value::from(own.clone());
        let [incident] = &own[..] else { anyhow::bail!("{self:?} has the incidents {shown:#}") };
        let is_side_effect = |one: &Value| {
            one["cause"] == self.plant.cause
                || self.plant.side_effects.iter().any(|&cause| one["cause"] == cause)
        };
        let findings = incident["findings"].as_array().context("no findings")?;
        ensure!(
            names(incident, &self.plant) && findings.iter().all(is_side_effect),
            "{self:?} is misnamed: {shown:#}"
        );
        let (stall, found) = (millis(&incident["stall_ns"]), millis(&findings[0]["worst_ns"]));
        ensure!(
            stall.max(found) <= (self.to - self.from) * 1e3,
            "{self:?} is overstated: {shown:#}"
        );
        Ok(incident.clone())
    }
}
