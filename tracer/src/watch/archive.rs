//! The directory of incidents.
//!
//! Each saved recording is `TIME-VM.dat`, its guests' files, and an *entry*, `TIME-VM.json`, which
//! lists those files and what was found in them. All are made in `.unfinished`, the entry last, and
//! then moved out. No file is ever removed from the directory unless an entry lists it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use log::{debug, warn};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::ids::Pid;
use crate::base::text::path_component;
use crate::record::missing_room;

const VERSION: u32 = 1;
const UNFINISHED: &str = ".unfinished";
/// More recordings are not kept, however small they are.
const MOST_ENTRIES: usize = 10_000;
const LONGEST_ENTRY: u64 = 16 << 20;

/// One VM's stall. `docs/json.md` describes the fields.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "event", rename = "incident")]
pub(crate) struct Incident {
    /// Seconds since the Unix epoch.
    pub(crate) time: f64,
    pub(crate) vm: Option<String>,
    pub(crate) pid: Option<Pid>,
    /// The VM's number in Proxmox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) vmid: Option<u32>,
    /// In an entry, this is only the file's name.
    pub(crate) file: String,
    pub(crate) trigger: String,
    pub(crate) subject: Option<String>,
    pub(crate) stall_ns: Option<u64>,
    pub(crate) ended: bool,
    pub(crate) skipped: u64,
    pub(crate) findings: Vec<Value>,
}

impl Incident {
    /// The causes of its findings, the largest first.
    pub(crate) fn causes(&self) -> impl Iterator<Item = &str> {
        self.findings.iter().filter_map(|finding| finding["cause"].as_str())
    }

    /// `none` if it has no finding.
    pub(crate) fn main_cause(&self) -> &str {
        self.causes().next().unwrap_or("none")
    }
}

#[derive(Deserialize, Serialize)]
struct Entry {
    version: u32,
    /// The host's first.
    files: Vec<String>,
    incidents: Vec<Incident>,
}

impl Entry {
    fn read(path: &Path) -> Result<Self> {
        let mut text = Vec::new();
        File::open(path)?.take(LONGEST_ENTRY).read_to_end(&mut text)?;
        let version = serde_json::from_slice::<Value>(&text)?["version"].as_u64().unwrap_or(0);
        ensure!(
            version <= VERSION.into(),
            "it has version {version}, and this tracer knows {VERSION}: upgrade tracer"
        );
        let entry: Self = serde_json::from_slice(&text)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let is_its_own = |name: &String| {
            name.starts_with(&*stem) && name.ends_with(".dat") && !name.contains('/')
        };
        ensure!(
            !entry.files.is_empty() && entry.files.iter().all(is_its_own),
            "it lists files of others"
        );
        Ok(entry)
    }

    /// Its incidents, as they are in `directory`.
    fn into_incidents(self, directory: &Path) -> impl Iterator<Item = Incident> + use<> {
        let file = directory.join(&self.files[0]).to_string_lossy().into_owned();
        self.incidents.into_iter().map(move |incident| Incident { file: file.clone(), ..incident })
    }
}

/// The entries of a directory, the oldest first. One that cannot be read is warned of.
fn entries(directory: &Path) -> io::Result<impl Iterator<Item = (String, Entry)> + use<>> {
    let names =
        fs::read_dir(directory)?.flatten().filter_map(|file| file.file_name().into_string().ok());
    let has_time = |name: &str| {
        name.split_once('T').is_some_and(|(day, _)| day.len() == 8 && day.parse::<u32>().is_ok())
    };
    let mut names: Vec<_> =
        names.filter(|name| has_time(name) && name.ends_with(".json")).collect();
    names.sort_unstable();
    let directory = directory.to_owned();
    Ok(names.into_iter().filter_map(move |name| {
        let path = directory.join(&name);
        let entry = path.is_file().then(|| Entry::read(&path))?;
        let entry = entry.inspect_err(|error| warn!("leaving out {}: {error:#}", path.display()));
        Some((name, entry.ok()?))
    }))
}

/// The incidents whose files are still there, the oldest first.
pub(crate) fn list(directory: &Path) -> Result<Vec<Incident>> {
    let (shown, directory) = (directory.display(), std::path::absolute(directory)?);
    let entries = entries(&directory).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow::anyhow!("there is no {shown}: start `tracer watch`, or give its --dir")
        }
        ErrorKind::PermissionDenied => anyhow::anyhow!("cannot read {shown}: run this as root"),
        _ => anyhow::anyhow!("cannot read {shown}: {error}"),
    })?;
    let entries = entries.filter(|(_, entry)| directory.join(&entry.files[0]).exists());
    let mut incidents: Vec<_> =
        entries.flat_map(|(_, entry)| entry.into_incidents(&directory)).collect();
    incidents.sort_by(|a, b| a.time.total_cmp(&b.time));
    Ok(incidents)
}

/// What is remembered of an entry.
struct Kept {
    /// Its own name last.
    files: Vec<String>,
    bytes: u64,
    /// The VM and the cause of its first incident.
    kind: (Option<String>, String),
}

