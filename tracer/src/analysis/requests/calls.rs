//! Makes requests of what the host alone shows: a doorbell, what followed it, and an interrupt.

use super::Context;
use super::doorbells::{Call, OpenCall};
use super::interrupts::Raised;
use super::request::{Device, Ending, Family, Link, Request, Stage, Step};
use super::storage::HostIo;
use super::vm::VmIo;
use super::walk::{Past, Walk};
use crate::base::time::Ticks;
use crate::format::catalog::KnownEvent;
use crate::model::tasks::Task;
use crate::model::threads::Waker;

/// With more complete requests that no interrupt has followed, they are the VMM's own.
const MOST_UNANSWERED: usize = 1024;

impl VmIo {
    pub(super) fn await_answer(&mut self, done: &HostIo) {
        if done.io.owner.call.is_some() {
            if self.unanswered.len() >= MOST_UNANSWERED {
                self.unanswered.clear();
            }
            self.unanswered.push(done.clone());
        }
    }

    /// From a doorbell until `end`. Its server may have gone to sleep in between.
    fn request_of(&self, past: Past<'_>, call: &Call, io: Option<&HostIo>, end: Ticks) -> Request {
        let mut walk = Walk::new(past, self.vm, end, call.is_alone);
        let link = Link::certain_if(call.is_alone);
        walk.host_part(call.time, call.server, io.map(|io| (io, link)));
        walk.step(call.exit, Stage::Doorbell(call.vcpu), link);
        let transfer = io.map(|io| io.io.transfer);
        Request {
            vcpu: Some(call.vcpu),
            operation: transfer.map(|transfer| transfer.operation),
            bytes: transfer.map(|transfer| transfer.bytes()).filter(|&bytes| bytes > 0),
            on_host: transfer.filter(|_| call.is_alone),
            ..Request::new(self.vm, Device::Doorbell(call.device), walk.finish())
        }
    }

    /// Whether an analysis wants this from the host's side. A guest's own events say more.
    fn is_wanted(&self, context: &Context<'_>, call: &Call, end: Ticks) -> bool {
        context.wants(call.exit, end)
            && !(self.doorbells.family(call.device) == Some(Family::Disk)
                && self.guest_shows(context.past.model, KnownEvent::RequestIssued))
    }

    /// A server has raised an interrupt.
    pub(super) fn answer_calls(&mut self, context: &mut Context<'_>, server: Task, raised: Raised) {
        let mut has_answered = false;
        // Of one doorbell's requests to the host, the last to end is the one that it waited for.
        while let Some(position) = self
            .unanswered
            .iter()
            .rposition(|io| io.io.owner.call.is_some_and(|c| c.server == server))
        {
            let io = self.unanswered.remove(position);
            let Some(call) = io.io.owner.call else { continue };
            self.unanswered
                .retain(|other| !other.io.owner.call.is_some_and(|other| other.is(&call)));
            let call = self.doorbells.close(&call).unwrap_or(Call { is_alone: false, ..call });
            if !self.doorbells.may_answer(&call, io.io.transfer.disk) {
                continue;
            }
            has_answered = true;
            if self.is_wanted(context, &call, raised.time) {
                let mut request = self.request_of(context.past, &call, Some(&io), raised.time);
                let is_before = |step: &Step| step.to <= io.io.queued;
                self.drop_idle_start(&mut request, server, is_before);
                self.tails.raise(context, raised.vcpu, request);
            }
        }
        if !has_answered {
            self.answer_from_pool(context, server, raised);
        }
        let own = self.doorbells.open.iter_mut().filter(|open| open.call.server == server);
        own.for_each(|open| open.answered = Some(raised.time));
    }

    /// A request that the host's page cache answers shows only in that another thread has worked on
    /// it. While the pool is still busy, one interrupt is taken to answer one doorbell.
    fn answer_from_pool(&mut self, context: &mut Context<'_>, server: Task, raised: Raised) {
        let (model, doorbells) = (context.past.model, &self.doorbells);
        let in_pool = doorbells.open.iter().copied().filter(|open| {
            open.call.server == server
                && open.is_handed_on
                && !open.is_submitted
                && doorbells.family(open.call.device) != Some(Family::Net)
        });
        let in_pool: Vec<_> = in_pool.collect();
        let is_busy = !in_pool.is_empty() && doorbells.has_busy_helper(server);
        let is_by_doorbell = |step: &Step| match step.stage {
            Stage::Asleep { waker: Some(Waker::Task(waker)), .. } => {
                model.vcpu_table.find(waker.pid).is_some()
            }
            _ => false,
        };
        let is_pools = |step: &Step| matches!(step.stage, Stage::Work(thread) if thread != server);
        for open in in_pool.iter().take(if is_busy { 1 } else { usize::MAX }) {
            let mut request = self.request_of(context.past, &open.call, None, raised.time);
            if (!is_busy || request.steps.iter().any(is_pools))
                && self.doorbells.close(&open.call).is_some()
            {
                self.doorbells.vote_for_pool(open);
                if is_busy {
                    self.drop_idle_start(&mut request, server, is_by_doorbell);
                }
                if self.is_wanted(context, &open.call, raised.time) {
                    self.tails.raise(context, raised.vcpu, request);
                }
            }
        }
    }

