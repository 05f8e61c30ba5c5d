//! The steps of a request as a user sees them: their kinds, and what held each up.

use serde::Serialize;

use super::RequestLog;
use crate::analysis::engine::{Blame, Cause, Culprit, Detail, Engine, Piece, Spent};
use crate::analysis::requests::{self, Delay, Device, Family, Link, Request, Stage, Step};
use crate::base::time::Nanos;
use crate::model::HostModel;
use crate::model::stats::TimeTotals;
use crate::model::tasks::Task;

/// Steps on the host that are each less than this share of their request, in percent, are joined.
const SMALL_STEP: u64 = 5;

/// `docs/io.md` says what each is.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StepKind {
    GuestQueue,
    Doorbell,
    BackendWait,
    Backend,
    BackendBlocked,
    Limit,
    HostQueue,
    HostDisk,
    Outside,
    Interrupt,
    Completion,
    Unknown,
}

/// Each at its own position, with its words.
pub(crate) const STEP_KINDS: [(StepKind, &str); 12] = [
    (StepKind::GuestQueue, "guest's queue"),
    (StepKind::Doorbell, "doorbell"),
    (StepKind::BackendWait, "back end's wait for a CPU"),
    (StepKind::Backend, "back end"),
    (StepKind::BackendBlocked, "back end blocked"),
    (StepKind::Limit, "I/O limit"),
    (StepKind::HostQueue, "host's queue"),
    (StepKind::HostDisk, "host's disk"),
    (StepKind::Outside, "outside the VMM"),
    (StepKind::Interrupt, "interrupt"),
    (StepKind::Completion, "completion"),
    (StepKind::Unknown, "unknown"),
];

impl StepKind {
    /// For a step outside the VMM, also what was there.
    #[inline]
    pub(crate) fn of(
        model: &HostModel<'_>,
        device: Device,
        step: &Step,
    ) -> (Self, Option<Culprit>) {
        let outside = |source| (Self::Outside, Some(requests::outside(model, source)));
        let kind = match step.stage {
            Stage::GuestQueue => Self::GuestQueue,
            Stage::Doorbell(_) => Self::Doorbell,
            Stage::Work(_) | Stage::Waking(_) => Self::Backend,
            Stage::CpuWait(..) => Self::BackendWait,
            // A packet that waits in its tap has no other place to be.
            Stage::Asleep { waker, .. } if step.is_idle() && !matches!(device, Device::Tap(_)) => {
                return outside(requests::source_of(waker));
            }
            Stage::Asleep { .. } => Self::BackendBlocked,
            Stage::Limit { .. } => Self::Limit,
            Stage::HostQueue { .. } => Self::HostQueue,
            Stage::HostDisk { .. } => Self::HostDisk,
            Stage::Outside(source) => return outside(source),
            Stage::Interrupt(_) => Self::Interrupt,
            Stage::Completion(_) => Self::Completion,
            Stage::Unknown => Self::Unknown,
        };
        (kind, None)
    }

    pub(crate) fn words(self) -> &'static str {
        STEP_KINDS[self as usize].1
    }
}

/// One step, or several in a row.
#[derive(Debug)]
pub(super) struct ExplainedStep {
    /// With the stage of the first.
    pub(super) step: Step,
    pub(super) kind: StepKind,
    /// Whether it is made of small ones of several kinds.
    pub(super) is_mixed: bool,
    pub(super) outside: Option<Culprit>,
    blames: TimeTotals<Blame>,
}

impl ExplainedStep {
    /// What held it up for at least a tenth of its time, the longest first.
    pub(super) fn delays(&self) -> impl Iterator<Item = (Blame, Nanos)> {
        let all =
            self.blames.largest_first().into_iter().map(|(blame, amount)| (blame, amount.time));
        all.take_while(|found| found.1.0 >= self.step.length().0 / 10)
    }
}

/// What a vCPU did in a piece, other than getting on with a request.
fn blame_for(piece: &Piece, stage: Stage, own: Option<Task>) -> Option<Blame> {
    match (piece.spent, piece.slice.guest.task) {
        (Spent::Lost(blame), _)
            if !blame.cause.is_ordinary() && blame.detail != Detail::AsyncFault =>
        {
            Some(Blame { detail: Detail::None, ..blame })
        }
        (Spent::Guest, Some(task))
            if matches!(stage, Stage::Completion(_))
                && piece.slice.guest.irq.is_none()
                && task != Task::IDLE
                && Some(task) != own =>
        {
            Some(Blame::new(Cause::GuestTask, Culprit::GuestTask(task)))
        }
        _ => None,
    }
}

impl RequestLog {
    /// To be called as soon as a request has ended, while its past is still kept.
    pub(super) fn explain(
        &self,
        (model, engine): (&HostModel<'_>, &Engine),
        request: &Request,
        family: Family,
    ) -> Vec<ExplainedStep> {
        let is_small = |step: &Step| {
            let is_inner = !matches!(
                step.stage,
                Stage::GuestQueue
                    | Stage::Doorbell(_)
                    | Stage::Interrupt(_)
                    | Stage::Completion(_)
                    | Stage::Unknown
            );
            let is_own_io = step.link == Link::Certain
                && matches!(step.stage, Stage::HostDisk { .. } | Stage::Limit { .. });
            is_inner && !is_own_io && step.length().0 < request.length().0 / 100 * SMALL_STEP
        };
        let (mut all, mut was_small) = (Vec::<ExplainedStep>::new(), false);
        for step in &request.steps {
            let (kind, outside) = StepKind::of(model, request.device, step);
            let is_alike = |last: &ExplainedStep| {
                let is_plain =
                    matches!(kind, StepKind::Backend | StepKind::Interrupt | StepKind::Completion);
                last.kind == kind && (is_plain || last.step.stage == step.stage)
            };
            match all.last_mut() {
                Some(last) if is_alike(last) && !last.is_mixed || was_small && is_small(step) => {
                    if last.kind != kind {
                        (last.kind, last.is_mixed, last.outside) = (StepKind::Backend, true, None);
                    }
                    (last.step.to, last.step.link) = (step.to, last.step.link.max(step.link));
                    was_small &= is_small(step);
                }
                _ => {
                    let blames = TimeTotals::default();
                    all.push(ExplainedStep { step: *step, kind, is_mixed: false, outside, blames });
                    was_small = is_small(step);
                }
            }
            let last = all.len() - 1;
            self.add_blames((model, engine), (request, step), family, &mut all[last].blames);
        }
        all
    }

    fn add_blames(
        &self,
        (model, engine): (&HostModel<'_>, &Engine),
        (request, step): (&Request, &Step),
        family: Family,
        blames: &mut TimeTotals<Blame>,
    ) {
        if let Stage::Doorbell(vcpu) | Stage::Interrupt(vcpu) | Stage::Completion(vcpu) = step.stage
        {
            for piece in engine.pieces_within(model, &self.recent, vcpu, (step.from, step.to)) {
                let blame = blame_for(&piece, step.stage, request.task);
                blame.into_iter().for_each(|blame| blames.add(blame, piece.length()));
            }
        }
        let mut add = |delay: Delay| blames.add(delay.blame(family), delay.length());
        self.requests.delays((model, &engine.host), (request, step), &mut add);
    }
}
