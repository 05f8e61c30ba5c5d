//! What eBPF adds to an incident's file: the VMs and their threads, and where those slept.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tracer_common::stalls::{Sleep, SleepChange, place, state};

use super::clocks::Clocks;
use super::triage::{Alarm, Trigger};
use crate::base::ids::Pid;
use crate::format::private::incident::{IncidentInfo, Stalled};
use crate::format::private::stacks::{SleepPlace, SleepStacks, StackFrame, ThreadStacks};
use crate::format::private::vms::{HostVcpu, HostVm};
use crate::kernel::kvm::{MonoTime, VmKey};
use crate::kernel::stacks::SHORTEST_SLEEP;
use crate::map::{StallMeter, VmAccount};

/// How many changes of where a thread sleeps are kept, for all threads together.
const MOST_CHANGES: usize = 1 << 15;
/// eBPF and ftrace each read the clock for themselves.
const MARGIN: Duration = Duration::from_millis(1);
/// An event of a guest is explained by this much of the time before it.
const BEFORE_EVENT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct SleepLog {
    /// Nearly in order.
    changes: VecDeque<SleepChange>,
    /// Each thread's latest of those that have made room.
    earlier: HashMap<Pid, SleepChange>,
}

impl SleepLog {
    pub(super) fn update(&mut self, meter: &mut StallMeter) {
        for change in meter.probes.sleep_changes() {
            if self.changes.len() >= MOST_CHANGES
                && let Some(old) = self.changes.pop_front()
            {
                let known = self.earlier.entry(Pid(old.tid as i32)).or_insert(old);
                *known = std::cmp::max_by_key(*known, old, |change| change.since);
            }
            self.changes.push_back(change);
        }
    }

    pub(super) fn forget_ended(&mut self, meter: &StallMeter) {
        if !self.earlier.is_empty() {
            let living: HashSet<_> = meter.threads().map(|thread| thread.tid).collect();
            self.earlier.retain(|tid, _| living.contains(tid));
        }
    }

    /// For a file that begins at `from`.
    pub(super) fn stacks(
        &self,
        meter: &StallMeter,
        clocks: &Clocks,
        from: MonoTime,
    ) -> SleepStacks {
        let from = from.nanoseconds();
        let mut sleeps = BTreeMap::<Pid, BTreeMap<u64, Option<Sleep>>>::new();
        for change in self.earlier.values().chain(&self.changes) {
            let own = sleeps.entry(Pid(change.tid as i32)).or_default();
            own.extend((change.dropped_since != 0).then_some((change.dropped_since, None)));
            own.insert(change.since, Some(change.sleep));
        }
        for thread in meter.threads() {
            let (account, own) = (&thread.account, sleeps.entry(thread.tid).or_default());
            own.extend((account.dropped_since != 0).then_some((account.dropped_since, None)));
            if account.is_asleep() {
                own.insert(account.since, Some(account.sleep));
            } else if account.since < from {
                // A reader would take a thread without any event for one that sleeps as it last did.
                own.clear();
            }
        }

        let mut stored =
            SleepStacks { shortest_ns: SHORTEST_SLEEP.as_nanos() as u64, ..Default::default() };
        let mut positions = HashMap::default();
        for (tid, mut own) in sleeps {
            if let Some((&last_before, _)) = own.range(..=from).next_back() {
                own = own.split_off(&last_before);
            }
            let mut position_of = |sleep: Sleep| {
                *positions.entry(sleep).or_insert_with(|| {
                    let frames = meter.probes.stack(sleep.stack).into_iter();
                    stored.stacks.push(frames.map(StackFrame::ReturnAddress).collect());
                    stored.places.push(place_of(sleep));
                    stored.stacks.len() as u32 - 1
                })
            };
            let convert = |(since, sleep): (u64, Option<Sleep>)| {
                let known = sleep.filter(|&sleep| sleep != Sleep::default());
                (
                    clocks.on_trace_clock(MonoTime::from_nanoseconds(since)),
                    known.map(&mut position_of),
                )
            };
            let changes: Vec<_> = own.into_iter().map(convert).collect();
            if changes.iter().any(|change| change.1.is_some()) {
                stored.threads.push(ThreadStacks { tid, changes });
            }
        }
        stored
    }
}

fn place_of(sleep: Sleep) -> Option<SleepPlace> {
    let write = sleep.is_write != 0;
    Some(match sleep.place {
        place::HALT => SleepPlace::Halt,
        place::KVM => SleepPlace::Kvm,
        place::KICKED => SleepPlace::Kicked,
        place::PORT => SleepPlace::Port { number: sleep.subject as u16, write },
        place::MMIO => SleepPlace::Mmio { address: sleep.subject, write },
        place::VMM => SleepPlace::Vmm,
        _ => return None,
    })
}

/// The VMs that had not ended by `from`.
pub(super) fn host_vms(meter: &StallMeter, from: MonoTime) -> BTreeMap<VmKey, HostVm> {
    let mut others = BTreeMap::<_, Vec<_>>::new();
    for thread in meter.threads() {
        others.entry(thread.vm).or_default().push(thread.tid);
    }
    let is_paused =
        |tid| meter.vcpu_thread(tid).is_some_and(|own| own.account.state == state::PAUSED);
    let describe = |(&key, vm): (&VmKey, &VmAccount)| {
        let vcpus: Vec<_> = vm.vcpus.iter().map(|(&id, &thread)| HostVcpu { id, thread }).collect();
        let threads: HashSet<_> = vcpus.iter().filter_map(|vcpu| vcpu.thread).collect();
        let mut other_threads = others.remove(&Some(key)).unwrap_or_default();
        other_threads.extend(meter.ended_threads(key).chain([vm.identity.pid]));
        other_threads.retain(|tid| !threads.contains(tid));
        other_threads.sort_unstable();
        other_threads.dedup();
        let described = HostVm {
            name: vm.identity.name.clone(),
            pid: vm.identity.pid,
            cid: vm.identity.cid,
            vcpus,
            other_threads,
            // A VM that was paused throughout is so at the end too.
            paused_at_start: false,
            paused_at_end: !threads.is_empty() && threads.into_iter().all(is_paused),
            lacks_exits: false,
        };
        (key, described)
    };
    meter
        .vms()
        .iter()
        .filter(|(_, vm)| vm.ended.is_none_or(|ended| ended >= from))
        .map(describe)
        .collect()
}

/// Each case comes with each VM that it is about. The file begins at `from`.
pub(super) fn incident_info<'a>(
    cases: impl Iterator<Item = (&'a Alarm, VmKey)>,
    (meter, clocks): (&StallMeter, &Clocks),
    from: MonoTime,
) -> IncidentInfo {
    let stalled = |pid, from, to| Stalled {
        pid,
        from: clocks.on_trace_clock(from),
        to: clocks.on_trace_clock(to),
    };
    let mut info = IncidentInfo::default();
    for (case, vm) in cases {
        let before = if matches!(case.trigger, Trigger::Event(_)) { BEFORE_EVENT } else { MARGIN };
        info.vms.push(stalled(vm.process.pid, case.from.minus(before), case.to.plus(MARGIN)));
        info.vcpus
            .extend(case.vcpu_stalls.iter().map(|(&(tid, from), &to)| stalled(tid, from, to)));
    }
    let running = meter.threads().filter(|thread| {
        let account = &thread.account;
        account.vcpu != 0 && account.state == state::RUNNING && account.since < from.nanoseconds()
    });
    info.running = running.map(|thread| thread.tid).collect();
    info
}
