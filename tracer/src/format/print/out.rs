//! Appends text and numbers to a buffer, without `core::fmt`.
//!
//! A line is a dozen short pieces, and a call to `memcpy` costs more than copying one. So these
//! append a block of a fixed size, which compiles to a few moves, and then cut off the surplus.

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

const PAIRS: [[u8; 2]; 100] = {
    let (mut pairs, mut n) = ([[0; 2]; 100], 0);
    while n < 100 {
        pairs[n] = [b'0' + n as u8 / 10, b'0' + n as u8 % 10];
        n += 1;
    }
    pairs
};

/// Spreads eight nibbles over eight bytes, as digits.
#[inline]
fn hex_digits(value: u32) -> u64 {
    let mut spread = u64::from(value);
    spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
    spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
    spread = (spread | spread << 4) & 0x0f0f_0f0f_0f0f_0f0f;
    let letters = (spread + 0x0606_0606_0606_0606) >> 4 & 0x0101_0101_0101_0101;
    spread + 0x3030_3030_3030_3030 + letters * u64::from(b'a' - b'9' - 1)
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
    /// `%0*llu`, for up to 24 `digits`.
    fn put_zero_padded(&mut self, value: u64, digits: usize);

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
        // The size of a task's name.
        if let Ok(block) = <&[u8; 16]>::try_from(text) {
            const ONES: u128 = u128::MAX / 0xff;
            let word = u128::from_le_bytes(*block);
            let zeros = word.wrapping_sub(ONES) & !word & ONES << 7;
            return self.put_block(block, zeros.trailing_zeros() as usize / 8);
        }
        self.put(crate::format::bytes::until_nul(text));
    }

    #[inline]
    fn put_unsigned(&mut self, value: u64) {
        self.put_zero_padded(value, 1);
    }

    /// The last `N` decimal digits.
    #[inline]
    fn put_digits<const N: usize>(&mut self, value: u64) {
        let (mut digits, mut value) = ([0; N], value as u32);
        let (odd, pairs) = digits.as_rchunks_mut();
        for pair in pairs.iter_mut().rev() {
            (*pair, value) = (PAIRS[(value % 100) as usize], value / 100);
        }
        odd.fill(b'0' + (value % 10) as u8);
        self.put(digits);
    }

    #[inline]
    fn put_signed(&mut self, value: i64) {
        self.put_block(b"-", usize::from(value < 0));
        self.put_unsigned(value.unsigned_abs());
    }

    /// `%0*llx`, for up to 16 `digits`.
    #[inline]
    fn put_hex(&mut self, value: u64, digits: usize) {
        let length = (67 - (value | 1).leading_zeros() as usize) / 4;
        let length = length.max(digits).min(16);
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

    /// Each byte as two hex digits.
    fn put_hex_bytes(&mut self, bytes: &[u8], separator: &str) {
        for (index, &byte) in bytes.iter().enumerate() {
            if index > 0 {
                self.put(separator);
            }
            self.put_hex(byte.into(), 2);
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

    #[inline]
    fn put_zero_padded(&mut self, mut value: u64, digits: usize) {
        if value < 10 && digits <= 1 {
            return self.push(b'0' + value as u8);
        }
        let start = self.len();
        self.put_block(&[b'0'; 24], decimal_length(value).max(digits));
        let mut rest = &mut self[start..];
        while value >= 10
            && let Some((before, pair)) = std::mem::take(&mut rest).split_last_chunk_mut()
        {
            *pair = PAIRS[(value % 100) as usize];
            (rest, value) = (before, value / 100);
        }
        if let Some(digit) = rest.last_mut() {
            *digit = b'0' + value as u8;
        }
    }
}
