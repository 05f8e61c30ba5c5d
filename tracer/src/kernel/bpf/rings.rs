//! Reads the records that programs send through `tracer_ebpf::Rings`: one ring for each CPU.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use aya::maps::perf::{PerfEvent, PerfEventArrayBuffer};
use aya::maps::{MapData, PerCpuArray, PerfEventArray};
use bytemuck::Pod;
use rustix::event::epoll;
use rustix::thread::CapabilitySet;

use super::{Object, explain};
use crate::base::ids::Cpu;
use crate::kernel::sched::online_cpus;
use crate::kernel::{starvation, system};

const PERF_CLOSED: &str = "set kernel.perf_event_paranoid to 2, or grant CAP_SYS_ADMIN";

/// Debian and Ubuntu have levels above 2, at which `CAP_PERFMON` does not count.
fn is_perf_closed() -> bool {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    level.trim().parse().is_ok_and(|level: i32| level > 2)
        && !system::is_capable(CapabilitySet::SYS_ADMIN)
}

/// The rings of one object. As a file descriptor, it polls as readable when records arrive.
pub(crate) struct Rings<T> {
    array: PerfEventArray<MapData>,
    pages: usize,
    rings: BTreeMap<Cpu, PerfEventArrayBuffer<MapData>>,
    drops: PerCpuArray<MapData, u64>,
    /// Each CPU's `drops` at the last drain.
    known_drops: Vec<u64>,
    ready: OwnedFd,
    record: PhantomData<T>,
}

impl Object {
    /// Gives each online CPU a ring in the map `name`, with room for at least `records` records.
    /// Do this before attaching a program that sends, or its first records count as dropped.
    pub(crate) fn rings<T: Pod>(&mut self, name: &str, records: usize) -> Result<Rings<T>> {
        starvation::ensure_none()?;
        // The kernel puts 12 bytes before a record and pads the whole to a multiple of 8.
        let bytes = (records + 1) * (size_of::<T>() + 12).next_multiple_of(8);
        let pages = bytes.div_ceil(rustix::param::page_size()).next_power_of_two();
        let mut rings = Rings {
            array: self.map(name)?,
            pages,
            rings: BTreeMap::new(),
            drops: self.map("DROPS")?,
            known_drops: Vec::new(),
            ready: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            record: PhantomData,
        };
        for cpu in online_cpus().context("cannot list the online CPUs")? {
            rings.open(cpu)?;
        }
        Ok(rings)
    }
}

impl<T: Pod> Rings<T> {
    /// Gives `cpu` a new ring, and returns the one that it had.
    fn open(&mut self, cpu: Cpu) -> Result<Option<PerfEventArrayBuffer<MapData>>> {
        let ring = self.array.open(cpu.0, Some(self.pages)).map_err(|error| {
            let error = explain(&format!("cannot make an eBPF ring for CPU {cpu}"), &error);
            if is_perf_closed() { anyhow!("{error}; {PERF_CLOSED}") } else { error }
        })?;
        epoll::add(&self.ready, &ring, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(self.rings.insert(cpu, ring))
    }

    /// Takes all the records that are there, without waiting. They are in order within each CPU.
    pub(crate) fn drain(&mut self) -> Vec<T> {
        let drops = self.drops.get(&0, 0).map(|drops| drops.to_vec()).unwrap_or_default();
        let has_dropped = |cpu: &Cpu| {
            drops[cpu.index()] > self.known_drops.get(cpu.index()).copied().unwrap_or(0)
        };
        let mut dead: Vec<Cpu> = (0..drops.len() as u32).map(Cpu).filter(has_dropped).collect();
        self.known_drops = drops;
        let mut records = Vec::new();
        for (cpu, ring) in &mut self.rings {
            let before = records.len();
            take_all(ring, &mut records);
            dead.retain(|other| other != cpu || records.len() == before);
        }
        // A CPU that drops records although its ring is not full has come online since: it has
        // no ring, or one that died when it went offline.
        for cpu in dead {
            match self.open(cpu) {
                Ok(old) => old.into_iter().for_each(|mut old| take_all(&mut old, &mut records)),
                Err(error) => log::debug!("{error:#}"),
            }
        }
        records
    }

    /// How many records have found no room so far, on all CPUs together.
    pub(crate) fn dropped(&self) -> Result<u64> {
        Ok(self.drops.get(&0, 0).context("cannot read the count of dropped records")?.iter().sum())
    }
}

fn take_all<T: Pod>(ring: &mut PerfEventArrayBuffer<MapData>, records: &mut Vec<T>) {
    ring.for_each(|event| {
        // A record that wraps around the end of its ring comes in two parts.
        let PerfEvent::Sample { head, tail } = event else { return };
        let mut record = T::zeroed();
        let bytes = bytemuck::bytes_of_mut(&mut record);
        let (front, back) = bytes.split_at_mut(head.len().min(size_of::<T>()));
        if let Some(tail) = tail.get(..back.len()) {
            front.copy_from_slice(&head[..front.len()]);
            back.copy_from_slice(tail);
            records.push(record);
        }
    });
}

impl<T> AsFd for Rings<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
