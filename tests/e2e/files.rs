//! No command loses a file, and no recording fills a disk.

use std::fs;

use anyhow::{Result, ensure};
use xtask::lab::Lab;
use xtask::native::Native;
use xtask::process::quote;

use crate::harness::Case;
use crate::support::{CTRL_C, FEW_SYMBOLS, STATE, begin, end, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::native("inputs_are_safe", inputs_are_safe),
        Case::native("others_are_kept", others_are_kept),
        Case::native("interrupted", interrupted),
        Case::native("names_promise", names_promise),
        Case::native("flipped_bits", flipped_bits),
        Case::native("damaged_spools", damaged_spools),
        Case::lab("commands_that_cannot_run", commands_that_cannot_run),
        Case::lab("small_disks", small_disks),
        Case::lab("small_disks_and_guests", small_disks_and_guests).full(),
        Case::lab("no_unnamed_files", no_unnamed_files).full(),
    ]
}

/// Every name here, and what every file holds.
const CONTENTS: &str = "find . | sort; find . -type f | sort | xargs sha256sum";
const BUSY: &str = "dd if=/dev/zero of=/dev/null bs=1";

/// Copies `exact.dat`, its guest's file and `killed.dat.spool`, among others.
fn copy_release(native: &Native) -> Result<()> {
    let release = xtask::cargo::workspace().join("tests/fixtures/releases/0.1.0");
    native.run(&format!("rm -rf ./*; cp -r {}/. .", quote(&release.to_string_lossy()))).map(drop)
}

/// Each command fails with these words, and changes nothing.
fn assert_refused(native: &Native, commands: &[(&str, &str)]) -> Result<()> {
    let before = native.run(CONTENTS)?;
    for (command, words) in commands {
        expect(&native.sh(&format!("tracer {command}"))?, 1, &[words])?;
        assert_eq!(native.run(CONTENTS)?, before, "after {command}");
    }
    Ok(())
}

fn inputs_are_safe(native: &Native) -> Result<()> {
    copy_release(native)?;
    native.run(
        "ln -s exact.dat soft.dat; ln exact.dat hard.dat; ln -s . here; cp mono.dat trace.dat
         cp mono.dat ptp.dat.old; cp mono.dat part.0003; cp mono.dat a-vm1.dat",
    )?;
    let input = "one of the files to read";
    assert_refused(
        native,
        &[
            ("split -i exact.dat -o exact.dat", input),
            ("split -i exact.dat -o here/exact.dat", input),
            ("split -i soft.dat -o exact.dat", input),
            ("split -i exact.dat -o soft.dat", input),
            ("split -i exact.dat -o exact-vm1.dat", input),
            ("split --guests -i a-vm1.dat -o a-vm1.dat", input),
            ("split -r -e 10 -i part.0003 -o part", input),
            ("convert -i exact.dat -o hard.dat", input),
            ("convert -i exact.dat exact-vm1.dat", input),
            ("convert -i ptp.dat.old -o ptp.dat", input),
            ("convert exact.dat", "read or replaced"),
            ("export exact.dat -o hard.dat", input),
            ("check exact.dat --repair -o exact-vm1.dat", input),
            ("restore -o killed.dat.spool/0-head", "inside the spool"),
            ("convert -i exact.dat -o here", "not a regular file"),
        ],
    )
}

