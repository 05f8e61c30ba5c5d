//! Names the devices of `io`, and puts the steps of a request into words.

use std::cmp::Reverse;

use super::report::{DeviceRow, Drops, RequestStory, StepDelay, StepLine, StepShare};
use super::steps::{ExplainedStep, STEP_KINDS, StepKind};
use super::{RowKey, Totals};
use crate::analysis::engine::{Blame, Cause, Culprit};
use crate::analysis::requests::{Device, Ending, Request, Requests, Stage};
use crate::analysis::why::Describer;
use crate::base::ids::{VcpuIndex, VmIndex};
use crate::base::time::Nanos;
use crate::format::private::disks::Disks;
use crate::model::roles::GuestTask;

/// What is outside a VMM is named if a device spends this share of its time there, in percent.
const NOTABLE_SHARE: u64 = 10;

pub(super) struct Narrator<'a> {
    pub(super) describer: &'a Describer<'a>,
    pub(super) requests: &'a Requests,
}

impl Narrator<'_> {
    fn vm_name(&self, vm: VmIndex) -> String {
        self.describer.model.vcpu_table.vms[vm].name.clone()
    }

    /// What the guest calls a device, or else what the host sees of it, and its end on the host.
    pub(super) fn names(&self, vm: VmIndex, device: Device) -> (String, Option<String>) {
        let model = self.describer.model;
        let host_disk =
            self.requests.host_disk(vm, device).map(|disk| self.describer.disks.name(disk));
        match device {
            Device::GuestDisk(disk) => {
                let guest = model.vcpu_table.vms[vm].machine;
                let disks =
                    guest.map(|guest| Disks::of(model.scope.recording.machines()[guest].head()));
                (disks.unwrap_or_default().name(disk), host_disk)
            }
            Device::Doorbell(address) => (format!("doorbell {:#x}", address.0), host_disk),
            Device::Server(thread) => (format!("thread {}", thread.pid), host_disk),
            Device::Tap(index) => {
                let tap = self.requests.tap(vm, index);
                (tap.card().unwrap_or(tap.name.clone()), Some(tap.name.clone()))
            }
        }
    }

    fn any_vcpu(&self, vm: VmIndex) -> Option<VcpuIndex> {
        self.describer.model.vcpu_table.vcpus_of(vm).next()
    }

    pub(super) fn row(
        &self,
        (vm, device, direction): RowKey,
        totals: &Totals,
    ) -> Option<DeviceRow> {
        let ((name, host_device), lengths) = (self.names(vm, device), &totals.lengths);
        let shares =
            STEP_KINDS.iter().zip(totals.by_step).map(|(kind, ns)| StepShare { step: kind.0, ns });
        let parts: Vec<_> = shares.filter(|share| share.ns > Nanos::ZERO).collect();
        let (ns, vcpu): (Nanos, _) = (parts.iter().map(|share| share.ns).sum(), self.any_vcpu(vm)?);
        let is_notable = totals.by_step[StepKind::Outside as usize].0 >= ns.0 / 100 * NOTABLE_SHARE;
        // A server that more work wakes does not show what it was waiting for.
        let mut outside = totals.outside.largest_first();
        outside.sort_by_key(|found| found.0 == Culprit::Outside);
        let mut dropped = Vec::new();
        if let Device::Tap(index) = device {
            let drops = self.requests.tap(vm, index).drops.iter();
            let drops =
                drops.filter(|(key, _)| Some(key.0) == direction).map(|(_, own)| own.clone());
            dropped.extend(drops.map(|(reason, count)| Drops { reason, count }));
            dropped.sort_by_key(|drops| Reverse(drops.count));
        }
        Some(DeviceRow {
            vm: self.vm_name(vm),
            device: name,
            kind: self.requests.family(vm, device)?,
            direction,
            host_device,
            count: lengths.count(),
            statistical: totals.statistical,
            median_ns: lengths.percentile(50),
            p99_ns: lengths.percentile(99),
            max_ns: lengths.max(),
            ns,
            parts,
            outside: outside
                .first()
                .filter(|_| is_notable)
                .map(|found| self.describer.outside(found.0, vcpu)),
            dropped,
        })
    }

    pub(super) fn story(&self, request: &Request, steps: &[ExplainedStep]) -> Option<RequestStory> {
        let vcpu = request.vcpu.or_else(|| self.any_vcpu(request.vm))?;
        let task = request.task.and_then(|task| self.describer.roles.guest_task(task, vcpu));
        let line = |one: &ExplainedStep| {
            let delay = |(blame, ns): (Blame, Nanos)| {
                let culprit = self.describer.culprit(vcpu, blame.cause, blame.culprit);
                StepDelay { ns, cause: blame.cause, culprit }
            };
            let is_about_a_vcpu =
                matches!(one.kind, StepKind::Doorbell | StepKind::Interrupt | StepKind::Completion);
            StepLine {
                ns: one.step.length(),
                side: if matches!(one.kind, StepKind::GuestQueue | StepKind::Completion) {
                    "guest"
                } else {
                    "host"
                },
                step: one.kind,
                link: one.step.link,
                text: self.text((request, task.as_ref()), vcpu, one),
                delays: one.delays().map(delay).collect(),
                names_delays: !is_about_a_vcpu
                    && one.kind != StepKind::Backend
                    && one.delays().count() < 2,
            }
        };
        Some(RequestStory {
            vm: self.vm_name(request.vm),
            device: self.names(request.vm, request.device).0,
            operation: request.operation,
            bytes: request.bytes,
            sector: request.sector,
            host_sector: request
                .on_host
                .filter(|transfer| transfer.sectors > 0)
                .map(|transfer| transfer.sector),
            start_ns: request.start(),
            ns: request.length(),
            finished: request.ending == Ending::Answered,
            steps: steps.iter().map(line).collect(),
            task,
            vcpu,
            subject: request.task,
        })
    }

    fn text(
        &self,
        (request, task): (&Request, Option<&GuestTask>),
        vcpu: VcpuIndex,
        one: &ExplainedStep,
    ) -> String {
        let describer = &self.describer;
        let thread = |thread| {
            let task = describer.roles.host_task(thread, vcpu);
            task.job_text().map_or(task.to_string(), String::from)
        };
        match one.step.stage {
            _ if one.is_mixed => "back end, in short steps".into(),
            Stage::GuestQueue if matches!(request.device, Device::Tap(_)) => {
                "queued for the card".into()
            }
            Stage::GuestQueue => "queued in the block layer".into(),
            Stage::Doorbell(_) => "doorbell".into(),
            Stage::Work(_) | Stage::Waking(_) => "back end at work".into(),
            Stage::CpuWait(waiter, cpu) => {
                let behind = match one.delays().next().map(|found| found.0.culprit) {
                    Some(Culprit::HostTask(other)) => {
                        format!(", behind {}", describer.roles.host_task(other, vcpu))
                    }
                    Some(Culprit::Limit(limit)) => {
                        format!(", throttled by {}", describer.roles.limit(limit))
                    }
                    _ => String::new(),
                };
                format!("{} waited for CPU {cpu}{behind}", thread(waiter))
            }
            Stage::Asleep { thread: sleeper, stack, .. } if one.outside.is_none() => {
                let place =
                    stack.map(|stack| format!(" in {}", describer.place(stack, Cause::Unknown)));
                format!("{} slept{}", thread(sleeper), place.unwrap_or_default())
            }
            Stage::Asleep { .. } | Stage::Outside(_) => {
                format!(
                    "not followed: {}",
                    describer.outside(one.outside.unwrap_or(Culprit::Outside), vcpu)
                )
            }
            Stage::Limit { disk, cgroup } => {
                let cgroup =
                    describer.io_cgroup(vcpu, cgroup).map_or("a cgroup", |own| &own.cgroup);
                format!("held back by the limit of {cgroup} on {}", describer.disks.name(disk))
            }
            Stage::HostQueue { disk, .. } => format!("queued for {}", describer.disks.name(disk)),
            Stage::HostDisk { disk, .. } => describer.disks.name(disk),
            Stage::Interrupt(_) => "interrupt, until the vCPU ran".into(),
            Stage::Completion(_) => match task.filter(|_| request.has_woken_task) {
                Some(task) => format!("completion, until {task} ran"),
                None => "completion".into(),
            },
            Stage::Unknown => "unknown".into(),
        }
    }
}
