//! What the offset can have done between two observations.

use super::track::Knot;
use super::{DriftModel, Observation, wide};
use crate::format::private::sync::Cause;

/// The time between two neighbouring observations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gap {
    /// The straight line between them is off by at most `bound`.
    Steady {
        bound: f64,
        /// Its slope is provably not that of a neighbouring gap.
        bent: bool,
    },
    Jump,
}

/// A slope of the offset, and how far it can be off.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slope {
    pub(super) value: f64,
    pub(super) error: f64,
}

impl Slope {
    pub(super) fn between(a: &Observation, b: &Observation) -> Self {
        let elapsed = (b.time - a.time) as f64;
        let value = (b.offset() - a.offset()) as f64 / elapsed;
        Self { value, error: (a.bound() + b.bound()) as f64 / elapsed }
    }

    /// The best known slope around knot `at`. A jump moves a clock without changing its rate, so
    /// the gaps beyond one count too.
    pub(super) fn near(at: usize, knots: &[Knot], gaps: &[Gap], model: &DriftModel) -> Self {
        const REACH: usize = 8;
        let mut best = Self { value: model.rate, error: model.tolerance };
        let window = at.saturating_sub(REACH)..gaps.len().min(at + REACH);
        if gaps[window.clone()].iter().any(|gap| matches!(gap, Gap::Steady { bent: true, .. })) {
            return best;
        }
        let mut run_start = window.start;
        for i in window {
            if gaps[i] == Gap::Jump {
                run_start = i + 1;
                continue;
            }
            let run = Self::between(&knots[run_start].seen, &knots[i + 1].seen);
            let error = run.error + 2.0 * model.wander;
            if error < best.error {
                best = Self { error, ..run };
            }
        }
        best
    }
}

/// The bound between two observations if the slope only wanders.
pub(super) fn plain_bound(a: &Observation, b: &Observation, model: &DriftModel) -> f64 {
    a.bound().max(b.bound()) as f64 + model.wander * (b.time - a.time) as f64 / 2.0
}

/// The part of the change from `a` to `b` that the nominal rate does not explain.
fn excess(a: &Observation, b: &Observation, model: &DriftModel) -> f64 {
    (b.offset() - a.offset()) as f64 - model.rate * (b.time - a.time) as f64
}

/// One gap for each pair of neighbouring knots.
pub(super) fn classify(knots: &[Knot], model: &DriftModel) -> Vec<Gap> {
    let slope_of = |pair: &[Knot]| {
        let (a, b) = (&pair[0].seen, &pair[1].seen);
        let steady = pair[1].proven.is_some() || (a.time < b.time && a.agrees_with(b, model));
        steady.then(|| Slope::between(a, b))
    };
    let slopes: Vec<Option<Slope>> = knots.windows(2).map(slope_of).collect();
    let gap_at = |i: usize| {
        let Some(own) = slopes[i] else { return Gap::Jump };
        let (a, end) = (&knots[i].seen, &knots[i + 1]);
        if let Some(bound) = end.proven {
            return Gap::Steady { bound, bent: false };
        }
        let before = slopes[..i].iter().rev().flatten().next();
        let after = slopes[i + 1..].iter().flatten().next();
        let differences = [before, after]
            .into_iter()
            .flatten()
            .map(|other| ((own.value - other.value).abs(), own.error + other.error));
        let bent = differences.clone().any(|(by, error)| by > error + 2.0 * model.wander);
        // A kink or a step inside this gap sets it apart from both neighbours, by at least as much
        // as it takes the offset from the straight line.
        let least = differences.map(|(by, error)| by + error).min_by(f64::total_cmp);
        let extra = match least {
            Some(difference) if bent => difference * (end.seen.time - a.time) as f64,
            // With no neighbour to compare with, a short pause looks like drift.
            None if !end.pauses.is_empty() => excess(a, &end.seen, model).abs(),
            _ => 0.0,
        };
        Gap::Steady { bound: plain_bound(a, &end.seen, model) + extra, bent }
    };
    (0..slopes.len()).map(gap_at).collect()
}

/// Where in guest time a jump can lie. If `old_until` is below `new_from`, the jump is placed: the
/// guest's clock never showed the times in between.
pub(super) struct JumpPlacement {
    /// No time later than this was read before the jump.
    pub(super) old_until: i128,
    /// No time earlier than this was read after it.
    pub(super) new_from: i128,
    pub(super) cause: Cause,
}

/// Places the jump between `a` and `end`, around which the offset has the given slope.
pub(super) fn place(
    a: &Observation,
    end: &Knot,
    slope: Slope,
    model: &DriftModel,
) -> JumpPlacement {
    let b = &end.seen;
    let size = excess(a, b, model);
    let blur = model.tolerance * (b.time - a.time).abs() as f64 + (a.bound() + b.bound()) as f64;
    let writes: Vec<_> = end.pauses.iter().filter(|h| h.tsc_written).collect();
    let several = writes.len() > 1;
    let written = !writes.is_empty();
    let suspects = if written {
        writes
    } else {
        // A clock that stood still did so while the vCPU was away, for at least as long.
        let needed = (size - blur).max(size / 2.0);
        end.pauses.iter().filter(|h| size > 0.0 && h.length() as f64 >= needed).collect()
    };
    let suspects = if several { &[] } else { &suspects[..] };
    let left = suspects.iter().map(|h| wide(h.left)).max().unwrap_or(b.time + b.high);
    let back = suspects.iter().map(|h| wide(h.back)).min().unwrap_or(a.time + a.low);

    let slowest = 1.0 + slope.value - slope.error;
    let guest_ticks = |host_ticks: i128| (host_ticks.max(0) as f64 / slowest).ceil() as i128;
    let mut old_until = a.time + guest_ticks(left - (a.time + a.low));
    let mut new_from = b.time - guest_ticks(b.time + b.high - back);
    let backward = b.time <= a.time || (written && size > 0.0);
    if several {
        (old_until, new_from) = (old_until.max(b.time), new_from.min(a.time));
    } else if model.monotonic && !backward {
        (old_until, new_from) = (old_until.min(b.time), new_from.max(a.time));
    }
    let cause = if backward { Cause::BackwardJump } else { Cause::UnplacedJump };
    JumpPlacement { old_until, new_from, cause }
}
