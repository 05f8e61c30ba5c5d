//! The user-space half of the `stacks` program: where the threads of VMMs sleep for long.

use std::time::Duration;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use tracer_common::stacks::{MOST_THREADS, Sleep, SleepFilter};

use super::arch;
use super::bpf::{self, BpfLink, Hook, Loader, Rings, embedded};
use crate::format::btf::Btf;

/// Only a sleep of at least this length is reported.
pub(crate) const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
/// Records for each CPU.
const RING_RECORDS: usize = 700;

/// A [`Sleep`], as aya takes it.
type SleepWords = [u64; size_of::<Sleep>() / 8];

/// Whether the programs need, and have, a second way to a thread's stack.
pub(super) fn has_stacks_by_task(kernel: &Btf) -> bool {
    !arch::GIVES_VCPU_STACKS && kernel.function_id("bpf_get_current_task_btf").is_some()
}

/// The program, while it is attached.
pub(crate) struct SleepWatch {
    long_sleeps: Rings<Sleep>,
    latest: HashMap<MapData, u32, SleepWords>,
    link: BpfLink,
}

/// What is left when a [`SleepWatch`] ends.
pub(crate) struct LastSleeps {
    /// Those that have ended and were not drained, and then each thread's latest.
    pub(crate) sleeps: Vec<Sleep>,
    /// Whether there were more threads than the program can follow.
    pub(crate) has_missed_threads: bool,
}

impl SleepWatch {
    pub(crate) fn start() -> Result<Self> {
        bpf::usable()?;
        let types = bpf::kernel_types()?;
        let task = |member| types.offset("task_struct", member);
        let filter = SleepFilter {
            task_pid: task("pid")?,
            task_state: task("__state").or_else(|_| task("state"))?,
            task_mm: task("mm")?,
            mm_notifiers: types.offset("mm_struct", "notifier_subscriptions")?,
            shortest_ns: SHORTEST_SLEEP.as_nanos() as u32,
            stacks_by_task: has_stacks_by_task(&types).into(),
        };
        let mut object = Loader::new(embedded!("stacks")).global("FILTER", &filter).load()?;
        Ok(Self {
            long_sleeps: object.rings("LONG_SLEEPS", RING_RECORDS)?,
            link: object.attach("switched", Hook::RawTracepoint("sched_switch"))?,
            latest: object.map("LATEST")?,
        })
    }

    /// The sleeps that have ended since the last call, with another stack than their thread's last.
    pub(crate) fn drain(&mut self) -> Vec<Sleep> {
        self.long_sleeps.drain()
    }

    pub(crate) fn finish(mut self) -> LastSleeps {
        drop(self.link);
        let mut sleeps = self.long_sleeps.drain();
        let ended = sleeps.len();
        sleeps.extend(
            self.latest.iter().flatten().map(|(_, words)| bytemuck::cast::<_, Sleep>(words)),
        );
        LastSleeps { has_missed_threads: sleeps.len() - ended >= MOST_THREADS as usize, sleeps }
    }
}
