//! Keeps an interrupt that KVM injects from being delivered twice.
//!
//! QEMU's `vmrun` delivers the interrupt, but also leaves it as the CPU's pending exception. If the
//! CPU's thread is disturbed before the guest's next exit, the guest gets it again, even with
//! interrupts off, and deadlocks on a lock that the first handler holds.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering;

use crate::qemu;

pub(crate) fn install() {
    qemu::helper_info_vmrun.store(vmrun as *mut (), Ordering::SeqCst);
}

extern "C" fn vmrun(state: *mut c_void, address_size: c_int, length: c_int) {
    // SAFETY: the arguments are those that translated code has for this helper. `vmrun` ends its
    // block and leaves all state in memory, and this frame has nothing to drop.
    unsafe {
        qemu::helper_vmrun(state, address_size, length);
        qemu::cpu_loop_exit_noexc(qemu::current_cpu())
    }
}
