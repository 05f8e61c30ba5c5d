//! A table as CSV, for a spreadsheet.

use std::fs::File;
use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;

use super::table::{Batch, Column, NULL, Values};
use crate::base::text::printable;
use crate::format::print::out::Out;

/// A spreadsheet takes a cell that begins with one of these for a formula.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// So many bytes are written at once.
const WRITE_SIZE: usize = 1 << 16;

pub(super) struct CsvFile<'a> {
    file: &'a mut File,
    lines: Vec<u8>,
    /// The table's names, as they are written.
    names: Vec<Vec<u8>>,
    /// The latest second that a time was in, with its text.
    second: (i64, String),
}

impl<'a> CsvFile<'a> {
    pub(super) fn new(file: &'a mut File, columns: &[Column]) -> Self {
        let heading = columns.iter().map(|column| column.0).collect::<Vec<_>>().join(",") + "\n";
        Self { file, lines: heading.into(), names: vec![Vec::new()], second: (NULL, String::new()) }
    }

    pub(super) fn write(&mut self, batch: &Batch<'_>) -> Result<()> {
        for name in &batch.names[self.names.len()..] {
            self.names.push(quoted(harmless(name).as_bytes())?);
        }
        for row in 0..batch.rows {
            for column in &batch.columns {
                match *column {
                    Values::Names(names) => self.lines.put(&*self.names[names[row].0 as usize]),
                    Values::Numbers(numbers) | Values::Times(numbers) if numbers[row] == NULL => {}
                    Values::Numbers(numbers) => self.lines.put_signed(numbers[row]),
                    Values::Times(times) => self.put_time(times[row])?,
                    Values::Json(texts, ends) => {
                        self.put_json(
                            &texts[row.checked_sub(1).map_or(0, |last| ends[last])..ends[row]],
                        );
                    }
                }
                self.lines.push(b',');
            }
            self.lines.pop();
            self.lines.push(b'\n');
            if self.lines.len() >= WRITE_SIZE {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn put_time(&mut self, micros: i64) -> Result<()> {
        let second = micros.div_euclid(1_000_000);
        if second != self.second.0 {
            self.second = (second, Timestamp::from_second(second)?.strftime("%FT%T.").to_string());
        }
        self.lines.put(&*self.second.1);
        self.lines.put_zero_padded(micros.rem_euclid(1_000_000) as u64, 6);
        self.lines.push(b'Z');
        Ok(())
    }

    /// A semicolon can only be in a string, where JSON has another spelling for it.
    fn put_json(&mut self, text: &[u8]) {
        self.lines.push(b'"');
        for &byte in text {
            match byte {
                b'"' => self.lines.put("\"\""),
                b';' => self.lines.put("\\u003b"),
                _ => self.lines.push(byte),
            }
        }
        self.lines.push(b'"');
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.file.write_all(&self.lines)?;
        self.lines.clear();
        Ok(())
    }
}

/// As a cell. Each name is looked at once, and not again in each of its rows.
fn quoted(text: &[u8]) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([text])?;
    let mut line = writer.into_inner()?;
    line.pop();
    Ok(line)
}

/// Puts an apostrophe before what would begin a formula. In many countries a spreadsheet starts
/// another cell after each semicolon.
fn harmless(name: &str) -> String {
    let cell = |text: &str| {
        let start = text.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        format!("{}{text}", if start.starts_with(FORMULA_STARTS) { "'" } else { "" })
    };
    printable(name).split(';').map(cell).collect::<Vec<_>>().join(";")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_becomes_a_formula() {
        let names = ["=1+1", " @SUM(A1)", "\t-2", "a;+b", "\"=x", "＝1", "web-1", "a=b"];
        let written = ["'=1+1", "' @SUM(A1)", "\\x09-2", "a;'+b", "'\"=x", "'＝1", "web-1", "a=b"];
        assert_eq!(names.map(harmless), written);
    }
}
