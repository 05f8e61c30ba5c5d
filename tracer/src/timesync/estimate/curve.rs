//! The offset of one guest CPU at every time, in the form that trace.dat can store.

use super::gap::{self, Gap, Slope};
use super::track::Knot;
use super::{DriftModel, Observation, ticks};
use crate::base::time::Timestamp;
use crate::format::private::sync::Cause;

/// Readers extrapolate from the outermost two samples. One more sample this far out, on the best
/// known slope, keeps them from extrapolating the noise of two close observations.
const GUARD_TICKS: i128 = 1 << 24;

/// Stock readers multiply a time span by a difference of offsets in `i64`.
const LARGEST_PRODUCT: f64 = (1u64 << 62) as f64;

/// Samples to interpolate between, and how far the result can be off.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Curve {
    /// Guest times in ascending order, each with its offset. Never empty.
    pub(crate) samples: Vec<(Timestamp, i64)>,
    /// In host ticks. It holds for every time outside `unsynced`.
    pub(crate) bound: u64,
    /// First and last guest times.
    pub(crate) unsynced: Vec<(Timestamp, Timestamp, Cause)>,
    pub(crate) jumps: u32,
    /// The latest slope of the offset.
    pub(crate) drift: f64,
}

impl Curve {
    pub(super) fn give_up_before(&mut self, time: i128) {
        self.unsynced.insert(0, (Timestamp(0), ticks(time), Cause::UnplacedJump));
    }
}

/// The offset on the line through `from` with the given slope.
fn project(from: &Observation, slope: Slope, time: i128) -> (i128, i128) {
    (time, from.offset() + (slope.value * (time - from.time) as f64).round() as i128)
}

/// The bound of that line, `distance` guest ticks away.
fn projected_bound(from: &Observation, slope: Slope, distance: i128) -> f64 {
    from.bound() as f64 + slope.error * distance.max(0) as f64
}

pub(super) fn draw(knots: &[Knot], model: &DriftModel, before: u64, after: u64) -> Option<Curve> {
    let (first, last) = (&knots.first()?.seen, &knots.last()?.seen);
    let gaps = gap::classify(knots, model);
    let slope_near = |i: usize| Slope::near(i, knots, &gaps, model);
    let guest_ticks = |host_ticks: u64| (host_ticks as f64 / (1.0 + model.rate)).ceil() as i128;
    let mut curve = Curve::default();
    let mut pen = CurveBuilder::default();

    let (slope, reach) = (slope_near(0), guest_ticks(before));
    let mut bound = projected_bound(first, slope, reach);
    pen.start(project(first, slope, (first.time - reach - GUARD_TICKS).max(0)));
    pen.line_to((first.time, first.offset()));

    for (i, gap) in gaps.iter().enumerate() {
        let (a, b) = (&knots[i].seen, &knots[i + 1].seen);
        match gap {
            Gap::Steady { bound: own, .. } => bound = bound.max(*own),
            Gap::Jump => {
                let slope = slope_near(i);
                let jump = gap::place(a, &knots[i + 1], slope, model);
                let (mut old_until, mut new_from) = (jump.old_until, jump.new_from);
                bound = bound
                    .max(projected_bound(a, slope, old_until.min(new_from) - a.time))
                    .max(projected_bound(b, slope, b.time - old_until.max(new_from)));
                // After an earlier jump backward, the pen may still be ahead of this one.
                let drawn = pen.reach().max(old_until);
                if new_from <= drawn {
                    curve.unsynced.push((ticks(new_from), ticks(drawn), jump.cause));
                    old_until = ((old_until + new_from) / 2).max(a.time);
                    new_from = old_until + 1;
                }
                pen.line_to(project(a, slope, old_until));
                pen.start(project(b, slope, new_from.min(b.time)));
                curve.jumps += 1;
            }
        }
        pen.line_to((b.time, b.offset()));
    }

    let (slope, reach) = (slope_near(knots.len() - 1), guest_ticks(after));
    bound = bound.max(projected_bound(last, slope, reach));
    pen.line_to(project(last, slope, (last.time + reach).max(pen.reach()) + GUARD_TICKS));

    curve.drift = slope.value;
    curve.samples = pen.finish();
    // Interpolation rounds, here and in the reader.
    let sloped = model.rate != 0.0 || model.tolerance > 0.0;
    curve.bound = (bound.ceil() as u64).saturating_add(if sloped { 2 } else { 0 });
    Some(curve)
}

/// Draws lines of (time, offset) from left to right. What would fall on times that are already
/// drawn, as after a jump backward, is left out.
#[derive(Default)]
struct CurveBuilder {
    points: Vec<(i128, i128)>,
    at: (i128, i128),
}

impl CurveBuilder {
    /// The latest time drawn.
    fn reach(&self) -> i128 {
        self.points.last().map_or(-1, |point| point.0)
    }

    fn start(&mut self, point: (i128, i128)) {
        self.at = point;
        if point.0 > self.reach() {
            self.points.push(point);
        }
    }

    fn line_to(&mut self, to: (i128, i128)) {
        let from = std::mem::replace(&mut self.at, to);
        if to.0 <= self.reach() {
            return;
        }
        let slope = (to.1 - from.1) as f64 / (to.0 - from.0) as f64;
        let on_line = |time: i128| (time, to.1 - (slope * (to.0 - time) as f64).round() as i128);
        if self.points.last() != Some(&from) && self.reach() + 1 < to.0 {
            self.points.push(on_line(self.reach() + 1));
        }
        let (start, span) = (self.reach(), to.0 - self.reach());
        let product = span as f64 * span as f64 * slope.abs();
        let pieces = ((product / LARGEST_PRODUCT).sqrt().ceil() as i128).clamp(1, 1 << 20);
        self.points.extend((1..=pieces).map(|piece| on_line(start + span * piece / pieces)));
    }

    fn finish(mut self) -> Vec<(Timestamp, i64)> {
        if self.points.iter().all(|point| point.1 == self.points[0].1) {
            self.points.drain(..self.points.len() - 1);
        }
        let offset = |offset: i128| offset.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        self.points.iter().map(|point| (ticks(point.0), offset(point.1))).collect()
    }
}
