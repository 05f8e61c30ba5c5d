//! One guest's clock sync, whose blocking steps run beside the conversation.

use std::sync::Arc;

use anyhow::Result;
use tokio::task::JoinHandle;

use super::Common;
use crate::base::ids::{Cpu, Pid, TraceId};
use crate::format::dat::{self, FileOption};
use crate::kernel::probes::Probes;
use crate::record::store::{MachineNumber, Part, Shelf, Slot};
use crate::timesync::{Outcome, Session, Setup};
use crate::transport::Link;

/// Files what the sync finds out about a guest.
#[derive(Clone)]
pub(super) struct Clerk {
    pub(super) shelf: Shelf,
    pub(super) name: String,
    pub(super) trace_id: TraceId,
}

impl Clerk {
    fn file_map(&self, outcome: &Outcome) {
        // trace-cmd cannot take a CPU without an entry, so only those at the end can be left out.
        // Nor can it take guests without any entry.
        let last = outcome.threads.iter().rposition(Option::is_some).unwrap_or(0);
        let threads = outcome.threads.iter().take(last + 1).map(|thread| thread.unwrap_or(Pid(-1)));
        let vcpus = (0..).map(Cpu).zip(threads).collect();
        let guest = dat::GuestOption { name: self.name.clone(), trace_id: self.trace_id, vcpus };
        let slot = Slot::Guest(self.shelf.machine);
        self.shelf.of(MachineNumber::HOST).put(Part::Options(slot, vec![FileOption::Guest(guest)]));
    }

    fn file(&self, outcome: &Outcome) {
        self.file_map(outcome);
        let shift = outcome.time_shift.clone().map(FileOption::TimeShift);
        let options = shift.into_iter().chain(outcome.report.as_ref().map(FileOption::private));
        self.shelf.put(Part::Options(Slot::Sync, options.collect()));
        self.shelf.put(Part::Remark(outcome.describe()));
    }
}

/// What only this guest's handshake can tell.
pub(super) struct Terms {
    pub(super) link: Option<Link>,
    pub(super) protocol: Option<String>,
    pub(super) guest_cpus: u32,
    pub(super) vmm: Option<Pid>,
}

/// Dropping any of these futures loses nothing.
#[derive(Default)]
pub(super) struct ClockSync {
    clerk: Option<Clerk>,
    starting: Option<JoinHandle<Result<Session>>>,
    session: Option<Session>,
    ending: Option<JoinHandle<()>>,
}

impl ClockSync {
    /// Begins the first round.
    pub(super) fn begin(&mut self, common: Arc<Common>, clerk: Clerk, terms: Terms) {
        clerk.file(&Outcome {
            threads: vec![None; terms.guest_cpus as usize],
            ..Outcome::default()
        });
        self.clerk = Some(clerk.clone());
        self.starting = Some(tokio::task::spawn_blocking(move || {
            let setup = Setup {
                probes: common.probes.get_or_init(Probes::load).clone(),
                name: clerk.name.clone(),
                protocol: terms.protocol,
                choice: common.plan.sync,
                clock: common.timing.clock.clone(),
                tsc: common.timing.tsc,
                guest_cpus: terms.guest_cpus,
                vmm: terms.vmm,
                host_id: common.host_id,
                interval: common.plan.sync_interval,
                patience: common.plan.timeout,
                on_update: Box::new(move |outcome| clerk.file(outcome)),
            };
            Session::start(terms.link, setup)
        }));
    }

    /// Waits for the step that is under way, if any.
    pub(super) async fn settled(&mut self) -> Result<()> {
        if let Some(starting) = &mut self.starting {
            let started = starting.await;
            self.starting = None;
            self.session = Some(started??);
        }
        if let Some(ending) = &mut self.ending {
            let ended = ending.await;
            self.ending = None;
            ended?;
        }
        Ok(())
    }

    pub(super) fn is_settled(&self) -> bool {
        self.starting.is_none() && self.ending.is_none()
    }

    /// Begins the end: `Session::finish` or `Session::abandon`.
    pub(super) fn end(&mut self, how: fn(Session) -> Outcome) {
        if let Some((session, clerk)) = self.session.take().zip(self.clerk.clone()) {
            self.ending = Some(tokio::task::spawn_blocking(move || clerk.file(&how(session))));
        }
    }
}
