//! The sentences that sum an answer up.

use super::{Explained, Finding, VmSummary, WhyReport};
use crate::base::time::{Nanos, percent};

pub(crate) fn vm_name(vm: Option<&String>) -> &str {
    vm.map_or("(unnamed VM)", String::as_str)
}

impl Finding {
    pub(crate) fn headline(&self, names_vm: bool) -> String {
        let Self { ns, count, worst_ns, .. } = self;
        let vm = if names_vm { format!("{}: ", vm_name(self.vm.as_ref())) } else { String::new() };
        let stalls = match count {
            1 => "1 stall".into(),
            _ => format!("{count} stalls, the longest {worst_ns}"),
        };
        format!("{vm}{}: {ns} in {stalls}", self.cause.sentence())
    }
}

impl Explained {
    pub(crate) fn headline(&self) -> String {
        let Self { vm, task, ns, .. } = self;
        match &self.name {
            Some(span) => format!("{span} took {ns} in {task} of {vm}"),
            None => format!("{task} of {vm}, over {ns}"),
        }
    }

    /// Where most of its time went.
    pub(crate) fn largest_parts(&self) -> String {
        let parts = self.parts.iter().take(3);
        let parts = parts.map(|part| format!("{} {}", percent(part.ns.0, self.ns.0), part.text()));
        parts.collect::<Vec<_>>().join("; ")
    }
}

impl WhyReport {
    /// A line for each VM that lost time, and one for all that did not.
    pub(crate) fn summary(&self, top: usize) -> Vec<String> {
        let whole = Nanos::between(self.quality.from_ns, self.quality.to_ns);
        let (slow, healthy): (Vec<_>, Vec<_>) =
            self.vms.iter().partition(|vm| vm.lost_ns > Nanos::ZERO);
        let mut out = Vec::new();
        for vm in slow.iter().take(top) {
            let own = self.findings.iter().filter(|finding| finding.vm == vm.vm);
            // A vCPU with under a twentieth of a loss is not worth naming.
            let shares = own.flat_map(|finding| {
                finding.vcpus.iter().filter(|one| one.ns.0 * 20 >= finding.ns.0.min(whole.0))
            });
            let mut vcpus: Vec<_> = shares.map(|one| one.vcpu.as_str()).collect();
            vcpus.sort_by_key(|name| (name.len(), *name));
            vcpus.dedup();
            let place = match vcpus[..] {
                [] => format!("in {whole}"),
                [only] => format!("of {whole} on {only}"),
                [_, _, _, _, _, ..] => format!("in {whole}, on {} vCPUs together", vcpus.len()),
                _ => format!("in {whole}, on {} together", vcpus.join(", ")),
            };
            out.push(format!("{} lost {} {place}.", vm_name(vm.vm.as_ref()), vm.lost_ns));
        }
        out.extend((slow.len() > top).then(|| format!("So did {} more VMs.", slow.len() - top)));
        for alike in healthy.chunk_by(|a, b| a.checked == b.checked) {
            out.push(no_finding(alike, whole));
        }
        let is_hidden = |vm: &&VmSummary| vm.unseen_ns.0 * 10 >= whole.0 * vm.vcpus as u64;
        for vm in self.vms.iter().filter(is_hidden).take(top) {
            let share = percent(vm.unseen_ns.0, whole.0 * vm.vcpus as u64);
            out.push(format!(
                "The recording does not show {share} of the time of {}.",
                vm_name(vm.vm.as_ref())
            ));
        }
        if self.vms.is_empty() { vec!["No vCPU ran in this time.".into()] } else { out }
    }
}

fn no_finding(vms: &[&VmSummary], whole: Nanos) -> String {
    let names: Vec<_> = vms.iter().map(|vm| vm_name(vm.vm.as_ref())).collect();
    let family = |id: &&str| match *id {
        "cpu" => "waits for a CPU",
        "vm" => "pauses",
        "memory" => "host memory",
        "vmm" => "the VMM",
        "disk" => "disks",
        "net" => "networks",
        "guest" => "the guest's own tasks",
        _ => "exits",
    };
    let checked: Vec<_> = vms[0].checked.iter().map(family).collect();
    let largest = vms.iter().filter_map(|vm| vm.largest_other.as_ref()).max_by_key(|loss| loss.ns);
    let largest =
        largest.map(|loss| format!(" The largest loss was {} ({}).", loss.ns, loss.cause.words()));
    format!(
        "No finding for {} in {whole}. Checked: {}{}.{}",
        names.join(", "),
        checked.join(", "),
        if vms[0].checked.contains(&"disk") { "" } else { "; not disks or networks" },
        largest.unwrap_or_default()
    )
}
