//! The kernel's lookup tables that a file carries as text: symbols, task names, constant strings.

use foldhash::HashMap;

use super::bytes::Endian;
use crate::base::ids::Pid;

/// A symbol, and how far into it an address lies.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Symbol<'a> {
    /// The name, without a module.
    pub name: &'a [u8],
    /// The distance from the symbol's start.
    pub offset: u64,
}

/// The text of `/proc/kallsyms`, indexed by address.
#[derive(Debug, Default)]
pub(crate) struct Symbols {
    text: Vec<u8>,
    /// Each address with the start of its name in `text`, in rising order.
    entries: Vec<(u64, u32)>,
    first_bad_line: Option<usize>,
}

impl Symbols {
    pub(crate) fn parse(text: Vec<u8>) -> Self {
        const SHORT_LINE: usize = 32;
        let mut entries = Vec::with_capacity(text.len() / SHORT_LINE);
        let (mut start, mut first_bad_line) = (0, None);
        for (index, end) in memchr::memchr_iter(b'\n', &text).chain([text.len()]).enumerate() {
            if let Some((address, name)) = symbol_line(&text[start..end]) {
                entries.push((address, (start + name) as u32));
            } else if first_bad_line.is_none() && !is_line_without_symbol(&text[start..end]) {
                first_bad_line = Some(index + 1);
            }
            start = end + 1;
        }
        // A run of zeros, as a crash leaves in a file, can start inside a name.
        if let (None, Some(at)) = (first_bad_line, memchr::memchr(0, &text)) {
            first_bad_line = Some(memchr::memchr_iter(b'\n', &text[..at]).count() + 1);
        }
        entries.sort_by_key(|entry| entry.0);
        entries.chunk_by_mut(|a, b| a.0 == b.0).for_each(<[_]>::reverse);
        Self { text, entries, first_bad_line }
    }

    pub(crate) fn text(&self) -> &[u8] {
        &self.text
    }

    /// The number of the first line that no kernel would write.
    pub(crate) fn first_bad_line(&self) -> Option<usize> {
        self.first_bad_line
    }

    fn name(&self, start: u32) -> &[u8] {
        let rest = &self.text[start as usize..];
        &rest[..rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len())]
    }

    /// The nearest symbol at or below `address`. Nothing lies above the last symbol.
    ///
    /// Of several names for one address, trace-cmd shows whichever a plain bisection meets first,
    /// with the later lines sorted before the earlier. So this is a plain bisection too.
    pub(crate) fn find(&self, address: u64) -> Option<Symbol<'_>> {
        let (mut low, mut high) = (0, self.entries.len());
        while low < high {
            let middle = (low + high) / 2;
            let (start, name) = &self.entries[middle];
            if address < *start {
                high = middle;
            } else if address == *start || self.entries.get(middle + 1)?.0 > address {
                return Some(Symbol { name: self.name(*name), offset: address - start });
            } else {
                low = middle + 1;
            }
        }
        None
    }

    /// From the first symbol to the last.
    pub(crate) fn addresses(&self) -> Option<std::ops::RangeInclusive<u64>> {
        Some(self.entries.first()?.0..=self.entries.last()?.0)
    }

    /// Every symbol, in order of address.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.entries.iter().map(|(address, name)| (*address, self.name(*name)))
    }

    /// The same, each with its `[module]`, which is empty for the kernel's own.
    pub(crate) fn with_modules(&self) -> impl Iterator<Item = (u64, &[u8], &[u8])> {
        self.entries.iter().map(|&(address, start)| {
            let name = self.name(start);
            let rest = &self.text[start as usize + name.len()..];
            (address, name, rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())].trim_ascii())
        })
    }
}

/// Reads `address type name [module]`, but not absolute symbols or ARM's `$` markers.
fn symbol_line(line: &[u8]) -> Option<(u64, usize)> {
    let (address, rest) = hex_prefix(line)?;
    let [b' ', kind, b' ', first, ..] = rest else { return None };
    let wanted =
        !kind.eq_ignore_ascii_case(&b'a') && *first != b'$' && !first.is_ascii_whitespace();
    wanted.then_some((address, line.len() - rest.len() + 3))
}

