//! The QEMU process that is the lab's host: booting it, saving it, resuming it.
//!
//! Its first serial port is the console, kept in a file. The second is QEMU's standard input and
//! output, and carries short lines: see `scripts/host.sh` and `scripts/resume.sh`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::Config;
use super::image::Image;
use crate::arch::Arch;
use crate::cargo::emulator_plugin;
use crate::debian::{cache, digest, lock};
use crate::process::tail;

/// Several times what a boot with four guests takes on a busy machine.
const BOOT_LIMIT: Duration = Duration::from_secs(900);

/// The directories of this machine that the host sees.
#[derive(Clone, Copy)]
pub(super) struct Shares<'a> {
    /// For the lab's own use. The console and QEMU's messages are kept here too.
    pub(super) control: &'a Path,
    pub(super) out: &'a Path,
}

/// A running host. It ends with this value, or with the thread that started it.
pub(super) struct Machine {
    qemu: Child,
    lines: Receiver<String>,
    control: PathBuf,
    lock: Option<File>,
}

impl Machine {
    /// Returns once the host waits for jobs.
    pub(super) fn start(config: &Config, image: &Image, shares: Shares<'_>) -> Result<Self> {
        let key = digest(&format!("{:?} {}", hardware(config), image.host.fingerprint()?));
        let name = format!("lab-{}-{}x{}-{key}", config.kernel, config.guests, config.vcpus);
        let dir = cache()?.join(name);
        let (initramfs, state) = (dir.join("host.cpio"), dir.join("state"));
        let spawn = |more: &[String]| Self::spawn(config, image, &initramfs, shares, more);

        // This may wait for cargo, which nobody else should have to.
        emulator_plugin()?;
        // Two labs at once starve each other.
        let lock = lock("lock", "another lab to end")?;
        if !state.exists() {
            fs::create_dir_all(&dir)?;
            fs::write(&initramfs, image.host.pack()?)?;
        }
        // Hardware boots quickly, and cannot always save a machine that runs guests of its own. A
        // resumed arm64 host can lose a CPU's timer, and hang.
        let mut machine = if config.kvm || image.arch == Arch::Arm64 {
            let machine = spawn(&[])?;
            machine.expect("booted", BOOT_LIMIT)?;
            machine
        } else {
            if !state.exists() {
                eprintln!(
                    "lab: booting Linux {} with {} guest(s), once",
                    config.kernel, config.guests
                );
                let monitor = shares.control.join("monitor");
                let option = format!("unix:{},server,nowait", escape(&monitor));
                spawn(&["-monitor".into(), option])?.save(&monitor, &state)?;
            }
            spawn(&["-incoming".into(), format!("file:{}", state.display())])?
        };
        machine.lock = Some(lock);
        machine.wake()?;
        Ok(machine)
    }

    fn spawn(
        config: &Config,
        image: &Image,
        initramfs: &Path,
        shares: Shares<'_>,
        more: &[String],
    ) -> Result<Self> {
        let mut command =
            image.emulator.command(&format!("usr/bin/qemu-system-{}", image.arch.machine()));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(image.emulator.join(firmware));
        }
        command.args(hardware(config)).args(more);
        if !config.kvm && image.arch == Arch::Amd64 {
            command.arg("-plugin").arg(format!("file={}", escape(emulator_plugin()?)));
        }
        command.arg("-kernel").arg(&image.kernel).arg("-initrd").arg(initramfs);
        for (tag, dir) in [("control", shares.control), ("out", shares.out)] {
            let share = format!("local,path={},mount_tag={tag},security_model=none", escape(dir));
            command.args(["-virtfs", &share]);
        }
        command.arg("-serial").arg(format!("file:{}", shares.control.join("console").display()));
        command.args(["-serial", "stdio"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::create(shares.control.join("qemu.log"))?);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };

