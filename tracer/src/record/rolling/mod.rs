//! A recording that never ends, and of which any last few seconds can be saved.
//!
//! The host's rings overwrite themselves, and nobody reads them until something is to be saved, or
//! unless one does so too fast. Tracing stays on meanwhile. Reading empties them, so what was read is
//! kept in a [`History`] for a little longer, in case the next excerpt overlaps this one. A guest's
//! events arrive all the time, and go into a history of their own.

mod excerpt;
mod guest;
mod history;
mod marks;
mod symbols;
mod turnover;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use log::warn;

pub(crate) use excerpt::Excerpt;
use excerpt::MachineExcerpt;
pub(crate) use guest::RollingGuest;
use history::History;
pub(crate) use marks::MarkKind;
pub(crate) use symbols::HostFunctions;
use turnover::Turnover;

use super::store::BufferInfo;
use crate::base::clock::Clock;
use crate::base::ids::Cpu;
use crate::base::time::{Bracket, Timestamp};
use crate::capture::{Capture, Checked, Purpose, Timing};
use crate::format::dat::FileOption;
use crate::format::dat::Head;
use crate::format::private::id;
use crate::kernel::system;
use crate::kernel::tracefs::{Instance, Ring};
use crate::plan::Plan;

/// The fields are in the order in which they must go.
pub(crate) struct RollingRecorder {
    rings: Vec<(Cpu, Ring)>,
    capture: Capture,
    instance: Instance,
    timing: Timing,
    head: Head,
    buffer: BufferInfo,
    history: History,
    turnover: Turnover,
    /// How many events are enabled.
    events: usize,
}

impl RollingRecorder {
    /// Begins to record the host, with the one buffer of `plan`.
    pub(crate) fn start(plan: &Plan) -> Result<Self> {
        system::raise_file_limit();
        let mut checked = Checked::new(&plan.host, Purpose::Record)?;
        let timing = Timing::choose(plan, &checked.leading())?;
        checked.default_clock(&timing.clock);
        let mut capture = checked.apply(None)?;
        capture.warnings.iter().for_each(|text| warn!("{text}"));
        let mut head = capture.head()?;
        // Each excerpt gets the disks of its own time.
        head.options.retain(|option| !matches!(option, FileOption::Other { id: id::DISKS, .. }));
        head.options.extend(timing.options.iter().cloned());
        let instance = capture.instances().next().expect("a plan has a buffer").clone();
        let (name, page_size) = (instance.name().into(), instance.sub_buffer_size());
        let open = |cpu| instance.ring(cpu).map(|ring| (cpu, ring));
        let rings = (0..head.cpus).map(Cpu).map(open).collect::<Result<_, _>>()?;
        capture.switch(true)?;
        Ok(Self {
            rings,
            turnover: Turnover::start(),
            history: History::new(head.metadata.layout(), page_size, instance.capacity() as usize),
            buffer: BufferInfo { name, clock: timing.clock.clone(), page_size: page_size as u32 },
            events: instance.enabled_events()?.len(),
            capture,
            instance,
            timing,
            head,
        })
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.timing.clock
    }

    pub(crate) fn traces_throttling(&self) -> bool {
        self.capture.traces_throttling
    }

    /// Begins to record the guests of `plan`, each in a task of its own.
    pub(crate) fn join_guests(&self, plan: &Plan) -> Vec<RollingGuest> {
        let probes = Arc::new(OnceLock::new());
        let join = |guest| RollingGuest::join(plan, guest, &self.timing, probes.clone());
        plan.guests.iter().map(join).collect()
    }

    /// Fails if another program has stopped the recording.
    pub(crate) fn ensure_undisturbed(&self) -> Result<()> {
        let instance = &self.instance;
        ensure!(
            instance.is_on()? && instance.enabled_events()?.len() >= self.events,
            "another program has turned tracing off in {instance}, as `trace-cmd reset` does: \
             start this one again"
        );
        Ok(())
    }

    /// How long the busiest ring has lasted since the last call, before it overwrote itself.
    pub(crate) fn measure_turnover(&mut self) -> Option<Duration> {
        self.turnover.measure(&self.instance, self.rings.iter().map(|ring| ring.0));
        self.turnover.shortest()
    }

    /// Reads the rings that last less than `least`, and keeps what it can from `wanted` on.
    pub(crate) fn keep_up(
        &mut self,
        least: Duration,
        wanted: Timestamp,
        now: Timestamp,
    ) -> Result<()> {
        self.read_some(Some(least), wanted, now, now).map(drop)
    }

    /// Takes the events up to `now` out of the rings. It keeps those from `wanted` on, or if there
    /// is no room for that, from `needed` on. Returns false if there is none for those either.
    pub(crate) fn read(
        &mut self,
        wanted: Timestamp,
        needed: Timestamp,
        now: Timestamp,
    ) -> Result<bool> {
        self.read_some(None, wanted, needed, now)
    }

    fn read_some(
        &mut self,
        lasting_less: Option<Duration>,
        wanted: Timestamp,
        needed: Timestamp,
        now: Timestamp,
    ) -> Result<bool> {
        self.history.forget_before(wanted);
        let is_due = |cpu| {
            lasting_less.is_none_or(|least| self.turnover.of(cpu).is_some_and(|own| own < least))
        };
        for (cpu, ring) in self.rings.iter_mut().filter(|ring| is_due(ring.0)) {
            loop {
                if self.history.is_full() {
                    self.history.make_room(needed);
                    if self.history.is_full() {
                        return Ok(false);
                    }
                }
                let Some(page) = ring.take_one()? else { break };
                if self.history.add((*cpu, page), None, wanted).is_none_or(|last| last >= now) {
                    break;
                }
            }
        }
        Ok(true)
    }

    pub(crate) fn forget_before(&mut self, time: Timestamp) {
        self.history.forget_before(time);
    }

    /// The events that have been read, within a range. That begins later if a CPU has lost its
    /// older events, but not after `needed`. Returns where it does.
    pub(crate) fn excerpt<'a>(
        &self,
        (wanted, needed): (Bracket, Timestamp),
        guests: impl Iterator<Item = &'a RollingGuest>,
    ) -> (Excerpt, Timestamp) {
        let from = self.history.whole_from(needed).max(wanted.from);
        let cpus = self.history.excerpt(from, Bracket { from, ..wanted });
        let excerpt = Excerpt {
            host: MachineExcerpt { head: self.head.clone(), buffer: self.buffer.clone(), cpus },
            names: self.capture.names(),
            guests: guests.filter_map(|guest| guest.excerpt(from)).collect(),
            options: Vec::new(),
            addresses: Vec::new(),
        };
        (excerpt, from)
    }
}
