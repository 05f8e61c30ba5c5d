//! One VM's doorbells: which thread serves each, what kind of device it is of, and which rings are
//! still to be answered.
//!
//! KVM has no event for a doorbell. It is a write to a port or an address that wakes a thread, and
//! that the VMM is not asked about.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::request::{DeviceAddress, Family};
use crate::base::ids::{DiskId, Pid, VcpuIndex};
use crate::base::time::{Nanos, Ticks};
use crate::model::subject::ExitSubject;
use crate::model::tasks::Task;

/// Further doorbells of a VM are not followed.
const MOST_DOORBELLS: usize = 4096;
/// Further host disks behind one device are not told apart.
const MOST_HOST_DISKS: usize = 256;
/// With more rings unanswered, the oldest is given up.
const MOST_CALLS: usize = 256;
/// The requests that one thread submits within this time are taken for one batch.
const BATCH: Nanos = Nanos::millis(1);
/// The doorbells of one device's queues lie this close together.
const DEVICE_SPAN: u64 = 0x200;
/// Of the places that may be doorbells, so many are remembered.
const MOST_STRAYS: usize = 8;

/// A write that KVM handles by itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Write {
    pub(super) place: ExitSubject,
    pub(super) vcpu: VcpuIndex,
    pub(super) exit: Ticks,
    pub(super) time: Ticks,
}

impl Write {
    /// `None` for the interrupt controllers and timers that KVM emulates.
    fn device(&self) -> Option<DeviceAddress> {
        match self.place {
            ExitSubject::Mmio { address: 0xfec0_0000..0xfef0_0000, .. } => None,
            ExitSubject::Mmio { address, .. } => {
                Some(DeviceAddress(address - address % DEVICE_SPAN))
            }
            ExitSubject::Port { number: number @ 0x1000.., .. } => {
                Some(DeviceAddress(number.into()))
            }
            _ => None,
        }
    }
}

/// A thread that a server has woken.
#[derive(Clone, Copy, Debug)]
struct Helper {
    server: Task,
    is_busy: bool,
}

/// One ring of a doorbell.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub(super) device: DeviceAddress,
    pub(super) vcpu: VcpuIndex,
    /// When the vCPU left its guest for it, which no two of a vCPU share.
    pub(super) exit: Ticks,
    /// When it reached its server.
    pub(super) time: Ticks,
    pub(super) server: Task,
    /// Whether no other was unanswered when it rang, or has rung since.
    pub(super) is_alone: bool,
    /// False for one that is only supposed, since its server has gone on without a doorbell.
    pub(super) has_rung: bool,
}

