//! Keeps a file's extension from promising another format than it holds.

use std::path::Path;

use anyhow::{Result, ensure};

/// What a command writes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileFormat {
    TraceDat,
    Perfetto,
    Svg,
    Html,
}

const HTML: [&str; 2] = ["html", "htm"];
const PERFETTO: [&str; 3] = ["pftrace", "perfetto-trace", "perfetto"];
/// Not Perfetto's own, but true of its traces.
const BINARY: [&str; 5] = ["pb", "proto", "protobuf", "trace", "bin"];
/// These promise nothing.
const NEUTRAL: [&str; 3] = ["tmp", "new", "out"];
/// A trace.dat goes by any name, such as `trace.dat.host`, but for these.
const FOREIGN: &str = "csv tsv json jsonl ndjson txt text md html htm xml yaml yml toml svg svgz \
    png jpg jpeg gif webp pdf gz tgz bz2 xz zst lz4 zip tar 7z xls xlsx ods parquet sqlite ctf pcap";

/// In small letters.
fn extension_of(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().trim_end().rsplit_once('.')?.1.to_lowercase())
}

impl FileFormat {
    pub(crate) fn is_html(path: &Path) -> bool {
        extension_of(path).is_some_and(|extension| HTML.contains(&extension.as_str()))
    }

    /// Fails if the extension of `path` promises another format.
    pub(crate) fn ensure_fits(self, path: &Path) -> Result<()> {
        let Some(extension) = &extension_of(path) else { return Ok(()) };
        let extension = extension.as_str();
        let is_perfetto = PERFETTO.contains(&extension);
        // A number or a date is no format.
        let is_neutral = NEUTRAL.contains(&extension) || !extension.contains(char::is_alphabetic);
        let (fits, content, own) = match self {
            Self::TraceDat => {
                let is_foreign = FOREIGN.split(' ').any(|foreign| foreign == extension);
                (!is_foreign && !is_perfetto, "a trace.dat", "dat")
            }
            Self::Perfetto => (
                is_perfetto || BINARY.contains(&extension) || is_neutral,
                "a Perfetto trace",
                "pftrace",
            ),
            Self::Svg => (extension == "svg" || is_neutral, "an SVG picture", "svg"),
            Self::Html => (HTML.contains(&extension) || is_neutral, "a page", "html"),
        };
        let hint = match extension {
            "svg" if self == Self::Perfetto => ", or add --svg for a picture",
            "svg" => ". `tracer export --svg` draws a picture",
            _ if is_perfetto && self == Self::Svg => ", or leave out --svg",
            _ if is_perfetto => ". `tracer export` writes a Perfetto trace",
            "html" | "htm" if self == Self::Svg => ", or leave out --svg for a page",
            "html" | "htm" => ". `tracer export -o FILE.html` writes a page",
            "parquet" => ". `tracer export --parquet DIR` writes tables",
            "csv" | "tsv" => {
                ". `tracer export --csv DIR` writes tables, and `tracer report` prints the events"
            }
            "json" | "jsonl" | "ndjson" | "txt" => {
                ". `tracer report` prints the events as text, and with --json as JSON"
            }
            _ => "",
        };
        ensure!(
            fits,
            "{} would hold {content}, which .{extension} does not stand for: end the name in .{own}{hint}",
            path.display()
        );
        Ok(())
    }
}
