//! Applying a plan to this machine and draining its buffers, for the recorder and the agent alike.
//!
//! A plan is first [`Checked`] against the machine, which changes nothing. Applying it gives a
//! [`Capture`], whose buffers are set up and switched off. Dropping that puts everything back.
//! Until then it can be switched on, switched off and read any number of times.

mod apply;
mod check;
mod hide;
mod hotplug;
mod names;
mod other_vms;
mod probes;
mod reader;
mod ring_size;
mod sink;
mod start;
mod symbols;
mod time;

use std::collections::BTreeSet;
use std::sync::mpsc;

use anyhow::{Context, Result};

pub(crate) use check::{Checked, Purpose};
pub(crate) use names::{TaskNameFeed, merge_names, parse_names};
pub(crate) use reader::{Pace, ReaderPool};
pub(crate) use sink::{Sink, splice_all};
pub(crate) use start::set_up_and_leave;
pub(crate) use symbols::{pack_symbols, packed_symbols, unpack_symbols};
pub(crate) use time::Timing;

use crate::base::ids::{Cpu, Pid};
use crate::container::Follower;
use crate::format::dat::{FileOption, Head};
use crate::kernel::tracefs::{
    Claim, Control, Instance, Journal, NameTable, Settings, Stats, Tracefs,
};
use crate::kernel::{disks, sched, system};
use crate::plan::{EventName, MachinePlan, ReaderPlan};
use check::CheckedBuffer;
use hide::Hidden;
use other_vms::OtherVms;
use reader::ReaderThread;

/// A machine that is set up for tracing. The fields are in the order in which they must go.
pub(crate) struct Capture {
    followers: Vec<Follower>,
    /// The containers that are not followed any more.
    unfollowed: Vec<FileOption>,
    journal: Journal,
    name_table: Option<NameTable>,
    _claims: Vec<Claim>,
    tracefs: Tracefs,
    plan: MachinePlan,
    buffers: Vec<CheckedBuffer>,
    /// Those that are read, online or not.
    cpus: Vec<Cpu>,
    /// Those after them.
    unread: Vec<Cpu>,
    /// The events whose formats [`Self::head`] has handed out.
    described: BTreeSet<EventName>,
    hidden: Hidden,
    other_vms: Option<OtherVms>,
    /// Whether each start and end of a cgroup's throttling is recorded.
    pub(crate) traces_throttling: bool,
    /// What the user should know about the set-up, wherever the user is.
    pub(crate) warnings: Vec<String>,
}

impl Capture {
    fn new(
        tracefs: Tracefs,
        plan: MachinePlan,
        buffers: Vec<CheckedBuffer>,
        claims: Vec<Claim>,
        journal: Journal,
    ) -> Result<Self> {
        let cpus = tracefs.top().cpus()?;
        let (followers, described, warnings) = Default::default();
        Ok(Self {
            followers,
            unfollowed: Vec::new(),
            journal,
            name_table: None,
            _claims: claims,
            tracefs,
            plan,
            buffers,
            cpus,
            unread: Vec::new(),
            described,
            hidden: Hidden::default(),
            other_vms: None,
            traces_throttling: false,
            warnings,
        })
    }

    /// Leaves out the CPUs from `count` up, for which there is no sink.
    pub(crate) fn limit_cpus(&mut self, count: usize) {
        self.unread = self.cpus.split_off(count.min(self.cpus.len()));
    }

    /// The counters of the CPUs that were left out, up to the last that has had any event.
    pub(crate) fn unread_stats(&self) -> Vec<Stats> {
        let Some(buffer) = self.buffers.first() else { return Vec::new() };
        let mut stats: Vec<_> = self.unread.iter().map(|&cpu| buffer.stats(cpu).unread()).collect();
        stats.truncate(stats.iter().rposition(|stats| stats.lost() > 0).map_or(0, |last| last + 1));
        stats
    }

    pub(crate) fn instances(&self) -> impl Iterator<Item = &Instance> {
        self.buffers.iter().map(|buffer| &buffer.instance)
    }

