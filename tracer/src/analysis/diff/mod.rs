//! What changed between two recordings of the same VMs.
//!
//! A difference is listed only if it is large enough to matter. It is a change if it is also beyond
//! the variation within the two recordings.

mod figures;
mod variation;

use std::collections::BTreeSet;

use serde::Serialize;

pub(crate) use figures::Figures;
use figures::{Figure, VmFigures};

use super::engine::Cause;
use super::why::LONG_STALL;
use crate::base::notes::{as_notes, coded};
use crate::model::quality::DataQuality;

/// Lost time must have changed by this factor.
const LOSS_FACTOR: f64 = 1.25;
/// Two healthy runs differ more than the parts of either do, as when the host is slower for a while.
/// So what a healthy VM has too must have changed by this factor,
const RUN_FACTOR: f64 = 4.0;
/// unless it is lost time that has changed by this many nanoseconds in each second,
const LARGE_LOSS: f64 = 200e6;
/// or has changed by this factor beside a cause that has changed too.
const EFFECT_FACTOR: f64 = 2.0;
/// Exits must also have changed by this many nanoseconds in each second.
const LEAST_EXIT_TIME: f64 = 20e6;
/// A loss that is smaller by this factor is as good as gone.
const GONE: f64 = 10.0;

/// In the order in which changes are listed: causes come before what they bring about.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Measure {
    LostTime,
    Exits,
    WakeupMedian,
    WakeupP99,
    IoMedian,
    IoP99,
}

/// What a figure of a VM is about.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct Subject {
    pub(crate) measure: Measure,
    pub(crate) cause: Option<Cause>,
    /// An exit's reason, or a device.
    #[serde(rename = "subject")]
    pub(crate) name: Option<String>,
}

impl Subject {
    fn new(measure: Measure, name: Option<String>) -> Self {
        Self { measure, cause: None, name }
    }

