//! arm64. See `x86_64.rs` for what each item means.

use std::arch::asm;

// A guest's programs cannot read `MPIDR_EL1`, and have no instruction that reaches the host.
pub(crate) use super::other::{
    GIVES_VCPU_STACKS, HAS_CPUID, HAS_TSC, TRACES_INTERRUPTS, TSC_OFFSET_MEMBERS, TSC_RATIO_MEMBERS, cycles, exit_to_host,
    listed_vcpu_id, own_vcpu_id, tsc_fraction_bits,
};

/// `x0`.
pub(crate) const FIRST_ARGUMENT: Option<u32> = Some(0);
pub(crate) const VCPU_MOVES_FUNCTION: Option<&str> = Some("kvm_arch_vcpu_run_pid_change");
pub(crate) const ENTRY_HAS_VCPU: bool = false;
pub(crate) const NO_KVM_CURE: &str =
    "See what dmesg says of KVM. The firmware must start Linux at EL2.";
pub(crate) const DEVICE_WRITE_EVENTS: &[&str] = &["kvm_mmio"];
pub(crate) const SPECIAL_PAGE_BIT: Option<u32> = Some(56);
/// It is half a word. The other half is always 0 on this processor.
pub(crate) const OPEN_EXIT_MEMBER: Option<&str> = Some("mmio_needed");
pub(crate) const COUNTER_OFFSET_MEMBER: Option<&str> = Some("arch.timer_data.voffset");

pub(crate) fn counter() -> Option<u64> {
    let count;
    // SAFETY: Linux lets every program read this register, and the barriers only order the reading.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", "isb", out(reg) count, options(nostack)) };
    Some(count)
}
