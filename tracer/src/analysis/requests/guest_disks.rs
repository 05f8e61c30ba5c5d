//! Follows the requests that a guest's own events show, and links each to what the host did for it.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;

use super::Context;
use super::block::{BlockIo, BlockLayer};
use super::doorbells::Call;
use super::interrupts::IrqKind;
use super::request::{Device, Link, Request, Source, Stage};
use super::storage::HostIo;
use super::vm::VmIo;
use super::walk::{Past, Walk};
use crate::base::ids::{DiskId, Pid, VcpuIndex, VmIndex};
use crate::base::keep_latest;
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::KnownEvent;
use crate::format::private::settings::RawDisk;
use crate::model::io::{Operation, Transfer};
use crate::model::tasks::Task;

/// How many of the latest requests' times are kept, and how many may wait for one doorbell.
const KEPT_REQUESTS: usize = 4096;
/// Further disks of a guest are not told apart.
const MOST_DISKS: usize = 4096;
/// For this long after a loss, requests may be under way that were not seen to begin.
const AFTER_LOSS: Nanos = Nanos::millis(1000);

#[derive(Clone, Copy, Debug, Default)]
struct Maker {
    task: Option<Task>,
    call: Option<Call>,
}

/// What a disk's requests so far have shown.
#[derive(Clone, Copy, Debug, Default)]
struct Habits {
    /// What last rang or answered for it.
    source: Option<Source>,
    host_disk: Option<DiskId>,
    /// How many had a request for the very same sectors on the host, and how many had only others.
    same_sectors: u64,
    other_sectors: u64,
}

#[derive(Debug, Default)]
pub(super) struct GuestDisks {
    raw_disks: BTreeSet<RawDisk>,
    layer: BlockLayer<Maker>,
    unrung: Vec<Unrung>,
    /// When each of the latest was issued and completed, in the order of the latter.
    finished: VecDeque<(Ticks, Ticks)>,
    habits: HashMap<DiskId, Habits>,
    unsure_until: Ticks,
    just_done: Vec<BlockIo<Maker>>,
}

/// A request that has just been issued, and that its vCPU's next doorbell is for.
#[derive(Clone, Copy, Debug)]
struct Unrung {
    vcpu: VcpuIndex,
    transfer: Transfer,
    /// When its task left the vCPU. A doorbell may be recognised as one only after that.
    until: Ticks,
    /// That of the doorbell, once it has had one.
    exit: Option<Ticks>,
}

/// A request that is complete.
struct Finished {
    transfer: Transfer,
    issued: Ticks,
    done: Ticks,
    is_alone: bool,
}

impl GuestDisks {
    pub(super) fn new(raw_disks: BTreeSet<RawDisk>) -> Self {
        Self { raw_disks, ..Self::default() }
    }

    pub(super) fn host_disk(&self, disk: DiskId) -> Option<DiskId> {
        self.habits.get(&disk)?.host_disk
    }

    pub(super) fn queue(&mut self, transfer: Transfer, task: Option<Task>, now: Ticks) {
        self.layer.queue(BlockIo::new(transfer, Maker { task, call: None }, now));
    }

    pub(super) fn end(&mut self, transfer: &Transfer) {
        self.layer.end(transfer);
    }

    pub(super) fn issue(&mut self, transfer: Transfer, (vcpu, by): (VcpuIndex, Pid), now: Ticks) {
        self.layer.issue(transfer, (now, by), Some(Maker::default()));
        self.unrung.retain(|one| one.vcpu != vcpu || one.exit.is_none() && one.until > now);
        if self.unrung.len() < KEPT_REQUESTS {
            self.unrung.push(Unrung { vcpu, transfer, until: Ticks::MAX, exit: None });
        }
    }

    pub(super) fn ring(&mut self, call: Call) {
        for Unrung { vcpu, transfer, until, exit } in &mut self.unrung {
            if *vcpu == call.vcpu
                && call.exit <= *until
                && *exit.get_or_insert(call.exit) == call.exit
            {
                self.layer.issued_last(transfer).for_each(|io| io.owner.call = Some(call));
            }
        }
    }

