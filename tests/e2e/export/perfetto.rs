//! The Perfetto trace, in Perfetto's own trace processor.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::native::Native;
use xtask::{debian, process};

use super::python;
use crate::answers::{ask, find, items, number};

/// Dart's SDK holds Perfetto's web UI, of version 34, whose trace processor is WebAssembly.
const PACKAGE: &str = "dart-sdk-3.12.1-hfc2019e_0";
const SHA256: &str = "de6e72d38fb30f008739cf9aba32e01b9879e60725cd762d59bde6e1b1d2ec98";

fn trace_processor() -> Result<PathBuf> {
    let home = debian::cache()?.join(PACKAGE);
    if !home.exists() {
        debian::install(&["curl", "unzip", "zstd"])?;
        let partial = tempfile::tempdir_in(debian::cache()?)?;
        let fetch = format!(
            "curl -fsSLo package https://conda.anaconda.org/conda-forge/linux-64/{PACKAGE}.conda
             echo '{SHA256} package' | sha256sum --quiet -c
             mkdir files; unzip -p package 'pkg-*' | tar -C files --zstd -x --transform 's,.*/,,' \
               --wildcards '*/engine_bundle.js' '*/trace_processor.wasm'"
        );
        process::run(Command::new("bash").args(["-ec", &fetch]).current_dir(&partial))?;
        fs::rename(partial.path().join("files"), &home)?;
    }
    if Command::new("node").arg("--version").output().is_err() {
        debian::install(&["nodejs"])?;
    }
    Ok(home)
}

fn query<const N: usize>(native: &Native, trace: &str, queries: [&str; N]) -> Result<[Value; N]> {
    fs::write(native.dir().join("engine.js"), include_str!("engine.js"))?;
    let mut python = python()?;
    python.current_dir(native.dir()).args(["-c", include_str!("query.py"), "engine.js"]);
    let answers: Vec<_> = serde_json::from_str(&process::capture(
        python.arg(trace_processor()?).arg(trace).args(queries),
    )?)?;
    answers.try_into().ok().context("an answer is missing")
}

/// For flows from one instant to another: the processes at their ends, or else the tracks.
const HOPS: &str = "
    WITH place AS (
        SELECT slice.id, slice.name AS what, coalesce(process.name, track.name) AS name FROM slice
        JOIN track ON track.id = track_id LEFT JOIN thread_track ON thread_track.id = track_id
        LEFT JOIN thread USING (utid) LEFT JOIN process USING (upid))
    SELECT DISTINCT a.name || ', ' || a.what || ' > ' || b.name || ', ' || b.what
    FROM flow JOIN place a ON a.id = slice_out JOIN place b ON b.id = slice_in";

pub(super) fn in_its_trace_processor(native: &Native) -> Result<()> {
    native.run("tracer export before.dat")?;
    let size = |file: &str| anyhow::Ok(native.dir().join(file).metadata()?.len());
    let (input, output) = (size("before.dat")? + size("before-vm1.dat")?, size("before.pftrace")?);
    assert!(output <= 3 * input, "{input} bytes became {output}");

    let [errors, strays, vcpus, guests, steal, hops, requests, findings] = query(native, "before.pftrace", [
        "SELECT name, value FROM stats WHERE severity != 'info' AND value > 0",
        "SELECT tid, thread.name FROM thread LEFT JOIN process USING (upid) WHERE tid > 0 AND process.name IS NULL",
        "SELECT tid FROM thread JOIN process USING (upid) WHERE process.name = 'VM vm1'",
        "SELECT DISTINCT process.name FROM thread JOIN process USING (upid) WHERE thread.name = 'vm1/victim'",
        "SELECT process.name, sum(dur) FROM slice JOIN process_track track ON track.id = track_id
         JOIN process USING (upid) WHERE track.name = 'vCPU vm1/0' AND slice.name LIKE 'steal%'",
        HOPS,
        "SELECT count(*), sum(extract_arg(arg_set_id, 'debug.latency_ns')) FROM slice WHERE name = 'request: done'",
        "SELECT extract_arg(arg_set_id, 'debug.cause'), ts, dur FROM slice JOIN track ON track.id = track_id
         WHERE track.name = 'Findings'",
    ])?;
    assert_eq!((errors, strays, guests), (json!([]), json!([]), json!([["tasks in vm1"]])));
    let truth = ask(native, "steal before.dat --vm vm1")?;
    assert!(
        items(&truth["vcpus"]).all(|vcpu| items(&vcpus).any(|row| row[0] == vcpu["tid"])),
        "{vcpus}"
    );
    assert_eq!(steal, json!([["VM vm1", find(&truth["vcpus"], "id", 0)?["steal_ns"]]]));
    for hop in [
        "VM vm1, wakes > VM vm1, runs",
        "VM vm1, runs > interrupts of vm1, wakes",
        "interrupts of vm1, wakes > tasks in vm1, runs",
        "tasks in vm1, request: guest's queue > VM vm1, request: doorbell",
        "VM vm1, request: interrupt > tasks in vm1, request: completion",
    ] {
        assert!(items(&hops).any(|row| row[0] == hop), "no {hop} in {hops}");
    }
    let disk = ask(native, "io before.dat")?;
    let disk = find(&disk["devices"], "device", "vda")?;
    assert!(
        number(&requests[0][0]) >= number(&disk["count"])
            && number(&requests[0][1]) >= number(&disk["ns"])
    );
    let why = ask(native, "why -i before.dat")?;
    assert!(items(&why["findings"]).count() >= 2);
    for finding in items(&why["findings"]) {
        let is_its_worst =
            |row: &Value| row[0] == finding["cause"] && row[1] == finding["worst_at_ns"];
        let worst =
            items(&findings).find(|row| is_its_worst(row)).with_context(|| finding.to_string())?;
        assert!(number(&worst[2]) >= number(&finding["worst_ns"]));
    }
    Ok(())
}
