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

fn mean(parts: &[f64]) -> f64 {
    parts.iter().sum::<f64>() / parts.len() as f64
}

/// The square of the standard error of the mean.
fn squared_error(parts: &[f64]) -> Option<f64> {
    let (count, mean) = (parts.len() as f64, mean(parts));
    let squares: f64 = parts.iter().map(|part| (part - mean).powi(2)).sum();
    (parts.len() >= FEWEST_PARTS).then(|| squares / (count - 1.0) / count)
}

/// The largest difference of two means that chance explains.
pub(super) fn of_means(before: &[f64], after: &[f64]) -> Option<f64> {
    Some(STANDARD_ERRORS * (squared_error(before)? + squared_error(after)?).sqrt())
}

/// The same for two percentiles, which scatter by factors and not by amounts. One bad part can set
/// that of the whole, so unless the parts as such differ, all their spread is chance.
pub(super) fn of_percentiles(before: &Sample, after: &Sample) -> Option<f64> {
    let [low, high] = if before.whole < after.whole { [before, after] } else { [after, before] };
    let logarithms =
        |sample: &Sample| Vec::from_iter(sample.parts.iter().map(|part| part.max(1.0).ln()));
    let (lower, higher) = (logarithms(low), logarithms(high));
    let by_chance = of_means(&lower, &higher)?;
    if mean(&higher) - mean(&lower) > by_chance {
        return Some(low.whole * by_chance.exp_m1());
    }
    let all = || low.parts.iter().chain(&high.parts).copied();
    Some(all().fold(high.whole, f64::max) - all().fold(low.whole, f64::min))
}
