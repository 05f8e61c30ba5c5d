//! How long each CPU's ring takes to overwrite itself.

use std::time::{Duration, Instant};

use crate::base::ids::Cpu;
use crate::base::slot;
use crate::kernel::tracefs::{Control, Instance};

/// The size of a context switch, which few events exceed.
const EVENT_BYTES: u64 = 70;

pub(super) struct Turnover {
    measured: Instant,
    /// By CPU: the events so far, and how long the ring has lately lasted.
    rings: Vec<(u64, Option<Duration>)>,
}

impl Turnover {
    /// The rings must be empty.
    pub(super) fn start() -> Self {
        Self { measured: Instant::now(), rings: Vec::new() }
    }

    /// Goes by the events since the last time.
    pub(super) fn measure(&mut self, instance: &Instance, cpus: impl Iterator<Item = Cpu>) {
        let elapsed = std::mem::replace(&mut self.measured, Instant::now()).elapsed();
        let kb = instance.read(&Control::SIZE_KB).ok().and_then(|kb| kb.trim().parse::<u64>().ok());
        let Some(room) = kb.map(|kb| (kb << 10) / EVENT_BYTES) else { return };
        for cpu in cpus {
            let (before, lasts) = slot(&mut self.rings, cpu.index());
            let written = instance.stats(cpu).written();
            let new = written.saturating_sub(std::mem::replace(before, written));
            *lasts = (new > 0).then(|| elapsed.mul_f64(room as f64 / new as f64));
        }
    }

    /// `None` if it has had no events.
    pub(super) fn of(&self, cpu: Cpu) -> Option<Duration> {
        self.rings.get(cpu.index())?.1
    }

    pub(super) fn shortest(&self) -> Option<Duration> {
        self.rings.iter().filter_map(|ring| ring.1).min()
    }
}
