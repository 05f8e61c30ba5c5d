//! The time that each VM of the map is kept from running, by the kernel's accounts of its threads.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use tracer_common::stalls::{Histogram, Sleep, Thread, place, place_after_exit, state, state_in};

use super::source::VmSource;
use super::state::Map;
use super::view::Identity;
use crate::base::ids::{Pid, VcpuId};
use crate::base::slot;
use crate::kernel::kvm::{self, MonoTime, VcpuSighting, VmKey};
use crate::kernel::stalls::{Extra, Slot, StallProbes};
use crate::kernel::system;

/// What each of a vCPU's times in [`Losses`] is called.
pub(crate) const LOSS_NAMES: [&str; state::LOSSES] = ["ready", "limit", "memory", "vmm", "paused"];
/// A VM or a thread that has ended is remembered for this long, since a recording may show it.
const AFTERLIFE: Duration = Duration::from_secs(15);
/// Of one VM, no more threads that have ended are remembered.
const MOST_ENDED_THREADS: usize = 1024;

/// Nanoseconds, in the order of [`LOSS_NAMES`].
pub(crate) type Losses = [u64; state::LOSSES];

#[derive(Debug, Default)]
pub(crate) struct VmAccount {
    pub(crate) identity: Identity,
    /// Each vCPU, with its thread if it has one.
    pub(crate) vcpus: BTreeMap<VcpuId, Option<Pid>>,
    /// The threads that have ended, each with when.
    ended_threads: Vec<(Pid, MonoTime)>,
    pub(crate) ended: Option<MonoTime>,
    /// Of all its vCPUs together.
    pub(crate) lost: Losses,
    pub(crate) histogram: Histogram,
    /// The nanoseconds that its other threads were kept from running.
    pub(crate) backend_lost: u64,
}

/// A thread of a VMM, as it was at the last look.
pub(crate) struct WatchedThread {
    pub(crate) tid: Pid,
    /// For a worker of the kernel's, this is the VMM that it serves.
    process: Pid,
    pub(crate) vm: Option<VmKey>,
    pub(crate) account: Thread,
    /// Its latest stall may go on, though its account does not change.
    is_unsettled: bool,
}

/// A time in which a thread has lost at least the threshold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LongStall {
    pub(crate) vm: VmKey,
    pub(crate) thread: Pid,
    pub(crate) is_vcpu: bool,
    pub(crate) from: MonoTime,
    pub(crate) to: MonoTime,
    pub(crate) lost: Duration,
    pub(crate) is_pause: bool,
    /// If not, it comes again at the next look.
    pub(crate) is_over: bool,
}

pub(crate) struct StallMeter {
    pub(crate) probes: StallProbes,
    threshold: u64,
    /// By slot.
    threads: Vec<Option<WatchedThread>>,
    vms: BTreeMap<VmKey, VmAccount>,
    /// The first VM of each process.
    by_process: HashMap<Pid, VmKey>,
    vcpu_threads: HashMap<Pid, (VmKey, Slot)>,
    /// There are more threads than slots.
    pub(crate) is_full: bool,
}

impl StallMeter {
    pub(crate) fn start(threshold: Duration, extra: Extra) -> Result<Self> {
        let (threads, vms, by_process, vcpu_threads, is_full) = Default::default();
        let (probes, threshold) =
            (StallProbes::start(threshold, extra)?, threshold.as_nanos() as u64);
        Ok(Self { probes, threshold, threads, vms, by_process, vcpu_threads, is_full })
    }

    /// Those that have just ended too.
    pub(crate) fn vms(&self) -> &BTreeMap<VmKey, VmAccount> {
        &self.vms
    }

    pub(crate) fn threads(&self) -> impl Iterator<Item = &WatchedThread> {
        self.threads.iter().flatten()
    }

    /// The threads of a VM that have just ended.
    pub(crate) fn ended_threads(&self, vm: VmKey) -> impl Iterator<Item = Pid> {
        self.vms.get(&vm).into_iter().flat_map(|vm| &vm.ended_threads).map(|ended| ended.0)
    }

    pub(crate) fn vcpu_thread(&self, tid: Pid) -> Option<&WatchedThread> {
        self.threads.get(self.vcpu_threads.get(&tid)?.1.get())?.as_ref()
    }

