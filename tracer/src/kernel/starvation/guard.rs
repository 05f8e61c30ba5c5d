//! Starts the watchdog, on the machines that need one.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, mpsc};
use std::thread;
use std::time::Duration;

use log::{debug, info, warn};

use super::tasks::{self, RunState, ThreadStat};
use super::{is_real_time_unlimited, obstacle_to_boosting};
use crate::base::ids::Pid;
use crate::kernel::sched;

/// How often the need for a watchdog is looked for, while there is none.
const PERIOD: Duration = Duration::from_secs(1);
/// The same for a process that mostly idles, for which these looks would be half of its work.
const IDLE_PERIOD: Duration = Duration::from_secs(10);

static IS_IDLE: AtomicBool = AtomicBool::new(false);

/// Says that this process is set up, and will ask little of the kernel until it ends.
pub(crate) fn expect_idleness() {
    IS_IDLE.store(true, Ordering::Relaxed);
}

/// From now on, this process gets a watchdog as soon as it may need one.
pub(crate) fn guard() {
    static STARTED: Once = Once::new();
    STARTED.call_once(start);
}

fn start() {
    let (ready, readiness) = mpsc::channel::<()>();
    let work = move || {
        let mut ready = Some(ready);
        if !is_real_time_unlimited() {
            ready = None;
            wait_for_need();
        }
        if obstacle_to_boosting().is_none() {
            let started = start_watchdog();
            drop(ready);
            match started.and_then(relay) {
                Ok(status) => debug!("the watchdog has ended: {status}"),
                Err(error) => warn!("no watchdog, so a real-time task can hold tracer up: {error}"),
            }
        }
    };
    if let Err(error) = thread::Builder::new().name("tracer-guard".into()).spawn(work) {
        debug!("no watchdog: {error}");
    }
    // Nothing is sent: this returns when `ready` is dropped.
    let _ = readiness.recv();
}

/// The sysctl can change, and there are other ways to starve a CPU, which show only as a long wait.
fn wait_for_need() {
    let mut blocked: Vec<ThreadStat> = Vec::new();
    while !is_real_time_unlimited() {
        let is_idle = IS_IDLE.load(Ordering::Relaxed) && blocked.is_empty();
        thread::sleep(if is_idle { IDLE_PERIOD } else { PERIOD });
        let mut now = tasks::threads_of(Pid(process::id().cast_signed()));
        now.retain(|task| task.state == RunState::Blocked);
        let is_stuck = now.iter().any(|task| blocked.contains(task));
        if is_stuck && tasks::any_real_time_holder() {
            return;
        }
        blocked = now;
    }
}

fn start_watchdog() -> io::Result<Child> {
    // The child inherits this, and so cannot be starved itself.
    sched::make_real_time()?;
    Command::new("/proc/self/exe")
        .arg0("tracer")
        .args(["watchdog", &process::id().to_string()])
        .current_dir("/")
        .process_group(0)
        // It must not hold on to a daemon's terminal, and a bare guest has no /dev/null.
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

/// Passes on what the watchdog says, for as long as it lives.
fn relay(mut watchdog: Child) -> io::Result<ExitStatus> {
    if let Some(output) = watchdog.stdout.take() {
        BufReader::new(output).lines().map_while(Result::ok).for_each(|line| info!("{line}"));
    }
    watchdog.wait()
}
