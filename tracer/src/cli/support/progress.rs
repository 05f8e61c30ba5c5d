//! A progress bar for long work on files.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Work that is over sooner than this shows nothing.
const PATIENCE: Duration = Duration::from_millis(500);

/// Shows on standard error, if that is a terminal, and goes away when dropped.
pub(in crate::cli) struct Progress {
    bar: ProgressBar,
    started: Instant,
}

impl Progress {
    pub(in crate::cli) fn new(label: &'static str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
            .with_style(style.expect("the template is valid"))
            .with_message(label);
        Self { bar, started: Instant::now() }
    }

    /// Takes what is done and the total. It reads the clock, so do not call it for every event.
    pub(in crate::cli) fn update(&self, (done, total): (u64, u64)) {
        if self.started.elapsed() >= PATIENCE {
            self.bar.set_length(total);
            self.bar.set_position(done);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.bar.length().is_some() {
            self.bar.finish_and_clear();
        }
    }
}
