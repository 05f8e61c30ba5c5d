//! Finds the doorbells among the host's exits, and who wakes the threads that serve them.

use super::Requests;
use super::doorbells::Write;
use super::interrupts::Raised;
use super::request::{Source, TapIndex};
use crate::analysis::engine::HostEvidence;
use crate::base::ids::{Pid, VcpuId, VmIndex};
use crate::base::keep_latest;
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::KnownEvent;
use crate::format::event::{IN_HARD_IRQ, IN_SOFT_IRQ};
use crate::model::HostModel;
use crate::model::decode::{Decoded, Leaving};
use crate::model::roles::is_kernel_name;
use crate::model::subject::ExitSubject;
use crate::model::tasks::Task;
use crate::model::threads::ThreadState;
use crate::timeline::Event;

/// A table of threads is emptied when it has this many, since most of them have ended by then.
const MOST_THREADS: usize = 4096;
/// How many of the latest wake-ups of servers for a lock are kept.
const KEPT_LOCK_WAKES: usize = 256;
/// An event has directly led to another on its CPU only within this time.
pub(super) const AT_ONCE: Nanos = Nanos::millis(1);

pub(super) type Evidence<'a> = (&'a HostModel<'a>, &'a HostEvidence);

/// What a host CPU has just done, whose outcome its next events show.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HostCpu {
    exit: Option<OpenExit>,
    /// When its task became ready to run, and when it got the CPU.
    pub(super) waited: Option<(Ticks, Ticks)>,
    pub(super) sent: Option<SentToTap>,
    /// An interrupt from outside any VMM. The event names no VM, so only the vCPU that it wakes does.
    pub(super) raised: Option<(Source, VcpuId, u8, Ticks)>,
}

/// An exit that KVM is still handling by itself. The kernel reports a fast doorbell after the
/// wake-up that it causes, and any other before.
#[derive(Clone, Copy, Debug)]
struct OpenExit {
    thread: Pid,
    time: Ticks,
    written: Option<ExitSubject>,
    woken: Option<Pid>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SentToTap {
    pub(super) buffer: u64,
    pub(super) vm: VmIndex,
    pub(super) tap: TapIndex,
    pub(super) time: Ticks,
    /// What an interrupt does meanwhile has nothing to do with it.
    pub(super) level: u8,
}

/// Which kinds of interrupt an event is in.
pub(super) fn level(event: &Event<'_>) -> u8 {
    event.flags() & (IN_HARD_IRQ | IN_SOFT_IRQ)
}

/// A thread, and the VM that it works for without being a vCPU.
pub(super) fn helper(model: &HostModel<'_>, pid: Pid) -> (Task, Option<VmIndex>) {
    let task = model.host().tasks.current(pid);
    (task, model.vcpu_table.find(pid).is_none().then(|| model.vm_served_by(task)).flatten())
}

impl Requests {
    #[inline]
    pub(super) fn host_event(
        &mut self,
        evidence: Evidence<'_>,
        event: &Event<'_>,
        decoded: &Decoded<'_>,
    ) {
        let (model, pid) = (evidence.0, event.pid());
        if matches!(decoded, Decoded::Other) {
            return;
        }
        let cpu = slot(&mut self.cpus, event.cpu().index());
        let new_exit = OpenExit { thread: pid, time: model.now, written: None, woken: None };
        match *decoded {
            Decoded::Exit { .. } => cpu.exit = Some(new_exit),
            Decoded::UserspaceExit { .. } => {
                if let Some(place) = cpu.exit.take().and_then(|exit| exit.written)
                    && let Some(vm) = model.vm_served_by(model.host().tasks.current(pid))
                {
                    self.vms[vm].doorbells.disown(place);
                }
            }
            Decoded::Switch { prev, leaving, next } => {
                let waited = self.ready.remove(&next.pid).map(|since| (since, model.now));
                *cpu = HostCpu { waited, ..HostCpu::default() };
                if matches!(leaving, Leaving::Preempted | Leaving::Yielded) && prev.pid != Pid(0) {
                    self.ready.insert(prev.pid, model.now);
                }
                if matches!(leaving, Leaving::Asleep { interruptible: true } | Leaving::Dead)
                    && let Some(&vm) = self.helpers.get(&prev.pid)
                {
                    self.vms[vm].doorbells.rest(prev.pid);
                }
            }
            Decoded::Entry { .. } => {
                cpu.exit = None;
                if self.wanted == super::Wanted::All
                    && let Some(vcpu) = model.vcpu_table.find(pid)
                    && let Some(vm) = model.vcpu_table[vcpu].vm
                {
                    self.vms[vm].tails.enter(vcpu, model.now, &mut self.done);
                }
            }
            Decoded::About(
                place @ (ExitSubject::Mmio { write: true, .. }
                | ExitSubject::Port { write: true, .. }),
            ) => {
                let exit = cpu.exit.filter(|exit| exit.thread == pid).unwrap_or(new_exit);
                let exit = *cpu.exit.insert(OpenExit { written: Some(place), ..exit });
                self.ring(evidence, exit);
            }
            // The first event of a wake-up is the one that its waker makes.
            Decoded::Wake { pid: woken, queued, is_new: false, .. }
                if !queued || !model.host().decoder.has_seen(KnownEvent::Waking) =>
            {
                self.wake(evidence, event, woken);
            }
            Decoded::Birth { pid: born, .. } => {
                if let (maker, Some(vm)) = helper(model, pid) {
                    if self.births.len() >= MOST_THREADS {
                        self.births.clear();
                    }
                    let born = model.host().tasks.current(born);
                    self.births.insert(born, (maker, model.now));
                    self.hand_on(evidence, vm, maker, born);
                }
            }
            Decoded::Throttle { on, cgroup, cpu, quota: Some(_) } => {
                self.throttles.change(on, (cgroup, cpu), model.now);
            }
            Decoded::Io(io) => self.io_event(evidence, event, io),
            _ => {}
        }
    }

