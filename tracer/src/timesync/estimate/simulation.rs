//! Property tests: simulated clocks, probed with simulated delays. The truth must lie inside the
//! bound at every time that is not marked as unsynced.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::base::time::Bracket;
use crate::format::private::sync::Cause;
use crate::kernel::kvm::GuestTsc;

const SECOND: u64 = 1_000_000_000;
const START: u64 = 5000 * SECOND;
const MODEL: DriftModel =
    DriftModel { rate: 0.0, tolerance: 1e-3, wander: 20e-6, monotonic: false };

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}

/// Reads a curve as a stock reader does. An overflow of its `i64` panics.
fn to_host(curve: &Curve, guest: u64) -> i64 {
    let (samples, guest) = (&curve.samples, guest as i64);
    if let [(_, offset)] = samples[..] {
        return guest + offset;
    }
    let next = samples.partition_point(|s| s.0.0 as i64 <= guest).clamp(1, samples.len() - 1);
    let (a, b) = (samples[next - 1], samples[next]);
    let span = (b.0.0 - a.0.0) as i64;
    guest + a.1 + ((guest - a.0.0 as i64).strict_mul(b.1 - a.1) + span / 2) / span
}

/// What befalls the guest's clock in one second, at the given share of it.
#[derive(Clone, Copy, Debug)]
enum Mishap {
    None,
    Pause { at: f64, length: u64, noticed: bool },
    Jump { at: f64, by: i64, noticed: bool },
}

/// One round and the time up to the next.
#[derive(Clone, Debug)]
struct Step {
    /// Of each probe: there and back.
    delays: Vec<(u64, u64)>,
    /// Added to the guest's rate.
    wander: f64,
    mishap: Mishap,
}

fn mishap() -> impl Strategy<Value = Mishap> {
    let (at, size) = (0.01..0.99, 20_000_000..20 * SECOND);
    prop_oneof![
        6 => Just(Mishap::None),
        1 => (at.clone(), size.clone(), any::<bool>())
            .prop_map(|(at, length, noticed)| Mishap::Pause { at, length, noticed }),
        1 => (at, size, any::<(bool, bool)>()).prop_map(|(at, size, (forward, noticed))| {
            Mishap::Jump { at, by: if forward { size as i64 } else { -(size as i64) }, noticed }
        }),
    ]
}

fn step(mishap: impl Strategy<Value = Mishap>) -> impl Strategy<Value = Step> {
    let delay = |usual| prop_oneof![9 => 500..usual, 1 => 500..2_000_000u64];
    let delays = prop::collection::vec((delay(3_000u64), delay(90_000)), 1..8);
    (delays, -19e-6..19e-6, mishap).prop_map(|(delays, wander, mishap)| Step {
        delays,
        wander,
        mishap,
    })
}

/// A guest whose clock is observed, and the truth to hold the estimate to.
struct World {
    model: DriftModel,
    track: Observations,
    host: u64,
    guest: f64,
    /// Guest ticks for each host tick.
    speed: f64,
    pauses: Vec<VcpuPause>,
    /// Guest and host time of moments at which the guest ran.
    truth: Vec<(u64, u64)>,
}

impl World {
    fn new(model: DriftModel) -> Self {
        let (track, guest) = (Observations::new(model), 900e9);
        Self { model, track, host: START, guest, speed: 1.0, pauses: vec![], truth: vec![] }
    }

    fn advance(&mut self, ticks: u64) {
        self.host += ticks;
        self.guest += ticks as f64 * self.speed;
    }

    fn run(&mut self, ticks: u64) {
        for _ in 0..8 {
            self.truth.push((self.guest as u64, self.host));
            self.advance(ticks / 8);
        }
        self.truth.push((self.guest as u64, self.host));
    }

    fn round(&mut self, delays: &[(u64, u64)]) {
        let mut constraints = Vec::new();
        for &(there, back) in delays {
            let from = Timestamp(self.host);
            self.advance(there);
            let guest = Timestamp(self.guest as u64);
            self.advance(back);
            constraints.extend(Constraint::guest_inside(
                guest,
                Bracket { from, to: Timestamp(self.host) },
            ));
        }
        let seen = observe(&constraints, &self.model).expect("true constraints agree");
        self.track.push(seen, std::mem::take(&mut self.pauses));
    }

    fn live_through(&mut self, mishap: Mishap) {
        let (at, away, by, noticed) = match mishap {
            Mishap::None => return self.run(SECOND),
            Mishap::Pause { at, length, noticed } => (at, length, 0, noticed),
            Mishap::Jump { at, by, noticed } => (at, 0, by, noticed),
        };
        self.run((at * 1e9) as u64);
        let left = Timestamp(self.host);
        // The vCPU stops a little before its clock does, and goes on a little after.
        self.advance(if away > 0 { 5_000_000 } else { 0 });
        self.host += away;
        self.guest += by as f64;
        let pause = VcpuPause { left, back: Timestamp(self.host), tsc_written: by != 0 };
        self.pauses.extend(noticed.then_some(pause));
        self.run(((1.0 - at) * 1e9) as u64);
    }

