//! Follows requests through one machine's block layer, from being queued until they are complete.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::base::ids::{DiskId, Pid};
use crate::base::time::{Nanos, Ticks};
use crate::model::io::{Operation, Transfer};

/// With more requests under way, some have ended unseen, and the older half is forgotten.
const MOST_OPEN: usize = 1 << 14;

/// A request so far. `T` is what is known of who wants it.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockIo<T> {
    pub(super) transfer: Transfer,
    pub(super) owner: T,
    pub(super) queued: Ticks,
    pub(super) hold: Option<Hold>,
    /// When it went to the driver, and from which thread.
    pub(super) issued: Option<(Ticks, Pid)>,
    /// Whether another for the same sector was under way, whose end may have been taken for its own.
    pub(super) has_twin: bool,
}

/// The time in which cgroups held a request back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    pub(super) until: Option<Ticks>,
    /// The one that held it longest so far, and for how long.
    longest: (Option<usize>, Nanos),
    /// The one that has it now, and since when.
    latest: (Option<usize>, Ticks),
}

impl Hold {
    pub(super) fn cgroup(&self, now: Ticks) -> Option<usize> {
        let latest = Nanos::between(self.latest.1, self.until.unwrap_or(now));
        if latest >= self.longest.1 { self.latest.0 } else { self.longest.0 }
    }
}

impl<T> BlockIo<T> {
    pub(super) fn new(transfer: Transfer, owner: T, queued: Ticks) -> Self {
        Self { transfer, owner, queued, hold: None, issued: None, has_twin: false }
    }

    pub(super) fn hold_by(&mut self, cgroup: Option<usize>, now: Ticks) {
        let longest = self.hold.map_or((cgroup, Nanos::ZERO), |hold| {
            (hold.cgroup(now), hold.longest.1.max(Nanos::between(hold.latest.1, now)))
        });
        self.hold = Some(Hold { until: None, longest, latest: (cgroup, now) });
    }

    pub(super) fn is_held(&self) -> bool {
        self.hold.is_some_and(|hold| hold.until.is_none())
    }

    pub(super) fn release(&mut self, now: Ticks) {
        if let Some(hold) = &mut self.hold {
            hold.until.get_or_insert(now);
        }
    }
}

#[derive(Debug)]
pub(super) struct BlockLayer<T> {
    /// By first sector. A later one replaces an earlier, which may be a remnant.
    queued: BTreeMap<(DiskId, u64), BlockIo<T>>,
    /// Flushes have no sector, and one on the device serves all that were queued by then.
    flushes: Vec<BlockIo<T>>,
    /// By first sector, or `None` for flushes.
    issued: HashMap<(DiskId, Option<u64>), Vec<BlockIo<T>>>,
    issued_count: usize,
    /// Emptied lists, to be used again.
    spare: Vec<Vec<BlockIo<T>>>,
}

impl<T> Default for BlockLayer<T> {
    fn default() -> Self {
        let (queued, flushes, issued, issued_count, spare) = Default::default();
        Self { queued, flushes, issued, issued_count, spare }
    }
}

fn key(transfer: &Transfer) -> (DiskId, Option<u64>) {
    (transfer.disk, (transfer.operation != Operation::Flush).then_some(transfer.sector))
}

impl<T: Copy> BlockLayer<T> {
    pub(super) fn queue(&mut self, io: BlockIo<T>) {
        if self.queued.len() + self.flushes.len() + self.issued_count >= MOST_OPEN {
            self.forget_older_half();
        }
        match key(&io.transfer) {
            (disk, Some(sector)) => drop(self.queued.insert((disk, sector), io)),
            (_, None) => self.flushes.push(io),
        }
    }

