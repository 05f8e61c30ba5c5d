//! Traces a Linux KVM host together with its guests, on one time line.
//!
//! The library reads trace.dat files. A [`Recording`] opens any number of them and pairs hosts with
//! their guests. Its [`Events`] come in order of corrected time, in memory that does not grow with
//! the files.
//!
//! ```
//! # std::env::set_current_dir("../tests/fixtures/reader")?;
//! let recording = tracer::Recording::open(["pair.dat", "pair-vm1.dat"])?;
//! let mut events = recording.events();
//! # let mut seen = 0;
//! while let Some(event) = events.next_event()? {
//!     if let Some(tracer::Value::Signed(pid)) = event.field("next_pid") {
//!         let (machine, cpu) = (event.machine().name(), event.cpu());
//!         println!("{}: CPU {cpu} of {machine} runs task {pid}", event.time());
//! #       seen += 1;
//!     }
//! }
//! # assert!(seen > 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod agent;
mod analysis;
mod capture;
mod cli;
mod container;
mod doctor;
mod files;
mod format;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod kernel;
#[cfg(test)]
mod layers;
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
