//! Joins the parts: looks at the accounts and the guests, reads the rings while a case is open, and
//! hands what is to be saved to the saver.

use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

use super::archive::Archive;
use super::clocks::Clocks;
use super::evidence::{self, SleepLog};
use super::metrics::{self, Health};
use super::saver::{Job, Saver, Tell};
use super::spans::SpanWatch;
use super::tally::Tally;
use super::triage::{Alarm, LONGEST_CASE, Skip, Triage, Trigger};
use super::{Config, TICK};
use crate::base::time::{Bracket, Nanos};
use crate::format::dat::FileOption;
use crate::format::private::stacks::StackFrame;
use crate::format::private::vms::{HostVm, HostVms};
use crate::kernel::kvm::{MonoTime, VmKey};
use crate::kernel::stalls::Extra;
use crate::kernel::{starvation, system};
use crate::map::{LongStall, Monitor, StallMeter, VmAccount};
use crate::record::{Census, RollingGuest, RollingRecorder};

/// A file begins this long before its stall, if the rings reach that far.
const BEFORE: Duration = Duration::from_secs(2);
/// What a signal saves.
const LAST_SECONDS: Duration = Duration::from_secs(5);
/// How late a guest's events arrive.
const GUEST_DELAY: Duration = Duration::from_millis(600);
/// With so many files waiting to be saved, further ones are skipped.
const MOST_UNSAVED: usize = 4;
/// How often the map is checked, if notices keep it true meanwhile.
const MAP_PERIOD: Duration = Duration::from_secs(3);
/// How often it is measured how fast the rings fill.
const TURNOVER_PERIOD: Duration = Duration::from_secs(3);
/// The busiest ring is read so many times while it would fill once, but no more often than this.
const READS_EACH_TURNOVER: u32 = 4;
const SHORTEST_TICK: Duration = Duration::from_millis(10);
/// How often it is checked that nobody has stopped the recording.
const UPKEEP_PERIOD: Duration = Duration::from_secs(30);

pub(super) struct Watcher<'a> {
    config: &'a Config,
    monitor: Monitor,
    meter: StallMeter,
    recorder: RollingRecorder,
    guests: Vec<(RollingGuest, SpanWatch)>,
    clocks: Clocks,
    sleeps: SleepLog,
    census: Census,
    triage: Triage,
    tally: Tally,
    saver: Saver,
    /// The rings of all CPUs have been read up to here.
    read_until: MonoTime,
    map_checked: MonoTime,
    turnover_measured: MonoTime,
    /// The time between ticks.
    period: Duration,
    kept_up: MonoTime,
    /// The user has been told that all is set up.
    is_ready: bool,
}

impl<'a> Watcher<'a> {
    pub(super) fn start(config: &'a Config, archive: Archive, tell: Tell) -> Result<Self> {
        let meter = StallMeter::start(config.threshold, Extra::Sleeps);
        let meter = meter.context("cannot measure stalls (see `tracer doctor`)")?;
        let (monitor, tally) = (Monitor::start()?, Tally::default());
        let saver = Saver::start(archive, config.threshold, tally.clone(), tell)?;
        let recorder = RollingRecorder::start(&config.plan)?;
        let mut clocks = Clocks::new(recorder.clock())?;
        let spans = || SpanWatch::new(config.span.clone(), config.threshold);
        let guests =
            recorder.join_guests(&config.plan).into_iter().map(|guest| (guest, spans())).collect();
        let delay = if config.plan.guests.is_empty() { Duration::ZERO } else { GUEST_DELAY };
        let mut watcher = Self {
            census: Census::start(recorder.traces_throttling())?,
            triage: Triage::new(config.most_per_minute, delay),
            sleeps: SleepLog::default(),
            read_until: MonoTime::default(),
            map_checked: clocks.now()?,
            turnover_measured: MonoTime::default(),
            period: TICK,
            kept_up: clocks.now()?,
            is_ready: false,
            config,
            monitor,
            meter,
            recorder,
            guests,
            clocks,
            tally,
            saver,
        };
        // No file could show the stalls from before this.
        watcher.meter.look();
        watcher.monitor.update(&mut watcher.meter)?;
        for name in &config.vms {
            if !watcher.meter.vms().values().any(|vm| vm.identity.is_called(name)) {
                warn!("no VM is called {name} at present: it is watched once it starts");
            }
        }
        Ok(watcher)
    }

    pub(super) fn goes_on(&self) -> bool {
        !self.saver.has_ended()
    }

    pub(super) async fn notices_arrive(&self) -> Result<()> {
        self.monitor.notices_arrive().await
    }

    pub(super) fn take_notices(&mut self) -> Result<()> {
        self.monitor.take_notices()?;
        self.monitor.update(&mut self.meter)
    }

    /// The VMs that the user wants watched, with those that have just ended.
    fn chosen(&self) -> impl Iterator<Item = (VmKey, &VmAccount)> {
        let all = self.meter.vms().iter().map(|(&key, vm)| (key, vm));
        all.filter(|&(key, _)| self.is_chosen(key))
    }

