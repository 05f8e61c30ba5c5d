//! Turns the known order of readings of two clocks into an offset with an error bound. Nothing here
//! reads a clock or does I/O: the same input always gives the same curve.
//!
//! The offset is host time minus guest time, as a function of guest time. A [`Constraint`] says that
//! a guest time came before a host time, or after it, and so bounds the offset on one side however
//! long or lopsided the delay was. [`observe`] intersects the constraints of one exchange. The
//! resulting [`Observations`] of one guest CPU are joined into a [`Curve`].
//!
//! Between two observations nothing is known but what the [`DriftModel`] assumes:
//!
//! - The offset's slope is within `tolerance` of `rate`. A gap that needs more holds a jump.
//! - Over neighbouring gaps the slope stays within `wander` of one value. Where the observations
//!   prove otherwise, the bound grows to cover a kink or a small step.
//! - A gap holds at most one jump, unless a [`VcpuPause`] tells of more.
//!
//! A jump or a slew that moves the offset by less than the bounds around it cannot
//! be seen, and is not allowed for.

use crate::base::clock::Clock;
use crate::base::time::Timestamp;
mod bridge;
mod curve;
mod gap;
mod observation;
#[cfg(test)]
mod simulation;
mod track;
mod tsc;

pub(crate) use bridge::Bridge;
pub(crate) use curve::Curve;
pub(crate) use observation::{Constraint, Observation, observe, tighten};
pub(crate) use track::Observations;

/// What is assumed about a pair of clocks. Slopes are in host ticks of offset for each guest tick.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DriftModel {
    /// The nominal slope: 0 for clocks that tick alike.
    pub(crate) rate: f64,
    pub(crate) tolerance: f64,
    pub(crate) wander: f64,
    /// The guest's clock can stand still, but goes backward only if its TSC is written.
    pub(crate) monotonic: bool,
}

/// The wander of a clock that NTP steers.
const STEERED_WANDER: f64 = 20e-6;

impl DriftModel {
    /// What we assume of the trace clock `clock`, where the host's ticks `ratio` times as fast as
    /// the guest's.
    pub(crate) fn of(clock: &Clock, ratio: f64) -> Self {
        // The kernel lets NTP move each side's rate by 500 ppm.
        const TOLERANCE: f64 = 1e-3;
        // Host and guest count the same oscillator, or at worst two ordinary ones.
        const FREE_WANDER: f64 = 2e-6;
        Self {
            rate: ratio - 1.0,
            tolerance: TOLERANCE * ratio,
            wander: ratio * if clock.is_steered() { STEERED_WANDER } else { FREE_WANDER },
            monotonic: !clock.can_be_set(),
        }
    }
}

/// A stretch of host time in which a vCPU ran no guest code. Pauses and jumps happen in these.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct VcpuPause {
    /// The guest had stopped by this time.
    pub(crate) left: Timestamp,
    /// It did not go on before this time. With imprecise times that may be earlier than `left`.
    pub(crate) back: Timestamp,
    pub(crate) tsc_written: bool,
}

impl VcpuPause {
    fn length(&self) -> i128 {
        wide(self.back) - wide(self.left)
    }

    /// Cuts a list down to those that could best explain a jump, so that it takes bounded memory.
    pub(crate) fn keep_likeliest(list: &mut Vec<Self>) {
        const KEPT: usize = 8;
        list.sort_by_key(|pause| (!pause.tsc_written, -pause.length()));
        list.truncate(KEPT);
    }
}

/// Sums and differences of times are taken in 128 bits, where no guest's lie can overflow them.
fn wide(time: Timestamp) -> i128 {
    time.0.into()
}

fn ticks(time: i128) -> Timestamp {
    Timestamp(time.clamp(0, i64::MAX.into()) as u64)
}
