//! Writes protocol buffers straight into a byte buffer.
//!
//! Building a message for each event, and measuring it at each level of nesting as generated code
//! does, would cost several times as much as reading the event.

use crate::format::print::out::Out;

/// A field's number. It is below 2048.
pub(super) type Tag = u32;

const VARINT: u8 = 0;
const FIXED64: u8 = 1;
const LENGTH_DELIMITED: u8 = 2;

/// Up to 16 encoded bytes, the first in the lowest bits. They are put together in registers, since
/// bytes that were just stored one by one are slow to copy.
#[derive(Clone, Copy, Debug)]
pub(super) struct Short {
    bytes: u128,
    length: usize,
}

/// By the position of a number's highest bit: the length of its varint, and the bits of that which
/// follow from the length alone.
const VARINTS: [Short; 64] = {
    let mut table = [Short::EMPTY; 64];
    let mut bit = 0;
    while bit < 64 {
        let last = bit / 7;
        let continued = (u128::MAX / 0xff * 0x80) & ((1 << (8 * last)) - 1);
        table[bit] = Short { bytes: continued | ((bit == 63) as u128) << 72, length: last + 1 };
        bit += 1;
    }
    table
};

impl Short {
    pub(super) const EMPTY: Self = Self { bytes: 0, length: 0 };

    #[inline(always)]
    fn byte(byte: u8) -> Self {
        Self { bytes: byte.into(), length: 1 }
    }

    /// Spreads 56 bits over eight bytes by halves, so that nothing branches on the length. The
    /// other eight bits are the ninth byte as they stand.
    #[inline(always)]
    fn varint(value: u64) -> Self {
        let halves = value & 0x0fff_ffff | value << 4 & 0x0fff_ffff_0000_0000;
        let quarters = halves + 3 * (halves & 0x0fff_c000_0fff_c000);
        let eighths = quarters + (quarters & 0x3f80_3f80_3f80_3f80);
        let Self { bytes, length } = VARINTS[(value | 1).ilog2() as usize];
        Self { bytes: bytes | u128::from(eighths) | u128::from(value >> 56) << 64, length }
    }

    #[inline(always)]
    fn key(tag: Tag, wire_type: u8) -> Self {
        let low = (tag << 3) as u8 | wire_type;
        match tag >> 4 {
            0 => Self::byte(low),
            high => Self::byte(low | 0x80).then(Self::byte(high as u8)),
        }
    }

    /// An unsigned integer, a `bool` or an `enum`.
    #[inline(always)]
    pub(super) fn uint(tag: Tag, value: u64) -> Self {
        Self::key(tag, VARINT).then(Self::varint(value))
    }

    /// These, which must be fewer than eight, followed by `next`.
    #[inline(always)]
    pub(super) fn then(self, next: Self) -> Self {
        let length = self.length + next.length;
        debug_assert!(self.length < 8 && length <= 16);
        Self { bytes: self.bytes | next.bytes << (8 * self.length % 64), length }
    }
}

/// A message of two integers, which is most of what a trace consists of, encoded as far as the
/// value of the second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pair {
    bytes: u64,
    length: usize,
}

impl Pair {
    /// Returns `None` if that leaves no room in a [`Short`] for the largest value.
    pub(super) fn new(tag: Tag, first: Short, second: Tag) -> Option<Self> {
        let (key, second) = (Short::key(tag, LENGTH_DELIMITED), Short::key(second, VARINT));
        let inside = first.length + second.length;
        (key.length == 1 && inside <= 4).then(|| {
            let all = key.then(Short::byte(inside as u8)).then(first).then(second);
            Self { bytes: all.bytes as u64, length: all.length }
        })
    }

    #[inline(always)]
    pub(super) fn with(self, value: u64) -> Short {
        let value = Short::varint(value);
        let bytes = self.bytes + ((value.length as u64) << 8);
        Short { bytes: bytes.into(), length: self.length }.then(value)
    }
}

/// Where the fields of a nested message start, until it is closed.
#[must_use]
pub(super) struct Open(usize);

/// The fields of a message so far.
#[derive(Clone, Debug, Default)]
pub(super) struct ProtoMessage(pub(super) Vec<u8>);

impl ProtoMessage {
    #[inline(always)]
    pub(super) fn put(&mut self, short: Short) {
        self.0.put_block(&short.bytes.to_le_bytes(), short.length);
    }

