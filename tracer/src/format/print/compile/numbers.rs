//! Compiles expressions whose value is a number.

use super::{Compiler, DYNAMIC_DATA};
use crate::format::bytes::{Endian, c_integer};
use crate::format::event::{Shape, type_size};
use crate::format::print::Error;
use crate::format::print::number::{Bytes, Number};
use crate::format::print::spec::unescape;
use crate::format::print::syntax::{Binary, Expr, Unary};

/// Each is a search through all symbols.
const MOST_SYMBOLS: usize = 64;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub(super) fn is_signed(c_type: &str) -> bool {
    let unsigned = |word: &str| {
        word.trim_start_matches('_').starts_with(['u', 'b'])
            || word.contains("le")
            || word == "size_t"
    };
    !c_type.split(' ').any(unsigned)
}

/// The constants that formats name without the kernel having put in their values.
pub(super) fn well_known(name: &str) -> Option<u64> {
    const SOFT_INTERRUPTS: [&str; 10] = [
        "HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER",
        "RCU",
    ];
    match name {
        "HRTIMER_NORESTART" | "false" => Some(0),
        "HRTIMER_RESTART" | "true" => Some(1),
        _ => SOFT_INTERRUPTS
            .iter()
            .position(|known| name.strip_suffix("_SOFTIRQ") == Some(known))
            .map(|n| n as u64),
    }
}

