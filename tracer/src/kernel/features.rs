//! What this kernel offers, as far as that can be seen without using it.

use std::fs;
use std::path::Path;

/// Whether this kind of file system can be mounted.
pub(crate) fn has_file_system(kind: &str) -> bool {
    let kinds = fs::read_to_string("/proc/filesystems").unwrap_or_default();
    kinds.lines().any(|line| line.split_whitespace().last() == Some(kind))
}

/// Whether the driver behind a device such as `/dev/kvm` is loaded. Its node may exist regardless.
pub(crate) fn has_driver(device: &str) -> bool {
    Path::new("/sys/class/misc").join(device).exists()
}

/// Whether lockdown would show, if it were on.
pub(crate) fn shows_lockdown() -> bool {
    !has_file_system("securityfs") || Path::new("/sys/kernel/security/lsm").exists()
}
