//! What each thread, CPU and vCPU of a KVM host and its guests did, and when.
//!
//! [`facts`] reads events, the [`roster`] knows which thread is which vCPU, and the [`Model`] turns
//! both into each vCPU's [`state`] over time, which it hands to an analysis as it goes.

mod arch;
pub(crate) mod basis;
pub(crate) mod cgroups;
pub(crate) mod coverage;
pub(crate) mod facts;
#[cfg(test)]
pub(crate) mod fixture;
pub(crate) mod names;
pub(crate) mod notes;
mod pauses;
pub(crate) mod roles;
pub(crate) mod roster;
mod scope;
pub(crate) mod state;
pub(crate) mod stats;
pub(crate) mod subject;
pub(crate) mod tasks;
mod throttle;
mod timebase;
mod vcpus;

pub(crate) use scope::{HostRecording, Scope};
pub(crate) use timebase::Timebase;
pub(crate) use vcpus::{Model, Observer};