/// The directory, for the one process that writes to it.
pub(super) struct Archive {
    directory: PathBuf,
    lock: File,
    most_bytes: u64,
    pub(super) min_free: Option<u64>,
    /// The oldest first.
    kept: Vec<Kept>,
}

impl Archive {
    pub(super) fn open(directory: &Path, most_bytes: u64, min_free: Option<u64>) -> Result<Self> {
        let refusal =
            || format!("cannot write to {}: choose another place with --dir", directory.display());
        let directory = std::path::absolute(directory).with_context(refusal)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&directory).with_context(refusal)?;
        let lock = File::open(&directory).with_context(refusal)?;
        ensure!(
            !matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)),
            "another `tracer watch` saves to {}: end that, or choose another place with --dir",
            directory.display()
        );
        rustix::fs::access(&directory, rustix::fs::Access::WRITE_OK).with_context(refusal)?;
        let mut archive = Self { directory, lock, most_bytes, min_free, kept: Vec::new() };
        // A killed process may have been moving these out.
        if archive.unfinished().symlink_metadata().is_ok_and(|found| found.is_dir()) {
            for (name, entry) in entries(&archive.unfinished()).with_context(refusal)? {
                archive.move_out(&name, &entry).with_context(refusal)?;
            }
        }
        archive.clear_unfinished();
        for (name, entry) in entries(&archive.directory).with_context(refusal)? {
            archive.remember(name, &entry);
        }
        archive.shrink(0, 0);
        Ok(archive)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.kept.iter().map(|kept| kept.bytes).sum()
    }

    fn unfinished(&self) -> PathBuf {
        self.directory.join(UNFINISHED)
    }

    pub(super) fn clear_unfinished(&self) {
        // What stays in the way shows when the next recording is begun.
        let _ = fs::remove_dir_all(self.unfinished());
    }

    /// Makes room for about `bytes`, and gives the path for a host's file. `time` is its incident's.
    pub(super) fn begin(&mut self, time: jiff::Timestamp, vm: &str, bytes: u64) -> Result<PathBuf> {
        // If the disk is full for other reasons, removing all that we have would not help for long.
        let lacking = missing_room(&self.lock, bytes, self.min_free)?;
        ensure!(lacking <= 2 * bytes && lacking <= self.bytes(), "the disk is too full");
        self.shrink(bytes.min(self.most_bytes / 2), lacking);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        DirBuilder::new().mode(0o700).create(self.unfinished())?;
        let mut stem = format!("{}-{}", time.strftime("%Y%m%dT%H%M%S%.3fZ"), path_component(vm));
        let is_taken = |stem: &str| {
            ["dat", "json"]
                .iter()
                .any(|kind| self.directory.join(format!("{stem}.{kind}")).exists())
        };
        while is_taken(&stem) {
            stem.push('+');
        }
        Ok(self.unfinished().join(stem + ".dat"))
    }

    /// `files` are those that have been made since [`Self::begin`], the host's first.
    pub(super) fn keep(
        &mut self,
        files: &[PathBuf],
        incidents: Vec<Incident>,
    ) -> Result<Vec<Incident>> {
        let name_of =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let path = files[0].with_extension("json");
        let files: Vec<_> = files.iter().map(|path| name_of(path)).collect();
        let incidents =
            incidents.into_iter().map(|one| Incident { file: files[0].clone(), ..one }).collect();
        let (name, entry) = (name_of(&path), Entry { version: VERSION, files, incidents });
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        file.write_all(&serde_json::to_vec(&entry)?)?;
        let bytes = size_of(&self.unfinished(), entry.files.iter().chain([&name]));
        ensure!(bytes <= self.most_bytes, "it is larger than --max-disk");
        self.shrink(bytes, 0);
        self.move_out(&name, &entry)?;
        self.remember(name, &entry);
        Ok(entry.into_incidents(&self.directory).collect())
    }

    fn move_out(&self, name: &str, entry: &Entry) -> io::Result<()> {
        for name in entry.files.iter().map(String::as_str).chain([name]) {
            match fs::rename(self.unfinished().join(name), self.directory.join(name)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn remember(&mut self, name: String, entry: &Entry) {
        let files: Vec<_> = entry.files.iter().cloned().chain([name]).collect();
        let kind =
            entry.incidents.first().map(|first| (first.vm.clone(), first.main_cause().into()));
        self.kept.push(Kept {
            bytes: size_of(&self.directory, &files),
            files,
            kind: kind.unwrap_or_default(),
        });
    }

    /// Removes recordings until `bytes` more fit the budget, and at least `freed` have been freed.
    /// The oldest of the most numerous kind goes first.
    fn shrink(&mut self, bytes: u64, mut freed: u64) {
        let is_over = |archive: &Self| {
            archive.bytes() + bytes > archive.most_bytes || archive.kept.len() >= MOST_ENTRIES
        };
        if is_over(self) {
            // The user may have removed some.
            self.kept
                .iter_mut()
                .for_each(|kept| kept.bytes = size_of(&self.directory, &kept.files));
            self.kept.retain(|kept| kept.bytes > 0);
        }
        while freed > 0 || is_over(self) {
            let mut counts = BTreeMap::<_, usize>::new();
            self.kept.iter().for_each(|kept| *counts.entry(&kept.kind).or_default() += 1);
            let most = counts.values().max();
            let Some(oldest) = self.kept.iter().position(|kept| counts.get(&kept.kind) == most)
            else {
                return;
            };
            let gone = self.kept.remove(oldest);
            for name in &gone.files {
                fs::remove_file(self.directory.join(name))
                    .unwrap_or_else(|error| debug!("{name}: {error}"));
            }
            freed = freed.saturating_sub(gone.bytes);
        }
    }
}

/// What these files take on their disk.
fn size_of<'a>(directory: &Path, names: impl IntoIterator<Item = &'a String>) -> u64 {
    let files = names.into_iter().filter_map(|name| directory.join(name).symlink_metadata().ok());
    files.map(|file| file.len().next_multiple_of(file.blksize().clamp(512, 4096))).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each takes 8 KiB.
    fn save(archive: &mut Archive, second: i64, vm: &str, cause: &str) -> Result<Vec<Incident>> {
        let path = archive.begin(jiff::Timestamp::from_second(second)?, vm, 8192)?;
        fs::write(&path, "events")?;
        let incident = json!({"time": second, "vm": vm, "file": "", "trigger": "vcpu", "ended": true,
            "skipped": 0, "findings": [{"cause": cause}]});
        let kept = archive.keep(&[path], vec![serde_json::from_value(incident)?]);
        archive.clear_unfinished();
        kept
    }

    fn listed(directory: &Path) -> Vec<u64> {
        list(directory).unwrap().iter().map(|incident| incident.time as u64).collect()
    }

    #[test]
    fn the_oldest_of_the_most_alike_goes_first_and_other_files_stay() {
        let directory = tempfile::tempdir().unwrap();
        let notes = directory.path().join("19700101T000002.000Z-web.dat.txt");
        fs::write(&notes, "mine").unwrap();
        let mut archive = Archive::open(directory.path(), 4 * 8192, Some(0)).unwrap();
        let kinds = [
            ("db", "vm.paused"),
            ("web", "cpu.limit"),
            ("web", "cpu.limit"),
            ("web", "vmm.lock"),
            ("web", "cpu.limit"),
            ("../x", "vm.paused"),
        ];
        for (second, (vm, cause)) in (1..).zip(kinds) {
            let file = PathBuf::from(&save(&mut archive, second, vm, cause).unwrap()[0].file);
            assert!(file.exists() && file.parent() == Some(directory.path()), "{file:?}");
        }
        assert_eq!((listed(directory.path()), archive.bytes()), (vec![1, 4, 5, 6], 4 * 8192));
        assert!(
            Archive::open(directory.path(), 0, None)
                .is_err_and(|error| error.to_string().contains("another"))
        );
        drop(archive);
        Archive::open(directory.path(), 2 * 8192, None).unwrap();
        assert_eq!((listed(directory.path()), notes.exists()), (vec![5, 6], true));
    }

    #[test]
    fn a_disk_that_others_have_filled_costs_no_saved_incident() {
        let directory = tempfile::tempdir().unwrap();
        let mut archive = Archive::open(directory.path(), 1 << 20, Some(0)).unwrap();
        save(&mut archive, 1, "web", "cpu.limit").unwrap();
        archive.min_free = Some(u64::MAX / 2);
        assert!(save(&mut archive, 2, "web", "cpu.limit").is_err());
        assert_eq!(listed(directory.path()), [1]);
    }

    #[test]
    fn what_a_killed_process_left_is_finished_or_removed() {
        let directory = tempfile::tempdir().unwrap();
        let mut archive = Archive::open(directory.path(), 1 << 20, Some(0)).unwrap();
        save(&mut archive, 1, "web", "cpu.limit").unwrap();
        let half = archive.begin(jiff::Timestamp::UNIX_EPOCH, "db", 0).unwrap();
        fs::write(&half, "half").unwrap();
        let entry = "19700101T000001.000Z-web.json";
        fs::rename(directory.path().join(entry), archive.unfinished().join(entry)).unwrap();
        drop(archive);
        Archive::open(directory.path(), 1 << 20, Some(0)).unwrap();
        assert_eq!(
            (listed(directory.path()), fs::read_dir(directory.path()).unwrap().count()),
            (vec![1], 2)
        );
    }

    #[test]
    fn an_entry_that_lists_a_strangers_file_is_left_out() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("mine.dat"), "events").unwrap();
        let entry = json!({"version": 1, "files": ["mine.dat"], "incidents": []});
        fs::write(directory.path().join("19700101T000001.000Z-web.json"), entry.to_string())
            .unwrap();
        Archive::open(directory.path(), 0, Some(0)).unwrap();
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 2);
    }
}
