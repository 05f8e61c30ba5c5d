//! `__print_flags`: the names of the bits that are set.

use std::cell::RefCell;

use foldhash::HashMap;

use super::out::{Out, Snippet};

/// A table has dozens of names, but a kernel uses few combinations of them.
const MOST_REMEMBERED: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct FlagTable {
    separator: String,
    pub(super) table: Vec<(u64, String)>,
    /// The texts of the values that have been seen.
    remembered: RefCell<HashMap<u64, Snippet>>,
}

impl FlagTable {
    pub(super) fn new(separator: String, table: Vec<(u64, String)>) -> Self {
        Self { separator, table, remembered: RefCell::default() }
    }

    #[inline]
    pub(super) fn write(&self, value: u64, out: &mut Vec<u8>) {
        let (mut remembered, start) = (self.remembered.borrow_mut(), out.len());
        if let Some(text) = remembered.get(&value) {
            return out.put_snippet(text);
        }
        self.spell(value, out);
        if remembered.len() < MOST_REMEMBERED {
            remembered.insert(value, Snippet::new(&out[start..]));
        }
    }

    fn spell(&self, mut left: u64, out: &mut Vec<u8>) {
        let mut separator = "";
        for (mask, name) in &self.table {
            if left != 0 && left & mask == *mask {
                out.put(std::mem::replace(&mut separator, &self.separator));
                out.put(name);
                left &= !mask;
            }
        }
        if left != 0 {
            out.put(separator);
            out.put_address(left);
        }
    }
}