    /// If a request leads back to a server that had nothing to do, then its doorbell was an older
    /// one's, and it began with the end of that sleep.
    fn drop_idle_start(
        &mut self,
        request: &mut Request,
        server: Task,
        may_be_it: impl Fn(&Step) -> bool,
    ) {
        let is_it = |step: &Step| {
            matches!(step.stage, Stage::Asleep { thread, .. } if thread == server)
                && step.is_idle()
                && may_be_it(step)
        };
        if let Some(last) = request.steps.iter().rposition(is_it) {
            let start = request.steps[last].to;
            request.steps.drain(..=last);
            self.doorbells.open.retain(|open| {
                open.call.server != server || open.is_submitted || open.call.time > start
            });
        }
    }

    /// A server went to sleep at `since`, for want of work.
    pub(super) fn close_served_calls(
        &mut self,
        context: &mut Context<'_>,
        server: Task,
        since: Ticks,
    ) {
        let has_help = self.doorbells.has_busy_helper(server);
        let is_stale = |io: &mut HostIo| {
            let is_its = io.io.owner.call.is_some_and(|call| call.server == server);
            is_its && io.done < since && (io.io.owner.thread == server || !has_help)
        };
        for io in self.unanswered.extract_if(.., is_stale).collect::<Vec<_>>() {
            let Some(call) = io.io.owner.call else { continue };
            let call = self.doorbells.close(&call).unwrap_or(Call { is_alone: false, ..call });
            // A guest that is in its handler anyway asks for no interrupt.
            if call.has_rung
                && self.doorbells.host_disk(call.device) == Some(io.io.transfer.disk)
                && self.is_wanted(context, &call, since)
            {
                let mut request = self.request_of(context.past, &call, Some(&io), since);
                self.drop_idle_start(&mut request, server, |step| step.to <= io.io.queued);
                context.done.push(request);
            }
        }
        let is_served = |open: &OpenCall| {
            open.call.server == server
                && open.call.time < since
                && !open.is_submitted
                && !(open.is_handed_on && has_help)
        };
        while let Some(position) = self.doorbells.open.iter().position(is_served) {
            let open = self.doorbells.open.remove(position);
            let end = open.answered.unwrap_or(since);
            if self.is_wanted(context, &open.call, end) {
                let ending = open.answered.map_or(Ending::Unanswered, |_| Ending::Answered);
                context.done.push(Request {
                    ending,
                    ..self.request_of(context.past, &open.call, None, end)
                });
            }
        }
    }

    /// Ends a call at `now`, or where its server first had nothing more to do.
    pub(super) fn give_up(&mut self, context: &mut Context<'_>, open: &OpenCall, now: Ticks) {
        if !open.is_submitted && context.wants(open.call.exit, now) {
            let mut request = self.request_of(context.past, &open.call, None, now);
            let idle = request.steps.iter().position(Step::is_idle);
            request.ending = idle.map_or(Ending::Pending, |_| Ending::Unanswered);
            request.steps.truncate(idle.unwrap_or(usize::MAX));
            context.done.push(request);
        }
    }

    pub(super) fn finish_calls(&mut self, context: &mut Context<'_>) {
        let (past, now, vm) = (context.past, context.now(), self.vm);
        let pending = past.storage.pending(now).filter(|io| io.io.owner.vm == Some(vm));
        for io in pending.chain(std::mem::take(&mut self.unanswered)) {
            let Some(call) = io.io.owner.call else { continue };
            let call = self.doorbells.close(&call).unwrap_or(Call { is_alone: false, ..call });
            if !self.doorbells.may_answer(&call, io.io.transfer.disk) {
                continue;
            }
            let mut request = self.request_of(past, &call, Some(&io), now);
            self.drop_idle_start(&mut request, call.server, |step| step.to <= io.io.queued);
            if !request.steps.iter().any(Step::is_idle) {
                context.done.push(Request { ending: Ending::Pending, ..request });
            }
        }
        for open in std::mem::take(&mut self.doorbells.open) {
            self.give_up(context, &open, now);
        }
    }
}