fn others_are_kept(native: &Native) -> Result<()> {
    copy_release(native)?;
    for command in [
        "split -i exact.dat",
        "convert -i exact.dat",
        "export exact.dat",
        "export --svg --from 0 exact.dat",
        "check ptp.dat --repair",
        "restore",
    ] {
        native.run(&format!("echo 'before {command}' >new; tracer {command} -o new"))?;
        assert_eq!(native.run("cat new.old")?, format!("before {command}\n"));
    }
    let behind_a_link = "echo mine >target; ln -s target link; tracer export exact.dat -o link >&2";
    assert_eq!(native.run(&format!("{behind_a_link}; cat target link.old"))?, "mine\nmine\n");

    let parts = |flags: &str| {
        native.run(&format!("tracer split -r {flags} -i exact.dat -o part; ls part* | grep -v old"))
    };
    let earlier = parts("--guests -e 200")?;
    assert!(earlier.contains("part-vm1.0003"), "{earlier}");
    native.run("rm part.0002 part-vm1.0002; touch part-two.0001")?;
    assert_eq!(parts("-e 1000000")?, "part-two.0001\npart.0001\n");
    native.run("tracer report -i part.0003.old -i part-vm1.0003.old").map(drop)
}

/// A limit on the size of files gives a fatal signal in the middle of the writing.
const KILLED_WRITERS: &str = "for command in 'convert -i' 'split -i' export; do
        status=0; (ulimit -c 0; ulimit -f 4; exec tracer $command exact.dat -o new) || status=$?
        test $status = 153
    done";

fn interrupted(native: &Native) -> Result<()> {
    copy_release(native)?;
    let before = native.run(&format!("echo older >new; {CONTENTS}"))?;
    assert_eq!(native.run(&format!("{KILLED_WRITERS}; {CONTENTS}"))?, before);
    Ok(())
}

/// `/out` is 9p, which has no `O_TMPFILE`.
fn no_unnamed_files(lab: &Lab) -> Result<()> {
    copy_release(&lab.native)?;
    let before = lab.native.run(&format!("echo older >new; {CONTENTS}"))?;
    lab.run(&format!("cd /out; {KILLED_WRITERS}"))?;
    assert_eq!(lab.native.run(CONTENTS)?, before);
    let trace = lab.run("cd /out; strace -f -e trace=file tracer restore -o new 2>&1")?;
    assert!(trace.contains(".partial"), "{trace}");
    let check =
        "trace-cmd report -i new -i new-vm1 >/dev/null; ls -d new* tracer* 2>&-; cat new.old";
    assert_eq!(lab.native.sh(check)?.stdout, "new\nnew-vm1\nnew.old\nolder\n");
    Ok(())
}

fn names_promise(native: &Native) -> Result<()> {
    copy_release(native)?;
    assert_refused(
        native,
        &[
            ("export exact.dat -o x.csv", "end the name in .pftrace"),
            ("export exact.dat -o X.JSON", "--json"),
            ("export exact.dat -o x.pftrace.gz", "end the name in .pftrace"),
            ("export exact.dat -o x.SVG", "add --svg"),
            ("export exact.dat --svg -o x.png", "end the name in .svg"),
            ("convert -i exact.dat -o x.pftrace", "tracer export"),
            ("split -i exact.dat -o x.txt", "end the name in .dat"),
            ("check ptp.dat --repair -o x.json", "end the name in .dat"),
            ("restore -o x.csv", "end the name in .dat"),
        ],
    )
}

/// A flipped bit anywhere in the events is reported, or else changes nothing.
fn flipped_bits(native: &Native) -> Result<()> {
    copy_release(native)?;
    native.run("tracer convert -i exact.dat -o new.dat")?;
    let whole = native.run("tracer report new.dat")?;
    for stock in ["trace-cmd", "trace-cmd-3.1"] {
        let report = |file| native.run(&format!("{stock} report {file}"));
        assert_eq!(report("new.dat")?, report("exact.dat")?);
    }
    let bytes = fs::read(native.dir().join("new.dat"))?;
    // A CPU's data: the count of its chunks, the first one's two sizes, and zstd's magic number.
    let is_start = |at: &usize| bytes.get(at + 12..at + 16) == Some(b"\x28\xb5\x2f\xfd");
    let start = (0..bytes.len()).step_by(4096).find(is_start).expect("no CPU has data") * 8;
    let mut noticed = 0;
    for bit in
        (start..start + 12 * 8).chain((start..bytes.len() * 8).step_by((bytes.len() / 16) | 1))
    {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        fs::write(native.dir().join("flipped.dat"), flipped)?;
        let output = native.sh("tracer report flipped.dat")?;
        noticed += usize::from(output.status == 1);
        ensure!(output.status == 1 || output.stdout == whole, "bit {bit} has changed the report");
    }
    assert!(noticed > 100, "{noticed}");
    Ok(())
}

