//! The host's side: maps the vCPUs, settles on a method, and takes one round after another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use log::{Level, debug, log_enabled, warn};

use super::history::{History, share_curve};
use super::locate::{Place, Search};
use super::measure::{Agent, Dialect, Measurement, Offsets};
use super::wire::{OUTER, OUTER_STOP, Wire};
use super::{MOST_CPUS, Outcome, Reading, Setup, own, stock};
use crate::base::clock::Clock;
use crate::base::ids::{Cpu, Pid};
use crate::base::time::{Anchor, Timestamp};
use crate::format::dat::Tsc2Nsec;
use crate::format::private::sync::Method;
use crate::kernel::bpf::Source;
use crate::kernel::probes::{Attached, Hooks};
use crate::plan::SyncChoice;
use crate::timesync::estimate::{Bridge, Model, Observation, Track};
use crate::transport::Route;

/// Whether the agent has been on a CPU.
#[derive(Clone, Copy)]
enum Visit {
    NotYet,
    Made(Reading),
    /// It is online, but a cpuset or a real-time task kept the agent off it. Later rounds try again.
    Refused,
}

pub(super) struct Rounds {
    setup: Setup,
    agent: Option<Agent>,
    method: Option<Method>,
    model: Model,
    vmm: Option<Pid>,
    /// How many vCPUs the VM has.
    vcpus: Option<usize>,
    // These three are by guest CPU.
    places: Vec<Place>,
    visits: Vec<Visit>,
    histories: Vec<History>,
    /// From the start of the previous round and of this one.
    anchors: Vec<Anchor>,
    has_toured: bool,
    count: u64,
    took: Duration,
    published: Option<Outcome>,
    /// What the method needs.
    attached: Vec<Attached>,
    /// What only the first round did.
    scaffolding: Vec<Attached>,
}

impl Rounds {
    pub(super) fn first(wire: Option<Wire>, setup: Setup) -> Result<Self> {
        let cpus = setup.guest_cpus;
        ensure!(
            cpus <= MOST_CPUS,
            "the guest claims {cpus} CPUs, and Linux has {MOST_CPUS} at most"
        );
        let agent = wire.zip(setup.protocol.as_deref());
        let agent = agent.map(|(wire, name)| Agent::new(wire, name, &setup.clock, &setup.probes));
        let mut rounds = Self {
            agent: agent.transpose()?,
            method: None,
            model: Model::of(&setup.clock, 1.0),
            vmm: None,
            vcpus: None,
            places: vec![Place::default(); cpus as usize],
            visits: vec![Visit::NotYet; cpus as usize],
            histories: Vec::new(),
            anchors: Vec::new(),
            has_toured: false,
            count: 0,
            took: Duration::ZERO,
            published: None,
            attached: Vec::new(),
            scaffolding: Vec::new(),
            setup,
        };
        let established = rounds.establish();
        let (name, choice) = (rounds.setup.name.clone(), rounds.setup.choice);
        match (established, named(choice)) {
            (Ok(()), _) => {}
            (Err(error), Some(method)) => {
                rounds.hang_up();
                bail!("--tsync {method} does not work: {error:#}. Leave it out to use what does");
            }
            (Err(error), None) if choice == SyncChoice::None => debug!("{name}: {error:#}"),
            (Err(error), None) => warn!("{name}: its times will not be corrected: {error:#}"),
        }
        if rounds.places.iter().all(|place| place.thread.is_none()) {
            warn!(
                "{name}: found no thread of its vCPUs. If it runs on this host, give it the name \
                 that `tracer map` shows, with --name"
            );
        }
        Ok(rounds)
    }

    fn agent(&mut self) -> Result<&mut Agent> {
        self.agent.as_mut().context("the agent knows none of the sync protocols that were offered")
    }

