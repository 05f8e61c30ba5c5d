//! Takes the host and the guests through a recording together.
//!
//! The host's tracing goes on first and off last, so that its events surround the guests'. A
//! failure before everybody is recording ends it all, with nothing changed. After that, only a
//! store that fails can end the recording for the others.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use log::LevelFilter::{Error, Info, Warn};
use log::{debug, info, warn};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Recorder;
use super::census::Census;
use super::guest::{self, Common, Phase, Standing};
use super::host::Host;
use super::store::{MachineNumber, Part, Shelf, Slot};
use crate::base::ids::Pid;
use crate::capture::{Checked, Pace, WATCH_PERIOD, packed_symbols};
use crate::format::dat::FileOption;
use crate::format::private::recording::RecordingInfo;
use crate::kernel::command::{HeldCommand, RunningCommand};
use crate::kernel::probes::Probes;
use crate::kernel::signals::StopSignals;
use crate::kernel::system;

const TICK: Duration = Duration::from_millis(200);
/// How long the host records on while a guest is stopping.
const STOP_LAG: Duration = Duration::from_secs(1);
/// One Ctrl-C can reach us twice, or end the command first. Only a later one is a second.
const ECHO: Duration = Duration::from_secs(1);

/// What a recording is doing.
pub(crate) struct Status {
    pub(crate) phase: &'static str,
    pub(crate) bytes: u64,
    pub(crate) lost: u64,
}

/// Whoever has asked for the recording.
pub(crate) trait Audience {
    fn status(&mut self, status: Status);

    /// Every machine is recording, and the command has begun.
    fn started(&mut self) -> Result<()>;

    /// Whether it wants the events with little delay.
    fn is_live(&self) -> bool;

    /// Whether it has lost interest.
    fn has_left(&self) -> bool;
}

pub(crate) struct Ending {
    pub(crate) trigger: Option<String>,
    /// One sentence for each machine whose data ends early.
    pub(crate) failures: Vec<String>,
}

struct Conductor<'a> {
    common: Arc<Common>,
    standings: watch::Receiver<Vec<Standing>>,
    shelf: Shelf,
    signals: StopSignals,
    audience: &'a mut dyn Audience,
    started: Instant,
    /// For each machine, why its data ends early.
    failures: Vec<Option<String>>,
    census: Option<Census>,
    /// The host's bytes and losses.
    host_counts: (u64, u64),
}

pub(super) async fn run(
    recorder: Recorder,
    shelf: Shelf,
    audience: &mut dyn Audience,
) -> Result<Ending> {
    let Recorder { plan, command, checked, timing, contacts, signals } = recorder;
    let common = Arc::new(Common {
        plan,
        timing,
        host_id: system::new_trace_id(),
        live: audience.is_live(),
        probes: OnceLock::new(),
        phase: watch::Sender::new(Phase::Begin),
        standings: watch::Sender::new(vec![Standing::default(); contacts.len()]),
    });
    let failures = vec![None; contacts.len() + 1];
    for (index, contact) in contacts.into_iter().enumerate() {
        tokio::spawn(guest::run(
            common.clone(),
            index,
            contact,
            shelf.of(MachineNumber(index + 1)),
        ));
    }
    let mut conductor = Conductor {
        standings: common.standings.subscribe(),
        common,
        shelf,
        signals,
        audience,
        started: Instant::now(),
        failures,
        census: None,
        host_counts: (0, 0),
    };
    match conductor.set_up(checked, command).await {
        Ok((mut host, command)) => {
            let trigger = conductor.record(&mut host, command).await;
            Ok(conductor.stop(host, trigger).await)
        }
        Err(error) => {
            // Cutting the guests off makes their syncs complain, which would bury the cause.
            let level = log::max_level();
            log::set_max_level(if level == Warn || level == Info { Error } else { level });
            conductor.call(Phase::Abandon).await;
            log::set_max_level(level);
            Err(error)
        }
    }
}

