//! Holds the requests that a device has answered, until whoever waits for them runs.

use std::collections::VecDeque;

use super::request::{Link, Request, Stage};
use super::{Context, Wanted};
use crate::base::ids::{Pid, VcpuIndex};
use crate::base::time::Ticks;
use crate::model::io::Operation;
use crate::model::tasks::Task;
use crate::model::threads::ThreadState;

/// With more requests in one of these lists, the oldest ends where it is.
const MOST_HELD: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Tails {
    /// Those of a guest without events of its own, whose vCPU has yet to go back into it.
    entering: VecDeque<(VcpuIndex, Request)>,
    /// Those that the handler on a vCPU has completed, and that may still wake a task.
    completed: VecDeque<(VcpuIndex, Request)>,
    woken: VecDeque<(Pid, Request)>,
    /// Those that have been let go, and are yet to be handed out.
    released: Vec<Request>,
}

fn hold<K>(list: &mut VecDeque<(K, Request)>, entry: (K, Request), done: &mut Vec<Request>) {
    if list.len() >= MOST_HELD {
        done.extend(list.pop_front().map(|oldest| oldest.1));
    }
    list.push_back(entry);
}

/// Takes out of a list those with this key.
#[inline]
fn take<K: PartialEq>(list: &mut VecDeque<(K, Request)>, key: &K, mut out: impl FnMut(Request)) {
    while let Some(position) = list.iter().position(|entry| entry.0 == *key) {
        list.remove(position).into_iter().for_each(|entry| out(entry.1));
    }
}

impl Tails {
    /// The host has raised a request's interrupt. A vCPU that runs gets it at once.
    pub(super) fn raise(&mut self, context: &mut Context<'_>, vcpu: VcpuIndex, request: Request) {
        let (model, threads) = (context.past.model, &context.past.host.threads);
        let state = || threads.span_at(model.vcpu_table[vcpu].thread, model.now).map(|s| s.state);
        if context.wanted == Wanted::All
            && matches!(state(), Some(ThreadState::Waiting(_) | ThreadState::Blocked { .. }))
        {
            hold(&mut self.entering, (vcpu, request), context.done);
        } else {
            context.done.push(request);
        }
    }

    #[inline]
    pub(super) fn enter(&mut self, vcpu: VcpuIndex, now: Ticks, done: &mut Vec<Request>) {
        done.append(&mut self.released);
        take(&mut self.entering, &vcpu, |mut request| {
            request.go_on(now, Stage::Interrupt(vcpu), Link::Certain);
            done.push(request);
        });
    }

    pub(super) fn complete(
        &mut self,
        context: &mut Context<'_>,
        vcpu: VcpuIndex,
        request: Request,
    ) {
        match context.wanted {
            Wanted::All => hold(&mut self.completed, (vcpu, request), context.done),
            Wanted::Slow => context.done.push(request),
        }
    }

    /// A disk's request wakes the task that made it. Of several packets, any may have woken a task.
    /// `sleeper` is that task, unless it has not got off its CPU.
    #[inline]
    pub(super) fn wake(
        &mut self,
        vcpu: VcpuIndex,
        pid: Pid,
        sleeper: impl FnOnce() -> Option<Task>,
    ) {
        let own = || self.completed.iter().enumerate().filter(|(_, entry)| entry.0 == vcpu);
        let is_its = |request: &Request| match request.operation {
            Some(Operation::Receive) => own().count() == 1,
            _ => request.task.is_some_and(|task| task.pid == pid),
        };
        if let Some((position, _)) = own().rfind(|(_, entry)| is_its(&entry.1))
            && let Some(task) = sleeper()
            && let Some((_, request)) = self.completed.remove(position)
        {
            hold(
                &mut self.woken,
                (pid, Request { task: Some(task), ..request }),
                &mut self.released,
            );
        }
    }

    #[inline]
    pub(super) fn leave_handler(&mut self, vcpu: VcpuIndex, done: &mut Vec<Request>) {
        take(&mut self.completed, &vcpu, |request| done.push(request));
    }

    #[inline]
    pub(super) fn switch(
        &mut self,
        vcpu: VcpuIndex,
        (prev, next): (Pid, Pid),
        now: Ticks,
        done: &mut Vec<Request>,
    ) {
        self.leave_handler(vcpu, done);
        take(&mut self.woken, &prev, |request| done.push(request));
        take(&mut self.woken, &next, |mut request| {
            request.go_on(now, Stage::Completion(vcpu), Link::Certain);
            done.push(Request { has_woken_task: true, ..request });
        });
    }

    /// The entries that they wait for may be among the lost events.
    pub(super) fn lose_host_events(&mut self) {
        self.released.extend(self.entering.drain(..).map(|entry| entry.1));
    }

    pub(super) fn flush(&mut self, done: &mut Vec<Request>) {
        self.lose_host_events();
        done.append(&mut self.released);
        done.extend(self.completed.drain(..).map(|entry| entry.1));
        done.extend(self.woken.drain(..).map(|entry| entry.1));
    }
}
