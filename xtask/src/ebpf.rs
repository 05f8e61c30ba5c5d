//! Builds the eBPF objects.

/// Rebuilds the embedded eBPF objects.
#[derive(clap::Args)]
pub struct Args {}

/// Runs the task.
pub fn run(_: Args) -> anyhow::Result<()> {
    anyhow::bail!("PLACEHOLDER")
}