    /// Ends with a round, as a recording does.
    fn play(model: DriftModel, drift: f64, steps: &[Step]) -> Self {
        let mut world = Self::new(model);
        for step in steps {
            world.speed = 1.0 / (1.0 + model.rate + drift + step.wander);
            world.round(&step.delays);
            world.live_through(step.mishap);
        }
        world.round(&steps[0].delays);
        world
    }

    fn verified_curve(&self, after: u64) -> Curve {
        let curve = self.track.curve(0, after).unwrap();
        assert!(curve.samples.is_sorted_by(|a, b| a.0 < b.0), "{curve:?}");
        for &(guest, host) in &self.truth {
            if !curve.unsynced.iter().any(|span| (span.0.0..=span.1.0).contains(&guest)) {
                let error = to_host(&curve, guest).abs_diff(host as i64);
                assert!(error <= curve.bound + 2, "off by {error} at {guest}: {curve:?}");
            }
        }
        curve
    }
}

fn calm(count: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(step(Just(Mishap::None)), count)
}

const QUICK: [(u64, u64); 1] = [(2_000, 30_000)];

fn around(model: DriftModel, mishap: Mishap) -> Curve {
    let step = |mishap| Step { delays: QUICK.to_vec(), wander: 0.0, mishap };
    let steps = [Mishap::None, Mishap::None, mishap, Mishap::None].map(step);
    World::play(model, 50e-6, &steps).verified_curve(0)
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn drift_lopsided_delays_and_stalls_stay_inside_the_bound(
        rate in prop_oneof![Just(0.0), -0.5..2.0],
        drift in -900e-6..900e-6,
        steps in calm(1..12),
    ) {
        let curve = World::play(DriftModel { rate, ..MODEL }, drift, &steps).verified_curve(0);
        prop_assert_eq!((curve.jumps, curve.unsynced.len()), (0, 0));
        prop_assert!(curve.bound < 2_100_000);
    }

    #[test]
    fn pauses_and_jumps_are_corrected_or_marked(
        drift in -900e-6..900e-6,
        steps in prop::collection::vec(step(mishap()), 1..16),
    ) {
        let curve = World::play(MODEL, drift, &steps).verified_curve(0);
        let mishaps = steps.iter().filter(|step| !matches!(step.mishap, Mishap::None)).count();
        prop_assert!(curve.jumps as usize <= mishaps);
    }

    #[test]
    fn the_bound_reaches_past_the_last_round_of_a_dead_guest(
        drift in -900e-6..900e-6,
        steps in calm(1..5),
    ) {
        let mut world = World::play(MODEL, drift, &steps);
        world.run(SECOND);
        world.verified_curve(SECOND);
    }

    #[test]
    fn a_slew_that_the_rounds_show_widens_the_bound(at in 0.35..0.65, slew in 300e-6..900e-6, gap in 0..4) {
        let mut world = World::new(MODEL);
        for i in 0..4 {
            world.round(&QUICK);
            world.run((at * 1e9) as u64);
            world.speed += if i == gap { slew } else { 0.0 };
            world.run(((1.0 - at) * 1e9) as u64);
        }
        world.round(&[(1_000, 1_000)]);
        prop_assert_eq!(world.verified_curve(0).jumps, 0);
    }

    #[test]
    fn a_lying_guest_causes_no_panic(times in prop::collection::vec(0..1u64 << 62, 1..20)) {
        let mut track = Observations::new(MODEL);
        for (i, guest) in times.into_iter().enumerate() {
            let from = START + i as u64 * SECOND;
            let host = Bracket { from: Timestamp(from), to: Timestamp(from + 1000) };
            track.push(observe(&Constraint::guest_inside(Timestamp(guest), host), &MODEL).unwrap(), vec![]);
        }
        prop_assert!(track.curve(SECOND, SECOND).unwrap().samples.len() < 100);
    }

    #[test]
    fn a_scaled_tsc_is_inverted_with_32_and_48_fraction_bits(
        bits in prop_oneof![Just(32), Just(48)],
        speed in 0.2..5.0,
        host in 1u64 << 40..1 << 58,
        guest in 1u64 << 30..1 << 50,
        length in 1u64 << 20..1 << 42,
    ) {
        let ratio = (speed * (1u64 << bits) as f64) as u64;
        let scale = |host: u64| ((u128::from(host) * u128::from(ratio)) >> bits) as u64;
        let tsc = GuestTsc::new(guest.wrapping_sub(scale(host)) as i64, ratio);
        prop_assert_eq!(tsc.scaling(), (ratio, bits));
        let mut track = Observations::new(tsc.model());
        track.push(tsc.observe(Timestamp(host)), vec![]);
        track.push(tsc.observe(Timestamp(host + length)), vec![]);
        let curve = track.curve(0, 0).unwrap();
        prop_assert!(curve.jumps == 0 && curve.bound <= 10);
        for now in (0..=16).map(|i| host + length / 16 * i) {
            let read = guest + scale(now) - scale(host);
            prop_assert_eq!(tsc.at(Timestamp(now)), Timestamp(read));
            prop_assert!(to_host(&curve, read).abs_diff(now as i64) <= curve.bound);
        }
    }
}

