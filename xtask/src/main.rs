//! `cargo xtask`.

use std::process::ExitCode;

use clap::Parser;

/// Development tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    BuildEbpf(xtask::ebpf::Args),
    Demo(xtask::demo::Args),
    Test(xtask::test::Args),
    Lab(xtask::lab::command::Args),
    Bench(xtask::bench::Args),
    Dist(xtask::dist::Args),
    Licences(xtask::licences::Args),
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> anyhow::Result<ExitCode> {
    match task {
        Task::BuildEbpf(args) => xtask::ebpf::run(args)?,
        Task::Demo(args) => xtask::demo::run(args)?,
        Task::Test(args) => xtask::test::run(args)?,
        Task::Lab(args) => return xtask::lab::command::run(args),
        Task::Bench(args) => xtask::bench::run(args)?,
        Task::Dist(args) => xtask::dist::run(args)?,
        Task::Licences(args) => xtask::licences::run(args)?,
    }
    Ok(ExitCode::SUCCESS)
}
