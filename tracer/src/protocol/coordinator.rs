//! Takes the host and the guests through a recording together.
//!
//! The host's tracing goes on first and off last, so that its events surround the guests'. A
//! failure before everybody is recording ends it all, with nothing changed. After that, only a
//! store that fails can end the recording for the others.

use std::collections::VecDeque;
use std::mem::take;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail, ensure};
use log::{debug, info, warn};

use super::{TICK, WATCH_PERIOD};

/// How long the host records on while a guest is stopping.
const STOP_LAG: Duration = Duration::from_secs(1);
/// One Ctrl-C can reach us twice, or end the command first. A signal that comes this soon
/// after the stop is taken for the same one.
const REPEATED_SIGNAL: Duration = Duration::from_secs(1);
/// What the files say if nothing newer is ever stored.
const KILLED: &str = "the recorder was killed";

/// The steps of a recording, which all machines take together.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum RecordingPhase {
    #[default]
    Begin,
    /// No agent is asked for anything before all have been reached.
    Connect,
    /// Everybody checks their flags, and changes nothing.
    Accept,
    Prepare,
    Start,
    Stop,
    /// The rest of the data comes in.
    Close,
    /// Nobody is waited for any more.
    Abandon,
}

/// How far a guest has got.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct GuestProgress {
    /// The last phase that it has completed. `Abandon` once its session is over.
    pub(super) done: RecordingPhase,
    /// Why its tracing has gone off.
    pub(super) fired: Option<String>,
    /// When it was last heard from, and what went wrong.
    pub(super) failure: Option<(Instant, String)>,
}

impl GuestProgress {
    pub(crate) fn is_recording(&self) -> bool {
        self.done == RecordingPhase::Start && self.failure.is_none()
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, why)| why.as_str())
    }
}

#[derive(Debug)]
pub(crate) struct RecordingEnd {
    pub(crate) trigger: Option<String>,
    /// One sentence for each machine whose data ends early.
    pub(crate) failures: Vec<String>,
}

pub(crate) enum CoordinatorInput {
    /// Of all guests, in the order of their names.
    Guests(Vec<GuestProgress>),
    /// One of the actions that say so is done.
    Done(Result<()>),
    /// The host's tracing has gone off, for this cause.
    Fired(String),
    /// What the recording was for is over: the command, the `-P` tasks, or the reader of its output.
    Ended(Result<()>),
    Signal,
    StoreFailed(String),
}