    #[cold]
    fn forget_older_half(&mut self) {
        let mut times: Vec<_> = self.all().map(|io| io.queued).collect();
        let middle = times.len() / 2;
        let newest_old = *times.select_nth_unstable(middle).1;
        self.queued.retain(|_, io| io.queued > newest_old);
        self.flushes.retain(|io| io.queued > newest_old);
        self.issued.retain(|_, all| {
            all.retain(|io| io.queued > newest_old);
            !all.is_empty()
        });
        self.issued_count = self.issued.values().map(Vec::len).sum();
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &BlockIo<T>> {
        self.queued.values().chain(&self.flushes).chain(self.in_flight())
    }

    pub(super) fn in_flight(&self) -> impl Iterator<Item = &BlockIo<T>> {
        self.issued.values().flatten()
    }

    pub(super) fn queued_mut(&mut self, transfer: &Transfer) -> Option<&mut BlockIo<T>> {
        match key(transfer) {
            (disk, Some(sector)) => self.queued.get_mut(&(disk, sector)),
            (disk, None) => self.flushes.iter_mut().rfind(|io| io.transfer.disk == disk),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.issued_count == 0
    }

    /// Those of these sectors that were issued last.
    pub(super) fn issued_last(
        &mut self,
        transfer: &Transfer,
    ) -> impl Iterator<Item = &mut BlockIo<T>> {
        let all = self.issued.get_mut(&key(transfer)).map_or(&mut [][..], Vec::as_mut_slice);
        let last = all.last().and_then(|io| io.issued);
        all.iter_mut().filter(move |io| io.issued == last)
    }

    /// Takes the oldest of what was queued for these sectors. What reaches beyond them stays.
    fn take_queued(&mut self, transfer: &Transfer) -> Option<BlockIo<T>> {
        let (disk, mut sector, mut oldest) = (transfer.disk, transfer.sector, None::<BlockIo<T>>);
        while sector < transfer.end()
            && let Some(io) = self.queued.remove(&(disk, sector))
        {
            sector = io.transfer.end().max(sector + 1);
            if let Some(sectors @ 1..) = io.transfer.end().checked_sub(transfer.end()) {
                let rest =
                    Transfer { sector: transfer.end(), sectors: sectors as u32, ..io.transfer };
                self.queued.insert((disk, rest.sector), BlockIo { transfer: rest, ..io });
            }
            oldest = oldest.filter(|oldest| oldest.queued <= io.queued).or(Some(io));
        }
        oldest
    }

    /// One that was not seen to be queued gets the `unknown` owner, or else is passed over.
    pub(super) fn issue(
        &mut self,
        transfer: Transfer,
        (now, by): (Ticks, Pid),
        unknown: Option<T>,
    ) {
        let mut all = self.issued.remove(&key(&transfer)).or(self.spare.pop()).unwrap_or_default();
        let earlier = all.len();
        match transfer.operation {
            Operation::Flush => {
                all.extend(self.flushes.extract_if(.., |io| io.transfer.disk == transfer.disk));
            }
            _ => all.extend(self.take_queued(&transfer)),
        }
        match all.as_mut_slice() {
            [] => all.extend(unknown.map(|owner| BlockIo::new(transfer, owner, now))),
            // The driver had no room for it, and gets it again.
            [only] if earlier == 1 => only.issued = Some((now, by)),
            [_] => {}
            twins => twins.iter_mut().for_each(|io| io.has_twin = transfer.sectors > 0),
        }
        for io in &mut all[earlier..] {
            (io.transfer, io.issued) = (transfer, Some((now, by)));
            io.release(now);
        }
        self.issued_count += all.len() - earlier;
        if all.is_empty() {
            self.spare.push(all);
        } else {
            self.issued.insert(key(&transfer), all);
        }
        if self.issued_count >= MOST_OPEN {
            self.forget_older_half();
        }
    }

    /// Adds to `done` what has been completed.
    pub(super) fn complete(&mut self, transfer: &Transfer, done: &mut Vec<BlockIo<T>>) {
        let Some(mut all) = self.issued.remove(&key(transfer)) else { return };
        let count = all.iter().take_while(|io| io.issued == all[0].issued).count();
        done.extend(all.drain(..count));
        self.issued_count -= count;
        if all.is_empty() {
            self.spare.push(all);
        } else {
            self.issued.insert(key(transfer), all);
        }
    }

    /// For one that has ended without being issued.
    pub(super) fn end(&mut self, transfer: &Transfer) -> Option<BlockIo<T>> {
        match key(transfer) {
            (disk, Some(sector)) => self.queued.remove(&(disk, sector)),
            (disk, None) => {
                let oldest = self.flushes.iter().position(|io| io.transfer.disk == disk)?;
                Some(self.flushes.remove(oldest))
            }
        }
    }
}
