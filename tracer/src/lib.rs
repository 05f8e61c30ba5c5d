//! Traces a Linux KVM host together with its guests, on one time line.

mod agent;
mod analysis;
mod capture;
mod cli;
mod container;
mod format;
mod kernel;
mod monitor;
mod plan;
mod record;
mod sync;
mod timeline;
mod transport;
mod vm;

#[doc(hidden)]
pub use cli::main as run_command_line;
