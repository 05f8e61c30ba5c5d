//! The agent, as the host's half of the sync sees it: tracer's, or trace-cmd's in either protocol.

use std::sync::Arc;

use anyhow::Result;
use log::debug;

use super::choice::{SyncProtocol, follows_tsc};
use super::estimate::DriftModel;
use super::methods::{Measurement, counter, cpuid, ptp, vsock};
use super::own::host as own;
use super::wire::Wire;
use super::{Reading, stock};
use crate::base::clock::Clock;
use crate::base::ids::{Cpu, Pid, VcpuId};
use crate::format::private::sync::Method;
use crate::kernel::clock::Reader;
use crate::kernel::probes::{Attached, Hooks, Probes};

/// An exchange comes to nothing if the clock jumps in the middle of it, or a ring was full.
const TRIES: usize = 3;

/// The agent, and our own clock to hold against its.
pub(super) struct SyncPeer {
    pub(super) wire: Wire,
    pub(super) protocol: SyncProtocol,
    pub(super) reader: Reader,
    pub(super) probes: Arc<Probes>,
    /// How many the agent last said that it has.
    pub(super) online_cpus: u32,
}

impl SyncPeer {
    pub(super) fn new(wire: Wire, name: &str, clock: &Clock, probes: &Arc<Probes>) -> Result<Self> {
        let protocol = SyncProtocol::named(name)?;
        Ok(Self {
            wire,
            protocol,
            reader: Reader::open(clock)?,
            probes: Arc::clone(probes),
            online_cpus: 0,
        })
    }

    /// For each CPU, whether it is online. A stock agent does not tell.
    pub(super) fn online(&mut self, cpus: usize) -> Result<Vec<bool>> {
        match self.protocol {
            SyncProtocol::Own => own::online(&mut self.wire, cpus).inspect(|online| {
                self.online_cpus = online.iter().filter(|&&is_online| is_online).count() as u32;
            }),
            SyncProtocol::Kvm | SyncProtocol::Ptp => Ok(vec![true; cpus]),
        }
    }

    /// Has the agent run on `cpu`, and gives its APIC id if the agent tells, and a reading if it can.
    pub(super) fn visit(&mut self, cpu: Cpu) -> Result<(Option<VcpuId>, Option<Reading>)> {
        let (wire, reader) = (&mut self.wire, &mut self.reader);
        match self.protocol {
            SyncProtocol::Own => own::visit(wire, reader, cpu),
            SyncProtocol::Kvm => Ok((None, Some(stock::kvm_exchange(wire, reader, cpu)?))),
            SyncProtocol::Ptp => Ok((None, Some(stock::ptp_exchange(wire, reader, cpu)?))),
        }
    }

    /// For programs that a method can do without.
    pub(super) fn attach_if_possible(&self, hooks: Hooks) -> Option<Attached> {
        self.probes.attach(hooks).inspect_err(|error| debug!("{error:#}")).ok()
    }

    /// Gets both sides ready for `method`, which works for as long as the result is kept.
    pub(super) fn prepare(&mut self, method: Method) -> Result<Vec<Attached>> {
        let mut attached = match method {
            Method::Cpuid => vec![cpuid::prepare(self)?],
            Method::Vsock => vsock::prepare(self)?,
            Method::Kvm if !follows_tsc(method) => vec![counter::prepare(self)?],
            Method::Kvm | Method::Ptp | Method::Derived => Vec::new(),
        };
        attached.extend(self.attach_if_possible(Hooks::VcpuPauses));
        Ok(attached)
    }

    /// Estimates the offset of `cpu`, whose thread may be known. `None` if it is out of reach.
    pub(super) fn measure(
        &mut self,
        method: Method,
        cpu: Cpu,
        thread: Option<Pid>,
        model: &DriftModel,
    ) -> Result<Option<Measurement>> {
        let mut tries = 0;
        loop {
            let Some(reading) = self.visit(cpu)?.1 else { return Ok(None) };
            let result = match (self.protocol, method) {
                (SyncProtocol::Ptp, _) => return ptp::from_stock_ptp(reading, model).map(Some),
                (SyncProtocol::Kvm, _) => {
                    return ptp::from_stock_kvm(self, cpu, reading, model).map(Some);
                }
                (SyncProtocol::Own, Method::Cpuid) => cpuid::measure(self, model),
                (SyncProtocol::Own, Method::Vsock) => vsock::measure(self, thread, model),
                (SyncProtocol::Own, Method::Kvm) => counter::measure(self, cpu, thread, model),
                (SyncProtocol::Own, Method::Ptp | Method::Derived) => ptp::measure(self, model),
            };
            tries += 1;
            match result {
                Err(error) if tries < TRIES && !self.wire.is_broken() => {
                    debug!("CPU {cpu}: {error:#}; once more");
                }
                _ => return result.map(Some),
            }
        }
    }
}
