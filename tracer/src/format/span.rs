//! The spans that a program marks, by writing `B|PID|NAME` and then `E|PID` to `trace_marker`.

use std::str::FromStr;

use regex::bytes::{Regex, RegexBuilder};

/// How deep the spans of one thread may nest.
pub(crate) const DEEPEST_SPAN: usize = 256;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum SpanMark<'a> {
    Begin { name: &'a [u8] },
    End,
}

impl<'a> SpanMark<'a> {
    /// `None` for any other marker.
    pub(crate) fn parse(marker: &'a [u8]) -> Option<Self> {
        let mut fields = marker.trim_ascii().splitn(3, |&byte| byte == b'|');
        match (fields.next()?, fields.nth(1)) {
            (b"B", Some(name)) => Some(Self::Begin { name }),
            (b"E", _) => Some(Self::End),
            _ => None,
        }
    }
}

/// Text that a span's name has in it, in any case of letters. `*` stands for any text.
#[derive(Clone, Debug)]
pub(crate) struct SpanPattern {
    pub(crate) text: String,
    regex: Regex,
}

impl SpanPattern {
    pub(crate) fn matches(&self, name: &[u8]) -> bool {
        self.regex.is_match(name)
    }
}

impl FromStr for SpanPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts: Vec<_> = text.trim().split('*').map(regex::escape).collect();
        let regex = RegexBuilder::new(&parts.join(".*")).case_insensitive(true).build();
        Ok(Self { text: text.trim().into(), regex: regex.map_err(|_| "this pattern is too long")? })
    }
}
