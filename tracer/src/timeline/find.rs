//! Finds the files of a host's guests beside its own.

use std::path::Path;

use super::{Error, Machine, MissingGuest};
use crate::files::{files_beside, guest_path, is_guest_path};
use crate::format::dat::GuestOption;

/// How many of a directory's files are opened in search of a guest's that was renamed.
const MOST_CANDIDATES: usize = 200;

/// Adds the guests that `machines` name and lack, and returns those that have no file. A file that
/// is there but cannot be used also counts as damage at the end of every pass over the events.
pub(super) fn add_guests(machines: &mut Vec<Machine>) -> Vec<MissingGuest> {
    let mut missing = Vec::new();
    for host in 0..machines.len() {
        let path = machines[host].path().to_owned();
        for guest in machines[host].guests().to_vec() {
            if machines.iter().any(|machine| machine.head().trace_id() == Some(guest.trace_id)) {
                continue;
            }
            match find_guest(&path, &guest) {
                Ok(machine) => machines.push(machine),
                Err(why) => {
                    if let MissingGuest::Damaged { error, .. } = &why {
                        machines[host].broken_guests.push(error.clone());
                    }
                    missing.push(why);
                }
            }
        }
    }
    missing
}

/// Looks under the usual name first. The id decides, since `--name` or a user may have chosen another.
fn find_guest(host: &Path, guest: &GuestOption) -> Result<Machine, MissingGuest> {
    let (name, usual) = (|| guest.name.clone(), guest_path(host, &guest.name));
    let matches = |machine: &Machine| machine.head().trace_id() == Some(guest.trace_id);
    let mut why = if usual.is_file() {
        match Machine::open(&usual).and_then(usable) {
            Ok(machine) if matches(&machine) => return Ok(machine),
            Ok(machine) => {
                let (found, wanted) =
                    (machine.head().trace_id().unwrap_or_default(), guest.trace_id);
                MissingGuest::OtherRecording { name: name(), file: usual, found, wanted }
            }
            Err(error) => MissingGuest::Damaged { name: name(), error },
        }
    } else {
        MissingGuest::NoFile { name: name(), file: usual }
    };
    for path in files_beside(host).iter().take(MOST_CANDIDATES) {
        let opened = Machine::open(path);
        // A file that has lost its id may be the one, if its name says so.
        let may_be_it = match &opened {
            Ok(machine) if machine.head().trace_id().is_some() => matches(machine),
            _ => is_guest_path(host, path) && !matches!(why, MissingGuest::Damaged { .. }),
        };
        match opened.and_then(usable) {
            Ok(machine) if matches(&machine) => return Ok(machine),
            Err(error) if may_be_it => why = MissingGuest::Damaged { name: name(), error },
            _ => {}
        }
    }
    Err(why)
}

/// Fails if damage may have taken the options that tie a guest to its host.
fn usable(guest: Machine) -> Result<Machine, Error> {
    if guest.head().trace_id().is_none() || guest.head().time_shift().is_none() {
        guest.damage()?;
    }
    Ok(guest)
}
