//! What each thread, CPU and vCPU of a KVM host and its guests did, and when.
//!
//! [`decode`] reads events, and the [`vcpu_table`] knows which thread is which vCPU. The
//! [`HostModel`] turns both into each vCPU's [`state`] over time, which it hands to an analysis as
//! it goes.

mod arch;
pub(crate) mod cgroups;
pub(crate) mod coverage;
pub(crate) mod decode;
#[cfg(test)]
pub(crate) mod fixture;
pub(crate) mod incident;
pub(crate) mod io;
pub(crate) mod names;
pub(crate) mod notes;
pub(crate) mod origin;
mod pauses;
pub(crate) mod quality;
mod redaction;
pub(crate) mod roles;
mod scope;
pub(crate) mod series;
mod shortcut;
pub(crate) mod stacks;
pub(crate) mod state;
pub(crate) mod stats;
pub(crate) mod subject;
pub(crate) mod tasks;
pub(crate) mod threads;
mod throttle;
mod timebase;
pub(crate) mod timers;
pub(crate) mod vcpu_table;
mod vcpus;

pub(crate) use scope::{AnalysisScope, HostRecording};
pub(crate) use timebase::Timebase;
pub(crate) use vcpus::{HostModel, Observer};
