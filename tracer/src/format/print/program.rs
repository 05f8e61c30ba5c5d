//! A compiled format: a list of plain texts, each followed by one conversion.

use super::number::{Bytes, EventContext, Number, narrow};
use super::out::{Out, Snippet};
use super::spec::{Length, Padding, Specifier};
use super::string::Text;
use super::{Error, Kernel, MAX_WIDTH, address, compile};
use crate::format::event::Format;

/// Prints the body of one kind of event.
#[derive(Clone, Debug)]
pub(crate) struct PrintProgram {
    pub(super) steps: Vec<PrintStep>,
}

#[derive(Clone, Debug)]
pub(super) struct PrintStep {
    pub(super) text: Snippet,
    pub(super) conversion: Conversion,
}

/// The common forms of integer have variants of their own, which skip all that they do not need.
#[derive(Clone, Debug)]
pub(super) enum Conversion {
    None,
    Signed {
        value: Number,
        size: u8,
    },
    Unsigned {
        value: Number,
        size: u8,
        digits: u8,
    },
    Hex {
        value: Number,
        size: u8,
        digits: u8,
    },
    Pointer(Number),
    /// `%pa`
    Physical {
        value: Number,
        digits: u8,
    },
    Symbol {
        value: Number,
        with_offset: bool,
    },
    Text(Box<Text>),
    Padded(Box<Padded>),
    Address {
        suffix: Box<[u8]>,
        bytes: Box<Bytes>,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Padded {
    pub(super) padding: Padding,
    /// The arguments that give the width and the precision.
    pub(super) stars: [Option<Number>; 2],
    pub(super) content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Integer {
        value: Number,
        size: usize,
        letter: u8,
    },
    Character(Number),
    Text(Text),
    /// `%*ph`
    HexBytes {
        bytes: Bytes,
        separator: &'static str,
    },
    /// `%*pb` and `%*pbl`
    Bitmap {
        bytes: Bytes,
        as_list: bool,
    },
}

impl Conversion {
    /// `long_size` is the size that `%l` cuts to.
    pub(super) fn integer(
        spec: &Specifier,
        stars: [Option<Number>; 2],
        value: Number,
        long_size: usize,
    ) -> Self {
        let size = match spec.length {
            Length::Char => 1,
            Length::Short => 2,
            Length::Int => 4,
            Length::Size | Length::Long => long_size as u8,
            Length::LongLong => 8,
        };
        let value = value.low_bytes(size.into());
        let Padding { left, zeros, alternate, sign, width, precision } = spec.padding;
        let plain = !(left
            || alternate
            || sign.is_some()
            || precision.is_some()
            || spec.stars.contains(&true));
        let digits = Some(width as u8).filter(|_| plain && (width <= 1 || zeros) && width <= 16);
        match (spec.letter, digits) {
            (b'd' | b'i', Some(0 | 1)) => Self::Signed { value, size },
            (b'u', Some(digits)) => Self::Unsigned { value, size, digits },
            (b'x', Some(digits)) => Self::Hex { value, size, digits },
            (b'c', _) => Self::padded(spec, stars, Content::Character(value)),
            (letter, _) => {
                Self::padded(spec, stars, Content::Integer { value, size: size.into(), letter })
            }
        }
    }

    pub(super) fn padded(spec: &Specifier, stars: [Option<Number>; 2], content: Content) -> Self {
        match content {
            Content::Text(text)
                if spec.padding == Padding::default() && spec.stars == [false; 2] =>
            {
                Self::Text(text.into())
            }
            content => Self::Padded(Box::new(Padded { padding: spec.padding, stars, content })),
        }
    }

    #[inline(always)]
    pub(super) fn write(&self, scope: &EventContext<'_>, out: &mut Vec<u8>) {
        match self {
            Self::None => {}
            Self::Signed { value, size } => {
                out.put_signed(narrow(value.get(scope), (*size).into(), true) as i64)
            }
            Self::Unsigned { value, size, digits } => {
                out.put_zero_padded(
                    narrow(value.get(scope), (*size).into(), false),
                    (*digits).into(),
                );
            }
            Self::Hex { value, size, digits } => {
                out.put_hex(narrow(value.get(scope), (*size).into(), false), (*digits).into())
            }
            Self::Pointer(value) => match value.get(scope) {
                0 => out.put("(nil)"),
                address => out.put_address(address),
            },
            Self::Physical { value, digits } => {
                out.put("0x");
                out.put_hex(value.get(scope), (*digits).into());
            }
            Self::Symbol { value, with_offset } => {
                let address = value.get(scope);
                out.put_symbol(address, scope.kernel.symbol(address), *with_offset);
            }
            Self::Text(text) => text.write(scope, out),
            Self::Padded(padded) => padded.write(scope, out),
            Self::Address { suffix, bytes } => {
                let memory = match address::size(suffix) {
                    Some(size) => bytes.first(scope, size as u64),
                    None => bytes.whole(scope),
                };
                address::write(suffix, memory, bytes.field.endian, out)
            }
        }
    }
}

impl Padded {
    fn write(&self, scope: &EventContext<'_>, out: &mut Vec<u8>) {
        let (mut padding, start) = (self.padding, out.len());
        let [width, precision] =
            self.stars.each_ref().map(|star| star.as_ref().map(|star| star.get(scope) as i32));
        if let Some(width) = width {
            padding.left |= width < 0;
            padding.width = (width.unsigned_abs() as usize).min(MAX_WIDTH);
        }
        if let Some(precision) = precision {
            let most =
                if matches!(self.content, Content::Text(_)) { usize::MAX } else { MAX_WIDTH };
            // Unlike the C library, the kernel takes a negative one for 0.
            padding.precision = Some(usize::try_from(precision).unwrap_or(0).min(most));
        }
        match &self.content {
            Content::Integer { value, size, letter } => {
                padding.integer(
                    out,
                    *letter,
                    narrow(value.get(scope), *size, matches!(letter, b'd' | b'i')),
                );
            }
            Content::Character(value) => {
                // The kernel writes a NUL too, which no terminal shows and many programs trip over.
                out.extend(Some(value.get(scope) as u8).filter(|&character| character != 0));
                padding.pad(out, start);
            }
            Content::Text(text) => {
                text.write(scope, out);
                padding.fit(out, start);
            }
            Content::HexBytes { bytes, separator } => {
                /// The kernel's limit.
                const MOST_BYTES: usize = 64;
                let length = if width.is_some() { padding.width } else { padding.width.max(1) };
                out.put_hex_bytes(bytes.first(scope, length.min(MOST_BYTES) as u64), separator);
            }
            Content::Bitmap { bytes, as_list } => {
                super::helpers::bitmap(bytes, padding.width, *as_list, scope, out)
            }
        }
    }
}

impl PrintProgram {
    pub(crate) fn compile(format: &Format, kernel: &dyn Kernel) -> Result<Self, Error> {
        compile::program(compile::pieces(format, kernel)?)
    }

    /// Prints only what the format's `%s` conversions make of one field, such as an exit's reason.
    pub(crate) fn names_of(format: &Format, field: &str, kernel: &dyn Kernel) -> Option<Self> {
        let mut pieces = compile::pieces(format, kernel).ok()?;
        pieces.retain(|piece| {
            matches!(piece.conversion, Ok(Conversion::Text(_)))
                && piece.argument.as_ref().is_some_and(|argument| argument.uses_field(field))
        });
        pieces.iter_mut().for_each(|piece| piece.text.clear());
        compile::program(pieces).ok().filter(|program| !program.steps.is_empty())
    }

    #[inline]
    pub(crate) fn run(&self, payload: &[u8], kernel: &dyn Kernel, out: &mut Vec<u8>) {
        self.run_in(&EventContext::new(payload, kernel), out);
    }

    pub(super) fn run_in(&self, scope: &EventContext<'_>, out: &mut Vec<u8>) {
        for step in &self.steps {
            out.put_snippet(&step.text);
            step.conversion.write(scope, out);
        }
    }
}
