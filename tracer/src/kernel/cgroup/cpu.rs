//! The CPU controller: a cgroup's limit, and how to trace the throttling that it causes.

use std::fs;

use anyhow::Result;

use super::CgroupDir;
use crate::format::private::tasks::{Quota, THROTTLED, UNTHROTTLED};
use crate::kernel::bpf;
use crate::kernel::tracefs::Kprobe;

impl CgroupDir {
    pub(super) fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.directory.join(file)).ok()
    }

    /// Its own limit, if it has one.
    pub(crate) fn quota(&self) -> Option<Quota> {
        let number = |text: &str| text.trim().parse().ok();
        if self.hierarchy == 0 {
            let text = self.read("cpu.max")?;
            let (quota, period) = text.split_once(' ')?;
            return Some(Quota { quota_us: number(quota)?, period_us: number(period)? });
        }
        Some(Quota {
            quota_us: number(&self.read("cpu.cfs_quota_us")?)?,
            period_us: number(&self.read("cpu.cfs_period_us")?)?,
        })
    }

    /// In how many periods its own limit has throttled it.
    pub(crate) fn times_throttled(&self) -> u64 {
        let text = self.read("cpu.stat").unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("nr_throttled ")?.parse().ok()).unwrap_or(0)
    }
}

/// The kprobes that report throttling, for which the kernel has no tracepoint.
///
/// The scheduler calls these two functions for a cgroup and each one below it, with its
/// `task_group` and the CPU's run queue. It does so through pointers, so they are never inlined.
pub(crate) fn throttling_probes() -> Result<[Kprobe; 2]> {
    let types = bpf::kernel_types()?;
    let fields = format!(
        "id=+{}(+{}(+{}($arg1))):u64 target_cpu=+{}($arg2):s32 quota=+{}($arg1):s64 \
         period=+{}($arg1):s64",
        types.offset("kernfs_node", "id")?,
        types.offset("cgroup", "kn")?,
        types.offset("task_group", "css.cgroup")?,
        types.offset("rq", "cpu")?,
        types.offset("task_group", "cfs_bandwidth.quota")?,
        types.offset("task_group", "cfs_bandwidth.period")?,
    );
    let probe =
        |event, functions| Kprobe { event, functions, fields: fields.clone(), filter: None };
    Ok([probe(THROTTLED, &["tg_throttle_down"]), probe(UNTHROTTLED, &["tg_unthrottle_up"])])
}
