//! Control groups of version 1 and 2: which there are, who is in them, and when that changes.

mod cpu;
mod disks;
mod hierarchy;
mod memory;
pub(crate) mod task;
mod tracepoints;
mod watch;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) use cpu::throttling_probes;
pub(crate) use hierarchy::Hierarchies;
pub(crate) use watch::CgroupWatch;

use crate::base::ids::{CgroupId, Pid};

/// A cgroup, with all that is nested in it.
#[derive(Clone, Debug)]
pub(crate) struct CgroupDir {
    directory: PathBuf,
    path: String,
    /// As `/proc/self/cgroup` numbers them: 0 for the unified hierarchy.
    hierarchy: u32,
    /// Tells it from a later cgroup of the same name.
    inode: u64,
}

impl CgroupDir {
    /// Writes `threads` into a plain directory, which then stands in for a cgroup.
    #[cfg(test)]
    pub(crate) fn fake(directory: &Path, threads: &[Pid]) -> Self {
        let text: String = threads.iter().map(|thread| format!("{thread}\n")).collect();
        fs::write(directory.join("cgroup.threads"), text).unwrap();
        let inode = fs::metadata(directory).unwrap().ino();
        Self { directory: directory.into(), path: "/fake".into(), hierarchy: 0, inode }
    }

    /// Its path from the root of its hierarchy.
    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn id(&self) -> CgroupId {
        CgroupId(self.inode as u32)
    }

    pub(crate) fn hierarchy(&self) -> u32 {
        self.hierarchy
    }

    pub(crate) fn exists(&self) -> bool {
        fs::metadata(&self.directory).is_ok_and(|found| found.ino() == self.inode)
    }

    /// The cgroup that has been made in this one's place since this one was removed.
    pub(crate) fn successor(&self) -> Option<Self> {
        let inode = fs::metadata(&self.directory).ok()?.ino();
        (inode != self.inode).then(|| Self { inode, ..self.clone() })
    }

    /// The cgroup `name` just below this one.
    pub(crate) fn child(&self, name: &str) -> Option<Self> {
        let directory = self.directory.join(name);
        let inode = fs::metadata(&directory).ok().filter(fs::Metadata::is_dir)?.ino();
        let path = format!("{}/{name}", self.path.trim_end_matches('/'));
        Some(Self { directory, path, hierarchy: self.hierarchy, inode })
    }

    /// This cgroup and all below it, parents first.
    pub(crate) fn tree(&self) -> Vec<Self> {
        let mut tree = vec![self.clone()];
        let mut next = 0;
        while let Some(parent) = tree.get(next).cloned() {
            tree.extend(subdirectories(&parent.directory).filter_map(|name| parent.child(&name)));
            next += 1;
        }
        tree
    }

    /// Every thread that has not begun to exit. A cgroup that is gone has none.
    pub(crate) fn threads(&self) -> Result<BTreeSet<Pid>> {
        let mut threads = BTreeSet::new();
        if self.exists() {
            for cgroup in self.tree() {
                threads.extend(cgroup.own_threads()?);
            }
        }
        Ok(threads)
    }

    /// The same without those of the cgroups below it, in order.
    pub(crate) fn own_threads(&self) -> Result<Vec<Pid>> {
        let path =
            self.directory.join(if self.hierarchy == 0 { "cgroup.threads" } else { "tasks" });
        let text = fs::read_to_string(&path).or_else(empty_if_removed);
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        let mut threads: Vec<_> =
            text.lines().filter_map(|line| line.parse().ok()).map(Pid).collect();
        // A task outside the reader's pid namespace shows as 0, which is the idle task to ftrace.
        threads.retain(|&thread| thread != Pid(0));
        threads.sort();
        Ok(threads)
    }
}

fn subdirectories(directory: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    directories.filter_map(|entry| entry.file_name().into_string().ok())
}

fn empty_if_removed(error: io::Error) -> io::Result<String> {
    let removed = error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV);
    if removed { Ok(String::new()) } else { Err(error) }
}
