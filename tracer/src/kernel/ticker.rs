//! A periodic timer that wakes its thread once for each tick. tokio's own wakes it twice.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) struct Ticker(AsyncFd<OwnedFd>);

impl Ticker {
    /// The first tick is at once. Those that are missed count as one.
    pub(crate) fn start(period: Duration) -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // SAFETY: an `OwnedFd` gives one descriptor, which stays open for as long as it lives.
        let ready = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) };
        let ticker = Self(ready.map_err(|error| error.into_parts().1)?);
        ticker.restart(period).map(|()| ticker)
    }

    pub(crate) fn restart(&self, period: Duration) -> io::Result<()> {
        let it_interval = period.try_into().map_err(io::Error::other)?;
        let times = Itimerspec { it_interval, it_value: Timespec { tv_sec: 0, tv_nsec: 1 } };
        rustix::time::timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &times)?;
        Ok(())
    }

    pub(crate) async fn tick(&self) -> io::Result<()> {
        let read = |timer: &OwnedFd| Ok(rustix::io::read(timer, &mut [0; 8])?);
        self.0.async_io(Interest::READABLE, read).await.map(drop)
    }
}
