//! What the sync with one guest has found, in the forms that its file and the summary take.

use crate::base::ids::{Cpu, Pid, TraceId};
use crate::base::time::Nanos;
use crate::format::dat::{Sample, TimeShift, Tsc2Nsec};
use crate::format::private::sync::{Method, SyncReport, Unsynced};
use crate::timesync::estimate::Curve;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Outcome {
    /// The host thread of each guest CPU.
    pub(crate) threads: Vec<Option<Pid>>,
    /// How many of the guest's CPUs exist. It may have room for more.
    pub(crate) vcpus: usize,
    /// The last source that the map had to fall back on.
    pub(crate) mapped_by: Option<&'static str>,
    /// The online CPUs whose clocks could not be reached.
    pub(crate) unbounded: Vec<Cpu>,
    pub(crate) time_shift: Option<TimeShift>,
    pub(crate) report: Option<SyncReport>,
}

impl Outcome {
    /// Stores the curve of each guest CPU. One that has none gets another's, as the best guess.
    pub(super) fn set_curves(
        &mut self,
        curves: &[Option<Curve>],
        (method, rounds): (Method, u64),
        host: TraceId,
        tsc: Option<Tsc2Nsec>,
    ) {
        let known = || (0..).map(Cpu).zip(curves).filter_map(|(cpu, it)| Some((cpu, it.as_ref()?)));
        let Some((_, first)) = known().next() else { return };
        let samples = |curve: &Option<Curve>| {
            let samples = &curve.as_ref().unwrap_or(first).samples;
            samples.iter().map(|&(time, offset)| Sample::new(time, offset)).collect()
        };
        let cpus = curves.iter().map(samples).collect();
        self.time_shift = Some(TimeShift { host, interpolate: true, cpus });

        let bound = |curve: &Curve| match tsc {
            Some(tsc) if curve.bound != 0 => tsc.nanoseconds(curve.bound).saturating_add(1),
            _ => curve.bound,
        };
        let unsynced = known().flat_map(|(cpu, curve)| {
            curve.unsynced.iter().map(move |&(from, to, cause)| Unsynced { cpu, from, to, cause })
        });
        self.report = Some(SyncReport {
            method,
            bound_ns: known().map(|(_, curve)| bound(curve)).max().unwrap_or(0),
            cpu_bounds_ns: curves.iter().map(|curve| curve.as_ref().map(bound)).collect(),
            rounds,
            jumps: known().map(|(_, curve)| curve.jumps).max().unwrap_or(0),
            unsynced: unsynced.collect(),
        });
    }

    /// Such as "2 of 2 vCPUs mapped by ebpf, clock sync cpuid within 18.2 µs".
    pub(crate) fn describe(&self) -> String {
        let mapped = self.threads.iter().flatten().count();
        let by = self.mapped_by.map(|source| format!(" by {source}")).unwrap_or_default();
        let map = format!("{mapped} of {} vCPUs mapped{by}", self.vcpus.max(mapped));
        let Some(report) = &self.report else { return format!("{map}, no clock sync") };
        let bound = match report.bound_ns {
            0 => "exact".to_owned(),
            ns => format!("within {}", Nanos(ns)),
        };
        let counted = |count: usize, what: &str| match count {
            0 => String::new(),
            1 => format!(", 1 {what}"),
            _ => format!(", {count} {what}s"),
        };
        let jumps = counted(report.jumps as usize, "clock jump");
        let spans = counted(report.unsynced.len(), "unsynced span");
        let cpus: Vec<_> = self.unbounded.iter().map(Cpu::to_string).collect();
        let but = match cpus.is_empty() {
            true => String::new(),
            false => {
                format!(", no bound on CPU {}, where the agent could not run", cpus.join(", "))
            }
        };
        format!("{map}, clock sync {} {bound}{jumps}{spans}{but}", report.method)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Timestamp;

    #[test]
    fn bounds_are_in_nanoseconds_and_an_offline_cpu_borrows_its_samples() {
        let curve = Curve { samples: vec![(Timestamp(5), -7)], bound: 36_300, ..Curve::default() };
        let two_gigahertz = Tsc2Nsec { multiplier: 1 << 30, shift: 31, offset: 0 };
        let mut outcome =
            Outcome { threads: vec![None, Some(Pid(9))], vcpus: 2, ..Outcome::default() };
        assert_eq!(outcome.describe(), "1 of 2 vCPUs mapped, no clock sync");
        outcome.set_curves(
            &[None, Some(curve)],
            (Method::Cpuid, 2),
            TraceId(1),
            Some(two_gigahertz),
        );
        assert_eq!(outcome.describe(), "1 of 2 vCPUs mapped, clock sync cpuid within 18.2 µs");
        assert_eq!(outcome.report.unwrap().cpu_bounds_ns, [None, Some(18_151)]);
        assert_eq!(outcome.time_shift.unwrap().cpus, [[Sample::new(Timestamp(5), -7)]; 2]);
    }
}
