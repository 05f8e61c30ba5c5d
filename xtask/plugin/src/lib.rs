//! A QEMU plugin that closes a race in multi-threaded emulation.
//!
//! Linux switches a tracepoint by putting an `int3` on the site, changing the bytes behind it, and
//! then replacing the `int3`. For a store to code, QEMU drops the page's translations under the
//! page's lock, and stores after it has let go. Another CPU can translate the old byte in between.
//! That `int3` then stays for good, and the kernel panics when it next comes by.
//!
//! So each `int3` first checks that it is still in memory. If it is not, QEMU drops its
//! translations, and the CPU starts that instruction again.

use std::arch::naked_asm;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

const INT3: u8 = 0xcc;
/// Has QEMU bring the CPU's state up to date before a callback.
const WITH_REGISTERS: c_int = 2;

unsafe extern "C" {
    safe fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: extern "C" fn(u64, *mut c_void));
    safe fn qemu_plugin_reset(id: u64, then: extern "C" fn(u64));
    fn qemu_plugin_tb_n_insns(block: *const c_void) -> usize;
    fn qemu_plugin_tb_get_insn(block: *const c_void, index: usize) -> *mut c_void;
    fn qemu_plugin_insn_data(instruction: *const c_void, to: *mut u8, length: usize) -> usize;
    fn qemu_plugin_insn_haddr(instruction: *const c_void) -> *mut c_void;
    fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: *mut c_void,
        call: extern "C" fn(c_uint, *mut c_void),
        flags: c_int,
        argument: *mut c_void,
    );

    // The plugin interface cannot restart an instruction. A QEMU that has modules exports these.
    safe fn qemu_get_cpu(index: c_uint) -> *mut c_void;
    fn cpu_loop_exit_restore(cpu: *mut c_void, return_address: usize) -> !;
}

/// The version of the plugin interface, which is QEMU 10.0's.
// SAFETY: nothing else in QEMU has this name.
#[unsafe(export_name = "qemu_plugin_version")]
pub static VERSION: c_int = 4;

static ID: AtomicU64 = AtomicU64::new(0);

/// What QEMU calls on loading the plugin.
// SAFETY: nothing else in QEMU has this name.
#[unsafe(export_name = "qemu_plugin_install")]
pub extern "C" fn install(id: u64, _: *const c_void, _: c_int, _: *const *const c_char) -> c_int {
    ID.store(id, Ordering::Relaxed);
    watch_translations(id);
    0
}

extern "C" fn watch_translations(id: u64) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
}

extern "C" fn translated(_: u64, block: *mut c_void) {
    // An `int3` always ends its block.
    // SAFETY: the block and its instructions live during this call, and a block is never empty.
    let last = unsafe { qemu_plugin_tb_get_insn(block, qemu_plugin_tb_n_insns(block) - 1) };
    let mut opcode = 0;
    // SAFETY: as above, and there is room for the one byte.
    let address = unsafe {
        qemu_plugin_insn_data(last, &raw mut opcode, 1);
        qemu_plugin_insn_haddr(last)
    };
    if opcode == INT3 && !address.is_null() {
        // SAFETY: the instruction still lives.
        unsafe { qemu_plugin_register_vcpu_insn_exec_cb(last, executing, WITH_REGISTERS, address) };
    }
}

/// Passes its return address on, which tells QEMU the instruction that the CPU is at.
// SAFETY: it only adds a third argument, and jumps to a function of the same convention.
#[unsafe(naked)]
extern "C" fn executing(_: c_uint, _: *mut c_void) {
    naked_asm!("mov rdx, [rsp]", "jmp {}", sym restart_if_stale)
}

extern "C" fn restart_if_stale(cpu: c_uint, address: *mut u8, return_address: usize) {
    // SAFETY: the address is in the emulated machine's memory, which stays mapped.
    if unsafe { AtomicU8::from_ptr(address) }.load(Ordering::SeqCst) == INT3 {
        return;
    }
    // A reset drops all translations, and the callbacks with them.
    qemu_plugin_reset(ID.load(Ordering::Relaxed), watch_translations);
    // SAFETY: translated code on this CPU has called, and this frame has nothing to drop.
    unsafe { cpu_loop_exit_restore(qemu_get_cpu(cpu), return_address) }
}
