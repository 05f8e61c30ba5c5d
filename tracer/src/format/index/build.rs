//! Puts the notes on all chunks together, in bounded memory.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::scan::{ChunkNotes, FirstOf, Run, State};
use super::{Index, Landmark, Silence, Subject};
use crate::base::time::Timestamp;

/// The shortest silence is this part of the recording. A reader's lead-in is twice as long.
const FINEST_SHARE: u64 = 1024;
/// With too many silences it grows, up to this part.
const COARSEST_SHARE: u64 = 64;
const MOST_RUNS: usize = 1 << 19;
/// With more, or with more bytes in them, a file gets no index.
const MOST_LANDMARKS: usize = 1 << 18;
const MOST_LANDMARK_BYTES: usize = 16 << 20;
/// No index is larger.
pub(super) const MOST_BYTES: usize = 48 << 20;
/// Runs are joined whenever there are this many, and twice as many as the last joining left.
const JOIN_AT: usize = 1 << 15;

#[derive(Default)]
pub(crate) struct IndexBuilder {
    span: Option<(Timestamp, Timestamp)>,
    shortest_silence: u64,
    runs: Vec<Run>,
    joined: usize,
    landmarks: Vec<Landmark>,
    landmark_bytes: usize,
    firsts: HashMap<FirstOf, Landmark>,
    /// The last event of the latest chunk.
    latest: Option<Landmark>,
    step_back: u64,
    has_given_up: bool,
}

impl IndexBuilder {
    /// What the next scan may go by. `None` if there will be no index.
    pub(crate) fn shortest_silence(&self) -> Option<u64> {
        (!self.has_given_up).then_some(self.shortest_silence)
    }

    /// Each CPU's chunks must come together, and in their order.
    pub(crate) fn add(&mut self, notes: ChunkNotes) {
        let Some((first, last)) = notes.first_event.zip(notes.last_event) else { return };
        if self.has_given_up {
            return;
        }
        let (start, end) = self.span.unwrap_or((first.time, last.time));
        self.span = Some((start.min(first.time), end.max(last.time)));
        self.shortest_silence = self.shortest_silence.max(self.length() / FINEST_SHARE);
        self.step_back = self.step_back.max(notes.step_back);
        match self.latest.replace(last).filter(|before| before.cpu == first.cpu) {
            None => self.keep(first),
            Some(before) => {
                self.step_back = self.step_back.max(before.time.0.saturating_sub(first.time.0));
                if first.lost.is_some() {
                    [before, first].into_iter().for_each(|event| self.keep(event));
                }
            }
        }
        notes.landmarks.into_iter().for_each(|event| self.keep(event));
        for (of, event) in notes.firsts {
            match self.firsts.entry(of) {
                Entry::Occupied(known) if known.get().time <= event.time => {}
                entry => drop(entry.insert_entry(event)),
            }
        }
        self.runs.extend(notes.runs);
        if self.runs.len() >= JOIN_AT.max(2 * self.joined) {
            self.join_runs();
        }
        if self.runs.len() > 2 * MOST_RUNS
            || self.landmarks.len() + self.firsts.len() > MOST_LANDMARKS
            || self.landmark_bytes > MOST_LANDMARK_BYTES
        {
            *self = Self { has_given_up: true, ..Self::default() };
        }
    }

    fn length(&self) -> u64 {
        self.span.map_or(0, |(start, end)| end.0.saturating_sub(start.0))
    }

    fn keep(&mut self, event: Landmark) {
        self.landmark_bytes += event.payload.len();
        self.landmarks.push(event);
    }

    fn join_runs(&mut self) {
        self.runs.sort_unstable_by_key(|run| (run.subject, run.first));
        loop {
            let shortest = self.shortest_silence;
            self.runs.dedup_by(|later, run| {
                let joins = later.subject == run.subject
                    && later.first.0.saturating_sub(run.last.0) < shortest;
                if joins && later.last >= run.last {
                    (run.last, run.cpu, run.ends) = (later.last, later.cpu, later.ends);
                }
                joins
            });
            // Its end may be on a CPU that is yet to come, and so may its start.
            self.runs.retain(|run| {
                !matches!(run.subject, Subject::Request(_) | Subject::AsyncFault(_))
                    || (run.begins, run.ends) != (State::Waiting, State::Done)
            });
            if self.runs.len() <= MOST_RUNS || shortest >= self.length() / COARSEST_SHARE {
                break;
            }
            self.shortest_silence = 2 * shortest + 1;
        }
        self.joined = self.runs.len();
    }

    /// `None` if the events are too many of a rare kind, or not in the order of their times.
    pub(crate) fn finish(mut self) -> Option<Index> {
        self.join_runs();
        let span = self.span.filter(|_| self.step_back <= self.shortest_silence / 4)?;
        let next = self.runs.iter().skip(1).map(Some).chain([None]);
        let silences = self.runs.iter().zip(next).filter(|(run, _)| run.ends != State::Done);
        let silences = silences.map(|(run, next)| Silence {
            subject: run.subject,
            cpu: run.cpu,
            from: run.last,
            to: next.filter(|next| next.subject == run.subject).map(|next| next.first),
            is_waiting: run.ends == State::Waiting,
        });
        let mut landmarks = self.landmarks;
        landmarks.extend(self.firsts.into_values());
        landmarks.sort_by_key(|event| (event.cpu, event.time));
        landmarks.dedup();
        let shortest_silence = self.shortest_silence;
        Some(Index {
            span,
            shortest_silence,
            landmarks,
            silences: silences.collect(),
            ..Index::default()
        })
    }
}
