//! A compiled format: a list of plain texts, each followed by one conversion.

use super::number::{Bytes, Number, Scope, narrow};
use super::out::{Out, Snippet};
use super::spec::{Length, Padding, Spec};
use super::string::Text;
use super::{Dialect, Error, Kernel, MAX_WIDTH, address, compile};
use crate::format::event::Format;

/// Prints the body of one kind of event.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub(super) steps: Vec<Step>,
    pub(super) dialect: Dialect,
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub(super) text: Snippet,
    pub(super) conversion: Conversion,
    /// The field that the argument is, if it is nothing but a field.
    pub(super) field: Option<Box<str>>,
}

/// The common forms of integer have variants of their own, which skip all that they do not need.
#[derive(Clone, Debug)]
pub(super) enum Conversion {
    None,
    Signed { value: Number, size: u8 },
    Unsigned { value: Number, size: u8, digits: u8 },
    Hex { value: Number, size: u8, digits: u8 },
    Pointer(Number),
    Symbol { value: Number, with_offset: bool },
    Text(Box<Text>),
    Padded(Box<Padded>),
    Address { suffix: Box<[u8]>, bytes: Box<Bytes> },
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
        spec: &Spec,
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

    pub(super) fn padded(spec: &Spec, stars: [Option<Number>; 2], content: Content) -> Self {
        match content {
            Content::Text(text)
                if spec.padding == Padding::default() && spec.stars == [false; 2] =>
            {
                Self::Text(text.into())
            }
            content => Self::Padded(Box::new(Padded { padding: spec.padding, stars, content })),
        }
    }

    /// Returns false if the line ends here, as it does in trace-cmd at a `%c` of NUL.
    #[inline(always)]
    pub(super) fn write(&self, scope: &Scope<'_>, out: &mut Vec<u8>) -> bool {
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
            Self::Symbol { value, with_offset } => {
                let address = value.get(scope);
                out.put_symbol(address, scope.kernel.symbol(address), *with_offset);
            }
            Self::Text(text) => text.write(scope, &Padding::default(), out),
            Self::Padded(padded) => return padded.write(scope, out),
            Self::Address { suffix, bytes } => {
                address::write(suffix, bytes.whole(scope), bytes.field.endian, out)
            }
        }
        true
    }
}

impl Padded {
    fn write(&self, scope: &Scope<'_>, out: &mut Vec<u8>) -> bool {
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
            padding.precision =
                usize::try_from(precision).ok().map(|precision| precision.min(most));
        }
        match &self.content {
            Content::Integer { value, size, letter } => {
                padding.integer(
                    out,
                    *letter,
                    narrow(value.get(scope), *size, matches!(letter, b'd' | b'i')),
                );
            }
            Content::Character(value) => match value.get(scope) as u8 {
                0 => return false,
                character => {
                    out.push(character);
                    padding.pad(out, start);
                }
            },
            Content::Text(text) => text.write(scope, &padding, out),
            Content::HexBytes { bytes, separator } => {
                let whole = bytes.whole(scope);
                let length = width
                    .map_or(Some(padding.width).filter(|width| *width > 0), |width| {
                        usize::try_from(width).ok()
                    });
                out.put_hex_bytes(
                    &whole[..length.unwrap_or(usize::MAX).min(whole.len())],
                    separator,
                );
            }
            Content::Bitmap { bytes, as_list } => {
                super::helpers::bitmap(bytes, padding.width, *as_list, scope, out)
            }
        }
        true
    }
}

impl Program {
    pub(crate) fn compile(format: &Format, kernel: &dyn Kernel) -> Result<Self, Error> {
        compile::program(format, kernel, Dialect::TraceCmd)
            .or_else(|_| compile::program(format, kernel, Dialect::Kernel))
    }

    #[inline]
    pub(crate) fn run(&self, payload: &[u8], kernel: &dyn Kernel, out: &mut Vec<u8>) {
        self.run_in(&Scope::new(payload, kernel), out);
    }

    pub(super) fn run_in(&self, scope: &Scope<'_>, out: &mut Vec<u8>) {
        for step in &self.steps {
            out.put_snippet(&step.text);
            if !step.conversion.write(scope, out) {
                break;
            }
        }
    }
}
