//! Finds the BTF of the running kernel and of its modules.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::format::btf::Btf;

const SYSFS: &str = "/sys/kernel/btf";

/// The types of the kernel itself. They take some 6 MiB, so get the offsets and let them go.
pub(crate) fn kernel_types() -> Result<Arc<Btf>> {
    if let Some(btf) = from_sysfs("vmlinux", None)? {
        return Ok(btf);
    }
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let images = [
        format!("/boot/vmlinux-{release}"),
        format!("/lib/modules/{release}/build/vmlinux"),
        format!("/usr/lib/debug/boot/vmlinux-{release}"),
        format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
    ];
    for image in images {
        let Ok(file) = File::open(&image) else { continue };
        match Btf::from_elf(&object::ReadCache::new(file)) {
            Ok(btf) => return Ok(Arc::new(btf)),
            Err(error) => log::debug!("{image}: {error}"),
        }
    }
    bail!("this kernel has no BTF (CONFIG_DEBUG_INFO_BTF)")
}

/// The types of `module` on top of the kernel's. If it is built in, or not loaded, that is the
/// kernel's alone.
pub(crate) fn module_types(kernel: &Arc<Btf>, module: &str) -> Result<Arc<Btf>> {
    Ok(from_sysfs(module, Some(Arc::clone(kernel)))?.unwrap_or_else(|| Arc::clone(kernel)))
}

fn from_sysfs(name: &str, base: Option<Arc<Btf>>) -> Result<Option<Arc<Btf>>> {
    let path = Path::new(SYSFS).join(name);
    let context = || format!("cannot read {}", path.display());
    match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(Arc::new(
            Btf::parse(bytes.with_context(context)?, base).with_context(context)?,
        ))),
    }
}
