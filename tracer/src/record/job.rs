//! Work that goes on while a driver waits for other things.

use std::pin::Pin;

/// Nothing, or one piece of work. Starting another, or dropping this, calls it off.
pub(super) struct Job<T>(Option<Pin<Box<dyn Future<Output = T> + Send>>>);

impl<T> Job<T> {
    pub(super) fn none() -> Self {
        Self(None)
    }

    pub(super) fn new(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Some(Box::pin(work)))
    }

    /// Waits for ever if there is no work. Dropping this future loses nothing.
    pub(super) async fn done(&mut self) -> T {
        let Some(work) = &mut self.0 else { return std::future::pending().await };
        let outcome = work.await;
        self.0 = None;
        outcome
    }
}
