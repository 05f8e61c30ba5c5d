//! Finds the times when a VMM or a freezer held a VM.
//!
//! No event says so. What shows is a signal that kicks a vCPU out of KVM, after which all vCPUs of
//! the VM sleep at once, and none of them in a halt. Whether a sleep was a halt shows only after it,
//! from `kvm_vcpu_wakeup`, so this takes a pass of its own. A file of `tracer watch` has neither
//! event, and says where each sleep was.

use foldhash::HashMap;

use super::AnalysisScope;
use super::decode::{Decoded, Decoder, Leaving};
use super::names::ExitReasons;
use super::shortcut::Shortcut;
use super::stacks::Stacks;
use super::threads::{ThreadSpan, ThreadState};
use super::vcpu_table::{KnownVm, VcpuTable};
use crate::base::ids::{Pid, VmIndex};
use crate::base::time::{Nanos, Ticks};
use crate::format::catalog::KnownEvent;
use crate::format::private::stacks::SleepPlace;
use crate::timeline::{Event, NextInLane};

/// A VMM kicks its vCPUs out for a moment for many reasons. Only this long counts as a pause.
pub(super) const SHORTEST: Nanos = Nanos::millis(10);

/// Whether a signal has kicked a vCPU out of KVM since it last entered its guest.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Kick {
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
    kick: Kick,
}

/// One vCPU thread, through the pass.
#[derive(Debug, Default)]
struct SleepHistory {
    has_events: bool,
    kick: Kick,
    /// Its latest exit is a halt, or is not known.
    may_halt: bool,
    sleep: Option<Span>,
    /// It went off its CPU as if it were runnable. Only a wake-up proves that it was frozen.
    has_yielded: bool,
    /// Sleeps that may yet turn out to be part of a halt.
    unsettled: Vec<Span>,
    spans: Vec<Span>,
}

impl SleepHistory {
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

    /// Settles all its sleeps by their places. One that has not ended goes on until `end`.
    fn settle_by_place(&mut self, thread: Pid, stacks: &Stacks, end: Ticks) {
        let open = self.sleep.take().filter(|_| !self.has_yielded);
        for sleep in self.unsettled.drain(..).chain(open) {
            let span = ThreadSpan { from: sleep.from, to: sleep.to, state: ThreadState::Unknown };
            match stacks.of_sleep(thread, &span, end).and_then(|stack| stacks.place(stack)) {
                None | Some(SleepPlace::Halt) => {}
                Some(SleepPlace::Kicked) => self.spans.push(Span { kick: Kick::Certain, ..sleep }),
                Some(_) => self.spans.push(Span { kick: Kick::None, ..sleep }),
            }
        }
    }

    fn leave(&mut self, now: Ticks, leaving: Leaving) {
        // Only a frozen vCPU sleeps uninterruptibly in a pause. Many that are blocked do.
        let is_sure =
            self.kick == Kick::Certain || leaving == Leaving::Asleep { interruptible: true };
        let span =
            Span { from: now, to: Ticks::MAX, kick: if is_sure { self.kick } else { Kick::None } };
        self.has_yielded = leaving == Leaving::Yielded;
        self.sleep = match leaving {
            Leaving::Preempted | Leaving::Dead => None,
            _ => Some(span),
        };
        if leaving == Leaving::Dead {
            self.spans.push(Span { kick: Kick::None, ..span });
        }
    }
}

/// The pauses of each vCPU thread, in order.
#[derive(Debug, Default)]
pub(super) struct Pauses(HashMap<Pid, Vec<(Ticks, Ticks)>>);

