//! Names what has kept a vCPU from running since the last look, as far as eBPF alone can tell.

use tracer_common::stalls::{Thread, state};

use super::stalls::{Losses, StallMeter};
use crate::base::ids::{Cpu, Pid};
use crate::format::bytes::until_nul;
use crate::kernel::cgroup::task;
use crate::kernel::kvm::{self, MonoTime};

/// A vCPU that has waited this many nanoseconds is behind whatever its CPU runs now.
const LONG_WAIT: u64 = 20_000_000;

/// What the kernel's account of a vCPU says.
#[derive(Clone, Debug, Default)]
pub(crate) struct VcpuStalls {
    pub(crate) lost: Losses,
    /// The nanoseconds of its worst stall.
    pub(crate) longest: u64,
    /// The task that it has waited behind most since the last look, with the least nanoseconds
    /// that this can have been.
    pub(crate) behind: Option<(String, u64)>,
}

impl StallMeter {
    /// `cpu` is the one that the thread was on last, or waits for.
    pub(super) fn stalls_of(&self, thread: Pid, cpu: Option<Cpu>) -> Option<VcpuStalls> {
        let account = &self.vcpu_thread(thread)?.account;
        let behind = self.holder(account, cpu).or_else(|| self.winner(account));
        Some(VcpuStalls { lost: account.lost, longest: account.longest, behind })
    }

    fn holder(&self, account: &Thread, cpu: Option<Cpu>) -> Option<(String, u64)> {
        let waited = MonoTime::now().nanoseconds().saturating_sub(account.since);
        let cpu = cpu.filter(|_| account.state == state::READY && waited >= LONG_WAIT)?;
        let tid = self.probes.running_on(cpu).filter(|tid| tid.0 as u32 != account.tid)?;
        let name = self.name(account, kvm::process_of(tid)?, tid, &task::name(tid)?);
        (waited > account.culprit_lead).then_some((name, waited))
    }

    fn winner(&self, account: &Thread) -> Option<(String, u64)> {
        let culprit = account.culprit;
        let comm = String::from_utf8_lossy(until_nul(bytemuck::bytes_of(&culprit.comm)));
        let name = || self.name(account, Pid(culprit.pid as i32), Pid(culprit.tid as i32), &comm);
        (account.culprit_lead > 0).then(|| (name(), account.culprit_lead))
    }

    fn name(&self, victim: &Thread, process: Pid, thread: Pid, comm: &str) -> String {
        match self.vm_of_process(process) {
            Some(_) if process.0 as u32 == victim.pid => "its own threads".into(),
            Some(vm) => format!("VM {}", vm.identity.label()),
            None => format!("{comm}-{thread}"),
        }
    }
}
