//! arm64.

use super::ExitNames;
use crate::model::names::symbolic;
use crate::timeline::Event;

pub(super) const EXITS: ExitNames =
    ExitNames { reason, halts: &["wfx", "wfi"], interrupts: &["irq"], spins: &[] };

/// The kind of exit is in `ret`. Only a trap has a class, which is in `esr_ec`.
fn reason(_: u64, exit: &Event<'_>) -> Option<String> {
    match symbolic(exit, "ret") {
        Some(kind) if kind != "TRAP" => Some(kind),
        _ => symbolic(exit, "esr_ec"),
    }
}
