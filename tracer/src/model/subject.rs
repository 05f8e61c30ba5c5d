//! What an exit was about.

use std::fmt;

/// The MSRs that running guests use most.
const MSR_NAMES: &[(u32, &str)] = &[
    (0x3b, "TSC_ADJUST"),
    (0x48, "SPEC_CTRL"),
    (0x49, "PRED_CMD"),
    (0xe7, "MPERF"),
    (0xe8, "APERF"),
    (0x38f, "PERF_GLOBAL_CTRL"),
    (0x6e0, "TSC_DEADLINE"),
    (0x80b, "APIC EOI"),
    (0x830, "APIC ICR"),
    (0x838, "APIC timer"),
    (0x83f, "APIC self IPI"),
];

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Subject {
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

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = |write| if write { "write" } else { "read" };
        match *self {
            Self::Msr { number, write } => {
                write!(f, "{} MSR {number:#x}", verb(write))?;
                let name = MSR_NAMES.iter().find(|known| known.0 == number);
                name.map_or(Ok(()), |(_, name)| write!(f, " {name}"))
            }
            Self::Port { number, write } => write!(f, "{} port {number:#x}", verb(write)),
            Self::Mmio { address, write } => write!(f, "{} MMIO {address:#x}", verb(write)),
            Self::Page { address } => write!(f, "page {address:#x}"),
        }
    }
}
