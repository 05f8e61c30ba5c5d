//! Standard output, for the subcommands that print much.

use std::io::{self, IsTerminal, Write};

use crate::report::escape_for_terminal;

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

    /// Writes the text, and then a large piece that is fit for a terminal already. Both end up empty.
    pub(in crate::cli) fn write_out(&mut self, more: &mut Vec<u8>) -> io::Result<()> {
        self.flush()?;
        let outcome = io::stdout().lock().write_all(more);
        more.clear();
        outcome
    }

    pub(in crate::cli) fn flush(&mut self) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        let outcome = stdout.write_all(&self.text).and_then(|()| stdout.flush());
        self.text.clear();
        outcome
    }
}
