//! The names of a recording's files, and how each comes to have its name.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tempfile::TempPath;

use super::Spool;
use crate::format::text::path_component;

/// The host's file is `output`. A guest's has its name before the last dot.
pub(super) fn path(output: &Path, guest: Option<&str>) -> PathBuf {
    let Some(guest) = guest else { return output.into() };
    let mut name = output.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{}", path_component(guest)));
    if let Some(extension) = output.extension() {
        name.push(".");
        name.push(extension);
    }
    output.with_file_name(name)
}

fn old(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

/// Fails if a new file could not take this name.
pub(super) fn check(path: &Path) -> Result<()> {
    let is_name =
        path.file_name().is_some() && !path.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(is_name, "cannot write \"{}\": -o takes the name of a file", path.display());
    for path in [path.into(), old(path)] {
        // Such as /dev/stdout, which may well lead to a file.
        let is_descriptor = fs::read_link(&path).is_ok_and(|target| target.starts_with("/proc"));
        let is_other = fs::metadata(&path).is_ok_and(|found| !found.is_file());
        ensure!(
            !is_other && !is_descriptor,
            "cannot write {}: it is not a regular file. Choose another with -o",
            path.display()
        );
    }
    Ok(())
}

/// A file that is being written under another name.
pub(super) enum Draft<'a> {
    /// A crash leaves nothing outside the spool.
    InSpool(&'a Spool, String),
    Beside(TempPath),
}

impl<'a> Draft<'a> {
    /// The file is private to the user, who under `sudo` is the one who called that.
    pub(super) fn create(spool: &'a Spool, name: String, path: &Path) -> io::Result<(Self, File)> {
        let (draft, file) = if parent(path) == parent(&spool.path) {
            let file = spool.directory.create_file(&name)?;
            (Self::InSpool(spool, name), file)
        } else {
            let (file, path) = tempfile::NamedTempFile::new_in(parent(path))?.into_parts();
            (Self::Beside(path), file)
        };
        if rustix::process::geteuid().is_root() {
            let id = |name| std::env::var(name).ok()?.parse().ok();
            // Not every file system has owners.
            let _ = std::os::unix::fs::fchown(&file, id("SUDO_UID"), id("SUDO_GID"));
        }
        Ok((draft, file))
    }

    /// Gives it its name, and keeps an older file as `.old`.
    pub(super) fn publish(self, path: &Path) -> io::Result<()> {
        match fs::rename(path, old(path)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        match &self {
            Self::InSpool(spool, name) => spool.directory.move_out(name, path),
            Self::Beside(draft) => fs::rename(draft, path),
        }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if let Self::InSpool(spool, name) = self {
            spool.directory.remove(name);
        }
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}
