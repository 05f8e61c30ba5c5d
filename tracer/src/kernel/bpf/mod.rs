//! Loads the embedded eBPF objects, attaches their programs and reads what they send.
//!
//! Nothing is pinned: all that is made here belongs to a file descriptor, and so leaves the kernel
//! with this process however it ends. Every error is one line that says why eBPF cannot be used.

mod iterator;
mod loader;
mod rings;
mod switch;
mod types;

use std::error::Error;
use std::io;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{Map, MapError};
use aya::programs::{KProbe, Program, ProgramError, RawTracePoint, TracePoint};
use aya_log::EbpfLogger;
use log::{Level, Log, Metadata, Record, debug};
use rustix::thread::CapabilitySet;

pub(crate) use iterator::FileIterator;
pub(crate) use loader::Loader;
pub(crate) use rings::Rings;
pub(crate) use switch::FactSource;
pub(crate) use types::{kernel_types, module_types};

use super::{starvation, system};

/// The bytes of the object that `cargo xtask build-ebpf` makes of `tracer-ebpf/src/bin/NAME.rs`.
macro_rules! embedded {
    ($name:literal) => {
        aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/bpf/", $name, ".o"))
    };
}
pub(crate) use embedded;

/// Fails if it is plain, before any work, that this process cannot use eBPF.
pub(crate) fn usable() -> Result<()> {
    FactSource::Ebpf.require()?;
    if !is_permitted() {
        bail!("eBPF needs root, or CAP_BPF and CAP_PERFMON");
    }
    Ok(())
}

/// Whether this process has the capabilities for eBPF.
pub(crate) fn is_permitted() -> bool {
    system::is_capable(CapabilitySet::SYS_ADMIN)
        || system::is_capable(CapabilitySet::BPF | CapabilitySet::PERFMON)
}

/// Where a program runs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hook<'a> {
    /// A classic tracepoint, by system and name. The program sees its record. This needs tracefs.
    Tracepoint(&'a str, &'a str),
    /// A tracepoint by name. The program sees its arguments, at a third of the cost.
    RawTracepoint(&'a str),
    /// The entry of a kernel function, or its return if the program is a `kretprobe`.
    Kprobe(&'a str),
}

/// An attached program. Dropping this detaches it.
#[must_use = "dropping a link detaches its program"]
pub(crate) struct BpfLink {
    _link: Box<dyn Send + Sync>,
}

/// An object whose maps are in the kernel. A program is loaded when it is first attached.
pub(crate) struct Object {
    ebpf: aya::Ebpf,
    logger: Option<EbpfLogger<Diagnostics>>,
}

impl Object {
    pub(crate) fn attach(&mut self, program: &str, hook: Hook<'_>) -> Result<BpfLink> {
        // Removing a probe can wait for a kernel thread on each CPU.
        match hook {
            Hook::Kprobe(_) => starvation::ensure_never()?,
            _ => starvation::ensure_none()?,
        }
        macro_rules! attach {
            ($kind:ty, $($place:expr),+) => {{
                let program: &mut $kind = self.program(program)?.try_into()?;
                if program.fd().is_err() {
                    program.load().map_err(refusal)?;
                }
                program.attach($($place),+).and_then(|id| program.take_link(id))
                    .map(|link| BpfLink { _link: Box::new(link) })
            }};
        }
        let (link, place) = match hook {
            Hook::Tracepoint(system, name) => (attach!(TracePoint, system, name), name),
            Hook::RawTracepoint(name) => (attach!(RawTracePoint, name), name),
            Hook::Kprobe(function) => (attach!(KProbe, function, 0), function),
        };
        link.map_err(|error| explain(&format!("cannot attach eBPF to {place}"), &error))
    }

    /// Takes a map, as one of the types in `aya::maps`. The programs can still be attached later.
    pub(crate) fn map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        let map = self.ebpf.take_map(name).with_context(|| format!("no eBPF map {name}"))?;
        Ok(map.try_into()?)
    }

    /// Passes on what the programs have logged, for `--verbose`. Dropping the object does so too.
    pub(crate) fn flush_log(&mut self) {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("no eBPF program {name}"))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.flush_log();
    }
}

/// Shows the programs' messages as debug messages, whatever their own level.
struct Diagnostics;

impl Log for Diagnostics {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        log::log_enabled!(Level::Debug)
    }

    fn log(&self, record: &Record<'_>) {
        debug!("eBPF {}: {}", record.target(), record.args());
    }

    fn flush(&self) {}
}

fn refusal(error: ProgramError) -> anyhow::Error {
    explain("the kernel refuses an eBPF program (--verbose shows why)", &error)
}

/// Boils an error of aya's, which may hold a whole verifier log, down to its cause.
fn explain(what: &str, error: &(dyn Error + 'static)) -> anyhow::Error {
    debug!("{what}: {error}");
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    let hint = match cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
        Some(libc::EPERM) => "; a lockdown, a security module or a container may forbid it",
        Some(libc::ENOSYS) => "; this kernel was built without it",
        Some(libc::ENOENT) => "; this kernel lacks it, or its module is not loaded",
        _ => "",
    };
    anyhow!("{what}: {}{hint}", cause.to_string().lines().next().unwrap_or_default())
}
