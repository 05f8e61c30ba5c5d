//! `tracer incidents`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, Zoned, civil};
use serde::Deserialize;

use crate::analysis::engine::Cause;
use crate::analysis::why::NamedCulprit;
use crate::base::json;
use crate::base::time::Nanos;
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::{Table, or_dash};
use crate::map::Identity;
use crate::watch::{self, Incident};

pub(super) const DEFAULT_DIRECTORY: &str = "/var/lib/tracer";

/// List the stalls that `tracer watch` has saved
///
/// `tracer why -i FILE` explains one in full. A TIME is local, such as 03:00, 2026-12-31 or
/// '2026-12-31 03:00', or says how long ago, such as 90m or 2d.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer incidents
  tracer incidents --vm db1 --cause memory --since 12h
  tracer incidents --since 02:30 --until 03:30 --json")]
pub(in crate::cli) struct Args {
    /// Where `tracer watch` keeps them
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    /// Only this VM, by its name or its VMM's pid. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    vm: Vec<String>,
    /// Only those with a finding of this cause, such as cpu.limit, or cpu for all of its kind. May be repeated
    #[arg(long, value_name = "ID", value_parser = parse_cause)]
    cause: Vec<String>,
    /// From this time on
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, &Zoned::now()))]
    since: Option<Timestamp>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, &Zoned::now()))]
    until: Option<Timestamp>,
    /// Print JSON, one object on each line
    #[arg(long)]
    json: bool,
}

fn is_of(cause: &str, wanted: &str) -> bool {
    cause == wanted || cause.split_once('.').is_some_and(|(family, _)| family == wanted)
}

fn parse_cause(text: &str) -> Result<String, String> {
    let wanted = text.trim().to_lowercase();
    match Cause::ids().any(|id| is_of(id, &wanted)) {
        true => Ok(wanted),
        false => Err(format!(
            "there is no such cause. There are {}",
            Cause::ids().collect::<Vec<_>>().join(", ")
        )),
    }
}

fn parse_time(text: &str, now: &Zoned) -> Result<Timestamp, &'static str> {
    let text = text.trim().to_lowercase();
    let local =
        |time: civil::DateTime| Some(time.to_zoned(now.time_zone().clone()).ok()?.timestamp());
    let ago = || Some(now.checked_sub(text.parse::<Span>().ok()?.abs()).ok()?.timestamp());
    let today = || local(now.date().to_datetime(text.parse().ok().filter(|_| text.contains(':'))?));
    let time = text.parse().ok().or_else(|| local(text.parse().ok()?)).or_else(ago).or_else(today);
    time.ok_or("give a time such as 03:00, 2026-12-31 or '2026-12-31 03:00', or how long ago, such as 90m or 2d")
}

fn time_of(incident: &Incident) -> Timestamp {
    Timestamp::from_microsecond((incident.time * 1e6) as i64).unwrap_or_default()
}

impl Args {
    fn wants(&self, incident: &Incident) -> bool {
        // One that a signal asked for is of each VM that it has a finding for.
        let found = incident.findings.iter().filter_map(|finding| finding["vm"].as_str());
        let mut vms = incident.vm.as_deref().into_iter().chain(found).map(|name| Identity {
            name: name.into(),
            pid: incident.pid.unwrap_or_default(),
            vmid: incident.vmid,
            ..Identity::default()
        });
        let has = |wanted: &String| incident.causes().any(|cause| is_of(cause, wanted));
        (self.vm.is_empty() || vms.any(|vm| self.vm.iter().any(|name| vm.is_called(name))))
            && (self.cause.is_empty() || self.cause.iter().any(has))
            && self.since.is_none_or(|since| time_of(incident) >= since)
            && self.until.is_none_or(|until| time_of(incident) <= until)
    }
}

/// An incident, for a person to read.
pub(super) struct Words {
    pub(super) time: String,
    pub(super) vm: String,
    pub(super) stall: String,
    pub(super) cause: String,
    pub(super) culprit: Option<String>,
}

impl Words {
    pub(super) fn of(incident: &Incident) -> Self {
        let first = incident.findings.first();
        let culprit = first.and_then(|first| NamedCulprit::deserialize(&first["culprit"]).ok());
        let more = if incident.ended { "" } else { "+" };
        Self {
            time: time_of(incident).to_zoned(TimeZone::system()).strftime("%F %T").to_string(),
            vm: or_dash(incident.vm.as_deref().or(first.and_then(|first| first["vm"].as_str()))),
            stall: or_dash(incident.stall_ns.map(|ns| format!("{}{more}", Nanos(ns)))),
            cause: incident.causes().next().unwrap_or("no finding").into(),
            culprit: culprit.and_then(|culprit| culprit.in_short()),
        }
    }
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let mut incidents = watch::list(&args.dir)?;
    let (all, mut out) = (incidents.len(), io::stdout().lock());
    incidents.retain(|incident| args.wants(incident));
    if args.json {
        for incident in &incidents {
            writeln!(out, "{}", json::line(incident)?)?;
        }
    } else if incidents.is_empty() {
        log::info!("found no such incident in {}, which has {all}", args.dir.display());
    } else {
        let columns = [
            Left("TIME"),
            Left("VM"),
            Left("TRIGGER"),
            Right("STALL"),
            Left("CAUSE"),
            Left("CULPRIT"),
            Left("FILE"),
        ];
        let mut table = Table::new(columns);
        for incident in &incidents {
            let Words { time, vm, stall, cause, culprit } = Words::of(incident);
            table.row([
                &time,
                &vm,
                &incident.trigger,
                &stall,
                &cause,
                &or_dash(culprit),
                &incident.file,
            ]);
        }
        write!(out, "{table}")?;
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_local_or_says_how_long_ago() {
        let noon: Timestamp = "2026-12-31T12:00:00+02:00".parse().unwrap();
        let now = noon.to_zoned(TimeZone::fixed(jiff::tz::offset(2)));
        for text in ["03:00", " 2026-12-31 03:00\r", "2026-12-31T01:00Z", "9H", "540m ago"] {
            assert_eq!(
                parse_time(text, &now).map(|time| time.to_string()),
                Ok("2026-12-31T01:00:00Z".into()),
                "{text}"
            );
        }
        assert_eq!(parse_time("2026-12-29", &now), parse_time("2d 12h", &now));
        assert!(["", "3", "soon"].iter().all(|text| parse_time(text, &now).is_err()));
    }

    #[test]
    fn a_cause_is_an_id_or_a_family() {
        assert!(is_of("cpu.limit", &parse_cause(" CPU ").unwrap()) && !is_of("vmm.lock", "vm"));
        assert!(parse_cause("cpu.limi").unwrap_err().contains("cpu.limit"));
    }
}