fn damaged_spools(native: &Native) -> Result<()> {
    copy_release(native)?;
    let host = native.run("tracer restore; trace-cmd report killed.dat")?;
    let spool = format!("cd killed.dat.spool; {CONTENTS}");
    for (damage, words) in [
        ("truncate -s 100 1-head", "vm1 has no file"),
        ("echo >1-buffers", "vm1 has no file"),
        ("rm 1-head", "1-head is missing"),
        ("mkdir ../killed-vm1.dat", "not a regular file"),
        ("echo text >1-symbols", "lacks the kernel's symbols"),
        ("truncate -s 9 1-options-sync", "lacks the spool's 1-options-sync"),
        ("cp 1-data-0-1 1-data-0-7", "lacks the spool's 1-data-0-7"),
        ("cp 1-data-0-1 2-data-0-0", "guest 2 has no file"),
    ] {
        copy_release(native)?;
        let before = native.run(&format!("(cd killed.dat.spool; {damage}); {spool}"))?;
        expect(&native.sh("tracer restore")?, 3, &[words, "killed.dat.spool stays"])?;
        assert_eq!(native.run("trace-cmd report killed.dat")?, host, "after {damage}");
        assert_eq!(native.run(&spool)?, before, "after {damage}");
    }

    copy_release(native)?;
    let output = native.sh("echo >killed.dat.spool/0-head; tracer restore")?;
    expect(&output, 1, &["the host has no file", "killed-vm1.dat is written"])?;
    native.run("trace-cmd report killed-vm1.dat; test -s killed.dat.spool/0-data-0-1")?;

    copy_release(native)?;
    let left = native.run(
        "cd killed.dat.spool; touch 0-head.bak 2026-notes; cd ..; tracer restore; ls *.spool",
    )?;
    assert_eq!(left, "0-head.bak\n2026-notes\n");
    Ok(())
}

fn commands_that_cannot_run(lab: &Lab) -> Result<()> {
    let state = format!("{STATE}; ls -d trace*; cat trace.dat trace.dat.old");
    let before = lab.run(&format!(
        r"{FEW_SYMBOLS}; echo good >trace.dat; echo older >trace.dat.old
          printf '#!/bin/sh\r\ntrue\r\n' >crlf; printf '#!/bin/nothing\n' >orphan
          head -c 100 /bin/busybox >cut; echo true >private; echo true >plain
          chmod 755 crlf orphan cut; chmod 700 private
          echo guest:x:1234:1234::/:/bin/sh >>/etc/passwd; {state}"
    ))?;
    for (command, cause) in [
        ("record -e sched ./crlf", "CRLF"),
        ("record -e sched ./orphan", "/bin/nothing, is missing"),
        ("record -e sched ./plain", "no permission"),
        ("record -e sched --user guest ./private", "as guest: Permission denied"),
        // Only the kernel can tell, when all is set up.
        ("record -k -e sched ./cut", "cannot run \"./cut\""),
        ("record --daemonize -e sched ./cut", "cannot run \"./cut\""),
        ("start -e sched ./cut", "cannot run \"./cut\""),
    ] {
        expect(&lab.sh(&format!("tracer {command}"))?, 1, &[cause])?;
        assert_eq!(lab.run(&state)?, before, "after {command}");
    }
    Ok(())
}

