//! Tells whether an object is stale, without building it.
//!
//! `NAME.stamp`, beside `NAME.o`, holds a hash of the object and one of all that it was built from.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

pub(super) fn object_path(root: &Path, name: &str) -> PathBuf {
    root.join(format!("tracer/bpf/{name}.o"))
}

pub(super) fn is_fresh(root: &Path, name: &str) -> Result<bool> {
    let object = object_path(root, name);
    match fs::read_to_string(object.with_extension("stamp")) {
        Ok(stored) if object.exists() => Ok(stored == stamp(root, name)?),
        _ => Ok(false),
    }
}

pub(super) fn write(root: &Path, name: &str) -> Result<()> {
    Ok(fs::write(object_path(root, name).with_extension("stamp"), stamp(root, name)?)?)
}

fn stamp(root: &Path, name: &str) -> Result<String> {
    let mut sources = Sha256::new();
    for path in source_files(root, name)? {
        let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        sources.update(Sha256::digest(text));
    }
    sources.update(super::RUSTFLAGS.join(" "));
    for package in locked_crates(&fs::read_to_string(root.join("Cargo.lock"))?) {
        sources.update(package);
    }
    let object = Sha256::digest(fs::read(object_path(root, name))?);
    Ok(format!("sources {:x}\nobject {object:x}\n", sources.finalize()))
}

/// The shared files, and this object's module in each of the two crates with its submodules.
fn source_files(root: &Path, name: &str) -> Result<BTreeSet<PathBuf>> {
    let shared = ["tracer-ebpf/Cargo.toml", "tracer-ebpf/src/lib.rs", "tracer-common/src/lib.rs"];
    let mut files = BTreeSet::from(shared.map(|file| root.join(file)));
    let modules = ["tracer-ebpf/src/bin", "tracer-common/src"].map(|dir| root.join(dir).join(name));
    let mut pending: Vec<_> =
        modules.into_iter().flat_map(|module| [module.with_extension("rs"), module]).collect();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            for entry in fs::read_dir(&path)? {
                pending.push(entry?.path());
            }
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            files.insert(path);
        }
    }
    Ok(files)
}

/// The name and version of each locked crate whose code can end up in an object.
fn locked_crates(lock: &str) -> Vec<String> {
    const PREFIXES: [&str; 4] = ["aya-ebpf", "aya-log-ebpf", "aya-log-common", "bytemuck"];
    let lines = lock.lines().zip(lock.lines().skip(1));
    lines
        .filter_map(|(line, version)| Some((line.strip_prefix("name = \"")?, version)))
        .filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        .map(|(name, version)| format!("{name}{version}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_goes_stale_by_its_own_inputs_alone() {
        let lock = |aya: u32, clap: u32| {
            format!(
                "name = \"aya-ebpf\"\nversion = \"{aya}\"\nname = \"clap\"\nversion = \"{clap}\"\n"
            )
        };
        let changes = [
            ("tracer-ebpf/src/bin/a.rs", "new".to_owned(), false),
            ("tracer-ebpf/src/bin/a/part.rs", "new".to_owned(), false),
            ("tracer-ebpf/src/lib.rs", "new".to_owned(), false),
            ("tracer-ebpf/Cargo.toml", "new".to_owned(), false),
            ("tracer-common/src/lib.rs", "new".to_owned(), false),
            ("tracer-common/src/a.rs", "new".to_owned(), false),
            ("tracer/bpf/a.o", "new".to_owned(), false),
            ("Cargo.lock", lock(2, 1), false),
            ("Cargo.lock", lock(2, 2), true),
            ("tracer-ebpf/src/bin/b.rs", "new".to_owned(), true),
            ("tracer-common/src/b.rs", "new".to_owned(), true),
        ];
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        for (file, ..) in &changes {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), lock(1, 1)).unwrap();
        }
        for (file, text, stays_fresh) in changes {
            write(root, "a").unwrap();
            fs::write(root.join(file), text).unwrap();
            assert_eq!(is_fresh(root, "a").unwrap(), stays_fresh, "{file}");
        }
    }
}
