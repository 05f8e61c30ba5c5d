//! What the plugin uses of QEMU 10.0.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;

/// Has QEMU bring the CPU's state up to date before a callback.
pub(crate) const WITH_REGISTERS: c_int = 2;

unsafe extern "C" {
    pub(crate) safe fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: u64,
        call: extern "C" fn(u64, *mut c_void),
    );
    pub(crate) fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: *mut c_void,
        call: extern "C" fn(c_uint, *mut u8),
        flags: c_int,
        argument: *mut u8,
    );
    pub(crate) fn qemu_plugin_tb_n_insns(block: *const c_void) -> usize;
    pub(crate) fn qemu_plugin_tb_get_insn(block: *const c_void, index: usize) -> *mut c_void;
    pub(crate) fn qemu_plugin_insn_data(of: *const c_void, to: *mut u8, length: usize) -> usize;
    pub(crate) fn qemu_plugin_insn_haddr(instruction: *const c_void) -> *mut u8;

    pub(crate) fn qemu_ram_addr_from_host(address: *mut u8) -> u64;
    pub(crate) fn tb_invalidate_phys_range(first: u64, last: u64);
    pub(crate) fn cpu_restore_state(cpu: *mut c_void, return_address: usize) -> bool;
    /// Leaves translated code by `longjmp`, with no exception pending.
    pub(crate) fn cpu_loop_exit_noexc(cpu: *mut c_void) -> !;
    pub(crate) fn helper_vmrun(state: *mut c_void, address_size: c_int, length: c_int);
    /// The first member of a writable structure: the function that a translated `vmrun` calls.
    pub(crate) safe static helper_info_vmrun: AtomicPtr<()>;

    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// The CPU that the calling thread emulates.
pub(crate) fn current_cpu() -> *mut c_void {
    thread_local! {
        // SAFETY: the name is that of a thread-local pointer, which Rust cannot declare.
        static CPU: *mut c_void = unsafe { *dlsym(ptr::null_mut(), c"current_cpu".as_ptr()).cast() };
    }
    CPU.with(|cpu| *cpu)
}
