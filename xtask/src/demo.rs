//! `cargo xtask demo`: asks why a real guest in the lab is slow, and then records both kernels.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::cargo::{Profile, Programs, workspace};
use crate::lab::{Config, Lab};
use crate::plants;

/// The name of the task that takes the guest's CPU.
pub const NEIGHBOUR: &str = "noisy-neighbour";
/// How many lines of the merged report are shown.
const EXCERPT: usize = 14;

/// Sets up the lab, finds a noisy neighbour, and records its host and its guest.
#[derive(clap::Args)]
pub struct Args {
    /// Use hardware virtualisation, which must allow nesting
    #[arg(long)]
    kvm: bool,
    /// Where to keep the recordings
    #[arg(long, value_name = "DIR", default_value_os_t = workspace().join("target/demo"))]
    out: PathBuf,
}

/// Runs the task.
pub fn run(args: Args) -> Result<()> {
    println!("Building tracer and starting the lab. The first time, this takes about ten minutes.");
    let programs = Programs::build(Profile { dev: true })?;
    let lab = Lab::start(Config { kvm: args.kvm, ..Config::default() }, &programs)?;
    perform(&lab, &mut io::stdout())?;

    fs::create_dir_all(&args.out)?;
    for name in ["why.dat", "trace.dat", "trace-vm1.dat"] {
        fs::copy(lab.fetch(name)?, args.out.join(name))?;
    }
    let (out, tracer) = (args.out.display(), programs.tracer.display());
    println!("\nThe recordings are in {out}. KernelShark opens them, and so does {tracer}.");
    Ok(())
}

/// Plays the demo in `lab`, and tells it to `audience`.
pub fn perform(lab: &Lab, audience: &mut dyn Write) -> Result<()> {
    let mut stage = Stage { lab, audience };
    plants::install(lab)?;
    let plant = |script: &str| {
        lab.run(&format!("export CULPRIT={NEIGHBOUR}; . /opt/lab/plants.sh; {script}"))
    };
    plant("settle; busy 0")?;
    stage.say("The lab is a KVM host with one busy guest, vm1. Nothing of ours runs in there.")?;
    stage.show("tracer why --for 2")?;

    stage.say("Now a task on the host is planted on the CPU of a vCPU.")?;
    plant("spawn neighbour /usr/local/bin/taskset -c 1 $(named cpu-hog)")?;
    let answer = stage.show("tracer why --for 2")?;
    ensure!(answer.contains(NEIGHBOUR), "the planted task, {NEIGHBOUR}, was not named");
    lab.run("signal neighbour TERM; in_guest 1 signal busy0 TERM")?;

    stage.say("With an agent in the guest, one command on the host records both kernels.")?;
    lab.run("start_agent 1")?;
    writeln!(stage.audience, "guest$ tracer agent")?;
    lab.guest_run(1, "spawn work cyclictest -q -i 20000")?;
    stage.show("tracer record -A vm1 sleep 2")?;

    stage
        .say("The two files make one time line. Here the host enters the guest, and leaves it.")?;
    stage.show_part("tracer report trace.dat trace-vm1.dat", around_a_guest_event)?;

    stage.say("If the clocks are tied well, no guest event lies outside its vCPU's turns.")?;
    stage.show("tracer check trace.dat trace-vm1.dat").map(drop)
}

struct Stage<'a> {
    lab: &'a Lab,
    audience: &'a mut dyn Write,
}

impl Stage<'_> {
    fn say(&mut self, text: &str) -> Result<()> {
        Ok(writeln!(self.audience, "\n# {text}")?)
    }

    fn show(&mut self, command: &str) -> Result<String> {
        self.show_part(command, |all| Ok(all.into()))
    }

    /// Runs `command` on the host, and shows and returns what `cut` leaves of its output.
    fn show_part(&mut self, command: &str, cut: fn(&str) -> Result<String>) -> Result<String> {
        writeln!(self.audience, "host$ {command}")?;
        // The other two CPUs are the vCPUs'.
        let text = cut(&self.lab.run(&format!("taskset -c 0 {command} 2>&1"))?)?;
        write!(self.audience, "{text}")?;
        Ok(text)
    }
}

/// The lines of a merged report around a switch of the guest to its workload: the first that has
/// both an entry and an exit near it, or else the first of all.
fn around_a_guest_event(report: &str) -> Result<String> {
    let lines: Vec<_> = report.lines().collect();
    let is_switch = |line: &str| line.contains("sched_switch") && line.contains("> cyclictest");
    let has = |part: &[&str], event: &str| part.iter().any(|line| line.contains(event));
    let shown = lines
        .windows(EXCERPT)
        .filter(|part| is_switch(part[EXCERPT / 2]))
        .min_by_key(|part| !(has(part, "kvm_entry:") && has(part, "kvm_exit:")))
        .context("the guest's events are missing")?;
    let excerpt: String = shown.iter().map(|line| format!("{line}\n")).collect();
    Ok(format!("...\n{excerpt}... ({} lines in all)\n", lines.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_excerpt_passes_over_a_switch_with_no_entry_near_it() {
        let filler = "other\n".repeat(EXCERPT);
        let switch = |from| format!("sched_switch: {from} ==> cyclictest\n");
        let (first, second) = (switch("first"), switch("second"));
        let report =
            format!("{filler}{first}kvm_exit:\n{filler}kvm_entry:\n{second}kvm_exit:\n{filler}");
        let excerpt = around_a_guest_event(&report).unwrap();
        assert!(excerpt.contains(&second) && !excerpt.contains(&first), "{excerpt}");
    }
}
