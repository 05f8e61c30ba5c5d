//! x86, with Intel's VMX or AMD's SVM.

use super::ExitNames;
use crate::model::names::symbolic;
use crate::timeline::Event;

pub(super) const EXITS: ExitNames = ExitNames {
    reason,
    halts: &["hlt", "idle-halt", "idle_halt"],
    interrupts: &["external_interrupt", "interrupt"],
    spins: &["pause_instruction", "pause"],
};

/// The MSRs that running guests use most.
const MSR_NAMES: &[(u32, &str)] = &[
    (0x3b, "TSC_ADJUST"),
    (0x48, "SPEC_CTRL"),
    (0x49, "PRED_CMD"),
    (0xe7, "MPERF"),
    (0xe8, "APERF"),
    (0x38f, "PERF_GLOBAL_CTRL"),
    (0x6e0, "TSC_DEADLINE"),
    (0x80b, "APIC EOI"),
    (0x830, "APIC ICR"),
    (0x838, "APIC timer"),
    (0x83f, "APIC self IPI"),
    (0x4000_0020, "Hyper-V TIME_REF_COUNT"),
];

pub(in crate::model) fn msr_name(number: u32) -> Option<&'static str> {
    MSR_NAMES.iter().find(|known| known.0 == number).map(|known| known.1)
}

/// The high half of `code` is the event's `isa`.
fn reason(code: u64, exit: &Event<'_>) -> Option<String> {
    const INTEL: u64 = 1;
    /// Intel's table names the low 16 bits. These lie between those and the flags.
    const RESERVED: u64 = 0x01ff_0000;

    if code >> 32 == INTEL && code & RESERVED != 0 {
        return None;
    }
    symbolic(exit, "exit_reason")
}
