//! Gathers losses into findings, and decides which are large enough to be one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::describe::Describer;
use super::log::StallLog;
use super::losses::{Entry, Stall};
use crate::analysis::engine::{Cause, Culprit, Detail};
use crate::base::ids::{Pid, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::stats::{TimeTotals, grouped};

/// A loss is a finding if it has one stall this long,
pub(crate) const LONG_STALL: Nanos = Nanos::millis(50);
/// or takes this much of a [`super::losses::BURST_WINDOW`],
const HEAVY_BURST: Nanos = Nanos::millis(100);
/// or this share of a vCPU's time, in percent.
const LARGE_SHARE: u64 = 5;
/// The share for a cause that a healthy VM has too.
const LARGE_ORDINARY_SHARE: u64 = 20;
/// The burst for a storm of exits, much of whose cost is in switches that no event shows.
const HEAVY_STORM: Nanos = Nanos::millis(60);

/// `docs/json.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) vm: Option<String>,
    pub(crate) cause: Cause,
    pub(crate) ns: Nanos,
    pub(crate) count: u64,
    pub(crate) worst_ns: Nanos,
    pub(crate) worst_at_ns: Ticks,
    pub(crate) culprit: NamedCulprit,
    pub(crate) evidence: Vec<String>,
    pub(crate) cure: String,
    pub(crate) vcpus: Vec<VcpuLoss>,
    /// Empty unless it was asked for.
    #[serde(skip)]
    pub(crate) log: StallLog,
}

/// All that a VM has lost to one cause, be that a finding or not.
#[derive(Debug)]
pub(crate) struct CauseLoss {
    pub(crate) cause: Cause,
    pub(crate) time: Nanos,
    pub(crate) log: StallLog,
}

/// The largest first.
pub(super) fn by_cause(entries: &[Entry]) -> Vec<CauseLoss> {
    let groups = grouped(entries.iter().cloned(), |entry| entry.cause, |entry| entry.loss.time);
    let groups = groups.into_iter().map(|(_, entries)| Group { entries, is_mixed: true });
    groups
        .map(|group| CauseLoss { cause: group.first().cause, time: group.time(), log: group.log() })
        .collect()
}

#[derive(Debug, Serialize)]
pub(crate) struct VcpuLoss {
    /// Such as `web/0`.
    pub(crate) vcpu: String,
    pub(crate) ns: Nanos,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct NamedCulprit {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) comm: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tid: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) vm: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cgroup: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) subject: Option<String>,
}

impl NamedCulprit {
    pub(crate) fn in_short(&self) -> Option<String> {
        let Self { comm, tid, cgroup, device, subject, .. } = self;
        let task =
            comm.as_ref().map(|comm| tid.map_or(comm.clone(), |tid| format!("{comm}-{tid}")));
        subject.clone().or(task).or(cgroup.clone()).or(device.clone())
    }
}

/// Losses of one VM to one cause. The first is the largest, and names the culprit.
pub(super) struct Group {
    pub(super) entries: Vec<Entry>,
    /// Whether its culprits are unrelated, and each too small for a finding of its own.
    pub(super) is_mixed: bool,
}

impl Group {
    pub(super) fn first(&self) -> &Entry {
        &self.entries[0]
    }

    /// Whether it is requests that waited, and not vCPUs.
    pub(super) fn is_of_io(&self) -> bool {
        let Entry { cause, culprit, .. } = self.first();
        let is_of_server = || matches!(self.details().first(), Some((Detail::Backend(_), _)));
        cause.is_backend()
            || *cause == Cause::Unknown && is_of_server()
            || matches!(cause, Cause::DiskDevice | Cause::DiskLimit)
            || matches!(
                culprit,
                Culprit::OutsideTask(_) | Culprit::OutsideIrq(_) | Culprit::Outside
            )
    }

    pub(super) fn by_vcpu(&self) -> BTreeMap<VcpuIndex, Nanos> {
        let mut times = BTreeMap::<_, Nanos>::new();
        self.entries
            .iter()
            .for_each(|entry| *times.entry(entry.vcpu).or_default() += entry.loss.time);
        times
    }

    /// That of all vCPUs together. A pause holds them all at once, and counts once.
    pub(super) fn time(&self) -> Nanos {
        let times = self.by_vcpu().into_values();
        if self.first().cause == Cause::Paused {
            times.max().unwrap_or_default()
        } else {
            times.sum()
        }
    }

    /// That of the same stalls.
    pub(super) fn log(&self) -> StallLog {
        let longest = self.by_vcpu().into_iter().max_by_key(|(_, time)| *time).map(|most| most.0);
        let counts = |entry: &&Entry| entry.cause != Cause::Paused || Some(entry.vcpu) == longest;
        let mut all = StallLog::default();
        for log in self.entries.iter().filter(counts).filter_map(|entry| entry.loss.log.as_ref()) {
            all.merge(log);
        }
        all
    }

