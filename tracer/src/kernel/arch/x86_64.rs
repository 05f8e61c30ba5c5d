//! x86-64.

use std::arch::x86_64::{__cpuid_count, _mm_lfence, _rdtsc};
use std::fs::File;
use std::io::Read;
use std::sync::LazyLock;

use crate::base::ids::{Cpu, VcpuId};

/// Whether [`cycles`] reads the trace clock `x86-tsc`.
pub(crate) const HAS_TSC: bool = true;
/// Whether [`exit_to_host`] does that.
pub(crate) const HAS_CPUID: bool = true;

/// Where `struct pt_regs` has a function's first argument: `di`.
pub(crate) const FIRST_ARGUMENT: Option<u32> = Some(112);
/// The function that KVM calls with a vCPU that has come to a new thread.
pub(crate) const VCPU_MOVES_FUNCTION: Option<&str> = None;
/// Whether the first argument of the tracepoint `kvm_entry` is the vCPU.
pub(crate) const ENTRY_HAS_VCPU: bool = true;
/// Whether a tracepoint of KVM's shows each interrupt that a vCPU is given.
pub(crate) const TRACES_INTERRUPTS: bool = true;
/// Whether eBPF gets a vCPU thread's own stack while that is within KVM.
pub(crate) const GIVES_VCPU_STACKS: bool = true;
/// What to do if the machine has no KVM.
pub(crate) const NO_KVM_CURE: &str =
    "modprobe kvm_intel, or kvm_amd. If that fails, enable VT-x or SVM in the firmware.";
/// A guest's write to a device fires one of these.
pub(crate) const DEVICE_WRITE_EVENTS: &[&str] = &["kvm_mmio", "kvm_fast_mmio", "kvm_pio"];

/// The bit that marks a page table's entry as special, as that of the shared page of zeros is.
pub(crate) const SPECIAL_PAGE_BIT: Option<u32> = Some(9);

/// The pointer in `struct kvm_vcpu` that is set until a VMM has answered for a port or an address.
pub(crate) const OPEN_EXIT_MEMBER: Option<&str> = Some("arch.complete_userspace_io");

/// Where `struct kvm_vcpu` may keep a vCPU's TSC offset, best first. The `l1_` members stay as they
/// are while a guest runs guests. Older kernels lack them.
pub(crate) const TSC_OFFSET_MEMBERS: &[&str] = &["arch.l1_tsc_offset", "arch.tsc_offset"];
pub(crate) const TSC_RATIO_MEMBERS: &[&str] = &["arch.l1_tsc_scaling_ratio", "arch.tsc_scaling_ratio"];

/// Where `struct kvm` keeps how far a guest's [`counter`] is behind the host's.
pub(crate) const COUNTER_OFFSET_MEMBER: Option<&str> = None;

/// The counter that a guest shares with its host, on a processor where that is no trace clock.
pub(crate) fn counter() -> Option<u64> {
    None
}

/// The TSC, read after all that came before and before all that follows.
pub(crate) fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has these instructions, and they touch no memory.
    unsafe {
        _mm_lfence();
        let cycles = _rdtsc();
        _mm_lfence();
        cycles
    }
}

/// The bits after the point in KVM's TSC ratios: 32 with AMD's virtualisation, 48 with Intel's.
pub(crate) fn tsc_fraction_bits() -> Option<u32> {
    static BITS: LazyLock<u32> = LazyLock::new(|| {
        // The vendor is on the second line.
        let mut start = String::new();
        let _ = File::open("/proc/cpuinfo").and_then(|file| file.take(64).read_to_string(&mut start));
        if start.contains("AuthenticAMD") || start.contains("HygonGenuine") { 32 } else { 48 }
    });
    Some(*BITS)
}

/// Runs `cpuid`, which in a guest always exits to the host. The host's `kvm_cpuid` sees both values.
pub(crate) fn exit_to_host(leaf: u32, subleaf: u32) {
    cpuid(leaf, subleaf);
}

/// EAX, EBX, ECX and EDX.
fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let result = std::hint::black_box(__cpuid_count(leaf, subleaf));
    [result.eax, result.ebx, result.ecx, result.edx]
}

/// The APIC id of the running CPU, which VMMs also give to KVM as its vCPU's id.
pub(crate) fn own_vcpu_id() -> Option<VcpuId> {
    const TOPOLOGY: u32 = 0xb;
    let [highest_leaf, ..] = cpuid(0, 0);
    let [_, level_size, _, x2apic] = cpuid(TOPOLOGY, 0);
    let extended = highest_leaf >= TOPOLOGY && level_size != 0;
    Some(VcpuId(if extended { x2apic } else { cpuid(1, 0)[1] >> 24 }))
}

/// The same for any online CPU, as the kernel lists it.
pub(crate) fn listed_vcpu_id(cpu: Cpu) -> Option<VcpuId> {
    let info = <procfs::CpuInfo as procfs::Current>::current().ok()?;
    let number = |entry: usize, field: &str| info.get_field(entry, field)?.parse::<u32>().ok();
    let entry = (0..info.num_cores()).find(|&entry| number(entry, "processor") == Some(cpu.0))?;
    number(entry, "apicid").map(VcpuId)
}

