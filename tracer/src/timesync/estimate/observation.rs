//! From the constraints of one exchange to the narrowest interval that they allow.

use super::{DriftModel, ticks, wide};
use crate::base::time::{Bracket, Timestamp};

/// trace.dat stores times and offsets as `i64`, and ring buffers keep fewer bits still.
const LATEST: Timestamp = Timestamp(1 << 62);

/// Which of two readings, one of each clock, was taken first.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Constraint {
    GuestFirst { guest: Timestamp, host: Timestamp },
    HostFirst { host: Timestamp, guest: Timestamp },
}

impl Constraint {
    /// What follows if the host's bracket lay inside the guest's, as an exit does.
    pub(crate) fn host_inside(guest: Bracket, host: Bracket) -> [Self; 2] {
        [
            Self::GuestFirst { guest: guest.from, host: host.from },
            Self::HostFirst { host: host.to, guest: guest.to },
        ]
    }

    /// What follows if the guest read its clock inside the host's bracket, as in a round trip.
    pub(crate) fn guest_inside(guest: Timestamp, host: Bracket) -> [Self; 2] {
        [Self::HostFirst { host: host.from, guest }, Self::GuestFirst { guest, host: host.to }]
    }

    fn readings(self) -> (Timestamp, Timestamp) {
        let (Self::GuestFirst { guest, host } | Self::HostFirst { host, guest }) = self;
        (guest, host)
    }
}

/// At guest time `time`, the offset was between `low` and `high`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Observation {
    pub(super) time: i128,
    pub(super) low: i128,
    pub(super) high: i128,
}

impl Observation {
    pub(crate) fn latest_host_time(&self) -> Timestamp {
        ticks(self.time + self.high)
    }

    /// The best guess.
    pub(crate) fn offset(&self) -> i128 {
        (self.low + self.high).div_euclid(2)
    }

    /// How far the best guess can be off.
    pub(crate) fn bound(&self) -> i128 {
        self.high - self.offset()
    }

    /// The offsets that are possible at another guest time, if there is no jump in between.
    fn range_at(&self, time: i128, model: &DriftModel) -> (i128, i128) {
        let elapsed = (time - self.time) as f64;
        let (drift, spread) = (model.rate * elapsed, model.tolerance * elapsed.abs());
        (self.low + (drift - spread).floor() as i128, self.high + (drift + spread).ceil() as i128)
    }

    /// Whether both can be true without a jump in between.
    pub(crate) fn agrees_with(&self, other: &Self, model: &DriftModel) -> bool {
        let (low, high) = self.range_at(other.time, model);
        low <= other.high && other.low <= high
    }
}

/// Intersects `constraints`, at the guest time where that gives the narrowest interval. Slow probes do
/// no harm: they only fail to narrow it.
///
/// Returns `None` if a side is left open, or if the constraints contradict each other because the clock
/// jumped in the middle of them or the guest lied.
pub(crate) fn observe(constraints: &[Constraint], model: &DriftModel) -> Option<Observation> {
    let mut constraints = constraints.to_vec();
    constraints.sort_by_key(|constraint| constraint.readings().0);
    if constraints.last()?.readings().0 > LATEST {
        return None;
    }
    // Relative to the first constraint and the nominal rate, the numbers are small enough for `f64`.
    let (origin, first_host) = constraints[0].readings();
    let base = wide(first_host) - wide(origin);
    let mut points: Vec<Point> = constraints
        .iter()
        .map(|&constraint| {
            let (guest, host) = constraint.readings();
            let time = (guest.0 - origin.0) as f64;
            let offset = (wide(host) - wide(guest) - base) as f64 - model.rate * time;
            // A reading stands for the whole tick that it begins.
            let tick = 1.0 + model.rate.max(0.0);
            let (low, high) = match constraint {
                Constraint::GuestFirst { .. } => (f64::NEG_INFINITY, offset + tick),
                Constraint::HostFirst { .. } => (offset - tick, f64::INFINITY),
            };
            Point { guest, time, low, high }
        })
        .collect();
    for i in 1..points.len() {
        points[i] = points[i].narrowed_by(points[i - 1], model.tolerance);
    }
    for i in (1..points.len()).rev() {
        points[i - 1] = points[i - 1].narrowed_by(points[i], model.tolerance);
    }
    let best = points.iter().min_by(|a, b| a.width().total_cmp(&b.width()))?;
    let drift = model.rate * best.time;
    (0.0..LATEST.0 as f64).contains(&best.width()).then(|| Observation {
        time: wide(best.guest),
        low: base + (best.low + drift).floor() as i128,
        high: base + (best.high + drift).ceil() as i128,
    })
}

