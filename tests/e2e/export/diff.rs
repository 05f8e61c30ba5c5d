//! `tracer diff`, on a planted fix and on two healthy runs.

use anyhow::Result;
use xtask::native::Native;

use crate::answers::{ask, find, items, number};

pub(super) fn finds_the_fix(native: &Native) -> Result<()> {
    let fixed = ask(native, "diff before.dat after.dat")?;
    let first = &fixed["changes"][0];
    assert!(
        first["vm"] == "vm1" && first["cause"] == "cpu.host_task" && first["trend"] == "better",
        "{fixed}"
    );
    assert_eq!(fixed["changes"][1]["cause"], "cpu.other_vm", "{fixed}");
    assert_eq!(fixed["only_before"][0], "tenant-secret");
    let length = number(&fixed["before"]["to_ns"]) - number(&fixed["before"]["from_ns"]);
    let truth: f64 = native.run("cat hog.truth")?.trim().parse()?;
    let found = number(&first["before"]) as f64 * length as f64 / 1e9;
    assert!((found / truth - 1.0).abs() < xtask::plants::TOLERANCE, "{found} is not {truth}");

    for pair in ["after.dat again.dat", "again.dat after.dat", "before.dat before.dat"] {
        let healthy = ask(native, &format!("diff {pair} --fail-if-worse"))?;
        assert_eq!(items(&healthy["changes"]).count(), 0, "{healthy}");
    }
    let slower = ask(native, "diff again.dat disk.dat")?;
    assert!(
        slower["changes"][0]["cause"] == "disk.device" && slower["changes"][0]["trend"] == "worse",
        "{slower}"
    );
    let median = find(&slower["changes"], "measure", "io_median")?;
    assert!(
        median["subject"] == "vda" && (40_000_000..60_000_000).contains(&number(&median["after"])),
        "{median}"
    );

    native.run("head -c -3000 after.dat >cut.dat")?;
    for (arguments, status, words) in [
        ("after.dat before.dat", 0, "worse"),
        ("after.dat before.dat --fail-if-worse", 1, "cpu.host_task"),
        ("before.dat after.dat --vm vm1", 0, "better"),
        ("before.dat after.dat --vm web", 2, "no VM is called web"),
        ("before.dat absent.dat", 2, "No such file"),
        ("before.dat cut.dat --fail-if-worse", 2, "cut.dat"),
        ("before.dat after-vm1.dat", 2, "give its host's"),
    ] {
        let output = native.sh(&format!("tracer diff {arguments} 2>&1"))?;
        assert!(
            output.status == status && output.stdout.contains(words),
            "{arguments}: {output:?}"
        );
    }
    native.run("rm cut.dat").map(drop)
}
