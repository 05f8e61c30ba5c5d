//! Sets the machine up as a checked plan says.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use anyhow::{Context, Result, anyhow};
use log::debug;

use super::check::{Checked, CheckedBuffer, Purpose};
use super::ring_size::{KERNEL_DEFAULT_KB, RingBudget};
use super::{Capture, hotplug};
use crate::base::ids::{Cpu, Pid};
use crate::container::{self, Follower};
use crate::kernel::tracefs::{Control, Instance, Journal, NameTable, Settings, Tracefs, cpu_mask};
use crate::kernel::{sched, system};
use crate::plan::{BufferPlan, Detail, EventChoice, EventName, FunctionTracing, MachinePlan};

/// Readers wake when a ring is this full, in percent. The rest is their time to get there.
const WAKE_AT: &str = "20";

impl Checked {
    /// Sets the buffers up. `command` is the task of `-F`. Only `set` leaves them running.
    pub(crate) fn apply(self, command: Option<Pid>) -> Result<Capture> {
        let Self { tracefs, plan, purpose, buffers, claims, known, room } = self;
        let top = tracefs.top();
        let mut capture = Capture::new(tracefs, plan, buffers, claims, Journal::open()?)?;
        let probes = capture.define_probes(purpose);
        // Enlarging the table of names empties it, for whoever else is tracing too.
        let enlarge = purpose == Purpose::Record
            && capture.plan.detail != Detail::Causes
            && !capture.plan.continues;
        let size = capture.plan.cmdlines_size;
        // A recording that never ends must not keep all others from doing so.
        if capture.plan.detail != Detail::Stalls {
            capture.name_table = Some(NameTable::join(&capture.tracefs, size, enlarge)?);
        }
        // The events in the rings may have been disabled since.
        capture.plan.all_formats |= capture.plan.continues;
        let Capture { followers, journal, buffers, cpus, warnings, tracefs, plan: machine, .. } =
            &mut capture;
        let settings = Settings { instance: &top, journal };
        warnings.extend(switch_ftrace(settings, machine.function_tracing)?);
        let rings =
            (buffers.len() * sched::online_cpus().map_or(cpus.len(), |all| all.len())) as u64;
        let budget = RingBudget { available_memory: system::available_memory(), room, rings };
        for buffer in buffers.iter() {
            let instance = &buffer.instance;
            if buffer.plan.remove {
                instance.remove()?;
                continue;
            }
            if !instance.exists() {
                journal.create(instance)?;
            }
            let mut setup = BufferSetup {
                settings: Settings { instance, journal },
                buffer,
                machine,
                purpose,
                warnings,
            };
            setup.begin(&known)?;
            // What the kernel may refuse comes before what empties the buffer.
            setup.filters_and_triggers()?;
            setup.functions(tracefs)?;
            setup.ring(cpus, budget)?;
            followers.extend(setup.tasks(command)?);
            setup.tracer_and_options(&top)?;
            setup.events(&known)?;
            if setup.is_afresh() {
                instance.clear()?;
            }
        }
        capture.enable_probes(&probes, command);
        capture.journal.note_settings()?;
        Ok(capture)
    }

    /// Readies the buffers for `extract`: stopped, and otherwise as somebody else set them up.
    pub(crate) fn stop_for_reading(self) -> Result<Capture> {
        let Self { tracefs, mut plan, mut buffers, claims, .. } = self;
        let mut journal = Journal::open()?;
        let from_snapshot = plan.from_snapshot;
        for CheckedBuffer { instance, plan, .. } in &mut buffers {
            anyhow::ensure!(instance.exists(), "{instance} does not exist: see `tracer list -B`");
            if from_snapshot {
                instance.ensure_snapshot()?;
                continue;
            }
            Settings { instance, journal: &mut journal }.set(&Control::SWITCH, "0")?;
            plan.tracer = Some(instance.setting(&Control::TRACER)?);
        }
        // The events in the rings may have been disabled since.
        plan.all_formats = true;
        plan.keep = false;
        Capture::new(tracefs, plan, buffers, claims, journal)
    }
}