impl Call {
    pub(super) fn is(&self, other: &Self) -> bool {
        (self.vcpu, self.exit) == (other.vcpu, other.exit)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OpenCall {
    pub(super) call: Call,
    /// Whether a request to a host disk has been made for it.
    pub(super) is_submitted: bool,
    /// Whether its server has woken another thread of the VMM, such as one of a pool.
    pub(super) is_handed_on: bool,
    /// When its server last raised an interrupt.
    pub(super) answered: Option<Ticks>,
    /// Whether it has been counted for its device's family.
    has_voted: bool,
}

/// What has followed the rings of one device.
#[derive(Clone, Debug, Default)]
struct Votes {
    rings: u64,
    disk: u64,
    net: u64,
    /// How often each host disk was asked next, and whether that has ever ended a lone request.
    host_disks: BTreeMap<DiskId, (u64, bool)>,
}

#[derive(Debug, Default)]
pub(super) struct Doorbells {
    servers: HashMap<ExitSubject, Task>,
    votes: HashMap<DeviceAddress, Votes>,
    /// Each thread that serves any, with the start of its latest sleep for want of work.
    pub(super) idle_since: HashMap<Task, Ticks>,
    /// The oldest first.
    pub(super) open: Vec<OpenCall>,
    /// By server, the call of its latest request to a host disk, with that one's thread and time.
    latest: HashMap<Task, (Call, Task, Ticks)>,
    helpers: HashMap<Pid, Helper>,
    /// The latest write to each of a few places that are not known to be doorbells.
    strays: Vec<Write>,
}

impl Doorbells {
    /// Takes in a write that may be a doorbell's, and the thread that it has woken.
    pub(super) fn ring(&mut self, write: Write, woken: Option<Task>) -> Option<Call> {
        let (Write { place, vcpu, exit, time }, device) = (write, write.device()?);
        self.disown(place);
        if let Some(server) = woken.filter(|_| self.servers.len() < MOST_DOORBELLS) {
            self.servers.insert(place, server);
            self.idle_since.entry(server).or_default();
        }
        let Some(&server) = self.servers.get(&place) else {
            if self.strays.len() >= MOST_STRAYS {
                self.strays.remove(0);
            }
            self.strays.push(write);
            return None;
        };
        // This is the wake-up of a write that has been taken in already.
        if let Some(known) =
            self.open.iter_mut().rfind(|o| (o.call.vcpu, o.call.exit) == (vcpu, exit))
        {
            (known.call.server, known.call.time) = (server, time);
            return Some(known.call);
        }
        let mut call = Call { device, vcpu, exit, time, server, is_alone: true, has_rung: true };
        for other in self.open.iter_mut().filter(|other| other.call.device == device) {
            (other.call.is_alone, call.is_alone) = (false, false);
        }
        self.votes.entry(device).or_default().rings += 1;
        let (is_submitted, is_handed_on, answered, has_voted) = Default::default();
        self.open.push(OpenCall { call, is_submitted, is_handed_on, answered, has_voted });
        Some(call)
    }

    /// Returns the call as it is now, if it was still open.
    pub(super) fn close(&mut self, call: &Call) -> Option<Call> {
        let position = self.open.iter().position(|open| open.call.is(call))?;
        Some(self.open.remove(position).call)
    }

    /// The oldest call, if there are too many.
    pub(super) fn take_surplus(&mut self) -> Option<OpenCall> {
        (self.open.len() > MOST_CALLS).then(|| self.open.remove(0))
    }

    /// A VMM's own I/O may follow any ring by chance, but not a quarter of them.
    pub(super) fn family(&self, device: DeviceAddress) -> Option<Family> {
        match *self.votes.get(&device)? {
            Votes { net: net @ 1.., disk, .. } if net >= disk => Some(Family::Net),
            Votes { disk: disk @ 1.., rings, .. } if disk * 4 >= rings => Some(Family::Disk),
            _ => None,
        }
    }

    pub(super) fn host_disk(&self, device: DeviceAddress) -> Option<DiskId> {
        let all = self.votes.get(&device)?.host_disks.iter();
        all.max_by_key(|(_, (count, _))| *count).map(|found| *found.0)
    }

    /// Whether an answer on a host disk may be for a call. The target of a VMM's backup is asked
    /// after a ring only by chance, and never while the guest waits for nothing else.
    pub(super) fn may_answer(&mut self, call: &Call, disk: DiskId) -> bool {
        let is_usual = self.host_disk(call.device) == Some(disk);
        let known =
            self.votes.get_mut(&call.device).and_then(|votes| votes.host_disks.get_mut(&disk));
        let is_proven = known.is_some_and(|(_, is_proven)| {
            *is_proven |= call.is_alone;
            *is_proven
        });
        is_usual || is_proven || call.is_alone
    }

    pub(super) fn vote(&mut self, device: DeviceAddress, family: Family) {
        let votes = self.votes.entry(device).or_default();
        *if family == Family::Disk { &mut votes.disk } else { &mut votes.net } += 1;
    }

    /// The position of the oldest call that `thread` may just be working on for such a device. That
    /// counts for the device's family, unless another device's could be meant.
    pub(super) fn served_by(&mut self, thread: Task, family: Family) -> Option<usize> {
        let server = self.server_of(thread)?;
        let is_possible = |open: &OpenCall| {
            !open.is_submitted
                && open.call.server == server
                && (server == thread || open.is_handed_on)
        };
        let possible = || self.open.iter().enumerate().filter(|(_, open)| is_possible(open));
        let first = possible().next()?.1.call.device;
        if possible().all(|(_, open)| open.call.device == first) {
            let position = possible().next()?.0;
            if !std::mem::replace(&mut self.open[position].has_voted, true) {
                self.vote(first, family);
            }
            return self.family(first).is_none_or(|known| known == family).then_some(position);
        }
        let of = |wanted| possible().find(|(_, open)| self.family(open.call.device) == wanted);
        of(Some(family)).or_else(|| of(None)).map(|found| found.0)
    }

    /// The server that a thread works for, which may be itself.
    fn server_of(&self, thread: Task) -> Option<Task> {
        let own = self.idle_since.contains_key(&thread).then_some(thread);
        own.or_else(|| Some(self.helpers.get(&thread.pid)?.server))
    }

    /// The call that a new request to a host disk is for: one that has had none yet, that of its
    /// batch, or one that takes several steps. A server that polls needs none.
    pub(super) fn submit(&mut self, thread: Task, disk: DiskId, now: Ticks) -> Option<Call> {
        let call = match self.served_by(thread, Family::Disk) {
            Some(position) => {
                let open = &mut self.open[position];
                open.is_submitted = true;
                let disks = &mut self.votes.entry(open.call.device).or_default().host_disks;
                if disks.len() < MOST_HOST_DISKS {
                    disks.entry(disk).or_default().0 += 1;
                }
                open.call
            }
            None => {
                let &(call, by, time) = self.latest.get(&self.server_of(thread)?)?;
                let is_batch = by == thread && Nanos::between(time, now) <= BATCH;
                let goes_on = |open: &OpenCall| open.call.is(&call) && open.call.is_alone;
                match self.host_disk(call.device) == Some(disk) {
                    _ if is_batch || self.open.iter().any(goes_on) => call,
                    true => Call { exit: now, time: now, is_alone: false, has_rung: false, ..call },
                    false => return None,
                }
            }
        };
        self.latest.insert(call.server, (call, thread, now));
        Some(call)
    }

    /// A thread of the VMM has woken or made another. Returns whether that now works for a server.
    pub(super) fn hand_on(&mut self, thread: Task, to: Task) -> bool {
        let Some(server) = self.server_of(thread).filter(|_| !self.idle_since.contains_key(&to))
        else {
            return false;
        };
        if self.helpers.len() >= MOST_DOORBELLS {
            self.helpers.clear();
        }
        self.helpers.insert(to.pid, Helper { server, is_busy: true });
        let own = self.open.iter_mut().filter(|open| open.call.server == server);
        own.for_each(|open| open.is_handed_on = true);
        true
    }

    /// A thread of a pool has gone to sleep, other than for a disk.
    pub(super) fn rest(&mut self, thread: Pid) {
        self.helpers.entry(thread).and_modify(|helper| helper.is_busy = false);
    }

    pub(super) fn has_busy_helper(&self, server: Task) -> bool {
        self.helpers.values().any(|helper| helper.server == server && helper.is_busy)
    }

    /// The write that a server has just acted on, if it was awake and so did not show that to be a
    /// doorbell's. `was_awake` says whether it has not slept since a time.
    pub(super) fn take_stray(&mut self, was_awake: impl Fn(Ticks) -> bool) -> Option<Write> {
        self.strays.retain(|stray| was_awake(stray.time));
        self.strays.pop().filter(|_| self.strays.is_empty())
    }

    #[inline]
    pub(super) fn has_strays(&self) -> bool {
        !self.strays.is_empty()
    }

    /// The VMM was asked about this exit, so it was no doorbell's.
    pub(super) fn disown(&mut self, place: ExitSubject) {
        self.strays.retain(|stray| stray.place != place);
    }

    /// Counts a call that a thread of a pool has worked on, as only disks have one.
    pub(super) fn vote_for_pool(&mut self, open: &OpenCall) {
        if !open.has_voted {
            self.vote(open.call.device, Family::Disk);
        }
    }
}