        let mut qemu = command.spawn().context("cannot start QEMU")?;
        let port = BufReader::new(qemu.stdout.take().context("QEMU has no output")?);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || port.lines().map_while(Result::ok).try_for_each(|l| sender.send(l)));
        Ok(Self { qemu, lines, control: shares.control.into(), lock: None })
    }

    fn save(self, monitor: &Path, state: &Path) -> Result<()> {
        self.expect("booted", BOOT_LIMIT)?;
        let partial = state.with_extension("part");
        let mut monitor = UnixStream::connect(monitor).context("cannot reach QEMU's monitor")?;
        writeln!(monitor, "migrate_set_parameter max-bandwidth 10G")?;
        writeln!(monitor, "migrate \"file:{}\"\ninfo migrate", partial.display())?;
        // The command returns a moment before the last devices are written.
        let mut replies = BufReader::new(&monitor).lines();
        loop {
            let reply = replies.next().with_context(|| format!("the lab died{}", self.log()))??;
            match reply.strip_prefix("Migration status: ") {
                Some("completed") => break,
                Some("setup" | "active" | "device") => writeln!(&monitor, "info migrate")?,
                Some(status) => bail!("cannot save the lab: {status}"),
                None => ensure!(!reply.starts_with("Error"), "cannot save the lab: {reply}"),
            }
        }
        Ok(fs::rename(partial, state)?)
    }

    /// The port drops what it is sent until the state has loaded, so this keeps knocking.
    fn wake(&mut self) -> Result<()> {
        let deadline = Instant::now() + BOOT_LIMIT;
        while self.receive(Duration::from_millis(50))?.as_deref() != Some("awake") {
            ensure!(Instant::now() < deadline, "the lab does not wake up{}", self.log());
            self.send("")?;
        }
        self.expect("ready", BOOT_LIMIT)
    }

    fn expect(&self, word: &str, limit: Duration) -> Result<()> {
        let line = self.receive(limit)?;
        ensure!(line.as_deref() == Some(word), "the lab said {line:?}, not {word:?}{}", self.log());
        Ok(())
    }

    pub(super) fn send(&mut self, line: &str) -> Result<()> {
        let port = self.qemu.stdin.as_mut().context("QEMU has no input")?;
        writeln!(port, "{line}").with_context(|| format!("the lab died{}", self.log()))
    }

    /// The host's next line, if it comes in time.
    pub(super) fn receive(&self, limit: Duration) -> Result<Option<String>> {
        match self.lines.recv_timeout(limit) {
            Ok(line) => Ok(Some(line)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!("the lab died{}", self.log()),
        }
    }

    /// The end of the console and of QEMU's own messages, to append to an error.
    pub(super) fn log(&self) -> String {
        let section = |name| {
            let text = fs::read(self.control.join(name)).ok().filter(|text| !text.is_empty())?;
            Some(format!("\n--- {name}\n{}", tail(&String::from_utf8_lossy(&text))))
        };
        ["console", "qemu.log"].into_iter().filter_map(section).collect()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // These fail only if QEMU has ended already.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

/// The arguments that a saved state depends on. There is no network card.
fn hardware(config: &Config) -> Vec<String> {
    let accelerator = if config.kvm { "kvm" } else { "tcg,thread=multi" };
    let (board, cpu, console) = match config.kernel.arch() {
        Arch::Arm64 => ("virt,virtualization=on,gic-version=3", "neoverse-n1", "ttyAMA0"),
        Arch::Amd64 if config.kvm => ("pc", "host", "ttyS0"),
        // There KVM needs a constant TSC, which the emulator has but does not announce.
        Arch::Amd64 if config.kernel.is_real_time() => {
            ("pc", "max,la57=off,invtsc=on,x-force-features=on", "ttyS0")
        }
        Arch::Amd64 => ("pc", "max,la57=off", "ttyS0"),
    };
    let megabytes = 2048 + 512 * u32::from(config.guests);
    // Emulated time is uneven, and without tsc=reliable the kernel drops the TSC as a clock.
    let tsc = if config.unstable_tsc { "unstable" } else { "reliable" };
    let balancing = if config.numa { "numa_balancing=disable " } else { "" };
    let isolation =
        if config.isolated { "isolcpus=2 nohz_full=2 rcu_nocbs=2 irqaffinity=0 " } else { "" };
    let possible = if config.cpus > 3 { "possible_cpus=255 " } else { "" };
    let kernel = format!(
        "console={console} quiet mitigations=off panic=-1 tsc={tsc} cryptomgr.notests \
         {balancing}{isolation}{possible}GUESTS={} VCPUS={}",
        config.guests, config.vcpus
    );
    let cpus = config.cpus.to_string();
    let options = [
        ["-accel", accelerator],
        ["-machine", board],
        ["-cpu", cpu],
        ["-smp", &cpus],
        ["-m", &megabytes.to_string()],
        ["-display", "none"],
        ["-nodefaults", "-no-reboot"],
        ["-append", &kernel],
    ];
    let mut words: Vec<_> = options.as_flattened().iter().map(|&word| word.into()).collect();
    for (node, cpus) in ["0-1", "2"].into_iter().enumerate().filter(|_| config.numa) {
        words.extend([
            "-object".into(),
            format!("memory-backend-ram,id=node{node},size={}M", megabytes / 2),
        ]);
        words.extend(["-numa".into(), format!("node,cpus={cpus},memdev=node{node}")]);
    }
    words
}

/// A path as the value of one of QEMU's comma-separated options.
fn escape(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
