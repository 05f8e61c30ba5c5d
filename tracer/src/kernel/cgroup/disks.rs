//! The I/O controller: a cgroup's limits on its disks.

use std::fs;
use std::path::Path;

use super::{CgroupDir, Hierarchies};
use crate::base::ids::Pid;
use crate::format::private::settings::IoCgroup;

const SETTINGS: [&str; 5] = [
    "io.max",
    "blkio.throttle.read_bps_device",
    "blkio.throttle.write_bps_device",
    "blkio.throttle.read_iops_device",
    "blkio.throttle.write_iops_device",
];

impl Hierarchies {
    /// The cgroups that the I/O of a process has to pass, the innermost first.
    pub(crate) fn io_cgroups(&self, process: Pid) -> Vec<IoCgroup> {
        let memberships = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
        let all = || memberships.lines().filter_map(|line| line.split_once(":/"));
        let old = all().find(|(hierarchy, _)| hierarchy.split([':', ',']).any(|c| c == "blkio"));
        let Some((hierarchy, path)) = old.or_else(|| all().find(|line| line.0 == "0:")) else {
            return Vec::new();
        };
        let resolve =
            |above: &Path| self.resolve(&format!("{hierarchy}:/{}", above.display())).pop();
        let describe = |own: CgroupDir| IoCgroup { limits: own.io_limits(), cgroup: own.path };
        Path::new(path).ancestors().filter_map(resolve).map(describe).collect()
    }
}

impl CgroupDir {
    fn io_limits(&self) -> Vec<String> {
        let mut limits = Vec::new();
        for setting in SETTINGS {
            for line in self.read(setting).unwrap_or_default().lines() {
                let words = line.split_whitespace().filter(|word| !word.ends_with("=max"));
                limits.push([setting].into_iter().chain(words).collect::<Vec<_>>().join(" "));
            }
        }
        limits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_limits_that_are_set_are_kept() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text| fs::write(directory.path().join(name), text).unwrap();
        write("io.max", "8:0 rbps=max wbps=max riops=50 wiops=max\n");
        write("blkio.throttle.write_bps_device", "8:16 4096\n");
        assert_eq!(
            CgroupDir::fake(directory.path(), &[]).io_limits(),
            ["io.max 8:0 riops=50", "blkio.throttle.write_bps_device 8:16 4096"]
        );
    }
}