impl Pauses {
    pub(super) fn find<'a>(scope: &AnalysisScope<'a>, shortcut: Option<&Shortcut<'a>>) -> Self {
        let host = scope.host_file();
        let mut search = PauseSearch {
            vcpu_table: scope.vcpu_table.clone(),
            decoder: Decoder::new(host),
            reasons: ExitReasons::default(),
            histories: HashMap::default(),
            has_lost: false,
        };
        let events = shortcut.and_then(|it| it.events(scope, |machine| machine == scope.host));
        let (mut events, mut end) = (events.unwrap_or_else(|| host.events()), Ticks(0));
        while let Some(event) = events.next_until(Ticks::MAX) {
            if search.decoder.accepts(&event) {
                search.take(&event);
                end = event.time();
            }
        }
        if scope.incident.is_some() {
            let stacks = Stacks::of(host);
            for (&thread, history) in &mut search.histories {
                history.settle_by_place(thread, &stacks, end);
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

struct PauseSearch {
    vcpu_table: VcpuTable,
    decoder: Decoder,
    reasons: ExitReasons,
    histories: HashMap<Pid, SleepHistory>,
    has_lost: bool,
}

impl PauseSearch {
    /// The history of a vCPU's thread. It counts as asleep until its first event.
    fn history(&mut self, thread: Pid) -> Option<&mut SleepHistory> {
        let was_paused =
            self.vcpu_table.vm_of(self.vcpu_table.find(thread)?).map(|vm| vm.paused_at_start);
        let history = self.histories.entry(thread).or_default();
        if !std::mem::replace(&mut history.has_events, true) {
            history.may_halt = true;
            history.kick = if was_paused == Some(true) { Kick::Certain } else { Kick::None };
            history.sleep = Some(Span { from: Ticks(0), to: Ticks::MAX, kick: history.kick });
            if self.has_lost {
                (history.kick, history.sleep) = (Kick::None, None);
            }
        }
        Some(history)
    }

    fn take(&mut self, event: &Event<'_>) {
        let (now, decoded) = (event.time(), self.decoder.decode(event));
        if event.lost().is_some() {
            self.lose();
        }
        let knows_halts = self.decoder.has_seen(KnownEvent::HaltEnd);
        match decoded {
            Decoded::Switch { prev, leaving, next } => {
                if let Some(history) = self.history(prev.pid) {
                    history.leave(now, leaving);
                }
                if let Some(history) = self.history(next.pid) {
                    history.wake(now, false);
                }
            }
            Decoded::Wake { pid, is_new, .. } => {
                if let Some(history) = self.history(pid) {
                    history.wake(now, true);
                    if is_new {
                        history.unsettled.clear();
                    }
                }
            }
            Decoded::Birth { pid, .. } => {
                if let Some(history) = self.history(pid) {
                    history.sleep = None;
                    history.spans.push(Span { from: Ticks(0), to: now, kick: Kick::None });
                }
            }
            Decoded::Entry { .. }
            | Decoded::Exit { .. }
            | Decoded::HaltEnd { .. }
            | Decoded::UserspaceExit { .. } => self.kvm_event(event, decoded, knows_halts),
            _ => {}
        }
        if event.next_in_lane() == NextInLane::Loss {
            self.lose();
        }
    }

    fn kvm_event(&mut self, event: &Event<'_>, decoded: Decoded<'_>, knows_halts: bool) {
        self.vcpu_table.find_or_add(event.pid());
        let reason = match decoded {
            Decoded::Exit { code, .. } => Some(self.reasons.learn(code, event)),
            _ => None,
        };
        let Some(history) = self.history(event.pid()) else { return };
        history.sleep = None;
        if let Decoded::HaltEnd { length } = decoded {
            let began = event.time().minus(length);
            history.unsettled.retain(|sleep| sleep.from.0.midpoint(sleep.to.0) < began.0);
            // A halt that began before the recording covers the sleep that did.
            history.unsettled.retain(|sleep| sleep.from > Ticks(0) || sleep.to <= began);
        }
        history.settle(knows_halts);
        history.kick = match decoded {
            Decoded::UserspaceExit { kicked: true } => Kick::Certain,
            Decoded::HaltEnd { .. } => Kick::Likely,
            _ if reason.is_some_and(|reason| reason.is_interrupt) => Kick::Likely,
            _ => Kick::None,
        };
        if let Some(reason) = reason {
            history.may_halt = reason.is_halt;
        }
    }

    /// The event that would settle a sleep may be among the lost ones.
    #[cold]
    fn lose(&mut self) {
        self.has_lost = true;
        for history in self.histories.values_mut() {
            (history.kick, history.sleep) = (Kick::None, None);
            history.unsettled.clear();
        }
    }

    fn finish(mut self) -> Pauses {
        let least = if self.decoder.has_seen(KnownEvent::UserspaceExit) {
            Kick::Certain
        } else {
            Kick::Likely
        };
        let knows_halts = self.decoder.has_seen(KnownEvent::HaltEnd);
        let mut vms = HashMap::<Option<VmIndex>, Vec<(Pid, Vec<Span>)>>::default();
        for vcpu in self.vcpu_table.all() {
            let (thread, vm) = (self.vcpu_table[vcpu].thread, self.vcpu_table[vcpu].vm);
            let is = |what: fn(&KnownVm) -> bool| self.vcpu_table.vm_of(vcpu).is_some_and(what);
            let (at_start, at_end) = (is(|vm| vm.paused_at_start), is(|vm| vm.paused_at_end));
            let is_silent = !self.histories.contains_key(&thread);
            let Some(history) = self.history(thread) else { continue };
            history.settle(knows_halts);
            if let Some(sleep) = history.sleep {
                if at_end || at_start && is_silent {
                    history.spans.push(Span { kick: Kick::Certain, ..sleep });
                } else if !history.may_halt && !history.has_yielded {
                    history.spans.push(sleep);
                }
            }
            // If the vCPUs of all unknown VMs are held at once, each of those VMs is.
            vms.entry(vm).or_default().push((thread, std::mem::take(&mut history.spans)));
        }
        Pauses(vms.into_values().flat_map(|vcpus| held_together(vcpus, least)).collect())
    }
}

/// The pauses of each vCPU of one VM. A kick counts if it is at least as certain as `least`.
fn held_together(
    mut vcpus: Vec<(Pid, Vec<Span>)>,
    least: Kick,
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
        if Nanos::between(from, to) >= SHORTEST && spans.iter().any(|span| span.kick >= least) {
            for (own, span) in pauses.iter_mut().zip(&spans) {
                // One that was not kicked was blocked anyway, before and after.
                let pause = if span.kick >= least { (span.from, span.to) } else { (from, to) };
                if own.last().is_none_or(|last| last.1 <= pause.0) {
                    own.push(pause);
                }
            }
        }
        positions[first_to_end] += 1;
    }
    vcpus.into_iter().map(|(thread, _)| thread).zip(pauses)
}