    fn is_chosen(&self, vm: VmKey) -> bool {
        let (names, vm) = (&self.config.vms, self.meter.vms().get(&vm));
        vm.is_some_and(|vm| {
            names.is_empty() || names.iter().any(|name| vm.identity.is_called(name))
        })
    }

    fn vm_of(&self, guest: &RollingGuest) -> Option<VmKey> {
        let threads = guest.threads();
        let has_it = |vm: &VmAccount| vm.vcpus.values().flatten().any(|tid| threads.contains(tid));
        self.meter.vms().iter().find(|(_, vm)| has_it(vm)).map(|(&key, _)| key)
    }

    /// Returns the time between ticks from now on, if that has changed.
    pub(super) fn tick(&mut self) -> Result<Option<Duration>> {
        let now = self.look(false)?;
        if now.since(self.map_checked) >= MAP_PERIOD || self.monitor.needs_ticks() {
            self.map_checked = now;
            self.monitor.tick()?;
            self.monitor.update(&mut self.meter)?;
        }
        if now.since(self.kept_up) >= UPKEEP_PERIOD {
            self.kept_up = now;
            self.recorder.ensure_undisturbed()?;
            self.sleeps.forget_ended(&self.meter);
            self.tally.counts().incidents.retain(|(vm, _), _| self.meter.vms().contains_key(vm));
            system::return_free_memory();
        }
        if !self.is_ready {
            self.greet()?;
        }
        if now.since(self.turnover_measured) < TURNOVER_PERIOD {
            return Ok(None);
        }
        self.turnover_measured = now;
        let period = self.recorder.measure_turnover().map_or(TICK, |it| it / READS_EACH_TURNOVER);
        let period = period.clamp(SHORTEST_TICK, TICK);
        Ok((std::mem::replace(&mut self.period, period) != period).then_some(period))
    }

    /// Says that all is set up, once each guest has been tried.
    fn greet(&mut self) -> Result<()> {
        for (guest, _) in &mut self.guests {
            if !guest.has_been_tried()? {
                return Ok(());
            }
        }
        self.is_ready = true;
        starvation::expect_idleness();
        system::return_free_memory();
        let (threshold, directory) =
            (Nanos(self.config.threshold.as_nanos() as u64), self.config.directory.display());
        let count = self.chosen().filter(|(_, vm)| vm.ended.is_none()).count();
        info!(
            "watching for stalls of {threshold} or more, and saving them in {directory}. VMs at present: {count}"
        );
        Ok(())
    }

    pub(super) fn save_now(&mut self) -> Result<()> {
        let now = self.clocks.now()?;
        self.triage.take(Alarm::new(None, Trigger::Signal, now.minus(LAST_SECONDS), now), now);
        self.look(false).map(drop)
    }

    /// With `is_last`, every case is closed.
    fn look(&mut self, is_last: bool) -> Result<MonoTime> {
        // All that began before this is in the accounts, and in the rings.
        let now = self.clocks.now()?;
        let stalls = self.meter.look().into_iter().filter(|stall| self.is_chosen(stall.vm));
        let mut alarms: Vec<_> = stalls.map(alarm_of).collect();
        self.sleeps.update(&mut self.meter);
        alarms.extend(self.guest_alarms(now));
        let mut opened = Vec::new();
        for alarm in alarms {
            let vm = alarm.vm;
            opened.extend(vm.filter(|_| self.triage.take(alarm, now)));
        }
        if !opened.is_empty() {
            self.census.begin(self.described(&opened));
        }

        let mut is_full = false;
        let at = |time| self.clocks.on_trace_clock(time);
        match self.triage.needed_from() {
            None => {
                // A ring that lasts less could lose a stall's start before its alarm is seen.
                let least = self.config.threshold + READS_EACH_TURNOVER * TICK;
                self.recorder.keep_up(least, at(now.minus(self.reach())), at(now))?
            }
            Some(from) if self.recorder.read(at(from.minus(BEFORE)), at(from), at(now))? => {
                self.read_until = now
            }
            // A file that is being saved gives its memory back soon.
            Some(_) => is_full = self.tally.counts().unsaved == 0,
        }
        let verdicts = self.triage.close(now, is_last || is_full);
        verdicts.skipped.into_iter().for_each(|skip| self.tally.skip(skip, skip.reason()));
        verdicts.files.into_iter().for_each(|cases| self.save(cases));
        if is_full {
            self.recorder.forget_before(self.clocks.on_trace_clock(self.read_until));
        }
        Ok(now)
    }

    /// How far back the file of a later alarm can begin.
    fn reach(&self) -> Duration {
        self.config.threshold.max(LONGEST_CASE) + 2 * BEFORE
    }

    fn guest_alarms(&mut self, now: MonoTime) -> Vec<Alarm> {
        let oldest = self.triage.needed_from().map_or(now, |from| from.minus(BEFORE));
        let oldest = self.clocks.on_trace_clock(oldest.min(now.minus(self.reach())));
        let mut all = Vec::new();
        for position in 0..self.guests.len() {
            let (guest, spans) = &mut self.guests[position];
            let marks = guest.tend(oldest).into_iter().filter_map(|mark| {
                Some((self.clocks.on_monotonic_clock(mark.time)?, mark.task, mark.kind))
            });
            let alarms = spans.take(marks, now);
            if !alarms.is_empty()
                && let vm @ Some(_) = self.vm_of(&self.guests[position].0)
            {
                all.extend(alarms.into_iter().map(|alarm| Alarm { vm, ..alarm }));
            }
        }
        all
    }

