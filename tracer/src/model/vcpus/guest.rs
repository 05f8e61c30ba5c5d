//! What a guest's events change.

use super::track::Phase;
use super::{Model, Observer};
use crate::base::ids::MachineIndex;
use crate::base::time::Nanos;
use crate::model::facts::{Fact, Irq};
use crate::model::state::{Activity, Slice, State};
use crate::model::tasks::Task;
use crate::timeline::Event;

/// Signs that a recording does not show all there is to know about a vCPU.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signs {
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

impl Signs {
    #[inline]
    pub(super) fn note_entry(&mut self) {
        self.last_since_entry = None;
    }

    #[inline]
    pub(super) fn note_slice(&mut self, slice: &Slice) {
        if slice.state == State::Guest
            && slice.guest == (Activity { task: Some(Task::IDLE), irq: None })
        {
            self.idling += slice.length();
        }
    }

    #[inline]
    fn note_event(&mut self, fact: &Fact<'_>, in_guest: bool) {
        self.placed += 1;
        self.misplaced += u64::from(!in_guest);
        if let Fact::IrqEntry { irq: irq @ (Irq::Device(_) | Irq::Vector(_)), .. } = *fact {
            self.interrupts += 1;
            self.posted += u64::from(self.last_since_entry.replace(irq) == Some(irq));
        }
    }
}

impl Model<'_> {
    #[inline]
    pub(super) fn guest_event(
        &mut self,
        event: &Event<'_>,
        fact: &Fact<'_>,
        loses_next: bool,
        observer: &mut impl Observer,
    ) {
        let (machine, cpu) = (event.machine_id(), event.cpu());
        let guest = &mut self.machines[machine];
        let known = guest.processor(cpu).task.filter(|task| task.pid == event.pid());
        let current = known.unwrap_or_else(|| guest.tasks.current(event.pid()));
        let task = match *fact {
            Fact::Switch { prev, leaving, next } => guest.tasks.switch(prev, leaving, next),
            _ => current,
        };
        let gap = guest.shows_other_task(event, task.pid).map(|next| [task.pid, next]);
        let processor = guest.processor(cpu);
        if processor.gap.is_none() {
            processor.task.get_or_insert(current);
        }
        let before = (processor.task, (processor.hard, processor.soft));
        let after = match loses_next || gap.is_some() {
            true => Default::default(),
            false => (Some(task), processor.irqs_after(event, fact)),
        };

        if let Some(vcpu) = self.roster.behind(machine, cpu) {
            let track = &mut self.tracks[vcpu];
            if track.phase != Phase::Unknown {
                track.signs.note_event(fact, track.phase == Phase::Guest);
            }
            if after.0 != before.0 && track.is_on_cpu() {
                let host_cpu = track.cpu;
                self.cut_waiters(host_cpu, observer);
            }
            if after != before {
                self.cut(vcpu, observer);
            }
        }
        let processor = self.machines[machine].processor(cpu);
        (processor.task, (processor.hard, processor.soft)) = after;
        processor.gap = gap.filter(|_| !loses_next);
        if self.machines[machine].coverage.is_over() {
            self.end_guest(machine, observer);
        }
    }

    /// The host's events may go on, but what runs in this guest is no longer known.
    #[cold]
    fn end_guest(&mut self, machine: MachineIndex, observer: &mut impl Observer) {
        self.roster.all().for_each(|vcpu| self.cut(vcpu, observer));
        self.machines[machine].processors.clear();
    }
}
