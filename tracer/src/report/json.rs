//! One event as one line of JSON. `docs/json.md` describes the members.

use super::line::LaneColumns;
use super::names::MachineNames;
use crate::base::json::VERSION;
use crate::base::text::steers_terminal;
use crate::format::event::Value;
use crate::format::print::out::Out;
use crate::timeline::Event;

/// `text` is the event's body.
pub(super) fn write(
    event: &Event<'_>,
    lane: &LaneColumns,
    names: &MachineNames<'_>,
    text: &[u8],
    out: &mut Vec<u8>,
) {
    out.put("{\"version\":");
    out.put_unsigned(VERSION.into());
    out.put(",\"machine\":");
    put_string(event.machine().name().as_bytes(), out);
    out.put(",\"instance\":");
    put_optional(event.instance().map(str::as_bytes), out);
    out.put(if lane.in_nanoseconds { ",\"time_ns\":" } else { ",\"time_ticks\":" });
    out.put_unsigned(event.time().0);
    out.put(",\"cpu\":");
    out.put_unsigned(event.cpu().0.into());
    out.put(",\"pid\":");
    out.put_signed(event.pid().0.into());
    if let Some(pid) = lane.pid_inside(event) {
        out.put(",\"container_pid\":");
        out.put_signed(pid.0.into());
    }
    out.put(",\"task\":");
    put_optional(names.task(event.pid()), out);
    out.put(",\"flags\":");
    out.put_unsigned(event.flags().into());
    if let Some(lost) = event.lost() {
        out.put(",\"lost_before\":");
        match lost.count {
            Some(count) => out.put_unsigned(count),
            None => out.put("null"),
        }
    }
    out.put(",\"system\":");
    put_string(event.system().as_bytes(), out);
    out.put(",\"event\":");
    put_string(event.name().as_bytes(), out);
    out.put(",\"fields\":");
    put_fields(event, out);
    out.put(",\"text\":");
    put_string(text, out);
    out.put("}\n");
}

/// As one object.
pub(crate) fn put_fields(event: &Event<'_>, out: &mut Vec<u8>) {
    out.push(b'{');
    for (index, (name, value)) in event.fields().enumerate() {
        out.put_block(b",", usize::from(index > 0));
        put_string(name.as_bytes(), out);
        out.push(b':');
        put_value(&value, out);
    }
    out.push(b'}');
}

fn put_value(value: &Value<'_>, out: &mut Vec<u8>) {
    match value {
        Value::Signed(number) => out.put_signed(*number),
        Value::Unsigned(number) => out.put_unsigned(*number),
        Value::Text(text) => put_string(text, out),
        Value::Array(values) => {
            out.push(b'[');
            for (index, value) in values.iter().enumerate() {
                out.put_block(b",", usize::from(index > 0));
                put_value(value, out);
            }
            out.push(b']');
        }
        Value::Bytes(bytes) => {
            out.push(b'"');
            out.put_hex_bytes(bytes, "");
            out.push(b'"');
        }
    }
}

fn put_optional(text: Option<&[u8]>, out: &mut Vec<u8>) {
    match text {
        Some(text) => put_string(text, out),
        None => out.put("null"),
    }
}

/// Escapes more than JSON asks for, so that the line is safe on a terminal too.
fn put_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    if text.iter().all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\')) {
        out.put(text);
    } else {
        for c in String::from_utf8_lossy(text).chars() {
            match c {
                '"' | '\\' => out.put([b'\\', c as u8]),
                '\n' => out.put("\\n"),
                c if steers_terminal(c) => {
                    out.put("\\u");
                    out.put_hex(c.into(), 4);
                }
                c => out.put(c.encode_utf8(&mut [0; 4])),
            }
        }
    }
    out.push(b'"');
}
