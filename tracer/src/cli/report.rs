//! `tracer report`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::support::input;
use crate::analysis::report::{Printer, Style};

/// Prints the events of one or more files, merged by corrected time.
#[derive(clap::Args)]
pub(super) struct Args {
    files: Vec<PathBuf>,
    #[arg(short)]
    input: Vec<PathBuf>,
    #[arg(short = 't')]
    nanoseconds: bool,
    #[arg(long)]
    guests: bool,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let recording = input::open(&[args.input, args.files].concat(), args.guests)?;
    let mut stdout = std::io::stdout().lock();
    let style =
        Style { nanoseconds: args.nanoseconds, terminal: stdout.is_terminal(), ..Style::default() };
    let (mut printer, mut text) = (Printer::new(&recording, style), Vec::new());
    (0..recording.machines().len()).for_each(|machine| printer.header(machine, &mut text));
    let mut events = recording.events();
    while let Some(event) = events.next_until(crate::Ticks(u64::MAX)) {
        printer.print(&event, &mut text);
        if text.len() > 1 << 16 {
            stdout.write_all(&text)?;
            text.clear();
        }
    }
    stdout.write_all(&text)?;
    events.finish()?;
    Ok(ExitCode::SUCCESS)
}
