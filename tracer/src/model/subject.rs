//! What an exit was about.

use std::fmt;

use super::arch::x86;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum ExitSubject {
    Msr {
        number: u32,
        write: bool,
    },
    Port {
        number: u16,
        write: bool,
    },
    Mmio {
        address: u64,
        write: bool,
    },
    /// A page of the guest's memory.
    Page {
        address: u64,
    },
}

impl fmt::Display for ExitSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = |write| if write { "write" } else { "read" };
        match *self {
            Self::Msr { number, write } => {
                write!(f, "{} MSR {number:#x}", verb(write))?;
                match x86::msr_name(number) {
                    Some(name) => write!(f, " {name}"),
                    None => Ok(()),
                }
            }
            Self::Port { number, write } => write!(f, "{} port {number:#x}", verb(write)),
            Self::Mmio { address, write } => write!(f, "{} MMIO {address:#x}", verb(write)),
            Self::Page { address } => write!(f, "page {address:#x}"),
        }
    }
}
