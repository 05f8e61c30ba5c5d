//! The process that frees its parent's threads when a real-time task holds them up.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, Write};
use std::os::unix::process::parent_id;
use std::thread;
use std::time::{Duration, Instant};

use super::STARVED_AFTER;
use super::tasks::{self, RunState, ThreadStat};
use crate::base::ids::{Cpu, Pid};
use crate::kernel::sched::{Boost, CpuSet};

/// How often the threads are looked at.
const PERIOD: Duration = Duration::from_millis(250);
/// The same for [`FAST_FOR`] after a rescue, since a set-up has many waits in a row.
const FAST_PERIOD: Duration = Duration::from_millis(20);
const FAST_FOR: Duration = Duration::from_secs(2);
/// A kernel thread that waits this long behind a real-time task is boosted.
const CONFIRM_AFTER: Duration = Duration::from_millis(10);
/// A boost ends when its thread sleeps, which is looked for this often, or else after the limit.
const BOOST_POLL: Duration = Duration::from_millis(1);
const BOOST_LIMIT: Duration = Duration::from_millis(100);

/// Watches `parent`, which has started this process, until the last of its threads has gone.
pub(crate) fn watch_parent(parent: Pid) {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        // SAFETY: to ignore a signal installs no handler. These are meant for the parent, which
        // needs us most as it ends.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    // It is only for `ps`, and keeps `killall tracer` away.
    let _ = rustix::thread::set_name(c"tracer-watchdog");
    let mut watchdog = Watchdog::default();
    while parent_id() == parent.0.cast_unsigned() {
        watchdog.look(parent);
        let is_busy = watchdog.rescued.is_some_and(|when| when.elapsed() < FAST_FOR);
        thread::sleep(if is_busy { FAST_PERIOD } else { PERIOD });
    }
}

#[derive(Default)]
struct Watchdog {
    /// The threads that do not sleep of their own accord, and since when they have been as they are.
    waiting: BTreeMap<Pid, (ThreadStat, Instant)>,
    /// The real-time tasks that have been seen to starve a CPU, and still want it.
    holders: BTreeMap<Cpu, Pid>,
    rescued: Option<Instant>,
}

impl Watchdog {
    fn look(&mut self, parent: Pid) {
        self.holders
            .retain(|&cpu, &mut id| ThreadStat::read(id).is_some_and(|task| task.holds(cpu)));
        let patience = if self.holders.is_empty() { STARVED_AFTER } else { Duration::ZERO };
        let before = std::mem::take(&mut self.waiting);
        let mut is_blocked = false;
        for task in tasks::threads_of(parent) {
            if task.state == RunState::Other {
                continue;
            }
            let unchanged = before.get(&task.id).filter(|(earlier, _)| *earlier == task);
            let since = unchanged.map_or_else(Instant::now, |&(_, since)| since);
            if task.state == RunState::Blocked {
                is_blocked |= unchanged.is_some() && since.elapsed() >= patience;
            } else if unchanged.is_some()
                && (self.holders.contains_key(&task.cpu) || since.elapsed() >= PERIOD)
            {
                move_away(&task);
            }
            self.waiting.insert(task.id, (task, since));
        }
        if is_blocked {
            self.boost_starved_threads();
        }
    }

    /// Which kernel thread the parent waits for cannot be told, so all that are starved get their turn.
    fn boost_starved_threads(&mut self) {
        let mut starved = tasks::runnable_kernel_threads();
        thread::sleep(CONFIRM_AFTER);
        starved.retain(|task| ThreadStat::read(task.id).as_ref() == Some(task));
        starved.retain(|task| self.holder(task.cpu).is_some_and(|holder| holder != task.id));
        // One that has ended, or that another tracer is boosting, is left out.
        let boost = |task: &ThreadStat| Some((task.id, Boost::new(task.id).ok()?));
        let mut boosts: Vec<_> = starved.iter().filter_map(boost).collect();
        if !boosts.is_empty() {
            self.rescued = Some(Instant::now());
        }
        let start = Instant::now();
        while !boosts.is_empty() && start.elapsed() < BOOST_LIMIT {
            thread::sleep(BOOST_POLL);
            boosts.retain(|&(id, _)| {
                ThreadStat::read(id).is_some_and(|t| t.state == RunState::Runnable)
            });
        }
    }

    fn holder(&mut self, cpu: Cpu) -> Option<Pid> {
        if let Entry::Vacant(unknown) = self.holders.entry(cpu) {
            let ThreadStat { id, name, .. } = tasks::real_time_holder(cpu)?;
            // The parent shows this, unless it has been killed.
            let _ = writeln!(
                io::stdout(),
                "the real-time task {name} (pid {id}) keeps the kernel's threads off CPU {cpu}: \
                 letting them run there while tracer waits for them"
            );
            unknown.insert(id);
        }
        self.holders.get(&cpu).copied()
    }
}

/// Moves a thread to another of its CPUs. One that has pinned itself stays.
fn move_away(task: &ThreadStat) {
    if let Ok(allowed) = CpuSet::of(task.id)
        && allowed.without(task.cpu).apply_to(task.id).is_ok()
    {
        let _ = allowed.apply_to(task.id);
    }
}
