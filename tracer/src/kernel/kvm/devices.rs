//! Finds the host's ends of a VM's devices among the files that its VMM has open.

use std::fs;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use crate::base::ids::Pid;
use crate::format::catalog::KnownEvent;
use crate::format::private::settings::VmDevices;
use crate::kernel::disks;
use crate::kernel::tracefs::Kprobe;

/// Shows that a thread serves a network card. vhost, which has the busy ones, does not come this way.
pub(crate) fn tap_probe() -> Kprobe {
    // With its module's name, the probe waits for that to be loaded.
    let functions = &["tun_chr_write_iter", "tun:tun_chr_write_iter"];
    Kprobe {
        event: KnownEvent::TapWritten.bare_name(),
        functions,
        fields: String::new(),
        filter: None,
    }
}

pub(crate) fn open_devices(vmm: Pid) -> VmDevices {
    let mut found = VmDevices::default();
    for entry in fs::read_dir(format!("/proc/{vmm}/fd")).into_iter().flatten().flatten() {
        let Ok(target) = fs::read_link(entry.path()) else { continue };
        if target.ends_with("net/tun") {
            let info = format!("/proc/{vmm}/fdinfo/{}", entry.file_name().display());
            let info = fs::read_to_string(info).unwrap_or_default();
            let name = info.lines().find_map(|line| line.strip_prefix("iff:")).map(str::trim);
            found.taps.extend(name.map(String::from));
        } else if target == Path::new("anon_inode:[vfio-device]")
            || target.starts_with("/dev/vfio/devices")
        {
            found.has_passthrough = true;
        // Asking for no fresh facts keeps a file on a dead server from blocking this.
        } else if let Ok(file) =
            statx(CWD, entry.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)
            && FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice
        {
            found.raw_disks.extend(disks::place_of(file.stx_rdev_major, file.stx_rdev_minor));
        }
    }
    found
}
