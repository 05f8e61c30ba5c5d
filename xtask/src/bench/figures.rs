//! What a script in the lab has measured.

use anyhow::{Context, Result, ensure};

use super::measure::median;
use crate::lab::Lab;

/// Lines of `NAME NUMBER`.
pub(super) struct Figures(String);

impl Figures {
    pub(super) fn of(lab: &Lab, script: &str) -> Result<Self> {
        lab.run(script).map(Self)
    }

    pub(super) fn all(&self, name: &str) -> Result<Vec<f64>> {
        let lines = self.0.lines().filter_map(|line| line.split_once(' '));
        let figures = lines.filter(|(key, _)| *key == name).map(|(_, figure)| figure.parse());
        let figures: Vec<f64> = figures.collect::<Result<_, _>>().context(self.0.clone())?;
        ensure!(!figures.is_empty(), "no {name} in: {}", self.0);
        Ok(figures)
    }

    /// The figure that other work disturbed least.
    pub(super) fn least(&self, name: &str) -> Result<f64> {
        Ok(self.all(name)?.into_iter().fold(f64::INFINITY, f64::min))
    }

    /// Steadier than the least, and hardly more disturbed.
    pub(super) fn lower_quartile(&self, name: &str) -> Result<f64> {
        let mut samples = self.all(name)?;
        samples.sort_by(f64::total_cmp);
        samples.truncate(samples.len().div_ceil(2));
        Ok(median(samples))
    }

    pub(super) fn rise(&self, name: &str) -> Result<f64> {
        let figures = self.all(name)?;
        Ok(figures[figures.len() - 1] - figures[0])
    }
}
