//! Keeps the host's file supplied with what its events do not say: its VMs, their settings and
//! stacks, and its tasks' cgroups.

mod census;
mod settings;
mod stacks;
mod tasks;

use std::io::{PipeReader, PipeWriter};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::store::{MachineStore, OptionGroup, StorePart};
use crate::base::clock::Clock;
use crate::base::ids::{Cid, Pid};
use crate::capture::Capture;
use crate::format::dat::FileOption;
use crate::format::private::stacks::SleepStacks;
use crate::format::private::vms::{HostVm, HostVms};
use crate::kernel::kvm::Creations;
use crate::vm;
pub(crate) use census::{Census, PendingCensus};
use settings::SettingsInventory;
use stacks::StackInventory;
use tasks::TaskInventory;

/// For this long after its creation, a VM may still be starting its vCPUs.
const YOUTH: Duration = Duration::from_secs(10);
/// How often such a VM is looked at, and the stacks are gathered.
const LOOK_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// How often a recording with stacks looks at the limits of cgroups, which may come and go.
const SETTINGS_PERIOD: Duration = Duration::from_secs(1);
/// Further VMs stay without a name.
const MOST_VMS: usize = 16_384;

/// A VM that a recording is about.
#[derive(Clone, Copy, Debug)]
pub(super) enum VmIdentity {
    Vmm(Pid),
    Cid(Cid),
}

/// An inventory that is under way.
pub(super) struct Inventory {
    /// Closing this ends the thread.
    stop: PipeWriter,
    thread: JoinHandle<InventoryState>,
}

struct InventoryState {
    store: MachineStore,
    survey: fn() -> HostVms,
    vms: HostVms,
    tasks: TaskInventory,
    settings: SettingsInventory,
    stacks: Option<StackInventory>,
}

impl Inventory {
    /// To be called just before tracing goes on. With `stacks`, which is the recording's clock, the
    /// stacks of sleeps are gathered too. If any VMs are `chosen`, the others' exits are left out.
    pub(super) fn start(
        store: MachineStore,
        capture: &mut Capture,
        with_ebpf: bool,
        stacks: Option<&Clock>,
        chosen: &[VmIdentity],
    ) -> Result<Self> {
        let creations = Creations::listen();
        let creations =
            creations.inspect_err(|error| log::debug!("no word of new VMs: {error}")).ok();
        let survey = if with_ebpf { vm::survey } else { vm::survey_without_ebpf };
        let mut vms = survey();
        // Only eBPF has the kernel's word on a CID.
        if !with_ebpf
            && vms.vms.len() > 1
            && chosen.iter().any(|vm| matches!(vm, VmIdentity::Cid(_)))
        {
            vms = vm::survey();
        }
        leave_out_others(capture, &mut vms, chosen)?;
        let tasks = TaskInventory::start(capture.traces_throttling);
        vms.vms.iter_mut().for_each(|vm| vm.paused_at_start = vm::is_paused(vm));
        let settings = SettingsInventory::start(&vms);
        let stacks = stacks.and_then(|clock| {
            let started = StackInventory::start(&vms, clock);
            started.inspect_err(|error| log::warn!("recording without stacks: {error:#}")).ok()
        });
        let mut state = InventoryState { store, survey, vms, tasks, settings, stacks };
        state.put(None);
        let (stopped, stop) = std::io::pipe()?;
        let thread = std::thread::Builder::new().name("tracer-vms".into()).spawn(move || {
            state.follow(creations.as_ref(), &stopped);
            state
        })?;
        Ok(Self { stop, thread })
    }

    /// To be called when tracing has gone off.
    pub(super) fn finish(self) -> Result<()> {
        drop(self.stop);
        let mut state = self.thread.join().map_err(|_| anyhow!("the census of VMs failed"))?;
        state.vms.vms.iter_mut().for_each(|vm| vm.paused_at_end = vm::is_paused(vm));
        let stacks = state.stacks.take().map(StackInventory::finish);
        state.tasks.finish();
        merge(&mut state.vms, (state.survey)());
        state.settings.look_at_all(&state.vms);
        state.put(stacks);
        Ok(())
    }
}

impl InventoryState {
    /// Names each new VM at once, since it may be gone before the recording ends.
    fn follow(&mut self, creations: Option<&Creations>, stopped: &PipeReader) {
        let mut young: Vec<(Pid, Instant)> = Vec::new();
        let mut looked = Instant::now();
        loop {
            let mut waited = vec![PollFd::new(stopped, PollFlags::IN)];
            waited.extend(creations.map(|creations| PollFd::new(creations, PollFlags::IN)));
            let has_work = !young.is_empty() || self.stacks.is_some();
            let _ = poll(&mut waited, has_work.then_some(&LOOK_PERIOD));
            if let Some(stacks) = &mut self.stacks {
                stacks.drain();
                if looked.elapsed() >= SETTINGS_PERIOD {
                    looked = Instant::now();
                    self.settings.look_at_limits(&self.vms);
                }
            }
            let created = creations.into_iter().flat_map(Creations::take);
            young.extend(created.map(|process| (process, Instant::now())));
            if !young.is_empty() {
                let before = self.vms.clone();
                young.retain(|&(process, created)| {
                    let found = vm::survey_process(process);
                    let is_there = !found.vms.is_empty();
                    merge(&mut self.vms, found);
                    is_there && created.elapsed() < YOUTH
                });
                if self.vms != before {
                    self.put(None);
                }
            }
            if !waited[0].revents().is_empty() {
                return;
            }
        }
    }

