//! C's integer and pointer types, and the conversions between them.

use super::Compiler;
use crate::format::event::{Field, Shape, type_size};
use crate::format::print::number::Number;
use crate::format::print::syntax::{Binary, Literal};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum CClass {
    Integer,
    Bool,
    /// With the size of what it points to, if that is known.
    Pointer(Option<usize>),
    /// A pointer into the event or to a string. All that is known of its value is that it is not null.
    Unrecorded,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct CType {
    pub(super) size: usize,
    pub(super) signed: bool,
    pub(super) class: CClass,
}

impl CType {
    pub(super) const INT: Self = Self::integer(4, true);

    pub(super) const fn integer(size: usize, signed: bool) -> Self {
        Self { size, signed, class: CClass::Integer }
    }

    /// Whatever is narrower than an `int` becomes one before it is computed with.
    pub(super) fn promoted(self) -> Self {
        if self.size < Self::INT.size { Self::INT } else { self }
    }

    /// The type in which an operator works on two operands.
    pub(super) fn common(self, other: Self) -> Self {
        let (a, b) = (self.promoted(), other.promoted());
        if a.class != CClass::Integer {
            a
        } else if b.class != CClass::Integer || b.size > a.size {
            b
        } else if a.size > b.size {
            a
        } else {
            Self::integer(a.size, a.signed && b.signed)
        }
    }

    fn holds_all_of(self, other: Self) -> bool {
        if self.size == other.size {
            self.signed == other.signed
        } else {
            self.size > other.size && (self.signed || !other.signed)
        }
    }
}

/// A compiled expression. Its value is extended to 64 bits as the sign of its type says.
pub(super) struct Typed {
    pub(super) number: Number,
    pub(super) c_type: CType,
}

impl Typed {
    /// Keeps as much of `number` as the type holds.
    pub(super) fn wrapped(number: Number, c_type: CType) -> Self {
        Self { number: number.narrow(c_type.size, c_type.signed), c_type }
    }

    pub(super) fn int(value: u64) -> Self {
        Self { number: Number::Constant(value), c_type: CType::INT }
    }

    pub(super) fn converted(self, to: CType) -> Self {
        if to.class == CClass::Bool {
            let number = Number::binary(Binary::NotEqual, false, self.number, Number::Constant(0));
            Self { number, c_type: to }
        } else if to.holds_all_of(self.c_type) {
            Self { number: self.number, c_type: to }
        } else {
            Self::wrapped(self.number, to)
        }
    }
}

impl Compiler<'_> {
    pub(super) fn unsigned_long(&self) -> CType {
        CType::integer(self.kernel.long_size(), false)
    }

    pub(super) fn unrecorded_pointer(&self) -> Typed {
        let c_type = CType { class: CClass::Unrecorded, ..self.unsigned_long() };
        Typed { number: Number::Constant(1), c_type }
    }

    /// The first type that holds the value, of those that its spelling allows.
    pub(super) fn type_of_literal(&self, literal: Literal) -> CType {
        let least = [4, self.kernel.long_size(), 8][literal.longs.min(2)];
        for size in [least, 8] {
            let largest = u64::MAX >> (64 - 8 * size);
            if !literal.unsigned && literal.value <= largest / 2 {
                return CType::integer(size, true);
            }
            if (literal.unsigned || !literal.decimal) && literal.value <= largest {
                return CType::integer(size, false);
            }
        }
        CType::integer(8, false)
    }

    /// Of a scalar field.
    pub(super) fn type_of_field(&self, field: &Field) -> CType {
        match field.c_type.trim_end().strip_suffix('*') {
            Some(target) => CType {
                size: field.size,
                signed: false,
                class: CClass::Pointer(self.stride(target)),
            },
            None => CType::integer(field.size, field.signed),
        }
    }

    /// How far a pointer to `target` moves when 1 is added to it.
    pub(super) fn stride(&self, target: &str) -> Option<usize> {
        match self.named_type(target) {
            Some(known) => Some(known.size),
            None => target.split(' ').any(|word| word == "void").then_some(1),
        }
    }

    /// Returns `None` for a structure, and for a `typedef` that neither we nor the format know.
    pub(super) fn named_type(&self, name: &str) -> Option<CType> {
        let name = name.trim().trim_start_matches("const ").trim_end_matches(" const");
        if let Some(target) = name.strip_suffix('*') {
            // Not by recursion, since a hostile format can have any number of stars.
            let stride = if target.contains('*') {
                Some(self.kernel.long_size())
            } else {
                self.stride(target)
            };
            return Some(CType { class: CClass::Pointer(stride), ..self.unsigned_long() });
        }
        let of_this_type = |field: &&Field| field.c_type.split('[').next() == Some(name);
        let example = self.format.fields.iter().find(of_this_type);
        match name {
            "bool" | "_Bool" => return Some(CType { size: 1, signed: false, class: CClass::Bool }),
            // Its sign depends on the processor, and on how the kernel was built.
            "char" => return Some(CType::integer(1, example.is_some_and(|field| field.signed))),
            "gfp_t" | "fmode_t" | "dev_t" | "blk_opf_t" | "uint" => {
                return Some(CType::integer(4, false));
            }
            "ulong" | "pgoff_t" => return Some(self.unsigned_long()),
            _ => {}
        }
        if let Some(size) = type_size(name, self.kernel.long_size()) {
            let unsigned = |word: &str| {
                let word = word.trim_start_matches('_');
                ["u", "be", "le", "size_t"].iter().any(|start| word.starts_with(start))
            };
            return Some(CType::integer(size, !name.split(' ').any(unsigned)));
        }
        let is_integer =
            |field: &&Field| field.shape == Shape::Scalar && matches!(field.size, 1 | 2 | 4 | 8);
        example.filter(is_integer).map(|field| CType::integer(field.size, field.signed))
    }
}
