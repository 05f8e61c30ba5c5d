//! Keeps a CPU from running an `int3` that the kernel has patched away.
//!
//! Linux switches a tracepoint by putting an `int3` on the site, changing the bytes behind it, and
//! then replacing the `int3`. For a store to code, QEMU first drops its translations, and then
//! stores. Another CPU can translate the old byte in between. That `int3` then stays for good, and
//! the kernel panics when it next comes by. So each `int3` first checks that it is still in memory.
//!
//! The check is in the helper that raises the trap. A translation callback could not tell which
//! instructions need one: QEMU shows it the bytes that are in memory now, not those it translated.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::qemu;

const INT3: u8 = 0xcc;
const BREAKPOINT: c_int = 3;

pub(crate) fn install() {
    qemu::helper_info_raise_interrupt.store(raise_interrupt as *mut (), Ordering::SeqCst);
}

extern "C" fn raise_interrupt(state: *mut c_void, vector: c_int, length: c_int) -> ! {
    // SAFETY: the arguments are those that translated code has for this helper, which it calls with
    // all state in memory and `rip` at the instruction. This frame has nothing to drop.
    unsafe {
        if (vector, length) == (BREAKPOINT, 1)
            && let Some(place) = place_if_stale(state)
        {
            qemu::tb_invalidate_phys_range(place, place);
            qemu::cpu_loop_exit_noexc(qemu::current_cpu())
        }
        qemu::helper_raise_interrupt(state, vector, length)
    }
}

/// Where in RAM the kernel's current instruction is, unless it is an `int3`.
///
/// # Safety
///
/// `state` must be that of the calling thread's CPU, and up to date.
unsafe fn place_if_stale(state: *mut c_void) -> Option<u64> {
    // SAFETY: the caller vouches for the state, and the emulated machine's memory stays mapped.
    unsafe {
        // Outside a 64-bit kernel, the code segment may have a base.
        let rip = Some(qemu::rip(state)).filter(|rip| rip.cast_signed() < 0)?;
        let mut byte = ptr::null_mut();
        let place = qemu::get_page_addr_code_hostp(state, rip, &raw mut byte);
        let stale = !byte.is_null() && AtomicU8::from_ptr(byte).load(Ordering::SeqCst) != INT3;
        stale.then_some(place)
    }
}
