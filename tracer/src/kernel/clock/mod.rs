//! Reads the trace clocks from user space.

mod cpu;
mod marker;
mod tsc;

use anyhow::Result;
use rustix::time::{ClockId, DynamicClockId, clock_gettime, clock_gettime_dynamic};

pub(crate) use cpu::{apic_id, cpuid, current_cpu, hurry, listed_apic_id, online_cpus, pin};
pub(crate) use tsc::{tsc_hz, tsc_instability, tsc_to_ns};

use crate::format::ids::Ticks;
use crate::timeline::estimate::{Anchor, Bracket};

/// The name of the trace clock that counts the TSC.
pub(crate) const TSC: &str = "x86-tsc";

/// The clock for a recording with guests, of those that the host has. On the TSC the sync is exact.
/// Where that is unstable, `mono` is the same on all CPUs, which the kernel's default is not.
pub(crate) fn for_guests(clocks: &[String]) -> Option<&'static str> {
    let has_tsc = clocks.iter().any(|clock| clock == TSC);
    has_tsc.then(|| if tsc_instability().is_some() { "mono" } else { TSC })
}

/// Whether a trace clock follows real time closely enough to be held against another.
pub(crate) fn tells_time(clock: &str) -> bool {
    !matches!(clock, "counter" | "uptime")
}

/// Whether the kernel has a trace clock show the same time on all CPUs.
pub(crate) fn is_same_on_all_cpus(clock: &str) -> bool {
    matches!(clock, "mono" | "mono_raw" | "boot" | "tai")
}

/// Reads one trace clock.
pub(crate) struct Reader(Source);

enum Source {
    Posix(ClockId),
    Tai,
    Tsc,
    /// No system call reads this clock, so we have events stamped with it.
    Marker(Box<marker::Marker>),
}

impl Reader {
    /// `clock` is a name in tracefs's `trace_clock`.
    pub(crate) fn open(clock: &str) -> Result<Self> {
        Ok(Self(match clock {
            "mono" => Source::Posix(ClockId::Monotonic),
            "mono_raw" => Source::Posix(ClockId::MonotonicRaw),
            "boot" => Source::Posix(ClockId::Boottime),
            "tai" => Source::Tai,
            TSC if cfg!(target_arch = "x86_64") => Source::Tsc,
            _ => Source::Marker(Box::new(marker::Marker::open(clock)?)),
        }))
    }

    pub(crate) fn now(&mut self) -> Result<Ticks> {
        Ok(self.around(|| ())?.0.from)
    }

    /// Runs `action` between two readings, with as little else between them as can be.
    pub(crate) fn around<T>(&mut self, action: impl FnOnce() -> T) -> Result<(Bracket, T)> {
        fn between<T>(read: impl Fn() -> u64, action: impl FnOnce() -> T) -> (Bracket, T) {
            let (from, result, to) = (read(), action(), read());
            (Bracket { from: Ticks(from), to: Ticks(to) }, result)
        }
        match &mut self.0 {
            Source::Posix(id) => Ok(between(|| nanoseconds(*id), action)),
            Source::Tai => Ok(between(tai, action)),
            Source::Tsc => Ok(between(cpu::cycles, action)),
            Source::Marker(marker) => marker.around(action),
        }
    }

    /// Ties this clock to `CLOCK_MONOTONIC`, the clock of eBPF's stamps.
    pub(crate) fn anchor(&mut self) -> Result<Anchor> {
        if let Source::Posix(ClockId::Monotonic) = self.0 {
            let now = self.now()?;
            return Ok(Anchor { mono: now.0, clock: Bracket::at(now) });
        }
        let (clock, mono) = self.tightest(|| nanoseconds(ClockId::Monotonic))?;
        Ok(Anchor { mono, clock })
    }

    /// The quickest of a few runs of `action`: the first is cold, and any may be interrupted.
    fn tightest(&mut self, action: impl Fn() -> u64) -> Result<(Bracket, u64)> {
        const TRIES: usize = 5;
        let mut best = self.around(&action)?;
        for _ in 1..TRIES {
            best = std::cmp::min_by_key(best, self.around(&action)?, |run| run.0.width());
        }
        Ok(best)
    }
}

fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn tai() -> u64 {
    let time = clock_gettime_dynamic(DynamicClockId::Tai).unwrap_or_default();
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::estimate::Bridge;

    #[test]
    fn a_monotonic_stamp_converts_to_where_the_clock_was() {
        for clock in ["mono", "mono_raw", "boot", TSC] {
            let mut reader = Reader::open(clock).unwrap();
            let first = reader.anchor().unwrap();
            let (truth, stamp) = reader.around(|| nanoseconds(ClockId::Monotonic)).unwrap();
            let converted = Bridge(first, reader.anchor().unwrap()).convert(stamp);
            assert!(converted.from <= truth.to && truth.from <= converted.to, "{clock}");
        }
    }
}
