//! A folder of tables, to which any number of hosts add their recordings.
//!
//! Each recording has one file in each table: `TABLE/host=NAME/day=DATE/ID.parquet`. The id follows
//! from the recording alone, so that exporting it again replaces its files.

mod contents;
mod csv;
mod parquet;
mod rows;
mod spool;
mod table;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use blake2::{Blake2s256, Digest};
use serde::Serialize;

use super::quality_of;
use crate::analysis::overview::Overview;
use crate::analysis::why::Focus;
use crate::files::{Destination, Draft, directory_of};
use crate::model::notes::AnswerNote;
use crate::model::origin::Origin;
use crate::model::quality::DataQuality;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::OnProgress;
use rows::Rows;
use table::{Column, Source, Table};

/// What Hive's layout, and so every engine, calls a partition whose value is not known.
const UNKNOWN_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
/// The kernel's own limit, in bytes.
const LONGEST_HOST: usize = 64;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum TableFormat {
    Parquet,
    Csv,
}

impl TableFormat {
    fn extension(self) -> &'static str {
        match self {
            Self::Parquet => "parquet",
            Self::Csv => "csv",
        }
    }
}

/// What was written for one recording. `docs/json.md` describes the fields.
#[derive(Serialize)]
pub(crate) struct TablesReport {
    pub(crate) file: String,
    pub(crate) host: String,
    pub(crate) day: Option<String>,
    pub(crate) recording: String,
    /// Whether the folder had it already.
    pub(crate) replaced: bool,
    pub(crate) rows: BTreeMap<&'static str, u64>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
}

pub(crate) struct Folder {
    path: PathBuf,
    format: TableFormat,
    has_events: bool,
}

impl Folder {
    /// It need not exist yet.
    pub(crate) fn open(path: &Path, format: TableFormat, has_events: bool) -> Result<Self> {
        ensure!(
            path.is_dir() || !path.exists(),
            "{} is no folder: --{} takes one, and the files to read come after it",
            path.display(),
            format.extension()
        );
        // An engine reads all of a table's files as being of one format.
        let first_in = |folder: PathBuf| Some(folder.read_dir().ok()?.next()?.ok()?.path());
        let some_file =
            first_in(path.join(contents::RECORDINGS)).and_then(first_in).and_then(first_in);
        let other =
            if format == TableFormat::Csv { TableFormat::Parquet } else { TableFormat::Csv }
                .extension();
        ensure!(
            some_file.is_none_or(|file| file.extension() != Some(other.as_ref())),
            "{} holds the tables of --{other}: choose another folder",
            path.display()
        );
        Ok(Self { path: path.into(), format, has_events })
    }

    pub(crate) fn add<'a>(
        &self,
        scope: &'a AnalysisScope<'a>,
        progress: OnProgress<'_>,
    ) -> Result<(HostModel<'a>, TablesReport)> {
        let file = scope.host_file();
        ensure!(
            file.head().time_shift().is_none(),
            "{} is a guest's file: give its host's",
            file.path().display()
        );
        let refusal = || format!("cannot write in {}", self.path.display());
        fs::create_dir_all(&self.path).with_context(refusal)?;
        let mut rows = Rows::new(&self.path).with_context(refusal)?;
        let mut overview = Overview::run(scope, (Focus::Vms, 0), &mut rows, progress);
        rows.finish();
        let (findings, mut quality) = match overview.why() {
            Ok(why) => (why.findings, why.quality),
            Err(_) => (Vec::new(), quality_of(&overview.model)?),
        };
        let (model, origin) = (&overview.model, Origin::of(file));
        let began = model.host().coverage.first.and_then(|first| origin.wall_clock(first));
        let day = began.map(|time| time.strftime("%F").to_string());
        quality.notes.extend(day.is_none().then_some(AnswerNote::NoWallClock));
        let mut host = origin.host.clone().unwrap_or("unknown".into());
        host.truncate(host.floor_char_boundary(LONGEST_HOST));
        let trace_id = file.head().trace_id().unwrap_or_default();
        let identity = format!("{host} {trace_id} {}", rows.checksum);
        let recording =
            Blake2s256::digest(identity)[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let source = Source { host, recording, origin };

        let within = Path::new(&format!("host={}", partition_value(&source.host)))
            .join(format!("day={}", day.as_deref().unwrap_or(UNKNOWN_PARTITION)))
            .join(format!("{}.{}", source.recording, self.format.extension()));
        let replaced = self.path.join(contents::RECORDINGS).join(&within).exists();
        let (inputs, mut drafts, mut counts) =
            (scope.recording.inputs(), Vec::new(), BTreeMap::new());
        let write: contents::Write<'_> = &mut |name, columns: &[Column], fill| {
            let path = self.path.join(name).join(&within);
            fs::create_dir_all(directory_of(&path)).with_context(refusal)?;
            let (draft, rows) = Destination::replacing(&path, &inputs)?
                .draft(|file| {
                    let mut table = Table::new((file, self.format), columns, &source)?;
                    fill(&mut table)?;
                    table.finish()
                })
                .with_context(refusal)?;
            drafts.push(draft);
            counts.insert(name, rows);
            Ok(())
        };
        contents::write_analyses(&overview, rows, &findings, write)?;
        if self.has_events {
            contents::write_events(model, progress, write)?;
        }
        contents::write_recording(model, &quality, write)?;
        drafts.into_iter().try_for_each(Draft::publish)?;
        let (file, Source { host, recording, .. }) = (file.path().display().to_string(), source);
        Ok((
            overview.model,
            TablesReport { file, host, day, recording, replaced, rows: counts, quality },
        ))
    }
}

/// Engines undo these escapes.
fn partition_value(text: &str) -> String {
    text.bytes().fold(String::new(), |mut value, byte| {
        let is_plain = byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let _ = if is_plain { value.write_char(byte.into()) } else { write!(value, "%{byte:02X}") };
        value
    })
}
