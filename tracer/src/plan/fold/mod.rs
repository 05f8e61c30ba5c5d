//! Folds the flags, in order, into a plan: those about the whole run here, a machine's in
//! [`machine`].

mod machine;

use std::collections::HashSet;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{ArgMatches, ValueEnum};

use super::flags::{self, FlagScope, Given, Mode};
use super::{
    BufferPlan, DEFAULT_TIMEOUT, Detail, ExitsOf, GuestPlan, KeyFile, ListenerPlan, Plan,
    SyncChoice, Target, listener,
};
use crate::base::clock::Clock;
use crate::base::text::path_component;
use crate::format::catalog::Preset;
use machine::MachineFlags;

struct GuestFlags {
    target: Target,
    machine: MachineFlags,
    arguments: Vec<String>,
    key_file: Option<PathBuf>,
}

struct Fold {
    mode: Mode,
    plan: Plan,
    host: MachineFlags,
    guests: Vec<GuestFlags>,
    /// Whether the next flag is for the latest guest, and not for the host.
    in_guest: bool,
    key_file: Option<PathBuf>,
    has_io: bool,
    /// `--kvm` itself was given.
    wants_all_vms: bool,
}

impl Plan {
    /// From a subcommand that was built with [`flags::add_flags`].
    pub(crate) fn from_matches(matches: &ArgMatches, mode: Mode) -> Result<Self> {
        let (given, command) = flags::in_order(matches, mode)?;
        let plan = Self {
            output: "trace.dat".into(),
            timeout: DEFAULT_TIMEOUT,
            command,
            ..Self::default()
        };
        let host = MachineFlags::new();
        let (guests, in_guest, key_file, has_io, wants_all_vms) = Default::default();
        let mut fold = Fold { mode, plan, host, guests, in_guest, key_file, has_io, wants_all_vms };
        given.iter().try_for_each(|given| fold.take(given))?;
        let plan = fold.finish()?;
        listener::ensure_fits(&plan, &given)?;
        Ok(plan)
    }

    /// From the words that a host has sent, or that a test has.
    pub(crate) fn from_words(words: &[String], mode: Mode) -> Result<Self> {
        Self::from_matches(&flags::parse(words, mode)?, mode)
    }
}

impl Fold {
    fn guest(&mut self) -> Option<&mut GuestFlags> {
        if self.in_guest { self.guests.last_mut() } else { None }
    }

    fn take(&mut self, given: &Given) -> Result<()> {
        if given.flag.name == "-C" {
            self.take_clock(given)?;
        }
        if given.flag.scope == FlagScope::Run {
            return self.take_for_run(given);
        }
        let Some(guest) = self.guest() else { return self.host.take(given) };
        // The host sees to these itself, or sends them only to an agent that is a tracer.
        if !["-C", "--file-version", "--compression", "--stop-on"].contains(&given.flag.name) {
            guest.arguments.extend(given.words()?);
        }
        guest.machine.take(given)
    }

    fn take_clock(&mut self, given: &Given) -> Result<()> {
        self.plan.tsc_to_ns |= given.text()?.eq_ignore_ascii_case(Clock::TscWithRate.name());
        let clock = Clock::from_flag(given.text()?);
        let first = self.plan.clock.get_or_insert_with(|| clock.clone());
        ensure!(
            !self.in_guest || *first == clock,
            "host and guests share one clock, and this asks for {first} and {clock}: \
             give -C once, before the first -A"
        );
        Ok(())
    }

