//! `tracer report`.

mod file_info;
mod flags;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use log::warn;

pub(super) use flags::Args;

use super::input;
use crate::base::time::{Nanos, Ticks};
use crate::base::workers;
use crate::cli::support::output::Output;
use crate::format::dat::{StoredData, Unpacker};
use crate::format::private::container::{ContainerInfo, MissedTasks};
use crate::report::{Printer, Profile, Selection};
use crate::timeline::{Adjustments, Event, Machine, Recording, Seconds};

/// How far past `--to` a file is read that has not been searched, in case a CPU's time steps back.
const LOOK_PAST: Nanos = Nanos::millis(1000);

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.check()?;
    let mut output = Output::new();
    let style = args.style(output.is_terminal())?;
    let recording = open(&args)?;
    let machines = recording.machines();
    let has_container = |machine: &Machine| machine.head().private::<ContainerInfo>().count() > 0;
    ensure!(
        !style.container_pids || machines.iter().any(has_container),
        "--container-pids needs a recording of a container: `tracer record --container` makes one"
    );
    for missed in machines.iter().flat_map(|machine| MissedTasks::of(machine.head())) {
        warn!("{missed}");
    }
    let mut selection = Selection::new(&recording, args.criteria())?;
    let range = Seconds::range(args.choice.from, args.choice.to, machines[0].in_nanoseconds());
    let json = style.json;
    let mut printer = Printer::new(&recording, style);
    if let Some(status) = file_info::print(&args.file_info, &recording, &printer, &mut output)? {
        return Ok(status);
    }
    if let Some(selection) = selection.as_ref().filter(|_| args.choice.filter_test) {
        output.put_untrusted(selection.explain(machines));
    }
    let profile = args.profile.options().map(|options| Profile::new(&recording, &options));
    let profile = profile.transpose()?;
    for (index, machine) in recording.numbered() {
        if !json {
            printer.header(index, &mut output.text);
        }
        latency_text(machine, json, &mut output)?;
    }
    let mut latest = args.times.ts_check.then(HashMap::default);
    std::thread::scope(|scope| {
        // A profile needs the starts of what ends in the range.
        let first = if profile.is_some() { Ticks(0) } else { *range.start() };
        let (mut events, limit) =
            (recording.events_within(&(first..=*range.end())), range.end().plus(LOOK_PAST));
        // Two CPUs have enough to do with the printing.
        if profile.is_some() || workers::worker_count() > 1 {
            events.read_ahead(scope);
        }
        let mut shows = |event: &Event<'_>, printer: &Printer<'_>| {
            let wanted = range.contains(&event.time())
                && selection.as_mut().is_none_or(|selection| selection.shows(event, printer));
            if wanted && let Some(latest) = &mut latest {
                check_order(event, latest);
            }
            wanted
        };
        if let Some(mut profile) = profile {
            while let Some(event) = events.next_until(limit) {
                profile.pass(&event, shows(&event, &printer));
            }
            let mut text = Vec::new();
            profile.write(&mut text);
            output.put_untrusted(text);
        } else {
            printer.print_all((&mut events, limit), shows, |text| output.write_out(text))?;
        }
        printer.footer(&mut output.text);
        output.flush()?;
        events.finish()?;
        Ok(ExitCode::SUCCESS)
    })
}

fn open(args: &Args) -> Result<Recording> {
    let mut recording = input::open(args.paths(), args.guests)?;
    let read = |path: &PathBuf| {
        std::fs::read(path).with_context(|| format!("cannot read \"{}\"", path.display()))
    };
    let symbols = args.kallsyms.as_ref().map(read).transpose()?;
    for machine in recording.machines_mut() {
        machine.adjustments = Adjustments {
            raw: args.times.raw_ts,
            no_date: args.times.nodate,
            hertz: args.hertz(machine.given),
            offset: args.offset(machine.given),
            ..machine.adjustments
        };
        if let Some(text) = &symbols {
            machine.add_symbols(text);
        }
    }
    if args.times.align_ts {
        recording.align_to_first_event();
    }
    Ok(recording)
}

/// Prints what a latency tracer wrote, which is text and not events.
fn latency_text(machine: &Machine, json: bool, output: &mut Output) -> Result<()> {
    for buffer in machine.buffers() {
        let StoredData::Latency(extent) = buffer.data else { continue };
        let path = machine.path().display();
        ensure!(!json, "{path} holds a latency tracer's text, and no events: leave out --json");
        let (mut chunks, mut unpacker) = (machine.chunks(extent, 1), Unpacker::default());
        let mut piece = Vec::new();
        loop {
            let more = chunks.next(&mut unpacker, &mut piece);
            output.put_untrusted(&piece);
            output.flush()?;
            if !more.map_err(|error| machine.error(error))? {
                break;
            }
        }
        output.text.push(b'\n');
    }
    Ok(())
}

fn check_order(event: &Event<'_>, latest: &mut HashMap<u64, Ticks>) {
    let time = event.time();
    if let Some(before) = latest.insert(event.lane() as u64, time).filter(|before| *before > time) {
        let (path, cpu) = (event.machine().path().display(), event.cpu());
        warn!("{path}: the time of CPU {cpu} goes back by {}, to {time}", before.0 - time.0);
    }
}
