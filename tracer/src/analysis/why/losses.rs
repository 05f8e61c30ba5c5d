//! Adds up lost time by cause and culprit, in memory that does not grow with a recording's length.

use foldhash::HashMap;

use super::log::{LoggedStall, StallLog};
use crate::analysis::engine::{Blame, Cause, Culprit, Detail, ExitKind, Piece};
use crate::base::ids::VcpuIndex;
use crate::base::slot;
use crate::base::time::{Nanos, Ticks};
use crate::model::stats::TimeTotals;
use crate::model::tasks::Task;

/// The length of the stretches in which a burst is looked for.
pub(super) const BURST_WINDOW: Nanos = Nanos::millis(250);
/// How many kinds of exit of one vCPU are told apart. Further ones lose their subject.
const MOST_EXIT_KINDS: usize = 4096;
/// How many details of one loss are told apart.
const MOST_DETAILS: usize = 256;

/// What one vCPU has lost to one culprit. A stall lasts from when the vCPU stops doing its guest's
/// work until it goes on, and may have several causes.
#[derive(Clone, Debug, Default)]
pub(super) struct Loss {
    pub(super) time: Nanos,
    pub(super) stalls: u64,
    pub(super) worst: Stall,
    /// The most within one [`BURST_WINDOW`].
    pub(super) burst: Nanos,
    pub(super) details: TimeTotals<Detail>,
    pub(super) log: Option<Box<StallLog>>,
    /// The latest window, and the time in it.
    window: (u64, Nanos),
}

/// The part of a stall that has one culprit.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Stall {
    pub(super) time: Nanos,
    pub(super) at: Ticks,
    /// The guest's task that it hit.
    pub(super) task: Option<Task>,
    until: Ticks,
}

#[derive(Clone, Debug, Default)]
struct VcpuLosses {
    /// Of the stall that is under way, the few culprits so far.
    open: Vec<((Cause, Culprit), Stall)>,
    open_until: Ticks,
    all: HashMap<(Cause, Culprit), Loss>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Losses {
    vcpus: Vec<VcpuLosses>,
    /// Whether each loss gets a log.
    pub(super) logs_stalls: bool,
}

impl Losses {
    /// A piece that does not follow the vCPU's last lost one begins another stall.
    #[inline]
    pub(super) fn add(&mut self, vcpu: VcpuIndex, piece: &Piece, blame: Blame) {
        /// A stall behind ever new tasks is counted as several.
        const MOST_OPEN: usize = 32;

        let logged = self.logs_stalls.then_some(vcpu);
        let own = slot(&mut self.vcpus, vcpu.get());
        if own.open_until != piece.slice.from || own.open.len() >= MOST_OPEN {
            own.close_stall(logged);
        }
        // The ticks that land in a long stall are not one long interrupt.
        if !own.open.is_empty() && !blame.cause.is_interrupt() {
            own.close(logged, Cause::is_interrupt);
        }
        own.open_until = piece.slice.to;
        let mut key = (blame.cause, blame.culprit);
        if let Culprit::Exit(kind) = key.1
            && own.all.len() >= MOST_EXIT_KINDS
            && !own.all.contains_key(&key)
        {
            key.1 = Culprit::Exit(ExitKind { subject: None, ..kind });
        }
        match own.open.iter_mut().find(|open| open.0 == key) {
            Some((_, stall)) => {
                (stall.time, stall.until) = (stall.time + piece.length(), piece.slice.to);
            }
            None => {
                let task = piece.slice.guest.task.filter(|&task| task != Task::IDLE);
                let (at, until) = (piece.slice.from, piece.slice.to);
                own.open.push((key, Stall { time: piece.length(), at, task, until }));
            }
        }
        if self.logs_stalls {
            let log = own.all.entry(key).or_default().log.get_or_insert_default();
            log.over_time.spread(piece.slice.from, piece.slice.to);
        }
        if blame.detail != Detail::None {
            let details = &mut own.all.entry(key).or_default().details;
            if details.has_room_for(&blame.detail, MOST_DETAILS) {
                details.add(blame.detail, piece.length());
            }
        }
    }

    /// A vCPU's stall goes on after a piece that is counted elsewhere.
    #[inline]
    pub(super) fn bridge(&mut self, vcpu: VcpuIndex, piece: &Piece) {
        if let Some(own) =
            self.vcpus.get_mut(vcpu.get()).filter(|own| own.open_until == piece.slice.from)
        {
            own.open_until = piece.slice.to;
        }
    }

    /// Ends a vCPU's stall here, though its next piece may be lost too.
    pub(super) fn end_stall(&mut self, vcpu: VcpuIndex) {
        slot(&mut self.vcpus, vcpu.get()).close_stall(self.logs_stalls.then_some(vcpu));
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry> {
        (0..).map(VcpuIndex).zip(self.vcpus).flat_map(move |(vcpu, mut own)| {
            own.close_stall(self.logs_stalls.then_some(vcpu));
            own.all.into_iter().map(move |((cause, culprit), loss)| Entry {
                vcpu,
                cause,
                culprit,
                loss,
            })
        })
    }
}

impl VcpuLosses {
    #[inline]
    fn close_stall(&mut self, logged: Option<VcpuIndex>) {
        self.close(logged, |_| true);
    }

    /// `logged` is this vCPU, if its stalls are logged.
    #[inline]
    fn close(&mut self, logged: Option<VcpuIndex>, is_over: impl Fn(Cause) -> bool) {
        for (key, stall) in self.open.extract_if(.., |((cause, _), _)| is_over(*cause)) {
            let loss = self.all.entry(key).or_default();
            loss.time += stall.time;
            loss.stalls += 1;
            loss.worst = loss.worst.max(stall);
            let window = stall.at.0 / BURST_WINDOW.0;
            let earlier = if loss.window.0 == window { loss.window.1 } else { Nanos::ZERO };
            loss.window = (window, earlier + stall.time);
            loss.burst = loss.burst.max(loss.window.1);
            if let Some((vcpu, log)) = logged.zip(loss.log.as_mut()) {
                let Stall { time, at: from, task, until: to } = stall;
                log.add(LoggedStall { vcpu, culprit: key.1, task, from, to, time });
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) vcpu: VcpuIndex,
    pub(super) cause: Cause,
    pub(super) culprit: Culprit,
    pub(super) loss: Loss,
}
