//! Traces a Linux KVM host together with its guests, on one time line.
//!
//! The library reads trace.dat files. A [`Recording`] opens any number of them and pairs hosts with
//! their guests. Its [`Events`] come in order of corrected time, in memory that does not grow with
//! the files. With `default-features = false`, the crate leaves out the recorder, and with it
//! aya, tokio and ratatui.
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

// `format`, `base` and `files` also serve the recorder, which alone uses some of what they have.
#![cfg_attr(not(feature = "recording"), allow(dead_code, unused_imports))]

mod base;
mod cli;
mod files;
mod format;

// The reading stack.
mod analysis;
mod export;
mod model;
mod report;
mod timeline;

// The recording stack.
#[cfg(feature = "recording")]
mod agent;
#[cfg(feature = "recording")]
mod capture;
#[cfg(feature = "recording")]
mod container;
#[cfg(feature = "recording")]
mod doctor;
#[cfg(feature = "recording")]
mod kernel;
#[cfg(feature = "recording")]
mod map;
#[cfg(feature = "recording")]
mod plan;
#[cfg(feature = "recording")]
mod protocol;
#[cfg(feature = "recording")]
mod record;
#[cfg(feature = "recording")]
mod timesync;
#[cfg(feature = "recording")]
mod transport;
#[cfg(feature = "recording")]
mod vm;
#[cfg(feature = "recording")]
mod watch;

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod layers;
#[cfg(test)]
mod manual;

pub use base::ids::{Cpu, Pid};
pub use base::time::Ticks;
pub use format::event::Value;
pub use format::page::Lost;
pub use format::tables::Symbol;
pub use timeline::{Error, Event, Events, Machine, Recording};

#[doc(hidden)]
pub use cli::main as run_command_line;