    fn take_for_run(&mut self, given: &Given) -> Result<()> {
        let plan = &mut self.plan;
        match given.flag.name {
            "-A" => {
                let (target, machine) = (given.text()?.parse()?, MachineFlags::new());
                self.guests.push(GuestFlags {
                    target,
                    machine,
                    arguments: Vec::new(),
                    key_file: None,
                });
                self.in_guest = true;
            }
            "-B" | "--container" => {
                let name = given.text()?.to_owned();
                ensure!(!name.is_empty(), "{} needs a name", given.flag.name);
                let buffer = match given.flag.name {
                    "-B" => BufferPlan { name, ..BufferPlan::default() },
                    _ => BufferPlan { container: Some(name), ..BufferPlan::default() },
                };
                self.host.switch_to(buffer, self.mode);
                self.in_guest = false;
            }
            "--name" => {
                let guest = self.guest().ok_or_else(|| anyhow!("--name belongs after an -A"))?;
                guest.target.name =
                    Some(given.text()?.into()).filter(|name: &String| !name.is_empty());
            }
            "--key-file" => match self.guest() {
                Some(guest) => guest.key_file = Some(given.value.clone().into()),
                None => self.key_file = Some(given.value.clone().into()),
            },
            "-F" if self.in_guest => {
                bail!("the command runs on the host, so -F belongs before the first -A")
            }
            "-F" => plan.command_only = true,
            "--proc-map" if self.in_guest => {
                bail!("an agent sends no address maps, so --proc-map belongs before the first -A")
            }
            "--proc-map" => plan.address_maps = true,
            "--fork" => plan.leaves_command = true,
            "-o" if self.mode == Mode::Profile => {
                plan.profile.file = Some(given.value.clone().into())
            }
            "-o" => plan.output = given.value.clone().into(),
            "--temp" => plan.spool_directory = Some(given.value.clone().into()),
            "-N" | "-V" => {
                let earlier = plan.listener.replace(ListenerPlan::from_flag(given)?);
                ensure!(earlier.is_none(), "a recording goes to one listener: give -N or -V once");
            }
            "-G" => plan.profile.global_interrupts = true,
            "--by-comm" => plan.profile.by_name = true,
            "-m" => plan.cap = Some(positive::<u32>(given).map(u64::from)? << 10),
            "--min-free" => plan.min_free = Some(number::<u32>(given).map(u64::from)? << 20),
            "-a" => plan.all_instances = true,
            "-t" if self.mode == Mode::Extract => plan.with_top = true,
            "--stderr" => plan.avoids_stdout = true,
            "--debug" => plan.verbose = Some("debug".into()),
            "-q" => plan.quiet = true,
            "--kvm" => (plan.kvm, self.wants_all_vms) = (true, true),
            "--io" => (plan.kvm, self.has_io) = (true, true),
            "--tsc2nsec" => plan.tsc_to_ns = true,
            "--date" => plan.date = true,
            "--ts-offset" => plan.ts_offset = Some(number(given)?),
            "--flight" => plan.flight = true,
            "--fail-on-loss" => plan.fail_on_loss = true,
            "--tsync" => {
                plan.sync = SyncChoice::from_str(given.text()?, true)
                    .map_err(|_| anyhow!("--tsync takes auto, kvm, cpuid, vsock, ptp or none"))?;
            }
            "--tsync-interval" => match u32::try_from(number::<i32>(given)?) {
                Ok(ms) => plan.sync_interval = Some(Duration::from_millis(ms.into())),
                Err(_) => plan.sync = SyncChoice::None,
            },
            "--timeout" => plan.timeout = Duration::from_secs(positive::<u32>(given)?.into()),
            "--notimeout" => plan.wait_for_metadata = true,
            // Sockets and TCP are what these ask for, and all that we use.
            "--nofifos" | "-t" => {}
            "--user" => plan.user = Some(given.text()?.into()),
            "--daemonize" => plan.daemonize = true,
            "--verbose" => plan.verbose = Some(given.text()?.into()),
            name => bail!("{name} is not implemented"),
        }
        Ok(())
    }

