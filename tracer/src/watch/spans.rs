//! Turns one guest's marks into alarms: an event of `--stop-on`, or a span that takes too long.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::triage::{Alarm, LONGEST_CASE, Trigger};
use crate::base::ids::Pid;
use crate::format::span::{DEEPEST_SPAN, SpanPattern};
use crate::kernel::kvm::MonoTime;
use crate::record::MarkKind;

/// Each CPU sends its events twice a second. So a mark waits this long for those that came before it.
const HOLD_BACK: Duration = Duration::from_millis(600);
/// With more threads that have marked spans, all their open ones are forgotten.
const MOST_THREADS: usize = 4096;

struct Mark {
    time: MonoTime,
    task: Pid,
    kind: MarkKind,
}

#[derive(Default)]
struct ThreadSpans {
    /// The time of its latest mark.
    latest: MonoTime,
    /// The innermost last. One that is not wanted, or has had its alarm, is `None`.
    open: Vec<Option<(String, MonoTime)>>,
}

pub(super) struct SpanWatch {
    pattern: Option<SpanPattern>,
    threshold: Duration,
    /// Each with when it arrived.
    waiting: VecDeque<(MonoTime, Mark)>,
    threads: HashMap<Pid, ThreadSpans>,
}

impl SpanWatch {
    /// Without a `pattern`, every span counts.
    pub(super) fn new(pattern: Option<SpanPattern>, threshold: Duration) -> Self {
        Self { pattern, threshold, waiting: VecDeque::new(), threads: HashMap::default() }
    }

    /// Takes the marks that have just arrived. The alarms name no VM yet.
    pub(super) fn take(
        &mut self,
        marks: impl Iterator<Item = (MonoTime, Pid, MarkKind)>,
        now: MonoTime,
    ) -> Vec<Alarm> {
        let mut alarms = Vec::new();
        for (time, task, kind) in marks {
            match kind {
                MarkKind::Event(text) => {
                    alarms.push(Alarm::new(None, Trigger::Event(text), time, time))
                }
                kind => self.waiting.push_back((now, Mark { time, task, kind })),
            }
        }
        let ripe = self.waiting.iter().take_while(|(arrived, _)| now.since(*arrived) >= HOLD_BACK);
        if let Some(until) = ripe.map(|(_, mark)| mark.time).max() {
            let (mut due, later): (VecDeque<_>, _) =
                self.waiting.drain(..).partition(|(_, mark)| mark.time <= until);
            self.waiting = later;
            due.make_contiguous().sort_by_key(|(_, mark)| mark.time);
            alarms.extend(due.into_iter().filter_map(|(_, mark)| self.follow(mark)));
        }
        // The end of one that seems to go on may still be on its way.
        let longest = self.threshold.max(LONGEST_CASE) + 2 * HOLD_BACK;
        for span in self.threads.values_mut().flat_map(|thread| &mut thread.open) {
            if let Some((name, from)) = span.take_if(|(_, from)| now.since(*from) >= longest) {
                alarms.push(Alarm {
                    is_over: false,
                    ..Alarm::new(None, Trigger::Span(name), from, now)
                });
            }
        }
        alarms
    }

    fn follow(&mut self, Mark { time, task, kind }: Mark) -> Option<Alarm> {
        // A lost end would be taken for that of the span around it.
        if kind == MarkKind::Loss || self.threads.len() > MOST_THREADS {
            self.threads.clear();
        }
        let thread = self.threads.entry(task).or_default();
        if time < thread.latest {
            thread.open.clear();
            return None;
        }
        thread.latest = time;
        match kind {
            MarkKind::Begin { name } => {
                if thread.open.len() >= DEEPEST_SPAN {
                    thread.open.remove(0);
                }
                let is_wanted =
                    self.pattern.as_ref().is_none_or(|own| own.matches(name.as_bytes()));
                thread.open.push(is_wanted.then_some((name, time)));
                None
            }
            MarkKind::End => {
                let (name, from) = thread.open.pop()??;
                let is_long = time.since(from) >= self.threshold;
                is_long.then(|| Alarm::new(None, Trigger::Span(name), from, time))
            }
            MarkKind::Event(_) | MarkKind::Loss => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each mark is the millisecond of its arrival, its own, and `E`, `!` or a span's name.
    fn alarms(pattern: &str, marks: &[(u64, u64, &str)]) -> Vec<String> {
        let at = |millis| MonoTime(Duration::from_millis(millis));
        let mut watch = SpanWatch::new(Some(pattern.parse().unwrap()), Duration::from_millis(50));
        let kind = |text: &str| match text {
            "E" => MarkKind::End,
            "!" => MarkKind::Loss,
            name => MarkKind::Begin { name: name.into() },
        };
        let look = |now: u64| {
            let arrived = marks.iter().filter(|mark| mark.0 == now);
            watch.take(arrived.map(|mark| (at(mark.1), Pid(7), kind(mark.2))), at(now))
        };
        let show = |alarm: Alarm| {
            format!("{:?} {} {}", alarm.trigger, alarm.lost.as_millis(), alarm.is_over)
        };
        (0..9000).step_by(250).flat_map(look).map(show).collect()
    }

    #[test]
    fn a_long_span_is_an_alarm_though_its_ends_arrive_in_the_wrong_order() {
        let marks = [
            (250, 10, "get"),
            (250, 59, "E"),
            (250, 200, "E"),
            (750, 100, "get"),
            (1000, 800, "put"),
            (1000, 900, "E"),
        ];
        assert_eq!(alarms("GET", &marks), ["Span(\"get\") 100 true"]);
    }

    #[test]
    fn one_that_does_not_end_is_too_unless_its_end_may_be_lost() {
        assert_eq!(alarms("*", &[(250, 50, "get")]), ["Span(\"get\") 5200 false"]);
        assert_eq!(alarms("*", &[(250, 50, "get"), (500, 400, "!")]), [""; 0]);
        assert_eq!(alarms("*", &[(250, 60, "E"), (2000, 50, "get")]), [""; 0]);
    }
}
