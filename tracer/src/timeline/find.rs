//! Finds the files that belong together: those of a host's guests beside its own, or among many.

use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::{Error, Machine, MissingGuest};
use crate::base::ids::TraceId;
use crate::files::{files_beside, guest_path, is_guest_path};
use crate::format::dat::{GuestOption, Head};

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

/// Sorts files, and the `.dat` files in and below folders, into recordings: each a host's file, and
/// those of its guests that were among them. A file that cannot be read is one by itself.
pub(crate) fn by_host(paths: &[PathBuf]) -> Result<Vec<Vec<PathBuf>>, Error> {
    if let [only] = paths
        && !only.is_dir()
    {
        // It may be a pipe, which can be read once.
        return Ok(vec![vec![only.clone()]]);
    }
    let mut files = Vec::new();
    paths.iter().try_for_each(|path| add_files(path, &mut files))?;
    let (mut hosts, mut guests) = (Vec::new(), Vec::new());
    for path in files {
        let file = Machine::open(&path).ok();
        let head = file.as_ref().map(Machine::head);
        match head.filter(|head| head.time_shift().is_some()) {
            Some(head) => guests.push((head.trace_id(), path)),
            None => hosts.push((
                head.into_iter().flat_map(Head::guests).map(|it| it.trace_id).collect::<Vec<_>>(),
                path,
            )),
        }
    }
    let mut all = Vec::new();
    for (wanted, host) in &hosts {
        // The parts of a recording that was split have the same ids, and their own guests beside them.
        let only = |id: &TraceId| {
            let mut those = guests.iter().filter(|guest| guest.0 == Some(*id));
            those.next().filter(|_| those.next().is_none()).map(|guest| &guest.1)
        };
        all.push([host].into_iter().chain(wanted.iter().filter_map(only)).cloned().collect());
    }
    let claimed: HashSet<_> = hosts.iter().flat_map(|host| &host.0).collect();
    let strays = guests.iter().filter(|guest| guest.0.is_none_or(|id| !claimed.contains(&id)));
    all.extend(strays.map(|guest| vec![guest.1.clone()]));
    Ok(all)
}

fn add_files(path: &Path, files: &mut Vec<PathBuf>) -> Result<(), Error> {
    if !path.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    let entries = path.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.map_err(|error| Error::new(path, error))?;
    entries.sort_by_key(DirEntry::file_name);
    for entry in entries {
        // A link to a folder could lead in a circle.
        let (path, is_folder) = (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
        if is_folder
            || path.is_file() && path.extension().is_some_and(|it| it.eq_ignore_ascii_case("dat"))
        {
            add_files(&path, files)?;
        }
    }
    Ok(())
}
