//! From a parsed `print fmt` to a [`Program`]: fields become offsets, and constants are folded.

mod numbers;
mod texts;

use std::cell::RefCell;

use super::number::{Bytes, Number};
use super::out::Snippet;
use super::program::{Content, Conversion, Program, Step};
use super::spec::{self, Spec};
use super::string::Text;
use super::syntax::{self, Binary, Expr, Unary};
use super::{Dialect, Error, Kernel, NoKernel, address};
use crate::format::event::{Field, Format, Shape, type_size};

/// Calls that give the data of a dynamic field.
const DYNAMIC_DATA: [&str; 5] = [
    "__get_dynamic_array",
    "__get_rel_dynamic_array",
    "__get_sockaddr",
    "__get_sockaddr_rel",
    "__get_rel_sockaddr",
];

struct Compiler<'a> {
    format: &'a Format,
    kernel: &'a dyn Kernel,
    dialect: Dialect,
    /// The names that have been looked up among the kernel's symbols.
    symbols: RefCell<Vec<(String, u64)>>,
}

pub(super) fn program(
    format: &Format,
    kernel: &dyn Kernel,
    dialect: Dialect,
) -> Result<Program, Error> {
    let parsed = syntax::parse(&format.print_fmt, dialect)?;
    let [Expr::String(text), arguments @ ..] = parsed.as_slice() else {
        return Err(Error::Misuse("it does not start with a format string"));
    };
    let compiler = Compiler { format, kernel, dialect, symbols: RefCell::default() };
    if dialect == Dialect::TraceCmd {
        arguments.iter().try_for_each(known_to_trace_cmd)?;
    }
    let mut arguments = arguments.iter();
    let mut argument = || arguments.next().ok_or(Error::Misuse("a conversion has no argument"));
    let mut steps = Vec::new();
    for (text, spec) in spec::split(text.as_bytes(), dialect) {
        let mut step = Step { text: Snippet::new(text), conversion: Conversion::None, field: None };
        if let Some(spec) = spec {
            if dialect == Dialect::TraceCmd && spec.stars == [true; 2] {
                return Err(Error::Misuse("a conversion has two stars"));
            }
            let mut star = |wanted: bool| wanted.then(|| compiler.number(argument()?)).transpose();
            let stars = [star(spec.stars[0])?, star(spec.stars[1])?];
            let value = argument()?;
            step.conversion = compiler.conversion(&spec, stars, value)?;
            if let Expr::Field(name) = value.uncast() {
                step.field = Some(name.as_str().into());
            }
        }
        steps.push(step);
    }
    Ok(Program { steps, dialect })
}

/// Compiles the first argument that calls `function` on `field`.
pub(super) fn table_of(format: &Format, function: &str, field: &str) -> Option<Text> {
    fn uses(expr: &Expr, field: &str) -> bool {
        matches!(expr, Expr::Field(name) if name == field)
            || expr.children().any(|child| uses(child, field))
    }
    fn calls(expr: &Expr, function: &str, field: &str) -> bool {
        match expr {
            Expr::Call(name, list) if name.starts_with(function) => {
                list.first().is_some_and(|value| uses(value, field))
            }
            _ => expr.children().any(|child| calls(child, function, field)),
        }
    }
    let dialect = Dialect::Kernel;
    let parsed = syntax::parse(&format.print_fmt, dialect).ok()?;
    let compiler = Compiler { format, kernel: &NoKernel, dialect, symbols: RefCell::default() };
    compiler.text(parsed.iter().find(|argument| calls(argument, function, field))?).ok()
}

/// trace-cmd rejects a format that calls an unknown function, even where the value is not used.
fn known_to_trace_cmd(expr: &Expr) -> Result<(), Error> {
    const KNOWN: &str = "__print_flags __print_symbolic __print_hex __print_hex_str __print_array \
        __print_dynamic_array __get_str __get_rel_str __get_bitmask __get_rel_bitmask __get_cpumask \
        __get_rel_cpumask __get_dynamic_array __get_rel_dynamic_array __get_sockaddr \
        __get_sockaddr_rel __get_dynamic_array_len __get_rel_dynamic_array_len __get_stacktrace \
        __builtin_expect sizeof is_writable_pte jbd2_dev_to_name jiffies_to_msecs \
        xen_hypercall_name scsi_trace_parse_cdb __le16_to_cpup __builtin_constant_p __fswab16 \
        __fswab32 __fswab64 __builtin_bswap16 __builtin_bswap32 __builtin_bswap64";
    match expr {
        Expr::Call(name, _) if !KNOWN.split(' ').any(|known| known == name) => {
            Err(Error::Unknown(name.clone()))
        }
        _ => expr.children().try_for_each(known_to_trace_cmd),
    }
}

