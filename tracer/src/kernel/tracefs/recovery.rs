//! Undoes the journals of tracers that were killed.
//!
//! Days may have passed, and somebody else may be tracing by now. So a change is undone only if it
//! is still as it was left. And in a buffer that somebody has since put to use, even such a change
//! waits until that use is over: a new clock or size would cost the events in the ring.
//!
//! There are two kinds of evidence. The journal says what each change has left. And opening a file
//! of tracefs with `O_TRUNC`, as `>` and trace-cmd do, sets its modification time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use log::info;

use super::journal::{PREFIX, StepNote, Undo, line_of};
use super::settings::{commands_at, setting_at};
use super::{Control, Instance, Journal, state_dir};

/// The extension of a journal of which a recovery has had to leave a part for later.
const WAITING: &str = "waiting";
/// A change follows its line in the journal within this time.
const WRITE_DELAY: Duration = Duration::from_millis(500);
/// The kernel's time stamps on files are behind the clock by a tick at most.
const TICK: Duration = Duration::from_millis(20);

impl Journal {
    /// Undoes what tracers that were killed have left behind.
    pub(crate) fn recover() -> Result<()> {
        let mut paths: Vec<PathBuf> = fs::read_dir(state_dir::find()?)?
            .filter_map(Result::ok)
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
            .map(|entry| entry.path())
            .collect();
        paths.sort_unstable();
        let mut any_undone = false;
        for journal in paths.into_iter().rev().filter_map(Abandoned::adopt) {
            any_undone |= journal.undo()?;
        }
        if any_undone {
            info!("undoing the changes that a killed tracer left in tracefs");
        }
        Ok(())
    }

    /// Whether there is a journal that [`recover`](Self::recover) has not seen yet.
    pub(crate) fn any_abandoned() -> bool {
        let is_new = |name: &str| name.starts_with(PREFIX) && !name.ends_with(WAITING);
        state_dir::look().iter().any(|(name, owner)| is_new(name) && owner.is_none())
    }
}

struct JournalStep {
    undo: Undo,
    /// What the change left. `None` if the tracer was killed before it could say, or was of version 0.1.0.
    left: Option<String>,
    is_done: bool,
}

/// What has become of a buffer since its tracer was killed.
#[derive(Clone, Copy, PartialEq)]
enum BufferUse {
    Untouched,
    /// Somebody is tracing or reading there, or has events in it.
    InUse,
    /// Somebody has used it, and has finished.
    Released,
}

struct Abandoned {
    path: PathBuf,
    file: File,
    steps: Vec<JournalStep>,
    /// When its owner last wrote to it.
    written: SystemTime,
}

impl Abandoned {
    fn adopt(path: PathBuf) -> Option<Self> {
        let mut file = File::options().read(true).append(true).open(&path).ok()?;
        file.try_lock().ok()?;
        let mut text = String::new();
        file.read_to_string(&mut text).ok()?;
        let metadata = file.metadata().ok().filter(|metadata| metadata.nlink() > 0)?;
        Some(Self { path, file, steps: parse(&text), written: metadata.modified().ok()? })
    }

    /// Returns whether it has changed anything.
    fn undo(mut self) -> io::Result<bool> {
        // All is judged first, since undoing one step changes the evidence for others.
        let mut usages = BTreeMap::new();
        let (mut due, mut done) = (Vec::new(), Vec::new());
        for (number, step) in self.steps.iter().enumerate().filter(|(_, step)| !step.is_done) {
            if let Some(buffer) = buffer_of(step.undo.path()) {
                let usage =
                    *usages.entry(buffer.name().to_owned()).or_insert_with(|| self.usage(&buffer));
                if usage == BufferUse::InUse && !hampers_others(&step.undo) {
                    continue;
                }
                if self.is_as_left(step, usage) {
                    due.push(&step.undo);
                }
            } else if step.undo.path() == Control::ftrace_enabled().as_ref()
                && self.is_as_left(step, BufferUse::Untouched)
            {
                due.push(&step.undo);
            }
            done.push(number);
        }
        Undo::apply_all(&due);
        let any_undone = !due.is_empty();

        if done.len() == self.steps.iter().filter(|step| !step.is_done).count() {
            fs::remove_file(&self.path)?;
            return Ok(any_undone);
        }
        for step in done {
            // The last line may be torn.
            write!(self.file, "\n{}", line_of(&StepNote::Done { step })?)?;
        }
        self.file.set_modified(self.written)?;
        if self.path.extension().is_none() {
            info!(
                "some settings of a killed tracer stay, since somebody else uses their buffer now"
            );
            fs::rename(&self.path, self.path.with_extension(WAITING))?;
        }
        Ok(any_undone)
    }

    fn usage(&self, buffer: &Instance) -> BufferUse {
        // The instances of our own probes have a journal to themselves, and are of use to nobody.
        if let [JournalStep { undo: Undo::RemoveInstance { .. }, .. }] = &self.steps[..] {
            return BufferUse::Untouched;
        }
        if buffer.is_held() {
            return BufferUse::InUse;
        }
        if !self.was_touched(buffer) {
            return BufferUse::Untouched;
        }
        if buffer.ensure_unused().is_err() || buffer.has_events().unwrap_or(true) {
            return BufferUse::InUse;
        }
        BufferUse::Released
    }

