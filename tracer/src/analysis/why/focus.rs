//! Follows the guest tasks, or the marked spans, that a user asks about.

use foldhash::HashMap;

use super::walk::{TimeSheet, Walker};
use crate::analysis::TaskChoice;
use crate::base::ids::{MachineIndex, Pid};
use crate::base::time::{Nanos, Ticks};
use crate::format::span::{DEEPEST_SPAN, SpanMark, SpanPattern};
use crate::model::HostModel;
use crate::model::decode::Decoded;
use crate::model::tasks::Task;
use crate::model::threads::{ThreadSpan, ThreadState};
use crate::timeline::Event;

/// Further tasks of the chosen names, and further spans that are open at once, are not followed.
const MOST_FOLLOWED: usize = 1024;

/// What the answer is about.
#[derive(Clone, Debug, Default)]
pub(crate) enum Focus {
    #[default]
    Vms,
    Tasks(Vec<TaskChoice>),
    /// The slowest few.
    Spans(SpanPattern, usize),
}

/// A task for all of its life, or for one span.
#[derive(Debug)]
pub(super) struct Followed {
    pub(super) machine: MachineIndex,
    pub(super) task: Task,
    pub(super) span: Option<String>,
    pub(super) from: Ticks,
    /// How far its time is on the sheet.
    pub(super) to: Ticks,
    pub(super) sheet: TimeSheet,
}

impl Followed {
    fn new(machine: MachineIndex, task: Task, span: Option<String>, from: Ticks) -> Self {
        Self { machine, task, span, from, to: from, sheet: TimeSheet::default() }
    }

    fn advance(&mut self, walker: &Walker<'_>, to: Ticks) {
        if to > self.to {
            walker.walk(self.task.pid, self.to, to, &mut self.sheet);
            self.to = to;
        }
    }

    /// Its length within the chosen range.
    pub(super) fn length(&self, model: &HostModel<'_>) -> Nanos {
        Nanos::between(self.from.max(model.start), self.to.min(model.end()))
    }
}

#[derive(Debug, Default)]
pub(super) struct Follower {
    pub(super) focus: Focus,
    /// By thread: the chosen task, or its open spans, of which only the chosen ones are followed.
    open: HashMap<(MachineIndex, Pid), Vec<Option<Followed>>>,
    open_count: usize,
    /// For spans, the slowest first.
    pub(super) done: Vec<Followed>,
    pub(super) spans_seen: u64,
}

impl Follower {
    pub(super) fn new(focus: Focus) -> Self {
        Self { focus, ..Self::default() }
    }

    #[inline]
    pub(super) fn take(&mut self, walker: &Walker<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        let (model, machine) = (walker.model, walker.machine);
        match (&self.focus, *decoded) {
            (Focus::Tasks(wanted), Decoded::Switch { prev, next, .. }) => {
                let is_wanted = [prev, next]
                    .map(|side| side.pid != Pid(0) && TaskChoice::any(wanted, side.pid, side.name));
                for (side, _) in
                    [prev, next].into_iter().zip(is_wanted).filter(|(_, is_wanted)| *is_wanted)
                {
                    self.follow_task(walker, side.pid);
                }
            }
            // A task that runs throughout is never switched.
            (Focus::Tasks(wanted), Decoded::IrqEntry { .. })
                if !self.open.contains_key(&(machine, event.pid())) =>
            {
                let name = model.scope.recording.machines()[machine]
                    .task_name(event.pid())
                    .unwrap_or_default();
                if event.pid() != Pid(0) && TaskChoice::any(wanted, event.pid(), name) {
                    self.follow_task(walker, event.pid());
                }
            }
            (Focus::Spans(pattern, _), Decoded::Marker(text)) => match SpanMark::parse(text) {
                Some(SpanMark::Begin { name }) => {
                    let is_wanted = pattern.matches(name) && self.open_count < MOST_FOLLOWED;
                    let task = model.machines[machine].tasks.current(event.pid());
                    let name = || Some(String::from_utf8_lossy(name).into());
                    let stack = self.open.entry((machine, event.pid())).or_default();
                    if stack.len() >= DEEPEST_SPAN {
                        self.open_count -= stack.remove(0).iter().count();
                    }
                    stack.push(is_wanted.then(|| Followed::new(machine, task, name(), model.now)));
                    self.open_count += usize::from(is_wanted);
                }
                Some(SpanMark::End) => self.end_span(walker, event.pid()),
                None => {}
            },
            _ => {}
        }
        // A lost end would be taken for that of the span around it.
        if event.lost().is_some() && matches!(self.focus, Focus::Spans(..)) {
            self.open.retain(|key, _| key.0 != machine);
            self.open_count = self.open.values().flatten().flatten().count();
        }
    }

