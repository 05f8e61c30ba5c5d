//! A recording on disk as it arrives, from which its files can be made at any moment.
//!
//! The spool of `trace.dat` is the directory `trace.dat.spool`. With M for a machine's number, it
//! holds:
//!
//! | File | Content |
//! |---|---|
//! | `manifest` | The spool's version and the machines, in JSON. Its owner keeps it locked |
//! | `M-head`, `M-buffers` | The metadata as an agent would send it, and the buffers in JSON |
//! | `M-symbols`, `M-names`, `M-remark` | See [`Part`] |
//! | `M-options-SLOT` | A file head that holds only options |
//! | `M-data-BUFFER-CPU`, `M-report-BUFFER` | Sub-buffers, or a latency tracer's text |
//! | `ballast` | Room that is given up when the disk is full, for the last metadata |

mod directory;
mod finish;
mod output;
mod tally;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use log::warn;
use serde::{Deserialize, Serialize};

use super::store::{MachineNumber, Part, Slot, Store};
use crate::capture::Sink;
use crate::format::dat::{Compression, Head, Version};
use crate::format::ids::Cpu;
use crate::plan::Plan;
use directory::{Directory, Growing};
pub(crate) use finish::Summary;

const VERSION: u32 = 1;
const SUFFIX: &str = ".spool";
const MANIFEST: &str = "manifest";
const BALLAST: &str = "ballast";
const BALLAST_SIZE: u64 = 256 << 10;
/// The newest task names are kept, in two halves of this size.
const NAMES_HALF: usize = 16 << 20;

#[derive(Deserialize, Serialize)]
struct Manifest {
    version: u32,
    #[serde(default)]
    machines: Vec<MachineEntry>,
}

#[derive(Deserialize, Serialize)]
struct MachineEntry {
    /// `None` for the host.
    guest: Option<String>,
    /// `None` for a file of version 6.
    compression: Option<String>,
}

impl MachineEntry {
    fn new(guest: Option<&String>, version: Version) -> Self {
        let compression = (version != Version::V6).then(|| version.compression().name().into());
        Self { guest: guest.cloned(), compression }
    }

    fn version(&self) -> Version {
        let compression = |name| Compression::from_name(name).unwrap_or(Compression::Zstd);
        self.compression.as_deref().map(compression).map_or(Version::V6, Version::V7)
    }
}

pub(crate) struct Spool {
    path: PathBuf,
    directory: Arc<Directory>,
    machines: Vec<MachineEntry>,
    /// `-m`.
    cap: Option<u64>,
    names: Mutex<BTreeMap<MachineNumber, Growing>>,
    _lock: File,
}

impl Spool {
    /// Makes a new spool beside the plan's output, after checking that its files can be written.
    pub(crate) fn create(plan: &Plan) -> Result<Self> {
        let guests = plan.guests.iter().map(|g| MachineEntry::new(Some(&g.name), g.version));
        let machines: Vec<_> =
            [MachineEntry::new(None, plan.version)].into_iter().chain(guests).collect();
        for machine in &machines {
            output::check(&output::path(&plan.output, machine.guest.as_deref()))?;
        }
        let manifest = Manifest { version: VERSION, machines };
        let refusal =
            || format!("cannot write {}: choose another place with -o", plan.output.display());
        let (path, directory) = make_directory(&plan.output).with_context(refusal)?;
        let lock = begin(&directory, &manifest).inspect_err(|_| remove(&path, &directory));
        Ok(Self::new(path, directory, manifest, plan.cap, lock.with_context(refusal)?))
    }

