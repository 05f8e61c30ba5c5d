//! The only code that touches tracefs, BPF, debugfs, procfs and cgroups.
//!
//! Whatever it changes has an owner that puts it back.

pub(crate) mod arch;
pub(crate) mod bpf;
pub(crate) mod cgroup;
pub(crate) mod clock;
pub(crate) mod command;
pub(crate) mod cores;
pub(crate) mod daemon;
pub(crate) mod disks;
pub(crate) mod faults;
pub(crate) mod features;
pub(crate) mod kvm;
pub(crate) mod probes;
mod runtime;
pub(crate) mod sched;
pub(crate) mod signals;
pub(crate) mod stacks;
pub(crate) mod stalls;
pub(crate) mod starvation;
pub(crate) mod system;
pub(crate) mod ticker;
pub(crate) mod tracefs;

pub(crate) use runtime::runtime;