    /// The family of causes that a recording must be able to show for this to mean anything.
    fn family(&self) -> Option<&'static str> {
        match self.cause {
            // The host's file alone shows it.
            Some(Cause::LockHolder) => Some("exits"),
            Some(cause) => cause.id().split_once('.').map(|(family, _)| family),
            None => (self.measure == Measure::Exits).then_some("exits"),
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Trend {
    Better,
    Worse,
    /// A VM that gets more done exits more often too.
    Neither,
}

/// `docs/json.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct Change {
    pub(crate) vm: Option<String>,
    #[serde(flatten)]
    pub(crate) subject: Subject,
    pub(crate) unit: &'static str,
    pub(crate) before: u64,
    pub(crate) after: u64,
    pub(crate) variation: Option<u64>,
    pub(crate) trend: Trend,
    #[serde(skip)]
    weight: u64,
    #[serde(skip)]
    is_beyond_variation: bool,
}

coded! {
    #[derive(Debug)]
    enum DiffNote {
        NotCompared { vm: String, families: Vec<&'static str> }: "causes_not_compared" => (
            "Only one of the recordings could show these kinds of cause for {vm}, so they are not \
             compared: {}. Record both in the same way.", families.join(", ")
        ),
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct DiffReport {
    pub(crate) changes: Vec<Change>,
    pub(crate) within_variation: Vec<Change>,
    pub(crate) compared: Vec<Option<String>>,
    pub(crate) only_before: Vec<Option<String>>,
    pub(crate) only_after: Vec<Option<String>>,
    pub(crate) before: DataQuality,
    pub(crate) after: DataQuality,
    #[serde(flatten, serialize_with = "as_notes")]
    pub(crate) notes: Vec<DiffNote>,
}

impl DiffReport {
    pub(crate) fn new(before: Figures, after: Figures) -> Self {
        let only_in = |own: &Figures, other: &Figures| {
            own.vms.keys().filter(|vm| !other.vms.contains_key(vm)).cloned().collect()
        };
        let (only_before, only_after) = (only_in(&before, &after), only_in(&after, &before));
        let (mut all, mut compared, mut notes) = (Vec::new(), Vec::new(), Vec::new());
        for (vm, old) in &before.vms {
            let Some(new) = after.vms.get(vm) else { continue };
            compared.push(vm.clone());
            let [by_old, by_new] = [old, new].map(|side| BTreeSet::from_iter(side.checked.clone()));
            let one_sided: Vec<_> = by_old.symmetric_difference(&by_new).copied().collect();
            // Lost time comes first.
            let mut has_cause = false;
            for subject in old.figures.keys().chain(new.figures.keys()).collect::<BTreeSet<_>>() {
                // What only one side can name is unknown to the other.
                let is_comparable = match subject.family() {
                    Some(family) => !one_sided.contains(&family),
                    None => subject.cause.is_none() || one_sided.iter().all(|&it| it == "guest"),
                };
                let change = compare(vm, subject, [old, new], has_cause).filter(|_| is_comparable);
                has_cause |= subject.cause.is_some()
                    && change.as_ref().is_some_and(|it| it.is_beyond_variation);
                all.extend(change);
            }
            if !one_sided.is_empty() {
                let vm = vm.clone().unwrap_or("an unnamed VM".into());
                notes.push(DiffNote::NotCompared { vm, families: one_sided });
            }
        }
        all.sort_by_key(|one| {
            (one.subject.measure != Measure::LostTime, std::cmp::Reverse(one.weight))
        });
        let (changes, within_variation) = all.into_iter().partition(|one| one.is_beyond_variation);
        let (before, after) = (before.quality, after.quality);
        Self { changes, within_variation, compared, only_before, only_after, before, after, notes }
    }

    pub(crate) fn is_worse(&self) -> bool {
        self.changes.iter().any(|change| change.trend == Trend::Worse)
    }
}

/// `None` if the difference is too small to matter. `has_cause` is whether some lost time has changed.
fn compare(
    vm: &Option<String>,
    subject: &Subject,
    sides: [&VmFigures; 2],
    has_cause: bool,
) -> Option<Change> {
    let is_rate = matches!(subject.measure, Measure::LostTime | Measure::Exits);
    let figure = |side: &VmFigures| match side.figures.get(subject) {
        Some(figure) => Some(figure.clone()),
        None => is_rate.then(Figure::zero),
    };
    let (before, after) = (figure(sides[0])?, figure(sides[1])?);
    let (old, new) = (before.sample.whole, after.sample.whole);
    let (low, high) = (old.min(new), old.max(new));
    let [lower, higher] = if old < new { sides } else { [sides[1], sides[0]] };
    let weight = (before.weight - after.weight).abs();
    let matters = match subject.cause {
        Some(cause) => {
            let is_usual = cause.is_ordinary() || cause == Cause::Unknown;
            let factor = if is_usual && weight < LARGE_LOSS { RUN_FACTOR } else { LOSS_FACTOR };
            higher.findings.contains(&cause) && high >= factor * low
        }
        None => {
            let factor = if has_cause { EFFECT_FACTOR } else { RUN_FACTOR };
            high >= factor * low && (!is_rate || weight >= LEAST_EXIT_TIME)
        }
    };
    let variation = match is_rate {
        true => variation::of_means(&before.sample.parts, &after.sample.parts),
        false => variation::of_percentiles(&before.sample, &after.sample),
    };
    // One long stall varies as much as it is large. It still counts if the other recording has
    // nothing like it, and is long enough to have had one at that rate.
    let has_gone = subject.cause.is_some_and(|cause| !lower.findings.contains(&cause))
        && high >= GONE * low
        && high * lower.seconds >= LONG_STALL.0 as f64 / 2.0;
    let (unit, trend) = match subject.measure {
        Measure::Exits => ("per_s", Trend::Neither),
        _ => (
            if is_rate { "ns_per_s" } else { "ns" },
            if new > old { Trend::Worse } else { Trend::Better },
        ),
    };
    (matters && high > low).then(|| Change {
        vm: vm.clone(),
        subject: subject.clone(),
        unit,
        before: old.round() as u64,
        after: new.round() as u64,
        variation: variation.map(|amount| amount.round() as u64),
        trend,
        weight: weight as u64,
        is_beyond_variation: has_gone || variation.is_some_and(|amount| high - low > amount),
    })
}