    pub(super) fn vm_of_process(&self, process: Pid) -> Option<&VmAccount> {
        self.vms.get(self.by_process.get(&process)?)
    }

    /// Has the vote on each vCPU's culprit begin anew.
    pub(super) fn forget_culprits(&self) {
        self.vcpu_threads.values().for_each(|&(_, slot)| self.probes.accounts.forget_culprit(slot));
    }

    /// Takes in the VMs and the vCPUs that have come and gone.
    pub(super) fn follow(&mut self, map: &Map, source: &VmSource) -> Result<()> {
        let (now, mut mapped) = (MonoTime::now(), HashMap::default());
        self.vms.values_mut().for_each(|vm| vm.ended = vm.ended.or(Some(now)));
        self.by_process.clear();
        for (identity, vmm) in map.vms() {
            let vm = self.vms.entry(vmm.key).or_default();
            (vm.identity, vm.ended) = (identity.clone(), None);
            vm.vcpus = vmm.vcpus.values().map(|vcpu| (vcpu.id, vcpu.thread)).collect();
            mapped.extend(vm.vcpus.values().flatten().map(|&thread| (thread, vmm.key)));
            self.by_process.entry(vmm.pid()).or_insert(vmm.key);
        }
        for (_, (_, slot)) in
            self.vcpu_threads.extract_if(|tid, old| mapped.get(tid) != Some(&old.0))
        {
            self.probes.accounts.set_vcpu(slot, 0);
        }
        mapped.retain(|tid, _| !self.vcpu_threads.contains_key(tid));
        for process in mapped.values().map(|vm| vm.process.pid).collect::<BTreeSet<_>>() {
            let mut unlocated = HashMap::default();
            for (vm, tid, sighting) in sightings(source, process)? {
                if mapped.remove(&tid).is_some() {
                    unlocated.extend(self.add_vcpu(vm, tid, sighting).map(|asleep| (tid, asleep)));
                }
            }
            if unlocated.is_empty() {
                continue;
            }
            // A vCPU may have made another exit between the first survey and falling asleep.
            for (_, tid, sighting) in sightings(source, process)? {
                if let Some(asleep) = unlocated.remove(&tid) {
                    self.locate(process, tid, asleep, sighting);
                }
            }
        }
        Ok(())
    }

    /// Returns its account if it may be asleep already, in the very stall that is to be caught.
    fn add_vcpu(&mut self, vm: VmKey, tid: Pid, sighting: VcpuSighting) -> Option<(Slot, Thread)> {
        let slot = self.probes.slot_of(vm.process.pid, tid)?;
        if !system::is_alive(tid) {
            self.probes.withdraw(tid, slot);
            return None;
        }
        self.probes.accounts.set_vcpu(slot, sighting.address);
        self.vcpu_threads.insert(tid, (vm, slot));
        let is_unlocated =
            |seen: &Thread| seen.since == 0 || seen.is_asleep() && seen.sleep.place == place::NONE;
        Some((slot, self.probes.accounts.read(slot).filter(is_unlocated)?))
    }

    /// `sighting` must be newer than `seen`.
    fn locate(
        &mut self,
        process: Pid,
        tid: Pid,
        (slot, seen): (Slot, Thread),
        sighting: VcpuSighting,
    ) {
        let place = match kvm::sleeping_stack(tid) {
            _ if kvm::is_held(process, tid) => place_after_exit(sighting.exit_reason),
            stack if stack.is_empty() => return,
            stack if stack.iter().any(|function| function == "kvm_vcpu_block") => place::HALT,
            _ => place::KVM,
        };
        let presumed = Thread {
            state: state_in(place),
            since: if seen.since == 0 { MonoTime::now().nanoseconds() } else { seen.since },
            // The port or the address is not known.
            sleep: Sleep {
                place: if state_in(place) == state::VMM { place::VMM } else { place },
                ..seen.sleep
            },
            ..seen
        };
        self.probes.accounts.presume(slot, &seen, &presumed);
        if let Some(Some(known)) = self.threads.get_mut(slot.get()) {
            known.is_unsettled = true;
        }
    }

