//! Keeps a file's extension from promising another format than it holds.

use std::path::Path;

use anyhow::{Result, ensure};

/// What a command writes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileFormat {
    TraceDat,
    Perfetto,
    Svg,
}

const PERFETTO: [&str; 3] = ["pftrace", "perfetto-trace", "perfetto"];
/// Not Perfetto's own, but true of its traces.
const BINARY: [&str; 5] = ["pb", "proto", "protobuf", "trace", "bin"];
/// These promise nothing.
const NEUTRAL: [&str; 3] = ["tmp", "new", "out"];
/// A trace.dat goes by any name, such as `trace.dat.host`, but for these.
const FOREIGN: &str = "csv tsv json jsonl ndjson txt text md html htm xml yaml yml toml svg svgz \
    png jpg jpeg gif webp pdf gz tgz bz2 xz zst lz4 zip tar 7z xls xlsx ods parquet sqlite ctf pcap";

impl FileFormat {
    /// Fails if the extension of `path` promises another format.
    pub(crate) fn ensure_fits(self, path: &Path) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let Some((_, extension)) = name.trim_end().rsplit_once('.') else { return Ok(()) };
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
        };
        let hint = match extension {
            "svg" if self == Self::Perfetto => ", or add --svg for a picture",
            "svg" => ". `tracer export --svg` draws a picture",
            _ if is_perfetto && self == Self::Svg => ", or leave out --svg",
            _ if is_perfetto => ". `tracer export` writes a Perfetto trace",
            "csv" | "tsv" | "json" | "jsonl" | "ndjson" | "txt" => {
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
