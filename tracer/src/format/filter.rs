//! The filters of `report -F`: `events[:expression]`.
//!
//! The expression is C's, over the fields of an event, `COMM` and `CPU`. Numbers are computed
//! exactly, whatever the size and sign of their fields. A comparison on a field that the event
//! lacks is false.

use regex::bytes::{Regex, RegexBuilder};

use super::event::{Field, Format, Shape};
use super::print;
use super::print::syntax::{self, Binary, Expr, Unary};
use crate::base::ids::Cpu;

/// The most memory that one compiled regular expression may take.
const REGEX_SIZE: usize = 1 << 20;

/// Why a filter cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Syntax(#[from] print::Error),
    #[error("`{0}` is not a regular expression")]
    Pattern(String),
    #[error("{0}")]
    Misuse(&'static str),
    #[error("`{0}` is text: compare it with a string in quotes, using ==, !=, =~ or !~")]
    NotANumber(String),
}

/// A regular expression for a whole name, in either case.
#[derive(Clone, Debug)]
pub(crate) struct NamePattern(Regex);

impl NamePattern {
    /// No name has punctuation, so `|` and its like are operators with or without a backslash.
    pub(crate) fn new(pattern: &str) -> Result<Self, Error> {
        let whole = format!("^(?:{})$", from_basic(pattern.trim(), true));
        regex(&whole).map(Self).ok_or_else(|| Error::Pattern(pattern.into()))
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.0.is_match(name.as_bytes())
    }
}

fn regex(pattern: &str) -> Option<Regex> {
    let mut builder = RegexBuilder::new(pattern);
    builder.case_insensitive(true).dot_matches_new_line(true).unicode(false);
    builder.size_limit(REGEX_SIZE).build().ok()
}

/// Respells a POSIX basic regular expression, in which `\|` is an operator and `|` is not.
fn from_basic(pattern: &str, bare_operators: bool) -> String {
    let is_operator = |c: char| "|(){}+?".contains(c);
    let (mut spelled, mut characters) = (String::new(), pattern.chars().peekable());
    let mut in_brackets = false;
    while let Some(c) = characters.next() {
        match c {
            '\\' if in_brackets => spelled.push_str("\\\\"),
            '\\' => match characters.next() {
                Some(c) if is_operator(c) => spelled.push(c),
                next => spelled.extend(['\\'].into_iter().chain(next)),
            },
            c if is_operator(c) && !bare_operators => spelled.extend(['\\', c]),
            '*' if matches!(spelled.as_str(), "" | "^") => spelled.push_str("\\*"),
            c => {
                in_brackets = c == '[' || (in_brackets && c != ']');
                spelled.push(c);
            }
        }
    }
    spelled
}

/// `system`, `event` or `system/event`.
#[derive(Clone, Debug)]
pub(crate) struct Selector {
    pub(crate) text: String,
    first: NamePattern,
    event: Option<NamePattern>,
}

impl Selector {
    fn new(text: &str) -> Result<Self, Error> {
        let (first, event) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let (first, event) = (NamePattern::new(first)?, event.map(NamePattern::new).transpose()?);
        Ok(Self { text: text.trim().into(), first, event })
    }

    pub(crate) fn matches(&self, system: &str, name: &str) -> bool {
        match &self.event {
            Some(event) => self.first.matches(system) && event.matches(name),
            None => self.first.matches(system) || self.first.matches(name),
        }
    }
}

/// A parsed filter.
#[derive(Clone, Debug)]
pub(crate) struct Filter {
    pub(crate) selectors: Vec<Selector>,
    expression: Expr,
}

impl Filter {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let (events, expression) = text.split_once(':').unwrap_or((text, "1"));
        let selectors = events.split(',').filter(|name| !name.trim().is_empty());
        let selectors = selectors.map(Selector::new).collect::<Result<Vec<_>, _>>()?;
        if selectors.is_empty() {
            return Err(Error::Misuse("it names no event: `.*` stands for all"));
        }
        match <[Expr; 1]>::try_from(syntax::parse(expression)?) {
            Ok([expression]) => Ok(Self { selectors, expression }),
            Err(_) => Err(Error::Misuse("conditions are joined by && or ||, and not by a comma")),
        }
    }

    pub(crate) fn selects(&self, system: &str, name: &str) -> bool {
        self.selectors.iter().any(|selector| selector.matches(system, name))
    }

    /// The fields that the expression names.
    pub(crate) fn fields(&self) -> Vec<&str> {
        let (mut fields, mut open) = (Vec::new(), vec![&self.expression]);
        while let Some(expression) = open.pop() {
            match expression {
                Expr::Name(name) if name != "CPU" && name != "COMM" => fields.push(name.as_str()),
                _ => open.extend(expression.children()),
            }
        }
        fields
    }

    /// Prepares the expression for one kind of event.
    pub(crate) fn compile(&self, format: &Format) -> Result<Test, Error> {
        compile(&self.expression, format).map(Test)
    }
}

