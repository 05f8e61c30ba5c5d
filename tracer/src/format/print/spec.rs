//! A `printf` format string, split into plain text and conversions.

use super::MAX_WIDTH;
use super::out::Out;

/// The flags, width and precision of a conversion.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct Padding {
    pub(super) left: bool,
    pub(super) zeros: bool,
    pub(super) alternate: bool,
    /// What goes before a number that is not negative: `+` or a space.
    pub(super) sign: Option<u8>,
    pub(super) width: usize,
    pub(super) precision: Option<usize>,
}

/// One `%` conversion.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(super) struct Specifier {
    pub(super) padding: Padding,
    /// Whether the width, and the precision, are `*`.
    pub(super) stars: [bool; 2],
    pub(super) length: Length,
    /// `d`, `s`, `p` and so on.
    pub(super) letter: u8,
    /// The kernel's letters after `%p`.
    pub(super) suffix: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Length {
    Char,
    Short,
    #[default]
    Int,
    /// `z`
    Size,
    Long,
    LongLong,
}

/// Text, then the conversion that follows it. Only the last piece has none.
pub(super) type Piece = (Vec<u8>, Option<Specifier>);

pub(super) fn split(format: &[u8]) -> Vec<Piece> {
    let (mut pieces, mut text, mut rest) = (Vec::new(), Vec::new(), format);
    loop {
        rest = match rest {
            [] => break,
            [b'\\', escaped, rest @ ..] => {
                text.push(unescape(*escaped));
                rest
            }
            [b'%', b'%', rest @ ..] => {
                text.push(b'%');
                rest
            }
            [b'%', rest @ ..] => {
                let (spec, rest) = conversion(rest);
                if spec.letter != 0 {
                    pieces.push((std::mem::take(&mut text), Some(spec)));
                }
                rest
            }
            [byte, rest @ ..] => {
                text.push(*byte);
                rest
            }
        };
    }
    pieces.push((text, None));
    pieces
}

/// The character that a backslash and `letter` stand for.
pub(super) fn unescape(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b't' => b'\t',
        b'r' => b'\r',
        other => other,
    }
}

/// Reads what follows a `%`.
fn conversion(mut rest: &[u8]) -> (Specifier, &[u8]) {
    let mut spec = Specifier::default();
    while let [byte, after @ ..] = rest {
        rest = after;
        let padding = &mut spec.padding;
        match byte {
            b'-' => padding.left = true,
            b'#' => padding.alternate = true,
            b'+' => padding.sign = Some(b'+'),
            b' ' => padding.sign = padding.sign.or(Some(b' ')),
            b'.' => padding.precision = Some(0),
            b'*' => spec.stars[usize::from(padding.precision.is_some())] = true,
            b'0' if padding.width == 0 && padding.precision.is_none() => padding.zeros = true,
            b'0'..=b'9' => {
                let number = padding.precision.as_mut().unwrap_or(&mut padding.width);
                *number = (*number * 10 + usize::from(byte - b'0')).min(MAX_WIDTH);
            }
            b'h' if spec.length == Length::Short => spec.length = Length::Char,
            b'h' => spec.length = Length::Short,
            b'l' if spec.length == Length::Long => spec.length = Length::LongLong,
            b'l' => spec.length = Length::Long,
            b'L' => spec.length = Length::LongLong,
            b'z' | b'Z' | b't' => spec.length = Length::Size,
            letter => {
                spec.letter = *letter;
                break;
            }
        }
    }
    if spec.letter == b'p' {
        // The kernel takes all the letters and digits that follow.
        let suffix;
        let length = rest.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        (suffix, rest) = rest.split_at(length);
        spec.suffix = suffix.into();
    }
    (spec, rest)
}

impl Padding {
    /// Cuts and pads the text that `out` has from `start` on, as `%s` does.
    #[inline]
    pub(super) fn fit(&self, out: &mut Vec<u8>, start: usize) {
        if let Some(precision) = self.precision {
            out.truncate(start + precision);
        }
        self.pad(out, start);
    }

    #[inline]
    pub(super) fn pad(&self, out: &mut Vec<u8>, start: usize) {
        let missing = self.width.saturating_sub(out.len() - start);
        if missing > 0 {
            out.put_repeated(b' ', missing);
            if !self.left {
                out[start..].rotate_right(missing);
            }
        }
    }

    /// Any integer conversion. `value` has been cut to its length and, for `d`, sign-extended.
    pub(super) fn integer(&self, out: &mut Vec<u8>, letter: u8, value: u64) {
        let start = out.len();
        let signed = matches!(letter, b'd' | b'i');
        match letter {
            _ if signed && (value as i64) < 0 => out.push(b'-'),
            _ if signed => out.extend(self.sign),
            b'x' | b'X' if self.alternate && value != 0 => out.put([b'0', letter]),
            _ => {}
        }
        let digits = out.len();
        match letter {
            b'x' => out.put_hex(value, 1),
            b'X' => {
                out.put_hex(value, 1);
                out[digits..].make_ascii_uppercase();
            }
            b'o' => {
                let count = value.checked_ilog2().unwrap_or(0) / 3 + 1;
                out.put_block(b"0", usize::from(self.alternate && value != 0));
                out.extend((0..count).rev().map(|digit| b'0' + (value >> (3 * digit) & 7) as u8));
            }
            _ if signed => out.put_unsigned((value as i64).unsigned_abs()),
            _ => out.put_unsigned(value),
        }
        let mut zeros = self.precision.unwrap_or(0).saturating_sub(out.len() - digits);
        // Unlike the C library, the kernel heeds the `0` flag beside a precision too.
        if self.zeros && !self.left {
            zeros = zeros.max(self.width.saturating_sub(out.len() - start));
        }
        if zeros > 0 {
            out.put_repeated(b'0', zeros);
            out[digits..].rotate_right(zeros);
        }
        self.pad(out, start);
    }
}
