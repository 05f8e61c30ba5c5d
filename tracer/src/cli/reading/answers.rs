//! What `check`, `steal`, `exits`, `latency` and `export` share.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::input;
use crate::base::ids::MachineIndex;
use crate::base::json;
use crate::base::text::printable;
use crate::base::time::{Nanos, Ticks};
use crate::cli::support::progress::Progress;
use crate::model::basis::Basis;
use crate::model::{Model, Observer, Scope, Timebase};
use crate::timeline::{Machine, Recording, Seconds};

/// The width that prose is wrapped to.
const PAGE_WIDTH: usize = 100;

/// The files, VMs and times that a question is about.
#[derive(clap::Args)]
pub(in crate::cli) struct Question {
    /// The host's file
    #[arg(default_value = input::DEFAULT_FILE)]
    pub(in crate::cli) host: PathBuf,
    /// Guests' files. Those that are not given are found beside the host's
    #[arg(value_name = "GUEST")]
    guests: Vec<PathBuf>,
    /// Only this VM, by its name or its VMM's pid. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    vm: Vec<String>,
    /// From this time on, as `tracer report` shows it
    #[arg(long, value_name = "SECONDS")]
    pub(in crate::cli) from: Option<Seconds>,
    /// Up to this time
    #[arg(long, value_name = "SECONDS")]
    pub(in crate::cli) to: Option<Seconds>,
    /// The clock's rate, for files that hold cycles
    #[arg(long, value_name = "HZ", value_parser = parse_hertz)]
    ts2secs: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The files of a [`Question`], opened.
pub(in crate::cli) struct Files {
    recording: Recording,
    host: MachineIndex,
    timebase: Timebase,
}

impl Question {
    pub(in crate::cli) fn open(&self) -> Result<Files> {
        let paths = [std::slice::from_ref(&self.host), &self.guests].concat();
        let mut recording = input::open(&paths, true)?;
        let host = host_of(&recording);
        let host_path = recording.machines()[host].path().display().to_string();
        let belongs = |(index, machine): &(MachineIndex, &Machine)| {
            *index == host || machine.host == Some(host)
        };
        let (own, others): (Vec<_>, Vec<_>) = recording.numbered().partition(belongs);
        if let Some((_, stranger)) = others.iter().find(|(_, other)| other.given < paths.len()) {
            let stranger = stranger.path().display();
            bail!(
                "{stranger} does not pair with {host_path}: leave it out, and see `tracer check`"
            );
        }
        if !others.is_empty() {
            // A guest whose clock sync failed has been warned of, and has no place on the time line.
            let own = own.iter().map(|(_, machine)| machine.reread());
            recording = Recording::new(own.collect::<Result<_, _>>()?);
        }
        let (host, machines) = (host_of(&recording), recording.machines());
        machines.iter().for_each(Machine::read_blocks);
        let clock = machines[host].head().clock().unwrap_or_default();
        let timebase = Timebase::apply(&mut recording, host, self.ts2secs).with_context(|| {
            format!(
                "the clock of {host_path} is {clock}, and nothing in it says how fast that counts: \
                 give --ts2secs HZ, or record with -C mono"
            )
        })?;
        Ok(Files { recording, host, timebase })
    }

    pub(in crate::cli) fn scope<'a>(&self, files: &'a Files) -> Result<Scope<'a>> {
        let mut scope = Scope::new(&files.recording, files.host, files.timebase);
        scope.from = self.from.map_or(scope.from, |time| time.ticks(true));
        scope.to = self.to.map_or(scope.to, |time| time.ticks(true));
        ensure!(scope.from < scope.to, "--to must be later than --from");
        for wanted in self.vm.iter().map(|name| name.trim()) {
            let (vms, chosen) = (&scope.roster.vms, scope.roster.choose(wanted));
            let names: Vec<_> = vms.iter().map(|vm| vm.name.as_str()).collect();
            match (chosen.is_empty(), names.is_empty()) {
                (false, _) => scope.vms.extend(chosen),
                (true, false) => bail!("no VM is called {wanted}: there is {}", names.join(", ")),
                (true, true) => bail!(
                    "the host's file names no VM, so --vm cannot choose one: `tracer record --kvm` \
                     stores their names"
                ),
            }
        }
        Ok(scope)
    }

    /// Prints an answer. If the files were damaged, that is then an error.
    pub(in crate::cli) fn answer(
        &self,
        model: Model<'_>,
        (report, basis): (&impl Serialize, &Basis),
        text: impl FnOnce() -> String,
    ) -> Result<ExitCode> {
        if self.json {
            print_json(report)?;
        } else {
            let gap = if basis.notes.is_empty() { "" } else { "\n" };
            let notes: String = basis.notes.iter().map(|note| paragraph("Note: ", note)).collect();
            write!(io::stdout().lock(), "{}\n{}{gap}{notes}", heading(basis), text())?;
        }
        model.damage.map_or(Ok(ExitCode::SUCCESS), |damage| {
            Err(damage).context("this is from the events that could be read")
        })
    }
}

