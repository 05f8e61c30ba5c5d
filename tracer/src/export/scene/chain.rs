//! The wake-ups that lead up to a thread's running: who woke it, who woke that one, and so on.

use crate::base::ids::{Cpu, MachineIndex};
use crate::base::time::Ticks;
use crate::model::HostModel;
use crate::model::tasks::Task;
use crate::model::threads::{ThreadLog, ThreadState, Waker};

/// Earlier wake-ups are not drawn.
const MOST_LINKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Link {
    pub(super) machine: MachineIndex,
    pub(super) waker: Waker,
    /// Where and when the waker did it.
    pub(super) from: (Option<Cpu>, Ticks),
    pub(super) task: Task,
    /// Where and when the task ran, or else the end of the window.
    pub(super) to: (Option<Cpu>, Ticks),
}

pub(super) struct Chain<'a> {
    pub(super) model: &'a HostModel<'a>,
    /// By machine.
    pub(super) logs: &'a [ThreadLog],
    pub(super) window: (Ticks, Ticks),
}

impl Chain<'_> {
    /// From a task's last wake-up until `end`, backward.
    pub(super) fn behind(&self, (machine, task): (MachineIndex, Task), end: Ticks) -> Vec<Link> {
        let links =
            std::iter::successors(self.last_wakeup(machine, task, end), |link| self.before(link));
        links.take(MOST_LINKS).collect()
    }

    fn before(&self, link: &Link) -> Option<Link> {
        let (model, time) = (self.model, link.from.1);
        match link.waker {
            Waker::Task(waker) => self.last_wakeup(link.machine, waker, time),
            // An interrupt is what a vCPU was woken for if its guest has only idled since.
            Waker::Interrupt { cpu, .. } => {
                let thread = model.vcpu_table[model.vcpu_table.vcpu_at(link.machine, cpu)?].thread;
                let thread = model.host().tasks.current(thread);
                let woken = self.last_wakeup(model.scope.host, thread, time)?;
                let log = &self.logs[link.machine];
                let mut spans = log.followed().flat_map(|pid| log.spans(pid, woken.from.1, time));
                spans.all(|span| span.state != ThreadState::Running(cpu)).then_some(woken)
            }
        }
    }

    fn last_wakeup(&self, machine: MachineIndex, task: Task, end: Ticks) -> Option<Link> {
        let (log, (first, last)) = (&self.logs[machine], self.window);
        let wakeups = log.spans(task.pid, first, last).filter_map(|span| match span.state {
            ThreadState::Blocked { waker: Some(waker), woken, .. }
                if (first..end).contains(&woken) =>
            {
                Some((waker, woken, span.to))
            }
            _ => None,
        });
        let (waker, woken, ready) = wakeups.last()?;
        let running = |state| if let ThreadState::Running(cpu) = state { Some(cpu) } else { None };
        let runs = log
            .spans(task.pid, ready, last)
            .find_map(|span| running(span.state).map(|cpu| (Some(cpu), span.from)));
        let place = match waker {
            Waker::Interrupt { cpu, .. } => Some(cpu),
            Waker::Task(waker) => {
                log.span_at(waker.pid, woken).and_then(|span| running(span.state))
            }
        };
        Some(Link { machine, waker, from: (place, woken), task, to: runs.unwrap_or((None, last)) })
    }
}