    fn establish(&mut self) -> Result<()> {
        let methods = self.methods();
        if methods.as_ref().is_ok_and(|methods| methods[..].starts_with(&[Method::Kvm])) {
            let probe = self.setup.probes.attach(Hooks::TscReads);
            self.scaffolding.extend(probe.inspect_err(|error| debug!("{error:#}")));
        }
        // A stock agent starts to trace whenever it is ready, and ours only after this round.
        let since = match &mut self.agent {
            Some(agent) if agent.dialect != Dialect::Own => agent.reader.now()?,
            _ => Timestamp(u64::MAX),
        };
        let (started, online) = (Instant::now(), self.tour());
        let toured = started.elapsed();
        let (mut methods, online) = (methods?.into_iter().peekable(), online?);
        while let Some(method) = methods.next() {
            self.histories = self.places.iter().map(|_| History::new(since)).collect();
            let Err(error) = self.begin(method, &online) else {
                self.method = Some(method);
                if self.agent()?.dialect == Dialect::Ptp {
                    // Its exchanges were those of the tour.
                    self.took += toured;
                }
                break;
            };
            self.scaffolding.append(&mut self.attached);
            match methods.peek() {
                Some(next) if !self.agent()?.wire.is_broken() => {
                    warn!(
                        "{}: no {method} clock sync, so trying {next}: {error:#}",
                        self.setup.name
                    );
                }
                _ => return Err(error),
            }
        }
        Ok(())
    }

    /// Those to try, the best first.
    fn methods(&mut self) -> Result<Vec<Method>> {
        let (choice, clock) = (self.setup.choice, self.setup.clock.clone());
        if choice == SyncChoice::None {
            return Ok(Vec::new());
        }
        ensure!(clock.tells_time(), "the clock {clock} does not tell time: choose another with -C");
        let speaks_ours = self.agent.as_ref().is_some_and(|agent| agent.dialect == Dialect::Own);
        if !speaks_ours && matches!(choice, SyncChoice::Cpuid | SyncChoice::Vsock) {
            bail!("it needs `tracer agent` in the guest");
        }
        let (dialect, route) = self.agent().map(|agent| (agent.dialect, agent.wire.route()))?;
        let fits = |method: &Method| match method {
            Method::Kvm => super::has_exact_offsets(&clock) && dialect != Dialect::Ptp,
            Method::Cpuid => speaks_ours,
            Method::Vsock => speaks_ours && matches!(route, Route::Vsock { .. }),
            Method::Ptp | Method::Derived => true,
        };
        match named(choice) {
            Some(Method::Kvm) if clock != Clock::Tsc => {
                bail!("it needs the clock x86-tsc, not {clock}")
            }
            Some(method) => Ok(vec![method]),
            None => {
                let all = [Method::Kvm, Method::Cpuid, Method::Vsock, Method::Ptp];
                Ok(all.into_iter().filter(fits).collect())
            }
        }
    }

    /// Sends the agent to each online CPU that it has not been on, and finds their threads. Gives
    /// which CPUs are online.
    fn tour(&mut self) -> Result<Vec<bool>> {
        let cpus = self.places.len();
        let online = self.agent().and_then(|agent| agent.online(cpus));
        let is_new = |cpu: &usize| matches!(self.visits[*cpu], Visit::NotYet);
        let is_online = |cpu: &usize| online.as_ref().is_ok_and(|online| online[*cpu]);
        let new: Vec<usize> = (0..cpus).filter(is_new).filter(is_online).collect();
        if std::mem::replace(&mut self.has_toured, true) && new.is_empty() {
            return online;
        }
        // Their places were guessed from the order of the ids, which a new vCPU can upset.
        for cpu in (0..cpus).filter(|&cpu| matches!(self.visits[cpu], Visit::NotYet)) {
            self.places[cpu] = Place::default();
        }
        let probes = &self.setup.probes;
        let agent = self.agent.as_ref().filter(|_| online.is_ok());
        let marks = agent.filter(|agent| agent.dialect == Dialect::Own);
        let marks = marks.and_then(|_| probes.attach(Hooks::Marks).ok());
        let route = agent.map(|agent| agent.wire.route());
        let mut search = Search::begin(probes, route, self.vmm, marks.is_some());
        let visited =
            new.into_iter().try_for_each(|cpu| self.visit(cpu, &mut search, marks.is_some()));
        self.vmm = search.settle(&self.setup.name, self.setup.vmm);
        self.vcpus = search.complete(&mut self.places).filter(|&count| count > 0);
        self.scaffolding.extend(marks.into_iter().chain(search.end()));
        visited.and(online)
    }

