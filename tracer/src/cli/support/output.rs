//! Where the subcommands that read files put their results: standard output, or a new file.

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::analysis::report::escape_for_terminal;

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

/// Makes a file that appears only once it is whole. It is no more readable than its `source`, since
/// a trace gives away the kernel's addresses.
pub(in crate::cli) fn write_file(
    path: &Path,
    source: &Path,
    write: impl FnOnce(&mut File) -> Result<()>,
) -> Result<()> {
    let cannot = || format!("cannot write {}", path.display());
    ensure!(!path.exists() || path.is_file(), "{}: it is not a plain file", cannot());
    let mode = source.metadata().map_or(0, |metadata| metadata.permissions().mode());
    let mut file = tempfile::Builder::new()
        .prefix(".tracer-")
        .permissions(Permissions::from_mode(mode & 0o666 | 0o600))
        .tempfile_in(directory_of(path))
        .with_context(cannot)?;
    write(file.as_file_mut()).with_context(cannot)?;
    // What it replaces may be the only other copy.
    if path.exists() {
        file.as_file().sync_all().with_context(cannot)?;
    }
    file.persist(path).map(drop).with_context(cannot)
}
