//! Rows that wait in a temporary file until the pass is over.
//!
//! Only then is it known what the analyses call each task and device, and which devices they show.

use std::fs::File;
use std::hash::Hash;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::Result;
use foldhash::HashMap;

const BUFFER_BYTES: usize = 1 << 16;

/// Each row is a key, of which there are few different ones, and `N` numbers.
pub(super) struct Spool<K, const N: usize> {
    keys: Vec<K>,
    positions: HashMap<K, u32>,
    file: BufWriter<File>,
    rows: u64,
    failure: io::Result<()>,
}

impl<K: Copy + Eq + Hash, const N: usize> Spool<K, N> {
    pub(super) fn new(directory: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile_in(directory)?);
        Ok(Self { keys: Vec::new(), positions: HashMap::default(), file, rows: 0, failure: Ok(()) })
    }

    /// Whether it has the key, or fewer than `most` others.
    #[inline]
    pub(super) fn has_room_for(&self, key: &K, most: usize) -> bool {
        self.keys.len() < most || self.positions.contains_key(key)
    }

    #[inline]
    pub(super) fn push(&mut self, key: K, numbers: [u64; N]) {
        let position = self.positions.get(&key).copied().unwrap_or_else(|| self.add(key));
        if self.failure.is_ok() {
            let written = self.file.write_all(&position.to_ne_bytes());
            self.failure =
                written.and_then(|()| self.file.write_all(bytemuck::cast_slice(&numbers)));
        }
        self.rows += 1;
    }

    #[cold]
    fn add(&mut self, key: K) -> u32 {
        self.keys.push(key);
        *self.positions.entry(key).or_insert(self.keys.len() as u32 - 1)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = K> {
        self.keys.iter().copied()
    }

    /// `meanings` has one for each of [`Self::keys`], or none if its rows are to be left out.
    pub(super) fn replay<M>(
        self,
        meanings: &[Option<M>],
        mut take: impl FnMut(&M, [u64; N]) -> Result<()>,
    ) -> Result<()> {
        self.failure?;
        let mut file = self.file.into_inner().map_err(io::IntoInnerError::into_error)?;
        file.rewind()?;
        let (mut file, mut position, mut numbers) =
            (BufReader::with_capacity(BUFFER_BYTES, file), [0; 4], [0; N]);
        for _ in 0..self.rows {
            file.read_exact(&mut position)?;
            file.read_exact(bytemuck::cast_slice_mut(&mut numbers))?;
            if let Some(meaning) = &meanings[u32::from_ne_bytes(position) as usize] {
                take(meaning, numbers)?;
            }
        }
        Ok(())
    }
}
