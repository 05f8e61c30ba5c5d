//! An event's body as ` name=value` for each field.

use super::compile::{self, CompiledPiece};
use super::number::{Bytes, EventContext};
use super::out::{Out, Snippet};
use super::program::Conversion;
use super::spec::Padding;
use super::syntax::{Expr, Unary};
use super::{Error, Kernel};
use crate::format::bytes::{sign_extend, until_nul};
use crate::format::event::{Field, Format, Shape, Value};

/// Prints the raw fields of one kind of event.
#[derive(Debug)]
pub(crate) struct RawProgram(Vec<(Snippet, RawStyle)>);

#[derive(Debug)]
enum RawStyle {
    /// The one that the event's format has for this field.
    Conversion(Conversion),
    /// An address, after its symbol.
    Symbol {
        field: Field,
        with_offset: bool,
    },
    Signed(Field),
    Unsigned(Field),
    Hex(Field),
    /// An array of integers that are wider than a byte.
    Elements(Field),
    /// Text, for as long as every event's has been printable.
    Array {
        bytes: Bytes,
        text: bool,
    },
}

impl RawProgram {
    /// As `trace-cmd report -R`: a field that the format prints as it is keeps its conversion.
    pub(crate) fn new(format: &Format, kernel: &dyn Kernel) -> Self {
        let mut steps = compile::pieces(format, kernel).unwrap_or_default();
        if format.name == "bprint" || !trace_cmd_reads(format, &steps) {
            steps.clear();
        }
        // The search for each field goes on from the one before, and wraps around. It ends for
        // good at a conversion with which the format ends.
        let mut from = 0;
        let end = steps.last().filter(|last| last.text.is_empty()).map(|_| steps.len() - 1);
        let styled = format.fields.iter().map(|field| {
            let mut label = format!(" {}=", field.name);
            let uses_field = |&index: &usize| {
                let argument = steps[index].argument.as_ref().map(Expr::uncast);
                matches!(argument, Some(Expr::Field(name)) if *name == field.name)
            };
            let field = field.clone();
            let style = if field.shape == Shape::Scalar
                && let Some(index) = (from..steps.len()).chain(0..from).find(uses_field)
                && Some(from) != end
                && let Ok(conversion) = &steps[index].conversion
            {
                from = index + 1;
                if steps[index].text.ends_with(b"0x") {
                    label.push_str("0x");
                }
                match conversion {
                    &Conversion::Symbol { with_offset, .. } => {
                        RawStyle::Symbol { field, with_offset }
                    }
                    conversion => RawStyle::Conversion(conversion.clone()),
                }
            } else {
                RawStyle::by_type(field)
            };
            (Snippet::new(label), style)
        });
        Self(styled.collect())
    }

    /// In place of a format that cannot be used: each field as its type says.
    pub(crate) fn by_types(format: &Format) -> Self {
        let styled = format.fields.iter().map(|field| {
            let is_wide_array =
                field.shape != Shape::Scalar && matches!(field.element_size, 2 | 4 | 8);
            let style = if is_wide_array { RawStyle::Elements } else { RawStyle::by_type };
            (Snippet::new(format!(" {}=", field.name)), style(field.clone()))
        });
        Self(styled.collect())
    }

    pub(crate) fn run(&mut self, payload: &[u8], kernel: &dyn Kernel, out: &mut Vec<u8>) {
        let scope = EventContext::new(payload, kernel);
        for (label, style) in &mut self.0 {
            out.put_snippet(label);
            style.write(&scope, out);
        }
    }
}

/// trace-cmd takes no conversions from a format that it cannot read, and scripts that parse raw
/// fields count on each keeping its base.
fn trace_cmd_reads(format: &Format, pieces: &[CompiledPiece]) -> bool {
    const LACKING: [&str; 5] = ["_u64", "_hex_dump", "__print_ns_", "choose_expr", "untrusted"];
    let is_beyond_it = |expr: &Expr| match expr {
        Expr::Call(name, _) => LACKING.iter().any(|part| name.contains(part)),
        Expr::Unary(Unary::AddressOf | Unary::Dereference, _) | Expr::CastLike(..) => true,
        _ => false,
    };
    let reads = |piece: &CompiledPiece| match &piece.conversion {
        Err(Error::UnknownFunction(name)) => name == "jiffies_to_msecs",
        _ => !piece.argument.as_ref().is_some_and(|argument| argument.contains(&is_beyond_it)),
    };
    !format.print_fmt.contains("({") && pieces.iter().all(reads)
}

impl RawStyle {
    fn by_type(field: Field) -> Self {
        let long = field.c_type.contains("long");
        if field.shape != Shape::Scalar || !matches!(field.size, 1 | 2 | 4 | 8) && field.size > 0 {
            let text = ["char", "u8", "s8"].iter().any(|narrow| field.c_type.contains(narrow));
            Self::Array { bytes: Bytes { field, skip: None }, text }
        } else if field.is_pointer() || (long && (!field.signed || field.size == 4)) {
            Self::Hex(field)
        } else if field.signed {
            Self::Signed(field)
        } else {
            Self::Unsigned(field)
        }
    }

    fn write(&mut self, scope: &EventContext<'_>, out: &mut Vec<u8>) {
        let read = |field: &Field| field.unsigned(scope.payload).unwrap_or(0);
        match self {
            Self::Conversion(conversion) => conversion.write(scope, out),
            Self::Symbol { field, with_offset } => {
                if let symbol @ Some(_) = scope.kernel.symbol(read(field)) {
                    out.put_symbol(0, symbol, *with_offset);
                }
                out.put(" (");
                out.put_address(read(field));
                out.push(b')');
            }
            Self::Signed(field) => {
                let width = if field.size == 2 { 2 } else { 0 };
                let padding = Padding { width, ..Padding::default() };
                padding.integer(out, b'd', sign_extend(read(field), field.size) as u64);
            }
            Self::Unsigned(field) => out.put_unsigned(read(field)),
            Self::Hex(field) => out.put_address(read(field)),
            Self::Elements(field) => {
                out.push(b'{');
                if let Some(Value::Array(elements)) = field.value(scope.payload) {
                    for (index, element) in elements.iter().enumerate() {
                        out.put_block(b",", usize::from(index > 0));
                        match *element {
                            Value::Signed(number) => out.put_signed(number),
                            Value::Unsigned(number) => out.put_unsigned(number),
                            _ => {}
                        }
                    }
                }
                out.push(b'}');
            }
            Self::Array { bytes, text } => {
                let whole = if bytes.field.size == 0 { &[] } else { bytes.whole(scope) };
                let printable = |byte: &u8| matches!(byte, b' '..=b'~' | b'\t'..=b'\r');
                *text &= until_nul(whole).iter().all(printable);
                if *text {
                    out.put_until_nul(bytes.onwards(scope));
                } else {
                    out.put("ARRAY[");
                    out.put_hex_bytes(whole, ", ");
                    out.push(b']');
                }
            }
        }
    }
}
