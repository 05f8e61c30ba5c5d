//! Causes to plant in the lab, for the tests and the scoreboard of `tracer why`.
//!
//! `scripts/plants.sh` has each one's mechanism, and measures the time that it costs the guest.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab::Lab;

/// How far a finding's time may be from the truth.
pub const TOLERANCE: f64 = 0.2;

/// One way to slow a VM down.
#[derive(Clone, Copy, Debug)]
pub struct Plant {
    /// What its functions in the script begin with.
    pub name: &'static str,
    /// The id of the finding that it must give.
    pub cause: &'static str,
    /// A field of that finding's culprit, and its value. `$` stands for the culprit's own name.
    pub culprit: Option<(&'static str, &'static str)>,
    /// The causes that truly come with it.
    pub side_effects: &'static [&'static str],
    /// The VM that suffers.
    pub vm: &'static str,
    /// Whether it needs a host of two NUMA nodes.
    pub needs_numa: bool,
}

const fn plant(
    name: &'static str,
    cause: &'static str,
    culprit: (&'static str, &'static str),
) -> Plant {
    let culprit = if culprit.0.is_empty() { None } else { Some(culprit) };
    Plant { name, cause, culprit, side_effects: &[], vm: "vm1", needs_numa: false }
}

/// A guest that does nothing, keeps its CPUs busy, or uses a fast disk and its network.
pub const HEALTHY: [&str; 3] = ["idle", "working", "fast_disk"];

/// x86's names for some interrupts, and how those of arm64 end.
const ARM_INTERRUPTS: [(&str, &str); 2] =
    [("local_timer", " arch_timer"), ("call_function_single", " IPI")];

const NOBODY: (&str, &str) = ("", "");
/// The lab's own commands and files reach the guest through the main loop.
const USES_MAIN_LOOP: &[&str] = &["disk.backend", "net.backend"];
/// The guest touches new memory, and the main loop has to wait for some too.
const LACKS_MEMORY: &[&str] = &["memory.first_touch", "disk.backend", "net.backend"];

/// The other vCPU's fault may spin on a lock that the scan holds, which no event shows.
const SPINS_ON_A_LOCK: &[&str] = &["unknown"];

/// Every plant.
#[rustfmt::skip]
pub const PLANTS: [Plant; 29] = [
    plant("host_task", "cpu.host_task", ("comm", "$")),
    plant("other_vm", "cpu.other_vm", ("vm", "$")),
    plant("own_vm", "cpu.own_vm", ("vm", "vm1")),
    plant("cpu_limit", "cpu.limit", ("cgroup", "/$")),
    plant("host_timers", "cpu.interrupt", ("subject", "local_timer")),
    plant("ipis", "cpu.interrupt", ("subject", "call_function_single")),
    plant("monitor_stop", "vm.paused", NOBODY),
    plant("signal_stop", "vm.paused", ("subject", "signal")),
    plant("first_touch", "memory.first_touch", NOBODY),
    plant("zram", "memory.swap", ("device", "/dev/zram0")),
    plant("swap_disk", "memory.swap", ("device", "/dev/sda")),
    Plant { vm: "small", ..plant("file", "memory.file", ("subject", "/dev/sda")) },
    Plant { vm: "small", ..plant("userfault", "memory.userfault", ("comm", "handler")) },
    Plant { side_effects: LACKS_MEMORY, ..plant("memory_limit", "memory.limit", ("cgroup", "/$")) },
    Plant { side_effects: LACKS_MEMORY, ..plant("reclaim", "memory.reclaim", NOBODY) },
    plant("ksm", "memory.ksm", ("comm", "ksmd")),
    Plant { needs_numa: true, side_effects: SPINS_ON_A_LOCK, ..plant("numa", "memory.numa", NOBODY) },
    plant("dirty_log", "memory.dirty_log", ("subject", "migration thread")),
    Plant { side_effects: USES_MAIN_LOOP, ..plant("global_lock", "vmm.lock", ("subject", "main loop")) },
    Plant { vm: "small", ..plant("slow_device", "vmm.slow", ("subject", "port 0x80")) },
    plant("storm", "exits.storm", ("subject", "port 0x71")),
    plant("slow_disk", "disk.device", ("device", "sda")),
    plant("io_limit", "disk.limit", ("cgroup", "/$")),
    plant("starved_io_thread", "disk.backend", ("comm", "$")),
    Plant { side_effects: USES_MAIN_LOOP, ..plant("starved_main_loop", "disk.backend", ("comm", "$")) },
    plant("starved_vhost", "net.backend", ("comm", "$")),
    plant("guest_task", "guest.task", ("comm", "$")),
    plant("guest_timers", "guest.interrupt", ("subject", "local_timer")),
    Plant { side_effects: &["cpu.host_task"], ..plant("lock_holder", "guest.lock_holder", ("subject", "vm1/1")) },
];

impl Plant {
    /// The plant of this name.
    pub fn named(name: &str) -> Result<Self> {
        PLANTS
            .into_iter()
            .find(|plant| plant.name == name)
            .with_context(|| format!("no plant is called {name}"))
    }

    /// Whether only the guest's agent can show it.
    pub fn needs_agent(&self) -> bool {
        matches!(self.cause, "guest.task" | "guest.interrupt")
    }
}

/// What goes on during one run of `tracer why`.
#[derive(Clone, Debug)]
pub struct Scene {
    /// They take turns. With none, the VM is healthy.
    pub plants: Vec<Plant>,
    /// For about how long each goes on.
    pub millis: u32,
    /// The name of a culprit that can have any.
    pub culprit: String,
    /// What a healthy guest does: one of [`HEALTHY`].
    pub healthy: &'static str,
    /// Whether the guest runs its agent.
    pub has_agent: bool,
    /// Whether the host has other work, which does the VM no harm.
    pub has_innocent_load: bool,
}

