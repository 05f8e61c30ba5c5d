//! Kernel functions that formats call to make text.

use super::number::{Bytes, EventContext};
use super::out::Out;
use crate::format::bytes::Endian;

pub(super) fn device(number: u32, out: &mut Vec<u8>) {
    const MINOR_BITS: u32 = 20;
    out.put_unsigned((number >> MINOR_BITS).into());
    out.push(b':');
    out.put_unsigned((number % (1 << MINOR_BITS)).into());
}

/// Rising numbers as `0-3,8`.
pub(super) fn ranges(numbers: impl Iterator<Item = usize>, out: &mut Vec<u8>) {
    let (mut numbers, start) = (numbers.peekable(), out.len());
    while let Some(first) = numbers.next() {
        let mut last = first;
        while let Some(next) = numbers.next_if_eq(&(last + 1)) {
            last = next;
        }
        out.put_block(b",", usize::from(out.len() > start));
        out.put_unsigned(first as u64);
        if last > first {
            out.push(b'-');
            out.put_unsigned(last as u64);
        }
    }
}

/// The layout that `__print_hex_dump` is asked for.
pub(super) struct HexDump {
    pub(super) offsets: bool,
    pub(super) row: u64,
    pub(super) group: u64,
    pub(super) ascii: bool,
    pub(super) endian: Endian,
}

impl HexDump {
    pub(super) fn write(&self, bytes: &[u8], prefix: impl Fn(&mut Vec<u8>), out: &mut Vec<u8>) {
        let row = if self.row == 32 { 32 } else { 16 };
        out.push(b'\n');
        for (index, line) in bytes.chunks(row).enumerate() {
            prefix(out);
            if self.offsets {
                out.put_hex((index * row) as u64, 8);
                out.put(": ");
            }
            let grouped =
                matches!(self.group, 2 | 4 | 8) && line.len().is_multiple_of(self.group as usize);
            let (group, start) = (if grouped { self.group as usize } else { 1 }, out.len());
            for word in line.chunks(group) {
                out.put_block(b" ", usize::from(out.len() > start));
                out.put_hex(self.endian.uint(word, 0, group).unwrap_or(0), 2 * group);
            }
            if self.ascii {
                out.resize(start + 2 * row + row / group + 1, b' ');
                out.extend(
                    line.iter().map(|&byte| if matches!(byte, b' '..=b'~') { byte } else { b'.' }),
                );
            }
            out.push(b'\n');
        }
    }
}

/// In order of number, from Xen's `public/xen.h`. Number 11 is unused.
const XEN_HYPERCALLS: &str = "set_trap_table mmu_update set_gdt stack_switch set_callbacks \
    fpu_taskswitch sched_op_compat dom0_op set_debugreg get_debugreg update_descriptor - memory_op \
    multicall update_va_mapping set_timer_op event_channel_op_compat xen_version console_io \
    physdev_op_compat grant_table_op vm_assist update_va_mapping_otherdomain iret vcpu_op \
    set_segment_base mmuext_op acm_op nmi_op sched_op callback_op xenoprof_op event_channel_op \
    physdev_op hvm_op";

pub(super) fn xen_hypercall(number: u32, out: &mut Vec<u8>) {
    const FIRST_OF_ARCHITECTURE: u32 = 48;
    match (
        XEN_HYPERCALLS.split(' ').nth(number as usize),
        number.wrapping_sub(FIRST_OF_ARCHITECTURE),
    ) {
        (Some(name), _) if name != "-" => ["(", name, ")"].iter().for_each(|part| out.put(part)),
        (_, own @ ..8) => {
            out.put("(arch_");
            out.put([b'0' + own as u8, b')']);
        }
        _ => {}
    }
}

/// Decodes the SCSI commands that address blocks.
pub(super) fn scsi_command(command: &[u8], out: &mut Vec<u8>) {
    let number = |range: std::ops::Range<usize>| {
        range.fold(0, |value, at| value << 8 | u64::from(command.get(at).copied().unwrap_or(0)))
    };
    let mut labelled = |label: &str, value: u64| {
        out.put(label);
        out.put_unsigned(value);
    };
    let code = number(0..1);
    let (block, length) = match code {
        0x08 | 0x0a => {
            labelled("lba=", number(1..4) & 0x1f_ffff);
            // In these two commands, 0 stands for 256.
            return labelled(" txlen=", (number(4..5) + 255) % 256 + 1);
        }
        0x28 | 0x2a | 0x2f | 0x41 => (number(2..6), number(7..9)),
        0xa8 | 0xaa | 0xaf => (number(2..6), number(6..10)),
        0x88 | 0x8a | 0x8f | 0x93 => (number(2..10), number(10..14)),
        0x42 => return labelled("regions=", u64::from((number(7..9) as u32).wrapping_sub(8) / 16)),
        0x9e => {
            let name = match number(1..2) & 0x1f {
                0x10 => "READ_CAPACITY_16 lba=",
                0x12 => "GET_LBA_STATUS lba=",
                _ => return out.put("UNKNOWN"),
            };
            labelled(name, number(2..10));
            return labelled(" alloc_len=", number(10..14));
        }
        0x7f => {
            let name = match number(8..10) {
                0x09 => "READ_32 lba=",
                0x0a => "VERIFY_32 lba=",
                0x0b => "WRITE_32 lba=",
                0x0d => "WRITE_SAME_32 lba=",
                _ => return out.push(b'-'),
            };
            labelled(name, number(12..20));
            labelled(" txlen=", number(28..32));
            labelled(" protect=", number(10..11) >> 5);
            labelled(" ei_lbrt=", number(20..24));
            if number(8..10) == 0x0d {
                labelled(" unmap=", number(10..11) >> 3 & 1);
            }
            return;
        }
        _ => return out.push(b'-'),
    };
    labelled("lba=", block);
    labelled(" txlen=", length);
    labelled(" protect=", number(1..2) >> 5);
    if matches!(code, 0x41 | 0x93) {
        labelled(" unmap=", number(1..2) >> 3 & 1);
    }
}

/// The first `bits` of an array of `long`s, as a list or as hex in groups of 32.
pub(super) fn bitmap(
    bytes: &Bytes,
    bits: usize,
    as_list: bool,
    scope: &EventContext<'_>,
    out: &mut Vec<u8>,
) {
    let (words, size) = (bytes.onwards(scope), scope.kernel.long_size());
    let set = |bit: usize| {
        let word = bytes.field.endian.uint(words, bit / (8 * size) * size, size);
        bit < bits && word.unwrap_or(0) >> (bit % (8 * size)) & 1 != 0
    };
    if as_list {
        return ranges((0..bits).filter(|&bit| set(bit)), out);
    }
    for low in (0..bits).step_by(32).rev() {
        out.put_hex(
            (0..32).map(|bit| u64::from(set(low + bit)) << bit).sum(),
            (bits - low).min(32).div_ceil(4),
        );
        out.put_block(b",", usize::from(low > 0));
    }
}
