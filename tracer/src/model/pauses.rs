//! Finds the times when a VMM or a freezer held a VM.
//!
//! No event says so. What shows is a signal that calls a vCPU out of KVM, after which all vCPUs of
//! the VM sleep at once, and none of them in a halt. Whether a sleep was a halt shows only after it,
//! from `kvm_vcpu_wakeup`, so this takes a pass of its own.

use foldhash::HashMap;

use super::Scope;
use super::facts::{Decoder, Fact, Leaving};
use super::names::Reasons;
use super::roster::{Roster, Vm};
use crate::base::ids::{Pid, VmIndex};
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::KnownEvent;
use crate::timeline::{Event, Outlook};

/// A VMM calls its vCPUs out for a moment for many reasons. Only this long counts as a pause.
pub(super) const SHORTEST: Nanos = Nanos::millis(10);

/// What says that a vCPU was called out of KVM since it last entered its guest.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Call {
    #[default]
    None,
    /// It left its guest for an interrupt, or its halt ended, and it did not go back in. This counts
    /// only in a file without `kvm_userspace_exit`.
    Likely,
    Certain,
}

/// A time in which a vCPU neither ran nor was halted.
#[derive(Clone, Copy, Debug)]
struct Span {
    from: Ticks,
    to: Ticks,
    call: Call,
}

/// One vCPU thread, through the pass.
#[derive(Debug, Default)]
struct Course {
    has_events: bool,
    call: Call,
    /// Its latest exit is a halt, or is not known.
    may_halt: bool,
    sleep: Option<Span>,
    /// It went off its CPU as if it were runnable. Only a wake-up proves that it was frozen.
    has_yielded: bool,
    /// Sleeps that may yet turn out to be part of a halt.
    unsettled: Vec<Span>,
    spans: Vec<Span>,
}

impl Course {
    /// Takes in a wake-up, or a switch to it.
    fn wake(&mut self, now: Ticks, woken: bool) {
        if let Some(sleep) = self.sleep.take().filter(|_| woken || !self.has_yielded)
            && Nanos::between(sleep.from, now) >= SHORTEST
        {
            self.unsettled.push(Span { to: now, ..sleep });
        }
    }

    fn settle(&mut self, knows_halts: bool) {
        let sleeps = self.unsettled.drain(..);
        self.spans.extend(sleeps.filter(|_| knows_halts || !self.may_halt));
    }

    fn leave(&mut self, now: Ticks, leaving: Leaving) {
        // Only a frozen vCPU sleeps uninterruptibly in a pause. Many that are blocked do.
        let is_sure =
            self.call == Call::Certain || leaving == Leaving::Asleep { interruptible: true };
        let span =
            Span { from: now, to: Ticks::MAX, call: if is_sure { self.call } else { Call::None } };
        self.has_yielded = leaving == Leaving::Yielded;
        self.sleep = match leaving {
            Leaving::Preempted | Leaving::Dead => None,
            _ => Some(span),
        };
        if leaving == Leaving::Dead {
            self.spans.push(Span { call: Call::None, ..span });
        }
    }
}

/// The pauses of each vCPU thread, in order.
#[derive(Debug, Default)]
pub(super) struct Pauses(HashMap<Pid, Vec<(Ticks, Ticks)>>);

impl Pauses {
    pub(super) fn find(scope: &Scope<'_>) -> Self {
        let host = scope.host_file();
        let mut search = Search {
            roster: scope.roster.clone(),
            decoder: Decoder::new(host),
            reasons: Reasons::default(),
            courses: HashMap::default(),
            has_lost: false,
        };
        let mut events = host.events();
        while let Some(event) = events.next_until(Ticks::MAX) {
            if search.decoder.accepts(&event) {
                search.take(&event);
            }
        }
        search.finish()
    }

    /// The pauses of a thread that end after `time`.
    pub(super) fn after(&self, thread: Pid, time: Ticks) -> &[(Ticks, Ticks)] {
        let all = self.0.get(&thread).map_or(&[][..], Vec::as_slice);
        &all[all.partition_point(|&(_, to)| to <= time)..]
    }
}

struct Search {
    roster: Roster,
    decoder: Decoder,
    reasons: Reasons,
    courses: HashMap<Pid, Course>,
    has_lost: bool,
}

impl Search {
    /// A vCPU's course. Before its first event, it has slept.
    fn course(&mut self, thread: Pid) -> Option<&mut Course> {
        let was_paused = self.roster.vm_of(self.roster.find(thread)?).map(|vm| vm.paused_at_start);
        let course = self.courses.entry(thread).or_default();
        if !std::mem::replace(&mut course.has_events, true) {
            course.may_halt = true;
            course.call = if was_paused == Some(true) { Call::Certain } else { Call::None };
            course.sleep = Some(Span { from: Ticks(0), to: Ticks::MAX, call: course.call });
            if self.has_lost {
                (course.call, course.sleep) = (Call::None, None);
            }
        }
        Some(course)
    }

