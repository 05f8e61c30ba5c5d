//! Keeps a CPU from running an `int3` that the kernel has patched away.
//!
//! Linux switches a tracepoint by putting an `int3` on the site, changing the bytes behind it, and
//! then replacing the `int3`. For a store to code, QEMU first drops its translations, and then
//! stores. Another CPU can translate the old byte in between. That `int3` then stays for good, and
//! the kernel panics when it next comes by. So each `int3` first checks that it is still in memory.

use std::arch::naked_asm;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicU8, Ordering};

use crate::qemu::{self, WITH_REGISTERS};

const INT3: u8 = 0xcc;

pub(crate) fn install(id: u64) {
    qemu::qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
}

extern "C" fn translated(_: u64, block: *mut c_void) {
    let mut opcode = 0;
    // SAFETY: the block and its instructions live during this call, a block is never empty, and
    // there is room for the one byte.
    unsafe {
        // An `int3` always ends its block.
        let last = qemu::qemu_plugin_tb_get_insn(block, qemu::qemu_plugin_tb_n_insns(block) - 1);
        qemu::qemu_plugin_insn_data(last, &raw mut opcode, 1);
        let address = qemu::qemu_plugin_insn_haddr(last);
        if opcode == INT3 && !address.is_null() {
            qemu::qemu_plugin_register_vcpu_insn_exec_cb(last, executing, WITH_REGISTERS, address);
        }
    }
}

/// Passes its return address on, which tells QEMU the instruction that the CPU is at.
// SAFETY: it only adds a third argument, and jumps to a function of the same convention.
#[unsafe(naked)]
extern "C" fn executing(_: c_uint, _: *mut u8) {
    naked_asm!("mov rdx, [rsp]", "jmp {}", sym restart_if_stale)
}

extern "C" fn restart_if_stale(_: c_uint, address: *mut u8, return_address: usize) {
    // SAFETY: the address is in the emulated machine's memory, which stays mapped.
    if unsafe { AtomicU8::from_ptr(address) }.load(Ordering::SeqCst) == INT3 {
        return;
    }
    let cpu = qemu::current_cpu();
    // SAFETY: translated code on this CPU has called, and this frame has nothing to drop.
    unsafe {
        let place = qemu::qemu_ram_addr_from_host(address);
        qemu::cpu_restore_state(cpu, return_address);
        qemu::tb_invalidate_phys_range(place, place);
        qemu::cpu_loop_exit_noexc(cpu)
    }
}
