//! Ways to keep a kernel busy in an interrupt, or with a spinlock held.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::epoll;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::timed;

/// Whoever makes the file readable calls back each watcher, with a spinlock held.
fn watch(file: &impl AsFd, watchers: u64) -> Result<Vec<OwnedFd>> {
    setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(2 * watchers), maximum: Some(2 * watchers) },
    )?;
    let mut open = vec![epoll::create(epoll::CreateFlags::empty())?];
    for _ in 0..watchers {
        let copy = file.as_fd().try_clone_to_owned()?;
        epoll::add(&open[0], &copy, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        open.push(copy);
    }
    Ok(open)
}

/// Setting the watchers up takes a while, which must not be part of a recording.
fn wait_for_the_start() -> Result<()> {
    eprintln!("ready");
    Ok(File::open("/tmp/start")?.read_to_end(&mut Vec::new()).map(drop)?)
}

/// Nor must closing them.
fn report_and_stay(time: Duration) -> ! {
    println!("{}", time.as_nanos());
    loop {
        std::thread::park();
    }
}

pub(super) fn heavy_timers(length: Duration) -> Result<Duration> {
    const GAP: Duration = Duration::from_millis(5);
    let mut timer =
        File::from(rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::empty())?);
    let _watchers = watch(&timer, 20_000)?;
    wait_for_the_start()?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value: GAP.try_into()? };
    let (start, mut late) = (Instant::now(), Duration::ZERO);
    while start.elapsed() < length {
        let took = timed(|| {
            rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)?;
            Ok(timer.read_exact(&mut [0; 8])?)
        })?;
        late += took.saturating_sub(GAP);
    }
    report_and_stay(late)
}

/// `fifo` is written and read again and again.
pub(super) fn contend(fifo: &str, length: Duration) -> Result<Duration> {
    let mut pipe = File::options().read(true).write(true).open(fifo)?;
    let _watchers = watch(&pipe, 1000)?;
    wait_for_the_start()?;
    let (start, mut waited) = (Instant::now(), Duration::ZERO);
    while start.elapsed() < length {
        let took = timed(|| {
            pipe.write_all(&[0])?;
            Ok(pipe.read_exact(&mut [0])?)
        })?;
        if took > Duration::from_millis(50) {
            waited += took;
        }
    }
    report_and_stay(waited)
}

/// The kernel reads another CPU's MSR by calling a function there.
pub(super) fn send_ipis(cpu: &str, length: Duration) -> Result<Duration> {
    const MSR_TSC: u64 = 0x10;
    let (registers, start) = (File::open(format!("/dev/cpu/{cpu}/msr"))?, Instant::now());
    while start.elapsed() < length {
        registers.read_exact_at(&mut [0; 8], MSR_TSC)?;
    }
    Ok(start.elapsed())
}
