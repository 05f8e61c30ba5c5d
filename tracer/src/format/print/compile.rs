//! From a parsed `print fmt` to a [`PrintProgram`]: fields become offsets, and constants are folded.

mod numbers;
mod texts;
mod types;

use super::number::{Bytes, Number};
use super::out::Snippet;
use super::program::{Content, Conversion, PrintProgram, PrintStep};
use super::spec::{self, Specifier};
use super::string::Text;
use super::syntax::{self, Binary, Expr, Unary};
use super::{Error, Kernel, NoKernel};
use crate::format::event::{Field, Format, Shape};

/// What the kernel prints for a pointer whose value it cannot give.
const NO_POINTER: &str = "(____ptrval____)";

struct Compiler<'a> {
    format: &'a Format,
    kernel: &'a dyn Kernel,
}

/// A piece of a format: plain text, then one conversion with its arguments.
pub(super) struct CompiledPiece {
    pub(super) text: Vec<u8>,
    pub(super) conversion: Result<Conversion, Error>,
    /// What is converted. The last piece has nothing.
    pub(super) argument: Option<Expr>,
}

/// Fails only if the format as a whole cannot be read. Each conversion has an outcome of its own.
pub(super) fn pieces(format: &Format, kernel: &dyn Kernel) -> Result<Vec<CompiledPiece>, Error> {
    let mut arguments = syntax::parse(&format.print_fmt)?.into_iter();
    let Some(Expr::String(text)) = arguments.next() else {
        return Err(Error::Misuse("it does not start with a format string"));
    };
    let compiler = Compiler { format, kernel };
    let mut next = || arguments.next().ok_or(Error::Misuse("a conversion has no argument"));
    let mut pieces = Vec::new();
    for (text, spec) in spec::split(text.as_bytes()) {
        let Some(spec) = spec else {
            pieces.push(CompiledPiece { text, conversion: Ok(Conversion::None), argument: None });
            continue;
        };
        let mut star = |wanted: bool| wanted.then(&mut next).transpose();
        let stars = [star(spec.stars[0])?, star(spec.stars[1])?];
        let argument = next()?;
        let conversion = compiler.conversion(&spec, stars, &argument);
        pieces.push(CompiledPiece { text, conversion, argument: Some(argument) });
    }
    Ok(pieces)
}

pub(super) fn program(
    pieces: impl IntoIterator<Item = CompiledPiece>,
) -> Result<PrintProgram, Error> {
    let mut steps = Vec::new();
    for piece in pieces {
        steps.push(PrintStep { text: Snippet::new(piece.text), conversion: piece.conversion? });
    }
    Ok(PrintProgram { steps })
}

/// Compiles the first argument that calls `function` on `field`.
pub(super) fn table_of(format: &Format, function: &str, field: &str) -> Option<Text> {
    let is_the_call = |expr: &Expr| match expr {
        Expr::Call(name, list) if name.starts_with(function) => {
            list.first().is_some_and(|value| value.uses_field(field))
        }
        _ => false,
    };
    let parsed = syntax::parse(&format.print_fmt).ok()?;
    let argument = parsed.iter().find(|argument| argument.contains(&is_the_call))?;
    Compiler { format, kernel: &NoKernel }.text(argument).ok()
}

