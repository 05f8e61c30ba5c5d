//! Files that no lab can record, built here byte by byte and not by the writer under test.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use xtask::native::Native;

use super::{as_stock, copy_fixtures, refused, same_output};

const SYMBOLS: &str = "81000000 T alpha\n81000020 T beta\n81000100 T end\n";
const SAMPLE: &str = "name: sample\nID: 9\nformat:\n\
    \tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n\
    \tfield:unsigned char common_flags;\toffset:2;\tsize:1;\tsigned:0;\n\
    \tfield:unsigned char common_preempt_count;\toffset:3;\tsize:1;\tsigned:0;\n\
    \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n\
    \tfield:u32 ip;\toffset:8;\tsize:4;\tsigned:0;\n\
    \tfield:__data_loc char[] text;\toffset:12;\tsize:4;\tsigned:0;\n\n\
    print fmt: \"%pS said %s\", REC->ip, __get_str(text)\n";

#[derive(Clone, Copy)]
pub(super) struct Machine {
    big_endian: bool,
    long: usize,
    page: usize,
}

impl Machine {
    const X86: Self = Self { big_endian: false, long: 8, page: 4096 };
    pub(super) const BIG_32: Self = Self { big_endian: true, long: 4, page: 4096 };

    fn number(self, value: usize, size: usize) -> Vec<u8> {
        let mut bytes = (value as u64).to_le_bytes()[..size].to_vec();
        if self.big_endian {
            bytes.reverse();
        }
        bytes
    }

    fn sized(self, text: &str, size: usize) -> Vec<u8> {
        [&self.number(text.len(), size), text.as_bytes()].concat()
    }

    /// All of a version 6 file of one CPU that comes before its data's tag.
    fn head(self, system: &str, formats: &[&str]) -> Vec<u8> {
        let Self { big_endian, long, page } = self;
        let layout = format!(
            "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\
             \tfield: local_t commit;\toffset:8;\tsize:{long};\tsigned:1;\n\
             \tfield: char data;\toffset:{};\tsize:{};\tsigned:1;\n",
            8 + long,
            page - 8 - long
        );
        let mut file = [b"\x17\x08\x44tracing6\0", &[big_endian.into(), long as u8][..]].concat();
        file.extend(
            [self.number(page, 4), b"header_page\0".into(), self.sized(&layout, 8)].concat(),
        );
        file.extend([b"header_event\0".into(), self.sized("", 8), self.number(0, 4)].concat());
        file.extend([self.number(1, 4), format!("{system}\0").into()].concat());
        file.extend(self.number(formats.len(), 4));
        file.extend(formats.iter().flat_map(|format| self.sized(format, 8)));
        file.extend(
            [self.sized(SYMBOLS, 4), self.sized("", 4), self.sized("1 init\n", 8)].concat(),
        );
        [file, self.number(1, 4)].concat()
    }

    /// Each event has a sub-buffer to itself, with the bits that mark a loss before it.
    fn file(self, system: &str, formats: &[&str], events: &[(usize, Vec<u8>)]) -> Vec<u8> {
        let mut file = [self.head(system, formats), b"flyrecord\0".into()].concat();
        let start = (file.len() + 16).next_multiple_of(self.page);
        file.extend([self.number(start, 8), self.number(events.len() * self.page, 8)].concat());
        for (index, (marks, payload)) in events.iter().enumerate() {
            file.resize(start + index * self.page, 0);
            file.extend(self.number(1_000_000_000 + 1500 * index, 8));
            file.extend(self.number((payload.len() + 8) | marks << 30, self.long));
            file.extend([self.number(0, 4), self.number(payload.len() + 4, 4)].concat());
            file.extend([payload.clone(), self.number(77, self.long)].concat());
        }
        file.resize(start + events.len() * self.page, 0);
        file
    }

    /// Five events, with control characters in their text and both kinds of loss among them.
    pub(super) fn sample(self) -> Vec<u8> {
        let event = |(marks, flags): (usize, u8)| {
            let common = [self.number(9, 2), vec![flags, 0x21], self.number(1, 4)].concat();
            let fields = [self.number(0x8100_0024, 4), self.number(8 << 16 | 16, 4)].concat();
            (marks, [common, fields, b"a\x1b[2Jb\0\0".into()].concat())
        };
        self.file("test", &[SAMPLE], &[(0, 0), (3, 1), (0, 2), (2, 0x0c), (0, 0x18)].map(event))
    }
}