/// Whether a line that gave no symbol is in order: it is empty, is of a kind that is passed over,
/// or has the `(null)` that old kernels print for an address of 0.
fn is_line_without_symbol(line: &[u8]) -> bool {
    let line = line.trim_ascii();
    let after_address = hex_prefix(line).map(|(_, rest)| rest).or(line.strip_prefix(b"(null)"));
    line.is_empty() || matches!(after_address, Some([b' ', _] | [b' ', _, b' ', ..]))
}

/// Reads lower-case digits. It checks them by turning the value back into text.
#[inline]
fn eight_hex_digits(text: &[u8]) -> Option<u64> {
    const ONES: u64 = u64::MAX / 0xff;
    let digits = Endian::Big.u64(text, 0)?;
    let mut value = ((digits & (15 * ONES)) + 9 * (digits >> 6 & ONES)) & (15 * ONES);
    let spelled = value + u64::from(b'0') * ONES + 39 * ((value + 6 * ONES) >> 4 & ONES);
    value = (value | value >> 4) & 0x00ff_00ff_00ff_00ff;
    value = (value | value >> 8) & 0x0000_ffff_0000_ffff;
    (spelled == digits).then_some((value | value >> 16) & 0xffff_ffff)
}

#[inline]
fn hex_prefix(text: &[u8]) -> Option<(u64, &[u8])> {
    // The usual 16 digits, without a branch for each.
    if let Some((digits, rest @ [b' ', ..])) = text.split_first_chunk::<16>()
        && let Some((high, low)) = eight_hex_digits(digits).zip(eight_hex_digits(&digits[8..]))
    {
        return Some((high << 32 | low, rest));
    }
    let (mut value, mut length) = (0u64, 0);
    while let Some(digit) = text.get(length).and_then(|&byte| char::from(byte).to_digit(16)) {
        value = value << 4 | u64::from(digit);
        length += 1;
    }
    (length > 0).then_some((value, &text[length..]))
}

/// Reads `saved_cmdlines`.
pub(crate) fn task_names(text: &[u8]) -> HashMap<Pid, Vec<u8>> {
    let entry = |line: &[u8]| {
        let (pid, name) = line.split_at(memchr::memchr(b' ', line)?);
        let name = Some(name.trim_ascii_start()).filter(|name| !name.is_empty())?;
        Some((Pid(str::from_utf8(pid).ok()?.parse().ok()?), name.to_vec()))
    };
    text.split(|&byte| byte == b'\n').filter_map(entry).collect()
}

/// Reads `printk_formats`. Escapes stay as they are, but for a closing `\n`, which is dropped.
pub(crate) fn constant_string_lines(text: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    text.split(|&byte| byte == b'\n').filter_map(|line| {
        let (address, rest) = hex_prefix(line.strip_prefix(b"0x").unwrap_or(line))?;
        let string = rest.trim_ascii_start().strip_prefix(b": ")?;
        let string = string.strip_prefix(b"\"").unwrap_or(string);
        let string = string.strip_suffix(b"\"").unwrap_or(string);
        Some((address, string.strip_suffix(b"\\n").unwrap_or(string)))
    })
}

/// The same, by address.
pub(crate) fn constant_strings(text: &[u8]) -> HashMap<u64, Vec<u8>> {
    constant_string_lines(text).map(|(address, string)| (address, string.to_vec())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_belongs_to_the_symbol_below_it() {
        let text =
            "30 T last\n10 T first\n10 t alias\n18 A absolute\n19 t $x\n20 t in_module\t[kvm]\n";
        let symbols = Symbols::parse(text.into());
        let find = |address| symbols.find(address).map(|symbol| (symbol.name, symbol.offset));
        assert_eq!(find(0x1f), Some((&b"first"[..], 15)));
        assert_eq!(find(0x21), Some((&b"in_module"[..], 1)));
        assert_eq!(find(0x30), Some((&b"last"[..], 0)));
        assert_eq!((find(0xf), find(0x31)), (None, None));
        assert_eq!(symbols.first_bad_line(), None);
    }

    #[test]
    fn a_line_that_no_kernel_writes_is_noticed() {
        let bad_line = |text: &[u8]| Symbols::parse(text.into()).first_bad_line();
        assert_eq!(bad_line(b"  (null) A start\n10 T first\r\n\n"), None);
        assert_eq!(bad_line(b"10 T first\n2\xff\xff\xffsecond\n30 T third\n"), Some(2));
        assert_eq!(bad_line(b"10 T first\n20 T sec\0\0\0\0\0ird\n"), Some(2));
    }
}
