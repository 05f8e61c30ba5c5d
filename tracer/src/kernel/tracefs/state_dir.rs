//! The directory for journals and locks, which nobody else can write to.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Its content describes the running kernel, so it belongs where a reboot removes it.
pub(super) fn find() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let usual = PathBuf::from("/run/tracer");
    let spare = PathBuf::from(format!("/dev/shm/tracer-{user}"));
    match secure(&usual, user) {
        Ok(()) => Ok(usual),
        Err(error) => secure(&spare, user).map(|()| spare).or(Err(error)),
    }
}

/// Only its owner can replace an entry of /run or of a sticky directory, so the check lasts.
fn secure(directory: &Path, user: u32) -> Result<()> {
    let shown = directory.display();
    let found = DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(directory.parent().unwrap_or(directory))
        .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(directory))
        .and_then(|()| fs::symlink_metadata(directory))
        .with_context(|| format!("cannot create {shown}"))?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0,
        "{shown} must be a directory that only its owner, user {user}, can write to: remove it"
    );
    Ok(())
}

pub(super) fn open(path: &Path) -> Result<File> {
    OpenOptions::new()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
        .with_context(|| format!("cannot open {}", path.display()))
}
