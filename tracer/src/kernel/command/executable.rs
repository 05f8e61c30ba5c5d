//! Finds the file of a command, and says why it cannot run if that shows beforehand.
//!
//! `execve` reports a missing interpreter as a missing program. And behind `#!/usr/bin/env` it
//! succeeds, although the script will never run.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Access, StatVfsMountFlags};
use rustix::io::Errno;

/// The kernel's `BINPRM_BUF_SIZE`: it looks no further for the end of a `#!` line.
const HEADER_SIZE: u64 = 256;
/// The kernel lets interpreters be scripts in their turn, this many times.
const MOST_INTERPRETERS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExecutableKind {
    Binary,
    Script,
    /// Text without `#!`, which is for `sh`.
    PlainText,
}

pub(super) struct Executable {
    pub(super) path: PathBuf,
    pub(super) kind: ExecutableKind,
}

impl Executable {
    /// Looks `name` up as a shell would.
    pub(super) fn find(name: &OsStr) -> Result<Self> {
        let path = search(name).context("there is no such program")?;
        Ok(Self { kind: examine(&path, 0)?, path })
    }

    /// What it means that the kernel has refused to run it.
    pub(super) fn explain(error: io::Error) -> anyhow::Error {
        match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => anyhow!(
                "the dynamic loader that it names is missing: it was built for another system"
            ),
            Some(Errno::NOEXEC) => anyhow!("it is damaged, or is no program for this machine"),
            _ => error.into(),
        }
    }
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// The first file of that name that can be executed, or else the first that cannot.
fn search(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| !matches!(path.try_exists(), Ok(false)));
    }
    let list = std::env::var_os("PATH").unwrap_or_else(|| OsString::from("/bin:/usr/bin"));
    let paths = std::env::split_paths(&list).map(|directory| directory.join(name));
    paths.filter(|path| path.is_file()).min_by_key(|path| !is_executable(path))
}

fn examine(path: &Path, depth: usize) -> Result<ExecutableKind> {
    ensure!(depth <= MOST_INTERPRETERS, "its #! lines lead in a circle");
    ensure!(!path.metadata()?.is_dir(), "it is a directory");
    if !is_executable(path) {
        let mount = rustix::fs::statvfs(path)?.f_flag;
        ensure!(!mount.contains(StatVfsMountFlags::NOEXEC), "its file system is mounted noexec");
        bail!("there is no permission to execute it: see `chmod +x {}`", path.display());
    }
    let mut header = Vec::new();
    // A binary need not be readable.
    let is_read = File::open(path).and_then(|file| file.take(HEADER_SIZE).read_to_end(&mut header));
    let line = header.split(|&byte| byte == b'\n').next().unwrap_or_default();
    if is_read.is_err() || line.starts_with(b"\x7fELF") || line.contains(&0) {
        return Ok(ExecutableKind::Binary);
    }
    ensure!(
        !line.ends_with(b"\r"),
        "its lines end in CRLF, as on Windows: convert it with `sed -i 's/\\r$//' {}`",
        path.display()
    );
    ensure!(
        !line.starts_with("\u{feff}#!".as_bytes()),
        "a byte order mark hides its #!: save it without one"
    );
    let words = line.strip_prefix(b"#!").unwrap_or_default().split(|byte| b" \t".contains(byte));
    let mut words = words.filter(|word| !word.is_empty()).map(OsStr::from_bytes);
    let Some(interpreter) = words.next().map(Path::new) else {
        return Ok(ExecutableKind::PlainText);
    };
    examine_interpreter(
        interpreter.as_ref(),
        Some(interpreter.to_owned()).filter(|p| p.exists()),
        depth,
    )?;
    // With other options or with assignments, only env itself knows what it will run.
    if interpreter.ends_with("env")
        && let Some(name) = words.find(|word| *word != "-S")
        && !name.as_bytes().starts_with(b"-")
        && !name.as_bytes().iter().any(|byte| b"=$\"'\\".contains(byte))
    {
        examine_interpreter(name, search(name), depth)?;
    }
    Ok(ExecutableKind::Script)
}

fn examine_interpreter(name: &OsStr, path: Option<PathBuf>, depth: usize) -> Result<()> {
    let name = name.display();
    let path =
        path.with_context(|| format!("its interpreter, {name}, is missing: see its #! line"))?;
    examine(&path, depth + 1)
        .map(drop)
        .with_context(|| format!("its interpreter, {name}, cannot run"))
}
