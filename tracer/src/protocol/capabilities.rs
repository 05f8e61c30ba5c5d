//! What the other side can do. The handshake says whether it is trace-cmd or tracer, and all that
//! follows from that is listed here.

use super::STALL_FACTOR;
use crate::format::protocol::VERSION;

#[derive(Clone, Copy)]
pub(super) struct Capabilities {
    pub(super) program: &'static str,
    /// The version of the private messages that both sides know.
    pub(super) version: Option<u32>,
    /// It announces and confirms each step in a note, and says why it gives up.
    pub(super) notes: bool,
    /// It sends a sign of life each second, so its silence means trouble.
    pub(super) beats: bool,
    /// Symbols, task names and counters travel apart from the metadata, and later metadata may
    /// replace the first. Without this, the first must be a whole file's.
    pub(super) bulk: bool,

    /// As an agent: how many times `--timeout` it gets to make progress in setting up.
    pub(super) setup_factor: u32,
    /// As an agent: the same, in closing.
    pub(super) close_factor: u32,

    /// As a host: how many times the agent's `--timeout` it may be silent.
    pub(super) silence_factor: u32,
    /// As a host: up to this many, CPUs that may yet be plugged in get a data port too.
    pub(super) spare_cpus: u32,
    /// As a host: it reads each data connection to its end, even after `Closed`.
    pub(super) reads_to_end: bool,
    /// As a host: it can take the agent's call back.
    pub(super) takes_callback: bool,
}

impl Capabilities {
    pub(super) const STOCK: Self = Self {
        program: "trace-cmd",
        version: None,
        notes: false,
        beats: false,
        bulk: false,
        // It shows no sign of life while it builds its metadata.
        setup_factor: 3,
        close_factor: 1,
        // It is silent while it syncs with each of its guests, and can be slow at it.
        silence_factor: 4,
        // It drops its whole `kvm` sync if it finds no vCPU for one of the ports.
        spare_cpus: 0,
        reads_to_end: false,
        takes_callback: false,
    };

    /// Those of a peer whose request or response has this `version`.
    pub(super) fn of(version: Option<u32>) -> Self {
        let Some(version) = version else { return Self::STOCK };
        Self {
            program: "tracer",
            version: Some(version.min(VERSION)),
            notes: true,
            beats: true,
            bulk: true,
            setup_factor: STALL_FACTOR,
            close_factor: STALL_FACTOR,
            silence_factor: 1,
            spare_cpus: 512,
            reads_to_end: true,
            takes_callback: true,
        }
    }
}
