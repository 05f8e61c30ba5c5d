//! Keeps one guest recording into memory, and joins it again whenever it has gone.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use log::{debug, info, warn};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};

use super::excerpt::{GuestExcerpt, GuestSymbols, MachineExcerpt};
use super::history::History;
use super::marks::{GuestMark, MarkFinder, MarkKind};
use crate::base::ids::{Cpu, MachineIndex, Pid};
use crate::base::time::{Bracket, Timestamp};
use crate::capture::{Sink, Timing, merge_names};
use crate::format::dat::{FileOption, GuestOption, Head};
use crate::kernel::probes::Probes;
use crate::kernel::{clock, system};
use crate::plan::{GuestPlan, Plan, StopCondition};
use crate::protocol::RecordingPhase;
use crate::record::Contact;
use crate::record::guest::{self, GuestStatus, RecordingContext};
use crate::record::store::{BufferInfo, MachineStore, OptionGroup, Store, StorePart};

/// The bytes of events that are kept for each CPU of a guest, and for all of them together.
const ROOM_PER_CPU: usize = 2 << 20;
const MOST_ROOM: usize = 64 << 20;
/// The bytes of task names that are kept.
const MOST_NAMES: usize = 1 << 20;
/// More marks than this between two looks count as a loss.
const MOST_MARKS: usize = 1 << 15;
/// The longest wait between two tries to join a guest.
const LONGEST_REST: Duration = Duration::from_secs(4);
/// How long a guest gets to be put back at the end. Its agent does that by itself after a hang-up.
const FAREWELL: Duration = Duration::from_secs(5);

/// What has arrived in one session with an agent.
struct Arrivals {
    clock: clock::Reader,
    conditions: Vec<StopCondition>,
    machine: Option<(Head, BufferInfo, History)>,
    finder: Option<MarkFinder>,
    /// Why there is none.
    refusal: Option<anyhow::Error>,
    marks: Vec<GuestMark>,
    symbols: Arc<GuestSymbols>,
    names: Vec<u8>,
    /// Its clock sync.
    sync: Head,
    map: GuestOption,
}

#[derive(Clone)]
struct GuestStore(Arc<Mutex<Arrivals>>);

