//! Every processor that has no file of its own. See `x86_64.rs` for what each item means.

use crate::base::ids::{Cpu, VcpuId};

pub(crate) const HAS_TSC: bool = false;
pub(crate) const HAS_CPUID: bool = false;
pub(crate) const FIRST_ARGUMENT: Option<u32> = None;
pub(crate) const VCPU_MOVES_FUNCTION: Option<&str> = None;
pub(crate) const ENTRY_HAS_VCPU: bool = false;
pub(crate) const TRACES_INTERRUPTS: bool = false;
pub(crate) const GIVES_VCPU_STACKS: bool = false;
pub(crate) const NO_KVM_CURE: &str = "See what dmesg says of KVM.";
pub(crate) const DEVICE_WRITE_EVENTS: &[&str] = &["kvm_mmio"];
pub(crate) const COUNTER_OFFSET_MEMBER: Option<&str> = None;
pub(crate) const SPECIAL_PAGE_BIT: Option<u32> = None;
pub(crate) const OPEN_EXIT_MEMBER: Option<&str> = None;
pub(crate) const TSC_OFFSET_MEMBERS: &[&str] = &[];
pub(crate) const TSC_RATIO_MEMBERS: &[&str] = &[];

pub(crate) fn cycles() -> u64 {
    unreachable!("only x86 reads its TSC directly")
}

pub(crate) fn counter() -> Option<u64> {
    None
}

pub(crate) fn tsc_fraction_bits() -> Option<u32> {
    None
}

pub(crate) fn exit_to_host(_leaf: u32, _subleaf: u32) {}

pub(crate) fn own_vcpu_id() -> Option<VcpuId> {
    None
}

pub(crate) fn listed_vcpu_id(_cpu: Cpu) -> Option<VcpuId> {
    None
}
