//! The metrics of `tracer watch`. None is for a single vCPU or thread, so that a VM has about 20 series.

use tracer_common::stalls::{BUCKETS_MS, Histogram};

use super::tally::Counts;
use super::triage::Skip;
use crate::kernel::kvm::VmKey;
use crate::map::{LOSS_NAMES, MetricsText, VmAccount, escaped, vm_labels, with_label};

/// What there is to tell beside the VMs and the counts.
pub(super) struct Health<'a> {
    /// Each `-A`, and whether it is joined.
    pub(super) guests: Vec<(&'a str, bool)>,
    pub(super) lacks_slots: bool,
}

pub(super) fn render(vms: &[(VmKey, &VmAccount)], counts: &Counts, health: &Health<'_>) -> String {
    let labelled: Vec<_> =
        vms.iter().map(|&(key, vm)| (vm_labels(&vm.identity), key, vm)).collect();
    let mut page = MetricsText::default();
    page.single("vms", "VMs on this host.", vms.len());
    let vcpus = labelled.iter().map(|(labels, _, vm)| (labels, vm.vcpus.len()));
    page.family("vm_vcpus", "The vCPUs of a VM.", vcpus);

    let lost = labelled.iter().flat_map(|(labels, _, vm)| {
        let all = LOSS_NAMES.into_iter().zip(vm.lost).chain([("backend", vm.backend_lost)]);
        all.map(|(cause, time)| (with_label(labels, "cause", Some(cause)), seconds(time)))
    });
    page.family("vm_lost_seconds_total", "Time that a VM's threads were kept from running.", lost);
    page.head("vm_stall_seconds", "histogram", "The stalls of a VM's vCPUs that have ended.");
    labelled.iter().for_each(|(labels, _, vm)| stalls(&mut page, labels, &vm.histogram));

    let incidents = labelled.iter().flat_map(|(labels, key, _)| {
        let own = counts
            .incidents
            .range((*key, String::new())..)
            .take_while(|(other, _)| other.0 == *key);
        own.map(|((_, cause), count)| (with_label(labels, "cause", Some(cause)), count))
    });
    page.family("vm_incidents_total", "A VM's saved incidents, by their main cause.", incidents);
    page.single("incidents_total", "Incidents that were saved.", counts.saved);
    let skipped = Skip::ALL.into_iter().map(|skip| {
        (format!("reason=\"{}\"", skip.name()), counts.skipped.get(&skip).copied().unwrap_or(0))
    });
    page.family("incidents_skipped_total", "Incidents that were not saved.", skipped);
    page.single("incidents_disk_bytes", "What the saved incidents take.", counts.disk_bytes);
    let guests = health
        .guests
        .iter()
        .map(|&(name, is)| (format!("guest=\"{}\"", escaped(name)), u8::from(is)));
    page.family("guest_joined", "1 while a guest's side is being recorded.", guests);
    page.single(
        "threads_unwatched",
        "1 if VMMs have more threads than can be watched.",
        u8::from(health.lacks_slots),
    );
    page.into_text()
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

fn stalls(page: &mut MetricsText, labels: &str, histogram: &Histogram) {
    let bounds = BUCKETS_MS.iter().map(|&ms| (ms as f64 / 1e3).to_string()).chain(["+Inf".into()]);
    let mut total = 0;
    for (bound, count) in bounds.zip(histogram.counts) {
        total += count;
        page.sample("vm_stall_seconds_bucket", with_label(labels, "le", Some(bound)), total);
    }
    page.sample("vm_stall_seconds_sum", labels, seconds(histogram.sum));
    page.sample("vm_stall_seconds_count", labels, total);
}
