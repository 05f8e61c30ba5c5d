//! Bytes to values and back. Nothing here needs root, a socket or a kernel.

pub(crate) mod btf;
pub(crate) mod bytes;
pub(crate) mod catalog;
pub(crate) mod dat;
pub(crate) mod event;
pub(crate) mod filter;
pub(crate) mod index;
pub(crate) mod page;
pub(crate) mod print;
pub(crate) mod private;
pub(crate) mod protocol;
pub(crate) mod span;
pub(crate) mod tables;
