//! The results of a benchmark, printed as a Markdown table.

use std::fmt;

/// What a figure should be.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Ours is at most this, in the row's unit.
    AtMost(f64),
    /// Ours is at least this.
    AtLeast(f64),
    /// Ours divided by the peer's is at most this.
    RatioAtMost(f64),
    /// Ours divided by the peer's is at least this.
    RatioAtLeast(f64),
}

/// One measure.
pub struct Row {
    measure: String,
    unit: &'static str,
    ours: f64,
    peer: Option<f64>,
    target: Option<Target>,
}

impl Row {
    /// Gives the peer's figure, from the same run.
    pub fn peer(&mut self, figure: f64) -> &mut Self {
        self.peer = Some(figure);
        self
    }

    /// Gives the target.
    pub fn target(&mut self, target: Target) -> &mut Self {
        self.target = Some(target);
        self
    }

    fn cells(&self) -> [String; 5] {
        let amount = |figure| format!("{} {}", rounded(figure), self.unit).trim_end().to_owned();
        let ratio = self.peer.map(|peer| self.ours / peer);
        let verdict = |target| {
            let (goal, met) = match target {
                Target::AtMost(most) => (format!("<= {}", amount(most)), self.ours <= most),
                Target::AtLeast(least) => (format!(">= {}", amount(least)), self.ours >= least),
                Target::RatioAtMost(most) => {
                    (format!("ratio <= {most}"), ratio.is_some_and(|r| r <= most))
                }
                Target::RatioAtLeast(least) => {
                    (format!("ratio >= {least}"), ratio.is_some_and(|r| r >= least))
                }
            };
            format!("{goal}: {}", if met { "met" } else { "MISSED" })
        };
        [
            self.measure.clone(),
            amount(self.ours),
            self.peer.map(amount).unwrap_or_default(),
            ratio.filter(|ratio| ratio.is_finite()).map(rounded).unwrap_or_default(),
            self.target.map(verdict).unwrap_or_default(),
        ]
    }
}

/// About three significant digits.
fn rounded(figure: f64) -> String {
    let decimals = match figure.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{figure:.decimals$}")
}

/// The rows of one benchmark, and the notes below them.
#[derive(Default)]
pub struct Table {
    rows: Vec<Row>,
    notes: Vec<String>,
}

impl Table {
    /// Adds our figure for `measure`.
    pub fn row(&mut self, measure: impl Into<String>, ours: f64, unit: &'static str) -> &mut Row {
        self.rows.push_mut(Row { measure: measure.into(), unit, ours, peer: None, target: None })
    }

    /// Says how the figures were taken, or who the peer is.
    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![["Measure", "Ours", "Peer", "Ratio", "Target"].map(String::from)];
        lines.extend(self.rows.iter().map(Row::cells));
        let widths: [usize; 5] = std::array::from_fn(|column| {
            lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
        });
        lines.insert(1, widths.map(|width| "-".repeat(width)));
        for line in lines {
            for (cell, width) in line.iter().zip(widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\n{note}"))
    }
}
