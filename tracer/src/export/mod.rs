//! Writes a recording for other eyes and programs: as a page, a picture, a Perfetto trace or tables.

mod page;
mod perfetto;
mod picture;
mod scene;
mod svg;
mod tables;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde::Serialize;

pub(crate) use page::write_page;
use perfetto::MachineRanges;
pub(crate) use perfetto::write_perfetto;
pub(crate) use picture::{Motif, write_picture};
pub(crate) use tables::{Folder, TableFormat, TablesReport};

use crate::analysis::latency::Wakeup;
use crate::files::Destination;
use crate::format::catalog::Need;
use crate::model::HostModel;
use crate::model::quality::DataQuality;

/// The one file that was written. `docs/json.md` describes the fields.
#[derive(Serialize)]
pub(crate) struct ExportReport {
    pub(crate) file: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) machines: Vec<MachineRanges>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) wakeup: Option<Wakeup>,
    /// What it shows.
    #[serde(skip)]
    pub(crate) title: Option<String>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
}

impl ExportReport {
    fn new(output: &Destination, quality: DataQuality) -> Self {
        let file = output.path().display().to_string();
        Self { file, machines: Vec::new(), wakeup: None, title: None, quality }
    }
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
