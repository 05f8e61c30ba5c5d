//! The answer of `io`. `docs/json.md` describes the fields.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::narrator::Narrator;
use super::steps::StepKind;
use super::{RequestLog, RowKey, Totals};
use crate::analysis::engine::{Cause, Engine};
use crate::analysis::requests::{Device, Family, Link};
use crate::analysis::why::{Describer, NamedCulprit};
use crate::base::ids::{VcpuIndex, VmIndex};
use crate::base::json::name_of;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::Need;
use crate::model::HostModel;
use crate::model::io::Operation;
use crate::model::notes::{AnswerNote, Unanswerable};
use crate::model::quality::DataQuality;
use crate::model::roles::GuestTask;
use crate::model::tasks::Task;

#[derive(Debug, Serialize)]
pub(crate) struct IoReport {
    pub(crate) devices: Vec<DeviceRow>,
    pub(crate) worst: Vec<RequestStory>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
}

#[derive(Debug, Serialize)]
pub(crate) struct DeviceRow {
    pub(crate) vm: String,
    pub(crate) device: String,
    pub(crate) kind: Family,
    pub(crate) direction: Option<Operation>,
    pub(crate) host_device: Option<String>,
    pub(crate) count: u64,
    pub(crate) statistical: u64,
    pub(crate) median_ns: Option<Nanos>,
    pub(crate) p99_ns: Option<Nanos>,
    pub(crate) max_ns: Option<Nanos>,
    pub(crate) ns: Nanos,
    pub(crate) parts: Vec<StepShare>,
    pub(crate) outside: Option<String>,
    pub(crate) dropped: Vec<Drops>,
}

#[derive(Debug, Serialize)]
pub(crate) struct StepShare {
    pub(crate) step: StepKind,
    pub(crate) ns: Nanos,
}

#[derive(Debug, Serialize)]
pub(crate) struct Drops {
    pub(crate) reason: Option<String>,
    pub(crate) count: u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct RequestStory {
    pub(crate) vm: String,
    pub(crate) device: String,
    pub(crate) operation: Option<Operation>,
    pub(crate) bytes: Option<u64>,
    pub(crate) sector: Option<u64>,
    pub(crate) host_sector: Option<u64>,
    pub(crate) task: Option<GuestTask>,
    pub(crate) start_ns: Ticks,
    pub(crate) ns: Nanos,
    pub(crate) finished: bool,
    pub(crate) steps: Vec<StepLine>,
    /// The one that made it, or else any of its VM.
    #[serde(skip)]
    pub(crate) vcpu: VcpuIndex,
    #[serde(skip)]
    pub(crate) subject: Option<Task>,
}

#[derive(Debug, Serialize)]
pub(crate) struct StepLine {
    pub(crate) ns: Nanos,
    pub(crate) side: &'static str,
    pub(crate) step: StepKind,
    pub(crate) link: Link,
    pub(crate) text: String,
    pub(crate) delays: Vec<StepDelay>,
    /// Whether `text` says all that they do.
    #[serde(skip)]
    pub(crate) names_delays: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct StepDelay {
    pub(crate) ns: Nanos,
    pub(crate) cause: Cause,
    pub(crate) culprit: NamedCulprit,
}

impl RequestStory {
    pub(crate) fn has_guesses(&self) -> bool {
        self.steps.iter().any(|step| step.link == Link::Statistical)
    }
}

/// What a device is called.
#[derive(Clone, Debug)]
pub(crate) struct DeviceName {
    pub(crate) device: String,
    pub(crate) kind: Family,
    pub(crate) host_device: Option<String>,
}

impl DeviceName {
    /// With a card's direction.
    pub(crate) fn label(&self, direction: Option<Operation>) -> String {
        direction.map_or(self.device.clone(), |way| format!("{} {}", self.device, name_of(&way)))
    }
}

impl RequestLog {
    /// The devices that the answer has a row for.
    pub(crate) fn names(&self, describer: &Describer<'_>) -> HashMap<RowKey, DeviceName> {
        let narrator = Narrator { describer, requests: &self.requests };
        let name = |&key: &RowKey| {
            let (device, host_device) = narrator.names(key.0, key.1);
            Some((
                key,
                DeviceName { device, kind: self.requests.family(key.0, key.1)?, host_device },
            ))
        };
        self.shown_rows().filter_map(|row| name(row.0)).collect()
    }

    /// Beside a guest's own disks, a doorbell's device is one of files, or the same seen twice.
    fn shown_rows(&self) -> impl Iterator<Item = (&RowKey, &Totals)> {
        let guest_disks = self.rows.keys().filter(|key| matches!(key.1, Device::GuestDisk(_)));
        let has_guest_disks: HashSet<_> = guest_disks.map(|key| key.0).collect();
        self.rows.iter().filter(move |(key, _)| {
            !matches!(key.1, Device::Doorbell(_)) || !has_guest_disks.contains(&key.0)
        })
    }

    pub(in crate::analysis) fn report(
        &mut self,
        model: &HostModel<'_>,
        engine: &Engine,
    ) -> Result<IoReport, Unanswerable> {
        let mut quality = DataQuality::new(model, &[])?;
        if !engine.host.sees_io
            && !model.host().has(Need::DEVICE_INTERRUPTS)
            && self.rows.is_empty()
        {
            return Err(Unanswerable::NoIo { host: model.scope.host_file().path().into() });
        }
        if !engine.host.sees_io {
            quality.notes.push(AnswerNote::IoNotRecorded);
        }
        quality.should_have_guests(
            model,
            "a request is what lies between a doorbell and an interrupt",
        );

        for vm in
            VmIndex::all(model.vcpu_table.vms.len()).filter(|&vm| model.scope.includes(Some(vm)))
        {
            for (index, tap) in self.requests.taps(vm) {
                for &(direction, _) in tap.drops.keys() {
                    self.rows.entry((vm, Device::Tap(index), Some(direction))).or_default();
                }
            }
            let settings = engine.host.settings_of(&model.vcpu_table, vm);
            if settings.is_some_and(|settings| settings.devices.has_passthrough) {
                quality
                    .notes
                    .push(AnswerNote::Passthrough { vm: model.vcpu_table.vms[vm].name.clone() });
            }
        }
        let narrator =
            Narrator { describer: &Describer::new(model, &engine.host), requests: &self.requests };
        let mut rows: Vec<_> = self.shown_rows().collect();
        rows.sort_by_key(|&(key, totals)| (Reverse(totals.lengths.max()), key));
        let devices =
            rows.into_iter().filter_map(|(key, totals)| narrator.row(*key, totals)).collect();
        let worst = self
            .worst
            .take()
            .into_iter()
            .filter_map(|(request, steps)| narrator.story(&request, &steps));
        Ok(IoReport { devices, worst: worst.collect(), quality })
    }
}