/// Makes one pass, with a progress bar.
pub(in crate::cli) fn observe<'a>(scope: &'a Scope<'a>, observer: &mut impl Observer) -> Model<'a> {
    let progress = Progress::new("reading");
    Model::run(scope, observer, &|done| progress.update(done))
}

fn heading(basis: &Basis) -> String {
    let length = Nanos::between(basis.from_ns, basis.to_ns);
    let mut text = format!("{length}, from {} to {}.", moment(basis.from_ns), moment(basis.to_ns));
    for guest in &basis.guests {
        text += &match guest.method.zip(guest.bound_ns) {
            Some((method, bound)) => format!(" {} is synced to ±{bound} ({method}).", guest.name),
            None => format!(" {} states no sync bound.", guest.name),
        };
    }
    paragraph("", text)
}

/// A time as `report` shows it.
pub(in crate::cli) fn moment(time: Ticks) -> String {
    Seconds::from_nanos(time).to_micros()
}

/// `text`, cut to the width of a table's cell.
pub(in crate::cli) fn clipped(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        return text.into();
    }
    text.chars().take(width - 1).chain(['…']).collect()
}

/// As [`clipped`], for a name or a path, whose end tells it from others.
pub(in crate::cli) fn shortened(text: &str, width: usize) -> String {
    let (length, start) = (text.chars().count(), width / 3);
    if length <= width {
        return text.into();
    }
    let end = text.chars().skip(length - (width - start - 1));
    text.chars().take(start).chain(['…']).chain(end).collect()
}

pub(in crate::cli) fn indented(block: &impl std::fmt::Display) -> String {
    block.to_string().lines().map(|line| format!("  {line}\n")).collect()
}

/// The line that stands for rows beyond `--top`, if there are any.
pub(in crate::cli) fn and_more(all: usize, shown: usize, what: &str) -> String {
    match all.saturating_sub(shown) {
        0 => String::new(),
        more => format!("({what} not shown: {more}; see --top)\n"),
    }
}

/// The machine that the others are guests of, or else the first that was given.
pub(in crate::cli) fn host_of(recording: &Recording) -> MachineIndex {
    let machines = recording.machines();
    let with_guests = machines.iter().find_map(|machine| machine.host);
    let naming_guests =
        || machines.iter().position(|m| m.head().guests().next().is_some()).map(MachineIndex);
    with_guests.or_else(naming_guests).unwrap_or(MachineIndex(0))
}

pub(in crate::cli) fn parse_hertz(text: &str) -> Result<u64, String> {
    let hertz = text.trim().parse().ok().filter(|&hertz| hertz > 0);
    hertz.ok_or_else(|| "give the clock's rate in hertz, such as 2400000000".into())
}

pub(in crate::cli) fn print_json(value: &impl Serialize) -> Result<()> {
    let text = json::document(value)?;
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

/// `label` and then `text`, which may be a stranger's, wrapped and indented to start below itself.
pub(in crate::cli) fn paragraph(label: &str, text: impl ToString) -> String {
    let indent = label.chars().count();
    let (mut out, mut column) = (label.to_owned(), indent);
    // A flag stays with its value. No control character is left that could pass for the mark.
    for word in printable(&text.to_string()).replace(" -e ", " -e\0").split(' ') {
        let width = word.chars().count();
        if column > indent && column + 1 + width > PAGE_WIDTH {
            out += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            out.push(' ');
            column += 1;
        }
        out += &word.replace('\0', " ");
        column += width;
    }
    out + "\n"
}
