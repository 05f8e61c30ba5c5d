//! Runs the cases one at a time, each in the lab that it asks for.

use std::cell::RefCell;
use std::env;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use libtest_mimic::{Arguments, Trial};
use xtask::cargo::{Profile, Programs};
use xtask::lab::{Config, Kernel, Lab};
use xtask::native::Native;
use xtask::test::{DEV, FULL, KERNEL, KVM, NAMES};

#[derive(Clone, Copy)]
enum Body {
    Lab(fn(&Lab) -> Result<()>),
    Native(fn(&Native) -> Result<()>),
}

/// One test. It fails by returning an error or by panicking.
#[derive(Clone)]
pub(crate) struct Case {
    name: &'static str,
    body: Body,
    kernels: Vec<Kernel>,
    cpus: u8,
    guests: u8,
    unstable_tsc: bool,
    numa: bool,
    isolated: bool,
    slow: bool,
    clean: bool,
}

impl Case {
    /// A quick test that gets a fresh lab, on the default kernel with one guest.
    pub(crate) fn lab(name: &'static str, body: fn(&Lab) -> Result<()>) -> Self {
        Self::new(name, Body::Lab(body))
    }

    /// A quick test that only reads files, and so needs no lab.
    pub(crate) fn native(name: &'static str, body: fn(&Native) -> Result<()>) -> Self {
        Self::new(name, Body::Native(body))
    }

    fn new(name: &'static str, body: Body) -> Self {
        Self {
            name,
            body,
            kernels: vec![Kernel::default()],
            cpus: Config::default().cpus,
            guests: 1,
            unstable_tsc: false,
            numa: false,
            isolated: false,
            slow: false,
            clean: false,
        }
    }

    /// Runs only with `--full`.
    pub(crate) fn full(self) -> Self {
        Self { slow: true, ..self }
    }

    /// Runs on each of these. Any but the default kernel needs `--full`.
    pub(crate) fn kernels(self, kernels: &[Kernel]) -> Self {
        Self { kernels: kernels.into(), ..self }
    }

    /// Runs on the default kernel, and with `--full` on the others too.
    pub(crate) fn all_kernels(self) -> Self {
        self.kernels(&Kernel::ALL)
    }

    /// Has a host of this many CPUs.
    pub(crate) fn cpus(self, cpus: u8) -> Self {
        Self { cpus, ..self }
    }

    /// Has this many guests running at its start.
    pub(crate) fn guests(self, guests: u8) -> Self {
        Self { guests, ..self }
    }

    /// Has a host whose kernel takes its TSC for unstable.
    pub(crate) fn unstable_tsc(self) -> Self {
        Self { unstable_tsc: true, ..self }
    }

    /// Has a host of two NUMA nodes.
    pub(crate) fn numa(self) -> Self {
        Self { numa: true, ..self }
    }

    /// Has a host whose CPU 2 is isolated.
    pub(crate) fn isolated(self) -> Self {
        Self { isolated: true, ..self }
    }

    /// Promises to leave nothing running and nothing changed but files in `/tmp` and `/out`, so
    /// that the next case can have the same lab.
    pub(crate) fn clean(self) -> Self {
        Self { clean: true, ..self }
    }

    fn run(&self, config: Config, programs: &Programs) -> Result<()> {
        match self.body {
            Body::Native(body) => body(&Native::new(programs)?),
            Body::Lab(body) => {
                let lab = match SPARE.take().filter(|lab| lab.config == config) {
                    Some(lab) => tidy(lab)?,
                    None => Lab::start(config, programs)?,
                };
                let start = Instant::now();
                body(&lab).map_err(|error| anyhow!("{error:#}{}", lab.log()))?;
                let log = lab.log();
                let oopsed = ["Oops", "kernel BUG"].iter().any(|word| log.contains(word));
                ensure!(!oopsed, "the host's kernel crashed{log}");
                print!("({:.0?}) ", start.elapsed());
                SPARE.set(self.clean.then_some(lab));
                Ok(())
            }
        }
    }
}

thread_local! {
    /// The lab that the last case left clean.
    static SPARE: RefCell<Option<Lab>> = const { RefCell::new(None) };
}

fn tidy(lab: Lab) -> Result<Lab> {
    lab.set_timeout(Lab::TIMEOUT);
    lab.run("find /tmp /out -mindepth 1 -maxdepth 1 ! -name 'vm?.log' -exec rm -rf {} +")?;
    Ok(lab)
}

/// Runs the cases of each topic that the command line and the environment select.
pub(crate) fn run(topics: impl IntoIterator<Item = (&'static str, Vec<Case>)>) -> Result<ExitCode> {
    let is_set = |name| env::var_os(name).is_some();
    let mut arguments = Arguments::from_args();
    // One thread is the main thread, which a lab must not outlive.
    arguments.test_threads = Some(1);

    let forced = env::var(KERNEL).ok().map(|name| Kernel::named(&name)).transpose()?;
    let mut runs = Vec::new();
    for (topic, cases) in topics {
        for case in cases {
            for &kernel in forced.as_ref().map_or(&case.kernels[..], std::slice::from_ref) {
                let usual = kernel == Kernel::default();
                if is_set(FULL) || ((usual || forced.is_some()) && !case.slow) {
                    let suffix = if usual { String::new() } else { format!("@{kernel}") };
                    let config = Config {
                        kernel,
                        cpus: case.cpus,
                        guests: case.guests,
                        kvm: is_set(KVM),
                        unstable_tsc: case.unstable_tsc,
                        numa: case.numa,
                        isolated: case.isolated,
                        ..Config::default()
                    };
                    runs.push((format!("{topic}::{}{suffix}", case.name), config, case.clone()));
                }
            }
        }
    }
    let words = env::var(NAMES).unwrap_or_default();
    runs.retain(|(name, ..)| words.split(' ').any(|word| name.contains(word)));
    // Cases that can share a lab are neighbours.
    runs.sort_by_key(|(_, config, case)| (matches!(case.body, Body::Lab(_)), *config, !case.clean));

    let programs = Programs::build(Profile { dev: is_set(DEV) })?;
    let trials = runs.into_iter().map(|(name, config, case)| {
        let programs = programs.clone();
        Trial::test(name, move || {
            // At once, as a panic would: the list of failures may be a long way off.
            let failure = case.run(config, &programs).err().map(|error| format!("{error:#}"));
            failure.inspect(|text| eprintln!("\n{text}")).map_or(Ok(()), |text| Err(text.into()))
        })
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    SPARE.take();
    let ran = conclusion.num_passed + conclusion.num_failed;
    ensure!(ran > 0 || arguments.list, "no test has such a name; slow ones need --full");
    Ok(conclusion.exit_code())
}