    /// The buffers whose tracers write a report in text.
    pub(crate) fn is_latency(&self, buffer: usize) -> bool {
        self.buffers[buffer].plan.is_latency()
    }

    /// The start of this machine's file, without symbols and task names.
    pub(crate) fn head(&mut self) -> Result<Head> {
        self.described.extend(self.events_in_use()?);
        let first = self.instances().next().cloned().unwrap_or_else(|| self.tracefs.top());
        let mut options = vec![
            FileOption::TraceClock(first.read(&Control::CLOCK)?),
            FileOption::Uname(system::uname()),
            FileOption::Version(concat!("tracer-", env!("CARGO_PKG_VERSION")).into()),
        ];
        if self.described.iter().any(|event| event.system == "block") {
            options.push(FileOption::private(&disks::disks()));
        }
        options.extend(self.plan.hook_options());
        let metadata = self.tracefs.metadata(&self.described)?;
        Ok(Head { metadata, cpus: self.cpus.len() as u32, options })
    }

    /// A new [`Self::head`], if somebody has enabled more events since the last.
    pub(crate) fn newer_head(&mut self) -> Result<Option<Head>> {
        if self.events_in_use()?.is_subset(&self.described) {
            return Ok(None);
        }
        self.head().map(Some)
    }

    fn events_in_use(&self) -> Result<BTreeSet<EventName>> {
        if self.plan.all_formats || self.buffers.iter().any(CheckedBuffer::may_enable_more) {
            return Ok(self.tracefs.events()?.into_iter().collect());
        }
        let enabled = self.instances().map(Instance::enabled_events).collect::<Result<Vec<_>>>()?;
        Ok(enabled.into_iter().flatten().collect())
    }

    pub(crate) fn names(&self) -> TaskNameFeed {
        TaskNameFeed::new(self.tracefs.top())
    }

