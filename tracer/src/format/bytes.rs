//! Numbers in either byte order.

/// The byte order of the machine that was traced.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Endian {
    Little,
    Big,
}

macro_rules! numbers {
    ($($ty:ident $put:ident),*) => {$(
        /// Reads the number at `at`, if all of it is there.
        #[inline]
        pub(crate) fn $ty(self, bytes: &[u8], at: usize) -> Option<$ty> {
            let raw = *bytes.get(at..)?.first_chunk()?;
            Some(match self {
                Self::Little => $ty::from_le_bytes(raw),
                Self::Big => $ty::from_be_bytes(raw),
            })
        }

        pub(crate) fn $put(self, out: &mut Vec<u8>, value: $ty) {
            out.extend_from_slice(&match self {
                Self::Little => value.to_le_bytes(),
                Self::Big => value.to_be_bytes(),
            });
        }
    )*};
}

impl Endian {
    pub(crate) const NATIVE: Self =
        if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    numbers!(u16 put_u16, u32 put_u32, u64 put_u64);

    /// Reads an unsigned number of 1, 2, 4 or 8 bytes.
    #[inline]
    pub(crate) fn uint(self, bytes: &[u8], at: usize, size: usize) -> Option<u64> {
        // Reading eight bytes and cutting off the surplus saves a branch that is hard to predict.
        if let Some(word) = self.u64(bytes, at)
            && size.is_power_of_two()
            && size <= 8
        {
            let surplus = 64 - 8 * size;
            return Some(match self {
                Self::Little => word & u64::MAX >> surplus,
                Self::Big => word >> surplus,
            });
        }
        match size {
            4 => self.u32(bytes, at).map(u64::from),
            2 => self.u16(bytes, at).map(u64::from),
            1 => bytes.get(at).copied().map(u64::from),
            _ => None,
        }
    }

    /// Appends the low `size` bytes of `value`.
    pub(crate) fn put_uint(self, out: &mut Vec<u8>, value: u64, size: usize) {
        match self {
            Self::Little => out.extend_from_slice(&value.to_le_bytes()[..size]),
            Self::Big => out.extend_from_slice(&value.to_be_bytes()[8 - size..]),
        }
    }
}

/// The bytes before the first NUL, or all of them.
#[inline]
pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..match bytes.try_into() {
        Ok(name) => name_length(name),
        Err(_) => memchr::memchr(0, bytes).unwrap_or(bytes.len()),
    }]
}

/// A name in a field of a fixed size: cut short, or filled up with NULs.
#[inline]
pub(crate) fn padded<const SIZE: usize>(name: &[u8]) -> [u8; SIZE] {
    let (mut padded, length) = ([0; SIZE], name.len().min(SIZE));
    padded[..length].copy_from_slice(&name[..length]);
    padded
}

/// How many bytes come before the first NUL, in a field of the size of a task's name.
#[inline]
pub(crate) fn name_length(name: &[u8; 16]) -> usize {
    const ONES: u128 = u128::MAX / 0xff;
    let word = u128::from_le_bytes(*name);
    (word.wrapping_sub(ONES) & !word & ONES << 7).trailing_zeros() as usize / 8
}

/// Reads the low `size` bytes of `value` as a two's complement number.
#[inline]
pub(crate) fn sign_extend(value: u64, size: usize) -> i64 {
    let unused = 64 - 8 * size.clamp(1, 8) as u32;
    ((value << unused) as i64) >> unused
}

/// Reads the start of `text` as a C integer literal with an optional sign, as `strtoull` does.
pub(crate) fn c_integer(text: &str) -> Option<u64> {
    let text = text.trim_start();
    let unsigned = text.trim_start_matches(['-', '+']);
    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', next, ..] if next.is_ascii_hexdigit() => (&unsigned[2..], 16),
        [b'0', ..] => (unsigned, 8),
        _ => (unsigned, 10),
    };
    let end = digits.find(|c: char| !c.is_digit(radix)).unwrap_or(digits.len());
    if end == 0 {
        return None;
    }
    let value = u64::from_str_radix(&digits[..end], radix).unwrap_or(u64::MAX);
    Some(if text.starts_with('-') { value.wrapping_neg() } else { value })
}
