//! Gathers alarms into cases, and decides which are saved and when. Alarms and time go in.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::base::ids::Pid;
use crate::kernel::kvm::{MonoTime, VmKey};

/// A VM's alarms that are no further apart than this are one case.
const JOINED_WITHIN: Duration = Duration::from_millis(500);
/// A case that goes on is saved after this long.
pub(super) const LONGEST_CASE: Duration = Duration::from_secs(4);
/// A VM whose stalls never let up is left alone for this long, and then for twice as long each time.
const FIRST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(600);
const MINUTE: Duration = Duration::from_secs(60);

/// Of several in one case, the last of these counts.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Trigger {
    Backend,
    Event(String),
    Span(String),
    Vcpu,
    Signal,
}

/// Why a case is not saved.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Skip {
    Rate,
    Repeat,
    Busy,
    Disk,
    Harmless,
}

/// What an alarm says, and what all of a case's say together.
#[derive(Clone, Debug)]
pub(super) struct Alarm {
    /// `None` for all VMs.
    pub(super) vm: Option<VmKey>,
    pub(super) trigger: Trigger,
    pub(super) from: MonoTime,
    pub(super) to: MonoTime,
    /// The most that one thread or span lost.
    pub(super) lost: Duration,
    pub(super) is_over: bool,
    /// Whether it could be no more than a VM that is being shut down.
    pub(super) may_be_shutdown: bool,
    /// The end of each stall of a vCPU, by its thread and its start.
    pub(super) vcpu_stalls: BTreeMap<(Pid, MonoTime), MonoTime>,
}

impl Alarm {
    pub(super) fn new(vm: Option<VmKey>, trigger: Trigger, from: MonoTime, to: MonoTime) -> Self {
        let (lost, vcpu_stalls) = (to.since(from), BTreeMap::new());
        Self { vm, trigger, from, to, lost, is_over: true, may_be_shutdown: false, vcpu_stalls }
    }

    /// When it happened: as a stall began, or as a signal came.
    pub(super) fn time(&self) -> MonoTime {
        if self.trigger == Trigger::Signal { self.to } else { self.from }
    }

    fn is_near(&self, other: &Self) -> bool {
        self.vm == other.vm
            && self.from <= other.to.plus(JOINED_WITHIN)
            && other.from <= self.to.plus(JOINED_WITHIN)
    }

    fn add(&mut self, other: Self) {
        if other.to >= self.to {
            self.is_over = other.is_over && (self.is_over || other.to > self.to);
        }
        (self.from, self.to) = (self.from.min(other.from), self.to.max(other.to));
        self.lost = self.lost.max(other.lost);
        self.may_be_shutdown &= other.may_be_shutdown;
        self.vcpu_stalls.extend(other.vcpu_stalls);
        self.trigger = other.trigger.max(self.trigger.clone());
    }

    /// Whether its file must be about it alone.
    fn stands_alone(&self) -> bool {
        matches!(self.trigger, Trigger::Signal | Trigger::Span(_))
    }
}

struct Case {
    alarm: Alarm,
    skip: Option<Skip>,
    /// Its alarms follow those of the VM's last case without a break.
    goes_on: bool,
}

/// A VM's latest case.
struct Closed {
    trigger: Trigger,
    to: MonoTime,
    saved: Option<MonoTime>,
    rest: Duration,
}

pub(super) struct Triage {
    most_per_minute: usize,
    /// How long after a case's end its events are still gathered.
    after: Duration,
    open: Vec<Case>,
    closed: BTreeMap<VmKey, Closed>,
    /// When each file of the last minute was saved.
    saved: VecDeque<MonoTime>,
}

/// The cases that have been closed.
#[derive(Default)]
pub(super) struct Verdicts {
    /// For each file, its cases.
    pub(super) files: Vec<Vec<Alarm>>,
    pub(super) skipped: Vec<Skip>,
}

