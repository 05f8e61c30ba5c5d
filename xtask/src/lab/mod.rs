//! The lab: an emulated KVM host with real KVM guests and real vsock.
//!
//! QEMU emulates an AMD or Arm machine that runs a Debian kernel, and that kernel runs the guests. The
//! host has no network card and sees only two scratch directories of this machine. It is booted
//! once and saved, and each [`Lab`] resumes that state. `docs/development.md` lists what a script
//! finds there.

pub mod command;
mod image;
mod kernel;
mod libvirt;
mod machine;
pub mod marks;
mod tree;

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::cargo::Programs;
use crate::native::Native;
use crate::process::{Output, quote};
use image::Image;
pub use kernel::Kernel;
use machine::{Machine, Shares};

/// Which lab to start. Each has a saved state of its own.
#[derive(clap::Args, Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Config {
    /// The kernel of the host and the guests
    #[arg(long, value_enum, default_value_t)]
    pub kernel: Kernel,
    /// How many CPUs the host has. With more than 3, Linux 6.1 and older allow for 255
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(3..))]
    pub cpus: u8,
    /// How many guests are running at the start
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=4))]
    pub guests: u8,
    /// How many vCPUs each of them has
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    pub vcpus: u8,
    /// Use hardware virtualisation, which must allow nesting
    #[arg(long)]
    pub kvm: bool,
    /// Have the host's kernel take its TSC for unstable
    #[arg(long)]
    pub unstable_tsc: bool,
    /// Give the host two NUMA nodes, the second with CPU 2. Balancing is off
    #[arg(long)]
    pub numa: bool,
    /// Set the host's CPU 2 aside, with isolcpus and nohz_full
    #[arg(long)]
    pub isolated: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            kernel: Kernel::default(),
            cpus: 3,
            guests: 1,
            vcpus: 2,
            kvm: false,
            unstable_tsc: false,
            numa: false,
            isolated: false,
        }
    }
}

/// A running lab. Only one runs on a machine at a time, so drop it as soon as it has served.
pub struct Lab {
    machine: RefCell<Machine>,
    control: TempDir,
    jobs: Cell<u32>,
    timeout: Cell<Duration>,
    /// What was started.
    pub config: Config,
    /// Runs readers on this machine, in the directory that [`fetch`](Self::fetch) fills.
    pub native: Native,
}

impl Lab {
    /// How long a script may take, unless [`set_timeout`](Self::set_timeout) says otherwise.
    pub const TIMEOUT: Duration = Duration::from_secs(240);

    /// Starts a lab that has `programs` on the `PATH` of the host and of each guest.
    pub fn start(config: Config, programs: &Programs) -> Result<Self> {
        let native = Native::new(programs)?;
        let image = Image::new(&config)?;
        let control = tempfile::Builder::new().prefix("tracer-lab-").tempdir()?;
        fs::write(control.path().join("additions.cpio"), image.additions(programs)?.pack()?)?;
        fs::write(
            control.path().join("now"),
            SystemTime::UNIX_EPOCH.elapsed()?.as_secs().to_string(),
        )?;
        let shares = Shares { control: control.path(), out: native.dir() };
        let machine = RefCell::new(Machine::start(&config, &image, shares)?);
        Ok(Self {
            machine,
            control,
            jobs: Cell::new(0),
            timeout: Self::TIMEOUT.into(),
            config,
            native,
        })
    }

