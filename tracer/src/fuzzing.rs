//! Feeds arbitrary bytes to each parser of untrusted input, and on through all that uses its
//! result. The fuzz targets in `tests/fuzz` and the property tests call these. Each panics only on a bug.

use std::io::Cursor;
use std::sync::Arc;

use crate::base::ids::{Cpu, MachineIndex};
use crate::base::time::Timestamp;
use crate::format::bytes::Endian;
use crate::format::dat::{self, Head};
use crate::format::event::Format;
use crate::format::filter::{Filter, FilterInput};
use crate::format::page::{Builder, Layout, SubBuffer, Walker};
use crate::format::print::{
    NoKernel, PackedProgram, PrintProgram, RawProgram, Symbolic, flag_names,
};
use crate::format::protocol::{HEADER_SIZE, Message};
use crate::report::{Printer, Style};
use crate::timeline::{Machine, Recording};

/// A small file can hold any number of events, by compression or by overlap.
const MOST_EVENTS: usize = 300;

const FIELDS: &str = "name: sample\nID: 1\nformat:\n\
    field:unsigned short common_type; offset:0; size:2; signed:0;\n\n\
    field:int a; offset:4; size:4; signed:1;\n\
    field:unsigned long p; offset:8; size:8; signed:0;\n\
    field:char s[8]; offset:16; size:8; signed:0;\n\
    field:__data_loc char[] d; offset:24; size:4; signed:0;\n";
const PAYLOAD: &[u8] =
    b"\x01\0\0\0\xfb\xff\xff\xff\x21\0\0\x81\xff\xff\xff\xffhello\0\0\0\x1c\0\x04\0dyn\0";

/// A whole trace.dat, printed in each style.
pub fn file(bytes: &[u8]) {
    let Ok(machine) = Machine::read("fuzz.dat".as_ref(), Arc::new(bytes.to_vec())) else { return };
    let (sections, _) = machine.contents().sections(machine.source());
    let _ = (machine.contents().strings(machine.source(), &sections), machine.whole_head());
    let recording = Recording::new(vec![machine]);
    let plain = Style::default;
    let styles = [
        Style { wakeups: true, differences: true, terminal: true, ..plain() },
        Style { raw: true, latency: true, ..plain() },
        Style { json: true, no_plugins: true, ..plain() },
    ];
    let mut printers = styles.map(|style| Printer::new(&recording, style));
    let (mut events, mut text) = (recording.events(), Vec::new());
    for _ in 0..MOST_EVENTS {
        let Ok(Some(event)) = events.next_event() else { break };
        for printer in &mut printers {
            text.clear();
            printer.print(&event, &mut text);
        }
        serde_json::from_slice::<serde::de::IgnoredAny>(&text).expect("each line is JSON");
    }
    printers[0].header(MachineIndex(0), &mut text);
    printers[0].footer(&mut text);
}

/// A byte that chooses the layout, then a sub-buffer. Its events must survive being packed again.
pub fn page(bytes: &[u8]) {
    let [choice, bytes @ ..] = bytes else { return };
    let endian = if choice & 1 == 0 { Endian::Little } else { Endian::Big };
    let layout = Layout { endian, long_size: 4 << (choice >> 1 & 1), ancient: choice & 4 != 0 };
    let Ok(page) = SubBuffer::new(layout, bytes) else { return };
    let mut lost = Walker::start(layout, bytes).ok().and_then(|(_, lost)| lost);
    let events: Vec<_> = page.flatten().collect();
    let (mut builder, mut packed) = (Builder::new(layout, bytes.len()), Vec::new());
    events.iter().for_each(|(time, data)| builder.push(&mut packed, *time, lost.take(), data));
    builder.flush(&mut packed);
    let pages =
        packed.chunks(bytes.len()).map(|page| SubBuffer::new(layout, page).expect("a header"));
    assert_eq!(pages.flatten().collect::<Result<Vec<(Timestamp, &[u8])>, _>>(), Ok(events));
}

/// An event's `format` text, a NUL, and a payload. The text also serves as a `trace_printk`'s.
pub fn format(bytes: &[u8]) {
    let (text, payload) =
        memchr::memchr(0, bytes).map_or((bytes, PAYLOAD), |at| (&bytes[..at], &bytes[at + 1..]));
    let mut out = Vec::new();
    PackedProgram::compile(text, Endian::Little, 8).run(payload, 0, &NoKernel, &mut out);
    let Ok(format) = Format::parse("fuzz", text, Endian::Little, 8) else { return };
    let program = PrintProgram::compile(&format, &NoKernel).ok();
    program.iter().for_each(|program| program.run(payload, &NoKernel, &mut out));
    RawProgram::new(&format, &NoKernel).run(payload, &NoKernel, &mut out);
    RawProgram::by_types(&format).run(payload, &NoKernel, &mut out);
    for field in format.fields.iter().take(3) {
        let _ = (field.value(payload), flag_names(&format, &field.name));
        let _ = Symbolic::new(&format, &field.name).map(|table| table.name(payload).is_some());
    }
}

/// The argument of a `-F`, on an event with the fields `a`, `p`, `s` and `d`.
pub fn filter(bytes: &[u8]) {
    let Ok(filter) = Filter::parse(&String::from_utf8_lossy(bytes)) else { return };
    let format = Format::parse("fuzz", FIELDS.as_bytes(), Endian::Little, 8).expect("a format");
    let _ = (filter.selects("fuzz", "sample"), filter.fields());
    let _ = filter.compile(&format).map(|test| test.holds(&SampleEvent));
}

struct SampleEvent;

impl FilterInput for SampleEvent {
    fn payload(&self) -> &[u8] {
        PAYLOAD
    }

    fn cpu(&self) -> Cpu {
        Cpu(1)
    }

    fn task(&self) -> &[u8] {
        b"init"
    }

    fn symbol(&self, _: u64) -> Option<&[u8]> {
        None
    }
}

/// What a peer sends on the control connection. A message must mean the same once sent on.
pub fn protocol(mut bytes: &[u8]) {
    while let Some(Ok(size)) = bytes.first_chunk::<HEADER_SIZE>().map(Message::size) {
        let Some((first, rest)) = bytes.split_at_checked(size) else { return };
        bytes = rest;
        if let Ok(message) = Message::decode(first)
            && !matches!(message, Message::Unknown { .. })
            && let Ok(encoded) = message.encode()
        {
            let again = Message::decode(&encoded).expect("what was encoded decodes");
            assert_eq!(again.encode().ok(), Some(encoded));
        }
    }
}

/// A guest's metadata. What a host accepts, it must be able to write as a file that reads.
pub fn metadata(bytes: &[u8]) {
    let Ok((head, version)) = Head::decode(bytes) else { return };
    let mut written = Cursor::new(Vec::new());
    dat::write(&mut written, &head, version, Vec::new()).expect("memory can be written");
    let machine = Machine::read("fuzz.dat".as_ref(), Arc::new(written.into_inner()));
    let read = machine.and_then(|machine| machine.damage().and(machine.whole_head()));
    assert!(read.expect("what was written reads").metadata.systems == head.metadata.systems);
    let recording = Recording::new(vec![Machine::live("guest", head, &[])]);
    Printer::new(&recording, Style::default()).header(MachineIndex(0), &mut Vec::new());
}
