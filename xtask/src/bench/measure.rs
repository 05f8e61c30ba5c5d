//! What a program costs on this machine.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// The cost of one run, with the children that it waited for.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// From its start to its end.
    pub wall: Duration,
    /// User and system time.
    pub cpu: Duration,
    /// The most memory that was resident, in bytes. The kernel starts a child's count at its
    /// parent's, so the caller should hold no large buffer.
    pub peak_rss: u64,
}

/// Runs `command`, which must succeed. Its output goes wherever the caller has sent it.
pub fn once(command: &mut Command) -> Result<Usage> {
    // A child's peak starts at ours, so ours is first brought down to what is resident now.
    std::fs::write("/proc/self/clear_refs", "5").context("cannot reset the peak of memory")?;
    let start = Instant::now();
    let pid =
        command.spawn().with_context(|| format!("cannot run {command:?}"))?.id().try_into()?;
    let mut status = 0;
    // SAFETY: `rusage` is integers alone, for which zero is valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live values of the types that the call fills in.
    let waited = unsafe { libc::wait4(pid, &mut status, 0, &mut usage) };
    let wall = start.elapsed();
    ensure!(waited == pid && status == 0, "{command:?} failed with wait status {status:#x}");
    let time = |t: libc::timeval| Duration::from_micros((t.tv_sec * 1_000_000 + t.tv_usec) as u64);
    let cpu = time(usage.ru_utime) + time(usage.ru_stime);
    Ok(Usage { wall, cpu, peak_rss: usage.ru_maxrss as u64 * 1024 })
}

/// The quickest of `runs` runs, which is the one that other work disturbed least.
pub fn best_of(runs: usize, command: &mut Command) -> Result<Usage> {
    let all = (0..runs).map(|_| once(command)).collect::<Result<Vec<_>>>()?;
    all.into_iter().min_by_key(|usage| usage.wall).context("no run was asked for")
}

/// The middle one of `samples`, or NaN if there are none.
pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Its peak memory.
pub(super) fn mebibytes(usage: Usage) -> f64 {
    usage.peak_rss as f64 / f64::from(1 << 20)
}
