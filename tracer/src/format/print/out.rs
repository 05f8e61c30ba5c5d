//! Appends text and numbers to a buffer, without `core::fmt`.
//!
//! A line is a dozen short pieces, and a call to `memcpy` costs more than copying one. So these
//! append a block of a fixed size, which compiles to a few moves, and then cut off the surplus.

use crate::format::bytes::{name_length, until_nul};
use crate::format::tables::Symbol;

const BLOCK: usize = 32;

/// Text that is appended often.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snippet {
    block: [u8; BLOCK],
    length: usize,
    /// What does not fit the block.
    rest: Box<[u8]>,
}

impl Snippet {
    pub(crate) fn new(text: impl AsRef<[u8]>) -> Self {
        let text = text.as_ref();
        let (first, rest) = text.split_at(text.len().min(BLOCK));
        let mut block = [0; BLOCK];
        block[..first.len()].copy_from_slice(first);
        Self { block, length: first.len(), rest: rest.into() }
    }

    pub(crate) fn to_vec(&self) -> Vec<u8> {
        [&self.block[..self.length], &self.rest].concat()
    }
}

const ZEROS: u64 = 0x3030_3030_3030_3030;
const EIGHT_DIGITS: u64 = 100_000_000;

/// Spreads a number of up to eight decimal digits over eight bytes, with the first digit in the
/// lowest. Each step divides all lanes at once, so nothing here branches on the number's length.
#[inline]
fn decimal_digits(value: u64) -> u64 {
    let halves = (value / 10_000) | (value % 10_000) << 32;
    let hundreds = (halves * 10_486) >> 20 & 0x0000_007f_0000_007f;
    let pairs = hundreds | (halves - 100 * hundreds) << 16;
    let tens = (pairs * 103) >> 10 & 0x000f_000f_000f_000f;
    tens | (pairs - 10 * tens) << 8
}

/// Spreads eight nibbles over eight bytes, as digits.
#[inline]
fn hex_digits(value: u32) -> u64 {
    let mut spread = u64::from(value);
    spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
    spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
    spread = (spread | spread << 4) & 0x0f0f_0f0f_0f0f_0f0f;
    let letters = (spread + 0x0606_0606_0606_0606) >> 4 & 0x0101_0101_0101_0101;
    spread + ZEROS + letters * u64::from(b'a' - b'9' - 1)
}

#[inline]
pub(crate) fn decimal_length(value: u64) -> usize {
    value.checked_ilog10().unwrap_or(0) as usize + 1
}

pub(crate) trait Out {
    fn put(&mut self, text: impl AsRef<[u8]>);
    /// Appends the first `length` bytes of `block`.
    fn put_block<const N: usize>(&mut self, block: &[u8; N], length: usize);
    fn put_repeated(&mut self, byte: u8, count: usize);

    #[inline]
    fn put_snippet(&mut self, snippet: &Snippet) {
        self.put_block(&snippet.block, snippet.length);
        if !snippet.rest.is_empty() {
            self.put(&snippet.rest);
        }
    }

    /// Appends the text before the first NUL.
    #[inline]
    fn put_until_nul(&mut self, text: &[u8]) {
        match text.try_into() {
            Ok(name) => self.put_block(name, name_length(name)),
            Err(_) => self.put(until_nul(text)),
        }
    }

    #[inline]
    fn put_unsigned(&mut self, value: u64) {
        self.put_zero_padded(value, 1);
    }

    /// `%0*llu`
    #[inline]
    fn put_zero_padded(&mut self, value: u64, digits: usize) {
        if value >= EIGHT_DIGITS || digits > 8 {
            return self.put_long_decimal(value, digits);
        }
        let spread = decimal_digits(value);
        let unused = (spread.trailing_zeros() as usize / 8).min(8 - digits.max(1));
        self.put_block(&((spread | ZEROS) >> (8 * unused)).to_le_bytes(), 8 - unused);
    }

    #[inline(never)]
    fn put_long_decimal(&mut self, value: u64, digits: usize) {
        self.put_zero_padded(value / EIGHT_DIGITS, digits.saturating_sub(8));
        self.put((decimal_digits(value % EIGHT_DIGITS) | ZEROS).to_le_bytes());
    }

    #[inline]
    fn put_signed(&mut self, value: i64) {
        self.put_block(b"-", usize::from(value < 0));
        self.put_unsigned(value.unsigned_abs());
    }

    /// `%0*llx`, for up to 16 `digits`.
    #[inline(always)]
    fn put_hex(&mut self, value: u64, digits: usize) {
        let length = (67 - (value | 1).leading_zeros() as usize) / 4;
        let length = length.max(digits).min(16);
        if length <= 8 {
            let text = hex_digits((value as u32) << (32 - 4 * length));
            return self.put_block(&text.to_be_bytes(), length);
        }
        let leading = value << (64 - 4 * length);
        let text = u128::from(hex_digits((leading >> 32) as u32)) << 64
            | u128::from(hex_digits(leading as u32));
        self.put_block(&text.to_be_bytes(), length);
    }

    /// `0x%llx`
    #[inline]
    fn put_address(&mut self, value: u64) {
        self.put(b"0x");
        self.put_hex(value, 1);
    }

    /// Each byte as two hex digits. The separator has at most two bytes.
    fn put_hex_bytes(&mut self, bytes: &[u8], separator: &str) {
        const DIGITS: &[u8; 16] = b"0123456789abcdef";
        let mut block = [0; 4];
        block[2..][..separator.len()].copy_from_slice(separator.as_bytes());
        for (index, &byte) in bytes.iter().enumerate() {
            (block[0], block[1]) = (DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]);
            self.put_block(&block, if index + 1 < bytes.len() { 2 + separator.len() } else { 2 });
        }
    }

    /// The symbol that `address` lies in, or else the address.
    #[inline]
    fn put_symbol(&mut self, address: u64, symbol: Option<Symbol<'_>>, with_offset: bool) {
        let Some(symbol) = symbol else { return self.put_address(address) };
        self.put(symbol.name);
        if with_offset {
            self.put(b"+");
            self.put_address(symbol.offset);
        }
    }
}

impl Out for Vec<u8> {
    #[inline]
    fn put(&mut self, text: impl AsRef<[u8]>) {
        self.extend_from_slice(text.as_ref());
    }

    #[inline]
    fn put_block<const N: usize>(&mut self, block: &[u8; N], length: usize) {
        let end = self.len() + length;
        self.extend_from_slice(block);
        self.truncate(end);
    }

    #[inline]
    fn put_repeated(&mut self, byte: u8, count: usize) {
        if count <= BLOCK {
            self.put_block(&[byte; BLOCK], count);
        } else {
            self.resize(self.len() + count, byte);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_length_come_out_as_in_printf() {
        let edges = (0..20).map(|n| 10u64.pow(n)).chain((0..64).map(|n| 1 << n));
        let edges = edges.flat_map(|edge| [edge - 1, edge, edge + 1, edge / 7 * 5]);
        for value in edges.chain((0..10_000).map(|n| n * 10_001)).chain([u64::MAX]) {
            for digits in [0, 3, 8, 9, 16] {
                let mut text = Vec::new();
                text.put_zero_padded(value, digits);
                text.put_hex(value, digits);
                assert_eq!(text, format!("{value:0digits$}{value:0digits$x}").as_bytes());
            }
        }
    }
}
