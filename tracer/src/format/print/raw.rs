//! An event's body as ` name=value` for each field.

use super::number::{Bytes, Scope};
use super::out::{Out, Snippet};
use super::program::{Conversion, Program};
use super::spec::Padding;
use super::{Dialect, Kernel};
use crate::format::bytes::{sign_extend, until_nul};
use crate::format::event::{Field, Format};

/// Prints the raw fields of one kind of event.
#[derive(Debug)]
pub(crate) struct RawProgram(Vec<(Snippet, Style)>);

#[derive(Debug)]
enum Style {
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
    /// Text, for as long as every event's has been printable.
    Array {
        bytes: Bytes,
        text: bool,
    },
}

impl RawProgram {
    /// Takes from `program` the conversions of the numbers that it prints as they are.
    pub(crate) fn new(format: &Format, program: Option<&Program>) -> Self {
        let steps = program
            .filter(|program| program.dialect == Dialect::TraceCmd && format.name != "bprint")
            .map_or(&[][..], |program| &program.steps);
        // The search for each field goes on from the one before, and wraps around. It ends for
        // good at a conversion with which the format ends.
        let mut from = 0;
        let end =
            steps.last().filter(|last| last.text.to_vec().is_empty()).map(|_| steps.len() - 1);
        let styled = format.fields.iter().map(|field| {
            let mut label = format!(" {}=", field.name);
            let uses_field = |&index: &usize| steps[index].field.as_deref() == Some(&field.name);
            let field = field.clone();
            let style = if field.c_type.contains('[') {
                let text = ["char", "u8", "s8"].iter().any(|narrow| field.c_type.contains(narrow));
                Style::Array { bytes: Bytes { field, skip: None }, text }
            } else if let Some(index) = (from..steps.len()).chain(0..from).find(uses_field)
                && Some(from) != end
            {
                from = index + 1;
                if steps[index].text.to_vec().ends_with(b"0x") {
                    label.push_str("0x");
                }
                match &steps[index].conversion {
                    &Conversion::Symbol { with_offset, .. } => Style::Symbol { field, with_offset },
                    conversion => Style::Conversion(conversion.clone()),
                }
            } else {
                Style::by_type(field)
            };
            (Snippet::new(label), style)
        });
        Self(styled.collect())
    }

    pub(crate) fn run(&mut self, payload: &[u8], kernel: &dyn Kernel, out: &mut Vec<u8>) {
        let scope = Scope::new(payload, kernel);
        for (label, style) in &mut self.0 {
            out.put_snippet(label);
            if !style.write(&scope, out) {
                break;
            }
        }
    }
}

impl Style {
    fn by_type(field: Field) -> Self {
        let long = field.c_type.contains("long");
        if field.is_pointer() || (long && (!field.signed || field.size == 4)) {
            Self::Hex(field)
        } else if field.signed {
            Self::Signed(field)
        } else {
            Self::Unsigned(field)
        }
    }

    /// Returns false if the line ends here.
    fn write(&mut self, scope: &Scope<'_>, out: &mut Vec<u8>) -> bool {
        let read = |field: &Field| field.unsigned(scope.payload).unwrap_or(0);
        match self {
            Self::Conversion(conversion) => return conversion.write(scope, out),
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
        true
    }
}
