//! The size of the kernel's table of task names, `saved_cmdlines`.
//!
//! All buffers share the table, and a change of its size empties it. So the size changes only while
//! no other tracer records, and it is put back by whoever finds that nobody traces any more. Until
//! then a file in the state directory holds the size before and after the change.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use log::warn;

use super::{Control, Tracefs, state_dir};

const SIZE: &Control = &Control::TASK_NAMES_SIZE;
/// Old kernels remember 128 task names. With this many, none is forgotten between our readings.
const LEAST_NAMES: u32 = 4096;

/// Each user of the table holds a shared lock on this file.
const USERS: &str = "names-users";
/// Locked by whoever looks at the users or changes the size.
const TURN: &str = "names-turn";
const CHANGE: &str = "names-change";

/// No other tracer changes the table's size while this lives.
pub(crate) struct NameTable {
    tracefs: Tracefs,
    directory: PathBuf,
    users: File,
}

impl NameTable {
    /// Becomes a user of the table. It gets the size `wanted`, or else with `enlarge` enough.
    pub(crate) fn join(tracefs: &Tracefs, wanted: Option<u32>, enlarge: bool) -> Result<Self> {
        let directory = state_dir::find()?;
        let users = state_dir::open(&directory.join(USERS))?;
        let table = Self { tracefs: tracefs.clone(), directory, users };
        let _turn = table.turn()?;
        let is_alone = table.users.try_lock().is_ok();
        table.users.lock_shared()?;
        let size = table.size()?;
        match wanted {
            Some(wanted) if wanted != size => {
                ensure!(
                    is_alone,
                    "--cmdlines-size would empty the kernel's table of task names, which another \
                     tracer is using: end that recording, or leave the flag out"
                );
                table.resize(size, wanted)?;
            }
            None if enlarge && size < LEAST_NAMES && is_alone => {
                table.resize(size, 2 * LEAST_NAMES)?
            }
            None if enlarge && size < LEAST_NAMES => warn!(
                "another tracer has the kernel remember only {size} task names, so those of \
                 short-lived tasks may be missing"
            ),
            _ => {}
        }
        Ok(table)
    }

    /// Puts back a size that an earlier tracer had to leave, unless somebody still needs it.
    pub(crate) fn recover(tracefs: &Tracefs) -> Result<()> {
        Self::join(tracefs, None, false).map(drop)
    }

    /// Lets the size stand.
    pub(crate) fn keep(&self) {
        // There is no such file if the size was never changed.
        let _ = fs::remove_file(self.directory.join(CHANGE));
    }

    fn turn(&self) -> Result<File> {
        let turn = state_dir::open(&self.directory.join(TURN))?;
        turn.lock()?;
        Ok(turn)
    }

    fn size(&self) -> Result<u32> {
        Ok(self.tracefs.top().setting(SIZE)?.parse()?)
    }

    /// The size from before a tracer changed it, if `size` is still that tracer's doing.
    fn original(&self, size: u32) -> Option<u32> {
        let text = fs::read(self.directory.join(CHANGE)).ok()?;
        let (before, after): (u32, u32) = serde_json::from_slice(&text).ok()?;
        (after == size).then_some(before)
    }

    fn resize(&self, size: u32, wanted: u32) -> Result<()> {
        let before = self.original(size).unwrap_or(size);
        let note = |after: u32| -> Result<()> {
            Ok(fs::write(self.directory.join(CHANGE), serde_json::to_vec(&(before, after))?)?)
        };
        note(wanted)?;
        let written = self.tracefs.top().write(SIZE, &wanted.to_string());
        // The kernel may have refused the size, or rounded it up.
        note(self.size()?)?;
        written
    }

    fn leave(&self) -> Result<()> {
        let _turn = self.turn()?;
        let is_last = self.users.try_lock().is_ok();
        self.users.unlock()?;
        if !is_last {
            return Ok(());
        }
        if let Some(before) = self.original(self.size()?) {
            // trace-cmd and `tracer extract` read the names only at their end.
            let mut buffers = self.tracefs.instances()?.into_iter().chain([self.tracefs.top()]);
            if buffers.any(|buffer| buffer.ensure_unused().is_err()) {
                return Ok(());
            }
            self.tracefs.top().write(SIZE, &before.to_string())?;
        }
        self.keep();
        Ok(())
    }
}

impl Drop for NameTable {
    fn drop(&mut self) {
        self.leave().unwrap_or_else(|error| warn!("cannot put {SIZE} back: {error:#}"));
    }
}