    pub(super) fn stalls(&self) -> u64 {
        let counts = self.entries.iter().map(|entry| entry.loss.stalls);
        if self.first().cause == Cause::Paused { counts.max().unwrap_or(0) } else { counts.sum() }
    }

    pub(super) fn worst(&self) -> (VcpuIndex, Stall) {
        let worst =
            self.entries.iter().max_by_key(|entry| entry.loss.worst).unwrap_or(self.first());
        (worst.vcpu, worst.loss.worst)
    }

    pub(super) fn culprits(&self) -> usize {
        self.entries.iter().map(|entry| entry.culprit).collect::<BTreeSet<_>>().len()
    }

    /// The details of the first entry's culprit, with their times, the largest first.
    pub(super) fn details(&self) -> Vec<(Detail, Nanos)> {
        let mut totals = TimeTotals::default();
        for entry in self.entries.iter().filter(|entry| entry.culprit == self.first().culprit) {
            entry
                .loss
                .details
                .largest_first()
                .into_iter()
                .for_each(|(detail, sum)| totals.add(detail, sum.time));
        }
        totals.largest_first().into_iter().map(|(detail, sum)| (detail, sum.time)).collect()
    }

    /// `whole` is the time that each vCPU was looked at.
    fn is_large(&self, whole: Nanos, describer: &Describer<'_>) -> bool {
        let share =
            if self.first().cause.is_ordinary() { LARGE_ORDINARY_SHARE } else { LARGE_SHARE };
        let burst = |entry: &Entry| match entry.culprit {
            Culprit::HostIrq(irq) if !describer.model.host().irqs.is_tick(irq) => HEAVY_STORM,
            _ if entry.cause == Cause::Exits => HEAVY_STORM,
            _ => HEAVY_BURST,
        };
        let most = self.by_vcpu().into_values().max().unwrap_or_default();
        u128::from(most.0) * 100 >= u128::from(whole.0) * u128::from(share)
            || self.entries.iter().any(|entry| {
                entry.loss.worst.time >= LONG_STALL || entry.loss.burst >= burst(entry)
            })
    }
}

/// The findings in falling order, and the largest loss that is none.
pub(super) fn find(
    mut entries: Vec<Entry>,
    whole: Nanos,
    describer: &Describer<'_>,
) -> (Vec<Finding>, Option<Finding>) {
    entries.sort_by_key(|entry| (Reverse(entry.loss.time), entry.vcpu, entry.cause, entry.culprit));
    let (mut large, mut small) = (Vec::new(), Vec::new());
    let time = |entry: &Entry| entry.loss.time;
    for (_, of_cause) in grouped(entries, |entry| (describer.vm_of(entry.vcpu), entry.cause), time)
    {
        let mut rest = Vec::new();
        for (_, entries) in grouped(of_cause, |entry| describer.culprit_key(entry), time) {
            let group = Group { entries, is_mixed: false };
            if group.is_large(whole, describer) { large.push(group) } else { rest.push(group) }
        }
        // Many small culprits make a large loss too. But exits of many kinds are no storm.
        if rest.first().is_some_and(|group| group.first().cause != Cause::Exits) {
            let entries = rest.iter().flat_map(|group| group.entries.clone()).collect();
            let (all, first) = (Group { entries, is_mixed: rest.len() > 1 }, rest.swap_remove(0));
            rest.clear();
            // Beside one culprit that stands out, the rest is what a healthy VM has too.
            let stands_out = first.first().cause.is_ordinary() && first.time().0 * 2 > all.time().0;
            match (all.is_large(whole, describer), stands_out) {
                (true, true) => large.push(first),
                (true, false) => large.push(all),
                (false, _) => small.push(all),
            }
        }
        small.extend(rest);
    }
    let mut findings: Vec<_> = large.iter().map(|group| describer.finding(group)).collect();
    findings.sort_by_key(|finding| Reverse(finding.ns));
    (findings, small.iter().max_by_key(|group| group.time()).map(|group| describer.finding(group)))
}

/// The same for a time that was chosen for being a stall. Any small thing is a large share of that,
/// and whatever took most of it is a finding, however short it was.
pub(super) fn find_in_stall(
    entries: Vec<Entry>,
    length: Nanos,
    describer: &Describer<'_>,
) -> (Vec<Finding>, Option<Finding>) {
    /// So a finding takes a fifth of the stall, and not a twentieth.
    const STRETCH: u64 = 4;

    let (mut found, mut other) = find(entries, Nanos(length.0.saturating_mul(STRETCH)), describer);
    if found.is_empty() {
        found.extend(other.take_if(|loss| loss.ns.0 >= length.0 / 10));
    }
    (found, other)
}