impl Compiler<'_> {
    fn like_c(&self) -> bool {
        self.dialect == Dialect::Kernel
    }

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
        Ok(Bytes { field, skip: None })
    }

    /// An expression that points into the payload.
    fn bytes(&self, expr: &Expr) -> Result<Bytes, Error> {
        let skip = |base: &Expr, count: &Expr| {
            let mut bytes = self.bytes(base)?;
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
            Expr::Field(name) => Ok(Bytes::in_place(self.field(name)?)),
            Expr::Call(name, list) if DYNAMIC_DATA.contains(&name.as_str()) => self.dynamic(list),
            _ if !self.like_c() => Err(Error::Misuse("an array is missing")),
            Expr::Call(name, list) if name.starts_with("__get_") => self.dynamic(list),
            Expr::Cast(c_type, inner) => {
                let mut bytes = self.bytes(inner)?;
                let size = type_size(c_type.trim_end_matches('*'), self.kernel.long_size());
                bytes.field.element_size = size.unwrap_or(1);
                bytes.field.signed = numbers::is_signed(c_type);
                Ok(bytes)
            }
            Expr::Unary(Unary::AddressOf, inner) => match &**inner {
                Expr::Index(base, index) => skip(base, index),
                inner => self.bytes(inner),
            },
            Expr::Binary(Binary::Add, base, count) => skip(base, count),
            _ => Err(Error::Misuse("an array is missing")),
        }
    }

    fn conversion(
        &self,
        spec: &Spec,
        stars: [Option<Number>; 2],
        value: &Expr,
    ) -> Result<Conversion, Error> {
        let long_size = if self.like_c() { self.kernel.long_size() } else { 8 };
        Ok(match (spec.letter, spec.suffix.as_slice()) {
            (b's', _) => Conversion::padded(spec, stars, Content::Text(self.text(value)?)),
            (b'p', [letter @ (b'S' | b's' | b'F' | b'f' | b'B'), ..]) => Conversion::Symbol {
                value: self.number(value)?,
                with_offset: letter.is_ascii_uppercase(),
            },
            (b'p', [b'M' | b'm' | b'I' | b'i' | b'U' | b'h' | b'b' | b'a', ..]) => {
                self.memory(spec, stars, value)?
            }
            (b'p', [] | [b'x' | b'K', ..]) => Conversion::Pointer(self.number(value)?),
            (b'p', suffix) => return Err(Error::Unknown(format!("%p{}", suffix.escape_ascii()))),
            _ => Conversion::integer(spec, stars, self.number(value)?, long_size),
        })
    }

    /// A `%p` that reads what its argument points to.
    fn memory(
        &self,
        spec: &Spec,
        stars: [Option<Number>; 2],
        value: &Expr,
    ) -> Result<Conversion, Error> {
        let suffix = spec.suffix.as_slice();
        if let Some(complaint) = trace_cmd_complaint(suffix, value).filter(|_| !self.like_c()) {
            return Ok(Conversion::Text(Text::Constant(Snippet::new(complaint)).into()));
        }
        let mut bytes = self.bytes(value)?;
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
                let digits = 2 * bytes.field.size.min(8);
                let mut spec = spec.clone();
                (spec.padding.alternate, spec.padding.precision) = (true, Some(digits));
                let content =
                    Content::Integer { value: Number::field(&bytes.field), size: 8, letter: b'x' };
                Conversion::padded(&spec, stars, content)
            }
            _ => {
                if let Some(size) = address::size(suffix)
                    .filter(|_| self.like_c() && bytes.field.shape == Shape::Array)
                {
                    bytes.field.size = size;
                }
                Conversion::Address { suffix: suffix.into(), bytes: bytes.into() }
            }
        })
    }
}

/// What trace-cmd prints for a `%p` whose argument is not of the one kind that it takes there. The
/// number is its own for that kind of expression.
fn trace_cmd_complaint(suffix: &[u8], value: &Expr) -> Option<String> {
    let kind = match value {
        Expr::Field(_) => 2,
        Expr::Cast(..) => 7,
        Expr::Call(name, _) if DYNAMIC_DATA.contains(&name.as_str()) => 10,
        Expr::Call(name, _) if name.ends_with("_str") => 8,
        Expr::Call(name, _) if name.ends_with("_bitmask") => 13,
        Expr::Unary(..) | Expr::Binary(..) | Expr::Choice(..) | Expr::Index(..) => 11,
        _ => 1,
    };
    match (suffix, kind) {
        ([_, b'S', ..], 2 | 10) | ([b'h', ..], 10) => None,
        ([_, b'S', ..], _) => Some(format!("ARG NOT FIELD NOR DYNAMIC ARRAY BUT TYPE {kind}")),
        ([b'M' | b'm' | b'I' | b'i' | b'U', ..], 2) => None,
        _ => Some(format!("ARG TYPE NOT FIELD BUT {kind}")),
    }
}
