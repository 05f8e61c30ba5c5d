//! What one machine calls its tasks and its addresses.

use std::cell::{Cell, OnceCell};

use foldhash::HashMap;

use crate::base::ids::Pid;
use crate::format::btf::{Btf, Prototypes};
use crate::format::dat::Block;
use crate::format::print::Kernel;
use crate::format::print::out::{Out, Snippet};
use crate::format::tables::Symbol;
use crate::timeline::Machine;

/// Enough for the functions that a busy kernel runs, and small enough for a CPU's cache.
const RECENT_BITS: u32 = 13;
/// The kernel's own `PID_MAX_LIMIT`.
const MOST_TASKS: usize = 1 << 22;

pub(super) struct MachineNames<'a> {
    pub(super) machine: &'a Machine,
    /// The start of a line for each task that has a name.
    columns: HashMap<Pid, TaskColumn>,
    /// How often those have changed.
    pub(super) changes: u64,
    /// Those that events have given, until somebody takes them.
    pub(super) taught: Vec<(Pid, Box<[u8]>)>,
    narrow: bool,
    /// Addresses that were looked up, each at a place that its hash gives.
    recent: Vec<Cell<Option<Lookup<'a>>>>,
    prototypes: OnceCell<Option<Prototypes>>,
}

type Lookup<'a> = (u64, Option<Symbol<'a>>);

struct TaskColumn {
    name: Box<[u8]>,
    column: Snippet,
}

impl<'a> MachineNames<'a> {
    pub(super) fn new(machine: &'a Machine, narrow: bool) -> Self {
        let recent = vec![Cell::new(None); 1 << RECENT_BITS];
        let mut names = Self {
            machine,
            columns: HashMap::default(),
            changes: 0,
            taught: Vec::new(),
            narrow,
            recent,
            prototypes: OnceCell::new(),
        };
        names.insert(Pid(0), b"<idle>");
        machine.tasks().iter().for_each(|(pid, name)| names.rename(*pid, name));
        names
    }

    pub(super) fn rename(&mut self, pid: Pid, name: &[u8]) {
        if pid != Pid(0) && self.columns.len() < MOST_TASKS {
            self.insert(pid, name);
        }
    }

    fn insert(&mut self, pid: Pid, name: &[u8]) {
        self.changes += 1;
        let mut column = Vec::new();
        self.put_column(name, pid, &mut column);
        self.columns.insert(pid, TaskColumn { name: name.into(), column: Snippet::new(column) });
    }

    /// Names a task that has no name yet.
    #[inline]
    pub(super) fn suggest(&mut self, pid: Pid, name: &[u8]) {
        if self.would_learn(pid) {
            self.insert(pid, name);
            self.taught.push((pid, name.into()));
        }
    }

    #[inline]
    pub(super) fn would_learn(&self, pid: Pid) -> bool {
        !self.columns.contains_key(&pid) && self.columns.len() < MOST_TASKS
    }

    pub(super) fn task(&self, pid: Pid) -> Option<&[u8]> {
        self.columns.get(&pid).map(|task| &*task.name)
    }

    /// Appends the name of the task `pid`, and the number `shown`.
    #[inline]
    pub(super) fn put_task(&self, pid: Pid, shown: Pid, out: &mut Vec<u8>) {
        match self.columns.get(&pid) {
            Some(task) if shown == pid => out.put_snippet(&task.column),
            _ => self.put_column(self.task(pid).unwrap_or(b"<...>"), shown, out),
        }
    }

    fn put_column(&self, name: &[u8], pid: Pid, out: &mut Vec<u8>) {
        let (name, width) = if self.narrow { (&name[..name.len().min(8)], 8) } else { (name, 16) };
        out.put_repeated(b' ', usize::saturating_sub(width, name.len()));
        out.put(name);
        out.push(b'-');
        let end = out.len() + 5;
        out.put_signed(pid.0.into());
        out.put_repeated(b' ', end.saturating_sub(out.len()));
    }

    /// `None` if the file has no BTF that can be read.
    pub(super) fn prototypes(&self) -> Option<&Prototypes> {
        let read = || Btf::parse(self.machine.block(Block::Btf), None).ok().map(Prototypes::new);
        self.prototypes.get_or_init(read).as_ref()
    }

    #[inline]
    pub(super) fn find(&self, address: u64) -> Option<Symbol<'a>> {
        let place = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS);
        let recent = &self.recent[place as usize];
        match recent.get() {
            Some((known, symbol)) if known == address => symbol,
            _ => {
                let symbol = self.machine.symbol(address);
                recent.set(Some((address, symbol)));
                symbol
            }
        }
    }
}

impl Kernel for MachineNames<'_> {
    fn long_size(&self) -> usize {
        self.machine.layout().long_size
    }

    fn symbol(&self, address: u64) -> Option<Symbol<'_>> {
        self.find(address)
    }

    fn string(&self, address: u64) -> Option<&[u8]> {
        self.machine.strings().get(&address).map(Vec::as_slice)
    }
}
