//! The arguments that the function tracers record from Linux 6.15 on.

use crate::format::btf::Class;
use crate::format::event::Format;
use crate::format::print::Kernel;
use crate::format::print::out::Out;
use crate::report::names::MachineNames;
use crate::timeline::Event;

/// Where the saved registers start.
#[derive(Clone, Copy)]
pub(super) struct Arguments(Option<usize>);

impl Arguments {
    pub(super) fn of(format: &Format) -> Self {
        Self(format.field("args").map(|field| field.offset))
    }

    /// The registers, unless this event has too few for trace-cmd.
    #[inline]
    pub(super) fn get<'a>(self, event: &Event<'a>, fewest: usize) -> Option<&'a [u8]> {
        let long_size = event.machine().layout().long_size;
        event.payload().get(self.0?..).filter(|registers| registers.len() >= fewest * long_size)
    }
}

/// Appends a list of the arguments: by name if the file has the function's prototype.
pub(super) fn write(
    registers: &[u8],
    function: &[u8],
    names: &MachineNames<'_>,
    out: &mut Vec<u8>,
) {
    let (endian, size) = (names.machine.layout().endian, names.long_size());
    let mut registers = registers.chunks_exact(size).filter_map(|raw| endian.uint(raw, 0, size));
    let Some(parameters) = names.prototypes().and_then(|known| known.parameters(function)) else {
        for (index, value) in registers.enumerate() {
            out.put(if index > 0 { ", " } else { "" });
            out.put_hex(value, 1);
        }
        return;
    };
    for (index, (name, class)) in parameters.enumerate() {
        out.put(if index > 0 { ", " } else { "" });
        let Some(value) = registers.next() else { return out.put("...") };
        out.put(name);
        out.push(b'=');
        match class {
            Class::Unknown | Class::Pointer => {
                out.put_block(b"?", usize::from(class == Class::Unknown));
                out.put_address(value);
            }
            Class::Integer { bits, signed } => {
                let unused = 64 - u32::from(bits).clamp(1, 64);
                if signed {
                    out.put_signed((value << unused) as i64 >> unused);
                } else {
                    out.put_address(value << unused >> unused);
                }
            }
            Class::Enumeration => out.put_signed(value as i64),
            Class::Compound { kind, size: bytes } => {
                ["(", kind, ")["].iter().for_each(|part| out.put(part));
                out.put_address(value);
                for _ in 1..bytes.div_ceil(8) {
                    out.push(b':');
                    let Some(value) = registers.next() else { return out.put("...]") };
                    out.put_address(value);
                }
                out.push(b']');
            }
        }
    }
}
