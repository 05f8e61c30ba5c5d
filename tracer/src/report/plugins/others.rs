//! The smaller plugins, and `trace_printk`.

use foldhash::HashMap;

use super::NumberField;
use crate::format::event::Format;
use crate::format::print::out::Out;
use crate::format::print::{Kernel, PackedProgram, PrintProgram};
use crate::report::body::{Body, body, plain};
use crate::report::names::MachineNames;

/// The body of `bprint`, whose own format says nothing of the message's arguments.
pub(in crate::report) fn trace_printk(format: &Format) -> Option<Body<'_>> {
    if (format.system.as_str(), format.name.as_str()) != ("ftrace", "bprint") {
        return None;
    }
    let ([caller, text], arguments) =
        (NumberField::all(format, ["ip", "fmt"])?, format.field("buf")?);
    let mut programs: HashMap<u64, PackedProgram> = HashMap::default();
    Some(body(move |shared, event, out| {
        let (names, caller, address) = (shared.of(event), caller.get(event), text.get(event));
        out.put_symbol(caller, names.find(caller), false);
        let Some(text) = names.string(address) else {
            return out.put(format!(": (NO FORMAT FOUND at {address:x})\n"));
        };
        out.put(": ");
        let compile = || PackedProgram::compile(text, arguments.endian, names.long_size());
        let program = programs.entry(address).or_insert_with(compile);
        program.run(event.payload(), arguments.offset, names, out);
    }))
}

pub(super) fn raw_data(format: &Format) -> Option<Body<'_>> {
    let (id, data) = (NumberField::of(format, "id")?, format.field("buf")?);
    Some(body(move |_, event, out| {
        out.put("# ");
        out.put_hex(id.get(event), 1);
        for &byte in event.payload().get(data.offset..).unwrap_or_default() {
            out.push(b' ');
            out.put_hex(byte.into(), 2);
        }
    }))
}

fn timer(format: &Format) -> Option<NumberField> {
    NumberField::of(format, "timer").or_else(|| NumberField::of(format, "hrtimer"))
}

#[inline]
fn put_callback(address: u64, names: &MachineNames<'_>, out: &mut Vec<u8>) {
    out.put(" function=");
    match names.find(address) {
        Some(symbol) => {
            out.put(symbol.name);
            out.put("/0x");
            out.put_hex(symbol.offset, 1);
        }
        None => {
            out.put("0x");
            out.put_hex(address, 8);
        }
    }
}

pub(super) fn timer_start<'a>(format: &Format) -> Option<Body<'a>> {
    let [function, hard, soft] = NumberField::all(format, ["function", "expires", "softexpires"])?;
    let timer = timer(format)?;
    Some(body(move |shared, event, out| {
        out.put("hrtimer=");
        out.put_address(timer.get(event));
        put_callback(function.get(event), shared.of(event), out);
        out.put(" expires=");
        out.put_unsigned(hard.get(event));
        out.put(" softexpires=");
        out.put_unsigned(soft.get(event));
    }))
}

pub(super) fn timer_expiry<'a>(format: &Format) -> Option<Body<'a>> {
    let (timer, now) = (timer(format)?, NumberField::of(format, "now")?);
    let function = NumberField::of(format, "function");
    Some(body(move |shared, event, out| {
        out.put("hrtimer=");
        out.put_address(timer.get(event));
        out.put(" now=");
        out.put_unsigned(now.get(event));
        if let Some(function) = function {
            put_callback(function.get(event), shared.of(event), out);
        }
    }))
}

pub(super) fn allocation<'a>(format: &'a Format, names: &MachineNames<'a>) -> Option<Body<'a>> {
    let (site, mut rest) = (NumberField::of(format, "call_site")?, plain(format, names));
    Some(body(move |shared, event, out| {
        if let Some(mut symbol) = shared.of(event).find(site.get(event)) {
            symbol.offset &= 0xffff_ffff;
            out.push(b'(');
            out.put_symbol(0, Some(symbol), true);
            out.put(") ");
        }
        rest(shared, event, out);
    }))
}