impl Compiler<'_> {
    pub(super) fn number(&self, expr: &Expr) -> Result<Number, Error> {
        Ok(match expr {
            Expr::Number(value) => Number::Constant(*value),
            Expr::Character(text) => Number::Constant(match text.as_bytes() {
                b"\\0" if self.like_c() => 0,
                [b'\\', escaped] if self.like_c() => unescape(*escaped).into(),
                text => text.first().map_or(0, |&byte| byte.into()),
            }),
            Expr::Name(name) if self.like_c() => {
                Number::Constant(well_known(name).ok_or_else(|| Error::Unknown(name.clone()))?)
            }
            Expr::String(_) if self.like_c() => Number::Constant(1),
            Expr::Name(text) | Expr::String(text) => {
                Number::Constant(c_integer(text).unwrap_or_else(|| self.symbol(text)))
            }
            Expr::Field(name) => match self.field(name) {
                Ok(field) if self.like_c() && field.shape != Shape::Scalar => Number::Constant(1),
                Ok(field) if self.like_c() && field.signed => {
                    Number::field(field).narrow(field.size, true)
                }
                Ok(field) => Number::field(field),
                Err(error) if self.like_c() => return Err(error),
                Err(_) => Number::Constant(0),
            },
            Expr::Unary(op, operand) => {
                let (op, constant) = match op {
                    Unary::Not => (Binary::Equal, 0),
                    Unary::Invert => (Binary::BitXor, u64::MAX),
                    Unary::Minus => (Binary::Subtract, 0),
                    Unary::Plus => return self.number(operand),
                    Unary::Dereference => return self.element(operand, &Expr::Number(0)),
                    Unary::AddressOf => {
                        return Err(Error::Misuse(
                            "an address in the kernel's memory is not recorded",
                        ));
                    }
                };
                Number::binary(op, false, Number::Constant(constant), self.number(operand)?)
            }
            Expr::Binary(op, a, b) => {
                let signed = self.like_c()
                    && self.fits_signed(a)
                    && (*op == Binary::ShiftRight || self.fits_signed(b));
                match Number::binary(*op, signed, self.number(a)?, self.number(b)?) {
                    // trace-cmd knows this operator only between constants.
                    Number::Binary { op: Binary::BitXor, .. } if !self.like_c() => {
                        Number::Constant(0)
                    }
                    number => number,
                }
            }
            Expr::Choice(test, then, otherwise) => match self.number(test)? {
                Number::Constant(0) => self.number(otherwise)?,
                Number::Constant(_) => self.number(then)?,
                test => {
                    Number::Choice(Box::new([test, self.number(then)?, self.number(otherwise)?]))
                }
            },
            Expr::Index(array, index) => self.element(array, index)?,
            Expr::Cast(c_type, inner) => self.cast(c_type, self.number(inner)?),
            Expr::Call(name, arguments) => self.call(name, arguments)?,
            Expr::Braces(_) => return Err(Error::Unexpected("{".into())),
        })
    }

    /// trace-cmd takes the name of a variable for its address.
    fn symbol(&self, name: &str) -> u64 {
        let mut known = self.symbols.borrow_mut();
        if let Some((_, address)) = known.iter().find(|(known, _)| known == name) {
            return *address;
        }
        if known.len() == MOST_SYMBOLS || name.contains(' ') {
            return 0;
        }
        let address = self.kernel.address_of(name).unwrap_or(0);
        known.push((name.into(), address));
        address
    }

    /// Whether the value is right when its 64 bits are read as signed.
    fn fits_signed(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Number(value) => i64::try_from(*value).is_ok(),
            Expr::Field(name) => self.field(name).is_ok_and(|field| field.signed || field.size < 8),
            Expr::Cast(c_type, inner) => match type_size(c_type, self.kernel.long_size()) {
                Some(size) => size < 8 || (is_signed(c_type) && !c_type.contains('*')),
                None => self.fits_signed(inner),
            },
            Expr::Binary(op, ..) if op.is_comparison() => true,
            _ => expr.children().all(|child| self.fits_signed(child)),
        }
    }

    pub(super) fn cast(&self, c_type: &str, value: Number) -> Number {
        if !self.like_c() {
            return match c_type.strip_prefix("unsigned ").unwrap_or(c_type) {
                "u8" | "s8" | "char" => value.narrow(1, false),
                "u16" | "s16" | "short" => value.narrow(2, false),
                "u32" | "s32" | "int" => value.narrow(4, false),
                _ => value,
            };
        }
        match type_size(c_type, self.kernel.long_size()) {
            _ if c_type == "bool" => {
                Number::binary(Binary::NotEqual, false, value, Number::Constant(0))
            }
            Some(size) => value.narrow(size, is_signed(c_type) && !c_type.contains('*')),
            None => value,
        }
    }

    fn element(&self, array: &Expr, index: &Expr) -> Result<Number, Error> {
        let bytes = match self.bytes(if self.like_c() { array } else { array.uncast() }) {
            Err(_) if !self.like_c() => return Ok(Number::Constant(0)),
            bytes => bytes?,
        };
        let (size, signed, endian) =
            (bytes.field.element_size, bytes.field.signed, bytes.field.endian);
        // In a dynamic array, trace-cmd counts the index in bytes.
        let stride = if self.like_c() || bytes.field.shape == Shape::Array { size } else { 1 };
        let value = Number::Element {
            array: bytes.into(),
            index: self.number(index)?.into(),
            stride,
            size,
            endian,
        };
        Ok(match array {
            _ if self.like_c() => value.narrow(size, signed),
            Expr::Cast(c_type, _) => match c_type.strip_suffix(" *") {
                Some(element_type) => self.cast(element_type, value),
                None => value,
            },
            _ => value,
        })
    }

    fn call(&self, name: &str, arguments: &[Expr]) -> Result<Number, Error> {
        let constant = |op, value: &Expr, constant| {
            Ok(Number::binary(op, false, self.number(value)?, Number::Constant(constant)))
        };
        let swapped =
            |value: &Expr, size| Ok(Number::SwapBytes { value: self.number(value)?.into(), size });
        match (name, arguments) {
            ("__get_dynamic_array_len" | "__get_rel_dynamic_array_len", _) => {
                Ok(Number::Length(self.dynamic(arguments)?.field.into()))
            }
            ("sizeof", [operand]) => {
                self.size_of(operand).map(|size| Number::Constant(size as u64))
            }
            ("__builtin_expect", [value, _]) | ("jiffies_to_msecs", [value]) => self.number(value),
            ("__builtin_constant_p", [_]) => Ok(Number::Constant(0)),
            ("__builtin_choose_expr", [_, _, computed]) => self.number(computed),
            ("is_writable_pte", [entry]) => constant(Binary::BitAnd, entry, 2),
            ("__print_ns_to_secs", [time]) => constant(Binary::Divide, time, NANOS_PER_SECOND),
            ("__print_ns_without_secs", [time]) => {
                constant(Binary::Remainder, time, NANOS_PER_SECOND)
            }
            ("ktime_to_ns", [time]) => self.number(time),
            ("__fswab16" | "__builtin_bswap16", [value]) => swapped(value, 2),
            ("__fswab32" | "__builtin_bswap32", [value]) => swapped(value, 4),
            ("__fswab64" | "__builtin_bswap64", [value]) => swapped(value, 8),
            ("__le16_to_cpup", [pointer]) => {
                let array: Box<Bytes> = self.bytes(pointer.uncast())?.into();
                Ok(Number::Element {
                    array,
                    index: Number::Constant(0).into(),
                    stride: 0,
                    size: 2,
                    endian: Endian::Little,
                })
            }
            // A pointer, of which all that can be said is that it is not null.
            _ if DYNAMIC_DATA.contains(&name) || (self.like_c() && name.starts_with("__get_")) => {
                Ok(Number::Constant(1))
            }
            _ if self.like_c() => Err(Error::Unknown(name.into())),
            _ => {
                self.text(&Expr::Call(name.into(), arguments.to_vec())).map(|_| Number::Constant(0))
            }
        }
    }

    fn size_of(&self, operand: &Expr) -> Result<usize, Error> {
        let unknown = Error::Misuse("a `sizeof` is not known");
        match operand {
            Expr::Name(c_type) => type_size(c_type, self.kernel.long_size()).ok_or(unknown),
            Expr::Field(name) => Ok(self.field(name)?.size),
            Expr::Index(array, _) | Expr::Unary(Unary::Dereference, array) if self.like_c() => {
                Ok(self.bytes(array)?.field.element_size)
            }
            _ => Err(unknown),
        }
    }

    /// The value in an entry of a table, as trace-cmd has it. What is negative or has an unknown
    /// name comes out as -1.
    pub(super) fn trace_cmd_key(&self, expr: &Expr) -> Result<u64, Error> {
        Ok(match expr.uncast() {
            Expr::Number(value) => *value,
            Expr::Name(name) => well_known(name).unwrap_or(u64::MAX),
            computed => self.trace_cmd_constant(computed)?.max(-1) as u64,
        })
    }

    fn trace_cmd_constant(&self, expr: &Expr) -> Result<i64, Error> {
        let get = |expr| self.trace_cmd_constant(expr);
        let unfit = Error::Misuse("an entry of a table is not constant");
        Ok(match expr {
            Expr::Number(value) => i64::try_from(*value).unwrap_or(i64::MAX),
            Expr::Name(_) | Expr::String(_) => 0,
            Expr::Character(text) => text.bytes().next().unwrap_or(0).into(),
            Expr::Cast(c_type, inner) => {
                match self.cast(c_type, Number::Constant(get(inner)? as u64)) {
                    Number::Constant(value) => value as i64,
                    _ => return Err(unfit),
                }
            }
            Expr::Unary(Unary::Minus, operand) => get(operand)?.wrapping_neg(),
            Expr::Unary(Unary::Plus, operand) => get(operand)?,
            Expr::Unary(Unary::Invert, operand) => !get(operand)?,
            Expr::Unary(Unary::Not, operand) => (get(operand)? == 0).into(),
            Expr::Binary(
                Binary::Multiply | Binary::Divide | Binary::Remainder | Binary::BitXor,
                ..,
            ) => return Err(unfit),
            Expr::Binary(op, a, b) => op.apply(get(a)? as u64, get(b)? as u64, true) as i64,
            _ => return Err(unfit),
        })
    }
}
