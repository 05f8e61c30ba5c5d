//! The fields of an event, as the arguments of a Perfetto `TrackEvent`.

use foldhash::HashMap;

use super::protobuf::{Pair, ProtoMessage, Short};
use super::schema::{annotation, track_event};
use crate::format::event::{Field, Integer, Shape, Value};
use crate::format::print::out::{Out, Snippet};
use crate::timeline::{Event, Machine};

/// A table of [`Functions`] that has grown to this size starts afresh.
const MOST_FUNCTIONS: usize = 1 << 14;

/// How to write one field of one kind of event.
pub(super) struct FieldWriter {
    number: Option<NumberWriter>,
    /// Whether that number is the address of a function.
    is_function: bool,
    is_text: bool,
    name: Short,
    field: Field,
}

struct NumberWriter {
    integer: Integer,
    /// For a value without its top bit, and for one with it.
    starts: [Pair; 2],
}

impl FieldWriter {
    /// `name` is the field of a `DebugAnnotation` that names it.
    pub(super) fn new(field: &Field, name: Short) -> Self {
        let number = || {
            let [small, large] = match field.signed {
                true => [annotation::INT; 2],
                // Only an address has its top bit set, and it reads better in hexadecimal.
                false => [annotation::UINT, annotation::POINTER],
            }
            .map(|kind| Pair::new(track_event::ANNOTATION, name, kind));
            Some(NumberWriter { integer: Integer::new(field)?, starts: [small?, large?] })
        };
        Self {
            number: number().filter(|_| field.shape == Shape::Scalar),
            is_function: matches!(&*field.name, "ip" | "parent_ip" | "function"),
            is_text: field.is_text(),
            name,
            field: field.clone(),
        }
    }

    #[inline(always)]
    pub(super) fn write(
        &self,
        event: &Event<'_>,
        functions: &mut Functions,
        out: &mut ProtoMessage,
    ) {
        if let Some(NumberWriter { integer, starts }) = &self.number
            && let Some(number) = integer.read(event.payload())
        {
            if !(self.is_function && self.write_function(number as u64, event, functions, out)) {
                out.put(starts[usize::from(number < 0)].with(number as u64));
            }
        } else {
            self.write_other(event.payload(), out);
        }
    }

    /// Returns false, and writes nothing, if the address has no symbol.
    #[inline(never)]
    fn write_function(
        &self,
        address: u64,
        event: &Event<'_>,
        functions: &mut Functions,
        out: &mut ProtoMessage,
    ) -> bool {
        let Some(function) = functions.at(address, event.machine()) else { return false };
        let argument = out.open(Short::EMPTY, track_event::ANNOTATION, self.name);
        out.0.put_snippet(function);
        out.close(argument);
        true
    }

    #[inline(never)]
    fn write_other(&self, payload: &[u8], out: &mut ProtoMessage) {
        let argument = out.open(Short::EMPTY, track_event::ANNOTATION, self.name);
        if self.is_text {
            out.text(annotation::STRING, "", self.field.text(payload).unwrap_or_default());
        } else {
            write_value(&self.field.value(payload).unwrap_or(Value::Text(b"")), out);
        }
        out.close(argument);
    }
}

fn write_value(value: &Value<'_>, out: &mut ProtoMessage) {
    match value {
        Value::Signed(number) => out.int(annotation::INT, *number),
        Value::Unsigned(number) => out.uint(annotation::UINT, *number),
        Value::Text(text) => out.text(annotation::STRING, "", text),
        Value::Array(items) => {
            for item in items {
                out.nested(annotation::ARRAY_VALUE, |out| write_value(item, out));
            }
        }
        Value::Bytes(bytes) => out.nested(annotation::STRING, |out| out.0.put_hex_bytes(bytes, "")),
    }
}

/// The addresses that one machine's events have held, each with its symbol as an encoded value.
#[derive(Default)]
pub(super) struct Functions(HashMap<u64, Option<Snippet>>);

impl Functions {
    #[inline]
    fn at(&mut self, address: u64, machine: &Machine) -> Option<&Snippet> {
        if self.0.len() >= MOST_FUNCTIONS {
            self.0.clear();
        }
        let encode = || {
            let mut value = ProtoMessage::default();
            value.text(annotation::STRING, "", machine.symbol(address)?.name);
            Some(Snippet::new(value.0))
        };
        self.0.entry(address).or_insert_with(encode).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::{self, PERIOD_TIMER};

    #[test]
    fn an_argument_is_a_number_an_address_a_function_or_text() {
        let script =
            format!("1 0 7 hrtimer_expire_entry -1 300 {PERIOD_TIMER}\n2 0 7 sched_wakeup 9");
        let recording = fixture::pair(&script, "");
        let (mut events, mut functions) = (recording.events(), Functions::default());
        let mut out = ProtoMessage::default();
        while let Some(event) = events.next_event().unwrap() {
            for field in &event.format().unwrap().fields {
                let name = Short::uint(annotation::NAME_IID, 5);
                FieldWriter::new(field, name).write(&event, &mut functions, &mut out);
            }
        }
        let expected: [&[u8]; 7] = [
            b"\x22\x0d\x08\x05\x38\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
            b"\x22\x05\x08\x05\x18\xac\x02",
            b"\x22\x1a\x08\x05\x32\x16sched_cfs_period_timer",
            b"\x22\x04\x08\x05\x18\x09",
            b"\x22\x06\x08\x05\x32\x02t9",
            b"\x22\x04\x08\x05\x18\x00",
            b"\x22\x04\x08\x05\x18\x78",
        ];
        assert_eq!(out.0, expected.concat());
    }
}
