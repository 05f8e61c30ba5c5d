//! Changes to tracefs, each written down before it is made, so that it can always be undone.
//!
//! A journal is a file of JSON lines, which its owner keeps locked. The owner undoes it on the way
//! out. One that is found unlocked has lost its owner, and whoever finds it undoes it instead.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use log::{info, warn};
use serde::{Deserialize, Serialize};

use super::instance::put;
use super::{Instance, state_dir};

const PREFIX: &str = "journal-";

#[derive(Deserialize, Serialize)]
#[serde(tag = "undo", rename_all = "snake_case")]
enum Undo {
    Write { path: PathBuf, text: String },
    Append { path: PathBuf, text: String },
    RemoveInstance { path: PathBuf },
}

/// Undoes its changes, the latest first, when it is dropped.
pub(crate) struct Journal {
    path: PathBuf,
    file: File,
    steps: Vec<Undo>,
}

impl Journal {
    pub(crate) fn open() -> Result<Self> {
        let directory = state_dir::find()?;
        loop {
            // The time comes first, so that sorting the names puts journals in order.
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            let thread = rustix::thread::gettid().as_raw_nonzero();
            let path = directory.join(format!("{PREFIX}{now:020}-{thread}"));
            let file = state_dir::open(&path)?;
            file.lock()?;
            // Until it was locked it looked abandoned, and may have been cleared away.
            if file.metadata()?.nlink() > 0 {
                return Ok(Self { path, file, steps: Vec::new() });
            }
        }
    }

    /// Undoes what tracers that were killed have left behind.
    pub(crate) fn recover() -> Result<()> {
        let mut paths: Vec<PathBuf> = fs::read_dir(state_dir::find()?)?
            .filter_map(Result::ok)
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
            .map(|entry| entry.path())
            .collect();
        paths.sort_unstable();
        let abandoned: Vec<Self> = paths.into_iter().rev().filter_map(Self::adopt).collect();
        if abandoned.iter().any(|journal| !journal.steps.is_empty()) {
            info!("undoing the changes that a killed tracer left in tracefs");
        }
        Ok(())
    }

    /// Whether [`recover`](Self::recover) would find something.
    pub(crate) fn any_abandoned() -> bool {
        state_dir::look().iter().any(|(name, owner)| name.starts_with(PREFIX) && owner.is_none())
    }

    fn adopt(path: PathBuf) -> Option<Self> {
        let mut file = File::open(&path).ok()?;
        file.try_lock().ok()?;
        let mut text = String::new();
        file.read_to_string(&mut text).ok()?;
        // A torn last line stands for a change that was never made.
        let steps = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        (file.metadata().ok()?.nlink() > 0).then(|| Self { path, file, steps })
    }

    /// Creates an instance.
    pub(crate) fn create(&mut self, instance: &Instance) -> Result<()> {
        self.note(Undo::RemoveInstance { path: instance.directory().into() })?;
        fs::create_dir(instance.directory()).with_context(|| {
            self.forget_last();
            format!("cannot create {instance}")
        })
    }

    /// Arranges for `text` to be written to a file at the end.
    pub(crate) fn later_write(
        &mut self,
        instance: &Instance,
        file: &str,
        text: &str,
    ) -> Result<()> {
        self.note(Undo::Write { path: instance.path(file), text: text.into() })
    }

    /// Arranges for `text` to be appended to a file at the end.
    pub(crate) fn later_append(
        &mut self,
        instance: &Instance,
        file: &str,
        text: &str,
    ) -> Result<()> {
        self.note(Undo::Append { path: instance.path(file), text: text.into() })
    }

    /// Takes back the latest entry, whose change was refused.
    pub(super) fn forget_last(&mut self) {
        // Left in the file, it would have a recovery undo what somebody else has done.
        if let Some(Ok(line)) = self.steps.pop().as_ref().map(line_of)
            && let Ok(start) = self.file.seek(SeekFrom::End(-(line.len() as i64)))
        {
            let _ = self.file.set_len(start);
        }
    }

    /// Lets the changes stand.
    pub(crate) fn keep(&mut self) {
        self.steps.clear();
    }

    fn note(&mut self, step: Undo) -> Result<()> {
        self.file
            .write_all(line_of(&step)?.as_bytes())
            .with_context(|| format!("cannot write the journal {}", self.path.display()))?;
        self.steps.push(step);
        Ok(())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        while let Some(step) = self.steps.pop() {
            match step {
                Undo::Write { path, text } if path.exists() => {
                    put(&path, &text, false).unwrap_or_else(|error| warn!("{error:#}"));
                }
                // This takes back a trigger or a command, which the kernel may never have accepted.
                Undo::Append { path, text } => drop(put(&path, &text, true)),
                Undo::RemoveInstance { path } if path.exists() => remove_instance(&path),
                Undo::Write { .. } | Undo::RemoveInstance { .. } => {}
            }
        }
        let _ = fs::remove_file(&self.path);
    }
}

fn line_of(step: &Undo) -> serde_json::Result<String> {
    Ok(serde_json::to_string(step)? + "\n")
}

fn remove_instance(path: &Path) {
    // A thread or a killed process may be just about to close the instance's last file.
    let mut outcome = fs::remove_dir(path);
    for _ in 0..50 {
        if !outcome.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy) {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
        outcome = fs::remove_dir(path);
    }
    if let Err(error) = outcome {
        warn!("cannot remove {}: {error}", path.display());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_change_is_not_undone_after_a_kill() {
        let directory = tempfile::tempdir().unwrap();
        let [path, kept, refused] =
            ["journal", "kept", "refused"].map(|n| directory.path().join(n));
        let file = File::create(&path).unwrap();
        let mut journal = Journal { path: path.clone(), file, steps: Vec::new() };
        journal.note(Undo::RemoveInstance { path: refused }).unwrap();
        journal.forget_last();
        journal.note(Undo::RemoveInstance { path: kept.clone() }).unwrap();

        let found = Journal::adopt(path).unwrap();
        assert!(matches!(&found.steps[..], [Undo::RemoveInstance { path }] if *path == kept));
    }
}
