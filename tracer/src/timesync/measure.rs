//! One observation of one guest CPU's clock, by each method and in each protocol.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use log::debug;

use super::locate::Place;
use super::own::host as own;
use super::wire::Wire;
use super::{KVM, OWN, PTP, Reading, stock};
use crate::base::clock::Clock;
use crate::base::ids::{Cpu, Pid, VcpuId};
use crate::format::private::sync::Method;
use crate::kernel::clock::Reader;
use crate::kernel::kvm;
use crate::kernel::kvm::GuestTsc;
use crate::kernel::probes::{Attached, Hooks, Probes};
use crate::timesync::estimate::{Fact, Model, Observation, observe, tighten};

/// Probes in an exchange. Only the quickest count, and more seldom bring a quicker one.
const PROBES: usize = 32;
/// Round trips vary more than exits do, so `ptp` takes up to this many, while it has time.
const PTP_PROBES: usize = 12 * PROBES;
const PTP_TIME: Duration = Duration::from_millis(750);
/// Round trips of stock `kvm` when they have to stand in for `ptp`.
const KVM_TRIPS: usize = 16;
/// An exchange comes to nothing if the clock jumps in the middle of it, or a ring was full.
const TRIES: usize = 3;

/// The protocol that the agent speaks.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Dialect {
    Own,
    Kvm,
    Ptp,
}

/// An observation, and how it came about.
pub(super) struct Measurement {
    pub(super) seen: Observation,
    pub(super) probes: usize,
    /// The vCPU's thread, if the probes have shown it.
    pub(super) thread: Option<Pid>,
}

/// The agent, and our own clock to hold against its.
pub(super) struct Agent {
    pub(super) wire: Wire,
    pub(super) dialect: Dialect,
    pub(super) reader: Reader,
    probes: Arc<Probes>,
}

impl Agent {
    pub(super) fn new(
        wire: Wire,
        protocol: &str,
        clock: &Clock,
        probes: &Arc<Probes>,
    ) -> Result<Self> {
        let dialect = match protocol {
            OWN => Dialect::Own,
            KVM => Dialect::Kvm,
            PTP => Dialect::Ptp,
            _ => bail!("the agent chose the unknown sync protocol \"{}\"", protocol.escape_debug()),
        };
        Ok(Self { wire, dialect, reader: Reader::open(clock)?, probes: Arc::clone(probes) })
    }

    /// For each CPU, whether it is online. A stock agent does not tell.
    pub(super) fn online(&mut self, cpus: usize) -> Result<Vec<bool>> {
        match self.dialect {
            Dialect::Own => own::online(&mut self.wire, cpus),
            Dialect::Kvm | Dialect::Ptp => Ok(vec![true; cpus]),
        }
    }

    /// Has the agent run on `cpu`, and gives its APIC id if the agent tells, and a reading if it can.
    pub(super) fn visit(&mut self, cpu: Cpu) -> Result<(Option<VcpuId>, Option<Reading>)> {
        let (wire, reader) = (&mut self.wire, &mut self.reader);
        match self.dialect {
            Dialect::Own => own::visit(wire, reader, cpu),
            Dialect::Kvm => Ok((None, Some(stock::kvm_exchange(wire, reader, cpu)?))),
            Dialect::Ptp => Ok((None, Some(stock::ptp_exchange(wire, reader, cpu)?))),
        }
    }

    /// The thread and the process that run the CPU which was last visited.
    pub(super) fn identify(&mut self) -> Result<(Pid, Pid)> {
        let marks = own::marks(&mut self.wire, &mut self.reader, &self.probes, 2)?;
        Ok((marks.thread, marks.process))
    }

    /// Gets both sides ready for `method`, which works for as long as the result is kept.
    pub(super) fn prepare(&mut self, method: Method) -> Result<Vec<Attached>> {
        let probes = &self.probes;
        let optional = |hooks: Hooks| probes.attach(hooks).inspect_err(|e| debug!("{e:#}")).ok();
        let mut attached = Vec::new();
        match method {
            Method::Cpuid => attached.push(probes.attach(Hooks::Marks)?),
            Method::Vsock => {
                own::require_vsock(&self.wire)?;
                attached.push(probes.attach(Hooks::PacketsIn)?);
                attached.push(probes.attach(Hooks::PacketsOut)?);
                own::prepare_stamps(&mut self.wire)?;
                attached.extend(optional(Hooks::DeviceWrites));
            }
            Method::Kvm | Method::Ptp | Method::Derived => {}
        }
        attached.extend(optional(Hooks::Hiatuses));
        Ok(attached)
    }

