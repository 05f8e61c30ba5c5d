//! Pythons that have packages from PyPI, for tests that read our files with other people's code.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::{debian, process};

/// A Python with `packages`, which are installed into the cache if need be.
pub fn with(packages: &[&str]) -> Result<Command> {
    let home = debian::cache()?.join(format!("python-{}", debian::digest(&packages.join(" "))));
    let (python, ready) = (home.join("bin/python"), home.join("ready"));
    if !ready.exists() {
        debian::install(&["python3-venv"])?;
        process::run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&home))?;
        process::run(
            Command::new(&python).args(["-m", "pip", "install", "--quiet"]).args(packages),
        )?;
        fs::write(ready, "")?;
    }
    Ok(Command::new(python))
}
