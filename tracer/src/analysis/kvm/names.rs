//! The names of tasks, interrupts and exit reasons, learnt from the events that hold them.

use super::facts::{Irq, Side};
use crate::format::bytes::until_nul;
use crate::format::ids::Pid;
use crate::format::number_map::NumberMap;
use crate::format::print::Symbolic;
use crate::timeline::{Event, Machine};

/// The kernel's own limit, with the NUL.
const TASK_NAME: usize = 16;

/// How many exit reasons, and how many interrupts of a machine, are told apart.
const MOST_NAMES: usize = 4096;

/// What Intel, AMD and arm64 call the exits of a guest that has nothing to do.
const HALTS: [&str; 5] = ["hlt", "idle-halt", "idle_halt", "wfx", "wfi"];

/// An exit reason.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Reason {
    index: u16,
    pub(crate) is_halt: bool,
}

/// The exit reasons that have occurred.
#[derive(Default)]
pub(crate) struct Reasons {
    by_code: NumberMap<u64, Reason>,
    names: Vec<String>,
}

impl Reasons {
    #[inline]
    pub(super) fn learn(&mut self, code: u64, exit: &Event<'_>) -> Reason {
        match self.by_code.get(&code) {
            Some(&reason) => reason,
            None if self.by_code.len() >= MOST_NAMES => self.intern("(other)".into()),
            None => {
                let reason = self.intern(reason_name(code, exit));
                self.by_code.insert(code, reason);
                reason
            }
        }
    }

    fn intern(&mut self, name: String) -> Reason {
        let is_halt = HALTS.iter().any(|halt| halt.eq_ignore_ascii_case(&name));
        let index = self.names.iter().rposition(|known| *known == name).unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        });
        Reason { index: index as u16, is_halt }
    }

    pub(crate) fn name(&self, reason: Reason) -> &str {
        &self.names[usize::from(reason.index)]
    }
}

/// arm64 has a kind of exit in `ret`, and a class in `esr_ec` only for a trap.
#[cold]
fn reason_name(code: u64, exit: &Event<'_>) -> String {
    symbolic(exit, "ret")
        .filter(|kind| kind != "TRAP")
        .or_else(|| symbolic(exit, "exit_reason"))
        .or_else(|| symbolic(exit, "esr_ec"))
        .unwrap_or_else(|| format!("{:#x}", code as u32))
}

/// What the event's own format calls the value of a field.
fn symbolic(event: &Event<'_>, field: &str) -> Option<String> {
    Some(Symbolic::new(event.format()?, field)?.name(event.payload())?.to_owned())
}

/// One machine's tasks and interrupts.
pub(crate) struct Names<'a> {
    machine: &'a Machine,
    /// Each with whether it has been switched in since, and so may have renamed itself.
    tasks: NumberMap<Pid, ([u8; TASK_NAME], bool)>,
    irqs: NumberMap<Irq, String>,
}

impl<'a> Names<'a> {
    pub(super) fn new(machine: &'a Machine) -> Self {
        Self { machine, tasks: NumberMap::default(), irqs: NumberMap::default() }
    }

    #[inline]
    pub(super) fn learn_task(&mut self, Side { pid, name }: Side<'_>, runs: bool) {
        if pid != Pid(0) {
            let (mut padded, length) = ([0; TASK_NAME], name.len().min(TASK_NAME));
            padded[..length].copy_from_slice(&name[..length]);
            self.tasks.insert(pid, (padded, runs));
        }
    }

    #[inline]
    pub(super) fn learn_irq(&mut self, irq: Irq, device: &[u8], entry: &Event<'_>) {
        if self.irqs.len() < MOST_NAMES {
            self.irqs.entry(irq).or_insert_with(|| match irq {
                Irq::Device(number) => format!("irq {number} {}", String::from_utf8_lossy(device)),
                Irq::Vector(_) => entry.name().trim_end_matches("_entry").into(),
                Irq::Soft(number) => {
                    format!("softirq {}", symbolic(entry, "vec").unwrap_or(number.to_string()))
                }
            });
        }
    }

    /// The name that the task had when it last left a CPU, or else in the file's table.
    pub(crate) fn task(&self, pid: Pid) -> String {
        let name = match (self.tasks.get(&pid), self.machine.task_name(pid)) {
            (Some((name, false)), _) | (Some((name, true)), None) => until_nul(name),
            (_, stored) => stored.unwrap_or(b"<...>"),
        };
        String::from_utf8_lossy(name).into()
    }

    pub(crate) fn irq(&self, irq: Irq) -> &str {
        self.irqs.get(&irq).map_or("(other)", String::as_str)
    }
}
