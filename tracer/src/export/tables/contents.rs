//! Each table's columns, and what goes into them. `docs/tables.md` describes them.

use anyhow::Result;
use foldhash::HashMap;

use super::rows::{NONE, Rows, StateKey};
use super::table::Kind::{Json, MaybeNumber, Name as Text, Number};
use super::table::{Column, NULL, Name, Table, signed};
use crate::analysis::engine::Cause;
use crate::analysis::io::STEP_KINDS;
use crate::analysis::latency::Origin;
use crate::analysis::overview::Overview;
use crate::analysis::why::{Describer, Finding};
use crate::base::ids::{MachineIndex, Pid, VcpuIndex};
use crate::base::json::name_of;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Need;
use crate::model::HostModel;
use crate::model::origin;
use crate::model::quality::DataQuality;
use crate::model::state::StateKind;
use crate::model::tasks::Task;
use crate::report::put_fields;
use crate::timeline::{OnProgress, PROGRESS_STEP};

/// The table that says which recordings a folder has.
pub(super) const RECORDINGS: &str = "recordings";

/// Makes one table's file: its name, its columns, and what fills it.
pub(super) type Write<'a> = &'a mut dyn FnMut(
    &'static str,
    &[Column],
    Box<dyn FnOnce(&mut Table<'_>) -> Result<()> + '_>,
) -> Result<()>;

#[rustfmt::skip]
const STATES: &[Column] = &[
    ("vm", Text), ("vcpu", MaybeNumber), ("state", Text), ("start_ns", Number), ("end_ns", Number),
    ("cause", Text), ("culprit", Text), ("reason", Text), ("task", Text), ("pid", MaybeNumber),
];
#[rustfmt::skip]
const EXITS: &[Column] = &[
    ("vm", Text), ("vcpu", MaybeNumber), ("kind", Text), ("reason", Text), ("subject", Text),
    ("start_ns", Number), ("on_cpu_ns", Number), ("off_cpu_ns", MaybeNumber), ("paused_ns", MaybeNumber),
    ("task", Text), ("pid", MaybeNumber),
];
#[rustfmt::skip]
const WAKEUPS: &[Column] = &[
    ("vm", Text), ("task", Text), ("pid", Number), ("cpu", Number), ("since", Text),
    ("start_ns", Number), ("end_ns", Number), ("latency_ns", Number),
];
/// The last are in the order of [`STEP_KINDS`].
#[rustfmt::skip]
const IO: &[Column] = &[
    ("vm", Text), ("device", Text), ("kind", Text), ("operation", Text), ("host_device", Text),
    ("link", Text), ("task", Text), ("pid", MaybeNumber), ("bytes", MaybeNumber), ("sector", MaybeNumber),
    ("start_ns", Number), ("end_ns", Number), ("latency_ns", Number),
    ("guest_queue_ns", Number), ("doorbell_ns", Number), ("backend_wait_ns", Number), ("backend_ns", Number),
    ("backend_blocked_ns", Number), ("limit_ns", Number), ("host_queue_ns", Number), ("host_disk_ns", Number),
    ("outside_ns", Number), ("interrupt_ns", Number), ("completion_ns", Number), ("unknown_ns", Number),
];
#[rustfmt::skip]
const FINDINGS: &[Column] = &[
    ("vm", Text), ("cause", Text), ("culprit", Text), ("ns", Number), ("count", Number),
    ("worst_ns", Number), ("worst_at_ns", Number), ("evidence", Text), ("cure", Text),
];
#[rustfmt::skip]
const EVENTS: &[Column] = &[
    ("vm", Text), ("time_ns", Number), ("cpu", Number), ("task", Text), ("pid", Number),
    ("system", Text), ("event", Text), ("fields", Json),
];
const FILES: &[Column] =
    &[("file", Text), ("kernel", Text), ("start_ns", Number), ("end_ns", Number), ("lost", Number)];

#[inline]
fn known(number: u64) -> i64 {
    if number == NONE { NULL } else { signed(number) }
}

/// What one table calls the guests' tasks.
#[derive(Default)]
struct TaskNames(HashMap<(MachineIndex, u64), Name>);

impl TaskNames {
    /// Its name and its pid.
    #[inline]
    fn of(
        &mut self,
        table: &mut Table<'_>,
        model: &HostModel<'_>,
        guest: Option<MachineIndex>,
        bits: u64,
    ) -> (Name, i64) {
        let Some(guest) = guest.filter(|_| bits != NONE) else { return (Name::default(), NULL) };
        let task = Task::from_bits(bits);
        let name = || table.name(Some(model.machines[guest].tasks.name(task)));
        (*self.0.entry((guest, bits)).or_insert_with(name), task.pid.0.into())
    }
}

/// What the rows of one vCPU have in common.
#[derive(Clone, Copy)]
struct VcpuCells {
    vm: Name,
    number: i64,
    guest: Option<MachineIndex>,
    range: (Ticks, Ticks),
}

impl VcpuCells {
    /// `None` if its VM is not a chosen one.
    fn of(table: &mut Table<'_>, model: &HostModel<'_>, vcpu: VcpuIndex) -> Option<Self> {
        let (own, vm) = (model.vcpu_table[vcpu], model.vcpu_table.vm_of(vcpu));
        model.scope.includes(own.vm).then(|| Self {
            vm: table.name(vm.map(|vm| &vm.name)),
            number: own.id.map(|id| id.0).or(own.cpu.map(|cpu| cpu.0)).map_or(NULL, i64::from),
            guest: vm.and_then(|vm| vm.machine),
            range: model.scope.range_of(own.vm),
        })
    }
}

/// All but the events.
pub(super) fn write_analyses(
    overview: &Overview<'_>,
    Rows { states, exits, wakeups, requests, .. }: Rows,
    findings: &[Finding],
    write: Write<'_>,
) -> Result<()> {
    let (model, describer) = (&overview.model, &overview.describer());
    write(
        "vcpu_states",
        STATES,
        Box::new(|table| {
            let meanings: Vec<_> =
                states.keys().map(|key| state_cells(table, describer, key)).collect();
            let mut tasks = TaskNames::default();
            states.replay(
                &meanings,
                |&(vcpu, [state, cause, culprit, reason]), [start, task, end]| {
                    let (start, end) = (start.max(vcpu.range.0.0), end.min(vcpu.range.1.0));
                    if start >= end {
                        return Ok(());
                    }
                    let (task, pid) = tasks.of(table, model, vcpu.guest, task);
                    let names = [vcpu.vm, state, cause, culprit, reason, task];
                    table.push(
                        Ticks(start),
                        &names,
                        &[vcpu.number, signed(start), signed(end), pid],
                    )
                },
            )
        }),
    )?;
    write(
        "exits",
        EXITS,
        Box::new(|table| {
            let meanings = exits.keys().map(|(vcpu, reason, subject)| {
                let kind = if reason.is_halt { "halt" } else { "exit" };
                let names = [kind, model.reasons.name(reason)].map(|text| table.name(Some(text)));
                let subject = table.name(subject.map(|subject| subject.to_string()));
                Some((
                    VcpuCells::of(table, model, vcpu).filter(|_| model.sees_exits())?,
                    names,
                    subject,
                ))
            });
            let (meanings, mut tasks) = (meanings.collect::<Vec<_>>(), TaskNames::default());
            let has_switches = model.host().has(Need::SWITCHES);
            exits.replay(
                &meanings,
                |&(vcpu, [kind, reason], subject), [start, task, on_cpu, off_cpu, paused]| {
                    let (task, pid) = tasks.of(table, model, vcpu.guest, task);
                    let [off_cpu, paused] = [off_cpu, paused]
                        .map(|time| if has_switches { signed(time) } else { NULL });
                    let numbers =
                        [vcpu.number, signed(start), signed(on_cpu), off_cpu, paused, pid];
                    table.push(Ticks(start), &[vcpu.vm, kind, reason, subject, task], &numbers)
                },
            )
        }),
    )?;
    write(
        "wakeups",
        WAKEUPS,
        Box::new(|table| {
            let meanings = wakeups.keys().map(|(guest, origin)| {
                let since = match origin {
                    Origin::Timer => "timer",
                    Origin::Waking => "woken",
                    Origin::Pause | Origin::Stall => "paused",
                };
                Some((guest, table.name(model.vcpu_table.name_of(guest)), table.name(Some(since))))
            });
            let (meanings, mut tasks) = (meanings.collect::<Vec<_>>(), TaskNames::default());
            wakeups.replay(&meanings, |&(guest, vm, since), [start, task, cpu, latency]| {
                let (task, pid) = tasks.of(table, model, Some(guest), task);
                let [cpu, start_ns, end, latency] =
                    [cpu, start, start.saturating_add(latency), latency].map(signed);
                table.push(Ticks(start), &[vm, task, since], &[pid, cpu, start_ns, end, latency])
            })
        }),
    )?;
    write(
        "io",
        IO,
        Box::new(|table| {
            let devices = overview.requests.names(describer);
            let meanings = requests.keys().map(|(row, operation, link)| {
                let (vm, device) = (&model.vcpu_table.vms[row.0], devices.get(&row)?.clone());
                let (kind, operation) = (name_of(&device.kind), operation.as_ref().map(name_of));
                let texts = [
                    Some(vm.name.clone()),
                    Some(device.device),
                    Some(kind),
                    operation,
                    device.host_device,
                    Some(name_of(&link)),
                ];
                Some((vm.machine, texts.map(|text| table.name(text))))
            });
            let (meanings, mut tasks) = (meanings.collect::<Vec<_>>(), TaskNames::default());
            requests.replay(
                &meanings,
                |&(guest, [vm, device, kind, operation, on_host, link]),
                 [start, task, bytes, sector, steps @ ..]| {
                    let (task, pid) = tasks.of(table, model, guest, task);
                    let latency: Nanos = steps.into_iter().map(Nanos).sum();
                    let [start_ns, end, latency] =
                        [start, Ticks(start).plus(latency).0, latency.0].map(signed);
                    let mut numbers = [0; 6 + STEP_KINDS.len()];
                    numbers[..6].copy_from_slice(&[
                        pid,
                        known(bytes),
                        known(sector),
                        start_ns,
                        end,
                        latency,
                    ]);
                    numbers[6..].copy_from_slice(&steps.map(signed));
                    table.push(
                        Ticks(start),
                        &[vm, device, kind, operation, on_host, link, task],
                        &numbers,
                    )
                },
            )
        }),
    )?;
    write(
        "findings",
        FINDINGS,
        Box::new(|table| findings.iter().try_for_each(|one| push_finding(table, one))),
    )
}

fn state_cells(
    table: &mut Table<'_>,
    describer: &Describer<'_>,
    key: StateKey,
) -> Option<(VcpuCells, [Name; 4])> {
    let model = describer.model;
    let culprit = key
        .blame
        .and_then(|(cause, culprit)| describer.culprit(key.vcpu, cause, culprit).in_short());
    let reason = key.exit.filter(|_| model.sees_exits() && key.state != StateKind::Unknown);
    let texts = [
        Some(key.state.name(model.sees_exits())),
        key.blame.map(|(cause, _)| Cause::id(cause)),
        culprit.as_deref(),
        reason.map(|reason| model.reasons.name(reason)),
    ];
    Some((VcpuCells::of(table, model, key.vcpu)?, texts.map(|text| table.name(text))))
}

fn push_finding(table: &mut Table<'_>, finding: &Finding) -> Result<()> {
    let Finding { vm, cause, ns, count, worst_ns, worst_at_ns, culprit, evidence, cure, .. } =
        finding;
    let (culprit, evidence) = (culprit.in_short(), evidence.join(". "));
    let texts = [vm.as_deref(), Some(cause.id()), culprit.as_deref(), Some(&evidence), Some(cure)];
    let names = texts.map(|text| table.name(text));
    table.push(*worst_at_ns, &names, &[ns.0, *count, worst_ns.0, worst_at_ns.0].map(signed))
}

pub(super) fn write_recording(
    model: &HostModel<'_>,
    quality: &DataQuality,
    write: Write<'_>,
) -> Result<()> {
    let file = model.scope.host_file();
    let lost =
        quality.guests.iter().map(|guest| guest.lost).fold(quality.lost, u64::saturating_add);
    write(
        RECORDINGS,
        FILES,
        Box::new(|table| {
            let path = std::path::absolute(file.path())?.display().to_string();
            let names = [Some(path), origin::Origin::of(file).kernel].map(|text| table.name(text));
            table.push(
                quality.from_ns,
                &names,
                &[quality.from_ns.0, quality.to_ns.0, lost].map(signed),
            )
        }),
    )
}

/// In a pass of its own. Tasks are called as in `report`.
pub(super) fn write_events(
    model: &HostModel<'_>,
    progress: OnProgress<'_>,
    write: Write<'_>,
) -> Result<()> {
    let scope = model.scope;
    write(
        "events",
        EVENTS,
        Box::new(|table| {
            let machines = MachineIndex::all(model.machines.len());
            let vms = machines.map(|one| {
                scope.includes_machine(one).then(|| table.name(model.vcpu_table.name_of(one)))
            });
            let vms: Vec<_> = vms.collect();
            let mut tasks = HashMap::<(MachineIndex, Pid), Name>::default();
            let mut kinds = HashMap::<(MachineIndex, u16), [Name; 2]>::default();
            let mut events = scope.recording.events_within(&(scope.from..=scope.to));
            for count in 0u64.. {
                if count.is_multiple_of(PROGRESS_STEP) {
                    progress(events.progress());
                }
                let Some(event) = events.next_until(scope.to) else { break };
                let (machine, pid, time) = (event.machine_id(), event.pid(), event.time());
                let is_wanted =
                    time >= scope.from && event.machine().is_on_time_line(event.buffer());
                let Some(vm) = vms[machine].filter(|_| is_wanted) else { continue };
                let task =
                    || table.name(event.machine().task_name(pid).map(String::from_utf8_lossy));
                let task = *tasks.entry((machine, pid)).or_insert_with(task);
                let kind = || [event.system(), event.name()].map(|text| table.name(Some(text)));
                let [system, name] = *kinds.entry((machine, event.id())).or_insert_with(kind);
                put_fields(&event, &mut table.json);
                table.push(
                    time,
                    &[vm, task, system, name],
                    &[signed(time.0), event.cpu().0.into(), pid.0.into()],
                )?;
            }
            Ok(())
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_has_its_column_and_each_column_its_place_in_the_manual() {
        let steps = STEP_KINDS.map(|(kind, _)| name_of(&kind) + "_ns");
        assert!(IO[IO.len() - steps.len()..].iter().map(|column| column.0).eq(&steps));
        let page =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/tables.md"))
                .unwrap();
        for (name, _) in [STATES, EXITS, WAKEUPS, IO, FINDINGS, EVENTS, FILES].concat() {
            assert!(page.contains(&format!("`{name}`")), "{name}");
        }
    }
}