impl Triage {
    /// `delay` is how late the last events of a case can arrive.
    pub(super) fn new(most_per_minute: usize, delay: Duration) -> Self {
        let (open, closed, saved) = Default::default();
        Self { most_per_minute, after: JOINED_WITHIN + delay, open, closed, saved }
    }

    /// Returns whether this opens a case that is to be saved.
    pub(super) fn take(&mut self, alarm: Alarm, now: MonoTime) -> bool {
        let last = alarm.vm.and_then(|vm| self.closed.get(&vm));
        // One stall is one incident, however long it lasts.
        if last.is_some_and(|last| alarm.from < last.to && alarm.trigger <= last.trigger) {
            return false;
        }
        if let Some(case) = self.open.iter_mut().find(|case| case.alarm.is_near(&alarm)) {
            case.alarm.add(alarm);
            return false;
        }
        let unbroken = last.filter(|last| {
            alarm.from <= last.to.plus(JOINED_WITHIN) && alarm.trigger <= last.trigger
        });
        let rests = |last: &Closed| last.saved.is_some_and(|saved| now.since(saved) < last.rest);
        let skip = match unbroken {
            Some(last) if rests(last) => Some(Skip::Repeat),
            _ => (!self.is_within_rate(&alarm, now)).then_some(Skip::Rate),
        };
        self.open.push(Case { alarm, skip, goes_on: unbroken.is_some() });
        skip.is_none()
    }

    /// One sick VM leaves some of the minute to the others, and threads of VMMs leave half to vCPUs.
    fn is_within_rate(&self, alarm: &Alarm, now: MonoTime) -> bool {
        let is_recent = |time: MonoTime| now.since(time) < MINUTE;
        let last = alarm.vm.and_then(|vm| self.closed.get(&vm)?.saved);
        let most = match alarm.trigger {
            Trigger::Signal => return true,
            Trigger::Backend => self.most_per_minute.div_ceil(2),
            _ if last.is_some_and(is_recent) => self.most_per_minute - self.most_per_minute / 5,
            _ => self.most_per_minute,
        };
        self.saved.iter().filter(|&&time| is_recent(time)).count() < most
    }

    /// The start of the earliest case that is to be saved.
    pub(super) fn needed_from(&self) -> Option<MonoTime> {
        self.open.iter().filter(|case| case.skip.is_none()).map(|case| case.alarm.from).min()
    }

    /// Closes the cases that are due, or with `all` every one.
    pub(super) fn close(&mut self, now: MonoTime, all: bool) -> Verdicts {
        let is_due = |case: &Case| {
            let Alarm { from, to, .. } = case.alarm;
            let is_cut = now.since(from) >= LONGEST_CASE && now.since(to) < JOINED_WITHIN;
            all || now.since(to) >= self.after || is_cut && case.alarm.trigger != Trigger::Signal
        };
        let (due, rest): (Vec<_>, _) = std::mem::take(&mut self.open).into_iter().partition(is_due);
        self.open = rest;
        self.saved.retain(|&time| now.since(time) < MINUTE);
        self.closed.retain(|_, last| now.since(last.to) < LONGEST_REST);

        let mut verdicts = Verdicts::default();
        for Case { alarm, mut skip, goes_on } in due {
            let process = |alarm: &Alarm| alarm.vm.map(|vm| vm.process);
            let fits = |other: &Alarm| !other.stands_alone() && process(other) != process(&alarm);
            let shared = verdicts
                .files
                .iter()
                .position(|file| !alarm.stands_alone() && file.iter().all(fits));
            if shared.is_none() && !self.is_within_rate(&alarm, now) {
                skip = skip.or(Some(Skip::Rate));
            }
            self.remember(&alarm, skip.is_none().then_some(now), goes_on);
            match (skip, shared) {
                (Some(skip), _) => verdicts.skipped.push(skip),
                (None, Some(file)) => verdicts.files[file].push(alarm),
                (None, None) => {
                    self.saved.push_back(now);
                    verdicts.files.push(vec![alarm]);
                }
            }
        }
        verdicts
    }

