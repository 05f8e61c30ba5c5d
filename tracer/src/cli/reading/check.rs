//! `tracer check`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::answers::{parse_hertz, print_json};
use super::input;
use crate::analysis::check::repair::{Repair, guest_to_repair};
use crate::analysis::check::{self, CheckFindings, CheckReport, CheckRequest, Verdict};
use crate::base::ids::MachineIndex;
use crate::base::text::printable;
use crate::base::time::Nanos;
use crate::cli::support::messages;
use crate::cli::support::progress::Progress;
use crate::cli::support::prose::paragraph;
use crate::cli::support::table::{Column, Table, or_dash};
use crate::files::{Destination, FileFormat};
use crate::format::private::sync::Method;
use crate::model::Timebase;
use crate::timeline::{self, Machine, Recording};

const UNREADABLE: u8 = 2;
const UNJUDGED: u8 = 4;

/// Say whether a recording can be trusted
///
/// Checks that the files belong together, that each vCPU has its thread, that no events were lost,
/// and that each guest event lies between a kvm_entry and a kvm_exit of its vCPU.
///
/// Exits with 0 for good files, 1 for bad or unrelated ones, 2 for damaged or unreadable ones, and 4
/// if they hold too little to be judged.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer check trace.dat
  tracer check trace.dat trace-web.dat --repair -o repaired-web.dat")]
pub(in crate::cli) struct Args {
    /// The host's file
    #[arg(default_value = input::DEFAULT_FILE)]
    host: PathBuf,
    /// Its guests' files [default: all that it names, found beside it]
    #[arg(value_name = "GUEST")]
    guests: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Copy a guest's file with the offsets that the host's KVM events imply, and check the copy
    #[arg(long, requires = "output")]
    repair: bool,
    /// Where --repair writes
    #[arg(short, long, value_name = "FILE", requires = "repair")]
    output: Option<PathBuf>,
    /// The clock's rate, for files that hold cycles
    #[arg(long, value_name = "HZ", value_parser = parse_hertz)]
    ts2secs: Option<u64>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let report = match examine(&args) {
        Err(error) if error.is::<timeline::Error>() => {
            messages::say("error: ", &format!("{error:#}"));
            return Ok(ExitCode::from(UNREADABLE));
        }
        report => report?,
    };
    if args.json {
        print_json(&report)?;
    } else {
        io::stdout().lock().write_all(text(&report).as_bytes())?;
    }
    Ok(match report.verdict {
        Verdict::Good => ExitCode::SUCCESS,
        Verdict::Bad => ExitCode::FAILURE,
        Verdict::Unjudged => ExitCode::from(UNJUDGED),
    })
}

fn examine(args: &Args) -> Result<CheckReport> {
    let all_guests = args.guests.is_empty();
    let mut recording = if all_guests {
        input::open(std::slice::from_ref(&args.host), true)?
    } else {
        // Files that do not pair are a finding here, not a warning.
        Recording::open(std::iter::once(&args.host).chain(&args.guests))?
    };
    let report = judge(&mut recording, all_guests, args.ts2secs)?;
    let Some(output) = &args.output else { return Ok(report) };
    let host = recording.main_host();
    repair(&recording, (host, guest_to_repair(&report)?), output)?;
    let pair = vec![recording.machines()[host].reread()?, Machine::open(output)?];
    judge(&mut Recording::new(pair), false, args.ts2secs)
}

fn judge(recording: &mut Recording, all_guests: bool, hertz: Option<u64>) -> Result<CheckReport> {
    let host = recording.main_host();
    let timed = Timebase::apply(recording, host, hertz).is_some();
    let progress = Progress::new("checking");
    let request = CheckRequest { recording, host, timed, all_guests };
    Ok(check::check(request, &|done| progress.update(done))?)
}

fn repair(recording: &Recording, pair: (MachineIndex, MachineIndex), output: &Path) -> Result<()> {
    let guest = &recording.machines()[pair.1];
    FileFormat::TraceDat.ensure_fits(output)?;
    let destination = Destination::new(output, &recording.inputs())?;
    let repair = destination.write(|file| {
        let progress = Progress::new("repairing");
        let repair = Repair::find(recording, pair, &|done| progress.update(done))
            .with_context(|| format!("cannot repair {}", guest.path().display()))?;
        repair.write(file)?;
        Ok(repair)
    })?;
    let leeway = Nanos(repair.report().bound_ns);
    log::info!("wrote {}, with offsets that the windows fix to ±{leeway}", output.display());
    Ok(())
}

fn text(report: &CheckReport) -> String {
    use Column::{Left, Right};

    let mut table = Table::new([
        Left("MACHINE"),
        Right("EVENTS"),
        Right("LOST"),
        Left("SYNC"),
        Right("BOUND"),
        Right("MAPPED"),
        Right("OVERLAP"),
        Right("JUDGED"),
        Right("OUTSIDE"),
    ]);
    let host = &report.host;
    table.row(["host".into(), host.events.to_string(), host.lost.to_string()]);
    for guest in &report.guests {
        let read = |count: u64| or_dash(guest.file.as_ref().map(|_| count));
        let paired = |cell: String| or_dash(guest.paired.then_some(cell));
        table.row([
            guest.name.clone(),
            read(guest.events),
            read(guest.lost),
            or_dash(guest.method),
            or_dash(guest.bound_ns.map(|bound| format!("±{bound}"))),
            paired(format!("{}/{}", guest.mapped, or_dash(guest.cpus))),
            or_dash(guest.overlap_ns),
            paired(guest.judged.to_string()),
            or_dash((guest.judged > 0).then_some(guest.outside)),
        ]);
    }

    let mut out = table.to_string();
    let guests = report.guests.iter().map(|g| (g.file.as_ref().unwrap_or(&g.name), &g.findings));
    for (name, CheckFindings { problems, notes }) in
        [(&host.file, &host.findings)].into_iter().chain(guests)
    {
        if !problems.is_empty() || !notes.is_empty() {
            out += &format!("\n{}\n", printable(name));
        }
        out.extend(problems.iter().map(|problem| paragraph("  problem: ", problem)));
        out.extend(notes.iter().map(|note| paragraph("  note: ", note)));
    }
    format!("{out}\n{}\n", conclusion(report))
}

fn conclusion(report: &CheckReport) -> &'static str {
    let derived = report.guests.iter().any(|guest| guest.method == Some(Method::Derived));
    match report.verdict {
        Verdict::Bad => "Bad: this recording cannot be trusted.",
        Verdict::Unjudged => "Unjudged: no fault was found, but the files hold too little to tell.",
        Verdict::Good if report.guests.is_empty() => {
            "No fault was found: the file is whole and lost no events. No clock sync was judged."
        }
        Verdict::Good if derived => {
            "No fault was found: the events fit the windows that their offsets were derived from."
        }
        Verdict::Good => "Good: this recording can be trusted.",
    }
}