#[derive(Clone, Copy)]
struct Point {
    guest: Timestamp,
    time: f64,
    low: f64,
    high: f64,
}

impl Point {
    fn width(&self) -> f64 {
        self.high - self.low
    }

    fn narrowed_by(self, other: Self, tolerance: f64) -> Self {
        let spread = tolerance * (self.time - other.time).abs();
        Self {
            low: self.low.max(other.low - spread),
            high: self.high.min(other.high + spread),
            ..self
        }
    }
}

/// Narrows what `constraints` allow with doorbells that carry no identity.
///
/// Each of the guest's `rings` caused one of the host's `exits`, but nothing says which, and other
/// devices add exits of their own. So a ring yields only what holds for every exit that it could
/// have caused. Where that is one exit, it is as good as a marked one.
pub(crate) fn tighten(
    constraints: &[Constraint],
    rings: &[Bracket],
    exits: &[Bracket],
    model: &DriftModel,
) -> Option<Observation> {
    // Each pass rules out more exits, and so may single out the exits of more rings.
    const PASSES: usize = 3;
    let mut known = observe(constraints, model)?;
    for _ in 0..PASSES {
        let mut all = constraints.to_vec();
        for &ring in rings {
            let earliest = wide(ring.from) + known.range_at(wide(ring.from), model).0;
            let latest = wide(ring.to) + known.range_at(wide(ring.to), model).1;
            let fitting = exits.iter().filter(|e| earliest <= wide(e.from) && wide(e.to) <= latest);
            let common = fitting
                .copied()
                .reduce(|a, b| Bracket { from: a.from.max(b.from), to: a.to.min(b.to) });
            all.extend(common.into_iter().flat_map(|exit| Constraint::host_inside(ring, exit)));
        }
        known = observe(&all, model)?;
    }
    Some(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: DriftModel =
        DriftModel { rate: 0.0, tolerance: 0.0, wander: 0.0, monotonic: true };

    fn bracket(from: u64, to: u64) -> Bracket {
        Bracket { from: Timestamp(from), to: Timestamp(to) }
    }

    #[test]
    fn the_best_of_each_direction_counts_even_from_different_probes() {
        let constraints = [
            Constraint::guest_inside(Timestamp(100), bracket(1090, 1900)),
            Constraint::guest_inside(Timestamp(5000), bracket(5100, 6020)),
        ];
        let seen = observe(constraints.as_flattened(), &MODEL).unwrap();
        assert_eq!((seen.low, seen.high), (989, 1021));
    }

    #[test]
    fn open_contradictory_and_absurd_facts_give_nothing() {
        let early = Constraint::guest_inside(Timestamp(100), bracket(1090, 1110));
        let late = Constraint::guest_inside(Timestamp(200), bracket(9190, 9210));
        assert_eq!(observe(&[], &MODEL), None);
        assert_eq!(observe(&early[..1], &MODEL), None);
        assert_eq!(observe([early, late].as_flattened(), &MODEL), None);
        assert_eq!(
            observe(&Constraint::guest_inside(Timestamp(u64::MAX), bracket(1, 2)), &MODEL),
            None
        );
    }

    #[test]
    fn a_strangers_exit_cannot_pull_the_offset_away() {
        // The offset is 1000. The packets alone allow 500 to 1500.
        let packets = Constraint::guest_inside(Timestamp(100), bracket(600, 1600));
        let (ring, own, stranger) = (bracket(200, 260), bracket(1210, 1250), bracket(1400, 1440));
        let alone = tighten(&packets, &[ring], &[own], &MODEL).unwrap();
        assert_eq!((alone.low, alone.high), (989, 1011));
        let crowded = tighten(&packets, &[ring], &[own, stranger], &MODEL).unwrap();
        assert_eq!((crowded.low, crowded.high), (989, 1201));
    }
}
