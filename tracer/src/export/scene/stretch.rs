//! What a scene is about.

use super::{Look, Paint};
use crate::analysis::engine::Culprit;
use crate::analysis::io::RequestStory;
use crate::analysis::latency::Wakeup;
use crate::analysis::why::{Describer, Explained, Finding, LoggedStall};
use crate::base::ids::{MachineIndex, VcpuIndex};
use crate::base::json::name_of;
use crate::base::time::{Nanos, Ticks};
use crate::model::HostModel;
use crate::model::io::Operation;
use crate::model::tasks::Task;

/// What is shown has a margin of this part of its length on each side.
const MARGIN: u64 = 6;

#[derive(Clone, Debug, Default)]
pub(in crate::export) struct Stretch {
    pub(in crate::export) title: String,
    /// Sentences that say more.
    pub(in crate::export) details: Vec<String>,
    pub(in crate::export) start: Ticks,
    pub(in crate::export) end: Ticks,
    /// What those two moments are called. Without names there are no margins.
    pub(in crate::export) marks: Option<[&'static str; 2]>,
    /// With neither of these two, it is about all chosen VMs.
    pub(super) vcpu: Option<VcpuIndex>,
    pub(super) task: Option<(MachineIndex, Task)>,
    /// Whether that task should have been running throughout.
    pub(super) is_late: bool,
    /// A task of the host.
    pub(super) culprit: Option<Task>,
    pub(super) steps: Vec<(Nanos, Look)>,
}

impl Stretch {
    pub(in crate::export) fn between(start: Ticks, end: Ticks) -> Self {
        let title = format!("{} of a KVM host and its guests", Nanos::between(start, end));
        Self { title, start, end, ..Self::default() }
    }

    pub(in crate::export) fn of_wakeup(model: &HostModel<'_>, wakeup: &Wakeup) -> Self {
        let start = match wakeup {
            Wakeup { running: true, .. } => "paused",
            Wakeup { timer: true, .. } => "timer due",
            _ => "woken",
        };
        let largest = wakeup.parts.first();
        Self {
            title: wakeup.headline(),
            details: Vec::from_iter(
                largest.map(|it| format!("Largest part, {}: {}.", it.ns, it.text())),
            ),
            marks: Some([start, "runs"]),
            vcpu: model.vcpu_table.vcpu_at(wakeup.machine, wakeup.cpu),
            task: Some((wakeup.machine, wakeup.subject)),
            is_late: true,
            ..Self::between(wakeup.start_ns, wakeup.end_ns)
        }
    }

    pub(in crate::export) fn of_stall(
        describer: &Describer<'_>,
        finding: &Finding,
        stall: &LoggedStall,
    ) -> Self {
        let table = &describer.model.vcpu_table;
        let named = describer.culprit(stall.vcpu, finding.cause, stall.culprit).in_short();
        let named = named.map(|culprit| format!(": {culprit}")).unwrap_or_default();
        let hit = stall.task.and_then(|task| describer.roles.guest_task(task, stall.vcpu));
        Self {
            title: format!("{} lost {}", table.label(stall.vcpu), stall.time),
            details: [format!("{}{named}.", finding.cause.sentence())]
                .into_iter()
                .chain(hit.map(|task| format!("The guest's task was {task}.")))
                .collect(),
            marks: Some(["stall begins", "ends"]),
            vcpu: Some(stall.vcpu),
            task: table.guest_cpu(stall.vcpu).map(|place| place.0).zip(stall.task),
            culprit: match stall.culprit {
                Culprit::HostTask(task) | Culprit::OutsideTask(task) => Some(task),
                _ => None,
            },
            ..Self::between(stall.from, stall.to)
        }
    }

    pub(in crate::export) fn of_request(model: &HostModel<'_>, request: &RequestStory) -> Self {
        let RequestStory { vm, device, ns, vcpu, start_ns: start, .. } = request;
        let operation = match request.operation {
            Some(Operation::Send) => "sent packet".into(),
            Some(Operation::Receive) => "received packet".into(),
            None | Some(Operation::Other) => "request".into(),
            Some(operation) => name_of(&operation),
        };
        let took = if request.finished { "took" } else { "had not ended after" };
        let longest = request.steps.iter().max_by_key(|step| step.ns);
        let steps = request.steps.iter().map(|step| {
            let paint = if step.delays.is_empty() { Paint::Step } else { Paint::SlowStep };
            (step.ns, (paint, step.text.as_str().into()))
        });
        Self {
            title: format!("A {operation} on {device} of {vm} {took} {ns}"),
            details: Vec::from_iter(
                longest.map(|it| format!("Longest step, {}: {}.", it.ns, it.text)),
            ),
            marks: Some(["request", "done"]),
            vcpu: Some(*vcpu),
            task: model.vcpu_table.guest_cpu(*vcpu).map(|place| place.0).zip(request.subject),
            steps: steps.collect(),
            ..Self::between(*start, start.plus(*ns))
        }
    }

    pub(in crate::export) fn of_span(span: &Explained) -> Self {
        Self {
            title: span.headline(),
            details: vec![format!("{}.", span.largest_parts())],
            marks: Some(["span begins", "ends"]),
            task: Some(span.subject),
            ..Self::between(span.start_ns, span.start_ns.plus(span.ns))
        }
    }

    /// All that is shown.
    pub(in crate::export) fn window(&self) -> (Ticks, Ticks) {
        let length = Nanos::between(self.start, self.end);
        let margin = Nanos(self.marks.map_or(0, |_| length.0 / MARGIN + 1));
        (self.start.minus(margin), self.end.plus(margin))
    }
}
