//! What the files of a host's guests are called, for the recorder and the reader alike.

use std::path::{Path, PathBuf};

use crate::base::text::path_component;

/// The directory that `path` is in.
pub(crate) fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| parent != &"").unwrap_or(".".as_ref())
}

/// The name of a guest's file: `trace.dat` and `web` give `trace-web.dat`.
pub(crate) fn guest_path(host: &Path, guest: &str) -> PathBuf {
    let mut name = host.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{}", path_component(guest)));
    if let Some(extension) = host.extension() {
        name.push(".");
        name.push(extension);
    }
    host.with_file_name(name)
}

/// The reverse: `trace.dat` and `trace-web.dat` give `web`. Any other file gives its whole stem.
pub(crate) fn guest_name_in(host: &Path, guest: &Path) -> String {
    let [host, guest] = [host, guest].map(|p| p.file_stem().unwrap_or_default().to_string_lossy());
    let own = guest.strip_prefix(&*host).and_then(|rest| rest.strip_prefix('-'));
    own.unwrap_or(&guest).into()
}

/// Whether [`guest_path`] could have given `path`.
pub(crate) fn is_guest_path(host: &Path, path: &Path) -> bool {
    path.extension() == host.extension()
        && after_stem(host, path).is_some_and(|rest| rest.starts_with(b"-"))
}

/// The other files in the directory of `host`, those with the most similar names first.
pub(crate) fn files_beside(host: &Path) -> Vec<PathBuf> {
    let entries = directory_of(host).read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| host.with_file_name(entry.file_name())).collect();
    paths.retain(|path| path.is_file() && path != host);
    paths.sort_by_cached_key(|path| {
        (path.extension() != host.extension(), after_stem(host, path).is_none(), path.clone())
    });
    paths
}

/// The rest of a file's name, if it starts with the stem of `host`.
fn after_stem<'a>(host: &Path, path: &'a Path) -> Option<&'a [u8]> {
    let stem = host.file_stem().unwrap_or_default().as_encoded_bytes();
    path.file_name()?.as_encoded_bytes().strip_prefix(stem)
}

/// The files of a host and then of its guests. A guest whose name is taken gets its number added.
pub(crate) fn machine_paths<'a>(
    host: &Path,
    guests: impl IntoIterator<Item = &'a str>,
) -> Vec<PathBuf> {
    let mut paths = vec![host.to_owned()];
    for guest in guests {
        let mut path = guest_path(host, guest);
        while paths.contains(&path) {
            path = guest_path(&path, &paths.len().to_string());
        }
        paths.push(path);
    }
    paths
}
