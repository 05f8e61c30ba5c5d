//! `__print_flags`: the names of the bits that are set.

use std::cell::RefCell;

use super::out::{Out, Snippet};
use super::spec::Padding;
use crate::format::number_map::NumberMap;

/// A table has dozens of names, but a kernel uses few combinations of them.
const MOST_REMEMBERED: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Flags {
    separator: String,
    pub(super) table: Vec<(u64, String)>,
    if_none: Option<String>,
    /// The texts of the values that have been seen.
    remembered: RefCell<NumberMap<u64, Snippet>>,
}

impl Flags {
    pub(super) fn new(
        separator: String,
        table: Vec<(u64, String)>,
        if_none: Option<String>,
    ) -> Self {
        Self { separator, table, if_none, remembered: RefCell::default() }
    }

    #[inline]
    pub(super) fn write(&self, value: u64, padding: &Padding, out: &mut Vec<u8>) {
        if padding.width > 0 || padding.precision.is_some() {
            return self.spell(value, padding, out);
        }
        let (mut remembered, start) = (self.remembered.borrow_mut(), out.len());
        if let Some(text) = remembered.get(&value) {
            return out.put_snippet(text);
        }
        self.spell(value, padding, out);
        if remembered.len() < MOST_REMEMBERED {
            remembered.insert(value, Snippet::new(&out[start..]));
        }
    }

    fn spell(&self, mut left: u64, padding: &Padding, out: &mut Vec<u8>) {
        let put_name = |name: &str, out: &mut Vec<u8>| {
            let start = out.len();
            out.put(name);
            padding.fit(out, start);
        };
        if let (0, Some(name)) = (left, &self.if_none) {
            put_name(name, out);
        }
        let mut separator = "";
        for (mask, name) in &self.table {
            if left & mask == *mask {
                out.put(std::mem::replace(&mut separator, &self.separator));
                put_name(name, out);
                left &= !mask;
            }
        }
        if left != 0 {
            out.put(separator);
            out.put_address(left);
        }
    }
}
