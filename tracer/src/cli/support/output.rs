//! Where the subcommands that read files put their results: standard output, or a new file.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::analysis::report::escape_for_terminal;
use crate::timeline::{Machine, Recording};

/// What a pipe holds by default.
const BATCH: usize = 64 << 10;

/// Standard output, written in large pieces.
pub(in crate::cli) struct Output {
    /// What is yet to be written.
    pub(in crate::cli) text: Vec<u8>,
    terminal: bool,
}

impl Output {
    pub(in crate::cli) fn new() -> Self {
        Self { text: Vec::with_capacity(2 * BATCH), terminal: io::stdout().is_terminal() }
    }

    pub(in crate::cli) fn is_terminal(&self) -> bool {
        self.terminal
    }

    /// Appends text that comes from a file.
    pub(in crate::cli) fn put_untrusted(&mut self, text: impl AsRef<[u8]>) {
        let start = self.text.len();
        self.text.extend_from_slice(text.as_ref());
        if self.terminal {
            escape_for_terminal(&mut self.text, start);
        }
    }

    /// Writes the text, if there is enough of it.
    #[inline]
    pub(in crate::cli) fn spill(&mut self) -> io::Result<()> {
        if self.text.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    pub(in crate::cli) fn flush(&mut self) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        let outcome = stdout.write_all(&self.text).and_then(|()| stdout.flush());
        self.text.clear();
        outcome
    }
}

/// The directory that `path` is in.
pub(in crate::cli) fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| parent != &"").unwrap_or(".".as_ref())
}

/// Makes a file that appears only once it is whole. It is no more readable than any of its
/// `sources`, since a trace gives away the kernel's addresses.
pub(in crate::cli) fn write_file<T>(
    path: &Path,
    sources: &[&Path],
    write: impl FnOnce(&mut File) -> Result<T>,
) -> Result<T> {
    ensure!(!path.exists() || path.is_file(), "{}: it is not a plain file", cannot_write(path));
    let cannot = || cannot_write(path);
    let shared = |mode, source: &&Path| mode & source.metadata().map_or(0, |file| file.mode());
    let mut file = tempfile::Builder::new()
        .prefix(".tracer-")
        .permissions(Permissions::from_mode(sources.iter().fold(0o066, shared) | 0o600))
        .tempfile_in(directory_of(path))
        .with_context(cannot)?;
    let outcome = write(file.as_file_mut())
        .map_err(|error| if error.is::<io::Error>() { error.context(cannot()) } else { error })?;
    // What it replaces may be the only other copy.
    if path.exists() {
        file.as_file().sync_all().with_context(cannot)?;
    }
    file.persist(path).map_err(|failure| failure.error).with_context(cannot)?;
    Ok(outcome)
}

/// Writes what was made of `inputs`: to a device, a pipe or a file, but never in place of one of them.
pub(in crate::cli) fn write_result<T>(
    path: &Path,
    inputs: &Recording,
    write: impl FnOnce(&mut File) -> Result<T>,
) -> Result<T> {
    let sources: Vec<_> = inputs.machines().iter().map(Machine::path).collect();
    // A link is followed only if the kernel follows it, which `fs.protected_symlinks` may forbid.
    let Ok(existing) = path.metadata() else { return write_file(path, &sources, write) };
    let identity = |file: &Metadata| (file.dev(), file.ino());
    let is_it =
        |source: &&Path| source.metadata().is_ok_and(|f| identity(&f) == identity(&existing));
    ensure!(
        !sources.iter().any(is_it),
        "{} is one of the files to read: give -o a new name",
        path.display()
    );
    let cannot = || cannot_write(path);
    if existing.is_file() {
        write_file(&path.canonicalize().with_context(cannot)?, &sources, write)
    } else {
        write(&mut File::options().write(true).open(path).with_context(cannot)?)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
