//! The user-space half of the `stalls` programs: how long the threads of VMMs are kept from running.

mod accounts;
mod layout;

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, IterableMap, MapData, PerCpuArray, Queue};
use bytemuck::Zeroable;
use tracer_common::stalls::{
    CpuTurns, FRAMES, MOST_STACKS, MOST_THREADS, Settings, SleepChange, Thread,
};

pub(crate) use accounts::Accounts;

use super::bpf::{self, BpfLink, Hook, Loader, Rings, embedded};
use super::stacks::SHORTEST_SLEEP;
use super::system;
use crate::base::ids::{Cpu, Pid, index};

/// Records for each CPU.
const RING_RECORDS: usize = 500;
/// So many free slots are added whenever the kernel has less than half as many left.
const SPARE_SLOTS: u32 = 512;
const BPF_NOEXIST: u64 = 1;

/// These records as aya takes them.
type ThreadWords = [u64; size_of::<Thread>() / 8];
type TurnWords = [u64; size_of::<CpuTurns>() / 8];

index! {
    /// The position of a thread's account.
    Slot(u32)
}

/// What the programs find out beside each thread's times.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Extra {
    /// Where threads sleep, which a recording needs.
    Sleeps,
    /// Behind whom they wait, which a recording would show by itself.
    Culprits,
}

/// The programs, while they are attached.
pub(crate) struct StallProbes {
    _links: [BpfLink; 2],
    pub(crate) accounts: Accounts,
    slots: HashMap<MapData, u32, u32>,
    free_slots: Queue<MapData, u32>,
    /// The slots from here on have never been offered to the kernel.
    offered: u32,
    stacks: HashMap<MapData, u64, [u64; FRAMES]>,
    turns: PerCpuArray<MapData, TurnWords>,
    sleep_changes: Option<Rings<SleepChange>>,
}

impl StallProbes {
    pub(crate) fn start(threshold: Duration, extra: Extra) -> Result<Self> {
        bpf::usable()?;
        ensure!(system::has_global_pids(), "eBPF gives the pids of another pid namespace");
        let has_sleeps = extra == Extra::Sleeps;
        let settings = Settings {
            threshold: threshold.as_nanos() as u64,
            shortest_sleep: if has_sleeps { SHORTEST_SLEEP.as_nanos() as u64 } else { 0 },
            ..layout::look_up()?
        };
        let loader = Loader::new(embedded!("stalls")).lru_map("STACKS", MOST_STACKS);
        let mut object = loader.global("SETTINGS", &settings).load()?;
        let sleep_changes =
            has_sleeps.then(|| object.rings("SLEEP_CHANGES", RING_RECORDS)).transpose()?;
        let links = [
            object.attach("stalls_woken", Hook::RawTracepoint("sched_wakeup"))?,
            object.attach("stalls_switched", Hook::RawTracepoint("sched_switch"))?,
        ];
        let threads: Array<MapData, ThreadWords> = object.map("THREADS")?;
        let mut probes = Self {
            _links: links,
            accounts: Accounts::map(threads.map().fd().as_fd())
                .context("cannot map an eBPF map")?,
            slots: object.map("SLOTS")?,
            free_slots: object.map("FREE_SLOTS")?,
            offered: 0,
            stacks: object.map("STACKS")?,
            turns: object.map("TURNS")?,
            sleep_changes,
        };
        probes.keep_supplied(0);
        Ok(probes)
    }

    /// Every slot that may be in use.
    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        Slot::all(self.offered as usize)
    }

    /// `free` is how many of those are not. Returns false if a new thread would find none.
    pub(crate) fn keep_supplied(&mut self, free: u32) -> bool {
        if free < SPARE_SLOTS / 2 {
            let added = self.offered..(self.offered + SPARE_SLOTS).min(MOST_THREADS);
            self.offered = added.end;
            added.clone().for_each(|slot| self.offer(Slot(slot)));
            return free > 0 || !added.is_empty();
        }
        true
    }

    fn offer(&mut self, slot: Slot) {
        // The queue has room for all slots.
        let _ = self.free_slots.push(slot.0, 0);
    }

    /// For the slot of a thread that has ended.
    pub(crate) fn release(&mut self, slot: Slot) {
        self.accounts.clear(slot);
        self.offer(slot);
    }

    /// A thread's slot. The kernel gives it one only when it next sleeps or wakes.
    pub(crate) fn slot_of(&mut self, process: Pid, thread: Pid) -> Option<Slot> {
        let (pid, tid) = (process.0 as u32, thread.0 as u32);
        if let Ok(slot) = self.slots.get(&tid, 0) {
            return Some(Slot(slot));
        }
        let slot = Slot(self.free_slots.pop(0).ok().or_else(|| {
            self.keep_supplied(0);
            self.free_slots.pop(0).ok()
        })?);
        self.accounts.overwrite(slot, Thread { version: 2, tid, pid, ..Thread::zeroed() });
        if self.slots.insert(tid, slot.0, BPF_NOEXIST).is_ok() {
            return Some(slot);
        }
        self.release(slot);
        self.slots.get(&tid, 0).ok().map(Slot)
    }

    /// Takes back the slot of a thread that had ended before it got that.
    pub(crate) fn withdraw(&mut self, thread: Pid, slot: Slot) {
        if self.slots.remove(&(thread.0 as u32)).is_ok() {
            self.release(slot);
        }
    }

    /// Those since the last call. They are in order within each CPU only.
    pub(crate) fn sleep_changes(&mut self) -> Vec<SleepChange> {
        self.sleep_changes.as_mut().map(Rings::drain).unwrap_or_default()
    }

    /// The return addresses of a sleep's stack, the innermost first.
    pub(crate) fn stack(&self, key: u64) -> Vec<u64> {
        let frames = self.stacks.get(&key, 0).into_iter().flatten();
        frames.take_while(|&address| address != 0).collect()
    }

    /// With [`Extra::Culprits`], the thread that a CPU runs.
    pub(crate) fn running_on(&self, cpu: Cpu) -> Option<Pid> {
        let turns: CpuTurns = bytemuck::cast(*self.turns.get(&0, 0).ok()?.get(cpu.index())?);
        (turns.tid != 0).then_some(Pid(turns.tid as i32))
    }
}
