//! Consumers of the merged event stream.

pub(crate) mod check;
pub(crate) mod kvm;
pub(crate) mod report;
