//! ftrace, through tracefs.
//!
//! An [`Instance`] is one buffer, and a [`Control`] names one of its files. Changes that must be
//! taken back go through [`Settings`]. Unit tests cannot reach the real tracefs: they find the one
//! that their thread has made with `FakeTracefs::new`, or none.

mod claim;
mod control;
mod describe;
mod dynamic;
mod filters;
mod functions;
mod instance;
mod journal;
mod name_table;
mod recovery;
mod reset;
mod ring;
mod settings;
mod snapshot;
mod stack_tracer;
mod started;
mod state_dir;
#[cfg_attr(test, path = "stand_in.rs")]
mod sys;

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Access, AtFlags, CWD};

pub(crate) use claim::Claim;
pub(crate) use control::Control;
pub(crate) use dynamic::DynamicKind;
pub(crate) use instance::Instance;
pub(crate) use journal::Journal;
pub(crate) use name_table::NameTable;
pub(crate) use reset::{ResetTarget, cpu_mask};
pub(crate) use ring::{Batch, Ring, Stats, is_sparse};
pub(crate) use settings::{Kprobe, Settings};
pub(crate) use snapshot::SnapshotAction;
#[cfg(test)]
pub(crate) use sys::FakeTracefs;

/// The mounted tracefs.
#[derive(Clone, Debug)]
pub(crate) struct Tracefs {
    root: PathBuf,
}

impl Tracefs {
    /// Finds tracefs, and mounts it if nobody has.
    pub(crate) fn find() -> Result<Self> {
        if let Some(tracefs) = Self::mounted()? {
            return Ok(tracefs);
        }
        let root = sys::mount().map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => not_root(),
            _ => anyhow!("cannot mount tracefs ({error}): the kernel needs CONFIG_FTRACE"),
        })?;
        Ok(Self { root })
    }

    /// Finds tracefs if it is mounted, and checks that we may use it.
    pub(crate) fn mounted() -> Result<Option<Self>> {
        let Some(root) = sys::mount_point() else { return Ok(None) };
        match check_access(&root, Access::READ_OK).map_err(io::Error::from) {
            Ok(()) => Ok(Some(Self { root })),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(not_root()),
            Err(error) => bail!("tracefs is empty ({error}): is the kernel in lockdown?"),
        }
    }

    pub(crate) fn mount_point(&self) -> &Path {
        &self.root
    }

    pub(crate) fn check_writable(&self) -> rustix::io::Result<()> {
        check_access(&self.root, Access::WRITE_OK)
    }

    /// The top-level buffer.
    pub(crate) fn top(&self) -> Instance {
        Instance::new(self.root.clone(), String::new())
    }

    /// The instance of this name, whether or not it exists. The empty name is the top level.
    pub(crate) fn instance(&self, name: &str) -> Result<Instance> {
        if name.is_empty() {
            return Ok(self.top());
        }
        if name.contains(['/', '\0']) || name == "." || name == ".." {
            bail!("\"{name}\" cannot name an instance: use a plain file name");
        }
        Ok(Instance::new(self.root.join("instances").join(name), name.to_owned()))
    }

    /// The instance that a user has named, which must exist.
    pub(crate) fn existing(&self, name: &str) -> Result<Instance> {
        let instance = self.instance(name.trim())?;
        ensure!(
            instance.exists(),
            "{instance} does not exist: `tracer list -B` shows those that do"
        );
        Ok(instance)
    }

    /// The named instances that exist.
    pub(crate) fn instances(&self) -> Result<Vec<Instance>> {
        self.top().list("instances")?.iter().map(|name| self.instance(name)).collect()
    }

    /// Makes an instance for our own probes.
    pub(crate) fn private_instance(&self, purpose: &str) -> Result<PrivateInstance> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let instance =
            self.instance(&format!("tracer-{purpose}-{}-{number}", std::process::id()))?;
        let mut journal = Journal::open()?;
        journal.create(&instance)?;
        Ok(PrivateInstance { instance, _journal: journal })
    }

    /// The text of an event's `format` file.
    pub(crate) fn event_format(&self, system: &str, event: &str) -> Result<Vec<u8>> {
        self.top().read_bytes(&Control::under_events(&[system, event, "format"]))
    }
}

/// An instance that is removed when this is dropped. Close its files first.
pub(crate) struct PrivateInstance {
    instance: Instance,
    _journal: Journal,
}

impl Deref for PrivateInstance {
    type Target = Instance;

    fn deref(&self) -> &Instance {
        &self.instance
    }
}

/// By the effective user: gpuvis has its users make trace-cmd setuid.
fn check_access(root: &Path, access: Access) -> rustix::io::Result<()> {
    rustix::fs::accessat(CWD, root.join(Control::SWITCH), access, AtFlags::EACCESS)
}

fn not_root() -> anyhow::Error {
    anyhow!("tracing needs root, for tracefs: run this again with sudo")
}

/// Reads a whole file of the kernel's, whose size is not known beforehand.
fn read_file(path: &Path) -> Result<Vec<u8>> {
    use std::io::Read;
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(path)
        .and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}
