//! Connections whose peers have yet to prove who they are.

use std::collections::VecDeque;

use tokio::task::{AbortHandle, JoinSet};

/// How many there may be on one port.
const MOST: usize = 256;

/// They run side by side, and the oldest makes way for the newest, so that peers who connect and
/// say nothing keep nobody out.
pub(crate) struct Handshakes<T> {
    tasks: JoinSet<Option<T>>,
    /// The oldest first.
    order: VecDeque<AbortHandle>,
}

impl<T: Send + 'static> Handshakes<T> {
    pub(crate) fn new() -> Self {
        Self { tasks: JoinSet::new(), order: VecDeque::new() }
    }

    /// `handshake` gives `None` for a peer that is turned away.
    pub(crate) fn begin(&mut self, handshake: impl Future<Output = Option<T>> + Send + 'static) {
        self.order.retain(|task| !task.is_finished());
        if self.order.len() >= MOST
            && let Some(oldest) = self.order.pop_front()
        {
            oldest.abort();
        }
        self.order.push_back(self.tasks.spawn(handshake));
    }

    /// The next that succeeds. Dropping this future loses none.
    pub(crate) async fn next(&mut self) -> T {
        while let Some(ended) = self.tasks.join_next().await {
            if let Ok(Some(proven)) = ended {
                return proven;
            }
        }
        std::future::pending().await
    }
}
