//! The requests that VMMs make to the host's own disks.

use std::cell::Cell;
use std::collections::VecDeque;

use foldhash::HashMap;

use super::block::{BlockIo, BlockLayer};
use super::doorbells::Call;
use crate::base::ids::{Cpu, Pid, VmIndex};
use crate::base::keep_latest;
use crate::base::time::{Nanos, Ticks};
use crate::format::private::disks::Disks;
use crate::model::io::Transfer;
use crate::model::tasks::Task;

/// How many finished requests are kept of each VM, and of all other tasks together.
const KEPT_REQUESTS: usize = 4096;
/// A disk is slow if a request takes this much longer than its VM's own load explains,
const SLOW_DISK: Nanos = Nanos::millis(5);
/// at this many nanoseconds for each byte, which is 200 MB/s.
const NANOS_PER_BYTE: u64 = 5;

/// Gives the position, among those of a VM, of the cgroup that holds a request back.
pub(super) type FindCgroup<'a> = &'a dyn Fn(VmIndex) -> Option<usize>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Submitter {
    pub(super) thread: Task,
    pub(super) vm: Option<VmIndex>,
    /// The doorbell that it most likely answers.
    pub(super) call: Option<Call>,
    /// The request on a stacked device that it is a part of.
    upper: Option<Transfer>,
    pub(super) late_issuer: Option<LateWorker>,
}

/// One that is complete, or as far as it had got when the recording ended.
#[derive(Clone, Debug)]
pub(super) struct HostIo {
    pub(super) io: BlockIo<Submitter>,
    pub(super) done: Ticks,
    pub(super) late_finisher: Option<LateWorker>,
    /// Whether one of the guest's requests has been linked to it.
    pub(super) is_taken: Cell<bool>,
}

/// A thread of the kernel that had to wait for a CPU before it could issue or complete a request.
/// That time is not the disk's.
#[derive(Clone, Copy, Debug)]
pub(super) struct LateWorker {
    pub(super) thread: Task,
    pub(super) cpu: Cpu,
    pub(super) from: Ticks,
    pub(super) to: Ticks,
}

#[derive(Debug, Default)]
pub(super) struct Storage {
    pub(super) disks: Disks,
    layer: BlockLayer<Submitter>,
    /// By VM, in the order of their ends.
    finished: HashMap<Option<VmIndex>, VecDeque<HostIo>>,
    /// What each thread last queued on a stacked device, which it goes on to queue below.
    descending: HashMap<Pid, Transfer>,
    just_done: Vec<BlockIo<Submitter>>,
}

impl Storage {
    pub(super) fn new(disks: Disks) -> Self {
        Self { disks, ..Self::default() }
    }