    /// Brings all accounts up to date. Returns the long stalls that have grown since the last look.
    pub(crate) fn look(&mut self) -> Vec<LongStall> {
        let (now, mut free, mut stalls) = (MonoTime::now(), 0, Vec::new());
        for slot in self.probes.slots() {
            let version = self.probes.accounts.version(slot);
            let known = self.threads.get(slot.get()).and_then(Option::as_ref);
            if version == 0 {
                free += 1;
            } else if known
                .is_none_or(|known| known.account.version != version || known.is_unsettled)
                && let Some(account) = self.probes.accounts.read(slot)
            {
                stalls.extend(self.book(slot, account, now));
            }
        }
        self.is_full = !self.probes.keep_supplied(free);
        self.vms.retain(|_, vm| vm.ended.is_none_or(|ended| now.since(ended) < AFTERLIFE));
        stalls
    }

    fn book(&mut self, at: Slot, mut account: Thread, now: MonoTime) -> Option<LongStall> {
        let is_over = account.settle(now.nanoseconds(), self.threshold);
        let (tid, is_vcpu) = (Pid(account.tid as i32), account.vcpu != 0);
        let thread = slot(&mut self.threads, at.get()).get_or_insert_with(|| {
            let own = Pid(account.pid as i32);
            let is_stranger = own == tid && !self.by_process.contains_key(&own);
            let process = is_stranger.then(|| kvm::vmm_of_worker(tid)).flatten().unwrap_or(own);
            let account = bytemuck::Zeroable::zeroed();
            WatchedThread { tid, process, vm: None, account, is_unsettled: false }
        });
        let as_vcpu = self.vcpu_threads.get(&tid).map(|vcpu| vcpu.0);
        thread.vm = as_vcpu.or(self.by_process.get(&thread.process).copied()).or(thread.vm);
        // A wait that turns out to have been throttled moves from one time to another.
        let (before, key) = (thread.account, thread.vm);
        account.lost = std::array::from_fn(|kind| account.lost[kind].max(before.lost[kind]));
        (thread.account, thread.is_unsettled) = (account, !is_over);

        let has_ended = account.state == state::ENDED;
        if let Some(vm) = key.and_then(|key| self.vms.get_mut(&key)) {
            vm.add(&before, &account);
            if has_ended {
                vm.ended_threads.retain(|&(_, ended)| now.since(ended) < AFTERLIFE);
                if vm.ended_threads.len() < MOST_ENDED_THREADS {
                    vm.ended_threads.push((tid, now));
                }
            }
        }
        let (long, to) = (account.long, MonoTime::from_nanoseconds(account.long.to));
        let is_new = long.to > account.seen_until;
        if has_ended {
            self.threads[at] = None;
            self.vcpu_threads.remove(&tid);
            self.probes.release(at);
        } else if is_new {
            self.probes.accounts.set_seen_until(at, to);
        }
        Some(LongStall {
            vm: key.filter(|_| is_new)?,
            thread: tid,
            is_vcpu,
            from: MonoTime::from_nanoseconds(long.from),
            to,
            lost: Duration::from_nanos(long.lost),
            is_pause: long.paused * 2 > long.lost,
            is_over: !account.is_stalled() || long.to < account.stall.to,
        })
    }
}

/// The vCPUs of a process that have a thread.
fn sightings(source: &VmSource, process: Pid) -> Result<Vec<(VmKey, Pid, VcpuSighting)>> {
    let mut all = Vec::new();
    for vmm in source.survey(Some(process))? {
        all.extend(
            vmm.vcpus.values().filter_map(|vcpu| Some((vmm.key, vcpu.thread?, vcpu.sighting?))),
        );
    }
    Ok(all)
}

impl VmAccount {
    /// Adds what one of its threads has lost between two looks.
    fn add(&mut self, before: &Thread, now: &Thread) {
        let gains = now.lost.iter().zip(before.lost).map(|(now, before)| now - before);
        if now.vcpu == 0 {
            self.backend_lost += gains.sum::<u64>();
            return;
        }
        self.lost.iter_mut().zip(gains).for_each(|(total, gain)| *total += gain);
        let (now, before) = (now.histogram, before.histogram);
        for (bucket, total) in self.histogram.counts.iter_mut().enumerate() {
            *total += now.counts[bucket].saturating_sub(before.counts[bucket]);
        }
        self.histogram.sum += now.sum.saturating_sub(before.sum);
    }
}
