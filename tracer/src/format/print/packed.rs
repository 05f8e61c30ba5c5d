//! `trace_printk`: a format string that is found by its address, and arguments packed in the event.

use std::ops::Range;

use super::Kernel;
use super::number::{EventContext, Number};
use super::out::Snippet;
use super::program::{Content, Conversion, PrintProgram, PrintStep};
use super::spec::{self, Length};
use super::string::Text;
use crate::format::bytes::{Endian, until_nul};

#[derive(Clone, Debug)]
pub(super) enum PackedArgument {
    Number(u64),
    /// Where it lies in the payload.
    Text(Range<usize>),
}

/// How an argument is stored.
#[derive(Clone, Copy, Debug)]
enum PackedKind {
    /// Of this size, and aligned to it or to 4.
    Number(usize),
    Text,
    /// A pointer that is to be followed. Newer kernels store the finished text in its place.
    Pointee(usize),
}

/// Prints the messages of one `trace_printk`.
#[derive(Clone, Debug)]
pub(crate) struct PackedProgram {
    program: PrintProgram,
    slots: Vec<PackedKind>,
    arguments: Vec<PackedArgument>,
    endian: Endian,
}

impl PackedProgram {
    pub(crate) fn compile(format: &[u8], endian: Endian, long_size: usize) -> Self {
        let (mut steps, mut slots) = (Vec::new(), Vec::new());
        let mut next = |slot| {
            slots.push(slot);
            slots.len() - 1
        };
        for (text, spec) in spec::split(format) {
            let conversion = spec.map_or(Conversion::None, |spec| {
                let stars = spec
                    .stars
                    .map(|star| star.then(|| Number::Argument(next(PackedKind::Number(4)))));
                let size = match spec.length {
                    _ if spec.letter == b'c' => 1,
                    Length::Char => 1,
                    Length::Short => 2,
                    Length::Int => 4,
                    Length::Size | Length::Long => long_size,
                    Length::LongLong => 8,
                };
                match (spec.letter, spec.suffix.first()) {
                    (b's', _) => Conversion::padded(
                        &spec,
                        stars,
                        Content::Text(Text::Argument(next(PackedKind::Text))),
                    ),
                    (b'p', None | Some(b'x' | b'K')) => {
                        Conversion::Pointer(Number::Argument(next(PackedKind::Number(long_size))))
                    }
                    (b'p', Some(letter @ (b'S' | b's' | b'F' | b'f'))) => Conversion::Symbol {
                        value: Number::Argument(next(PackedKind::Number(long_size))),
                        with_offset: letter.is_ascii_uppercase(),
                    },
                    // An error's number. Its name depends on the processor.
                    (b'p', Some(b'e')) => {
                        let value = Number::Argument(next(PackedKind::Number(long_size)));
                        Conversion::Signed { value, size: long_size as u8 }
                    }
                    (b'p', _) => Conversion::Text(
                        Text::Argument(next(PackedKind::Pointee(long_size))).into(),
                    ),
                    _ => Conversion::integer(
                        &spec,
                        stars,
                        Number::Argument(next(PackedKind::Number(size))),
                        long_size,
                    ),
                }
            });
            steps.push(PrintStep { text: Snippet::new(text), conversion });
        }
        Self { program: PrintProgram { steps }, slots, arguments: Vec::new(), endian }
    }

    /// The arguments start at `at` in the payload.
    pub(crate) fn run(
        &mut self,
        payload: &[u8],
        mut at: usize,
        kernel: &dyn Kernel,
        out: &mut Vec<u8>,
    ) {
        self.arguments.clear();
        for slot in &self.slots {
            let Some(rest @ [first, ..]) = payload.get(at..) else { break };
            self.arguments.push(match *slot {
                PackedKind::Pointee(size) if !matches!(first, b' '..=b'~') => {
                    number(self.endian, payload, &mut at, size)
                }
                PackedKind::Number(size) => number(self.endian, payload, &mut at, size),
                PackedKind::Text | PackedKind::Pointee(_) => {
                    let text = at..at + until_nul(rest).len();
                    at = text.end + 1;
                    PackedArgument::Text(text)
                }
            });
        }
        self.program.run_in(&EventContext { payload, kernel, arguments: &self.arguments }, out);
    }
}

fn number(endian: Endian, payload: &[u8], at: &mut usize, size: usize) -> PackedArgument {
    *at = at.next_multiple_of(size.min(4)) + size;
    PackedArgument::Number(endian.uint(payload, *at - size, size).unwrap_or(0))
}
