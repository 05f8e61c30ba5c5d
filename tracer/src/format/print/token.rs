//! Splits C expressions into tokens.

use winnow::ascii::multispace0;
use winnow::combinator::{alt, delimited, repeat};
use winnow::token::{any, none_of, take_while};
use winnow::{Parser, Result};

use super::Error;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Token<'a> {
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

fn token<'a>(input: &mut &'a str) -> Result<Token<'a>> {
    let pair =
        alt((alt(("->", "<<", ">>", "<=", ">=", "==")), alt(("!=", "&&", "||", "=~", "!~"))));
    let token = alt((
        take_while(1.., |c: char| c.is_ascii_alphanumeric() || c == '_').map(Token::Word),
        quoted('"').map(Token::String),
        quoted('\'').map(Token::Character),
        pair.map(Token::Punct),
        none_of(['"', '\'']).take().map(Token::Punct),
    ));
    delimited(multispace0, token, multispace0).parse_next(input)
}

/// The tokens of a text, with a position among them.
pub(crate) struct Tokens<'a> {
    tokens: Vec<Token<'a>>,
    at: usize,
}

impl<'a> Tokens<'a> {
    pub(crate) fn new(text: &'a str) -> std::result::Result<Self, Error> {
        let tokens = repeat(0.., token).parse(text.trim());
        Ok(Self { tokens: tokens.map_err(|_| Error::Misuse("a quote is not closed"))?, at: 0 })
    }

    pub(crate) fn peek(&self) -> Option<Token<'a>> {
        self.ahead(0)
    }

    pub(crate) fn ahead(&self, distance: usize) -> Option<Token<'a>> {
        self.tokens.get(self.at + distance).copied()
    }

    pub(crate) fn take(&mut self) -> std::result::Result<Token<'a>, Error> {
        let token = self.peek().ok_or(Error::End)?;
        self.at += 1;
        Ok(token)
    }

    /// Passes `punct` if it comes next.
    pub(crate) fn accept(&mut self, punct: &str) -> bool {
        let found = self.peek() == Some(Token::Punct(punct));
        self.at += usize::from(found);
        found
    }

    pub(crate) fn expect(&mut self, punct: &str) -> std::result::Result<(), Error> {
        if self.accept(punct) { Ok(()) } else { Err(self.unexpected()) }
    }

    /// An error about the next token.
    pub(crate) fn unexpected(&self) -> Error {
        match self.peek() {
            Some(Token::Word(text) | Token::Punct(text)) => Error::Unexpected(text.into()),
            Some(Token::String(text) | Token::Character(text)) => {
                Error::Unexpected(format!("\"{text}\""))
            }
            None => Error::End,
        }
    }
}
