//! Clears many events' filters quickly.
//!
//! The kernel waits for every CPU each time that it drops a filter, but only once for all those of a
//! system. To clear a filter that is gone, or to set one where there is none, takes no wait.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::instance::put;
use super::read_file;

/// Clears those of these filter files that make up all the filters of a system. The caller still has
/// to clear each, which is then quick. Other files are passed over.
pub(super) fn clear_by_system<'a>(files: impl IntoIterator<Item = &'a Path>) {
    let mut systems = BTreeMap::<&Path, Vec<&Path>>::new();
    for file in files.into_iter().filter(|file| file.ends_with("filter")) {
        let system = file
            .ancestors()
            .nth(2)
            .filter(|dir| dir.parent().is_some_and(|up| up.ends_with("events")));
        system.into_iter().for_each(|system| systems.entry(system).or_default().push(file));
    }
    for (system, own) in systems.into_iter().filter(|(_, own)| own.len() > 1) {
        let Ok(events) = fs::read_dir(system) else { continue };
        let mut others = events.flatten().map(|event| event.path().join("filter"));
        if !others.any(|file| !own.contains(&file.as_path()) && has_filter(&file)) {
            // The caller will meet the same error, if it lasts.
            let _ = put(&system.join("filter"), "0", false);
        }
    }
}

/// One that the kernel has refused counts too, since it stays in its file.
pub(super) fn has_filter(file: &Path) -> bool {
    read_file(file).is_ok_and(|text| !matches!(text.trim_ascii(), b"none" | b"0" | b""))
}
