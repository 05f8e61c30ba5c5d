//! How fast each VM and vCPU ran, waited and exited between two views.

use std::collections::BTreeMap;

use super::view::{Identity, VcpuView, View, VmView};
use crate::base::ids::{Cpu, Pid, VcpuId};

/// Each is unknown until there are two readings of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rates {
    /// Seconds on a host CPU for each second.
    pub(crate) run: Option<f64>,
    /// Seconds waiting for one for each second.
    pub(crate) wait: Option<f64>,
    /// Exits each second.
    pub(crate) exits: Option<f64>,
}

pub(crate) struct VmRates {
    pub(crate) identity: Identity,
    pub(crate) rates: Rates,
    pub(crate) vcpus: Vec<VcpuRates>,
}

pub(crate) struct VcpuRates {
    pub(crate) id: VcpuId,
    pub(crate) tid: Option<Pid>,
    pub(crate) cpu: Option<Cpu>,
    pub(crate) rates: Rates,
}

/// What to sort by. Rates come highest first.
#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
pub(crate) enum SortKey {
    Name,
    Pid,
    Run,
    Wait,
    Exits,
}

/// The VMs of `now`, with their rates since `before`.
pub(crate) fn rates(before: &View, now: &View) -> Vec<VmRates> {
    let seconds = now.taken.since(before.taken).as_secs_f64();
    let earlier: BTreeMap<_, _> = before.vms.iter().map(|vm| (vm.key, vm)).collect();
    now.vms.iter().map(|vm| vm_rates(earlier.get(&vm.key).copied(), vm, seconds)).collect()
}

fn vm_rates(before: Option<&VmView>, now: &VmView, seconds: f64) -> VmRates {
    let rate = |old: Option<f64>, new: Option<f64>| {
        Some((new? - old?) / seconds).filter(|rate| rate.is_finite() && *rate >= 0.0)
    };
    let count = |exits: Option<u64>| exits.map(|exits| exits as f64);
    let earlier: BTreeMap<_, _> =
        before.iter().flat_map(|vm| &vm.vcpus).map(|vcpu| (vcpu.id, vcpu)).collect();
    let vcpu_rates = |vcpu: &VcpuView| {
        let old = earlier.get(&vcpu.id);
        // The times are a thread's own, so those of two threads do not subtract.
        let same_thread = old.filter(|old| old.tid == vcpu.tid);
        let rates = Rates {
            run: same_thread.and_then(|old| rate(old.run_seconds, vcpu.run_seconds)),
            wait: same_thread.and_then(|old| rate(old.wait_seconds, vcpu.wait_seconds)),
            exits: old.and_then(|old| rate(count(old.exits[0]), count(vcpu.exits[0]))),
        };
        VcpuRates { id: vcpu.id, tid: vcpu.tid, cpu: vcpu.cpu, rates }
    };
    let vcpus: Vec<_> = now.vcpus.iter().map(vcpu_rates).collect();
    // One thread may run several vCPUs, and its time counts once.
    let threads: BTreeMap<_, _> = vcpus.iter().map(|vcpu| (vcpu.tid, vcpu.rates)).collect();
    let total =
        |part: fn(&Rates) -> Option<f64>| threads.values().filter_map(part).reduce(|a, b| a + b);
    let rates = Rates {
        run: total(|rates| rates.run),
        wait: total(|rates| rates.wait),
        exits: before.and_then(|old| rate(count(old.exits[0]), count(now.exits[0]))),
    };
    VmRates { identity: now.identity.clone(), rates, vcpus }
}

/// Sorts the VMs, and the vCPUs within each.
pub(crate) fn sort(vms: &mut [VmRates], key: SortKey, reversed: bool) {
    let weight = |rates: &Rates| match key {
        SortKey::Name | SortKey::Pid => 0.0,
        SortKey::Run => rates.run.unwrap_or(-1.0),
        SortKey::Wait => rates.wait.unwrap_or(-1.0),
        SortKey::Exits => rates.exits.unwrap_or(-1.0),
    };
    let heaviest_first = |a: &Rates, b: &Rates| weight(b).total_cmp(&weight(a));
    let place = |vm: &VmRates| {
        let name = (key == SortKey::Name).then(|| vm.identity.name.to_lowercase());
        (name, vm.identity.pid, vm.identity.index)
    };
    vms.sort_by(|a, b| heaviest_first(&a.rates, &b.rates).then_with(|| place(a).cmp(&place(b))));
    for vm in vms.iter_mut() {
        vm.vcpus.sort_by(|a, b| heaviest_first(&a.rates, &b.rates).then(a.id.cmp(&b.id)));
    }
    if reversed {
        vms.reverse();
        vms.iter_mut().for_each(|vm| vm.vcpus.reverse());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::kernel::kvm::{MonoTime, Process, VmKey, VmObject};

    /// A VM's name, with its vCPUs' threads and run times.
    type Sketch<'a> = (&'a str, &'a [(i32, f64)]);

    fn view(second: u64, vms: &[Sketch<'_>]) -> View {
        let vm = |(&(name, vcpus), pid): (&Sketch<'_>, i32)| VmView {
            key: VmKey { process: Process { pid: Pid(pid), started: 0 }, object: VmObject(0) },
            identity: Identity { name: name.into(), pid: Pid(pid), ..Identity::default() },
            vcpus: (0..)
                .zip(vcpus)
                .map(|(id, &(tid, run))| VcpuView {
                    id: VcpuId(id),
                    tid: Some(Pid(tid)),
                    run_seconds: Some(run),
                    ..VcpuView::default()
                })
                .collect(),
            exits: [Some(100 * second); _],
        };
        let taken = MonoTime(Duration::from_secs(second));
        View { source: "ebpf", vms: vms.iter().zip(1..).map(vm).collect(), taken }
    }

    #[test]
    fn a_thread_counts_once_and_only_against_itself() {
        let before = view(1, &[("a", &[(5, 1.0), (5, 1.0), (6, 0.0), (7, 0.0)])]);
        let vm = &rates(&before, &view(3, &[("a", &[(5, 2.0), (5, 2.0), (8, 9.0), (7, 0.5)])]))[0];
        assert_eq!(vm.rates, Rates { run: Some(0.75), wait: None, exits: Some(100.0) });
        assert_eq!(vm.vcpus[2].rates.run, None);
    }

    #[test]
    fn vms_and_their_vcpus_are_sorted() {
        let before = view(1, &[("c", &[(5, 0.0)]), ("B", &[(6, 0.0), (7, 0.0)])]);
        let now = view(2, &[("c", &[(5, 0.1)]), ("B", &[(6, 0.1), (7, 0.2)]), ("a", &[])]);
        let mut vms = rates(&before, &now);
        let mut order = |key: SortKey, reversed: bool| {
            sort(&mut vms, key, reversed);
            let ids =
                |vm: &VmRates| vm.vcpus.iter().map(|vcpu| vcpu.id.to_string()).collect::<String>();
            vms.iter().map(|vm| vm.identity.label() + &ids(vm)).collect::<String>()
        };
        assert_eq!(order(SortKey::Run, false), "B10c0a");
        assert_eq!(order(SortKey::Name, false), "aB01c0");
        assert_eq!(order(SortKey::Pid, true), "aB10c0");
    }
}
