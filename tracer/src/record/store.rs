//! Where a recording goes as it arrives: to the spool, or to somebody who is watching.

use std::fmt::Display;
use std::io;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::base::clock::Clock;
use crate::base::ids::{Cpu, MachineIndex};
use crate::capture::Sink;
use crate::format::dat::{FileOption, Head};
use crate::kernel::tracefs::Stats;

/// The host comes first in a recording. The guests follow in the order of their `-A`.
pub(super) const HOST: MachineIndex = MachineIndex(0);

/// One ring buffer of a machine.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct BufferInfo {
    /// Empty for the top level.
    pub(crate) name: String,
    pub(crate) clock: Clock,
    pub(crate) page_size: u32,
}

/// A group of a file's options, which is replaced as a whole.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum OptionGroup {
    Stats,
    Containers,
    Vms,
    Recording,
    AddressMaps,
    /// In a guest's file: its `TIME_SHIFT`, and the bounds.
    Sync,
    /// In the host's file: one guest's vCPU map.
    Guest(MachineIndex),
}

/// Anything of a machine but its events. Only `Names` adds to what came before.
pub(crate) enum StorePart {
    /// Without symbols and task names.
    Head(Box<Head>, Vec<BufferInfo>),
    /// As [`crate::capture::packed_symbols`] gives them.
    Symbols(Arc<[u8]>),
    /// Lines of `saved_cmdlines`.
    Names(Vec<u8>),
    Options(OptionGroup, Vec<FileOption>),
    /// What the summary says about a guest's map and sync.
    Remark(String),
    /// What a latency tracer has written to the buffer of this number.
    Report(usize, Vec<u8>),
}

pub(crate) trait Store: Send + Sync {
    fn put(&self, machine: MachineIndex, part: StorePart) -> io::Result<()>;

    /// Takes one CPU's sub-buffers, of `page_size` bytes each.
    fn sink(
        &self,
        machine: MachineIndex,
        buffer: usize,
        cpu: Cpu,
        page_size: usize,
    ) -> io::Result<Box<dyn Sink>>;

    /// Fails if `bytes` more of events would not fit, or if the recording should stop while the
    /// events in the rings still do.
    fn ensure_room(&self, _bytes: u64) -> io::Result<()> {
        Ok(())
    }
}

/// One machine's part of a store. A store that fails is no machine's fault and ends the whole
/// recording, so its first error is kept where all can see it.
#[derive(Clone)]
pub(super) struct MachineStore {
    store: Arc<dyn Store>,
    pub(super) machine: MachineIndex,
    failure: Arc<OnceLock<String>>,
}

impl MachineStore {
    pub(super) fn of_host(store: Arc<dyn Store>) -> Self {
        Self { store, machine: HOST, failure: Arc::default() }
    }

    pub(super) fn of(&self, machine: MachineIndex) -> Self {
        Self { machine, ..self.clone() }
    }

    pub(super) fn put(&self, part: StorePart) {
        self.store.put(self.machine, part).unwrap_or_else(|error| self.fail(error));
    }

    pub(super) fn sink(
        &self,
        buffer: usize,
        cpu: Cpu,
        page_size: usize,
    ) -> io::Result<Box<dyn Sink>> {
        self.store.sink(self.machine, buffer, cpu, page_size)
    }

    pub(super) fn ensure_room(&self, bytes: u64) -> io::Result<()> {
        self.store.ensure_room(bytes)
    }

    /// How many bytes of events would fit, to within a half.
    pub(super) fn room(&self) -> u64 {
        let mut sizes = (20..=40).rev().map(|bits| 1 << bits);
        sizes.find(|&bytes| self.ensure_room(bytes).is_ok()).unwrap_or(0)
    }

    /// To be called often while the recording runs.
    pub(super) fn watch_room(&self) {
        self.ensure_room(0).unwrap_or_else(|error| self.fail(error));
    }

    /// Stores each buffer's counters, as trace-cmd lays them out.
    pub(super) fn put_stats<'a>(&self, buffers: impl IntoIterator<Item = (&'a str, &'a [Stats])>) {
        let mut texts = Vec::new();
        for (name, cpus) in buffers {
            if !name.is_empty() {
                texts.push(format!("\nBuffer: {name}\n\n"));
            }
            texts.extend(
                cpus.iter().enumerate().map(|(cpu, stats)| format!("CPU: {cpu}\n{}", stats.0)),
            );
        }
        self.put(StorePart::Options(
            OptionGroup::Stats,
            texts.into_iter().map(FileOption::CpuStat).collect(),
        ));
    }

    pub(super) fn fail(&self, error: impl Display) {
        self.failure.get_or_init(|| format!("cannot store the trace: {error}"));
    }

    pub(super) fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }
}