    fn ring(&mut self, evidence: Evidence<'_>, exit: OpenExit) {
        let model = evidence.0;
        let Some((place, vcpu)) = exit.written.zip(model.vcpu_table.find(exit.thread)) else {
            return;
        };
        let Some(vm) = model.vcpu_table[vcpu].vm else { return };
        // A vhost-user device is served by another process.
        let server = exit.woken.map(|pid| helper(model, pid)).filter(|&(task, served)| {
            served == Some(vm)
                || served.is_none()
                    && model.vcpu_table.find(task.pid).is_none()
                    && !is_kernel_name(&model.host().tasks.name(task))
        });
        match server {
            Some((task, Some(_))) => drop(self.servers.insert(task.pid, vm)),
            Some((task, None)) => self.learn_outsider(Source::Thread(task), vm),
            None => {}
        }
        let (own, mut context) = self.of_vm(evidence, vm);
        let write = Write { place, vcpu, exit: exit.time, time: model.now };
        own.ring(&mut context, write, server.map(|found| found.0));
    }

    /// A thread that serves a device without having been woken has been awake since its doorbell.
    #[inline]
    pub(super) fn ring_for(&mut self, evidence: Evidence<'_>, vm: VmIndex, thread: Task) {
        if !self.vms[vm].doorbells.has_strays() || self.helpers.contains_key(&thread.pid) {
            return;
        }
        let was_awake = |since| {
            let mut spans = evidence.1.threads.spans(thread.pid, since, evidence.0.now);
            !spans.any(
                |span| matches!(span.state, ThreadState::Blocked { woken, .. } if woken > since),
            )
        };
        let (own, mut context) = self.of_vm(evidence, vm);
        let has_call =
            own.doorbells.open.iter().any(|open| open.call.server == thread && !open.is_submitted);
        if let Some(write) = (!has_call).then(|| own.doorbells.take_stray(was_awake)).flatten() {
            own.ring(&mut context, write, Some(thread));
            self.servers.insert(thread.pid, vm);
        }
    }

