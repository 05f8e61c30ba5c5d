//! The observations of one guest CPU, in bounded memory.

use super::gap::{self, Gap, Slope};
use super::{Curve, DriftModel, Observation, VcpuPause, curve};

/// Above this many observations, the older half is thinned to half.
const CAPACITY: usize = 256;

/// An observation, with what is known about the gap before it.
#[derive(Clone, Debug)]
pub(super) struct Knot {
    pub(super) seen: Observation,
    pub(super) pauses: Vec<VcpuPause>,
    /// The gap's bound, as shown by observations in it that have since been dropped.
    pub(super) proven: Option<f64>,
}

/// The history of one guest CPU's offset.
#[derive(Clone, Debug)]
pub(crate) struct Observations {
    model: DriftModel,
    knots: Vec<Knot>,
    /// The clock jumped so often that thinning made no room, and we forgot it up to this time.
    forgotten: Option<i128>,
    /// The model's rate is a guess, which the second observation may overturn.
    guessed: bool,
}

impl Observations {
    pub(crate) fn new(model: DriftModel) -> Self {
        Self { model, knots: Vec::new(), forgotten: None, guessed: false }
    }

    /// For a TSC that may be another machine's, and so tick at any rate.
    pub(crate) fn of_unknown_rate(model: DriftModel) -> Self {
        Self { guessed: true, ..Self::new(model) }
    }

    /// Adds the newest observation, with the vCPU's pauses since the one before.
    pub(crate) fn push(&mut self, seen: Observation, pauses: Vec<VcpuPause>) {
        let repeats = |last: &Knot| last.seen.time >= seen.time && self.agree(&last.seen, &seen);
        if self.knots.last().is_some_and(repeats) {
            return;
        }
        if !pauses.iter().any(|pause| pause.tsc_written) {
            self.learn_rate(&seen);
        }
        let mut knot = Knot { seen, pauses, proven: None };
        while self.last_is_outlier(&seen) {
            knot.pauses.extend(self.knots.pop().into_iter().flat_map(|last| last.pauses));
        }
        VcpuPause::keep_likeliest(&mut knot.pauses);
        self.knots.push(knot);
        if self.knots.len() > CAPACITY {
            self.thin();
        }
        if self.knots.len() > CAPACITY {
            let until = self.knots.remove(0).seen.time.max(self.knots[0].seen.time);
            self.forgotten = self.forgotten.max(Some(until));
        }
    }

    fn learn_rate(&mut self, next: &Observation) {
        let (true, Some(Knot { seen: last, .. })) = (self.guessed, self.knots.last()) else {
            return;
        };
        self.guessed = false;
        let slope = Slope::between(last, next);
        // No two processors differ more. Beyond that it was a jump.
        let believable = last.time < next.time && (0.1..10.0).contains(&(1.0 + slope.value));
        if believable && !self.agree(last, next) {
            let tolerance = self.model.tolerance + slope.error;
            self.model = DriftModel { rate: slope.value, tolerance, ..self.model };
        }
    }

    /// The curve through all observations. Its bound also holds for `before` host ticks before the
    /// first of them, and `after` host ticks after the last.
    pub(crate) fn curve(&self, before: u64, after: u64) -> Option<Curve> {
        let mut curve = curve::draw(&self.knots, &self.model, before, after)?;
        if let Some(time) = self.forgotten {
            curve.give_up_before(time);
        }
        Some(curve)
    }

    fn agree(&self, a: &Observation, b: &Observation) -> bool {
        a.agrees_with(b, &self.model)
    }

    /// Whether the last observation was so stalled that its neighbours say more about its time.
    fn last_is_outlier(&self, next: &Observation) -> bool {
        let [.., previous, last] = &self.knots[..] else { return false };
        let (previous, last) = (&previous.seen, &last.seen);
        let between = previous.time < last.time && last.time < next.time;
        between && self.agree(previous, next) && {
            let without = gap::plain_bound(previous, next, &self.model);
            let own = last.bound() as f64;
            own > 2.0 * without && off_chord(previous, last, next) <= own + without
        }
    }

    /// Drops the old observations that matter least. The straight line that takes their place
    /// keeps their bound, plus its distance from them.
    fn thin(&mut self) {
        let mut bounds: Vec<Option<f64>> = gap::classify(&self.knots, &self.model)
            .iter()
            .map(|gap| match gap {
                Gap::Steady { bound, .. } => Some(*bound),
                Gap::Jump => None,
            })
            .collect();
        for dropped in 0..CAPACITY / 4 {
            let bound_without = |i: usize| {
                let [a, b, c] = [i - 1, i, i + 1].map(|i| &self.knots[i].seen);
                Some((i, bounds[i - 1]?.max(bounds[i]?) + off_chord(a, b, c)))
            };
            let candidates = (1..CAPACITY / 2 - dropped).filter_map(bound_without);
            let anywhere = || (1..self.knots.len() - 1).find_map(bound_without);
            let cheapest = candidates.min_by(|a, b| a.1.total_cmp(&b.1));
            let Some((i, bound)) = cheapest.or_else(anywhere) else { return };
            self.knots.remove(i);
            self.knots[i].proven = Some(bound);
            bounds.remove(i);
            bounds[i - 1] = Some(bound);
        }
    }
}

/// How far `b` lies from the line through `a` and `c`.
fn off_chord(a: &Observation, b: &Observation, c: &Observation) -> f64 {
    let share = (b.time - a.time) as f64 / (c.time - a.time) as f64;
    ((b.offset() - a.offset()) as f64 - share * (c.offset() - a.offset()) as f64).abs()
}