    fn described(&self, vms: &[VmKey]) -> Vec<HostVm> {
        let mut all = evidence::host_vms(&self.meter, MonoTime::default());
        vms.iter().filter_map(|vm| all.remove(vm)).collect()
    }

    fn save(&mut self, mut cases: Vec<Alarm>) {
        let account = |case: &Alarm| self.meter.vms().get(&case.vm?);
        cases.retain(|case| {
            !case.may_be_shutdown || account(case).is_some_and(|vm| vm.ended.is_none())
        });
        let Some(first) = cases.iter().map(|case| case.from).min() else { return };
        if self.read_until < first || self.tally.counts().unsaved >= MOST_UNSAVED {
            return cases.iter().for_each(|_| self.tally.skip(Skip::Busy, Skip::Busy.reason()));
        }
        let everybody = || self.chosen().map(|(key, _)| key).collect();
        let about = cases.iter().flat_map(|case| {
            case.vm.map_or_else(everybody, |vm| vec![vm]).into_iter().map(move |vm| (case, vm))
        });
        let about: Vec<_> = about.collect();
        let vms: Vec<_> = about.iter().map(|&(_, vm)| vm).collect();

        // A signal is about the seconds that there are, and needs none of them more than the others.
        let (before, needed) = match cases[0].trigger {
            Trigger::Signal => (Duration::ZERO, cases[0].to),
            _ => (BEFORE, first),
        };
        let at = |time| self.clocks.on_trace_clock(time);
        let wanted = Bracket { from: at(first.minus(before)), to: at(self.read_until) };
        let guests = self.guests.iter().map(|(guest, _)| guest);
        let guests = guests.filter(|guest| self.vm_of(guest).is_some_and(|vm| vms.contains(&vm)));
        let (mut excerpt, from) = self.recorder.excerpt((wanted, at(needed)), guests);
        let from = self.clocks.on_monotonic_clock(from).unwrap_or_default();

        let stacks = self.sleeps.stacks(&self.meter, &self.clocks, from);
        let address = |frame: &StackFrame| match *frame {
            // A call may be its function's last instruction.
            StackFrame::ReturnAddress(address) => Some(address - 1),
            StackFrame::Function(_) => None,
        };
        excerpt.addresses = stacks.stacks.iter().flatten().filter_map(address).collect();
        excerpt.options = vec![
            FileOption::private(&HostVms {
                vms: evidence::host_vms(&self.meter, from).into_values().collect(),
            }),
            FileOption::private(&evidence::incident_info(
                about.into_iter(),
                (&self.meter, &self.clocks),
                from,
            )),
            FileOption::private(&stacks),
            FileOption::private(&self.clocks.wall_clock(self.read_until)),
        ];
        let identities: Vec<_> =
            cases.iter().map(|case| Some(account(case)?.identity.clone())).collect();
        let census = self.census.finish(self.described(&vms));
        self.tally.counts().unsaved += 1;
        self.saver.save(Job {
            excerpt,
            census,
            cases: cases.into_iter().zip(identities).collect(),
        });
    }

    pub(super) fn metrics(&self) -> String {
        let vms: Vec<_> = self.chosen().filter(|(_, vm)| vm.ended.is_none()).collect();
        let guests = self.guests.iter().map(|(guest, _)| (guest.name.as_str(), guest.is_joined()));
        let health = Health { guests: guests.collect(), lacks_slots: self.meter.is_full };
        metrics::render(&vms, &self.tally.counts(), &health)
    }

    /// Saves the open cases, and puts all machines back.
    pub(super) async fn finish(mut self) -> Result<()> {
        let looked = self.look(true);
        RollingGuest::leave(self.guests.into_iter().map(|(guest, _)| guest).collect()).await;
        drop((self.recorder, self.meter, self.monitor));
        self.saver.finish()?;
        let counts = self.tally.counts();
        let skipped = counts.skipped.iter().filter(|(skip, _)| **skip != Skip::Harmless);
        info!(
            "incidents saved: {}, skipped: {}",
            counts.saved,
            skipped.map(|(_, count)| count).sum::<u64>()
        );
        looked.map(drop)
    }
}

fn alarm_of(stall: LongStall) -> Alarm {
    let LongStall { vm, thread, is_vcpu, from, to, lost, is_pause, is_over } = stall;
    let trigger = if is_vcpu { Trigger::Vcpu } else { Trigger::Backend };
    let vcpu_stalls = is_vcpu.then_some(((thread, from), to)).into_iter().collect();
    let may_be_shutdown = is_pause || !is_vcpu;
    Alarm { vm: Some(vm), trigger, from, to, lost, is_over, may_be_shutdown, vcpu_stalls }
}