/// The event that a [`Test`] is applied to.
pub(crate) trait FilterInput {
    fn payload(&self) -> &[u8];
    fn cpu(&self) -> Cpu;
    fn task(&self) -> &[u8];
    fn symbol(&self, address: u64) -> Option<&[u8]>;
}

/// A compiled expression.
#[derive(Debug)]
pub(crate) struct Test(Node);

impl Test {
    pub(crate) fn holds(&self, subject: &dyn FilterInput) -> bool {
        self.0.holds(subject)
    }
}

#[derive(Debug)]
enum Node {
    /// A field that this kind of event lacks.
    Missing,
    Constant(i128),
    Field(Field),
    Cpu,
    Not(Box<Node>),
    Binary(Binary, Box<[Node; 2]>),
    /// Of a field, or else of the task's name.
    Text {
        field: Option<Field>,
        pattern: Pattern,
        wanted: bool,
    },
}

#[derive(Debug)]
enum Pattern {
    Exactly(Vec<u8>),
    Regex(Regex),
}

fn compile(expression: &Expr, format: &Format) -> Result<Node, Error> {
    let with = |op, constant, operand| {
        Ok(Node::Binary(op, Box::new([Node::Constant(constant), compile(operand, format)?])))
    };
    match expression {
        Expr::Number(literal) => Ok(Node::Constant(literal.value.into())),
        Expr::Name(name) if name == "CPU" => Ok(Node::Cpu),
        Expr::Name(name) if name == "COMM" => Err(Error::NotANumber(name.clone())),
        Expr::Name(name) => match format.field(name) {
            Some(field) if field.is_text() => Err(Error::NotANumber(name.clone())),
            Some(field) => Ok(Node::Field(field.clone())),
            None => Ok(Node::Missing),
        },
        Expr::Unary(Unary::Not, operand) => Ok(Node::Not(compile(operand, format)?.into())),
        Expr::Unary(Unary::Minus, operand) => with(Binary::Subtract, 0, operand),
        Expr::Unary(Unary::Plus, operand) => compile(operand, format),
        Expr::Unary(Unary::Invert, operand) => with(Binary::BitXor, -1, operand),
        Expr::Binary(op, a, b) => match (&**a, &**b) {
            (Expr::Name(name), Expr::String(text) | Expr::Character(text))
            | (Expr::String(text) | Expr::Character(text), Expr::Name(name)) => {
                compare_text(*op, name, text, format)
            }
            _ if matches!(op, Binary::Matches | Binary::Mismatches) => {
                Err(Error::Misuse("=~ and !~ take a field and a pattern in quotes"))
            }
            _ => Ok(Node::Binary(*op, Box::new([compile(a, format)?, compile(b, format)?]))),
        },
        _ => Err(Error::Misuse("it can hold only fields, numbers, operators and compared strings")),
    }
}

fn compare_text(op: Binary, name: &str, text: &str, format: &Format) -> Result<Node, Error> {
    let pattern = match op {
        Binary::Equal | Binary::NotEqual => Pattern::Exactly(text.replace("\\\"", "\"").into()),
        Binary::Matches | Binary::Mismatches => {
            Pattern::Regex(regex(&from_basic(text, false)).ok_or(Error::Pattern(text.into()))?)
        }
        _ => return Err(Error::Misuse("strings are compared with ==, !=, =~ or !~")),
    };
    let (field, wanted) = (format.field(name), matches!(op, Binary::Equal | Binary::Matches));
    if field.is_none() && name != "COMM" {
        return Ok(Node::Missing);
    }
    Ok(Node::Text { field: field.cloned(), pattern, wanted })
}

impl Node {
    fn holds(&self, subject: &dyn FilterInput) -> bool {
        self.value(subject).is_some_and(|value| value != 0)
    }

