//! All that the rounds have shown of one guest CPU's clock.

use std::sync::Arc;

use tracer_common::sync::{Topic, kind};

use crate::base::ids::Pid;
use crate::base::time::Timestamp;
use crate::kernel::probes::{Probes, Subscription};
use crate::timesync::estimate::{Bridge, Curve, Observation, Observations, VcpuPause};

/// The most pauses that are heard of between two rounds.
const MOST_PAUSES: usize = 64;

#[derive(Default)]
pub(super) struct ClockHistory {
    track: Option<Observations>,
    /// The host times of the first and the latest observation.
    observed: Option<(Timestamp, Timestamp)>,
    observations: u64,
    was_offline: bool,
    /// The CPU had no events before this host time.
    since: Timestamp,
    /// Nor after this one, if it is offline.
    until: Option<Timestamp>,
    /// The vCPU's thread, and word of its pauses.
    news: Option<(Pid, Subscription)>,
    /// Those after the latest observation.
    pauses: Vec<VcpuPause>,
}

impl ClockHistory {
    pub(super) fn new(since: Timestamp) -> Self {
        Self { since, ..Self::default() }
    }

    /// Listens for the pauses of the vCPU's thread.
    pub(super) fn listen(&mut self, probes: &Arc<Probes>, thread: Option<Pid>) {
        if let Some(thread) = thread.filter(|&new| self.news.as_ref().is_none_or(|it| it.0 != new))
        {
            let news = probes.subscribe(Topic::new(kind::VCPU_PAUSE, thread.0 as u32), MOST_PAUSES);
            self.news = news.ok().map(|news| (thread, news));
        }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.observed.is_some()
    }

    pub(super) fn note_online(&mut self, online: bool, now: Timestamp) {
        self.was_offline |= !online;
        if online {
            self.until = None;
        } else if self.observed.is_none() {
            self.since = now;
        } else {
            self.until.get_or_insert(now);
        }
    }

    /// Adds an observation. The first goes into the track that `blank` makes.
    pub(super) fn push(
        &mut self,
        seen: Observation,
        bridge: &Bridge,
        blank: impl Fn() -> Observations,
    ) {
        if let Some((records, whole)) = self.news.as_mut().map(|(_, news)| news.take()) {
            // Among only some of the pauses, the longest need not be the one that counts.
            let telling = records.iter().filter(|record| whole || record.number != 0);
            self.pauses.extend(telling.map(|record| {
                let inside = bridge.within(record.from, record.to);
                VcpuPause { left: inside.from, back: inside.to, tsc_written: record.number != 0 }
            }));
        }
        let now = seen.latest_host_time();
        let past = self.pauses.extract_if(.., |pause| pause.back <= now).collect();
        VcpuPause::keep_likeliest(&mut self.pauses);
        self.track.get_or_insert_with(blank).push(seen, past);
        self.observed.get_or_insert((now, now)).1 = now;
        self.observations += 1;
    }

    /// The curve, with a bound that holds up to the host time `end`.
    pub(super) fn curve(&self, end: Timestamp) -> Option<Curve> {
        let (first, last) = self.observed?;
        let end = self.until.map_or(end, |until| until.min(end));
        let (before, after) = (first.0.saturating_sub(self.since.0), end.0.saturating_sub(last.0));
        self.track.as_ref()?.curve(before, after)
    }
}

/// For a clock that is the same on all CPUs: gives those that have missed rounds the curve of one
/// that has not, where that is tighter. A jump is placed by its own vCPU's pause, and is not shared.
pub(super) fn share_curve(histories: &[ClockHistory], curves: &mut [Option<Curve>]) {
    let complete = histories.iter().zip(&*curves).filter(|(history, _)| !history.was_offline);
    let best = complete.max_by_key(|(history, _)| history.observations);
    let Some((donor, Some(best))) = best.map(|(history, curve)| (history, curve.clone())) else {
        return;
    };
    if best.jumps > 0 || !best.unsynced.is_empty() {
        return;
    }
    for (history, curve) in histories.iter().zip(curves) {
        let is_wider = curve.as_ref().map_or(!history.was_offline, |own| own.bound > best.bound);
        if history.observations < donor.observations && is_wider {
            *curve = Some(best.clone());
        }
    }
}
