//! How long each virtual disk and network card took, and the steps of the worst requests.

mod narrator;
mod report;
mod steps;

use foldhash::HashMap;

pub(crate) use report::{DeviceRow, IoReport, RequestStory};
use steps::ExplainedStep;
pub(crate) use steps::{STEP_KINDS, StepKind};

use super::TaskChoice;
use super::engine::{Culprit, Engine, Piece, RecentPieces};
pub(crate) use super::requests::Link;
use super::requests::{Device, Ending, Family, Request, Requests, Wanted};
use crate::base::ids::{VcpuIndex, VmIndex};
use crate::base::keep_latest;
use crate::base::slot;
use crate::base::time::Nanos;
use crate::model::decode::Decoded;
use crate::model::io::Operation;
use crate::model::notes::Unanswerable;
use crate::model::state::Slice;
use crate::model::stats::{Histogram, TimeTotals, Worst};
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::Event;

/// How many pieces of each vCPU are kept, to explain its part in a request with.
const KEPT_PIECES: usize = 4096;
/// Further devices, and further things beyond one device's back end, are not told apart.
const MOST_DEVICES: usize = 1 << 14;
const MOST_OUTSIDERS: usize = 256;

/// The two directions of a network card have other steps, and each has a row.
pub(crate) type RowKey = (VmIndex, Device, Option<Operation>);

#[derive(Debug, Default)]
struct Totals {
    lengths: Histogram,
    by_step: [Nanos; STEP_KINDS.len()],
    statistical: u64,
    outside: TimeTotals<Culprit>,
}

/// A request that is part of its device's figures.
pub(crate) struct CountedRequest<'a> {
    pub(crate) request: &'a Request,
    pub(crate) row: RowKey,
    pub(crate) by_step: [Nanos; STEP_KINDS.len()],
    pub(crate) link: Link,
}

/// Gathers the answer.
pub(crate) struct Io {
    engine: Engine,
    log: RequestLog,
}

impl Observer for Io {
    /// A request that begins in the range is followed to its end.
    const OUTLASTS_RANGE: bool = true;

    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.engine.slice(vcpu, slice);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.engine.event(model, event, decoded, &mut |vcpu, piece| self.log.piece(vcpu, piece));
        self.log.event(model, &self.engine, (event, decoded), &mut |_| {});
    }
}

impl Io {
    /// Explains the `how_many` worst requests of `tasks`, or of all if there are none.
    pub(crate) fn new(scope: &AnalysisScope<'_>, tasks: Vec<TaskChoice>, how_many: usize) -> Self {
        let engine = Engine::new(scope);
        Self { log: RequestLog::new(scope, &engine, tasks, how_many), engine }
    }

    pub(crate) fn report(mut self, model: &HostModel<'_>) -> Result<IoReport, Unanswerable> {
        self.log.finish(model, &self.engine, &mut |_| {});
        self.log.report(model, &self.engine)
    }
}

/// The same without its engine.
pub(crate) struct RequestLog {
    requests: Requests,
    tasks: Vec<TaskChoice>,
    /// By vCPU.
    recent: Vec<RecentPieces>,
    rows: HashMap<RowKey, Totals>,
    worst: Worst<(Request, Vec<ExplainedStep>)>,
}

impl RequestLog {
    pub(super) fn new(
        scope: &AnalysisScope<'_>,
        engine: &Engine,
        tasks: Vec<TaskChoice>,
        how_many: usize,
    ) -> Self {
        let requests = Requests::new(scope, &engine.host, Wanted::All);
        let (recent, rows) = Default::default();
        Self { requests, tasks, recent, rows, worst: Worst::new(how_many) }
    }

    #[inline]
    pub(super) fn piece(&mut self, vcpu: VcpuIndex, piece: &Piece) {
        if self.worst.keeps_any() {
            keep_latest(&mut slot(&mut self.recent, vcpu.get()).0, *piece, KEPT_PIECES);
        }
    }

    /// To be called after the engine has had the event.
    #[inline]
    pub(super) fn event(
        &mut self,
        model: &HostModel<'_>,
        engine: &Engine,
        event: (&Event<'_>, &Decoded<'_>),
        out: &mut impl FnMut(&CountedRequest<'_>),
    ) {
        self.requests.event(model, &engine.host, event);
        if !self.requests.done.is_empty() {
            self.take_requests(model, engine, out);
        }
    }

    pub(super) fn finish(
        &mut self,
        model: &HostModel<'_>,
        engine: &Engine,
        out: &mut impl FnMut(&CountedRequest<'_>),
    ) {
        self.requests.finish(model, &engine.host);
        self.take_requests(model, engine, out);
    }

    fn take_requests(
        &mut self,
        model: &HostModel<'_>,
        engine: &Engine,
        out: &mut impl FnMut(&CountedRequest<'_>),
    ) {
        let mut done = std::mem::take(&mut self.requests.done);
        for request in done.drain(..) {
            if let Some(family) = self.family_if_chosen(model, &request) {
                self.count(model, &request).iter().for_each(&mut *out);
                if self.worst.has_room_for(request.length()) {
                    let steps = self.explain((model, engine), &request, family);
                    self.worst.add(request.length(), (request, steps));
                }
            }
        }
        self.requests.done = done;
    }

    fn family_if_chosen(&self, model: &HostModel<'_>, request: &Request) -> Option<Family> {
        let family = self.requests.family(request.vm, request.device)?;
        // A card's other doorbells only give it more room for packets.
        let is_request = match (request.ending, request.device) {
            (Ending::Unanswered, _) => false,
            (Ending::Answered, Device::Doorbell(_)) => family == Family::Disk,
            _ => true,
        };
        let is_of_a_chosen_task = || {
            let guest =
                model.vcpu_table.vms[request.vm].machine.map(|guest| &model.machines[guest]);
            request.task.zip(guest).is_some_and(|(task, guest)| {
                TaskChoice::any(&self.tasks, task.pid, guest.tasks.name(task).as_bytes())
            })
        };
        let is_chosen = request.end() > model.start
            && request.start() < model.scope.to
            && model.scope.includes(Some(request.vm))
            && (self.tasks.is_empty() || is_of_a_chosen_task());
        (is_request && is_chosen).then_some(family)
    }

    fn count<'a>(
        &mut self,
        model: &HostModel<'_>,
        request: &'a Request,
    ) -> Option<CountedRequest<'a>> {
        if request.ending != Ending::Answered || self.rows.len() >= MOST_DEVICES {
            return None;
        }
        let direction = request.operation.filter(|_| matches!(request.device, Device::Tap(_)));
        let (row, mut by_step) = ((request.vm, request.device, direction), [Nanos::ZERO; _]);
        let link = request.steps.iter().map(|step| step.link).max().unwrap_or(Link::Certain);
        let totals = self.rows.entry(row).or_default();
        totals.lengths.add(request.length(), 1);
        totals.statistical += u64::from(link == Link::Statistical);
        for step in &request.steps {
            let (kind, outside) = StepKind::of(model, request.device, step);
            by_step[kind as usize] += step.length();
            totals.by_step[kind as usize] += step.length();
            if let Some(outside) =
                outside.filter(|it| totals.outside.has_room_for(it, MOST_OUTSIDERS))
            {
                totals.outside.add(outside, step.length());
            }
        }
        Some(CountedRequest { request, row, by_step, link })
    }
}
