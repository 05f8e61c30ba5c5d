//! What both stacks use: ids, times, clocks, notes, text that is safe to show, and workers.

pub(crate) mod clock;
pub(crate) mod ids;
pub(crate) mod json;
pub(crate) mod notes;
pub(crate) mod text;
pub(crate) mod time;
pub(crate) mod workers;

use std::collections::VecDeque;

/// An entry of a table that grows as it is used.
#[inline]
pub(crate) fn slot<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

/// Adds an entry to a list that keeps only its `most` latest.
#[inline]
pub(crate) fn keep_latest<T>(list: &mut VecDeque<T>, entry: T, most: usize) {
    if list.len() >= most {
        list.pop_front();
    }
    list.push_back(entry);
}
