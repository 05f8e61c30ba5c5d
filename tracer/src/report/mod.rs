//! Events as text, byte for byte as trace-cmd 3.4 prints them wherever that is right, or as JSON.
//!
//! All that depends only on the kind of event, the task or the CPU is prepared when that is first
//! met. Printing a line then comes down to copying those pieces and converting numbers.

mod body;
mod hist;
mod json;
mod line;
mod names;
mod parallel;
mod plugins;
mod profile;
mod select;
mod stack;
mod style;
mod tasks;
mod wakeups;

pub(crate) use hist::write_histogram;
pub(crate) use json::put_fields;
pub(crate) use profile::{Profile, ProfileOptions};
pub(crate) use select::{Criteria, Rule, Selection};
pub(crate) use style::{PluginOptions, Style, escape_for_terminal};

use body::{EventPrinter, PrintState};
use line::{LaneColumns, Prefixes, TimeColumn};
use names::MachineNames;
use wakeups::Wakeups;

use crate::base::ids::{BufferIndex, MachineIndex, Pid};
use crate::base::slot;
use crate::format::dat::StoredBuffer;
use crate::format::event::Integer;
use crate::format::print::out::Out;
use crate::timeline::{Event, Machine, Recording};

/// Turns the events of one recording into lines.
pub(crate) struct Printer<'a> {
    style: Style,
    prefixes: Prefixes,
    /// By machine, then by event id.
    kinds: Vec<Vec<Option<Box<EventPrinter<'a>>>>>,
    /// By [`Event::lane`].
    lanes: Vec<Option<LaneColumns>>,
    shared: PrintState<'a>,
    time: TimeColumn,
    /// By machine. Empty unless the style asks for them.
    wakeups: Vec<Wakeups>,
}

impl<'a> Printer<'a> {
    pub(crate) fn new(recording: &'a Recording, style: Style) -> Self {
        let machines = recording.machines();
        let names = machines.iter().map(|machine| MachineNames::new(machine, style.latency));
        Self {
            prefixes: Prefixes::new(machines),
            kinds: machines.iter().map(|_| Vec::new()).collect(),
            lanes: Vec::new(),
            shared: PrintState::new(recording, names.collect()),
            time: TimeColumn::new(&style),
            wakeups: machines.iter().filter(|_| style.wakeups).map(Wakeups::new).collect(),
            style,
        }
    }

    /// Appends the `cpus=` line that a report starts with for each machine.
    pub(crate) fn header(&self, machine: MachineIndex, out: &mut Vec<u8>) {
        let start = out.len();
        out.put(self.prefixes.of_header(machine));
        out.put(format!("cpus={}\n", self.shared.recording.machines()[machine].cpus()));
        self.guard(out, start);
    }

    /// Gives a task a name for the lines to come, in place of any that it had.
    pub(crate) fn learn(&mut self, machine: MachineIndex, pid: Pid, name: &[u8]) {
        self.shared.names[machine].rename(pid, name);
    }

    /// Appends the event's lines. The exit of a function that was shown as a leaf has none.
    #[inline]
    pub(crate) fn print(&mut self, event: &Event<'_>, out: &mut Vec<u8>) {
        let (machine, id, start) = (event.machine_id(), event.id(), out.len());
        let kind = slot(&mut self.kinds[machine], id.into()).get_or_insert_with(|| {
            Box::new(EventPrinter::new(&self.shared.names[machine], id, &self.style))
        });
        if kind.ends_call && self.shared.was_leaf(event) {
            return;
        }
        let lane = slot(&mut self.lanes, event.lane())
            .get_or_insert_with(|| LaneColumns::new(event, &self.prefixes, &self.style));
        if self.style.json {
            (kind.body)(&mut self.shared, event, out);
            let text = out.split_off(start);
            let text = text.strip_suffix(b"\n").unwrap_or(&text);
            return json::write(event, lane, &self.shared.names[machine], text, out);
        }
        lane.write(event, &self.shared.names[machine], out);
        self.time.write(event.time(), lane, out);
        out.put_snippet(&kind.label);
        (kind.body)(&mut self.shared, event, out);
        out.pop_if(|last| *last == b'\n');
        if let Some(wakeups) = self.wakeups.get_mut(machine.get()) {
            wakeups.note(event, out);
        }
        out.push(b'\n');
        self.guard(out, start);
    }

    /// Whether an event has to be printed in its turn, by the printer that has had all such.
    #[inline]
    fn depends_on_order(&self, event: &Event<'_>) -> bool {
        let machine = event.machine_id();
        let Some(Some(kind)) = self.kinds[machine].get(usize::from(event.id())) else {
            return true;
        };
        let is_new = |field: &Integer| {
            let pid = field.read(event.payload());
            pid.is_none_or(|pid| self.shared.names[machine].would_learn(Pid(pid as i32)))
        };
        kind.has_context || kind.named_tasks.iter().any(is_new)
    }

    /// Appends what follows the last event.
    pub(crate) fn footer(&self, out: &mut Vec<u8>) {
        let (start, machines) = (out.len(), self.shared.recording.machines());
        for (wakeups, machine) in self.wakeups.iter().zip(machines) {
            wakeups.summary(Some(machine).filter(|_| machines.len() > 1), out);
        }
        self.guard(out, start);
    }

    #[inline]
    fn guard(&self, out: &mut Vec<u8>, start: usize) {
        if self.style.terminal {
            escape_for_terminal(out, start);
        }
    }
}

/// Names a buffer above a summary of it, unless it has no events or no other has any.
fn put_heading(
    machines: &[Machine],
    machine: MachineIndex,
    buffer: BufferIndex,
    out: &mut Vec<u8>,
) {
    let has_events = |buffer: &StoredBuffer| buffer.cpus().next().is_some();
    let all = machines.iter().flat_map(Machine::buffers).filter(|buffer| has_events(buffer));
    let (name, buffer) = (machines[machine].name(), &machines[machine].buffers()[buffer]);
    if has_events(buffer) && all.count() > 1 {
        let slash = if buffer.name.is_empty() { "" } else { "/" };
        out.put(format!("\n=== {name}{slash}{} ===\n", buffer.name));
    }
}

#[cfg(test)]
mod tests;