pub(crate) enum CoordinatorAction {
    /// Tell every guest's session.
    Enter(RecordingPhase),
    /// Tell the user what is going on.
    Show(&'static str),
    /// Store how the recording went, or will have gone if this is the last word. `failures` has the
    /// host's first, and then each guest's.
    StoreEndings {
        trigger: Option<String>,
        failures: Vec<Option<String>>,
    },
    /// The recording is over. An error means that nothing was recorded.
    Return(Result<RecordingEnd>),

    // Each of the others is answered with `Done`.
    /// Begin slow work that changes nothing, and that nobody waits for after a refusal.
    Preload,
    /// Set the host up, with tracing off.
    SetUp,
    SwitchOn,
    /// Let the command run.
    Release,
    /// Answer with `Fired` first, if the host's tracing has gone off.
    CheckTrigger,
    /// Keep the store up to date. Answer with `Ended` first, if that is so.
    UpdateStore,
    /// Switch the host's tracing off at once. Then store the rest, and put the host back.
    Finish,
    /// Call off the action that is under way, and put the host back.
    Undo,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum CoordinatorStage {
    Connecting,
    Accepting,
    SettingUp,
    SwitchingOn,
    Starting,
    /// A command that cannot run is the last thing that ends a run with nothing changed.
    Releasing,
    Recording,
    CheckingTrigger,
    UpdatingStore,
    Stopping,
    CheckingLastTrigger,
    Closing,
    Finishing,
    Undoing,
    Abandoning,
    Over,
}

pub(crate) struct Coordinator {
    names: Vec<String>,
    is_flight: bool,
    /// The recording ends when tracing goes off on any machine.
    is_triggered: bool,
    actions: VecDeque<CoordinatorAction>,
    now: Instant,
    stage: CoordinatorStage,
    phase: RecordingPhase,
    /// When the present stage next has something to do by itself.
    timer: Option<Instant>,
    /// When the run began, and later when the recording did.
    started: Instant,
    stopped: Instant,

    guests: Vec<GuestProgress>,
    /// Something has happened since the last look at the recording.
    has_news: bool,
    is_working: bool,
    /// Why the host's work has failed, or the whole run.
    error: Option<Error>,
    host_fired: Option<String>,
    is_ended: bool,
    has_signal: bool,
    store_failure: Option<String>,

    trigger: Option<String>,
    /// Why the host's data ends early, and then each guest's.
    failures: Vec<Option<String>>,
}

impl Coordinator {
    /// `names` are the guests'.
    pub(crate) fn new(
        now: Instant,
        names: Vec<String>,
        is_flight: bool,
        is_triggered: bool,
    ) -> Self {
        let mut coordinator = Self {
            guests: vec![GuestProgress::default(); names.len()],
            failures: vec![None; names.len() + 1],
            names,
            is_flight,
            is_triggered,
            actions: VecDeque::new(),
            now,
            stage: CoordinatorStage::Connecting,
            phase: RecordingPhase::Begin,
            timer: None,
            started: now,
            stopped: now,
            has_news: false,
            is_working: false,
            error: None,
            host_fired: None,
            is_ended: false,
            has_signal: false,
            store_failure: None,
            trigger: None,
        };
        coordinator.begin(CoordinatorStage::Connecting, RecordingPhase::Connect);
        coordinator
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        if self.is_working && self.stage != CoordinatorStage::Closing { None } else { self.timer }
    }

    pub(crate) fn handle(&mut self, now: Instant, input: CoordinatorInput) {
        match input {
            CoordinatorInput::Guests(guests) => {
                self.has_news |= guests != self.guests;
                self.guests = guests;
            }
            CoordinatorInput::Done(outcome) => {
                self.is_working = false;
                self.error = outcome.err().or(self.error.take());
            }
            CoordinatorInput::Fired(cause) => self.host_fired = Some(cause),
            CoordinatorInput::Ended(outcome) => {
                self.is_ended = true;
                if let Err(error) = outcome {
                    self.note_failure(None, now, &format!("{error:#}"));
                }
            }
            CoordinatorInput::Signal => self.has_signal = true,
            CoordinatorInput::StoreFailed(why) => self.store_failure = Some(why),
        }
    }

    pub(crate) fn poll(&mut self, now: Instant) -> Option<CoordinatorAction> {
        self.now = now;
        while self.actions.is_empty() {
            let before = self.stage;
            if self.stage > CoordinatorStage::Releasing {
                self.step();
            } else if let Err(error) = self.step_set_up() {
                self.error = Some(error);
                self.work(CoordinatorAction::Undo, CoordinatorStage::Undoing);
            }
            if self.stage == before {
                break;
            }
        }
        self.actions.pop_front()
    }

    /// The stages in which any failure ends the run.
    fn step_set_up(&mut self) -> Result<()> {
        use CoordinatorStage as Stage;
        let waits_for_guests = !matches!(self.stage, Stage::SwitchingOn | Stage::Releasing);
        if waits_for_guests {
            ensure!(!self.has_signal, "interrupted before the recording began");
            let mut refusals = Vec::new();
            for (name, guest) in self.names.iter().zip(&self.guests) {
                if let Some((_, why)) = &guest.failure {
                    refusals.push(format!("{name}: {why}"));
                }
            }
            ensure!(refusals.is_empty(), "{}", refusals.join("\n"));
        }
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        if self.is_working || (waits_for_guests && !self.guests_are_done()) {
            return Ok(());
        }
        if waits_for_guests {
            debug!("done {} after {:.2?}", self.activity(), self.now - self.started);
            if let Some(why) = &self.store_failure {
                bail!("{why}");
            }
        }
        match self.stage {
            Stage::Connecting => {
                self.work(CoordinatorAction::Preload, Stage::Accepting);
                self.begin(Stage::Accepting, RecordingPhase::Accept);
            }
            Stage::Accepting => {
                self.store_endings(None, Some(KILLED));
                self.work(CoordinatorAction::SetUp, Stage::SettingUp);
                self.begin(Stage::SettingUp, RecordingPhase::Prepare);
            }
            Stage::SettingUp => self.work(CoordinatorAction::SwitchOn, Stage::SwitchingOn),
            Stage::SwitchingOn => self.begin(Stage::Starting, RecordingPhase::Start),
            Stage::Starting => {
                self.started = self.now;
                self.work(CoordinatorAction::Release, Stage::Releasing);
            }
            _ => (self.stage, self.timer) = (Stage::Recording, Some(self.now)),
        }
        Ok(())
    }

    /// The stages after those.
    fn step(&mut self) {
        use CoordinatorStage as Stage;
        let is_due = self.timer.is_some_and(|timer| self.now >= timer);
        match self.stage {
            Stage::Closing if self.guests_are_done() => {
                debug!("the guests are done after {:.2?}", self.now - self.stopped);
                (self.stage, self.timer) = (Stage::Finishing, None);
            }
            Stage::Closing => {
                if take(&mut self.has_signal) && self.now > self.stopped + REPEATED_SIGNAL {
                    info!("not waiting for the guests any longer");
                    self.enter(RecordingPhase::Abandon);
                }
                if is_due {
                    self.show();
                    self.timer = Some(self.now + TICK);
                }
            }
            _ if self.is_working => {}

            Stage::Recording if is_due || self.has_news || self.has_signal || self.is_ended => {
                self.has_news = false;
                self.is_ended |= take(&mut self.has_signal);
                if self.is_triggered {
                    self.timer = Some(self.now + WATCH_PERIOD);
                    self.work(CoordinatorAction::CheckTrigger, Stage::CheckingTrigger);
                } else {
                    self.timer = Some(self.now + TICK);
                    self.work(CoordinatorAction::UpdateStore, Stage::UpdatingStore);
                }
            }
            Stage::CheckingTrigger => match self.find_trigger() {
                Some(trigger) => self.stop(Some(trigger)),
                None => self.work(CoordinatorAction::UpdateStore, Stage::UpdatingStore),
            },
            Stage::UpdatingStore => {
                self.note_guest_failures();
                let lost = self.failures[1..].iter().position(Option::is_some);
                if self.is_flight
                    && let Some(guest) = lost
                {
                    self.stop(Some(format!("the loss of {}", self.names[guest])));
                } else if self.is_ended || self.store_failure.is_some() {
                    self.stop(None);
                } else {
                    self.stage = Stage::Recording;
                    self.show();
                }
            }

            Stage::Stopping if is_due || self.guests_are_done() => {
                if self.is_triggered {
                    self.work(CoordinatorAction::CheckTrigger, Stage::CheckingLastTrigger);
                } else {
                    self.close();
                }
            }
            Stage::CheckingLastTrigger => {
                self.trigger = self.find_trigger();
                self.close();
            }
            Stage::Finishing => self.finish(),

            Stage::Undoing => {
                self.stage = Stage::Abandoning;
                self.enter(RecordingPhase::Abandon);
            }
            Stage::Abandoning if self.guests_are_done() => {
                self.stage = Stage::Over;
                self.actions.extend(self.error.take().map(Err).map(CoordinatorAction::Return));
            }
            _ => {}
        }
    }

    fn find_trigger(&self) -> Option<String> {
        if let Some(cause) = &self.host_fired {
            return Some(format!("{cause}, on the host"));
        }
        let mut guests = self.names.iter().zip(&self.guests);
        guests.find_map(|(name, guest)| Some(format!("{}, in {name}", guest.fired.as_ref()?)))
    }

    fn stop(&mut self, trigger: Option<String>) {
        (self.trigger, self.stopped) = (trigger, self.now);
        self.begin(CoordinatorStage::Stopping, RecordingPhase::Stop);
        self.timer = Some(self.now + STOP_LAG);
        // After a trigger, every moment pushes the interesting ones further out of the rings.
        if self.trigger.is_some() {
            self.close();
        }
    }

    fn close(&mut self) {
        self.work(CoordinatorAction::Finish, CoordinatorStage::Closing);
        self.enter(RecordingPhase::Close);
        self.timer = Some(self.now + TICK);
    }

    fn finish(&mut self) {
        if let Some(error) = self.error.take() {
            self.note_failure(None, self.stopped, &format!("{error:#}"));
        }
        debug!("the host is done after {:.2?}", self.now - self.stopped);
        self.note_guest_failures();
        let mut otherwise = None;
        if let Some(why) = self.store_failure.clone() {
            self.note_failure(None, self.stopped, &why);
            // Any machine's last events may have found no room.
            otherwise = Some("the host could store no more");
        }
        self.store_endings(self.trigger.clone(), otherwise);
        let failures = self.failures.iter().flatten().cloned().collect();
        let end = RecordingEnd { trigger: self.trigger.take(), failures };
        self.actions.push_back(CoordinatorAction::Return(Ok(end)));
        self.stage = CoordinatorStage::Over;
    }

    fn note_guest_failures(&mut self) {
        for guest in 0..self.guests.len() {
            if let Some((when, why)) = self.guests[guest].failure.clone() {
                self.note_failure(Some(guest), when, &why);
            }
        }
    }

    /// Says, once, that the data of this `guest`, or else the host's, ends early.
    fn note_failure(&mut self, guest: Option<usize>, when: Instant, why: &str) {
        let (name, failure) = match guest {
            Some(guest) => (self.names[guest].as_str(), &mut self.failures[guest + 1]),
            None => ("the host", &mut self.failures[0]),
        };
        if failure.is_none() {
            let seconds = when.saturating_duration_since(self.started).as_secs_f64();
            let sentence = format!("{name} failed {seconds:.1} s into the recording: {why}");
            warn!("{sentence}");
            *failure = Some(sentence);
            self.store_endings(None, Some(KILLED));
        }
    }

    /// `otherwise` stands for the machines that have no failure of their own.
    fn store_endings(&mut self, trigger: Option<String>, otherwise: Option<&str>) {
        let failures =
            self.failures.iter().map(|own| own.as_deref().or(otherwise).map(String::from));
        self.actions
            .push_back(CoordinatorAction::StoreEndings { trigger, failures: failures.collect() });
    }

    /// Whether each guest has completed the phase, or its session is over.
    fn guests_are_done(&self) -> bool {
        self.guests.iter().all(|guest| guest.done >= self.phase)
    }

    fn work(&mut self, action: CoordinatorAction, stage: CoordinatorStage) {
        self.actions.push_back(action);
        (self.stage, self.is_working) = (stage, true);
    }

    fn begin(&mut self, stage: CoordinatorStage, phase: RecordingPhase) {
        self.stage = stage;
        self.show();
        self.enter(phase);
    }

    fn enter(&mut self, phase: RecordingPhase) {
        self.phase = phase;
        self.actions.push_back(CoordinatorAction::Enter(phase));
    }

    fn show(&mut self) {
        self.actions.push_back(CoordinatorAction::Show(self.activity()));
    }

    fn activity(&self) -> &'static str {
        match self.stage {
            CoordinatorStage::Connecting => "connecting",
            CoordinatorStage::Accepting => "asking the guests",
            CoordinatorStage::SettingUp => "setting up",
            CoordinatorStage::Starting => "starting",
            CoordinatorStage::Stopping => "stopping",
            CoordinatorStage::Closing => "collecting the rest",
            _ if self.is_flight => "waiting",
            _ => "recording",
        }
    }
}