    fn put(&self, stacks: Option<SleepStacks>) {
        let mut options = vec![
            FileOption::private(&self.vms),
            FileOption::private(&self.tasks.found),
            FileOption::private(&self.settings.found),
        ];
        options.extend(stacks.as_ref().map(FileOption::private));
        self.store.put(StorePart::Options(OptionGroup::Vms, options));
    }
}

/// Does nothing unless each chosen VM is there.
fn leave_out_others(capture: &mut Capture, all: &mut HostVms, chosen: &[VmIdentity]) -> Result<()> {
    let vmm_of = |chosen: &VmIdentity| {
        let is_it = |vm: &&HostVm| match *chosen {
            VmIdentity::Vmm(pid) => vm.pid == pid,
            VmIdentity::Cid(cid) => vm.cid == Some(cid),
        };
        let mut found = all.vms.iter().filter(is_it).map(|vm| vm.pid);
        found.next().filter(|&first| found.all(|other| other == first))
    };
    let Some(vmms) = chosen.iter().map(vmm_of).collect::<Option<Vec<_>>>() else { return Ok(()) };
    let others = all.vms.iter().filter(|vm| !vmms.contains(&vm.pid));
    let vcpus: Vec<_> = others.flat_map(|vm| &vm.vcpus).filter_map(|vcpu| vcpu.thread).collect();
    if !vmms.is_empty() && !vcpus.is_empty() && capture.leave_out(vcpus, &vmms)? {
        all.vms.iter_mut().for_each(|vm| vm.lacks_exits = !vmms.contains(&vm.pid));
    }
    Ok(())
}

/// Adds a later survey. What has ended since the earlier ones stays.
fn merge(known: &mut HostVms, later: HostVms) {
    // One process can have several VMs, which then come in the same order each time.
    for same_process in later.vms.chunk_by(|a, b| a.pid == b.pid) {
        let mut earlier = known.vms.iter_mut().filter(|vm| vm.pid == same_process[0].pid);
        let mut new = Vec::new();
        for vm in same_process {
            match earlier.next() {
                Some(earlier) => update(earlier, vm),
                None => new.push(vm.clone()),
            }
        }
        known.vms.extend(new.into_iter().take(MOST_VMS.saturating_sub(known.vms.len())));
    }
    known.vms.sort_by_key(|vm| vm.pid);
}

/// The name stays, since a process that is ending has no command line to take one from.
fn update(vm: &mut HostVm, later: &HostVm) {
    vm.cid = later.cid.or(vm.cid);
    vm.other_threads.extend(&later.other_threads);
    for vcpu in &later.vcpus {
        match vm.vcpus.binary_search_by_key(&vcpu.id, |known| known.id) {
            Ok(at) if vcpu.thread.is_some() => {
                vm.other_threads.extend(std::mem::replace(&mut vm.vcpus[at].thread, vcpu.thread));
            }
            Ok(_) => {}
            Err(at) => vm.vcpus.insert(at, *vcpu),
        }
    }
    vm.other_threads.sort();
    vm.other_threads.dedup();
    vm.other_threads.retain(|&thread| vm.vcpus.iter().all(|vcpu| vcpu.thread != Some(thread)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::VcpuId;
    use crate::format::private::vms::HostVcpu;

    fn vm(name: &str, pid: i32, vcpus: &[Option<i32>], others: &[i32]) -> HostVm {
        let vcpu = |(id, thread): (u32, &Option<i32>)| HostVcpu {
            id: VcpuId(id),
            thread: thread.map(Pid),
        };
        HostVm {
            name: name.into(),
            pid: Pid(pid),
            vcpus: (0..).zip(vcpus).map(vcpu).collect(),
            other_threads: others.iter().copied().map(Pid).collect(),
            ..HostVm::default()
        }
    }

    #[test]
    fn a_later_survey_adds_and_takes_nothing_away() {
        let ended = vm("old", 5, &[Some(6)], &[5]);
        let mut known =
            HostVms { vms: vec![ended.clone(), vm("web", 10, &[Some(11)], &[10, 12, 13])] };
        let new = vm("new", 2, &[], &[2]);
        merge(
            &mut known,
            HostVms { vms: vec![new.clone(), vm("qemu", 10, &[None, Some(12)], &[10, 14])] },
        );
        assert_eq!(known.vms, [new, ended, vm("web", 10, &[Some(11), Some(12)], &[10, 13, 14])]);
    }
}