    /// `cgroup` is given if that holds it back. `call` is asked for only if the request is new.
    pub(super) fn queue(
        &mut self,
        (transfer, cgroup): (Transfer, Option<FindCgroup<'_>>),
        (thread, vm): (Task, Option<VmIndex>),
        now: Ticks,
        call: impl FnOnce() -> Option<Call>,
    ) {
        // A limit lets a request go on, or passes it up to the next, in a thread of the kernel.
        let is_same = |io: &&mut BlockIo<Submitter>| {
            io.is_held() || cgroup.is_some() && io.owner.thread == thread
        };
        let known = self.layer.queued_mut(&transfer).filter(is_same).map(|io| io.owner);
        let owner = known.unwrap_or_else(|| {
            let is_above = |upper: &Transfer| {
                self.disks.find(upper.disk).is_some_and(|disk| disk.below.contains(&transfer.disk))
            };
            let upper = self.descending.get(&thread.pid).copied().filter(is_above);
            let owner = Submitter {
                thread,
                vm,
                call: upper.is_none().then(call).flatten(),
                upper,
                late_issuer: None,
            };
            self.layer.queue(BlockIo::new(transfer, owner, now));
            owner
        });
        if owner.upper.is_none() && self.is_stacked(&transfer) {
            self.descending.insert(thread.pid, transfer);
        }
        for affected in [Some(transfer), owner.upper].iter().flatten() {
            match (self.layer.queued_mut(affected), cgroup) {
                (Some(io), Some(cgroup)) => io.hold_by(owner.vm.and_then(cgroup), now),
                (Some(io), None) if known.is_some() => io.release(now),
                _ => {}
            }
        }
    }

    fn is_stacked(&self, transfer: &Transfer) -> bool {
        self.disks.find(transfer.disk).is_some_and(|disk| !disk.below.is_empty())
    }

    pub(super) fn issue(
        &mut self,
        transfer: Transfer,
        (now, by): (Ticks, Pid),
        late: Option<LateWorker>,
    ) {
        self.layer.issue(transfer, (now, by), None);
        let Some(late) = late else { return };
        let of_others =
            self.layer.issued_last(&transfer).filter(|io| io.owner.thread != late.thread);
        let mut uppers = Vec::new();
        for io in of_others {
            io.owner.late_issuer = Some(late);
            uppers.extend(io.owner.upper);
        }
        for upper in uppers {
            self.layer
                .queued_mut(&upper)
                .into_iter()
                .for_each(|io| io.owner.late_issuer = Some(late));
        }
    }

    /// Gives `out` what has ended with this. `was_issued` is false on a stacked device.
    pub(super) fn complete(
        &mut self,
        (transfer, was_issued): (&Transfer, bool),
        (now, late_finisher): (Ticks, Option<LateWorker>),
        mut out: impl FnMut(&HostIo),
    ) {
        if was_issued {
            self.layer.complete(transfer, &mut self.just_done);
        } else {
            self.just_done.extend(self.layer.end(transfer));
            self.descending.retain(|_, upper| upper != transfer);
        }
        for io in self.just_done.drain(..).filter(|io| io.owner.upper.is_none()) {
            let finished = self.finished.entry(io.owner.vm).or_default();
            let done = HostIo { io, done: now, late_finisher, is_taken: Cell::new(false) };
            out(&done);
            keep_latest(finished, done, KEPT_REQUESTS);
        }
    }

    pub(super) fn forget_open_requests(&mut self) {
        (self.layer, self.descending) = Default::default();
    }

    /// Those that are provably still under way. One that is only queued may have ended unseen.
    pub(super) fn pending(&self, now: Ticks) -> impl Iterator<Item = HostIo> {
        let open = self.layer.all().filter(|io| io.issued.is_some() || io.is_held());
        let mut outermost: Vec<_> = open
            .filter_map(|io| match io.owner.upper {
                Some(upper) => self.layer.all().find(|other| other.transfer == upper),
                None => Some(io),
            })
            .collect();
        outermost.sort_by_key(|io| (io.queued, io.transfer.sector));
        outermost.into_iter().map(move |&io| HostIo {
            io,
            done: now,
            late_finisher: None,
            is_taken: Cell::new(false),
        })
    }

    /// Those of a VM that ended after `from` and by `to`, the latest first.
    pub(super) fn ended_within(
        &self,
        vm: Option<VmIndex>,
        from: Ticks,
        to: Ticks,
    ) -> impl Iterator<Item = &HostIo> {
        let all = self.finished.get(&vm).into_iter().flat_map(|all| all.iter().rev());
        all.skip_while(move |io| io.done > to).take_while(move |io| io.done > from)
    }

    /// Whether a request took long from `start` on, given what its VM had put before it.
    pub(super) fn is_slow(&self, io: &HostIo, start: Ticks) -> bool {
        let end = io.late_finisher.map_or(io.done, |late| late.from);
        let waited =
            io.io.owner.late_issuer.map(|late| Nanos::between(late.from.max(start), late.to));
        let Some(excess) =
            (Nanos::between(start, end) - waited.unwrap_or_default()).0.checked_sub(SLOW_DISK.0)
        else {
            return false;
        };
        let meanwhile = self.ended_within(io.io.owner.vm, start, io.done.minus(Nanos(1)));
        let ahead = meanwhile.map(|other| &other.io).filter(|other| {
            other.queued <= io.io.queued && other.transfer.disk == io.io.transfer.disk
        });
        let bytes: u64 = ahead.chain([&io.io]).map(|one| one.transfer.bytes()).sum();
        excess >= bytes.saturating_mul(NANOS_PER_BYTE)
    }
}
