//! The instructions that clock probes are made of, and the CPU that they run on.

use std::io;

use crate::base::ids::{Cpu, VcpuId};

/// The TSC, read after all that came before and before all that follows.
#[cfg(target_arch = "x86_64")]
pub(super) fn cycles() -> u64 {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};
    // SAFETY: every x86-64 processor has these instructions, and they touch no memory.
    unsafe {
        _mm_lfence();
        let cycles = _rdtsc();
        _mm_lfence();
        cycles
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn cycles() -> u64 {
    unreachable!("only x86 reads its TSC directly")
}

/// Runs `cpuid`, which in a guest always exits to the host. Gives EAX, EBX, ECX and EDX, or `None`
/// on other architectures.
pub(crate) fn cpuid(leaf: u32, subleaf: u32) -> Option<[u32; 4]> {
    std::cfg_select! {
        target_arch = "x86_64" => {
            let result = std::hint::black_box(std::arch::x86_64::__cpuid_count(leaf, subleaf));
            Some([result.eax, result.ebx, result.ecx, result.edx])
        }
        _ => {
            let _ = (leaf, subleaf);
            None
        }
    }
}

/// The APIC id of the running CPU, which VMMs also give to KVM as its vCPU's id.
pub(crate) fn apic_id() -> Option<VcpuId> {
    const TOPOLOGY: u32 = 0xb;
    let [highest_leaf, ..] = cpuid(0, 0)?;
    let [_, level_size, _, x2apic] = cpuid(TOPOLOGY, 0)?;
    let extended = highest_leaf >= TOPOLOGY && level_size != 0;
    Some(VcpuId(if extended { x2apic } else { cpuid(1, 0)?[1] >> 24 }))
}

/// The same for any online CPU, as the kernel lists it.
pub(crate) fn listed_apic_id(cpu: Cpu) -> Option<VcpuId> {
    let info = <procfs::CpuInfo as procfs::Current>::current().ok()?;
    let number = |entry: usize, field: &str| info.get_field(entry, field)?.parse::<u32>().ok();
    let entry = (0..info.num_cores()).find(|&entry| number(entry, "processor") == Some(cpu.0))?;
    number(entry, "apicid").map(VcpuId)
}

pub(crate) fn current_cpu() -> Cpu {
    Cpu(rustix::thread::sched_getcpu() as u32)
}

pub(crate) fn online_cpus() -> io::Result<Vec<Cpu>> {
    Ok(aya::util::online_cpus().map_err(|(_, error)| error)?.into_iter().map(Cpu).collect())
}

/// Moves the calling thread to `cpu` and keeps it there. It fails if that CPU is offline.
pub(crate) fn pin(cpu: Cpu) -> io::Result<()> {
    // The kernel's own limit, where the C library's set of CPUs ends at 1024.
    let mut mask = [0u64; 8192 / 64];
    *mask.get_mut(cpu.index() / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (cpu.0 % 64);
    // SAFETY: the pointer and the size describe `mask`, which the call only reads.
    match unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Lets the calling thread go before ordinary work, so that a probe does not wait out a busy CPU's
/// time slice. Real-time tasks still come first.
pub(crate) fn hurry() {
    // Without the privilege the probes are slower, and no less true.
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
}
