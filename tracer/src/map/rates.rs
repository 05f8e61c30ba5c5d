//! How fast each VM and vCPU ran, waited, exited and was held between two views.

use std::collections::BTreeMap;

use super::culprits::VcpuStalls;
use super::stalls::Losses;
use super::view::{Identity, VcpuView, View, VmView};
use crate::base::ids::{Cpu, Pid, VcpuId};
use crate::base::time::Nanos;

/// A smaller share of the time has no culprit worth naming.
const NOTABLE_SHARE: f64 = 0.01;
/// Who is to blame for each kind of loss, unless a task is.
const HOLDERS: [&str; size_of::<Losses>() / 8] =
    ["several tasks", "its CPU limit", "host memory", "its VMM", "a pause"];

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

/// How vCPUs were kept from running.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Held {
    /// Seconds for each second, of each kind of loss.
    pub(crate) shares: [f64; HOLDERS.len()],
    /// The worst stall since the first view.
    pub(crate) worst: Nanos,
    pub(crate) culprit: Option<String>,
}

impl Held {
    /// Of vCPUs together, each as it was and as it is.
    fn of(vcpus: &[(&VcpuStalls, &VcpuStalls)], seconds: f64) -> Option<Self> {
        let gain = |kind: usize| {
            vcpus.iter().map(|(old, new)| new.lost[kind].saturating_sub(old.lost[kind])).sum()
        };
        let lost: Losses = std::array::from_fn(gain);
        let shares = lost.map(|time| time as f64 / 1e9 / seconds);
        let main = (0..lost.len()).max_by_key(|&kind| lost[kind])?;
        let mut behind = BTreeMap::<_, u64>::new();
        for (task, time) in vcpus.iter().filter_map(|(_, new)| new.behind.as_ref()) {
            *behind.entry(task.as_str()).or_default() += time;
        }
        // The time behind a task is only what outweighs all others.
        let task = behind
            .into_iter()
            .max_by_key(|&(_, time)| time)
            .filter(|&(_, time)| main == 0 && time >= lost[0] / 4);
        let culprit = (shares[main] >= NOTABLE_SHARE)
            .then(|| task.map_or(HOLDERS[main], |(task, _)| task).into());
        let worst = Nanos(vcpus.iter().map(|(_, new)| new.longest).max()?);
        (seconds > 0.0).then_some(Self { shares, worst, culprit })
    }
}

pub(crate) struct VmRates {
    pub(crate) identity: Identity,
    pub(crate) rates: Rates,
    pub(crate) held: Option<Held>,
    /// Whether there is a `held`, or will be with the next view.
    pub(crate) is_measured: bool,
    pub(crate) vcpus: Vec<VcpuRates>,
}

pub(crate) struct VcpuRates {
    pub(crate) id: VcpuId,
    pub(crate) tid: Option<Pid>,
    pub(crate) cpu: Option<Cpu>,
    pub(crate) rates: Rates,
    pub(crate) held: Option<Held>,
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
    let mut stalls = BTreeMap::new();
    for vcpu in &now.vcpus {
        let old = earlier.get(&vcpu.id).filter(|old| old.tid == vcpu.tid);
        stalls.extend(
            old.and_then(|old| Some((vcpu.tid, (old.stalls.as_ref()?, vcpu.stalls.as_ref()?)))),
        );
    }
    let vcpu_rates = |vcpu: &VcpuView| {
        let old = earlier.get(&vcpu.id);
        // The times are a thread's own, so those of two threads do not subtract.
        let same_thread = old.filter(|old| old.tid == vcpu.tid);
        let rates = Rates {
            run: same_thread.and_then(|old| rate(old.run_seconds, vcpu.run_seconds)),
            wait: same_thread.and_then(|old| rate(old.wait_seconds, vcpu.wait_seconds)),
            exits: old.and_then(|old| rate(count(old.exits[0]), count(vcpu.exits[0]))),
        };
        let held = stalls.get(&vcpu.tid).and_then(|&own| Held::of(&[own], seconds));
        VcpuRates { id: vcpu.id, tid: vcpu.tid, cpu: vcpu.cpu, rates, held }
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
    let held = Held::of(&stalls.into_values().collect::<Vec<_>>(), seconds);
    let is_measured = now.vcpus.iter().any(|vcpu| vcpu.stalls.is_some());
    VmRates { identity: now.identity.clone(), rates, held, is_measured, vcpus }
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
    fn a_task_is_the_culprit_only_of_waits_that_it_has_had_much_of() {
        let culprit = |ready: u64, paused: u64, behind: u64| {
            let [ready, paused, behind] = [ready, paused, behind].map(|ms| Nanos::millis(ms).0);
            let now = VcpuStalls {
                lost: [ready, 0, 0, 0, paused],
                longest: 0,
                behind: Some(("gzip-7".into(), behind)),
            };
            Held::of(&[(&VcpuStalls::default(), &now)], 1.0).unwrap().culprit.unwrap_or_default()
        };
        let all =
            [culprit(500, 0, 400), culprit(500, 0, 50), culprit(100, 500, 100), culprit(5, 0, 5)];
        assert_eq!(all, ["gzip-7", "several tasks", "a pause", ""]);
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
