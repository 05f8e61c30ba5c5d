//! `cpu-hog [MILLISECONDS]`: keeps a CPU busy for that long, or until it is killed.

use std::time::{Duration, Instant};
use std::{env, hint};

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let limit = env::args().nth(1).map(|text| text.parse().map(Duration::from_millis));
    let limit = limit.transpose().context("usage: cpu-hog [MILLISECONDS]")?;
    let start = Instant::now();
    while limit.is_none_or(|limit| start.elapsed() < limit) {
        // Not `spin_loop`: in a guest, its `pause` would cause exits.
        for step in 0..1000 {
            hint::black_box(step);
        }
    }
    Ok(())
}
