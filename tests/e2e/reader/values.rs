//! The values that `report` prints, held against a C compiler and the kernel's own text.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::num::ParseIntError;

use anyhow::{Context, Result, ensure};
use regex::{Captures, Regex};
use xtask::lab::Lab;
use xtask::native::Native;

use super::events;
use super::made_up::write_events;

/// The text of each event of `trace.dat`.
fn texts(native: &Native, flags: &str) -> Result<Vec<String>> {
    let all = events(native, flags)?;
    Ok(all.iter().map(|event| event["text"].as_str().unwrap_or_default().into()).collect())
}

/// Makes up expressions that C defines, given that signed numbers wrap. Always the same ones.
struct Expressions(u64);

impl Expressions {
    const FIELDS: [(&str, usize, i64); 8] = [
        ("s8 a", 1, -7),
        ("u8 b", 1, 200),
        ("short c", 2, -300),
        ("u16 d", 2, 65000),
        ("int e", 4, -100_000),
        ("unsigned int f", 4, 0x8000_0001),
        ("long g", 8, -5_000_000_000),
        ("u64 h", 8, -3),
    ];

    fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let choices: Vec<_> = choices.split(',').collect();
        choices[(self.0 >> 33) as usize % choices.len()]
    }

    fn operand(&mut self, depth: u32) -> String {
        match self.pick(if depth == 0 { "f,f,n" } else { "f,n,unary,cast,group,divide,shift,if" }) {
            "f" => format!("REC->{}", self.pick("a,b,c,d,e,f,g,h")),
            "n" => self.pick("0,1,3,017,0xff,0x80000000,2147483648,5U,9L,1ULL,'A'").into(),
            "unary" => format!("{} {}", self.pick("-,~,!,+"), self.operand(depth - 1)),
            "cast" => {
                let c_type = self.pick("s8,u8,short,u16,int,unsigned,long,unsigned long,u64,bool");
                format!("({c_type}){}", self.operand(depth - 1))
            }
            "group" => format!("({})", self.chain(depth - 1)),
            "divide" => {
                let (left, op) = (self.operand(depth - 1), self.pick("/,%"));
                format!("{left} {op} {}", self.pick("3,7U,REC->a,REC->d,REC->f,REC->g"))
            }
            "shift" => {
                let left = self.chain(depth - 1);
                format!("({left} {} {})", self.pick("<<,>>"), self.pick("1,4UL,31"))
            }
            _ => {
                let [test, then, otherwise] = [(); 3].map(|()| self.chain(depth - 1));
                format!("({test} ? {then} : {otherwise})")
            }
        }
    }

    /// Operands with operators between them, and no brackets to say which comes first.
    fn chain(&mut self, depth: u32) -> String {
        let mut text = self.operand(depth);
        while self.pick("more,more,end") == "more" {
            let op = self.pick("-,-,-,+,+,*,*,^,^,&,|,<,>=,==,!=,&&,||");
            text += &format!(" {op} {}", self.operand(depth));
        }
        text
    }
}

pub(super) fn as_c_computes(native: &Native) -> Result<()> {
    let mut expressions = Expressions(1);
    let formats: Vec<_> =
        (0..900).map(|n| format!("\"%lld\", (long long)({})", expressions.chain(n % 3))).collect();
    let fields = Expressions::FIELDS;
    let members: String = fields.iter().map(|(name, ..)| format!("{name}; ")).collect();
    let values: String = fields.iter().map(|(.., value)| format!("{value}LL, ")).collect();
    let calls: String = formats.iter().map(|f| format!("printf({f}); puts(\"\");\n")).collect();
    let program = format!(
        "#include <stdbool.h>\n#include <stdio.h>
         typedef signed char s8; typedef unsigned char u8;
         typedef unsigned short u16; typedef unsigned long long u64;
         struct {{ {members} }} entry = {{ {values} }}, *REC = &entry;
         int main(void) {{ {calls} }}"
    );
    fs::write(native.dir().join("judge.c"), program)?;
    let expected = native.run("cc -w -fwrapv -o judge judge.c; ./judge")?;

    let all: Vec<_> = formats.iter().map(|f| ("sum", &fields[..], f.as_str())).collect();
    write_events(native, "test", &all)?;
    let found = texts(native, "")?;
    assert_eq!((found.len(), expected.lines().count()), (formats.len(), formats.len()));
    for ((format, expected), found) in formats.iter().zip(expected.lines()).zip(found) {
        assert_eq!(found, expected, "{format}");
    }
    Ok(())
}

