//! `dump`, `convert` and `split`, and what they all do with damaged files.

use std::fs;

use anyhow::Result;
use serde_json::Value;
use xtask::native::Native;

use super::made_up::Machine;
use super::{FIXTURES, as_stock, copy_fixtures, events, refused, same_output};

const STORAGES: [&str; 4] =
    ["--file-version 6", "--compression none", "--compression zlib", "--compression ZSTD"];

/// What is the same for an event in whichever file it is. Names are learnt from earlier events.
fn essence(mut events: Vec<Value>) -> Vec<Value> {
    for event in &mut events {
        event["machine"] = (event["machine"] == "vm1").into();
        event["task"].take();
    }
    events
}

pub(super) fn dump(native: &Native) -> Result<()> {
    copy_fixtures(native)?;
    native.run("tracer convert -i instances.dat --file-version 6 old.dat")?;
    for file in ["instances.dat", "old.dat", "pair.dat", "pair-vm1.dat", "arguments.dat"] {
        for flags in ["", "--options", "--all", "-v", "--flyrecord --clock", "--events --systems"] {
            as_stock(native, &format!("dump {flags} -i {file}"))?;
        }
    }
    Ok(())
}

pub(super) fn convert(native: &Native) -> Result<()> {
    copy_fixtures(native)?;
    fs::write(native.dir().join("lossy.dat"), Machine::BIG_32.sample())?;
    for file in FIXTURES.into_iter().filter(|file| *file != "arguments.dat").chain(["lossy.dat"]) {
        native.run(&format!("cp {file} new.dat"))?;
        for storage in STORAGES {
            native.run(&format!(
                "mv new.dat last.dat; tracer convert -i last.dat -o new.dat {storage}"
            ))?;
            assert_eq!(essence(events(native, "new.dat")?), essence(events(native, file)?));
            let before = format!("trace-cmd report -t {file}");
            same_output(native, &before, "trace-cmd report -t new.dat")?;
        }
    }
    native.run("tracer convert -i arguments.dat --compression zlib new.dat")?;
    same_output(native, "trace-cmd report arguments.dat", "trace-cmd report new.dat")?;
    for storage in ["--file-version 6", "--compression none", "--compression zstd"] {
        native.run(&format!("trace-cmd convert -i mixed.dat -o stock.dat {storage}"))?;
        same_output(native, "tracer report mixed.dat", "tracer report stock.dat")?;
    }
    let both = "convert -i mixed.dat --file-version 6 --compression zstd x.dat";
    refused(native, both, "version 6 has no compression")
}

pub(super) fn split(native: &Native) -> Result<()> {
    copy_fixtures(native)?;
    fs::write(native.dir().join("lossy.dat"), Machine::BIG_32.sample())?;
    let cuts = [("instances", "-e 170"), ("lossy", "-e 2"), ("mixed", "-m 20"), ("pair", "-e 900")];
    for (name, length) in cuts {
        native.run(&format!("tracer split --guests -r {length} -i {name}.dat -o part-{name}"))?;
        let parts = native.run(&format!("ls part-{name}.0???"))?;
        assert!(parts.lines().count() > 1, "{parts}");
        let mut joined = Vec::new();
        for part in parts.lines() {
            joined.extend(events(native, &format!("--guests {part}"))?);
            as_stock(native, &format!("report -t {part}"))?;
        }
        assert_eq!(essence(joined), essence(events(native, &format!("--guests {name}.dat"))?));
    }

    // Host and guest are cut apart, by the times of the merged report.
    let all = essence(events(native, "--guests pair.dat")?);
    let chosen = &all[all.len() / 4..all.len() / 2];
    let [from, to] = [&chosen[0], &chosen[chosen.len() - 1]].map(|event| &event["time_ticks"]);
    native.run(&format!(
        "for f in pair pair-vm1; do tracer split -i $f.dat -o a-$f.dat {from} {to}; done"
    ))?;
    assert_eq!(essence(events(native, "a-pair.dat a-pair-vm1.dat")?), chosen);
    as_stock(native, "report -i a-pair.dat -i a-pair-vm1.dat")?;
    native.kshark_pair(&["a-pair.dat", "a-pair-vm1.dat"])?;

    refused(native, "split -i mixed.dat 1 2", "no event is chosen")?;
    assert!(!native.dir().join("mixed.dat.1").exists());
    Ok(())
}

pub(super) fn damage(native: &Native) -> Result<()> {
    copy_fixtures(native)?;
    let whole = essence(events(native, "mixed.dat")?);
    let ours = STORAGES.map(|storage| format!("tracer convert {storage}"));
    let stock = ["none", "zstd"].map(|name| format!("trace-cmd convert --compression {name}"));
    for (writer, cut) in ours.iter().chain(&stock).map(|w| (w, 3000)).chain([(&stock[1], 10)]) {
        native.run(&format!("{writer} -i mixed.dat -o cut.dat; truncate -s -{cut} cut.dat"))?;
        let output = native.sh("tracer report --json cut.dat")?;
        let shown = output.stdout.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let shown = essence(shown);
        assert!(shown.len() > whole.len() / 4 && shown.iter().all(|event| whole.contains(event)));
        for command in ["report", "dump -v", "convert -o new.dat -i", "split -o saved.dat -i"] {
            refused(native, &format!("{command} cut.dat"), "truncated")?;
        }
        assert!(output.status == 1 && output.stderr.contains("at offset"), "{}", output.stderr);
        assert!(!native.dir().join("new.dat").exists());
        assert_eq!(essence(events(native, "saved.dat")?), shown);
    }
    Ok(())
}