    /// Whether somebody has set up tracing of their own.
    fn was_touched(&self, buffer: &Instance) -> bool {
        let latest = |file: &Control| {
            let path = buffer.path(file);
            self.steps.iter().rfind(|step| step.undo.path() == path)
        };
        let differs = |file: &Control| {
            let left = latest(file).and_then(|step| step.left.as_ref());
            left.is_some_and(|left| buffer.setting(file).is_ok_and(|now| now != *left))
        };
        if differs(&Control::EVENTS) || differs(&Control::TRACER) {
            return true;
        }
        if latest(&Control::EVENTS).is_none_or(|step| step.left.is_some()) {
            let files = [Control::EVENTS, Control::TRACER, Control::TEXT];
            return files.iter().any(|file| modified(&buffer.path(file)) > self.written);
        }
        // The journal does not say which events were ours, so look for any switch that was written.
        let mut files = vec![Control::EVENTS, Control::TRACER, Control::under_events(&["enable"])];
        for event in buffer.enabled_events().unwrap_or_default() {
            files.push(Control::under_events(&[&event.system, "enable"]));
            files.push(Control::under_events(&[&event.system, &event.event, "enable"]));
        }
        // Since Linux 6.7 a file under `events` is made when it is first looked up, as here.
        let start = SystemTime::now() - TICK;
        files.iter().any(|file| {
            let time = modified(&buffer.path(file));
            time > self.written + WRITE_DELAY
                && (time < start || !file.as_ref().starts_with("events"))
        })
    }

    fn is_as_left(&self, step: &JournalStep, usage: BufferUse) -> bool {
        let path = step.undo.path();
        // A file may have been changed in several steps, which stand or fall together.
        let is_same_file =
            |other: &&JournalStep| matches!(&other.undo, Undo::Write { path: p, .. } if p == path);
        let left = match step.undo {
            Undo::Write { .. } => &self.steps.iter().rfind(is_same_file).unwrap_or(step).left,
            _ => &step.left,
        };
        match (&step.undo, left) {
            // Recordings and triggers switch it, so its value proves nothing.
            (Undo::Write { .. }, _) if path.ends_with(Control::SWITCH) => {
                usage == BufferUse::Untouched
            }
            (Undo::Write { .. }, None) if path.ends_with(Control::EVENTS) => {
                usage == BufferUse::Untouched
            }
            (_, None) => modified(path) <= self.written + WRITE_DELAY,
            // The kernel changes these by itself.
            (Undo::Write { .. }, _)
                if is_pid_list(path) || path.ends_with(Control::MAX_LATENCY) =>
            {
                modified(path) <= self.written
            }
            (Undo::Write { .. }, Some(left)) => setting_at(path).is_ok_and(|now| now == *left),
            (Undo::Append { .. }, Some(added)) => {
                let commands = commands_at(path);
                added.lines().all(|line| commands.iter().any(|command| command == line))
            }
            (Undo::RemoveInstance { .. }, Some(inode)) => {
                fs::metadata(path).is_ok_and(|found| found.ino().to_string() == *inode)
            }
        }
    }
}

fn parse(journal: &str) -> Vec<JournalStep> {
    let mut steps: Vec<JournalStep> = Vec::new();
    // A torn line stands for a change that was never made.
    for line in journal.lines() {
        if let Ok(undo) = serde_json::from_str(line) {
            steps.push(JournalStep { undo, left: None, is_done: false });
        }
        match serde_json::from_str(line) {
            Ok(StepNote::Left { step, text }) if step < steps.len() => {
                steps[step].left = Some(text)
            }
            Ok(StepNote::Done { step }) if step < steps.len() => steps[step].is_done = true,
            _ => {}
        }
    }
    steps
}

/// Our triggers would stop somebody else's tracing, and our pid lists would hide tasks from it.
fn hampers_others(undo: &Undo) -> bool {
    matches!(undo, Undo::Append { .. }) || is_pid_list(undo.path())
}

fn is_pid_list(path: &Path) -> bool {
    Control::PID_LISTS.iter().any(|list| path.ends_with(list))
}

/// The buffer that has this file or directory. `None` if that has gone.
fn buffer_of(path: &Path) -> Option<Instance> {
    if !path.exists() {
        return None;
    }
    let directory = path.ancestors().find(|directory| directory.join(Control::SWITCH).exists())?;
    let is_named = directory.parent().is_some_and(|parent| parent.ends_with("instances"));
    let name = if is_named { directory.file_name()?.to_str()? } else { "" };
    Some(Instance::new(directory.into(), name.into()))
}

fn modified(path: &Path) -> SystemTime {
    fs::metadata(path).and_then(|found| found.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::tracefs::{FakeTracefs, Settings};

    /// Changes the clock and enables an event, and leaves the journal as a killed tracer would.
    fn set_up_and_die(instance: &Instance) {
        let mut journal = Journal::open().unwrap();
        let mut settings = Settings { instance, journal: &mut journal };
        settings.set(&Control::CLOCK, "mono").unwrap();
        settings.set(&Control::ftrace_enabled(), "0").unwrap();
        settings.set(&Control::EVENTS, "kvm:kvm_exit").unwrap();
        let directory = state_dir::find().unwrap();
        let path = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        // Nobody has the copy locked.
        fs::copy(path, directory.join(format!("{PREFIX}killed"))).unwrap();
        journal.keep();
    }

    #[test]
    fn what_a_killed_tracer_left_is_undone() {
        let machine = FakeTracefs::new();
        let before = machine.snapshot();
        set_up_and_die(&machine.top());
        assert!(Journal::any_abandoned());
        Journal::recover().unwrap();
        assert_eq!(machine.snapshot(), before);
        assert!(!Journal::any_abandoned());
    }

    #[test]
    fn nothing_is_undone_under_somebody_elses_tracing() {
        let machine = FakeTracefs::new();
        set_up_and_die(&machine.top());
        machine.top().write(&Control::EVENTS, "irq:*").unwrap();
        let mut theirs = machine.snapshot();
        Journal::recover().unwrap();
        // This one would keep their functions from being traced.
        theirs.insert(machine.top().path(&Control::ftrace_enabled()), "1".into());
        assert_eq!(machine.snapshot(), theirs);
    }
}