impl GuestStore {
    fn arrivals(&self) -> MutexGuard<'_, Arrivals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store for GuestStore {
    fn put(&self, _: MachineIndex, part: StorePart) -> io::Result<()> {
        let arrivals = &mut *self.arrivals();
        match part {
            StorePart::Head(head, mut buffers) if arrivals.machine.is_none() => {
                let buffer = buffers.pop().ok_or(io::ErrorKind::InvalidData)?;
                match MarkFinder::new(&head.metadata, &arrivals.conditions) {
                    Ok(finder) => arrivals.finder = Some(finder),
                    Err(error) => arrivals.refusal = Some(error),
                }
                let room = (head.cpus as usize * ROOM_PER_CPU).min(MOST_ROOM);
                let history = History::new(head.metadata.layout(), buffer.page_size as usize, room);
                arrivals.machine = Some((*head, buffer, history));
            }
            StorePart::Symbols(packed) => {
                arrivals.symbols = Arc::new(GuestSymbols { packed, ..GuestSymbols::default() });
            }
            StorePart::Names(lines) => {
                arrivals.names.extend(lines);
                let excess = arrivals.names.len().saturating_sub(MOST_NAMES);
                if excess > 0 {
                    let kept = &arrivals.names[excess + MOST_NAMES / 2..];
                    let start =
                        kept.iter().position(|&byte| byte == b'\n').map_or(kept.len(), |at| at + 1);
                    arrivals.names = merge_names(&kept[start..]);
                }
            }
            StorePart::Options(OptionGroup::Sync, options) => arrivals.sync.options = options,
            StorePart::Options(OptionGroup::Guest(_), options) => {
                if let Some(FileOption::Guest(map)) = options.into_iter().next() {
                    arrivals.map = map;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn sink(&self, _: MachineIndex, _: usize, cpu: Cpu, size: usize) -> io::Result<Box<dyn Sink>> {
        Ok(Box::new((self.clone(), cpu, size)))
    }
}

impl Sink for (GuestStore, Cpu, usize) {
    fn put(&mut self, pages: &[u8]) -> io::Result<()> {
        let (store, cpu, page_size) = self;
        let Arrivals { clock, machine, finder, marks, sync, .. } = &mut *store.arrivals();
        let (now, Some((_, _, history))) = (clock.now().map_err(io::Error::other)?, machine) else {
            return Ok(());
        };
        let latest = sync.time_shift().and_then(|shift| shift.cpus.get(cpu.index())?.last());
        let on_host_clock = |time: Timestamp| {
            latest
                .map_or(now, |sample| Timestamp(time.0.wrapping_add_signed(sample.offset)).min(now))
        };
        for page in pages.chunks(*page_size) {
            if history.is_full() {
                history.make_room(now);
            }
            // If an excerpt still holds the room, this only notes that the page is missing.
            let wanted_from = Timestamp(if history.is_full() { u64::MAX } else { 0 });
            history.add((*cpu, page), Some(now), wanted_from);
            let mut keep = |mark: GuestMark| match marks.len() {
                ..MOST_MARKS => marks.push(GuestMark { time: on_host_clock(mark.time), ..mark }),
                MOST_MARKS => marks.push(GuestMark { time: now, kind: MarkKind::Loss, ..mark }),
                _ => {}
            };
            finder.iter().for_each(|finder| finder.find(*cpu, page, &mut keep));
        }
        Ok(())
    }
}

/// One `-A`.
pub(crate) struct RollingGuest {
    pub(crate) name: String,
    /// The store of the latest session, and whether that goes on.
    latest: watch::Receiver<Option<(GuestStore, bool)>>,
    /// Closes after the first try. It gives an error if a flag does not fit the guest.
    first_try: oneshot::Receiver<anyhow::Error>,
    stop: watch::Sender<bool>,
    task: JoinHandle<()>,
}

struct Joiner {
    /// It has just this guest, without its conditions.
    plan: Plan,
    conditions: Vec<StopCondition>,
    timing: Timing,
    probes: Arc<OnceLock<Arc<Probes>>>,
    latest: watch::Sender<Option<(GuestStore, bool)>>,
    first_try: Option<oneshot::Sender<anyhow::Error>>,
    stopping: watch::Receiver<bool>,
}

impl RollingGuest {
    pub(super) fn join(
        plan: &Plan,
        guest: &GuestPlan,
        timing: &Timing,
        probes: Arc<OnceLock<Arc<Probes>>>,
    ) -> Self {
        let mut plan = Plan { guests: vec![guest.clone()], ..plan.clone() };
        let buffers = plan.guests[0].machine.buffers.iter_mut();
        let conditions = buffers.flat_map(|buffer| buffer.stop_on.drain(..)).collect();
        let ((latest, told), (first_try, tried)) = (watch::channel(None), oneshot::channel());
        let ((stop, stopping), timing) = (watch::channel(false), timing.clone());
        let joiner = Joiner {
            plan,
            conditions,
            timing,
            probes,
            latest,
            first_try: Some(first_try),
            stopping,
        };
        let task = tokio::spawn(joiner.keep_joined());
        Self { name: guest.name.clone(), latest: told, first_try: tried, stop, task }
    }

    /// Whether it has been joined or has failed to be. Only a flag that does not fit is an error.
    pub(crate) fn has_been_tried(&mut self) -> Result<bool> {
        match self.first_try.try_recv() {
            Ok(refusal) => Err(refusal),
            Err(why) => Ok(why == oneshot::error::TryRecvError::Closed),
        }
    }

    pub(crate) fn is_joined(&self) -> bool {
        self.latest.borrow().as_ref().is_some_and(|latest| latest.1)
    }

    fn store(&self) -> Option<GuestStore> {
        self.latest.borrow().as_ref().map(|latest| latest.0.clone())
    }

    /// The host's threads of its vCPUs.
    pub(crate) fn threads(&self) -> Vec<Pid> {
        let of = |store: GuestStore| store.arrivals().map.vcpus.iter().map(|vcpu| vcpu.1).collect();
        self.store().map(of).unwrap_or_default()
    }

    /// Drops the events that arrived before `time`, and takes the marks that have since the last call.
    pub(crate) fn tend(&self, time: Timestamp) -> Vec<GuestMark> {
        let Some(store) = self.store() else { return Vec::new() };
        let arrivals = &mut *store.arrivals();
        arrivals.machine.iter_mut().for_each(|(_, _, history)| history.forget_before(time));
        std::mem::take(&mut arrivals.marks)
    }

    /// The events that have arrived since `from`, if there are any.
    pub(super) fn excerpt(&self, from: Timestamp) -> Option<GuestExcerpt> {
        let store = self.store()?;
        let arrivals = store.arrivals();
        let (head, buffer, history) = arrivals.machine.as_ref()?;
        let mut head = head.clone();
        head.options.extend(arrivals.sync.options.iter().cloned());
        head.metadata.cmdlines.clone_from(&arrivals.names);
        let cpus = history.excerpt(from, Bracket { from: Timestamp(0), to: Timestamp(u64::MAX) });
        let machine = MachineExcerpt { head, buffer: buffer.clone(), cpus };
        let has_events = machine.pages().next().is_some();
        has_events.then(|| GuestExcerpt {
            machine,
            map: arrivals.map.clone(),
            symbols: arrivals.symbols.clone(),
        })
    }

    /// Has all of them put back, at once.
    pub(crate) async fn leave(guests: Vec<Self>) {
        for guest in &guests {
            guest.stop.send_replace(true);
        }
        for guest in guests {
            // A panic has been printed already.
            let _ = guest.task.await;
        }
    }
}

impl Joiner {
    async fn keep_joined(mut self) {
        let (name, mut rest) = (self.plan.guests[0].name.clone(), Duration::ZERO);
        while let Err(error) = self.record().await {
            self.first_try = None;
            let was_joined = self.latest.send_if_modified(|latest| {
                latest.as_mut().is_some_and(|latest| std::mem::take(&mut latest.1))
            });
            if was_joined || rest.is_zero() {
                rest = Duration::ZERO;
                warn!("going on without {name}, until its agent answers: {error:#}");
            } else {
                debug!("{name}: {error:#}");
            }
            rest = (rest + Duration::from_secs(1)).min(LONGEST_REST);
            if tokio::time::timeout(rest, self.stopping.wait_for(|&stop| stop)).await.is_ok() {
                return;
            }
        }
    }

    /// One session. It ends well only if it is told to.
    async fn record(&mut self) -> Result<()> {
        let (guest, timeout) = (self.plan.guests[0].clone(), self.plan.timeout);
        let name = guest.name.clone();
        let find = move || Contact::on_this_host(&guest.target, guest.key_file.as_ref(), timeout);
        let contact = spawn_blocking(find).await??;
        let (machine, finder, refusal, marks, symbols, names, sync, map) = Default::default();
        let (clock, conditions) =
            (clock::Reader::open(&self.timing.clock)?, self.conditions.clone());
        let arrivals = Arrivals {
            clock,
            conditions,
            machine,
            finder,
            refusal,
            marks,
            symbols,
            names,
            sync,
            map,
        };
        let store = GuestStore(Arc::new(Mutex::new(arrivals)));
        let context = Arc::new(RecordingContext {
            plan: self.plan.clone(),
            timing: self.timing.clone(),
            host_id: system::new_trace_id(),
            live: false,
            probes: self.probes.clone(),
            phase: watch::Sender::new(RecordingPhase::Start),
            guests: watch::Sender::new(vec![GuestStatus::default()]),
        });
        let mut status = context.guests.subscribe();
        let own_store = MachineStore::of_host(Arc::new(store.clone())).of(MachineIndex(1));
        let mut session = tokio::spawn(guest::run(context.clone(), 0, contact, own_store));
        let mut is_joined = false;
        loop {
            tokio::select! {
                _ = &mut session => {
                    let failure = status.borrow()[0].progress.failure().map(String::from);
                    return Err(anyhow!(failure.unwrap_or("its session has crashed".into())));
                }
                () = async { drop(self.stopping.wait_for(|&stop| stop).await) } => break,
                _ = status.changed() => {}
            }
            if !is_joined && status.borrow()[0].progress.is_recording() {
                is_joined = true;
                self.latest.send_replace(Some((store.clone(), true)));
                let refusal =
                    store.arrivals().refusal.take().map(|error| error.context(name.clone()));
                match (self.first_try.take(), refusal) {
                    (Some(tell), Some(error)) => drop(tell.send(error)),
                    (_, Some(error)) => warn!("going on without the triggers of {error:#}"),
                    (_, None) => info!("joined {name}"),
                }
            }
        }
        context.phase.send_replace(if is_joined {
            RecordingPhase::Close
        } else {
            RecordingPhase::Abandon
        });
        if tokio::time::timeout(FAREWELL, &mut session).await.is_err() {
            context.phase.send_replace(RecordingPhase::Abandon);
            let _ = session.await;
        }
        Ok(())
    }
}