    #[inline]
    pub(super) fn switch(&mut self, vcpu: VcpuIndex, now: Ticks) {
        let own = self.unrung.iter_mut().filter(|one| one.vcpu == vcpu);
        own.for_each(|one| one.until = one.until.min(now));
    }

    pub(super) fn lose_events(&mut self, now: Ticks) {
        (self.layer, self.unrung) = Default::default();
        self.unsure_until = now.plus(AFTER_LOSS);
    }

    /// Whether another of the guest's requests was under way for all of one on the host.
    fn has_other_around(&self, io: &HostIo) -> bool {
        let ended_later = self.finished.iter().rev().take_while(|other| other.1 >= io.done);
        let open = self.layer.in_flight().filter_map(|other| other.issued);
        let mut starts = ended_later.map(|other| other.0).chain(open.map(|issued| issued.0));
        starts.any(|issued| issued <= io.io.queued)
    }

    /// The host's request that a guest's has waited for.
    fn link<'a>(
        &self,
        (past, vm): (&Past<'a>, VmIndex),
        request: &Finished,
        habits: &mut Habits,
    ) -> Option<(&'a HostIo, Link)> {
        let own = request.transfer;
        let within = || {
            let ended = past.storage.ended_within(Some(vm), request.issued, request.done);
            ended.filter(|io| io.io.queued >= request.issued)
        };
        let alike = || within().filter(|io| io.io.transfer.operation == own.operation);
        // Each with whether it has exactly those sectors.
        let mut by_sector = alike().filter_map(|io| {
            let (host, raw) = (io.io.transfer, self.raw_disks.iter());
            let mut starts = raw.filter(|raw| raw.disk == host.disk).map(|raw| raw.start);
            starts.find_map(|start| {
                let (first, end) = (own.sector.checked_add(start)?, own.end().checked_add(start)?);
                let is_exact = (first, end) == (host.sector, host.end());
                (first < host.end() && host.sector < end).then_some((io, is_exact))
            })
        });
        if let Some((last, is_exact)) = by_sector.next() {
            habits.same_sectors += u64::from(is_exact);
            let (first, end) = (last.io.transfer.sector, last.io.transfer.end());
            let has_twin = by_sector.any(|(other, _)| {
                other.io.transfer.sector < end && first < other.io.transfer.end()
            });
            // An image on a raw device has other sectors, which may be another request's by chance.
            let survives = habits.same_sectors > 4 * habits.other_sectors;
            return Some((last, Link::certain_if(request.is_alone || survives && !has_twin)));
        }
        if own.operation != Operation::Flush && alike().next().is_some() {
            habits.other_sectors += 1;
        }
        if request.is_alone {
            let usual = within().find(|io| Some(io.io.transfer.disk) == habits.host_disk);
            return usual.or_else(|| within().next()).map(|last| (last, Link::Certain));
        }
        // A slow request on the host lies within few of the guest's, and often within just one.
        let free = alike().filter(|io| !io.is_taken.get() && io.io.transfer.sectors == own.sectors);
        let longest = free.max_by_key(|io| Nanos::between(io.io.queued, io.done))?;
        let is_only = request.issued > self.unsure_until && !self.has_other_around(longest);
        Some((longest, Link::certain_if(is_only)))
    }
}

impl VmIo {
    /// `is_in_handler` if the completion comes in the device's own interrupt.
    pub(super) fn complete(
        &mut self,
        context: &mut Context<'_>,
        transfer: &Transfer,
        (vcpu, is_in_handler): (VcpuIndex, bool),
    ) {
        let (disks, done) = (&mut self.disks, context.now());
        let mut just_done = std::mem::take(&mut disks.just_done);
        disks.layer.complete(transfer, &mut just_done);
        // Flushes that were queued together are one request to the device.
        let Some(io) = just_done.drain(..).next() else { return };
        disks.just_done = just_done;
        let issued = io.issued.map_or(io.queued, |issued| issued.0);
        let is_alone = disks.layer.is_idle()
            && issued > disks.unsure_until
            && disks.finished.back().is_none_or(|last| last.1 <= issued);
        let finished = Finished { transfer: io.transfer, issued, done, is_alone };
        if context.wants(io.queued, done) {
            let request =
                self.request_of_guest(&context.past, (&io, &finished), (vcpu, is_in_handler));
            self.tails.complete(context, vcpu, request);
        }
        keep_latest(&mut self.disks.finished, (issued, done), KEPT_REQUESTS);
    }

