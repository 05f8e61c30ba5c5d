//! What one recording says about each of its VMs, in the form in which two are compared.

use std::collections::{BTreeMap, BTreeSet};

use super::variation::Sample;
use super::{Measure, Subject};
use crate::analysis::engine::Cause;
use crate::analysis::measures::{Measures, PARTS};
use crate::analysis::overview::Overview;
use crate::analysis::why::{Focus, VmSummary, WhyReport};
use crate::base::time::Nanos;
use crate::model::notes::Unanswerable;
use crate::model::quality::DataQuality;
use crate::model::series::{Grid, Series};
use crate::model::stats::Histogram;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::OnProgress;

/// A percentile of a whole recording needs this many values, and this many above it.
const FEWEST_VALUES: u64 = 30;
const FEWEST_ABOVE: u64 = 5;

#[derive(Clone, Debug, Default)]
pub(super) struct Figure {
    pub(super) sample: Sample,
    /// The nanoseconds in each second that all that it is about takes.
    pub(super) weight: f64,
}

impl Figure {
    /// The rate of what never occurred.
    pub(super) fn zero() -> Self {
        Self { sample: Sample { whole: 0.0, parts: vec![0.0; PARTS as usize] }, weight: 0.0 }
    }
}

#[derive(Debug, Default)]
pub(super) struct VmFigures {
    pub(super) seconds: f64,
    /// The families of causes that the recording could have shown.
    pub(super) checked: Vec<&'static str>,
    /// The causes that `why` names.
    pub(super) findings: BTreeSet<Cause>,
    pub(super) figures: BTreeMap<Subject, Figure>,
}

/// One side of a diff.
pub(crate) struct Figures {
    pub(super) vms: BTreeMap<Option<String>, VmFigures>,
    pub(super) quality: DataQuality,
}

impl Figures {
    pub(crate) fn of<'a>(
        scope: &'a AnalysisScope<'a>,
        progress: OnProgress<'_>,
    ) -> Result<(HostModel<'a>, Self), Unanswerable> {
        let mut measures = Measures::default();
        let mut overview = Overview::run(scope, (Focus::Vms, 0), &mut measures, progress);
        let WhyReport { findings, vms, quality, .. } = overview.why()?;
        let (model, grid) = (&overview.model, Grid::new(quality.from_ns, quality.to_ns, PARTS));
        let devices = overview.requests.names(&overview.describer());
        let mut all = BTreeMap::new();
        for vm in vms.iter().filter(|vm| vm.seen > Nanos::ZERO) {
            let own = findings.iter().filter(|finding| finding.vm == vm.vm);
            let mut builder = Builder { vm, grid, figures: BTreeMap::new() };
            for loss in &vm.by_cause {
                let subject =
                    Subject { cause: Some(loss.cause), ..Subject::new(Measure::LostTime, None) };
                let parts = loss.log.over_time.on(grid).into_iter().map(|time| time.0);
                builder.rate(subject, parts.collect(), loss.time);
            }
            for ((_, reason), series) in measures.exits.iter().filter(|(key, _)| key.0 == vm.index)
            {
                let subject =
                    Subject::new(Measure::Exits, Some(model.reasons.name(*reason).into()));
                let parts = series.on(grid).into_iter().map(|amount| amount.count);
                builder.rate(subject, parts.collect(), series.total().time);
            }
            let guest = vm.index.and_then(|vm| model.vcpu_table.vms[vm].machine);
            if let Some(series) = guest.and_then(|guest| measures.wakeups.get(&guest)) {
                builder.percentiles([Measure::WakeupMedian, Measure::WakeupP99], None, series);
            }
            for (key, name) in devices.iter().filter(|(key, _)| Some(key.0) == vm.index) {
                let Some(series) = measures.requests.get(key) else { continue };
                builder.percentiles(
                    [Measure::IoMedian, Measure::IoP99],
                    Some(name.label(key.2)),
                    series,
                );
            }
            let figures = VmFigures {
                seconds: seconds(vm.seen),
                checked: vm.checked.clone(),
                findings: own.map(|finding| finding.cause).collect(),
                figures: builder.figures,
            };
            all.insert(vm.vm.clone(), figures);
        }
        Ok((overview.model, Self { vms: all, quality }))
    }
}

fn seconds(time: Nanos) -> f64 {
    time.0 as f64 / 1e9
}

struct Builder<'a> {
    vm: &'a VmSummary,
    grid: Grid,
    figures: BTreeMap<Subject, Figure>,
}

impl Builder<'_> {
    /// `sums` are by the grid's cells, and `time` is what all of them took.
    fn rate(&mut self, subject: Subject, sums: Vec<u64>, time: Nanos) {
        let lengths: Vec<_> =
            self.grid.cells().map(|(from, to)| Nanos::between(from, to)).collect();
        let longest = lengths.iter().copied().max().unwrap_or_default();
        // What is left over at either end would scatter more than the others, so it joins them.
        let mut parts = Vec::<(f64, Nanos)>::new();
        for (&sum, length) in sums.iter().zip(lengths) {
            match parts.last_mut().filter(|last| last.1.min(length).0 <= longest.0 / 2) {
                Some(last) => *last = (last.0 + sum as f64, last.1 + length),
                None => parts.push((sum as f64, length)),
            }
        }
        let parts = parts.into_iter().map(|(sum, length)| sum / seconds(length)).collect();
        let whole = sums.iter().map(|&sum| sum as f64).sum::<f64>() / seconds(self.vm.seen);
        let weight = time.0 as f64 / seconds(self.vm.seen);
        self.figures.insert(subject, Figure { sample: Sample { whole, parts }, weight });
    }

    fn percentiles(
        &mut self,
        measures: [Measure; 2],
        name: Option<String>,
        series: &Series<Histogram, PARTS>,
    ) {
        let (all, parts) = (series.total(), series.on(self.grid));
        for (measure, percent) in measures.into_iter().zip([50, 99]) {
            let above = all.count() * (100 - percent) / 100;
            if all.count() >= FEWEST_VALUES && above >= FEWEST_ABOVE {
                let of = |values: &Histogram| values.percentile(percent).map(|time| time.0 as f64);
                let sample = Sample {
                    whole: of(&all).unwrap_or(0.0),
                    parts: parts.iter().filter_map(of).collect(),
                };
                let weight = sample.whole * above as f64 / seconds(self.vm.seen);
                self.figures.insert(Subject::new(measure, name.clone()), Figure { sample, weight });
            }
        }
    }
}
