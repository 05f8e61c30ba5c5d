//! Why each VM lost time: the engine's pieces, added up into findings with evidence and cures.

mod cures;
mod describe;
mod describe_io;
mod findings;
mod focus;
mod guests;
mod io;
mod log;
mod losses;
mod report;
mod summary;
mod walk;

pub(crate) use describe::Describer;
pub(crate) use findings::{Finding, LONG_STALL, NamedCulprit};
pub(crate) use focus::Focus;
use focus::Follower;
use guests::Guests;
use io::IoLosses;
pub(crate) use log::{LoggedStall, TIME_CELLS};
use losses::Losses;
pub(crate) use report::{Explained, VmSummary, WhyReport};
pub(crate) use summary::vm_name;
use walk::Walker;

use super::engine::{Engine, Piece, RecentPieces, Spent};
use super::requests::{Requests, Wanted};
use crate::base::ids::{MachineIndex, VcpuIndex};
use crate::base::keep_latest;
use crate::base::slot;
use crate::base::time::Nanos;
use crate::model::decode::Decoded;
use crate::model::state::Slice;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::Event;

/// How many pieces of each vCPU are kept, to explain a task's or a span's time with.
const KEPT_PIECES: usize = 1 << 16;
/// What is followed is walked after this many events, which is long before its past is dropped.
const CATCH_UP_STEP: u64 = 2048;

/// Gathers the answer.
pub(crate) struct Why {
    engine: Engine,
    requests: Requests,
    account: Account,
    follower: Follower,
    events: u64,
}

/// Where the engine's pieces go.
#[derive(Default)]
struct Account {
    losses: Losses,
    /// The same for the time in which a guest kept its own tasks waiting.
    guest_losses: Losses,
    guests: Guests,
    io: IoLosses,
    /// These two are by vCPU. Pieces are kept only for a focus.
    seen: Vec<Nanos>,
    recent: Option<Vec<RecentPieces>>,
}

impl Account {
    #[inline]
    fn take(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
        if piece.spent != Spent::Unseen {
            *slot(&mut self.seen, vcpu.get()) += piece.length();
        }
        if model.scope.is_narrowed() {
            let (from, to) = model.scope.range_of(model.vcpu_table[vcpu].vm);
            piece.within(from, to).iter().for_each(|part| self.book(model, vcpu, part));
        } else {
            self.book(model, vcpu, piece);
        }
    }

    #[inline]
    fn book(&mut self, model: &HostModel<'_>, vcpu: VcpuIndex, piece: &Piece) {
        match (&mut self.recent, piece.spent) {
            (Some(_), _) if model.vcpu_table.guest_cpu(vcpu).is_none() => {}
            (Some(recent), _) => keep_latest(&mut slot(recent, vcpu.get()).0, *piece, KEPT_PIECES),
            (None, Spent::Lost(blame)) => {
                self.losses.add(vcpu, piece, blame);
                self.guest_losses.bridge(vcpu, piece);
                self.io.note(vcpu, piece);
            }
            (None, _) => self.guests.lost_within(model, vcpu, piece, |part, blame, is_new| {
                if is_new {
                    self.guest_losses.end_stall(vcpu);
                }
                self.guest_losses.add(vcpu, part, blame);
            }),
        }
    }

    fn walker<'a>(
        &'a self,
        model: &'a HostModel<'a>,
        (engine, requests): (&'a Engine, &'a Requests),
        machine: MachineIndex,
    ) -> Option<Walker<'a>> {
        let (recent, guest) = (self.recent.as_ref()?, self.guests.logs.get(machine.get())?);
        Some(Walker {
            model,
            engine,
            recent,
            machine,
            threads: &guest.threads,
            io: (&self.io, requests),
            logs_stalls: self.losses.logs_stalls,
        })
    }
}

impl Observer for Why {
    /// What ends a sleep shows what it was.
    const OUTLASTS_RANGE: bool = true;

    #[inline]
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.engine.slice(vcpu, slice);
    }

    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.take(model, (event, decoded), &mut |_, _| {});
    }
}

impl Why {
    pub(crate) fn new(scope: &AnalysisScope<'_>, focus: Focus) -> Self {
        let recent = (!matches!(focus, Focus::Vms)).then(Vec::new);
        let account = Account { recent, ..Account::default() };
        let engine = Engine::new(scope);
        let requests = Requests::new(scope, &engine.host, Wanted::Slow);
        Self { engine, requests, account, follower: Follower::new(focus), events: 0 }
    }

    /// Gives each finding the log of its stalls, and each VM its losses by cause.
    pub(super) fn with_stalls(mut self) -> Self {
        let Account { losses, guest_losses, io, .. } = &mut self.account;
        for losses in [losses, guest_losses, &mut io.losses] {
            losses.logs_stalls = true;
        }
        self
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Takes in an event. `out` gets the engine's pieces too.
    #[inline]
    pub(super) fn take(
        &mut self,
        model: &HostModel<'_>,
        (event, decoded): (&Event<'_>, &Decoded<'_>),
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        self.engine.event(model, event, decoded, &mut |vcpu, piece| {
            self.account.take(model, vcpu, piece);
            out(vcpu, piece);
        });
        self.requests.event(model, &self.engine.host, (event, decoded));
        if !self.requests.done.is_empty() {
            self.take_requests(model);
        }
        let (machine, account) = (event.machine_id(), &mut self.account);
        if machine != model.scope.host
            && model.machines[machine].decoder.accepts(event)
            && model.scope.includes_machine(machine)
        {
            account.guests.take(model, event, decoded);
            if let Some(walker) = account.walker(model, (&self.engine, &self.requests), machine) {
                self.follower.take(&walker, event, decoded);
            }
        }
        self.events += 1;
        if self.events.is_multiple_of(CATCH_UP_STEP) {
            self.catch_up(model, false);
        }
    }

    /// Takes in the end of the pass, likewise.
    pub(super) fn finish(
        &mut self,
        model: &HostModel<'_>,
        out: &mut impl FnMut(VcpuIndex, &Piece),
    ) {
        self.engine.finish(model, &mut |vcpu, piece| {
            self.account.take(model, vcpu, piece);
            out(vcpu, piece);
        });
        self.requests.finish(model, &self.engine.host);
        self.take_requests(model);
        self.catch_up(model, true);
        self.follower.finish(model);
    }

    fn take_requests(&mut self, model: &HostModel<'_>) {
        for request in &self.requests.done {
            self.account.io.take((model, &self.engine), &self.requests, request);
        }
        self.requests.done.clear();
    }

    fn catch_up(&mut self, model: &HostModel<'_>, is_the_end: bool) {
        for machine in MachineIndex::all(model.machines.len()) {
            if let Some(walker) =
                self.account.walker(model, (&self.engine, &self.requests), machine)
            {
                self.follower.catch_up(&walker, is_the_end);
            }
        }
    }
}
