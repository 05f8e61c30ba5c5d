//! `cpuid-loop COUNT`: runs one `cpuid` instruction that many times. In a guest, each is an exit.

use anyhow::{Context, Result};

#[cfg(target_arch = "x86_64")]
fn main() -> Result<()> {
    let count: u64 = std::env::args().nth(1).context("usage: cpuid-loop COUNT")?.parse()?;
    // The compiler must not unroll the loop: the tests look for one address with all the exits.
    let mut done = 0;
    while std::hint::black_box(done) < count {
        std::hint::black_box(std::arch::x86_64::__cpuid(0));
        done += 1;
    }
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn main() -> Result<()> {
    None.context("cpuid is an x86 instruction")
}
