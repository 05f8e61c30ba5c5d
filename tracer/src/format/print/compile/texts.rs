//! Compiles expressions whose value is text.

use super::Compiler;
use super::types::{CType, Typed};
use crate::format::print::Error;
use crate::format::print::flags::FlagTable;
use crate::format::print::number::Number;
use crate::format::print::out::Snippet;
use crate::format::print::spec::unescape;
use crate::format::print::string::Text;
use crate::format::print::syntax::{Binary, Expr};

impl Compiler<'_> {
    pub(super) fn text(&self, expr: &Expr) -> Result<Text, Error> {
        Ok(match expr {
            Expr::String(text) => Text::Constant(Snippet::new(literal(text))),
            Expr::Choice(test, then, otherwise) => match self.condition(test)? {
                Number::Constant(test) => self.text(if test != 0 { then } else { otherwise })?,
                test => Text::Choice(test, Box::new([self.text(then)?, self.text(otherwise)?])),
            },
            Expr::Call(name, arguments) => self.text_call(name, arguments)?,
            Expr::Cast(_, inner) => self.text(inner)?,
            _ => match (self.bytes(expr), self.value(expr)) {
                (Ok(bytes), _) => Text::Array(bytes),
                (_, Ok(Typed { number: null @ Number::Constant(0), .. })) => Text::Pointer(null),
                (_, Ok(pointer)) if pointer.c_type.size == self.kernel.long_size() => {
                    Text::Pointer(pointer.number)
                }
                (Err(error), _) => return Err(error),
            },
        })
    }

    fn text_call(&self, name: &str, arguments: &[Expr]) -> Result<Text, Error> {
        // The type that a table's keys, and the value to look up, are converted to.
        let key =
            if name.ends_with("_u64") { CType::integer(8, false) } else { self.unsigned_long() };
        Ok(match (name.replace("_rel_", "_").trim_end_matches("_u64"), arguments) {
            ("__get_str" | "__get_dynamic_array", _) => Text::Dynamic(self.dynamic(arguments)?),
            ("__trace_print_untrusted_str", [_, text, _]) => self.text(text)?,
            ("__get_bitmask", _) => Text::Bitmask(self.dynamic(arguments)?),
            ("__get_cpumask", _) => Text::Cpumask(self.dynamic(arguments)?),
            ("__get_stacktrace", _) => Text::Stack(self.dynamic(arguments)?),
            ("__print_symbolic", [value, entries @ ..]) => {
                let mut table = self.table(entries, key)?;
                table.sort_by_key(|entry| entry.0);
                table.dedup_by_key(|entry| entry.0);
                Text::Symbolic(self.value(value)?.converted(key).number, table)
            }
            ("__print_flags", [value, Expr::String(separator), entries @ ..]) => {
                let flags = FlagTable::new(literal(separator), self.table(entries, key)?);
                Text::Flags(self.value(value)?.converted(key).number, flags.into())
            }
            (style @ ("__print_hex" | "__print_hex_str"), [bytes, length]) => Text::Hex {
                bytes: self.bytes(bytes)?,
                length: self.number(length)?,
                separator: if style == "__print_hex" { " " } else { "" },
            },
            ("__print_hex_dump", [prefix, offsets, row, group, bytes, length, ascii]) => {
                let offsets = match offsets {
                    Expr::Name(name) => Number::Constant((name != "DUMP_PREFIX_NONE").into()),
                    other => self.number(other)?,
                };
                let numbers = [
                    offsets,
                    self.number(row)?,
                    self.number(group)?,
                    self.number(length)?,
                    self.number(ascii)?,
                ];
                Text::HexDump {
                    prefix: self.text(prefix)?.into(),
                    bytes: self.bytes(bytes)?,
                    numbers: numbers.into(),
                }
            }
            ("__print_array", [bytes, count, size]) => Text::List {
                bytes: self.bytes(bytes)?,
                count: self.number(count)?,
                size: self.number(size)?,
            },
            ("__print_dynamic_array", [_, size]) => {
                let (bytes, size) = (self.dynamic(arguments)?, self.number(size)?);
                let length = Number::Length(bytes.field.clone().into());
                Text::List {
                    bytes,
                    count: Number::binary(Binary::Divide, false, length, size.clone()),
                    size,
                }
            }
            ("jbd2_dev_to_name", [device]) => Text::Device(self.number(device)?),
            ("xen_hypercall_name", [number]) => Text::XenHypercall(self.number(number)?),
            ("scsi_trace_parse_cdb", [_, command, _]) => Text::ScsiCommand(self.bytes(command)?),
            _ => return Err(Error::UnknownFunction(name.into())),
        })
    }

    /// Reads `{ key, "name" }, ...`. An entry whose key the file does not define is left out, so
    /// that its value is shown as a number.
    fn table(&self, entries: &[Expr], key_type: CType) -> Result<Vec<(u64, String)>, Error> {
        let mut table = Vec::new();
        for entry in entries {
            // A macro that the kernel did not expand hides the rest of the table.
            let Expr::Braces(pair) = entry else {
                return Err(Error::Misuse("an entry of a table is not in braces"));
            };
            // A null name ends the table.
            let [key, name] = pair.as_slice() else { break };
            let name = match self.text(name)? {
                Text::Constant(name) => String::from_utf8_lossy(&name.to_vec()).into_owned(),
                Text::Pointer(Number::Constant(0)) => break,
                _ => return Err(Error::Misuse("a name in a table is not constant")),
            };
            if let Ok(Number::Constant(key)) = self.value(key).map(|k| k.converted(key_type).number)
            {
                table.push((key, name));
            }
        }
        Ok(table)
    }
}

/// A string without its escapes.
fn literal(text: &str) -> String {
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(c) = characters.next() {
        let escaped = if c == '\\' { characters.next() } else { None };
        plain.push(escaped.map_or(c, |c| if c.is_ascii() { unescape(c as u8).into() } else { c }));
    }
    plain
}
