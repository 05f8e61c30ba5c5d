//! Bytes to values and back. Nothing here needs root, a socket or a kernel.

pub(crate) mod btf;
pub(crate) mod ids;
pub(crate) mod private;
pub(crate) mod protocol;
pub(crate) mod text;
