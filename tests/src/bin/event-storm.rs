//! Makes system calls at a steady rate, for a recorder to keep up with.
//!
//! For each line `CALLS PER_SECOND` on standard input, it prints how many seconds those took.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Calls between two looks at the clock.
const BURST: u64 = 16;

fn main() -> Result<()> {
    for line in std::io::stdin().lines() {
        let line = line?;
        let (calls, rate) = line.trim().split_once(' ').context("expected CALLS PER_SECOND")?;
        let (calls, rate): (u64, f64) = (calls.parse()?, rate.parse()?);
        let start = Instant::now();
        for burst in 0..calls / BURST {
            let due = Duration::from_secs_f64((burst * BURST) as f64 / rate);
            while start.elapsed() < due {}
            for _ in 0..BURST {
                // SAFETY: the call takes no arguments, and cannot fail.
                unsafe { libc::getppid() };
            }
        }
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
