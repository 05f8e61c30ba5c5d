//! Finds what one chunk of one CPU's events adds to an index. Chunks can be scanned in any order.

use foldhash::{HashMap, HashSet};

use super::{Landmark, Subject};
use crate::base::ids::{Cpu, DiskId, Pid};
use crate::base::slot;
use crate::base::time::Timestamp;
use crate::format::catalog::KnownEvent;
use crate::format::dat::Metadata;
use crate::format::event::{self, Format, IN_HARD_IRQ, Integer};
use crate::format::page::{Layout, Lost, Walker};

/// The exits for a halt, each as `isa` or `ret` and its reason: Intel's, AMD's two, and arm64's. Any
/// other counts as a wait, which only costs time.
const HALTS: [(u64, u64); 4] = [(1, 12), (2, 0x78), (2, 0xa6), (2, 1)];
const MOST_FIELDS: usize = 7;

/// The state in which an event leaves its subject.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum State {
    Resting,
    Waiting,
    /// Nothing of it has to be remembered: it is over, or its CPU's latest events show it.
    Done,
}

/// The events about one subject, with no long silence between them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) subject: Subject,
    pub(super) first: Timestamp,
    /// The state after the first event.
    pub(super) begins: State,
    /// The last event, its CPU and the state after it.
    pub(super) last: Timestamp,
    pub(super) cpu: Cpu,
    pub(super) ends: State,
}

/// What an event is the first of. Only the very first is a landmark.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum FirstOf {
    Kind(u16),
    /// Of that kind in one thread, which shows what the thread is for.
    KindIn(u16, Pid),
}

#[derive(Debug, Default)]
pub(crate) struct ChunkNotes {
    pub(super) runs: Vec<Run>,
    pub(super) landmarks: Vec<Landmark>,
    pub(super) firsts: Vec<(FirstOf, Landmark)>,
    pub(super) first_event: Option<Landmark>,
    pub(super) last_event: Option<Landmark>,
    /// The most by which the time goes back.
    pub(super) step_back: u64,
}

/// A kind of event, and the fields that the catalog lists for it.
struct KindReader {
    kind: KnownEvent,
    numbers: [Option<Integer>; MOST_FIELDS],
}

/// Knows one machine's events.
pub(crate) struct Scanner {
    layout: Layout,
    page_size: usize,
    /// By event id.
    kinds: Vec<Option<KindReader>>,
}

impl Scanner {
    /// `None` if the machine has no event that an analysis could go by.
    pub(crate) fn new(metadata: &Metadata, page_size: u32) -> Option<Self> {
        let (layout, mut kinds) = (metadata.layout(), Vec::new());
        for (system, text) in metadata.formats() {
            let Ok((name, id)) = event::name_and_id(text) else { continue };
            let Some((kind, names)) = KnownEvent::find(system, name) else { continue };
            let format = Format::parse(system, text, layout.endian, layout.long_size).ok()?;
            let mut names = names.split(' ');
            let find = |_| Integer::new(names.next()?.split('|').find_map(|n| format.field(n))?);
            *slot(&mut kinds, id.into()) =
                Some(KindReader { kind, numbers: std::array::from_fn(find) });
        }
        let is_basic =
            |reader: &KindReader| matches!(reader.kind, KnownEvent::Switch | KnownEvent::Exit);
        let is_of_use = kinds.iter().flatten().any(is_basic);
        is_of_use.then_some(Self { layout, page_size: page_size as usize, kinds })
    }

    /// Events that are closer than `shortest_silence` join one run.
    pub(crate) fn scan(&self, cpu: Cpu, pages: &[u8], shortest_silence: u64) -> ChunkNotes {
        let mut scan = Scan { cpu, shortest_silence, ..Scan::default() };
        let (mut is_seen, mut latest) = (vec![false; self.kinds.len()], None::<Seen<'_>>);
        for page in pages.chunks_exact(self.page_size) {
            let Ok((mut walker, lost)) = Walker::start(self.layout, page) else { continue };
            scan.lost = lost.map(|lost| lost.after(scan.lost)).or(scan.lost);
            while let Ok(Some(entry)) = walker.next(page) {
                let event = Seen {
                    time: entry.time,
                    lost: scan.lost.take(),
                    payload: &page[entry.payload],
                };
                match latest.replace(event) {
                    None => scan.notes.first_event = Some(event.landmark(cpu)),
                    Some(before) => scan.follow(before, event),
                }
                let Some(id) = self.layout.endian.u16(event.payload, 0) else { continue };
                let Some(Some(reader)) = self.kinds.get(usize::from(id)) else { continue };
                if !std::mem::replace(&mut is_seen[usize::from(id)], true) {
                    scan.note_first(FirstOf::Kind(id), event);
                }
                let pid = Pid(self.layout.endian.u32(event.payload, 4).unwrap_or(0).cast_signed());
                scan.take(reader, (id, pid), event);
            }
        }
        scan.notes.last_event = latest.map(|event| event.landmark(cpu));
        scan.notes.runs.extend(scan.open.into_values());
        scan.notes
    }
}

#[derive(Clone, Copy)]
struct Seen<'a> {
    time: Timestamp,
    lost: Option<Lost>,
    payload: &'a [u8],
}

impl Seen<'_> {
    fn landmark(self, cpu: Cpu) -> Landmark {
        Landmark { cpu, time: self.time, lost: self.lost, payload: self.payload.into() }
    }
}