impl Conductor<'_> {
    /// Calls a phase, and gives a future that waits until each guest has completed it or failed.
    fn call(&self, phase: Phase) -> impl Future<Output = ()> + use<> {
        self.common.phase.send_replace(phase);
        let mut standings = self.standings.clone();
        async move {
            let _ = standings.wait_for(|all| all.iter().all(|guest| guest.done >= phase)).await;
        }
    }

    /// Takes the guests through a phase of the set-up, while the host does `work`.
    async fn step<T>(
        &mut self,
        phase: Phase,
        name: &'static str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.show(name);
        let guests = self.call(phase);
        let both = async {
            let done = work.await?;
            guests.await;
            anyhow::Ok(done)
        };
        let done = tokio::select! {
            biased;
            () = self.signals.next() => bail!("interrupted before the recording began"),
            all = self.standings.wait_for(|all| all.iter().any(|guest| guest.failure.is_some())) => {
                let failures = all?.iter().map(|guest| guest.failure.clone()).collect::<Vec<_>>();
                let named = self.common.plan.guests.iter().zip(failures);
                let lines: Vec<_> = named.filter_map(|(guest, failure)| Some(format!("{}: {}", guest.name, failure?.1))).collect();
                bail!("{}", lines.join("\n"));
            }
            done = both => done?,
        };
        debug!("done {name} after {:.2?}", self.started.elapsed());
        self.shelf.trouble().map_or(Ok(done), |trouble| Err(anyhow!("{trouble}")))
    }

    async fn set_up(
        &mut self,
        checked: Checked,
        command: Option<HeldCommand>,
    ) -> Result<(Host, Option<RunningCommand>)> {
        let (common, shelf) = (self.common.clone(), self.shelf.clone());
        let only = command.as_ref().filter(|_| common.plan.command_only).map(HeldCommand::pid);
        self.step(Phase::Connect, "connecting", async { Ok(()) }).await?;
        // Neither changes anything, and nobody waits for them after a refusal.
        let symbols = in_background(packed_symbols)?;
        if !common.plan.guests.is_empty() {
            let common = common.clone();
            drop(in_background(move || common.probes.get_or_init(Probes::load).clone())?);
        }
        self.step(Phase::Accept, "asking the guests", async { Ok(()) }).await?;

        self.put_endings(None, &[], Some("the recorder was killed"));
        let prepare = spawn_blocking(move || {
            let mut options = common.timing.options.clone();
            options.push(FileOption::TraceId(common.host_id));
            let pace = if common.live { Pace::LIVE } else { Pace::STEADY };
            let host = Host::new(
                checked.apply(only)?,
                options,
                shelf.clone(),
                (!common.plan.flight).then_some(pace),
            )?;
            let (kvm, probed) = (common.plan.kvm, host.capture().traces_throttling);
            let wanted = kvm || !common.plan.guests.is_empty();
            let census = wanted.then(|| Census::start(shelf, kvm, probed)).transpose()?;
            anyhow::Ok((host, census))
        });
        let work = async { Ok((prepare.await??, symbols.await??)) };
        let ((host, census), symbols) = self.step(Phase::Prepare, "setting up", work).await?;
        self.shelf.put(Part::Symbols(symbols));
        self.census = census;

        // The rings of a flight recording are all stored at its end.
        self.shelf.ensure_room(if self.common.plan.flight {
            host.capture().ring_capacity()
        } else {
            0
        })?;
        host.capture().switch(true)?;
        match self.start(command).await {
            Ok(command) => Ok((host, command)),
            Err(error) => host.capture().switch(false).and(Err(error)),
        }
    }

    /// A command that cannot run is the last thing that ends a run with nothing changed.
    async fn start(&mut self, command: Option<HeldCommand>) -> Result<Option<RunningCommand>> {
        self.step(Phase::Start, "starting", async { Ok(()) }).await?;
        self.started = Instant::now();
        let running = match command {
            Some(command) => Some(command.release().await?),
            None => None,
        };
        self.audience.started()?;
        Ok(running)
    }

    /// Waits for the end. Returns the trigger, if that is what it was.
    async fn record(&mut self, host: &mut Host, command: Option<RunningCommand>) -> Option<String> {
        let plan = &self.common.clone().plan;
        let has_command = command.is_some();
        let ended = async {
            match command {
                Some(command) => command.ended().await,
                None => pending().await,
            }
        };
        tokio::pin!(ended);
        let is_triggered = plan.is_triggered();
        let mut ticker = tokio::time::interval(if is_triggered { WATCH_PERIOD } else { TICK });
        ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let mut is_over = tokio::select! {
                status = &mut ended => {
                    match status {
                        Ok(status) => debug!("the command has ended: {status}"),
                        Err(error) => self.fail(MachineNumber::HOST, Instant::now(), &format!("{error:#}")),
                    }
                    true
                }
                () = self.signals.next() => true,
                _ = self.standings.changed() => false,
                _ = ticker.tick() => false,
            };
            if let Some(trigger) = is_triggered.then(|| self.trigger(host)).flatten() {
                return Some(trigger);
            }
            host.tend();
            self.shelf.watch_room();
            self.host_counts = (host.bytes(), host.lost);
            self.note_failures();
            if let Some((guest, _)) = plan
                .guests
                .iter()
                .zip(&self.failures[1..])
                .find(|(_, failure)| plan.flight && failure.is_some())
            {
                return Some(format!("the loss of {}", guest.name));
            }
            is_over |= self.shelf.trouble().is_some() || self.audience.has_left();
            if is_over || (!has_command && host.capture().tasks_have_ended()) {
                return None;
            }
            self.show(if plan.flight { "waiting" } else { "recording" });
        }
    }

    fn trigger(&self, host: &Host) -> Option<String> {
        let on_host = host.capture().fired().map(|cause| format!("{cause}, on the host"));
        on_host.or_else(|| {
            let standings = self.standings.borrow();
            let mut guests = self.common.plan.guests.iter().zip(standings.iter());
            guests.find_map(|(guest, standing)| {
                Some(format!("{}, in {}", standing.fired.as_ref()?, guest.name))
            })
        })
    }

    async fn stop(&mut self, host: Host, mut trigger: Option<String>) -> Ending {
        let (stopping, plan) = (Instant::now(), &self.common.clone().plan);
        self.show("stopping");
        let stopped = self.call(Phase::Stop);
        // After a trigger, every moment pushes the interesting ones further out of the rings.
        if trigger.is_none() {
            let _ = timeout(STOP_LAG, stopped).await;
            trigger = plan.is_triggered().then(|| self.trigger(&host)).flatten();
        }
        let switched = host.capture().switch(false);
        let guests = self.call(Phase::Close);
        let census = self.census.take().map(|census| spawn_blocking(|| census.finish()));
        let finished = spawn_blocking(move || switched.and(host.finish()));
        tokio::pin!(guests);
        loop {
            tokio::select! {
                () = &mut guests => break,
                () = self.signals.next() => if stopping.elapsed() > ECHO {
                    info!("not waiting for the guests any longer");
                    self.common.phase.send_replace(Phase::Abandon);
                },
                () = sleep(TICK) => self.show("collecting the rest"),
            }
        }
        debug!("the guests are done after {:.2?}", stopping.elapsed());
        let threads = match finished.await.map_err(Into::into).flatten() {
            Ok(threads) => threads,
            Err(error) => {
                self.fail(MachineNumber::HOST, stopping, &format!("{error:#}"));
                Vec::new()
            }
        };
        if let Some(census) = census
            && let Err(error) = census.await.map_err(Into::into).flatten()
        {
            warn!("{error:#}");
        }
        debug!("the host is done after {:.2?}", stopping.elapsed());
        self.note_failures();
        let trouble = self.shelf.trouble().map(String::from);
        if let Some(trouble) = &trouble {
            self.fail(MachineNumber::HOST, stopping, trouble);
        }
        // Any machine's last events may have found no room.
        let ended_early = trouble.map(|_| "the host could store no more");
        self.put_endings(trigger.as_deref(), &threads, ended_early);
        Ending { trigger, failures: self.failures.iter().flatten().cloned().collect() }
    }

    fn note_failures(&mut self) {
        let standings = self.standings.borrow().clone();
        for (index, standing) in standings.into_iter().enumerate() {
            if let Some((when, why)) = standing.failure {
                self.fail(MachineNumber(index + 1), when, &why);
            }
        }
    }

    /// Says, once, that a machine's data ends early.
    fn fail(&mut self, machine: MachineNumber, when: Instant, why: &str) {
        if self.failures[machine.0].is_none() {
            let guest = machine.0.checked_sub(1).map(|index| &self.common.plan.guests[index]);
            let name = guest.map_or("the host", |guest| &guest.name);
            let seconds = when.saturating_duration_since(self.started).as_secs_f64();
            let sentence = format!("{name} failed {seconds:.1} s into the recording: {why}");
            warn!("{sentence}");
            self.failures[machine.0] = Some(sentence);
            self.put_endings(None, &[], Some("the recorder was killed"));
        }
    }

    /// Stores how the recording went, or how it will have gone if this is the last word.
    fn put_endings(&self, trigger: Option<&str>, threads: &[Pid], otherwise: Option<&str>) {
        let plan = &self.common.plan;
        for (number, failure) in self.failures.iter().enumerate() {
            let recording = RecordingInfo {
                recorder: if number == 0 { threads.into() } else { Vec::new() },
                newest_only: plan.flight || plan.cap.is_some(),
                trigger: trigger.map(String::from),
                failure: failure.clone().or(otherwise.map(String::from)),
            };
            self.shelf
                .of(MachineNumber(number))
                .put(Part::Options(Slot::Recording, vec![FileOption::private(&recording)]));
        }
    }

    fn show(&mut self, phase: &'static str) {
        let add = |(bytes, lost): (u64, u64), guest: &Standing| {
            (bytes + guest.bytes, lost.saturating_add(guest.lost))
        };
        let (bytes, lost) = self.standings.borrow().iter().fold(self.host_counts, add);
        self.audience.status(Status { phase, bytes, lost });
    }
}

/// Unlike tokio's blocking tasks, this does not hold up the end of the process.
fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<tokio::sync::oneshot::Receiver<T>> {
    let (tell, told) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .name("tracer-work".into())
        .spawn(move || drop(tell.send(work())))?;
    Ok(told)
}
