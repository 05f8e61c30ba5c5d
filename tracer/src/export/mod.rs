//! Writes a recording as a Perfetto trace, or draws a stretch of it.

mod arguments;
mod packets;
pub(crate) mod perfetto;
pub(crate) mod picture;
mod protobuf;
mod schema;
mod svg;

use std::io::Write;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::analysis::TaskChoice;
use crate::analysis::latency::{Latency, Wakeup};
use crate::base::time::Nanos;
use crate::files::Destination;
use crate::format::catalog::Need;
use crate::model::quality::DataQuality;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::OnProgress;
use perfetto::{MachineRanges, Perfetto};
use picture::Picture;

/// What was written. `docs/json.md` describes the fields.
#[derive(Serialize)]
pub(crate) struct ExportReport {
    pub(crate) file: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) machines: Vec<MachineRanges>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) wakeup: Option<Wakeup>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
}

pub(crate) fn write_perfetto<'a>(
    scope: &'a AnalysisScope<'a>,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, ExportReport)> {
    output.write(|out| {
        let mut perfetto = Perfetto::new(scope, out)?;
        let model = HostModel::run(scope, &mut perfetto, progress);
        let quality = quality_of(&model)?;
        let machines = perfetto.finish(&model)?;
        let file = output.path().display().to_string();
        Ok((model, ExportReport { file, machines, wakeup: None, quality }))
    })
}

/// Draws the whole range of `scope`, which one of the next two functions has narrowed.
pub(crate) fn write_picture<'a>(
    scope: &'a AnalysisScope<'a>,
    wakeup: Option<Wakeup>,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, ExportReport)> {
    let mut picture = Picture::new(scope);
    let model = HostModel::run(scope, &mut picture, progress);
    let quality = quality_of(&model)?;
    let svg = picture.draw(&model, wakeup.as_ref());
    output.write(|out| Ok(out.write_all(svg.as_bytes())?))?;
    let file = output.path().display().to_string();
    Ok((model, ExportReport { file, machines: Vec::new(), wakeup, quality }))
}

/// Narrows the range to the part that the host's events cover.
pub(crate) fn narrow_to_events(
    scope: &mut AnalysisScope<'_>,
    progress: OnProgress<'_>,
) -> Result<()> {
    let quality = DataQuality::new(&HostModel::run(scope, &mut (), progress), &[])?;
    (scope.from, scope.to) = (quality.from_ns, quality.to_ns);
    Ok(())
}

/// Narrows the range to the worst wake-up of `tasks`, or of any if there are none.
pub(crate) fn narrow_to_worst_wakeup(
    scope: &mut AnalysisScope<'_>,
    tasks: Vec<TaskChoice>,
    progress: OnProgress<'_>,
) -> Result<Wakeup> {
    /// The wake-up has a margin of this part of its length on each side.
    const MARGIN: u64 = 6;

    let mut latency = Latency::new(scope, tasks, 1);
    let model = HostModel::run(scope, &mut latency, progress);
    let cure = "there is no wake-up to draw, so choose a stretch with --from and --to";
    let wakeup = latency.report(&model).context(cure)?.worst.pop().context(cure)?;
    let margin = Nanos(wakeup.latency_ns.0 / MARGIN + 1);
    (scope.from, scope.to) = (wakeup.start_ns.minus(margin), wakeup.end_ns.plus(margin));
    Ok(wakeup)
}

fn quality_of(model: &HostModel<'_>) -> Result<DataQuality> {
    let mut quality = DataQuality::new(model, &[])?;
    for event in [Need::ENTRIES, Need::EXITS] {
        quality.host_should_have(model, event, "no vCPU shows when it was in its guest");
    }
    quality.host_should_have(model, Need::SWITCHES, "neither its scheduling nor steal shows");
    quality.host_should_have(model, Need::WAKEUPS, "a vCPU that waits after a halt seems asleep");
    quality.should_have_guests(model, "only the host's view of it shows");
    quality.guests_should_have(model, Need::SWITCHES, "its scheduling does not show");
    Ok(quality)
}
