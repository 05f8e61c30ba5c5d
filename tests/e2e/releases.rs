//! The files of every release still open whole, and give the answers that they gave then.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::native::Native;
use xtask::process::quote;

use crate::harness::Case;
use crate::reader::WITHOUT_STOCKS_ERRORS;

pub(crate) fn cases() -> Vec<Case> {
    vec![Case::native("files_and_answers", files_and_answers)]
}

fn files_and_answers(native: &Native) -> Result<()> {
    let releases = xtask::cargo::workspace().join("tests/fixtures/releases");
    let this = releases.join(env!("CARGO_PKG_VERSION"));
    ensure!(this.is_dir(), "{} is missing: see the README beside it", this.display());
    for release in fs::read_dir(releases)? {
        let release = release?.path();
        if release.is_dir() {
            reopen(native, &release).with_context(|| format!("in {}", release.display()))?;
        }
    }
    Ok(())
}

fn reopen(native: &Native, release: &Path) -> Result<()> {
    native.run(&format!(
        "rm -rf ./*; cp -r {}/. .; tracer restore
         for file in *.dat; do
             trace-cmd report $file | {WITHOUT_STOCKS_ERRORS} >stock
             tracer report $file | {WITHOUT_STOCKS_ERRORS} | cmp - stock; test -s stock
         done
         tracer report --container web --container-pids exact.dat >web; grep -q sched_switch web",
        quote(&release.to_string_lossy())
    ))?;
    for line in fs::read_to_string(release.join("answers.jsonl"))?.lines() {
        let then: Value = serde_json::from_str(line)?;
        let command = then["command"].as_str().context("no command")?;
        let output = native.sh(&format!("tracer {command}"))?;
        let now = serde_json::from_str(&output.stdout).with_context(|| output.to_string())?;
        ensure_kept(&then["answer"], &now, command)?;
    }
    Ok(())
}

/// An object may have gained fields, and sentences may be reworded. All else is the same.
fn ensure_kept(then: &Value, now: &Value, place: &str) -> Result<()> {
    match (then, now) {
        (_, Value::Array(_)) if place.ends_with(".notes") || place.ends_with(".problems") => Ok(()),
        (Value::Object(then), Value::Object(now)) => then.iter().try_for_each(|(name, then)| {
            let place = format!("{place} .{name}");
            ensure_kept(then, now.get(name).with_context(|| format!("{place} has gone"))?, &place)
        }),
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).try_for_each(|(then, now)| ensure_kept(then, now, place))
        }
        _ => {
            ensure!(then == now, "{place} was {then}, and is {now}");
            Ok(())
        }
    }
}
