//! Makes requests of the times in which a VMM's threads were held up, for a file of `tracer watch`.
//!
//! Such a file has no doorbells and no interrupts. That a guest waited for a thread shows in who
//! woke it, and in what it did just before and after: it asked a disk, or wrote to a tap.

use foldhash::HashMap;

use super::Requests;
use super::delays::{LONG_PAUSE, LONG_WAIT};
use super::host::{Evidence, helper};
use super::host_io::io_cgroup_called;
use super::request::{Device, Family, Link, Request, Stage, Step};
use crate::base::ids::{DiskId, Pid, VmIndex};
use crate::base::time::{Nanos, Ticks};
use crate::format::private::settings::ThreadJob;
use crate::model::decode::Decoded;
use crate::model::io::IoEvent;
use crate::model::tasks::Task;
use crate::model::threads::{ThreadSpan, ThreadState, Waker};
use crate::timeline::Event;

/// What a thread does within this time of a wait shows what it was at.
const NEAR: Nanos = Nanos::millis(100);

/// A thread of a VMM that is no vCPU.
#[derive(Debug)]
pub(super) struct Server {
    vm: VmIndex,
    job: Option<ThreadJob>,
    /// Its time before this has been looked at.
    done_until: Ticks,
    latest_output: Option<(Ticks, Family)>,
    /// Its latest request to a host disk, and whether a cgroup's limit held that.
    latest_request: Option<(Ticks, DiskId, Option<Option<usize>>)>,
    /// The end of a wait whose device is yet to show.
    open_wait: Option<Ticks>,
    family: Option<Family>,
    /// Whether one of its own VM's vCPUs has woken it for a long wait.
    was_called: bool,
}

pub(super) type Servers = HashMap<Task, Server>;

impl Server {
    pub(super) fn family(&self) -> Option<Family> {
        self.family
    }

    pub(super) fn was_called(&self) -> bool {
        self.was_called
    }
}

impl Requests {
    pub(super) fn held_server_event(
        &mut self,
        evidence: Evidence<'_>,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
    ) {
        let model = evidence.0;
        let (family, request) = match *decoded {
            Decoded::Switch { next, .. } => return self.look_back(evidence, next.pid),
            Decoded::Throttle { on, cgroup, cpu, quota: Some(_) } => {
                return self.throttles.change(on, (cgroup, cpu), model.now);
            }
            _ if event.is_in_interrupt() => return,
            Decoded::Io(IoEvent::Queued(transfer)) => (Family::Disk, Some((transfer.disk, None))),
            Decoded::Io(IoEvent::Held { transfer, cgroup }) => {
                let vm = helper(model, event.pid()).1;
                let cgroup = vm.and_then(|vm| io_cgroup_called(evidence, vm, Some(cgroup)));
                (Family::Disk, Some((transfer.disk, Some(cgroup))))
            }
            Decoded::Io(IoEvent::FileAccess) => (Family::Disk, None),
            Decoded::Io(IoEvent::TapWritten) => (Family::Net, None),
            // Only disks have a pool of threads.
            Decoded::Wake { pid, queued: false, .. }
                if self.is_pool(evidence, event.pid(), pid) =>
            {
                (Family::Disk, None)
            }
            _ => return,
        };
        let Some((_, server)) = self.server(evidence, event.pid()) else { return };
        server.latest_output = Some((model.now, family));
        if let Some((disk, held)) = request {
            server.latest_request = Some((model.now, disk, held));
        }
        if server.open_wait.take().is_some_and(|end| Nanos::between(end, model.now) <= NEAR) {
            server.family = Some(family);
        }
    }

    fn is_pool(&mut self, evidence: Evidence<'_>, waker: Pid, woken: Pid) -> bool {
        let vm = helper(evidence.0, waker).1;
        let woken = self.server(evidence, woken).filter(|(_, server)| Some(server.vm) == vm);
        woken.is_some_and(|(_, server)| matches!(server.job, None | Some(ThreadJob::Worker)))
    }

    fn server(&mut self, (model, host): Evidence<'_>, pid: Pid) -> Option<(Task, &mut Server)> {
        let (task, vm) = helper(model, pid);
        let vm = vm?;
        let server = self.held_servers.entry(task).or_insert_with(|| {
            let threads = host.settings_of(&model.vcpu_table, vm).into_iter();
            let own = threads.flat_map(|vm| &vm.threads).find(|thread| thread.tid == pid);
            let (done_until, latest_output, latest_request, open_wait, family, was_called) =
                Default::default();
            let job = own.and_then(|thread| thread.job);
            Server {
                vm,
                job,
                done_until,
                latest_output,
                latest_request,
                open_wait,
                family,
                was_called,
            }
        });
        Some((task, server))
    }

