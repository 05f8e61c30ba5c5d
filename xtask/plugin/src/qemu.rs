//! What the plugin uses of QEMU 10.0.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;

unsafe extern "C" {
    /// Returns the place of an instruction in RAM. `mapped` stays as it is if there is none.
    pub(crate) fn get_page_addr_code_hostp(
        state: *mut c_void,
        at: u64,
        mapped: *mut *mut u8,
    ) -> u64;
    pub(crate) fn tb_invalidate_phys_range(first: u64, last: u64);
    /// Leaves translated code by `longjmp`, with no exception pending.
    pub(crate) fn cpu_loop_exit_noexc(cpu: *mut c_void) -> !;
    pub(crate) fn helper_vmrun(state: *mut c_void, address_size: c_int, length: c_int);
    pub(crate) fn helper_raise_interrupt(state: *mut c_void, vector: c_int, length: c_int) -> !;

    // Each is the first member of a writable structure: the function that translated code calls.
    pub(crate) safe static helper_info_raise_interrupt: AtomicPtr<()>;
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

/// # Safety
///
/// `state` must be a CPU's `CPUX86State`, which starts with the 16 general registers and `rip`.
pub(crate) unsafe fn rip(state: *mut c_void) -> u64 {
    // SAFETY: the caller vouches for the layout.
    unsafe { *state.cast::<u64>().add(16) }
}
