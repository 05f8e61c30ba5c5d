//! The one thread on which sockets, signals and timers run.

use std::io;

use tokio::runtime::{Builder, Runtime};

pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().thread_name("tracer-work").build()
}
