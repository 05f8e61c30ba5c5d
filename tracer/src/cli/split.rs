//! `tracer split`.

use std::process::ExitCode;

/// PLACEHOLDER
#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("PLACEHOLDER")
}
