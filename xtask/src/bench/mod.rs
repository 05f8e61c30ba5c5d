//! `cargo xtask bench`: speed and memory, as ratios against a peer in the same run.

mod answers;
mod container;
mod cost;
mod figures;
mod large;
mod map;
pub mod measure;
mod reader;
mod record;
mod sync;
pub mod table;
mod watch;
mod why;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;

use crate::cargo::{Profile, Programs};
use table::Table;

type Benchmark = fn(&Programs, &mut Table, &Args) -> Result<()>;

const BENCHMARKS: [(&str, Benchmark); 15] = [
    ("record", |programs, table, _| record::run_natively(programs, table)),
    ("guests", |programs, table, _| record::run_in_lab(programs, table)),
    ("reader", |programs, table, _| reader::run(programs, table)),
    ("large", |programs, table, _| large::run(programs, table)),
    ("seek", |programs, table, _| large::run_seeking(programs, table)),
    ("cost", |programs, table, _| cost::run(programs, table)),
    ("undo", |programs, table, _| cost::run_undoing(programs, table)),
    ("container", |programs, table, _| container::run(programs, table)),
    ("map", |programs, table, _| map::run(programs, table)),
    ("sync", |programs, table, _| sync::run(programs, table)),
    ("answers", |programs, table, _| answers::run(programs, table)),
    ("io", |programs, table, _| answers::run_io(programs, table)),
    ("export", |programs, table, _| answers::run_exports(programs, table)),
    ("watch", |programs, table, _| watch::run(programs, table)),
    ("why", |programs, table, args| why::run(programs, table, &args.draw)),
];

/// Measures tracer against its peers and its targets.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    profile: Profile,
    /// Run only this group
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.map(|(name, _)| name)))]
    name: Option<String>,
    #[command(flatten)]
    draw: why::Draw,
}

/// Runs the task.
pub fn run(args: Args) -> Result<()> {
    let programs = Programs::build(args.profile)?;
    for (name, benchmark) in BENCHMARKS {
        if args.name.as_deref().is_none_or(|wanted| wanted == name) {
            let mut table = Table::default();
            let outcome = benchmark(&programs, &mut table, &args);
            println!("## {name}\n\n{table}");
            outcome.with_context(|| format!("the benchmark {name} failed"))?;
        }
    }
    Ok(())
}
