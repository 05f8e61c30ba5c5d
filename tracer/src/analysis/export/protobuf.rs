//! Writes protocol buffers straight into a byte buffer.
//!
//! Building a message for each event, and measuring it at each level of nesting as generated code
//! does, would cost several times as much as reading the event.

/// A field's number.
pub(super) type Tag = u32;

const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

/// Room for a few integers.
#[derive(Default)]
struct Scratch {
    bytes: [u8; 24],
    length: usize,
}

impl Scratch {
    #[inline]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes[self.length] = value as u8 | 0x80;
            self.length += 1;
            value >>= 7;
        }
        self.bytes[self.length] = value as u8;
        self.length += 1;
    }
}

/// The fields of a message so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Message(pub(super) Vec<u8>);

impl Message {
    #[inline]
    fn varint(&mut self, value: u64) {
        if value < 0x80 {
            return self.0.push(value as u8);
        }
        let mut scratch = Scratch::default();
        scratch.varint(value);
        self.append(&scratch);
    }

    /// Copying all of it and cutting back is quicker than copying a length that varies.
    #[inline]
    fn append(&mut self, scratch: &Scratch) {
        let end = self.0.len() + scratch.length;
        self.0.extend_from_slice(&scratch.bytes);
        self.0.truncate(end);
    }

    /// A message of just two integers, which is most of what a trace consists of. All three tags
    /// must be below 16.
    #[inline]
    pub(super) fn pair(&mut self, tag: Tag, first: (Tag, u64), second: (Tag, u64)) {
        let mut scratch = Scratch { length: 2, ..Scratch::default() };
        for (tag, value) in [first, second] {
            scratch.varint(u64::from(tag) << 3 | VARINT);
            scratch.varint(value);
        }
        scratch.bytes[0] = (u64::from(tag) << 3 | LENGTH_DELIMITED) as u8;
        scratch.bytes[1] = scratch.length as u8 - 2;
        self.append(&scratch);
    }

    /// An unsigned integer, a `bool` or an `enum`.
    #[inline]
    pub(super) fn uint(&mut self, tag: Tag, value: u64) {
        self.varint(u64::from(tag) << 3 | VARINT);
        self.varint(value);
    }

    /// An `int32` or an `int64`.
    #[inline]
    pub(super) fn int(&mut self, tag: Tag, value: i64) {
        self.uint(tag, value as u64);
    }

    #[inline]
    pub(super) fn bytes(&mut self, tag: Tag, bytes: &[u8]) {
        self.varint(u64::from(tag) << 3 | LENGTH_DELIMITED);
        self.varint(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    /// A `string` made of several parts. What is not UTF-8 in them is replaced.
    #[inline]
    pub(super) fn text(&mut self, tag: Tag, parts: &[&[u8]]) {
        self.nested(tag, |out| {
            for part in parts {
                if part.is_ascii() {
                    out.0.extend_from_slice(part);
                } else {
                    out.0.extend_from_slice(String::from_utf8_lossy(part).as_bytes());
                }
            }
        });
    }

    /// A message within this one.
    #[inline]
    pub(super) fn nested(&mut self, tag: Tag, fill: impl FnOnce(&mut Self)) {
        self.varint(u64::from(tag) << 3 | LENGTH_DELIMITED);
        self.0.push(0);
        let start = self.0.len();
        fill(self);
        let length = self.0.len() - start;
        if length < 0x80 {
            self.0[start - 1] = length as u8;
            return;
        }
        // The length takes more than the one byte that was left for it.
        self.0[start - 1] = length as u8 | 0x80;
        self.varint(length as u64 >> 7);
        let more = self.0.len() - start - length;
        self.0[start..].rotate_right(more);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_encoding_guide() {
        let mut message = Message::default();
        message.nested(3, |inner| inner.uint(1, 150));
        message.int(1, -2);
        assert_eq!(message.0, b"\x1a\x03\x08\x96\x01\x08\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01");
    }

    #[test]
    fn a_pair_is_an_ordinary_message() {
        let (mut quick, mut plain) = (Message::default(), Message::default());
        quick.pair(4, (1, u64::MAX), (15, u64::MAX));
        plain.nested(4, |inner| [1, 15].into_iter().for_each(|tag| inner.uint(tag, u64::MAX)));
        assert_eq!(quick.0, plain.0);
    }

    #[test]
    fn a_length_is_the_same_whether_it_is_known_before_or_after() {
        for length in [0, 127, 128, 16_383, 16_384] {
            let body: Vec<u8> = (0..length).map(|at| (at % 101) as u8).collect();
            let (mut before, mut after) = (Message::default(), Message::default());
            before.bytes(60, &body);
            after.text(60, &[&body]);
            assert_eq!(before.0, after.0);
        }
    }
}