    /// Sets how long each later script may take.
    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout.set(timeout);
    }

    /// Runs a busybox `sh` script on the host, as root in `/tmp`.
    ///
    /// Each script has a shell of its own. What it starts in the background keeps running.
    pub fn sh(&self, script: &str) -> Result<Output> {
        let job = self.submit(script)?;
        if let Some(output) = self.collect(job, self.timeout.get())? {
            return Ok(output);
        }
        let peek = self.submit(&format!("cat /run/jobs/{job}.out; cat /run/jobs/{job}.err >&2"))?;
        let so_far = self.collect(peek, Duration::from_secs(20))?;
        let so_far = so_far.map_or("the lab does not answer".into(), |o| o.stdout + &o.stderr);
        bail!(
            "not done after {:?}: {script}\n--- so far\n{so_far}{}",
            self.timeout.get(),
            self.log()
        )
    }

    /// As [`sh`](Self::sh), but every command must succeed. Returns standard output.
    pub fn run(&self, script: &str) -> Result<String> {
        let output = self.sh(&format!("set -e; {script}"))?;
        output.checked().with_context(|| format!("on the host: {script}"))
    }

    /// As [`sh`](Self::sh), in guest `n`. It is reached over TCP, which leaves vsock alone.
    pub fn guest(&self, n: u8, script: &str) -> Result<Output> {
        self.sh(&format!("in_guest_apart {n} {}", quote(script)))
    }

    /// As [`run`](Self::run), in guest `n`.
    pub fn guest_run(&self, n: u8, script: &str) -> Result<String> {
        let output = self.guest(n, &format!("set -e; {script}"))?;
        output.checked().with_context(|| format!("in guest {n}: {script}"))
    }

    /// Copies a file of the host to this machine, under the same name, and returns its path.
    pub fn fetch(&self, path: &str) -> Result<PathBuf> {
        self.run(&format!("cp {} /out/", quote(path)))?;
        Ok(self.native.dir().join(Path::new(path).file_name().context("no file is named")?))
    }

    /// Writes a file on the host.
    pub fn put(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        fs::write(self.control.path().join("put"), contents)?;
        self.run(&format!("cat /run/control/put >{}", quote(path))).map(drop)
    }

    /// Gives the host Debian's Docker, Podman, LXC and runc, which are too big for every lab.
    pub fn add_container_engines(&self) -> Result<()> {
        self.unpack(&image::container_engines()?, "/usr")
    }

    /// Gives the host QEMU's tools for disks, `dmsetup` and `mke2fs`.
    pub fn add_storage_tools(&self) -> Result<()> {
        self.unpack(&image::storage_tools()?, "/usr")
    }

    /// Gives the host Debian's Prometheus.
    pub fn add_prometheus(&self) -> Result<()> {
        self.unpack(&image::prometheus()?, "/usr")
    }

    /// Puts files of text in `/opt/lab`, and beside them the modules for devices that not every
    /// lab needs.
    pub(crate) fn add_files(&self, files: &[(&str, &'static str)]) -> Result<()> {
        let mut tree = image::optional_modules(self.config.kernel)?;
        files.iter().for_each(|&(name, text)| tree.add_text(name, text));
        self.unpack(&tree, "/opt/lab")
    }

    fn unpack(&self, tree: &tree::Tree, directory: &str) -> Result<()> {
        fs::write(self.control.path().join("archive"), tree.pack()?)?;
        // By itself, cpio would cross to this machine for every few kilobytes.
        self.run(&format!("cd {directory}; dd if=/run/control/archive bs=1M | cpio -i")).map(drop)
    }

    /// The end of the host's console, where its kernel complains.
    pub fn log(&self) -> String {
        self.machine.borrow().log()
    }

    fn submit(&self, script: &str) -> Result<u32> {
        let job = self.jobs.replace(self.jobs.get() + 1);
        fs::write(self.control.path().join(format!("{job}.sh")), script)?;
        self.machine.borrow_mut().send(&job.to_string())?;
        Ok(job)
    }

    /// Waits for the line `JOB STATUS`. Those of jobs that were given up on are skipped.
    fn collect(&self, job: u32, limit: Duration) -> Result<Option<Output>> {
        let deadline = Instant::now() + limit;
        let machine = self.machine.borrow();
        while let Some(line) =
            machine.receive(deadline.saturating_duration_since(Instant::now()))?
        {
            if let Some(status) = line.strip_prefix(&format!("{job} ")) {
                let read = |stream| -> Result<String> {
                    let bytes = fs::read(self.control.path().join(format!("{job}.{stream}")))?;
                    Ok(String::from_utf8_lossy(&bytes).into_owned())
                };
                let (stdout, stderr) = (read("out")?, read("err")?);
                return Ok(Some(Output { status: status.parse()?, stdout, stderr }));
            }
        }
        Ok(None)
    }
}
