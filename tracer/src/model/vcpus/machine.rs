//! What each CPU of one machine, host or guest, is running.

use crate::base::ids::{Cpu, Pid, VcpuIndex};
use crate::base::slot;
use crate::format::catalog::{KnownEvent, Need};
use crate::format::event::{IN_HARD_IRQ, IN_SOFT_IRQ};
use crate::model::coverage::Coverage;
use crate::model::decode::{Decoded, Decoder, Irq};
use crate::model::names::Irqs;
use crate::model::state::CpuActivity;
use crate::model::tasks::{Task, Tasks};
use crate::timeline::{Event, Machine};

/// One CPU of any machine.
#[derive(Clone, Debug, Default)]
pub(super) struct CpuState {
    pub(super) task: Option<Task>,
    /// If a switch is missing between its last event and its next, the tasks at the two ends.
    pub(super) gap: Option<[Pid; 2]>,
    pub(super) realtime: bool,
    pub(super) hard: Option<Irq>,
    pub(super) soft: Option<Irq>,
    /// On the host, the vCPUs that wait for it.
    pub(super) waiters: Vec<VcpuIndex>,
}

impl CpuState {
    #[inline]
    pub(super) fn activity(&self) -> CpuActivity {
        CpuActivity { task: self.task, irq: self.hard.or(self.soft) }
    }

    /// The hard and the soft interrupt that it is in after an event. The flags put an end to one
    /// whose exit was not recorded.
    #[inline]
    pub(super) fn irqs_after(
        &self,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
    ) -> (Option<Irq>, Option<Irq>) {
        let hard = self.hard.filter(|_| event.flags() & IN_HARD_IRQ != 0);
        let soft = self.soft.filter(|_| event.flags() & IN_SOFT_IRQ != 0);
        match *decoded {
            Decoded::IrqEntry { irq: irq @ Irq::Soft(_), .. } => (None, Some(irq)),
            Decoded::IrqEntry { irq, .. } => (Some(irq), soft),
            Decoded::IrqExit { soft: false } => (None, soft),
            Decoded::IrqExit { soft: true } | Decoded::Switch { .. } => (None, None),
            _ => (hard, soft),
        }
    }
}

/// What is known about one machine.
pub(crate) struct MachineState<'a> {
    pub(crate) decoder: Decoder,
    pub(crate) coverage: Coverage,
    pub(crate) tasks: Tasks<'a>,
    pub(crate) irqs: Irqs,
    pub(super) file: &'a Machine,
    pub(super) cpu_states: Vec<CpuState>,
    /// The kinds of event that its index knows of, though the pass may not get to any.
    pub(super) indexed_kinds: Vec<KnownEvent>,
}

impl MachineState<'_> {
    #[inline]
    pub(super) fn cpu_state(&mut self, cpu: Cpu) -> &mut CpuState {
        slot(&mut self.cpu_states, cpu.index())
    }

    /// The task of a CPU's next event, if that is not the one that `runs` after this event, though
    /// switches are recorded.
    #[inline]
    pub(super) fn shows_other_task(&self, event: &Event<'_>, runs: Pid) -> Option<Pid> {
        event.next_pid().filter(|&next| next != runs && self.decoder.has_seen(KnownEvent::Switch))
    }

    /// The task that a CPU's next event is of, if the switch to it is missing.
    #[inline]
    pub(crate) fn turns_up_on(&self, cpu: Cpu) -> Option<Pid> {
        self.cpu_states.get(cpu.index())?.gap.map(|[_, next]| next)
    }

    /// Whether any of the events for a need has occurred so far, or is known to be there.
    pub(crate) fn has(&self, need: Need) -> bool {
        need.events().any(|kind| self.decoder.has_seen(kind) || self.indexed_kinds.contains(&kind))
    }

    /// The address of one of its kernel's functions.
    #[cold]
    pub(crate) fn function(&self, wanted: &str) -> Option<u64> {
        let mut symbols = self.file.symbols()?.iter();
        symbols.find(|&(address, name)| name == wanted.as_bytes() && address != 0).map(|s| s.0)
    }

    /// The interrupt that keeps a CPU busy though it has no task. The processor's own are left
    /// out, since every wake-up takes one.
    #[inline]
    pub(super) fn idle_irq(&self, cpu: Cpu) -> Option<Irq> {
        let CpuActivity { task, irq } = self.activity(cpu);
        irq.filter(|irq| task == Some(Task::IDLE) && !matches!(irq, Irq::Vector(_)))
    }

    /// What a CPU is running, as far as that is known.
    #[inline]
    pub(crate) fn activity(&self, cpu: Cpu) -> CpuActivity {
        self.cpu_states.get(cpu.index()).map(CpuState::activity).unwrap_or_default()
    }
}
