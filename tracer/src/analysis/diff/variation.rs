//! Whether two recordings differ by more than each varies in itself.
//!
//! A recording is cut into parts of one length, and a measure is taken of each. Welch's test then
//! holds the difference of the two means against the scatter of the parts.

/// So many standard errors are beyond chance. A diff has dozens of measures, and neighbouring parts
/// are more alike than the test assumes.
const STANDARD_ERRORS: f64 = 3.0;
/// Fewer parts do not show how a measure varies.
const FEWEST_PARTS: usize = 4;

/// One recording's figure.
#[derive(Clone, Debug, Default)]
pub(super) struct Sample {
    pub(super) whole: f64,
    pub(super) parts: Vec<f64>,
}

/// The square of the standard error of the mean.
fn squared_error(parts: &[f64]) -> Option<f64> {
    let count = parts.len() as f64;
    let mean = parts.iter().sum::<f64>() / count;
    let squares: f64 = parts.iter().map(|part| (part - mean).powi(2)).sum();
    (parts.len() >= FEWEST_PARTS).then(|| squares / (count - 1.0) / count)
}

/// The largest difference of two rates that chance explains.
pub(super) fn of_rates(before: &Sample, after: &Sample) -> Option<f64> {
    Some(STANDARD_ERRORS * (squared_error(&before.parts)? + squared_error(&after.parts)?).sqrt())
}

/// The same for two percentiles, which scatter by factors and not by amounts.
pub(super) fn of_percentiles(before: &Sample, after: &Sample) -> Option<f64> {
    let logarithms = |sample: &Sample| Sample {
        whole: 0.0,
        parts: sample.parts.iter().map(|part| part.max(1.0).ln()).collect(),
    };
    let factor = of_rates(&logarithms(before), &logarithms(after))?.exp();
    Some(before.whole.min(after.whole) * (factor - 1.0))
}
