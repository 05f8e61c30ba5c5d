//! How little of a large recording a pass has to read, to be right about one stretch of it.
//!
//! It reads all from a short lead-in on, or from the start of any wait that is under way by then:
//! for a CPU, in an exit, for a page or for a disk. So each of those has its whole evidence. What
//! only rests, such as a halted vCPU, is known from its last events, which the index points to.

use std::borrow::Cow;

use foldhash::HashSet;

use super::AnalysisScope;
use super::decode::Decoded;
use crate::base::ids::{Cpu, MachineIndex, Pid};
use crate::base::time::{Nanos, Ticks, Timestamp};
use crate::format::catalog::KnownEvent;
use crate::format::index::{Index, Silence, Subject};
use crate::timeline::{Events, Machine, Recall};

/// A guest's timer that was due in the range is waited for this long, though its vCPU seems well.
const LATEST_TIMER: Nanos = Nanos::millis(100);

/// A lead-in has at least about so many bytes of the host's events. They also show which threads
/// serve which of its VMs' devices.
const LEAST_LEAD_BYTES: u64 = 1 << 20;
/// But that makes it no longer than this part of the recording.
const LONGEST_LEAD_SHARE: u64 = 32;

pub(super) struct Shortcut<'a> {
    /// No event from here on is left out.
    pub(super) start: Ticks,
    /// By then, all that was under way in the range has ended. `None` if no index tells.
    pub(super) end: Option<Ticks>,
    /// By machine.
    recalls: Vec<Recall<'a>>,
}

/// A silence on the time line.
struct PlacedSilence {
    from: Ticks,
    to: Ticks,
    is_waiting: bool,
    moment: (Cpu, Timestamp),
}

/// One machine's index, as far as the question needs it.
struct MachinePast<'a> {
    index: Cow<'a, Index>,
    /// Whether that covers the events after the range too.
    is_whole: bool,
    shortest: Nanos,
    time_of_least_lead: Nanos,
    silences: Vec<PlacedSilence>,
}

impl<'a> Shortcut<'a> {
    /// `None` if all has to be read.
    pub(super) fn find(scope: &AnalysisScope<'a>) -> Option<Self> {
        let has_range = scope.from > Ticks(0) || scope.to < Ticks::MAX;
        if !scope.may_seek || !has_range || scope.incident.is_some() {
            return None;
        }
        let machines = scope.recording.numbered();
        let pasts = machines.map(|(index, machine)| MachinePast::of(scope, index, machine));
        let pasts: Vec<_> = pasts.collect::<Option<_>>()?;
        let shortest = pasts.iter().map(|past| past.shortest).max()?;
        let lead = (shortest + shortest).max(pasts[scope.host].time_of_least_lead);

        let waits = || pasts.iter().flat_map(|past| &past.silences).filter(|it| it.is_waiting);
        let open =
            waits().filter(|wait| wait.from < scope.from && wait.to.plus(shortest) > scope.from);
        let start = open.map(|wait| wait.from).fold(scope.from, Ticks::min).minus(lead);
        let open =
            waits().filter(|wait| wait.from <= scope.to.plus(shortest) && wait.to > scope.to);
        let end = open.map(|wait| wait.to).fold(scope.to, Ticks::max);
        let timers = if pasts.len() > 1 { scope.to.plus(LATEST_TIMER) } else { scope.to };
        let end = pasts.iter().all(|past| past.is_whole).then(|| end.plus(lead).max(timers));
        let recall = |past: MachinePast<'a>| {
            let across = |it: &&PlacedSilence| it.from < start.plus(shortest) && it.to > start;
            let moments = past.silences.iter().filter(across).map(|it| it.moment).collect();
            Recall { index: past.index, moments }
        };
        Some(Self { start, end, recalls: pasts.into_iter().map(recall).collect() })
    }

    /// The kinds of event that a machine has anywhere.
    pub(super) fn kinds(&self, at: MachineIndex, machine: &Machine) -> Vec<KnownEvent> {
        let landmarks = self.recalls[at].index.landmarks.iter();
        let ids = landmarks.filter_map(|event| machine.layout().endian.u16(&event.payload, 0));
        let formats = HashSet::from_iter(ids).into_iter().filter_map(|id| machine.format(id));
        formats
            .filter_map(|format| Some(KnownEvent::find(&format.system, &format.name)?.0))
            .collect()
    }

    /// `None` if the files cannot be searched after all.
    pub(super) fn events(
        &self,
        scope: &AnalysisScope<'a>,
        is_wanted: impl Fn(MachineIndex) -> bool,
    ) -> Option<Events<'a>> {
        scope.recording.events_from(self.start, &self.recalls, is_wanted)
    }
}

/// Whether an event from before the start may be taken in. Any other begins or ends something whose
/// other end may be left out.
#[inline]
pub(super) fn stands_alone(decoded: &Decoded<'_>) -> bool {
    !matches!(
        decoded,
        Decoded::Io(_) | Decoded::Throttle { .. } | Decoded::AsyncFault { .. } | Decoded::Marker(_)
    )
}

impl<'a> MachinePast<'a> {
    fn of(scope: &AnalysisScope<'a>, at: MachineIndex, machine: &'a Machine) -> Option<Self> {
        let has_events = machine.buffers().iter().any(|buffer| buffer.cpus().next().is_some());
        let (index, is_whole) = match machine.index() {
            Some(stored) => (Cow::Borrowed(stored), true),
            None if !has_events => (Cow::Owned(Index::default()), true),
            None if machine.is_small() => (Cow::Owned(machine.skim(Ticks::MAX)?), true),
            None if scope.from == Ticks(0) => return None,
            None => (Cow::Owned(machine.skim(scope.from)?), false),
        };
        let (first, last) = index.span;
        let on_time_line = machine.common_time_line([first, last], index.shortest_silence / 4)?;
        let later = Timestamp(first.0.saturating_add(index.shortest_silence));
        let shortest = Nanos::between(on_time_line(first), on_time_line(later));

        let of_exit =
            |it: &Silence| if let Subject::Exit(pid) = it.subject { Some(pid) } else { None };
        let vcpus: HashSet<Pid> = index.silences.iter().filter_map(of_exit).collect();
        let matters = |silence: &&Silence| match silence.subject {
            _ if at != scope.host => scope.includes_machine(at),
            Subject::Thread(pid) | Subject::Exit(pid) => match scope.vcpu_table.vm_of_thread(pid) {
                Some(vm) => scope.includes(Some(vm)),
                None => {
                    scope.includes(None)
                        && (vcpus.contains(&pid) || scope.vcpu_table.find(pid).is_some())
                }
            },
            Subject::Timer(_) => false,
            Subject::Request(_) | Subject::AsyncFault(_) => true,
        };
        let place = |silence: &Silence| PlacedSilence {
            from: on_time_line(silence.from),
            to: silence.to.map_or(Ticks::MAX, &on_time_line),
            is_waiting: silence.is_waiting,
            moment: (silence.cpu, silence.from),
        };
        let silences = index.silences.iter().filter(matters).map(place).collect();
        let parts = (machine.plain_size() / LEAST_LEAD_BYTES).max(LONGEST_LEAD_SHARE);
        let time_of_least_lead =
            Nanos(Nanos::between(on_time_line(first), on_time_line(last)).0 / parts);
        Some(Self { index, is_whole, shortest, time_of_least_lead, silences })
    }
}