    fn remember(&mut self, alarm: &Alarm, saved: Option<MonoTime>, goes_on: bool) {
        let Some(vm) = alarm.vm else { return };
        let last = self.closed.remove(&vm);
        let rest = match &last {
            Some(last) if goes_on && saved.is_some() => (last.rest * 2).min(LONGEST_REST),
            Some(last) if goes_on => last.rest,
            _ => FIRST_REST,
        };
        let saved = saved.or(last.and_then(|last| last.saved));
        self.closed
            .insert(vm, Closed { trigger: alarm.trigger.clone(), to: alarm.to, saved, rest });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::kvm::{Process, VmObject};

    fn at(millis: u64) -> MonoTime {
        MonoTime(Duration::from_millis(1_000_000 + millis))
    }

    /// Plays stalls, each of a VM from one millisecond to another, with a look each quarter of a
    /// second. Gives the files, and what was skipped.
    fn play(most_per_minute: usize, stalls: &[(i32, u64, u64)]) -> (Vec<String>, Vec<Skip>) {
        let (mut triage, mut files, mut skipped) =
            (Triage::new(most_per_minute, Duration::ZERO), Vec::new(), Vec::new());
        for now in (0..200_000).step_by(250) {
            for &(pid, from, to) in
                stalls.iter().filter(|(_, from, to)| from + 50 <= now && now < to + 250)
            {
                let vm =
                    VmKey { process: Process { pid: Pid(pid), started: 0 }, object: VmObject(0) };
                triage
                    .take(Alarm::new(Some(vm), Trigger::Vcpu, at(from), at(to.min(now))), at(now));
            }
            let verdicts = triage.close(at(now), false);
            let show = |alarm: &Alarm| {
                let [from, to] = [alarm.from, alarm.to].map(|time| time.since(at(0)).as_millis());
                format!("{}:{from}-{to}", alarm.vm.unwrap().process.pid)
            };
            files.extend(
                verdicts
                    .files
                    .iter()
                    .map(|file| file.iter().map(show).collect::<Vec<_>>().join(" ")),
            );
            skipped.extend(verdicts.skipped);
        }
        (files, skipped)
    }

    #[test]
    fn near_stalls_are_one_case_and_vms_that_stall_together_share_a_file() {
        let (files, skipped) =
            play(30, &[(1, 100, 200), (1, 600, 700), (2, 610, 710), (1, 1500, 1600)]);
        assert_eq!(
            (files, skipped),
            (vec!["1:100-700 2:610-710".into(), "1:1500-1600".into()], vec![])
        );
    }

    #[test]
    fn a_stall_that_does_not_end_is_saved_once_and_hides_no_later_one() {
        let (files, skipped) = play(30, &[(1, 0, 150_000), (1, 60_000, 60_100)]);
        assert_eq!((files, skipped), (vec!["1:0-4000".into(), "1:60000-60100".into()], vec![]));
    }

    #[test]
    fn stalls_that_never_let_up_are_saved_ever_more_rarely() {
        let mut stalls: Vec<_> =
            (0..1200).map(|period| (1, period * 100, period * 100 + 70)).collect();
        stalls.push((1, 122_000, 122_100));
        let (files, skipped) = play(30, &stalls);
        assert_eq!((files.len(), files[4].as_str()), (5, "1:122000-122100"), "{files:?}");
        assert!(skipped.len() > 20 && skipped.iter().all(|&skip| skip == Skip::Repeat));
    }

    #[test]
    fn a_sick_vm_leaves_some_of_the_rate_to_the_others() {
        let mut stalls: Vec<_> = (0..30).map(|turn| (1, turn * 2000, turn * 2000 + 100)).collect();
        stalls.push((2, 51_000, 51_100));
        let (files, skipped) = play(10, &stalls);
        assert_eq!((files.len(), files[8].as_str()), (9, "2:51000-51100"));
        assert_eq!(skipped, [Skip::Rate; 22]);
    }
}
