//! Keeps the map true until a signal comes, passes its events on, and answers scrapes.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use log::{info, warn};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::event::MapEvent;
use super::metrics::{self, Health};
use super::source::VmSource;
use super::stalls::StallMeter;
use super::state::{Map, SETTLING};
use super::view::View;
use crate::base::ids::Pid;
use crate::kernel::kvm::{Change, MonoTime, Notice};
use crate::kernel::signals::StopSignals;
use crate::kernel::{self, clock};

/// How often drops are looked for and, without notices, the host is polled.
const TICK: Duration = Duration::from_millis(400);
/// How long notices gather after the first, so that a burst costs few wake-ups.
const GATHER: Duration = Duration::from_millis(5);
/// How often each known VM is surveyed, for what sends no notice: a new CID or TSC ratio.
const AUDIT: Duration = Duration::from_secs(30);
/// The least time between two warnings of drops.
const QUIET: Duration = Duration::from_secs(10);

/// Gives `tell` the present state and then each change, and serves metrics on `listener`.
pub(crate) fn follow(
    listener: Option<std::net::TcpListener>,
    mut tell: impl FnMut(&[MapEvent]) -> Result<()>,
) -> Result<()> {
    kernel::runtime()?.block_on(async {
        let mut signals = StopSignals::new()?;
        let mut monitor = Monitor::start()?;
        tell(&monitor.map.take_events())?;

        let (scrape, mut scrapes) = mpsc::channel(1);
        if let Some(listener) = listener {
            info!("serving metrics at http://{}/metrics", listener.local_addr()?);
            tokio::spawn(super::http::serve(tokio::net::TcpListener::from_std(listener)?, scrape));
        }
        info!("following the VMs of this host, {} at present", monitor.map.vms().count());

        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                arrival = monitor.notices_arrive() => {
                    arrival?;
                    monitor.take_notices()?;
                }
                _ = ticks.tick() => monitor.tick()?,
                Some(reply) = scrapes.recv() => {
                    // The scraper may have hung up.
                    let _ = reply.send(monitor.metrics()?);
                }
                () = signals.next() => break,
            }
            tell(&monitor.map.take_events())?;
        }
        monitor.tick()?;
        tell(&monitor.map.take_events())
    })
}

/// A map that notices keep true.
pub(crate) struct Monitor {
    source: VmSource,
    /// Readable when notices arrive.
    ready: Option<AsyncFd<OwnedFd>>,
    map: Map,
    health: Health,
    /// The part of `health.dropped` that is the present source's.
    dropped_here: u64,
    /// When notices were last dropped. Each tick then surveys the host, until the notices from
    /// before the drop are too old to overrule a survey.
    damaged: Option<MonoTime>,
    warned: Option<MonoTime>,
    audited: MonoTime,
}

impl Monitor {
    pub(crate) fn start() -> Result<Self> {
        let source = VmSource::with_notices();
        let mut monitor = Self {
            ready: readiness(&source)?,
            source,
            map: Map::default(),
            health: Health::default(),
            dropped_here: 0,
            damaged: None,
            warned: None,
            audited: MonoTime::now(),
        };
        monitor.watch_tsc();
        monitor.survey(None)?;
        Ok(monitor)
    }

    pub(crate) async fn notices_arrive(&self) -> Result<()> {
        let Some(ready) = &self.ready else { return std::future::pending().await };
        let mut readable = ready.readable().await?;
        sleep(GATHER).await;
        readable.clear_ready();
        Ok(())
    }

    pub(crate) fn take_notices(&mut self) -> Result<()> {
        let mut notices = self.source.notices();
        self.add_cids(&mut notices)?;
        self.map.notice(notices);
        Ok(())
    }

    /// Tells `meter` of the VMs and vCPUs that have come and gone.
    pub(crate) fn update(&mut self, meter: &mut StallMeter) -> Result<()> {
        if self.map.take_events().is_empty() {
            Ok(())
        } else {
            meter.follow(&self.map, &self.source)
        }
    }

    /// Whether the map goes stale unless [`Self::tick`] is called often.
    pub(crate) fn needs_ticks(&self) -> bool {
        self.source.watch().is_none() || self.damaged.is_some()
    }

    /// A VMM sets its CID at some time before its first vCPU runs, and no notice comes of that.
    fn add_cids(&self, notices: &mut [Notice]) -> Result<()> {
        let mut cids = BTreeMap::new();
        for notice in notices {
            let vmm = match &mut notice.change {
                Change::Created(vmm) => vmm,
                Change::Vcpu(vmm, vcpu) if vcpu.thread.is_some() && !self.map.has_run(vmm.key) => {
                    vmm
                }
                _ => continue,
            };
            let process = vmm.key.process;
            vmm.cid = match cids.get(&process) {
                Some(&cid) => cid,
                None => {
                    let seen = self.source.survey(Some(process.pid))?;
                    seen.iter().find(|seen| seen.key.process == process).and_then(|seen| seen.cid)
                }
            };
            cids.insert(process, vmm.cid);
        }
        Ok(())
    }

