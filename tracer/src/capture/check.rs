//! Holds a plan against this machine, without changing it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use crate::base::clock::Clock;
use crate::container::{self, Container};
use crate::kernel::tracefs::{Claim, Control, Instance, Journal, Tracefs};
use crate::kernel::{starvation, system};
use crate::plan::{self, BufferPlan, EventName, MachinePlan};

/// What the buffers are wanted for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Purpose {
    /// Reading them now, and putting them back afterwards.
    Record,
    /// Setting them up afresh, and leaving them so.
    Start,
    /// Changing only what the plan names.
    Set,
    /// Reading what somebody else has left in them.
    Extract,
}

/// A plan that fits this machine, whose buffers are reserved for it.
pub(crate) struct Checked {
    pub(super) tracefs: Tracefs,
    pub(super) plan: MachinePlan,
    pub(super) purpose: Purpose,
    pub(super) buffers: Vec<CheckedBuffer>,
    pub(super) claims: Vec<Claim>,
    /// Every event of the machine.
    pub(super) known: Vec<EventName>,
    /// Rings that no flag sizes do not grow beyond this many bytes together.
    pub(crate) room: u64,
}

pub(super) struct CheckedBuffer {
    pub(super) plan: BufferPlan,
    pub(super) instance: Instance,
    pub(super) container: Option<Container>,
    /// For each `-e` of the plan, the events that it stands for.
    pub(super) selections: Vec<Vec<EventName>>,
    /// The events of `--stop-on`, with their filters.
    pub(super) stops: BTreeMap<EventName, Option<String>>,
}

impl CheckedBuffer {
    /// The events that the `-e` flags leave switched on, or off.
    pub(super) fn switched(&self, on: bool) -> BTreeSet<&EventName> {
        let mut last = BTreeMap::new();
        for (choice, events) in self.plan.events.iter().zip(&self.selections) {
            last.extend(events.iter().map(|event| (event, !choice.exclude)));
        }
        last.into_iter().filter(|&(_, state)| state == on).map(|(event, _)| event).collect()
    }

    /// Whether a trigger or a function command can enable events that no flag has named.
    pub(super) fn may_enable_more(&self) -> bool {
        let triggers = self.plan.events.iter().flat_map(|choice| &choice.triggers);
        triggers.chain(&self.plan.functions).any(|text| text.contains("enable_event"))
    }
}

impl Checked {
    pub(crate) fn new(plan: &MachinePlan, purpose: Purpose) -> Result<Self> {
        let tracefs = Tracefs::find()?;
        starvation::ensure_none()?;
        // Undoing a killed flight recording would empty its rings.
        if purpose != Purpose::Extract {
            Journal::recover()?;
        }
        let known = tracefs.events()?;
        let mut checked = Self {
            tracefs,
            plan: plan.clone(),
            purpose,
            buffers: Vec::new(),
            claims: Vec::new(),
            known,
            room: u64::MAX,
        };
        for buffer in &plan.buffers {
            let buffer = checked.check(buffer)?;
            let name = buffer.instance.name();
            ensure!(
                checked.buffers.iter().all(|other| other.instance.name() != name),
                "two parts of the command line lead to the instance {name}: join them"
            );
            checked.buffers.push(buffer);
        }
        // `set` is for changing a recording that is under way, too.
        if purpose == Purpose::Set {
            return Ok(checked);
        }
        for buffer in &checked.buffers {
            checked.claims.push(buffer.instance.claim()?);
            if purpose == Purpose::Record && !plan.continues {
                buffer.instance.ensure_free()?;
            }
        }
        Ok(checked)
    }

    /// Gives this clock to the buffers that have none of their own.
    pub(crate) fn default_clock(&mut self, clock: &Clock) {
        for buffer in &mut self.buffers {
            buffer.plan.clock.get_or_insert_with(|| clock.clone());
        }
    }

    /// The buffer whose clock counts if no flag names one.
    pub(crate) fn leading(&self) -> Instance {
        let first = self.buffers.first().map(|buffer| buffer.instance.clone());
        first.filter(Instance::exists).unwrap_or_else(|| self.tracefs.top())
    }

    pub(crate) fn tracefs(&self) -> &Tracefs {
        &self.tracefs
    }

    fn check(&self, plan: &BufferPlan) -> Result<CheckedBuffer> {
        let top = self.tracefs.top();
        let container = plan.container.as_deref().map(container::find).transpose()?;
        let name = container.as_ref().map_or(plan.name.clone(), Container::instance_name);
        if let Some(tracer) = &plan.tracer {
            one_of("tracer", tracer, &top.words(&Control::ALL_TRACERS)?)?;
        }
        if let Some(clock) = &plan.clock {
            let known: Vec<_> = top.clocks()?.into_iter().map(String::from).collect();
            one_of("clock", clock.name(), &known)?;
        }
        if let Some(option) = plan.options.iter().find(|option| top.find_option(option).is_none()) {
            bail!("there is no trace option \"{option}\": `tracer list -o` shows them");
        }
        ensure!(
            plan.pids.is_empty() || system::has_global_pids(),
            "ftrace does not know the pids of this pid namespace: run tracer in the host's"
        );
        if let Some(pid) = plan.pids.iter().find(|&&pid| !system::is_alive(pid)) {
            bail!("-P {pid}: there is no such task");
        }
        let mut selections = Vec::new();
        for choice in &plan.events {
            selections
                .push(self.select(&choice.pattern, choice.optional || self.plan.ignore_missing)?);
        }
        let mut stops = BTreeMap::new();
        for stop in &plan.stop_on {
            for event in self.select(&stop.pattern, false)? {
                // An event can have only one trigger of a kind.
                let filter = match (stops.remove(&event), stop.filter.clone()) {
                    (None, filter) => filter,
                    (Some(Some(old)), Some(new)) => Some(format!("({old}) || ({new})")),
                    _ => None,
                };
                stops.insert(event, filter);
            }
        }
        let instance = self.tracefs.instance(&name)?;
        Ok(CheckedBuffer { plan: plan.clone(), instance, container, selections, stops })
    }

    fn select(&self, patterns: &str, may_be_missing: bool) -> Result<Vec<EventName>> {
        // Markers cannot be switched, so the kernel does not list them. They do take triggers.
        let marker = [EventName { system: "ftrace".into(), event: "print".into() }];
        let mut events = Vec::new();
        for pattern in patterns.split(',').map(str::trim) {
            let found = plan::select_some(pattern, &self.known)
                .or_else(|error| plan::select_some(pattern, &marker).or(Err(error)));
            match found {
                Ok(found) => events.extend(found.into_iter().cloned()),
                Err(_) if may_be_missing => {}
                Err(error) => return Err(error),
            }
        }
        Ok(events)
    }
}

fn one_of(kind: &str, wanted: &str, known: &[String]) -> Result<()> {
    ensure!(
        known.iter().any(|name| name == wanted),
        "there is no {kind} \"{wanted}\": this kernel has {}",
        known.join(", ")
    );
    Ok(())
}
