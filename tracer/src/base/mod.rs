//! What both stacks use: ids, times, clocks, notes, and text that is safe to show.

pub(crate) mod clock;
pub(crate) mod ids;
pub(crate) mod json;
pub(crate) mod notes;
pub(crate) mod text;
pub(crate) mod time;

/// An entry of a table that grows as it is used.
#[inline]
pub(crate) fn slot<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