    /// Opens a spool whose recorder has gone.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // A slash at its end would have a symlink followed.
        let path: PathBuf = path.components().collect();
        let shown = path.display();
        let directory = Directory::open(&path).with_context(|| format!("cannot open {shown}"))?;
        let lock =
            directory.open_file(MANIFEST)?.with_context(|| format!("{shown} is not a spool"))?;
        let is_live = matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_live, "a tracer is still using {shown}: end that, and it writes its own files");
        let manifest: Manifest = serde_json::from_reader(io::BufReader::new(&lock))
            .with_context(|| format!("{shown} holds no recording: remove it"))?;
        let version = manifest.version;
        ensure!(
            version <= VERSION,
            "{shown} has version {version}, and this tracer knows {VERSION}: upgrade tracer"
        );
        Ok(Self::new(path, directory, manifest, None, lock))
    }

    fn new(
        path: PathBuf,
        directory: Directory,
        manifest: Manifest,
        cap: Option<u64>,
        lock: File,
    ) -> Self {
        let (directory, machines) = (Arc::new(directory), manifest.machines);
        Self { path, directory, machines, cap, names: Mutex::default(), _lock: lock }
    }

    /// The spools in a directory, each with the name of its host's file.
    pub(crate) fn list(directory: &Path) -> Vec<(PathBuf, PathBuf)> {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let spools = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut found: Vec<_> =
            spools.filter_map(|e| Some((e.path(), Self::output_of(&e.path())?))).collect();
        found.sort();
        found
    }

    /// The host's file of the spool at `path`, if its name is that of a spool.
    pub(crate) fn output_of(path: &Path) -> Option<PathBuf> {
        let path: PathBuf = path.components().collect();
        let is_numbered = path.extension()?.to_str()?.parse::<u32>().is_ok();
        let path = if is_numbered { path.with_extension("") } else { path };
        (path.extension()? == &SUFFIX[1..]).then(|| path.with_extension(""))
    }

    pub(crate) fn remove(&self) {
        remove(&self.path, &self.directory);
    }

    fn try_put(&self, machine: MachineNumber, part: &Part) -> io::Result<()> {
        let replace =
            |name: &str, bytes: &[u8]| self.directory.replace(&file(machine, name), bytes);
        match part {
            Part::Head(head, buffers) => {
                replace("buffers", &serde_json::to_vec(buffers)?)?;
                replace("head", &head.encode(Version::V7(Compression::None))?)
            }
            Part::Symbols(packed) => replace("symbols", packed),
            Part::Names(lines) => {
                let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
                let name = file(machine, "names");
                match names.entry(machine) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(Growing::new(self.directory.clone(), name, Some(NAMES_HALF))?)
                    }
                }
                .put(lines)
            }
            Part::Options(slot, options) => {
                let head = Head { options: options.clone(), ..Head::default() };
                let slot = match slot {
                    Slot::Guest(guest) => format!("guest-{:05}", guest.0),
                    other => format!("{other:?}").to_lowercase(),
                };
                replace(&format!("options-{slot}"), &head.encode(Version::V7(Compression::None))?)
            }
            Part::Remark(text) => replace("remark", text.as_bytes()),
            Part::Report(buffer, text) => replace(&format!("report-{buffer}"), text),
        }
    }
}

impl Store for Spool {
    fn put(&self, machine: MachineNumber, part: Part) -> io::Result<()> {
        self.try_put(machine, &part).inspect_err(|_| {
            self.directory.remove(BALLAST);
            // The first error stands, so that the recording ends.
            let _ = self.try_put(machine, &part);
        })
    }

    fn sink(
        &self,
        machine: MachineNumber,
        buffer: usize,
        cpu: Cpu,
        page_size: usize,
    ) -> io::Result<Box<dyn Sink>> {
        let half = self.cap.map(|cap| (cap as usize / 2).next_multiple_of(page_size));
        Ok(Box::new(Growing::new(self.directory.clone(), data_file(machine, buffer, cpu), half)?))
    }
}

fn file(machine: MachineNumber, name: &str) -> String {
    format!("{}-{name}", machine.0)
}

fn data_file(machine: MachineNumber, buffer: usize, cpu: Cpu) -> String {
    file(machine, &format!("data-{buffer}-{cpu}"))
}

/// Takes the first name that is free, so that no earlier spool is touched.
fn make_directory(output: &Path) -> Result<(PathBuf, Directory)> {
    for number in 1..1000 {
        let mut path = output.as_os_str().to_owned();
        path.push(if number == 1 { SUFFIX.into() } else { format!("{SUFFIX}.{number}") });
        let path = PathBuf::from(path);
        match Directory::create(&path) {
            Ok(directory) => return Ok((path, directory)),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            Err(_) if Spool::open(&path).is_ok() => {
                warn!(
                    "an earlier recording waits in {0}: `tracer restore {0}` saves it",
                    path.display()
                );
            }
            Err(_) => {}
        }
    }
    bail!("it has too many spools")
}

fn begin(directory: &Directory, manifest: &Manifest) -> io::Result<File> {
    let mut lock = directory.create_file(MANIFEST)?;
    // Not every file system has locks, or can reserve room.
    let _ = lock.try_lock();
    lock.write_all(&serde_json::to_vec(manifest)?)?;
    let ballast = directory.create_file(BALLAST)?;
    let _ = rustix::fs::fallocate(ballast, rustix::fs::FallocateFlags::empty(), 0, BALLAST_SIZE);
    Ok(lock)
}

fn remove(path: &Path, directory: &Directory) {
    // Without it, what a crash leaves of the rest is not taken for a recording.
    directory.remove(MANIFEST);
    let is_ours = |name: &&String| {
        let start = name.trim_start_matches("new-").split('-').next().unwrap_or_default();
        start == BALLAST || start.parse::<usize>().is_ok()
    };
    directory
        .names()
        .unwrap_or_default()
        .iter()
        .filter(is_ours)
        .for_each(|name| directory.remove(name));
    fs::remove_dir(path).unwrap_or_else(|error| warn!("cannot remove {}: {error}", path.display()));
}

#[cfg(test)]
mod tests;