#[derive(Default)]
struct Scan {
    cpu: Cpu,
    shortest_silence: u64,
    /// A loss that the next event will carry.
    lost: Option<Lost>,
    /// The thread of the latest entry.
    entered: Pid,
    open: HashMap<Subject, Run>,
    firsts: HashSet<FirstOf>,
    notes: ChunkNotes,
}

impl Scan {
    /// The two events around a loss say how long it was.
    #[inline]
    fn follow(&mut self, before: Seen<'_>, event: Seen<'_>) {
        self.notes.step_back = self.notes.step_back.max(before.time.0.saturating_sub(event.time.0));
        if event.lost.is_some() {
            self.notes.landmarks.extend([before, event].map(|one| one.landmark(self.cpu)));
        }
    }

    fn note_first(&mut self, of: FirstOf, event: Seen<'_>) {
        if self.firsts.insert(of) {
            self.notes.firsts.push((of, event.landmark(self.cpu)));
        }
    }

    #[inline]
    fn change(&mut self, subject: Subject, time: Timestamp, state: State) {
        let new =
            Run { subject, first: time, begins: state, last: time, cpu: self.cpu, ends: state };
        match self.open.get_mut(&subject) {
            Some(run) if time.0.saturating_sub(run.last.0) < self.shortest_silence => {
                (run.last, run.ends) = (time, state);
            }
            Some(run) => self.notes.runs.push(std::mem::replace(run, new)),
            None => drop(self.open.insert(subject, new)),
        }
    }

    #[inline]
    fn change_thread(&mut self, pid: Pid, time: Timestamp, state: State) {
        if pid != Pid(0) {
            self.change(Subject::Thread(pid), time, state);
        }
    }

    /// Returns `None` if the event lacks a field.
    #[inline]
    fn take(&mut self, reader: &KindReader, (id, pid): (u16, Pid), event: Seen<'_>) -> Option<()> {
        const KVM_EXIT_INTR: u64 = 10;
        const DEAD: u64 = 0x30;

        let (time, cpu) = (event.time, self.cpu);
        let number = |at: usize| Some(reader.numbers[at].as_ref()?.read(event.payload)? as u64);
        let task = |at| number(at).map(|pid| Pid(pid as i32));
        // A flush has no sector.
        let request = |disk: u64, sector: u64, length: u64| {
            Subject::Request(hash(disk, if length > 0 { sector } else { u64::MAX }))
        };
        let block = || Some(request(number(0)?, number(1)?, number(2)?));
        let fault = || Some(Subject::AsyncFault(hash(pid.0 as u64, number(0)?)));
        let (subject, state) = match reader.kind {
            KnownEvent::Entry => {
                if std::mem::replace(&mut self.entered, pid) != pid {
                    self.note_first(FirstOf::KindIn(id, pid), event);
                }
                (Subject::Exit(pid), State::Done)
            }
            KnownEvent::Exit => {
                let is_halt = HALTS.contains(&(number(2).unwrap_or(0), number(0)?));
                (Subject::Exit(pid), if is_halt { State::Resting } else { State::Waiting })
            }
            // A signal has kicked it out, perhaps for a pause.
            KnownEvent::UserspaceExit
                if number(0)? == KVM_EXIT_INTR
                    || number(1).is_some_and(|errno| (errno as i32) < 0) =>
            {
                (Subject::Exit(pid), State::Waiting)
            }
            KnownEvent::Switch => {
                let (prev, leaving) = (task(0)?, number(6)? & 0xff);
                self.change_thread(task(3)?, time, State::Done);
                if leaving & DEAD == 0 {
                    let state = if leaving == 0 { State::Waiting } else { State::Resting };
                    self.change_thread(prev, time, state);
                    return Some(());
                }
                self.notes.landmarks.push(event.landmark(cpu));
                self.change_thread(prev, time, State::Done);
                (Subject::Exit(prev), State::Done)
            }
            KnownEvent::Waking | KnownEvent::Wakeup => (Subject::Thread(task(0)?), State::Waiting),
            KnownEvent::WakeupNew => {
                self.notes.landmarks.push(event.landmark(cpu));
                (Subject::Thread(task(0)?), State::Waiting)
            }
            KnownEvent::NewTask | KnownEvent::Fork | KnownEvent::Attach | KnownEvent::NewCgroup => {
                self.notes.landmarks.push(event.landmark(cpu));
                return Some(());
            }
            KnownEvent::DirtyLogRead => {
                self.note_first(FirstOf::KindIn(id, pid), event);
                return Some(());
            }
            KnownEvent::TimerStart if event.payload.get(2)? & IN_HARD_IRQ != 0 => {
                (Subject::Timer(hash(0, number(0)?)), State::Resting)
            }
            KnownEvent::AsyncFaultBegins => (fault()?, State::Waiting),
            KnownEvent::AsyncFaultEnds => (fault()?, State::Done),
            KnownEvent::BioHeld => {
                let disk = DiskId::new(number(0)? as u32, number(1)? as u32);
                (request(disk.0.into(), number(2)?, number(3)?), State::Waiting)
            }
            KnownEvent::RequestIssued => (block()?, State::Waiting),
            KnownEvent::RequestCompleted | KnownEvent::BioEnded => (block()?, State::Done),
            _ => return None,
        };
        self.change(subject, time, state);
        Some(())
    }
}

fn hash(owner: u64, place: u64) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    ((owner.wrapping_mul(GOLDEN) ^ place).wrapping_mul(GOLDEN) >> 32) as u32
}
