//! Compiled expressions that give text: the arguments of `%s`.

use super::flags::FlagTable;
use super::helpers;
use super::number::{Bytes, EventContext, Number};
use super::out::{Out, Snippet};
use super::packed::PackedArgument;
use crate::format::bytes::Endian;

#[derive(Clone, Debug)]
pub(super) enum Text {
    Constant(Snippet),
    Array(Bytes),
    /// `__get_str`
    Dynamic(Bytes),
    /// The address of one of the kernel's constant strings.
    Pointer(Number),
    Argument(usize),
    Choice(Number, Box<[Text; 2]>),
    /// The table is in order of value.
    Symbolic(Number, Vec<(u64, String)>),
    Flags(Number, Box<FlagTable>),
    Hex {
        bytes: Bytes,
        length: Number,
        separator: &'static str,
    },
    /// `__print_hex_dump`, with its prefix and the numbers that follow it.
    HexDump {
        prefix: Box<Text>,
        bytes: Bytes,
        numbers: Box<[Number; 5]>,
    },
    List {
        bytes: Bytes,
        count: Number,
        size: Number,
    },
    Bitmask(Bytes),
    Cpumask(Bytes),
    Stack(Bytes),
    /// A device number, as `major:minor`.
    Device(Number),
    XenHypercall(Number),
    ScsiCommand(Bytes),
}

impl Text {
    #[inline]
    pub(super) fn write(&self, scope: &EventContext<'_>, out: &mut Vec<u8>) {
        match self {
            Self::Constant(text) => out.put_snippet(text),
            Self::Array(bytes) => out.put_until_nul(bytes.whole(scope)),
            Self::Dynamic(bytes) if bytes.whole(scope).is_empty() => {}
            Self::Dynamic(bytes) => out.put_until_nul(bytes.onwards(scope)),
            _ => self.write_computed(scope, out),
        }
    }

    fn write_computed(&self, scope: &EventContext<'_>, out: &mut Vec<u8>) {
        match self {
            Self::Constant(_) | Self::Array(_) | Self::Dynamic(_) => self.write(scope, out),
            Self::Argument(index) => match scope.arguments.get(*index) {
                Some(PackedArgument::Text(range)) => out.put(&scope.payload[range.clone()]),
                Some(PackedArgument::Number(pointer)) => out.put_address(*pointer),
                None => {}
            },
            Self::Choice(test, texts) => texts[usize::from(test.get(scope) == 0)].write(scope, out),
            Self::Pointer(address) => match address.get(scope) {
                0 => out.put("(null)"),
                address => match scope.kernel.string(address) {
                    Some(text) => out.put(text),
                    None => out.put_hex(address, 1),
                },
            },
            Self::Symbolic(value, _) => match self.symbolic_name(scope) {
                Some(name) => out.put(name),
                None => out.put_address(value.get(scope)),
            },
            Self::Flags(value, flags) => flags.write(value.get(scope), out),
            Self::Hex { bytes, length, separator } => {
                out.put_hex_bytes(bytes.first(scope, length.get(scope)), separator)
            }
            Self::HexDump { prefix, bytes, numbers } => {
                let [offsets, row, group, length, ascii] =
                    numbers.each_ref().map(|number| number.get(scope));
                let dump = helpers::HexDump {
                    offsets: offsets != 0,
                    row,
                    group,
                    ascii: ascii != 0,
                    endian: bytes.field.endian,
                };
                dump.write(bytes.first(scope, length), |out| prefix.write(scope, out), out);
            }
            Self::List { bytes, count, size } => {
                let size = Some(size.get(scope) as usize)
                    .filter(|size| matches!(size, 1 | 2 | 4 | 8))
                    .unwrap_or(1);
                let count = (count.get(scope) as i32).max(0) as usize;
                out.push(b'{');
                for (index, element) in
                    bytes.onwards(scope).chunks_exact(size).take(count).enumerate()
                {
                    out.put_block(b",", usize::from(index > 0));
                    out.put_address(bytes.field.endian.uint(element, 0, size).unwrap_or(0));
                }
                out.push(b'}');
            }
            Self::Bitmask(bytes) => {
                let mask = bytes.whole(scope);
                for index in 0..mask.len() {
                    out.put_block(b",", usize::from(index > 0 && index % 4 == 0));
                    out.put_hex(byte_from_top(mask, index, bytes.field.endian).into(), 2);
                }
            }
            Self::Cpumask(bytes) => {
                let mask = bytes.whole(scope);
                let set = |cpu: usize| {
                    byte_from_top(mask, mask.len() - 1 - cpu / 8, bytes.field.endian) >> (cpu % 8)
                        & 1
                        != 0
                };
                helpers::ranges((0..8 * mask.len()).filter(|&cpu| set(cpu)), out);
            }
            Self::Stack(bytes) => {
                let size = scope.kernel.long_size();
                // The first word counts the others.
                for frame in bytes.whole(scope).chunks_exact(size).skip(1) {
                    let address = bytes.field.endian.uint(frame, 0, size).unwrap_or(0);
                    out.put("\n=> ");
                    match scope.kernel.symbol(address) {
                        None => out.put_hex(address, 1),
                        symbol => out.put_symbol(address, symbol, true),
                    }
                }
                out.push(b'\n');
            }
            Self::Device(number) => helpers::device(number.get(scope) as u32, out),
            Self::XenHypercall(number) => helpers::xen_hypercall(number.get(scope) as u32, out),
            Self::ScsiCommand(bytes) => helpers::scsi_command(bytes.onwards(scope), out),
        }
    }

    pub(super) fn symbolic_name(&self, scope: &EventContext<'_>) -> Option<&str> {
        match self {
            Self::Choice(test, texts) => {
                texts[usize::from(test.get(scope) == 0)].symbolic_name(scope)
            }
            Self::Symbolic(value, table) => {
                let found = table.binary_search_by_key(&value.get(scope), |entry| entry.0);
                found.ok().map(|index| table[index].1.as_str())
            }
            _ => None,
        }
    }

    pub(super) fn into_flags(self) -> Option<Vec<(u64, String)>> {
        match self {
            Self::Choice(_, texts) => texts.into_iter().find_map(Self::into_flags),
            Self::Flags(_, flags) => Some(flags.table),
            _ => None,
        }
    }
}

/// A byte of a bit mask, counting from the most significant.
fn byte_from_top(mask: &[u8], index: usize, endian: Endian) -> u8 {
    mask[if endian == Endian::Big { index } else { mask.len() - 1 - index }]
}