impl Compiler<'_> {
    fn field(&self, name: &str) -> Result<&Field, Error> {
        self.format.field(name).ok_or_else(|| Error::Unknown(name.into()))
    }

    /// The data of the dynamic field that is the first argument of a call.
    fn dynamic(&self, arguments: &[Expr]) -> Result<Bytes, Error> {
        let [Expr::Name(name), ..] = arguments else {
            return Err(Error::Misuse("a field's name is missing"));
        };
        let mut field = self.field(name)?.clone();
        if field.shape != Shape::Relative {
            field.shape = Shape::Dynamic;
        }
        // The calls give a pointer to `void` or to `char`.
        field.element_size = 1;
        Ok(Bytes { field, skip: None })
    }

    /// A field that is an array, or whose address is taken.
    fn in_field(&self, field: &Field) -> Bytes {
        let mut field = field.clone();
        let (element, length) = field.c_type.split_once('[').unwrap_or((&field.c_type, ""));
        let has_length = length.trim_end_matches(']').parse::<usize>().is_ok();
        if field.size == 0 || (field.shape == Shape::Array && !has_length) {
            field.element_size = self.stride(element).unwrap_or(0);
        }
        Bytes { field, skip: None }
    }

    /// An expression that points into the payload. An element size of 0 is one that is not known.
    fn bytes(&self, expr: &Expr) -> Result<Bytes, Error> {
        let skip = |base: &Expr, count: &Expr| {
            let mut bytes = self.bytes(base)?;
            if bytes.field.element_size == 0 {
                return Err(Error::UnknownSize);
            }
            let stride = Number::Constant(bytes.field.element_size as u64);
            let more = Number::binary(Binary::Multiply, false, self.number(count)?, stride);
            bytes.skip = Some(Number::binary(
                Binary::Add,
                false,
                bytes.skip.unwrap_or(Number::Constant(0)),
                more,
            ));
            Ok(bytes)
        };
        match expr {
            Expr::Field(name) => match self.field(name)? {
                field if field.shape == Shape::Scalar && field.size > 0 => Err(Error::Unrecorded),
                field => Ok(self.in_field(field)),
            },
            Expr::Call(name, list) if name.starts_with("__get_") => self.dynamic(list),
            Expr::Cast(c_type, inner) => {
                let mut bytes = self.bytes(inner)?;
                let target = c_type.strip_suffix('*').ok_or(Error::Unrecorded)?;
                bytes.field.element_size = self.stride(target).unwrap_or(0);
                bytes.field.signed = self.named_type(target).is_some_and(|known| known.signed);
                Ok(bytes)
            }
            Expr::Unary(Unary::AddressOf, inner) => match &**inner {
                Expr::Index(base, index) => skip(base, index),
                Expr::Field(name) => Ok(self.in_field(self.field(name)?)),
                _ => Err(Error::Unrecorded),
            },
            Expr::Binary(Binary::Add, base, count) => skip(base, count),
            Expr::Name(name) => Err(Error::Unknown(name.clone())),
            Expr::Call(name, _) => Err(Error::UnknownFunction(name.clone())),
            _ => Err(Error::Misuse("an array is missing")),
        }
    }

    fn conversion(
        &self,
        spec: &Specifier,
        stars: [Option<Expr>; 2],
        value: &Expr,
    ) -> Result<Conversion, Error> {
        let [width, precision] = stars.map(|star| star.map(|star| self.number(&star)).transpose());
        let stars = [width?, precision?];
        Ok(match (spec.letter, spec.suffix.as_slice()) {
            (b's', _) => Conversion::padded(spec, stars, Content::Text(self.text(value)?)),
            (b'p', [letter @ (b'S' | b's' | b'F' | b'f' | b'B'), ..]) => Conversion::Symbol {
                value: self.address(value)?,
                with_offset: letter.is_ascii_uppercase(),
            },
            (b'p', [b'M' | b'm' | b'U' | b'h' | b'b' | b'a', ..])
            | (b'p', [b'I' | b'i', b'4' | b'6' | b'S', ..]) => self.memory(spec, stars, value)?,
            // The kernel hashes these, so a line loses little with one, and its rest is worth having.
            (b'p', [] | [b'x' | b'K', ..]) => match self.address(value) {
                Ok(address) => Conversion::Pointer(address),
                Err(Error::Unknown(_) | Error::UnknownSize | Error::Unrecorded) => {
                    Conversion::Text(Text::Constant(Snippet::new(NO_POINTER)).into())
                }
                Err(error) => return Err(error),
            },
            (b'd' | b'i' | b'u' | b'x' | b'X' | b'o' | b'c', _) => {
                Conversion::integer(spec, stars, self.number(value)?, self.kernel.long_size())
            }
            (letter, suffix) => {
                let (letter, suffix) = (letter.escape_ascii(), suffix.escape_ascii());
                return Err(Error::Unknown(format!("%{letter}{suffix}")));
            }
        })
    }

    /// The value as an `unsigned long`.
    fn address(&self, expr: &Expr) -> Result<Number, Error> {
        Ok(self.value(expr)?.converted(self.unsigned_long()).number)
    }

    /// A `%p` that reads what its argument points to.
    fn memory(
        &self,
        spec: &Specifier,
        stars: [Option<Number>; 2],
        value: &Expr,
    ) -> Result<Conversion, Error> {
        let suffix = spec.suffix.as_slice();
        let bytes = self.bytes(value)?;
        Ok(match suffix {
            [b'h', style @ ..] => {
                let separator = match style {
                    b"C" => ":",
                    b"D" => "-",
                    b"N" => "",
                    _ => " ",
                };
                Conversion::padded(spec, stars, Content::HexBytes { bytes, separator })
            }
            [b'b', style @ ..] => {
                Conversion::padded(spec, stars, Content::Bitmap { bytes, as_list: style == b"l" })
            }
            [b'a', ..] => {
                let (size, endian) = (bytes.field.element_size, bytes.field.endian);
                if !matches!(size, 4 | 8) {
                    return Err(Error::UnknownSize);
                }
                let (array, index) = (bytes.into(), Number::Constant(0).into());
                let value = Number::Element { array, index, size, endian };
                Conversion::Physical { value, digits: 2 * size as u8 }
            }
            _ => Conversion::Address { suffix: suffix.into(), bytes: bytes.into() },
        })
    }
}