    fn follow_task(&mut self, walker: &Walker<'_>, pid: Pid) {
        let (key, task) =
            ((walker.machine, pid), walker.model.machines[walker.machine].tasks.current(pid));
        let is_known =
            |open: &Vec<Option<Followed>>| open.iter().flatten().any(|known| known.task == task);
        if self.open.get(&key).is_some_and(is_known) || self.open_count >= MOST_FOLLOWED {
            return;
        }
        let is_alive = |span: &ThreadSpan| span.state != ThreadState::Unknown;
        let first = walker.threads.spans(pid, walker.model.start, Ticks::MAX).find(is_alive);
        let followed =
            Followed::new(walker.machine, task, None, first.map_or(Ticks(0), |span| span.from));
        self.done
            .extend(self.open.insert(key, vec![Some(followed)]).into_iter().flatten().flatten());
        self.open_count += 1;
    }

    fn end_span(&mut self, walker: &Walker<'_>, pid: Pid) {
        let (Focus::Spans(_, how_many), model) = (&self.focus, walker.model) else { return };
        let Some(Some(mut span)) = self.open.get_mut(&(walker.machine, pid)).and_then(Vec::pop)
        else {
            return;
        };
        self.open_count -= 1;
        let length = Nanos::between(span.from.max(model.start), model.end());
        self.spans_seen += u64::from(length > Nanos::ZERO);
        let rank = self.done.partition_point(|other| other.length(model) >= length);
        if rank < *how_many && length > Nanos::ZERO {
            span.advance(walker, model.now);
            self.done.truncate(how_many - 1);
            self.done.insert(rank, span);
        }
    }

    /// Walks all that is followed on a machine up to now, while its past is still kept. Until the
    /// end, a sleep has to wait for its waker.
    pub(super) fn catch_up(&mut self, walker: &Walker<'_>, is_the_end: bool) {
        let own = self.open.iter_mut().filter(|(key, _)| key.0 == walker.machine);
        for followed in own.flat_map(|(_, open)| open.iter_mut().flatten()) {
            let to = match walker.threads.span_at(followed.task.pid, walker.model.now) {
                Some(span) if span.state == ThreadState::Unknown && span.from > Ticks(0) => {
                    span.from
                }
                Some(span) if matches!(span.state, ThreadState::Blocked { .. }) && !is_the_end => {
                    span.from
                }
                _ => walker.model.now,
            };
            followed.advance(walker, to);
        }
    }

    /// After the last [`Self::catch_up`]. A span that has not ended counts as far as it got.
    pub(super) fn finish(&mut self, model: &HostModel<'_>) {
        let open = self.open.drain().flat_map(|(_, open)| open).flatten();
        let open: Vec<_> = open.filter(|followed| followed.length(model) > Nanos::ZERO).collect();
        self.spans_seen += open.len() as u64;
        self.done.extend(open);
        self.done.sort_by_key(|one| {
            (std::cmp::Reverse(one.length(model)), one.machine, one.task, one.from)
        });
        if let Focus::Spans(_, how_many) = self.focus {
            self.done.truncate(how_many);
        }
    }
}
