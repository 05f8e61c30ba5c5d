//! The options of a file, decoded.

use super::{Dump, DumpFlags};
use crate::format::bytes::until_nul;
use crate::format::dat::{FileOption, GuestOption, Sample, StoredData, TimeShift, Version, id};
use crate::format::private;

impl Dump<'_> {
    /// Returns the id and offset of each metadata section that an option points to.
    pub(super) fn options(&mut self) -> Vec<(u16, u64)> {
        let (contents, wanted) = (self.machine.contents(), self.parts.options);
        let (mut pointed_at, mut count) = (Vec::<(u16, u64)>::new(), 0);
        for list in &contents.option_lists {
            if let Some(offset) = list.section {
                self.show(wanted, if count > 0 { "\n\n" } else { "" });
                self.section_header(wanted, offset);
            }
            for (id, bytes) in &list.options {
                count += 1;
                if let Some(offset) = self.option(*id, bytes) {
                    pointed_at.retain(|(earlier, _)| earlier != id);
                    pointed_at.push((*id, offset));
                }
            }
        }
        if !contents.option_lists.is_empty() {
            self.show(wanted || self.parts.summary, format!("\t[{count} options]\n"));
        }
        pointed_at
    }

    /// Returns the offset in an option that points to metadata.
    fn option(&mut self, id: u16, bytes: &[u8]) -> Option<u64> {
        let (endian, wanted) = (self.machine.layout().endian, self.parts.options);
        let title = |name: &str| format!("\t\t[Option {name}, {} bytes]", bytes.len());
        if let Some((name, offset)) = pointer_name(id).zip(endian.u64(bytes, 0)) {
            self.show(wanted, format!("{} @ {offset}\n", title(name)));
            return Some(offset);
        }
        if let Some(name) = text_name(id) {
            self.line(wanted, title(name).as_bytes());
            self.line(wanted || (id == id::TRACECLOCK && self.parts.clock), bytes);
            return None;
        }
        let (name, text) = match (id, FileOption::decode(id, bytes, endian)) {
            (id::BUFFER | id::BUFFER_TEXT, _) => {
                self.buffer(&title("BUFFER"), bytes);
                return None;
            }
            (id::DONE, _) => ("DONE", format!("{}\n", endian.u64(bytes, 0).unwrap_or(0))),
            (id::CPUCOUNT, _) if bytes.len() == 4 => {
                ("CPUCOUNT", format!("{}\n", endian.u32(bytes, 0).unwrap_or(0)))
            }
            (_, Some(FileOption::TraceId(trace))) => ("TRACEID", format!("0x{:X}\n", trace.0)),
            (_, Some(FileOption::TimeShift(shift))) => ("TimeShift", time_shift(&shift)),
            (_, Some(FileOption::Guest(found))) => ("GUEST", guest(&found)),
            (_, Some(FileOption::Tsc2Nsec(scale))) => {
                self.show(wanted, "\n");
                let (multiplier, shift, offset) = (scale.multiplier, scale.shift, scale.offset);
                ("TSC2NSEC", format!("{multiplier} {shift} {offset} [multiplier, shift, offset]\n"))
            }
            _ => match private::describe(id, bytes) {
                Some((name, json)) => (name, format!("{}\n", String::from_utf8_lossy(json))),
                None => {
                    self.show(
                        wanted,
                        format!(" {id} {}\t[Unknown option, size - skipping]\n", bytes.len()),
                    );
                    return None;
                }
            },
        };
        self.show(wanted, format!("{}\n{text}", title(name)));
        None
    }

    fn buffer(&mut self, title: &str, bytes: &[u8]) {
        let (machine, DumpFlags { summary, options, flyrecord, .. }) = (self.machine, self.parts);
        let Some(offset) = machine.layout().endian.u64(bytes, 0) else { return };
        let name = String::from_utf8_lossy(until_nul(&bytes[8..]));
        let start = format!("{title}\n{offset} [offset]\n\"{name}\" [name]\n");
        if machine.contents().version == Version::V6 {
            return self.show(options || flyrecord, start);
        }
        let Some(buffer) = machine.buffers().iter().find(|buffer| buffer.name == name) else {
            return;
        };
        let (clock, page_size) = (&buffer.clock, buffer.page_size);
        self.section_header(flyrecord, offset);
        self.show(options || flyrecord, format!("{start}\"{clock}\" [clock]\n"));
        let StoredData::Pages(cpus) = &buffer.data else {
            return self.show(
                summary,
                format!("\t[buffer \"{name}\", \"{clock}\" clock, latency data]\n"),
            );
        };
        let mut table = format!("{page_size} [Page size, bytes]\n{} [CPUs]:\n", cpus.len());
        for (cpu, extent) in cpus {
            table += &format!(
                "   {cpu} {}\t{}\t[id, data offset and size]\n",
                extent.offset, extent.size
            );
        }
        self.show(options || flyrecord, table);
        let total = cpus.iter().map(|(_, extent)| extent.size).fold(0, u64::saturating_add);
        let line = format!(
            "\t[buffer \"{name}\", \"{clock}\" clock, {page_size} page size, {} cpus, \
             {total} bytes flyrecord data]\n",
            cpus.len()
        );
        self.show(summary, line);
    }
}

fn pointer_name(id: u16) -> Option<&'static str> {
    Some(match id {
        id::HEADER_INFO => "HEADERS",
        id::FTRACE_EVENTS => "FTRACE EVENTS",
        id::EVENT_FORMATS => "EVENT FORMATS",
        id::KALLSYMS => "KALLSYMS",
        id::PRINTK => "PRINTK",
        id::CMDLINES => "CMDLINES",
        id::MODULES => "MODULES_FILE",
        _ => return None,
    })
}

fn text_name(id: u16) -> Option<&'static str> {
    Some(match id {
        id::DATE => "DATE",
        id::CPUSTAT => "CPUSTAT",
        id::TRACECLOCK => "TRACECLOCK",
        id::UNAME => "UNAME",
        id::HOOK => "HOOK",
        id::OFFSET => "OFFSET",
        id::VERSION => "VERSION",
        id::PROCMAPS => "PROCMAPS",
        id::LAST_BOOT_INFO => "LAST_BOOT_INFO",
        _ => return None,
    })
}

fn time_shift(shift: &TimeShift) -> String {
    let mut text = format!(
        "0x{:X} [peer's trace id]\n0x{:X} [peer's protocol flags]\n0x{:X} [peer's CPU count]\n",
        shift.host.0,
        u8::from(shift.interpolate),
        shift.cpus.len()
    );
    for (cpu, samples) in shift.cpus.iter().enumerate() {
        text += &format!("{} [samples count for CPU {cpu}]\n", samples.len());
    }
    for Sample { time, offset, scaling, fraction } in shift.cpus.iter().flatten() {
        text += &format!(
            "\t{offset} {scaling} {fraction} {time}[offset * scaling >> fraction @ time]\n"
        );
    }
    text
}

fn guest(GuestOption { name, trace_id, vcpus }: &GuestOption) -> String {
    let mut text = format!(
        "{name} [Guest name]\n0x{:X} [trace id]\n{} [Guest CPUs]\n",
        trace_id.0,
        vcpus.len()
    );
    for (cpu, thread) in vcpus {
        text += &format!("  {cpu} {thread} [guest cpu, host pid]\n");
    }
    text
}
