//! `tracer watch`: eBPF finds the stalls, and a rolling recording has the seconds around each.
//!
//! Four times a second the kernel's accounts are looked at. A long stall raises an *alarm*, the
//! alarms of a VM that are close together are a *case*, and a case that is saved is an *incident*.

mod archive;
mod clocks;
mod evidence;
mod metrics;
mod saver;
mod spans;
mod tally;
mod triage;
mod watcher;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use archive::Archive;
pub(crate) use archive::{Incident, list};
use watcher::Watcher;

use crate::format::span::SpanPattern;
use crate::kernel;
use crate::kernel::signals::StopSignals;
use crate::kernel::ticker::Ticker;
use crate::kernel::tracefs::Tracefs;
use crate::map;
use crate::plan::Plan;

/// How often the accounts are looked at, unless a ring fills too fast for that.
const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Config {
    pub(crate) plan: Plan,
    pub(crate) threshold: Duration,
    /// As the user named them. If there are none, all are watched.
    pub(crate) vms: Vec<String>,
    pub(crate) span: Option<SpanPattern>,
    pub(crate) directory: PathBuf,
    /// These two are bytes.
    pub(crate) most_disk: u64,
    pub(crate) min_free: Option<u64>,
    pub(crate) most_per_minute: usize,
}

/// Gives `tell` each incident, and serves metrics on `listener`, until a signal comes.
pub(crate) fn watch(
    config: &Config,
    listener: Option<std::net::TcpListener>,
    tell: impl FnMut(&Incident) -> Result<()> + Send + 'static,
) -> Result<()> {
    kernel::runtime()?.block_on(async {
        let mut stop = StopSignals::new().context("cannot catch signals")?;
        let mut save_now = signal(SignalKind::user_defined1())?;
        Tracefs::find()?;
        let archive = Archive::open(&config.directory, config.most_disk, config.min_free)?;
        let mut watcher = Watcher::start(config, archive, Box::new(tell))?;
        let (scrape, mut scrapes) = mpsc::channel(1);
        if let Some(listener) = listener {
            info!("serving metrics at http://{}/metrics", listener.local_addr()?);
            tokio::spawn(map::serve(tokio::net::TcpListener::from_std(listener)?, scrape));
        }

        let ticks = Ticker::start(TICK).context("cannot start a timer")?;
        let watching = async {
            while watcher.goes_on() {
                tokio::select! {
                    arrival = watcher.notices_arrive() => arrival.and_then(|()| watcher.take_notices())?,
                    tick = ticks.tick() => {
                        tick?;
                        if let Some(period) = watcher.tick()? {
                            ticks.restart(period)?;
                        }
                    }
                    _ = save_now.recv() => watcher.save_now()?,
                    // The scraper may have hung up.
                    Some(reply) = scrapes.recv() => drop(reply.send(watcher.metrics())),
                    () = stop.next() => break,
                }
            }
            Ok(())
        };
        let outcome: Result<()> = watching.await;
        outcome.and(watcher.finish().await)
    })
}
