//! ftrace, through tracefs.

mod claim;
mod describe;
mod instance;
mod journal;
mod name_table;
mod recovery;
mod reset;
mod ring;
mod settings;
mod state_dir;

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::Access;
use rustix::mount::MountFlags;

pub(crate) use claim::Claim;
pub(crate) use instance::Instance;
pub(crate) use journal::Journal;
pub(crate) use name_table::NameTable;
pub(crate) use reset::{FUNCTION_LISTS, PID_LISTS, cpu_mask};
pub(crate) use ring::{Batch, Ring, Stats};
pub(crate) use settings::Settings;

use super::starvation;

const MOUNT_POINTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
const TRACEFS_MAGIC: u32 = 0x7472_6163;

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
        mount().map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => not_root(),
            _ => anyhow!("cannot mount tracefs ({error}): the kernel needs CONFIG_FTRACE"),
        })?;
        Ok(Self { root: MOUNT_POINTS[0].into() })
    }

    /// Finds tracefs if it is mounted, and checks that we may use it.
    pub(crate) fn mounted() -> Result<Option<Self>> {
        starvation::guard();
        let is_tracefs = |path: &&str| {
            rustix::fs::statfs(*path).is_ok_and(|stat| stat.f_type as u32 == TRACEFS_MAGIC)
        };
        let Some(root) = MOUNT_POINTS.into_iter().find(is_tracefs) else { return Ok(None) };
        let switch = Path::new(root).join("tracing_on");
        match rustix::fs::access(&switch, Access::READ_OK).map_err(io::Error::from) {
            Ok(()) => Ok(Some(Self { root: root.into() })),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(not_root()),
            Err(error) => bail!("tracefs is empty ({error}): is the kernel in lockdown?"),
        }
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
        self.top().read_bytes(&format!("events/{system}/{event}/format"))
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

/// Mounts tracefs, and before that what a guest with no init system lacks.
fn mount() -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    for (kind, place, proof) in [("proc", "/proc", "/proc/self"), ("sysfs", "/sys", "/sys/kernel")]
    {
        if !Path::new(proof).exists() {
            fs::create_dir_all(place)?;
            rustix::mount::mount(kind, place, kind, flags, None)?;
        }
    }
    Ok(rustix::mount::mount("tracefs", MOUNT_POINTS[0], "tracefs", flags, None)?)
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