    /// Estimates the offset of `cpu`, whose thread may be known. `None` if it is out of reach.
    pub(super) fn measure(
        &mut self,
        method: Method,
        cpu: Cpu,
        thread: Option<Pid>,
        model: &Model,
    ) -> Result<Option<Measurement>> {
        let Some(mut reading) = self.visit(cpu)?.1 else { return Ok(None) };
        match self.dialect {
            Dialect::Ptp => return reading.measurement(stock::STOCK_PROBES, model).map(Some),
            // The guest's rate is not known, so one trip has to do by itself.
            Dialect::Kvm => {
                for _ in 1..KVM_TRIPS {
                    let next = stock::kvm_exchange(&mut self.wire, &mut self.reader, cpu)?;
                    reading = std::cmp::min_by_key(reading, next, |it| it.host.width());
                }
                return reading.measurement(KVM_TRIPS, model).map(Some);
            }
            Dialect::Own => {}
        }
        let mut result = self.exchange(method, thread, model);
        for _ in 1..TRIES {
            match &result {
                Err(error) if !self.wire.is_broken() => debug!("CPU {cpu}: {error:#}; once more"),
                _ => break,
            }
            if self.visit(cpu)?.1.is_none() {
                return Ok(None);
            }
            result = self.exchange(method, thread, model);
        }
        result.map(Some)
    }

    fn exchange(
        &mut self,
        method: Method,
        thread: Option<Pid>,
        model: &Model,
    ) -> Result<Measurement> {
        let (wire, reader) = (&mut self.wire, &mut self.reader);
        let mut probes = PROBES;
        let (seen, thread) = match method {
            Method::Cpuid => {
                let marks = own::marks(wire, reader, &self.probes, PROBES)?;
                (observe(&marks.facts, model), Some(marks.thread))
            }
            Method::Vsock => {
                let stamps = own::vsock(wire, reader, &self.probes, thread, PROBES)?;
                debug!(
                    "{} doorbells, {} exits for devices",
                    stamps.rings.len(),
                    stamps.exits.len()
                );
                (tighten(&stamps.facts, &stamps.rings, &stamps.exits, model), None)
            }
            Method::Ptp | Method::Kvm | Method::Derived => {
                let (started, mut facts) = (Instant::now(), own::ptp(wire, reader, PROBES)?);
                while probes < PTP_PROBES && started.elapsed() < PTP_TIME {
                    facts.extend(own::ptp(wire, reader, PROBES)?);
                    probes += PROBES;
                }
                (observe(&facts, model), None)
            }
        };
        let seen = seen.context("the guest's times contradict each other")?;
        Ok(Measurement { seen, probes, thread })
    }
}

impl Reading {
    pub(super) fn measurement(self, probes: usize, model: &Model) -> Result<Measurement> {
        let seen = observe(&Fact::guest_inside(self.guest, self.host), model);
        Ok(Measurement { seen: seen.context("the guest's time is absurd")?, probes, thread: None })
    }

    /// Whether a vCPU with this TSC can have given the reading.
    pub(super) fn fits(self, tsc: GuestTsc) -> bool {
        (tsc.at(self.host.from)..=tsc.at(self.host.to)).contains(&self.guest)
    }
}

/// A vCPU's TSC as KVM holds it.
pub(super) struct Exact {
    pub(super) tsc: GuestTsc,
    /// The values that it has taken since the last look, with times on `CLOCK_MONOTONIC`.
    pub(super) changes: Vec<(u64, GuestTsc)>,
    pub(super) source: &'static str,
}

/// KVM's own offsets, for one round.
pub(super) struct Offsets<'a> {
    probes: &'a Probes,
    vmm: Option<Pid>,
    debugfs: OnceCell<Result<Vec<kvm::Vcpu>>>,
}

impl<'a> Offsets<'a> {
    pub(super) fn new(probes: &'a Probes, vmm: Option<Pid>) -> Self {
        Self { probes, vmm, debugfs: OnceCell::new() }
    }

    pub(super) fn of(&self, place: Place) -> Result<Exact> {
        if let Some((vcpu, changes)) = place.thread.and_then(|it| self.probes.follow(it.0)) {
            let source = if vcpu.read { "kvm_read_l1_tsc" } else { "kvm_entry" };
            return Ok(Exact { tsc: vcpu.tsc, changes, source });
        }
        let vmm = self.vmm.context("the guest is not among this host's VMs")?;
        let vcpus = self.debugfs.get_or_init(|| kvm::debugfs_vcpus(vmm)).as_ref();
        let vcpus =
            vcpus.map_err(|error| anyhow!("eBPF has not seen KVM's offset, and {error:#}"))?;
        let tsc = vcpus.iter().find(|vcpu| Some(vcpu.id) == place.id).and_then(|vcpu| vcpu.tsc);
        let tsc = tsc.context("debugfs has no TSC offset for one of the vCPUs")?;
        Ok(Exact {
            tsc: GuestTsc::new(tsc.offset, tsc.ratio),
            changes: Vec::new(),
            source: "debugfs",
        })
    }
}