    fn survey(&mut self, only: Option<Pid>) -> Result<()> {
        let began = MonoTime::now();
        let survey = self.source.survey(only)?;
        self.take_notices()?;
        self.map.reconcile(only, survey, began);
        Ok(())
    }

    /// Surveys the known VMs, which unlike a whole survey costs nothing for other processes' files.
    fn audit(&mut self) -> Result<()> {
        self.take_notices()?;
        let pids = self.map.vms().map(|(vm, _)| vm.pid).collect();
        self.audited = MonoTime::now();
        self.survey_each(pids)
    }

    fn survey_each(&mut self, pids: BTreeSet<Pid>) -> Result<()> {
        if pids.len() > 1 && !self.source.can_survey_one() {
            return self.survey(None);
        }
        pids.into_iter().try_for_each(|pid| self.survey(Some(pid)))
    }

    /// Changes over to a better source, if there is one by now.
    fn renew(&mut self) -> Result<()> {
        let Some(mut better) = self.source.renewed() else { return Ok(()) };
        // While both were attached, both got the same notices.
        better.notices();
        self.take_notices()?;
        let (had_probes, has_polled) = (self.source.has_probes(), self.source.watch().is_none());
        (self.ready, self.source, self.dropped_here) = (readiness(&better)?, better, 0);
        self.survey(None)?;
        if has_polled && self.source.watch().is_some() {
            info!("eBPF works now, so the polling stops");
        } else if had_probes {
            info!("vhost_vsock has been loaded, so CIDs are seen now");
        } else {
            info!("eBPF works now, though changes are still polled for");
        }
        Ok(())
    }

    /// The kernel can give up on the TSC at any time, and never takes that back.
    fn watch_tsc(&mut self) {
        if !self.map.ignores_offsets
            && let Some(why) = clock::tsc_instability()
        {
            info!("{why}, so offsets change at each wake-up of a vCPU, and are not followed");
            self.map.ignores_offsets = true;
        }
        if self.map.ignores_offsets {
            self.source.ignore_tsc();
        }
    }

    pub(crate) fn tick(&mut self) -> Result<()> {
        self.count_drops()?;
        self.renew()?;
        self.watch_tsc();
        self.map.tell_settled_offsets(MonoTime::now());
        let now = MonoTime::now();
        if self.source.watch().is_none() {
            self.survey(None)
        } else if let Some(since) = self.damaged {
            self.damaged = (now.since(since) < SETTLING).then_some(since);
            self.health.repairs += 1;
            self.survey(None)
        } else if now.since(self.audited) >= AUDIT {
            self.audit()
        } else {
            self.remove_ended()
        }
    }

    /// No notice comes of a VMM's end while a child of its holds its vhost devices open.
    fn remove_ended(&mut self) -> Result<()> {
        self.take_notices()?;
        let processes: BTreeSet<_> = self.map.vms().map(|(_, vmm)| vmm.key.process).collect();
        let ended = processes.into_iter().filter(|process| process.has_vanished());
        self.survey_each(ended.map(|process| process.pid).collect())
    }

    fn count_drops(&mut self) -> Result<()> {
        let Some(watch) = self.source.watch() else { return Ok(()) };
        let dropped = watch.dropped()?;
        if dropped > self.dropped_here {
            let now = MonoTime::now();
            self.health.dropped += dropped - std::mem::replace(&mut self.dropped_here, dropped);
            self.damaged = Some(now);
            if self.warned.is_none_or(|warned| now.since(warned) >= QUIET) {
                self.warned = Some(now);
                let total = self.health.dropped;
                warn!("a full ring has dropped {total} events so far; repairing the map");
            }
        }
        Ok(())
    }

    fn metrics(&mut self) -> Result<String> {
        self.count_drops()?;
        self.renew()?;
        self.health.polling = self.source.watch().is_none();
        if self.health.polling || self.damaged.is_some() {
            self.survey(None)?;
        } else {
            self.audit()?;
        }
        Ok(metrics::render(&View::of(&self.map, self.source.name()), &self.health))
    }
}

fn readiness(source: &VmSource) -> Result<Option<AsyncFd<OwnedFd>>> {
    let Some(watch) = source.watch() else { return Ok(None) };
    let rings = watch.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` gives one descriptor, which stays open for as long as it lives.
    let ready = unsafe { AsyncFd::register_with_interest(rings, Interest::READABLE) };
    Ok(Some(ready.map_err(|error| error.into_parts().1)?))
}
