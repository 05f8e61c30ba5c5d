//! Gathers the stacks of sleeping VMM threads, and puts their times on the recording's clock.

use std::collections::BTreeMap;

use anyhow::Result;
use foldhash::HashMap;
use tracer_common::stacks::Sleep;

use crate::base::clock::Clock;
use crate::base::ids::Pid;
use crate::base::time::Anchor;
use crate::format::private::stacks::{SleepStacks, StackFrame, ThreadStacks};
use crate::format::private::vms::HostVms;
use crate::kernel::stacks::{SHORTEST_SLEEP, SleepWatch};
use crate::kernel::{clock, kvm};

/// How many changes of a thread's stack are kept, for all threads together.
const MOST_CHANGES: usize = 500_000;
/// Further stacks count as unknown.
const MOST_STACKS: usize = 16_384;
/// The two clocks are compared this often, in nanoseconds.
const ANCHOR_PERIOD: u64 = 1_000_000_000;

pub(super) struct StackInventory {
    watch: SleepWatch,
    clock: clock::Reader,
    anchors: Vec<Anchor>,
    seen: SeenStacks,
}

/// Times are of `CLOCK_MONOTONIC`.
#[derive(Default)]
struct SeenStacks {
    positions: HashMap<Vec<StackFrame>, u32>,
    changes: BTreeMap<Pid, Vec<(u64, Option<u32>)>>,
    count: usize,
    /// When the first sleep began for which there was no room.
    full_since: Option<u64>,
}

impl StackInventory {
    pub(super) fn start(vms: &HostVms, clock: &Clock) -> Result<Self> {
        let (watch, mut clock) = (SleepWatch::start()?, clock::Reader::open(clock)?);
        let mut seen = SeenStacks::default();
        for vm in &vms.vms {
            for (thread, _) in vm.threads() {
                let functions = kvm::sleeping_stack(thread).into_iter();
                seen.add(thread, 0, functions.map(StackFrame::Function).collect());
            }
        }
        Ok(Self { watch, anchors: vec![clock.anchor()?], clock, seen })
    }

    pub(super) fn drain(&mut self) {
        self.watch.drain().iter().for_each(|sleep| self.seen.add_sleep(sleep));
        let is_due = |now: &Anchor| {
            self.anchors.last().is_none_or(|last| now.mono - last.mono >= ANCHOR_PERIOD)
        };
        let due = self.clock.anchor().ok().filter(is_due);
        self.anchors.extend(due);
    }

    pub(super) fn finish(mut self) -> SleepStacks {
        self.anchors.extend(self.clock.anchor());
        let last = self.watch.finish();
        last.sleeps.iter().for_each(|sleep| self.seen.add_sleep(sleep));
        if last.has_missed_threads {
            // Such a thread's stack at the start would pass for that of all its sleeps.
            self.seen.changes.retain(|_, changes| changes.iter().any(|&(time, _)| time > 0));
        }
        self.seen.stored(&self.anchors)
    }
}

impl SeenStacks {
    fn add_sleep(&mut self, sleep: &Sleep) {
        let thread = Pid(sleep.tid as i32);
        if sleep.dropped_since != 0 {
            self.add(thread, sleep.dropped_since, Vec::new());
        }
        if sleep.since != 0 {
            let addresses = sleep.frames.iter().copied().take_while(|&address| address != 0);
            self.add(thread, sleep.since, addresses.map(StackFrame::ReturnAddress).collect());
        }
    }

    /// An empty stack is an unknown one.
    fn add(&mut self, thread: Pid, since: u64, stack: Vec<StackFrame>) {
        if self.count >= MOST_CHANGES {
            self.full_since = Some(self.full_since.map_or(since, |first| first.min(since)));
            return;
        }
        let (next, mut position) = (self.positions.len(), self.positions.get(&stack).copied());
        if position.is_none() && !stack.is_empty() && next < MOST_STACKS {
            position = Some(*self.positions.entry(stack).or_insert(next as u32));
        }
        self.changes.entry(thread).or_default().push((since, position));
        self.count += 1;
    }

    fn stored(self, anchors: &[Anchor]) -> SleepStacks {
        let mut stacks: Vec<_> = self.positions.into_iter().collect();
        stacks.sort_by_key(|&(_, position)| position);
        let of_thread = |(tid, mut changes): (Pid, Vec<(u64, Option<u32>)>)| {
            if let Some(full_since) = self.full_since {
                changes.retain(|&(time, _)| time < full_since);
                changes.push((full_since, None));
            }
            changes.sort_unstable();
            let convert = |(time, stack)| (Anchor::on_trace_clock(anchors, time), stack);
            ThreadStacks { tid, changes: changes.into_iter().map(convert).collect() }
        };
        SleepStacks {
            shortest_ns: SHORTEST_SLEEP.as_nanos() as u64,
            stacks: stacks.into_iter().map(|(stack, _)| stack).collect(),
            places: Vec::new(),
            threads: self.changes.into_iter().map(of_thread).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::base::time::{Bracket, Timestamp};

    #[test]
    fn sleeps_get_the_trace_clock_and_a_dropped_one_is_unknown() {
        let sleep = |since, dropped_since, address| {
            let mut sleep = Sleep { tid: 7, since, dropped_since, ..Sleep::zeroed() };
            sleep.frames[0] = address;
            sleep
        };
        let mut seen = SeenStacks::default();
        seen.add(Pid(7), 0, vec![StackFrame::Function("schedule".into())]);
        // Each CPU has a ring of its own, so a thread's sleeps come in any order.
        [sleep(180, 150, 0xa), sleep(110, 0, 0xa), sleep(0, 190, 0xb)]
            .iter()
            .for_each(|one| seen.add_sleep(one));
        let anchor = |mono, cycles| Anchor { mono, clock: Bracket::at(Timestamp(cycles)) };
        let stored = seen.stored(&[anchor(100, 5000), anchor(200, 5300)]);
        assert_eq!(stored.stacks[1..], [vec![StackFrame::ReturnAddress(0xa)]]);
        let changes: Vec<_> =
            stored.threads[0].changes.iter().map(|&(time, stack)| (time.0, stack)).collect();
        assert_eq!(
            changes,
            [(0, Some(0)), (5030, Some(1)), (5150, None), (5240, Some(1)), (5270, None)]
        );
    }
}