/// A declaration, a size and a value.
pub(super) type Field<'a> = (&'a str, usize, i64);

/// Writes a `trace.dat` with one event for each name, its fields and its `print fmt`.
pub(super) fn write_events(
    native: &Native,
    system: &str,
    kinds: &[(&str, &[Field<'_>], &str)],
) -> Result<()> {
    let common = SAMPLE.lines().filter(|line| line.contains("common_"));
    let common: String = common.map(|line| format!("{line}\n")).collect();
    let (mut formats, mut events) = (Vec::new(), Vec::new());
    for (name, fields, print_fmt) in kinds {
        let declares =
            |other: &[Field<'_>]| other.iter().map(|f| f.0).eq(fields.iter().map(|f| f.0));
        let same = kinds.iter().position(|k| (&k.0, &k.2) == (name, print_fmt) && declares(k.1));
        let id = same.context("each is like itself")? + 1;
        let mut format = format!("name: {name}\nID: {id}\nformat:\n{common}\n");
        let mut payload = Machine::X86.number(id, 8);
        for &(declaration, size, value) in *fields {
            let (offset, signed) = (payload.len(), u8::from(!declaration.starts_with('u')));
            format += &format!(
                "\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:{signed};\n"
            );
            payload.extend(Machine::X86.number(value as usize, size));
        }
        payload.resize(payload.len().next_multiple_of(4), 0);
        if id > events.len() {
            formats.push(format!("{format}\nprint fmt: {}\n", print_fmt.replace('\n', " ")));
        }
        events.push((0, payload));
    }
    let formats: Vec<_> = formats.iter().map(String::as_str).collect();
    Ok(fs::write(native.dir().join("trace.dat"), Machine::X86.file(system, &formats, &events))?)
}

pub(super) fn other_machines(native: &Native) -> Result<()> {
    for big_endian in [false, true] {
        for (long, page) in [(4, 4096), (8, 4096), (8, 65536)] {
            fs::write(native.dir().join("trace.dat"), Machine { big_endian, long, page }.sample())?;
            as_stock(native, "report")?;
            let text = native.run("tracer report")?;
            let parts = ["beta+0x4 said", "[77 EVENTS DROPPED]", "[EVENTS DROPPED]"];
            assert!(parts.iter().all(|part| text.contains(part)), "{text}");
        }
    }
    copy_fixtures(native)?;
    every_format(native, "mixed.dat")
}

pub(super) fn terminals_and_pipes(native: &Native) -> Result<()> {
    fs::write(native.dir().join("trace.dat"), Machine::X86.sample())?;
    assert!(native.run("tracer report")?.contains("a\x1b[2Jb"));
    for flags in ["", "-l", "--json"] {
        let shown = native.run(&format!("script -qec 'tracer report {flags}' /dev/null"))?;
        assert!(shown.contains("1b[2Jb") && !shown.contains('\x1b'), "{shown:?}");
    }
    same_output(native, "tracer report", "cat trace.dat | tracer report /dev/stdin")?;

    copy_fixtures(native)?;
    let closed = native.sh("set -o pipefail; tracer report --json mixed.dat | head -c 1")?;
    assert_eq!((closed.status, &*closed.stdout, &*closed.stderr), (0, "{", ""));
    Ok(())
}

pub(super) fn latency_text(native: &Native) -> Result<()> {
    let text =
        format!("latency  \0# tracer: wakeup\n{}", "  <idle>-0  0d.h.  1us : x\n".repeat(9999));
    fs::write(
        native.dir().join("trace.dat"),
        [Machine::X86.head("test", &[SAMPLE]), text.into()].concat(),
    )?;
    as_stock(native, "report")?;
    for storage in ["--file-version 6", "--compression none", "--compression zstd"] {
        native.run(&format!("tracer convert {storage} -o new.dat"))?;
        same_output(native, "trace-cmd report", "tracer report new.dat")?;
        same_output(native, "trace-cmd report", "trace-cmd report new.dat")?;
    }
    refused(native, "split", "cannot be split")
}

/// Prints a few events of each format that `file` has. No number is negative, so stock
/// miscalculates few of them, and the text of nearly all must be its own.
pub(super) fn every_format(native: &Native, file: &str) -> Result<()> {
    let dump = native.run(&format!("tracer dump --events --systems {file}"))?;
    let (mut compared, mut differing) = (BTreeSet::new(), BTreeMap::new());
    for system in dump.split("\n\t\t").filter(|part| part.contains("[system, events]")) {
        let name = system.split(' ').next().context("a system has a name")?;
        let formats =
            system.split("\nname: ").skip(1).map(|rest| format!("name: {}\n", rest.trim()));
        let formats: Vec<_> = formats.collect();
        let formats: Vec<_> = formats.iter().map(String::as_str).collect();
        let events =
            formats.iter().flat_map(|f| (0..4).map(|variant| Some((0, payload(f, variant)?))));
        let events: Vec<_> = events.flatten().filter(|(_, data)| data.len() < 4000).collect();
        fs::write(native.dir().join("trace.dat"), Machine::X86.file(name, &formats, &events))?;
        let [stock, ours] = [native.trace_cmd(), native.tracer()].map(|mut program| {
            let text = program.arg("report").output().map(|output| output.stdout);
            String::from_utf8_lossy(&text.unwrap_or_default()).into_owned()
        });
        let [stock, ours] = [&stock, &ours].map(|text| text.split("<idle>-0 ").collect::<Vec<_>>());
        ensure!(ours.len() == events.len() + 1, "{name}: {} of {}", ours.len() - 1, events.len());
        ensure!(stock.len() == ours.len(), "stock stopped early in the system {name}");
        for (stock, ours) in stock.iter().zip(ours).skip(1) {
            let event = ours.split(": ").nth(1).context("an event has a name")?.to_owned();
            // There is no text, a value that the file does not hold, or an address of no family.
            let unknown = ["FAILED TO PARSE", "(____ptrval____)", "(einval)"];
            if unknown.iter().any(|mark| stock.contains(mark) || ours.contains(mark)) {
                continue;
            }
            compared.insert(event.clone());
            if *stock != ours {
                differing.insert(event, format!("< {}\n> {}\n", stock.trim_end(), ours.trim_end()));
            }
        }
    }
    let differences: String = differing.values().map(String::as_str).collect();
    let (all, few) = (compared.len(), differing.len());
    ensure!(all > 70 && few <= all / 20, "{few} of {all} formats differ:\n{differences}");
    Ok(())
}

/// Fills each field with something that its name and type allow.
fn payload(format: &str, variant: usize) -> Option<Vec<u8>> {
    let after = |line: &str, key: &str| -> Option<usize> {
        line.split_once(key)?.1.split([';', '\n']).next()?.trim().parse().ok()
    };
    let fields = format.lines().filter(|line| line.starts_with("\tfield:")).skip(4);
    let fields =
        fields.map(|l| Some((l.split(';').next()?, after(l, "offset:")?, after(l, "size:")?)));
    let fields: Vec<(&str, usize, usize)> = fields.collect::<Option<_>>()?;
    let mut data = Machine::X86.number(after(format, "ID:")?, 8);
    data.resize(fields.iter().map(|(_, offset, size)| offset + size).max().unwrap_or(8), 0);
    for (index, (declaration, offset, size)) in fields.into_iter().enumerate() {
        let name = declaration.rsplit(' ').next()?;
        let counts = ["len", "cnt", "count", "num", "nr", "size"].iter().any(|w| name.contains(w));
        let mut bytes = if declaration.contains("_loc ") {
            let from = data.len() - if declaration.contains("__rel") { offset + 4 } else { 0 };
            data.extend(b"text\0...........................");
            Machine::X86.number(32 << 16 | from, 4)
        } else if declaration.contains('[') {
            b"abc"[..size.saturating_sub(1).min(3)].into()
        } else {
            let values = [1, 2, 7, 0x41, 0x0100_0024, 100, 0];
            Machine::X86.number(values[(variant * (index + 1)) % if counts { 2 } else { 7 }], 8)
        };
        bytes.resize(size, 0);
        data[offset..offset + size].copy_from_slice(&bytes);
    }
    data.resize(data.len().next_multiple_of(4) + 64, 0);
    Some(data)
}
