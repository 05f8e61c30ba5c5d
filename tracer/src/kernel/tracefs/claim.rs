//! Keeps tracer out of a buffer that somebody else is using.

use std::fs::{self, File};
use std::io::Write;

use anyhow::{Result, bail};
use procfs::process::{FDTarget, Process};

use super::{Instance, state_dir};
use crate::format::text::path_component;

/// No other tracer uses the buffer while this lives.
pub(crate) struct Claim {
    _lock: File,
}

impl Instance {
    /// Fails if a tracer is recording here, or any other program is reading.
    pub(crate) fn claim(&self) -> Result<Claim> {
        let name = if self.is_top() {
            "top".into()
        } else {
            format!("in-{}", path_component(self.name()))
        };
        let path = state_dir::find()?.join(format!("lock-{name}"));
        let mut lock = state_dir::open(&path)?;
        let holder = if lock.try_lock().is_err() {
            Some(format!("another tracer (pid {})", fs::read_to_string(&path)?.trim()))
        } else {
            self.reader()
        };
        if let Some(holder) = holder {
            bail!(
                "{holder} is recording from {self}: end that, or use another buffer with -B NAME"
            );
        }
        lock.set_len(0)?;
        writeln!(lock, "{}", std::process::id())?;
        Ok(Claim { _lock: lock })
    }

    /// Why a recording could not use this buffer now, if it could not.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let free = self.claim().and_then(|_claim| self.ensure_unused());
        free.err().map(|error| format!("{error:#}"))
    }

    /// Fails if somebody has set up tracing here that is running or has left events unread.
    pub(crate) fn ensure_unused(&self) -> Result<()> {
        if !self.exists() {
            return Ok(());
        }
        let (tracer, events) = (self.setting("current_tracer")?, self.setting("set_event")?);
        // The kernel enables this one by itself, for any BPF program that prints.
        let mut events = events.lines().filter(|&event| event != "bpf_trace:bpf_trace_printk");
        let what = match (events.next(), events.count()) {
            _ if tracer != "nop" => format!("the {tracer} tracer"),
            (Some(first), 0) => first.into(),
            (Some(first), more) => format!("{first} and {more} more"),
            (None, _) => return Ok(()),
        };
        if self.is_on()? || self.cpus()?.into_iter().any(|cpu| self.stats(cpu).entries() > 0) {
            let which = if self.is_top() { String::new() } else { format!(" -B {}", self.name()) };
            bail!(
                "{self} is in use: somebody has enabled {what}. Save that with `tracer \
                 extract{which}`, drop it with `tracer reset{which}`, or use another buffer \
                 with -B NAME"
            );
        }
        Ok(())
    }

    /// A process that has one of this buffer's pipes open.
    fn reader(&self) -> Option<String> {
        let is_pipe = |target: &FDTarget| {
            let FDTarget::Path(path) = target else { return false };
            let text = path.to_string_lossy();
            let within =
                text.split_once("/instances/").and_then(|(_, rest)| rest.split('/').next());
            (text.ends_with("/trace_pipe") || text.ends_with("/trace_pipe_raw"))
                && text.contains("/tracing/")
                && within.unwrap_or_default() == self.name()
        };
        let reads = |process: &Process| {
            process.fd().is_ok_and(|files| files.flatten().any(|file| is_pipe(&file.target)))
        };
        let reader =
            self.exists().then(procfs::process::all_processes)?.ok()?.flatten().find(reads)?;
        Some(format!("{} (pid {})", reader.stat().ok()?.comm, reader.pid))
    }
}
