//! A file tree described in memory, to be packed as an initramfs.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::debian::Root;

#[derive(Clone, Debug)]
pub(super) enum Entry {
    Directory,
    Link(&'static str),
    Text(Cow<'static, str>),
    /// A copy of a file of this machine.
    Copy(PathBuf),
    /// The same, decompressed if xz has compressed it.
    Unpacked(PathBuf),
    /// Another tree, as an initramfs.
    Archive(Tree),
}

/// Every file in it is executable.
#[derive(Clone, Debug, Default)]
pub(super) struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    /// Adds `entry` and the directories above it. What is there already stays.
    pub(super) fn add(&mut self, path: impl AsRef<Path>, entry: Entry) {
        let path = path.as_ref();
        for parent in path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty()) {
            self.0.entry(parent.into()).or_insert(Entry::Directory);
        }
        self.0.entry(path.into()).or_insert(entry);
    }

    pub(super) fn add_text(&mut self, path: &str, text: impl Into<Cow<'static, str>>) {
        self.add(path, Entry::Text(text.into()));
    }

    /// Copies `file` into `dir`, under its own name.
    pub(super) fn add_to(&mut self, dir: &str, file: PathBuf) {
        self.add(Path::new(dir).join(file.file_name().unwrap_or_default()), Entry::Copy(file));
    }

    /// Copies a program of `root` into `bin`, and the libraries that it links into `lib`.
    pub(super) fn add_program(
        &mut self,
        root: &Root,
        program: &str,
        bin: &str,
        lib: &str,
    ) -> Result<()> {
        self.add_to(bin, root.join(program));
        for library in root.libraries_of(program)? {
            self.add_to(lib, library);
        }
        Ok(())
    }

    /// Drops each file of `dir` whose name `other` has in `other_dir`.
    pub(super) fn subtract(&mut self, dir: &str, other: &Tree, other_dir: &str) {
        self.0.retain(|path, _| match path.strip_prefix(dir) {
            Ok(name) if !name.as_os_str().is_empty() => {
                !other.0.contains_key(&Path::new(other_dir).join(name))
            }
            _ => true,
        });
    }

    /// Text that changes whenever the contents do, and is quicker to get than they are.
    pub(super) fn fingerprint(&self) -> Result<String> {
        let describe = |(path, entry): (&PathBuf, &Entry)| {
            let contents = match entry {
                Entry::Copy(file) | Entry::Unpacked(file) => {
                    let found = fs::metadata(file).with_context(|| file.display().to_string())?;
                    format!("{} {}", found.len(), found.mtime())
                }
                Entry::Archive(tree) => tree.fingerprint()?,
                Entry::Directory | Entry::Link(_) | Entry::Text(_) => format!("{entry:?}"),
            };
            Ok(format!("{} {contents}\n", path.display()))
        };
        self.0.iter().map(describe).collect()
    }

    /// The tree as a cpio archive in the "newc" format.
    pub(super) fn pack(&self) -> Result<Vec<u8>> {
        let mut archive = Vec::new();
        for (path, entry) in &self.0 {
            let kind = match entry {
                Entry::Directory => libc::S_IFDIR,
                Entry::Link(_) => libc::S_IFLNK,
                _ => libc::S_IFREG,
            };
            append(&mut archive, &path.to_string_lossy(), kind | 0o755, &entry.contents()?);
        }
        append(&mut archive, "TRAILER!!!", 0, &[]);
        Ok(archive)
    }
}

impl Entry {
    fn contents(&self) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Directory => Vec::new(),
            Self::Link(target) => target.as_bytes().into(),
            Self::Text(text) => text.as_bytes().into(),
            Self::Copy(file) => fs::read(file).with_context(|| file.display().to_string())?,
            Self::Unpacked(file) => {
                let xz = Command::new("xz").arg("-dcf").arg(file).output().context("xz")?;
                ensure!(xz.status.success(), "xz cannot read {}", file.display());
                xz.stdout
            }
            Self::Archive(tree) => tree.pack()?,
        })
    }
}

fn append(archive: &mut Vec<u8>, name: &str, mode: u32, contents: &[u8]) {
    // Inode, mode, user, group, links, time, size, four device numbers, name size, checksum.
    let fields = [0, mode as usize, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let header = fields.map(|field| format!("{field:08x}")).concat();
    for part in [format!("070701{header}{name}\0").as_bytes(), contents] {
        archive.extend_from_slice(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
