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
mod list;
mod map;
mod record;
mod report;
mod reset;
mod restore;
mod show;
mod split;
mod start;
mod stat;
mod steal;
mod stream;
mod support;
mod switch;
mod top;
mod watchdog;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use support::messages;

/// Traces a Linux KVM host together with its guests, on one time line.
#[derive(Parser)]
#[command(name = "tracer", version, infer_long_args = true)]
#[command(after_help = "Example:
  guest$ tracer agent
  host$  tracer record -A vm1 sleep 2
  host$  tracer report --guests")]
enum Command {
    Record(record::Args),
    Agent(agent::Args),
    Stream(stream::Args),
    Restore(restore::Args),
    Report(Box<report::Args>),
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
    List(list::Args),
    Start(start::Start),
    Set(start::Set),
    Stop(switch::Stop),
    Restart(switch::Restart),
    Extract(extract::Args),
    Show(show::Args),
    Stat(stat::Args),
    Clear(switch::Clear),
    Reset(reset::Args),
    #[command(subcommand, hide = true)]
    Generate(generate::Args),
    #[command(hide = true)]
    Watchdog(watchdog::Args),
}

/// trace-cmd's other subcommands, each with what to do instead.
const LACKING: [(&str, &str); 11] = [
    ("listen", "run `tracer agent -N` on the traced machine, and `tracer record -A` here"),
    ("setup-guest", "tracer needs no FIFOs, only a vsock device; see `tracer doctor -A`"),
    ("attach", "record both with `tracer record -A`"),
    ("profile", "see `tracer steal` and `tracer latency`"),
    ("hist", "trace-cmd's reads our files"),
    ("mem", "trace-cmd's reads our files"),
    ("snapshot", "see `tracer show -s` and `tracer record --flight`"),
    ("stack", "use trace-cmd for that"),
    ("check-events", "use trace-cmd for that"),
    ("options", "see -O in `tracer report --help`"),
    ("sqlhist", "use trace-cmd for that"),
];

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    messages::install();
    let first = std::env::args_os().nth(1).unwrap_or_default();
    if let Some((name, cure)) = LACKING.iter().find(|(name, _)| first == *name) {
        messages::say("error: ", &format!("tracer does not implement trace-cmd's {name}: {cure}"));
        return ExitCode::FAILURE;
    }
    let outcome = match Command::parse() {
        Command::Record(args) => record::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Restore(args) => restore::run(args),
        Command::Extract(args) => extract::run(args),
        Command::Stream(args) => stream::run(args),
        Command::List(args) => list::run(args),
        Command::Start(args) => start::start(args),
        Command::Set(args) => start::set(args),
        Command::Stop(args) => switch::stop(args),
        Command::Restart(args) => switch::restart(args),
        Command::Clear(args) => switch::clear(args),
        Command::Show(args) => show::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Reset(args) => reset::run(args),
        Command::Report(args) => report::run(*args),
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
        Command::Watchdog(args) => Ok(watchdog::run(&args)),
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

#[cfg(test)]
mod tests;
