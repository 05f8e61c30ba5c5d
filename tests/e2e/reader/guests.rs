//! What every reader makes of a guest's file: its name, its tasks and its damage.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::native::Native;

use super::{copy_fixtures, events, refused};

/// All that read a host's file together with its guests'.
const READERS: [&str; 8] = [
    "report --guests --stat",
    "report --guests",
    "split --guests -o part.dat -i",
    "check",
    "steal --ts2secs 2000000000",
    "exits --ts2secs 2000000000",
    "latency --ts2secs 2000000000",
    "export --ts2secs 2000000000 -o out.pftrace",
];

/// Copies the pair of fixtures to `t.dat` and `t-vm1.dat`, stored in this way.
fn store(native: &Native, storage: &str) -> Result<()> {
    copy_fixtures(native)?;
    let convert = |end| format!("tracer convert {storage} -i pair{end}.dat -o t{end}.dat");
    native
        .run(&format!("rm -f t.dat t-*; {}; {}; rm pair*", convert(""), convert("-vm1")))
        .map(drop)
}

/// Replaces the first `old` in a file by `new`, which is as long.
fn patch(native: &Native, file: &str, old: &[u8], new: &[u8]) -> Result<()> {
    let path = native.dir().join(file);
    let mut bytes = fs::read(&path)?;
    let at = bytes.windows(old.len()).position(|found| found == old).context("nothing to patch")?;
    bytes[at..at + old.len()].copy_from_slice(new);
    Ok(fs::write(path, bytes)?)
}

fn machines(native: &Native, arguments: &str) -> Result<String> {
    let all = events(native, arguments)?;
    let names: BTreeSet<_> = all.iter().filter_map(|event| event["machine"].as_str()).collect();
    Ok(Vec::from_iter(names).join(" "))
}

pub(super) fn names(native: &Native) -> Result<()> {
    store(native, "--compression none")?;
    native.run("mkdir a b; cp t.dat t-vm1.dat a; cp t-vm1.dat b")?;
    assert_eq!(
        machines(native, "a/t.dat a/t-vm1.dat b/t-vm1.dat")?,
        "a/t-vm1.dat b/t-vm1.dat t.dat"
    );
    let labels =
        "tracer report a/t.dat a/t-vm1.dat b/t-vm1.dat | awk '{ print $1 }' | sort -u | xargs";
    assert_eq!(native.run(labels)?.trim(), "a/t-vm1.dat: b/t-vm1.dat: t.dat:");

    patch(native, "t.dat", b"vm1\0", b"   \0")?;
    for name in ["web", "网站"] {
        native.run(&format!("mv t-*.dat t-{name}.dat"))?;
        assert_eq!(machines(native, "--guests t.dat")?, format!("t.dat {name}"));
        let checked = native.sh("tracer check t.dat")?.stdout;
        assert!(checked.contains(&format!("\n{name} ")), "{checked}");
        let stolen = native.run(&format!("tracer steal --ts2secs 2000000000 --vm {name} t.dat"))?;
        assert!(stolen.contains(&format!("{name}/0")), "{stolen}");
    }
    Ok(())
}

pub(super) fn tasks(native: &Native) -> Result<()> {
    copy_fixtures(native)?;
    let all = events(native, "--guests pair.dat")?;
    for (machine, file) in [("pair.dat", "pair.dat"), ("vm1", "pair-vm1.dat")] {
        let of_machine = |events: Vec<Value>| {
            let own = events.into_iter().filter(|event| event["machine"] == machine);
            own.map(|event| event["time_ticks"].clone()).collect::<Vec<_>>()
        };
        let task = all.iter().find(|event| event["machine"] == machine && event["pid"] != 0);
        let task = task.context("no task")?;
        let (name, pid) = (task["task"].as_str().context("no name")?, &task["pid"]);
        let expected = events(native, &format!("--pid {pid} {file}"))?.len();
        assert!(expected > 0 && expected < of_machine(all.clone()).len());
        for flag in ["--pid", "--comm"] {
            let chosen = events(native, &format!("{flag} '{name}-{pid}' --guests pair.dat"))?;
            assert_eq!(of_machine(chosen).len(), expected, "{flag} {name}-{pid}");
            refused(native, &format!("report {flag} other-{pid} {file}"), "has no task")?;
        }
    }
    Ok(())
}

pub(super) fn damage(native: &Native) -> Result<()> {
    let all_fail = |file: &str, how: &str, readers: &[&str]| {
        for reader in readers {
            let output =
                native.sh(&format!("rm -f part* out*; tracer {reader} t.dat >/dev/null"))?;
            let status = if *reader == "check" { 2 } else { 1 };
            ensure!(
                output.status == status && output.stderr.contains(file),
                "{how}: {reader}: {output}"
            );
        }
        Ok(())
    };
    for storage in ["--file-version 6", "--compression none", "--compression zstd"] {
        store(native, storage)?;
        let whole = fs::read(native.dir().join("t-vm1.dat"))?;
        for length in [0, 20, 600, whole.len() / 8, whole.len() / 2, whole.len() - 1] {
            fs::write(native.dir().join("t-vm1.dat"), &whole[..length])?;
            // `--stat` reads no events, which come last.
            let readers = &READERS[usize::from(length >= whole.len() / 2)..];
            all_fail("t-vm1.dat", &format!("{storage}, cut at {length}"), readers)?;
        }
    }
    // It is found under another name too.
    native.run("mv t-vm1.dat t-web.dat; truncate -s 600 t-web.dat")?;
    all_fail("t-web.dat", "renamed", &READERS)?;

    store(native, "--compression none")?;
    let symbols = native.run("tracer dump --kallsyms t-vm1.dat")?;
    let line = symbols.lines().find(|line| line.starts_with("ffff")).context("no symbol")?;
    patch(native, "t-vm1.dat", line.as_bytes(), &vec![0; line.len()])?;
    all_fail("t-vm1.dat", "symbols", &READERS[3..])?;
    refused(native, "dump --validate t-vm1.dat", "symbols are damaged")
}
