//! `cargo xtask`.

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    BuildEbpf(xtask::ebpf::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::BuildEbpf(args) => xtask::ebpf::run(args),
    }
}
