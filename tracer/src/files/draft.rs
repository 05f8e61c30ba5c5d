//! A file that is being written, and that vanishes unless it is published.
//!
//! It has no name at all (`O_TMPFILE`), so not even `SIGKILL` leaves anything. NFS, 9p and FAT have
//! no such files. There it is `tracer-XXXXXX.partial`, which a fatal signal's handler removes.

use std::ffi::{CString, c_int};
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{io, ptr};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;

use super::{directory_of, keep_as_old, old};

pub(crate) struct Draft {
    pub(super) file: File,
    /// Whether a file that has its name stays, as `NAME.old`.
    pub(super) keeps_old: bool,
    destination: PathBuf,
    name: Option<TempPath>,
}

impl Draft {
    pub(super) fn create(destination: &Path, mode: u32) -> io::Result<Self> {
        let (directory, destination) = (directory_of(destination), destination.into());
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let unnamed = rustix::fs::open(directory, flags, Mode::from_raw_mode(mode)).map(File::from);
        if let Ok(file) = unnamed
            && descriptor_path(&file).exists()
        {
            return Ok(Self { file, keeps_old: true, destination, name: None });
        }
        // tempfile's error would name its own file, which the user has never heard of.
        directory.metadata()?;
        let (file, name) = tempfile::Builder::new()
            .prefix("tracer-")
            .suffix(".partial")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(directory)
            .map_err(|error| io::Error::from(error.kind()))?
            .into_parts();
        remove_on_signal(&name)?;
        Ok(Self { file, keeps_old: true, destination, name: Some(name) })
    }

    /// Gives it its name.
    pub(crate) fn publish(self) -> Result<()> {
        self.try_publish().with_context(|| format!("cannot write {}", self.destination.display()))
    }

    fn try_publish(&self) -> io::Result<()> {
        let path = &self.destination;
        if !self.keeps_old && path.symlink_metadata().is_ok() {
            fs::remove_file(path)?;
        } else if old(path).exists() {
            // That goes next, and a power cut must not take both.
            self.file.sync_data()?;
        }
        let has_kept = keep_as_old(path)?;
        let named = match &self.name {
            Some(name) => fs::rename(name, path),
            None => rustix::fs::linkat(
                CWD,
                descriptor_path(&self.file),
                CWD,
                path,
                AtFlags::SYMLINK_FOLLOW,
            )
            .map_err(io::Error::from),
        };
        if named.is_err() && has_kept && path.symlink_metadata().is_err() {
            fs::rename(old(path), path)?;
        }
        named
    }
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A list that only grows, so that a signal handler can walk it without a lock.
struct Partial {
    path: CString,
    next: *const Partial,
}

static PARTIALS: AtomicPtr<Partial> = AtomicPtr::new(ptr::null_mut());

fn remove_on_signal(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let partial = Box::leak(Box::new(Partial { path, next: ptr::null() }));
    let _ = PARTIALS.fetch_update(Ordering::Release, Ordering::Acquire, |first| {
        partial.next = first;
        Some(&raw mut *partial)
    });
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGXFSZ] {
        // SAFETY: zeroes are a valid `sigaction`, and the handler is async-signal-safe. A signal
        // that is caught or ignored does not end the process, and is left as it is.
        unsafe {
            let mut present: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut present);
            if present.sa_sigaction == libc::SIG_DFL {
                libc::signal(signal, remove_and_die as extern "C" fn(c_int) as libc::sighandler_t);
            }
        }
    }
    Ok(())
}

extern "C" fn remove_and_die(signal: c_int) {
    let mut next = PARTIALS.load(Ordering::Acquire).cast_const();
    // SAFETY: entries are never freed, nor changed once they are in the list. `unlink`, `signal`
    // and `raise` are async-signal-safe.
    unsafe {
        while let Some(partial) = next.as_ref() {
            libc::unlink(partial.path.as_ptr());
            next = partial.next;
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