    fn visit(&mut self, cpu: usize, search: &mut Search, marks: bool) -> Result<()> {
        let (name, agent) = (&self.setup.name, self.agent.as_mut().context("no agent")?);
        // A stock agent counts the CPUs that could be plugged in, and would sync each.
        if agent.dialect != Dialect::Own && search.vcpu_count().is_some_and(|count| cpu >= count) {
            return Ok(());
        }
        let (id, reading) = agent.visit(Cpu(cpu as u32))?;
        self.places[cpu].id = id;
        let Some(reading) = reading else {
            debug!("{name}: the agent cannot run on CPU {cpu}");
            self.visits[cpu] = Visit::Refused;
            return Ok(());
        };
        self.visits[cpu] = Visit::Made(reading);
        search.look();
        match marks.then(|| agent.identify()) {
            Some(Ok((thread, process))) => {
                debug!("{name}: guest CPU {cpu} is thread {thread} of process {process}, by cpuid");
                self.places[cpu].thread = Some((thread, Source::Ebpf));
                search.vmm = Some(process);
            }
            Some(Err(error)) => debug!("{name}: CPU {cpu}: {error:#}"),
            None => {}
        }
        Ok(())
    }

    /// Takes the first round with `method`, which has to work on every CPU.
    fn begin(&mut self, method: Method, online: &[bool]) -> Result<()> {
        self.attached = self.agent()?.prepare(method)?;
        let tsc = self.setup.tsc;
        let agent = self.agent()?;
        if let Some(tsc) = tsc.filter(|_| method != Method::Kvm && agent.dialect == Dialect::Own) {
            let ratio = ticks(Duration::from_secs(1), Some(tsc)) as f64
                / own::host::tsc_hz(&mut agent.wire)?;
            // So near to 1 it is the same oscillator, and the rest is the error of measuring it.
            self.model =
                Model::of(&Clock::Tsc, if (ratio - 1.0).abs() < 5e-4 { 1.0 } else { ratio });
        }
        self.count = 0;
        self.round(method, online)?;
        let now = self.agent()?.reader.now()?;
        ensure!(self.histories.iter().any(|it| it.curve(now).is_some()), "no CPU could be synced");
        Ok(())
    }

    /// Takes a further round. If it fails, the next may still work.
    pub(super) fn next(&mut self) -> Result<()> {
        let all_visited = !self.visits.iter().any(|visit| matches!(visit, Visit::NotYet));
        let Some(method) = self.method else {
            // A new vCPU still has to be mapped.
            let tells = self.agent.as_ref().is_some_and(|agent| agent.dialect == Dialect::Own);
            if tells && !all_visited {
                self.tour().map(drop).unwrap_or_else(|error| debug!("{error:#}"));
            }
            return Ok(());
        };
        let all = vec![true; self.places.len()];
        match (method, self.agent()?.dialect) {
            // KVM's offsets are read without the guest, even if that is paused or gone.
            (Method::Kvm, Dialect::Own) if !all_visited => {
                let toured = self.tour();
                self.round(method, &all).and(toured.map(drop))
            }
            (Method::Kvm, _) | (_, Dialect::Kvm | Dialect::Ptp) => self.round(method, &all),
            _ => self.tour().and_then(|online| self.round(method, &online)),
        }
    }

    fn round(&mut self, method: Method, online: &[bool]) -> Result<()> {
        let (started, anchor) = (Instant::now(), self.agent()?.reader.anchor()?);
        self.anchors = vec![*self.anchors.last().unwrap_or(&anchor), anchor];
        self.count += 1;
        let probes = Arc::clone(&self.setup.probes);
        let offsets = Offsets::new(&probes, self.vmm);
        let mut result = Ok(());
        for (cpu, &online) in online.iter().enumerate() {
            self.histories[cpu].note_online(online, anchor.clock.to);
            let reading = match self.visits[cpu] {
                Visit::Made(reading) => Some(reading),
                Visit::Refused => None,
                Visit::NotYet => {
                    self.histories[cpu].note_online(false, anchor.clock.to);
                    continue;
                }
            };
            self.histories[cpu].listen(&probes, self.places[cpu].thread.map(|it| it.0));
            result = result.and(match method {
                Method::Kvm => self.read_offset(cpu, reading, &offsets),
                _ if online => self.estimate(method, cpu, reading),
                _ => Ok(()),
            });
            if result.is_err() && self.count == 1 {
                break;
            }
        }
        self.took = started.elapsed();
        result
    }

