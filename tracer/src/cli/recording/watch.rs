//! `tracer watch`.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, Command};

use super::incidents::{DEFAULT_DIRECTORY, Words};
use super::ordered::{Ordered, Spec};
use crate::base::json;
use crate::base::text::printable;
use crate::cli::support::messages::Verbosity;
use crate::format::span::SpanPattern;
use crate::kernel::system;
use crate::map;
use crate::plan::Plan;
use crate::watch::{self, Config, Incident};

/// Save and explain each stall of a VM, until interrupted
///
/// A stall is a time in which a vCPU, or a thread that serves its devices, is kept from running.
/// The seconds around it are saved as a trace.dat, and one line says what caused it. SIGUSR1 saves
/// the last seconds at once. --name, --key-file and --stop-on belong to the latest -A.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer watch
  tracer watch --threshold 20ms --vm db1 --json --metrics 9824
  tracer watch -A db1 --span 'query*' --stop-on oom:mark_victim")]
pub(in crate::cli) struct Args {
    /// The shortest stall or span to save, from 1ms to 60s
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = parse_threshold)]
    threshold: Duration,
    /// Where to keep the incidents
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    /// Only this VM, by its name or its VMM's pid. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    vm: Vec<String>,
    /// Serve Prometheus metrics, at PORT on loopback or at HOST:PORT
    #[arg(long, value_name = "ADDRESS", value_parser = map::parse_address)]
    metrics: Option<SocketAddr>,
    /// Print JSON, one object on each line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    guests: Ordered<GuestFlags>,
    /// Of the spans that guests mark, only those whose names have this in them, where * is any text
    #[arg(long, value_name = "PATTERN")]
    span: Option<SpanPattern>,
    /// The most that the incidents may take. The oldest and most alike go first
    #[arg(long, value_name = "MB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    max_disk: u32,
    /// Save nothing while only this much of the disk is free [default: 5%, at most 2048]
    #[arg(long, value_name = "MB")]
    min_free: Option<u32>,
    /// The most recordings to save in a minute
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    max_rate: u16,
    #[command(flatten)]
    verbosity: Verbosity,
}

/// Those of `record`, each with its value's name and its help.
const GUEST_FLAGS: [(&str, &str, &str); 4] = [
    (
        "-A",
        "GUEST",
        "Save this guest's side too, through its agent: a VM's name, CID, name@cid, or an address",
    ),
    ("--name", "NAME", "Call that guest so"),
    ("--key-file", "FILE", "The agents' key, which also encrypts; after -A, for that guest only"),
    ("--stop-on", "EVENT [if FILTER]", "Save an incident whenever this happens in that guest"),
];

struct GuestFlags;

impl Spec for GuestFlags {
    fn add(command: Command) -> Command {
        command.args(GUEST_FLAGS.map(|(name, value, help)| {
            let flag = Arg::new(name).value_name(value).help(help).action(ArgAction::Append);
            match name.strip_prefix("--") {
                Some(long) => flag.long(long),
                None => flag.short(name.chars().nth(1)),
            }
        }))
    }
}

fn parse_threshold(text: &str) -> Result<Duration, &'static str> {
    let length = text.trim().to_lowercase().parse::<jiff::SignedDuration>().ok();
    let length = length.and_then(|length| Duration::try_from(length).ok());
    let range = Duration::from_millis(1)..=Duration::from_secs(60);
    length
        .filter(|length| range.contains(length))
        .ok_or("give a time from 1ms to 60s with its unit, such as 50ms")
}

impl Args {
    pub(super) fn plan(&self) -> Result<Plan> {
        let (matches, mut given) = (&self.guests.matches, Vec::new());
        for (name, ..) in GUEST_FLAGS {
            let values = matches.get_many::<String>(name).into_iter().flatten();
            let positions = matches.indices_of(name).into_iter().flatten();
            given.extend(
                positions.zip(values).map(|(at, value)| (at, [name.into(), value.clone()])),
            );
        }
        given.sort_unstable();
        let words: Vec<_> = given.into_iter().flat_map(|(_, words)| words).collect();
        let plan = Plan::for_watch(&words, system::present_cpus()?)?;
        ensure!(
            self.span.is_none() || !plan.guests.is_empty(),
            "--span is for guests, and there is none: name one with -A"
        );
        Ok(plan)
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.verbosity.apply();
    let config = Config {
        plan: args.plan()?,
        threshold: args.threshold,
        vms: args.vm,
        span: args.span,
        directory: args.dir,
        most_disk: u64::from(args.max_disk) << 20,
        min_free: args.min_free.map(|megabytes| u64::from(megabytes) << 20),
        most_per_minute: args.max_rate.into(),
    };
    watch::watch(&config, args.metrics.map(map::listen).transpose()?, move |incident| {
        let line = if args.json { json::line(incident)? } else { describe(incident) };
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Err(error.into()),
            // A log on a full disk must not end the watch.
            Err(error) => log::warn!("cannot print an incident: {error}"),
            Ok(()) => {}
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}

fn describe(incident: &Incident) -> String {
    let Words { time, vm, stall, cause, culprit } = Words::of(incident);
    let what = match (incident.trigger.as_str(), incident.subject.as_deref().unwrap_or_default()) {
        ("vcpu", _) => format!("{vm} stalled for {stall}"),
        ("backend", _) => format!("a device of {vm} stalled for {stall}"),
        ("span", name) => format!("{name} took {stall} in {vm}"),
        ("event", condition) => format!("{vm} had {condition}"),
        _ => "saved the last seconds".into(),
    };
    let culprit = culprit.map(|culprit| format!(" ({culprit})")).unwrap_or_default();
    printable(&format!("{time} {what}: {cause}{culprit}. See {}", incident.file)).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_has_a_unit_in_any_case() {
        for text in ["50ms", " 50 MS\r", "0.05s", "50000us"] {
            assert_eq!(parse_threshold(text), Ok(Duration::from_millis(50)), "{text}");
        }
        assert!(["50", "0ms", "-5ms", "2m", ""].iter().all(|text| parse_threshold(text).is_err()));
    }
}