    /// An unsigned integer, a `bool` or an `enum`.
    #[inline(always)]
    pub(super) fn uint(&mut self, tag: Tag, value: u64) {
        let value = if value < 0x80 { Short::byte(value as u8) } else { Short::varint(value) };
        self.put(Short::key(tag, VARINT).then(value));
    }

    /// An `int32` or an `int64`.
    #[inline(always)]
    pub(super) fn int(&mut self, tag: Tag, value: i64) {
        self.uint(tag, value as u64);
    }

    #[inline]
    pub(super) fn fixed64(&mut self, tag: Tag, value: u64) {
        self.put(Short::key(tag, FIXED64).then(Short { bytes: value.into(), length: 8 }));
    }

    pub(super) fn bytes(&mut self, tag: Tag, bytes: &[u8]) {
        self.put(Short::key(tag, LENGTH_DELIMITED).then(Short::varint(bytes.len() as u64)));
        self.0.put(bytes);
    }

    /// A `string` of `prefix` and then `text`, in which what is not UTF-8 is replaced.
    #[inline]
    pub(super) fn text(&mut self, tag: Tag, prefix: &str, text: &[u8]) {
        self.nested(tag, |out| {
            if !prefix.is_empty() {
                out.0.put(prefix);
            }
            if text.is_ascii() {
                out.0.put(text);
            } else {
                out.0.put(&*String::from_utf8_lossy(text));
            }
        });
    }

    /// A message within this one.
    #[inline(always)]
    pub(super) fn nested(&mut self, tag: Tag, fill: impl FnOnce(&mut Self)) {
        let message = self.open(Short::EMPTY, tag, Short::EMPTY);
        fill(self);
        self.close(message);
    }

    /// In one step, appends `before` and starts a message within this one with `first`.
    #[inline(always)]
    pub(super) fn open(&mut self, before: Short, tag: Tag, first: Short) -> Open {
        let head = before.then(Short::key(tag, LENGTH_DELIMITED)).then(Short::byte(0));
        let start = self.0.len() + head.length;
        self.put(head.then(first));
        Open(start)
    }

    /// Ends the message that was opened last.
    #[inline(always)]
    pub(super) fn close(&mut self, Open(start): Open) {
        match self.0.len() - start {
            length @ ..0x80 => self.0[start - 1] = length as u8,
            length => self.widen(start, length),
        }
    }

    /// Stores a length that takes more than the one byte that was left for it.
    #[inline(never)]
    fn widen(&mut self, start: usize, length: usize) {
        let varint = Short::varint(length as u64);
        let end = start - 1 + varint.length;
        self.0.resize(end + length, 0);
        self.0.copy_within(start..start + length, end);
        self.0[start - 1..end].copy_from_slice(&varint.bytes.to_le_bytes()[..varint.length]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_encoding_guide() {
        let mut message = ProtoMessage::default();
        message.nested(3, |inner| inner.uint(1, 150));
        message.int(1, -2);
        assert_eq!(message.0, b"\x1a\x03\x08\x96\x01\x08\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01");
    }

    #[test]
    fn numbers_of_every_length_are_seven_bits_to_a_byte() {
        for value in
            (0..64).flat_map(|bit| [1 << bit, u64::MAX >> bit, 0x9e37_79b9_7f4a_7c15 >> bit])
        {
            let (mut expected, mut rest) = (vec![0xb8, 0x05], value);
            while rest >= 0x80 {
                expected.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            expected.push(rest as u8);
            let mut message = ProtoMessage::default();
            message.put(Short::uint(87, value));
            assert_eq!(message.0, expected);
        }
    }

    #[test]
    fn a_pair_is_an_ordinary_message() {
        for (first, second) in [(1, 0), (127, 300), (16_383, u64::MAX)] {
            let (mut quick, mut plain) = (ProtoMessage::default(), ProtoMessage::default());
            quick.put(Pair::new(4, Short::uint(1, first), 15).unwrap().with(second));
            plain.nested(4, |inner| {
                inner.uint(1, first);
                inner.uint(15, second);
            });
            assert_eq!(quick.0, plain.0);
        }
        assert!(Pair::new(4, Short::uint(1, 16_384), 15).is_none());
    }

    #[test]
    fn a_length_is_the_same_whether_it_is_known_before_or_after() {
        for length in [0, 127, 128, 16_383, 16_384] {
            let body: Vec<u8> = (0..length).map(|at| (at % 101) as u8).collect();
            let (mut before, mut after) = (ProtoMessage::default(), ProtoMessage::default());
            before.bytes(60, &body);
            after.text(60, "", &body);
            assert_eq!(before.0, after.0);
        }
    }
}