    /// Starts a reader for each CPU of each buffer, with the sink that `open` gives for it.
    pub(crate) fn read(
        &mut self,
        pool: &mut ReaderPool,
        pace: Pace,
        mut open: impl FnMut(usize, Cpu) -> Result<Box<dyn Sink>>,
    ) -> Result<()> {
        let plan = self.plan.readers;
        let (mut readers, mut absent) = (Vec::new(), Vec::new());
        for (number, buffer) in
            self.buffers.iter().enumerate().filter(|(_, b)| !b.plan.is_latency())
        {
            for &cpu in &self.cpus {
                let ring =
                    if self.plan.from_snapshot { Instance::snapshot_ring } else { Instance::ring };
                let (ring, sink) = (ring(&buffer.instance, cpu)?, open(number, cpu)?);
                let (hand_over, handed) = mpsc::channel();
                if !buffer.wants(cpu) {
                    continue;
                } else if ring.exists() {
                    hand_over.send(ring)?;
                } else if pace.flush.is_some() {
                    absent.push((ring, hand_over));
                } else {
                    continue;
                }
                // A ring that wakes its reader interrupts its own CPU to do so.
                let plan = ReaderPlan {
                    polls: plan.polls || sched::isolated_cpus().contains(&cpu),
                    ..plan
                };
                let reader = move |handle: &ReaderThread| match handed.recv() {
                    Ok(ring) => handle.drain(ring, sink, pace, plan),
                    Err(_) => Ok(()),
                };
                readers.push(pool.spawn(format!("tracer-cpu{cpu}"), reader)?);
            }
        }
        if let Some(priority) = plan.priority {
            for &reader in &readers {
                // With `--flight` a reader may have ended already.
                match sched::set_real_time_priority(reader, priority) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    outcome => outcome.context("-r cannot make the readers real-time: that needs CAP_SYS_NICE, and a cgroup that allows it")?,
                }
            }
        }
        if !absent.is_empty() {
            readers.push(
                pool.spawn("tracer-hotplug".into(), |handle| hotplug::watch(handle, absent))?,
            );
        }
        if pace.flush.is_some() && !self.plan.show_recorder && system::has_global_pids() {
            self.hide(&readers)?;
        }
        Ok(())
    }

    fn hide(&mut self, readers: &[Pid]) -> Result<()> {
        for buffer in self.buffers.iter().filter(|buffer| buffer.container.is_none()) {
            let settings = Settings { instance: &buffer.instance, journal: &mut self.journal };
            self.hidden.hide(settings, readers, buffer.plan.tracer.is_some())?;
        }
        Ok(())
    }

    pub(crate) fn switch(&self, on: bool) -> Result<()> {
        self.instances().try_for_each(|instance| instance.switch(on))
    }

    /// What has turned tracing off, if anything has.
    pub(crate) fn fired(&self) -> Option<String> {
        let stopped =
            self.buffers.iter().find(|buffer| buffer.instance.is_on().is_ok_and(|on| !on))?;
        let spent = stopped.stops.iter().find(|(event, _)| {
            let triggers = stopped.instance.read(&Control::trigger(event));
            triggers.is_ok_and(|triggers| triggers.contains("traceoff:count=0"))
        });
        Some(match spent {
            Some((event, Some(filter))) => format!("{event} if {filter}"),
            Some((event, None)) => event.to_string(),
            None => "a program turned tracing off".into(),
        })
    }

    /// Whether there were `-P` tasks and all of them have ended.
    pub(crate) fn tasks_have_ended(&self) -> bool {
        let mut tasks = self.buffers.iter().flat_map(|buffer| &buffer.plan.pids).peekable();
        tasks.peek().is_some() && !tasks.any(|&task| system::is_alive(task))
    }

    /// For each buffer, each CPU's counters.
    pub(crate) fn stats(&self) -> Vec<Vec<Stats>> {
        // The kernel shows none for a snapshot.
        let of = |buffer: &CheckedBuffer, cpu| {
            if self.plan.from_snapshot { Stats::default() } else { buffer.stats(cpu) }
        };
        self.buffers
            .iter()
            .map(|buffer| self.cpus.iter().map(|&cpu| of(buffer, cpu)).collect())
            .collect()
    }

    /// How many bytes all rings can hold.
    pub(crate) fn ring_capacity(&self) -> u64 {
        self.instances().map(Instance::capacity).sum()
    }

    /// About how many they hold now, in whole sub-buffers.
    pub(crate) fn ring_content(&self) -> u64 {
        if self.plan.from_snapshot {
            return self.ring_capacity();
        }
        let of = |(instance, cpus): (&Instance, Vec<Stats>)| {
            let pages = |bytes: u64| {
                (bytes + bytes / 16).next_multiple_of(instance.sub_buffer_size() as u64)
            };
            let unread = cpus.iter().filter(|stats| stats.entries() > 0);
            unread.map(|stats| pages(stats.bytes())).sum::<u64>().min(instance.capacity())
        };
        self.instances().zip(self.stats()).map(of).sum()
    }

    /// The options that describe the containers, as they are now.
    pub(crate) fn containers(&self) -> Vec<FileOption> {
        let followed =
            self.followers.iter().map(|follower| FileOption::private(&follower.snapshot()));
        followed.chain(self.unfollowed.iter().cloned()).collect()
    }

    /// Stops following the containers, so that [`Self::containers`] has the last word on them.
    pub(crate) fn stop_following(&mut self) {
        for follower in self.followers.drain(..) {
            self.unfollowed.push(FileOption::private(&follower.finish()));
        }
    }

    /// Leaves the machine as it is set up now.
    pub(crate) fn keep(&mut self) {
        self.journal.keep();
        if let Some(table) = self.name_table.as_ref().filter(|_| self.plan.cmdlines_size.is_some())
        {
            table.keep();
        }
    }

    /// Puts the machine back, unless the plan says to keep it.
    pub(crate) fn close(mut self) {
        if self.plan.keep {
            self.hidden.undo();
            self.keep();
        }
    }
}
