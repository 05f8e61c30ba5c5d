//! Timed work for the lab's guests, and the means to disturb it. Each command prints nanoseconds.
//!
//! | Command | What it does | What it prints |
//! |---|---|---|
//! | `alloc KIB` | Writes to each page of new memory | How long that took |
//! | `read FILE`, `write FILE [ROUNDS]` | Touches each page of a file in memory | The same |
//! | `count N` | Counts to N | The same |
//! | `exits N` | On x86, makes N exits that KVM handles by itself | The same |
//! | `naps COUNT US` | Sleeps for that long, so many times | The same |
//! | `port PORT COUNT GAP_US` | Reads an I/O port | The time in reads of over 5 ms |
//! | `timers MS` | Has timer interrupts wake thousands of watchers | How late that made it |
//! | `contend FILE MS` | Takes a spinlock that all who name the file share | The time in waits of over 50 ms |
//! | `ipis CPU MS` | Sends that CPU one IPI after another | How long that took |
//! | `spans COUNT MS` | Marks spans in which it waits for a thread on CPU 1, which works for that long | The longest |
//! | `disk DEVICE COUNT [WORD...]` | Reads 4 KiB at a time, past the guest's cache | A line for each: its sector and its time |
//! | `ping ADDRESS COUNT GAP_US` | Sends echo requests, one at a time | The same, with its number |
//! | `bursts MS GAP_MS` | Keeps its CPU for so long, again and again, until it is killed | |
//! | `epoch` | | On arm64, the raw clock's time when the counter was 0 |
//! | `where FILE` | | The physical address of each of its pages |
//! | `page-out PID` | Swaps out such pages, read from standard input, of a QEMU | |
//!
//! The words of `disk` are `write`, `flush` for a write and then a flush, of which only that is
//! timed, `depth=N` for so many at once, and `far=N` to put every Nth beyond the first 32 MiB.

mod devices;
mod kernel;
mod memory;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, hint, process, thread};

use anyhow::{Result, bail};
use rustix::thread::{CpuSet, sched_setaffinity};

fn spin(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {
        // Not `spin_loop`: in a guest, its `pause` would cause exits.
        (0..100).for_each(|step| _ = hint::black_box(step));
    }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn read_port(port: u64, count: u64, gap: Duration) -> Result<Duration> {
    let (ports, mut stalled) = (File::open("/dev/port")?, Duration::ZERO);
    for _ in 0..count {
        let took = timed(|| Ok(ports.read_exact_at(&mut [0], port)?))?;
        if took > Duration::from_millis(5) {
            stalled += took;
        }
        if !gap.is_zero() {
            spin(gap);
        }
    }
    Ok(stalled)
}

fn spans(count: u64, work: Duration) -> Result<Duration> {
    let mut marker = File::options().write(true).open("/sys/kernel/tracing/trace_marker")?;
    let ((ask, asked), (answer, answered)) = (mpsc::channel(), mpsc::channel());
    thread::Builder::new().name("backend".into()).spawn(move || {
        let mut cpus = CpuSet::new();
        cpus.set(1);
        sched_setaffinity(None, &cpus).expect("the guest has a CPU 1");
        for () in asked {
            spin(work);
            let _ = answer.send(());
        }
    })?;
    let mut longest = Duration::ZERO;
    for number in 0..count {
        let took = timed(|| {
            marker.write_all(format!("B|{}|request {number}", process::id()).as_bytes())?;
            ask.send(())?;
            answered.recv()?;
            Ok(marker.write_all(format!("E|{}", process::id()).as_bytes())?)
        })?;
        longest = longest.max(took);
    }
    Ok(longest)
}

fn main() -> Result<()> {
    let words: Vec<_> = env::args().skip(1).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let millis = |text: &str| text.parse().map(Duration::from_millis);
    let time = match words[..] {
        ["alloc", kib] => memory::touch_new(kib.parse::<usize>()? << 10)?,
        ["read", file] => memory::touch_file(file, false, 1)?,
        ["write", file] => memory::touch_file(file, true, 1)?,
        ["write", file, rounds] => memory::touch_file(file, true, rounds.parse()?)?,
        ["count", limit] => timed(|| {
            (0..limit.parse::<u64>()?).for_each(|step| _ = hint::black_box(step));
            Ok(())
        })?,
        #[cfg(target_arch = "x86_64")]
        ["exits", count] => timed(|| {
            (0..count.parse::<u64>()?)
                .for_each(|_| _ = hint::black_box(std::arch::x86_64::__cpuid(0)));
            Ok(())
        })?,
        ["naps", count, length] => timed(|| {
            let length = Duration::from_micros(length.parse()?);
            (0..count.parse::<u64>()?).for_each(|_| thread::sleep(length));
            Ok(())
        })?,
        ["port", port, count, gap] => {
            read_port(port.parse()?, count.parse()?, Duration::from_micros(gap.parse()?))?
        }
        ["timers", length] => kernel::heavy_timers(millis(length)?)?,
        ["contend", file, length] => kernel::contend(file, millis(length)?)?,
        ["ipis", cpu, length] => kernel::send_ipis(cpu, millis(length)?)?,
        ["spans", count, work] => spans(count.parse()?, millis(work)?)?,
        ["disk", device, count, ref words @ ..] => {
            return devices::use_disk(device, count.parse()?, words);
        }
        ["ping", address, count, gap] => {
            let gap = Duration::from_micros(gap.parse()?);
            return devices::ping(address.parse()?, count.parse()?, gap);
        }
        ["bursts", length, gap] => loop {
            thread::sleep(millis(gap)?);
            spin(millis(length)?);
        },
        #[cfg(target_arch = "aarch64")]
        ["epoch"] => {
            println!("{}", kernel::epoch());
            return Ok(());
        }
        ["where", file] => return memory::print_addresses(file),
        ["page-out", pid] => return memory::page_out(pid.parse()?),
        _ => bail!("see the top of lab-work's main.rs"),
    };
    println!("{}", time.as_nanos());
    Ok(())
}
