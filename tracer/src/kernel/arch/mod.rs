//! All that depends on the processor that tracer runs on.
//!
//! Each file gives the same few items. `x86_64.rs` says what they mean, and `other.rs` does without
//! them. A new processor gets a file of its own, and a line in the `cfg_select!` below.

// It is compiled everywhere, so that it cannot rot.
#[allow(dead_code)]
mod other;

std::cfg_select! {
    target_arch = "x86_64" => {
        mod x86_64;
        use x86_64 as native;
    }
    target_arch = "aarch64" => {
        mod aarch64;
        use aarch64 as native;
    }
    _ => {
        use other as native;
    }
}

pub(crate) use native::{
    COUNTER_OFFSET_MEMBER, DEVICE_WRITE_EVENTS, ENTRY_HAS_VCPU, FIRST_ARGUMENT, GIVES_VCPU_STACKS,
    HAS_CPUID, HAS_TSC, NO_KVM_CURE, OPEN_EXIT_MEMBER, SPECIAL_PAGE_BIT, TRACES_INTERRUPTS,
    TSC_OFFSET_MEMBERS, TSC_RATIO_MEMBERS, VCPU_MOVES_FUNCTION, counter, cycles, exit_to_host,
    listed_vcpu_id, own_vcpu_id, tsc_fraction_bits,
};