/// What `tracer why` said of a scene, and the truth.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Its JSON.
    pub answer: Value,
    /// The nanoseconds that each plant cost.
    pub truths: Vec<u64>,
}

/// Gives a lab the plants' functions, in `/opt/lab/plants.sh`, and the modules for its devices.
pub fn install(lab: &Lab) -> Result<()> {
    lab.add_files(&[
        ("devices.sh", include_str!("scripts/devices.sh")),
        ("plants.sh", include_str!("scripts/plants.sh")),
        ("stalls.sh", include_str!("scripts/stalls.sh")),
    ])
}

impl Scene {
    /// These plants alone, at their usual strength.
    pub fn of(plants: Vec<Plant>) -> Self {
        let has_agent = plants.iter().any(Plant::needs_agent);
        Self {
            plants,
            millis: 1500,
            culprit: "culprit".into(),
            healthy: HEALTHY[0],
            has_agent,
            has_innocent_load: false,
        }
    }

    /// Plays it in a fresh lab. The recording stays in `/tmp/why.dat`.
    pub fn play(&self, lab: &Lab) -> Result<Outcome> {
        install(lab)?;
        let healthy = [self.healthy];
        let names: Vec<_> = self.plants.iter().map(|plant| plant.name).collect();
        let names = if names.is_empty() { &healthy[..] } else { &names }.join(" ");
        let output = lab.run(&format!(
            "export MS={} CULPRIT={}; . /opt/lab/plants.sh; settle
             for name in {names}; do ! type ${{name}}_prepare >/dev/null || ${{name}}_prepare >&2; done
             {}
             {}
             taskset -c 0 tracer why {} --json -- sh -ec \\
               '. /opt/lab/plants.sh; for name in {names}; do ${{name}}_run; done >/tmp/truth; : >/tmp/done'
             test -e /tmp/done; echo ---; cat /tmp/truth",
            self.millis,
            self.culprit,
            if self.has_agent { "start_agent 1 >&2" } else { "" },
            if self.has_innocent_load { "innocent_load" } else { "" },
            self.plants.first().map_or("vm1", |plant| plant.vm),
        ))?;
        let (json, truths) = output.split_once("---\n").context("the truth is missing")?;
        let truths: Vec<_> = truths
            .lines()
            .map(str::parse)
            .collect::<Result<_, _>>()
            .with_context(|| truths.to_owned())?;
        ensure!(truths.len() == self.plants.len(), "not one truth for each plant: {truths:?}");
        Ok(Outcome { answer: serde_json::from_str(json)?, truths })
    }

    /// The finding for a plant, if there is one with the right culprit.
    pub fn finding<'a>(&self, plant: &Plant, outcome: &'a Outcome) -> Option<&'a Value> {
        outcome.findings().iter().find(|finding| {
            let is_named = |(field, value): (&str, &str)| {
                let found = finding["culprit"][field].as_str().unwrap_or_default();
                found == value.replace('$', &self.culprit)
                    || ARM_INTERRUPTS.iter().any(|(x86, arm)| value == *x86 && found.ends_with(arm))
            };
            finding["cause"] == plant.cause && plant.culprit.is_none_or(is_named)
        })
    }

    /// Whether a finding is of a plant, or of what truly comes with one.
    pub fn explains(&self, finding: &Value) -> bool {
        let mut causes =
            self.plants.iter().flat_map(|plant| plant.side_effects.iter().chain([&plant.cause]));
        causes.any(|cause| finding["cause"] == *cause)
    }

    /// Whether the first finding is that of the plant that cost most, as far as the truth can tell.
    pub fn is_right_first(&self, outcome: &Outcome) -> bool {
        let most = outcome.truths.iter().max().map_or(0.0, |&most| most as f64);
        let mut largest = self
            .plants
            .iter()
            .zip(&outcome.truths)
            .filter(|(_, truth)| **truth as f64 >= most * (1.0 - 2.0 * TOLERANCE));
        // The wait of a lock's holder is the root of the other's, and at least as long.
        let has_holder = self.plants.iter().any(|plant| plant.name == "lock_holder");
        let first =
            outcome.findings().iter().find(|one| !has_holder || one["cause"] != "cpu.host_task");
        first.is_some() && largest.any(|(plant, _)| first == self.finding(plant, outcome))
    }

    /// How far the time of each plant's finding is from the truth, as a share of that.
    pub fn errors(&self, outcome: &Outcome) -> Vec<f64> {
        let error = |(plant, &truth): (&Plant, &u64)| {
            let found = self.finding(plant, outcome).and_then(|finding| finding["ns"].as_f64());
            found.unwrap_or(0.0) / truth as f64 - 1.0
        };
        self.plants.iter().zip(&outcome.truths).map(error).collect()
    }
}

impl Outcome {
    /// In falling order.
    pub fn findings(&self) -> &[Value] {
        self.answer["findings"].as_array().map_or(&[], Vec::as_slice)
    }

    /// The findings and the truths, on one line.
    pub fn summary(&self) -> String {
        let millis = |ns: u64| ns / 1_000_000;
        let one = |finding: &Value| {
            let ms = millis(finding["ns"].as_u64().unwrap_or(0));
            format!("{} {} {ms} ms", finding["cause"], finding["culprit"]).replace('"', "")
        };
        let truths: Vec<_> = self.truths.iter().map(|&truth| millis(truth)).collect();
        format!(
            "truly {truths:?} ms; found [{}]",
            self.findings().iter().map(one).collect::<Vec<_>>().join(", ")
        )
    }
}
