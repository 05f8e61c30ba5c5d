//! Reads the records that programs send through `tracer_ebpf::Rings`: one ring for each CPU.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use aya::maps::perf::{PerfEvent, PerfEventArrayBuffer};
use aya::maps::{MapData, PerCpuArray, PerfEventArray};
use bytemuck::Pod;
use rustix::event::epoll;
use rustix::thread::CapabilitySet;

use super::{Object, explain};

const PERF_CLOSED: &str = "set kernel.perf_event_paranoid to 2, or grant CAP_SYS_ADMIN";

/// Debian and Ubuntu have levels above 2, at which `CAP_PERFMON` does not count.
fn is_perf_closed() -> bool {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let held = rustix::thread::capabilities(None);
    level.trim().parse().is_ok_and(|level: i32| level > 2)
        && !held.is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// The rings of one object. As a file descriptor, it polls as readable when records arrive.
pub(crate) struct Rings<T> {
    rings: Vec<PerfEventArrayBuffer<MapData>>,
    drops: PerCpuArray<MapData, u64>,
    ready: OwnedFd,
    record: PhantomData<T>,
}

impl Object {
    /// Gives each online CPU a ring in the map `name`, with room for at least `records` records.
    /// Do this before attaching a program that sends, or its first records count as dropped.
    pub(crate) fn rings<T: Pod>(&mut self, name: &str, records: usize) -> Result<Rings<T>> {
        // The kernel puts 12 bytes before a record and pads the whole to a multiple of 8.
        let bytes = (records + 1) * (size_of::<T>() + 12).next_multiple_of(8);
        let pages = bytes.div_ceil(rustix::param::page_size()).next_power_of_two();
        let mut array: PerfEventArray<MapData> = self.map(name)?;
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error);
        let mut rings = Vec::new();
        for cpu in cpus.context("cannot list the online CPUs")? {
            let ring = array.open(cpu, Some(pages)).map_err(|error| {
                let error = explain(&format!("cannot make an eBPF ring for CPU {cpu}"), &error);
                if is_perf_closed() { anyhow!("{error}; {PERF_CLOSED}") } else { error }
            })?;
            epoll::add(&ready, &ring, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            rings.push(ring);
        }
        Ok(Rings { rings, drops: self.map("DROPS")?, ready, record: PhantomData })
    }
}

impl<T: Pod> Rings<T> {
    /// Takes all the records that are there, without waiting. They are in order within each CPU.
    pub(crate) fn drain(&mut self) -> Vec<T> {
        let mut records = Vec::new();
        for ring in &mut self.rings {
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
        records
    }

    /// How many records have found no room so far, on all CPUs together.
    pub(crate) fn dropped(&self) -> Result<u64> {
        Ok(self.drops.get(&0, 0).context("cannot read the count of dropped records")?.iter().sum())
    }
}

impl<T> AsFd for Rings<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