/// Gives a warning if function tracing has to stay off. Most events do not need it.
fn switch_ftrace(mut top: Settings<'_>, wanted: FunctionTracing) -> Result<Option<String>> {
    let mut set = |value| top.set_if_present(&Control::ftrace_enabled(), value);
    match wanted {
        FunctionTracing::Unchanged | FunctionTracing::Off => Ok(None),
        FunctionTracing::On => {
            Ok(set("1").err().map(|error| format!("no function can be traced: {error:#}")))
        }
        FunctionTracing::OffEverywhere => set("0")
            .map(|()| None)
            .context("-D cannot turn function tracing off, as under a live patch: use -d"),
    }
}

struct BufferSetup<'a> {
    settings: Settings<'a>,
    buffer: &'a CheckedBuffer,
    machine: &'a MachinePlan,
    purpose: Purpose,
    warnings: &'a mut Vec<String>,
}

impl<'a> BufferSetup<'a> {
    fn plan(&self) -> &'a BufferPlan {
        &self.buffer.plan
    }

    /// Whether what the buffer had before is dropped.
    fn is_afresh(&self) -> bool {
        self.purpose != Purpose::Set && !self.machine.continues
    }

    /// Stops the buffer, and clears what earlier users have left in its settings.
    fn begin(&mut self, known: &[EventName]) -> Result<()> {
        if self.purpose == Purpose::Set {
            return Ok(());
        }
        let instance = self.settings.instance;
        self.settings.remember(&Control::SWITCH)?;
        instance.switch(false)?;
        if !self.is_afresh() {
            return self.settings.remember(&Control::EVENTS);
        }
        if instance.is_as_started() {
            self.replace_start()?;
        }
        self.settings.set(&Control::TRACER, "nop")?;
        let stale = instance.enabled_events()?;
        // Whatever the command or a trigger enables later goes at the end too.
        self.settings.remember(&Control::EVENTS)?;
        if !stale.is_empty() {
            instance.write(&Control::EVENTS, "")?;
        }
        let wanted = self.buffer.switched(true);
        let stale = BTreeSet::from_iter(&stale);
        let touched = known.iter().filter(|event| wanted.contains(event) || stale.contains(event));
        self.settings.clear_filters(touched.map(Control::filter))?;
        // Only a tracer heeds the function lists, and reading a long one takes time.
        let mut lists = Control::PID_LISTS.to_vec();
        if self.plan().tracer.is_some() || self.purpose == Purpose::Start {
            lists.extend(Control::FUNCTION_LISTS);
        }
        for file in &lists {
            self.settings.set_if_present(file, "")?;
        }
        Ok(())
    }

    /// The kernel would refuse our triggers beside those of an earlier `tracer start`.
    fn replace_start(&mut self) -> Result<()> {
        let instance = self.settings.instance;
        let choices = self.plan().events.iter().zip(&self.buffer.selections);
        for (_, events) in choices.filter(|(choice, _)| !choice.triggers.is_empty()) {
            instance.remove_triggers(events);
        }
        if self.purpose == Purpose::Record && instance.has_events()? {
            self.warnings
                .push(format!("dropping what an earlier `tracer start` left in {instance}"));
        }
        Ok(())
    }

    fn filters_and_triggers(&mut self) -> Result<()> {
        let choices = || self.buffer.plan.events.iter().zip(&self.buffer.selections);
        let any =
            choices().any(|(choice, _)| choice.filter.is_some() || !choice.triggers.is_empty());
        if (any || !self.buffer.stops.is_empty())
            && self.settings.instance.read(&Control::ERROR_LOG).is_ok_and(|log| log.is_empty())
        {
            // The kernel logs what it refuses.
            self.settings.remember(&Control::ERROR_LOG)?;
        }
        let mut added = BTreeSet::new();
        for (choice, events) in choices() {
            self.filter(choice, events)?;
            for (event, trigger) in
                events.iter().flat_map(|e| choice.triggers.iter().map(move |t| (e, t)))
            {
                // A profile asks for stacks that a flag may have asked for too.
                if !added.insert((event, trigger)) {
                    continue;
                }
                self.settings.add_command(&Control::trigger(event), trigger).map_err(|_| {
                    anyhow!("the kernel refuses the trigger \"{trigger}\" for {event}")
                })?;
            }
        }
        let recorded = self.buffer.switched(true);
        for (event, filter) in &self.buffer.stops {
            // Without a filter the trigger would act before the event is written, and hide it.
            let filter = filter.as_deref().unwrap_or("common_pid >= 0");
            let refusal = || format!("--stop-on: the kernel refuses \"{filter}\" for {event}");
            if !recorded.contains(event) && event.system != "ftrace" {
                self.settings.set_filter(&Control::filter(event), filter).with_context(refusal)?;
            }
            let trigger = format!("traceoff:1 if {filter}");
            self.settings
                .add_command(&Control::trigger(event), &trigger)
                .map_err(|_| anyhow!(refusal()))?;
        }
        Ok(())
    }

    /// A filter for a whole system need not fit each of its events, but it must fit one.
    fn filter(&mut self, choice: &EventChoice, events: &[EventName]) -> Result<()> {
        let Some(filter) = &choice.filter else { return Ok(()) };
        let mut set = |event: &EventName| {
            let outcome = self.settings.set_filter(&Control::filter(event), filter);
            outcome.with_context(|| format!("the filter \"{filter}\" does not fit {event}")).err()
        };
        let mut refusals: Vec<_> = events.iter().filter_map(&mut set).collect();
        match refusals.len() {
            0 => {}
            all if all == events.len() => {
                let (error, pattern) = (refusals.swap_remove(0), &choice.pattern);
                return Err(anyhow!("{error:#}. `tracer list -e {pattern} -F` shows the fields"));
            }
            some => self.warnings.push(format!(
                "{some} events of {} lack the fields of \"{filter}\" and are not filtered",
                choice.pattern
            )),
        }
        Ok(())
    }

    fn functions(&mut self, tracefs: &Tracefs) -> Result<()> {
        let plan = self.plan();
        let graphs = plan.is_top() && plan.tracer.as_deref() == Some("function_graph");
        for (file, names) in [
            (&Control::FUNCTIONS, &plan.functions[..]),
            (&Control::SKIPPED_FUNCTIONS, &plan.skipped_functions),
            (&Control::GRAPH_FUNCTIONS, &plan.graph_functions),
            (&Control::SKIPPED_GRAPH_FUNCTIONS, if graphs { &plan.skipped_functions } else { &[] }),
        ] {
            if !names.is_empty() {
                self.settings.remember(file)?;
                self.settings.instance.write(file, "")?;
            }
            let is_graph =
                [Control::GRAPH_FUNCTIONS, Control::SKIPPED_GRAPH_FUNCTIONS].contains(file);
            let instance = self.settings.instance;
            let append = |name: &String| instance.append(file, &format!("{name}\n"));
            for name in names {
                let added = match name.split_once(":mod:") {
                    // These lists know no modules.
                    Some((pattern, module)) if is_graph => {
                        tracefs.functions_in(module, pattern).and_then(|found| {
                            anyhow::ensure!(!found.is_empty());
                            found.iter().try_for_each(append)
                        })
                    }
                    None if name.contains(':') => self.settings.add_command(file, name),
                    _ => append(name),
                };
                added.map_err(|_| {
                    anyhow!("\"{name}\" matches no function: `tracer list -f` shows them")
                })?;
            }
        }
        if let Some(depth) = plan.graph_depth {
            self.settings.set(&Control::GRAPH_DEPTH, &depth.to_string())?;
        }
        Ok(())
    }

    fn ring(&mut self, cpus: &[Cpu], budget: RingBudget) -> Result<()> {
        let plan = self.plan();
        if let Some(mask) = &plan.cpu_mask {
            // The kernel cannot mask a CPU that has no ring yet. Unmasking it once it has one
            // would leave that ring disabled for good.
            let digits = hotplug::widened(mask, &self.settings.instance.cpus_without_ring()?);
            self.settings.set(&Control::CPU_MASK, &cpu_mask(&digits, cpus.len())).with_context(
                || format!("-M {mask} does not fit this machine's {} CPUs", cpus.len()),
            )?;
        }
        if let Some(kb) = plan.sub_buffer_kb {
            self.settings.remember(&Control::SIZE_KB)?;
            self.settings
                .set(&Control::SUB_BUFFER_KB, &kb.to_string())
                .context("--subbuf-size needs Linux 6.8, and at most 128 pages")?;
        }
        if let Some(kb) = plan.size_kb {
            self.settings.set(&Control::SIZE_KB, &kb.to_string()).with_context(|| {
                format!("no memory for {kb} KiB on each CPU: give a smaller -b")
            })?;
        } else if self.purpose == Purpose::Record && !self.machine.keep && !plan.is_latency() {
            self.enlarge_ring(budget)?;
        }
        if let Some(clock) = &plan.clock {
            self.settings.set(&Control::CLOCK, clock.name())?;
        }
        if self.purpose == Purpose::Record {
            self.settings.set_if_present(&Control::WAKE_PERCENT, WAKE_AT)?;
        }
        Ok(())
    }

    fn enlarge_ring(&mut self, budget: RingBudget) -> Result<()> {
        let now = self.settings.instance.setting(&Control::SIZE_KB)?;
        if now.parse().is_ok_and(|kb| KERNEL_DEFAULT_KB.contains(&kb))
            && let Some(kb) = budget.size_kb(self.machine, self.plan().tracer.is_some())
            && let Err(error) = self.settings.set(&Control::SIZE_KB, &kb.to_string())
        {
            debug!("the rings keep their size: {error:#}");
        }
        Ok(())
    }

    fn tasks(&mut self, command: Option<Pid>) -> Result<Option<Follower>> {
        let (plan, instance) = (self.plan(), self.settings.instance);
        if let Some(container) = &self.buffer.container {
            if self.purpose == Purpose::Record {
                return Follower::start(container, instance, plan.tracer.is_some()).map(Some);
            }
            self.warnings.push(format!(
                "without a recorder, only forks are followed: a task that enters {} later is not traced",
                container
            ));
            return container::seed(container, instance).map(|()| None);
        }
        let pids: Vec<Pid> = plan.pids.iter().copied().chain(command).collect();
        if pids.is_empty() {
            return Ok(None);
        }
        if plan.follow_children {
            self.settings.set(&Control::EVENT_FORK, "1")?;
            self.settings.set_if_present(&Control::FUNCTION_FORK, "1")?;
        }
        self.settings.set(&Control::EVENT_PIDS, &lines(&pids))?;
        self.settings.set_if_present(&Control::FUNCTION_PIDS, &lines(&pids))?;
        Ok(None)
    }

    fn tracer_and_options(&mut self, top: &Instance) -> Result<()> {
        let plan = self.plan();
        let function_trace = match self.machine.function_tracing {
            FunctionTracing::Unchanged => None,
            FunctionTracing::On => Some("1"),
            FunctionTracing::Off | FunctionTracing::OffEverywhere => Some("0"),
        };
        if let Some(value) = function_trace {
            self.settings.set_if_present(&Control::FUNCTION_TRACE, value)?;
        }
        if let Some(tracer) = &plan.tracer {
            let instance = self.settings.instance;
            self.settings
                .set(&Control::TRACER, tracer)
                .with_context(|| format!("{instance} cannot use the {tracer} tracer"))?;
            if plan.is_latency() {
                self.settings.set_if_present(&Control::MAX_LATENCY, "0")?;
            }
        }
        for (file, value) in plan.options.iter().filter_map(|option| top.find_option(option)) {
            self.settings.set(&file, value)?;
        }
        Ok(())
    }

    fn events(&mut self, known: &[EventName]) -> Result<()> {
        let instance = self.settings.instance;
        let mut on = self.buffer.switched(true);
        on.extend(self.buffer.stops.keys());
        let off = if self.is_afresh() { BTreeSet::new() } else { self.buffer.switched(false) };
        for (events, sign) in [(on, ""), (off, "!")] {
            let mut refused = Vec::new();
            let words = abbreviate(&events, known);
            for word in &words {
                refused.extend(instance.append(&Control::EVENTS, &format!("{sign}{word}\n")).err());
            }
            // Of a system, the kernel enables all that it can, and then reports any that it cannot.
            match refused.pop() {
                Some(error) if words.len() == 1 && events.len() == 1 => return Err(error),
                Some(error) => {
                    self.warnings.push(format!("some events could not be enabled: {error:#}"))
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// The fewest words for `set_event` that name `events`: each write walks all events of the kernel.
fn abbreviate(events: &BTreeSet<&EventName>, known: &[EventName]) -> Vec<String> {
    let mut systems: BTreeMap<&str, (Vec<String>, bool)> = BTreeMap::new();
    for event in known {
        let (chosen, partial) = systems.entry(&event.system).or_default();
        if events.contains(event) { chosen.push(event.to_string()) } else { *partial = true }
    }
    let words =
        |(system, (chosen, partial))| if partial { chosen } else { vec![format!("{system}:*")] };
    systems.into_iter().flat_map(words).collect()
}

pub(super) fn lines(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests;