/// Each operation in order of number, with how it uses the arguments `val`, `utime`, `uaddr2` and
/// `val3`: as a `d`ecimal count, in he`x`, or not at all.
const FUTEX_OPERATIONS: [(&str, &[u8; 4]); 13] = [
    ("WAIT", b"xx--"),
    ("WAKE", b"d---"),
    ("FD", b"d---"),
    ("REQUEUE", b"ddx-"),
    ("CMP_REQUEUE", b"ddxx"),
    ("WAKE_OP", b"ddxx"),
    ("LOCK_PI", b"-x--"),
    ("UNLOCK_PI", b"----"),
    ("TRYLOCK_PI", b"----"),
    ("WAIT_BITSET", b"xx-x"),
    ("WAKE_BITSET", b"d--x"),
    ("WAIT_REQUEUE_PI", b"xxxx"),
    ("CMP_REQUEUE_PI", b"ddxx"),
];

pub(super) fn futex<'a>(format: &'a Format, names: &MachineNames<'a>) -> Option<Body<'a>> {
    const FLAGS: [(u64, &str); 2] = [(128, "|FUTEX_PRIVATE_FLAG"), (256, "|FUTEX_CLOCK_REALTIME")];
    const ARGUMENTS: [&str; 4] = ["val", "utime", "uaddr2", "val3"];
    let [address, operation] = NumberField::all(format, ["uaddr", "op"])?;
    let (arguments, mut unknown) = (NumberField::all(format, ARGUMENTS)?, plain(format, names));
    Some(body(move |shared, event, out| {
        let operation = operation.get(event);
        let command = operation & !(FLAGS[0].0 | FLAGS[1].0);
        let Some((name, uses)) = FUTEX_OPERATIONS.get(command as usize) else {
            return unknown(shared, event, out);
        };
        out.put("op=FUTEX_");
        out.put(name);
        FLAGS.iter().filter(|flag| operation & flag.0 != 0).for_each(|flag| out.put(flag.1));
        out.put(" uaddr=0x");
        out.put_hex(address.get(event), 8);
        for ((name, field), usage) in ARGUMENTS.into_iter().zip(arguments).zip(*uses) {
            if *usage == b'd' {
                out.put(if name == "val" { " val=" } else { " val2=" });
                out.put_unsigned(field.get(event));
            } else if *usage == b'x' {
                [" ", name, "=0x"].iter().for_each(|part| out.put(part));
                out.put_hex(field.get(event), 8);
            }
        }
    }))
}

pub(super) fn tlb_flush<'a>(format: &Format, names: &MachineNames<'a>) -> Option<Body<'a>> {
    const REASONS: [&str; 4] =
        ["flush on task switch", "remote shootdown", "local shootdown", "local mm shootdown"];
    let [pages, reason] = NumberField::all(format, ["pages", "reason"])?;
    let newer_reasons = PrintProgram::names_of(format, "reason", names);
    Some(body(move |shared, event, out| {
        out.put("pages=");
        out.put_signed(pages.signed(event));
        out.put(" reason=");
        if let Some(name) = REASONS.get(reason.get(event) as usize) {
            out.put(name);
        } else if let Some(program) = &newer_reasons {
            program.run(event.payload(), shared.of(event), out);
        }
        out.put(" (");
        out.put_signed(reason.signed(event));
        out.push(b')');
    }))
}

pub(super) fn bss_change(format: &Format) -> Option<Body<'_>> {
    const ROWS: [&str; 2] = [
        "assoc aid cts shortpre shortslot dtimper",
        "bcnint assoc_cap basic_rates enable_beacon ht_operation_mode",
    ];
    let (device, interface) = (format.field("wiphy_name")?, format.field("vif_name")?);
    let kind = NumberField::of(format, "vif_type")?;
    Some(body(move |_, event, out| {
        out.put(device.text(event.payload()).unwrap_or_default());
        out.put(" vif:");
        out.put(interface.text(event.payload()).unwrap_or_default());
        out.put(format!("({})", kind.get(event) as i32));
        for row in ROWS {
            out.push(b'\n');
            out.put_repeated(b' ', 65);
            for (index, name) in row.split(' ').enumerate() {
                let value = NumberField::of(format, name).map(|field| field.get(event) as i32);
                out.put_block(b" ", usize::from(index > 0));
                out.put(match (name, value) {
                    (_, None) => String::new(),
                    ("assoc_cap" | "basic_rates", Some(0)) => format!("{name}:0"),
                    ("assoc_cap" | "basic_rates", Some(value)) => format!("{name}:{value:#x}"),
                    (_, Some(value)) => format!("{name}:{value}"),
                });
            }
        }
    }))
}
