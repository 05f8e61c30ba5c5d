//! Records a workload of our own on this machine, and writes it as a version 6 file.
//!
//! No recorder is used, because each changes settings that the whole machine shares. This touches
//! only an instance of its own.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::process;

const TRACEFS: &str = "/sys/kernel/tracing";
const PAGE: usize = 4096;
/// With its length.
const CLOCK: &[u8] = b"\x07\0\0\0\0\0\0\0[local]";
const SYSTEMS: &str = "sched irq timer kmem syscalls exceptions filemap tlb signal task workqueue";
/// Adds itself to the pids that are traced. Then it starts programs, pipes data and walks files.
const WORKLOAD: &str = r#"echo $$ >>"$1/set_event_pid"; echo 1 >"$1/tracing_on"
    for _ in 1 2 3 4 5 6 7 8; do
      ls -lR /etc 2>&1 | sort | cksum
      dd if=/dev/zero bs=64 count=2000 status=none | dd bs=64 status=none | cksum
      sleep 0.001
    done
    echo 0 >"$1/tracing_on""#;

struct Instance(PathBuf);

impl Drop for Instance {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.0) {
            eprintln!("cannot remove {}: {error}", self.0.display());
        }
    }
}

pub(super) struct Recording {
    /// All of the file before the table of CPUs.
    head: Vec<u8>,
    /// The sub-buffers of each CPU.
    cpus: Vec<PathBuf>,
    pub(super) events: u64,
    pub(super) formats: usize,
}

impl Recording {
    /// Records at least this many `events`, and keeps them in `scratch`.
    pub(super) fn make(scratch: &Path, events: u64) -> Result<Self> {
        let path = Path::new(TRACEFS).join(format!("instances/bench-{}", std::process::id()));
        fs::create_dir(&path).context("this benchmark needs root, and tracefs mounted")?;
        let instance = Instance(path);
        let set = |name: &str, value: &str| fs::write(instance.0.join(name), value);
        set("tracing_on", "0")?;
        set("buffer_size_kb", "32768")?;
        set("options/event-fork", "1")?;
        for system in SYSTEMS.split(' ').filter(|s| instance.0.join("events").join(s).exists()) {
            set(&format!("events/{system}/enable"), "1")?;
        }
        let count = fs::read_dir(instance.0.join("per_cpu"))?.count();
        let cpus: Vec<_> = (0..count).map(|cpu| scratch.join(format!("cpu{cpu}"))).collect();
        let mut read = 0;
        while read < events {
            let mut workload = Command::new("sh");
            process::run(
                workload.args(["-c", WORKLOAD, "sh"]).arg(&instance.0).stdout(Stdio::null()),
            )?;
            let before = std::mem::take(&mut read);
            for (cpu, spool) in cpus.iter().enumerate() {
                read += drain(&instance.0.join(format!("per_cpu/cpu{cpu}")), spool)?;
            }
            ensure!(read > before, "the workload gave no events: run this outside a pid namespace");
        }
        let (head, formats) = head(count)?;
        Ok(Self { head, cpus, events: read, formats })
    }

    /// Writes the events `repeats` times over, each time an hour later.
    pub(super) fn write(&self, path: &Path, repeats: u64) -> Result<()> {
        let mut start = self.head.clone();
        let first = (start.len() + 16 * self.cpus.len() + CLOCK.len()).next_multiple_of(PAGE);
        let mut offset = first as u64;
        for spool in &self.cpus {
            let size = repeats * spool.metadata()?.len();
            start.extend([offset, size].map(u64::to_le_bytes).as_flattened());
            offset += size;
        }
        start.extend(CLOCK);
        start.resize(first, 0);
        let (mut out, mut page) = (BufWriter::new(File::create(path)?), [0; PAGE]);
        out.write_all(&start)?;
        for spool in &self.cpus {
            for hour in 0..repeats {
                let mut pages = BufReader::new(File::open(spool)?);
                while pages.read_exact(&mut page).is_ok() {
                    let (time, entries) = page.split_first_chunk().context("a page has a time")?;
                    let time = u64::from_le_bytes(*time) + hour * 3_600_000_000_000;
                    out.write_all(&time.to_le_bytes())?;
                    out.write_all(entries)?;
                }
            }
        }
        Ok(out.flush()?)
    }
}

/// Appends a CPU's sub-buffers to `spool`. Returns how many of its events have been read in all.
fn drain(cpu: &Path, spool: &Path) -> Result<u64> {
    let mut pipe = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(cpu.join("trace_pipe_raw"))?;
    let (mut spool, mut page) =
        (OpenOptions::new().create(true).append(true).open(spool)?, [0; PAGE]);
    loop {
        match pipe.read(&mut page) {
            Ok(0) => break,
            Ok(_) => spool.write_all(&page)?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) => return Err(error.into()),
        }
    }
    let stats = fs::read_to_string(cpu.join("stats"))?;
    let count = stats.lines().find_map(|line| line.strip_prefix("read events: "));
    Ok(count.context("the kernel does not count the events read")?.parse()?)
}

/// The metadata with every format of this kernel, and the number of those.
fn head(cpus: usize) -> Result<(Vec<u8>, usize)> {
    let root = Path::new(TRACEFS);
    let sized = |path: &Path, width: usize| -> Result<Vec<u8>> {
        // Some of these files answer only the first read, so that must be a large one.
        let mut text = Vec::new();
        File::open(path)
            .and_then(|file| BufReader::new(file).bytes().try_for_each(|b| b.map(|b| text.push(b))))
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok([&(text.len() as u64).to_le_bytes()[..width], &text].concat())
    };
    let mut total = 0;
    let mut formats = |system: &Path| -> Result<Vec<u8>> {
        let paths = fs::read_dir(system)?.flatten().map(|event| event.path().join("format"));
        let texts = paths.filter(|path| path.exists()).map(|path| sized(&path, 8));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        total += texts.len();
        Ok([&(texts.len() as u32).to_le_bytes()[..], &texts.concat()].concat())
    };
    let mut head = b"\x17\x08\x44tracing6\0\0\x08".to_vec();
    head.extend((PAGE as u32).to_le_bytes());
    for name in ["header_page", "header_event"] {
        head.extend([name.as_bytes(), b"\0", &sized(&root.join("events").join(name), 8)?].concat());
    }
    head.extend(formats(&root.join("events/ftrace"))?);
    let systems = fs::read_dir(root.join("events"))?.flatten();
    let systems: Vec<_> =
        systems.filter(|s| s.path().is_dir() && s.file_name() != "ftrace").collect();
    head.extend((systems.len() as u32).to_le_bytes());
    for system in systems {
        head.extend(
            [system.file_name().as_encoded_bytes(), b"\0", &formats(&system.path())?].concat(),
        );
    }
    head.extend(sized("/proc/kallsyms".as_ref(), 4)?);
    head.extend(sized(&root.join("printk_formats"), 4)?);
    head.extend(sized(&root.join("saved_cmdlines"), 8)?);
    head.extend((cpus as u32).to_le_bytes());
    // One option, which announces the clock after the table.
    head.extend(b"options  \0\x04\0\0\0\0\0\0\0flyrecord\0");
    Ok((head, total))
}
