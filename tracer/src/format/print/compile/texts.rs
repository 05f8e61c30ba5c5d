//! Compiles expressions whose value is text.

use super::Compiler;
use crate::format::event::Shape;
use crate::format::print::Error;
use crate::format::print::flags::Flags;
use crate::format::print::number::{Bytes, Number};
use crate::format::print::out::Snippet;
use crate::format::print::spec::unescape;
use crate::format::print::string::Text;
use crate::format::print::syntax::{Binary, Expr};

impl Compiler<'_> {
    pub(super) fn text(&self, expr: &Expr) -> Result<Text, Error> {
        Ok(match expr {
            Expr::String(text) => Text::Constant(Snippet::new(self.literal(text))),
            Expr::Field(name) => match self.field(name) {
                Ok(field)
                    if field.shape == Shape::Scalar && field.size == self.kernel.long_size() =>
                {
                    Text::Pointer(Number::field(field))
                }
                Ok(field) => Text::Array(Bytes::in_place(field)),
                Err(error) if self.like_c() => return Err(error),
                Err(_) => Text::Nothing,
            },
            Expr::Choice(test, then, otherwise) => match self.number(test)? {
                Number::Constant(test) if self.like_c() => {
                    self.text(if test != 0 { then } else { otherwise })?
                }
                test => Text::Choice(test, Box::new([self.text(then)?, self.text(otherwise)?])),
            },
            Expr::Call(name, arguments) => self.text_call(name, arguments)?,
            _ if self.like_c() && *expr.uncast() == Expr::Number(0) => {
                Text::Constant(Snippet::new("(null)"))
            }
            Expr::Cast(_, inner) if self.like_c() => self.text(inner)?,
            _ if self.like_c() => Text::Array(self.bytes(expr)?),
            Expr::Name(name) => Text::Constant(Snippet::new(name)),
            Expr::Number(value) => Text::Constant(Snippet::new(value.to_string())),
            _ => self.number(expr).map(|_| Text::Nothing)?,
        })
    }

    /// trace-cmd leaves the escapes in a string that is an argument.
    fn literal(&self, text: &str) -> String {
        let (mut plain, mut characters) = (String::new(), text.chars());
        while let Some(c) = characters.next() {
            let escaped = if c == '\\' && self.like_c() { characters.next() } else { None };
            plain.push(
                escaped.map_or(c, |c| if c.is_ascii() { unescape(c as u8).into() } else { c }),
            );
        }
        plain
    }

    fn text_call(&self, name: &str, arguments: &[Expr]) -> Result<Text, Error> {
        Ok(match (name.replace("_rel_", "_").trim_end_matches("_u64"), arguments) {
            ("__get_str", _) => Text::Dynamic(self.dynamic(arguments)?),
            ("__get_dynamic_array", _) if self.like_c() => Text::Dynamic(self.dynamic(arguments)?),
            ("__trace_print_untrusted_str", [_, text, _]) => self.text(text)?,
            ("__get_bitmask", _) => Text::Bitmask(self.dynamic(arguments)?),
            ("__get_cpumask", _) => Text::Cpumask(self.dynamic(arguments)?),
            ("__get_stacktrace", _) => Text::Stack(self.dynamic(arguments)?),
            ("__print_symbolic", [value, entries @ ..]) => {
                let mut table = self.table(entries)?;
                table.sort_by_key(|entry| entry.0);
                table.dedup_by_key(|entry| entry.0);
                Text::Symbolic(self.number(value)?, table)
            }
            ("__print_flags", [value, Expr::String(separator), entries @ ..]) => {
                let mut table = self.table(entries)?;
                // To trace-cmd, a mask with its top bit set is the name for "no flags".
                let unusable = |mask: u64| !self.like_c() && (mask as i64) < 0;
                let if_none =
                    table.iter().find(|entry| unusable(entry.0)).map(|entry| entry.1.clone());
                table.retain(|(mask, _)| *mask != 0 && !unusable(*mask));
                Text::Flags(
                    self.number(value)?,
                    Flags::new(self.literal(separator), table, if_none).into(),
                )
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
            ("jiffies_to_msecs", [jiffies]) => Text::Decimal(self.number(jiffies)?),
            ("xen_hypercall_name", [number]) => Text::XenHypercall(self.number(number)?),
            ("scsi_trace_parse_cdb", [_, command, _]) => Text::ScsiCommand(self.bytes(command)?),
            ("__get_dynamic_array" | "__get_dynamic_array_len" | "__get_sockaddr", _)
                if !self.like_c() =>
            {
                Text::Nothing
            }
            _ => return Err(Error::Unknown(name.into())),
        })
    }

    /// Reads `{ value, "name" }, ...`.
    fn table(&self, entries: &[Expr]) -> Result<Vec<(u64, String)>, Error> {
        let mut table = Vec::new();
        for entry in entries {
            let pair = match entry {
                Expr::Braces(pair) => pair.as_slice(),
                // A macro that the kernel did not expand hides the rest of the table.
                _ => return Err(Error::Misuse("an entry of a table is not in braces")),
            };
            if !self.like_c() {
                let [key, name] = pair else {
                    return Err(Error::Misuse("an entry of a table is not a pair"));
                };
                let name = match name.uncast() {
                    Expr::String(name) | Expr::Name(name) => name.clone(),
                    Expr::Number(number) => number.to_string(),
                    _ => return Err(Error::Misuse("a name in a table is not constant")),
                };
                table.push((self.trace_cmd_key(key)?, name));
                continue;
            }
            // A null name ends the table. An enumerator whose value is not given cannot match.
            let [key, Expr::String(name)] = pair else { break };
            if let Ok(Number::Constant(key)) = self.number(key) {
                table.push((key, self.literal(name)));
            }
        }
        Ok(table)
    }
}
