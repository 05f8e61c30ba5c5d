//! `tracer export --parquet` and `--csv`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::answers::{QuestionFlags, print_json, status};
use crate::base::notes::Coded;
use crate::cli::support::messages;
use crate::cli::support::progress::Progress;
use crate::cli::support::prose::paragraph;
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::Table;
use crate::export::{Folder, TablesReport};
use crate::timeline;

#[derive(Default, Serialize)]
struct Exported {
    recordings: Vec<TablesReport>,
}

/// A file that cannot be exported does not keep the others from it.
pub(super) fn run(paths: &[PathBuf], flags: &QuestionFlags, folder: &Folder) -> Result<ExitCode> {
    let recordings = timeline::by_host(paths)?;
    let (mut exported, mut outcome) = (Exported::default(), ExitCode::SUCCESS);
    for files in &recordings {
        if let Err(error) = add(folder, files, flags, &mut exported) {
            let (name, error) = (files[0].display().to_string(), format!("{error:#}"));
            messages::say(
                "error: ",
                &if error.contains(&name) { error } else { format!("{name}: {error}") },
            );
            outcome = ExitCode::FAILURE;
        }
    }
    if flags.json {
        print_json(&exported)?;
    } else if !exported.recordings.is_empty() || recordings.is_empty() {
        write!(io::stdout(), "{}", text(&exported.recordings))?;
    }
    Ok(outcome)
}

fn add(
    folder: &Folder,
    files: &[PathBuf],
    flags: &QuestionFlags,
    done: &mut Exported,
) -> Result<()> {
    let files = flags.open(files)?;
    let mut scope = flags.scope(&files)?;
    if !flags.has_range() {
        scope.narrow_to_incident();
    }
    let bar = Progress::new("reading");
    let (model, report) = folder.add(&scope, &|done| bar.update(done))?;
    done.recordings.push(report);
    status(model).map(drop)
}

fn text(reports: &[TablesReport]) -> String {
    let (mut rows, mut notes) = (BTreeMap::<_, u64>::new(), BTreeMap::new());
    for report in reports {
        report.rows.iter().for_each(|(name, count)| *rows.entry(*name).or_default() += count);
        for note in &report.quality.notes {
            // Of many recordings, one note of each kind is enough.
            let kind = (note.code(), (reports.len() == 1).then(|| note.to_string()));
            let (_, files) = notes.entry(kind).or_insert((note, Vec::new()));
            files.extend((files.last() != Some(&&report.file)).then_some(&report.file));
        }
    }
    let mut table = Table::new([Left("TABLE"), Right("ROWS")]);
    rows.iter().for_each(|(name, count)| table.row([name.to_string(), count.to_string()]));
    let mut out = match (reports.len(), reports.iter().filter(|report| report.replaced).count()) {
        (0, _) => return "There is no recording to export.\n".into(),
        (1, 0) => "Added 1 recording.".into(),
        (1, _) => "Replaced 1 recording, which was there already.".into(),
        (all, 0) => format!("Added {all} recordings."),
        (all, old) => {
            format!("Added {} recordings, and replaced {old} that were there already.", all - old)
        }
    } + &format!("\n\n{table}{}", if notes.is_empty() { "" } else { "\n" });
    for (note, files) in notes.into_values() {
        let (file, count) = (files[0], files.len());
        out += &match count {
            _ if reports.len() == 1 => paragraph("Note: ", note),
            1 => paragraph("Note: ", format!("{file}: {note}")),
            _ => paragraph("Note: ", format!("{file}, and {} more like it: {note}", count - 1)),
        };
    }
    out
}
