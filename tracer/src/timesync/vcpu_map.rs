//! Which host thread runs each CPU of one guest. The agent visits its CPUs in turn, which wakes even
//! idle vCPUs, while a [`VmmSearch`] watches.

use anyhow::Result;
use log::debug;

use super::choice::SyncProtocol;
use super::locate::{MappedVcpu, VmmSearch};
use super::methods::cpuid;
use super::peer::SyncPeer;
use super::{Outcome, Reading, Setup};
use crate::base::ids::{Cpu, Pid};
use crate::kernel::bpf::FactSource;
use crate::kernel::probes::Attached;

/// Whether the agent has been on a CPU.
#[derive(Clone, Copy)]
pub(super) enum Visit {
    NotYet,
    Made(Reading),
    /// It is online, but a cpuset or a real-time task kept the agent off it. Later rounds try again.
    Refused,
}

pub(super) struct VcpuMap {
    pub(super) vmm: Option<Pid>,
    /// How many vCPUs the VM has.
    vcpus: Option<usize>,
    /// By guest CPU.
    pub(super) cpus: Vec<MappedVcpu>,
    /// By guest CPU.
    pub(super) visits: Vec<Visit>,
    has_searched: bool,
    /// Programs that have done their work. Detaching is slow, so it is put off until the
    /// recording has begun.
    pub(super) spent: Vec<Attached>,
}

impl VcpuMap {
    pub(super) fn new(cpus: usize) -> Self {
        Self {
            vmm: None,
            vcpus: None,
            cpus: vec![MappedVcpu::default(); cpus],
            visits: vec![Visit::NotYet; cpus],
            has_searched: false,
            spent: Vec::new(),
        }
    }

    pub(super) fn thread(&self, cpu: Cpu) -> Option<Pid> {
        self.cpus[cpu.index()].thread.map(|(thread, _)| thread)
    }

    /// The CPUs that the agent has not been sent to. They were offline, or not plugged in.
    pub(super) fn unvisited(&self) -> Vec<Cpu> {
        let cpus = (0..).map(Cpu).zip(&self.visits);
        cpus.filter(|(_, visit)| matches!(visit, Visit::NotYet)).map(|(cpu, _)| cpu).collect()
    }

    /// Visits each online CPU that is new, and finds its thread. Gives which CPUs are online.
    /// Without an agent that answers, it takes what the host knows by itself.
    pub(super) fn update(
        &mut self,
        peer: Option<&mut SyncPeer>,
        setup: &Setup,
    ) -> Result<Vec<bool>> {
        let Some(peer) = peer else {
            self.search(None, &[], setup)?;
            return Ok(Vec::new());
        };
        match peer.online(self.cpus.len()) {
            Ok(online) => {
                let mut new = self.unvisited();
                new.retain(|cpu| online[cpu.index()]);
                self.search(Some(peer), &new, setup)?;
                Ok(online)
            }
            Err(error) => self.search(None, &[], setup).and(Err(error)),
        }
    }

    fn search(&mut self, peer: Option<&mut SyncPeer>, new: &[Cpu], setup: &Setup) -> Result<()> {
        if self.has_searched && new.is_empty() {
            return Ok(());
        }
        self.has_searched = true;
        // Their vCPUs were guessed from the order of the ids, which a new vCPU can upset.
        for cpu in self.unvisited() {
            self.cpus[cpu.index()] = MappedVcpu::default();
        }
        let marks = match &peer {
            Some(peer) if peer.protocol == SyncProtocol::Own => cpuid::prepare(peer).ok(),
            _ => None,
        };
        let route = peer.as_ref().map(|peer| peer.wire.route());
        let mut search = VmmSearch::begin(&setup.probes, route, self.vmm, marks.is_some());
        let mut visited = Ok(());
        if let Some(peer) = peer {
            let visit = |&cpu| self.visit(peer, cpu, &mut search, marks.is_some(), &setup.name);
            visited = new.iter().try_for_each(visit);
        }
        self.vmm = search.settle(&setup.name, setup.vmm);
        self.vcpus = search.complete(&mut self.cpus).filter(|&count| count > 0);
        self.spent.extend(marks.into_iter().chain(search.end()));
        visited
    }

    /// With `marks`, a marked `cpuid` names the thread.
    fn visit(
        &mut self,
        peer: &mut SyncPeer,
        cpu: Cpu,
        search: &mut VmmSearch,
        marks: bool,
        name: &str,
    ) -> Result<()> {
        let index = cpu.index();
        // A stock agent counts the CPUs that could be plugged in, and would sync each.
        if peer.protocol != SyncProtocol::Own
            && search.vcpu_count().is_some_and(|count| index >= count)
        {
            return Ok(());
        }
        let (id, reading) = peer.visit(cpu)?;
        self.cpus[index].id = id;
        let Some(reading) = reading else {
            debug!("{name}: the agent cannot run on CPU {cpu}");
            self.visits[index] = Visit::Refused;
            return Ok(());
        };
        self.visits[index] = Visit::Made(reading);
        search.look();
        if marks {
            match cpuid::identify(peer) {
                Ok((thread, process)) => {
                    debug!(
                        "{name}: guest CPU {cpu} is thread {thread} of process {process}, by cpuid"
                    );
                    self.cpus[index].thread = Some((thread, FactSource::Ebpf));
                    search.vmm = Some(process);
                }
                Err(error) => debug!("{name}: CPU {cpu}: {error:#}"),
            }
        }
        Ok(())
    }

    /// An outcome that has the map, and no sync.
    pub(super) fn outcome(&self) -> Outcome {
        let cpus = self.cpus.len();
        let visited = cpus - self.unvisited().len();
        let sources = self.cpus.iter().filter_map(|place| Some(place.thread?.1));
        Outcome {
            threads: (0..cpus as u32).map(|cpu| self.thread(Cpu(cpu))).collect(),
            vcpus: self.vcpus.unwrap_or(if visited > 0 { visited } else { cpus }),
            mapped_by: sources.max_by_key(|&source| source as u8).map(FactSource::name),
            ..Outcome::default()
        }
    }
}