/// Events of other processors and drivers, which the lab cannot fire.
pub(super) fn beyond_the_lab(native: &Native) -> Result<()> {
    let pc = ("unsigned long pc", 8, 0x8020_0000);
    let arm64 = r#""%s: EC: 0x%04x, PC: 0x%016lx",
        __print_symbolic(REC->ret, {0, "IRQ"}, {2, "TRAP"}), REC->esr_ec, REC->pc"#;
    let risc_v = r#""SEPC:0x%lx, SCAUSE:0x%lx", REC->pc, REC->scause"#;
    let x86 = r#""reason %s%s%s rip 0x%lx", (REC->isa == 1) ?
        __print_symbolic(REC->exit_reason & 0xffff, {0, "EXCEPTION_NMI"}, {33, "INVALID_STATE"}) :
        __print_symbolic(REC->exit_reason, {0xa6, "idle-halt"}),
        (REC->isa == 1 && REC->exit_reason & ~0xffff) ? " " : "", (REC->isa == 1) ?
        __print_flags(REC->exit_reason & ~0xffff, " ", {0x80000000, "FAILED_VMENTRY"}) : "",
        REC->guest_rip"#;
    let exit = |isa, reason| {
        [("unsigned int exit_reason", 4, reason), ("u32 isa", 4, isa), ("u64 guest_rip", 8, 16)]
    };
    let bytes = [("u8 bytes[4]", 4, 0x0302_0100), ("int length", 4, 3)];
    write_events(
        native,
        "kvm",
        &[
            ("kvm_entry", &[pc], r#""PC: 0x%016lx", REC->pc"#),
            ("kvm_exit", &[("int ret", 4, 2), ("unsigned int esr_ec", 4, 0x24), pc], arm64),
            ("kvm_exit", &[pc, ("unsigned long scause", 8, 0x17)], risc_v),
            ("kvm_exit", &exit(2, 0x20000), x86),
            ("kvm_exit", &exit(2, 0xa6), x86),
            ("kvm_exit", &exit(1, 0x7777), x86),
            ("kvm_exit", &exit(1, 0x8000_0021), x86),
            ("hex", &bytes, r#""%*phC", REC->length, REC->bytes"#),
            ("index", &[("u16 frame[2]", 4, 0x1_0377)], r#""B=%u", REC->frame[PIPE_B]"#),
        ],
    )?;
    let expected = [
        "PC: 0x0000000080200000",
        "TRAP: EC: 0x0024, PC: 0x0000000080200000",
        "SEPC:0x80200000, SCAUSE:0x17",
        "reason 0x20000 rip 0x10",
        "reason idle-halt rip 0x10",
        "reason 0x7777 rip 0x10",
        "reason INVALID_STATE FAILED_VMENTRY rip 0x10",
        "00:01:02",
        "[FAILED TO PARSE] frame={887,1}",
    ];
    assert_eq!(texts(native, "")?, expected);
    assert_eq!(texts(native, "-N")?, expected);

    write_events(native, "kvm", &[("kvm_exit", &exit(1, 0x20000), x86)])?;
    assert_eq!(texts(native, "")?, ["reason 0x20000 rip 0x10"]);
    assert_eq!(texts(native, "-N")?, ["reason EXCEPTION_NMI 0x20000 rip 0x10"]);
    Ok(())
}

/// A task is woken while it still runs, and later is preempted and comes back. Then it really waits.
pub(super) fn wakeups(native: &Native) -> Result<()> {
    let waking = [("int pid", 4, 5), ("int prio", 4, 120)];
    let switch = |from, to| [("int prev_pid", 4, from), ("int next_pid", 4, to)];
    let [away, back] = [switch(5, 6), switch(6, 5)];
    let [waking, away, back] = [
        ("sched_wakeup", &waking[..], "\"\""),
        ("sched_switch", &away, "\"\""),
        ("sched_switch", &back, "\"\""),
    ];
    write_events(native, "sched", &[waking, away, back, away, waking, back])?;
    let text = native.run("tracer report -w")?;
    assert_eq!(text.matches("  Latency: ").count(), 1, "{text}");
    assert!(text.contains("Average wakeup latency: 1.500 usecs"), "{text}");
    Ok(())
}

pub(super) fn as_the_kernel_prints(lab: &Lab) -> Result<()> {
    lab.run(include_str!("fire.sh"))?;
    let hashed = lab.run("cat /sys/kernel/tracing/options/hash-ptr")?.trim() == "1";
    let spelling = Spelling::new(&lab.native.run("tracer dump --events 1.dat")?, hashed)?;
    let (mut compared, mut raw, mut differences) =
        (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    for round in lab.native.run("basename -s .txt *.txt")?.lines() {
        let trace = fs::read(lab.native.dir().join(format!("{round}.txt")))?;
        let mut kernels = by_count(&String::from_utf8_lossy(&trace));
        for event in events(&lab.native, &format!("-N {round}.dat"))? {
            let [system, name, ours] =
                ["system", "event", "text"].map(|key| event[key].as_str().unwrap_or_default());
            // The kernel prints these with code of its own, and not by their formats.
            if matches!(system, "syscalls" | "ftrace") {
                continue;
            }
            let count = event["time_ticks"].as_u64().context("the clock is not the counter")?;
            let kernels = kernels.get_mut(&(count, name.into())).and_then(VecDeque::pop_front);
            let kernels = kernels.with_context(|| format!("the kernel has no text for {event}"))?;
            if ours.starts_with("[FAILED TO PARSE]") {
                raw.insert(name.to_owned());
                continue;
            }
            compared.insert(name.to_owned());
            if !spelling.agree(name, &kernels, ours) {
                differences.insert(name.to_owned(), format!("{name}\n< {kernels}\n> {ours}\n"));
            }
        }
    }
    ensure!(differences.is_empty(), "{}", differences.into_values().collect::<String>());
    ensure!(compared.len() > 150, "only these events were fired: {compared:?}");
    ensure!(raw.len() < compared.len() / 20, "these events have only raw fields: {raw:?}");
    Ok(())
}

/// The texts in the kernel's `trace`, by time and name. An event that interrupts the writing of
/// another has the same time.
fn by_count(trace: &str) -> BTreeMap<(u64, String), VecDeque<String>> {
    let mut events: Vec<((u64, String), String)> = Vec::new();
    for line in trace.lines().filter(|line| !line.starts_with('#')) {
        let parse = || {
            let (columns, rest) = line.split_once("] ")?.1.split_once(": ")?;
            let count = columns.split_whitespace().nth(1)?.parse().ok()?;
            let (name, text) = rest.split_once(':').unwrap_or((rest, ""));
            Some(((count, name.to_owned()), text.to_owned()))
        };
        match (parse(), events.last_mut()) {
            (Some(event), _) => events.push(event),
            (None, Some((_, text))) => *text += &format!("\n{line}"),
            (None, None) => {}
        }
    }
    let mut texts = BTreeMap::<_, VecDeque<_>>::new();
    events.into_iter().for_each(|(key, text)| texts.entry(key).or_default().push_back(text));
    texts
}

/// The ways in which `report` may spell a value otherwise than the kernel. The manual lists them.
struct Spelling {
    /// A symbol's size and its module.
    left_out: Regex,
    cpu_mask: Regex,
    word: Regex,
    /// The events with a table whose keys are names that the file does not define.
    lacking_keys: BTreeSet<String>,
    /// Whether the kernel prints a hash in place of a pointer.
    hashed: bool,
}

impl Spelling {
    const UNKNOWN_POINTER: &str = "(____ptrval____)";

    /// `formats` is the text of all the kernel's formats.
    fn new(formats: &str, hashed: bool) -> Result<Self> {
        let undefined_key = Regex::new(r#"\{[^,"{}]*(?-u:\b)[A-Z_][A-Z0-9_]+[^,"{}]*, *""#)?;
        let lacking = formats.split("\nname: ").filter(|format| undefined_key.is_match(format));
        Ok(Self {
            left_out: Regex::new(r"(\+0x[0-9a-f]+)/0x[0-9a-f]+| \[[a-z][a-z0-9_]*\]")?,
            cpu_mask: Regex::new("cpumask=([0-9a-f,-]+)")?,
            word: Regex::new(r"\(nil\)|\(____ptrval____\)|[0-9A-Za-z_|]+|(?s:.)")?,
            lacking_keys: lacking.filter_map(|f| f.lines().next()).map(String::from).collect(),
            hashed,
        })
    }

    fn agree(&self, event: &str, kernels: &str, ours: &str) -> bool {
        let kernels = self.cpu_mask.replace(kernels, |mask: &Captures<'_>| {
            format!("{:?}", u128::from_str_radix(&mask[1].replace(',', ""), 16))
        });
        let ours = self.cpu_mask.replace(ours, |list: &Captures<'_>| {
            let bits = list[1].split(',').map(|range| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                Ok((2 << last.parse::<u32>()?) - (1 << first.parse::<u32>()?))
            });
            format!("{:?}", bits.sum::<Result<u128, ParseIntError>>())
        });
        let [kernels, ours] = [&kernels, &ours].map(|t| self.left_out.replace_all(t.trim(), "$1"));
        let [kernels, ours] = [&kernels, &ours]
            .map(|text| self.word.find_iter(text).map(|word| word.as_str()).collect::<Vec<_>>());
        let number_for_name = |kernels: &str, ours: &str| {
            self.lacking_keys.contains(event)
                && kernels.starts_with(char::is_alphabetic)
                && u64::from_str_radix(kernels, 16).is_err()
                && ours.rsplit('|').next().is_some_and(|last| last.starts_with("0x"))
        };
        kernels.len() == ours.len()
            && kernels.iter().zip(ours).all(|(a, b)| self.same(a, b) || number_for_name(a, b))
    }

    fn same(&self, kernels: &str, ours: &str) -> bool {
        let pointer = u64::from_str_radix(kernels, 16).ok().filter(|_| kernels.len() == 16);
        match pointer {
            _ if kernels == ours => true,
            Some(0) => ours == "(nil)" || ours == Self::UNKNOWN_POINTER,
            Some(1..0x1_0000_0000) if self.hashed => {
                ours.starts_with("0x") || ours == Self::UNKNOWN_POINTER
            }
            Some(address) => ours == format!("{address:#x}") || ours == Self::UNKNOWN_POINTER,
            None => (kernels, ours) == ("0x0", "0"),
        }
    }
}
