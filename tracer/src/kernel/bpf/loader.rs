//! Puts an object's maps in the kernel, with its globals set.

use std::thread;

use anyhow::Result;
use aya::{EbpfLoader, VerifierLogLevel};
use aya_log::EbpfLogger;
use bytemuck::Pod;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

use super::{Diagnostics, Object, explain, usable};
use crate::kernel::system;

/// An object on its way into the kernel.
pub(crate) struct Loader<'a> {
    bytes: &'a [u8],
    globals: Vec<(&'a str, Vec<u8>)>,
    sizes: Vec<(&'a str, u32)>,
}

impl<'a> Loader<'a> {
    /// Starts on the bytes that [`embedded!`](super::embedded) gives.
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, globals: Vec::new(), sizes: Vec::new() }
    }

    /// Sets one of the object's `Global`s, which must exist and have the size of `value`.
    pub(crate) fn global(mut self, name: &'a str, value: &impl Pod) -> Self {
        self.globals.push((name, bytemuck::bytes_of(value).to_vec()));
        self
    }

    /// Sizes an LRU map so that it evicts nothing before it holds this many `entries`. Each CPU sets
    /// free ones aside for itself, and the others evict rather than take those.
    pub(crate) fn lru_map(mut self, name: &'a str, entries: u32) -> Self {
        /// The kernel's `LOCAL_FREE_TARGET`.
        const SET_ASIDE: u32 = 128;
        self.sizes.push((name, entries + SET_ASIDE * system::possible_cpus().unwrap_or(1)));
        self
    }

    pub(crate) fn load(self) -> Result<Object> {
        usable()?;
        let verbose = log::log_enabled!(log::Level::Debug);
        // At level 0 the verifier drops the logging as dead code.
        let level = if verbose { u8::MAX } else { 0 };
        let mut loader = loader_without_kernel_types();
        loader.override_global(aya_log::LEVEL, &level, false);
        if !verbose {
            loader.verifier_log_level(VerifierLogLevel::DISABLE);
        }
        for (name, value) in &self.globals {
            loader.override_global(name, value.as_slice(), true);
        }
        for &(name, entries) in &self.sizes {
            loader.map_max_entries(name, entries);
        }
        let mut ebpf =
            loader.load(self.bytes).map_err(|error| explain("cannot load eBPF", &error))?;
        // An object that never logs has no map for it.
        let logger = verbose.then(|| EbpfLogger::init_with_logger(&mut ebpf, Diagnostics).ok());
        Ok(Object { ebpf, logger: logger.flatten() })
    }
}

/// aya's only constructor decodes all the kernel's BTF, for relocations that our objects do not
/// have. That takes longer than the rest of our start and more memory than the rest of our run.
/// It does without if it cannot open the file, so it is called on a thread that can open none.
///
/// From aya 0.15, which needs Rust 1.98, `EbpfLoader::new().btf(None)` reads nothing.
fn loader_without_kernel_types<'a>() -> EbpfLoader<'a> {
    let construct = || {
        give_up_opening_files();
        EbpfLoader::new()
    };
    let made = thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, construct).ok()?.join().ok()
    });
    let mut loader = made.unwrap_or_default();
    loader.btf(None);
    loader
}

/// Makes `openat` fail on the calling thread alone. Where seccomp is missing, nothing changes.
fn give_up_opening_files() {
    let step = |code: u32, k: u32, skip: u8| sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_openat as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    if rustix::thread::set_no_new_privs(true).is_ok() {
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `filter` and the steps that it points to outlive the call, which copies them.
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_one_thread_gives_up_opening_files() {
        let can_open = || std::fs::File::open("/").is_ok();
        let confined = thread::spawn(move || {
            give_up_opening_files();
            can_open()
        });
        assert!(!confined.join().unwrap());
        assert!(can_open());
    }

    /// This fails if aya or the C library comes to open files by another call.
    #[test]
    fn the_filter_keeps_aya_from_the_kernels_types() {
        let confined = thread::spawn(|| {
            give_up_opening_files();
            aya::Btf::from_sys_fs().is_err()
        });
        assert!(confined.join().unwrap());
    }
}
