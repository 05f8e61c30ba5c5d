//! The page, in Chromium.

use anyhow::Result;
use xtask::native::Native;
use xtask::{cargo, debian, process};

use super::{HOG, python};

/// Uses a page that is about `file`. Returns all text that it has shown.
fn browse(native: &Native, page: &str, file: &str) -> Result<String> {
    debian::install(&["chromium", "fonts-dejavu-core"])?;
    native.run(&format!("tracer why -i {file} --vm vm1 --json >answer.json"))?;
    process::capture(python()?.current_dir(native.dir()).args([
        "-c",
        include_str!("page.py"),
        page,
        "answer.json",
    ]))
}

fn assert_has(shown: &str, texts: &[&str]) {
    for text in texts {
        assert!(shown.contains(text), "no {text} in {shown}");
    }
}

pub(super) fn in_a_browser(native: &Native) -> Result<()> {
    let shown = browse(native, "before.html", "before.dat")?;
    assert_has(
        &shown,
        &[&format!("behind {HOG}-"), "tenant-secret/0", "vm1: victim-", "vm1: I/O thread"],
    );
    assert_has(
        &shown,
        &["Host CPUs", "VMM threads", "vCPUs", "Guest tasks", "In the host, ", "In the guest, "],
    );
    assert_has(&shown, &["vm1: wake-ups", "vm1: exits", "vm1: vda", "A read on vda of vm1 took"]);

    native.run("mkdir alone; cp disk.dat alone/; cd alone; tracer export disk.dat -o disk.HTML; tracer export disk.dat --svg")?;
    let shown = browse(native, "alone/disk.HTML", "alone/disk.dat")?;
    assert_has(&shown, &["The host's disk was slow: sda", "its steps"]);
    assert!(!shown.contains("Guest tasks"));
    assert_has(&native.run("cat alone/disk.svg")?, &["The host's disk was slow: sda", "vm1/"]);

    let redacted = native
        .run("tracer why -i before.dat vm1 --html customer.html --redact >&2; cat customer.html")?;
    assert!(redacted.contains("other-1/0") && !redacted.contains("tenant"));
    for (command, words) in [
        ("export before.dat --redact -o x.html", "--vm NAME"),
        ("export before.dat --redact --vm vm1", "-o FILE.html"),
        ("export before.dat --redact --csv x", "cannot be used with"),
        ("export before.dat --svg -o x.html", "leave out --svg"),
        ("why -i before.dat --html x.dat", "end the name in .html"),
    ] {
        let output = native.sh(&format!("tracer {command} 2>&1"))?;
        assert!(output.status != 0 && output.stdout.contains(words), "{command}: {output:?}");
    }
    native.run("test ! -e x.html; test ! -e x; test ! -e before.pftrace; rm -r alone").map(drop)
}

pub(super) fn of_a_released_pair(native: &Native) -> Result<()> {
    let file =
        cargo::workspace().join("tests/fixtures/releases/0.1.0/exact.dat").display().to_string();
    native.run(&format!("tracer export {file} -o page.html"))?;
    assert_has(&browse(native, "page.html", &file)?, &["Host CPUs", "vCPUs", "Guest tasks"]);
    Ok(())
}
