//! An event's body as ` name=value` for each field.

use super::number::{Bytes, Scope};
use super::out::{Out, Snippet};
use super::program::{Conversion, Program};
use super::spec::Padding;
use super::{Dialect, Kernel};
use crate::format::bytes::{sign_extend, until_nul};
use crate::format::event::{Field, Format, Shape};

/// Prints the raw fields of one kind of event.
#[derive(Debug)]
pub(crate) struct RawProgram(Vec<(Snippet, Style)>);

#[derive(Debug)]
enum Style {
    /// The one that the event's format has for this field.
    Conversion(Conversion),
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
            .filter(|program| program.dialect == Dialect::TraceCmd)
            .map_or(&[][..], |program| &program.steps);
        // The search for each field goes on from the one before, and wraps around.
        let mut from = 0;
        let styled = format.fields.iter().map(|field| {
            let mut label = format!(" {}=", field.name);
            let uses_field = |&index: &usize| steps[index].field.as_deref() == Some(&field.name);
            let (long, field) = (field.c_type.contains("long"), field.clone());
            let style = if field.shape != Shape::Scalar {
                let text = ["char", "u8", "s8"].iter().any(|narrow| field.c_type.contains(narrow));
                Style::Array { bytes: Bytes { field, skip: None }, text }
            } else if let Some(index) = (from..steps.len()).chain(0..from).find(uses_field) {
                from = index + 1;
                if steps[index].text.to_vec().ends_with(b"0x") {
                    label.push_str("0x");
                }
                Style::Conversion(steps[index].conversion.clone())
            } else if field.is_pointer() || (long && (!field.signed || field.size == 4)) {
                Style::Hex(field)
            } else if field.signed {
                Style::Signed(field)
            } else {
                Style::Unsigned(field)
            };
            (Snippet::new(label), style)
        });
        Self(styled.collect())
    }

    pub(crate) fn run(&mut self, payload: &[u8], kernel: &dyn Kernel, out: &mut Vec<u8>) {
        let scope = Scope::new(payload, kernel);
        let read = |field: &Field| field.unsigned(payload).unwrap_or(0);
        for (label, style) in &mut self.0 {
            out.put_snippet(label);
            match style {
                Style::Conversion(conversion) => {
                    if !conversion.write(&scope, out) {
                        break;
                    }
                }
                Style::Signed(field) => {
                    let padding = Padding {
                        width: if field.size == 2 { 2 } else { 0 },
                        ..Padding::default()
                    };
                    padding.integer(out, b'd', sign_extend(read(field), field.size) as u64);
                }
                Style::Unsigned(field) => out.put_unsigned(read(field)),
                Style::Hex(field) => out.put_address(read(field)),
                Style::Array { bytes, text } => {
                    let unbounded = bytes.field.size == 0;
                    let whole = if unbounded { &[] } else { bytes.whole(&scope) };
                    *text &= until_nul(whole)
                        .iter()
                        .all(|byte| matches!(byte, b' '..=b'~' | b'\t'..=b'\r'));
                    if *text {
                        out.put_until_nul(bytes.onwards(&scope));
                    } else {
                        out.put("ARRAY[");
                        out.put_hex_bytes(whole, ", ");
                        out.push(b']');
                    }
                }
            }
        }
    }
}
