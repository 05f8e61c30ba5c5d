//! Running programs, with errors that say which one failed and what it printed.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// What a program or a script left behind.
#[derive(Clone, Debug)]
pub struct Output {
    /// As a shell gives it: 128 plus the signal for a program that was killed.
    pub status: i32,
    /// Standard output, with invalid UTF-8 replaced.
    pub stdout: String,
    /// Standard error, likewise.
    pub stderr: String,
}

impl Output {
    /// Runs `command` to its end, whatever its status.
    pub fn of(command: &mut Command) -> Result<Self> {
        let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self {
            status: output.status.code().unwrap_or(128 + output.status.signal().unwrap_or(0)),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    /// Standard output, provided that the status is 0.
    pub fn checked(self) -> Result<String> {
        ensure!(self.status == 0, "{self}");
        Ok(self.stdout)
    }
}

/// The status and the end of each stream.
impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if !text.is_empty() {
                write!(f, "\n--- {name}\n{}", tail(text))?;
            }
        }
        Ok(())
    }
}

/// As many of the last lines of `text` as belong in an error message.
pub(crate) fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(60)..].join("\n")
}

/// Runs `command`, which must succeed, and returns its standard output.
pub fn capture(command: &mut Command) -> Result<String> {
    Output::of(command)?.checked().with_context(|| format!("{command:?} failed"))
}

/// Runs `command`, which must succeed, and lets it print.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_owned();
    let status = command.stdin(Stdio::null()).status();
    let status = status.with_context(|| format!("cannot run {program:?}"))?;
    let args: Vec<_> = command.get_args().collect();
    ensure!(status.success(), "{program:?} with {args:?} failed: {status}");
    Ok(())
}

/// Makes `text` one word of a shell script.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
