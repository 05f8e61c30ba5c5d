//! `tracer generate`: the files that a package installs beside the binary.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::Shell;

/// Write the man pages or the shell completions
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  tracer generate completions bash")]
pub(super) enum Args {
    /// Write a man page for tracer and for each subcommand
    #[command(after_help = "Example:\n  tracer generate man /usr/local/share/man/man1")]
    Man { directory: PathBuf },
    /// Print the completions for a shell
    #[command(after_help = "Example:\n  tracer generate completions zsh")]
    Completions { shell: Shell },
}

pub(super) fn run(args: Args, mut tracer: clap::Command) -> Result<ExitCode> {
    match args {
        Args::Man { directory } => fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(tracer, &directory))
            .with_context(|| format!("cannot write to {}", directory.display()))?,
        Args::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut tracer, "tracer", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
