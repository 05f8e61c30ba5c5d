//! The few of a kernel's symbols that a short recording refers to. All of them would be most of
//! its file, and most of the work of writing and reading that.

use std::collections::BTreeMap;

use crate::format::bytes::Endian;
use crate::format::tables::Symbols;
use crate::kernel::system;

/// A kernel's functions.
#[derive(Default)]
pub(super) struct Functions(Symbols);

impl Functions {
    /// From the text of a `/proc/kallsyms`.
    pub(super) fn new(symbols: &[u8]) -> Self {
        let is_function = |line: &&[u8]| {
            let mut words = line.splitn(3, |&byte| byte == b' ').skip(1);
            matches!(words.next(), Some(b"t" | b"T" | b"w" | b"W"))
                && words.next().is_some_and(|name| !name.starts_with(b"__pfx_"))
        };
        let mut text = Vec::new();
        let lines = symbols.split_inclusive(|&byte| byte == b'\n');
        lines.filter(is_function).for_each(|line| text.extend_from_slice(line));
        text.shrink_to_fit();
        Self(Symbols::parse(text))
    }

    /// A `/proc/kallsyms` for these addresses, and for all that any field of these pages may hold.
    pub(super) fn excerpt<'a>(
        &self,
        (pages, endian): (impl Iterator<Item = &'a [u8]>, Endian),
        addresses: &[u64],
    ) -> Vec<u8> {
        let Some(range) = self.0.addresses() else { return Vec::new() };
        let fields = pages
            .flat_map(|page| (0..page.len()).step_by(4).map_while(move |at| endian.u64(page, at)));
        let mut used = BTreeMap::new();
        // Nothing is found above a file's last symbol.
        for address in fields.chain(addresses.iter().copied()).chain([*range.end()]) {
            if let Some(symbol) = range.contains(&address).then(|| self.0.find(address)).flatten() {
                used.insert(address - symbol.offset, symbol.name);
            }
        }
        let line =
            |(address, name)| [format!("{address:016x} t ").as_bytes(), name, b"\n"].concat();
        used.into_iter().flat_map(line).collect()
    }
}

/// Those of this machine, which are read again when a module has come or gone.
#[derive(Default)]
pub(crate) struct HostFunctions {
    stamp: Option<String>,
    functions: Functions,
}

impl HostFunctions {
    pub(crate) fn refresh(&mut self) {
        let stamp = Some(system::symbols_stamp());
        if self.stamp != stamp {
            self.functions = Functions::default();
            (self.stamp, self.functions) = (stamp, Functions::new(&system::symbols()));
        }
    }

    pub(super) fn get(&mut self) -> &Functions {
        self.refresh();
        &self.functions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_functions_in_use_are_kept() {
        let all = "1000 T unused\n1ff0 t __pfx_field\n2000 t field\n2800 d data\n3000 T frame\t[kvm]\n4000 T end\n";
        let page = [&[0; 4][..], &0x2900u64.to_le_bytes(), &u64::MAX.to_le_bytes()].concat();
        let kept = Functions::new(all.as_bytes())
            .excerpt(([&page[..]].into_iter(), Endian::Little), &[0x3010]);
        let names: Vec<_> =
            Symbols::parse(kept).iter().map(|(at, name)| (at, name.to_vec())).collect();
        assert_eq!(
            names,
            [(0x2000, b"field".to_vec()), (0x3000, b"frame".to_vec()), (0x4000, b"end".to_vec())]
        );
    }
}
