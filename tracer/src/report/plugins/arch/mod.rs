//! The plugins that depend on the processor of the traced machine.

pub(super) mod x86;