    fn finish(self) -> Result<Plan> {
        let Self { mode, mut plan, mut host, guests, mut key_file, has_io, wants_all_vms, .. } =
            self;
        host.close(mode);
        if let Some(listener) = &mut plan.listener {
            listener.key_file = key_file.take();
        }
        plan.version = host.version(None)?;
        let has_host_preset = if mode == Mode::Agent {
            host.fill_with(Preset::Guest);
            false
        } else if plan.kvm {
            host.add_preset(Preset::Host);
            true
        } else {
            !guests.is_empty() && host.fill_with(Preset::Host)
        };
        if has_io {
            host.add_preset(Preset::HostIo);
        }
        plan.host = host.finish(mode, plan.command_only, plan.clock.as_ref())?;
        plan.host.is_flight = plan.flight;
        if has_host_preset && !wants_all_vms && !guests.is_empty() {
            plan.exits_of = ExitsOf::Guests;
        }
        let key_file = key_file.map(|path| KeyFile { path, is_shared: guests.len() > 1 });
        plan.host.detail = match (has_io, has_host_preset) {
            (true, _) => Detail::Io,
            (false, true) => Detail::Throttling,
            (false, false) => Detail::Events,
        };
        for (number, guest) in guests.into_iter().enumerate() {
            plan.guests.push(guest.finish(number, mode, &plan, key_file.as_ref())?);
        }

        let mut names = HashSet::new();
        if let Some(twin) = plan.guests.iter().find(|guest| !names.insert(&guest.name)) {
            bail!("two guests are called {}: tell them apart with --name", twin.name);
        }
        ensure!(
            key_file.is_none() || !plan.guests.is_empty(),
            "--key-file is for guests, and there is none: name one with -A"
        );
        ensure!(!plan.command_only || !plan.command.is_empty(), "-F needs a command to trace");
        ensure!(!plan.leaves_command || !plan.command.is_empty(), "--fork needs a command to run");
        let has_tasks = plan.host.buffers.iter().any(|buffer| !buffer.pids.is_empty());
        ensure!(
            !plan.address_maps || has_tasks || !plan.command.is_empty(),
            "--proc-map needs a command or -P, to say whose maps"
        );
        ensure!(plan.user.is_none() || !plan.command.is_empty(), "--user needs a command to run");
        ensure!(
            !plan.flight || !plan.fail_on_loss,
            "--flight overwrites old events by design: leave out --fail-on-loss"
        );
        ensure!(!plan.date || plan.ts_offset.is_none(), "give --date or --ts-offset, not both");
        let latency = plan.host.buffers.iter().any(BufferPlan::is_latency);
        ensure!(
            !latency
                || (plan.guests.is_empty()
                    && !matches!(mode, Mode::Stream | Mode::Profile | Mode::Agent)),
            "a latency tracer gives a report in text, which cannot be merged, streamed or profiled: \
             record it by itself"
        );
        Ok(plan)
    }
}

impl GuestFlags {
    fn finish(
        mut self,
        number: usize,
        mode: Mode,
        plan: &Plan,
        key: Option<&KeyFile>,
    ) -> Result<GuestPlan> {
        let name = path_component(&self.target.name.clone().unwrap_or(format!("unnamed-{number}")));
        let flags = |preset: Preset| {
            preset.events().into_iter().flat_map(|event| ["-e", event]).map(String::from)
        };
        self.machine.close(mode);
        if mode == Mode::Profile {
            self.arguments.push("--profile".into());
        }
        let is_filled = self.machine.fill_with(Preset::Guest);
        if plan.host.detail == Detail::Io {
            self.machine.add_preset(Preset::GuestIo);
            self.arguments.splice(0..0, flags(Preset::GuestIo));
        }
        if is_filled {
            self.arguments.splice(0..0, ["-i".into()].into_iter().chain(flags(Preset::Guest)));
        }
        let version = self.machine.version(Some(plan.version))?;
        let machine = self.machine.finish(Mode::Agent, false, None)?;
        ensure!(
            !machine.buffers.iter().any(BufferPlan::is_latency),
            "a latency tracer gives a report in text, which an agent cannot send: \
             run `tracer record` in {name}"
        );
        let key_file =
            self.key_file.map(|path| KeyFile { path, is_shared: false }).or(key.cloned());
        Ok(GuestPlan {
            target: self.target,
            name,
            machine,
            arguments: self.arguments,
            version,
            key_file,
        })
    }
}

fn number<T: FromStr>(given: &Given) -> Result<T> {
    let text = given.text()?;
    text.parse().map_err(|_| anyhow!("{} takes a whole number, not \"{text}\"", given.flag.name))
}

fn positive<T: FromStr + Default + PartialOrd>(given: &Given) -> Result<T> {
    let value = number(given)?;
    ensure!(value > T::default(), "{} takes a number above 0", given.flag.name);
    Ok(value)
}
