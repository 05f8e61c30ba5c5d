//! The kernel's `%p` conversions that read memory: MAC, IP and socket addresses, and UUIDs.

use super::out::Out;
use crate::format::bytes::Endian;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// Writes `bytes` as `%p` with this `suffix` asks. They must be exactly as long as such a value.
pub(super) fn write(suffix: &[u8], bytes: &[u8], endian: Endian, out: &mut Vec<u8>) {
    match suffix {
        [letter @ (b'M' | b'm'), more @ ..] => {
            let Ok(mut mac) = <[u8; 6]>::try_from(bytes) else { return out.put("INVALIDMAC") };
            if more == b"R" {
                mac.reverse();
            }
            out.put_hex_bytes(
                &mac,
                if *letter == b'm' {
                    ""
                } else if more == b"F" {
                    "-"
                } else {
                    ":"
                },
            );
        }
        [b'U', more @ ..] => uuid(more, bytes, out),
        [_, b'4', ..] => ipv4(suffix, bytes, endian, out),
        [_, b'6', ..] => ipv6(suffix, bytes, out),
        _ => socket(suffix, bytes, endian, out),
    }
}

/// How many bytes a conversion reads, or `None` if it reads no memory or has no fixed size.
pub(super) fn size(suffix: &[u8]) -> Option<usize> {
    match suffix {
        [b'M' | b'm', ..] => Some(6),
        [b'I' | b'i', b'4', ..] => Some(4),
        [b'I' | b'i', b'6', ..] | [b'U', ..] => Some(16),
        _ => None,
    }
}

fn uuid(style: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    let Ok(mut uuid) = <[u8; 16]>::try_from(bytes) else { return out.put("INVALIDUUID") };
    let start = out.len();
    for range in [0..4, 4..6, 6..8, 8..10, 10..16] {
        if range.start < 8 && style.eq_ignore_ascii_case(b"l") {
            uuid[range.clone()].reverse();
        }
        out.put_block(b"-", usize::from(range.start > 0));
        out.put_hex_bytes(&uuid[range], "");
    }
    if style.first().is_some_and(u8::is_ascii_uppercase) {
        out[start..].make_ascii_uppercase();
    }
}

fn ipv4(suffix: &[u8], bytes: &[u8], endian: Endian, out: &mut Vec<u8>) {
    let Ok(mut address) = <[u8; 4]>::try_from(bytes) else { return out.put("INVALIDIPv4") };
    if suffix.contains(&b'l') || (suffix.contains(&b'h') && endian == Endian::Little) {
        address.reverse();
    }
    for (index, byte) in address.into_iter().enumerate() {
        out.put_block(b".", usize::from(index > 0));
        out.put_zero_padded(byte.into(), if suffix[0] == b'i' { 3 } else { 1 });
    }
}

fn ipv6(suffix: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    if bytes.len() != 16 {
        return out.put("INVALIDIPv6");
    }
    let words: [u16; 8] =
        std::array::from_fn(|word| u16::from_be_bytes([bytes[2 * word], bytes[2 * word + 1]]));
    if suffix[0] == b'i' || !suffix.contains(&b'c') {
        for (index, word) in words.into_iter().enumerate() {
            out.put_block(b":", usize::from(index > 0 && suffix[0] == b'I'));
            out.put_hex(word.into(), 4);
        }
        return;
    }
    // IPv4-mapped and ISATAP addresses end in dotted form.
    let dotted =
        words[..6] == [0, 0, 0, 0, 0, 0xffff] || (words[4] | 0x0200, words[5]) == (0x0200, 0x5efe);
    let words = &words[..if dotted { 6 } else { 8 }];
    let zeros_from =
        |start: usize| start..start + words[start..].iter().take_while(|word| **word == 0).count();
    let gap = (0..words.len())
        .rev()
        .map(zeros_from)
        .max_by_key(|run| run.len())
        .filter(|run| run.len() > 1);
    let mut separate = false;
    for (index, word) in words.iter().enumerate() {
        let skipped = gap.as_ref().filter(|gap| gap.contains(&index));
        match skipped {
            Some(gap) => out.put_block(b"::", if gap.start == index { 2 } else { 0 }),
            None => {
                out.put_block(b":", separate.into());
                out.put_hex((*word).into(), 1);
            }
        }
        separate = skipped.is_none();
    }
    if dotted {
        out.put_block(b":", separate.into());
        ipv4(b"I", &bytes[12..], Endian::Big, out);
    }
}

fn socket(suffix: &[u8], bytes: &[u8], endian: Endian, out: &mut Vec<u8>) {
    let [with_port, with_flow, with_scope] = [b'p', b'f', b's'].map(|flag| suffix.contains(&flag));
    let bracketed = with_port || with_flow || with_scope;
    match endian.u16(bytes, 0) {
        Some(AF_INET) if bytes.len() < 16 => return out.put("INVALIDIPv4"),
        Some(AF_INET) => ipv4(suffix, &bytes[4..8], endian, out),
        Some(AF_INET6) if bytes.len() < 28 => return out.put("INVALIDIPv6"),
        Some(AF_INET6) => {
            out.put_block(b"[", bracketed.into());
            ipv6(suffix, &bytes[8..24], out);
            out.put_block(b"]", bracketed.into());
        }
        _ => return out.put("(einval)"),
    }
    if with_port {
        out.push(b':');
        out.put_unsigned(Endian::Big.u16(bytes, 2).unwrap_or(0).into());
    }
    let is_v6 = endian.u16(bytes, 0) == Some(AF_INET6);
    if is_v6 && with_flow {
        out.push(b'/');
        out.put_unsigned(Endian::Big.uint(bytes, 4, 4).unwrap_or(0) & 0x0fff_ffff);
    }
    if is_v6 && with_scope {
        out.push(b'%');
        out.put_unsigned(endian.uint(bytes, 24, 4).unwrap_or(0));
    }
}
