//! Reading trace files on this machine, with our `tracer`, stock trace-cmd and KernelShark.
//!
//! Nothing that records belongs here: agents, vsock and eBPF are for the lab.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::cargo::Programs;
use crate::debian::{self, LIBRARIES, OLD_TRACE_CMD, Root, TRACE_CMD};
use crate::process::{Output, quote};

/// A scratch directory, and the readers to run in it.
pub struct Native {
    scratch: TempDir,
    dir: PathBuf,
    stock: Root,
}

impl Native {
    /// Fetches the stock readers if need be.
    pub fn new(programs: &Programs) -> Result<Self> {
        debian::install(&["libkshark2"])?;
        let scratch = tempfile::Builder::new().prefix("tracer-lab-").tempdir()?;
        let (dir, bin) = (scratch.path().join("out"), scratch.path().join("bin"));
        fs::create_dir(&dir)?;
        fs::create_dir(&bin)?;
        for (name, path) in programs.named() {
            symlink(path, bin.join(name))?;
        }
        let stock = TRACE_CMD.unpack()?;
        write_wrapper(&bin.join("trace-cmd"), &trace_cmd(&stock))?;
        write_wrapper(&bin.join("trace-cmd-3.1"), &trace_cmd(&OLD_TRACE_CMD.unpack()?))?;
        Ok(Self { scratch, dir, stock })
    }

    /// The working directory of everything that runs here. A lab sees it as `/out`.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Runs a bash script that has `tracer`, `trace-cmd` (3.4), `trace-cmd-3.1`, `kshark-pair`
    /// and the other helpers on its `PATH`.
    pub fn sh(&self, script: &str) -> Result<Output> {
        Output::of(&mut self.bash(script))
    }

    /// The command behind [`sh`](Self::sh).
    pub(crate) fn bash(&self, script: &str) -> Command {
        let path = format!("{}:{}", self.bin().display(), env::var("PATH").unwrap_or_default());
        let mut bash = Command::new("bash");
        bash.args(["-c", script]).env("PATH", path).current_dir(&self.dir);
        bash
    }

    /// As [`sh`](Self::sh), but every command must succeed. Returns standard output.
    pub fn run(&self, script: &str) -> Result<String> {
        self.sh(&format!("set -e\n{script}"))?.checked().with_context(|| format!("in: {script}"))
    }

    /// Our `tracer`.
    pub fn tracer(&self) -> Command {
        self.helper("tracer")
    }

    /// Stock trace-cmd 3.4.
    pub fn trace_cmd(&self) -> Command {
        let mut command = trace_cmd(&self.stock);
        command.current_dir(&self.dir);
        command
    }

    /// A program of `tests/src/bin`.
    pub fn helper(&self, name: &str) -> Command {
        let mut command = Command::new(self.bin().join(name));
        command.current_dir(&self.dir);
        command
    }

    /// Fails unless KernelShark's library loads `files`, a host's and then its guests', and maps
    /// each guest CPU to a host thread of its own. Returns the streams and the map, as text.
    pub fn kshark_pair(&self, files: &[impl AsRef<Path>]) -> Result<String> {
        let output = Output::of(self.helper("kshark-pair").args(files.iter().map(AsRef::as_ref)))?;
        output.checked().context("KernelShark does not pair the files")
    }

    fn bin(&self) -> PathBuf {
        self.scratch.path().join("bin")
    }
}

fn trace_cmd(root: &Root) -> Command {
    let mut command = root.command("usr/bin/trace-cmd");
    command.env("TRACEEVENT_PLUGIN_DIR", root.join(LIBRARIES).join("traceevent/plugins"));
    command
}

/// Writes a script that runs `command` with the script's own arguments.
fn write_wrapper(path: &Path, command: &Command) -> Result<()> {
    let mut script = String::from("#!/bin/sh\nexec env");
    for (name, value) in command.get_envs() {
        let value = quote(&value.unwrap_or_default().to_string_lossy());
        script += &format!(" {}={value}", name.display());
    }
    for word in [command.get_program()].into_iter().chain(command.get_args()) {
        script += &format!(" {}", quote(&word.to_string_lossy()));
    }
    fs::write(path, script + " \"$@\"\n")?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
