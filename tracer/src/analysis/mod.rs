//! Consumers of the merged event stream.

pub(crate) mod check;
pub(crate) mod exits;
pub(crate) mod export;
pub(crate) mod kvm;
#[cfg(test)]
mod kvm_tests;
pub(crate) mod latency;
pub(crate) mod report;
pub(crate) mod steal;

/// An entry of a table that grows as it is used.
#[inline]
fn slot<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