    /// The `kvm` method. `first` is what the guest read when the agent was first on this CPU.
    fn read_offset(
        &mut self,
        cpu: usize,
        first: Option<Reading>,
        offsets: &Offsets<'_>,
    ) -> Result<()> {
        let is_first = !self.histories[cpu].has_begun();
        let agent = self.agent.as_mut().context("no agent")?;
        let exact = match offsets.of(self.places[cpu]) {
            // A stock agent does not say that a CPU is offline, and its vCPU never runs.
            Err(_) if cpu > 0 && is_first && agent.dialect != Dialect::Own => return Ok(()),
            Err(_) if is_first && first.is_none() => return Ok(()),
            exact => exact?,
        };
        let now = agent.reader.now()?;
        if let Some(first) = first.filter(|_| is_first && self.count == 1) {
            ensure!(first.fits(exact.tsc), "the guest's TSC on CPU {cpu} is not what KVM says");
        }
        let bridge = Bridge(self.anchors[0], self.anchors[1]);
        let changes = exact.changes.iter().filter(|_| !is_first);
        let changes = changes.map(|&(time, tsc)| tsc.observe(bridge.convert(time).to.min(now)));
        let seen = exact.tsc.observe(now);
        for seen in changes.chain([seen]) {
            self.histories[cpu].push(seen, &bridge, || Track::new(exact.tsc.model()));
        }
        let (ratio, bits) = exact.tsc.scaling();
        let (source, offset) = (exact.source, exact.tsc.offset());
        self.log(
            cpu,
            seen,
            format_args!("kvm from {source}, tsc-offset {offset}, ratio {ratio}/2^{bits}"),
        );
        Ok(())
    }

    fn estimate(&mut self, method: Method, cpu: usize, first: Option<Reading>) -> Result<()> {
        let (model, thread) = (self.model, self.places[cpu].thread.map(|it| it.0));
        let (is_first, is_tsc) = (self.count == 1, self.setup.clock == Clock::Tsc);
        let agent = self.agent()?;
        let measured = match agent.dialect {
            // The visit was a whole exchange, and those are slow.
            Dialect::Ptp if is_first => {
                first.map(|first| first.measurement(stock::STOCK_PROBES, &model)).transpose()?
            }
            _ => agent.measure(method, Cpu(cpu as u32), thread, &model)?,
        };
        let Some(Measurement { seen, probes, thread }) = measured else { return Ok(()) };
        let rate_is_told = !is_tsc || agent.dialect == Dialect::Own;
        let blank = || if rate_is_told { Track::new(model) } else { Track::of_unknown_rate(model) };
        let bridge = Bridge(self.anchors[0], self.anchors[1]);
        self.histories[cpu].push(seen, &bridge, blank);
        if let Some(thread) = thread {
            self.places[cpu].thread = Some((thread, Source::Ebpf));
        }
        self.log(cpu, seen, format_args!("{method}, {probes} probes"));
        Ok(())
    }

    fn log(&self, cpu: usize, seen: Observation, how: std::fmt::Arguments<'_>) {
        if log_enabled!(Level::Debug) {
            let drift =
                self.histories[cpu].curve(Timestamp(0)).map_or(0.0, |curve| curve.drift * 1e6);
            let unit = if self.setup.clock == Clock::Tsc { "cycles" } else { "ns" };
            let (name, round, offset, bound) =
                (&self.setup.name, self.count, seen.offset(), seen.bound());
            debug!(
                "{name}: round {round}, CPU {cpu}: {how}, offset {offset} ± {bound} {unit}, \
                 drift {drift:.2} ppm"
            );
        }
    }

