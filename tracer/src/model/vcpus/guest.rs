//! What a guest's events change.

use super::track::VcpuPhase;
use super::{HostModel, Observer};
use crate::base::ids::MachineIndex;
use crate::base::time::Nanos;
use crate::model::decode::{Decoded, Irq};
use crate::model::state::{CpuActivity, Slice, VcpuState};
use crate::model::tasks::Task;
use crate::timeline::Event;

/// Counts for one vCPU that reveal a bad clock sync, posted interrupts, or a guest that never halts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct VcpuCounters {
    /// The guest's events at times when the state of the vCPU is known.
    pub(crate) placed: u64,
    /// Those of them when it was not in the guest, which only a bad clock sync can cause.
    pub(crate) misplaced: u64,
    pub(crate) interrupts: u64,
    /// Interrupts that came again without an entry in between to inject them.
    pub(crate) posted: u64,
    pub(crate) halts: u64,
    /// How long the guest's idle task ran.
    pub(crate) idling: Nanos,
    last_since_entry: Option<Irq>,
}

impl VcpuCounters {
    #[inline]
    pub(super) fn note_entry(&mut self) {
        self.last_since_entry = None;
    }

    #[inline]
    pub(super) fn note_slice(&mut self, slice: &Slice) {
        if slice.state == VcpuState::Guest
            && slice.guest == (CpuActivity { task: Some(Task::IDLE), irq: None })
        {
            self.idling += slice.length();
        }
    }

    #[inline]
    fn note_event(&mut self, decoded: &Decoded<'_>, in_guest: bool) {
        self.placed += 1;
        self.misplaced += u64::from(!in_guest);
        if let Decoded::IrqEntry { irq: irq @ (Irq::Device(_) | Irq::Vector(_)), .. } = *decoded {
            self.interrupts += 1;
            self.posted += u64::from(self.last_since_entry.replace(irq) == Some(irq));
        }
    }
}

impl HostModel<'_> {
    #[inline]
    pub(super) fn guest_event(
        &mut self,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
        loses_next: bool,
        observer: &mut impl Observer,
    ) {
        let (machine, cpu) = (event.machine_id(), event.cpu());
        let guest = &mut self.machines[machine];
        let known = guest.cpu_state(cpu).task.filter(|task| task.pid == event.pid());
        let current = known.unwrap_or_else(|| guest.tasks.current(event.pid()));
        let task = match *decoded {
            Decoded::Switch { prev, leaving, next } => guest.tasks.switch(prev, leaving, next),
            _ => current,
        };
        let gap = guest.shows_other_task(event, task.pid).map(|next| [task.pid, next]);
        let cpu_state = guest.cpu_state(cpu);
        if cpu_state.gap.is_none() {
            cpu_state.task.get_or_insert(current);
        }
        let before = (cpu_state.task, (cpu_state.hard, cpu_state.soft));
        let after = if loses_next || gap.is_some() {
            Default::default()
        } else {
            (Some(task), cpu_state.irqs_after(event, decoded))
        };

        if let Some(vcpu) = self.vcpu_table.vcpu_at(machine, cpu) {
            // What a shortcut leaves out would look like a bad sync.
            let is_judged = self.shortcut.is_none() || self.now >= self.start;
            let track = &mut self.tracks[vcpu];
            if track.phase != VcpuPhase::Unknown && is_judged {
                track.counters.note_event(decoded, track.phase == VcpuPhase::Guest);
            }
            if after.0 != before.0 && track.is_on_cpu() {
                let host_cpu = track.cpu;
                self.cut_waiters(host_cpu, observer);
            }
            if after != before {
                self.cut(vcpu, observer);
            }
        }
        let cpu_state = self.machines[machine].cpu_state(cpu);
        (cpu_state.task, (cpu_state.hard, cpu_state.soft)) = after;
        cpu_state.gap = gap.filter(|_| !loses_next);
        if self.machines[machine].coverage.is_over() {
            self.end_guest(machine, observer);
        }
    }

    /// The host's events may go on, but what runs in this guest is no longer known.
    #[cold]
    fn end_guest(&mut self, machine: MachineIndex, observer: &mut impl Observer) {
        self.vcpu_table.all().for_each(|vcpu| self.cut(vcpu, observer));
        self.machines[machine].cpu_states.clear();
    }
}
