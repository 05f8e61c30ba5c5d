//! The scoreboard of `tracer why`: scenes that are drawn at random, and how many it gets right.

use anyhow::Result;

use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Kernel, Lab};
use crate::plants::{HEALTHY, PLANTS, Plant, Scene, TOLERANCE};

const NAMES: [&str; 8] =
    ["backup", "cc1plus", "java", "rsync", "node_exporter", "gzip", "batch-7", "X"];
/// These leave a VM as they found it, so that they can come before any other plant.
const FIRST_OF_A_PAIR: [&str; 3] = ["monitor_stop", "signal_stop", "storm"];

/// Which scenes to draw.
#[derive(clap::Args, Clone, Debug)]
pub struct Draw {
    /// For `why`: the seed of the scenes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For `why`: how many scenes to play on each kernel
    #[arg(long, default_value_t = 30)]
    scenes: usize,
}

/// Plants are dealt like cards, so that each comes once before any comes again.
fn deal(random: &mut fastrand::Rng, deck: &mut Vec<Plant>) -> Plant {
    if deck.is_empty() {
        deck.extend(PLANTS);
    }
    deck.swap_remove(random.usize(..deck.len()))
}

fn draw(random: &mut fastrand::Rng, deck: &mut Vec<Plant>) -> Result<Scene> {
    let mut plants = Vec::new();
    if random.u8(..5) > 0 {
        let (plant, first) = (
            deal(random, deck),
            Plant::named(FIRST_OF_A_PAIR[random.usize(..FIRST_OF_A_PAIR.len())])?,
        );
        if random.u8(..4) == 0 && plant.vm == first.vm && plant.cause != first.cause {
            plants.push(first);
        }
        plants.push(plant);
    }
    let usual = Scene::of(plants);
    Ok(Scene {
        millis: random.u32(800..2400),
        culprit: NAMES[random.usize(..NAMES.len())].into(),
        healthy: HEALTHY[random.usize(..HEALTHY.len())],
        has_agent: usual.has_agent || random.u8(..4) == 0,
        has_innocent_load: random.u8(..3) == 0,
        ..usual
    })
}

#[derive(Default)]
struct Score {
    planted: u32,
    right_first: u32,
    wrong_first: u32,
    close: u32,
    healthy: u32,
    false_alarms: u32,
}

pub(super) fn run(
    programs: &Programs,
    table: &mut Table,
    Draw { seed, scenes }: &Draw,
) -> Result<()> {
    let (mut random, mut deck) = (fastrand::Rng::with_seed(*seed), Vec::new());
    for kernel in [Kernel::V6_12, Kernel::V6_1] {
        let mut score = Score::default();
        for _ in 0..*scenes {
            let scene = draw(&mut random, &mut deck)?;
            let numa = scene.plants.iter().any(|plant| plant.needs_numa);
            let outcome =
                scene.play(&Lab::start(Config { kernel, numa, ..Config::default() }, programs)?)?;
            let first = outcome.findings().first();
            let is_right = if scene.plants.is_empty() {
                score.healthy += 1;
                score.false_alarms += u32::from(first.is_some());
                first.is_none()
            } else {
                score.planted += 1;
                score.right_first += u32::from(scene.is_right_first(&outcome));
                score.wrong_first +=
                    u32::from(first.is_some_and(|first| {
                        first["cause"] != "unknown" && !scene.explains(first)
                    }));
                score.close +=
                    u32::from(scene.errors(&outcome).iter().all(|error| error.abs() <= TOLERANCE));
                scene.is_right_first(&outcome)
            };
            let names: Vec<_> = scene.plants.iter().map(|plant| plant.name).collect();
            eprintln!(
                "{kernel} {} {names:?}: {}",
                if is_right { "right" } else { "WRONG" },
                outcome.summary()
            );
        }
        let share = |count: u32| 100.0 * f64::from(count) / f64::from(score.planted.max(1));
        let Score { planted, healthy, .. } = score;
        table
            .row(
                format!("{kernel}: right first, of {planted} planted"),
                share(score.right_first),
                "%",
            )
            .target(Target::AtLeast(95.0));
        table
            .row(format!("{kernel}: a wrong cause first"), score.wrong_first.into(), "")
            .target(Target::AtMost(0.0));
        table.row(format!("{kernel}: time within 20% of the truth"), share(score.close), "%");
        table
            .row(
                format!("{kernel}: with a finding, of {healthy} healthy"),
                score.false_alarms.into(),
                "",
            )
            .target(Target::AtMost(0.0));
    }
    table.note(format!("In the emulated lab, with the seed {seed}. Each scene has a fresh lab."));
    Ok(())
}