    /// Takes in what a thread has been through since it last got a CPU.
    fn look_back(&mut self, evidence: Evidence<'_>, pid: Pid) {
        let (model, host) = evidence;
        let Some((task, server)) = self.server(evidence, pid) else { return };
        let since = std::mem::replace(&mut server.done_until, model.now);
        let (vm, mut is_called) = (server.vm, false);
        if matches!(server.job, Some(ThreadJob::Migration | ThreadJob::Timer)) {
            return;
        }
        for span in host.threads.spans(pid, since, model.now) {
            let part = span.clipped(since, model.now);
            let stage = match span.state {
                ThreadState::Blocked { waker, is_deep, .. } => {
                    is_called = matches!(waker, Some(Waker::Task(by))
                        if model.vcpu_table.find(by.pid).is_some() && model.vm_served_by(by) == Some(vm));
                    let is_long = is_deep && part.length() >= LONG_PAUSE;
                    is_long.then(|| self.wait_for_storage(evidence, task, &span)).flatten()
                }
                ThreadState::Waiting(cpu) if part.length() >= LONG_WAIT => {
                    self.learn_family(evidence, task, &part, is_called);
                    Some(Stage::CpuWait(task, cpu))
                }
                _ => None,
            };
            let step =
                |stage| Step { from: part.from, to: part.to, stage, link: Link::Statistical };
            let request = |stage| Request::new(vm, Device::Server(task), vec![step(stage)]);
            self.done.extend(stage.map(request));
        }
    }

    fn learn_family(
        &mut self,
        evidence: Evidence<'_>,
        task: Task,
        wait: &ThreadSpan,
        is_called: bool,
    ) {
        let Some(server) = self.held_servers.get_mut(&task) else { return };
        let settings = evidence.1.settings_of(&evidence.0.vcpu_table, server.vm);
        let before = server.latest_output.filter(|last| Nanos::between(last.0, wait.from) <= NEAR);
        let family = match server.job {
            Some(ThreadJob::VhostWorker) => {
                settings.is_some_and(|vm| !vm.devices.taps.is_empty()).then_some(Family::Net)
            }
            _ => before.map(|(_, family)| family),
        };
        server.family = family.or(server.family);
        server.open_wait = family.is_none().then_some(wait.to);
        server.was_called |= is_called;
    }

    /// Where the request is that a thread sleeps for. `None` if its sleep is for anything else.
    fn wait_for_storage(
        &mut self,
        (model, host): Evidence<'_>,
        thread: Task,
        sleep: &ThreadSpan,
    ) -> Option<Stage> {
        let stack = host.stacks.of_sleep(thread.pid, sleep, model.now)?;
        let server = self.held_servers.get(&thread).filter(|_| host.waits_for_storage(stack))?;
        let own = server.latest_request.filter(|last| Nanos::between(last.0, sleep.from) <= NEAR);
        let cgroups = &host.settings_of(&model.vcpu_table, server.vm)?.io_cgroups;
        let has_limit = cgroups.iter().any(|cgroup| !cgroup.limits.is_empty());
        let has_company = self.held_servers.iter().any(|(&other, peer)| {
            let is_meanwhile = |last: (Ticks, _, _)| Nanos::between(last.0, sleep.from) <= NEAR;
            other != thread && peer.vm == server.vm && peer.latest_request.is_some_and(is_meanwhile)
        });
        let stage = match own {
            Some((_, disk, Some(cgroup))) => Stage::Limit { disk, cgroup },
            // The limit may have held a request that another thread made for this one.
            None if has_limit => return None,
            Some((_, disk, None)) if !has_company => Stage::HostDisk { disk, is_slow: true },
            _ => Stage::Asleep { thread, stack: Some(stack), waker: None, is_stuck: true },
        };
        self.held_servers.get_mut(&thread)?.family = Some(Family::Disk);
        Some(stage)
    }

    /// Takes in the waits and sleeps that have not ended.
    pub(super) fn finish_held_servers(&mut self, evidence: Evidence<'_>) {
        let mut threads: Vec<_> = evidence.1.threads.followed().collect();
        threads.sort_unstable();
        threads.into_iter().for_each(|pid| self.look_back(evidence, pid));
        for server in self.held_servers.values_mut().filter(|server| server.was_called) {
            if matches!(server.job, Some(ThreadJob::IoThread | ThreadJob::Worker)) {
                server.family.get_or_insert(Family::Disk);
            }
        }
    }
}
