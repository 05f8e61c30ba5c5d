//! `why`, `latency` and `io` in one pass and on one engine, for those who want all that they see.

use super::engine::Piece;
use super::io::{CountedRequest, IoReport, RequestLog};
use super::latency::{EndedWakeup, LatencyReport, WakeupLog};
use super::why::{Describer, Focus, Why, WhyReport};
use crate::base::ids::{VcpuIndex, VmIndex};
use crate::model::decode::Decoded;
use crate::model::notes::Unanswerable;
use crate::model::state::{Exit, Slice};
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::{Event, Machine, OnProgress};

/// Is told what an observer is, and also each thing that the analyses count.
pub(crate) trait Listener: Observer {
    /// Whether it wants the guests' wake-ups.
    const HEARS_WAKEUPS: bool = true;
    /// Whether the findings are to come with their stalls.
    const NEEDS_STALLS: bool = true;

    /// Each vCPU's pieces come in order.
    fn piece(&mut self, _vcpu: VcpuIndex, _piece: &Piece) {}

    fn wakeup(&mut self, _wakeup: &EndedWakeup) {}

    fn request(&mut self, _model: &HostModel<'_>, _request: &CountedRequest<'_>) {}
}

/// The state at the end of the pass.
pub(crate) struct Overview<'a> {
    pub(crate) model: HostModel<'a>,
    why: Why,
    wakeups: WakeupLog,
    pub(crate) requests: RequestLog,
}

impl<'a> Overview<'a> {
    /// The reports will explain the `worst` few wake-ups and requests.
    pub(crate) fn run<L: Listener>(
        scope: &'a AnalysisScope<'a>,
        (focus, worst): (Focus, usize),
        listener: &mut L,
        progress: OnProgress<'_>,
    ) -> Self {
        let tasks = if let Focus::Tasks(tasks) = &focus { tasks.clone() } else { Vec::new() };
        let why = Why::new(scope, focus);
        let why = if L::NEEDS_STALLS { why.with_stalls() } else { why };
        let requests = RequestLog::new(scope, why.engine(), tasks.clone(), worst);
        let (wakeups, has_requests) = (WakeupLog::new(tasks, worst), may_have_requests(scope));
        let mut pass = Pass { why, wakeups, requests, has_requests, listener };
        let model = HostModel::run(scope, &mut pass, progress);
        let Pass { mut why, mut wakeups, mut requests, listener, .. } = pass;
        wakeups.finish(&model, why.engine());
        wakeups.ended.drain(..).for_each(|wakeup| listener.wakeup(&wakeup));
        requests.finish(&model, why.engine(), &mut |request| listener.request(&model, request));
        why.finish(&model, &mut |vcpu, piece| {
            wakeups.piece(&model, vcpu, piece);
            listener.piece(vcpu, piece);
        });
        Self { model, why, wakeups, requests }
    }

    /// Each of these three can be had once.
    pub(crate) fn why(&mut self) -> Result<WhyReport, Unanswerable> {
        self.why.finished_report(&self.model)
    }

    pub(crate) fn latency(&mut self) -> Result<LatencyReport, Unanswerable> {
        self.wakeups.report(&self.model)
    }

    pub(crate) fn io(&mut self) -> Result<IoReport, Unanswerable> {
        self.requests.report(&self.model, self.why.engine())
    }

    pub(crate) fn describer(&self) -> Describer<'_> {
        Describer::new(&self.model, &self.why.engine().host)
    }
}

/// tracer stores an event's format only if that was enabled.
fn may_have_requests(scope: &AnalysisScope<'_>) -> bool {
    let mut events = scope.recording.machines().iter().flat_map(Machine::event_names);
    events
        .any(|(system, name, _)| ["block", "net"].contains(&system) || name.ends_with("accept_irq"))
}

struct Pass<'a, L> {
    why: Why,
    wakeups: WakeupLog,
    requests: RequestLog,
    /// Whether any file may have an event that a request consists of.
    has_requests: bool,
    listener: &'a mut L,
}

impl<L: Listener> Observer for Pass<'_, L> {
    const OUTLASTS_HOST: bool = L::OUTLASTS_HOST;
    const OUTLASTS_RANGE: bool = true;

    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.why.slice(vcpu, slice);
        if L::HEARS_WAKEUPS {
            self.wakeups.slice(vcpu, slice);
        }
        self.listener.slice(vcpu, slice);
    }

    #[inline]
    fn exit(&mut self, vm: Option<VmIndex>, exit: &Exit) {
        self.listener.exit(vm, exit);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        let Self { why, wakeups, requests, has_requests, listener } = self;
        if !model.is_finished() {
            why.take(model, (event, decoded), &mut |vcpu, piece| {
                wakeups.piece(model, vcpu, piece);
                requests.piece(vcpu, piece);
                listener.piece(vcpu, piece);
            });
            if L::HEARS_WAKEUPS {
                wakeups.event(model, why.engine(), (event, decoded));
                if !wakeups.ended.is_empty() {
                    wakeups.ended.drain(..).for_each(|wakeup| listener.wakeup(&wakeup));
                }
            }
            if *has_requests {
                requests.event(model, why.engine(), (event, decoded), &mut |request| {
                    listener.request(model, request);
                });
            }
        }
        listener.event(model, event, decoded);
    }
}
