//! `cargo xtask bench`: speed and memory, as ratios against a peer in the same run.

mod answers;
mod container;
mod map;
pub mod measure;
mod reader;
mod record;
mod sync;
pub mod table;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;

use crate::cargo::{Profile, Programs};
use table::Table;

type Benchmark = fn(&Programs, &mut Table) -> Result<()>;

const BENCHMARKS: [(&str, Benchmark); 7] = [
    ("record", record::run_natively),
    ("guests", record::run_in_lab),
    ("reader", reader::run),
    ("container", container::run),
    ("map", map::run),
    ("sync", sync::run),
    ("answers", answers::run),
];

/// Measures tracer against its peers and its targets.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    profile: Profile,
    /// Run only this group
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.map(|(name, _)| name)))]
    name: Option<String>,
}

/// Runs the task.
pub fn run(args: Args) -> Result<()> {
    let programs = Programs::build(args.profile)?;
    for (name, benchmark) in BENCHMARKS {
        if args.name.as_deref().is_none_or(|wanted| wanted == name) {
            let mut table = Table::default();
            let outcome = benchmark(&programs, &mut table);
            println!("## {name}\n\n{table}");
            outcome.with_context(|| format!("the benchmark {name} failed"))?;
        }
    }
    Ok(())
}
