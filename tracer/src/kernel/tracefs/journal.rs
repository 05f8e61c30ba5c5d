//! Changes to tracefs, each written down before it is made, so that it can always be undone.
//!
//! A journal is a file of JSON lines, which its owner keeps locked. The owner undoes it on the way
//! out. One that is found unlocked has lost its owner: see [`super::recovery`] for what happens then.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use log::warn;
use serde::{Deserialize, Serialize};

use super::instance::put;
use super::settings::setting_at;
use super::{Control, Instance, filters, functions, state_dir, sys};

pub(super) const PREFIX: &str = "journal-";

/// A line that says how to take one change back.
#[derive(Deserialize, Serialize)]
#[serde(tag = "undo", rename_all = "snake_case")]
pub(super) enum Undo {
    Write { path: PathBuf, text: String },
    Append { path: PathBuf, text: String },
    RemoveInstance { path: PathBuf },
}

/// A line about an earlier [`Undo`]. Those are counted from 0.
#[derive(Deserialize, Serialize)]
#[serde(tag = "note", rename_all = "snake_case")]
pub(super) enum StepNote {
    /// What the change has left: a file's setting, the commands that it added to a file, or an
    /// instance's inode number.
    Left { step: usize, text: String },
    /// A recovery has dealt with it.
    Done { step: usize },
}

impl Undo {
    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Write { path, .. }
            | Self::Append { path, .. }
            | Self::RemoveInstance { path } => path,
        }
    }

    /// Applies these, the latest first.
    pub(super) fn apply_all(steps: &[&Self]) {
        // An instance takes its settings with it, and to undo some of them would take long.
        let made = steps.iter().filter(|step| matches!(step, Self::RemoveInstance { .. }));
        let made: Vec<_> = made.map(|step| step.path()).collect();
        let is_within = |step: &Self, instance: &Path| {
            step.path() != instance && step.path().starts_with(instance)
        };
        let mut lasting = steps.to_vec();
        lasting.retain(|step| !made.iter().any(|instance| is_within(step, instance)));
        filters::clear_by_system(lasting.iter().map(|step| step.path()));
        for step in lasting.iter().rev() {
            step.apply();
            if matches!(step, Self::RemoveInstance { path } if path.exists()) {
                steps
                    .iter()
                    .rev()
                    .filter(|own| is_within(own, step.path()))
                    .for_each(|own| own.apply());
            }
        }
    }

    fn apply(&self) {
        match self {
            Self::Write { path, text } if functions::restore_by_number(path, text) => {}
            Self::Write { path, text } if path.exists() => {
                put(path, text, false).unwrap_or_else(|error| warn!("{error:#}"));
            }
            // This takes back a trigger or a command, which the kernel may never have accepted.
            Self::Append { path, text } => drop(put(path, text, true)),
            Self::RemoveInstance { path } if path.exists() => remove_instance(path),
            Self::Write { .. } | Self::RemoveInstance { .. } => {}
        }
    }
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

    /// Creates an instance.
    pub(crate) fn create(&mut self, instance: &Instance) -> Result<()> {
        self.note(Undo::RemoveInstance { path: instance.directory().into() })?;
        sys::create_instance(instance.directory()).with_context(|| {
            self.forget_last();
            format!("cannot create {instance}")
        })?;
        self.note_left(fs::metadata(instance.directory())?.ino().to_string())
    }

    /// Arranges for `text` to be written to a file at the end.
    pub(crate) fn later_write(
        &mut self,
        instance: &Instance,
        file: &Control,
        text: &str,
    ) -> Result<()> {
        self.note(Undo::Write { path: instance.path(file), text: text.into() })
    }

    /// Arranges for `text` to be appended to a file at the end.
    pub(crate) fn later_append(
        &mut self,
        instance: &Instance,
        file: &Control,
        text: &str,
    ) -> Result<()> {
        self.note(Undo::Append { path: instance.path(file), text: text.into() })
    }

    /// Writes down what the latest change has left.
    pub(super) fn note_left(&mut self, text: String) -> Result<()> {
        self.write_line(&StepNote::Left { step: self.steps.len() - 1, text })
    }

    /// Writes down what each file that will be put back holds now. A recovery touches only those
    /// that still do, so this must follow changes that are not made with `Settings::set`.
    pub(crate) fn note_settings(&mut self) -> Result<()> {
        for (step, undo) in self.steps.iter().enumerate() {
            if let Undo::Write { path, .. } = undo
                && let Ok(text) = setting_at(path)
            {
                self.write_line(&StepNote::Left { step, text })?;
            }
        }
        Ok(())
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
        self.write_line(&step)?;
        self.steps.push(step);
        Ok(())
    }

    fn write_line(&self, line: &impl Serialize) -> Result<()> {
        (&self.file)
            .write_all(line_of(line)?.as_bytes())
            .with_context(|| format!("cannot write the journal {}", self.path.display()))
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        Undo::apply_all(&Vec::from_iter(&self.steps));
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) fn line_of(line: &impl Serialize) -> serde_json::Result<String> {
    Ok(serde_json::to_string(line)? + "\n")
}

fn remove_instance(path: &Path) {
    // A thread or a killed process may be just about to close the instance's last file.
    let mut outcome = sys::remove_instance(path);
    for _ in 0..50 {
        if !outcome.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy) {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
        outcome = sys::remove_instance(path);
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

        let only_line = line_of(&Undo::RemoveInstance { path: kept }).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), only_line);
    }
}
