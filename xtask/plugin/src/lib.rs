//! A plugin that mends two races in QEMU 10.0's emulation, each of which ends a lab now and then.
//!
//! The plugin interface can only watch. The mending uses QEMU's own functions, which a build with
//! modules, such as Debian's, exports.

mod injection;
mod patching;
mod qemu;

use std::ffi::{c_char, c_int, c_void};

/// The version of the plugin interface, which is QEMU 10.0's.
// SAFETY: nothing else in QEMU has this name.
#[unsafe(export_name = "qemu_plugin_version")]
pub static VERSION: c_int = 4;

/// What QEMU calls on loading the plugin, before any CPU runs.
// SAFETY: nothing else in QEMU has this name.
#[unsafe(export_name = "qemu_plugin_install")]
pub extern "C" fn install(_: u64, _: *const c_void, _: c_int, _: *const *const c_char) -> c_int {
    patching::install();
    injection::install();
    0
}