    fn request_of_guest(
        &mut self,
        past: &Past<'_>,
        (io, finished): (&BlockIo<Maker>, &Finished),
        (vcpu, is_in_handler): (VcpuIndex, bool),
    ) -> Request {
        let (&Finished { transfer, issued, done, is_alone }, vm) = (finished, self.vm);
        let mut habits = self.disks.habits.get(&transfer.disk).copied().unwrap_or_default();
        let is_seen = past.blind_until < issued;
        let linked = is_seen.then(|| self.disks.link((past, vm), finished, &mut habits)).flatten();
        // A later request's doorbell may have been taken for that of one that needed none.
        let call =
            io.owner.call.filter(|call| linked.is_none_or(|(io, _)| call.time <= io.io.queued));
        let start = call.map_or(issued, |call| call.time.max(issued));
        let ready = linked.map_or(start, |(io, _)| io.done);
        let handler = self.interrupts.behind(vcpu, is_in_handler, IrqKind::Requests);
        let handler = handler.filter(|handler| handler.entered >= issued);
        let raised = handler.and_then(|handler| handler.raised);
        let rung = call.map(|call| Source::Thread(call.server));
        habits.source = raised.map(|raised| raised.source).or(rung).or(habits.source);
        let own = raised.filter(|raised| raised.time >= ready);

        let mut walk = Walk::new(*past, vm, done, is_alone);
        let twin = Link::certain_if(!io.has_twin);
        if let Some(handler) = handler.filter(|handler| handler.entered >= ready) {
            walk.step(handler.entered, Stage::Completion(vcpu), twin);
        }
        let target = handler.map_or(vcpu, |handler| handler.vcpu);
        match habits.source {
            _ if !is_seen => walk.step(start, Stage::Unknown, Link::Certain),
            Some(Source::Thread(server)) if past.model.vm_served_by(server) == Some(vm) => {
                // A handler also takes what its device has finished since it raised the interrupt.
                let end = own.map_or_else(|| past.next_sleep(server, ready, done), |own| own.time);
                let is_its_own =
                    own.is_some() && (is_alone || linked.is_some_and(|l| l.1 == Link::Certain));
                walk.step(end, Stage::Interrupt(target), Link::certain_if(is_its_own));
                walk.host_part(start, server, linked.map(|(io, link)| (io, link.max(twin))));
            }
            None if !past.model.host().decoder.has_seen(KnownEvent::InterruptAccepted) => {
                walk.step(start, Stage::Unknown, Link::Certain);
            }
            source => {
                own.iter().for_each(|own| {
                    walk.step(own.time, Stage::Interrupt(target), Link::certain_if(is_alone))
                });
                walk.step(start, Stage::Outside(source), twin);
            }
        }
        call.iter().for_each(|call| walk.step(issued, Stage::Doorbell(call.vcpu), twin));
        walk.step(io.queued, Stage::GuestQueue, twin);

        if let Some((io, _)) = linked {
            io.is_taken.set(true);
            habits.host_disk = Some(io.io.transfer.disk);
        }
        if self.disks.habits.len() < MOST_DISKS {
            self.disks.habits.insert(transfer.disk, habits);
        }
        let has_data = transfer.sectors > 0;
        Request {
            vcpu: Some(call.map_or(target, |call| call.vcpu)),
            operation: Some(transfer.operation),
            bytes: has_data.then(|| transfer.bytes()),
            sector: has_data.then_some(transfer.sector),
            task: io.owner.task,
            on_host: linked
                .filter(|link| link.1.max(twin) == Link::Certain)
                .map(|(io, _)| io.io.transfer),
            ..Request::new(vm, Device::GuestDisk(transfer.disk), walk.finish())
        }
    }
}
