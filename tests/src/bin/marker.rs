//! `marker STEP...`: tasks that do as they are told, and leave marks in a trace.
//!
//! A mark is a failing `fadvise64`, which nothing else in the lab calls. Its arguments are a tag,
//! its number within the step, the microseconds since the step began, and the task's own pid.
//!
//! | Step | What it does |
//! |---|---|
//! | `mark TAG` | Leaves one mark |
//! | `tick TAG` | Starts a thread that leaves a mark every 5 ms |
//! | `burst TAG N` | Leaves N marks, one every 100 µs, and does not sleep between them |
//! | `storm TAG N` | Forks N children, four at a time, that each leave a mark |
//! | `threads TAG N` | Starts N threads that wait |
//! | `release` | Has each of those leave a mark and end |
//! | `join FILE` | Moves into the cgroup that has this `cgroup.procs` |
//! | `clone-into DIR` | Goes on in a child that is born in this cgroup of version 2 |
//! | `touch FILE` | Writes its pid there |
//! | `await FILE` | Waits until that exists |

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, io, process};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{WaitOptions, wait};

/// Added to a tag, it makes a file descriptor that is not open.
const NO_FILE: u64 = 1000;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

fn main() -> Result<()> {
    let mut words = env::args().skip(1);
    let mut waiting = Vec::new();
    while let Some(step) = words.next() {
        let mut word = || words.next().with_context(|| format!("{step} lacks an argument"));
        let start = Instant::now();
        match step.as_str() {
            "mark" => mark(word()?.parse()?, 0, start),
            "tick" => tick(word()?.parse()?, start),
            "burst" => burst(word()?.parse()?, word()?.parse()?, start),
            "storm" => storm(word()?.parse()?, word()?.parse()?, start)?,
            "threads" => waiting = threads(word()?.parse()?, word()?.parse()?, start)?,
            "release" => {
                let threads: Vec<_> = waiting.drain(..).map(|(_gate, thread)| thread).collect();
                ensure!(threads.into_iter().all(|t| t.join().is_ok()), "a thread panicked");
            }
            "join" => fs::write(word()?, "0")?,
            "clone-into" => {
                if !clone_into(&File::open(word()?)?)? {
                    return reap();
                }
            }
            "touch" => fs::write(word()?, process::id().to_string())?,
            "await" => {
                let file = word()?;
                while !Path::new(&file).exists() {
                    thread::sleep(Duration::from_millis(50));
                }
            }
            _ => bail!("there is no step {step}"),
        }
    }
    Ok(())
}

fn mark(tag: u64, number: u64, start: Instant) {
    let (micros, pid) = (start.elapsed().as_micros() as u64, rustix::thread::gettid());
    let pid = i64::from(pid.as_raw_nonzero().get());
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_fadvise64, NO_FILE + tag, number, micros, pid) };
}

fn tick(tag: u64, start: Instant) {
    thread::spawn(move || {
        for number in 0..u64::MAX {
            mark(tag, number, start);
            thread::sleep(Duration::from_millis(5));
        }
    });
}

fn burst(tag: u64, count: u64, start: Instant) {
    for number in 0..count {
        let last = Instant::now();
        mark(tag, number, start);
        while last.elapsed() < Duration::from_micros(100) {}
    }
}

fn storm(tag: u64, count: u64, start: Instant) -> Result<()> {
    const AT_ONCE: u64 = 4;
    for number in 0..count {
        // SAFETY: the child only makes system calls, so no lock of another thread matters.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error().into()),
            0 => {
                mark(tag, number, start);
                // SAFETY: this ends the child without running any of the parent's handlers.
                unsafe { libc::_exit(0) }
            }
            _ if number >= AT_ONCE => reap()?,
            _ => {}
        }
    }
    (0..count.min(AT_ONCE)).try_for_each(|_| reap())
}

/// Each thread waits until its sender is dropped.
fn threads(
    tag: u64,
    count: u64,
    start: Instant,
) -> Result<Vec<(mpsc::Sender<()>, JoinHandle<()>)>> {
    let start_one = |number| {
        let (gate, closed) = mpsc::channel();
        let body = move || closed.recv().unwrap_or_else(|_| mark(tag, number, start));
        Ok((gate, thread::Builder::new().stack_size(32 << 10).spawn(body)?))
    };
    (0..count).map(start_one).collect()
}

/// Returns whether this is the child.
fn clone_into(cgroup: &File) -> Result<bool> {
    // `struct clone_args`: the flags come first, the exit signal fifth, the cgroup last.
    let mut args = [0_u64; 11];
    (args[0], args[4]) = (CLONE_INTO_CGROUP, libc::SIGCHLD.try_into()?);
    args[10] = cgroup.as_raw_fd().try_into()?;
    // SAFETY: the pointer is to as many bytes as the size says. The child gets a copy of the
    // memory, and the step is used before any that starts a thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) };
    ensure!(pid >= 0, "clone3: {}", io::Error::last_os_error());
    Ok(pid == 0)
}

fn reap() -> Result<()> {
    let (_, status) = wait(WaitOptions::empty())?.context("no child ended")?;
    ensure!(status.exit_status() == Some(0), "a child failed: {status:?}");
    Ok(())
}
