//! The parameters of the kernel's functions.

use std::collections::HashMap;

use super::{Btf, DEEPEST, TYPE_SIZE, Type, kind, kind_and_count};
use crate::format::bytes::until_nul;

const PARAMETER_SIZE: usize = 8;
const SIGNED: u32 = 1 << 24;

/// How a parameter's register is to be read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Class {
    Unknown,
    Pointer,
    Integer {
        bits: u8,
        signed: bool,
    },
    Enumeration,
    /// Passed by value, in as many registers as its size takes.
    Compound {
        kind: &'static str,
        size: u32,
    },
}

/// A kernel's functions, by name.
pub(crate) struct Prototypes {
    btf: Btf,
    /// The id of each one's prototype.
    functions: HashMap<Box<[u8]>, u32>,
}

impl Prototypes {
    pub(crate) fn new(btf: Btf) -> Self {
        let mut functions = HashMap::new();
        for found in btf.starts.iter().map(|&start| Type { btf: &btf, start: start as usize }) {
            if found.kind() == kind::FUNCTION {
                functions.entry(name(&btf, found.word(0)).into()).or_insert(found.word(8));
            }
        }
        Self { btf, functions }
    }

    /// The name and class of each parameter.
    pub(crate) fn parameters(
        &self,
        function: &[u8],
    ) -> Option<impl Iterator<Item = (&[u8], Class)>> {
        // The compiler's copies of a function have suffixes such as `.isra.0`.
        let original = function.split(|&byte| byte == b'.').next()?;
        let id = self.functions.get(function).or_else(|| self.functions.get(original))?;
        let prototype = self.btf.by_id(*id)?;
        let (kind::PROTOTYPE, count) = kind_and_count(prototype.word(4)) else { return None };
        let starts = (0..count).map(|index| TYPE_SIZE + index * PARAMETER_SIZE);
        Some(starts.map(move |at| {
            (name(&self.btf, prototype.word(at)), self.class(prototype.word(at + 4)))
        }))
    }

    fn class(&self, mut id: u32) -> Class {
        for _ in 0..DEEPEST {
            let Some(found) = self.btf.by_id(id) else { break };
            let compound = |kind| Class::Compound { kind, size: found.word(8) };
            return match found.kind() {
                kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG => {
                    id = found.word(8);
                    continue;
                }
                kind::POINTER => Class::Pointer,
                kind::INT => {
                    let encoding = found.word(TYPE_SIZE);
                    Class::Integer { bits: encoding as u8, signed: encoding & SIGNED != 0 }
                }
                kind::ENUM => Class::Enumeration,
                kind::ENUM64 => compound("ENUM64"),
                kind::STRUCT => compound("STRUCT"),
                kind::UNION => compound("UNION"),
                _ => break,
            };
        }
        Class::Unknown
    }
}

fn name(btf: &Btf, offset: u32) -> &[u8] {
    /// The kernel's `KSYM_NAME_LEN`.
    const LONGEST: usize = 512;
    let rest = btf.bytes[btf.strings.clone()].get(offset as usize..).unwrap_or_default();
    until_nul(&rest[..rest.len().min(LONGEST)])
}
