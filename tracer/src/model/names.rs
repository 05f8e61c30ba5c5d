//! The names of interrupts and exit reasons, learnt from the events that hold them.

use foldhash::HashMap;

use super::facts::Irq;
use crate::format::print::Symbolic;
use crate::timeline::Event;

/// How many exit reasons, and how many interrupts of a machine, are told apart.
const MOST_NAMES: usize = 4096;

/// What Intel, AMD and arm64 call the exits of a guest that has nothing to do.
const HALTS: [&str; 5] = ["hlt", "idle-halt", "idle_halt", "wfx", "wfi"];

/// What they call the exits that an interrupt of the host causes, such as the one for a signal.
const INTERRUPTS: [&str; 3] = ["external_interrupt", "interrupt", "irq"];

/// An exit reason.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Reason {
    index: u16,
    pub(crate) is_halt: bool,
    pub(super) is_interrupt: bool,
}

impl Reason {
    /// KVM left the guest and went back in without a `kvm_exit`. On AMD before Linux 6.5, the
    /// exits that it handles on its fast path have none.
    pub(crate) const UNTRACED: Self = Self { index: 0, is_halt: false, is_interrupt: false };
    /// Stands for the reason of an exit from the moment that a signal has called the vCPU out.
    pub(crate) const CALLED_OUT: Self = Self { index: 1, ..Self::UNTRACED };
}

/// The exit reasons that have occurred.
pub(crate) struct Reasons {
    by_code: HashMap<u64, Reason>,
    names: Vec<String>,
}

impl Default for Reasons {
    fn default() -> Self {
        let names = vec!["(no kvm_exit)".into(), "(called out by a signal)".into()];
        Self { by_code: HashMap::default(), names }
    }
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
        let is_among = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(&name));
        let (is_halt, is_interrupt) = (is_among(&HALTS), is_among(&INTERRUPTS));
        let index = self.names.iter().rposition(|known| *known == name).unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        });
        Reason { index: index as u16, is_halt, is_interrupt }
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
        .or_else(|| symbolic(exit, "exit_reason").filter(|_| !has_reserved_bits(code)))
        .or_else(|| symbolic(exit, "esr_ec"))
        .unwrap_or_else(|| format!("{:#x}", code as u32))
}

/// Intel's table names the low half of a reason. Above that are bits that mean nothing, and flags.
fn has_reserved_bits(code: u64) -> bool {
    const INTEL: u64 = 1;
    const RESERVED: u64 = 0x01ff_0000;
    code >> 32 == INTEL && code & RESERVED != 0
}

/// What the event's own format calls the value of a field.
fn symbolic(event: &Event<'_>, field: &str) -> Option<String> {
    Some(Symbolic::new(event.format()?, field)?.name(event.payload())?.to_owned())
}

/// One machine's interrupts.
#[derive(Default)]
pub(crate) struct Irqs(HashMap<Irq, String>);

impl Irqs {
    #[inline]
    pub(super) fn learn(&mut self, irq: Irq, device: &[u8], entry: &Event<'_>) {
        if self.0.len() < MOST_NAMES {
            self.0.entry(irq).or_insert_with(|| match irq {
                Irq::Device(number) => format!("irq {number} {}", String::from_utf8_lossy(device)),
                Irq::Vector(_) => entry.name().trim_end_matches("_entry").into(),
                Irq::Soft(number) => {
                    format!("softirq {}", symbolic(entry, "vec").unwrap_or(number.to_string()))
                }
            });
        }
    }

    pub(crate) fn name(&self, irq: Irq) -> &str {
        self.0.get(&irq).map_or("(other)", String::as_str)
    }
}
