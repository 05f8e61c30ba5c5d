//! Reads and decompresses each stream's next piece on another thread.

use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{Builder, Scope};

use foldhash::HashMap;

use crate::base::workers;
use crate::format::dat::{self, Chunks, Unpacker};

/// A piece that has been read, and the position after it.
pub(super) struct DecodedPiece<'a> {
    pub(super) chunks: Chunks<'a>,
    pub(super) bytes: Vec<u8>,
    /// What [`Chunks::next`] said.
    pub(super) outcome: Result<bool, dat::Error>,
}

/// The thread ends when this is dropped.
pub(super) struct ReadAhead<'a> {
    orders: Sender<(Chunks<'a>, Vec<u8>, SyncSender<DecodedPiece<'a>>)>,
    /// By lane.
    awaited: HashMap<u64, Receiver<DecodedPiece<'a>>>,
}

impl<'a> ReadAhead<'a> {
    /// Returns `None` if there is no second CPU or no thread to be had.
    pub(super) fn start<'scope>(scope: &'scope Scope<'scope, '_>) -> Option<Self>
    where
        'a: 'scope,
    {
        (workers::worker_count() > 0).then_some(())?;
        let (orders, queue) = mpsc::channel();
        let ahead = Self { orders, awaited: HashMap::default() };
        let serve = move || {
            let mut unpacker = Unpacker::default();
            for (mut chunks, mut bytes, reply) in queue {
                let outcome = chunks.next(&mut unpacker, &mut bytes);
                // The pass may have ended early.
                let _ = reply.send(DecodedPiece { chunks, bytes, outcome });
            }
        };
        Builder::new().spawn_scoped(scope, serve).ok().map(|_| ahead)
    }

    /// Asks for the piece after the position `chunks`, to be read into `spare`.
    pub(super) fn order(&mut self, lane: usize, chunks: Chunks<'a>, spare: Vec<u8>) {
        let (reply, awaited) = mpsc::sync_channel(1);
        if self.orders.send((chunks, spare, reply)).is_ok() {
            self.awaited.insert(lane as u64, awaited);
        }
    }

    /// Waits for the piece that was ordered, if one was.
    pub(super) fn collect(&mut self, lane: usize) -> Option<DecodedPiece<'a>> {
        self.awaited.remove(&(lane as u64))?.recv().ok()
    }
}