    fn value(&self, subject: &dyn FilterInput) -> Option<i128> {
        Some(match self {
            Self::Missing => return None,
            Self::Constant(value) => *value,
            Self::Field(field) if field.signed => field.integer(subject.payload())?.into(),
            Self::Field(field) => field.unsigned(subject.payload())?.into(),
            Self::Cpu => subject.cpu().0.into(),
            Self::Not(operand) => (!operand.holds(subject)).into(),
            Self::Binary(Binary::And, both) => both.iter().all(|node| node.holds(subject)).into(),
            Self::Binary(Binary::Or, both) => both.iter().any(|node| node.holds(subject)).into(),
            Self::Binary(op, both) => apply(*op, both[0].value(subject)?, both[1].value(subject)?)?,
            Self::Text { field, pattern, wanted } => {
                let address;
                let text = match field {
                    None => subject.task(),
                    Some(field) if field.shape != Shape::Scalar || field.size == 0 => {
                        field.text(subject.payload())?
                    }
                    // A number stands for the function at that address.
                    Some(field) => {
                        let value = field.unsigned(subject.payload())?;
                        address = format!("{value:#x}");
                        subject.symbol(value).unwrap_or(address.as_bytes())
                    }
                };
                let found = match pattern {
                    Pattern::Exactly(expected) => text == expected,
                    Pattern::Regex(regex) => regex.is_match(text),
                };
                (found == *wanted).into()
            }
        })
    }
}

/// Equality looks at 64 bits, so that -1 equals a `long` of all ones.
fn apply(op: Binary, a: i128, b: i128) -> Option<i128> {
    Some(match op {
        Binary::Multiply => a.wrapping_mul(b),
        Binary::Divide => a.checked_div(b)?,
        Binary::Remainder => a.checked_rem(b)?,
        Binary::Add => a.wrapping_add(b),
        Binary::Subtract => a.wrapping_sub(b),
        Binary::ShiftLeft => a.checked_shl(b.try_into().ok()?)?,
        Binary::ShiftRight => a.checked_shr(b.try_into().ok()?)?,
        Binary::Less => (a < b).into(),
        Binary::Greater => (a > b).into(),
        Binary::AtMost => (a <= b).into(),
        Binary::AtLeast => (a >= b).into(),
        Binary::BitAnd => a & b,
        Binary::BitXor => a ^ b,
        Binary::BitOr => a | b,
        _ => op.apply(a as u64, b as u64, false).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::bytes::Endian;

    struct TestInput;

    impl FilterInput for TestInput {
        fn payload(&self) -> &[u8] {
            b"\xfe\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xffa|b()\0\0\0"
        }

        fn cpu(&self) -> Cpu {
            Cpu(3)
        }

        fn task(&self) -> &[u8] {
            b"sshd"
        }

        fn symbol(&self, _: u64) -> Option<&[u8]> {
            Some(b"do_idle")
        }
    }

    fn holds(expression: &str) -> Result<bool, Error> {
        let text = b"name: e\nID: 1\nfield:int ret; offset:0; size:4; signed:1;\n\
            field:unsigned long ip; offset:4; size:8; signed:0;\n\
            field:char name[8]; offset:12; size:8; signed:0;\n";
        let format = Format::parse("s", text, Endian::Little, 8).unwrap();
        Ok(Filter::parse(&format!("e:{expression}"))?.compile(&format)?.holds(&TestInput))
    }

    #[test]
    fn expressions_follow_c() {
        let true_ones = r#"ret < 0; ret == -2; ip > 0; ip == -1; (ret & 2) == 2; 7 - 2 - 1 == 4;
            CPU == 3 || ret == 0 && CPU == 9; COMM == "sshd"; COMM =~ "^SS"; COMM =~ "x\|ssh";
            name =~ "a|b()"; name != 'a'; ip == "do_idle"; !(absent == 1); ret"#;
        let false_ones = r#"absent == 1; absent != 1; absent != "x"; COMM == "SSHD"; ret / 0 == 0;
            COMM =~ "x|ssh"; !ret"#;
        for (list, expected) in [(true_ones, true), (false_ones, false)] {
            for expression in list.split(';') {
                assert_eq!(holds(expression).unwrap(), expected, "{expression}");
            }
        }
    }

    #[test]
    fn nonsense_is_refused() {
        let deep = format!("{}1{}", "(".repeat(1000), ")".repeat(1000));
        for text in ["", "ret = 1", "name == 1", "name < \"a\"", "name =~ \"[\"", "1, 2", &deep] {
            assert!(holds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn selectors_match_whole_names() {
        let filter = Filter::parse(" IRQ , sched/.*_switch,a|b\r").unwrap();
        assert!(filter.selects("irq", "x") && filter.selects("sched", "sched_switch"));
        assert!(filter.selects("x", "b"));
        assert!(!filter.selects("irq_vectors", "x") && !filter.selects("x", "sched_switch"));
    }
}
