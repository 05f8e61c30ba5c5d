//! Chooses how each kind of event is printed.

use super::Style;
use super::names::MachineNames;
use super::plugins::{self, CallStack};
use crate::base::slot;
use crate::base::time::Timestamp;
use crate::format::event::{Format, Integer};
use crate::format::filter::NamePattern;
use crate::format::print::out::{Out, Snippet};
use crate::format::print::{PrintProgram, RawProgram};
use crate::timeline::{Event, Recording};

/// Appends what follows an event's name.
pub(super) type Body<'a> = Box<dyn FnMut(&mut PrintState<'a>, &Event<'_>, &mut Vec<u8>) + 'a>;

/// Boxes a [`Body`]. Passing through here also gives a closure's arguments their types.
pub(super) fn body<'a>(
    write: impl FnMut(&mut PrintState<'a>, &Event<'_>, &mut Vec<u8>) + 'a,
) -> Body<'a> {
    Box::new(write)
}

/// What the bodies of all kinds of event read and change.
pub(super) struct PrintState<'a> {
    pub(super) recording: &'a Recording,
    /// By machine.
    pub(super) names: Vec<MachineNames<'a>>,
    /// By lane.
    pub(super) call_stacks: Vec<CallStack<'a>>,
    /// By lane: the time of a function's exit that has been shown together with its entry.
    leaves: Vec<Option<Timestamp>>,
}

impl<'a> PrintState<'a> {
    pub(super) fn new(recording: &'a Recording, names: Vec<MachineNames<'a>>) -> Self {
        Self { recording, names, call_stacks: Vec::new(), leaves: Vec::new() }
    }

    /// The names on the machine of `event`.
    #[inline]
    pub(super) fn of(&self, event: &Event<'_>) -> &MachineNames<'a> {
        &self.names[event.machine_id()]
    }

    #[inline]
    pub(super) fn mark_leaf(&mut self, exit: &Event<'_>) {
        *slot(&mut self.leaves, exit.lane()) = Some(exit.raw_time());
    }

    /// The marked exit may have been filtered out, so this checks that it is the same.
    #[inline]
    pub(super) fn was_leaf(&mut self, exit: &Event<'_>) -> bool {
        self.leaves.get_mut(exit.lane()).and_then(Option::take) == Some(exit.raw_time())
    }
}

/// One kind of event, ready to print.
pub(super) struct EventPrinter<'a> {
    /// The name, with its padding.
    pub(super) label: Snippet,
    pub(super) body: Body<'a>,
    /// Whether this is the exit of a function, in a graph.
    pub(super) ends_call: bool,
    /// Whether its text can depend on the events around it, as a function's indent does.
    pub(super) has_context: bool,
    /// The pids of the tasks whose names it may teach.
    pub(super) named_tasks: Vec<Integer>,
}

impl<'a> EventPrinter<'a> {
    pub(super) fn new(names: &MachineNames<'a>, id: u16, style: &Style) -> Self {
        let label = |name: &str| Snippet::new(format!(" {:22}", format!("{name}: ")));
        let Some(format) = names.machine.format(id) else {
            let body = body(move |_, _, out| out.put(format!("[UNKNOWN EVENT] id={id}")));
            let (ends_call, has_context, named_tasks) = Default::default();
            return Self { label: label("(NULL)"), body, ends_call, has_context, named_tasks };
        };
        let among = |patterns: &[NamePattern]| {
            patterns.iter().any(|name| name.matches(&format.name) || name.matches(&format.system))
        };
        let body = if style.raw || among(&style.raw_events) {
            raw(RawProgram::new(format, names), "")
        } else if among(&style.plain_events) {
            plain(format, names)
        } else {
            plugins::find(format, names, style).unwrap_or_else(|| plain(format, names))
        };
        Self {
            label: label(&format.name),
            body,
            ends_call: format.name == "funcgraph_exit",
            has_context: plugins::has_context(format),
            named_tasks: plugins::named_tasks(format),
        }
    }
}

/// The body that the kernel's own format describes.
pub(super) fn plain<'a>(format: &'a Format, names: &MachineNames<'a>) -> Body<'a> {
    if let Some(body) = plugins::trace_printk(format) {
        return body;
    }
    match PrintProgram::compile(format, names) {
        Ok(program) => {
            body(move |shared, event, out| program.run(event.payload(), shared.of(event), out))
        }
        Err(error) => {
            log::debug!("cannot use the print format of {}: {error}", format.name);
            raw(RawProgram::by_types(format), "[FAILED TO PARSE]")
        }
    }
}

fn raw<'a>(mut fields: RawProgram, mark: &'static str) -> Body<'a> {
    body(move |shared, event, out| {
        out.put(mark);
        fields.run(event.payload(), shared.of(event), out);
    })
}
