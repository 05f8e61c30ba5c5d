//! Traces a Linux KVM host together with its guests, on one time line.

mod agent;
mod analysis;
mod capture;
mod cli;
mod container;
mod doctor;
mod format;
mod kernel;
mod monitor;
mod plan;
mod record;
mod sync;
mod timeline;
mod transport;
mod vm;

pub use format::event::Value;
pub use format::ids::{Cpu, Pid, Ticks};
pub use format::page::Lost;
pub use format::tables::Symbol;
pub use timeline::{Error, Event, Events, Machine, Recording};

#[doc(hidden)]
pub use cli::main as run_command_line;