    fn hand_on(&mut self, evidence: Evidence<'_>, vm: VmIndex, thread: Task, to: Task) {
        self.ring_for(evidence, vm, thread);
        if self.vms[vm].doorbells.hand_on(thread, to) {
            if self.helpers.len() >= MOST_THREADS {
                self.helpers.clear();
            }
            self.helpers.insert(to.pid, vm);
        }
    }

    #[inline]
    fn wake(&mut self, evidence: Evidence<'_>, event: &Event<'_>, woken: Pid) {
        let (model, at) = (evidence.0, event.cpu().index());
        let by_task = (!event.is_in_interrupt()).then_some(event.pid());
        let is_recent = |time| Nanos::between(time, model.now) <= AT_ONCE;
        let sent = self.cpus[at].sent.take_if(|sent| sent.level == level(event));
        let sent = sent.filter(|sent| is_recent(sent.time));
        if let Some(vcpu) = model.vcpu_table.find(woken) {
            let Some(vm) = model.vcpu_table[vcpu].vm else { return };
            if let Some((source, target, vector, time)) = self.cpus[at].raised.take()
                && is_recent(time)
                && model.vcpu_table[vcpu].id == Some(target)
            {
                if self.outsiders.get(&source) != Some(&Some(vm)) {
                    self.learn_outsider(source, vm);
                    self.raise(evidence, vm, Raised { time, source, vcpu, vector: Some(vector) });
                }
            // Without the events of interrupts, this is all that shows of one.
            } else if let Some(waker) = by_task.filter(|pid| self.servers.get(pid) == Some(&vm))
                && !model.host().decoder.has_seen(KnownEvent::InterruptAccepted)
            {
                let source = Source::Thread(model.host().tasks.current(waker));
                self.raise(evidence, vm, Raised { time: model.now, source, vcpu, vector: None });
            }
            return;
        }
        self.ready.insert(woken, model.now);
        let exit = self.cpus[at].exit.as_mut().filter(|exit| Some(exit.thread) == by_task);
        let exit = exit.filter(|exit| exit.woken.is_none()).map(|exit| {
            exit.woken = Some(woken);
            *exit
        });
        let waker = by_task.map(|pid| (model.host().tasks.current(pid), pid));
        let waker_vm = waker.and_then(|(task, _)| model.vm_served_by(task));

        match self.servers.get(&woken) {
            Some(&vm) if waker_vm != Some(vm) || exit.is_some() || sent.is_some() => {
                let (own, mut context) = self.of_vm(evidence, vm);
                own.end_sleep(&mut context, model.host().tasks.current(woken));
            }
            Some(_) if model.vcpu_table.find(event.pid()).is_some() => {
                keep_latest(&mut self.lock_wakes, (woken, model.now), KEPT_LOCK_WAKES);
            }
            _ => {}
        }
        if let Some(exit) = exit {
            self.ring(evidence, exit);
        } else if let Some(SentToTap { vm, tap, .. }) = sent
            && let (server, Some(served)) = helper(model, woken)
            && served == vm
        {
            self.servers.insert(woken, vm);
            self.vms[vm].doorbells.idle_since.entry(server).or_default();
            self.vms[vm].packets.learn_server(tap, server);
        } else if let Some(((task, pid), vm)) = waker.zip(waker_vm)
            && model.vcpu_table.find(pid).is_none()
        {
            if let (to, Some(served)) = helper(model, woken)
                && served == vm
            {
                self.hand_on(evidence, vm, task, to);
            } else {
                if self.relays.len() >= MOST_THREADS {
                    self.relays.clear();
                }
                self.relays.insert(woken, task);
            }
        }
    }

    fn learn_outsider(&mut self, source: Source, vm: VmIndex) {
        let known = self.outsiders.entry(source).or_insert(Some(vm));
        *known = known.filter(|&known| known == vm);
    }

    pub(super) fn raise(&mut self, evidence: Evidence<'_>, vm: VmIndex, raised: Raised) {
        let (own, mut context) = self.of_vm(evidence, vm);
        own.raise(&mut context, raised);
    }
}
