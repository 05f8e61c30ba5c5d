//! The `print fmt` of an event: a C format string, and C expressions over the event's fields.
//!
//! A format is parsed, compiled once into a [`PrintProgram`], and then run for each event.
//!
//! The expressions are computed by C's rules, with the types and signs of the kernel that wrote the
//! file. A format that needs something which the file does not hold, such as a variable or an
//! enumerator's value, does not compile, and its events are shown as raw fields.
//!
//! Pointers, symbols, CPU masks and a `%#x` of 0 are spelled as trace-cmd spells them.

mod address;
mod compile;
mod flags;
mod helpers;
mod number;
pub(crate) mod out;
mod packed;
mod program;
mod raw;
mod spec;
mod string;
pub(crate) mod syntax;
pub(crate) mod token;

pub(crate) use packed::PackedProgram;
pub(crate) use program::PrintProgram;
pub(crate) use raw::RawProgram;

use super::event::Format;
use super::tables::Symbol;

/// How deep an expression may nest, in a format or in a filter.
pub(crate) const MAX_DEPTH: usize = 200;
/// The longest `print fmt`, in bytes.
const MAX_LENGTH: usize = 256 << 10;
/// A larger width or precision counts as this.
const MAX_WIDTH: usize = 4096;

/// Why a format or a filter cannot be compiled.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum Error {
    #[error("unexpected `{0}`")]
    Unexpected(String),
    #[error("it ends too soon")]
    End,
    #[error("it nests more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("it is longer than {MAX_LENGTH} bytes")]
    TooLong,
    #[error("`{0}` is not known")]
    Unknown(String),
    #[error("the function `{0}` is not known")]
    UnknownFunction(String),
    #[error("the size of a type is not known")]
    UnknownSize,
    #[error("an address in the kernel's memory is not recorded")]
    Unrecorded,
    #[error("{0}")]
    Misuse(&'static str),
}

/// What a format can ask about the kernel that it came from.
pub(crate) trait Kernel {
    fn long_size(&self) -> usize;
    fn symbol(&self, address: u64) -> Option<Symbol<'_>>;
    /// An entry of `printk_formats`.
    fn string(&self, address: u64) -> Option<&[u8]>;
}

/// A kernel of which nothing is known.
pub(crate) struct NoKernel;

impl Kernel for NoKernel {
    fn long_size(&self) -> usize {
        8
    }

    fn symbol(&self, _: u64) -> Option<Symbol<'_>> {
        None
    }

    fn string(&self, _: u64) -> Option<&[u8]> {
        None
    }
}

/// The names that a format's `__print_symbolic` gives to the values of one field.
pub(crate) struct Symbolic(string::Text);

impl Symbolic {
    /// Returns `None` if the format has no such table.
    pub(crate) fn new(format: &Format, field: &str) -> Option<Self> {
        compile::table_of(format, "__print_symbolic", field).map(Self)
    }

    /// The name for this event, from the table that the format itself would choose.
    pub(crate) fn name(&self, payload: &[u8]) -> Option<&str> {
        self.0.symbolic_name(&number::EventContext::new(payload, &NoKernel))
    }
}

/// The masks and names in a format's `__print_flags` of one field.
pub(crate) fn flag_names(format: &Format, field: &str) -> Option<Vec<(u64, String)>> {
    compile::table_of(format, "__print_flags", field)?.into_flags()
}

#[cfg(test)]
mod tests;