    /// How long the latest round took.
    pub(super) fn took(&self) -> Duration {
        self.took
    }

    /// Detaches what is needed no more, and makes room in the rings.
    pub(super) fn tidy(&mut self) {
        self.scaffolding.clear();
        self.setup.probes.drain();
    }

    /// The outcome, with a bound that holds up to the host time `end`.
    fn outcome(&self, end: Timestamp) -> Outcome {
        let found = self.places.iter().filter_map(|place| place.thread);
        let visited = self.visits.iter().filter(|visit| !matches!(visit, Visit::NotYet)).count();
        let mut outcome = Outcome {
            vmm: self.vmm,
            threads: self.places.iter().map(|place| place.thread.map(|it| it.0)).collect(),
            vcpus: self.vcpus.or((visited > 0).then_some(visited)).unwrap_or(self.places.len()),
            mapped_by: found.map(|it| it.1).max_by_key(|&source| source as u8).map(Source::name),
            ..Outcome::default()
        };
        if let Some(method) = self.method {
            let mut curves: Vec<_> =
                self.histories.iter().map(|history| history.curve(end)).collect();
            if self.setup.clock.is_same_on_all_cpus() {
                share_curve(&self.histories, &mut curves);
            }
            let cpus = (0..).map(Cpu).zip(self.visits.iter().zip(&curves));
            let lacking = cpus.filter(|(_, it)| matches!(it, (Visit::Refused, None)));
            outcome.unbounded = lacking.map(|(cpu, _)| cpu).collect();
            outcome.set_curves(&curves, (method, self.count), self.setup.host_id, self.setup.tsc);
        }
        outcome
    }

    fn now(&mut self) -> Timestamp {
        self.agent().and_then(|agent| agent.reader.now()).unwrap_or_default()
    }

    /// Hands on an outcome that holds for `ahead` from now, in case there is no later one.
    pub(super) fn publish(&mut self, ahead: Duration) -> Outcome {
        let end = Timestamp(self.now().0.saturating_add(ticks(ahead, self.setup.tsc)));
        let outcome = self.outcome(end);
        // While exact offsets stay as they are, another round adds nothing.
        let gist =
            |it: &Outcome| (it.threads.clone(), it.report.as_ref().map(|r| (r.bound_ns, r.jumps)));
        let is_exact = outcome.report.as_ref().is_none_or(|report| report.bound_ns == 0);
        if !is_exact || self.published.as_ref().map(gist) != Some(gist(&outcome)) {
            (self.setup.on_update)(&outcome);
            self.published = Some(outcome.clone());
        }
        outcome
    }

    /// The final outcome, after one more round if the guest is `alive`.
    pub(super) fn last(&mut self, alive: bool) -> Outcome {
        let end = self.now();
        if (alive || self.method == Some(Method::Kvm))
            && let Err(error) = self.next()
        {
            let (name, exact) = (&self.setup.name, self.method == Some(Method::Kvm));
            let level = if alive && !exact { Level::Warn } else { Level::Debug };
            log::log!(
                level,
                "{name}: no last round of clock sync, so its bound is wider: {error:#}"
            );
        }
        self.outcome(end)
    }

    pub(super) fn hang_up(&mut self) {
        if let Some(agent) = &mut self.agent {
            // The end of the connection tells the agent as much.
            let _ = agent.wire.send(OUTER, OUTER_STOP, &[]);
        }
    }
}

fn named(choice: SyncChoice) -> Option<Method> {
    match choice {
        SyncChoice::Kvm => Some(Method::Kvm),
        SyncChoice::Cpuid => Some(Method::Cpuid),
        SyncChoice::Vsock => Some(Method::Vsock),
        SyncChoice::Ptp => Some(Method::Ptp),
        SyncChoice::Auto | SyncChoice::None => None,
    }
}

/// A length of time on the trace clock.
fn ticks(time: Duration, tsc: Option<Tsc2Nsec>) -> u64 {
    let cycles = |tsc: Tsc2Nsec| (time.as_nanos() << tsc.shift) / u128::from(tsc.multiplier.max(1));
    tsc.map_or(time.as_nanos(), cycles).try_into().unwrap_or(u64::MAX)
}
