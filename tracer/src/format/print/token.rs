//! Splits C expressions into tokens.

use winnow::ascii::multispace0;
use winnow::combinator::{alt, delimited, repeat};
use winnow::token::{any, none_of, take_while};
use winnow::{Parser, Result};

use super::Error;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum CToken<'a> {
    /// A name or a number.
    Word(&'a str),
    /// What is between double quotes, escapes and all.
    String(&'a str),
    /// What is between single quotes.
    Character(&'a str),
    Punct(&'a str),
}

fn quoted<'a>(quote: char) -> impl Parser<&'a str, &'a str, winnow::error::ContextError> {
    let character = alt((('\\', any).void(), none_of([quote]).void()));
    delimited(quote, repeat::<_, _, (), _, _>(0.., character).take(), quote)
}

fn token<'a>(input: &mut &'a str) -> Result<CToken<'a>> {
    let pair =
        alt((alt(("->", "<<", ">>", "<=", ">=", "==")), alt(("!=", "&&", "||", "=~", "!~"))));
    let token = alt((
        take_while(1.., |c: char| c.is_ascii_alphanumeric() || c == '_').map(CToken::Word),
        quoted('"').map(CToken::String),
        quoted('\'').map(CToken::Character),
        pair.map(CToken::Punct),
        none_of(['"', '\'']).take().map(CToken::Punct),
    ));
    delimited(multispace0, token, multispace0).parse_next(input)
}

/// The tokens of a text, with a position among them.
pub(crate) struct Tokens<'a> {
    tokens: Vec<CToken<'a>>,
    at: usize,
}

impl<'a> Tokens<'a> {
    pub(crate) fn new(text: &'a str) -> std::result::Result<Self, Error> {
        let tokens = repeat(0.., token).parse(text.trim());
        Ok(Self { tokens: tokens.map_err(|_| Error::Misuse("a quote is not closed"))?, at: 0 })
    }

    pub(crate) fn peek(&self) -> Option<CToken<'a>> {
        self.ahead(0)
    }

    pub(crate) fn ahead(&self, distance: usize) -> Option<CToken<'a>> {
        self.tokens.get(self.at + distance).copied()
    }

    pub(crate) fn take(&mut self) -> std::result::Result<CToken<'a>, Error> {
        let token = self.peek().ok_or(Error::End)?;
        self.at += 1;
        Ok(token)
    }

    /// Passes `punct` if it comes next.
    pub(crate) fn accept(&mut self, punct: &str) -> bool {
        let found = self.peek() == Some(CToken::Punct(punct));
        self.at += usize::from(found);
        found
    }

    pub(crate) fn expect(&mut self, punct: &str) -> std::result::Result<(), Error> {
        if self.accept(punct) { Ok(()) } else { Err(self.unexpected()) }
    }

    /// An error about the next token.
    pub(crate) fn unexpected(&self) -> Error {
        match self.peek() {
            Some(CToken::Word(text) | CToken::Punct(text)) => Error::Unexpected(text.into()),
            Some(CToken::String(text) | CToken::Character(text)) => {
                Error::Unexpected(format!("\"{text}\""))
            }
            None => Error::End,
        }
    }
}
