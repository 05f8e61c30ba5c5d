//! The memory controller: a cgroup's limit, and how often that was reached.

use std::fs;

use super::{CgroupDir, Hierarchies};
use crate::base::ids::Pid;
use crate::format::private::settings::MemoryLimit;

/// Version 1 shows no limit as a number just below this.
const UNLIMITED: u64 = 1 << 62;

impl Hierarchies {
    /// The limits on the memory of a process, the innermost first. Their `hits` are all so far.
    pub(crate) fn memory_limits(&self, process: Pid) -> Vec<MemoryLimit> {
        let memberships = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
        let mut limits = Vec::new();
        for (hierarchy, path) in memberships.lines().filter_map(|line| line.split_once(":/")) {
            let has_memory = hierarchy.split([':', ',']).any(|controller| controller == "memory");
            if has_memory || hierarchy == "0:" {
                for ancestor in std::path::Path::new(path).ancestors() {
                    let found = self.resolve(&format!("{hierarchy}:/{}", ancestor.display()));
                    limits.extend(found.first().and_then(CgroupDir::memory_limit));
                }
            }
        }
        limits
    }
}

impl CgroupDir {
    fn memory_limit(&self) -> Option<MemoryLimit> {
        let number = |file: &str| self.read(file)?.trim().parse::<u64>().ok();
        let limits = ["memory.high", "memory.max", "memory.limit_in_bytes"].into_iter();
        let (limit, setting) = limits.filter_map(|file| Some((number(file)?, file))).min()?;
        let events = self.read("memory.events.local").unwrap_or_default();
        let hits = events.lines().filter_map(|line| {
            line.strip_prefix("high ").or(line.strip_prefix("max "))?.parse::<u64>().ok()
        });
        (limit < UNLIMITED).then(|| MemoryLimit {
            cgroup: self.path.clone(),
            setting: setting.into(),
            limit,
            used: number("memory.current").or_else(|| number("memory.usage_in_bytes")).unwrap_or(0),
            hits: hits.chain(number("memory.failcnt")).sum(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_of(files: &[(&str, &str)]) -> Option<(String, u64, u64, u64)> {
        let directory = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
        let found = CgroupDir::fake(directory.path(), &[]).memory_limit()?;
        Some((found.setting, found.limit, found.used, found.hits))
    }

    #[test]
    fn the_lower_limit_counts_in_either_version() {
        let events = ("memory.events.local", "low 9\nhigh 2\nmax 1\noom 5\n");
        let unified = [("memory.high", "900\n"), ("memory.max", "800\n"), events];
        assert_eq!(limit_of(&unified), Some(("memory.max".into(), 800, 0, 3)));
        assert_eq!(limit_of(&[("memory.high", "max\n"), ("memory.max", "max\n"), events]), None);
        let old = [
            ("memory.limit_in_bytes", "7\n"),
            ("memory.usage_in_bytes", "6"),
            ("memory.failcnt", "4"),
        ];
        assert_eq!(limit_of(&old), Some(("memory.limit_in_bytes".into(), 7, 6, 4)));
        assert_eq!(limit_of(&[("memory.limit_in_bytes", "9223372036854771712\n")]), None);
    }
}
