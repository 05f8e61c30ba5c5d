//! Compiled expressions that give a number, or a run of bytes.

use super::Kernel;
use super::packed::PackedArgument;
use super::syntax::Binary;
use crate::format::bytes::{Endian, sign_extend};
use crate::format::event::{Field, Shape};

/// What an expression is evaluated against.
#[derive(Clone, Copy)]
pub(super) struct EventContext<'a> {
    pub(super) payload: &'a [u8],
    pub(super) kernel: &'a dyn Kernel,
    /// Those of a `trace_printk`.
    pub(super) arguments: &'a [PackedArgument],
}

impl<'a> EventContext<'a> {
    pub(super) fn new(payload: &'a [u8], kernel: &'a dyn Kernel) -> Self {
        Self { payload, kernel, arguments: &[] }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Number {
    Constant(u64),
    /// Without sign extension. What lies beyond the payload is 0.
    Field {
        offset: u32,
        size: u8,
        endian: Endian,
    },
    /// One of an array's elements of `size` bytes, without sign extension.
    Element {
        array: Box<Bytes>,
        index: Box<Number>,
        size: usize,
        endian: Endian,
    },
    /// Of a dynamic field, in bytes.
    Length(Box<Field>),
    Argument(usize),
    /// Keeps the low `size` bytes, as a signed or an unsigned number.
    Narrow {
        value: Box<Number>,
        size: usize,
        signed: bool,
    },
    SwapBytes {
        value: Box<Number>,
        size: usize,
    },
    Binary {
        op: Binary,
        signed: bool,
        operands: Box<[Number; 2]>,
    },
    Choice(Box<[Number; 3]>),
}

impl Number {
    pub(super) fn field(field: &Field) -> Self {
        let size = u8::try_from(field.size).unwrap_or(0);
        Self::Field { offset: field.offset as u32, size, endian: field.endian }
    }

    pub(super) fn binary(op: Binary, signed: bool, a: Self, b: Self) -> Self {
        match (a, b) {
            (Self::Constant(a), Self::Constant(b)) => Self::Constant(op.apply(a, b, signed)),
            (a, b) => Self::Binary { op, signed, operands: Box::new([a, b]) },
        }
    }

    pub(super) fn narrow(self, size: usize, signed: bool) -> Self {
        match self {
            _ if size >= 8 => self,
            Self::Constant(value) => Self::Constant(narrow(value, size, signed)),
            value => Self::Narrow { value: value.into(), size, signed },
        }
    }

    /// For a user of only the low `size` bytes: leaves out a last step that changes none of them.
    pub(super) fn low_bytes(self, size: usize) -> Self {
        match self {
            Self::Narrow { value, size: kept, .. } if kept >= size => *value,
            other => other,
        }
    }

    #[inline]
    pub(super) fn get(&self, scope: &EventContext<'_>) -> u64 {
        match *self {
            Self::Field { offset, size, endian } => {
                endian.uint(scope.payload, offset as usize, size.into()).unwrap_or(0)
            }
            Self::Constant(value) => value,
            _ => self.compute(scope),
        }
    }

    fn compute(&self, scope: &EventContext<'_>) -> u64 {
        match self {
            Self::Constant(_) | Self::Field { .. } => self.get(scope),
            Self::Element { array, index, size, endian } => {
                let at = (index.get(scope) as usize).saturating_mul(*size);
                endian.uint(array.onwards(scope), at, *size).unwrap_or(0)
            }
            Self::Length(field) => field.unsigned(scope.payload).unwrap_or(0) >> 16,
            Self::Argument(index) => match scope.arguments.get(*index) {
                Some(PackedArgument::Number(value)) => *value,
                _ => 0,
            },
            Self::Narrow { value, size, signed } => narrow(value.get(scope), *size, *signed),
            Self::SwapBytes { value, size } => value.get(scope).swap_bytes() >> (64 - 8 * size),
            Self::Binary { op, signed, operands } => {
                op.apply(operands[0].get(scope), operands[1].get(scope), *signed)
            }
            Self::Choice(parts) => parts[if parts[0].get(scope) != 0 { 1 } else { 2 }].get(scope),
        }
    }
}

#[inline]
pub(super) fn narrow(value: u64, size: usize, signed: bool) -> u64 {
    if signed {
        sign_extend(value, size) as u64
    } else {
        value & u64::MAX >> (64 - 8 * size.clamp(1, 8))
    }
}

/// A pointer into the payload: an array, or the data of a dynamic field.
#[derive(Clone, Debug)]
pub(super) struct Bytes {
    pub(super) field: Field,
    /// How many bytes into it.
    pub(super) skip: Option<Number>,
}

impl Bytes {
    /// The bytes up to the end of the payload. C lets a pointer run past its array.
    #[inline]
    pub(super) fn onwards<'a>(&self, scope: &EventContext<'a>) -> &'a [u8] {
        let Field { offset, size, shape, .. } = self.field;
        let stored = || self.field.unsigned(scope.payload).unwrap_or(0xffff) as usize & 0xffff;
        let start = match shape {
            Shape::Scalar | Shape::Array => offset,
            Shape::Dynamic => stored(),
            Shape::Relative => offset + size + stored(),
        };
        let skip = self.skip.as_ref().map_or(0, |skip| skip.get(scope) as usize);
        scope.payload.get(start.saturating_add(skip)..).unwrap_or_default()
    }

    /// As much of the array itself as the payload has.
    #[inline]
    pub(super) fn whole<'a>(&self, scope: &EventContext<'a>) -> &'a [u8] {
        match self.field.bytes(scope.payload) {
            Some(bytes) if self.skip.is_none() => bytes,
            _ => self.onwards(scope),
        }
    }

    /// Up to `length` bytes. A negative length is none.
    pub(super) fn first<'a>(&self, scope: &EventContext<'a>, length: u64) -> &'a [u8] {
        let bytes = self.onwards(scope);
        &bytes[..bytes.len().min((length as i32).max(0) as usize)]
    }
}
