//! Opens the files that a subcommand is given, and finds a host's guests beside it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use log::warn;

pub(in crate::cli) use crate::files::guest_path;
use crate::files::{Inputs, directory_of};
use crate::format::dat::Guest;
use crate::timeline::{self, Machine, Recording};

/// The file that is read when none is named.
pub(in crate::cli) const DEFAULT_FILE: &str = "trace.dat";

/// How many of a directory's files are opened in search of a guest's that was renamed.
const MOST_CANDIDATES: usize = 200;

/// Opens `paths`, or `trace.dat` if there are none, and with `find_guests` also their guests' files.
/// Warns of guests that are missing or do not pair. A guest's file that is there but cannot be used
/// is left out, and counts as damage at the end of every pass over the events.
pub(in crate::cli) fn open(paths: &[PathBuf], find_guests: bool) -> Result<Recording> {
    let default = [PathBuf::from(DEFAULT_FILE)];
    let paths = if paths.is_empty() { &default } else { paths };
    let mut machines =
        paths.iter().map(|path| Machine::open(path)).collect::<Result<Vec<_>, _>>()?;
    if find_guests {
        add_guests(&mut machines);
    }
    let recording = Recording::new(machines);
    recording.warnings().iter().for_each(|warning| warn!("{warning}"));
    Ok(recording)
}

fn add_guests(machines: &mut Vec<Machine>) {
    for host in 0..machines.len() {
        let path = machines[host].path().to_owned();
        for guest in machines[host].guests().to_vec() {
            if machines.iter().any(|machine| machine.head().trace_id() == Some(guest.trace_id)) {
                continue;
            }
            match find_guest(&path, &guest) {
                Ok(machine) => machines.push(machine),
                Err(NotFound::Absent(why)) => warn!("going on without guest {}: {why}", guest.name),
                Err(NotFound::Broken(error)) => {
                    let file = error.path().display();
                    warn!("going on without guest {}: {file} is damaged or unreadable", guest.name);
                    machines[host].broken_guests.push(error);
                }
            }
        }
    }
}

/// Why a guest has no file.
enum NotFound {
    /// No file has its name, or only one from another recording.
    Absent(String),
    Broken(timeline::Error),
}

/// Looks under the usual name first. The id decides, since `--name` or a user may have chosen another.
fn find_guest(host: &Path, guest: &Guest) -> Result<Machine, NotFound> {
    let usual = guest_path(host, &guest.name);
    let matches = |machine: &Machine| machine.head().trace_id() == Some(guest.trace_id);
    let mut why = match usual.is_file().then(|| Machine::open(&usual).and_then(usable)) {
        Some(Ok(machine)) if matches(&machine) => return Ok(machine),
        Some(Ok(machine)) => NotFound::Absent(format!(
            "{} is from another recording: its guest id is {:#x}, and the host names {:#x}",
            usual.display(),
            machine.head().trace_id().unwrap_or_default().0,
            guest.trace_id.0
        )),
        Some(Err(error)) => NotFound::Broken(error),
        None => NotFound::Absent(format!("there is no {}", usual.display())),
    };
    let entries = directory_of(host).read_dir().into_iter().flatten().flatten();
    let mut siblings: Vec<_> =
        entries.map(|entry| host.with_file_name(entry.file_name())).collect();
    siblings.retain(|path| path.is_file() && path != host);
    let stem = host.file_stem().unwrap_or_default().as_encoded_bytes();
    let related = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(stem))
    };
    siblings.sort_by_cached_key(|path| {
        (path.extension() != host.extension(), !related(path), path.clone())
    });
    let prefix = [stem, b"-"].concat();
    let named_as_a_guests = |path: &Path| {
        path.extension() == host.extension()
            && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(&prefix))
    };
    for path in siblings.iter().take(MOST_CANDIDATES) {
        let opened = Machine::open(path);
        // A file that has lost its id may be the one, if its name says so.
        let may_be_it = match &opened {
            Ok(machine) if machine.head().trace_id().is_some() => matches(machine),
            _ => named_as_a_guests(path) && matches!(why, NotFound::Absent(_)),
        };
        match opened.and_then(usable) {
            Ok(machine) if matches(&machine) => return Ok(machine),
            Err(error) if may_be_it => why = NotFound::Broken(error),
            _ => {}
        }
    }
    Err(why)
}

/// Fails if damage may have taken the options that tie a guest to its host.
fn usable(guest: Machine) -> Result<Machine, timeline::Error> {
    if guest.head().trace_id().is_none() || guest.head().time_shift().is_none() {
        guest.damage()?;
    }
    Ok(guest)
}

/// What no output may replace: these machines' files, and those of their guests.
pub(in crate::cli) fn files_of(machines: &[Machine]) -> Inputs {
    let mut inputs = Inputs::default();
    for machine in machines {
        inputs.add(machine.path());
        for guest in machine.head().guests() {
            inputs.protect(&guest_path(machine.path(), &guest.name));
        }
    }
    inputs
}
