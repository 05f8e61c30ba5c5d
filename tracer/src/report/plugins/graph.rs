//! The function graph tracer.

use super::NumberField;
use super::arguments::{self, Arguments};
use super::function::DEEPEST;
use crate::format::event::Format;
use crate::format::print::out::Out;
use crate::report::body::{Body, body};
use crate::report::names::MachineNames;
use crate::report::style::PluginOptions;
use crate::timeline::Event;

/// The kernel's `MAX_ERRNO`.
const LARGEST_ERROR: i64 = 4095;

#[derive(Clone, Copy)]
struct FunctionReturn {
    id: u16,
    function: NumberField,
    depth: NumberField,
    called: NumberField,
    returned: NumberField,
    result: Option<NumberField>,
    options: PluginOptions,
}

impl FunctionReturn {
    fn of(format: &Format, options: PluginOptions) -> Option<Self> {
        let [function, depth, called, returned] =
            NumberField::all(format, ["func", "depth", "calltime", "rettime"])?;
        let result = NumberField::of(format, "retval").filter(|_| !options.no_result);
        Some(Self { id: format.id, function, depth, called, returned, result, options })
    }

    #[inline]
    fn put_duration(&self, exit: &Event<'_>, out: &mut Vec<u8>) {
        let nanos = self.returned.get(exit).wrapping_sub(self.called.get(exit));
        let mark = match nanos {
            ..=10_000 | u64::MAX => b' ',
            10_001..=100_000 => b'+',
            100_001..=1_000_000 => b'!',
            1_000_001..=1_000_000_000 => b'#',
            _ => b'$',
        };
        out.put([mark, b' ']);
        let start = out.len();
        out.put_unsigned(nanos / 1000);
        if out.len() - start < 7 {
            out.push(b'.');
            out.put_zero_padded(nanos % 1000, 3);
        }
        let length = out.len() - start;
        out.put_block(b" us        ", 4 + 7usize.saturating_sub(length));
        out.put("|  ");
    }

    #[inline]
    fn put_result(&self, exit: &Event<'_>, out: &mut Vec<u8>) {
        let Some(result) = self.result.map(|field| field.get(exit)) else { return };
        let is_error = (-LARGEST_ERROR..0).contains(&(result as i64));
        out.put(" (ret=");
        if self.options.decimal_result || (is_error && !self.options.hex_result) {
            out.put_signed(result as i64);
        } else {
            out.put_address(result);
        }
        out.push(b')');
    }
}

#[inline]
fn put_indent(depth: u64, out: &mut Vec<u8>) {
    out.put_repeated(b' ', 2 * (depth as i32).clamp(0, DEEPEST as i32) as usize);
}

#[inline]
fn put_depth(depth: u64, options: PluginOptions, out: &mut Vec<u8>) {
    if options.depth {
        out.put(format!(" ({depth})"));
    }
}

pub(super) fn entry<'a>(
    format: &Format,
    names: &MachineNames<'a>,
    options: PluginOptions,
) -> Option<Body<'a>> {
    let [function, depth] = NumberField::all(format, ["func", "depth"])?;
    let (registers, caller) = (Arguments::of(format), NumberField::of(format, "retaddr"));
    let exit = FunctionReturn::of(names.machine.find_format("ftrace", "funcgraph_exit")?, options)?;
    Some(body(move |shared, event, out| {
        let address = function.get(event);
        let leaf = event.following().filter(|next| {
            next.id() == exit.id && next.pid() == event.pid() && exit.function.get(next) == address
        });
        match &leaf {
            Some(end) => exit.put_duration(end, out),
            None => out.put("             |  "),
        }
        put_indent(depth.get(event), out);
        let (names, symbol) = (shared.of(event), shared.of(event).find(address));
        match symbol {
            Some(symbol) => out.put(symbol.name),
            None => out.put_hex(address, 1),
        }
        out.push(b'(');
        if let Some((registers, symbol)) = registers.get(event, 1).zip(symbol) {
            arguments::write(registers, symbol.name, names, out);
        }
        out.push(b')');
        let put_caller = |out: &mut Vec<u8>| {
            if let Some(caller) = caller.and_then(|caller| names.find(caller.get(event))) {
                [b" /* <-", caller.name, b" */"].iter().for_each(|part| out.put(part));
            }
        };
        let Some(end) = &leaf else {
            put_caller(out);
            out.put(" {");
            return put_depth(depth.get(event), options, out);
        };
        out.push(b';');
        put_depth(depth.get(event), options, out);
        put_caller(out);
        exit.put_result(end, out);
        shared.mark_leaf(end);
    }))
}

pub(super) fn exit<'a>(format: &Format, options: PluginOptions) -> Option<Body<'a>> {
    let exit = FunctionReturn::of(format, options)?;
    Some(body(move |shared, event, out| {
        exit.put_duration(event, out);
        put_indent(exit.depth.get(event), out);
        out.push(b'}');
        if options.tail {
            let Some(symbol) = shared.of(event).find(exit.function.get(event)) else { return };
            [b" /* ", symbol.name, b" */"].iter().for_each(|part| out.put(part));
        }
        put_depth(exit.depth.get(event), options, out);
        exit.put_result(event, out);
    }))
}
