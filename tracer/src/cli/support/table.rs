//! Tables whose columns line up.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use crate::base::text::printable;

/// A column's heading, and the side that its cells keep to.
#[derive(Clone, Copy)]
pub(in crate::cli) enum Column<'a> {
    Left(&'a str),
    Right(&'a str),
}

/// Prints as a line of headings and a line for each row. Cells may hold a stranger's text.
pub(in crate::cli) struct Table {
    to_the_right: Vec<bool>,
    rows: Vec<Vec<String>>,
    gap: &'static str,
}

impl Table {
    pub(in crate::cli) fn new<'a>(columns: impl IntoIterator<Item = Column<'a>>) -> Self {
        let (headings, to_the_right): (Vec<_>, _) = columns
            .into_iter()
            .map(|column| match column {
                Column::Left(heading) => (heading, false),
                Column::Right(heading) => (heading, true),
            })
            .unzip();
        let mut table = Self { to_the_right, rows: Vec::new(), gap: "  " };
        table.row(headings);
        table
    }

    /// With less space between the columns.
    pub(in crate::cli) fn tight(self) -> Self {
        Self { gap: " ", ..self }
    }

    /// Of each column.
    pub(in crate::cli) fn widths(&self) -> Vec<usize> {
        let mut widths = vec![0; self.to_the_right.len()];
        for row in &self.rows {
            for (widest, cell) in widths.iter_mut().zip(row) {
                *widest = cell.width().max(*widest);
            }
        }
        widths
    }

    /// Adds a row. If it is short, its last cells are blank.
    pub(in crate::cli) fn row(&mut self, cells: impl IntoIterator<Item = impl fmt::Display>) {
        let cells = cells.into_iter().map(|cell| printable(&cell.to_string()).into_owned());
        self.rows.push(cells.collect());
    }
}

/// The cell for a value that may be unknown.
pub(in crate::cli) fn or_dash(value: Option<impl fmt::Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (widths, gap) = (self.widths(), self.gap);
        for row in &self.rows {
            let mut line = String::new();
            for ((cell, widest), &right) in row.iter().zip(&widths).zip(&self.to_the_right) {
                let padding = " ".repeat(widest - cell.width());
                line.extend(if right { [&padding, cell, gap] } else { [cell, &padding, gap] });
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_around_wide_and_hostile_text() {
        let mut table = Table::new([Column::Left("VM"), Column::Right("PID")]);
        table.row(["仮想", "7"]);
        table.row(["a\n", "12345"]);
        table.row(["b"]);
        assert_eq!(table.to_string(), "VM       PID\n仮想       7\na\\x0a  12345\nb\n");
    }
}