    fn take(&mut self, event: &Event<'_>) {
        let (now, fact) = (event.time(), self.decoder.decode(event));
        if event.lost().is_some() {
            self.lose();
        }
        let knows_halts = self.decoder.has_seen(KnownEvent::HaltEnd);
        match fact {
            Fact::Switch { prev, leaving, next } => {
                self.course(prev.pid).into_iter().for_each(|course| course.leave(now, leaving));
                self.course(next.pid).into_iter().for_each(|course| course.wake(now, false));
            }
            Fact::Wake { pid, is_new, .. } => {
                if let Some(course) = self.course(pid) {
                    course.wake(now, true);
                    if is_new {
                        course.unsettled.clear();
                    }
                }
            }
            Fact::Birth { pid, .. } => {
                if let Some(course) = self.course(pid) {
                    course.sleep = None;
                    course.spans.push(Span { from: Ticks(0), to: now, call: Call::None });
                }
            }
            Fact::Entry { .. }
            | Fact::Exit { .. }
            | Fact::HaltEnd { .. }
            | Fact::UserspaceExit { .. } => self.kvm_event(event, fact, knows_halts),
            _ => {}
        }
        if event.outlook() == Outlook::Loss {
            self.lose();
        }
    }

    fn kvm_event(&mut self, event: &Event<'_>, fact: Fact<'_>, knows_halts: bool) {
        self.roster.enrol(event.pid());
        let reason = match fact {
            Fact::Exit { code, .. } => Some(self.reasons.learn(code, event)),
            _ => None,
        };
        let Some(course) = self.course(event.pid()) else { return };
        course.sleep = None;
        if let Fact::HaltEnd { length } = fact {
            let began = event.time().minus(length);
            course.unsettled.retain(|sleep| sleep.from.0.midpoint(sleep.to.0) < began.0);
            // A halt that began before the recording covers the sleep that did.
            course.unsettled.retain(|sleep| sleep.from > Ticks(0) || sleep.to <= began);
        }
        course.settle(knows_halts);
        course.call = match fact {
            Fact::UserspaceExit { called_out: true } => Call::Certain,
            Fact::HaltEnd { .. } => Call::Likely,
            _ if reason.is_some_and(|reason| reason.is_interrupt) => Call::Likely,
            _ => Call::None,
        };
        course.may_halt = reason.map_or(course.may_halt, |reason| reason.is_halt);
    }

    /// The event that would settle a sleep may be among the lost ones.
    #[cold]
    fn lose(&mut self) {
        self.has_lost = true;
        for course in self.courses.values_mut() {
            (course.call, course.sleep) = (Call::None, None);
            course.unsettled.clear();
        }
    }

    fn finish(mut self) -> Pauses {
        let least = if self.decoder.has_seen(KnownEvent::UserspaceExit) {
            Call::Certain
        } else {
            Call::Likely
        };
        let knows_halts = self.decoder.has_seen(KnownEvent::HaltEnd);
        let mut vms = HashMap::<Option<VmIndex>, Vec<(Pid, Vec<Span>)>>::default();
        for vcpu in self.roster.all() {
            let (thread, vm) = (self.roster[vcpu].thread, self.roster[vcpu].vm);
            let is = |what: fn(&Vm) -> bool| self.roster.vm_of(vcpu).is_some_and(what);
            let (at_start, at_end) = (is(|vm| vm.paused_at_start), is(|vm| vm.paused_at_end));
            let is_silent = !self.courses.contains_key(&thread);
            let Some(course) = self.course(thread) else { continue };
            course.settle(knows_halts);
            if let Some(sleep) = course.sleep {
                if at_end || at_start && is_silent {
                    course.spans.push(Span { call: Call::Certain, ..sleep });
                } else if !course.may_halt && !course.has_yielded {
                    course.spans.push(sleep);
                }
            }
            // If the vCPUs of all unknown VMs are held at once, each of those VMs is.
            vms.entry(vm).or_default().push((thread, std::mem::take(&mut course.spans)));
        }
        Pauses(vms.into_values().flat_map(|vcpus| held_together(vcpus, least)).collect())
    }
}

/// The pauses of each vCPU of one VM. `least` is the call that counts.
fn held_together(
    mut vcpus: Vec<(Pid, Vec<Span>)>,
    least: Call,
) -> impl Iterator<Item = (Pid, Vec<(Ticks, Ticks)>)> {
    vcpus.iter_mut().for_each(|(_, spans)| spans.sort_by_key(|span| span.from));
    let mut pauses = vec![Vec::<(Ticks, Ticks)>::new(); vcpus.len()];
    let mut positions = vec![0; vcpus.len()];
    loop {
        let spans = vcpus.iter().zip(&positions).map(|((_, spans), &at)| spans.get(at).copied());
        let Some(spans) = spans.collect::<Option<Vec<Span>>>() else { break };
        let Some(first_to_end) = (0..spans.len()).min_by_key(|&at| spans[at].to) else { break };
        let from = spans.iter().map(|span| span.from).max().unwrap_or_default();
        let to = spans[first_to_end].to;
        if Nanos::between(from, to) >= SHORTEST && spans.iter().any(|span| span.call >= least) {
            for (own, span) in pauses.iter_mut().zip(&spans) {
                // One that was not called out was blocked anyway, before and after.
                let pause = if span.call >= least { (span.from, span.to) } else { (from, to) };
                if own.last().is_none_or(|last| last.1 <= pause.0) {
                    own.push(pause);
                }
            }
        }
        positions[first_to_end] += 1;
    }
    vcpus.into_iter().map(|(thread, _)| thread).zip(pauses)
}
