//! What an agent has said so far. It may be a stranger's, so each message is held against a limit
//! and against its place in the recording.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use log::warn;

use crate::format::protocol::Message;
use crate::format::protocol::private::{BulkKind, Note};
use crate::kernel::tracefs::Stats;
use crate::record::store::{Part, Shelf};
use crate::timesync;

/// Bytes of metadata, as sent. A distribution's kernel with every event has 20 MiB uncompressed.
const MOST_METADATA: usize = 64 << 20;
const MOST_WARNINGS: usize = 32;
/// Bytes of one CPU's counters.
const MOST_STATS: usize = 1024;

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) is_ours: bool,
    pub(super) cpus: usize,
    pub(super) accepted: bool,
    pub(super) metadata: Vec<u8>,
    pub(super) has_metadata: bool,
    pub(super) started: bool,
    pub(super) fired: Option<String>,
    pub(super) stopped: bool,
    /// Metadata to replace the first.
    pub(super) formats: Option<Vec<u8>>,
    pub(super) closed: bool,
    pub(super) stats: Vec<Stats>,
    /// The run of pieces that is under way.
    bulk: HashMap<BulkKind, Vec<u8>>,
    has_symbols: bool,
    warnings: usize,
}

impl Inbox {
    pub(super) fn lost(&self) -> u64 {
        self.stats.iter().map(Stats::lost).fold(0, u64::saturating_add)
    }

    /// Returns whether the message has brought the recording any further.
    pub(super) fn take(&mut self, message: Message, name: &str, shelf: &Shelf) -> Result<bool> {
        let first = |seen: &mut bool| !std::mem::replace(seen, true);
        Ok(match message {
            Message::Metadata(piece) if !self.has_metadata => {
                self.metadata.extend_from_slice(&piece);
                ensure!(
                    self.metadata.len() <= MOST_METADATA,
                    "its metadata is over the limit of {} MiB",
                    MOST_METADATA >> 20
                );
                !piece.is_empty()
            }
            Message::MetadataEnd => first(&mut self.has_metadata),
            Message::Closed => first(&mut self.closed),
            // A stock agent's answer to `Continue`, which it reads only once it is tracing.
            Message::NotSupported if !self.is_ours => first(&mut self.started),
            Message::Note(note) if self.is_ours => match note {
                Note::Accepted => first(&mut self.accepted),
                Note::Started => first(&mut self.started),
                Note::Stopped => first(&mut self.stopped),
                Note::Fired { cause } => {
                    self.fired.get_or_insert(cause);
                    false
                }
                Note::Warning { text } => {
                    self.warnings += 1;
                    if self.warnings <= MOST_WARNINGS {
                        warn!("{name}: {text}");
                    }
                    false
                }
                Note::Error { text } => bail!("{text}"),
                _ => false,
            },
            Message::Bulk { kind, last, piece } if self.is_ours => {
                self.take_bulk(kind, last, piece, shelf)?
            }
            Message::Unknown { .. } | Message::NotSupported => false,
            other => bail!("the agent sent {} out of turn", other.name()),
        })
    }

    fn take_bulk(
        &mut self,
        kind: BulkKind,
        last: bool,
        piece: Vec<u8>,
        shelf: &Shelf,
    ) -> Result<bool> {
        let is_due = match kind {
            BulkKind::Symbols => !self.has_symbols,
            BulkKind::Formats => self.formats.is_none(),
            BulkKind::Names | BulkKind::Stats => true,
            BulkKind::Description => false,
        };
        ensure!(is_due, "the agent sent its {kind:?} out of turn");
        let bytes = self.bulk.entry(kind).or_default();
        bytes.extend_from_slice(&piece);
        ensure!(
            bytes.len() <= kind.limit(),
            "its {kind:?} are over the limit of {} MiB",
            kind.limit() >> 20
        );
        if let Some(bytes) = last.then(|| self.bulk.remove(&kind)).flatten() {
            match kind {
                BulkKind::Symbols => {
                    self.has_symbols = true;
                    shelf.put(Part::Symbols(bytes.into()));
                }
                BulkKind::Formats => self.formats = Some(bytes),
                BulkKind::Names => shelf.put(Part::Names(bytes)),
                BulkKind::Stats => self.take_stats(&bytes, shelf)?,
                BulkKind::Description => {}
            }
        }
        Ok(!piece.is_empty() && matches!(kind, BulkKind::Symbols | BulkKind::Formats))
    }

    fn take_stats(&mut self, json: &[u8], shelf: &Shelf) -> Result<()> {
        ensure!(
            json.len() <= (self.cpus + 1) * MOST_STATS,
            "its counters are over the limit of {MOST_STATS} bytes for each CPU"
        );
        let before = self.lost();
        self.stats = serde_json::from_slice(json).context("its counters are malformed")?;
        // Those after its ports' are of CPUs that it could not send.
        self.stats.truncate(timesync::MOST_CPUS as usize);
        self.stats.iter_mut().for_each(|stats| stats.0.retain(|c| c == '\n' || !c.is_control()));
        if self.lost() != before {
            self.put_stats(shelf);
        }
        Ok(())
    }

    pub(super) fn put_stats(&self, shelf: &Shelf) {
        shelf.put_stats([("", &self.stats[..])]);
    }
}
