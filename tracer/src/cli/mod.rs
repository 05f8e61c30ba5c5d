//! The command line: one file for each subcommand.

mod agent;
mod check;
mod convert;
mod doctor;
mod dump;
mod exits;
mod export;
mod extract;
mod generate;
mod latency;
mod map;
mod record;
mod report;
mod restore;
mod split;
mod steal;
mod support;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use support::messages;

/// Traces a Linux KVM host together with its guests, on one time line.
#[derive(Parser)]
#[command(name = "tracer", version, infer_long_args = true)]
enum Command {
    Record(record::Args),
    Agent(agent::Args),
    Restore(restore::Args),
    Extract(extract::Args),
    Report(report::Args),
    Dump(dump::Args),
    Convert(convert::Args),
    Split(split::Args),
    Check(check::Args),
    Steal(steal::Args),
    Exits(exits::Args),
    Latency(latency::Args),
    Export(export::Args),
    Map(map::Args),
    Top(top::Args),
    Doctor(doctor::Args),
    #[command(subcommand, hide = true)]
    Generate(generate::Args),
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    messages::install();
    let outcome = match Command::parse() {
        Command::Record(args) => record::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Restore(args) => restore::run(args),
        Command::Extract(args) => extract::run(args),
        Command::Report(args) => report::run(args),
        Command::Dump(args) => dump::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Split(args) => split::run(args),
        Command::Check(args) => check::run(args),
        Command::Steal(args) => steal::run(args),
        Command::Exits(args) => exits::run(args),
        Command::Latency(args) => latency::run(args),
        Command::Export(args) => export::run(args),
        Command::Map(args) => map::run(args),
        Command::Top(args) => top::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Generate(args) => generate::run(args, Command::command()),
    };
    outcome.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        messages::say("error: ", &format!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Whether the reader of our output has gone away, as `head` does. That error travels up bare;
/// one from a socket comes with its context.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let io = error.downcast_ref::<std::io::Error>();
    error.chain().count() == 1 && io.is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe)
}