proptest! {
    #![proptest_config(config(3))]

    #[test]
    fn hours_of_rounds_take_bounded_memory_and_keep_the_bound(steps in calm(4000..4001)) {
        let curve = World::play(MODEL, 30e-6, &steps).verified_curve(0);
        prop_assert!(curve.samples.len() < 300 && curve.unsynced.is_empty());
    }
}

#[test]
fn a_pause_that_was_noticed_is_corrected_on_both_sides() {
    let curve = around(MODEL, Mishap::Pause { at: 0.3, length: 7 * SECOND, noticed: true });
    assert_eq!((curve.jumps, curve.unsynced.len()), (1, 0));
    assert!(curve.bound < 100_000, "{curve:?}");
}

#[test]
fn a_long_jump_forward_places_itself() {
    let curve = around(MODEL, Mishap::Jump { at: 0.3, by: 9 * SECOND as i64, noticed: false });
    assert_eq!((curve.jumps, curve.unsynced.len()), (1, 0));
}

#[test]
fn an_unnoticed_pause_costs_only_its_own_gap() {
    let pause = Mishap::Pause { at: 0.3, length: 7 * SECOND, noticed: false };
    let curve = around(DriftModel { monotonic: true, ..MODEL }, pause);
    let [(from, to, Cause::UnplacedJump)] = curve.unsynced[..] else { panic!("{curve:?}") };
    assert!(to.0 - from.0 < SECOND * 11 / 10);
}

#[test]
fn the_times_that_a_jump_backward_repeats_are_unsynced() {
    let curve = around(MODEL, Mishap::Jump { at: 0.3, by: -500_000_000, noticed: true });
    let [(from, to, Cause::BackwardJump)] = curve.unsynced[..] else { panic!("{curve:?}") };
    assert!((500_000_000..501_000_000).contains(&(to.0 - from.0)));
}

#[test]
fn a_stalled_round_does_not_widen_the_bound() {
    let mut world = World::new(MODEL);
    for delays in [QUICK, [(9_000_000, 1_000)], QUICK] {
        world.run(if world.host == START { 0 } else { SECOND });
        world.round(&delays);
    }
    assert!(world.verified_curve(0).bound < 50_000);
}

#[test]
fn an_unscaled_tsc_gives_one_exact_sample() {
    let tsc = GuestTsc::new(-4000, 1 << 48);
    let mut track = Observations::new(tsc.model());
    (1..1000).for_each(|i| track.push(tsc.observe(Timestamp(i * SECOND)), vec![]));
    let curve = track.curve(0, 0).unwrap();
    assert_eq!((curve.samples.len(), curve.samples[0].1, curve.bound), (1, 4000, 0));
}

#[test]
fn a_stranger_s_tsc_rate_is_learnt_from_the_first_two_rounds() {
    let mut world =
        World { track: Observations::of_unknown_rate(MODEL), speed: 1.4, ..World::new(MODEL) };
    for _ in 0..4 {
        world.round(&QUICK);
        world.run(SECOND);
    }
    world.round(&QUICK);
    let curve = world.verified_curve(0);
    assert!(curve.jumps == 0 && curve.bound < 50_000, "{curve:?}");
}

#[test]
fn after_more_jumps_than_fit_it_is_the_oldest_that_are_given_up() {
    let mishap = Mishap::Pause { at: 0.5, length: SECOND, noticed: true };
    let mut steps = vec![Step { delays: QUICK.to_vec(), wander: 0.0, mishap }; 400];
    steps[398].mishap = Mishap::None;
    let world = World::play(MODEL, 0.0, &steps);
    let curve = world.verified_curve(0);
    let [(Timestamp(0), to, _)] = curve.unsynced[..] else { panic!("{:?}", curve.unsynced) };
    assert!(to.0 < world.guest as u64 - 200 * SECOND);
}
