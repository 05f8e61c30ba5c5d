//! Takes down what the analyses count, as they count it.

use std::io;
use std::path::Path;

use super::spool::Spool;
use crate::analysis::engine::{Cause, Culprit, Piece};
use crate::analysis::io::{CountedRequest, Link, RowKey, STEP_KINDS};
use crate::analysis::latency::{EndedWakeup, Origin};
use crate::analysis::overview::Listener;
use crate::base::ids::{MachineIndex, VcpuIndex, VmIndex};
use crate::base::slot;
use crate::model::decode::Decoded;
use crate::model::io::Operation;
use crate::model::names::ExitReason;
use crate::model::state::{Exit, StateKind};
use crate::model::subject::ExitSubject;
use crate::model::tasks::Task;
use crate::model::{HostModel, Observer};
use crate::timeline::Event;

/// Further kinds of exit lose their subject.
const MOST_EXIT_KINDS: usize = 1 << 16;
/// Stands for a task or a number that is not known.
pub(super) const NONE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct StateKey {
    pub(super) vcpu: VcpuIndex,
    pub(super) state: StateKind,
    pub(super) exit: Option<ExitReason>,
    pub(super) blame: Option<(Cause, Culprit)>,
}

/// Each spool's numbers begin with the start and the guest's task.
pub(super) struct Rows {
    /// Then the end.
    pub(super) states: Spool<StateKey, 3>,
    /// Then the times on a CPU, off it, and paused.
    pub(super) exits: Spool<(VcpuIndex, ExitReason, Option<ExitSubject>), 5>,
    /// Then the CPU and the latency.
    pub(super) wakeups: Spool<(MachineIndex, Origin), 4>,
    /// Then the bytes, the sector, and the time in each kind of step.
    pub(super) requests: Spool<(RowKey, Option<Operation>, Link), { 4 + STEP_KINDS.len() }>,
    /// Of the host's events. It is the same however their file is stored, and whatever is chosen.
    pub(super) checksum: u64,
    /// By vCPU, the row that its next piece may extend.
    open: Vec<Option<(StateKey, [u64; 3])>>,
}

#[inline]
fn bits(task: Option<Task>) -> u64 {
    task.map_or(NONE, Task::to_bits)
}

impl Rows {
    pub(super) fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self {
            states: Spool::new(directory)?,
            exits: Spool::new(directory)?,
            wakeups: Spool::new(directory)?,
            requests: Spool::new(directory)?,
            checksum: 0,
            open: Vec::new(),
        })
    }

    pub(super) fn finish(&mut self) {
        self.open.drain(..).flatten().for_each(|(key, numbers)| self.states.push(key, numbers));
    }
}

impl Observer for Rows {
    #[inline]
    fn exit(&mut self, _: Option<VmIndex>, exit: &Exit) {
        let subject = exit.subject.filter(|subject| !matches!(subject, ExitSubject::Page { .. }));
        let mut key = (exit.vcpu, exit.reason, subject);
        if !self.exits.has_room_for(&key, MOST_EXIT_KINDS) {
            key.2 = None;
        }
        let off_cpu = exit.asleep + exit.waiting;
        self.exits
            .push(key, [exit.time.0, bits(exit.task), exit.on_cpu.0, off_cpu.0, exit.paused.0]);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, _: &Decoded<'_>) {
        if event.machine_id() == model.scope.host {
            let own = event.raw_time().0.wrapping_mul(u64::from(event.id()) << 1 | 1);
            self.checksum = self.checksum.wrapping_add(own);
        }
    }
}

impl Listener for Rows {
    const NEEDS_STALLS: bool = false;

    #[inline]
    fn piece(&mut self, vcpu: VcpuIndex, piece: &Piece) {
        let (slice, blame) =
            (&piece.slice, piece.blame().map(|blame| (blame.cause, blame.culprit)));
        let key = StateKey { vcpu, state: slice.state.kind(), exit: slice.state.exit(), blame };
        let (from, task) = (slice.from.0, bits(slice.guest.task));
        match slot(&mut self.open, vcpu.get()) {
            Some((own, [_, own_task, to])) if (*to, *own_task) == (from, task) && *own == key => {
                *to = slice.to.0
            }
            open => {
                if let Some((key, numbers)) = open.replace((key, [from, task, slice.to.0])) {
                    self.states.push(key, numbers);
                }
            }
        }
    }

    #[inline]
    fn wakeup(
        &mut self,
        &EndedWakeup { machine, task, cpu, start, latency, origin }: &EndedWakeup,
    ) {
        self.wakeups.push((machine, origin), [start.0, task.to_bits(), cpu.0.into(), latency.0]);
    }

    fn request(&mut self, _: &HostModel<'_>, counted: &CountedRequest<'_>) {
        let &CountedRequest { request, row, by_step, link } = counted;
        let [bytes, sector] = [request.bytes, request.sector].map(|number| number.unwrap_or(NONE));
        let mut numbers = [0; _];
        numbers[..4].copy_from_slice(&[request.start().0, bits(request.task), bytes, sector]);
        numbers[4..].copy_from_slice(&by_step.map(|time| time.0));
        self.requests.push((row, request.operation, link), numbers);
    }
}
