//! The mounted hierarchies, and the ways to spell a cgroup's path.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use procfs::FromBufRead;
use procfs::process::MountInfos;

use super::CgroupDir;

/// The hierarchies of version 1 that are worth a search, best first. Every runtime puts a task
/// that it starts into the first few, which it may not do for the unified hierarchy beside them.
const PREFERRED: [&str; 6] = ["pids", "freezer", "devices", "memory", "cpu", "name=systemd"];

/// The top cgroup of each mounted hierarchy, in the order to search them.
pub(crate) struct Hierarchies(Vec<CgroupDir>);

impl Hierarchies {
    pub(crate) fn mounted() -> Result<Self> {
        let read = |path| fs::read(path).with_context(|| format!("cannot read {path}"));
        let text = |path| read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self::new(&text("/proc/self/mountinfo")?, &text("/proc/self/cgroup")?)
    }

    /// From the text of a process's `mountinfo` and `cgroup` files.
    pub(crate) fn new(mountinfo: &str, memberships: &str) -> Result<Self> {
        let mounts = MountInfos::from_buf_read(mountinfo.as_bytes());
        let mut ranked = Vec::new();
        for mount in mounts.context("cannot understand the table of mounts")? {
            let has = |option: &str| match option.split_once('=') {
                Some((key, value)) => {
                    mount.super_options.get(key).is_some_and(|set| set.as_deref() == Some(value))
                }
                None => mount.super_options.contains_key(option),
            };
            let (rank, hierarchy) = match mount.fs_type.as_str() {
                "cgroup2" => (PREFERRED.len(), Some(0)),
                "cgroup" => {
                    let rank = PREFERRED.into_iter().position(has).unwrap_or(PREFERRED.len() + 1);
                    (rank, number_of(memberships, has))
                }
                _ => continue,
            };
            if let (Some(hierarchy), Ok(found)) = (hierarchy, fs::metadata(&mount.mount_point)) {
                let (directory, path) = (mount.mount_point, mount.root);
                ranked.push((rank, CgroupDir { directory, path, hierarchy, inode: found.ino() }));
            }
        }
        ranked.sort_by_key(|(rank, top)| (*rank, top.path.len()));
        Ok(Self(ranked.into_iter().map(|(_, top)| top).collect()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The top of the hierarchy that has the CPU controller, or would have it.
    pub(crate) fn with_cpu_controller(self) -> Option<CgroupDir> {
        let is_old =
            |top: &&CgroupDir| top.hierarchy != 0 && top.directory.join("cpu.shares").exists();
        self.0.iter().find(is_old).or(self.0.iter().find(|top| top.hierarchy == 0)).cloned()
    }

    /// Every cgroup. One that is in several hierarchies comes once for each.
    pub(crate) fn all(&self) -> impl Iterator<Item = CgroupDir> {
        self.0.iter().flat_map(CgroupDir::tree)
    }

    /// The cgroups that `spelling` may mean: a directory, a path from the root of a hierarchy, or
    /// a line of `/proc/PID/cgroup`.
    pub(crate) fn resolve(&self, spelling: &str) -> Vec<CgroupDir> {
        // Links such as /sys/fs/cgroup/cpu lead to the mount.
        let real = Path::new(spelling).is_absolute().then(|| fs::canonicalize(spelling).ok());
        if let Some(real) = real.flatten() {
            let below = |top: &CgroupDir| descend(top, real.strip_prefix(&top.directory).ok()?);
            if let Some(cgroup) = self.0.iter().find_map(below) {
                return vec![cgroup];
            }
        }
        let (hierarchy, path) = match spelling.splitn(3, ':').collect::<Vec<_>>()[..] {
            [number, _, path] if number.parse::<u32>().is_ok() => (number.parse().ok(), path),
            _ => (None, spelling),
        };
        let path = Path::new("/").join(path);
        let tops = self.0.iter().filter(|top| hierarchy.is_none_or(|n: u32| n == top.hierarchy));
        tops.filter_map(|top| descend(top, path.strip_prefix(&top.path).ok()?)).collect()
    }
}

/// The number of the hierarchy of version 1 that has one of the controllers that `has` accepts.
fn number_of(memberships: &str, has: impl Fn(&str) -> bool) -> Option<u32> {
    memberships.lines().find_map(|line| {
        let (number, rest) = line.split_once(':')?;
        rest.split(':').next()?.split(',').any(&has).then(|| number.parse().ok())?
    })
}

fn descend(top: &CgroupDir, path: &Path) -> Option<CgroupDir> {
    path.iter()
        .try_fold(top.clone(), |cgroup, name| cgroup.child(name.to_str().filter(|&n| n != "..")?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::Pid;

    /// A hybrid machine with the cgroup `/a/b` in each hierarchy.
    fn hybrid(root: &Path) -> Hierarchies {
        let mut mountinfo = String::from("1 0 0:1 / / rw - ext4 /dev/vda rw\n");
        for (name, kind, file, pid) in [
            ("unified", "cgroup2 none rw", "cgroup.threads", "20\n0\n"),
            ("systemd", "cgroup none rw,name=systemd", "tasks", "30\n"),
            ("cpu,cpuacct", "cgroup none rw,cpu,cpuacct", "tasks", "40\n"),
        ] {
            let top = root.join(name);
            fs::create_dir_all(top.join("a/b")).unwrap();
            fs::write(top.join("a/b").join(file), pid).unwrap();
            mountinfo += &format!("2 1 0:2 / {} rw - {kind}\n", top.display());
        }
        std::os::unix::fs::symlink("cpu,cpuacct", root.join("cpu")).unwrap();
        Hierarchies::new(&mountinfo, "5:cpu,cpuacct:/\n1:name=systemd:/\n0::/\n").unwrap()
    }

    #[test]
    fn each_spelling_of_a_path_finds_its_hierarchies() {
        let root = tempfile::tempdir().unwrap();
        let hierarchies = hybrid(root.path());
        let found = |spelling: &str| -> Vec<u32> {
            hierarchies.resolve(spelling).iter().map(|cgroup| cgroup.hierarchy).collect()
        };
        assert_eq!(found("/a/b"), [5, 1, 0]);
        assert_eq!(found("a//b/"), [5, 1, 0]);
        assert_eq!(found("0::/a"), [0]);
        assert_eq!(found(&format!("{}/cpu/a", root.path().display())), [5]);
        assert!(found("/a/c").is_empty() && found("/a/../../cpu/a").is_empty());
    }

    #[test]
    fn threads_include_nested_ones_until_the_cgroup_goes() {
        let root = tempfile::tempdir().unwrap();
        let cgroup = hybrid(root.path()).resolve("0::/a").remove(0);
        assert_eq!(cgroup.threads().unwrap(), [Pid(20)].into());
        fs::remove_dir_all(root.path().join("unified/a")).unwrap();
        assert!(cgroup.threads().unwrap().is_empty() && !cgroup.exists());
    }
}
