//! A table as CSV, for a spreadsheet.

use std::fs::File;

use anyhow::Result;
use jiff::Timestamp;

use super::table::{Batch, Column, NULL, Values};
use crate::base::text::printable;
use crate::format::print::out::Out;

/// A spreadsheet takes a cell that begins with one of these for a formula.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub(super) struct CsvFile<'a> {
    writer: csv::Writer<&'a mut File>,
    /// The table's names, as they are written.
    names: Vec<String>,
    /// The latest second that a time was in, with its text.
    second: (i64, String),
}

impl<'a> CsvFile<'a> {
    pub(super) fn new(file: &'a mut File, columns: &[Column]) -> Result<Self> {
        let mut writer = csv::WriterBuilder::new().buffer_capacity(1 << 16).from_writer(file);
        writer.write_record(columns.iter().map(|column| column.0))?;
        Ok(Self { writer, names: Vec::new(), second: (NULL, String::new()) })
    }

    pub(super) fn write(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.names.extend(batch.names[self.names.len()..].iter().map(|name| harmless(name)));
        let (mut record, mut cell) = (csv::ByteRecord::new(), Vec::new());
        for row in 0..batch.rows {
            record.clear();
            for column in &batch.columns {
                cell.clear();
                match *column {
                    Values::Names(names) => cell.put(&*self.names[names[row].0 as usize]),
                    Values::Numbers(numbers) | Values::Times(numbers) if numbers[row] == NULL => {}
                    Values::Numbers(numbers) => cell.put_signed(numbers[row]),
                    Values::Times(times) => self.put_time(times[row], &mut cell)?,
                    Values::Json(texts, ends) => {
                        let text =
                            &texts[row.checked_sub(1).map_or(0, |last| ends[last])..ends[row]];
                        // A semicolon can only be in a string, where JSON has another spelling for it.
                        for (position, part) in text.split(|&byte| byte == b';').enumerate() {
                            cell.put(if position > 0 { "\\u003b" } else { "" });
                            cell.put(part);
                        }
                    }
                }
                record.push_field(&cell);
            }
            self.writer.write_byte_record(&record)?;
        }
        Ok(())
    }

    fn put_time(&mut self, micros: i64, cell: &mut Vec<u8>) -> Result<()> {
        let second = micros.div_euclid(1_000_000);
        if second != self.second.0 {
            self.second = (second, Timestamp::from_second(second)?.strftime("%FT%T").to_string());
        }
        cell.put(&*self.second.1);

        cell.push(b'.');
        cell.put_zero_padded(micros.rem_euclid(1_000_000) as u64, 6);
        cell.push(b'Z');
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }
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