/// Records onto a disk of 16 MiB until that stops it, and fails if less than 5% was ever free.
fn fill_small_disk(lab: &Lab, flags: &str) -> Result<()> {
    let output = lab.sh(&format!("tracer record -o small/trace.dat {flags}"))?;
    expect(&output, 3, &["the disk is too full", "host: small/trace.dat"])?;
    let used = "df -k small | awk 'NR == 2 { print $3 }'";
    let files: u64 =
        lab.run(&format!("test ! -e small/trace.dat.spool; {used}"))?.trim().parse()?;
    // Without compression, the spool was as large as the files.
    ensure!((4096..=16384 * 95 / 200).contains(&files), "the files take {files} KiB");
    Ok(())
}

fn small_disks(lab: &Lab) -> Result<()> {
    let before = lab.run(&format!("{FEW_SYMBOLS}; small_disk /tmp/small 16m; {STATE}"))?;
    lab.run("echo older >small/trace.dat")?;
    fill_small_disk(lab, &format!("--compression none -e raw_syscalls {BUSY}"))?;
    lab.run("cp small/trace.dat .; grep -q older small/trace.dat.old; rm small/*")?;
    assert!(stock_report(lab, &["trace.dat"])?.matches("sys_enter:").count() > 10_000);

    // Another program takes the room, though not all of it.
    begin(lab, "-o small/trace.dat -e sched_process_exec")?;
    expect(&end(lab, "fallocate -l 15400k small/other")?, 3, &["the disk is too full"])?;
    let contents = "ls small; sha256sum small/trace.dat";
    let files = lab.run(&format!("tracer dump --validate small/trace.dat >&2; {contents}"))?;
    let record = "tracer record -o small/trace.dat -e sched_process_exec";
    expect(&lab.sh(&format!("{record} true"))?, 1, &["819.20 KiB must stay", "--min-free"])?;
    assert_eq!(lab.run(contents)?, files);
    lab.run(&format!("{record} --min-free 0 true"))?;
    assert_eq!(lab.run(STATE)?, before);
    Ok(())
}

fn small_disks_and_guests(lab: &Lab) -> Result<()> {
    lab.run(&format!("{FEW_SYMBOLS}; in_guest 1 '{FEW_SYMBOLS}'; small_disk /tmp/small 16m"))?;
    lab.run(&format!("start_agent 1; in_guest 1 spawn busy {BUSY}"))?;
    let guest = "-A vm1 --compression none -e raw_syscalls";
    fill_small_disk(lab, &format!("--compression none -e sched_switch {guest}"))?;
    lab.run("in_guest 1 signal busy KILL; mv small/*.dat .")?;
    assert!(stock_report(lab, &["trace.dat", "trace-vm1.dat"])?.contains("sys_enter:"));

    // With -m, what has made way does not count: this is 24 MB of events.
    lab.run(&format!(
        "tracer record -o small/trace.dat -m 512 -e raw_syscalls {BUSY} count=130000"
    ))?;
    let flight = "tracer record -o small/trace.dat --flight -b 8000 -e sched true";
    expect(&lab.sh(flight)?, 1, &["the disk is too full"])?;

    // Events that would not fit stay in their rings.
    lab.run(&format!("tracer start -b 4000 -e raw_syscalls {BUSY} count=20000; tracer stop"))?;
    lab.run("rm small/*; fallocate -l 12m small/other")?;
    expect(&lab.sh("tracer extract -o small/trace.dat")?, 1, &["the disk is too full"])?;
    lab.run("tracer extract; rm small/other")?;
    assert!(stock_report(lab, &["trace.dat"])?.matches("sys_enter:").count() > 30_000);

    // With no room left for the files, the spool waits.
    begin(lab, "-o small/trace.dat -e sched_process_exec")?;
    let fill = "signal recorder STOP; cat /dev/zero >small/other; rm small/*.spool/ballast";
    let output =
        end(lab, &format!("{fill}; cat /dev/zero >>small/other; {CTRL_C}; signal recorder CONT"))?;
    expect(&output, 1, &["tracer restore small/trace.dat.spool"])?;
    lab.run("tracer restore -o saved.dat small/trace.dat; tracer dump --validate saved.dat")
        .map(drop)
}
