//! One SVG picture: of a stretch that the user chose, or else of the worst that happened.

use std::io::Write;

use anyhow::{Context, Result};

use super::scene::{self, Resolution, Stretch};
use super::{ExportReport, quality_of, svg};
use crate::analysis::TaskChoice;
use crate::analysis::latency::Latency;
use crate::analysis::measures::Measures;
use crate::analysis::overview::Overview;
use crate::analysis::why::Focus;
use crate::files::Destination;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::OnProgress;

const CURE: &str = "so choose a stretch with --from and --to";

/// What to draw.
pub(crate) enum Motif {
    /// All of the scope's range.
    Range,
    /// The worst wake-up of these guest tasks. With none, that of any, or else the worst stall.
    Worst(Vec<TaskChoice>),
}

pub(crate) fn write_picture<'a>(
    scope: &'a AnalysisScope<'a>,
    motif: Motif,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, ExportReport)> {
    let (model, stretch, wakeup) = match motif {
        Motif::Range => {
            let model = HostModel::run(scope, &mut (), progress);
            let range = quality_of(&model)?;
            (model, Stretch::between(range.from_ns, range.to_ns), None)
        }
        Motif::Worst(tasks) => {
            let (is_about_tasks, mut latency) = (!tasks.is_empty(), Latency::new(scope, tasks, 1));
            let model = HostModel::run(scope, &mut latency, progress);
            let cure = || format!("there is no wake-up to draw, {CURE}");
            match latency.report(&model).map(|mut report| report.worst.pop()) {
                Ok(Some(wakeup)) => {
                    let stretch = Stretch::of_wakeup(&model, &wakeup);
                    (model, stretch, Some(wakeup))
                }
                Err(error) if is_about_tasks => return Err(error).with_context(cure),
                _ if is_about_tasks => anyhow::bail!(cure()),
                _ => {
                    let (model, stretch) = worst_stall(scope, progress)?;
                    (model, stretch, None)
                }
            }
        }
    };
    let (mut report, (from, to)) =
        (ExportReport::new(output, quality_of(&model)?), stretch.window());
    (report.quality.from_ns, report.quality.to_ns) =
        (from.max(model.host().coverage.first.unwrap_or(from)), to.min(model.now));
    (report.title, report.wakeup) = (stretch.marks.map(|_| stretch.title.clone()), wakeup);
    let scenes = scene::gather(&model, vec![stretch], Resolution::Columns(svg::COLUMNS), progress);
    output.write_for_user(|out| Ok(out.write_all(svg::render(&scenes[0]).as_bytes())?))?;
    Ok((model, report))
}

/// The longest of the first finding, or of a healthy VM's largest loss.
fn worst_stall<'a>(
    scope: &'a AnalysisScope<'a>,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, Stretch)> {
    let mut overview = Overview::run(scope, (Focus::Vms, 0), &mut Measures::default(), progress);
    let why = overview.why()?;
    let others = why.vms.iter().filter_map(|vm| vm.largest_other.as_ref());
    let loss = why.findings.first().or(others.max_by_key(|loss| loss.worst_ns));
    let stretch = loss.and_then(|loss| {
        Some(Stretch::of_stall(&overview.describer(), loss, loss.log.worst.first()?))
    });
    Ok((
        overview.model,
        stretch.with_context(|| format!("there is no wake-up or stall to draw, {CURE}"))?,
    ))
}
