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
